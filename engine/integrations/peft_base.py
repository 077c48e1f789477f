"""Loads the weights of a plain model into that model with peft's adapters, which have renamed its layers."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoint.format.shards import whole
from ..errors import CheckpointError
from ..wrappers import named_modules, named_parameters
from . import transformers_files

# peft keeps a layer that it has wrapped under one of these names.
WRAPPED = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")
# A trainable copy of a layer, which starts with the base's values.
_COPY = re.compile(r"\.(?:modules_to_save|ln_tuning_layers)\.[^.]+(?=\.)")
_MAGNITUDE = re.compile(r"(.*)\.lora_magnitude_vector\.[^.]+\.weight")
_TOKENS = re.compile(r"(.*)\.trainable_tokens_delta\.([^.]+)")
# These draw an adapter's first values. Any other way computes them from the base, and may change that too.
_DRAWN = (True, False, "gaussian", "orthogonal")


def fit_base(
    model: nn.Module, prefix: str, base: nn.Module, saved: dict[str, Any], live: Mapping[str, Any], shown: str
) -> dict[str, Any]:
    """The tensors of a plain model's file `saved` under their keys in `live`, with what peft would derive from them.

    `model` has the adapters and lies at `prefix`, and `base` is the plain model in it. `saved` itself is returned if it
    fits as well as it is. Raises CheckpointError, which calls the file `shown`, if the adapters can't take a new base.
    """
    modules = {prefix + path: module for path, module in named_modules(model)}
    inner = next(path for path, module in modules.items() if module is base)
    plain = {key: _plain_name(key.removeprefix(inner)) for key in live if key.startswith(inner)}
    values = _under_plain_names(saved, base, {name: live[key] for key, name in plain.items()}, prefix)
    fitted = {key: values[name] for key, name in plain.items() if name in values}
    if len(fitted) <= len(live.keys() & saved.keys()):
        return saved
    _check_drawn(model, shown)
    # A file has a tied tensor once, and the copy of a tied head needs it too.
    parameters = {prefix + key: each for key, each in named_parameters(model, aliases=True).items()}
    by_parameter = {parameters[key]: value for key, value in fitted.items() if key in parameters}
    tied = {name: by_parameter[parameters[key]] for key, name in plain.items() if parameters.get(key) in by_parameter}
    fitted |= {key: tied[name] for key, name in plain.items() if name in tied and key not in fitted}
    for key in plain:
        fitted |= _derived(key, modules, fitted)
    used = set(plain.values())
    return {name: value for name, value in values.items() if name not in used} | fitted


def _plain_name(key: str) -> str:
    return _COPY.sub("", WRAPPED.sub("", key))


def _under_plain_names(saved: dict[str, Any], base: nn.Module, live: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """`saved` under the keys of the plain model, whose state dict would be `live`."""
    library = sys.modules.get("transformers")
    if library is not None and isinstance(base, library.PreTrainedModel):
        return transformers_files.Model(base, "").fit_weights(saved, live)
    return {key.removeprefix(prefix): value for key, value in saved.items()}


def _check_drawn(model: Any, shown: str) -> None:
    for config in model.peft_config.values():
        method = getattr(config, "init_lora_weights", True)
        if method not in _DRAWN:
            raise CheckpointError(
                f"{shown} has the weights of a plain model, but init_lora_weights={method!r} has computed the adapter "
                "from those that the model had. Build the model with from_pretrained from that folder, before "
                "get_peft_model, and drop load_from."
            )


def _derived(key: str, modules: Mapping[str, Any], fitted: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """`key` with its first value, if peft takes that from the base: DoRA's magnitudes, and trainable tokens' rows."""
    magnitude, tokens = _MAGNITUDE.fullmatch(key), _TOKENS.fullmatch(key)
    match = magnitude or tokens
    weight = fitted.get(f"{match[1]}.base_layer.weight") if match else None
    if weight is None:
        return {}
    if tokens:
        return {key: whole(weight)[modules[f"{tokens[1]}."].token_indices[tokens[2]]]}
    norm = modules[key.removesuffix("weight")].get_weight_norm
    return {key: norm(weight=whole(weight).float(), lora_weight=0, scaling=0)}  # The adapter adds nothing at first.
