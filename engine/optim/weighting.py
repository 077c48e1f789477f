"""How the batches of a window, on all ranks, add up to one mean loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..distributed.parallel import Parallel
from ..errors import ConfigError

_SHARES = ("MulBackward", "DivBackward")
_ARITHMETIC = (*_SHARES, "AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward")
_WRAPPERS = ("_DDPSinkBackward",)


class Tokens(NamedTuple):
    """A weight that the trainer has counted, and the user has not given."""

    scored: torch.Tensor


class Weighting:
    """Owns the weights of one optimizer's open window."""

    def __init__(self, parallel: Parallel) -> None:
        self._parallel = parallel
        self.reset()

    def reset(self) -> None:
        self._batches, self._share = 0, 1.0  # The share of the expected window that has come.
        self._given: torch.Tensor | None = None  # The sum of the user's weights.
        self._unit: torch.Tensor | None = None  # All ranks' tokens in the first batch that has a count.
        self._tokens: Any = 0
        self._counted = 0

    def scale(self, loss: torch.Tensor, weight: Any, window: int) -> torch.Tensor:
        """The loss to differentiate for one batch of a window that is expected to have `window` of them."""
        is_alone = window == 1 and self._parallel.world.size == 1
        is_given = weight is not None and type(weight) is not Tokens
        if is_given:
            silence_if_void(loss, weight)
        if self._batches and (is_given and not is_alone) != (self._given is not None):
            raise ConfigError("Either every batch of a window has a loss_weight, or none.")
        self._batches += 1
        if is_alone:
            return loss
        if is_given:
            weight = as_tensor(weight, loss)
            self._given = weight.clone() if self._given is None else self._given + weight
            return loss * weight  # type: ignore[no-any-return]
        self._share = self._batches / window
        if weight is not None:
            loss = loss * self._relative(weight.scored.to(loss.device, non_blocking=loss.is_cuda))
        return loss if window == 1 else loss / window

    def _relative(self, tokens: torch.Tensor) -> torch.Tensor:
        """A count, over the mean of the first batch's. So batches with equal counts are scaled by exactly 1."""
        if self._unit is None:
            self._unit = self._parallel.sum(tokens).clamp(min=1)
        self._tokens, self._counted = self._tokens + tokens, self._counted + 1
        return (tokens * self._parallel.world.size).float() / self._unit.float()

    def divisors(self) -> list[Any]:
        """What to divide the summed gradients by, in turn. On several ranks this is a collective."""
        if self._given is not None:
            return [self._parallel.mean(self._given).clamp(min=1e-30)]
        divisors: list[Any] = [] if self._share == 1 else [self._share]
        if self._unit is not None:
            total = self._parallel.sum(self._tokens) + self._unit * (self._batches - self._counted)
            divisors.append(total.clamp(min=1).float() / (self._unit * self._batches).float())
        return divisors


def as_tensor(weight: Any, loss: torch.Tensor) -> torch.Tensor:
    """A batch's weight, beside its loss."""
    weight = weight.scored if type(weight) is Tokens else weight
    if not isinstance(weight, torch.Tensor):  # A fill, unlike a copy, does not wait for the device.
        return torch.full((), float(weight), device=loss.device)
    return weight.detach().to(loss.device, torch.float32, non_blocking=loss.is_cuda)


def silence_if_void(loss: torch.Tensor, weight: Any) -> None:
    """A mean over nothing is 0/0, and so is its gradient, which a weight of 0 would not cancel.

    Reading a weight on a GPU would wait for the device. So the divisions that lead to the loss are masked instead.
    """
    if (not isinstance(weight, torch.Tensor) or weight.is_cpu) and weight != 0:
        return
    is_void = (as_tensor(weight, loss) == 0).reshape(())

    def mask(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return tuple(None if each is None else each.masked_fill(is_void.to(each.device), 0) for each in gradients)

    waiting = [loss.grad_fn]
    seen: set[Any] = set()
    while waiting and len(seen) < 64:
        if (node := waiting.pop(0)) is None or node in seen or not node.name().startswith(_ARITHMETIC + _WRAPPERS):
            continue
        seen.add(node)
        if node.name().startswith(_SHARES):
            node.register_hook(mask)
        waiting += [following for following, _ in node.next_functions]
