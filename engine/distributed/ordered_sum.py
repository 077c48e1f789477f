"""Adds the gradients of a global batch in the order of its micro-batches, whichever ranks have computed them.

In a round, each rank has one micro-batch. An all-to-all hands each rank its slice of all their gradients, and it adds
those in turn. So each element goes through the very additions that one process makes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from ..trees import as_real
from .folds import Gradients, Traffic, WholeFold, buckets
from .world import World

_LEAST_BUCKET, _MOST_BUCKET = 2**20, 2**25


class OrderedSum:
    """On one process, and the interface of the other ways. It owns a sum for each optimizer, by its key.

    A micro-batch's gradient is whole before it is added, even if several backward passes have made it.
    """

    def __init__(self) -> None:
        self.discard()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Around training."""
        yield

    def outside_train_step(self, stage: str) -> AbstractContextManager[Any]:
        """Around a micro-batch's stage, which a rank without a micro-batch does not have."""
        return nullcontext()

    def discard(self) -> None:
        self._totals: dict[int, Gradients] = {}

    def begin_round(self, live: int) -> None:
        """The first `live` ranks have a micro-batch in it."""

    def take(self, key: int, parameters: Sequence[nn.Parameter], backward: Callable[[], None]) -> None:
        """Add what `backward` gives `parameters`, and leave them without gradients."""
        backward()
        totals = self._totals.setdefault(key, {})
        for parameter, gradient in _taken_from(parameters).items():
            if parameter in totals:
                as_real(totals[parameter]).add_(as_real(gradient))
            else:
                totals[parameter] = gradient

    def end_round(self, parameters: Sequence[Sequence[nn.Parameter]]) -> None:
        """`parameters` has those of each key. A collective."""

    def note(self) -> Any:
        """After the last round: what this rank has to tell the others."""

    def hear(self, notes: list[Any]) -> None:
        """What `note` gave on each rank."""

    def finish(self, key: int) -> Gradients:
        """The sums of the parameters that any micro-batch has reached. A collective."""
        return self._totals.pop(key, {})


class ReplicatedSum(OrderedSum):
    """For parameters that every rank has whole. A round is sent when it ends, during the next forward pass."""

    def __init__(self, world: World) -> None:
        self._world, self._live = world, 0
        super().__init__()

    def discard(self) -> None:
        self._traffic = Traffic()
        self._held: dict[int, Gradients] = {}
        self._folds: dict[int, list[WholeFold]] = {}

    def begin_round(self, live: int) -> None:
        self._live = live

    def take(self, key: int, parameters: Sequence[nn.Parameter], backward: Callable[[], None]) -> None:
        self._traffic.settle()
        for fold in self._folds.get(key, ()):
            fold.message = None  # The new gradients take its room.
        backward()
        self._held[key] = _taken_from(parameters)

    def end_round(self, parameters: Sequence[Sequence[nn.Parameter]]) -> None:
        flags = [each in self._held.get(key, ()) for key, some in enumerate(parameters) for each in some]
        anywhere = iter(self._world.any_each(flags) if flags else ())
        for key, some in enumerate(parameters):
            reached = dict.fromkeys(each for each in some if next(anywhere))
            folds, held = self._folds.setdefault(key, []), self._held.pop(key, {})
            known = {each for fold in folds for each in fold.parameters}
            folds += self._new_folds([each for each in reached if each not in known])
            # The slices take half the gradients' size at most, and what arrives gets the other half.
            room = sum(fold.size for fold in folds) // 2
            for fold in folds:
                if any(each in reached for each in fold.parameters):
                    self._traffic.send(fold, held, self._live, room)

    def _new_folds(self, parameters: list[nn.Parameter]) -> list[WholeFold]:
        limit = min(max(sum(each.nbytes for each in parameters) // 4, _LEAST_BUCKET), _MOST_BUCKET)
        return [WholeFold(some, self._world) for some in buckets(parameters, limit)]

    def finish(self, key: int) -> Gradients:
        self._traffic.settle()
        return {parameter: whole for fold in self._folds.pop(key, ()) for parameter, whole in fold.wholes().items()}


def _taken_from(parameters: Sequence[nn.Parameter]) -> Gradients:
    taken = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            taken[parameter], parameter.grad = gradient.to_dense().resolve_conj(), None
    return taken
