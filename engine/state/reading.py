"""Observes what fetching a batch changes in a dataset, and so tells its caches from its state."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

from .attributes import SMALL_TENSOR, Kind, kind_of
from .marks import is_scalar
from .records import GONE, Attributes, Contents, Place, Record, is_same

_MOST_OBJECTS = 16  # Whose attributes are looked at around every fetch.


class Reading:
    """What fetches have been seen to change. Attributes are compared at each, and containers at the 1st, 2nd, 4th ...

    Whatever was not seen counts as state, which costs room in a checkpoint and is never wrong.

    Attributes:
        places: All that reading has changed.
    """

    def __init__(self) -> None:
        self.places: set[Place] = set()
        self._counts: set[Place] = set()  # The numbers that have changed in a fetch which replaced nothing beside them.
        self._added: dict[Place, tuple[Any, Any]] = {}  # For a dict or a set, an item that reading has put there.
        self._notes: set[Place] = set()  # Those that are known to carry nothing from batch to batch.

    def observer(self, records: list[Record], *, are_notes: bool) -> Callable[[], Callable[[], None]]:
        """Returns what to call before each fetch. That returns what to call after it."""
        objects = [each for each in records if isinstance(each, Attributes)][:_MOST_OBJECTS]
        containers = [each for each in records if isinstance(each, Contents)]
        fetches = 0

        def before() -> Callable[[], None]:
            nonlocal fetches
            fetches += 1
            tables = [dict(each.table) for each in objects]
            twins = [each.anew() for each in containers] if fetches.bit_count() == 1 else []

            def after() -> None:
                for record, table in zip(objects, tables, strict=True):
                    now = record.table
                    if now.keys() != table.keys() or not all(map(operator.is_, now.values(), table.values())):
                        self._note_attributes(record, table, are_notes)
                for container, twin in zip(containers, twins, strict=False):
                    if twin.changes():
                        self._note_contents(container, twin, are_notes)

            return after

        return before

    def _note_attributes(self, record: Attributes, before: dict[str, Any], are_notes: bool) -> None:
        keys = [key for key, value in record.table.items() if not is_same(value, before.get(key, GONE))]
        places = [Place(record, key) for key in keys]
        self.places.update(places)
        self._notes.update(places if are_notes else ())
        if all(is_scalar(place.value) for place in places):
            self._counts.update(places)

    def _note_contents(self, record: Contents, before: Any, are_notes: bool) -> None:
        place, live = Place(record, None), record.live
        self.places.add(place)
        self._notes.update([place] if are_notes else ())
        if isinstance(live, (dict, set)) and place not in self._added:
            known = set(before.kept[0])
            key = next((key for key in live if key not in known), GONE)
            self._added |= {} if key is GONE else {place: (key, live[key] if isinstance(live, dict) else None)}

    def caches(self, datasets: Collection[str], streams: Collection[str]) -> set[Place]:
        """The places that are no state, under those roots.

        A table that reading only adds to is a cache. So is any other container of a map-style dataset, unless reading
        also changes a number or a text in the same object. That may say what the container holds, as the number of the
        current shard does, so both are state. A stream makes its order as it is read, so there a list must have grown.
        """
        read = [place for place in self.places if place.record.root in datasets]
        numbered = {
            each.record.holder
            for each in read
            if type(each.value) in (int, float, str) or isinstance(each.value, np.generic)
        }
        return self._notes | {
            place
            for place in read
            if self._only_grows(place)
            or (
                place.record.holder not in numbered
                and (_has_grown if place.record.root in streams else may_be_cache)(place)
            )
        }

    def _only_grows(self, place: Place) -> bool:
        if place not in self._added:
            return False
        (key, value), live = self._added[place], place.value
        return key in live and (isinstance(live, set) or live[key] is value or is_scalar(value))

    def describing(self, lost: Iterable[Place]) -> set[Place]:
        """What reading has changed only together with something in the same object that is not saved."""
        holders = {place.record.holder for place in lost if place in self.places and place.key is not None}
        return {place for place in self.places - self._counts if place.record.holder in holders}


def may_be_cache(place: Place) -> bool:
    """Numbers and small tensors are never one, and neither is a container that reading uses up."""
    value = place.value
    if isinstance(place.record, Contents):
        return len(value) >= len(place.record.kept[0])
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return place.key is not None and value.nbytes > SMALL_TENSOR
    return kind_of(type(value)) in (Kind.DICT, Kind.COLLECTION, Kind.TUPLE, Kind.OBJECT, Kind.COMPONENT)


def _has_grown(place: Place) -> bool:
    return isinstance(place.record, Contents) and len(place.value) > len(place.record.kept[0])
