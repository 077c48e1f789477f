"""A norm of the gradients that is the same however they are sharded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from ..distributed.fsdp import replicas_of
from ..distributed.world import World
from ..trees import as_real
from ..wrappers import is_sharded, local

NORM_TYPES = (1.0, 2.0, math.inf)
# A tensor's largest term becomes 2**40, and so a chunk's sum fits in 63 bits. A CPU's chunk stays in its cache.
_BITS, _CHUNK, _CPU_CHUNK = 40, 2**22, 2**16
_LOW = 31


def exact_norm(gradients: Sequence[torch.Tensor], norm_type: float, world: World) -> torch.Tensor:
    """Each tensor's terms are scaled to integers, whose sum has no order. A collective, which waits for no device."""
    parts = [_share_of(gradient, world) for gradient in gradients]
    device = parts[0].device
    wide = torch.float32 if device.type == "mps" else torch.float64
    tops = torch.stack([torch.stack(part.aminmax()) if len(part) else part.new_zeros(2) for part in parts])
    # As integers, magnitudes keep their order, and NaN is the largest.
    tops = tops.float().abs().view(torch.int32).amax(1)
    if world.size > 1:
        dist.all_reduce(tops, dist.ReduceOp.MAX)
    tops = tops.view(torch.float32)
    if norm_type == math.inf:
        return tops.max()
    scales = 2 ** (_BITS / norm_type) / tops.clamp(min=1e-25)
    halves = torch.stack([_sum_of(part, scale, norm_type) for part, scale in zip(parts, scales, strict=True)])
    if world.size > 1:
        dist.all_reduce(halves)
    high, low = halves[:, 0] + (halves[:, 1] >> _LOW), halves[:, 1] & (2**_LOW - 1)
    sums = (high.to(wide) * 2**_LOW + low.to(wide)) ** (1 / norm_type) / scales
    norm: torch.Tensor = torch.linalg.vector_norm(sums, norm_type).float()
    return norm.where(tops.max().isfinite(), tops.max())


def _share_of(gradient: torch.Tensor, world: World) -> torch.Tensor:
    """Where several ranks have the same numbers, each takes a part of the work."""
    flat = as_real(local(gradient)).reshape(-1)
    if (copies := replicas_of(gradient) if is_sharded(gradient) else world.size) == 1:
        return flat
    piece, turn = -(-len(flat) // copies), world.rank // (world.size // copies)
    return flat[turn * piece : (turn + 1) * piece]


def _sum_of(part: torch.Tensor, scale: torch.Tensor, norm_type: float) -> torch.Tensor:
    """The high and the low bits of the sum, which 63 would not hold."""
    sums = torch.stack(list(_chunk_sums(part, scale, norm_type)))
    return torch.stack([(sums >> _LOW).sum(), (sums & (2**_LOW - 1)).sum()])


def _chunk_sums(part: torch.Tensor, scale: torch.Tensor, norm_type: float) -> Iterator[torch.Tensor]:
    for chunk in part.split(_CPU_CHUNK if part.is_cpu else _CHUNK):
        scaled = chunk.float() * scale
        yield (scaled.abs_() if norm_type == 1 else scaled.mul_(scaled)).long().sum()
