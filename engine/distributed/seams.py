"""Makes autograd add at a layer's edges in one order, whether or not FSDP shards that layer.

FSDP passes a layer's inputs through a node of its own. A tensor that is used inside and outside the layer, such as an
encoder's output, then gets (a + b) + (c + d) where it would get ((a + b) + c) + d. So under a global batch every way
has such a node, at the layers that FSDP would shard.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .fsdp import with_copied_views

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def seams_at(layers: Sequence[nn.Module]) -> Iterator[None]:
    """The hooks are gone afterwards, since a model with hooks can't be scripted."""
    with ExitStack() as stack:
        if layers:  # In eval mode, torch's transformer layers have other kernels unless they are sharded.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(_before, prepend=True, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(_after))
        yield


def _before(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments | None:
    if not torch.is_grad_enabled():
        return None
    return _through_node(arguments), {key: _through_node(value) for key, value in keywords.items()}


def _after(layer: nn.Module, arguments: Any, output: Any) -> Any:
    """Under FSDP a view is copied, which closes its gaps, and a kernel may go by the strides."""
    return with_copied_views(output, only_with_gaps=True)


def _through_node(value: Any) -> Any:
    """A list or a mapping stays the caller's own, since the layer may add to it."""
    if type(value) is tuple:
        return tuple(map(_through_node, value))
    is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    return value.view_as(value) if is_plain and value.requires_grad else value
