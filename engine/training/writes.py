"""Tells whether a forward pass has written to tensors that must hold still."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..storage.checksum import mark_of_copy
from ..wrappers import local


def marks_of(tensors: Iterable[torch.Tensor], *, by_content: bool) -> list[Any]:
    """torch's counts of writes are free, but miss those through `.data`. The content takes a pass, and a wait."""
    return [(0 if each.is_inference() else each._version, by_content and _content_of(local(each))) for each in tensors]


def _content_of(tensor: torch.Tensor) -> int | None:
    return mark_of_copy(tensor) if type(tensor) in (torch.Tensor, nn.Parameter) else None
