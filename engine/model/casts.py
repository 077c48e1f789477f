"""`parallel.param_dtype`: layers compute with narrow copies of their weights, alike with and without FSDP."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..distributed.fsdp import keeps_its_type
from ..errors import ConfigError, first_few
from ..state.marks import mark_of_values
from ..storage.checksum import DeviceMark
from ..torch_private import own_parameters, write_count
from ..wrappers import class_of, local

_Slot = tuple[nn.Module, str, nn.Parameter]


class Casts:
    """Gives layers narrow copies of their weights for the length of a forward pass, and casts their inputs.

    The outermost module that is called swaps in the copies for all below it, since a parent may read a child's weights.
    FSDP makes its own copies as it gathers, so there `swaps` is off and only the inputs are cast.
    """

    def __init__(self, dtype: torch.dtype, swaps: bool) -> None:
        self._dtype = dtype
        self._swaps = swaps
        self._holder: nn.Module | None = None
        self._swapped: list[_Slot] = []
        self._copies: dict[nn.Parameter, torch.Tensor] = {}  # Those whose gradients have yet to come.
        self._in_place: dict[nn.Parameter, torch.Tensor] = {}  # Those that the modules have now.
        self._marks: list[Any] = []
        self._has_trained = False  # The first pass that trains is looked at closely.

    def __reduce__(self) -> Any:
        """A copy of the model has the hooks too."""
        return Casts, (self._dtype, self._swaps)

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        """The model's layers have the hooks that cast for the length of the block."""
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
        """A forward pre-hook. Attention asks whether its query is its key, so one tensor stays one."""
        done: dict[int, torch.Tensor] = {}
        return self._cast(arguments, done), {key: self._cast(value, done) for key, value in keywords.items()}

    def _cast(self, value: Any, done: dict[int, torch.Tensor]) -> Any:
        if type(value) is tuple:
            return tuple(self._cast(each, done) for each in value)
        if not isinstance(value, torch.Tensor) or value.dtype is not torch.float32:
            return value
        if id(value) not in done:
            done[id(value)] = value.to(self._dtype)
        return done[id(value)]

    def enter(self, module: nn.Module, *_: Any) -> None:
        """Before a module is called: swap in the copies, unless an outer module has."""
        if self._swaps and self._holder is None:
            torch.compiler.disable(self._swap_in)(module)

    def leave(self, module: nn.Module, *_: Any) -> None:
        """After it: take them out again, if it was the outermost."""
        if self._holder is module:
            torch.compiler.disable(self._swap_out)(module)

    def _swap_in(self, holder: nn.Module) -> None:
        self._holder = holder
        copies: dict[nn.Parameter, torch.Tensor] = {}
        for module in holder.modules():
            for name, parameter in [] if keeps_its_type(module) else list(own_parameters(module).items()):
                if type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.dtype != self._dtype:
                    if parameter not in copies:
                        copies[parameter] = self._copy_of(parameter)
                    self._swapped.append((module, name, parameter))
                    own_parameters(module)[name] = copies[parameter]
        self._in_place = copies
        self._marks = write_marks(copies.values(), by_content=not self._has_trained)

    def _swap_out(self, holder: nn.Module) -> None:
        """Give the modules their parameters back, and refuse a forward pass that has written to a copy."""
        for module, name, parameter in self._swapped:
            own_parameters(module)[name] = parameter
        copies = self._in_place
        self._holder, self._swapped, self._in_place = None, [], {}
        marks = write_marks(copies.values(), by_content=not self._has_trained)
        self._has_trained |= torch.is_grad_enabled()
        if marks != self._marks:
            changed = {each for each, old, new in zip(copies, self._marks, marks, strict=True) if old != new}
            names = [name for name, parameter in holder.named_parameters() if parameter in changed]
            raise ConfigError(
                f"train.parallel.param_dtype: the forward pass changes {first_few(names)}, of which it has only a "
                "copy. Make that change in a hook, keep the values in a buffer, or use train.precision alone."
            )

    def _copy_of(self, parameter: nn.Parameter) -> torch.Tensor:
        """Calls share a copy until its gradient comes, as under FSDP, so their gradients are added in its type."""
        if not (parameter.requires_grad and torch.is_grad_enabled()):
            return parameter.to(self._dtype)
        copy = self._copies.get(parameter)
        if copy is not None and copy.shape == parameter.shape:
            copy.data.copy_(parameter.detach())
            return copy
        copy = self._copies[parameter] = parameter.to(self._dtype)
        copy.register_hook(partial(self._forget, parameter))
        return copy

    def _forget(self, parameter: nn.Parameter, gradient: torch.Tensor) -> None:
        self._copies.pop(parameter, None)


def write_marks(tensors: Iterable[torch.Tensor], *, by_content: bool) -> list[Any]:
    """Values that differ once something has written to `tensors`.

    torch's counts of writes are free, but miss those through `.data`. A checksum of the content takes a pass over the
    tensor, and comparing two waits for its device.
    """
    return [(each.is_inference() or write_count(each), by_content and _checksum_of(local(each))) for each in tensors]


def _checksum_of(tensor: torch.Tensor) -> object:
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return None
    return mark_of_values(tensor) if tensor.is_cpu or tensor.layout is not torch.strided else DeviceMark(tensor)


def _needs_narrow_inputs(module: nn.Module) -> bool:
    """torch's layers with weights refuse mixed types. Any other may be handed targets, and gets them whole."""
    if keeps_its_type(module) or all(each is None for each in own_parameters(module).values()):
        return False
    return str(class_of(module).forward.__module__).startswith("torch.nn.")
