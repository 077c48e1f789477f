"""Sharded tensors on disk. Each rank saves its own pieces, and any number of ranks can read them.

A sharded checkpoint has one part for each shard of the model, in files that start with `<prefix>_rank<n>`. Part 0 has
the whole tree of the state, with a `Piece` in place of each sharded tensor. The others have only their pieces, by
dotted path. A piece says where it lies in its tensor, so a reader needs no knowledge of how the run was cut.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import CheckpointError
from ...torch_private import write_count
from ...trees import KeyPath, dotted
from ...wrappers import is_sharded, local, offset_of
from ..snapshot import Snapshot
from .encoding import TAG, mapping_like
from .pth_reader import copy_out

Piece = dict[str, Any]  # One rank's `data` of a tensor, with its `offset` and the whole tensor's `shape`.

_LIKE_PARAMETERS = ("optimizers.", "raw_weights.")  # Any other state is restored as whole tensors.
_CUT_FROM: Any = WeakIdKeyDictionary()  # The sharded tensor that each piece's data belongs to.


def shard_suffix(rank: int) -> str:
    """What follows the checkpoint's prefix in the names of one part's files."""
    return f"_rank{rank}"


def part_of(suffix: str) -> int:
    """The part that a file of a sharded checkpoint belongs to, by its suffix. 0 if that names none."""
    found = re.match(r"_rank(\d+)", suffix)
    return int(found[1]) if found else 0


def written_part(rank: int, parts: int, ranks: int) -> int | None:
    """The part that a rank writes, or None. The replicas take turns at the parts, to share the work."""
    replica, part = divmod(rank, parts)
    return part if replica == part % (ranks // parts) else None


def own_part(snapshot: Snapshot, part: int) -> Snapshot:
    """What the writer of `part` saves: for part 0 the whole tree with its pieces in it, else its pieces by path."""

    def cut_tree(tree: Any) -> Any:
        pieces: dict[str, Piece] = {}

        def cut(path: KeyPath, tensor: Any) -> Piece:
            piece = {TAG: "shard", "shape": list(tensor.shape), "offset": offset_of(tensor), "data": local(tensor)}
            pieces[dotted(path)] = piece
            _CUT_FROM[piece["data"]] = tensor
            return piece

        with_pieces = _replace(tree, is_sharded, cut)
        return pieces if part and tree is not None else with_pieces

    return Snapshot(cut_tree(snapshot.model), cut_tree(snapshot.trainer_state), snapshot.meta)


def version_of(tensor: torch.Tensor) -> int:
    """The count of in-place writes to a tensor. For a piece, only the sharded tensor that it is cut from has it."""
    return write_count(_CUT_FROM.get(tensor, tensor))


def _pieces_in(tree: Any) -> dict[str, Piece]:
    """The pieces in the first part's model or trainer state, by path, as the other parts store theirs."""
    found: dict[str, Piece] = {}
    _replace(tree, is_piece, lambda path, piece: found.setdefault(dotted(path), piece))
    return found


def without_values(tree: Snapshot) -> Snapshot:
    """The first part, for the ranks that need its tree but not its pieces."""

    def empty(path: KeyPath, piece: Piece) -> Piece:
        return piece | {"data": torch.empty_like(piece["data"], device="meta")}

    return Snapshot(_replace(tree.model, is_piece, empty), _replace(tree.trainer_state, is_piece, empty), tree.meta)


def parts_for(tree: Snapshot, count: int, share: tuple[int, int] | None) -> list[int]:
    """Which of a checkpoint's `count` parts have rows of this rank's shard. `share` is from `share_of`.

    Part 0 alone tells, if the saving and the loading run both cut by rows as FSDP does. Else all parts are needed.
    """
    model, state = _pieces_in(tree.model), _pieces_in(tree.trainer_state)
    if share is None or not all(path.startswith(_LIKE_PARAMETERS) for path in state):
        return list(range(count))
    needed: set[int] = set()
    for piece in [*model.values(), *state.values()]:
        rows, *rest = piece["shape"] or [0]
        theirs, ours = -(-rows // count), -(-rows // share[1])  # Rows for each rank then and now, rounded up.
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
    """The first part's `tree` with a `Scattered` in place of each piece.

    A part is opened with `read` only when values are copied from it, and the parts are tried in `order`.
    """

    @functools.cache
    def pieces_of(part: int, field: str) -> Any:
        stored = getattr(read(part), field)
        return stored if part else _pieces_in(stored)

    def scattered(field: str, path: KeyPath, first: Piece) -> Scattered:
        def pieces() -> Iterator[Piece]:
            return (pieces_of(part, field)[dotted(path)] for part in order)

        return Scattered(torch.Size(first["shape"]), first["data"].dtype, pieces)

    model = _replace(tree.model, is_piece, functools.partial(scattered, "model"))
    state = _replace(tree.trainer_state, is_piece, functools.partial(scattered, "trainer_state"))
    return Snapshot(model, state, tree.meta)


def is_piece(value: Any) -> bool:
    return isinstance(value, dict) and value.get(TAG) == "shard"


@dataclass
class Scattered:
    """A saved tensor whose values lie in several files. `copy_into` and `whole` read it."""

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
    """A saved value that no longer depends on its file: a tensor is cloned, and a scattered one is put together."""
    return value.clone() if isinstance(value, torch.Tensor) else whole(value)


def copy_into(target: torch.Tensor, source: torch.Tensor | Scattered) -> None:
    """Fill this rank's part of `target`. Either side may be sharded, and in any way.

    Pieces are taken only until the part is full, so files that this rank does not need stay closed.
    """
    if isinstance(source, torch.Tensor) and not is_sharded(target):
        copy_out(target.detach(), source)
        return
    part = local(target).detach()
    if is_sharded(source):  # A copy that this rank has made of its own part.
        part.copy_(local(source))
        return
    start = offset_of(target)
    pieces = source.pieces() if isinstance(source, Scattered) else iter([{"offset": [0] * part.ndim, "data": source}])
    missing = part.numel()
    seen = set()
    while missing:
        piece = next(pieces, None)
        if piece is None:
            raise CheckpointError(f"The shards of a tensor of shape {list(source.shape)} leave a gap.")
        data, offset = piece["data"], piece["offset"]
        # The corners of the box that the piece and this rank's part have in common, within the whole tensor.
        low = [max(pair) for pair in zip(start, offset, strict=True)]
        high = [min(a + m, b + n) for a, m, b, n in zip(start, part.shape, offset, data.shape, strict=True)]
        if tuple(low) in seen or any(a >= b for a, b in zip(low, high, strict=True)):
            continue
        seen.add(tuple(low))
        into = part[_box(low, high, start)]
        copy_out(into, data[_box(low, high, offset)])
        missing -= into.numel()


def _box(low: list[int], high: list[int], offset: Iterable[int]) -> tuple[slice, ...]:
    """The index of the box between two corners, in a piece that starts at `offset`."""
    return tuple(slice(first - at, end - at) for first, end, at in zip(low, high, offset, strict=True))


def _replace(
    tree: Any, matches: Callable[[Any], bool], change: Callable[[KeyPath, Any], Any], path: KeyPath = ()
) -> Any:
    """A copy of `tree` with `change(path, value)` in place of each value that `matches`, which may be a container."""
    if matches(tree):
        return change(path, tree)
    if isinstance(tree, dict):
        return mapping_like(tree, {key: _replace(item, matches, change, (*path, key)) for key, item in tree.items()})
    if type(tree) in (list, tuple):
        return type(tree)(_replace(item, matches, change, (*path, index)) for index, item in enumerate(tree))
    return tree
