"""Makes autograd add at a layer's edges in one order, whether or not FSDP shards that layer.

FSDP passes a layer's inputs through a node of its own. A tensor that is used inside and outside the layer, such as an
encoder's output, then gets (a + b) + (c + d) where it would get ((a + b) + c) + d. So under a global batch every way
has such a node, at the layers that FSDP would shard.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .fsdp import with_copied_views

_Loan = tuple[Any, Any, Any]  # A container, what it has been given, and what that stands for.


@contextmanager
def seams_at(layers: Sequence[nn.Module]) -> Iterator[None]:
    """The hooks are gone afterwards, since a model with hooks can't be scripted."""
    with ExitStack() as stack:
        if layers:  # In eval mode, torch's transformer layers have other kernels unless they are sharded.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        for layer in layers:
            seam = _Seam()
            stack.enter_context(layer.register_forward_pre_hook(seam.before, prepend=True, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(seam.after, always_call=True))
        yield


class _Seam:
    """A list, a dict or a dataclass stays the caller's own, since the layer may add to it. It is lent the views."""

    def __init__(self) -> None:
        self._calls: list[list[_Loan]] = []

    def before(self, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._calls.append(loans := list[_Loan]())
        return _through_node((arguments, dict(keywords)), loans, set()) if torch.is_grad_enabled() else None

    def after(self, layer: nn.Module, arguments: Any, output: Any) -> Any:
        """Under FSDP a view is copied, which closes its gaps, and a kernel may go by the strides."""
        for holder, view, value in reversed(self._calls.pop() if self._calls else ()):
            for key in [key for key, each in _items(holder) if each is view]:
                holder[key] = value
        return with_copied_views(output, only_with_gaps=True)


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _through_node(value: Any, loans: list[_Loan], seen: set[int]) -> Any:
    if isinstance(value, torch.Tensor):
        is_plain = value.layout is torch.strided and not value.is_nested
        return value.view_as(value) if is_plain and value.requires_grad else value
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_through_node(each, loans, seen) for each in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, (dict, type, nn.Module))
    holder = getattr(value, "__dict__", None) if is_record else value
    if isinstance(holder, (list, dict)) and id(holder) not in seen:
        seen.add(id(holder))
        for key, each in _items(holder):
            if (view := _through_node(each, loans, seen)) is not each:
                holder[key] = view
                loans.append((holder, view, each))
    return value
