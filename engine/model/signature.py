"""A model's signature: all of it but its weights' values, by which two builds of it are compared.

An empty build draws fewer random numbers than a whole one, and has no weights to compute others from. The signatures
show whether that has made it another model.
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

from ..state.attributes import attributes_of
from ..storage.checksum import content_mark, mark_of_copy
from ..torch_private import hooks_of, own_buffers, own_parameters, renewed_attributes
from ..wrappers import class_of, local, named_modules

NO_VALUES = "meta"
_DEPTH = 12
_OF_THE_PROCESS = (type, ModuleType, logging.Logger, RemovableHandle, weakref.ref)


def signature_of(model: nn.Module) -> dict[str, Any]:
    """By name: classes, shapes, ties, and the numbers that plain attributes and hooks lead to."""
    found: dict[str, Any] = {}
    first_names: dict[torch.Tensor, str] = {}
    seen: dict[int, Any] = {id(module): module for module in model.modules()}
    for prefix, module in named_modules(model):
        found[prefix] = class_of(module).__name__
        for name, tensor in [*own_parameters(module).items(), *own_buffers(module).items()]:
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                tied_to = first_names.setdefault(tensor, prefix + name)
                found[prefix + name] = tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, tied_to
        renewed = renewed_attributes(module)
        for name, value in (dict(sorted(attributes_of(module).items())) | hooks_of(module)).items():
            numbers = [] if name in renewed else list(_numbers_in(value, seen, _DEPTH))
            if numbers:
                found[prefix + name] = numbers
    return found


def without_values(signature: dict[str, Any]) -> list[str]:
    """The plain attributes that lead to a tensor on the meta device."""
    return [name for name, value in signature.items() if isinstance(value, list) and NO_VALUES in value]


def buffer_marks(model: nn.Module) -> dict[str, Any]:
    """A checksum of each buffer, by name."""
    return {name: _mark(buffer) for name, buffer in model.named_buffers()}


def _mark(value: Any) -> Any:
    if getattr(value, "is_meta", False):
        return NO_VALUES
    if nn.parameter.is_lazy(value):
        return "lazy"
    return mark_of_copy(local(value)) if isinstance(value, torch.Tensor) else content_mark(value)


def _numbers_in(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Any]:
    """The numbers that a value leads to, and checksums of its tensors.

    Unlike the walker of state, this also follows closures and defaults: a number that a constructor has drawn may lie
    anywhere.
    """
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
