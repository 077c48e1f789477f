"""Recognizes which trainer has written a file, and reads its layout into a `ForeignCheckpoint`.

There is one reader for each trainer. It gets the unpickled content and the file's name, and returns None if the file is
not that trainer's. To support another trainer, write such a function and list it in `recognize`.

Most of the work is in the counters. Trainers count epochs from 0 or from 1, and save before or after they count the
last batch, so each reader works out how much training the weights have really had.
"""

from __future__ import annotations

import copy
import math
import re
from typing import Any

import numpy as np
import torch

from ...errors import CheckpointError, first_few
from .keys import align_keys
from .layout import (
    OPTIMIZER,
    ForeignCheckpoint,
    count_updates,
    is_optimizer,
    is_weights,
    most_steps,
    optimizers_in,
    others_in,
)


def recognize(content: Any, name: str, shown: str) -> ForeignCheckpoint:
    """Read `content`, which is from the file `name`, with the first reader that knows its layout.

    Raises CheckpointError, which calls the file `shown`, if it holds no model or lacks what its trainer would have
    saved.
    """
    if not isinstance(content, dict):
        kind = type(content).__name__
        raise CheckpointError(f"{shown} is not a checkpoint: it holds a value of type {kind}, and no state dict.")
    readers = (_lightning, _mmengine, _modelscope, _pytorchocr, _packnet, _named_objects)
    try:
        found = next(filter(None, (read(content, name) for read in readers)), None)
        if found is not None:
            found.counters()  # Raises if one is no number.
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(f"{shown} looks like another trainer's checkpoint, but can't be read: {cause}.") from None
    if found is None or not is_weights(found.model):
        keys = f" Its keys are {first_few(map(repr, content), 8)}." if content else ""
        raise CheckpointError(f"{shown} is not a checkpoint: it holds no state dict of a model.{keys}")
    return found


def _with_one_optimizer(format: str, content: dict[str, Any], scheduler: str, *used: str) -> ForeignCheckpoint:
    """Read the common layout of a `state_dict`, an `optimizer`, and one scheduler under the key `scheduler`.

    `used` are the other keys that the caller reads. The rest count as ignored.
    """
    found = ForeignCheckpoint(format, content["state_dict"], content.get(OPTIMIZER))
    found.pair_schedulers([content.get(scheduler)])
    found.ignored = others_in(content, "state_dict", OPTIMIZER, scheduler, *used)
    return found


# Lightning

# Where its versions keep the state of the gradient scaler.
_SCALER_KEYS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")
_LIGHTNING_USED = [
    *("pytorch-lightning_version", "state_dict", "current_model_state", "averaging_state", "optimizer_states"),
    *("lr_schedulers", "loops", "global_step", "epoch", "callbacks"),
]


