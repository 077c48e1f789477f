"""Batches from a map-style dataset.

`IndexedFeed` runs in the training process. It follows a plan from `batch_plan.py`, and turns each planned batch into a
request. A `Fetcher` makes the batch for a request, in the same process or in a loader's worker. A request holds the
batch's indices and its seed, so the result is the same wherever it is made.
"""

from __future__ import annotations

import dataclasses
import random
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, tee
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate, get_worker_info

from .. import rng
from ..distributed.world import WHOLE
from ..errors import ConfigError, first_few
from . import workers
from .bad_samples import BadSamples, FailedFetch, Failure, label_of
from .batch_plan import BatchPlan, GlobalPlan, PlannedBatch, is_split, length_of, steps_per_epoch, without_padding
from .epochs import DatasetEpoch
from .feed import Feed, Item
from .generators import find_generators, seed_generators
from .micro_batches import GlobalBatch, MicroBatch
from .mixture import Mixture, MixtureOrder, Pick
from .permutation import Permutation
from .sampler_state import InitialState, SamplerState, numbers_of
from .source import DataSource, has_state

# What a `Fetcher` needs to make a batch:
# - the epoch, or None in evaluation, which may share its dataset with training,
# - the batch's seed,
# - its indices,
# - under a sampler of the user's, which may leave out some samples on purpose, the spares for bad samples.
Request = tuple[int | None, int, list[Any], list[Any] | None]

