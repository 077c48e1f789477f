"""MMEngine's `.pth`."""

from __future__ import annotations

from typing import Any

from .layout import OPTIMIZER, ForeignCheckpoint, optimizers_in, others_in

# What its schedulers call by the same names as torch's.
_SHARED = ("step_size", "gamma", "milestones", "T_max", "eta_min", "best", "num_bad_epochs", "cooldown_counter")


def read(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    meta = content.get("meta")
    if not isinstance(meta, dict) or not ("mmengine_version" in meta or "message_hub" in content):
        return None
    found = ForeignCheckpoint(f"MMEngine {meta.get('mmengine_version', '')}".strip(), content["state_dict"])
    found.epoch, found.iter, found.epoch_end_pending = meta.get("epoch"), meta.get("iter"), True
    if not found.epoch and content.get("message_hub", {}).get("runtime_info", {}).get("max_epochs", 1) == 1:
        found.epoch = None  # The loop by iterations calls the whole run one epoch.
    schedulers = content.get("param_schedulers") or []
    for key, state in optimizers_in(content.get(OPTIMIZER)).items():
        found.optimizers[key] = {part: state[part] for part in ("state", "param_groups")}
        if state.get("loss_scaler"):
            found.scalers[key] = state["loss_scaler"]
        chain = schedulers.get(key, []) if isinstance(schedulers, dict) else schedulers
        if scheduler := _as_torch([each for each in chain if each.get("param_name") == "lr"], state["param_groups"]):
            found.schedulers[key] = scheduler
    # Its EMAHook swaps the two, so that `state_dict` is the average.
    swapped = {key.removeprefix("module."): value for key, value in content.get("ema_state_dict", {}).items()}
    found.raw_weights = {key: value for key, value in swapped.items() if key in found.model}
    found.ignored = others_in(content, "meta", "state_dict", OPTIMIZER, "param_schedulers", "ema_state_dict")
    return found


def _as_torch(chain: list[dict[str, Any]], groups: list[dict[str, Any]]) -> dict[str, Any] | None:
    """A chain that counts both epochs and iterations has no one position. The counters then give it."""
    if len({each["by_epoch"] for each in chain}) != 1:
        return None
    first = chain[0]
    state = {"last_epoch": first["_global_step"], "_last_lr": [group["lr"] for group in groups]}
    if len(chain) == 1 and not first["begin"]:
        state |= {key: first[key] for key in _SHARED if first.get(key) is not None}
        if "base_values" in first:
            state["base_lrs"] = first["base_values"][: len(groups)]  # With several groups it adds one of its own.
    return state
