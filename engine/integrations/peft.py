"""peft's adapters: which of a model's tensors are an adapter's, and what its file calls them.

A model gets adapters from `get_peft_model`, which wraps it in a `PeftModel`, or has them injected in place. Both kinds
are served, and their files are the same.
"""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import libraries
from ..checkpoint.foreign.hugging_face import ADAPTER_CONFIG
from ..errors import CheckpointError
from ..wrappers import class_of, named_modules, named_parameters, unwrap, unwrapped
from . import peft_base, transformers_files

# The buffers of a batch norm, which change in training even if its parameters are frozen.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# In the key of a base's parameter if peft trains a copy in its place.
_REPLACED = ".original_module."


def serves(module: nn.Module) -> bool:
    """Whether `module` has adapters. One that merely passes on the attributes of such a module does not count."""
    return bool(module.peft_config if _is_peft_model(module) else vars(module).get("peft_config"))


def _is_peft_model(module: nn.Module) -> bool:
    return isinstance(module, sys.modules["peft"].PeftModel)


@dataclass
class Model(libraries.AdaptedModel):
    """A module with adapters, whose keys in the user's model start with `prefix`."""

    module: Any
    prefix: str
    # peft is slow to list an adapter's keys, so `describe` keeps the lists while the model has these keys.
    _model_keys: list[str] = field(default_factory=list, compare=False)
    _adapter_keys: dict[str, dict[str, str | None]] = field(default_factory=dict, compare=False)

    def describe(self, keys: Collection[str], trained: Collection[str]) -> dict[str, Any]:
        """For each adapter, the text of its `config`, and the model's key for each of the `keys` of its file.

        peft loads any tensor that an adapter's file has, so what the run has changed of the base goes there too.
        """
        configs = self._configs()
        if self._model_keys != list(keys):
            self._adapter_keys = {name: self._keys_of(name, keys) for name in configs}
            self._model_keys = list(keys)
        taken = {key for names in self._adapter_keys.values() for key in names.values()}
        if None in taken:
            raise ValueError(
                "peft computes this adapter's file from the weights, so call its save_pretrained in a hook"
            )
        file_prefix = self._file_prefix()
        changed = {
            file_prefix + key.removeprefix(self.prefix): key
            for key in keys
            if key.startswith(self.prefix) and key not in taken and (key in trained or key.endswith(_STATISTICS))
        }
        adapters = {
            name: {"config": self._config_text(config), "keys": self._adapter_keys[name] | changed}
            for name, config in configs.items()
        }
        return {"adapters": adapters, **self._describe_base()}

    def _describe_base(self) -> dict[str, Any]:
        """For merging: the config files of a base of transformers', and the prefix of its keys."""
        base = self._base()
        if not isinstance(base, getattr(sys.modules.get("transformers"), "PreTrainedModel", ())):
            return {}
        inside = self.prefix + next(prefix for prefix, module in named_modules(self.module) if module is base)
        return {"base_files": transformers_files.config_files(base), "base_prefix": inside}

    def fit_adapter(
        self, saved: dict[str, Any], live: Mapping[str, Any], settings: Mapping[str, Any], shown: str
    ) -> tuple[dict[str, Any], list[str]]:
        """An adapter file's weights under this model's keys, and the keys of the base, which such a file lacks.

        Raises CheckpointError if the adapter was made with other `settings` than the model's.
        """
        name, config = next(iter(self._configs().items()))
        for key, theirs in settings.items():
            ours = getattr(config, key, theirs)
            if (ours or None) != (theirs or None):
                raise CheckpointError(
                    f"The adapter {shown} has {key}={theirs}, and this model's has {getattr(ours, 'value', ours)}. "
                    f"Build the model with the settings in {ADAPTER_CONFIG}."
                )
        names = self._keys_of(name, live)
        file_prefix = self._file_prefix()

        def name_of(key: str) -> str:
            return key if key in live else names.get(key) or self.prefix + key.removeprefix(file_prefix)

        own = set(names.values())
        base = [key for key in live if key.startswith(self.prefix) and key not in own]
        return {name_of(key): value for key, value in saved.items()}, base

    def unlike_source(self) -> set[str]:
        base = self._base()
        if not getattr(base, "name_or_path", None):  # It was never in a file, so whoever opens the adapter has it.
            return set()
        with unwrapped(base):
            names = transformers_files.unlike_source(base)
        inside = self.prefix + next(prefix for prefix, module in named_modules(self.module) if module is base)
        parameters = named_parameters(base, aliases=True)
        found = {id(value) for key, value in parameters.items() if peft_base.WRAPPED.sub("", key) in names}
        return {inside + key for key, value in parameters.items() if id(value) in found and _REPLACED not in key}

    def _base(self) -> Any:
        """The model that the adapters were put on."""
        return unwrap(self.module.get_base_model()) if _is_peft_model(self.module) else self.module

    def fit_base(self, saved: dict[str, Any], live: Mapping[str, Any], shown: str) -> tuple[dict[str, Any], list[str]]:
        own = [key for name in self._configs() for key in self._keys_of(name, live).values() if key]
        return peft_base.fit_base(self.module, self.prefix, self._base(), saved, live, shown), own

    def _configs(self) -> dict[str, Any]:
        """The adapters' configs by name, the active one first."""
        active = getattr(self.module, "active_adapters", ())
        active = active() if callable(active) else active
        return dict(sorted(self.module.peft_config.items(), key=lambda item: item[0] not in active))

    def _file_prefix(self) -> str:
        """What a file's keys have in place of `prefix`. They are always those of a `PeftModel`."""
        return "" if _is_peft_model(self.module) else "base_model.model."

    def _keys_of(self, name: str, keys: Collection[str]) -> dict[str, str | None]:
        """For each key of an adapter's file, the one of the model's `keys` that it is. None if peft computes it.

        peft is given a state dict of empty stand-ins, and each is recognized by its identity in what comes back.
        """
        stand_ins = {key: torch.empty(0, device="meta") for key in keys if key.startswith(self.prefix)}
        state = {key.removeprefix(self.prefix): value for key, value in stand_ins.items()}
        with unwrapped(self.module) as plain, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # peft would run a prompt's encoder, which may draw random numbers or wait for other ranks. So it gets a
            # shallow copy of the model in which that method is replaced.
            own = [key for key in state if key.startswith(f"prompt_encoder.{name}.")]
            model = object.__new__(type(plain))  # `copy.copy` would have FSDP build another.
            vars(model).update(vars(plain))
            vars(model)["get_prompt_embedding_to_save"] = lambda *_: state[own[0]] if len(own) == 1 else torch.empty(0)
            found = sys.modules["peft"].get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
        key_of = {id(value): key for key, value in stand_ins.items()}
        return {self._file_prefix() + key: key_of.get(id(value)) for key, value in found.items()}

    def _config_text(self, config: Any) -> str:
        """An adapter's config file, as `save_pretrained` would write it."""
        settings = config.to_dict() | {"inference_mode": True}
        base = self._base()
        if not settings.get("base_model_name_or_path"):
            settings["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
        if settings.get("task_type") is None:  # Then peft's Auto classes go by this.
            kind = class_of(base)
            settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"
