"""Tells a dataset which epoch it is."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from .. import rng
from ..libraries import first_rows
from .generators import find_generators, seed_generators
from .sampler_state import orders_in

_LOOKED_AT = 64


@dataclass
class EpochTeller:
    """Calls the dataset's `set_epoch` once for each epoch, since many shuffle the order that they have.

    A worker gets a copy of this with its copy of the dataset, so the two agree on what has been told.
    """

    dataset: Any
    seed: int
    seeds_generators: bool
    epoch: int | None = None
    order: int | None = None  # A checksum of the lists that the last `set_epoch` changed.

    def tell(self, epoch: int) -> None:
        if epoch == self.epoch or not callable(getattr(self.dataset, "set_epoch", None)):
            return
        self.epoch = epoch
        seed, before = rng.derive(self.seed, "set_epoch", epoch), _samples_of(self.dataset)
        if self.seeds_generators:
            seed_generators(find_generators(self.dataset), seed)
        with rng.preserved(seed):
            self.dataset.set_epoch(epoch)
        changed = [order for order in _samples_of(self.dataset) if order not in before]
        self.order = zlib.crc32(repr(changed).encode()) if changed else None

    def catch_up(self, epoch: int) -> None:
        """In a persistent worker, which may have had no batch of some epochs."""
        for missed in range(epoch if self.epoch is None else min(self.epoch + 1, epoch), epoch + 1):
            self.tell(missed)


def _samples_of(dataset: Any) -> list[list[Any]]:
    """A few numbers or names from each list that could be an order. Other items have no stable text."""
    found = []
    for value in getattr(dataset, "__dict__", {}).values():
        for order in [*orders_in(value), *first_rows(value, _LOOKED_AT)]:
            items = order[:: len(order) // _LOOKED_AT + 1]
            items = items if isinstance(items, list) else items.tolist()
            found.append([_label(item) for item in items])
    return found


def _label(item: Any) -> Any:
    if isinstance(item, (tuple, list, dict)):
        return [_label(part) for part in islice(item.values() if isinstance(item, dict) else item, 2)]
    if (
        type(item) in (torch.Tensor, np.ndarray)
        and all(item.shape)
        and getattr(item, "layout", torch.strided) is torch.strided
    ):
        item = item[tuple(size // 2 for size in item.shape)]  # An image's corner is often blank.
        item = item.item() if hasattr(item, "item") else item
    return item if isinstance(item, (int, float, str)) else None
