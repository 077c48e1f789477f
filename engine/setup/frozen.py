"""Builds and places a run's frozen models, such as a teacher or a reference."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import libraries, rng
from ..checkpoint.format import shards
from ..checkpoint.loading import Reader
from ..checkpoint.state import weights
from ..checkpoint.state.frozen_base import check_base, fingerprint
from ..config.paths import ConfigPath
from ..errors import CheckpointError, ConfigError, first_few
from ..model.building import ModelBuilder
from ..model.modules import FrozenModel, place_model
from ..model.widening import follow_precision
from ..plan import RunPlan
from ..storage.location import Location
from ..wrappers import class_of
from .components import build_processor


def check_passed(passed: Any) -> None:
    """Refuse a `frozen_models` argument that is not modules by name."""
    is_mapping = isinstance(passed, Mapping)
    if passed is not None and not (is_mapping and all(isinstance(each, nn.Module) for each in passed.values())):
        raise ConfigError("frozen_models must be a mapping of names to modules, such as {'teacher': teacher}.")


def build_frozen(
    plan: RunPlan, passed: Mapping[str, nn.Module], trained: nn.Module, logger: logging.Logger
) -> dict[str, FrozenModel]:
    """Those that were passed, and the config's others. None draws from the run's random streams. A collective."""
    specs = plan.config.settings.frozen_models
    frozen = {}
    for name in sorted({*specs, *passed}):
        place = plan.place / "frozen_models" / name
        spec = {} if name in passed else dict(specs[name])
        source = spec.pop("load_from", None)
        with rng.preserved(rng.derive(plan.seed, "frozen", name)):
            builder = ModelBuilder(plan, spec, place, logger)
            model = builder.build(passed.get(name), may_defer=False)
            frozen[name] = _placed(model, builder.missing_in(model), source, trained, plan, place)
    return frozen


def _placed(
    model: nn.Module, missing: list[str], source: Any, trained: nn.Module, plan: RunPlan, place: ConfigPath
) -> FrozenModel:
    """Freeze a model, put it on the device or shard it, load `source` into it, and take its fingerprint.

    `missing` are its tensors that have no values yet.
    """
    if not set(trained.parameters()).isdisjoint(model.parameters()):
        raise place.error("it shares parameters with the model that is trained. Pass a copy.deepcopy of it.")
    if libraries.have_other_tokens(trained, model):
        raise place.error(
            "its tokenizer gives other ids than that of the model that is trained, so it can't read the same batches. "
            "Choose a model of the same family. If you tokenize for it yourself, build it with transformers' class."
        )
    if missing and source is None:
        raise place.error(f"{first_few(missing)} is on the meta device, and has no values.")
    model.requires_grad_(False)
    follow_precision(model, plan)
    placement = place_model(model, _plan_for(model, plan), set(missing))
    model.eval()  # Only now, since transformers then chooses kernels for the model's device.
    if source is not None:
        _load(model, source, plan, place / "load_from")
    state = weights.state_of(model)
    names = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
    lazy = [name for name in names if nn.parameter.is_lazy(state[name])]
    if lazy:
        raise place.error(f"{first_few(lazy)} is lazy, and has no values yet.")
    # Widening changes no value, so a run with another precision has the same model.
    mark = fingerprint(state, names, dict.fromkeys(names, torch.float32))
    return FrozenModel(model, placement.compile(model), placement, mark)


def _plan_for(model: nn.Module, plan: RunPlan) -> RunPlan:
    """No layer is computed again. `wrap` names the trained model's classes, which this one need not have."""
    classes = {class_of(each).__name__ for each in model.modules() if each is not model}
    wrap = [name for name in plan.train.parallel.wrap or () if name in classes]
    parallel = plan.train.parallel.model_copy(update={"wrap": wrap or None})
    return replace(plan, train=plan.train.model_copy(update={"parallel": parallel, "activation_checkpointing": False}))


def _load(model: nn.Module, source: Any, plan: RunPlan, place: ConfigPath) -> None:
    """Give the model the weights of a checkpoint, which must have them all."""
    if not isinstance(source, str):
        raise place.error(f"expected the path of a checkpoint, found {source!r}.")
    reader = Reader(build_processor(plan.config), plan.world, shards.share_of(model.parameters()))
    try:
        loaded = reader.read_named(Location.parse(source), load_all_state=False)
        loaded.fit_to(model)
        live, saved, meta = weights.state_of(model), loaded.snapshot.model, loaded.snapshot.meta
        left_out = check_base(live, saved, meta["base"], source) if meta.get("base") else meta.get("left_out", ())
    except CheckpointError as error:
        raise place.error(str(error)) from None
    fit = weights.compare(live, saved, {*left_out, *libraries.never_saved(model)}, weights.resizable_buffers(model))
    spare = {*meta.get("spare", ()), *weights.buffer_names(model)}
    fit.unexpected = [key for key in fit.unexpected if key not in spare]
    if fit.table():
        raise place.error(f"{source} does not fit this model:\n{fit.table()}")
    weights.load(model, saved)
