"""Batches from a map-style dataset.

`IndexedFeed` runs in the training process. It follows a plan from `batch_plan.py`, and turns each planned batch into a
request. `fetcher.py` makes the batch for a request.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, tee
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from .. import rng
from ..distributed.world import WHOLE, in_turn
from ..errors import ConfigError, first_few
from ..state.attributes import has_state
from ..state.baseline import Entries
from . import workers
from .bad_samples import BadSamples, FailedFetch, label_of
from .batch_plan import BatchPlan, GlobalPlan, PlannedBatch, is_split, length_of, steps_per_epoch, without_padding
from .feed import Feed, Item
from .fetcher import SPARES, Fetcher, Request
from .micro_batches import GlobalBatch, MicroBatch
from .mixture import Mixture, MixtureOrder
from .permutation import Permutation
from .state import READERS, SAMPLER

_LEAST_REFILL = 1000  # The fewest steps to plan when an endless sampler has to be read further.


class _RequestSampler:
    """A sampler that can be refilled, since a loader with persistent workers can't be given another."""

    requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)


class IndexedFeed(Feed):
    """The feed of a map-style dataset. Its position is a count of samples, so a resume loads nothing to get there.

    Besides the position it owns the loader's workers, the list of bad samples, and the order of a `Mixture`. See `Feed`
    for the arguments and the public methods.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        source = self.source
        self._position = self._position_before = 0
        self._loader: DataLoader[Any] | None = None
        self._beginning: list[int] = []  # The first indices of the order in which the position counts.
        self._joint_beginning: list[int] = []  # The same of all ranks in turn, if the sampler splits itself.
        self._terms: list[Any] | None = None  # The settings that this order follows from, besides a sampler.
        # Whether the shuffle is a `Permutation`, or else a table. A resume keeps the saved kind until the next pass.
        self._is_computed = False
        self._is_over = False  # Whether the epoch's last batch has been handed out.
        self._before_plan: Entries | None = None  # The plain state that the sampler was read in.
        self._for_workers: Entries | None = None  # That which the workers have copied.
        self._in_workers: Any = None  # Its fingerprint, if they are persistent.
        self._bad = BadSamples(self.world, self.logger.error)
        self._latest: Any = []  # The latest batch's indices, or the plans of its micro-batches.
        self._order = MixtureOrder(source.dataset, self.seed) if isinstance(source.dataset, Mixture) else None
        if self._order is not None and source.own_sampler is not None:
            raise ConfigError("a Mixture makes its own order, so it takes no sampler.")

    @property
    def length(self) -> int | None:
        return steps_per_epoch(self.source, self.world.share.among)

    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        """Plan the rest of the epoch, and fetch it step by step. See `Feed.train`.

        The position moves just before each `yield`, so a checkpoint that is taken during a step counts its batch as
        consumed. A fetch that raises leaves the position where it was.
        """
        if epoch != self._epoch:
            self._start_epoch(epoch, is_capped=limit is not None)
        may_be_endless = limit is None and self.length is None
        if may_be_endless and budget is not None:
            limit = budget + 1  # One more shows whether the sampler goes on.
        batch_plan = self._plan_rest(epoch, limit)
        plan = self._in_steps(batch_plan)
        left = plan.steps
        goes_on = may_be_endless and left == limit
        beyond = limit - left if self._reads_on and limit is not None and not may_be_endless else 0  # In the next pass.
        self._check_ranks_agree("training", left if budget is None else min(left, budget))
        for batch in self._batches(plan, batch_plan, epoch):
            left -= 1
            self._is_over = not left + beyond
            yield batch, None if goes_on else left + beyond
            if goes_on and left == 1:  # Updates were skipped, so the run needs more than its budget.
                yield from self.train(epoch, None, max(plan.steps, _LEAST_REFILL))
                return
        if beyond:
            self._start_pass(self._next_pass)
            yield from self.train(epoch, beyond, None if budget is None else max(budget - plan.steps, 1))

    def _batches(self, plan: BatchPlan | GlobalPlan, batch_plan: BatchPlan, epoch: int) -> Iterator[Any]:
        """Fetch the planned steps, and move the position past each."""
        source = self.source
        # Workers read the plan ahead of the loop.
        steps, ahead = tee(plan)
        if source.micro_batches:
            ahead = (micro_batch for own, _, _ in ahead for micro_batch in own)
        copies = "worker" if source.workers else "rank" if source.micro_batches and self.world.size > 1 else None
        fetched = self._fetch(self._requests(ahead, batch_plan, epoch), source.max_bad_samples, copies)
        is_collated = source.is_collated
        for planned, count, position in steps:
            bookmark = rng.capture() if self.has_advanced_streams else rng.leave()
            try:
                if source.micro_batches:
                    own = [MicroBatch(next(fetched), len(each[0]) if is_collated else None) for each in planned]
                    batch = GlobalBatch(count, own)
                else:
                    batch = next(fetched)
                    self.latest_samples = len(planned) if is_collated else None
                if source.max_bad_samples:
                    self._bad.count(source.max_bad_samples, self.report)
            except Exception:
                rng.come_back(bookmark)
                self.has_advanced_streams = True
                raise
            rng.come_back(bookmark)
            self.has_advanced_streams = False
            self._position_before, self._position = self._position, position
            self._latest = planned
            yield batch

    def _start_epoch(self, epoch: int, *, is_capped: bool) -> None:
        """Under a cap the pass goes on where the last epoch has ended, as a mixture always does."""
        reads_on = is_capped and self._pass is not None and self._order is None
        if self._order is not None:
            self._order.next_epoch(self._position)
        if not reads_on:
            self._start_pass(epoch)
        self._epoch = epoch
        self._reads_on = reads_on
        self._forget_plan()

    def _start_pass(self, number: int) -> None:
        self._pass = number
        self._position = 0
        self._reads_on = False
        self._is_computed = bool(self.source.micro_batches)
        self._forget_plan()

    def _forget_plan(self) -> None:
        """The next plan is a new one, and not one that a resume makes again."""
        self._is_over = False
        self._beginning = self._joint_beginning = []
        self._before_plan = self._for_workers = None

    def _plan_rest(self, epoch: int, limit: int | None) -> BatchPlan:
        """Plan from the position on. A resume reads the sampler in the state that the saved run has read it in."""
        source, roles = self.source, (*READERS, SAMPLER)
        self._renew_stale_workers()
        self._enter_epoch(epoch)
        with self.state.as_of(self._before_plan, *roles):
            if self._before_plan is None and (source.workers or source.own_sampler is not None):
                self._before_plan = self.state.capture(*roles)
            plan = self._plan(epoch, limit)
            if self._order is None and not self._has_same_order(plan):
                self._position = 0
                plan = self._plan(epoch, limit)
            if source.workers:
                self._for_workers = self.state.capture(*READERS)
                self._note_workers()
        return plan

    def _plan(self, epoch: int, limit: int | None) -> BatchPlan:
        """Plan this rank's batches from the position on, or with a global batch the micro-batches of all ranks."""
        source = self.source
        assert self._pass is not None
        order: Any = self._order
        if order is None and self._is_computed and source.shuffle and source.own_sampler is None:
            order = Permutation(len(source.dataset), self.seed, "shuffle", self._pass)
        share = self.world.share
        if source.micro_batches:
            share = WHOLE
            limit = limit and limit * source.micro_batches
        return BatchPlan(source, self.seed, epoch, self._pass, share, self._position, limit, order)

    def _in_steps(self, plan: BatchPlan) -> BatchPlan | GlobalPlan:
        size = self.source.micro_batches
        return GlobalPlan(plan, size, self.world.share, self.source.drop_last) if size else plan

    def _requests(self, batches: Iterable[PlannedBatch], plan: BatchPlan, epoch: int) -> Iterator[Request]:
        """Give each of `batches` its seed, and spares from `plan` if the fetcher may not choose them itself."""
        base = rng.derive(self.seed, "batch", epoch)
        needs_spares = self.source.max_bad_samples and self.source.own_sampler is not None
        for indices, key, end in batches:
            seed = rng.offset(base, key)
            yield epoch, seed, indices, plan.draw(SPARES, end, seed) if needs_spares else None

    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        """This rank's share of a pass that scores each sample once. Each batch comes with its number of samples."""
        source = self.source
        if type(source.sampler) is DistributedSampler:  # It pads with repeats, which would be scored twice.
            source = dataclasses.replace(source, sampler=None, shuffle=False)
        turn, among = WHOLE if is_split(source.own_sampler) else self.world.share
        self.check_same_on_all_ranks()
        # The ranks take turns at the batches that one process would make, so all score the same.
        base = rng.derive(self.seed, "evaluation")
        steps = list(BatchPlan(source, self.seed, 0, 0, WHOLE, 0, limit))[turn::among]
        if is_split(source.own_sampler) and self.world.size > 1:
            shares = self.world.gather((length_of(source.dataset), steps))
            is_one_dataset = len({size for size, _ in shares}) == 1
            steps = without_padding([share for _, share in shares])[self.world.rank] if is_one_dataset else steps
        requests: list[Request] = [(None, rng.offset(base, key), indices, None) for indices, key, _ in steps]
        self._renew_stale_workers()
        self._note_workers()
        fetched = self._fetch(iter(requests), None, None)
        for indices, _, _ in steps:
            bookmark = rng.leave()
            batch = next(fetched)
            rng.come_back(bookmark)
            yield batch, len(indices) if source.is_collated else None

    def usage(self) -> dict[str, float]:
        used = {} if self._order is None else self._order.used(self._position)
        return {f"used/{name}": passes for name, passes in used.items()}

    @property
    def _has_persistent_workers(self) -> bool:
        return bool(self.source.workers and self.source.worker_options.get("persistent_workers"))

    def _note_workers(self) -> None:
        if self._has_persistent_workers:
            self._in_workers = self.state.fingerprint(*READERS)

    def _renew_stale_workers(self) -> None:
        """Persistent workers call `set_epoch` themselves, but would miss any other change to the dataset."""
        if self._has_persistent_workers and self.state.fingerprint(*READERS) != self._in_workers:
            self.close()

    def _has_same_order(self, plan: BatchPlan) -> bool:
        """Whether the saved position still counts in this order. If not, this refuses or says so. A collective.

        With another seed or other data the user has asked for another order, and the position stays.
        """
        source, sampler = self.source, self.source.own_sampler
        saved, self._beginning = self._beginning, plan.beginning()
        joint, self._joint_beginning = self._joint_beginning, []
        terms, self._terms = self._terms, [self.seed, length_of(source.dataset)]
        if is_split(sampler) and source.batch_sampler is None:
            self._joint_beginning = in_turn(self.world.gather(self._beginning))
        pairs = zip(joint or saved, self._joint_beginning or self._beginning, strict=False)
        if self._joint_beginning and saved and terms is None:  # Formats 1 and 2 have each rank's own alone.
            pairs = zip(saved, self._beginning, strict=False)
        if not (saved and self.world.any(any(old != new for old, new in pairs))):
            return True
        cause = (
            f"{'the trainer' if sampler is None else type(sampler).__name__} gives another order than in the saved run"
        )
        if terms not in (None, self._terms):
            self.logger.info(f"The resume is not exact: {cause}, for another seed or other data.")
            return True
        self._give_up_position(cause, "Resume with the sampler that it had, or from an epoch's end.")
        return False

    def check_same_on_all_ranks(self) -> None:
        if type(self.source.sampler) is DistributedSampler or not is_split(self.source.own_sampler):
            self._check_ranks_agree("validation", None)

    def _check_ranks_agree(self, split: str, steps: int | None) -> None:
        """Raise unless all ranks have as many samples, if they share the dataset, and as many steps. A collective."""
        if self.world.size == 1:
            return
        size = None if split == "training" and is_split(self.source.own_sampler) else length_of(self.source.dataset)
        ranks = self.world.gather((size, steps))
        for index, unit in enumerate(("samples", "batches left in the epoch")):
            other = next((rank for rank, found in enumerate(ranks) if found[index] != ranks[0][index]), None)
            if other is not None:
                raise ConfigError(
                    f"The {split} data has {ranks[0][index]} {unit} on rank 0, and {ranks[other][index]} on rank "
                    f"{other}. Give every rank the whole dataset: the trainer deals it out."
                )

    @property
    def survives_failure(self) -> bool:
        return bool(self.source.workers) or not has_state(self.source.dataset)

    def _fetch(self, requests: Iterator[Request], max_bad_samples: int | None, copies: str | None) -> Iterator[Any]:
        """Yield the batch for each request, or raise the dataset's error if it can't be made."""
        fetcher = Fetcher(self.source, self._dataset_epoch, copies)
        # On several ranks, training data that counts is refused, and a rank's share of the validation data may change.
        are_notes = copies == "rank" or (self._pass is None and self.world.size > 1)
        batches = (
            self._from_workers(fetcher, requests)
            if self.source.workers
            else self._in_process(fetcher, requests, are_notes)
        )
        for batch in batches:
            yield self._bad.batch_of(batch, max_bad_samples) if type(batch) is FailedFetch else batch

    def _in_process(self, fetcher: Fetcher, requests: Iterator[Request], are_notes: bool) -> Iterator[Any]:
        for request in requests:
            observed = self.state.observe(are_notes=are_notes)
            batch = fetcher[request]
            observed()
            yield batch

    def _from_workers(self, fetcher: Fetcher, requests: Iterator[Request]) -> Iterator[Any]:
        """Have workers run `fetcher`. If one dies, new workers get the unanswered requests again."""
        sent: deque[Request] = deque()  # Those whose batches have not come yet.

        def sending() -> Iterator[Request]:
            for request in requests:
                sent.append(request)
                yield request

        def begin(has_died: bool) -> DataLoader[Any]:
            if self._loader is None or has_died:
                self._loader = workers.make_loader(fetcher, self.source, self.seed, sampler=_RequestSampler())
            self._loader.sampler.requests = chain(list(sent), sending())  # type: ignore[attr-defined]
            return self._loader

        def place() -> str:
            return f"the samples {first_few(map(str, map(label_of, sent[0][2])), 32)}" if sent else "their start"

        for batch in self._supervisor.read(begin, place, lambda: self.state.as_of(self._for_workers, *READERS)):
            sent.popleft()
            yield batch

    def samples(self) -> list[list[Any]]:
        batches = [each[0] for each in self._latest] if self.source.micro_batches else [self._latest]
        return [list(map(self._bad.replacement_of, indices)) for indices in batches]

    def unread(self) -> bool:
        self._position = self._position_before
        self._is_over = False
        return True

    def rewind(self) -> None:
        super().rewind()
        self._bad.labels = []

    def close(self) -> None:
        self._loader = None

    def state_dict(self) -> dict[str, Any]:
        """The position, for a checkpoint. Besides `epoch` and `position`, it has:

        - `beginning`, `joint_beginning` and `terms`, by which a resume notices another order;
        - `earlier`, the plain state in which the sampler was read, and `mixture`, the state of that;
        - `bad_samples` and `is_computed`, only if they are not empty or false.
        """
        state = self._common_state({} if self._is_over else {"plan": self._before_plan})
        state |= {"position": self._position, "beginning": self._beginning, "terms": self._terms}
        unusual = {
            "joint_beginning": self._joint_beginning,
            "bad_samples": self._bad.labels,
            "is_computed": self._is_computed,
            "mixture": None if self._order is None else self._order.state_dict(),
            "is_planned": self._before_plan is not None and not self._is_over,
        }
        return state | {key: value for key, value in unusual.items() if value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position without reading a sample. All keys but `epoch` and `position` may be missing."""
        self._load_common(state)
        self._forget_plan()
        self._position = state["position"]
        self._beginning = list(state.get("beginning", ()))
        self._joint_beginning = list(state.get("joint_beginning", ()))
        self._terms = state.get("terms")
        self._before_plan = state.get("earlier", {}).get("plan", {}) if state.get("is_planned") else None
        self._is_computed = state.get("is_computed", False)
        self._bad.labels = list(state.get("bad_samples", ()))
        sampler = self.source.own_sampler
        self._load_numbers([sampler, getattr(sampler, "sampler", None)], state.get("sampler", ()))
        if "dataset" in state and has_state(self.source.dataset):
            self.source.dataset.load_state_dict(state["dataset"])
        if self._order is not None:
            self._load_order(self._order, state.get("mixture"))

    def _load_order(self, order: MixtureOrder, state: dict[str, Any] | None) -> None:
        """Restore a mixture's order. Without a state, as in another trainer's file, earlier epochs count as whole."""
        if state is None:
            order.restart()
            order.next_epoch((self._epoch or 0) * len(order))
            return
        changed = first_few(order.load_state_dict(state, self._position))
        if changed:
            self.logger.info(f"The resume is not exact: the source {changed} has another length, and so another order.")
