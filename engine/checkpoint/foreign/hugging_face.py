"""Hugging Face's folders: a model's, a peft adapter's, and the Trainer's `checkpoint-N`, which is one of those too.

This module knows the files. What it must know of a live model, it asks through `engine.libraries`.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ...errors import CheckpointError
from ...libraries import AdaptedModel, FullModel, heads_of, pretrained_in
from ...wrappers import named_modules, named_parameters
from ..snapshot import Snapshot
from .files import ForeignFiles
from .layout import ForeignCheckpoint
from .unpickling import attributes_in

TRAINER = "Hugging Face Trainer"
GENERATION_CONFIG = "generation_config.json"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_STATE = "trainer_state.json"
_OPTIMIZER = "optimizer.pt"
_ARGUMENTS = "training_args.bin"
# What must be downloaded with the weights, and with a Trainer's folder.
BESIDE_WEIGHTS = (CONFIG, ADAPTER_CONFIG)
TRAINERS_FILES = (_STATE, _OPTIMIZER, _ARGUMENTS, "scheduler.pt", "scaler.pt")
RNG_FILES = "rng_state*.pth"  # One for each rank.

# The settings that change what an adapter's weights mean, although they have the same shapes.
_ADAPTER_SETTINGS = ("peft_type", "r", "lora_alpha", "alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_NORM_NAMES = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)")
# Given a parameter's name and its module: whether the Trainer gives it no weight decay. Its versions differ.
_NO_DECAY: tuple[Callable[[str, nn.Module], bool], ...] = (
    lambda name, module: isinstance(module, nn.LayerNorm) or bool(_NORM_NAMES.search(name.lower())),
    lambda name, module: type(module).__name__.endswith(("LayerNorm", "RMSNorm")) or "bias" in name,
    lambda name, module: isinstance(module, nn.LayerNorm) or "bias" in name,
)


def is_trainers_folder(folder: Path) -> bool:
    """Whether `folder` is a checkpoint of the Trainer's that has more than weights."""
    return (folder / _STATE).is_file() and (folder / _OPTIMIZER).is_file()


def read(folder: Path, weights: dict[str, Any], files: ForeignFiles) -> ForeignCheckpoint:
    """Read what the Trainer has saved in `folder` beside the `weights`. It counts updates, and no batches."""
    found = ForeignCheckpoint(TRAINER, weights, files.open(folder / _OPTIMIZER))
    try:
        state = json.loads((folder / _STATE).read_bytes())
        found.updates = int(state["global_step"])
    except (OSError, ValueError, KeyError, TypeError):
        raise CheckpointError(f"{files.shown(folder / _STATE)} is damaged: it gives no global_step.") from None
    if (folder / "scheduler.pt").is_file():
        found.pair_schedulers([files.open(folder / "scheduler.pt")])
    if (folder / "scaler.pt").is_file():
        found.scalers = dict.fromkeys(found.optimizers, files.open(folder / "scaler.pt"))
    found.ignored = sorted(path.name for path in folder.glob(RNG_FILES))
    if isinstance(state.get("epoch"), (int, float)) and state["epoch"] > 0:
        _read_position(found, state)
        window = _window_in(folder / _ARGUMENTS, files)
        if window and found.ignored and state.get("train_batch_size"):
            found.batch_size = state["train_batch_size"] * len(found.ignored) * window
    return found


def _read_position(found: ForeignCheckpoint, state: Mapping[str, Any]) -> None:
    """Set the whole epochs and the updates of the open one, from the Trainer's `epoch`, which has a fraction."""
    updates, epochs = state["global_step"], state["epoch"]
    found.inner_counts_updates = True
    if state.get("num_train_epochs") == sys.maxsize:  # On a stream the fraction is a share of `max_steps`.
        found.epoch = math.ceil(epochs) - 1
        found.inner_iter = round((epochs - found.epoch) * state["max_steps"])
        return
    # Rounded up, since an epoch's last update may have fewer batches.
    found.epoch_length = math.ceil(round(updates / epochs, 6))
    found.epoch = math.floor(epochs)
    found.inner_iter = max(updates - found.epoch * found.epoch_length, 0) if epochs > found.epoch else 0


def _window_in(arguments: Path, files: ForeignFiles) -> int | None:
    """The batches of an update, if the Trainer's pickled `arguments` are there and can be read."""
    try:
        window = attributes_in(arguments, files.shown(arguments)).get("gradient_accumulation_steps")
    except (CheckpointError, OSError):
        return None
    return window if isinstance(window, int) else None


