"""Builds the config's model, whole on as few ranks as it can be.

A large model does not fit on every rank. So under FSDP only rank 0 builds it whole, and with `build: deferred` none
does. The others build it empty, which is only right if that gives the same model. Where it doesn't, they build it
whole after all.
"""

from __future__ import annotations

import logging
from typing import Any, NoReturn

import torch
from torch import nn

from .. import libraries, rng
from ..builder import MODELS
from ..builder.build import build
from ..config.paths import ConfigPath
from ..distributed import fsdp
from ..errors import ConfigError, first_few
from ..plan import RunPlan
from ..torch_private import DEALING_COLLECTIVES, around_kernels
from . import precision
from .deferred import beyond_memory, build_empty, tensors_of
from .signature import NO_VALUES, buffer_marks, signature_of, without_values

_SHARDS = "its constructor shards it"


class ModelBuilder:
    """Makes a model from the user's, or from the `spec` at `place`. Every build starts from the same random streams.

    Attributes:
        is_deferred: Whether no rank has the weights. `build_whole` then makes those that no checkpoint gives.
    """

    def __init__(self, plan: RunPlan, spec: Any, place: ConfigPath, logger: logging.Logger) -> None:
        self.is_deferred = False
        self._plan = plan
        self._spec = spec
        self._place = place
        self._logger = logger
        self._streams = rng.capture()
        self._drawn: list[str] = []  # The buffers of a deferred model that only a whole build gets right.

    def build(self, given: Any, *, may_defer: bool) -> nn.Module:
        """The model that was passed, or else the config's. Weights without values are on the meta device.

        A collective.
        """
        plan = self._plan
        if given is not None:
            return _checked_for_values(self._checked(given))
        if self._spec is None:
            raise plan.place.error("there is no model. Set `model` in the config, or pass one.")
        if may_defer and plan.train.parallel.build == "deferred":
            model, own_cause = self._build_deferred()
            cause = next(filter(None, plan.world.gather(own_cause)), None)
            if model is not None and cause is None:
                self.is_deferred = True
                return model
            self._logger.info(f"train.parallel.build: the model can't be deferred, and is built now: {cause}.")
        is_sharded = plan.world.size > 1 and plan.train.parallel.type == "fsdp"
        return self._build_on_first_rank() if is_sharded else self.build_whole()

    def missing_in(self, model: nn.Module) -> list[str]:
        """The names of the tensors that rank 0 has no values for. A collective."""
        libraries.restore_unsaved_buffers(model, build_empty)
        names = [name for name, tensor in tensors_of(model).items() if tensor.is_meta]
        return self._plan.world.broadcast(names + self._drawn if self.is_deferred else names)

    def build_whole(self) -> nn.Module:
        """The config's model, as one process would build it."""
        rng.restore(self._streams)
        with precision.threads(self._plan):
            return self._construct()

    def _construct(self) -> nn.Module:
        return self._checked(build(self._spec, MODELS, self._place))

    def _build_empty(self) -> tuple[nn.Module | None, str | None]:
        """The model, or why there is none. A constructor that fails anyway does so again in a whole build."""
        try:
            model = build_empty(self._construct)
        except Exception as error:
            first_line = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
            return None, f"its constructor needs real weights ({first_line})"
        return (None, _SHARDS) if fsdp.is_sharded_model(model) else (model, None)

    def _build_on_first_rank(self) -> nn.Module:
        """Whole on rank 0, and on another rank only if an empty build has another signature than a whole one."""
        world = self._plan.world
        rng.restore(self._streams)
        model, cause = self._build_unaided()
        if world.any(cause == _SHARDS):
            self._logger.info(f"Every rank builds the whole model: {_SHARDS}.")
            return self.build_whole()
        own = {} if model is None else signature_of(model)
        expected = world.broadcast(own)
        streams = world.broadcast(rng.capture())
        difference = None if cause else _difference(expected, own)
        # A number may differ only because the processes do, as the `hash` of a text does. Within one it does not.
        if world.any(difference is not None) and world.on_main(lambda: self._is_same_when_empty(expected)):
            difference = None
        cause = cause or difference
        causes = list(filter(None, world.gather(cause)))
        if causes:
            self._logger.info(f"{len(causes)} more rank(s) build the whole model: {causes[0]}.")
        if model is None or cause:
            model = self.build_whole()
        rng.restore({**streams, "cuda": []})
        return model

    def _build_unaided(self) -> tuple[nn.Module | None, str | None]:
        """The model, whole on rank 0 and empty elsewhere, or why there is none.

        A constructor that deals out its tensors is stopped there, since an empty build would not join that collective.
        """
        has_tried = False

        def stop() -> NoReturn:
            nonlocal has_tried
            has_tried = True
            raise RuntimeError(_SHARDS)

        try:
            with around_kernels(DEALING_COLLECTIVES, "CPU", stop), around_kernels(DEALING_COLLECTIVES, "CUDA", stop):
                model, cause = (self._construct(), None) if self._plan.world.is_main else self._build_empty()
        except Exception:
            if not has_tried:
                raise
        return (None, _SHARDS) if has_tried else (model, cause)

    def _is_same_when_empty(self, whole: dict[str, Any]) -> bool:
        """Whether an empty build in this process has the signature `whole`."""
        with rng.preserved():
            rng.restore(self._streams)
            model, _ = self._build_empty()
        return model is not None and signature_of(model) == whole

    def _build_deferred(self) -> tuple[nn.Module | None, str | None]:
        """An empty model, and why it can't be used if it can't.

        No whole build may ever come to compare it with. So what depends on the random stream is found by a second
        empty build, under another seed.
        """
        model, cause = self._build_empty()
        twin = model
        if model is not None and not torch.equal(torch.get_rng_state(), self._streams["cpu"]):
            with rng.preserved():
                rng.restore(self._streams)
                torch.default_generator.manual_seed(rng.derive(self._plan.seed, "twin"))
                twin, cause = self._build_empty()
        if model is None or twin is None:
            return None, cause
        twins_marks = buffer_marks(twin)
        marks = buffer_marks(model).items()
        self._drawn = [name for name, mark in marks if mark == NO_VALUES or mark != twins_marks.get(name)]
        special = beyond_memory(model)
        if special:
            return model, f"{first_few(special)} has a hook, a class of its own or another parameter's memory"
        signature = signature_of(model)
        unsaved = [name for name in self._drawn if name not in model.state_dict()] + without_values(signature)
        return model, _comes_from_weights(unsaved) if unsaved else _difference(signature, signature_of(twin))

    def _checked(self, model: Any) -> nn.Module:
        """Refuse what is no module, and put one that arrives in eval mode in train mode."""
        if not isinstance(model, nn.Module):
            raise ConfigError(f"The model must be a torch.nn.Module, found a {type(model).__name__}.")
        if not model.training and not self._plan.keeps_modes:
            pretrained = libraries.left_in_eval_mode(model)
            model.train()
            for module in pretrained.values():  # `ModelModes` decides on these, by whether they are trained.
                module.eval()
        return model


def _checked_for_values(model: nn.Module) -> nn.Module:
    """Refuse a model from the meta device that has a tensor which no checkpoint could fill."""
    lost = without_values(signature_of(model)) if any(each.is_meta for each in model.parameters()) else []
    if lost:
        raise ConfigError(
            f"{first_few(lost)} came on the meta device, and is a plain attribute, which no checkpoint has. "
            "Make it a buffer, or let the config build the model."
        )
    return model


def _difference(expected: dict[str, Any], found: dict[str, Any]) -> str | None:
    differing = [name or "its class" for name in expected | found if expected.get(name) != found.get(name)]
    return _comes_from_weights(differing) if differing else None


def _comes_from_weights(names: list[str]) -> str:
    return f"{first_few(names)} comes from its weights or from random numbers, and is in no state dict"
