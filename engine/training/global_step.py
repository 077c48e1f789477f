"""An iteration on one global batch, with the same bits however many ranks share its micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import SparseAdam

from .. import rng
from ..data.feed import Feeds
from ..data.micro_batches import GlobalBatch
from ..distributed.ordered_sum import OrderedSum
from ..distributed.seams import seams_at
from ..errors import ConfigError, first_few
from ..optim.updater import Updater
from ..optim.weighting import Tokens, silence_if_void
from ..reporting.work import size_of
from ..trees import KeyPath, map_tensors
from ..wrappers import named_parameters
from .attributes import NO_BATCH
from .first_buffers import FirstBuffers
from .stand_in import behind, live_outputs
from .step import Step
from .tally import Entry, Tally, Term, as_number


@dataclass
class GlobalStep(Step):
    """The iteration's stages come once, and see the same on every rank. Between them are the rounds.

    In a round each rank trains one micro-batch, whose gradients `sums` takes. The optimizers step after the last.
    """

    size: int  # Of a whole global batch, in samples.
    seed: int
    sums: OrderedSum
    modules: Sequence[nn.Module]  # The model, and the loss if that is one.
    device: torch.device
    move: Callable[[Any], Any]  # A micro-batch, to the device.
    feeds: Feeds
    _data: GlobalBatch = field(init=False)
    _entry: Entry | None = field(default=None, init=False)  # The current micro-batch's.
    _samples: int = field(default=0, init=False)  # In it.
    _spare: Any = field(default=None, init=False)  # For a rank that has none in a round of FSDP's.
    _means: dict[str, Any] = field(default_factory=dict, init=False)  # The losses that the iteration's stage is given.
    _has_checked: bool = field(default=False, init=False)

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._entry = None
        self.sums.discard()
        with self.sums.attached(), seams_at(self.parallel.seams):
            yield

    def run(self, data: Any) -> bool:
        try:
            return super().run(data)
        finally:
            self.batch.data_batch, self._data, self._spare = None, GlobalBatch(0, []), None
            self._seed("between", self.progress.iter)

    def _seed(self, stream: str, position: int) -> None:
        """The iteration's stages are seeded too, so what one rank alone has drawn in a stage does not last."""
        rng.seed_run(rng.offset(rng.derive(self.seed, stream), position), self.device)

    def _hold(self, data: Any) -> None:
        self._data = data
        self._hide_batch()
        self._seed("before", self.progress.iter)

    def _hide_batch(self) -> None:
        """Without the attribute, reading it is an error."""
        vars(self.batch).pop("data_batch", None)

    def _batches_in_update(self) -> int:
        return self._data.count

    def _skip(self) -> None:
        self._seed("after", self.progress.iter)
        super()._skip()

    def drop_window(self) -> None:
        super().drop_window()
        self.sums.discard()

    # The rounds

    def _train(self, opens_window: bool) -> None:
        if self.batch.data_batch is not None:
            raise ConfigError(NO_BATCH)
        optimization, versions = self.optimization, self._versions()
        if optimization.has_closures:
            self.record.open()
        tally = self._rounds(self._first_time)
        if not self._has_checked:
            self._check_weights(versions)
            self._check_size()
            self._has_checked = True
        self.work.count_as_one(len(self._data.own))
        for key, updater in enumerate(optimization.all_updaters):
            self._take_term(updater, tally, key)
        for entry in tally.entries:
            for row in entry.logged:
                self.log_buffer.add(*row)
        outputs = self.batch.train_outputs = tally.outputs()
        self.log_buffer.add_outputs(outputs, tally.weight())
        self._means = {key: (outputs.get(key), _version_of(outputs.get(key))) for key in self.hooks.loss_keys()}
        optimization.was_updated, optimization.step_all = True, self._step_all
        self._hide_batch()
        self._seed("after", self.progress.iter)

    def _rounds(self, train: Callable[[int], None]) -> Tally:
        """`train` gets the index of a micro-batch among this rank's own."""
        world, count, entries = self.parallel.world, self._data.count, []
        parameters = [updater.parameters for updater in self.optimization.all_updaters] if world.size > 1 else []
        buffers = FirstBuffers(self.modules, world, count)
        for turn, first in enumerate(range(0, count, world.size)):
            if turn:
                buffers.reset()
            self.sums.begin_round(min(world.size, count - first))
            self._entry, self.optimization.was_updated = Entry(), False
            with self.log_buffer.diverted() as logged:
                if turn < len(self._data.own):
                    entries.append(self._entry)
                    train(turn)
                elif self.parallel.sharded:
                    self._stand_in()
            self._entry.logged = [(key, as_number(value), count) for key, value, count in logged]
            self._entry, self.batch.train_outputs = None, {}
            self.sums.end_round(parameters)
        tally = Tally(entries, (buffers.keep_first(), self.sums.note()), world, self.device)
        buffers.share(tally.notes[0][0], self.device)
        self.sums.hear([note for _, note in tally.notes])
        return tally

    def _first_time(self, turn: int) -> None:
        batch, hooks, optimization, world = self.batch, self.hooks, self.optimization, self.parallel.world
        batch.data_batch, self._samples = self.move(self._data.own[turn].data), self._samples_in(turn)
        self._seed("micro-batch", self.progress.iter * self.size + turn * world.size + world.rank)
        self._invoke("before_micro_batch")
        if optimization.has_closures:
            self.record.note_batch()
        if self.parallel.sharded and self._data.count % world.size:
            self._keep_spare(batch.data_batch)
        self.work.add(batch.data_batch)
        self._forward()
        if optimization.has_closures:
            self.record.note_losses(batch.train_outputs, hooks.loss_keys())
        is_imitated = self._has_stand_ins(turn) and hooks.has_stage("after_micro_batch")
        given = live_outputs(batch.train_outputs) if is_imitated else {}
        self._invoke("after_micro_batch")
        outputs = batch.train_outputs
        if is_imitated:
            world.broadcast(behind(map(outputs.get, hooks.loss_keys()), given))
        weight = outputs.get("loss_weight", self._weight)
        if weight is None and self.task.counts_tokens:
            weight = self.task.scored_tokens(outputs, batch.data_batch)
        assert self._entry is not None
        self._entry.note_outputs(outputs, self._samples * self._zero_if_void() if weight is None else weight)
        hooks.update_by_outputs(optimization)

    def _has_stand_ins(self, turn: int) -> bool:
        return self.parallel.sharded and (turn + 1) * self.parallel.world.size > self._data.count

    def _samples_in(self, turn: int) -> int:
        return self._data.own[turn].samples or size_of(self._data.own[turn].data)

    def _invoke(self, stage: str) -> None:
        if self.hooks.has_stage(stage):
            with self.sums.outside_train_step(stage):
                self.hooks.invoke(stage)

    def _keep_spare(self, data: Any) -> None:
        """In new containers, since `train_step` may empty them. In a short batch, some ranks have none of their own."""
        spare = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), data)
        world = self.parallel.world
        self._spare = world.broadcast(spare) if self._data.count < world.size else spare

    def _stand_in(self) -> None:
        """Every rank must gather each layer. So one without a micro-batch repeats one, which counts for nothing."""
        if not self._data.own:
            self._keep_spare(None)
        self.batch.data_batch, self._samples = self._spare, 1
        outputs = self._forward()
        if self.hooks.has_stage("after_micro_batch"):
            live, paths = live_outputs(outputs), self.parallel.world.broadcast(list[KeyPath]())
            if used := [live[path].sum() for path in paths if path in live]:
                self.batch.train_outputs = dict.fromkeys(self.hooks.loss_keys(), sum(used))
        self.hooks.update_by_outputs(self.optimization)

    def _backward(self, updater: Updater, loss: torch.Tensor, weight: Any) -> None:
        optimization, entry = self.optimization, self._entry
        if entry is None:
            raise ConfigError("With a global batch, call update in train_step or in after_micro_batch.")
        if (key := optimization.all_updaters.index(updater)) in entry.terms:
            raise ConfigError(
                f"update was called twice for {updater.name!r} in one micro-batch, but with a global batch an "
                "optimizer steps once in an iteration. Add the losses."
            )
        if optimization.joint is not None:
            optimization.check_use(updater)
        if weight is not None and type(weight) is not Tokens:
            silence_if_void(loss, weight)
        number = as_number(self._samples if weight is None else weight.scored if type(weight) is Tokens else weight)
        if isinstance(number, float) and number < 0:
            raise ConfigError(f"loss_weight must be 0 or more, found {number:g}.")
        entry.terms[key], updater.batches = Term(as_number(loss), number, weight is None), 1
        scaled = loss * (number / self.size)
        scaled = scaled if updater.scaler is None else updater.scaler.scale(scaled)
        # No weight moves until the last micro-batch is done, so another optimizer can use the same graph.
        has_more = updater is not optimization.joint and len(entry.terms) < len(optimization.updaters)
        self.sums.take(key, updater.parameters, partial(self._differentiate, updater, scaled, has_more))

    def _differentiate(self, updater: Updater, loss: torch.Tensor, keeps_graph: bool) -> None:
        updater.backward(loss, keeps_graph=keeps_graph)
        if self.precision.has_graphs:
            updater.own_gradients()

    def _versions(self) -> dict[str, int]:
        if self._has_checked:
            return {}
        return {name: each._version for name, each in named_parameters(self.parallel.model).items()}

    def _check_weights(self, before: dict[str, int]) -> None:
        now = self._versions()
        if changed := [name for name, version in before.items() if now.get(name) != version]:
            self.logger.warning(
                f"The bits depend on the number of ranks: a micro-batch has changed {first_few(changed)}. "
                "Change weights in an iteration's stage, such as after_optimizer_step."
            )

    def _check_size(self) -> None:
        """Of batches that come ready, whose size we only have the user's word for. Some vary on purpose."""
        source, count = self.feeds.train.source, self._data.count
        if source.has_ready_batches and count == source.micro_batches:
            ranks = self.parallel.world.gather(set(map(self._samples_in, range(len(self._data.own)))))
            if len(sizes := set().union(*ranks)) == 1 and (found := sizes.pop()) != self.size // count:
                self.logger.warning(
                    f"The first micro-batches have {found} samples each, and not the {self.size // count} that "
                    f"global_batch_size was divided by. So an update has {found * count}."
                )

    # The updates

    def _take_term(self, updater: Updater, tally: Tally, key: int) -> None:
        if (term := tally.term(key)) is None:  # It may still clip, as a member of the joint one.
            updater.batches, updater.global_divisors = 0, []
            return
        updater.batches, updater.loss, updater.mean_loss = 1, term[0], term[0]
        share = term[1] / self.size
        if isinstance(share, torch.Tensor):
            updater.global_divisors = [share.clamp(min=1e-30)]
        else:
            updater.global_divisors = [] if share in (0, 1) else [share]

    def _step_all(self) -> None:
        self.optimization.step_all, outputs = None, self.batch.train_outputs
        for key, (loss, version) in self._means.items():
            if outputs.get(key) is not loss or _version_of(loss) != version:
                raise ConfigError(
                    f"A hook has changed {key!r} in after_train_iter, but with a global batch that is the mean of "
                    "losses that are differentiated already. Change it in after_micro_batch."
                )
        for updater in self.optimization.all_updaters:
            if updater.batches:
                self._update(updater)

    def _update(self, updater: Updater) -> None:
        self._hand_over(updater)
        super()._update(updater)

    def _hand_over(self, updater: Updater) -> None:
        members = self.optimization.updaters.values() if updater is self.optimization.joint else [updater]
        sparse = {each for one in members if isinstance(one.optimizer, SparseAdam) for each in one.parameters}
        for parameter, gradient in self.sums.finish(self.optimization.all_updaters.index(updater)).items():
            parameter.grad = gradient.to_sparse(1) if parameter in sparse else gradient
        if updater.scaler is not None:  # It starts with its first loss, and this rank may have had none yet.
            updater.scaler.scale(torch.zeros((), device=self.device))

    def _repeat(self, updater: Updater) -> torch.Tensor:
        try:
            return super()._repeat(updater)
        finally:
            self._hide_batch()

    def _train_again(self, updater: Updater, turns: Iterator[int]) -> None:
        def again(turn: int) -> None:
            next(turns)
            self._samples = self._samples_in(turn)
            self._differentiate_again()

        self._take_term(updater, self._rounds(again), self.optimization.all_updaters.index(updater))
        self._hand_over(updater)


def _version_of(value: Any) -> int:
    return getattr(value, "_version", 0)
