"""Deals the micro-batches of a global batch to the ranks, so that the bits are the same for any number of them.

The micro-batches are trained in rounds, one on each rank. Each finds the same whichever rank it is on: it is seeded by
its position in the run, and starts from the modules' state as the iteration found it. Afterwards every rank has the
state that the first one has left, and the means of all their outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ... import rng
from ...data.micro_batches import GlobalBatch
from ...distributed.collectives import noticing_collectives
from ...distributed.tensors import broadcast_in_place
from ...distributed.world import World, in_turn
from ...errors import ConfigError, first_few
from ...metrics.counting import LossCounter, exact_sum
from ...optim.optimization import Number, Updater, as_number
from ...plan import RunPlan
from ...reporting.log_buffer import is_scalar, log_vars_in
from ...reporting.throughput import size_of
from ...state.attributes import Kind, find_state, name_of_path
from ...state.marks import mark_of_values
from ...state.savepoint import Savepoint
from ...state.sharing import apply_changes, changes_since
from ...torch_private import own_parameters, write_count
from ...trees import KeyPath, leaves, map_leaves, map_tensors, to_device
from ...wrappers import is_sharded, named_parameters
from ..gradients.ordered import OrderedSum, Term
from ..hook_runner import HookRunner
from ..progress import HIDDEN, NO_BATCH
from ..state import TrainState
from ..step import Dealer
from .micro_batch_state import Marks, MicroBatchState

# torch does not count a write through `.data`, and comparing a GPU's values waits for it. So that is done in a
# process's first iterations, and then in each so many: a prime, which no period of the user's divides.
_FIRST_LOOKS, LOOK_EVERY = 4, 17


class GlobalDealer(Dealer):
    """Trains this rank's share of a global batch between the iteration's two stages, which see the same on all ranks.

    Under FSDP every rank must gather each layer. So a rank that has no micro-batch in the last round trains a filler,
    which gets no stages and counts for nothing. So does one that has none in the first iteration of its process, since
    a model may set itself up in its first call, and rank 0 can't send it the functions that this makes.
    """

    has_rounds = True
    _sums: OrderedSum

    def __init__(
        self, plan: RunPlan, state: TrainState, sums: OrderedSum, hooks: HookRunner, counter: LossCounter
    ) -> None:
        super().__init__(plan, state, sums, hooks, counter)
        self._world = plan.world
        self._data = GlobalBatch(0, [])
        self._samples: list[int] = []  # In each of this rank's micro-batches.
        self._tokens: list[int] = []
        self._filler: Any = None
        self._turn = 0  # The current round.
        self._result = MicroBatchResult()  # The current micro-batch's.
        self._changed_mean: Callable[[], str | None] | None = None  # Set while the updates are still to be made.
        self._iterations = 0  # That this process has trained.
        self._left = MicroBatchState()

    @property
    def _is_first(self) -> bool:
        return not self._iterations

    @contextmanager
    def attached(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._left.release()

    def hold(self, data: GlobalBatch) -> None:
        self._data = data
        self._samples = [each.samples or size_of(each.data) for each in data.own]
        self._tokens = [int(self._state.log_buffer.throughput.tokens_in(each.data)) for each in data.own]
        self._batch.data_batch = HIDDEN
        self._seed("before", self._state.progress.iter)

    def skip(self) -> None:
        self._seed("after", self._state.progress.iter)

    def release(self) -> None:
        self._data = GlobalBatch(0, [])
        self._batch.data_batch = self._filler = self._changed_mean = None
        self._seed("between", self._state.progress.iter)

    def batches_in_update(self) -> int:
        return self._data.count

    def _seed(self, stream: str, position: int) -> None:
        """The iteration's stages are seeded too, so that what one rank alone has drawn in a stage does not last."""
        rng.seed_run(rng.offset(rng.derive(self._plan.seed, stream), position), self._plan.device)

    # The iteration

    def for_each(self, train: Callable[[], None]) -> None:
        """Train the rounds, and then make the means over all ranks the iteration's outputs."""
        batch, state = self._batch, self._state
        if batch.data_batch is not HIDDEN:
            raise ConfigError(NO_BATCH)
        writes = self._weight_writes() if self._is_first and self._world.size > 1 else {}
        with self._alone():
            results = self._rounds(
                lambda turn: self._train_own(train) if self._has_own else self._train_filler(train),
                compares=self._data.count > 1 and self._plan.train.dataloader.buffers == "alike",
            )
        if self._is_first:
            self._check_first_iteration(writes)
        self._iterations += 1

        for updater in state.optimization.all_updaters:
            self._set_mean(updater, results)
        for result in results.all:
            for row in result.logged:
                state.log_buffer.add(*row)
        state.log_buffer.throughput.add(results.samples(), sum(result.tokens for result in results.all))
        batch.train_outputs = results.outputs()
        state.log_buffer.add_outputs(batch.train_outputs, results.weight, results.samples)
        self._changed_mean = batch.watch_outputs(self._hooks.loss_keys)
        batch.is_loss_added = True
        batch.data_batch = HIDDEN
        self._seed("after", state.progress.iter)

    def _alone(self) -> AbstractContextManager[Any]:
        return noticing_collectives(_refuse_collective) if self._world.size > 1 else nullcontext()

    def rehearse(self, train: Callable[[], None]) -> None:
        """Before `for_each`: call `train` as that will, with no backward pass, and take back all that it has done."""
        batch, world, start = self._batch, self._world, Savepoint(self._state.computing)
        # A momentum encoder starts as a copy, so its first update may change nothing.
        writes = self._weight_writes() if self._iterations < _FIRST_LOOKS else None
        with self._state.before_rehearsal().restoring(), self._state.log_buffer.diverted(), self._alone():
            for turn, first in enumerate(range(0, self._data.count, world.size)):
                if self._trains_in(turn):
                    self._turn = turn
                    batch.samples = self._samples[turn] if self._has_own else 1
                    start.reseed_generators(first + world.rank)
                    with start.restoring():
                        self._train_own(train) if self._has_own else self._train_filler(train)
        self._state.modules.reshard()
        if writes is not None:
            self._refuse_writes(writes, "the two passes of batch_loss would do twice")

    @contextmanager
    def for_whole_batch(self) -> Iterator[None]:
        """Around what every rank computes alike, between the two."""
        self._seed("whole batch", self._state.progress.iter)
        with self._alone():
            yield

    def repeat_window(self, updater: Updater, train: Callable[[int], None]) -> None:
        self._set_mean(updater, self._rounds(train))

    def _rounds(self, train: Callable[[int], None], *, compares: bool = False) -> MicroBatchResults:
        """Call `train` with the index of each round in which this rank trains. Returns the results of all ranks.

        If it `compares`, it refuses the use of state that the micro-batches have left differently.
        """
        world, count, batch = self._world, self._data.count, self._batch
        roots = self._state.computing if count * world.size > 1 else {}
        start = Savepoint(roots)
        after_first: Savepoint | None = None
        own: list[MicroBatchResult] = []
        may_wait = self._iterations < _FIRST_LOOKS or not self._state.progress.iter % LOOK_EVERY
        for turn, first in enumerate(range(0, count, world.size)):
            trains = self._trains_in(turn)
            if trains and turn:
                after_first = after_first or Savepoint(roots)
                start.restore()
            if trains:
                start.reseed_generators(first + world.rank)
            self._turn = turn
            self._result = result = MicroBatchResult()
            self._sums.begin_round(min(world.size, count - first))
            batch.samples = self._samples[turn] if self._has_own else 1
            batch.is_loss_added = False
            with self._state.log_buffer.diverted() as logged:
                if trains:
                    train(turn)
            batch.train_outputs = {}
            result.logged = [(key, as_number(value), times) for key, value, times in logged]
            result.terms = self._sums.end_round()
            if self._has_own:
                result.left = self._left.marks(start, may_wait=may_wait) if compares else {}
                own.append(result)
        if after_first is not None:
            after_first.restore()
        results = self._exchange(own, start)
        if compares:
            self._left.judge([result.left for result in results.all])
        return results

    def _exchange(self, own: list[MicroBatchResult], start: Savepoint) -> MicroBatchResults:
        """Give every rank all results, and the modules' state of rank 0, in one exchange."""
        world, device = self._world, self._plan.device
        changes, tensors = changes_since(start) if world.is_main and world.size > 1 else (None, [])
        results = MicroBatchResults(own, (changes, self._sums.layers_run()), world, device)
        if not world.is_main:
            apply_changes(results.notes[0][0], start, device, broadcast_in_place)
        elif world.size > 1:
            broadcast_in_place(tensors)
        self._sums.compare_layers([layers for _, layers in results.notes])
        return results

    def _set_mean(self, updater: Updater, results: MicroBatchResults) -> None:
        mean = results.mean_loss(self._state.optimization.all_updaters.index(updater))
        if mean is None:
            updater.losses = []
        else:
            self._sums.set_mean(updater, *mean)

    def deferred_updates(self) -> Sequence[Updater]:
        if self._changed_mean is None:
            return ()
        key = self._changed_mean()
        self._changed_mean = None
        if key is not None:
            raise ConfigError(
                f"A hook has changed {key!r} in after_train_iter, but with a global batch that is the mean of "
                "losses that are differentiated already. Change it in after_micro_batch."
            )
        return [updater for updater in self._state.optimization.all_updaters if updater.losses]

    # One round

    @property
    def _has_own(self) -> bool:
        """Whether this rank has a micro-batch in the current round."""
        return self._turn < len(self._data.own)

    @property
    def own_turn(self) -> int | None:
        """The current round, or None if this rank trains a filler in it."""
        return self._turn if self._has_own else None

    @property
    def _needs_fillers(self) -> bool:
        """Whether a rank that has no micro-batch in the last round trains a filler."""
        count, ranks = self._data.count, self._world.size
        return count % ranks > 0 and (self._state.modules.placement.is_sharded or (count < ranks and self._is_first))

    def _trains_in(self, turn: int) -> bool:
        return turn < len(self._data.own) or self._needs_fillers

    def _train_own(self, train: Callable[[], None]) -> None:
        """The micro-batch is seeded by its position in the run."""
        data, device, world = self._data.own[self._turn].data, self._plan.device, self._world
        if device.type != "cpu":
            data = to_device(data, device, pin=device.type == "cuda" and self._state.feeds.train.source.pin_memory)
        self._batch.data_batch = data
        assert self._plan.global_batch_size is not None
        first = self._state.progress.iter * self._plan.global_batch_size
        self._seed("micro-batch", first + self._turn * world.size + world.rank)
        train()

    def _train_filler(self, train: Callable[[], None]) -> None:
        if not self._data.own:
            self._keep_as_filler(None)
        self._batch.data_batch = self._filler
        with self._state.before_repeat(roots={}).restoring():  # `_rounds` sees to the modules.
            train()

    def _keep_as_filler(self, data: Any) -> None:
        """In new containers, since `train_step` may empty them. In a short batch, some ranks have none of their own."""
        filler = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), data)
        self._filler = self._world.broadcast(filler) if self._data.count < self._world.size else filler

    def before_micro_batch(self) -> None:
        if self._has_own:
            with self._sums.outside_train_step("before_micro_batch"):
                super().before_micro_batch()
            if self._needs_fillers:
                self._keep_as_filler(self._batch.data_batch)

    def after_micro_batch(self) -> None:
        """A hook may make the loss of other outputs, and under FSDP all ranks must go back through the same layers.

        So in a round with fillers, rank 0 tells which outputs its loss has come from. A filler's is the sum of those.
        """
        batch, keys = self._batch, self._hooks.loss_keys
        is_last = (self._turn + 1) * self._world.size > self._data.count
        tells = is_last and self._needs_fillers and self._world.any(self._hooks.has_stage("after_micro_batch"))
        outputs = _with_gradients(batch.train_outputs) if tells else {}
        if self._has_own:
            with self._sums.outside_train_step("after_micro_batch"):
                super().after_micro_batch()
            self._note_outputs()
        if tells:
            paths = self._world.broadcast(_sources(map(batch.train_outputs.get, keys), outputs))
            used = [] if self._has_own else [outputs[path].sum() for path in paths if path in outputs]
            if used:
                batch.train_outputs = dict.fromkeys(keys, sum(used))

    def _note_outputs(self) -> None:
        self._result.note_outputs(self._batch.train_outputs)
        self._result.weight = as_number(self._count_of_outputs())
        self._result.samples = self._samples[self._turn]
        self._result.tokens = self._tokens[self._turn]

    # What only a first iteration shows

    def _weight_writes(self) -> dict[str, Any]:
        """By name, a value that differs after a write, also in a teacher that the trainer keeps.

        torch does not count a write through `.data`, so whole weights get a checksum too.
        """
        state = self._state
        trained = named_parameters(state.modules.trained)
        known = set(trained.values())
        others = {
            name_of_path((*path, name)): each
            for path, kind, module in find_state(state.computing)
            for name, each in (own_parameters(module).items() if kind is Kind.MODULE else ())
            if each is not None and each not in known and not is_sharded(each)
        }
        counted = trained if state.modules.placement.is_sharded else {}
        return {
            name: (write_count(each), None if name in counted else mark_of_values(each))
            for name, each in (trained | others).items()
        }

    def _refuse_writes(self, before: dict[str, Any], why: str) -> None:
        """A collective."""
        now = self._weight_writes()
        changed = [name for name, count in before.items() if now.get(name) != count]
        if self._world.any(bool(changed)):
            raise ConfigError(
                f"A micro-batch has changed {first_few(changed) or 'weights'}, which {why}. "
                "Change weights in an iteration's stage, such as after_optimizer_step."
            )

    def _check_first_iteration(self, writes: dict[str, Any]) -> None:
        """Refuse what no check before the run could have found."""
        if self._world.size > 1:
            self._refuse_writes(writes, "the other ranks can't follow")
        # Of batches that come ready, we may have only the config's word for the size. Some vary on purpose.
        source, count = self._state.feeds.train.source, self._data.count
        if source.has_ready_batches and source.stated_batch_size is None and not self._state.progress.iter:
            sizes = {size for own in self._world.gather(self._samples) for size in own}
            found, expected = min(sizes), self._plan.train.dataloader.batch_size_per_gpu
            if count == source.micro_batches and count > 1 and len(sizes) == 1 and found != expected:
                raise ConfigError(
                    f"The first micro-batches have {found} samples each, and batch_size_per_gpu is {expected}. So an "
                    f"update would have {found * count}, and not global_batch_size. Set batch_size_per_gpu to {found}."
                )


