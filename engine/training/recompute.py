"""`train.activation_checkpointing`: layers that keep only their inputs, and run again in the backward pass.

torch's `checkpoint` runs a function again and nothing more. But a layer's first run has changed its buffers, the
random streams and perhaps a cache that it was handed. So the second gets all that as the first found it, and what it
changes is thrown away.
"""

from __future__ import annotations

import copy
import enum
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import rng
from ..errors import ConfigError
from ..wrappers import class_of
from .casts import Casts
from .writes import marks_of

_LARGEST_COPY = 2**20  # In bytes. A larger buffer, such as a mask or a quantized weight, is only watched.
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_TORCHS_OWN = frozenset(vars(nn.Module()))


@contextmanager
def recomputing(layers: Sequence[nn.Module], casts: Casts | None, compile: Callable[[Any], Any]) -> Iterator[None]:
    """The layers are plain again afterwards. No module is wrapped, so the keys stay."""
    found = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = _Recomputed(layer, casts, compile)
    try:
        yield
    finally:
        for layer, own in zip(layers, found, strict=True):
            del vars(layer)["forward"]
            vars(layer).update({} if own is None else {"forward": own})


class _Recomputed:
    """Stands in for a layer's `forward`. A copy of the model gets one for its own layer."""

    def __init__(self, layer: nn.Module, casts: Casts | None, compile: Callable[[Any], Any]) -> None:
        self._layer, self._casts = layer, casts
        self.__wrapped__ = layer.forward
        self._call, self._is_new = compile(_call), True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*arguments, **keywords)
        return torch.compiler.disable(self._checkpointed)(arguments, keywords)

    def _checkpointed(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        watched: list[torch.Tensor] = []
        given, streams = _frozen((arguments, keywords), watched, {}), rng.capture()
        inputs, attributes = (
            list(watched),
            [(each, _with_copies(vars(each), watched)) for each in self._layer.modules()],
        )
        watched += [each for each in self._layer.parameters() if not nn.parameter.is_lazy(each)]
        marks, first = marks_of(watched, by_content=self._is_new), [(arguments, keywords)]

        def run(*_: torch.Tensor) -> Any:
            if first:
                return self._call(self.__wrapped__, *first.pop())
            with rng.preserved(), _as_found(attributes), self._with_casts():
                rng.restore(streams)
                return self._call(self.__wrapped__, *_frozen(given, [], {}))

        outputs = checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)
        if marks != marks_of(watched, by_content=self._is_new):
            raise ConfigError(
                f"train.activation_checkpointing: {class_of(self._layer).__name__} changes one of its inputs, a "
                "parameter, or a buffer of more than 1 MB, in place. So it can't be computed again. Name other "
                "classes, or take out the operation, such as an `inplace=True` at its start."
            )
        self._is_new = False
        return outputs

    @contextmanager
    def _with_casts(self) -> Iterator[None]:
        if self._casts is None:
            yield
            return
        self._casts.enter(self._layer)
        try:
            yield
        finally:
            self._casts.leave(self._layer)


def _call(forward: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return forward(*arguments, **keywords)


def _frozen(value: Any, tensors: list[torch.Tensor], seen: dict[int, Any]) -> Any:
    """A copy of what a layer is handed, down to the tensors, which it shares and lists."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, _GENERATORS):
        return seen.setdefault(id(value), copy.deepcopy(value))
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(_frozen(each, tensors, seen) for each in value)
    is_record = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, (enum.Enum, ModuleType))
    if not (is_record or isinstance(value, (list, dict))):
        return value
    if (twin := seen.setdefault(id(value), copy.copy(value))) is value:  # As a logger is.
        return value
    holder: Any = twin if isinstance(twin, (list, dict)) else vars(twin)
    for key in range(len(holder)) if isinstance(holder, list) else list(holder):
        holder[key] = _frozen(holder[key], tensors, seen)
    return twin


def _with_copies(attributes: dict[str, Any], watched: list[torch.Tensor]) -> dict[str, Any]:
    """A module's attributes, with copies of its buffers and of its own tensors, containers and generators."""

    def copy_of(value: Any, depth: int = 2) -> Any:
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value):
            if not value.requires_grad and value.numel() * value.element_size() <= _LARGEST_COPY:
                return value.clone()
            watched.append(value)
        elif isinstance(value, _GENERATORS) or (isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_COPY):
            return copy.deepcopy(value)
        elif isinstance(value, (list, dict, deque, set)) and depth:
            value = copy.copy(value)
            for key in () if isinstance(value, set) else list(value) if isinstance(value, dict) else range(len(value)):
                value[key] = copy_of(value[key], depth - 1)
        return value

    own = (attributes.keys() - _TORCHS_OWN - {"_flat_weights"}) | (attributes.keys() & {"_buffers"})
    return attributes | {key: copy_of(attributes[key]) for key in own}


@contextmanager
def _as_found(attributes: list[tuple[nn.Module, dict[str, Any]]]) -> Iterator[None]:
    now = [(module, vars(module).copy()) for module, _ in attributes]
    _put([(module, _with_copies(found, [])) for module, found in attributes])
    try:
        yield
    finally:
        _put(now)


def _put(attributes: list[tuple[nn.Module, dict[str, Any]]]) -> None:
    for module, values in attributes:
        vars(module).clear()
        vars(module).update(values)
