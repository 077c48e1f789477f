"""Keeps torch's DDP from advising against a flag that an exact resume needs."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def silence_unused_parameters_hint(device: torch.device) -> None:
    """Use up the warning that `find_unused_parameters=True` has found none, which torch gives once in a process.

    DDP prints it from C++, past Python's filters. But inside one of torch's own calls, such as `apply_`, it becomes a
    Python warning. So a throwaway model triggers it there.
    """

    def trigger(number: float) -> float:
        throwaway = DistributedDataParallel(nn.PReLU(device=device), find_unused_parameters=True, init_sync=False)
        with torch.enable_grad():
            throwaway(torch.zeros(1, device=device))
        return number

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
        torch.zeros(1, device="cpu").apply_(trigger)