_SPARES = 16  # The candidates to replace a bad sample.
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
        self._position = 0
        self._is_over = False  # Whether the epoch's last batch has been handed out.
        self._loader: DataLoader[Any] | None = None
        self._beginning: list[int] = []  # The first indices of the order in which the position counts.
        # Whether the shuffle is a `Permutation`, or else a table. A resume keeps the saved kind until the next epoch.
        self._is_computed = False
        self._numbers: dict[str, Any] = {}  # The dataset's numeric attributes, as persistent workers have them.
        self._bad = BadSamples(self.world, self.logger.error)
        self._latest: Any = []  # The latest batch's indices, or the plans of its micro-batches.
        samplers = [source.own_sampler, getattr(source.own_sampler, "sampler", None)]
        self._sampler_state = SamplerState(*samplers)
        self._initial = InitialState(counting=samplers, stateful=[*samplers, source.dataset])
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
        source = self.source
        if epoch != self._epoch:
            self._start_epoch(epoch)
        may_be_endless = limit is None and self.length is None
        if may_be_endless and budget is not None:
            limit = budget + 1  # One more shows whether the sampler goes on.
        self._initial.note()
        self._enter_epoch(epoch)
        with self._initial.during_pass(), self._sampler_state.during_pass():
            batch_plan = self._plan(epoch, limit)
        plan: BatchPlan | GlobalPlan = batch_plan
        if source.micro_batches:
            plan = GlobalPlan(batch_plan, source.micro_batches, self.world.share, source.drop_last)
        left = plan.steps
        goes_on = may_be_endless and left == limit
        if self._order is None:
            self._check_same_order(batch_plan)
        self._check_ranks_agree("training", left if budget is None else min(left, budget))

        # Workers read the plan ahead of the loop.
        steps, ahead = tee(plan)
        if source.micro_batches:
            ahead = (micro_batch for own, _, _ in ahead for micro_batch in own)
        fetched = self._fetch(self._requests(ahead, batch_plan, epoch), source.max_bad_samples)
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
            self._position = position
            self._latest = planned
            left -= 1
            self._is_over = not left
            yield batch, None if goes_on else left
            if goes_on and left == 1:  # Updates were skipped, so the run needs more than its budget.
                yield from self.train(epoch, None, max(plan.steps, _LEAST_REFILL))
                return

    def _start_epoch(self, epoch: int) -> None:
        """Put the position at the start of `epoch`. A mixture goes on from where the last one has ended."""
        if self._order is not None:
            self._order.next_epoch(self._position)
        self._epoch = epoch
        self._position = 0
        self._is_over = False
        self._beginning = []
        self._is_computed = bool(self.source.micro_batches)

    def _plan(self, epoch: int, limit: int | None) -> BatchPlan:
        """Plan this rank's batches from the position on, or with a global batch the micro-batches of all ranks."""
        source = self.source
        order: Any = self._order
        if order is None and self._is_computed and source.shuffle and source.own_sampler is None:
            order = Permutation(len(source.dataset), self.seed, "shuffle", epoch)
        share = self.world.share
        if source.micro_batches:
            share = WHOLE
            limit = limit and limit * source.micro_batches
        return BatchPlan(source, self.seed, epoch, share, self._position, limit, order)

    def _requests(self, batches: Iterable[PlannedBatch], plan: BatchPlan, epoch: int) -> Iterator[Request]:
        """Give each of `batches` its seed, and spares from `plan` if the fetcher may not choose them itself."""
        base = rng.derive(self.seed, "batch", epoch)
        needs_spares = self.source.max_bad_samples and self.source.own_sampler is not None
        for indices, key, end in batches:
            seed = rng.offset(base, key)
            yield epoch, seed, indices, plan.draw(_SPARES, end, seed) if needs_spares else None

    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        source = self.source
        if type(source.sampler) is DistributedSampler:  # It pads with repeats, which would be scored twice.
            source = dataclasses.replace(source, sampler=None, shuffle=False)
        turn, among = WHOLE if is_split(source.own_sampler) else self.world.share
        self.check_same_on_all_ranks()
        # The ranks take turns at the batches that one process would make, so all score the same.
        base = rng.derive(self.seed, "evaluation")
        steps = list(BatchPlan(source, self.seed, 0, WHOLE, 0, limit))[turn::among]
        if is_split(source.own_sampler) and self.world.size > 1:
            shares = self.world.gather((length_of(source.dataset), steps))
            is_one_dataset = len({size for size, _ in shares}) == 1
            steps = without_padding([share for _, share in shares])[self.world.rank] if is_one_dataset else steps
        requests: list[Request] = [(None, rng.offset(base, key), indices, None) for indices, key, _ in steps]
        fetched = self._fetch(iter(requests), None)
        for indices, _, _ in steps:
            bookmark = rng.leave()
            batch = next(fetched)
            rng.come_back(bookmark)
            yield batch, len(indices) if source.is_collated else None

    def usage(self) -> dict[str, float]:
        used = {} if self._order is None else self._order.used(self._position)
        return {f"used/{name}": passes for name, passes in used.items()}

    def _enter_epoch(self, epoch: int) -> None:
        """Call the dataset's `set_epoch`. Persistent workers would miss other changes to it, and so are replaced."""
        dataset = self.source.dataset
        is_copied = self._loader is not None and self._loader.persistent_workers
        numbers = numbers_of(dataset) if is_copied else {}
        if any(repr(numbers.get(key, value)) != repr(value) for key, value in self._numbers.items()):
            self.close()
        self._dataset_epoch.enter(epoch)
        self._numbers = numbers_of(dataset)

    def _check_same_order(self, plan: BatchPlan) -> None:
        """Warn if the epoch does not begin with the indices that it began with in the saved run."""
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

    @property
    def needs_format_2(self) -> bool:
        return super().needs_format_2 or self._is_computed

    def _fetch(self, requests: Iterator[Request], max_bad_samples: int | None) -> Iterator[Any]:
        """Yield the batch for each request, or raise the dataset's error if it can't be made."""
        fetcher = Fetcher(self.source, self._dataset_epoch)
        batches = self._from_workers(fetcher, requests) if self.source.workers else map(fetcher.__getitem__, requests)
        for batch in batches:
            yield self._bad.batch_of(batch, max_bad_samples) if type(batch) is FailedFetch else batch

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

        for batch in self._supervisor.read(begin, place):
            sent.popleft()
            yield batch

    def samples(self) -> list[list[int | str]]:
        batches = [each[0] for each in self._latest] if self.source.micro_batches else [self._latest]
        return [list(map(self._bad.replacement_of, indices)) for indices in batches]

    def rewind(self, state: dict[str, Any] | None) -> None:
        self.close()  # Persistent workers have the dataset as it was when they started.
        self._initial.put_back()
        self._bad.labels = []
        if has_state(self.source.dataset):
            self._dataset_epoch.epoch = None

    def close(self) -> None:
        self._loader = None

    def state_dict(self) -> dict[str, Any]:
        """The position, for a checkpoint. Besides `epoch` and `position`, it has:

        - `beginning` and `order`, by which a resume notices that the sampler or `set_epoch` gives another order;
        - `sampler`, `dataset` and `mixture`, the states of those, as far as they have any;
        - `bad_samples` and `is_computed`, only if they are not empty or false.
        """
        state = {**self._common_state(), "position": self._position, "beginning": self._beginning}
        state["sampler"] = self._sampler_state.state(pass_is_over=self._is_over)
        if self._bad.labels:
            state["bad_samples"] = self._bad.labels
        if self._is_computed:
            state["is_computed"] = True
        if has_state(self.source.dataset):
            state["dataset"] = self.source.dataset.state_dict()
        if self._order is not None:
            state["mixture"] = self._order.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position without reading a sample. All keys but `epoch` and `position` may be missing."""
        self._initial.note()
        self._epoch = state["epoch"]
        self._position = state["position"]
        self._beginning = list(state.get("beginning", ()))
        self._is_computed = state.get("is_computed", False)
        self._bad.labels = list(state.get("bad_samples", ()))
        self._enter_saved_epoch(state)  # Already now: an evaluation that is still to come may share the dataset.
        self._sampler_state.load(state.get("sampler", []))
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


class Fetcher:
    """Makes the batch for a request. It is the dataset of the loader, if there are workers.

    The global random streams and the generators of the dataset and the collator are seeded for each batch. After a
    failure the batch is made again from its start, so it follows from its seed and its samples alone.
    """

    def __init__(self, source: DataSource, dataset_epoch: DatasetEpoch) -> None:
        self._source = source
        self._dataset_epoch = dataset_epoch
        self._is_collated = source.is_collated
        # A `TensorDataset` draws no random numbers and can't fail, so one indexing of each tensor makes the batch.
        # That is 2 to 10 times as fast as reading and collating its samples.
        is_plain = self._is_collated and source.collate is default_collate
        self._is_tensor_dataset = is_plain and type(source.dataset) is TensorDataset
        self._collate = _collate_columns if source.collate is default_collate else source.collate
        self._fetch_many = getattr(source.dataset, "__getitems__", None) if self._is_collated else None
        self._epoch: int | None = -1  # The epoch for which `_generators` were found.
        self._generators: list[Any] = []

    def __getitem__(self, request: Request) -> Any:
        """Return the batch, or a `FailedFetch` if the dataset or the collator has raised."""
        epoch, seed, indices, spares = request
        if self._is_tensor_dataset:
            rows = torch.as_tensor(indices)
            return [column[rows] for column in self._source.dataset.tensors]
        if epoch != self._epoch:
            self._epoch = epoch
            if epoch is not None:
                self._dataset_epoch.catch_up(epoch)
            self._generators = find_generators(self._source.dataset, self._source.collate)
        batch = self._make(seed, indices)
        return self._retry_or_replace(batch, seed, indices, spares) if type(batch) is Failure else batch

    def _make(self, seed: int, indices: list[Any]) -> Any:
        """Try once to read and collate the samples. Return the batch, or a `Failure`."""
        rng.seed_host(seed)
        if self._generators:
            seed_generators(self._generators, seed)
        dataset = self._source.dataset
        samples = []
        try:
            if self._fetch_many:
                samples = self._fetch_many(indices)
            else:
                for index in indices:
                    samples.append(dataset[index])
        except Exception as error:
            if self._fetch_many:
                return self._find_bad_sample(error, indices)
            return Failure(error, [indices[len(samples)]])
        try:
            return self._collate(samples if self._is_collated else samples[0])
        except Exception as error:
            return Failure(error, indices, is_of_sample=False)

    def _find_bad_sample(self, error: Exception, indices: list[Any]) -> Failure:
        """After `__getitems__` has raised `error`, read the samples one by one to find the one to blame."""
        assert self._fetch_many is not None
        for index in indices:
            try:
                self._fetch_many([index])
            except Exception as own:
                return Failure(own, [index])
        return Failure(error, indices, is_of_sample=False)

    def _retry_or_replace(
        self, failure: Failure, seed: int, indices: list[Any], spares: list[Any] | None
    ) -> FailedFetch:
        """Make the batch again until it works. A sample gets a second try, and is then replaced by a seeded choice."""
        limit = self._source.max_bad_samples
        generator = random.Random(rng.derive(seed, "spare"))
        tried: list[list[Any]] = []
        bad: list[Failure] = []
        replacements: list[Any] = []
        while limit:
            if failure.samples not in tried:
                tried.append(failure.samples)
            elif not failure.is_of_sample or len(bad) >= limit:
                break
            else:
                [index] = failure.samples
                unfit = [each.samples[0] for each in bad] + failure.samples
                others = [each for each in spares or self._spares(index, generator) if each not in unfit]
                if not others:
                    break
                bad.append(failure)
                replacements.append(generator.choice(others))
                indices = [replacements[-1] if each == index else each for each in indices]
            outcome = self._make(seed, indices)
            if type(outcome) is not Failure:
                return FailedFetch(outcome, bad, replacements, None)
            failure = outcome
        return FailedFetch(None, bad, replacements, failure)

    def _spares(self, index: Any, generator: random.Random) -> list[Any]:
        """Random indices that could replace `index`. In a mixture they are of the same source, to keep the shares."""
        dataset = self._source.dataset
        if isinstance(index, Pick):
            size = len(dataset.datasets[index.source])
            return [Pick(index.source, generator.randrange(size)) for _ in range(_SPARES)]
        return [generator.randrange(len(dataset)) for _ in range(_SPARES)]


def _collate_columns(samples: Any) -> Any:
    """`default_collate`, but quicker for samples that are tuples, such as an image with its label.

    torch's search through the types takes 3% of a small model's step. A worker needs it, to stack into shared memory.
    """
    if type(samples[0]) is not tuple or get_worker_info() is not None:
        return default_collate(samples)
    columns = zip(*samples, strict=True)
    return [torch.stack(each) if _is_dense(each[0]) else default_collate(each) for each in columns]  # type: ignore[arg-type]


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
