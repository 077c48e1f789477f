"""Makes one batch of a map-style dataset, in whichever process, and deals with the samples that fail."""

from __future__ import annotations

import operator
import pickle
import random
import traceback
from typing import Any, NamedTuple

import torch
from torch.utils.data import TensorDataset

from .. import rng
from ..errors import first_few
from .epochs import EpochTeller
from .generators import find_generators, seed_generators
from .mixture import Pick
from .source import DataSource, stack_tuples

# The epoch (None in evaluation, which may share its dataset with training), the batch's seed, its samples, and under a
# sampler of the user's the spares, since that may leave out some of the dataset on purpose.
Key = tuple[int | None, int, list[Any], list[Any] | None]

SPARES = 16


class Failure:
    """An error, with the sample that has raised it or else the whole batch's. It can leave a worker."""

    def __init__(self, error: Exception, samples: list[Any], *, is_of_sample: bool = True) -> None:
        self.error, self.samples, self.is_of_sample = error, samples, is_of_sample
        self.cause = f"{type(error).__name__}: {error}"

    def __getstate__(self) -> dict[str, Any]:
        """A traceback travels as text. An error with arguments of its own can't be built as `pickle` would."""
        trace = "".join(traceback.format_exception(error := self.error))
        for packed in (error, _Rebuilt(error)):
            try:
                pickle.loads(raw := pickle.dumps(packed))
            except Exception:
                continue
            return vars(self) | {"error": raw, "trace": trace}
        return vars(self) | {"error": pickle.dumps(RuntimeError(self.cause)), "trace": trace}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, error=pickle.loads(state["error"]))
        self.error.__cause__ = WorkerTraceback(f"\n{state['trace']}")

    @property
    def place(self) -> str:
        listed = first_few(map(str, map(label_of, self.samples)), 32)
        return f"the sample {listed}" if self.is_of_sample else f"the batch of the samples {listed}"


class WorkerTraceback(Exception):
    """Where in a worker an error was raised."""


class _Rebuilt(NamedTuple):
    error: Exception

    def __reduce__(self) -> Any:
        return _without_init, (type(self.error), self.error.args), vars(self.error)


def _without_init(kind: type[Exception], arguments: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = arguments
    return error


class Mishap(NamedTuple):
    """In place of a batch in which something has failed. With a `failure`, there is no batch."""

    batch: Any
    bad: tuple[Failure, ...]  # The samples that have been replaced,
    replacements: tuple[Any, ...]  # and by what.
    failure: Failure | None


def label_of(index: Any) -> int | str:
    """An index as people and JSON read it."""
    if isinstance(index, Pick):
        return f"{index.source}[{index.sample}]"
    try:
        return operator.index(index)
    except TypeError:
        return str(index)


class Fetcher:
    """Makes a batch under its own seed. After a failure it begins anew, so a batch follows from its samples alone."""

    def __init__(self, source: DataSource, teller: EpochTeller) -> None:
        self._source, self._teller = source, teller
        self.batched = source.batch_size is not None or source.batch_sampler is not None
        self._is_table = self.batched and type(source.dataset) is TensorDataset and source.collate is stack_tuples
        self._fetch_many = getattr(source.dataset, "__getitems__", None) if self.batched else None
        self._epoch: int | None = -1
        self._generators: list[Any] = []

    def __getitem__(self, key: Key) -> Any:
        """The batch, or a `Mishap`."""
        epoch, seed, indices, spares = key
        if self._is_table:
            rows = torch.as_tensor(indices)
            return [column[rows] for column in self._source.dataset.tensors]
        if epoch != self._epoch:
            self._epoch = epoch
            if epoch is not None:
                self._teller.catch_up(epoch)
            self._generators = find_generators(self._source.dataset, self._source.collate)
        batch = self._make(seed, indices)
        return self._mend(batch, seed, indices, spares) if type(batch) is Failure else batch

    def _make(self, seed: int, indices: list[Any]) -> Any:
        """The batch, or a `Failure`."""
        dataset, samples, is_read = self._source.dataset, [], False
        rng.seed_host(seed)
        if self._generators:
            seed_generators(self._generators, seed)
        try:
            if self._fetch_many:
                samples = self._fetch_many(indices)
            else:
                for index in indices:
                    samples.append(dataset[index])
            is_read = True
            return self._source.collate(samples if self.batched else samples[0])
        except Exception as error:
            if is_read:
                return Failure(error, indices, is_of_sample=False)
            return self._culprit(error, indices) if self._fetch_many else Failure(error, [indices[len(samples)]])

    def _culprit(self, error: Exception, indices: list[Any]) -> Failure:
        """Of samples that are read together."""
        assert self._fetch_many is not None
        for index in indices:
            try:
                self._fetch_many([index])
            except Exception as own:
                return Failure(own, [index])
        return Failure(error, indices, is_of_sample=False)

    def _mend(self, failure: Failure, seed: int, indices: list[Any], spares: list[Any] | None) -> Mishap:
        limit, dice = self._source.max_bad_samples, random.Random(rng.derive(seed, "spare"))
        tried: list[list[Any]] = []
        bad: list[Failure] = []
        replacements: list[Any] = []
        outcome: Any = failure
        while limit and type(outcome) is Failure:
            if outcome.samples not in tried:
                tried.append(outcome.samples)
            elif not outcome.is_of_sample or len(bad) >= limit:
                break
            else:
                [index], unfit = outcome.samples, [each.samples[0] for each in bad] + outcome.samples
                others = [each for each in spares or self._spares(index, dice) if each not in unfit]
                if not others:
                    break
                bad.append(outcome)
                replacements.append(dice.choice(others))
                indices = [replacements[-1] if each == index else each for each in indices]
            outcome = self._make(seed, indices)
        is_failure = type(outcome) is Failure
        return Mishap(None if is_failure else outcome, tuple(bad), tuple(replacements), outcome if is_failure else None)

    def _spares(self, index: Any, dice: random.Random) -> list[Any]:
        """A mixture keeps its shares."""
        dataset = self._source.dataset
        if isinstance(index, Pick):
            return [Pick(index.source, dice.randrange(len(dataset.datasets[index.source]))) for _ in range(SPARES)]
        return [dice.randrange(len(dataset)) for _ in range(SPARES)]
