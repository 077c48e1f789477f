"""`train.activation_checkpointing`: layers that keep only their inputs, and run again in the backward pass.

torch's `checkpoint` runs a function again and nothing more. But a layer's first run has changed its buffers, the
random streams and perhaps a cache that it was handed. So the second run gets copies of all that as the first found it,
and what it changes is thrown away.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import rng
from ..config.schema import TrainSettings
from ..distributed import fsdp
from ..errors import ConfigError
from ..state.attributes import SMALL_TENSOR, Kind, attributes_of, copy_state, find_state, namespace_of
from ..state.savepoint import Savepoint, refill, set_items
from ..torch_private import own_buffers
from ..wrappers import class_of
from .casts import Casts, write_marks

_KEY = "train.activation_checkpointing"


def layers_to_recompute(model: nn.Module, settings: TrainSettings) -> list[nn.Module]:
    """The layers that the config means, none of them inside another."""
    wanted = settings.activation_checkpointing
    if not wanted:
        return []
    layers = fsdp.blocks(model, settings.parallel.wrap) if wanted is True else fsdp.of_classes(model, wanted, _KEY)
    if not layers:
        raise ConfigError(f"{_KEY}: the model has no repeated layers. Name the classes to compute again in a list.")
    inner = {each for layer in layers for each in layer.modules() if each is not layer}
    if any(isinstance(each, torch.jit.ScriptModule) for each in [*layers, *inner]):
        raise ConfigError(f"{_KEY}: a layer with TorchScript in it can't be computed again. Name other classes.")
    return [layer for layer in layers if layer not in inner]


@contextmanager
def recomputing(layers: Sequence[nn.Module], casts: Casts | None, compile: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the `forward` of each layer for the length of the block. No module is wrapped, so the keys stay."""
    found = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = _RecomputedForward(layer, casts, compile)
    try:
        yield
    finally:
        for layer, own in zip(layers, found, strict=True):
            del vars(layer)["forward"]
            if own is not None:
                vars(layer)["forward"] = own


class _RecomputedForward:
    """Stands in for a layer's `forward`. It is a class so that a copy of the model gets one for its own layer."""

    def __init__(self, layer: nn.Module, casts: Casts | None, compile: Callable[[Any], Any]) -> None:
        self._layer = layer
        self._casts = casts
        self.__wrapped__ = layer.forward
        self._call = compile(_call)
        self._is_first_batch = True  # That one is checked for writes by content, which waits for the device.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*arguments, **keywords)
        return torch.compiler.disable(self._checkpointed)(arguments, keywords)

    def _checkpointed(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Run the layer, and leave autograd all that it needs to run it again."""
        inputs: list[torch.Tensor] = []
        given = copy_state((arguments, keywords), partial(_shared_or_copied, -math.inf, inputs), objects=True)
        uncopied = [*inputs, *(each for each in self._layer.parameters() if not nn.parameter.is_lazy(each))]
        objects = [each for _, kind, each in find_state({"layer": self._layer}) if kind is Kind.OBJECT]
        holders = [*self._layer.modules(), *objects]
        found = copy_state(
            list(map(_state_of, holders)), partial(_shared_or_copied, SMALL_TENSOR, uncopied), objects=False
        )
        restore_streams = rng.remember()
        marks = write_marks(uncopied, by_content=self._is_first_batch)
        first_run = [(arguments, keywords)]

        def run(*_: torch.Tensor) -> Any:
            if first_run:
                return self._call(self.__wrapped__, *first_run.pop())
            with self._as_found(holders, found):
                restore_streams()
                again = copy_state(given, partial(_shared_or_copied, -math.inf, []), objects=True)
                return self._call(self.__wrapped__, *again)

        outputs = checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)
        if marks != write_marks(uncopied, by_content=self._is_first_batch):
            raise ConfigError(
                f"{_KEY}: {class_of(self._layer).__name__} changes one of its inputs, a parameter, or a buffer or an "
                "attribute of more than 1 MB, in place. So it can't be computed again. Name other classes, "
                "or take out the operation, such as an `inplace=True` at its start or a sum in a helper object."
            )
        self._is_first_batch = False
        return outputs

    @contextmanager
    def _as_found(self, holders: list[Any], found: list[Any]) -> Iterator[None]:
        """For the second run, the modules and objects have new copies of their state as the first run found it.

        The live containers are not written to. If they were held until now, one that collects activations would
        close a cycle through the autograd graph, which Python can't collect.
        """
        with rng.preserved(), Savepoint({"layer": self._layer}, largest_buffer=0).restoring(), ExitStack() as stack:
            copies = copy_state(found, partial(_shared_or_copied, SMALL_TENSOR, []), objects=False)
            for holder, (attributes, buffers) in zip(holders, copies, strict=True):
                set_items(namespace_of(holder), attributes_of(holder).keys() | attributes.keys(), attributes)
                if buffers is not None:
                    refill(own_buffers(holder), buffers)
            if self._casts is not None:
                self._casts.enter(self._layer)
                stack.callback(self._casts.leave, self._layer)
            yield


def _call(forward: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return forward(*arguments, **keywords)


def _state_of(holder: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The attributes and the buffers of a module, or the attributes of another object."""
    if not isinstance(holder, nn.Module):
        return attributes_of(holder), None
    return attributes_of(holder) | {"training": holder.training}, dict(own_buffers(holder))


def _shared_or_copied(largest: float, shared: list[torch.Tensor], value: Any) -> Any:
    """A copy of a small array, or of a tensor of up to `largest` bytes. The others go to `shared`, to be watched."""
    if isinstance(value, np.ndarray):
        if value.nbytes <= SMALL_TENSOR or value.dtype.hasobject or not value.flags.c_contiguous:
            return value.copy()
        if value.flags.writeable:
            shared.append(torch.from_numpy(value.reshape(-1).view(np.uint8)))
        return value
    if nn.parameter.is_lazy(value):
        return value
    if not value.requires_grad and value.numel() * value.element_size() <= largest:
        return value.clone()
    shared.append(value)
    return value
