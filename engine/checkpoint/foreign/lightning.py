"""Lightning's `.ckpt`."""

from __future__ import annotations

import math
from typing import Any

from .layout import Found, optimizers_in, pair_schedulers

_SCALERS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")


def read(content: dict[str, Any], name: str) -> Found | None:
    if "pytorch-lightning_version" not in content:
        return None
    found = Found(f"Lightning {content['pytorch-lightning_version']}", content["state_dict"])
    if "optimizer_states" not in content:  # `save_weights_only`
        return found
    found.optimizers = optimizers_in(content["optimizer_states"])
    pair_schedulers(found, content.get("lr_schedulers") or [])
    if scaler := next((content[key] for key in _SCALERS if key in content), None):
        found.scalers = dict.fromkeys(found.optimizers, scaler)
    if loop := (content.get("loops") or {}).get("fit_loop"):
        found.updates = content["global_step"]
        _read_position(found, content["epoch"], loop)
    else:
        found.epoch = content["epoch"]  # Before 1.6 this is the next epoch, and the file has no more to go by.
    _read_callbacks(found, content.get("callbacks") or {})
    return found


def _read_position(found: Found, epoch: int, loop: dict[str, Any]) -> None:
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]["current"]
    # Callbacks save before a batch or an epoch counts as "completed", but after it is "processed".
    done, inner = batches["total"]["processed"], batches["current"]["processed"]
    if epochs["completed"] >= epochs["ready"] and done:
        epoch -= 1  # Saved after `fit`, which closes an epoch even if `max_steps` cut it short.
    # Under `limit_train_batches` no batch is marked as the last, but the earlier epochs show the length.
    is_whole = batches["is_last_batch"] or (epoch > 0 and done == (epoch + 1) * inner)
    found.iter = done
    found.epoch, found.inner_iter = (epoch + 1, 0) if is_whole and inner else (epoch, inner)


def _read_callbacks(found: Found, callbacks: dict[Any, Any]) -> None:
    for key, state in callbacks.items():
        kind = str(key).partition("{")[0]
        if kind == "EarlyStopping":
            best = float(state["best_score"])
            kind, state = (
                "EarlyStopHook",
                {"best": best if math.isfinite(best) else None, "misses": state["wait_count"]},
            )
        if kind == "ModelCheckpoint" and state.get("monitor") and state.get("current_score") is not None:
            found.metrics[state["monitor"]] = float(state["current_score"])
        elif kind != "ModelCheckpoint":
            found.hooks.setdefault(kind, state)
