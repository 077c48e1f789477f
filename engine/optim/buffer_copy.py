"""A model's buffers as they are at one moment, so that what forward passes do to them can be taken back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..trees import is_expanded
from ..wrappers import local

_NOTED = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.Tensor)


class BufferCopy:
    """Owns the copies. A buffer may be changed in place, resized, replaced or added.

    One that is replaced, as a cache is, goes with what its module has noted about it, such as its length.
    """

    def __init__(self, *models: nn.Module) -> None:
        self.modules = [module for model in models for module in model.modules()]
        # A scripted module has its buffers in C++, and gives new objects for them each time.
        self._found = [
            None if isinstance(module, torch.jit.ScriptModule) else (module._buffers.copy(), vars(module).copy())
            for module in self.modules
        ]
        self._kept = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in self.modules
            for name, buffer in module._buffers.items()
            if buffer is None or not nn.parameter.is_lazy(buffer)
        ]

    def replaced(self) -> list[int]:
        """The indices of the modules that have other buffers now, or resized ones."""
        resized = {module for module, _, buffer, value in self._kept if _form_of(buffer) != _form_of(value)}
        return [
            index
            for index, (module, found) in enumerate(zip(self.modules, self._found, strict=True))
            if found and module._buffers
            if module in resized or list(map(id, found[0].values())) != list(map(id, module._buffers.values()))
        ]

    def changed(self, mark: Callable[[torch.Tensor], int]) -> list[tuple[nn.Module, str]]:
        """The buffers that have other values now, by the checksum `mark`."""
        return [
            (module, name)
            for module, name, _, value in self._kept
            if _form_of(now := getattr(module, name, None)) != _form_of(value)
            or (now is not None and value is not None and mark(local(now)) != mark(local(value)))
        ]

    def new_notes(self, index: int) -> dict[str, Any]:
        """The plain attributes of one of the `replaced` that are other objects now."""
        _, found = self._found[index] or ((), {})
        notes = _noted_in(vars(self.modules[index]))
        return {key: value for key, value in notes.items() if key not in found or found[key] is not value}

    def put_back(self) -> None:
        """It writes through `.data`, since a graph that is still to be differentiated may hold a buffer."""
        for index in self.replaced():
            _put_back_notes(self.modules[index], *self._found[index] or ())
        for module, name, buffer, value in self._kept:
            module._buffers[name] = buffer
            if buffer is None or value is None:
                continue
            if buffer.shape == value.shape and not is_expanded(buffer):
                buffer.data.copy_(value)
            else:
                buffer.data = value.clone()


def _form_of(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _noted_in(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's plain attributes."""
    return {key: value for key, value in attributes.items() if type(value) in _NOTED and key != "training"}


def _put_back_notes(module: nn.Module, buffers: dict[str, Any], attributes: dict[str, Any]) -> None:
    for name in module._buffers.keys() - buffers.keys():
        del module._buffers[name]
    for key in _noted_in(vars(module)).keys() - attributes.keys():
        del vars(module)[key]
    vars(module).update(_noted_in(attributes))
