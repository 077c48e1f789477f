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
    while True:
        if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            module = module.module
        elif type(module).__name__ == "OptimizedModule" and "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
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
    with unwrapped(module) as plain:
        return dict(plain.named_parameters(remove_duplicate=not aliases))


def is_sharded(tensor: Any) -> bool:
    # Importing DTensor takes half a second, and where nobody has, there is none.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part
