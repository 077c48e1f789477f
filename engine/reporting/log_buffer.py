"""Collects the values of each iteration, and gives each reader their means since it last read."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..distributed.world import World

_MAX_PENDING = 4096

Sums = dict[str, list[float]]


class LogBuffer:
    """Owns the logged values, as a sum and a count for each reader.

    Values on a GPU stay there until they are read, so that a step does not wait for the device.
    """

    def __init__(self, world: World) -> None:
        self.output: dict[str, float] = {}  # The means that were read last.
        self.iteration = 0
        # With this set, a loss that is not finite goes to it and stays out of the means.
        self.on_non_finite: Callable[[str, float, int], None] | None = None
        self._world = world
        self._pending: list[tuple[str, Any, float, int]] = []
        self._has_tensors = False
        self._readers: dict[str, Sums] = {}

    def update(self, values: Mapping[str, Any], count: float = 1) -> None:
        """Add numbers or tensors' means, each with the weight `count`."""
        for key, value in values.items():
            is_many = isinstance(value, torch.Tensor) and value.numel() != 1
            self.add(key, value.detach().float().mean() if is_many else value, count)

    def add(self, key: str, value: Any, count: float = 1) -> None:
        if not isinstance(value, torch.Tensor):
            value = float(value)
        elif value.is_cpu:
            value = value.item()
        else:
            value, self._has_tensors = value.detach().clone(), True  # It may change before it is read.
        self._pending.append((key, value, count, self.iteration))
        if len(self._pending) >= _MAX_PENDING:
            self.flush()

    def add_outputs(self, outputs: Mapping[str, Any]) -> None:
        """Each scalar whose key contains "loss", and `log_vars`."""
        for key, value in outputs.items():
            if key == "loss" and type(value) is torch.Tensor and not value.ndim:
                self.add(key, value)
            elif key == "log_vars":
                self.update(value)
            elif "loss" in key and key != "loss_weight" and is_scalar(value):
                self.add(key, value)

    def add_reader(self, name: str) -> None:
        self.flush()
        self._readers.setdefault(name, {})

    def flush(self) -> None:
        """Sum in the order of arrival, so that the means don't depend on when this is called."""
        pending, self._pending = self._pending, []
        if self._has_tensors:
            self._has_tensors = False
            tensors = [value.reshape(()).float() for _, value, _, _ in pending if isinstance(value, torch.Tensor)]
            numbers = iter(torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist())
            pending = [
                (key, next(numbers) if isinstance(value, torch.Tensor) else value, count, at)
                for key, value, count, at in pending
            ]
        for key, value, count, iteration in pending:
            if self.on_non_finite is not None and not math.isfinite(value) and "loss" in key:
                self.on_non_finite(key, value, iteration)
                continue
            for sums in self._readers.values():
                if (cell := sums.get(key)) is None:
                    cell = sums[key] = [0.0, 0.0]
                cell[0] += value * count
                cell[1] += count

    def read(self, name: str) -> dict[str, float]:
        """The means over iterations and ranks. On several ranks this is a collective."""
        self.flush()
        own, self._readers[name] = self._readers[name], {}
        total: Sums = {}
        for sums in self._world.gather(own):
            for key, (value, count) in sums.items():
                cell = total.setdefault(key, [0.0, 0.0])
                cell[0] += value
                cell[1] += count
        self.output = {key: value / count for key, (value, count) in total.items() if count}
        return self.output

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"readers": self._readers, "output": self.output}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending, self._has_tensors = [], False
        self._readers = {name: state["readers"].get(name, {}) for name in self._readers}
        self.output = state["output"]


def is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float, np.number))
