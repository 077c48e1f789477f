"""Calls a dataset's `set_epoch` in a way that a resume can repeat."""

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

_LOOKED_AT = 64  # The most items of a list that go into its fingerprint.


@dataclass
class DatasetEpoch:
    """Tracks which epoch a dataset is in, and calls its `set_epoch` exactly once for each.

    Many datasets shuffle the order that they have in `set_epoch`, so a second call would give another order. A worker
    gets a copy of this object with its copy of the dataset, so the two always agree.
    """

    dataset: Any
    seed: int
    seeds_generators: bool  # Whether to seed the dataset's own generators first.
    epoch: int | None = None
    order: int | None = None  # A checksum of the lists that the last `set_epoch` changed.

    def enter(self, epoch: int) -> None:
        """Call `set_epoch` under a seed of that epoch, unless the dataset is in it already or has no such method."""
        if epoch == self.epoch or not callable(getattr(self.dataset, "set_epoch", None)):
            return
        self.epoch = epoch
        seed = rng.derive(self.seed, "set_epoch", epoch)
        before = _order_fingerprints(self.dataset)
        if self.seeds_generators:
            seed_generators(find_generators(self.dataset), seed)
        with rng.preserved(seed):
            self.dataset.set_epoch(epoch)
        changed = [order for order in _order_fingerprints(self.dataset) if order not in before]
        self.order = zlib.crc32(repr(changed).encode()) if changed else None

    def catch_up(self, epoch: int) -> None:
        """Enter each epoch up to `epoch` in turn, since a persistent worker may have had no batch in some."""
        for missed in range(epoch if self.epoch is None else min(self.epoch + 1, epoch), epoch + 1):
            self.enter(missed)


def _order_fingerprints(dataset: Any) -> list[list[Any]]:
    """A few labels from each list among the dataset's attributes that could be its order."""
    found = []
    for value in getattr(dataset, "__dict__", {}).values():
        for order in [*orders_in(value), *first_rows(value, _LOOKED_AT)]:
            items = order[:: len(order) // _LOOKED_AT + 1]
            items = items if isinstance(items, list) else items.tolist()
            found.append([_label(item) for item in items])
    return found


def _label(item: Any) -> Any:
    """A few numbers or names that identify an item. What has no text that is the same in every process is None."""
    if isinstance(item, (tuple, list, dict)):
        return [_label(part) for part in islice(item.values() if isinstance(item, dict) else item, 2)]
    is_dense = type(item) is np.ndarray or (type(item) is torch.Tensor and item.layout is torch.strided)
    if is_dense and all(item.shape):
        item = item[tuple(size // 2 for size in item.shape)]  # An image's corner is often blank.
        item = item.item() if hasattr(item, "item") else item
    return item if isinstance(item, (int, float, str)) else None
