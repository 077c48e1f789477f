"""Errors of single samples: how they leave a loader's worker, and how they are counted against `max_bad_samples`.

The `Fetcher` never raises a dataset's error. It returns a `FailedFetch`, and `BadSamples` decides in the training
process whether the run goes on with the replacements or raises the original error.
"""

from __future__ import annotations

import contextlib
import operator
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from ..distributed.world import World
from ..errors import EngineError, add_note, first_few
from ..redaction import escape, safe_line, safe_name
from .mixture import Pick


@dataclass
class BadSamples:
    """Keeps the list of the samples that have been replaced, over the whole run and all ranks.

    A sample that fails in every epoch counts once. The feed saves `labels` in checkpoints.
    """

    world: World
    log: Callable[[str], None]
    labels: list[int | str] = field(default_factory=list)
    replacements: dict[int | str, Any] = field(default_factory=dict)  # The latest for each, on this rank.
    _uncounted: list[Failure] = field(default_factory=list)  # Since the last call of `count`.

    def batch_of(self, fetch: FailedFetch, limit: int | None) -> Any:
        """Return the batch with its replacements, or raise the error for which there is none.

        `limit` is `max_bad_samples`, or None in evaluation, where nothing is replaced. A batch that alone exceeds the
        limit is left to `count`, so that all ranks raise together.
        """
        failure = fetch.failure
        if failure is not None:
            if not (limit and failure.is_of_sample and len(fetch.bad) >= limit):
                self._raise(failure, _advice(limit) if failure.is_of_sample and limit is not None else "")
            self._uncounted.append(failure)
        self._uncounted += fetch.bad
        for bad, replacement in zip(fetch.bad, fetch.replacements, strict=True):
            self.replacements[label_of(bad.samples[0])] = replacement
        return fetch.batch

    def count(self, limit: int, report: Callable[[str, int | str], None]) -> None:
        """Add the new bad samples of all ranks to the list, and raise on every rank if there are over `limit`.

        This is a collective, called once an iteration's batches are fetched. Rank 0 calls `report` with each new
        sample's cause and label.
        """
        uncounted = {label_of(each.samples[0]): each for each in self._uncounted}
        self._uncounted = []
        if not self.world.any(bool(uncounted)):
            return
        ranks = self.world.gather({label: each.cause for label, each in uncounted.items()})
        new = {label: cause for found in ranks for label, cause in found.items() if label not in self.labels}
        labels = sorted(new, key=lambda label: (isinstance(label, str), label))
        over = labels[max(limit - len(self.labels), 0) :]
        if over:
            if over[0] in uncounted:
                self._raise(uncounted[over[0]], _advice(limit))
            raise EngineError(f"Another rank could not read the sample {over[0]}: {new[over[0]]}.{_advice(limit)}")
        self.labels = [*self.labels, *labels]
        for label in labels if self.world.is_main else ():
            report(new[label], label)

    def replacement_of(self, index: Any) -> Any:
        """The index of the sample that was last trained in the place of `index`."""
        for _ in self.replacements:  # A replacement may have failed too.
            index = self.replacements.get(label_of(index), index)
        return index

    def _raise(self, failure: Failure, advice: str) -> NoReturn:
        add_note(failure.error, f"This was raised by {failure.place}.{advice}", otherwise=self.log)
        raise failure.error


def _advice(limit: int) -> str:
    """The sentence on `max_bad_samples` that ends the error of a sample."""
    if limit:
        return f" train.dataloader.max_bad_samples allows {limit}, and no more can be replaced."
    return " To replace such samples, set train.dataloader.max_bad_samples."


def label_of(index: Any) -> int | str:
    """An index as logs and checkpoints show it: a number if it is one, or else text."""
    if isinstance(index, Pick):
        return f"{index.source}[{index.sample}]"
    try:
        return operator.index(index)
    except TypeError:
        return safe_name(escape(str(index)))


class Failure:
    """An error of the dataset or the collator, in a form that can be sent from a worker.

    `samples` holds the one index that has raised it. If no single sample is to blame, it holds those of the whole
    batch, and `is_of_sample` is false.
    """

    def __init__(self, error: Exception, samples: list[Any], *, is_of_sample: bool = True) -> None:
        self.error = error
        self.samples = samples
        self.is_of_sample = is_of_sample
        self._text = f"{type(error).__name__}: {error}"

    @property
    def cause(self) -> str:
        """The error in one safe line. That is made here and not in a worker, which may not know the run's secrets."""
        return safe_line(self._text)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the error in the first form that can be loaded again, and its traceback as text."""
        state = vars(self) | {"trace": "".join(traceback.format_exception(self.error))}
        for form in (self.error, _ErrorWithoutInit(self.error)):
            with contextlib.suppress(Exception):
                pickled = pickle.dumps(form)
                pickle.loads(pickled)
                return state | {"error": pickled}
        return state | {"error": pickle.dumps(RuntimeError(self._text))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, error=pickle.loads(state["error"]))
        self.error.__cause__ = WorkerTraceback(f"\n{state['trace']}")

    @property
    def place(self) -> str:
        listed = first_few(map(str, map(label_of, self.samples)), 32)
        return f"the sample {listed}" if self.is_of_sample else f"the batch of the samples {listed}"


class WorkerTraceback(Exception):
    """Where in a worker an error was raised."""


class _ErrorWithoutInit(NamedTuple):
    """Unpickles as the error, without a call of its `__init__`, which may take other arguments than `args`."""

    error: Exception

    def __reduce__(self) -> Any:
        return _without_init, (type(self.error), self.error.args), vars(self.error)


def _without_init(kind: type[Exception], arguments: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = arguments
    return error


class FailedFetch(NamedTuple):
    """What the `Fetcher` returns in place of a batch if anything has raised, even if a second try has worked."""

    batch: Any  # None if there is a `failure`.
    bad: list[Failure]  # Of the samples that have been replaced.
    replacements: list[Any]  # For each of those, the index that was read in its place.
    failure: Failure | None  # What no replacement could mend.
