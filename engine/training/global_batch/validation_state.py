"""What the validation batches of a run with a global batch may leave in the modules and the trainer.

Which batches a rank has scored depends on the number of ranks, so neither a score nor training may build on what they
leave. Each batch finds the state that the pass has found, and so does the next training batch.

In between, hooks may want to read it. They find what has been collected in a metric, a list or a dict, and the last
batch's notes, such as an attention map. A sum would have the last batch alone, so using one is an error.
"""

from __future__ import annotations

from typing import Any

import torch

from ... import libraries
from ...state.attributes import GENERATORS, Kind, name_of_path
from ...state.savepoint import ContainerCopy, Savepoint, set_items
from ...state.withheld import Withheld
from ...trees import KeyPath


class ValidationState:
    """The state of `roots` before one pass over validation data."""

    def __init__(self, roots: dict[str, Any]) -> None:
        start = self.start = Savepoint(roots)
        start.leave_out([path for path, each in start.modules.items() if libraries.is_metric(type(each.module))])
        self._collections = {path for path, kind, _ in start.found if kind in (Kind.DICT, Kind.COLLECTION, Kind.TABLE)}
        self._left: list[tuple[ContainerCopy, dict[Any, Any]]] = []  # In each mapping, what the pass has left.
        self._grown: list[ContainerCopy] = []

    def before_next_batch(self) -> None:
        """Put back what the last batch has changed, but for what it has added to a collection."""
        start = self.start
        for module in start.modules.values():
            module.restore()
        for path, container in start.containers.items():
            if path not in self._collections or not container.has_only_grown():
                container.restore()
        for value in start.values.values():
            value.restore()

    def end_pass(self) -> list[str]:
        """Withhold the sums until `put_back`, and return their names."""
        start = self.start
        written = [
            path for path, each in start.values.items() if not isinstance(each.live, GENERATORS) and each.has_changed()
        ]
        for value in start.values.values():
            value.restore()
        tables = {path: module.table("attributes") for path, module in start.modules.items()} | start.containers
        names = []
        for path, table in tables.items():
            if not isinstance(table.kept, dict):
                self._grown += [table] if table.has_changed() else []
                continue
            keys = [key for key in table.changed_keys() if key != "training"] if table.has_changed() else []
            sums = [key for key in keys if _is_number(table.kept.get(key))]
            sums += [each[-1] for each in written if each[:-1] == path and each[-1] in table.kept]
            for key in sums:
                names.append(name_of_path((*path, key)))
                table.live[key] = Withheld(table.kept[key], _refusal((*path, key)), lasting=False)
            self._left += [(table, {key: table.live.get(key) for key in keys + sums})] if table.has_changed() else []
        return names

    def put_back(self, *, keeps_notes: bool) -> None:
        """What a hook has set since the pass stays. With `keeps_notes`, all stays but the stand-ins."""
        for table, left in self._left:
            keys = [key for key, value in left.items() if table.live.get(key) is value]
            set_items(table.live, [key for key in keys if not keeps_notes or type(left[key]) is Withheld], table.kept)
            if not table.changed_keys():  # Its order may still be another.
                table.restore()
        for container in () if keeps_notes else self._grown:
            if container.live:  # Else a hook has emptied it.
                container.restore()


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _refusal(path: KeyPath) -> str:
    return (
        f"Validation batches have changed {name_of_path(path)}. With a global batch it is put back after each, so that "
        "no score depends on the ranks. To add up over them, use a metric or a hook's after_val_iter, or name it in "
        "its class's `_not_saved`."
    )
