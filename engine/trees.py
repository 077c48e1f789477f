"""Walks over nested mappings, lists and tuples, which is what batches and saved states are."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

KeyPath = tuple[Any, ...]

_ATOMS = {str, int, float, bool, type(None)}


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value that is no container, with the keys that lead to it."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from leaves(value, (*path, key))
    elif isinstance(tree, (list, tuple)):
        for index, value in enumerate(tree):
            yield from leaves(value, (*path, index))
    else:
        yield path, tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """New containers of the same types, with `function` applied to each leaf."""
    if isinstance(tree, (torch.Tensor, PackedSequence)) or type(tree) in _ATOMS:
        return function(tree)
    if type(tree) is dict:
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, MutableMapping):
        clone = copy.copy(tree)
        for key, value in tree.items():
            clone[key] = map_leaves(function, value)
        return clone
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)) and not isinstance(tree, torch.Size):
        items = [map_leaves(function, value) for value in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def is_expanded(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and 0 in tensor.stride()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def to_device(batch: Any, device: torch.device, *, pin: bool = False) -> Any:
    """Move a batch. The copy to a GPU is only queued if its memory is pinned, which `pin` sees to."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if pin and leaf.is_cpu and leaf.layout is torch.strided:
                leaf = (leaf.contiguous() if is_expanded(leaf) else leaf).pin_memory()
            if device.type == "mps" and leaf.dtype is torch.float64:  # MPS has none, and collating floats makes them.
                leaf = leaf.float()
            return leaf.to(device, non_blocking=device.type == "cuda")
        if callable(getattr(leaf, "to", None)):
            return leaf.to(device)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf) if field.init}
            return dataclasses.replace(leaf, **map_leaves(move, fields))
        return leaf

    return map_leaves(move, batch)


def dotted(path: KeyPath) -> str:
    """A path as people read it: `train.hooks[1].patience`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
