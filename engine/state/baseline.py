"""Finds what a run has changed in the user's objects, stores that as data, and brings it back.

A `Baseline` has a record of each object that the walker finds at the start. What differs from its record later on is
the run's plain state. Every start of a job builds the same objects, so a resume finds each of them by its name and
changes it in place, and whatever referred to it still does.
"""

from __future__ import annotations

import contextlib
import inspect
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..errors import CheckpointError
from .attributes import (
    ENGINE,
    LONG_IN_DATASET,
    SMALL_TENSOR,
    Kind,
    attributes_of,
    kind_of,
    package_of,
)
from .job import Job, functions_of, records_of
from .marks import is_scalar, mark_of
from .packing import Names, Packer, Unpacker, UnstorableError
from .reading import Reading
from .records import GONE, Attributes, Contents, Declared, Place, Record, Values, is_outside

# By the name of each place: the `root`, name (`owner`) and `kind` of its record, its `key`, its packed `value`, and
# what was `built` there.
Entries = dict[str, dict[str, Any]]
Roots = Collection[str] | None  # None means all.

_GLANCED = 16


class Baseline:
    """A job's objects as they were when this was built.

    Args:
        job: The objects.
        earlier: The baseline from before `before_run`. The tensors that have been made or changed since are state from
            the start, as a resume would make them of other weights. Without it, no `state_dict` is called.
        budget: The bytes of tensors and arrays that it may copy, the smallest first. The rest can't be put back.
        largest: It passes over containers, tensors and arrays of more items.

    Attributes:
        reading: What the feeds have seen their fetches change.
    """

    def __init__(
        self, job: Job, earlier: Baseline | None = None, *, budget: float = 0, largest: float = float("inf")
    ) -> None:
        self.job = job
        self.names = Names()
        self.reading = Reading()
        found = [record for record in records_of(job, self.names) if record.size() <= largest]
        self._records = {each.name: each for each in found if earlier is not None or type(each) is not Declared}
        self._by_root: dict[str, list[Record]] = {}
        for record in self._records.values():
            self._by_root.setdefault(record.root, []).append(record)
        self._modules = [each for each in self._records.values() if isinstance(each.live, nn.Module)]
        self._functions = {each.name: functions_of(each.live) for each in self._modules}
        self._iterators: list[Place] = []
        self._near: dict[Any, list[Record]] = {}
        before = {} if earlier is None else {(type(each), id(each.live)): each for each in earlier.records()}
        for record in self.records():
            self._begin(record, before.get((type(record), id(record.live))), is_first=earlier is None)
        for values in sorted(
            (each for each in self.records() if isinstance(each, Values)), key=lambda each: each.bytes
        ):
            if values.copy is None and not values.is_made and values.bytes <= budget:
                values.keep_copy()
            budget -= 0 if values.is_made else values.bytes

    def _begin(self, record: Record, before: Record | None, *, is_first: bool) -> None:
        """Take one record's reference values. `before` is the same object's record from before `before_run`, if any.

        A tensor keeps the earlier checksum, so that what a hook has written to it at the start counts as a change.
        """
        if isinstance(record, Values) and isinstance(before, Values):
            vars(record).update(vars(before), name=record.name, root=record.root, holder=record.holder, pinned=set())
            record.is_made = record.is_made or bool(record.changes())
            return
        record.note()
        if is_first:
            record.describe()
        elif before is not None:
            record.built = before.built
        if isinstance(record, Values):
            record.is_made = not is_first and isinstance(record.live, torch.Tensor)
        elif isinstance(record, Contents) and record.size():
            if not is_scalar(record.kept[-1][0]) and self.names.of(record.kept[-1][0]) is None:
                record.note_rows()
            if record.size() > LONG_IN_DATASET and not isinstance(record.live, set):
                self.names.tables[record.name] = record.kept[-1]
        elif isinstance(record, Attributes):
            held = attributes_of(record.live).items()
            keys = [key for key, each in held if isinstance(each, Iterator) and not isinstance(each, io.IOBase)]
            self._iterators += [Place(record, key) for key in keys]

    def records(self, roots: Roots = None) -> list[Record]:
        """Those under `roots`, in the order of the walk."""
        return [each for root, some in self._by_root.items() if roots is None or root in roots for each in some]

    def place_of(self, entry: Mapping[str, Any]) -> Place | None:
        """Where an entry belongs. None if this job has no such place, or has declared it to be no state."""
        record = self._records.get(entry["owner"])
        if record is None or type(record).__name__ != entry["kind"]:
            return None
        return (
            None
            if isinstance(record, Attributes) and not record.is_state(entry["key"])
            else Place(record, entry["key"])
        )

    def attribute_of(self, place: Place) -> Place | None:
        """The attribute that a place is or lies in. None for a weight, and for a root that is a container."""
        holder = place.record if place.key is not None else self._records.get(place.record.holder)
        is_there = isinstance(holder, Attributes) and (place.key is not None or place.attribute in holder.table)
        return Place(holder, place.attribute) if holder is not None and is_there else None

    # What has changed

    def changed(self, roots: Roots = None) -> list[Place]:
        """The places that are state by now."""
        places = []
        for record in self.records(roots):
            keys = [None] if record.is_made or type(record) is Declared else record.changes()
            if keys or record.pinned:
                places += [Place(record, key) for key in [*keys, *sorted(record.pinned - set(keys), key=str)]]
        return places

    def watch(self, roots: Roots) -> Callable[[], list[Place]]:
        """Returns a function that lists the places which have changed from now on."""
        return _changes_in([each for each in self.records(roots) if type(each) is not Declared])

    def glance(self, roots: Roots) -> Callable[[], list[Place]]:
        """As `watch`, but quick enough for each step."""
        return _changes_in(self._nearest(roots))

    def remember(self, roots: Roots) -> Callable[[], None]:
        """Returns what takes back the changes that `glance` would see, but for those of reading."""
        pairs = [(each, each.anew()) for each in self._nearest(roots) if type(each) in (Attributes, Contents)]

        def undo() -> None:
            for record, twin in pairs:
                for key in twin.changes():
                    if Place(record, key) not in self.reading.places:
                        twin.put_back(key)

        return undo

    def _nearest(self, roots: Roots) -> list[Record]:
        """The first few of the small records. A setting lies near its root, and rows of data lie deeper."""
        key = None if roots is None else tuple(roots)
        if key not in self._near:
            small = [
                each for each in self.records(roots) if type(each) is not Declared and each.size() <= LONG_IN_DATASET
            ]
            self._near[key] = sorted(small, key=lambda each: (each.name.count("[") > 0, each.size() > _GLANCED))[
                :_GLANCED
            ]
        return [each for each in self._near[key] if each.size() <= LONG_IN_DATASET]

    def pack(self, places: Iterable[Place], *, copies: bool) -> tuple[Entries, list[str]]:
        """The entries for these places, and the names of those among them that can't be stored.

        Raises:
            CheckpointError: A `state_dict` has something that can't be stored.
        """
        packer = Packer(self.names, copies=copies)
        packed: dict[Place, dict[str, Any]] = {}
        lost: list[Place] = []
        caches = self.reading.caches(self.job.datasets, self.job.streams)
        for place in places:
            try:
                if place in caches or self._was_outside(place):
                    raise UnstorableError
                packed[place] = _entry(place, packer)
            except UnstorableError:
                if isinstance(place.record, Declared):
                    raise CheckpointError(
                        f"Can't save {place.name}: it holds a secret, or something that only code could load. "
                        "Store tensors, NumPy values, numbers, text, or lists and dicts of them."
                    ) from None
                lost.append(place)
        tied = self._tied_to(lost, caches, packed)
        entries = {place.name: entry for place, entry in packed.items() if place not in tied}
        return entries, [place.name for place in [*lost, *tied] if place not in caches]

    def capture(self, roots: Roots = None, *, copies: bool = False) -> Entries:
        """The state as it is now."""
        return self.pack(self.changed(roots), copies=copies)[0]

    def iterators(self) -> list[str]:
        """The attributes that have held an iterator from the start. How far that has come can't be seen or stored."""
        return [place.name for place in self._iterators]

    def _was_outside(self, place: Place) -> bool:
        """Whether it held a file or a handle at first. A resume that only overwrote that would not have closed it."""
        record = place.record
        return isinstance(record, Attributes) and is_outside(record.kept.get(str(place.key)))

    def _tied_to(self, lost: list[Place], caches: set[Place], packed: Collection[Place]) -> list[Place]:
        """The places that must start anew together with the `lost` ones.

        Code that opens a file or attaches a function on first use notes that in a flag. With the flag restored, it
        would never do so again. The same goes for a dataset's note of which shard it has open. And a plain object that
        has opened something is that something's wrapper.
        """
        opened = [each for each in lost if is_outside(each.value) or callable(each.value) or self._was_outside(each)]
        set_up = {place.record.holder for place in opened}
        filled = {place.record.holder for place in lost if place in caches}
        nested = [place for place in opened if place.record.is_nested]
        wrappers = {place.record.holder for place in nested if kind_of(type(place.value)) is Kind.RESOURCE}
        flags = [place for place in packed if place.key is not None and type(place.value) is bool]
        set_up |= self._attachers(flags, [place.value for place in opened if callable(place.value)]) if flags else set()
        tied = self.reading.describing(lost) | {
            place
            for place in flags
            if place.record.holder in set_up or (place.record.holder in filled and place in self.reading.places)
        }
        return [place for place in packed if place in tied or place.record.holder in wrappers]

    def _attachers(self, flags: list[Place], functions: list[Any]) -> set[str]:
        """The objects that may have set one of `functions` somewhere, or have added or removed a module's hook."""
        attached: list[tuple[Any, nn.Module | None]] = [(each, None) for each in functions]
        for record in self._modules:
            first, now = self._functions[record.name], functions_of(record.live)
            attached += [(each, record.live) for key, each in (first | now).items() if (key in first) != (key in now)]
        objects = [each for each in self.records() if isinstance(each, Attributes)] if attached else []
        found = set()
        for function, module in attached:
            function = getattr(function, "func", function)
            if package_of(function) not in ("torch", ENGINE):
                authors = [each for each in objects if _is_author(each.live, function)]
                suspects = [each.record for each in flags if _may_attach(each.record.live, function, module)]
                found |= {each.holder for each in authors or suspects}
        return found

    # Bringing it back

    def restore(self, entries: Entries, roots: Roots = None, *, skips_equal: bool = False) -> list[str]:
        """Make the state under `roots` that of `entries`. What can't be stored stays as it is.

        With `skips_equal`, a place that has its value already keeps the very objects that it has.
        Returns the names of the entries that this job has no place or no class for.
        """
        places = self.changed(roots)
        now = self.pack(places, copies=False)[0]
        for place in places:
            if place.name in now and place.name not in entries:
                place.record.pinned.discard(place.key)
                place.record.put_back(place.key)
        equal = [name for name in now.keys() & entries.keys() if skips_equal and _is_equal(now[name], entries[name])]
        return self.load(entries, roots, unless=equal)

    def load(self, entries: Entries, roots: Roots = None, unless: Collection[str] = ()) -> list[str]:
        """As `restore`, but the places that `entries` lacks stay as they are."""
        unpacker = Unpacker(self.names)
        missing = []
        for name, entry in entries.items():
            place = self.place_of(entry)
            try:
                value = unpacker.unpack(entry["value"]) if "value" in entry else GONE  # A later one may refer to it.
                if place is None and entry["owner"] not in self._records:
                    raise UnstorableError
                if place is not None and name not in unless and (roots is None or place.record.root in roots):
                    _load(place, value, entry)
            except UnstorableError:
                missing.append(name)
        return missing

    def beyond_return(self, entries: Entries, roots: Roots = None) -> list[str]:
        """The tensors that `restore` would have to put back, and has no copy of."""
        uncopied = [each for each in self.records(roots) if isinstance(each, Values) and each.copy is None]
        lacking = [each for each in uncopied if not each.is_made and each.name_of(None) not in entries]
        return [each.name for each in lacking if each.changes()]

    def adopt(self, places: Iterable[Place]) -> None:
        """Take what these places hold now for what they held at first."""
        for record, key in places:
            record.pinned.discard(key)
            if isinstance(record, Attributes) and key is not None:
                record.kept.pop(key, None)
                record.kept.update({} if record.value(key) is GONE else {key: record.value(key)})
            else:
                record.note()
                if isinstance(record, Values) and record.copy is not None:
                    record.keep_copy()

    @contextlib.contextmanager
    def as_of(self, entries: Entries, roots: Collection[str]) -> Iterator[None]:
        """A block in which the state under `roots` is that of `entries`. Afterwards the same objects are back."""
        now = self.capture(roots, copies=True)
        if now.keys() == entries.keys() and all(_is_equal(now[name], entries[name]) for name in now):
            yield
            return
        part = Job({name: self.job.roots[name] for name in roots if name in self.job.roots}, self._beside(roots))
        objects = Baseline(part, budget=SMALL_TENSOR)
        self.restore(entries, roots, skips_equal=True)
        try:
            yield
        finally:
            for record, key in objects.changed():
                record.put_back(key)
            self.restore(now, roots, skips_equal=True)

    def _beside(self, roots: Collection[str]) -> dict[str, Any]:
        """All that a walk of `roots` alone must not enter."""
        return self.job.outside | {each.name: each.live for each in self.records() if each.root not in roots}


