"""Builds the model, on as few ranks as it must be whole on, and gives each rank its part."""

from __future__ import annotations

import copy
import functools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import rng
from ..builder import MODELS
from ..builder.arguments import check_arguments
from ..builder.build import build
from ..checkpoint.state.missing_weights import MissingWeights, tensors_of
from ..checkpoint.state.optimizers import follow_parameters
from ..config.loading import LoadedConfig
from ..distributed import fsdp
from ..distributed.parallel import Parallel, parallelize, scatter, share_buffers, share_parameters
from ..distributed.world import World
from ..errors import ConfigError, first_few, suggest
from ..training import precision
from ..wrappers import class_of, named_modules, named_parameters, unwrap
from . import global_batch
from .empty_model import beyond_memory, build_empty, give_memory
from .optimizers import Pairs
from .outline import NO_VALUES, buffer_marks, outline_of, without_values


@dataclass
class ModelSetup:
    """From the config's or the user's model to one that is on its device. Every method is a collective."""

    config: LoadedConfig
    device: torch.device
    world: World
    logger: logging.Logger
    _is_deferred: bool = field(default=False, init=False)
    _drawn: list[str] = field(default_factory=list, init=False)  # The buffers that only a whole build gets right.

    def __post_init__(self) -> None:
        train, place = self.config.settings.train, self.config.place / "train" / "parallel"
        self._settings, self._shards = train.parallel, self.world.size > 1 and train.parallel.type == "fsdp"
        replicas, narrow = train.parallel.replicas, train.parallel.param_dtype
        if replicas > 1 and train.parallel.type != "fsdp":
            raise (place / "replicas").error("under DDP every rank is a replica. Take this out, or set `type: fsdp`.")
        if self._shards and self.world.size % replicas:
            fitting = [str(each) for each in range(1, self.world.size + 1) if not self.world.size % each]
            raise (place / "replicas").error(
                f"{replicas} does not divide the {self.world.size} ranks. These do: {first_few(fitting, 12)}."
            )
        if narrow is not None and narrow != train.precision:
            raise (place / "param_dtype").error(
                f"it is {narrow}, and train.precision is {train.precision}. Choose one."
            )

    # Building

    def build(self, given: Any) -> nn.Module:
        """Where it has no values yet, its parameters are on the meta device."""
        if given is not None:
            passed = _checked(given)
            if any(each.is_meta for each in passed.parameters()) and (lost := without_values(outline_of(passed))):
                raise ConfigError(
                    f"{first_few(lost)} came on the meta device, and is a plain attribute, which no checkpoint has. "
                    "Make it a buffer, or let the config build the model."
                )
            return passed
        if self.config.settings.model is None:
            raise self.config.place.error("there is no model. Set `model` in the config, or pass one.")
        self._streams = rng.capture()
        if self._settings.build == "deferred":
            model, cause = self._deferred()
            if (cause := next(filter(None, self.world.gather(cause)), None)) is None and model is not None:
                self._is_deferred = True
                return model
            self.logger.warning(f"train.parallel.build: the model can't be deferred, and is built now: {cause}.")
        return self._once() if self._shards else self._whole()

    def _whole(self) -> nn.Module:
        rng.restore(self._streams)
        return self._construct()

    def _construct(self) -> nn.Module:
        return _checked(build(self.config.settings.model, MODELS, self.config.place / "model"))

    def _empty(self) -> tuple[nn.Module | None, str | None]:
        """The model, or why there is none. A constructor that fails anyway does so again in a whole build."""
        try:
            return build_empty(self._construct), None
        except Exception as error:
            first_line = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
            return None, f"its constructor needs real weights ({first_line})"

    def _once(self) -> nn.Module:
        """Whole on rank 0, and on another only if it would else be another model there."""
        rng.restore(self._streams)
        model, cause = (self._construct(), None) if self.world.is_main else self._empty()
        own = {} if model is None else outline_of(model)
        outline, streams = self.world.broadcast(own), self.world.broadcast(rng.capture())
        cause = cause or _difference(outline, own)
        if causes := list(filter(None, self.world.gather(cause))):
            self.logger.warning(f"{len(causes)} more rank(s) build the whole model: {causes[0]}.")
        if model is None or cause:
            model = self._whole()
        rng.restore({**streams, "cuda": []})
        return model

    def _deferred(self) -> tuple[nn.Module | None, str | None]:
        """No whole build may ever come to compare with. So what depends on the random stream is found by another."""
        model, cause = self._empty()
        twin = model
        if model is not None and not torch.equal(torch.get_rng_state(), self._streams["cpu"]):
            with rng.preserved():
                rng.restore(self._streams)
                torch.default_generator.manual_seed(rng.derive(self.config.settings.seed, "twin"))
                twin, cause = self._empty()
        if model is None or twin is None:
            return None, cause
        ours, theirs = buffer_marks(model), buffer_marks(twin)
        self._drawn = [name for name, mark in ours.items() if mark == NO_VALUES or mark != theirs.get(name)]
        outline = outline_of(model)
        unsaved = [name for name in self._drawn if name not in model.state_dict()]
        unsaved += without_values(outline)
        if special := beyond_memory(model):
            return model, f"{first_few(special)} has a hook, a class of its own or another parameter's memory"
        return model, _comes_from_weights(unsaved) if unsaved else _difference(outline, outline_of(twin))

    # Placing

    def recomputed(self, model: nn.Module) -> list[nn.Module]:
        """The layers of `activation_checkpointing`, none of them inside another."""
        train, model = self.config.settings.train, unwrap(model)
        if not (wanted := train.activation_checkpointing):
            return []
        key = "train.activation_checkpointing"
        layers = fsdp.blocks(model, train.parallel.wrap) if wanted is True else fsdp.of_classes(model, wanted, key)
        if not layers:
            raise ConfigError(f"{key}: the model has no repeated layers. Name the classes to compute again in a list.")
        inner = {each for layer in layers for each in layer.modules() if each is not layer}
        if any(isinstance(each, torch.jit.ScriptModule) for each in [*layers, *inner]):
            raise ConfigError(f"{key}: a layer with TorchScript in it can't be computed again. Name other classes.")
        return [layer for layer in layers if layer not in inner]

    def place(self, model: nn.Module, given: Pairs, custom_step: bool) -> tuple[Parallel, MissingWeights]:
        config, train, world = self.config, self.config.settings.train, self.world
        if is_global := train.dataloader.global_batch_size is not None:
            global_batch.check_model(model, config)
        _restore_unsaved_buffers(model)
        missing = [name for name, tensor in tensors_of(model).items() if tensor.is_meta]
        missing = world.broadcast(missing + (self._drawn if self._is_deferred else []))
        optimizers = [optimizer for optimizer, _ in given.values() if optimizer is not None]
        if fsdp.is_sharded_model(model):
            self._take_sharded(model, bool(missing))
        elif self._shards:
            self._shard(model, optimizers, set(missing))
        else:
            self._replicate(model, optimizers)
        blanks = MissingWeights(model, world, missing, self._build_late if self._is_deferred else None)
        parallel = parallelize(model, world, self._compiler(), custom_step, is_global)
        if is_global:
            parallel.seams = global_batch.seams_of(model, config)
            parallel.share_buffers()
        return parallel, blanks

    def _build_late(self) -> nn.Module:
        with precision.threads(precision.thread_count(self.config.settings.train, self.device)):
            return self._whole()

    def _take_sharded(self, model: nn.Module, is_empty: bool) -> None:
        fsdp.check_is_data_parallel(model, self.world.size)
        if self._settings.replicas > 1 or self._settings.param_dtype is not None:
            raise (self.config.place / "train" / "parallel").error(
                "the model is sharded already, so `replicas` and `param_dtype` can't apply. Pass the plain model, "
                "which may be on the meta device."
            )
        if is_empty:
            buffers = {name: each for name, each in model.named_buffers(remove_duplicate=False) if not each.is_meta}
            model.to_empty(device=self.device)
            for name, buffer in buffers.items():
                model.get_buffer(name).data = buffer.to(self.device)

    def _shard(self, model: nn.Module, optimizers: list[Any], missing: set[str]) -> None:
        before, settings = named_parameters(model), self._settings
        whole = {name: each.detach() for name, each in before.items()} if self.world.is_main else {}
        before = before if optimizers else {}  # Else each layer's whole weights can go as soon as it is sharded.
        mesh, narrow = (
            self.world.mesh(self.device, settings.replicas),
            precision.param_dtype(self.config.settings.train),
        )
        if self.device.type == "cpu":
            fsdp.release_freed_memory()
        fsdp.shard(unwrap(model), settings.wrap, mesh, narrow, functools.partial(give_memory, device=self.device))
        fsdp.repoint(optimizers, before, parameters := named_parameters(model))
        for name in (name for name in parameters if name not in missing):
            scatter(parameters[name], whole.pop(name, None), self.world)
        share_buffers(model.modules())

    def _replicate(self, model: nn.Module, optimizers: list[Any]) -> None:
        before = named_parameters(model)
        is_elsewhere = any(parameter.device != self.device for parameter in before.values())
        if any(tensor.is_meta for tensor in tensors_of(model).values()):
            give_memory(model, self.device)
            fsdp.repoint(optimizers, before, named_parameters(model))
        model.to(self.device)
        for optimizer in optimizers if is_elsewhere else ():
            follow_parameters(optimizer, named_parameters(model))
        if self.world.size > 1:
            share_parameters(model)

    def _compiler(self) -> Callable[[Any], Any]:
        wanted, place = self.config.settings.train.compile, self.config.place / "train" / "compile"
        options = wanted if isinstance(wanted, dict) else {}
        check_arguments(torch.compile, options, ["model"], place)
        backend = options.get("backend")
        if isinstance(backend, str) and backend not in (known := torch.compiler.list_backends(())):
            raise place.error(f"there is no backend {backend!r}.{suggest(backend, known)}")
        return (lambda module: module) if wanted is False else functools.partial(torch.compile, **options)


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module, found a {type(model).__name__}.")
    if not model.training:
        model.train()
    return model


def _difference(expected: dict[str, Any], found: dict[str, Any]) -> str | None:
    differing = [name or "its class" for name in expected | found if expected.get(name) != found.get(name)]
    return _comes_from_weights(differing) if differing else None


def _comes_from_weights(names: list[str]) -> str:
    return f"{first_few(names)} comes from its weights or from random numbers, and is in no state dict"


def _restore_unsaved_buffers(model: nn.Module) -> None:
    """No checkpoint has these, such as a rotary embedding's. A transformers model can be built again for them."""
    library = sys.modules.get("transformers.modeling_utils")
    for _, module in named_modules(model):
        lost = [name for name, each in module.named_buffers(remove_duplicate=False) if each.is_meta]
        if lost and library is not None and isinstance(module, library.PreTrainedModel):
            with rng.preserved(), torch.device("cpu"):
                twin = build_empty(functools.partial(class_of(module), copy.deepcopy(module.config)))
            saved = twin.state_dict()
            for name, buffer in twin.named_buffers(remove_duplicate=False):
                if name in lost and name not in saved:
                    path, _, leaf = name.rpartition(".")
                    module.get_submodule(path)._buffers[leaf] = buffer
