"""Under a global batch each micro-batch finds the buffers that the iteration found, and the first one's are kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..distributed.parallel import share_buffers
from ..distributed.world import World
from ..optim.buffer_copy import BufferCopy
from ..trees import map_tensors


class FirstBuffers:
    """Owns the copies during one iteration. Rank 0 has the first micro-batch."""

    def __init__(self, roots: Sequence[nn.Module], world: World, count: int) -> None:
        self._roots, self._world = roots if count * world.size > 1 else (), world
        self._start = BufferCopy(*self._roots)
        self._modules = self._start.modules
        self._first: BufferCopy | None = None

    def reset(self) -> None:
        """Before each micro-batch but a rank's first."""
        if self._first is None and self._world.is_main:
            self._first = BufferCopy(*self._roots)
        self._start.put_back()

    def keep_first(self) -> dict[int, Any]:
        """After the last. Rank 0 returns what the others must know of the buffers that were replaced."""
        if not self._world.is_main:
            self._start.put_back()
            return {}
        if self._first is not None:
            self._first.put_back()
        return {index: self._outline(index) for index in self._start.replaced()} if self._world.size > 1 else {}

    def share(self, outlines: dict[int, Any], device: torch.device) -> None:
        """A collective."""
        if not self._world.is_main:
            for index, (forms, hidden, noted) in outlines.items():
                module = self._modules[index]
                module._buffers.clear()
                for name, form in forms.items():
                    made = form and torch.empty(form[0], dtype=form[1], device="cpu" if form[2] else device)
                    module._buffers[name] = made
                module._non_persistent_buffers_set = hidden
                vars(module).update(noted)
        if self._world.size > 1:
            share_buffers(self._modules)

    def _outline(self, index: int) -> Any:
        module = self._modules[index]
        forms = {
            name: None if each is None else (each.shape, each.dtype, each.is_cpu)
            for name, each in module._buffers.items()
        }
        return forms, module._non_persistent_buffers_set, map_tensors(torch.Tensor.detach, self._start.new_notes(index))
