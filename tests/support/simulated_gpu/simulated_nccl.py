"""The backend "nccl" for the simulated devices: gloo, on their tensors' host memory."""

import ctypes
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

COLLECTIVES = [
    "allreduce_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "alltoall_base_",
    "scatter_",
    "barrier",
]
library = torch.library.Library("c10d", "IMPL")  # Its kernels last as long as it does.


def on_host(value):
    """A GPU's tensor as a CPU tensor of the same memory. Any other value stays."""
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    memory = (ctypes.c_char * (span * value.element_size())).from_address(value.data_ptr())
    memory.owner = value
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def through_gloo(collective):
    def call(*arguments):
        result = collective(*tree_map(on_host, arguments))
        has_tensors = isinstance(result, tuple)
        dist.Work.unbox(result[1] if has_tensors else result).wait()
        return (arguments[0], result[1]) if has_tensors else result

    return call


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being replaced.
        for name in COLLECTIVES:
            library.impl(name, through_gloo(getattr(torch.ops.c10d, name).default), "CUDA")
    start = dist.init_process_group
    dist.init_process_group = lambda backend, **options: start(backend.replace("nccl", "gloo"), **options)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's CUDA timer is not in the CPU build.
