"""Collects the values of each iteration, and gives each reader their means since it last read."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..distributed.world import World
from .work import Work

_MAX_PENDING = 4096

Sums = dict[str, list[float]]


class LogBuffer:
    """Owns the logged values, as a sum and a count for each reader.

    Values on a GPU stay there until they are read, so that a step does not wait for the device.
    """

    def __init__(self, world: World, work: Work, *, is_global: bool = False) -> None:
        """With a global batch, every rank is given all ranks' values."""
        self._is_global = is_global
        self._diverted: list[tuple[str, Any, float]] | None = None
        self.output: dict[str, float] = {}  # The means that were read last.
        self.iteration = 0
        # With this set, a loss that is not finite goes to it and stays out of the means.
        self.on_non_finite: Callable[[str, float, int], None] | None = None
        self._world, self._work = world, work
        self._pending: list[tuple[str, Any, float, int, Any]] = []
        self._has_tensors = False
        self._readers: dict[str, Sums] = {}

    def update(self, values: Mapping[str, Any], count: float = 1) -> None:
        """Add numbers or tensors' means, each with the weight `count`."""
        for key, value in values.items():
            self.add(key, mean_of(value), count)

    def add(self, key: str, value: Any, count: float = 1) -> None:
        if self._diverted is None:
            self._add(key, value, count, 1.0)
        else:
            self._diverted.append((key, value.detach().clone() if isinstance(value, torch.Tensor) else value, count))

    @contextmanager
    def diverted(self) -> Iterator[list[tuple[str, Any, float]]]:
        """What `add` is given in the block goes to this list instead."""
        found, self._diverted = self._diverted, []
        try:
            yield self._diverted
        finally:
            self._diverted = found

    def _add(self, key: str, value: Any, count: float, weight: Any) -> Any:
        """Returns `weight`, or its value if that was needed."""
        value, kept = self._kept(value), 1.0
        if type(value) is not float or not math.isfinite(value):
            kept = self._kept(weight := weight() if callable(weight) else weight)
        self._pending.append((key, value, count, self.iteration, kept))
        if len(self._pending) >= _MAX_PENDING:
            self.flush()
        return weight

    def _kept(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return float(value)
        if value.is_cpu:
            return value.item()
        self._has_tensors = True
        return value.detach().clone()  # It may change before it is read.

    def add_outputs(self, outputs: Mapping[str, Any], weight: Any = 1.0) -> None:
        """Each scalar whose key contains "loss", and `log_vars`. In a batch of `weight` 0, NaN is no value at all.

        `weight` may be a function, which is called once at most, and only for a value that could be NaN.
        """
        for key, value in outputs.items():
            if key == "loss" and type(value) is torch.Tensor and not value.ndim:
                weight = self._add(key, value, 1, weight)
            elif key == "log_vars":
                for name, each in value.items():
                    weight = self._add(name, mean_of(each), 1, weight)
            elif _is_loss(key, value):
                weight = self._add(key, value, 1, weight)

    def add_reader(self, name: str) -> None:
        self.flush()
        self._readers.setdefault(name, {})

    def flush(self) -> None:
        """Sum in the order of arrival, so that the means don't depend on when this is called."""
        pending, self._pending = self._pending, []
        if self._has_tensors:
            self._has_tensors = False
            tensors = [each.reshape(()).float() for row in pending for each in row if isinstance(each, torch.Tensor)]
            numbers = iter(torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist())
            rows: Any = [[next(numbers) if isinstance(each, torch.Tensor) else each for each in row] for row in pending]
            pending = rows
        for key, value, count, iteration, weight in pending:
            if not math.isfinite(value):
                if not weight:
                    continue
                if self.on_non_finite is not None and "loss" in key:
                    self.on_non_finite(key, value, iteration)
                    continue
            for sums in self._readers.values():
                if (cell := sums.get(key)) is None:
                    cell = sums[key] = [0.0, 0.0]
                cell[0] += value * count
                cell[1] += count

    def read(self, name: str) -> dict[str, float]:
        """The means over iterations and ranks. On several ranks this is a collective, which shares `Work` too."""
        self.flush()
        own, self._readers[name] = self._readers[name], {}
        total: Sums = {}
        ranks = self._world.gather((own, self._work.own()))
        self._work.share([amounts for _, amounts in ranks])
        for sums, _ in ranks[:1] if self._is_global else ranks:
            for key, (value, count) in sums.items():
                cell = total.setdefault(key, [0.0, 0.0])
                cell[0] += value
                cell[1] += count
        self.output = {key: value / count for key, (value, count) in total.items() if count}
        return self.output

    def mark(self) -> Callable[[], None]:
        """Returns what takes back all that is added or read from now on. It does not wait for a device."""
        found = list(self._pending), self._has_tensors, copy.deepcopy(self._readers), self.output

        def go_back() -> None:
            self._pending, self._has_tensors, self._readers, self.output = found

        return go_back

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"readers": self._readers, "output": self.output}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending, self._has_tensors = [], False
        self._readers = {name: state["readers"].get(name, {}) for name in self._readers}
        self.output = state["output"]


def logged_in(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers that `add_outputs` takes."""
    listed = outputs.get("log_vars")
    means = {name: mean_of(each) for name, each in listed.items()} if isinstance(listed, Mapping) else {}
    losses = {key: value for key, value in outputs.items() if isinstance(key, str) and _is_loss(key, value)}
    return losses | {name: mean for name, mean in means.items() if is_scalar(mean)}


def _is_loss(key: str, value: Any) -> bool:
    return "loss" in key and key != "loss_weight" and is_scalar(value)


def mean_of(value: Any) -> Any:
    return value.detach().float().mean() if isinstance(value, torch.Tensor) and value.numel() != 1 else value


def is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float, np.number))
