"""Batches from a map-style dataset. The position is a count of samples, so seeking loads nothing."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from .. import rng
from ..distributed.world import WHOLE, World
from ..errors import ConfigError, first_few
from . import workers
from .batch_plan import BatchPlan, is_split, length_of, steps_per_epoch
from .epochs import EpochTeller
from .feed import Feed, Item
from .generators import find_generators, seed_generators
from .initial_state import InitialState
from .micro_batches import GlobalBatch, GlobalPlan, MicroBatch
from .mixture import Mixture, MixtureOrder
from .permutation import Permutation
from .sampler_state import SamplerState, numbers_of
from .source import DataSource, has_state, stack_tuples

# The epoch (None in evaluation, which may share its dataset with training), the batch's seed and its samples.
Key = tuple[int | None, int, list[Any]]

_LEAST_REFILL = 1000


class _Fetcher:
    """Makes one batch under its own seed, in whichever process it runs."""

    def __init__(self, source: DataSource, teller: EpochTeller) -> None:
        self._source, self._teller = source, teller
        self.batched = source.batch_size is not None or source.batch_sampler is not None
        self._is_table = self.batched and type(source.dataset) is TensorDataset and source.collate is stack_tuples
        self._fetch_many = getattr(source.dataset, "__getitems__", None)
        self._epoch: int | None = -1
        self._generators: list[Any] = []

    def __getitem__(self, key: Key) -> Any:
        epoch, seed, indices = key
        dataset, collate = self._source.dataset, self._source.collate
        if self._is_table:
            rows = torch.as_tensor(indices)
            return [column[rows] for column in dataset.tensors]
        if epoch != self._epoch:
            self._epoch = epoch
            if epoch is not None:
                self._teller.catch_up(epoch)
            self._generators = find_generators(dataset, collate)
        rng.seed_host(seed)
        if self._generators:
            seed_generators(self._generators, seed)
        if not self.batched:
            return collate(dataset[indices[0]])
        return collate(self._fetch_many(indices) if self._fetch_many else [dataset[index] for index in indices])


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
        fetcher, fetched = _Fetcher(self.source, self._teller), None
        if isinstance(plan, GlobalPlan):
            fetched = self._global_batches(plan, fetcher, epoch, base)
        elif self.source.workers:
            fetched = self._from_workers((epoch, rng.offset(base, key), indices) for indices, key, _ in plan)
        for indices, key, position in plan:
            # Also with workers, so that the training streams don't depend on how many there are.
            bookmark = self._leave_streams()
            try:
                batch = fetcher[epoch, rng.offset(base, key), indices] if fetched is None else next(fetched)
            except Exception:
                self._return_to_streams(bookmark, has_failed=True)
                raise
            self._return_to_streams(bookmark)
            self._position = position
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

    def _global_batches(self, plan: GlobalPlan, fetcher: _Fetcher, epoch: int, base: int) -> Iterator[GlobalBatch]:
        keys = ((epoch, rng.offset(base, key), indices) for own, _, _ in plan for indices, key, _ in own)
        fetched = self._from_workers(keys) if self.source.workers else map(fetcher.__getitem__, keys)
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
        keys: list[Key] = [(None, rng.offset(base, key), indices) for indices, key, _ in steps]
        fetcher = _Fetcher(source, self._teller)
        fetched = self._from_workers(keys) if source.workers else map(fetcher.__getitem__, keys)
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

    def _from_workers(self, keys: Iterable[Key]) -> Iterator[Any]:
        if self._loader is None:
            self._loader = workers.make_loader(
                _Fetcher(self.source, self._teller), self.source, self.seed, sampler=_Keys()
            )
        self._loader.sampler.keys = keys  # type: ignore[attr-defined]
        return workers.start(self._loader)

    def rewind(self, state: dict[str, Any] | None) -> None:
        self.close()  # Persistent workers have the dataset as it was when they started.
        self._initial.put_back()
        if has_state(self.source.dataset):
            self._teller.epoch = None

    def close(self) -> None:
        self._loader = None

    def state_dict(self) -> dict[str, Any]:
        state = {**self._common_state(), "position": self._position, "beginning": self._beginning}
        state["sampler"] = self._sampler_state.state(pass_is_over=self._is_over)
        if self._is_computed:
            state["is_computed"] = True
        if has_state(self.source.dataset):
            state["dataset"] = self.source.dataset.state_dict()
        return state | ({} if self._order is None else {"mixture": self._order.state_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._initial.note()
        self._epoch, self._position = state["epoch"], state["position"]
        self._beginning, self._is_computed = list(state.get("beginning", ())), state.get("is_computed", False)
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
