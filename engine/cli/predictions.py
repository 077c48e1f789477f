"""Splits a model's outputs by sample, and writes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch

from ..errors import EngineError
from ..storage.json_lines import json_line
from ..trees import leaves, map_leaves

_ADVICE = "For other outputs, call trainer.predict with a saving_fn of your own."


class Predictions:
    """Collects the model's outputs sample by sample, and writes them to one file.

    An output is kept if it has one entry for each sample of its batch, which a loss has not.
    """

    def __init__(self, file: BinaryIO, *, as_lines: bool) -> None:
        self.count = 0
        self._file, self._as_lines = file, as_lines
        self._batches: dict[str, list[Any]] | None = None

    def add(self, inputs: Any, outputs: Any) -> None:
        fields = _fields(outputs)
        if self._as_lines and "index" in fields:  # A line has the sample's number under that key.
            fields["output.index"] = fields.pop("index")
        size = _batch_size(inputs, fields)
        fields = {name: value for name, value in fields.items() if _length(value) == size}
        if self._batches is None:
            self._batches = {name: [] for name in fields}
        if lacking := self._batches.keys() - fields.keys():
            raise EngineError(f"The model's output {lacking.pop()!r} has no entry for each sample. {_ADVICE}")
        for name, batches in self._batches.items():
            fields[name] = map_leaves(_as_list if self._as_lines else _as_tensor, fields[name])
            if not self._as_lines:
                batches.append(fields[name])
        if self._as_lines:
            for index in range(size):
                self._write_line({"index": self.count + index, **{name: fields[name][index] for name in self._batches}})
        self.count += size

    def _write_line(self, row: dict[str, Any]) -> None:
        self._file.write(json_line(row).encode())

    def finish(self, expected: int | None) -> None:
        if not self.count:
            raise EngineError("The dataset gives no batch: it is empty.")
        if expected not in (None, self.count):
            raise EngineError(f"The model gave {self.count} outputs for {expected} samples. {_ADVICE}")
        if not self._as_lines:
            torch.save({name: _joined(batches) for name, batches in (self._batches or {}).items()}, self._file)


def _fields(outputs: Any, prefix: str = "") -> dict[str, Any]:
    """A tuple is several outputs, and a list is one output with an entry for each sample."""
    if isinstance(outputs, Mapping):
        named = {f"{prefix}.{key}" if prefix else str(key): value for key, value in outputs.items()}
    elif isinstance(outputs, tuple) and hasattr(outputs, "_asdict"):
        return _fields(outputs._asdict(), prefix)
    elif dataclasses.is_dataclass(outputs):
        return _fields({field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}, prefix)
    elif isinstance(outputs, tuple):
        named = {f"{prefix or 'output'}.{index}": value for index, value in enumerate(outputs)}
    else:
        return {prefix or "output": outputs}
    return {name: leaf for key, value in named.items() for name, leaf in _fields(value, key).items()}


def _batch_size(inputs: Any, fields: dict[str, Any]) -> int:
    parts = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, (list, tuple)) else ()
    lengths = [_length(value) for value in fields.values()]
    for size in map(_length, [*parts, inputs, *(leaf for _, leaf in leaves(inputs))]):
        if size and size in lengths:
            return size
    raise EngineError(
        f"None of the model's outputs ({', '.join(fields)}) has an entry for each sample of a batch. "
        "Return the predictions too, as in {'loss': loss, 'logits': logits}."
    )


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0 else None


def _as_list(leaf: Any) -> Any:
    return leaf.tolist() if hasattr(leaf, "tolist") else leaf


def _as_tensor(leaf: Any) -> Any:
    """A copy, since a view would bring all of its storage along. NumPy's values would need unsafe loading."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return torch.tensor(leaf) if leaf.dtype.kind in "biuf" else leaf.tolist()
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf


def _joined(batches: list[Any]) -> Any:
    """One tensor, or a list of samples if their shapes differ."""
    if all(isinstance(batch, torch.Tensor) and batch.shape[1:] == batches[0].shape[1:] for batch in batches):
        return torch.cat(batches)
    return [sample for batch in batches for sample in batch]
