"""Refuses a model that would not score the documents in a padded or a packed row as it scores each by itself.

Padding on the right needs a model that is causal. Rows of several documents come with `position_ids`, and it is up to
the model to keep them apart by those. Most of transformers' do, but recurrent and convolutional layers don't.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from .. import rng
from ..data.tokens import token_datasets
from ..errors import ConfigError
from ..model import precision
from ..model.widening import NARROW_TYPES
from ..plan import RunPlan
from ..wrappers import unwrap
from .parts.modes import restore_modes
from .state import TrainState

_TOKENS = 4  # In each of the two documents that are tried.
_NOT_CAUSAL = "lets a token see those after it, so it would not learn to predict them. Choose a causal model."
_NOT_APART = (
    "does not score the documents of a packed row as it does each by itself, although position_ids mark where they "
    "begin. Take `pack` or `eos` out of the dataset."
)


def check_documents(plan: RunPlan, state: TrainState) -> None:
    """If the run's data has such rows, try its models on a few tokens. It leaves no trace, and is a collective."""
    datasets = token_datasets([feed.source.dataset for feed in state.feeds.built()])
    is_packed = any(each.has_documents for each in datasets)
    if not is_packed and not any(each.needs_padding for each in datasets):
        return
    modules = state.modules
    frozen = {f"The frozen model {name}": each.module for name, each in modules.frozen.items()}
    for name, model in ({"The model": modules.trained} | frozen).items():
        with modules.computing(), modules.without_cache, state.before_repeat(state.computing).restoring():
            faults = _faults(unwrap(model), plan, is_packed=is_packed)
        modules.reshard()
        found = [fault for own in plan.world.gather(faults) for fault in own or ()]
        if found:
            raise ConfigError(f"{name} {found[0]}")
        if faults is None and is_packed:
            state.records.logger.info(f"{name} can't be tried on packed rows. It must keep them apart by position_ids.")


def _faults(model: nn.Module, plan: RunPlan, *, is_packed: bool) -> list[str] | None:
    """Compares a document's logits at the start of a row with those beside others. None if the model gives none.

    All calls have one shape, and so round alike. What rounding is left is told from a fault by how much the logits
    change when another document really is their context.
    """
    places = torch.arange(_TOKENS, device=plan.device)
    document, other, third = (places + 3 + _TOKENS * index for index in range(3))
    ids = torch.stack([torch.cat(row) for row in ((document, other), (document, third), (other, document))])
    plain = _logits(model, plan, input_ids=ids)
    packed = _logits(model, plan, input_ids=ids, position_ids=places.repeat(3, 2)) if is_packed else plain
    if plain is None or packed is None:
        return None
    first = plain[0, :_TOKENS]
    tried = {_NOT_CAUSAL: plain[1, :_TOKENS]} | ({_NOT_APART: packed[2, _TOKENS:]} if is_packed else {})
    is_narrow = plan.autocast_type is not None or any(each.dtype in NARROW_TYPES for each in model.parameters())
    share, floor = (0.3, 0.02) if is_narrow or plan.device.type != "cpu" else (1e-3, 1e-5)
    limit = max(share * (plain[2, _TOKENS:] - first).abs().max(), floor * first.abs().max())
    return [fault for fault, logits in tried.items() if (logits - first).abs().max() > limit]


def _logits(model: nn.Module, plan: RunPlan, **inputs: torch.Tensor) -> torch.Tensor | None:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), rng.preserved(), precision.autocast(plan):
            outputs = model.eval()(**inputs)
    except Exception:  # It takes other arguments, or only rows of another length.
        return None
    finally:
        restore_modes(modes)
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
    is_by_token = isinstance(logits, torch.Tensor) and logits.shape[:-1] == inputs["input_ids"].shape
    return logits.float() if is_by_token else None  # type: ignore[union-attr]
