"""Batches from a map-style dataset. The position is a count of samples, so seeking loads nothing."""

from __future__ import annotations

import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from .. import rng
from ..distributed.world import WHOLE, World
from ..errors import ConfigError, first_few
from . import workers
from .bad_samples import BadSamples
from .batch_plan import BatchPlan, is_split, length_of, steps_per_epoch
from .feed import Feed, Item
from .fetcher import SPARES, Fetcher, Key, Mishap, label_of
from .initial_state import InitialState
from .micro_batches import GlobalBatch, GlobalPlan, MicroBatch
from .mixture import Mixture, MixtureOrder
from .permutation import Permutation
from .sampler_state import SamplerState, numbers_of
from .source import DataSource, has_state

_LEAST_REFILL = 1000


class _Keys:
    """A sampler that can be refilled, since a loader with persistent workers can't be given another."""

    keys: Iterable[Key] = ()

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys)


class IndexedFeed(Feed):
    """Owns the epoch, the count of samples consumed in it, and the workers. A `BatchPlan` says what comes next."""

    def __init__(self, source: DataSource, seed: int, world: World, logger: logging.Logger) -> None:
        super().__init__(source, seed, world, logger)
        self._position, self._is_over = 0, False
        self._loader: DataLoader[Any] | None = None
        self._beginning: list[int] = []  # Of the order that the position counts in.
        # Whether the epoch's shuffle is a function of the index, or else a table. A resume keeps it until the next.
        self._is_computed = False
        self._numbers: dict[str, Any] = {}  # The dataset's, as persistent workers have them.
        self._bad = BadSamples(world, logger.error)
        self._in_hand: Any = []  # As the plan has given it.
        samplers = [source.own_sampler, getattr(source.own_sampler, "sampler", None)]
        self._sampler_state = SamplerState(*samplers)
        self._initial = InitialState(counting=samplers, stateful=[*samplers, source.dataset])
        self._order = MixtureOrder(source.dataset, seed) if isinstance(source.dataset, Mixture) else None
        if self._order is not None and source.own_sampler is not None:
            raise ConfigError("a Mixture makes its own order, so it takes no sampler.")

    @property
    def length(self) -> int | None:
        return steps_per_epoch(self.source, self.world.share.among)

    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        if epoch != self._epoch:
            if self._order is not None:
                self._order.next_epoch(self._position)
            self._epoch, self._position, self._is_over = epoch, 0, False
            self._beginning, self._is_computed = [], bool(self.source.micro_batches)
        is_budgeted = limit is None and self.length is None  # The sampler may be endless.
        if is_budgeted and budget is not None:
            limit = budget + 1
        self._initial.note()
        self._tell(epoch)
        with self._initial.during_pass(), self._sampler_state.during_pass():
            plan = self._plan(epoch, limit)
        base = rng.derive(self.seed, "batch", epoch)
        left, goes_on = plan.steps, is_budgeted and plan.steps == limit
        if self._order is None:
            self._check_same_order(plan)
        self._check_ranks_agree("training", left if budget is None else min(left, budget))
        fetcher, fetched, spares = Fetcher(self.source, self._teller), None, self._spares(plan, base)
        may_fail = self.source.max_bad_samples
        if isinstance(plan, GlobalPlan):
            fetched = self._global_batches(plan, fetcher, epoch, base, spares)
        elif self.source.workers or may_fail:
            keys = ((epoch, rng.offset(base, key), indices, spares(key, end)) for indices, key, end in plan)
            fetched = self._fetch(fetcher, keys, self.source.max_bad_samples)
        for indices, key, position in plan:
            # Also with workers, so that the training streams don't depend on how many there are.
            bookmark = self._leave_streams()
            try:
                batch = fetcher[epoch, rng.offset(base, key), indices, None] if fetched is None else next(fetched)
                if type(batch) is Mishap:
                    self._bad.batch_of(batch, 0)
                if may_fail:
                    self._bad.count(may_fail, lambda label, cause: self.report(cause, label))
            except Exception:
                self._return_to_streams(bookmark, has_failed=True)
                raise
            self._return_to_streams(bookmark)
            self._position, self._in_hand = position, indices
            left -= 1
            self._is_over = not left
            yield batch, None if goes_on else left
            if goes_on and left == 1:  # Updates were skipped, so the run needs more than it had reckoned.
                yield from self.train(epoch, None, max(plan.steps, _LEAST_REFILL))
                return

    def _plan(self, epoch: int, limit: int | None) -> BatchPlan | GlobalPlan:
        source, size = self.source, self.source.micro_batches
        order: Any = self._order
        if order is None and self._is_computed and source.shuffle and source.own_sampler is None:
            order = Permutation(len(source.dataset), self.seed, "shuffle", epoch)
        if size is None:
            return BatchPlan(source, self.seed, epoch, self.world.share, self._position, limit, order)
        whole = BatchPlan(source, self.seed, epoch, WHOLE, self._position, limit and limit * size, order)
        return GlobalPlan(whole, size, self.world.share, source.drop_last)

    def _spares(self, plan: BatchPlan | GlobalPlan, base: int) -> Callable[[int, int], list[Any] | None]:
        """From a batch's key and the position after it, to what may stand in for its samples."""
        if not self.source.max_bad_samples or self.source.own_sampler is None:
            return lambda key, end: None
        whole = plan.whole if isinstance(plan, GlobalPlan) else plan
        return lambda key, end: whole.draw(SPARES, end, rng.offset(base, key))

    def _global_batches(
        self, plan: GlobalPlan, fetcher: Fetcher, epoch: int, base: int, spares: Callable[[int, int], list[Any] | None]
    ) -> Iterator[GlobalBatch]:
        planned = (each for own, _, _ in plan for each in own)
        keys = ((epoch, rng.offset(base, key), indices, spares(key, end)) for indices, key, end in planned)
        fetched = self._fetch(fetcher, keys, self.source.max_bad_samples)
        return (
            GlobalBatch(count, [MicroBatch(next(fetched), len(each[0]) if fetcher.batched else None) for each in own])
            for own, count, _ in plan
        )

    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        source = self.source
        if type(source.sampler) is DistributedSampler:  # It pads with repeats, which would be scored twice.
            source = dataclasses.replace(source, sampler=None, shuffle=False)
        turn, among = WHOLE if is_split(source.own_sampler) else self.world.share
        self.check_same_on_all_ranks()
        # The ranks take turns at the batches that one process would make, so all score the same.
        base = rng.derive(self.seed, "evaluation")
        steps = list(BatchPlan(source, self.seed, 0, WHOLE, 0, limit))[turn::among]
        keys: list[Key] = [(None, rng.offset(base, key), indices, None) for indices, key, _ in steps]
        fetcher = Fetcher(source, self._teller)
        fetched = self._fetch(fetcher, keys, None)
        for indices, _, _ in steps:
            bookmark = rng.leave()
            batch = next(fetched)
            rng.come_back(bookmark)
            yield batch, len(indices) if fetcher.batched else None

    def usage(self) -> dict[str, float]:
        used = {} if self._order is None else self._order.used(self._position)
        return {f"used/{name}": passes for name, passes in used.items()}

    def _tell(self, epoch: int) -> None:
        dataset = self.source.dataset
        is_copied = self._loader is not None and self._loader.persistent_workers
        numbers = numbers_of(dataset) if is_copied else {}
        if changed := [key for key, value in self._numbers.items() if repr(numbers.get(key, value)) != repr(value)]:
            self.logger.warning(
                f"The dataset's {first_few(changed)} changed, but persistent workers keep the copy that they started "
                "with, and a resume would not be exact. Change it in set_epoch, or turn persistent_workers off."
            )
        self._teller.tell(epoch)
        self._numbers = numbers_of(dataset)

    def _check_same_order(self, plan: BatchPlan | GlobalPlan) -> None:
        saved, self._beginning = self._beginning, plan.beginning()
        if any(old != new for old, new in zip(saved, self._beginning, strict=False)):
            sampler = self.source.own_sampler
            who = "the trainer" if sampler is None else type(sampler).__name__
            self.logger.warning(
                f"The resume is not exact: {who} gives this epoch another order than in the saved run, so some "
                "samples come twice and others not at all."
            )

    def check_same_on_all_ranks(self) -> None:
        if type(self.source.sampler) is DistributedSampler or not is_split(self.source.own_sampler):
            self._check_ranks_agree("validation", None)

    def _check_ranks_agree(self, split: str, steps: int | None) -> None:
        """Ranks that share one dataset need the same one, and all need as many steps. A collective."""
        if self.world.size == 1:
            return
        size = None if split == "training" and is_split(self.source.own_sampler) else length_of(self.source.dataset)
        ranks = self.world.gather((size, steps))
        for index, unit in enumerate(("samples", "batches left in the epoch")):
            if other := next((rank for rank, found in enumerate(ranks) if found[index] != ranks[0][index]), 0):
                raise ConfigError(
                    f"The {split} data has {ranks[0][index]} {unit} on rank 0, and {ranks[other][index]} on rank "
                    f"{other}. Give every rank the whole dataset: the trainer deals it out."
                )

    @property
    def survives_failure(self) -> bool:
        return bool(self.source.workers) or not has_state(self.source.dataset)

    @property
    def needs_format_2(self) -> bool:
        return super().needs_format_2 or self._is_computed

    def _fetch(self, fetcher: Fetcher, keys: Iterable[Key], limit: int | None) -> Iterator[Any]:
        for batch in self._from_workers(iter(keys)) if self.source.workers else map(fetcher.__getitem__, keys):
            yield self._bad.batch_of(batch, limit) if type(batch) is Mishap else batch

    def _from_workers(self, keys: Iterator[Key]) -> Iterator[Any]:
        sent: deque[Key] = deque()  # Those whose batches have not come yet.

        def sending() -> Iterator[Key]:
            for key in keys:
                sent.append(key)
                yield key

        def begin(has_died: bool) -> DataLoader[Any]:
            if self._loader is None or has_died:
                fetcher = Fetcher(self.source, self._teller)
                self._loader = workers.make_loader(fetcher, self.source, self.seed, sampler=_Keys())
            self._loader.sampler.keys = chain(list(sent), sending())  # type: ignore[attr-defined]
            return self._loader

        def place() -> str:
            return f"the samples {first_few(map(str, map(label_of, sent[0][2])), 32)}" if sent else "their start"

        for batch in self._supervisor.read(begin, place):
            sent.popleft()
            yield batch

    def samples(self) -> list[list[int | str]]:
        batches = [each[0] for each in self._in_hand] if self.source.micro_batches else [self._in_hand]
        return [list(map(self._bad.stand_in_for, indices)) for indices in batches]

    def rewind(self, state: dict[str, Any] | None) -> None:
        self.close()  # Persistent workers have the dataset as it was when they started.
        self._initial.put_back()
        self._bad.labels = []
        if has_state(self.source.dataset):
            self._teller.epoch = None

    def close(self) -> None:
        self._loader = None

    def state_dict(self) -> dict[str, Any]:
        state = {**self._common_state(), "position": self._position, "beginning": self._beginning}
        state["sampler"] = self._sampler_state.state(pass_is_over=self._is_over)
        if self._bad.labels:
            state["bad_samples"] = self._bad.labels
        if self._is_computed:
            state["is_computed"] = True
        if has_state(self.source.dataset):
            state["dataset"] = self.source.dataset.state_dict()
        return state | ({} if self._order is None else {"mixture": self._order.state_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._initial.note()
        self._epoch, self._position = state["epoch"], state["position"]
        self._beginning, self._is_computed = list(state.get("beginning", ())), state.get("is_computed", False)
        self._bad.labels = list(state.get("bad_samples", ()))
        self._enter_saved_epoch(state)  # Already now: an evaluation that is still to come may share the dataset.
        self._sampler_state.load(state.get("sampler", []))
        if "dataset" in state and has_state(self.source.dataset):
            self.source.dataset.load_state_dict(state["dataset"])
        if self._order is not None:
            self._load_order(self._order, state.get("mixture"))

    def _load_order(self, order: MixtureOrder, state: dict[str, Any] | None) -> None:
        """Without a state of its own, as in another trainer's file, the earlier epochs count as whole."""
        if state is None:
            order.restart()
            order.next_epoch((self._epoch or 0) * len(order))
        elif changed := order.load_state_dict(state, self._position):
            self.logger.warning(
                f"The resume is not exact: the source {first_few(changed)} has another length, and so another order."
            )
