"""Looks at each update's loss and gradient norm before it is made."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...distributed.world import World
from ...optim.clipping import norm_of
from ...optim.optimization import DEFAULT, Updater
from ...optim.spikes import SpikeRules, is_spike
from ..state import TrainState

_SIZE = "size"  # Among the healthy values: how much data each window had.


class Spike(NamedTuple):
    """What was too large. A value that is not finite is None."""

    cause: str
    value: float | None


class Dropped(BaseException):
    """Leaves the step, through the user's code too. Without a spike, the window has run into a skipped range."""

    def __init__(self, spike: Spike | None) -> None:
        self.spike = spike


class SpikeWatch:
    """Judges each update by the last healthy ones. Every rank has the same values, and so comes to the same verdict.

    RollbackHook calls `measure` before the gradients are clipped, and `judge` afterwards.

    Attributes:
        passed: The updates of the open window that were no spikes.
        has_judged: Whether the run has had an update at all.
    """

    def __init__(self, rules: SpikeRules, state: TrainState, world: World) -> None:
        self.rules = rules
        self.passed = 0
        self.has_judged = False
        self._health = state.health
        self._throughput = state.log_buffer.throughput
        self._world = world
        self._samples_before = 0
        self._norm: torch.Tensor | None = None

    def begin_window(self) -> None:
        self.passed = 0
        self._samples_before = self._throughput.samples

    def measure(self, updater: Updater) -> None:
        """Take the gradients' norm, unless clipping is going to find it anyway."""
        is_found = updater.clip is not None and updater.clip.max_norm is not None
        self._norm = None if is_found else norm_of(updater.parameters, updater.exact_among)

    def judge(self, updater: Updater, norms: Mapping[str, torch.Tensor]) -> None:
        """Raises `Dropped` for a spike. It waits for the device, once.

        A short window is noisy, so its values count by its share of a usual one.
        """
        healthy = self._health.healthy
        suffix = "" if updater.name == DEFAULT else f"/{updater.name}"
        size, values = self._values(updater, norms, suffix)
        self.has_judged = True
        usual = statistics.median(healthy.get(_SIZE + suffix) or [size])
        share = size / usual if 0 < size < usual else 1
        for name, value in values.items():
            if is_spike(value * share, healthy.get(name, ()), self.rules.sigma):
                updater.forget_scaling()
                if not math.isfinite(value):
                    raise Dropped(Spike(f"{name} is {value}", None))
                raise Dropped(Spike(f"{name} is {value:.4g}, and was {max(healthy[name]):.4g} at most", value))
        for name, value in {_SIZE + suffix: size, **(values if share > 0.5 else {})}.items():
            healthy[name] = [*healthy.get(name, ()), value][-self.rules.history :]
        self.passed += 1

    def _values(
        self, updater: Updater, norms: Mapping[str, torch.Tensor], suffix: str
    ) -> tuple[float, dict[str, float]]:
        """The window's size, and the values to judge, as means over the ranks. Those of a global batch are already."""
        norms = {**norms, **({} if self._norm is None else {f"grad_norm{suffix}": self._norm})}
        loss = updater.loss_sum().reshape(()).float() / len(updater.losses)
        size = self._throughput.samples - self._samples_before if updater.share is None else updater.share
        others = (norm.float().to(loss.device, non_blocking=loss.is_cuda) for norm in norms.values())
        found = torch.stack([loss, (loss.new_zeros(()) + size).float(), *others])
        mean, size, *lengths = (self._world.mean(found) if updater.share is None else found).tolist()
        is_overflow = updater.scaler is not None and not all(map(math.isfinite, lengths))  # The scaler's business.
        return size, {f"loss{suffix}": mean} | ({} if is_overflow else dict(zip(norms, lengths, strict=True)))