def kind_of(weights: Path, files: ForeignFiles) -> dict[str, Any] | None:
    """What `fit` must know of the folder that a file of weights is in. None if it is not one of Hugging Face's.

    Under `adapter` are the adapter's settings, or None for a whole model. `is_tied` says whether that one's output
    layer is its table of embeddings. `convert` stores this in the manifest.
    """
    config = weights.with_name(ADAPTER_CONFIG)
    has_model = weights.with_name(CONFIG).is_file()
    if not config.is_file() or (has_model and not weights.name.startswith("adapter_")):
        return {"adapter": None, "is_tied": _is_tied(weights.with_name(CONFIG))} if has_model else None
    try:
        settings = json.loads(config.read_bytes())
        return {"adapter": {key: settings[key] for key in _ADAPTER_SETTINGS if key in settings}}
    except (OSError, ValueError, TypeError):
        raise CheckpointError(f"{files.shown(config)} is damaged: it is not an adapter's config.") from None


def _is_tied(config: Path) -> bool:
    """Before version 5, transformers left the setting out where it was true. The file may be another program's."""
    try:
        settings = json.loads(config.read_bytes())
        return bool((settings.get("text_config", {}) | settings).get("tie_word_embeddings", "model_type" in settings))
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def fit(snapshot: Snapshot, model: nn.Module, live: Mapping[str, Any], kind: Mapping[str, Any], shown: str) -> None:
    """Give the weights in `snapshot` the keys that they have in `live`, the state dict of `model`.

    `kind` is from `kind_of`. For an adapter, the keys of the base are noted as `left_out`, so that they don't count as
    missing. Raises CheckpointError if the model has no adapter, or one with other settings.
    """
    inner = pretrained_in(model)
    if kind["adapter"] is not None and isinstance(inner, AdaptedModel):
        snapshot.model, snapshot.meta["left_out"] = inner.fit_adapter(snapshot.model, live, kind["adapter"], shown)
    elif kind["adapter"] is not None and live.keys().isdisjoint(snapshot.model):
        raise CheckpointError(
            f"{shown} is a peft adapter, and this model has none. Wrap it in peft.get_peft_model, with the settings "
            f"in {ADAPTER_CONFIG}."
        )
    elif isinstance(inner, FullModel) and not live.keys() >= snapshot.model.keys():
        snapshot.model = inner.fit_weights(snapshot.model, live)
        # The library's architecture says which children it has. A tensor beside those is no part of it.
        children = {key.removeprefix(inner.prefix).partition(".")[0] for key in live}
        beside = [key for key in snapshot.model if key.removeprefix(inner.prefix).partition(".")[0] not in children]
        snapshot.meta["spare"] = beside


def fill_tied_head(snapshot: Snapshot, model: nn.Module) -> None:
    """A tied model's file has its output layer only as the embeddings. A model without that tie needs them twice."""
    for head, embeddings in heads_of(model).items():
        if head not in snapshot.model and embeddings in snapshot.model:
            snapshot.model[head] = snapshot.model[embeddings]


def name_parameters(optimizer: Mapping[str, Any], model: nn.Module) -> None:
    """Add `param_names` to the groups in the Trainer's `optimizer` state, if they can be worked out.

    That optimizer has two groups, with and without weight decay, and knows parameters by position alone. So the
    Trainer's rule is applied to `model`. The names are taken if the groups' sizes and the state's shapes bear them out.
    """
    groups = optimizer["param_groups"]
    owners = dict(named_modules(model))
    trained = {name: parameter for name, parameter in named_parameters(model).items() if parameter.requires_grad}
    if len(groups) != 2 or any(group.get("param_names") for group in groups):
        return
    inner = pretrained_in(model)
    outer = inner.prefix if inner else ""
    for rule in _NO_DECAY:
        is_spared = {name: rule(name.removeprefix(outer), owners[name[: name.rfind(".") + 1]]) for name in trained}
        listed = [[name for name in trained if is_spared[name] is spared] for spared in (False, True)]
        if [len(names) for names in listed] != [len(group["params"]) for group in groups]:
            continue
        name_at = dict(zip([*groups[0]["params"], *groups[1]["params"]], listed[0] + listed[1], strict=True))
        states = ((optimizer["state"].get(position, {}), trained[name].shape) for position, name in name_at.items())
        if all(getattr(state.get("exp_avg"), "shape", shape) == shape for state, shape in states):
            for group, names in zip(groups, listed, strict=True):
                group["param_names"] = names
            return
