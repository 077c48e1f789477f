"""The lists in which a LightningModule collects its steps' outputs, under a global batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .job import has_global_batch

if TYPE_CHECKING:
    from .trainer import LightningTrainer

# What a batch has appended to each list. A list's place is its attribute's name, with its key if that is a dict.
Additions = dict[tuple[Any, ...], list[Any]]


class Lists:
    """Has each rank's lists get the items of all batches, in their order, as one process would have them.

    It sees the module's own attributes that are lists, or dicts of lists. Without a global batch each rank keeps its
    own items, as in Lightning.
    """

    def __init__(self, trainer: LightningTrainer) -> None:
        self._trainer = trainer
        self._lengths: dict[tuple[Any, ...], tuple[list[Any], int]] = {}

    def _all(self) -> dict[tuple[Any, ...], list[Any]]:
        attributes = vars(self._trainer.module) if has_global_batch(self._trainer) else {}
        found: dict[tuple[Any, ...], Any] = {(name,): value for name, value in attributes.items()}
        for name, table in attributes.items():
            if isinstance(table, dict):
                found |= {(name, key): value for key, value in table.items()}
        return {place: value for place, value in found.items() if type(value) is list}

    def note(self) -> None:
        """Call it before a batch."""
        self._lengths = {place: (items, len(items)) for place, items in self._all().items()}

    def take_additions(self) -> Additions:
        """Take out what has been appended since `note`. A list that was replaced is no collection."""
        additions: Additions = {}
        for place, items in self._all().items():
            is_new_key = len(place) == 2 and place not in self._lengths
            known, length = (items, 0) if is_new_key else self._lengths.get(place, (None, 0))
            if known is items and len(items) > length:
                additions[place] = _without_graph(items[length:])
                del items[length:]
                if is_new_key:
                    del vars(self._trainer.module)[place[0]][place[1]]
        return additions

    def add(self, additions: Additions) -> None:
        for (name, *key), items in additions.items():
            holder = vars(self._trainer.module)[name]
            (holder.setdefault(key[0], []) if key else holder).extend(items)


def _without_graph(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_graph(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_graph, value))
    return value.detach() if isinstance(value, torch.Tensor) else value
