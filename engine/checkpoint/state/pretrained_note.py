"""What a manifest notes of a transformers or peft model, so that `export` needs neither the model nor its code."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection
from typing import Any

from torch import nn

from ...wrappers import class_of
from ..foreign.pretrained import CONFIG, Pretrained, pretrained_in

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class PretrainedNote:
    """Owns the keys of the adapters, which peft is slow to list. The configs may change in a run."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._keys_without = -1  # How many keys the model had when it was found to hold none of these.
        self._keys: tuple[list[str], dict[str, dict[str, str | None]]] = ([], {})

    def make(self, keys: Collection[str], trained: Collection[str]) -> dict[str, Any] | None:
        """The `prefix` of the model's keys, its `source`, and its `files` or its `adapters`. Or else a `fault`."""
        if len(keys) == self._keys_without or (inner := pretrained_in(self._model)) is None:
            self._keys_without = len(keys)
            return None
        try:
            source = getattr(inner.module, "name_or_path", None) or None
            content = {"adapters": self._adapters(inner, keys, trained)} if inner.adapters else {"files": _files(inner)}
        except Exception as error:  # No checkpoint may be lost for the sake of an export.
            return {"fault": str(error) or type(error).__name__}
        return {"prefix": inner.prefix, "source": source and str(source), **content}

    def _adapters(self, inner: Pretrained, keys: Collection[str], trained: Collection[str]) -> dict[str, Any]:
        """peft loads any tensor that an adapter's file has, so what the run has changed of the base goes there too."""
        if self._keys[0] != list(keys):
            self._keys = list(keys), {name: inner.adapter_keys(name, keys) for name in inner.adapters}
        taken = {key for names in self._keys[1].values() for key in names.values()}
        if None in taken:
            raise ValueError(
                "peft computes this adapter's file from the weights, so call its save_pretrained in a hook"
            )
        changed = {
            inner.file_prefix + key.removeprefix(inner.prefix): key
            for key in keys
            if key.startswith(inner.prefix) and key not in taken and (key in trained or key.endswith(_STATISTICS))
        }
        return {
            name: {"config": _adapter_config(inner, config), "keys": self._keys[1][name] | changed}
            for name, config in inner.adapters.items()
        }


def _files(inner: Pretrained) -> dict[str, str]:
    model, config = inner.module, copy.deepcopy(inner.module.config)
    config.architectures, config.dtype = [class_of(model).__name__], model.dtype
    vars(config).pop("transformers_weights", None)  # It names a file of the folder that the model came from.
    files = {CONFIG: config.to_json_string()}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _adapter_config(inner: Pretrained, config: Any) -> str:
    settings = config.to_dict() | {"inference_mode": True}
    base = inner.module if inner.file_prefix else inner.module.get_base_model()
    if not settings.get("base_model_name_or_path"):
        settings["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if settings.get("task_type") is None:  # Then peft's Auto classes go by this.
        kind = class_of(base)
        settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"
