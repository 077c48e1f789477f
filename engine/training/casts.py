"""`parallel.param_dtype`: layers compute with narrow copies of their weights, alike with and without FSDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..distributed.fsdp import keeps_its_type
from ..errors import ConfigError, first_few
from ..wrappers import class_of
from .writes import marks_of

_Slot = tuple[nn.Module, str, nn.Parameter]


class Casts:
    """Owns the copies. FSDP makes its own as it gathers, so there this only casts the layers' inputs.

    The outermost module that is called swaps in the copies for all below it, since a parent may read a child's weights.
    """

    def __init__(self, dtype: torch.dtype, swaps: bool) -> None:
        self._dtype, self._swaps = dtype, swaps
        self._holder: nn.Module | None = None
        self._swapped: list[_Slot] = []
        self._copies: dict[nn.Parameter, torch.Tensor] = {}  # Those whose gradients have yet to come.
        self._in_place: dict[str, torch.Tensor] = {}  # By name.
        self._marks: list[Any] = []
        self._has_trained = False  # The first pass that trains is looked at closely.

    def __reduce__(self) -> Any:
        """A copy of the model has the hooks too."""
        return Casts, (self._dtype, self._swaps)

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._copies.clear)
            for module in model.modules():
                if isinstance(module, torch.jit.ScriptModule) or next(module.parameters(), None) is None:
                    continue
                if _needs_narrow_inputs(module):
                    stack.enter_context(module.register_forward_pre_hook(self._cast_inputs, with_kwargs=True))
                if self._swaps:
                    stack.enter_context(module.register_forward_pre_hook(self.enter, prepend=True))
                    stack.enter_context(module.register_forward_hook(self.leave, always_call=True))
            yield

    def _cast_inputs(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Attention asks whether its query is its key, so one tensor stays one."""
        done: list[tuple[torch.Tensor, torch.Tensor]] = []

        def cast(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(cast, value))
            if not isinstance(value, torch.Tensor) or value.dtype is not torch.float32:
                return value
            for wide, narrow in done:
                if wide is value:
                    return narrow
            done.append((value, value.to(self._dtype)))
            return done[-1][1]

        return cast(arguments), {key: cast(value) for key, value in keywords.items()}

    def enter(self, module: nn.Module, *_: Any) -> None:
        if self._swaps and self._holder is None:
            torch.compiler.disable(self._swap_in)(module)

    def leave(self, module: nn.Module, *_: Any) -> None:
        if self._holder is module:
            torch.compiler.disable(self._swap_out)()

    def _swap_in(self, holder: nn.Module) -> None:
        self._holder, copies = holder, dict[nn.Parameter, Any]()
        for prefix, module in holder.named_modules():
            for name, parameter in {} if keeps_its_type(module) else _own_parameters(module).items():
                if type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.dtype != self._dtype:
                    if parameter not in copies:
                        copies[parameter] = self._in_place[f"{prefix}.{name}".lstrip(".")] = self._copy_of(parameter)
                    self._swapped.append((module, name, parameter))
                    module._parameters[name] = copies[parameter]
        self._marks = marks_of(self._in_place.values(), by_content=not self._has_trained)

    def _swap_out(self) -> None:
        for module, name, parameter in self._swapped:
            module._parameters[name] = parameter
        copies, self._holder, self._swapped, self._in_place = self._in_place, None, [], {}
        marks = marks_of(copies.values(), by_content=not self._has_trained)
        self._has_trained |= torch.is_grad_enabled()
        if written := [name for name, old, new in zip(copies, self._marks, marks, strict=True) if old != new]:
            raise ConfigError(
                f"train.parallel.param_dtype: the forward pass changes {first_few(written)}, of which it has only a "
                "copy. Make that change in a hook, keep the values in a buffer, or use train.precision alone."
            )

    def _copy_of(self, parameter: nn.Parameter) -> torch.Tensor:
        """Calls share a copy until its gradient comes, as under FSDP, so their gradients are added in its type."""
        if not (parameter.requires_grad and torch.is_grad_enabled()):
            return parameter.to(self._dtype)
        if (copy := self._copies.get(parameter)) is not None and copy.shape == parameter.shape:
            copy.data.copy_(parameter.detach())
            return copy
        copy = self._copies[parameter] = parameter.to(self._dtype)
        copy.register_hook(partial(self._forget, parameter))
        return copy

    def _forget(self, parameter: nn.Parameter, gradient: torch.Tensor) -> None:
        self._copies.pop(parameter, None)


def _own_parameters(module: nn.Module) -> dict[str, Any]:
    return dict(module._parameters.items())  # TorchScript's are no dict.


def _needs_narrow_inputs(module: nn.Module) -> bool:
    """torch's layers with weights refuse mixed types. Any other may be handed targets, and gets them whole."""
    if keeps_its_type(module) or all(each is None for each in _own_parameters(module).values()):
        return False
    return str(class_of(module).forward.__module__).startswith("torch.nn.")
