"""A norm of the gradients that has the same bits however they are sharded.

A sum of floats depends on its order, and so on where the shards are cut. A sum of integers does not. So each tensor's
terms are scaled until the largest is 2**40, cut to integers, and added as those.

A model has hundreds of tensors, and on a GPU each operation costs a launch. So the tensors are laid end to end in
blocks of a fixed length, none of which has parts of two, and each operation goes over a group of many blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from ..distributed.world import World
from ..trees import as_real, to_device
from ..wrappers import local

NORM_TYPES = (1.0, 2.0, math.inf)
_BITS = 40
_LOW = 31  # A tensor's sum may need more than 63 bits, so those below this one are added apart.
_BLOCK = 2**10
# The numbers in a group. On the CPU they stay in the cache, and on a GPU they need 1.5 GB for a moment.
_CPU_GROUP = 2**20
_GPU_GROUP = 2**27


def exact_norm(gradients: Sequence[torch.Tensor], norm_type: float, world: World) -> torch.Tensor:
    """The norm of all `gradients` as one vector. A collective, which waits for no device."""
    parts = [_share_of(gradient, world) for gradient in gradients]
    device = parts[0].device
    counts = [max(-(-len(part) // _BLOCK), 1) for part in parts]
    repeats = to_device(torch.tensor(counts, device="cpu"), device, pin=device.type == "cuda")
    owners = torch.repeat_interleave(repeats, output_size=sum(counts))  # For each block, the index of its tensor.

    # As integers, magnitudes keep their order, and NaN is the largest.
    block_tops = torch.cat([group.abs_().view(torch.int32).amax(1) for group in _groups(parts)])
    tops = block_tops.new_zeros(len(parts)).scatter_reduce_(0, owners, block_tops, "amax")
    if world.size > 1:
        dist.all_reduce(tops, dist.ReduceOp.MAX)
    tops = tops.view(torch.float32)
    top = tops.max()
    if norm_type == math.inf:
        return top

    scales = 2 ** (_BITS / norm_type) / tops.clamp(min=1e-25)
    block_sums = torch.cat(list(_integer_sums(parts, scales[owners], norm_type)))
    block_halves = torch.stack([block_sums >> _LOW, block_sums & (2**_LOW - 1)])
    halves = block_halves.new_zeros(2, len(parts)).index_add_(1, owners, block_halves)
    if world.size > 1:
        dist.all_reduce(halves)
    high, low = halves.to(torch.float32 if device.type == "mps" else torch.float64)
    norms = low.add(high, alpha=2**_LOW) ** (1 / norm_type) / scales
    norm: torch.Tensor = torch.linalg.vector_norm(norms, norm_type).float()
    return norm.where(top < math.inf, top)


def _share_of(gradient: torch.Tensor, world: World) -> torch.Tensor:
    """This rank's numbers of a gradient, flat. Where several ranks have the same, each takes a part of the work."""
    flat = as_real(local(gradient)).reshape(-1)
    replica = world.mesh_of(gradient).replica
    if replica.among == 1:
        return flat
    length = -(-len(flat) // replica.among)
    return flat[replica.turn * length : (replica.turn + 1) * length]


def _groups(parts: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Copies of the parts in float32, with a block in each row. Zeros fill up a part's last block, or its only one."""
    limit = _CPU_GROUP if parts[0].is_cpu else _GPU_GROUP
    zeros = parts[0].new_zeros(_BLOCK)
    pieces: list[torch.Tensor] = []
    filled = 0
    for part in parts:
        for piece in part.split(limit) if len(part) > limit else [part]:
            if pieces and filled + len(piece) > limit:
                yield torch.cat(pieces).float().view(-1, _BLOCK)
                pieces, filled = [], 0
            padding = -len(piece) % _BLOCK if len(piece) else _BLOCK
            pieces += [piece, zeros[:padding]]
            filled += len(piece) + padding
    yield torch.cat(pieces).float().view(-1, _BLOCK)


def _integer_sums(parts: Sequence[torch.Tensor], scales: torch.Tensor, norm_type: float) -> Iterator[torch.Tensor]:
    """For each group, the sums of its blocks' terms. `scales` has a factor for each block."""
    start = 0
    for group in _groups(parts):
        group.mul_(scales[start : start + len(group), None])
        start += len(group)
        yield (group.abs_() if norm_type == 1 else group.mul_(group)).sum(1, dtype=torch.int64)
