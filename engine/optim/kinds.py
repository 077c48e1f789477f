"""What can be known of an optimizer that somebody else wrote."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def is_torchs(optimizer: Any) -> bool:
    """Whether its step is one of torch's, and so the meaning of its state is known. Other packages reuse the names."""
    is_in_torch = str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")
    return is_in_torch and not has_flat_state(optimizer)


def has_flat_state(optimizer: Any) -> bool:
    """Whether its state is of all parameters as one vector, although it is kept under the first."""
    return isinstance(optimizer, torch.optim.LBFGS)


def needs_closure(optimizer: Any) -> bool:
    """Whether its `step` can't be called without one, as that of LBFGS can't."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def takes_closure(optimizer: Any) -> bool:
    """Whether its `step` can be given one."""
    listed = inspect.signature(type(optimizer).step).parameters.values()
    return any(each.name == "closure" or each.kind is each.VAR_KEYWORD for each in listed)


def has_modes(optimizer: Any) -> bool:
    """Whether it trains other weights than it scores with, as a schedule-free one does."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def parameters_of(optimizer: Any) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def own_share(optimizer: Any) -> Optimizer | None:
    """Under ZeRO, the optimizer that has this rank's share of the state."""
    module = sys.modules.get("torch.distributed.optim")
    return optimizer.optim if module and isinstance(optimizer, module.ZeroRedundancyOptimizer) else None


def layers(optimizer: Any) -> list[Any]:
    """The optimizer, and those that it wraps."""
    found = [optimizer]
    for each in found:
        found += [inner for inner in vars(each).values() if isinstance(inner, Optimizer) and inner not in found]
    return found


def packages(optimizer: Any) -> set[str]:
    """Those that its code is from, but for torch and Python."""
    modules = {base.__module__ for layer in layers(optimizer) for base in type(layer).__mro__}
    return {module.partition(".")[0] for module in modules} - {"torch", *sys.stdlib_module_names}


def states(optimizer: Any) -> dict[Any, Any]:
    """Its state by parameter, where it keeps one in the usual place."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) else {}


def state_tensors(optimizer: Any) -> Iterator[torch.Tensor]:
    """The tensors in that state."""
    for state in states(optimizer).values():
        values = state.values() if isinstance(state, Mapping) else [state]
        yield from (value for value in values if isinstance(value, torch.Tensor))
