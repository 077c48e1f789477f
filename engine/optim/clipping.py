"""Clips gradients, also sparse, complex and sharded ones."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import nn

from ..distributed.world import World
from ..errors import ConfigError
from ..wrappers import is_sharded, local
from .exact_norm import exact_norm


@dataclass(frozen=True)
class GradClip:
    """How gradients are clipped: by their norm, or each by its value."""

    max_norm: float | None = None
    norm_type: float | Literal["inf"] = 2.0
    clip_value: float | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.max_norm, self.clip_value) if limit is not None]
        if len(limits) != 1 or not limits[0] > 0:
            raise ConfigError("give either max_norm or clip_value, above 0.")

    def apply(self, parameters: list[nn.Parameter], exact_among: World | None = None) -> torch.Tensor | None:
        """Returns the norm before clipping, if it goes by that. With `exact_among`, no sharding changes its bits."""
        holders = [_with_dense_gradient(parameter) for parameter in parameters]
        if self.clip_value is not None:
            for some in _whole_and_sharded(holders):
                nn.utils.clip_grad_value_(map(_with_real_gradient, some), self.clip_value)
            return None
        assert self.max_norm is not None
        if exact_among is not None and (gradients := [each.grad for each in holders if each.grad is not None]):
            total = exact_norm(gradients, float(self.norm_type), exact_among)
            parts: Any = [SimpleNamespace(grad=local(gradient)) for gradient in gradients]
            nn.utils.clip_grads_with_norm_(parts, self.max_norm, total)
            return total
        kinds = _whole_and_sharded(holders)
        if len(kinds) < 2:
            norm = nn.utils.clip_grad_norm_(holders, self.max_norm, float(self.norm_type))
            return _whole(norm)
        norms = [_whole(nn.utils.get_total_norm([each.grad for each in some], float(self.norm_type))) for some in kinds]
        total = _whole(torch.linalg.vector_norm(torch.stack(norms), float(self.norm_type)))
        parts = [SimpleNamespace(grad=local(each.grad)) for some in kinds for each in some]
        nn.utils.clip_grads_with_norm_(parts, self.max_norm, total)
        return total


def _whole_and_sharded(holders: list[Any]) -> list[list[Any]]:
    """Those that have a gradient, in one list for each of the two kinds that is there. torch can't mix them."""
    kinds: dict[bool, list[Any]] = {}
    for each in holders:
        if each.grad is not None:
            kinds.setdefault(is_sharded(each.grad), []).append(each)
    return list(kinds.values())


def _whole(norm: Any) -> torch.Tensor:
    whole: torch.Tensor = norm.full_tensor() if is_sharded(norm) else norm
    return whole


def norm_of(parameters: list[nn.Parameter], exact_among: World | None) -> torch.Tensor | None:
    """The gradients' 2-norm, as clipping would find it."""
    gradients = [each.grad for each in map(_with_dense_gradient_copy, parameters) if each.grad is not None]
    if not gradients:
        return None
    if exact_among is not None:
        return exact_norm(gradients, 2.0, exact_among)
    whole = [each for each in gradients if not is_sharded(each)]
    parts: list[Any] = [nn.utils.get_total_norm(whole)] if whole else []
    if sharded := [each for each in gradients if is_sharded(each)]:
        parts.append(nn.utils.get_total_norm(sharded).full_tensor())  # type: ignore[attr-defined]
    return parts[0] if len(parts) == 1 else torch.hypot(*parts)


def _with_dense_gradient_copy(parameter: nn.Parameter) -> Any:
    """Coalescing the gradient itself would change the order in which the optimizer adds it."""
    return _with_dense_gradient(SimpleNamespace(grad=parameter.grad))


def _with_dense_gradient(parameter: Any) -> Any:
    """What torch's clipping takes in place of a parameter whose gradient is sparse: the stored values."""
    if (gradient := parameter.grad) is None or gradient.layout is torch.strided:
        return parameter
    if gradient.is_sparse:  # An index may occur several times.
        gradient = parameter.grad = gradient.coalesce()
    return SimpleNamespace(grad=gradient.values())


def _with_real_gradient(holder: Any) -> Any:
    """Complex numbers have no order, so their two parts are clipped."""
    if holder.grad is None or not holder.grad.is_complex():
        return holder
    holder.grad = holder.grad.resolve_conj()
    return SimpleNamespace(grad=torch.view_as_real(holder.grad))
