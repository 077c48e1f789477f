"""Keeps a diverged state from becoming the checkpoint that a run resumes from."""

from __future__ import annotations

import cmath
from collections.abc import Collection
from typing import Any

import torch

from ...trees import dotted, leaves
from ..snapshot import Snapshot

_CHUNK = 2**22
_RAW = "raw_weights."


def find_divergence(snapshot: Snapshot, parameters: Collection[str]) -> str | None:
    """Name the first tensor that shows divergence, as in "fc.weight holds NaN". None if the snapshot is healthy.

    NaN counts anywhere in the model or an optimizer. Infinity counts only in `parameters`, since a healthy buffer, such
    as an attention mask, can hold it.
    """
    state = snapshot.trainer_state or {}
    # A rank other than the first has its shards alone, under their dotted paths.
    optimizers = {key: value for key, value in state.items() if key.startswith("optimizers")}
    shards = {key.removeprefix(_RAW): value for key, value in state.items() if key.startswith(_RAW)}
    for tree, names in ((snapshot.model, parameters), (state.get("raw_weights", shards), parameters), (optimizers, ())):
        for path, tensor in leaves(tree):
            found = _fault(tensor, path[0] in names) if isinstance(tensor, torch.Tensor) else None
            if found:
                return f"{dotted(path).removesuffix('.data')} holds {found}"
    return None


def _fault(tensor: Any, must_be_finite: bool) -> str | None:
    """Return "NaN" or "infinity" if the tensor holds that. It is searched in chunks, to need little memory."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout is not torch.strided:
        return None
    # A finite sum clears a tensor in one quick pass, without memory.
    if tensor.element_size() > 1 and cmath.isfinite(tensor.sum().item()):
        return None
    for part in tensor.reshape(-1).split(_CHUNK):
        part = part.float() if part.element_size() == 1 else part
        if part.isnan().any():
            return "NaN"
        if must_be_finite and part.isinf().any():
            return "infinity"
    return None
