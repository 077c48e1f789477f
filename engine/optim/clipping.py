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
        total = _total_norm(holders, float(self.norm_type), exact_among)
        parts: Any = [SimpleNamespace(grad=local(each.grad)) for each in holders if each.grad is not None]
        nn.utils.clip_grads_with_norm_(parts, self.max_norm, total)
        return total


def norm_of(parameters: list[nn.Parameter], exact_among: World | None) -> torch.Tensor | None:
    """The gradients' 2-norm, as clipping would find it."""
    # Coalescing a parameter's own sparse gradient would change the order in which the optimizer adds it.
    holders = [_with_dense_gradient(SimpleNamespace(grad=each.grad)) for each in parameters if each.grad is not None]
    return _total_norm(holders, 2.0, exact_among) if holders else None


def _total_norm(holders: list[Any], norm_type: float, exact_among: World | None) -> torch.Tensor:
    gradients = [each.grad for each in holders if each.grad is not None]
    if not gradients:
        return torch.tensor(0.0)
    if exact_among is not None:
        return exact_norm(gradients, norm_type, exact_among)
    kinds = _whole_and_sharded(holders)
    norms = [_whole(nn.utils.get_total_norm([each.grad for each in some], norm_type)) for some in kinds]
    return norms[0] if len(norms) == 1 else _whole(torch.linalg.vector_norm(torch.stack(norms), norm_type))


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
