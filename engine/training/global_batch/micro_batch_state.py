"""What the micro-batches of a global batch may leave in the modules and the trainer.

Each starts from the same state, and the first one's is kept. That is right for what all leave alike, such as a count of
calls. It is also what DDP does with a norm's statistics. But a queue that each has added its own samples to would lose
all but a few of them, so whatever else differs between them must not be read again.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import libraries
from ...errors import ConfigError, first_few
from ...state.attributes import Kind, kind_of, name_of_path
from ...state.marks import mark_of, mark_of_values
from ...state.savepoint import ContainerCopy, Savepoint
from ...state.withheld import Withheld
from ...torch_private import NORM_BASE, non_persistent_buffers
from ...trees import KeyPath

_KEEP_FIRST = (NORM_BASE, torch.ao.quantization.ObserverBase, torch.ao.quantization.FakeQuantizeBase)

# By name, what a micro-batch has changed: a checksum, and whether the next would build on it in any case.
Marks = dict[str, tuple[int, bool]]


class _Item(NamedTuple):
    """An attribute, or a value in a dict."""

    table: Any
    key: Any


class MicroBatchState:
    """Compares what the micro-batches of an iteration have left, and refuses the use of what differs.

    A buffer or another tensor that is changed in place counts as read again. An attribute may be a mere note, such as
    the latest attention map. So it gives way to a stand-in, which the next forward pass may overwrite and not use.
    """

    def __init__(self) -> None:
        self._items: dict[str, _Item] = {}  # Those that any micro-batch of this rank has changed.

    def marks(self, start: Savepoint, *, may_wait: bool) -> Marks:
        """What the micro-batch that has just ended has changed since `start`.

        Unless it `may_wait` for a GPU, it reads only those of its tensors that torch has counted a write to.
        """
        marks: Marks = {}
        for path, module in start.modules.items():
            attributes, buffers = module.table("attributes"), module.table("buffers")
            if (module.has_extra_state or attributes.has_changed()) and not _keeps_first(start, path):
                marks |= self._marks_of_items(path, attributes)
                if module.has_extra_state:
                    marks[name_of_path((*path, "get_extra_state()"))] = mark_of(module.module.get_extra_state()), True
            for key in buffers.changed_keys() if buffers.has_changed() else ():
                if not _keeps_first(start, path, key):
                    marks[name_of_path((*path, key))] = mark_of(dict(buffers.live.items()).get(key)), True
        for path, container in start.containers.items():
            if not container.has_changed() or _keeps_first(start, path):
                continue
            if isinstance(container.kept, dict):
                marks |= self._marks_of_items(path, container)
            elif mark_of(list(container.live)) != mark_of(container.earlier_items()):  # They may be equal, and new.
                marks[name_of_path(path)] = mark_of(container.live), _builds_on_itself(container)
        for path, value in (start.buffers | start.values).items():
            is_exempt = _keeps_first(start, path, path[-1] if path in start.buffers else None)
            if not is_exempt and kind_of(type(value.live)) is not Kind.GENERATOR and (may_wait or value.has_changed()):
                now = mark_of_values(value.live)
                marks |= {} if now == mark_of_values(value.kept) else {name_of_path(path): (mark_of(now), True)}
        return marks

    def _marks_of_items(self, path: KeyPath, container: ContainerCopy) -> Marks:
        marks = {}
        for key in container.changed_keys() if container.has_changed() else ():
            name = name_of_path((*path, key))
            self._items[name] = _Item(container.live, key)
            marks[name] = mark_of(container.live.get(key)), False
        return marks

    def judge(self, all_marks: list[Marks]) -> None:
        """Once every rank has the first micro-batch's state. `all_marks` are those of all micro-batches."""
        names = dict.fromkeys(name for marks in all_marks for name in marks)
        differing = [name for name in names if len({marks.get(name, (None,))[0] for marks in all_marks}) > 1]
        carried = [name for name in differing if any(marks[name][1] for marks in all_marks if name in marks)]
        if carried:
            raise ConfigError(_refusal(carried))
        for name in self._items.keys() & differing:
            table, key = self._items[name]
            if key in table and type(table[key]) is not Withheld:
                table[key] = Withheld(table[key], _refusal([name]), lasting=False)

    def release(self) -> None:
        """The loop is left. What is still withheld gets the first micro-batch's value, for the user to look at."""
        for table, key in self._items.values():
            if type(table.get(key)) is Withheld and not table[key].withheld_lasts:
                table[key] = table[key].withheld_value
        self._items = {}


def _keeps_first(start: Savepoint, path: KeyPath, buffer: str | None = None) -> bool:
    """Whether the state at `path`, or its `buffer`, is that of a norm or an observer, or a library's cache."""
    module = next(_holders(start.modules, path), None)
    if module is None:
        return False
    is_saved = buffer is not None and buffer not in non_persistent_buffers(module)
    return isinstance(module, _KEEP_FIRST) or (not is_saved and libraries.keeps_only_caches(module))


def _holders(modules: Mapping[KeyPath, Any], path: KeyPath) -> Iterator[nn.Module]:
    return (modules[path[:end]].module for end in range(len(path), 0, -1) if path[:end] in modules)


def _builds_on_itself(container: ContainerCopy) -> bool:
    """Whether a list has items from before, as one that each forward pass empties has not. Small ints are shared."""
    before = {id(item) for item in container.kept if type(item) not in (int, bool, str, type(None))}
    now, count = list(container.live), len(container.kept)
    has_grown = 0 < count < len(now) and all(map(operator.is_, container.kept, now))
    return has_grown or not before.isdisjoint(map(id, now))


def _refusal(names: Iterable[str]) -> str:
    return (
        f"The micro-batches of a global batch leave different values in {first_few(names)}, and only the first one's "
        "can be kept. To accept that, as DDP does with rank 0's buffers, set `train.dataloader.buffers: first`. An "
        "attribute that has no effect on training can be named in its class's `_not_saved`. A queue or a centre "
        "that is to see every sample belongs in a `batch_loss`."
    )
