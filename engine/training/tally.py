"""What the micro-batches of an iteration have given, on every rank and in their order, and the means of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..distributed.world import World, in_turn
from ..errors import ConfigError
from ..reporting.log_buffer import is_scalar, mean_of
from ..trees import map_leaves, map_tensors

Number = float | torch.Tensor  # A tensor is on a device, where it stays so that the step waits for nothing.


class Term(NamedTuple):
    """A micro-batch's loss for one optimizer."""

    loss: Number
    weight: Number
    is_by_samples: bool


@dataclass
class Entry:
    """One micro-batch's numbers."""

    weight: Number = 0.0
    outputs: dict[Any, Number] = field(default_factory=dict)
    log_vars: dict[str, Number] = field(default_factory=dict)
    tensors: list[Any] = field(default_factory=list)  # The outputs that were tensors.
    terms: dict[int, Term] = field(default_factory=dict)  # By the optimizer's key.
    logged: list[tuple[str, Number, float]] = field(default_factory=list)  # Straight into the log buffer.

    def note_outputs(self, outputs: Mapping[str, Any], weight: Any) -> None:
        self.weight = as_number(weight)
        self.outputs = {key: as_number(value) for key, value in outputs.items() if _is_real(value)}
        self.log_vars = {key: as_number(mean_of(value)) for key, value in (outputs.get("log_vars") or {}).items()}
        self.tensors = [key for key in self.outputs if isinstance(outputs[key], torch.Tensor)]


class MeanOutputs(dict[str, Any]):
    """`train_outputs` in an iteration's stages."""

    def __missing__(self, key: str) -> Any:
        raise KeyError(f"{key}: with a global batch, only scalars are outputs of an iteration. Use after_micro_batch.")


class _Slot(int):
    """Stands for a number on a device."""


class Tally:
    """Owns the entries of all micro-batches. Building it is a collective, by which each rank's `note` travels too."""

    def __init__(self, own: list[Entry], note: Any, world: World, device: torch.device) -> None:
        self._device = device
        if world.size == 1:
            self.entries, self.notes = own, [note]
            return
        held: list[torch.Tensor] = []

        def hold(tensor: torch.Tensor) -> _Slot:
            held.append(tensor.to(device))
            return _Slot(len(held) - 1)

        plain = [vars(entry) if device.type == "cpu" else map_tensors(hold, vars(entry)) for entry in own]
        ranks = world.gather((plain, len(held), note))
        self.notes = [note for _, _, note in ranks]
        entries = [entries for entries, _, _ in ranks]
        if most := max(count for _, count, _ in ranks):
            table = torch.empty(world.size, most, dtype=torch.float32, device=device)
            dist.all_gather(list(table), torch.stack(held + [table.new_zeros(())] * (most - len(held))))
            entries = [_filled(some, row) for some, row in zip(entries, table, strict=True)]
        self.entries = [Entry(**fields) for fields in in_turn(entries)]

    def weight(self) -> Number:
        return self._sum([entry.weight for entry in self.entries])

    def outputs(self) -> MeanOutputs:
        """Each scalar's mean over the micro-batches that have it, by their weights. `loss_weight` is their sum."""
        means = MeanOutputs(self._means((entry.outputs, entry.weight) for entry in self.entries))
        if "loss_weight" in means:
            means["loss_weight"] = self.weight()
        for key in {key for entry in self.entries for key in entry.tensors}:
            means[key] = self._as_tensor(means[key], torch.device("cpu"))
        if log_vars := self._means((entry.log_vars, entry.weight) for entry in self.entries):
            means["log_vars"] = log_vars
        return means

    def term(self, key: int) -> tuple[torch.Tensor, Number] | None:
        """An optimizer's mean loss and whole weight, if it was given any."""
        if not (terms := [entry.terms[key] for entry in self.entries if key in entry.terms]):
            return None
        if len({term.is_by_samples for term in terms}) > 1:
            raise ConfigError("Either every micro-batch of an iteration has a loss_weight, or none.")
        weights = [term.weight for term in terms]
        mean = self._mean([term.loss for term in terms], weights, of_nothing=0.0)
        return self._as_tensor(mean, self._device), self._sum(weights)

    def _means(self, rows: Iterable[tuple[Mapping[Any, Number], Number]]) -> dict[Any, Number]:
        columns: dict[Any, tuple[list[Number], list[Number]]] = {}
        for row, weight in rows:
            for key, value in row.items():
                values, weights = columns.setdefault(key, ([], []))
                values.append(value)
                weights.append(weight)
        return {key: self._mean(*column, of_nothing=math.nan) for key, column in columns.items()}

    def _mean(self, values: Sequence[Any], weights: Sequence[Any], of_nothing: float) -> Number:
        """In a micro-batch of weight 0, a value may be 0/0."""
        if not any(isinstance(each, torch.Tensor) for each in (*values, *weights)):
            total = self._sum([value * weight for value, weight in zip(values, weights, strict=True) if weight])
            return total / self._sum(weights) if any(weights) else of_nothing
        column, shares = self._stacked(values), self._stacked(weights)
        mean = (column * shares).masked_fill(shares == 0, 0).sum() / shares.sum()
        return mean.masked_fill(shares.sum() == 0, of_nothing)

    def _sum(self, numbers: Sequence[Any]) -> Number:
        if any(isinstance(each, torch.Tensor) for each in numbers):
            return self._stacked(numbers).sum()
        return math.fsum(numbers) if all(map(math.isfinite, numbers)) else float(sum(numbers))

    def _stacked(self, numbers: Sequence[Number]) -> torch.Tensor:
        return torch.stack([self._as_tensor(each, self._device) for each in numbers])

    @staticmethod
    def _as_tensor(number: Number, device: torch.device) -> torch.Tensor:
        if isinstance(number, torch.Tensor):
            return number
        # A fill, unlike a copy, does not wait for the device. But it refuses what the cast would make infinite.
        return torch.full((), torch.tensor(number, dtype=torch.float32, device="cpu").item(), device=device)


def as_number(value: Any) -> Number:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().reshape(()).to(torch.float32, copy=True)
    return float(value.item() if isinstance(value, torch.Tensor) else value)


def _is_real(value: Any) -> bool:
    return is_scalar(value) and not (isinstance(value, torch.Tensor) and value.is_complex())


def _filled(entries: Any, numbers: torch.Tensor) -> Any:
    return map_leaves(lambda leaf: numbers[int(leaf)] if type(leaf) is _Slot else leaf, entries)
