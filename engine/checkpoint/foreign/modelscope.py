"""ModelScope's pair of files, once joined, and its single file from before 1.3.1."""

from __future__ import annotations

import re
from typing import Any

import torch

from .layout import OPTIMIZER, ForeignCheckpoint, count_updates, optimizers_in, others_in, pair_schedulers

# A hook's state lies under its class and its position.
_HOOK = re.compile(r"<class '(?:.*\.)?(\w+)'>-\d+")


def read(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    meta = content.get("meta")
    if not isinstance(meta, dict) or not ("modelscope" in meta or "inner_iter" in meta):
        return None
    found = ForeignCheckpoint(f"ModelScope {meta.get('modelscope', '')}".strip(), content["state_dict"])
    if not content.get("is_pair"):
        found.warnings.append(
            f"{name} has the one-file layout that ModelScope used before 1.3.1. "
            "To split it into weights and trainer state, run: engine convert FILE OUT"
        )
    found.optimizers = optimizers_in(content.get(OPTIMIZER))
    pair_schedulers(found, [content.get("lr_scheduler")])
    if {"epoch", "iter", "inner_iter"} <= meta.keys():
        epoch, done, inner = meta["epoch"], meta["iter"], meta["inner_iter"]
        if _is_after_epoch(name, epoch, done, inner, count_updates(found.optimizers)):
            found.epoch, found.iter, found.inner_iter = epoch + 1, done - 1, 0
        else:
            found.epoch, found.iter, found.inner_iter, found.epoch_end_pending = epoch, done, inner, True
    for key, state in meta.items():
        if (hook := _HOOK.fullmatch(str(key))) and state:
            found.hooks.setdefault(hook[1], state)
    found.ignored = others_in(content, "meta", "state_dict", OPTIMIZER, "lr_scheduler", "is_pair")
    found.rng = _streams(meta.get("rng_state") or {})
    return found


def _is_after_epoch(name: str, epoch: int, done: int, inner: int, updates: int | None) -> bool:
    """It adds 1 to `iter` at every save, which is one too many once the epoch's loop has ended."""
    if re.match(rf"(best_iter|iter_){done}(?!\d)", name):
        return False
    if re.match(rf"(best_epoch|epoch_){epoch + 1}(?!\d)", name) and done != inner:
        return True
    # The last batch but one of the second epoch fits this sum as well.
    return done - 1 == (epoch + 1) * inner and updates != done


def _streams(saved: dict[str, Any]) -> dict[str, Any]:
    streams = {key: saved[key] for key in ("numpy", "cpu", "cuda") if saved.get(key) is not None}
    if saved.get("random"):
        version, words, gaussian = saved["random"]
        streams["python"] = {"version": version, "words": torch.tensor(words), "gaussian": gaussian}
    return streams
