"""Lightning's `.ckpt`."""

from __future__ import annotations

import math
from typing import Any

from .layout import ForeignCheckpoint, optimizers_in, others_in, pair_schedulers

_SCALERS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")
_USED = [
    *("pytorch-lightning_version", "state_dict", "current_model_state", "averaging_state", "optimizer_states"),
    *("lr_schedulers", "loops", "global_step", "epoch", "callbacks"),
]


def read(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    if "pytorch-lightning_version" not in content:
        return None
    found = ForeignCheckpoint(f"Lightning {content['pytorch-lightning_version']}", content["state_dict"])
    if "optimizer_states" not in content:  # `save_weights_only`
        return found
    found.optimizers = optimizers_in(content["optimizer_states"])
    found.raw_weights = content.get("current_model_state") or {}  # With WeightAveraging, `state_dict` is the average.
    found.ignored = others_in(content, *_USED, *_SCALERS)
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


def _read_position(found: ForeignCheckpoint, epoch: int, loop: dict[str, Any]) -> None:
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]["current"]
    # Callbacks save before a batch or an epoch counts as "completed", but after it is "processed".
    done, inner = batches["total"]["processed"], batches["current"]["processed"]
    found.iter = done
    is_at_rest = batches["current"]["completed"] == inner and epochs["completed"] == epochs["processed"]
    if is_at_rest and epochs["completed"] >= epochs["ready"]:
        # After `fit`, `epoch` is the next one, even if `max_steps` cut the last short. A save at a validation can
        # look the same, since `ready` falls behind in a resumed run. In doubt, the count of batches decides.
        if done == epoch * inner:
            found.epoch, found.inner_iter = epoch, 0
    else:
        found.epoch, found.inner_iter = (epoch + 1, 0) if batches["is_last_batch"] and inner else (epoch, inner)


def _read_callbacks(found: ForeignCheckpoint, callbacks: dict[Any, Any]) -> None:
    kinds = [str(key).partition("{")[0] for key in callbacks]
    for kind, state in zip(kinds, callbacks.values(), strict=True):
        if kind != "ModelCheckpoint" and kinds.count(kind) > 1:
            found.ignored.append(kind)
            continue  # Hooks are matched by their class alone.
        if kind == "EarlyStopping":
            best = float(state["best_score"])
            kind, state = (
                "EarlyStopHook",
                {"best": best if math.isfinite(best) else None, "misses": state["wait_count"]},
            )
        if kind == "ModelCheckpoint" and state.get("monitor") and state.get("current_score") is not None:
            found.metrics[state["monitor"]] = float(state["current_score"])
        elif kind != "ModelCheckpoint":
            found.hooks[kind] = state