def _lightning(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    """Lightning's `.ckpt`, which names its version."""
    if "pytorch-lightning_version" not in content:
        return None
    found = ForeignCheckpoint(f"Lightning {content['pytorch-lightning_version']}", content["state_dict"])
    if "optimizer_states" not in content:  # `save_weights_only`
        return found
    found.optimizers = optimizers_in(content["optimizer_states"])
    found.raw_weights = content.get("current_model_state") or {}  # With WeightAveraging, `state_dict` is the average.
    found.ignored = others_in(content, *_LIGHTNING_USED, *_SCALER_KEYS)
    # A data module's state is under its class's name. `LightningTrainer` has a hook of that name, and one for
    # schedulers that share an optimizer.
    found.hooks = {
        key: content[key] for key in found.ignored if key[:1].isupper() and isinstance(content.get(key), dict)
    }
    found.ignored = [key for key in found.ignored if key not in found.hooks]
    schedulers = content.get("lr_schedulers") or []
    found.pair_schedulers(schedulers)
    if schedulers and not found.schedulers:
        found.hooks["lr_schedulers"] = {str(index): state for index, state in enumerate(schedulers)}
    scaler = next((content[key] for key in _SCALER_KEYS if key in content), None)
    if scaler:
        found.scalers = dict.fromkeys(found.optimizers, scaler)
    if loop := (content.get("loops") or {}).get("fit_loop"):
        found.updates = content["global_step"]
        found.counts_both = len(found.optimizers) == 1
        _lightning_position(found, content["epoch"], loop)
    else:
        found.epoch = content["epoch"]  # Before 1.6 this is the next epoch, and the file has no more to go by.
    _lightning_callbacks(found, content.get("callbacks") or {})
    return found


def _lightning_position(found: ForeignCheckpoint, epoch: int, loop: dict[str, Any]) -> None:
    """Set the counters from the progress trackers of Lightning's fit loop."""
    batches = loop["epoch_loop.batch_progress"]
    epochs = loop["epoch_progress"]["current"]
    # Callbacks save before a batch or an epoch counts as "completed", but after it is "processed".
    found.iter = batches["total"]["processed"]
    inner = batches["current"]["processed"]
    is_at_rest = batches["current"]["completed"] == inner and epochs["completed"] == epochs["processed"]
    if is_at_rest and epochs["completed"] >= epochs["ready"]:
        # After `fit`, `epoch` is the next one, even if `max_steps` cut the last short. A save at a validation can
        # look the same, since `ready` falls behind in a resumed run. In doubt, the count of batches decides.
        if found.iter == epoch * inner:
            found.epoch, found.inner_iter = epoch, 0
        elif found.iter == inner:
            found.epoch, found.inner_iter = 0, inner
        else:
            found.named_epoch, found.inner_iter = epoch, inner
    else:
        found.epoch, found.inner_iter = (epoch + 1, 0) if batches["is_last_batch"] and inner else (epoch, inner)


def _lightning_callbacks(found: ForeignCheckpoint, callbacks: dict[Any, Any]) -> None:
    """Take the checkpoint's score from `ModelCheckpoint`, and keep other callbacks' state for hooks of the same class.

    A callback's key is its class, followed by some of its settings in braces.
    """
    kinds = [str(key).partition("{")[0] for key in callbacks]
    for kind, state in zip(kinds, callbacks.values(), strict=True):
        if kind == "ModelCheckpoint":
            if state.get("monitor") and state.get("current_score") is not None:
                found.metrics[state["monitor"]] = float(state["current_score"])
        elif kinds.count(kind) > 1:  # Hooks are matched by their class alone.
            found.ignored.append(kind)
        elif kind == "EarlyStopping":
            best = float(state["best_score"]) if math.isfinite(state["best_score"]) else None
            found.hooks["EarlyStopHook"] = {"best": best, "misses": state["wait_count"]}
        else:
            found.hooks[kind] = state


# MMEngine

# What its schedulers call by the same names as torch's.
_AS_IN_TORCH = ("step_size", "gamma", "milestones", "T_max", "eta_min", "best", "num_bad_epochs", "cooldown_counter")


def _mmengine(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    """MMEngine's `.pth`. It is saved before the schedules by epoch have stepped."""
    meta = content.get("meta")
    if not isinstance(meta, dict) or not ("mmengine_version" in meta or "message_hub" in content):
        return None
    found = ForeignCheckpoint(f"MMEngine {meta.get('mmengine_version', '')}".strip(), content["state_dict"])
    found.epoch, found.iter = meta.get("epoch"), meta.get("iter")
    found.epoch_end_pending = True
    limits = content.get("message_hub", {}).get("runtime_info", {})
    if not found.epoch and limits.get("max_epochs", 1) == 1:
        found.epoch = None  # The loop by iterations calls the whole run one epoch.
    elif limits.get("max_epochs") and limits.get("max_iters"):
        length = limits["max_iters"] // limits["max_epochs"]
        inner = meta["iter"] - meta["epoch"] * length
        if 0 <= inner <= length:
            found.inner_iter, found.epoch_length = inner, length
    schedulers = content.get("param_schedulers") or []
    for key, state in optimizers_in(content.get(OPTIMIZER)).items():
        found.optimizers[key] = {part: state[part] for part in ("state", "param_groups")}
        if state.get("loss_scaler"):
            found.scalers[key] = state["loss_scaler"]
        chain = schedulers.get(key, []) if isinstance(schedulers, dict) else schedulers
        chain = [each for each in chain if each.get("param_name") == "lr"]
        scheduler = _mmengine_scheduler(chain, state["param_groups"])
        if scheduler:
            found.schedulers[key] = scheduler
    # Its EMAHook swaps the two, so that `state_dict` is the average.
    swapped = {key.removeprefix("module."): value for key, value in content.get("ema_state_dict", {}).items()}
    found.raw_weights = {key: value for key, value in swapped.items() if key in found.model}
    found.ignored = others_in(content, "meta", "state_dict", OPTIMIZER, "param_schedulers", "ema_state_dict")
    return found


def _mmengine_scheduler(chain: list[dict[str, Any]], groups: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The state of a torch scheduler that stands where MMEngine's `chain` of schedulers does.

    None for a chain that counts both epochs and iterations, which has no one position. The counters then give it.
    """
    if len({each["by_epoch"] for each in chain}) != 1:
        return None
    first = chain[0]
    state = {"last_epoch": first["_global_step"], "_last_lr": [group["lr"] for group in groups]}
    if len(chain) == 1 and not first["begin"]:
        state |= {key: first[key] for key in _AS_IN_TORCH if first.get(key) is not None}
        if "base_values" in first:
            state["base_lrs"] = first["base_values"][: len(groups)]  # With several groups it adds one of its own.
    return state


# ModelScope

# A hook's state lies under its class and its position.
_MODELSCOPE_HOOK = re.compile(r"<class '(?:.*\.)?(\w+)'>-\d+")


def _modelscope(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    """ModelScope's pair of files, once `read_foreign` has joined them, or its single file from before 1.3.1."""
    meta = content.get("meta")
    if not isinstance(meta, dict) or not ("modelscope" in meta or "inner_iter" in meta):
        return None
    format = f"ModelScope {meta.get('modelscope', '')}".strip()
    found = _with_one_optimizer(format, content, "lr_scheduler", "meta", "is_pair")
    if not content.get("is_pair"):
        found.notes.append(
            f"{name} has the one-file layout that ModelScope used before 1.3.1. "
            "To split it into weights and trainer state, run: engine convert FILE OUT"
        )
    if {"epoch", "iter", "inner_iter"} <= meta.keys():
        epoch, done, inner = meta["epoch"], meta["iter"], meta["inner_iter"]
        if _modelscope_ended_epoch(name, epoch, done, inner, count_updates(found.optimizers)):
            found.epoch, found.iter, found.inner_iter = epoch + 1, done - 1, 0
        else:
            found.epoch, found.iter, found.inner_iter = epoch, done, inner
            found.epoch_end_pending = True
    for key, state in meta.items():
        hook = _MODELSCOPE_HOOK.fullmatch(str(key))
        if hook and state:
            found.hooks.setdefault(hook[1], state)
    found.rng = _modelscope_rng(meta.get("rng_state") or {})
    return found


def _modelscope_ended_epoch(name: str, epoch: int, done: int, inner: int, updates: int | None) -> bool:
    """Whether the file was saved after the epoch's loop had ended. The name tells if it can, or else the counters.

    ModelScope adds 1 to `iter` at every save, which is one too many in that case.
    """
    if re.match(rf"(best_iter|iter_){done}(?!\d)", name):
        return False
    if re.match(rf"(best_epoch|epoch_){epoch + 1}(?!\d)", name) and done != inner:
        return True
    # The last batch but one of the second epoch fits this sum as well.
    return done - 1 == (epoch + 1) * inner and updates != done


def _modelscope_rng(saved: dict[str, Any]) -> dict[str, Any]:
    """ModelScope's random streams in the layout of `rng.capture`."""
    streams = {key: saved[key] for key in ("numpy", "cpu", "cuda") if saved.get(key) is not None}
    if saved.get("random"):
        version, words, gaussian = saved["random"]
        streams["python"] = {"version": version, "words": torch.tensor(words), "gaussian": gaussian}
    return streams


# PytorchOCR and PackNet


def _pytorchocr(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    """PytorchOCR's file, which does not name its trainer and is known by its keys."""
    if not {"epoch", "global_step", "state_dict", "config", "metrics"} <= content.keys():
        return None
    found = _with_one_optimizer("PytorchOCR", content, "scheduler", "epoch", "global_step", "metrics")
    found.iter = content["global_step"]
    # `epoch` counts from 1. `latest.pth` is saved when it is over, and `best.pth` after any evaluation.
    if found.optimizers and not name.startswith("best"):
        found.epoch, found.inner_iter = content["epoch"], 0
    else:
        found.named_epoch = content["epoch"]
    metrics = content["metrics"] or {}
    found.metrics = {key: float(value) for key, value in metrics.items() if isinstance(value, (int, float, np.number))}
    return found


def _packnet(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    """PackNet's file, which does not name its trainer and is known by its keys."""
    if content.keys() != {"config", "epoch", "state_dict", OPTIMIZER, "scheduler"}:
        return None
    found = _with_one_optimizer("PackNet", content, "scheduler", "epoch")
    # `epoch` counts from 0, and is over. But PackNet saves before it steps its schedule by epoch.
    epoch = content["epoch"]
    updates = count_updates(found.optimizers)
    if updates and (content["scheduler"] or {}).get("last_epoch") == epoch:
        found.epoch, found.iter = epoch, updates
        found.inner_iter = found.epoch_length = updates // (epoch + 1)
        found.epoch_end_pending = True
    else:
        found.epoch, found.inner_iter = epoch + 1, 0
    return found


# Ignite, VirTex and hand-written loops

# The usual names of things, the likeliest first.
_MODEL_NAMES = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module", "weights")
_BATCH_NAMES = ("iteration", "iter")
_UPDATE_NAMES = ("global_step", "step", "iter_num", "steps", "global_steps", "train_steps", "num_updates")
_COUNT_NAMES = (*_BATCH_NAMES, *_UPDATE_NAMES, "iterations", "iters", "n_iter", "niter", "num_iter")
_AVERAGE = re.compile(r"(?:^|_)ema(?:_|$)", re.IGNORECASE)


def _named_objects(content: dict[str, Any], name: str) -> ForeignCheckpoint | None:
    """State dicts under names that the user chose. The names say little, so each object is known by its shape.

    The model is the module with a usual name, or else the largest one that is no moving average. Other modules stay
    among the `objects`, where `keys.fit` may yet find that one of them fits better.
    """
    modules = {key: value for key, value in content.items() if is_weights(value)}
    if not modules:
        return None
    averages = [key for key in modules if _AVERAGE.search(str(key))]
    largest = max(
        [key for key in modules if key not in averages] or modules,
        key=lambda key: sum(getattr(value, "nbytes", 0) for value in modules[key].values()),
    )
    model_name = next((key for key in _MODEL_NAMES if key in modules), largest)
    found = ForeignCheckpoint("named objects", modules[model_name])
    found.model_name = model_name
    schedulers = {}
    scalers = []
    engines = []  # Ignite saves its trainer, and perhaps its evaluators.
    for key, value in content.items():
        if is_optimizer(value):
            found.optimizers[key] = value
        elif isinstance(value, list) and value and all(map(is_optimizer, value)):
            found.optimizers |= optimizers_in(value)
        elif not isinstance(value, dict) or key == model_name:
            if value is not None and key not in (model_name, "epoch", *_COUNT_NAMES):
                found.ignored.append(str(key))
        elif "event_index" in value:
            # Ignite's own schedulers set the rate when an iteration starts.
            schedulers[key] = value.get("lr_scheduler") or {"last_epoch": value["event_index"]}
            found.stale_rate = True
        elif "last_epoch" in value:
            schedulers[key] = value
        elif {"scale", "growth_factor"} <= value.keys():
            scalers.append(value)
        elif {"epoch_length", "iteration"} <= value.keys():
            engines.append(value)
        else:
            found.objects[key] = value
    beside = {key: modules[key] for key in averages if key != model_name}
    if len(beside) == 1:
        found.averages = beside
        _score_average(found, *beside.values())
    found.pair_schedulers(list(schedulers.values()))
    if len(schedulers) > 1:
        found.schedulers |= schedulers  # A manager looks for them by the user's names.
    if scalers:
        paired = scalers if len(scalers) == len(found.optimizers) else scalers[:1] * len(found.optimizers)
        found.scalers = dict(zip(found.optimizers, paired, strict=True))
    if engines:
        trainer = max(engines, key=lambda engine: engine["iteration"])
        found.format = "Ignite"
        found.iter = trainer["iteration"]
        if trainer["epoch_length"]:
            found.epoch, found.inner_iter = divmod(trainer["iteration"], trainer["epoch_length"])
            found.epoch_length = trainer["epoch_length"]
    else:
        _guess_position(found, content)
    return found


def _score_average(found: ForeignCheckpoint, average: dict[str, Any]) -> None:
    """Put the model's moving `average` in the place of its trained weights, as our own files and others' have it."""
    shadows = {
        key: value
        for key, value in align_keys(average, found.model).items()
        if getattr(value, "shape", None) == getattr(found.model.get(key), "shape", ...)
    }
    # An average of another module may share a few names. One of this model has at most a count or so besides.
    if 2 * len(shadows) > len(average):
        found.raw_weights = {key: found.model[key] for key in shadows}
        found.model = copy.copy(found.model)
        found.model.update(shadows)


def _guess_position(found: ForeignCheckpoint, content: dict[str, Any]) -> None:
    """Set the counters from the numbers that a hand-written loop has saved.

    Its count may be of batches or of updates, which differ if it accumulated gradients.
    """
    counts = {key: int(value) for key, value in content.items() if _is_count(value)}
    name = next((key for key in _COUNT_NAMES if key in counts), None)
    if name:
        found.iter = counts[name]
        # An optimizer that counts its steps settles it. Under fp16 it skips a few.
        steps = most_steps(found.optimizers)
        margin = 1.1 if name in _BATCH_NAMES else 1.5
        found.iter_counts_updates = counts[name] < margin * steps if steps else name in _UPDATE_NAMES
    if "epoch" not in counts:
        return
    stepped = max((int(each.get("last_epoch", -1)) for each in found.schedulers.values()), default=-1)
    if "arch" in content and counts.get("version") == 2:  # timm's, whose epoch counts from 0 and is over.
        found.epoch, found.inner_iter = counts["epoch"] + 1, 0
    elif name or most_steps(found.optimizers):
        found.named_epoch = counts["epoch"]
    elif (
        max(counts["epoch"], 1) <= stepped <= counts["epoch"] + 1
    ):  # A scheduler by epoch has counted those that are done.
        found.epoch, found.inner_iter = stepped, 0
    elif found.optimizers:  # Whether `epoch` counts from 0 or from 1 is anyone's guess, so it is the last resort.
        found.epoch, found.inner_iter = counts["epoch"] + 1, 0
        found.lacks.append(f"whether its epoch {counts['epoch']} counts from 0, as is assumed")


def _is_count(value: Any) -> bool:
    """Whether `value` is a whole number that is not negative, be it Python's, NumPy's or a tensor."""
    if isinstance(value, (torch.Tensor, np.generic)) and not value.ndim:
        value = value.item()
    return type(value) is int and value >= 0
