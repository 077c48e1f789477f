"""Finds the transformers or peft model in a user's, and knows what those libraries call its tensors.

Neither library is imported unless the model is theirs.
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import rng
from ...wrappers import class_of, named_modules, unwrapped

ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG = "adapter_config.json", "adapter_model.safetensors", "config.json"

_ADAPTER_PREFIX = "base_model.model."  # In an adapter's file, also if no PeftModel wraps the model.


class Pretrained(NamedTuple):
    """A module that `from_pretrained` can build, and the prefix of its keys in the user's model."""

    module: Any
    prefix: str

    @property
    def adapters(self) -> dict[str, Any]:
        """peft's configs by name, the active one first."""
        if not _has_adapters(self.module):
            return {}
        active = getattr(self.module, "active_adapters", ())
        active = active() if callable(active) else active
        return dict(sorted(self.module.peft_config.items(), key=lambda item: item[0] not in active))

    @property
    def file_prefix(self) -> str:
        """What an adapter's file has in place of `prefix`."""
        return "" if isinstance(self.module, sys.modules["peft"].PeftModel) else _ADAPTER_PREFIX

    def adapter_keys(self, name: str, keys: Collection[str]) -> dict[str, str | None]:
        """For each key of an adapter's file, the one of the model's `keys` that it is. None if peft computes it."""
        standing_in = {key: torch.empty(0, device="meta") for key in keys if key.startswith(self.prefix)}
        state = {key.removeprefix(self.prefix): value for key, value in standing_in.items()}
        with unwrapped(self.module) as plain, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # peft would run a prompt's encoder, which may draw random numbers or wait for other ranks.
            own = [key for key in state if key.startswith(f"prompt_encoder.{name}.")]
            model = object.__new__(type(plain))  # `copy.copy` would have FSDP build another.
            vars(model).update(vars(plain))
            vars(model)["get_prompt_embedding_to_save"] = lambda *_: state[own[0]] if len(own) == 1 else torch.empty(0)
            found = sys.modules["peft"].get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
        key_of = {id(value): key for key, value in standing_in.items()}
        return {self.file_prefix + key: key_of.get(id(value)) for key, value in found.items()}

    def converted(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A `save_pretrained` file under the module's keys. transformers renames and fuses tensors as it loads them."""
        # In the file's own type, only the tensors that are fused need memory.
        types = {value.dtype for value in saved.values() if torch.is_tensor(value) and value.is_floating_point()}
        is_narrow = types in ({torch.bfloat16}, {torch.float16})
        with rng.preserved(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin, report = class_of(self.module).from_pretrained(
                None,
                config=copy.deepcopy(self.module.config),
                state_dict=dict(saved),
                dtype=types.pop() if is_narrow else self.module.dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        unset = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
        loaded = {key: value for key, value in twin.state_dict().items() if key not in unset}
        return {key: saved[key] for key in unset.union(report["unexpected_keys"]) if key in saved} | loaded


def pretrained_in(model: nn.Module) -> Pretrained | None:
    """The model itself, or else the only such module in it. Beside one that is trained, a frozen one does not count."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None and "peft" not in sys.modules:
        return None
    found: list[Pretrained] = []
    for prefix, module in named_modules(model):
        is_inside = bool(found) and prefix.startswith(found[-1].prefix)
        if not is_inside and (_has_adapters(module) or (library and isinstance(module, library.PreTrainedModel))):
            found.append(Pretrained(module, prefix))
    if len(found) > 1:
        found = [each for each in found if any(parameter.requires_grad for parameter in each.module.parameters())]
    return found[0] if len(found) == 1 else None


def _has_adapters(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and (isinstance(module, peft.PeftModel) or bool(vars(module).get("peft_config")))
