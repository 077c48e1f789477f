"""Under FSDP a layer computes with a gathered copy of its weights. This refuses what would be lost with that copy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..errors import ConfigError, first_few
from ..torch_private import has_gradient_hooks, has_tensor_hooks
from ..wrappers import class_of, is_sharded, named_parameters
from .casts import write_marks


def check_hooks(model: nn.Module) -> None:
    """Refuse hooks on parameters. Sharding replaces a parameter, and autograd never reaches a shard."""
    hooked = [
        name
        for name, each in named_parameters(model).items()
        if (has_tensor_hooks if is_sharded(each) else has_gradient_hooks)(each)
    ]
    if hooked:
        raise ConfigError(
            f"{first_few(hooked)} has a gradient hook, which FSDP would never call. Change the gradient in a hook's "
            "before_optimizer_step, or use DDP."
        )


@contextmanager
def watching_writes(model: nn.Module) -> Iterator[None]:
    """For the length of the block, refuse a forward pass that writes to a gathered weight."""
    from torch.distributed.fsdp import FSDPModule

    with ExitStack() as stack:
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                watch = _Watch()
                # Inside FSDP's own hooks, which gather before and free after.
                stack.enter_context(unit.register_forward_pre_hook(torch.compiler.disable(watch.before)))
                stack.enter_context(unit.register_forward_hook(torch.compiler.disable(watch.after), prepend=True))
        yield


class _Watch:
    """The hooks of one unit. Its first pass that trains is checked by content, which waits for the device."""

    def __init__(self) -> None:
        self._gathered: dict[str, nn.Parameter] = {}
        self._marks: list[Any] = []
        self._has_trained = False

    def before(self, unit: nn.Module, arguments: Any) -> None:
        self._gathered = {name: each for name, each in unit.named_parameters() if not is_sharded(each)}
        self._marks = write_marks(self._gathered.values(), by_content=not self._has_trained)

    def after(self, unit: nn.Module, arguments: Any, output: Any) -> None:
        marks = write_marks(self._gathered.values(), by_content=not self._has_trained)
        changed = [name for name, old, new in zip(self._gathered, self._marks, marks, strict=True) if old != new]
        self._gathered = {}
        self._has_trained |= torch.is_grad_enabled()
        if changed:
            raise ConfigError(
                f"The forward pass of {class_of(unit).__name__} changes {first_few(changed)}, of which FSDP gives it "
                "only a copy. Make that change in a hook's after_optimizer_step, keep it in a buffer, or use DDP."
            )
