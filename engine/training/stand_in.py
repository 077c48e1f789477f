"""What a rank without a micro-batch differentiates under FSDP, where all must go back through the same layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..trees import KeyPath, leaves


def live_outputs(outputs: Mapping[str, Any]) -> dict[KeyPath, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(outputs) if isinstance(leaf, torch.Tensor) and leaf.requires_grad}


def behind(losses: Iterable[Any], outputs: Mapping[KeyPath, torch.Tensor]) -> list[KeyPath]:
    """Those of a step's `outputs` that a hook has made the `losses` of; all of them if that can't be told."""
    reached: set[Any] = set()
    waiting = [getattr(loss, "grad_fn", None) for loss in losses]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [path for path, output in outputs.items() if output.grad_fn in reached] or list(outputs)
