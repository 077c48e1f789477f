"""Looks at each update's loss and gradient norm before it is made."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...distributed.parallel import Parallel
from ...optim.clipping import norm_of
from ...optim.optimization import DEFAULT
from ...optim.spikes import SpikeRules, is_spike
from ...optim.updater import Updater
from ...reporting.work import Work

_SIZE = "size"  # Among the healthy values: how much data each window had.


class Spike(NamedTuple):
    """What was too large. A value that is not finite is None."""

    cause: str
    value: float | None


class Dropped(BaseException):
    """Leaves the step, through the user's code too. Without a spike, the window has run into a skipped range."""

    def __init__(self, spike: Spike | None) -> None:
        self.spike = spike


@dataclass
class SpikeWatch:
    """Owns the last healthy values. Every rank has the same, and so comes to the same verdict."""

    parallel: Parallel
    work: Work
    rules: SpikeRules | None = None
    healthy: dict[str, list[float]] = field(default_factory=dict)
    passed: int = 0  # The updates of the open window.
    has_judged: bool = False
    _samples_before: int = field(default=0, init=False)
    _norm: torch.Tensor | None = field(default=None, init=False)

    def begin_window(self) -> None:
        self.passed, self._samples_before = 0, self.work.samples

    def measure(self, updater: Updater) -> None:
        """Before clipping, unless that finds the norm anyway."""
        is_found = updater.clip is not None and updater.clip.max_norm is not None
        self._norm = None if is_found else norm_of(updater.parameters, updater.exact_among)

    def judge(self, updater: Updater, norms: Mapping[str, torch.Tensor]) -> None:
        """Raises `Dropped` for a spike. It waits for the device, once.

        A short window is noisy, so its values count by its share of a usual one.
        """
        assert self.rules is not None
        own = "" if updater.name == DEFAULT else f"/{updater.name}"
        (size, values), self.has_judged = self._values(updater, norms, own), True
        usual = statistics.median(self.healthy.get(_SIZE + own) or [size])
        share = size / usual if 0 < size < usual else 1
        for name, value in values.items():
            if is_spike(value * share, healthy := self.healthy.get(name, ()), self.rules.sigma):
                if not math.isfinite(value):
                    raise Dropped(Spike(f"{name} is {value}", None))
                raise Dropped(Spike(f"{name} is {value:.4g}, and was {max(healthy):.4g} at most", value))
        for name, value in {_SIZE + own: size, **(values if share > 0.5 else {})}.items():
            self.healthy[name] = [*self.healthy.get(name, ()), value][-self.rules.history :]
        self.passed += 1

    def _values(self, updater: Updater, norms: Mapping[str, torch.Tensor], own: str) -> tuple[float, dict[str, float]]:
        """The window's size, and what is judged."""
        assert updater.loss is not None
        norms = {**norms, **({} if self._norm is None else {f"grad_norm{own}": self._norm})}
        loss, divisors = updater.loss.reshape(()).float() / updater.batches, updater.global_divisors
        size = self.work.samples - self._samples_before if divisors is None else math.prod(divisors)
        others = (norm.float().to(loss.device, non_blocking=loss.is_cuda) for norm in norms.values())
        found = torch.stack([loss, (loss.new_zeros(()) + size).float(), *others])
        mean, size, *lengths = (found if divisors is not None else self.parallel.mean(found)).tolist()
        is_overflow = updater.scaler is not None and not all(map(math.isfinite, lengths))  # The scaler's business.
        return size, {f"loss{own}": mean} | ({} if is_overflow else dict(zip(norms, lengths, strict=True)))
