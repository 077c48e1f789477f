"""Collects what each iteration logs, and gives each logger the means since it last read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from ..distributed.world import unless_contact_is_lost
from ..errors import ConfigError, DivergedError
from ..plan import RunPlan
from .throughput import Throughput

_MAX_PENDING = 4096

Sums = dict[str, list[float]]  # For each key, the sum of its weighted values and that of their weights.


class LogBuffer:
    """The logged values, as a sum and a count for each reader. Hooks have it as `trainer.log_buffer`.

    Values on a GPU stay there until they are read, so that a step does not wait for the device.

    Args:
        plan: With a global batch every rank is given all ranks' values. Else they meet when they are read.
        on_non_finite: Gets the key, the value and the iteration of a loss that is not finite, in place of the means.

    Attributes:
        output: The means that were read last.
        iteration: The one that values are added to, from 1.
    """

    def __init__(self, plan: RunPlan, on_non_finite: Callable[[str, float, int], None]) -> None:
        self.output: dict[str, float] = {}
        self.iteration = 0
        self.throughput = Throughput(plan.device, is_global=plan.is_global)
        self._world = plan.world
        self._is_global = plan.is_global
        self._on_non_finite = on_non_finite
        self._pending: list[tuple[str, Any, float, int, Any]] = []  # Key, value, count, iteration, batch's weight.
        self._has_tensors = False
        self._readers: dict[str, Sums] = {}
        self._diverted: list[tuple[str, Any, float]] | None = None

    def update(self, values: Mapping[str, Any], count: float = 1) -> None:
        """Log numbers, or the means of tensors, each with the weight `count`."""
        for key, value in values.items():
            self.add(key, mean_of(value), count)

    def add(self, key: str, value: Any, count: float = 1) -> None:
        """Log one number, or a tensor that has one, with the weight `count`."""
        if self._diverted is None:
            self._add(key, value, count, 1.0)
        else:
            self._diverted.append((key, value.detach().clone() if isinstance(value, torch.Tensor) else value, count))

    def add_outputs(self, outputs: Mapping[str, Any], weight: Any, samples: Callable[[], int]) -> None:
        """Log each scalar whose key contains "loss", and `log_vars`, which count by the batch's `samples`.

        `weight` gives the batch's weight. Where that is 0, NaN is no value at all. It is called once at most, and only
        for a value that could be NaN.
        """
        for key, value in outputs.items():
            if key == "loss" and type(value) is torch.Tensor and not value.ndim:
                weight = self._add(key, value, 1, weight)
            elif key == "log_vars":
                for name, each in log_vars_in(outputs).items():
                    weight = self._add(name, each, samples(), weight)
            elif _is_loss(key, value):
                weight = self._add(key, value, 1, weight)

    def _add(self, key: str, value: Any, count: float, weight: Any) -> Any:
        """Returns `weight`, or its value if that was needed."""
        value = self._kept(value)
        is_finite = type(value) is float and math.isfinite(value)
        if not is_finite and callable(weight):
            weight = weight()
        self._pending.append((key, value, count, self.iteration, 1.0 if is_finite else self._kept(weight)))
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

    @contextmanager
    def diverted(self) -> Iterator[list[tuple[str, Any, float]]]:
        """What `add` is given in the block goes to this list instead."""
        found = self._diverted
        self._diverted = []
        try:
            yield self._diverted
        finally:
            self._diverted = found

    def means_of(self, rows: Sequence[tuple[str, Any, float]]) -> dict[str, float]:
        """The means of what `diverted` has collected on all ranks. A collective."""
        ranks = self._world.gather([(key, float(value), count) for key, value, count in rows])
        sums: Sums = {}
        for key, value, count in ranks[0] if self._is_global else [row for rank in ranks for row in rank]:
            total, counted = sums.get(key) or (0.0, 0.0)
            sums[key] = [total + value * count, counted + count]
        return {key: total / counted for key, (total, counted) in sums.items() if counted}

    def add_reader(self, name: str) -> None:
        """Keep sums under `name` from now on."""
        self.flush()
        self._readers.setdefault(name, {})

    def flush(self) -> None:
        """Add the pending values to the sums. They go in order, so the means don't depend on when this is called."""
        pending: Any = self._pending
        self._pending = []
        if self._has_tensors:
            self._has_tensors = False
            tensors = [each.reshape(()).float() for row in pending for each in row if isinstance(each, torch.Tensor)]
            numbers = iter(torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist())
            pending = [[next(numbers) if isinstance(each, torch.Tensor) else each for each in row] for row in pending]
        for key, value, count, iteration, weight in pending:
            if not math.isfinite(value):
                if not weight:
                    continue
                if "loss" in key:
                    self._on_non_finite(key, value, iteration)
                    continue
            for sums in self._readers.values():
                total, counted = sums.get(key) or (0.0, 0.0)
                sums[key] = [total + value * count, counted + count]

    def flush_on_all_ranks(self) -> None:
        """A collective. If losses that are not finite stop some ranks, all raise the error of the earliest.

        One rank's bad batch spoils the weights, so that the others have a NaN an iteration later.
        """
        if self._is_global or self._world.size == 1:
            self.flush()
            return
        own = None
        try:
            self.flush()
        except DivergedError as error:
            own = error
        if self._world.any(own is not None):
            raise min(filter(None, self._world.gather(own)), key=lambda error: error.args[1])

    def read(self, name: str) -> dict[str, float]:
        """The means over iterations and ranks since `name` last read. A collective, which shares the throughput too."""
        self.flush_on_all_ranks()
        ranks = [(self._readers[name], self.throughput.own())]
        # With a global batch the others add only their memory, and an update that is made must reach its end.
        with unless_contact_is_lost() if self._is_global else nullcontext():
            ranks = self._world.gather(ranks[0])
        self._readers[name] = {}
        self.throughput.share([amounts for _, amounts in ranks])
        totals: Sums = {}
        for sums, _ in ranks[:1] if self._is_global else ranks:
            for key, (value, count) in sums.items():
                total, counted = totals.get(key) or (0.0, 0.0)
                totals[key] = [total + value, counted + count]
        self.output = {key: value / count for key, (value, count) in totals.items() if count}
        return self.output

    def unread_names(self) -> list[str]:
        """The names of the values that some reader has yet to get."""
        return sorted({row[0] for row in self._pending}.union(*self._readers.values()))

    def remember(self) -> Callable[[], None]:
        """Returns what takes back all that is added or read from now on. It does not wait for a device."""
        pending, has_tensors, output = list(self._pending), self._has_tensors, self.output
        readers = {name: dict(sums) for name, sums in self._readers.items()}
        throughput = dict(vars(self.throughput))

        def undo() -> None:
            self._pending, self._has_tensors, self.output = list(pending), has_tensors, output
            self._readers = {name: dict(sums) for name, sums in readers.items()}
            vars(self.throughput).update(throughput)

        return undo

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"readers": self._readers, "output": self.output}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending = []
        self._has_tensors = False
        self._readers = {name: state["readers"].get(name, {}) for name in self._readers}
        self.output = state["output"]


def logged_in(outputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The numbers that `add_outputs` takes: the losses, and the `log_vars`."""
    losses = {key: value for key, value in outputs.items() if isinstance(key, str) and _is_loss(key, value)}
    return losses, {name: mean for name, mean in log_vars_in(outputs).items() if is_scalar(mean)}


def log_vars_in(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The `log_vars` among a step's outputs, with each tensor of several numbers as its mean."""
    listed = outputs.get("log_vars")
    if listed is not None and not isinstance(listed, Mapping):
        raise ConfigError(f"log_vars must be a dict of names and numbers, found {type(listed).__name__}.")
    return {name: mean_of(each) for name, each in (listed or {}).items()}


def _is_loss(key: str, value: Any) -> bool:
    return "loss" in key and key != "loss_weight" and is_scalar(value)


def mean_of(value: Any) -> Any:
    """The mean of a tensor with several numbers. Anything else is returned as it is."""
    return value.detach().float().mean() if isinstance(value, torch.Tensor) and value.numel() != 1 else value


def is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float, np.number))