def _refuse_collective() -> None:
    raise ConfigError(
        "A micro-batch exchanges values with other ranks. With a global batch, which micro-batches meet depends on the "
        "number of ranks, and a rank that has none would leave the others waiting. Exchange them in an iteration's "
        "stage, or train without global_batch_size. A `batch_loss` gets the rows of all ranks without asking."
    )


def _with_gradients(outputs: Mapping[str, Any]) -> dict[KeyPath, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(outputs) if isinstance(leaf, torch.Tensor) and leaf.requires_grad}


def nodes_behind(losses: Iterable[Any]) -> dict[Any, None]:
    """The nodes of the graphs of `losses`, in an order that is the same on every rank."""
    reached: dict[Any, None] = {}
    waiting = [getattr(loss, "grad_fn", None) for loss in losses]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in reached:
            reached[node] = None
            waiting += [following for following, _ in node.next_functions]
    return reached


def _sources(losses: Iterable[Any], outputs: Mapping[KeyPath, torch.Tensor]) -> list[KeyPath]:
    """Those of a step's `outputs` that the `losses` have been made of, or all of them if that can't be told."""
    reached = nodes_behind(losses)
    return [path for path, output in outputs.items() if output.grad_fn in reached] or list(outputs)


@dataclass
class MicroBatchResult:
    """One micro-batch's numbers."""

    weight: Number = 0.0
    samples: int = 0
    tokens: int = 0
    outputs: dict[Any, Number] = field(default_factory=dict)
    log_vars: dict[str, Number] = field(default_factory=dict)
    tensors: list[Any] = field(default_factory=list)  # The keys of the outputs that were tensors.
    terms: dict[int, Term] = field(default_factory=dict)  # By the index of their updater.
    logged: list[tuple[str, Number, float]] = field(default_factory=list)  # What went straight to the log buffer.
    left: Marks = field(default_factory=dict)  # What it has changed in the modules, if that is compared.

    def note_outputs(self, outputs: Mapping[str, Any]) -> None:
        """Keep the real scalars among `outputs`."""
        self.outputs = {key: as_number(value) for key, value in outputs.items() if _is_real(value)}
        self.log_vars = {key: as_number(value) for key, value in log_vars_in(outputs).items()}
        self.tensors = [key for key in self.outputs if isinstance(outputs[key], torch.Tensor)]


