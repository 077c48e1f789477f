"""Shards a model with FSDP2."""

from __future__ import annotations

import ctypes
import inspect
import os
import platform
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..errors import ConfigError, first_few, suggest
from ..torch_private import own_buffers
from ..wrappers import class_of, is_sharded, with_copied_views

_M_MMAP_THRESHOLD = -3


def shard(
    model: nn.Module, wrap: list[str] | None, mesh: Any, dtype: torch.dtype | None, prepare: Callable[[nn.Module], None]
) -> None:
    """Shard a model in place, unit by unit. A collective.

    `wrap` names the classes of the layers to shard, and None means the repeated ones. `dtype` is the type in which
    weights are gathered. `prepare` gets each unit just before its turn, so that only one at a time needs whole memory.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    scalars = [name for name, parameter in model.named_parameters() if not parameter.ndim]
    if scalars:
        raise ConfigError(f"FSDP can't shard a parameter without axes: {first_few(scalars)}. Give it the shape (1,).")
    # FSDP would cast all of a unit's inputs, the targets among them. `model/casts.py` casts those that need it.
    narrow = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in units(model, wrap, dtype):
        prepare(module)
        module.register_forward_hook(_without_views)
        policy = MixedPrecisionPolicy() if dtype is None or keeps_its_type(module) else narrow
        # Between steps the parameters must be the shards, which is what optimizers and checkpoints hold.
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)


def keeps_its_type(module: nn.Module) -> bool:
    """A norm with running statistics needs its weights in their type."""
    has_statistics = dict(own_buffers(module).items()).get("running_mean") is not None
    return has_statistics and next(module.parameters(recurse=False), None) is not None


def units(model: nn.Module, wrap: list[str] | None, dtype: torch.dtype | None) -> list[nn.Module]:
    """What FSDP gathers as one, innermost first."""
    norms = [] if dtype is None else filter(keeps_its_type, model.modules())
    return list(dict.fromkeys([*norms, *blocks(model, wrap), model]))


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP hooks a layer's output. If that is a view, an in-place operation such as a ReLU's drops the hook."""
    return with_copied_views(output)


def release_freed_memory() -> None:
    """Make glibc give large blocks back at once, unless the user has set its threshold.

    FSDP frees each layer's buffers after use. On the CPU, glibc would keep those of up to 32 MB as holes in
    its heap, and a rank would need more memory than under DDP.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def is_sharded_model(model: nn.Module) -> bool:
    """Whether any parameter of the model is sharded."""
    return any(map(is_sharded, model.parameters()))


def check_is_data_parallel(model: nn.Module, ranks: int) -> None:
    """Refuse a model that the user has split in a way that needs several ranks to see the same batch."""
    from torch.distributed.fsdp import FSDPModule

    managed = {each for module in model.modules() if isinstance(module, FSDPModule) for each in module.parameters()}
    for name, parameter in model.named_parameters():
        tensor: Any = parameter
        if not is_sharded(tensor):
            continue
        # FSDP shards along the mesh's last axis, and may replicate along one before it.
        *outer, _ = tensor.placements
        is_fsdps = parameter in managed and len(outer) < 2 and all(each.is_replicate() for each in outer)
        if not is_fsdps or not tensor.placements[-1].is_shard() or tensor.device_mesh.size() != ranks:
            raise ConfigError(
                f"{name} is a DTensor with the placements {tensor.placements} that is not FSDP's alone over all "
                f"{ranks} ranks, as under tensor parallelism. The trainer gives each rank other batches, which would "
                "train such a model wrongly. Pass the plain model with `train.parallel.type: fsdp`, or use "
                "CheckpointManager in a loop of your own."
            )


def reshard(model: nn.Module) -> None:
    """Put the shards back after a forward pass that no backward pass followed."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def repoint(optimizers: Iterable[torch.optim.Optimizer], old: dict[str, Any], new: dict[str, Any]) -> None:
    """Make optimizers that were built before the model was placed train the parameters that it has now."""
    from torch.distributed.tensor import distribute_tensor

    replacement = {id(parameter): new[name] for name, parameter in old.items()}
    for optimizer in optimizers:
        for parameter in [parameter for parameter in optimizer.state if id(parameter) in replacement]:
            sharded = replacement[id(parameter)]
            state = optimizer.state[sharded] = optimizer.state.pop(parameter)  # Adagrad has some from the start.
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.is_meta:
                    raise ConfigError(
                        f"The {type(optimizer).__name__} that was passed has state on the meta device. "
                        "Name it in train.optimizer, which builds it once the parameters have memory."
                    )
                if is_sharded(sharded) and isinstance(value, torch.Tensor) and value.shape == sharded.shape:
                    state[key] = distribute_tensor(value, sharded.device_mesh, sharded.placements)
        for group in optimizer.param_groups:
            group["params"] = [replacement.get(id(parameter), parameter) for parameter in group["params"]]


def blocks(model: nn.Module, wrap: list[str] | None) -> list[nn.Module]:
    """The layers to shard, innermost first."""
    chosen = _repeated(model) if wrap is None else of_classes(model, wrap, "train.parallel.wrap")
    # A tied parameter must be sharded once, so layers that share one are left to the root.
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def owns_its_parameters(block: nn.Module) -> bool:
        inside = [parameter for _, parameter in block.named_parameters(remove_duplicate=False)]
        return len(inside) == sum(uses[id(parameter)] for parameter in block.parameters())

    return [block for block in reversed(chosen) if owns_its_parameters(block)]


def of_classes(model: nn.Module, names: list[str], key: str) -> list[nn.Module]:
    """The layers that the config's `key` names by their classes, outermost first."""
    inner = [module for module in model.modules() if module is not model]
    classes = {class_of(module).__name__ for module in inner}
    for name in names:
        if name not in classes:
            raise ConfigError(f"{key}: the model has no layer of class {name!r}.{suggest(name, classes)}")
    return [module for module in inner if class_of(module).__name__ in names]


def _repeated(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists and sequences that have parameters and a sibling of their class."""
    found: list[nn.Module] = []
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = [class_of(child) for child in children]
    for child in children:
        is_block = isinstance(module, (nn.ModuleList, nn.Sequential)) and kinds.count(class_of(child)) > 1
        # FSDP gathers a layer's weights when it is called, and a list or a bare holder never is.
        is_called = inspect.getattr_static(type(child), "forward") is not nn.Module.forward
        found += [child] if is_block and is_called else _repeated(child)
    return found
