"""How two checkpoints differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...storage.checksum import raw_bytes
from ...trees import dotted, leaves
from ..foreign.keys import without_wrappers
from ..format.encoding import decode
from ..format.manifest import COUNTERS
from ..format.shards import whole
from ..loading import CONVERTED, LoadedCheckpoint
from ..processor import CheckpointProcessor
from .contents import is_tensor, open_checkpoint

# The rest of a trainer's state holds times, or repeats the config.
_STATE = ("optimizers", "schedulers", "scalers", "hooks", "objects", "raw_weights")
SECTIONS = ("counters", "settings", "metrics", "tensors", "state")


def diff(a: str, b: str, processor: CheckpointProcessor | None = None) -> dict[str, Any]:
    """For each section, the differences by key. Trainer state is compared only if both have it."""
    both = [open_checkpoint(name, processor) for name in (a, b)]
    first, second = (_sections(loaded) for loaded in both)
    found = {name: _compare(first[name], second[name]) if name in first and name in second else {} for name in SECTIONS}
    if ("state" in first) != ("state" in second):
        found["state"] = {"trainer_state": {"only_in": "a" if "state" in first else "b"}}
    return {"a": str(both[0].location), "b": str(both[1].location), "same": not any(found.values()), **found}


def _sections(loaded: LoadedCheckpoint) -> dict[str, dict[str, Any]]:
    snapshot, meta = loaded.snapshot, loaded.snapshot.meta
    config = meta.get("config", {})
    # A manifest has 0 for a counter that a converted file lacked.
    counters = (snapshot.trainer_state or {}).get("counters", {}) if CONVERTED in config else meta
    settings = {key: value for key, value in config.items() if key != CONVERTED}
    if isinstance(train := settings.get("train"), Mapping):  # Two runs always have two folders.
        settings["train"] = {key: value for key, value in train.items() if key != "work_dir"}
    sections = {
        "counters": {key: counters[key] for key in COUNTERS if key in counters},
        "settings": settings,
        "metrics": meta["metrics"],
        "tensors": snapshot.model if loaded.stored else without_wrappers(snapshot.model)[0],
    }
    if (state := snapshot.trainer_state) is not None:
        streams = [part.get("rng", {}) for part in state.get("ranks") or ()]
        sections["state"] = {**{part: state.get(part, {}) for part in _STATE}, "rng": streams}
    return {name: {dotted(path): leaf for path, leaf in leaves(decode(tree))} for name, tree in sections.items()}


def _compare(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key in {**a, **b}:
        if key not in a or key not in b:
            side, value = ("a", a[key]) if key in a else ("b", b[key])
            found[key] = {"only_in": side, side: _shown(value)}
        elif difference := _difference(whole(a[key]), whole(b[key])):
            found[key] = difference
    return found


def _difference(a: Any, b: Any) -> dict[str, Any] | None:
    """Tensors are compared by their bits, so NaN equals itself."""
    shown = {"a": _shown(a), "b": _shown(b)}
    if repr(shown["a"]) != repr(shown["b"]):
        return None if shown["a"] == shown["b"] else shown
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return None if a.tobytes() == b.tobytes() else shown
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return None
    a, b = (each.dequantize() if each.is_quantized else each.to_dense() for each in (a, b))
    if np.array_equal(raw_bytes(a), raw_bytes(b)):
        return None
    wide = torch.complex128 if a.is_complex() else torch.float64
    parts = zip(a.reshape(-1).split(2**20), b.reshape(-1).split(2**20), strict=True)
    gaps = [torch.where(x == y, 0, x - y).abs().max() for x, y in ((x.to(wide), y.to(wide)) for x, y in parts)]
    return {"max_abs_diff": torch.stack(gaps).max().item()}


def _shown(value: Any) -> Any:
    if is_tensor(value) or isinstance(value, np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return value.item() if isinstance(value, np.generic) else value
