"""All of a model but its weights' values, by which two builds of it are compared.

An empty build draws fewer random numbers, and has no weights to compute others from. This shows where that matters.
"""

from __future__ import annotations

import gc
import logging
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..storage.checksum import content_mark, mark_of_copy
from ..wrappers import class_of, local, named_modules

NO_VALUES = "meta"
_DEPTH = 12
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TORCHS_OWN = frozenset(vars(nn.Module())) | {"_flat_weights"}  # An RNN renews that list by itself.
_OF_THE_PROCESS = (type, ModuleType, logging.Logger, RemovableHandle, weakref.ref)


def outline_of(model: nn.Module) -> dict[str, Any]:
    """By name: classes, shapes, ties, and the numbers that plain attributes and hooks lead to."""
    found: dict[str, Any] = {}
    first_names: dict[torch.Tensor, str] = {}
    seen: dict[int, Any] = {id(module): module for module in model.modules()}
    for prefix, module in named_modules(model):
        found[prefix] = class_of(module).__name__
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                tied_to = first_names.setdefault(tensor, prefix + name)
                found[prefix + name] = tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, tied_to
        attributes = {name: vars(module)[name] for name in sorted(vars(module).keys() - _TORCHS_OWN)}
        for name, value in (attributes | {name: list(vars(module)[name].values()) for name in _HOOKS}).items():
            is_derived = any(name + end in module._parameters for end in ("_v", "_orig"))  # Before each forward pass.
            if not is_derived and (numbers := list(_numbers_in(value, seen, _DEPTH))):
                found[prefix + name] = numbers
    return found


def without_values(outline: dict[str, Any]) -> list[str]:
    """The plain attributes that lead to a tensor on the meta device."""
    return [name for name, value in outline.items() if isinstance(value, list) and NO_VALUES in value]


def buffer_marks(model: nn.Module) -> dict[str, Any]:
    return {name: _mark(buffer) for name, buffer in model.named_buffers()}


def _mark(value: Any) -> Any:
    if getattr(value, "is_meta", False):
        return NO_VALUES
    if nn.parameter.is_lazy(value):
        return "lazy"
    return mark_of_copy(local(value)) if isinstance(value, torch.Tensor) else content_mark(value)


def _numbers_in(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Any]:
    if isinstance(value, (int, float, complex, np.number, np.bool_)):
        yield repr(value)
    elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        yield _mark(value)
    elif isinstance(value, torch.Generator):
        yield value.initial_seed()
    elif depth and id(value) not in seen and not isinstance(value, _OF_THE_PROCESS):
        if not isinstance(value, tuple):  # Python may or may not share equal ones.
            seen[id(value)] = value
        numbers = (number for part in _parts_of(value) for number in _numbers_in(part, seen, depth - 1))
        yield from sorted(numbers, key=str) if isinstance(value, (set, frozenset)) else numbers


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):  # Not its globals.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    return list(value.values()) if isinstance(value, dict) else gc.get_referents(value)
