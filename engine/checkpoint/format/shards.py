"""Sharded tensors on disk. Each rank saves its own pieces, and any number of ranks can read them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import CheckpointError
from ...trees import KeyPath, dotted
from ...wrappers import is_sharded, local, offset_of
from ..snapshot import Snapshot
from .encoding import TAG
from .pth_reader import copy_out

Piece = dict[str, Any]

_CUT_FROM: Any = WeakIdKeyDictionary()


def shard_suffix(rank: int) -> str:
    return f"_rank{rank}"


def own_part(snapshot: Snapshot, rank: int) -> Snapshot:
    """Rank 0 saves the whole tree with its own pieces in it. Other ranks save their pieces alone, by path."""
    found: tuple[dict[str, Piece], dict[str, Piece]] = ({}, {})

    def cut(part: int, path: KeyPath, tensor: Any) -> Piece:
        piece = {TAG: "shard", "shape": list(tensor.shape), "offset": offset_of(tensor), "data": local(tensor)}
        found[part][dotted(path)] = piece
        _CUT_FROM[piece["data"]] = tensor
        return piece

    model = _replace(snapshot.model, is_sharded, functools.partial(cut, 0))
    state = _replace(snapshot.trainer_state, is_sharded, functools.partial(cut, 1))
    if rank:
        model, state = found[0], None if state is None else found[1]
    return Snapshot(model, state, snapshot.meta)


def version_of(tensor: torch.Tensor) -> int:
    """torch's count of writes. Those to a sharded tensor are not counted on the piece that `own_part` cut from it."""
    return int(_CUT_FROM.get(tensor, tensor)._version)


def join_parts(read: Callable[[int], Snapshot], count: int, rank: int, *, is_whole: bool) -> Snapshot:
    """Rank 0's tree with a `Scattered` for each sharded tensor. With `is_whole`, all parts are opened at once.

    A reader without the folder's lock needs that, since the run may prune them. Else each is opened when it is needed.
    """
    read = functools.cache(read)
    order = [other for other in sorted(range(count), key=lambda other: abs(other - rank)) if other]

    def scattered(part: str, path: KeyPath, first: Piece) -> Scattered:
        def pieces() -> Iterator[Piece]:
            yield first
            for other in order:
                yield getattr(read(other), part)[dotted(path)]

        return Scattered(torch.Size(first["shape"]), first["data"].dtype, pieces)

    whole = read(0)
    for other in order if is_whole else ():
        read(other)
    model = _replace(whole.model, is_piece, functools.partial(scattered, "model"))
    state = _replace(whole.trainer_state, is_piece, functools.partial(scattered, "trainer_state"))
    return Snapshot(model, state, whole.meta)


def is_piece(value: Any) -> bool:
    return isinstance(value, dict) and value.get(TAG) == "shard"


@dataclass
class Scattered:
    """A saved tensor whose values lie in several files."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: Callable[[], Iterator[Piece]]


def whole(value: Any) -> Any:
    """A saved value as a plain tensor, if it is scattered; else as it is."""
    if not isinstance(value, Scattered):
        return value
    tensor = torch.empty(value.shape, dtype=value.dtype)
    copy_into(tensor, value)
    return tensor


def owned(value: Any) -> Any:
    """A saved value that no longer depends on its file."""
    return value.clone() if isinstance(value, torch.Tensor) else whole(value)


def copy_into(target: torch.Tensor, source: torch.Tensor | Scattered) -> None:
    """Fill this rank's part of `target`. Either side may be sharded, and in any way."""
    if isinstance(source, torch.Tensor) and not is_sharded(target):
        copy_out(target.detach(), source)
        return
    part = local(target).detach()
    if is_sharded(source):  # A copy that this rank has made of its own part.
        part.copy_(local(source))
        return
    start = offset_of(target)
    pieces = source.pieces() if isinstance(source, Scattered) else iter([{"offset": [0] * part.ndim, "data": source}])
    missing, seen = part.numel(), set()
    while missing:
        if (piece := next(pieces, None)) is None:
            raise CheckpointError(f"The shards of a tensor of shape {list(source.shape)} leave a gap.")
        data, offset = piece["data"], piece["offset"]
        low = [max(pair) for pair in zip(start, offset, strict=True)]
        high = [min(a + m, b + n) for a, m, b, n in zip(start, part.shape, offset, data.shape, strict=True)]
        if tuple(low) in seen or any(a >= b for a, b in zip(low, high, strict=True)):
            continue
        seen.add(tuple(low))
        into, out = (
            tuple(slice(a - o, b - o) for a, b, o in zip(low, high, at, strict=True)) for at in (start, offset)
        )
        copy_out(part[into], data[out])
        missing -= part[into].numel()


def _replace(
    tree: Any, matches: Callable[[Any], bool], change: Callable[[KeyPath, Any], Any], path: KeyPath = ()
) -> Any:
    if matches(tree):
        return change(path, tree)
    if isinstance(tree, dict):
        result = type(tree)({key: _replace(item, matches, change, (*path, key)) for key, item in tree.items()})
        if hasattr(tree, "_metadata"):
            result._metadata = tree._metadata  # type: ignore[attr-defined]
        return result
    if type(tree) in (list, tuple):
        return type(tree)(_replace(item, matches, change, (*path, index)) for index, item in enumerate(tree))
    return tree
