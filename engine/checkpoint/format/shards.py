"""Sharded tensors on disk. Each rank saves its own pieces, and any number of ranks can read them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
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

_LIKE_PARAMETERS = ("optimizers.", "raw_weights.")  # Any other state is restored as whole tensors.
_CUT_FROM: Any = WeakIdKeyDictionary()


def shard_suffix(rank: int) -> str:
    return f"_rank{rank}"


def part_of(suffix: str) -> int | None:
    """The inverse, for any file of a part."""
    return int(found[1]) if (found := re.match(r"_rank(\d+)", suffix)) else None


def written_part(rank: int, parts: int, ranks: int) -> int | None:
    """The part that a rank writes. Of the replicas of a part one does, and they take turns, to share the work."""
    replica, part = divmod(rank, parts)
    return part if replica == part % (ranks // parts) else None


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


def pieces_in(tree: Snapshot) -> tuple[dict[str, Piece], dict[str, Piece]]:
    """Those of the first part, by path, as the other parts have theirs."""
    found: tuple[dict[str, Piece], dict[str, Piece]] = ({}, {})
    for half, own in zip((tree.model, tree.trainer_state), found, strict=True):
        _replace(half, is_piece, lambda path, piece, own=own: own.setdefault(dotted(path), piece))  # type: ignore[misc]
    return found


def without_values(tree: Snapshot) -> Snapshot:
    """The first part, for the ranks that need its tree but not its pieces."""

    def empty(path: KeyPath, piece: Piece) -> Piece:
        return piece | {"data": torch.empty_like(piece["data"], device="meta")}

    return Snapshot(_replace(tree.model, is_piece, empty), _replace(tree.trainer_state, is_piece, empty), tree.meta)


def parts_for(tree: Snapshot, count: int, share: tuple[int, int] | None) -> list[int]:
    """Of `count` parts, those with rows of the `share[0]`-th of `share[1]` shards. All, unless both are FSDP's cuts."""
    model, state = pieces_in(tree)
    if share is None or not all(path.startswith(_LIKE_PARAMETERS) for path in state):
        return list(range(count))
    needed: set[int] = set()
    for piece in [*model.values(), *state.values()]:
        rows, *rest = piece["shape"] or [0]
        theirs, ours = -(-rows // count), -(-rows // share[1])
        if list(piece["data"].shape) != [theirs, *rest]:
            return list(range(count))
        first, end = share[0] * ours, min((share[0] + 1) * ours, rows)
        needed.update(range(first // theirs, (end - 1) // theirs + 1) if first < end else ())
    return sorted(needed)


def share_of(parameters: Iterable[Any]) -> tuple[int, int] | None:
    """Which of how many shards this rank has, if FSDP has cut all parameters by their rows."""
    shares: set[tuple[int, int] | None] = set()
    for each in parameters:
        cuts = each.placements if is_sharded(each) else ()
        is_fsdps = cuts and cuts[-1].is_shard(0) and all(cut.is_replicate() for cut in cuts[:-1])
        place = each.device_mesh.get_coordinate() if is_fsdps else None
        shares.add((place[-1], each.device_mesh.size(-1)) if place else None)
    return shares.pop() if len(shares) == 1 else None


def join_parts(tree: Snapshot, read: Callable[[int], Snapshot], order: list[int]) -> Snapshot:
    """The first part's `tree` with a `Scattered` for each sharded tensor. It asks the parts in `order`, as needed."""

    @functools.cache
    def halves(part: int) -> tuple[Any, Any]:
        return (found.model, found.trainer_state) if part and (found := read(part)) else pieces_in(read(0))

    def scattered(half: int, path: KeyPath, first: Piece) -> Scattered:
        def pieces() -> Iterator[Piece]:
            return (halves(part)[half][dotted(path)] for part in order)

        return Scattered(torch.Size(first["shape"]), first["data"].dtype, pieces)

    model = _replace(tree.model, is_piece, functools.partial(scattered, 0))
    state = _replace(tree.trainer_state, is_piece, functools.partial(scattered, 1))
    return Snapshot(model, state, tree.meta)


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
