"""What transformers' files hold of a model, and what they call its tensors."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import libraries, rng
from ..checkpoint.foreign.hugging_face import CONFIG
from ..wrappers import class_of


@dataclass
class Model(libraries.FullModel):
    """A `PreTrainedModel` without adapters, whose keys in the user's model start with `prefix`."""

    module: Any
    prefix: str

    def describe(self, keys: Collection[str], trained: Collection[str]) -> dict[str, Any]:
        """The text of the config files that `save_pretrained` would write, by their names."""
        model = self.module
        config = copy.deepcopy(model.config)
        config.architectures = [class_of(model).__name__]
        config.dtype = model.dtype
        vars(config).pop("transformers_weights", None)  # It names a file of the folder that the model came from.
        files = {CONFIG: config.to_json_string()}
        if model.can_generate() and model.generation_config is not None:
            files["generation_config.json"] = model.generation_config.to_json_string()
        return {"files": files}

    def fit_weights(self, saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """Try the keys as they are, under our prefix, and as transformers converts them. The most matches win."""
        # The file may be of the bare model, or of another module around it. The model's first key shows which.
        first = next(key for key in live if key.startswith(self.prefix)).removeprefix(self.prefix)
        outer = next((key.removesuffix(first) for key in saved if key.endswith(f".{first}")), "")
        moved = {self.prefix + key.removeprefix(outer): value for key, value in saved.items()}
        options = [saved, moved]
        if not live.keys() >= moved.keys():
            options.append({self.prefix + key: value for key, value in self._converted(saved).items()})
        return max(options, key=lambda option: len(live.keys() & option.keys()))

    def _converted(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A `save_pretrained` file under the module's keys.

        transformers renames and fuses tensors as it loads them, so it is made to load the file into a twin of the
        module. What it could not place is passed on as it is, for the caller's report of keys that don't match.
        """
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