def _is_real(value: Any) -> bool:
    return is_scalar(value) and not (isinstance(value, torch.Tensor) and value.is_complex())


class MeanOutputs(dict[str, Any]):
    """`train_outputs` in an iteration's stages."""

    def __missing__(self, key: str) -> Any:
        raise KeyError(f"{key}: with a global batch, only scalars are outputs of an iteration. Use after_micro_batch.")


class _Slot(int):
    """Stands for a number on a device, which travels apart."""


class MicroBatchResults:
    """Collects each micro-batch's loss, weight and logged values from all ranks. Building it is a collective.

    The means are taken in micro-batch order, so that they come out the same for any number of ranks.

    Attributes:
        all: The results, in that order.
        notes: Each rank's `note`, which travels with them.
    """

    def __init__(self, own: list[MicroBatchResult], note: Any, world: World, device: torch.device) -> None:
        self._device = device
        self.all = own
        self.notes = [note]
        if world.size == 1:
            return
        held: list[torch.Tensor] = []

        def hold(tensor: torch.Tensor) -> _Slot:
            held.append(tensor.to(device))
            return _Slot(len(held) - 1)

        plain = [vars(result) if device.type == "cpu" else map_tensors(hold, vars(result)) for result in own]
        ranks = world.gather((plain, len(held), note))
        self.notes = [note for _, _, note in ranks]
        results = [results for results, _, _ in ranks]
        most = max(count for _, count, _ in ranks)
        if most:
            table = torch.empty(world.size, most, dtype=torch.float32, device=device)
            dist.all_gather(list(table), torch.stack(held + [table.new_zeros(())] * (most - len(held))))
            results = [_filled(some, row) for some, row in zip(results, table, strict=True)]
        self.all = [MicroBatchResult(**fields) for fields in in_turn(results)]

    def weight(self) -> Number:
        """The sum of the micro-batches' weights."""
        return self._sum([result.weight for result in self.all])

    def samples(self) -> int:
        return sum(result.samples for result in self.all)

    def outputs(self) -> MeanOutputs:
        """Each scalar's mean over the micro-batches that have it, by their weights. `loss_weight` is their sum.

        `log_vars` are means over samples. As in a plain run, one that is NaN for lack of labels is left out.
        """
        means = MeanOutputs(self._means((result.outputs, result.weight) for result in self.all))
        if "loss_weight" in means:
            means["loss_weight"] = self.weight()
        for key in {key for result in self.all for key in result.tensors}:
            means[key] = _as_tensor(means[key], torch.device("cpu"))
        log_vars = self._means(
            ({key: value}, _unless_void(result.samples, value, result.weight))
            for result in self.all
            for key, value in result.log_vars.items()
        )
        if log_vars:
            means["log_vars"] = log_vars
        return means

    def mean_loss(self, index: int) -> tuple[torch.Tensor, Number] | None:
        """The mean loss and the whole weight of the updater with this index, if it was given any."""
        terms = [result.terms[index] for result in self.all if index in result.terms]
        if not terms:
            return None
        if len({term.is_given for term in terms}) > 1:
            raise ConfigError("Either every micro-batch of an iteration has a loss_weight, or none.")
        weights = [term.weight for term in terms]
        mean = self._mean([term.loss for term in terms], weights, of_nothing=0.0)
        return _as_tensor(mean, self._device), self._sum(weights)

    def _means(self, rows: Iterable[tuple[Mapping[Any, Number], Number]]) -> dict[Any, Number]:
        columns: dict[Any, tuple[list[Number], list[Number]]] = {}
        for row, weight in rows:
            for key, value in row.items():
                values, weights = columns.setdefault(key, ([], []))
                values.append(value)
                weights.append(weight)
        return {key: self._mean(*column, of_nothing=math.nan) for key, column in columns.items()}

    def _mean(self, values: Sequence[Any], weights: Sequence[Any], of_nothing: float) -> Number:
        """In a micro-batch of weight 0, a value may be 0/0, and is left out."""
        if not any(isinstance(each, torch.Tensor) for each in (*values, *weights)):
            total = self._sum([value * weight for value, weight in zip(values, weights, strict=True) if weight])
            return total / self._sum(weights) if any(weights) else of_nothing
        column, shares = self._stacked(values), self._stacked(weights)
        mean = (column * shares).masked_fill(shares == 0, 0).sum() / shares.sum()
        return mean.masked_fill(shares.sum() == 0, of_nothing)

    def _sum(self, numbers: Sequence[Any]) -> Number:
        if any(isinstance(each, torch.Tensor) for each in numbers):
            return self._stacked(numbers).sum()
        return exact_sum(numbers)

    def _stacked(self, numbers: Sequence[Number]) -> torch.Tensor:
        return torch.stack([_as_tensor(each, self._device) for each in numbers])


def _unless_void(samples: int, value: Number, weight: Number) -> Number:
    """`samples`, or 0 for a value that is NaN in a micro-batch of weight 0."""
    is_kept = (value == value) | (weight != 0)
    return is_kept * float(samples)


def _as_tensor(number: Number, device: torch.device) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number
    # A fill, unlike a copy, does not wait for the device. But it refuses what the cast would make infinite.
    return torch.full((), torch.tensor(number, dtype=torch.float32, device="cpu").item(), device=device)


def _filled(results: Any, numbers: torch.Tensor) -> Any:
    return map_leaves(lambda leaf: numbers[int(leaf)] if type(leaf) is _Slot else leaf, results)
