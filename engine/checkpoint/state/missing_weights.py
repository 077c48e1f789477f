"""The tensors of a model that have memory but no values yet: after `build: deferred`, or from the meta device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from ... import rng
from ...distributed.parallel import scatter
from ...distributed.world import World
from ...errors import ConfigError, first_few
from ...wrappers import local, named_modules


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, a tied one under each of its names."""
    return {
        prefix + name: tensor
        for prefix, module in named_modules(model)
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]
        if tensor is not None
    }


class MissingWeights:
    """Owns their names. Until they are filled they hold NaN, so no result can come of them in silence.

    `build` makes the whole model, for those that no checkpoint has.
    """

    def __init__(
        self, model: nn.Module, world: World, names: Iterable[str] = (), build: Callable[[], nn.Module] | None = None
    ) -> None:
        self._model, self._world, self._build = model, world, build
        self._names = set(names)
        self.streams: dict[str, Any] = {}  # As `build` has left them.
        waiting = self._waiting(())
        for tensor in waiting.values():
            local(tensor).detach().fill_(torch.nan if tensor.is_floating_point() else 0)
        parameters = ((name, each) for name, each in waiting.items() if isinstance(each, nn.Parameter))
        self._versions = {name: each._version for name, each in parameters if each.is_floating_point()}

    @property
    def can_be_built(self) -> bool:
        return self._build is not None

    def _waiting(self, covered: Collection[str]) -> dict[str, torch.Tensor]:
        tensors = tensors_of(self._model) if self._names else {}
        filled = {tensors[name] for name in covered if name in tensors}
        return {name: tensor for name, tensor in tensors.items() if name in self._names and tensor not in filled}

    def note_loaded(self, keys: Collection[str]) -> None:
        self._names = set(self._waiting(keys))

    def fill(self, but: Collection[str] = ()) -> bool:
        """Give values to all that still lack them, and return whether any did. A collective."""
        if not (waiting := self._waiting(but)):
            return False
        # A hook may have initialised some, and a model may have other keys than names.
        flags = [not each.is_floating_point() or bool(local(each).isnan().any()) for each in waiting.values()]
        first_names = {tensor: name for name, tensor in reversed(waiting.items())}
        blank = [
            name
            for (name, tensor), is_blank in zip(waiting.items(), self._world.any_each(flags), strict=True)
            if is_blank and first_names[tensor] == name
        ]
        if blank and self._build is None:
            raise ConfigError(
                f"{first_few(blank)} came on the meta device, and no checkpoint has given values to that. Set "
                "train.load_from to a file that has them, or let the config build the model, with "
                "`train.parallel.build: deferred`."
            )
        watched = {name: waiting[name] for name in blank if name in self._versions}
        flags = [
            each._version != self._versions[name] or not local(each).isnan().all() for name, each in watched.items()
        ]
        if written := list(itertools.compress(watched, self._world.any_each(flags) if flags else ())):
            raise ConfigError(
                f"{first_few(written)} was changed before it had values, which a deferred model gets in before_run. "
                "Make that change in the model's constructor, or set `train.parallel.build: eager`."
            )
        if blank:
            whole = self._whole()
            for name in blank:
                scatter(waiting[name], whole.pop(name, None), self._world)
        self._names -= waiting.keys()
        return True

    def _whole(self) -> dict[str, torch.Tensor]:
        """On rank 0. The other ranks get nothing but the streams."""
        whole: dict[str, torch.Tensor] = {}

        def build() -> dict[str, Any]:
            assert self._build is not None
            with rng.preserved():
                whole.update({name: tensor.detach() for name, tensor in tensors_of(self._build()).items()})
                return rng.capture() | {"cuda": []}

        self.streams = self._world.on_main(build)
        return whole
