"""How the batches of a window, on all ranks, add up to one mean loss."""

from __future__ import annotations

from typing import Any

import torch

from ...distributed.world import World
from ...errors import ConfigError
from ...metrics.counting import Weight
from ...optim.optimization import Number, as_number, is_one, weight_beside

_SHARES = ("MulBackward", "DivBackward", "NllLoss")
_ARITHMETIC = (*_SHARES, "AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward")
_WRAPPERS = ("_DDPSinkBackward",)


class Weighting:
    """Weighs the batches of one optimizer's window, which is expected to have `length` of them.

    The whole weight is known only after the last batch. So `scale` gives each loss a first factor, and the sum of the
    gradients is then divided by `divisor`. A count is taken relative to that of the window's first batch. Batches with
    equal counts are thus scaled by exactly `1 / length`, as in a plain loop.

    Args:
        is_local: Whether this rank's gradients stay its own until they have been divided. Else the first batch is a
            collective, since the ranks must agree on the count that it stands for.
        is_fp16: Whether large factors overflow. The first batch then counts as if all its labels were scored.

    Attributes:
        first: This rank's count in the first batch.
    """

    def __init__(self, world: World, device: torch.device, length: int, *, is_local: bool, is_fp16: bool) -> None:
        self.first: Any = None
        self._world = world
        self._device = device
        self._length = length
        self._is_local = is_local
        self._is_fp16 = is_fp16
        self._is_given: bool | None = None
        self._unit: Number = 1.0  # The count that stands for a batch on each rank.
        self._sum: Number = 0.0

    def scale(self, loss: torch.Tensor, weight: Weight) -> torch.Tensor:
        """The loss to differentiate for the next batch."""
        if self._is_given not in (None, weight.is_given):
            raise ConfigError("Either every batch of a window has a loss_weight, or none.")
        is_first, self._is_given = self._is_given is None, weight.is_given
        if weight.is_given:
            given = weight_beside(loss, weight.count())
            self._sum = self._sum + given
            return loss * given
        room = weight.room() if self._is_fp16 and is_first else 0
        count, ranks = as_number(weight.count()), self._world.size
        self._sum = self._sum + count
        if is_first:
            self.first = weight.count()
            unit = count.clamp(min=room) if isinstance(count, torch.Tensor) else max(count, room)
            self._unit = _or_one(unit * ranks if self._is_local else self._of_all_ranks(unit))
        factor = count * ranks / self._unit
        loss = loss if is_one(factor) else loss * factor
        return loss if self._length == 1 else loss / self._length

    def divisor(self) -> Number:
        """What to divide the summed gradients by. On several ranks this is a collective."""
        if self._is_given:
            assert isinstance(self._sum, torch.Tensor)
            return self._world.mean(self._sum).clamp(min=1e-30)
        if self._length == 1 and not (self._is_local or self._is_fp16):
            return 1.0
        return _or_one(self._of_all_ranks(self._sum)) / (self._unit * self._length)

    def _of_all_ranks(self, count: Number) -> Number:
        if self._world.size == 1:
            return count
        own = (
            count
            if isinstance(count, torch.Tensor)
            else torch.full((), count, dtype=torch.float32, device=self._device)
        )
        return as_number(self._world.sum(own))


def _or_one(count: Number) -> Number:
    """For dividing by a count that may be 0."""
    return count.masked_fill(count == 0, 1) if isinstance(count, torch.Tensor) else count or 1.0


def silence_if_void(loss: torch.Tensor, weight: Any) -> None:
    """Keep the gradients of a batch of weight 0 at 0. Its loss is a mean over nothing, and so are they: 0/0.

    Reading a weight on a GPU would wait for the device. So the divisions that lead to the loss are masked instead.
    """
    if (not isinstance(weight, torch.Tensor) or weight.is_cpu) and weight != 0:
        return
    is_void = (weight_beside(loss, weight) == 0).reshape(())

    def mask(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return tuple(None if each is None else each.masked_fill(is_void.to(each.device), 0) for each in gradients)

    waiting = [loss.grad_fn]
    seen: set[Any] = set()
    while waiting and len(seen) < 64:
        node = waiting.pop(0)
        if node is None or node in seen or not node.name().startswith(_ARITHMETIC + _WRAPPERS):
            continue
        seen.add(node)
        if node.name().startswith(_SHARES):
            node.register_hook(mask)
        waiting += [following for following, _ in node.next_functions]
