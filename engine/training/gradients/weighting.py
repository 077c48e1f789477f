"""How the batches of a window, on all ranks, add up to one mean loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...distributed.world import World
from ...errors import ConfigError
from ...optim.optimization import weight_beside

_SHARES = ("MulBackward", "DivBackward")
_ARITHMETIC = (*_SHARES, "AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward")
_WRAPPERS = ("_DDPSinkBackward",)


class Tokens(NamedTuple):
    """A batch's weight that the trainer has counted, as opposed to one that the user has given."""

    scored: torch.Tensor


def count_of(weight: Any) -> Any:
    """The number or the tensor in a weight of either kind."""
    return weight.scored if type(weight) is Tokens else weight


class Weighting:
    """Weighs the batches of one optimizer's window, which is expected to have `length` of them.

    The whole weight is known only after the last batch. So `scale` gives each loss a first factor, and the sum of the
    gradients is then divided by each of `divisors`.
    """

    def __init__(self, world: World, length: int) -> None:
        self._world = world
        self._length = length
        self._batches = 0
        self._given: torch.Tensor | None = None  # The sum of the user's weights.
        self._unit: torch.Tensor | None = None  # All ranks' tokens in the first batch that has a count.
        self._tokens: Any = 0
        self._counted = 0  # The batches that have had such a count.

    def scale(self, loss: torch.Tensor, weight: Any) -> torch.Tensor:
        """The loss to differentiate for the next batch."""
        is_given = weight is not None and type(weight) is not Tokens
        if self._batches and is_given != (self._given is not None):
            raise ConfigError("Either every batch of a window has a loss_weight, or none.")
        self._batches += 1
        if is_given:
            given = weight_beside(loss, weight)
            self._given = given.clone() if self._given is None else self._given + given
            return loss * given
        if weight is not None:
            loss = loss * self._relative(weight.scored.to(loss.device, non_blocking=loss.is_cuda))
        return loss if self._length == 1 else loss / self._length

    def _relative(self, tokens: torch.Tensor) -> torch.Tensor:
        """A count, over the mean of the first batch's. So batches with equal counts are scaled by exactly 1."""
        if self._unit is None:
            self._unit = self._world.sum(tokens).clamp(min=1)
        self._tokens = self._tokens + tokens
        self._counted += 1
        return (tokens * self._world.size).float() / self._unit.float()

    def divisors(self) -> list[Any]:
        """What to divide the summed gradients by, in turn. On several ranks this is a collective."""
        if self._given is not None:
            return [self._world.mean(self._given).clamp(min=1e-30)]
        divisors: list[Any] = [] if self._batches == self._length else [self._batches / self._length]
        if self._unit is not None:
            total = self._world.sum(self._tokens) + self._unit * (self._batches - self._counted)
            divisors.append(total.clamp(min=1).float() / (self._unit * self._batches).float())
        return divisors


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
