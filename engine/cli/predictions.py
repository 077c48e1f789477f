"""The work of `engine predict`: runs a model over a dataset, splits its outputs by sample, and writes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from ..builder import build_trainer
from ..data.source import is_indexed
from ..errors import EngineError
from ..setup.datasets import split_named
from ..storage.json_lines import json_line
from ..trees import leaves, map_leaves
from .arguments import read_config, trainer_arguments

_ADVICE = "For other outputs, call trainer.predict with a saving_fn of your own."
_IN_ORDER = ["shuffle=false", "drop_last=false", "sampler=null", "batch_sampler=null"]


def predict_split(
    file: Path, overrides: list[str], split: str | None, checkpoint: str, device: str | None, predictions: Predictions
) -> str:
    """Give `predictions` the model's outputs for one of a config's datasets, in order, and return that one's name."""
    config = read_config(file, overrides)
    name = split or ("test" if config.settings.dataset.get("test") is not None else "val")
    spec, place = split_named(config, name)
    overrides = [*overrides, *(f"evaluation.dataloader.{setting}" for setting in _IN_ORDER)]
    trainer = build_trainer(None, trainer_arguments(file, overrides, device=device))
    dataset = trainer._engine_core.state.feeds.build(spec, place)
    if not is_indexed(dataset) and config.settings.evaluation.dataloader.workers_per_gpu:
        del trainer  # Its workers would interleave their shares of the stream.
        overrides.append("evaluation.dataloader.workers_per_gpu=0")
        trainer = build_trainer(None, trainer_arguments(file, overrides, device=device))
    if trainer.world.size > 1:
        raise EngineError("predict writes one file in order, so start it as one process, without a launcher.")
    trainer.predict(dataset, predictions.add, checkpoint)
    predictions.finish(len(dataset) if is_indexed(dataset) else None)
    return name


class Predictions:
    """Collects a model's outputs batch by batch, and writes them to one file, sample by sample.

    An output is kept if it has one entry for each sample of its batch. So a loss is left out.

    Args:
        file: The open output file.
        as_lines: Write a JSON line for each sample at once. Otherwise `finish` saves one tensor for each output.
    """

    def __init__(self, file: BinaryIO, *, as_lines: bool) -> None:
        self.count = 0
        self._file = file
        self._as_lines = as_lines
        self._batches: dict[str, list[Any]] = {}  # By output. The first batch decides which outputs are kept.

    def add(self, inputs: Any, outputs: Any) -> None:
        """Take the outputs of one batch. This is the `saving_fn` of `trainer.predict`.

        Raises:
            EngineError: No output has an entry for each sample, or one that had so in the first batch now has not.
        """
        fields = _fields(outputs)
        if self._as_lines and "index" in fields:  # A line has the sample's number under that key.
            fields["output.index"] = fields.pop("index")
        size = _batch_size(inputs, fields)
        fields = {name: value for name, value in fields.items() if _length(value) == size}
        self._batches = self._batches or {name: [] for name in fields}
        for name, batches in self._batches.items():
            if name not in fields:
                raise EngineError(f"The model's output {name!r} has no entry for each sample. {_ADVICE}")
            if not self._as_lines:
                batches.append(map_leaves(_as_tensor, fields[name]))
        if self._as_lines:
            columns = {name: map_leaves(_as_list, fields[name]) for name in self._batches}
            for index in range(size):
                row = {name: column[index] for name, column in columns.items()}
                self._file.write(json_line({"index": self.count + index, **row}).encode())
        self.count += size

    def finish(self, expected: int | None) -> None:
        """Check that there were `expected` samples, if that number is known, and write what is not yet written."""
        if not self.count:
            raise EngineError("The dataset gives no batch: it is empty.")
        if expected not in (None, self.count):
            raise EngineError(f"The model gave {self.count} outputs for {expected} samples. {_ADVICE}")
        if not self._as_lines:
            torch.save({name: _joined(batches) for name, batches in self._batches.items()}, self._file)


def _fields(outputs: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten a model's outputs into one mapping with dotted names.

    A tuple counts as several outputs, but a list as one output with an entry for each sample.
    """
    if isinstance(outputs, tuple) and hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    elif dataclasses.is_dataclass(outputs) and not isinstance(outputs, Mapping):
        outputs = {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
    if isinstance(outputs, Mapping):
        named = {f"{prefix}.{key}" if prefix else str(key): value for key, value in outputs.items()}
    elif isinstance(outputs, tuple):
        named = {f"{prefix or 'output'}.{index}": value for index, value in enumerate(outputs)}
    else:
        return {prefix or "output": outputs}
    return {name: leaf for key, value in named.items() for name, leaf in _fields(value, key).items()}


def _batch_size(inputs: Any, fields: dict[str, Any]) -> int:
    """The number of samples in a batch: the first length among its inputs that one of the outputs has too."""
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
    """A leaf in the form in which it is saved.

    A tensor is copied, since a view would bring all of its storage along. NumPy's values would need unsafe loading.
    """
    if isinstance(leaf, (np.ndarray, np.generic)):
        return torch.tensor(leaf) if leaf.dtype.kind in "biuf" else leaf.tolist()
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf


def _joined(batches: list[Any]) -> Any:
    """Join an output's batches into one tensor, or into a list of samples if their shapes differ."""
    if all(isinstance(batch, torch.Tensor) and batch.shape[1:] == batches[0].shape[1:] for batch in batches):
        return torch.cat(batches)
    return [sample for batch in batches for sample in batch]
