"""Counts the samples that have been replaced, over the whole run and all ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..distributed.world import World
from ..errors import EngineError, add_note
from .fetcher import Failure, Mishap, label_of


@dataclass
class BadSamples:
    """Owns their labels. A sample that fails in every epoch counts once."""

    world: World
    log: Callable[[str], None]
    labels: list[int | str] = field(default_factory=list)
    swaps: dict[int | str, Any] = field(default_factory=dict)  # What each was last replaced by, on this rank.
    _met: list[Failure] = field(default_factory=list)  # In the batches that have not been counted yet.

    def batch_of(self, mishap: Mishap, limit: int | None) -> Any:
        """`limit` is None in evaluation. A batch with too many is left to `count`, so that all ranks raise."""
        if (failure := mishap.failure) is not None:
            if not (limit and failure.is_of_sample and len(mishap.bad) >= limit):
                self._raise(failure, _advice(limit) if failure.is_of_sample and limit is not None else "")
            self._met.append(failure)
        self._met += mishap.bad
        self.swaps |= {label_of(each.samples[0]): by for each, by in zip(mishap.bad, mishap.replacements, strict=True)}
        return mishap.batch

    def count(self, limit: int, report: Callable[[int | str, str], None]) -> None:
        """After an iteration's batches have been fetched. A collective."""
        met, self._met = {label_of(each.samples[0]): each for each in self._met}, []
        if not self.world.any(bool(met)):
            return
        ranks = self.world.gather({label: each.cause for label, each in met.items()})
        new = {label: cause for found in ranks for label, cause in found.items() if label not in self.labels}
        labels = sorted(new, key=lambda label: (isinstance(label, str), label))
        if over := labels[max(limit - len(self.labels), 0) :]:
            if over[0] in met:
                self._raise(met[over[0]], _advice(limit))
            raise EngineError(f"Another rank could not read the sample {over[0]}: {new[over[0]]}.{_advice(limit)}")
        self.labels = [*self.labels, *labels]
        for label in labels if self.world.is_main else ():
            report(label, new[label])

    def stand_in_for(self, index: Any) -> int | str:
        """The label of the sample that was last trained in the place of `index`."""
        label = label_of(index)
        for _ in self.swaps:  # What stood in may have failed too.
            label = label_of(self.swaps.get(label, label))
        return label

    def _raise(self, failure: Failure, advice: str) -> NoReturn:
        add_note(failure.error, f"This was raised by {failure.place}.{advice}", otherwise=self.log)
        raise failure.error


def _advice(limit: int) -> str:
    if limit:
        return f" train.dataloader.max_bad_samples allows {limit}, and no more can be replaced."
    return " To replace such samples, set train.dataloader.max_bad_samples."
