"""Every private name of torch's that the engine relies on.

torch may change these in any release. They are gathered here so that an upgrade has one file to check, and ruff
refuses such names everywhere else. Each function says what the public interface lacks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

# What torch keeps in the `__dict__` of every module, as opposed to what a subclass adds.
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
# A recurrent layer lists its weights again under these names, and renews the lists by itself.
RNN_WEIGHT_LISTS = frozenset({"_flat_weights", "_flat_weight_refs"})
# The attribute in which the result of `torch.compile` keeps the plain module.
COMPILED_MODULE = "_orig_mod"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# The function that the .pth format names for each tensor.
rebuild_tensor = torch._utils._rebuild_tensor_v2


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. Unlike `named_parameters`, it has None entries and can be written."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's live table of buffers. Unlike `named_buffers`, it has None entries and can be written."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's live table of submodules. Unlike `named_children`, it lists a shared one under each name."""
    return module._modules


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The live set of the names of those buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def hooks_of(module: nn.Module) -> dict[str, list[Any]]:
    """The module's forward and backward hooks, by their kind."""
    return {kind: list(vars(module)[kind].values()) for kind in _HOOK_TABLES}


def pruned_names(module: nn.Module) -> Iterator[str]:
    """The names of the module's tensors that `torch.nn.utils.prune` has given a mask."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            yield hook._tensor_name


def state_loader_of(module: nn.Module) -> Any:
    """The method that takes the module's own tensors from a state dict, which a subclass may override."""
    return type(module)._load_from_state_dict


def metadata_of(state: Any) -> Any:
    """The versions of the modules that a state dict is from. None for any other mapping."""
    return getattr(state, "_metadata", None)


def set_metadata(state: Any, metadata: Any) -> None:
    """Give an OrderedDict what `metadata_of` has returned, so that `load_state_dict` finds it."""
    state._metadata = metadata


# Tensors


def write_count(value: Any) -> int:
    """How often a tensor has been changed in place, not counting writes through `.data`. 0 for any other value."""
    if not isinstance(value, torch.Tensor):
        return 0
    # A lazy module's parameter has a count, but raises if it is asked anything else.
    return value._version if torch.nn.parameter.is_lazy(value) or not value.is_inference() else 0


def uncounted_writes(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
    """A block that leaves `write_count` as it was, for writes that it also takes back."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors))


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd takes the tensor for a view of another."""
    return tensor._base is not None


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with the lazy minus sign that `Tensor.is_neg` reports."""
    return torch._neg_view(tensor)


def has_gradient_hooks(parameter: nn.Parameter) -> bool:
    """Whether `register_hook` or `register_post_accumulate_grad_hook` has been called on it."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


# Schedulers


def parts_of_scheduler(scheduler: Any) -> list[Any]:
    """The schedulers inside a `SequentialLR` or a `ChainedScheduler`. Any other has none."""
    return list(getattr(scheduler, "_schedulers", ()))
