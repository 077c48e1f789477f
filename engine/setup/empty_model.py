"""Builds a model without its weights, and gives it memory later.

Only the parameters go to the meta device, so buffers and whatever else the constructor makes are real.
"""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..wrappers import is_sharded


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
    twins: Any = WeakIdKeyDictionary()
    made: Any = WeakIdKeyDictionary()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta or _has_hooks(parameter):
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
    return [name for name, each in parameters.items() if users[id(storages.get(name))] != 1 or _has_hooks(each)]


def _has_hooks(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def give_memory(model: nn.Module, device: torch.device) -> None:
    """To the tensors on the meta device. They have no values yet, and those that were tied still are."""
    twins: dict[torch.Tensor, Any] = {}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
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
