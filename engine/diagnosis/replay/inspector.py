"""The hooks that look at the replayed step."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ... import ranges
from ...errors import ConfigError
from ...hooks import Hook, Priority
from ...hooks.traits import Replay, Traits
from ...optim.clipping import norm_of
from ...reporting.log_buffer import logged_in
from ...trainer import EpochBasedTrainer
from ...training.progress import NoOutputs
from ...trees import map_tensors
from ...wrappers import class_of, is_sharded, named_modules, named_parameters, unwrap
from .non_finite import Place, Tracer, non_finite_weights, worst_values
from .route import Route

_READER = "engine replay"


class Arrived(BaseException):
    """The step's window has closed, and a row has come to check it by."""


@dataclass
class Sight:
    """What one rank has seen of the step."""

    tracer: Tracer = field(default_factory=lambda: Tracer({}))
    start: int = 0  # The iteration that the replay has begun after.
    indices: list[list[Any]] | None = None  # Of the samples, by micro-batch.
    losses: list[float] = field(default_factory=list)
    bad_inputs: list[dict[str, str]] = field(default_factory=list)  # The `worst_values` of each batch.
    window: dict[int, float] = field(default_factory=dict)  # The loss of each iteration of its update.
    logged: dict[str, float] = field(default_factory=dict)
    grad_norms: dict[str, float] = field(default_factory=dict)  # Before clipping, of the update that the step is in.
    spoiled_at: int | None = None  # An earlier iteration, which has left weights that are not finite.
    batches: list[Any] = field(default_factory=list)
    weights: dict[str, Any] = field(default_factory=dict)


class Before(Hook):
    """Sees the weights and each batch before any other hook does."""

    PRIORITY = Priority.HIGHEST

    def __init__(self, replay: Replay, sight: Sight, stack: contextlib.ExitStack, *, keeps: bool, stops: bool) -> None:
        self._replay = replay
        self._target = replay.iteration
        self._sight = sight
        self._stack = stack  # It is closed when the step's window is.
        self._keeps = keeps
        self._stops = stops
        self._is_in_window = False
        self._non_finite: set[str] | None = None  # The weights that were so from the start.

    def _engine_traits(self) -> Traits:
        return Traits(replay=self._replay)

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """On the way, watch for weights that are not finite. At the step, note its samples and begin to trace."""
        if trainer.iter < self._target and self._sight.spoiled_at is None:
            self._look_at_weights(trainer)
        self._sight.tracer.place = Place(trainer.iter + 1, -1)
        if trainer.iter + 1 != self._target:
            return
        core, model = trainer._engine_core, unwrap(trainer.model)
        self._sight.indices = core.state.feeds.train.samples()
        if self._keeps:
            self._sight.weights = map_tensors(_on_host, dict(model.state_dict()))
        modules = {name[:-1] or class_of(model).__name__: module for name, module in named_modules(model)}
        tracer = self._sight.tracer = Tracer(modules | core.state.modules.beside_model)
        tracer.place = Place(self._target, -1)
        self._stack.enter_context(tracer.tracing())
        if core.plan.train.compile is not False:  # A compiled model calls no hooks.
            self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        trainer.log_buffer.add_reader(_READER)
        self._is_in_window = True
        self._stack.callback(setattr, self, "_is_in_window", False)

    def _look_at_weights(self, trainer: EpochBasedTrainer) -> None:
        trained = {name: each for name, each in named_parameters(trainer.model).items() if each.requires_grad}
        found = non_finite_weights(trained)
        if self._non_finite is None:
            self._non_finite = found
        elif found - self._non_finite:
            self._sight.spoiled_at = trainer.iter

    def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        sight, (iteration, call) = self._sight, self._sight.tracer.place
        sight.tracer.place = Place(iteration, call + 1)
        if iteration != self._target:
            return
        if self._keeps:
            sight.batches.append(map_tensors(_on_host, trainer.data_batch))
        if self._stops and trainer.world.is_main:
            _stop_before_step(trainer, unwrap(trainer.model), trainer.data_batch)

    def before_grad_clip(self, trainer: EpochBasedTrainer) -> None:
        own = set(trainer._engine_core.state.optimization.stepping.parameters) if self._is_in_window else set()
        for name, parameter in named_parameters(trainer.model).items() if own else ():
            norm = norm_of([parameter], None) if parameter in own else None
            if norm is not None:
                self._sight.grad_norms[name] = norm.item()


