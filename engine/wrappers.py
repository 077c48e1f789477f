"""Seeing through DDP, `torch.compile` and sharded tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .torch_private import COMPILED_MODULE, own_children, own_parameters, view_base

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DDP, DataParallel and `torch.compile`. A real child named `module` stays."""
    while True:
        children = own_children(module)
        if COMPILED_MODULE in children and type(module).__name__ == "OptimizedModule":
            module = children[COMPILED_MODULE]
        elif "module" in children and isinstance(module, _DATA_PARALLEL):
            module = children["module"]
        else:
            return module


def users_ddp(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    """The DDP wrapper that the user has put around a model, which may be compiled too."""
    model = getattr(model, COMPILED_MODULE, model)
    return model if isinstance(model, nn.parallel.DistributedDataParallel) else None


@contextmanager
def unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    """The model without wrappers at any depth, so that its keys are those of the plain model."""
    root = unwrap(module)
    swapped: list[tuple[nn.Module, str, nn.Module]] = []
    waiting = [root]
    try:
        while waiting:
            parent = waiting.pop()
            for name, child in own_children(parent).items():
                if child is not None:
                    inner = unwrap(child)
                    waiting.append(inner)
                    if inner is not child:
                        swapped.append((parent, name, child))
                        own_children(parent)[name] = inner
        yield root
    finally:
        for parent, name, child in swapped:
            own_children(parent)[name] = child


def named_parameters(module: nn.Module, *, aliases: bool = False) -> dict[str, nn.Parameter]:
    """The parameters under their names in the plain model. With `aliases`, a tied one has all its names."""
    found = {
        prefix + name: parameter
        for prefix, part in named_modules(module)
        for name, parameter in own_parameters(part).items()
        if parameter is not None
    }
    if aliases:
        return found
    first_names = {id(parameter): name for name, parameter in reversed(found.items())}
    return {name: parameter for name, parameter in found.items() if first_names[id(parameter)] == name}


def named_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The plain model's modules, each with the prefix of its keys. torch's own walk is slow for a save."""
    found = []
    waiting = [("", unwrap(module))]
    while waiting:
        prefix, part = waiting.pop()
        found.append((prefix, part))
        children = reversed(own_children(part).items())
        waiting += [(f"{prefix}{name}.", unwrap(child)) for name, child in children if child is not None]
    return found


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Importing that class takes half a second, and where nobody has, there is none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def offset_of(tensor: Any) -> list[int]:
    """Where this rank's part starts, by torch.distributed.checkpoint's protocol."""
    if not is_sharded(tensor):
        return [0] * tensor.ndim
    return [int(offset) for offset in tensor.__create_chunk_list__()[0].offsets]


def with_copied_views(output: Any, *, only_with_gaps: bool = False) -> Any:
    """A layer's output, with a copy in place of each view that has a gradient, or only of each that has gaps."""

    def needs_copy(value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or not value.requires_grad or view_base(value) is None:
            return False
        return not (only_with_gaps and value.is_contiguous())

    if isinstance(output, dict):
        for key in [key for key, value in output.items() if needs_copy(value)]:
            output[key] = output[key].clone()
    elif type(output) in (tuple, list):
        return type(output)(value.clone() if needs_copy(value) else value for value in output)
    return output.clone() if needs_copy(output) else output


def class_of(module: nn.Module) -> Any:
    """A module's class as the user wrote it. FSDP gives a module a subclass of its own making."""
    is_wrapped = hasattr(type(module), "reshard") and type(module).__name__.startswith("FSDP")
    return type(module).__bases__[-1] if is_wrapped else type(module)


def device_of(model: nn.Module) -> torch.device:
    """The device of a model's first parameter, or else the CPU."""
    return next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
