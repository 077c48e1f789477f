"""Seeing through DDP, `torch.compile` and sharded tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DDP, DataParallel and `torch.compile`. A real child named `module` stays."""
    while "module" in module._modules or "_orig_mod" in module._modules:
        if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            module = module.module
        elif type(module).__name__ == "OptimizedModule" and "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            break
    return module


@contextmanager
def unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    """The model without wrappers at any depth, so that its keys are those of the plain model."""
    root = unwrap(module)
    swapped: list[tuple[nn.Module, str, nn.Module]] = []
    waiting = [root]
    try:
        while waiting:
            parent = waiting.pop()
            for name, child in parent._modules.items():
                if child is not None:
                    waiting.append(inner := unwrap(child))
                    if inner is not child:
                        swapped.append((parent, name, child))
                        parent._modules[name] = inner
        yield root
    finally:
        for parent, name, child in swapped:
            parent._modules[name] = child


def named_parameters(module: nn.Module, *, aliases: bool = False) -> dict[str, nn.Parameter]:
    """The parameters under their names in the plain model. With `aliases`, a tied one has all its names."""
    found = {
        prefix + name: parameter
        for prefix, part in named_modules(module)
        for name, parameter in part._parameters.items()
        if parameter is not None
    }
    if aliases:
        return found
    first_names = {id(parameter): name for name, parameter in reversed(found.items())}
    return {name: parameter for name, parameter in found.items() if first_names[id(parameter)] == name}


def named_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The plain model's modules, each with the prefix of its keys. torch's own walk is slow for a save."""
    found, waiting = [], [("", unwrap(module))]
    while waiting:
        found.append(entry := waiting.pop())
        children = reversed(entry[1]._modules.items())
        waiting += [(f"{entry[0]}{name}.", unwrap(child)) for name, child in children if child is not None]
    return found


def is_sharded(tensor: Any) -> bool:
    # Importing DTensor takes half a second, and where nobody has, there is none.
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


def class_of(module: nn.Module) -> Any:
    """FSDP gives a module a subclass of its own making."""
    is_wrapped = hasattr(type(module), "reshard") and type(module).__name__.startswith("FSDP")
    return type(module).__bases__[-1] if is_wrapped else type(module)


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