class Limits(Hook):
    """Gives the replay the limits that the run had at each iteration, which a resume may have changed."""

    PRIORITY = Priority.HIGHEST

    def __init__(self, route: Route) -> None:
        self._route = route
        self._given: dict[str, int | None] = {}

    def set(self, trainer: EpochBasedTrainer, done: int) -> None:
        """Set those for the iteration that follows `done`."""
        self._given = self._route.limits_after(done)
        for key, limit in self._given.items():
            setattr(trainer._engine_core.state.progress, key, limit)

    def change(self, trainer: EpochBasedTrainer) -> bool:
        """Set those for the next iteration if they are new, and return whether they are."""
        is_new = self._route.limits_after(trainer.iter) != self._given
        if is_new:
            self.set(trainer, trainer.iter)
        return is_new

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        state = trainer._engine_core.state
        state.requests.best_at_end = None  # A replay saves no best, and may have to go on after an end.
        if self.change(trainer) and state.length.schedules:
            state.length.follow_run()  # After a resume, the other hooks have seen the new rate.


class After(Hook):
    """Sees the losses as they are trained, and ends the replay."""

    PRIORITY = Priority.LOWEST

    def __init__(self, target: int, route: Route, sight: Sight, stack: contextlib.ExitStack) -> None:
        self._target, self._fork, self._sight, self._stack = target, route.fork or math.inf, sight, stack
        self._marks = [row["iter"] for row in route.rows if row.get("mode") == "train" and row["iter"] < self._fork]
        self._end, self._skips = target, route.skips
        self._is_under_way = False  # Where the run was extended, `before_run` comes again.
        self.shared = 0  # The last iteration of the last window that the run has had too.
        self.seen = 0  # The last iteration of the step's window, once that has closed.

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """Without a row on the way, nothing would show that this is not the run. So it goes on to the next."""
        if self._is_under_way:
            return
        is_compiled = trainer._engine_core.plan.train.compile is not False  # The step has other bits.
        first = min((mark for mark in self._marks if mark > trainer.iter), default=0)
        self._end = self._target if is_compiled else max(self._target, first)
        self._sight.start = trainer.iter
        if trainer.iter >= self._target:
            raise ConfigError(
                f"Iteration {self._target} lies before the checkpoint that the run began from. Choose --iter "
                f"{trainer.iter + 1} or later, or replay the run that has saved it."
            )

    def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        if trainer.iter + 1 == self._target:  # With the other hooks' changes.
            self._sight.bad_inputs.append(worst_values(trainer.data_batch))

    def _engine_on_non_finite(self, trainer: EpochBasedTrainer, key: str, value: float, iteration: int) -> None:
        if iteration == self._target:  # The means leave it out.
            self._sight.logged[key] = value

    def after_micro_batch(self, trainer: EpochBasedTrainer) -> None:
        if trainer.iter + 1 == self._target:
            self._sight.losses.append(_loss_in(trainer))
            self._sight.tracer.note_loss(self._sight.losses[-1])

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """Note the losses of the step's window, and raise `Arrived` once nothing is left to compare."""
        done = trainer.iter + 1
        self._is_under_way = True
        if not self.seen and not isinstance(trainer.train_outputs, NoOutputs):
            self._sight.window[done] = _loss_in(trainer)
        if done == self._target:
            self._sight.logged = trainer.log_buffer.read(_READER) | self._sight.logged
        if trainer._engine_core.state.optimization.window.closes:
            if not self.seen and done >= self._target and ranges.meets(self._skips, min(self._sight.window), done):
                self._fork = self._end = done  # A range of the config's has widened to this window.
            self.shared = done if done < self._fork else self.shared
            if done < self._target:
                self._sight.window.clear()
            elif not self.seen:
                self.seen = done
                self._stack.close()
            if done >= self._end:
                raise Arrived


def _loss_in(trainer: EpochBasedTrainer) -> float:
    """The sum that is trained; of a custom step, that of all its losses."""
    losses, log_vars = logged_in(trainer.train_outputs)
    logged = losses | log_vars
    keys = [key for key in trainer._engine_core.hooks.loss_keys if key in logged]
    return sum(torch.as_tensor(logged[key]).item() for key in keys or [key for key in logged if "loss" in key])


def _on_host(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole.detach().to("cpu", copy=True)


def _stop_before_step(trainer: EpochBasedTrainer, model: nn.Module, batch: Any) -> None:
    print("Before train_step, with `trainer`, `model` and `batch`. `continue` goes on.")
    breakpoint()
