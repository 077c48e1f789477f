"""Models whose weights come later: built on the meta device, given memory, and filled at the start of a run.

Only the parameters go to the meta device, so buffers and whatever else the constructor makes are real.
"""

from __future__ import annotations

import gc
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from .. import rng
from ..distributed.tensors import scatter
from ..distributed.world import World
from ..errors import ConfigError, first_few
from ..torch_private import has_gradient_hooks, own_buffers, own_parameters, write_count
from ..wrappers import is_sharded, local, named_modules

# Any arithmetic turns such a NaN into a quiet one. So it shows a change through `.data`, which torch does not count.
_SIGNALLING_NANS = {
    torch.float64: (torch.int64, 0x7FF0000000000001),
    torch.float32: (torch.int32, 0x7F800001),
    torch.bfloat16: (torch.int16, 0x7F81),
    torch.float16: (torch.int16, 0x7C01),
}


class _Empty(nn.Parameter):
    """A parameter on the meta device, while the constructor runs. That may choose kernels or make buffers by it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return super().__torch_function__(function, types, arguments, options or {})  # type: ignore[no-untyped-call]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """torch's own functions hear the truth, or those that are written in Python would compute on the CPU."""
        return torch.device("cpu" if torch.overrides.has_torch_function((self,)) else "meta")

    def detach(self) -> Any:
        """`nn.Parameter(weight)` insists on the same class."""
        return _Empty(self.data, requires_grad=False)

    def to(self, *arguments: Any, **options: Any) -> Any:
        return self.data.to(torch.empty(0, dtype=self.dtype).to(*arguments, **options).dtype)


def build_empty(build: Callable[[], nn.Module]) -> nn.Module:
    """Call `build`, with each parameter moved to the meta device as soon as a module registers it.

    Raises RuntimeError if the constructor keeps one of the real parameters elsewhere, since that would stay apart from
    the model.
    """
    twins: Any = WeakIdKeyDictionary()
    made: Any = WeakIdKeyDictionary()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta or has_gradient_hooks(parameter):
            return None
        if parameter not in twins:
            twin = twins[parameter] = _twin_of(parameter, torch.device("meta"))
            twin.__class__, made[twin] = _Empty, None
        return twins[parameter]

    with register_module_parameter_registration_hook(on_meta), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*meta")  # Of a constructor that loads weights.
        model = build()
    for parameter in [*made, *model.parameters()]:  # A copy of a layer has its own.
        if type(parameter) is _Empty:
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
    if twins:
        gc.collect()
    if twins:
        raise RuntimeError("it keeps a parameter outside its module too")
    return model


def beyond_memory(model: nn.Module) -> list[str]:
    """The parameters that have more than `give_memory` hands on: values, hooks, or another's memory."""
    parameters = {name: each for name, each in model.named_parameters() if not nn.parameter.is_lazy(each)}
    storages = {name: each.untyped_storage() for name, each in parameters.items() if each.is_meta}
    users = Counter(map(id, storages.values()))
    return [name for name, each in parameters.items() if users[id(storages.get(name))] != 1 or has_gradient_hooks(each)]


def give_memory(model: nn.Module, device: torch.device) -> None:
    """Give each tensor on the meta device memory on `device`. It has no values yet, and tied ones stay tied."""
    twins: dict[torch.Tensor, Any] = {}
    for module in model.modules():
        for tensors in (own_parameters(module), own_buffers(module)):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.is_meta and not is_sharded(tensor):
                    if tensor not in twins:
                        twins[tensor] = _twin_of(tensor, device)
                    tensors[name] = twins[tensor]


def _twin_of(tensor: torch.Tensor, device: torch.device) -> Any:
    twin = torch.empty_like(tensor, device=device)
    twin = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    vars(twin).update(vars(tensor))
    return twin


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, a tied one under each of its names."""
    return {
        prefix + name: tensor
        for prefix, module in named_modules(model)
        for name, tensor in [*own_parameters(module).items(), *own_buffers(module).items()]
        if tensor is not None
    }


def _make_blank(tensor: torch.Tensor) -> None:
    if tensor.dtype in _SIGNALLING_NANS:
        kind, bits = _SIGNALLING_NANS[tensor.dtype]
        tensor.view(kind).fill_(bits)
    else:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


def _is_blank(tensor: torch.Tensor) -> bool:
    """Whether nothing has been written to it since `_make_blank`."""
    if tensor.dtype not in _SIGNALLING_NANS:
        return bool(tensor.isnan().all())
    kind, bits = _SIGNALLING_NANS[tensor.dtype]
    return bool((tensor.detach().view(kind) == bits).all())


class MissingWeights:
    """The tensors of a model that have memory but no values yet: after `build: deferred`, or from the meta device.

    Until they are filled they hold NaN, so that no result can come of them in silence. A checkpoint fills most. `build`
    makes the whole model on rank 0, for those that no checkpoint has.
    """

    def __init__(
        self, model: nn.Module, world: World, names: Iterable[str] = (), build: Callable[[], nn.Module] | None = None
    ) -> None:
        self._model = model
        self._world = world
        self._build = build
        self._names = set(names)
        self.streams: dict[str, Any] = {}  # As `build` has left them.
        waiting = self._waiting(())
        for tensor in waiting.values():
            _make_blank(local(tensor).detach())
        parameters = ((name, each) for name, each in waiting.items() if isinstance(each, nn.Parameter))
        self._versions = {name: write_count(each) for name, each in parameters if each.is_floating_point()}

    @property
    def can_be_built(self) -> bool:
        return self._build is not None

    def _waiting(self, covered: Collection[str]) -> dict[str, torch.Tensor]:
        """The tensors that lack values, apart from those that `covered` names under any of their names."""
        tensors = tensors_of(self._model) if self._names else {}
        filled = {tensors[name] for name in covered if name in tensors}
        return {name: tensor for name, tensor in tensors.items() if name in self._names and tensor not in filled}

    def note_loaded(self, keys: Collection[str]) -> None:
        """A checkpoint has given values to `keys`."""
        self._names = set(self._waiting(keys))

    def fill(self, but: Collection[str] = ()) -> bool:
        """Give values to all that still lack them, and return whether any did. A collective."""
        waiting = self._waiting(but)
        if not waiting:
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
            write_count(each) != self._versions[name] or not _is_blank(local(each)) for name, each in watched.items()
        ]
        written = list(itertools.compress(watched, self._world.any_each(flags) if flags else ()))
        if written:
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
        """Build the whole model on rank 0, and return its tensors. Other ranks get only the random streams."""
        whole: dict[str, torch.Tensor] = {}

        def build() -> dict[str, Any]:
            assert self._build is not None
            with rng.preserved():
                whole.update({name: tensor.detach() for name, tensor in tensors_of(self._build()).items()})
                return rng.capture() | {"cuda": []}

        self.streams = self._world.on_main(build)
        return whole