def _entry(place: Place, packer: Packer) -> dict[str, Any]:
    """What a checkpoint stores of a place that has changed. An attribute that was deleted has no `value`."""
    record, key = place
    entry = {
        "root": record.root,
        "owner": record.name,
        "kind": type(record).__name__,
        "key": key,
        "built": record.built.get(key),
    }
    value = record.value(key)
    if value is not GONE:
        entry["value"] = packer.pack(place.name, key, value, keeps_views=isinstance(record, (Attributes, Contents)))
    return entry


def _is_equal(entry: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return mark_of(entry.get("value", GONE)) == mark_of(other.get("value", GONE))


def _load(place: Place, value: Any, entry: Mapping[str, Any]) -> None:
    record, key = place
    if isinstance(record, Values) and record.is_made and record.live.shape != value.shape:
        return  # It follows from a setting that the user has changed, as a schedule does from the run's length.
    record.load(key, value)
    record.built = record.built | {key: entry["built"]}
    if not isinstance(record, Declared) and key not in record.changes():
        record.pinned.add(key)


def _changes_in(records: list[Record]) -> Callable[[], list[Place]]:
    pairs = [(each, each.anew()) for each in records]
    return lambda: [Place(record, key) for record, twin in pairs for key in twin.changes()]


def _is_author(owner: Any, function: Any) -> bool:
    """Whether the function is a method of the object, or is defined inside one."""
    if inspect.ismethod(function):
        return function.__self__ is owner
    classes = tuple(f"{base.__qualname__}." for base in type(owner).__mro__ if package_of(base) == package_of(function))
    return str(getattr(function, "__qualname__", "")).startswith(classes)


def _may_attach(owner: Any, function: Any, module: nn.Module | None) -> bool:
    """Whether the object is of the function's package, and is no layer beside the `module` that has the function."""
    is_kin = package_of(function) in map(package_of, type(owner).__mro__)
    return is_kin and (not isinstance(owner, nn.Module) or any(each is module for each in owner.modules()))
