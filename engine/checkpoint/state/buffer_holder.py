"""One module's buffers as a run found them. A hidden buffer is one that `state_dict` leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...state.attributes import attributes_of
from ...state.savepoint import SMALL_TENSOR
from ...storage.checksum import content_mark
from ...torch_private import non_persistent_buffers, own_buffers
from ...wrappers import is_sharded

_PLAIN = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.Tensor)


class Holder:
    """Owns a module's first buffers and plain attributes, and a copy of each hidden buffer that is small."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.first: dict[str, Any] = dict(own_buffers(module).items())
        self.attributes = _attributes(module)
        self.forms = {name: form_of(tensor) for name, tensor in self.first.items()}
        hidden = {name: each for name, each in self.first.items() if self.is_hidden(name) and form_of(each)}
        self._marks = {name: content_mark(each) for name, each in hidden.items()}
        self._copies = {name: each.clone() for name, each in hidden.items() if _bytes(each) <= SMALL_TENSOR}

    def is_hidden(self, name: str) -> bool:
        return name in non_persistent_buffers(self.module)

    def is_replaced(self, name: str) -> bool:
        now = own_buffers(self.module)[name]
        is_lazy = self.first.get(name) is now and self.forms[name] is None  # It got its shape at the first batch.
        return not is_lazy and (now is not self.first.get(name) or form_of(now) != self.forms[name])

    def replaced(self) -> list[tuple[str, torch.Tensor | None]]:
        """The persistent buffers that are other tensors by now, have another shape, or have become None."""
        return [
            (name, now)
            for name, now in self._now()
            if not self.is_hidden(name) and (form_of(now) or self._is_emptied(name)) and self.is_replaced(name)
        ]

    def differing(self) -> list[tuple[str, torch.Tensor | None]]:
        """The hidden ones. Their values decide, since DDP writes to all buffers, and `.data` raises no version."""
        return [
            (name, now)
            for name, now in self._now()
            if self.is_hidden(name) and (form_of(now) or self._is_emptied(name))
            if form_of(now) != self.forms.get(name) or content_mark(now) != self._marks.get(name)
        ]

    def _is_emptied(self, name: str) -> bool:
        return own_buffers(self.module)[name] is None and self.forms.get(name) is not None

    def _now(self) -> list[tuple[str, Any]]:
        return list(own_buffers(self.module).items())

    def changed_attributes(self) -> dict[str, Any]:
        first = self.attributes
        return {key: now for key, now in _attributes(self.module).items() if not _is_same(now, first.get(key, self))}

    def put(self, name: str, tensor: torch.Tensor | None, *, is_hidden: bool) -> None:
        if name in own_buffers(self.module):
            own_buffers(self.module)[name] = tensor
        else:
            vars(self.module).pop(name, None)
            self.module.register_buffer(name, tensor, persistent=not is_hidden)

    def put_back(self, name: str) -> bool:
        """Returns whether a hidden buffer has its first values again."""
        first, form = self.first.get(name), self.forms.get(name)
        if name not in self.first:
            delattr(self.module, name)
            return True
        if first is not None and form is not None and form_of(first) != form:  # It was resized in place.
            first = self.first[name] = first.new_empty(form[0], dtype=form[1])
        own_buffers(self.module)[name] = first
        if first is not None and name in self._copies:
            first.detach().copy_(self._copies[name])
        return name not in self._marks or content_mark(first) == self._marks[name]

    def set_attributes(self, changed: Mapping[str, Any]) -> None:
        for key in self.changed_attributes().keys() - self.attributes.keys():
            delattr(self.module, key)
        vars(self.module).update({**self.attributes, **changed})


def form_of(tensor: Any) -> tuple[torch.Size, torch.dtype] | None:
    """None for what has no values of its own."""
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor) or is_sharded(tensor) or tensor.is_meta:
        return None
    return tensor.shape, tensor.dtype


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in attributes_of(module).items() if type(value) in _PLAIN}


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) is not torch.Tensor and one == other)
