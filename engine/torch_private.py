"""Every private name of torch's that the engine relies on.

torch may change these in any release. They are gathered here so that an upgrade has one file to check, and ruff
refuses such names everywhere else. Each function says what the public interface lacks.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import threading
import warnings
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.utils import prune

# A recurrent layer lists its weights again under these names, and renews the lists by itself.
_RNN_WEIGHT_LISTS = frozenset({"_flat_weights", "_flat_weight_refs"})
# What torch keeps in the `__dict__` of a module, as opposed to what a subclass adds.
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"} | _RNN_WEIGHT_LISTS
# The base of torch's batch and instance norms.
NORM_BASE = nn.modules.batchnorm._NormBase
# The methods in which every collective of `torch.distributed` ends. Each release of torch has some of them.
PROCESS_GROUP_EXCHANGES = frozenset(
    {
        *(
            "allreduce",
            "allreduce_coalesced",
            "allgather",
            "_allgather_base",
            "all_gather_single",
            "allgather_coalesced",
        ),
        *(
            "reduce",
            "reduce_scatter",
            "_reduce_scatter_base",
            "reduce_scatter_single",
            "broadcast",
            "gather",
            "scatter",
        ),
        *("alltoall", "alltoall_base", "all_to_all_single", "barrier", "send", "recv"),
    }
)
# The attribute in which the result of `torch.compile` keeps the plain module.
COMPILED_MODULE = "_orig_mod"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# The function that the .pth format names for each tensor.
rebuild_tensor = torch._utils._rebuild_tensor_v2


# Modules


# A module's live tables. Unlike `named_parameters` and its kin they have None entries, list a shared value under each
# name, and can be written to. A walk reads them for every module, so they are getters without a Python frame.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
# The names of those buffers that `state_dict` leaves out.
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

# All tables in which a module keeps its forward and backward hooks, and notes about them.
hook_tables: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter(
    *_HOOK_TABLES, "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"
)


def hooks_of(module: nn.Module) -> dict[str, list[Any]]:
    """The module's forward and backward hooks, by their kind."""
    return {kind: list(vars(module)[kind].values()) for kind in _HOOK_TABLES}


def pruned_names(module: nn.Module) -> Iterator[str]:
    """The names of the module's tensors that `torch.nn.utils.prune` has given a mask."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            yield hook._tensor_name


def renewed_attributes(module: nn.Module) -> Collection[str]:
    """Those that torch computes anew before a forward pass, such as a pruned or a normalized weight."""
    names = module._parameters.keys() if getattr(module, "_forward_pre_hooks", None) else ()
    derived = [name.rpartition("_")[0] for name in names if name.endswith(("_orig", "_v"))]
    return [*derived, *_RNN_WEIGHT_LISTS] if isinstance(module, nn.RNNBase) else derived


def without_weak_references(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A module's `__dict__` without those that torch keeps there.

    They are in a recurrent layer's list of weights, and in the hooks by which a norm loads files of older releases.
    """
    emptied: dict[str, Any] = {"_flat_weight_refs": [], "_load_state_dict_pre_hooks": OrderedDict()}
    return {name: emptied.get(name, value) for name, value in attributes.items()}


def renew_weight_lists(layer: Any) -> None:
    """For a recurrent layer that was made of what `without_weak_references` gives."""
    layer._flat_weight_refs = [None if each is None else weakref.ref(each) for each in layer._flat_weights]


def has_own_loader(module: nn.Module) -> bool:
    """Whether it overrides the method that takes its tensors from a state dict, and is none of torch's layers."""
    return not is_of_torchs_layers(module._load_from_state_dict)


def is_of_torchs_layers(method: Any) -> bool:
    """Whether `torch.nn` has defined a method. `functools.wraps` copies `__module__`, but not the globals."""
    return str(getattr(method, "__globals__", {}).get("__name__")).startswith("torch.nn.modules")


def has_load_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def metadata_of(state: Any) -> Any:
    """The versions of the modules that a state dict is from. None for any other mapping."""
    return getattr(state, "_metadata", None)


def set_metadata(state: Any, metadata: Any) -> None:
    """Give an OrderedDict what `metadata_of` has returned, so that `load_state_dict` finds it."""
    state._metadata = metadata


# Tensors


# How often a tensor has been changed in place, not counting writes through `.data`. An inference tensor has no count.
write_count: Callable[[torch.Tensor], int] = attrgetter("_version")


def uncounted_writes(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
    """A block that leaves `write_count` as it was, for writes that it also takes back."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors))


# The tensor that autograd takes this one to be a view of, or None.
view_base: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with the lazy minus sign that `Tensor.is_neg` reports."""
    return torch._neg_view(tensor)


def has_gradient_hooks(parameter: nn.Parameter) -> bool:
    """Whether `register_hook` or `register_post_accumulate_grad_hook` has been called on it."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def gradient_hooks_of(parameter: nn.Parameter | None) -> list[Any]:
    """The functions that those two methods have been given."""
    tables = () if parameter is None else (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    return [each for table in tables for each in (table or {}).values()]


def has_tensor_hooks(parameter: nn.Parameter) -> bool:
    """Whether `register_hook` has been called on it."""
    return bool(parameter._backward_hooks)


def free_unused_pinned_memory() -> None:
    """Unlock the pinned blocks that no tensor has any more, which torch would keep. A build without CUDA has none."""
    if hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()


# Autograd and compiling


# Autograd numbers its nodes in the order in which a thread makes them.
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is one of the stand-ins without values, on which `torch.compile` runs the code that it compiles."""
    return bool(is_fake(tensor))


# Whether a tensor lives only inside a call of `torch.vmap` or `torch.func.grad`.
is_transformed: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor

# A context in which a subclass's `__torch_function__` is not called. Unlike `super()`, it leaves results plain.
as_plain_tensors: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass


def has_compiled_parts(root: Any) -> bool:
    """Whether `torch.compile` has been applied to a function, or to a module or anything that a module holds."""
    modules = list(root.modules()) if isinstance(root, nn.Module) else []
    if any(COMPILED_MODULE in each._modules or each._compiled_call_impl is not None for each in modules):
        return True
    held = [
        root,
        *(value for each in modules for value in (inspect.getattr_static(each, "forward"), *vars(each).values())),
    ]
    return any(callable(each) and "_torchdynamo_orig_callable" in getattr(each, "__dict__", ()) for each in held)


def python_function_of(node_class: type) -> type | None:
    """The `torch.autograd.Function` that makes such nodes of the graph. None for one of torch's own operations."""
    return getattr(node_class, "_forward_cls", None)


def compiler_settings() -> Any:
    """The settings of `torch.compile` that are no arguments of it. Their `patch` changes some for a block."""
    return importlib.import_module("torch._dynamo.config")


def compilations() -> Counter[Any]:
    """How often this process has compiled each function."""
    return Counter(importlib.import_module("torch._dynamo.convert_frame").FRAME_COMPILE_COUNTER)


@contextmanager
def after_each_compilation(call: Callable[[], None]) -> Iterator[None]:
    """In this block, `call` follows each time that `torch.compile` has made a graph."""
    handler = importlib.import_module("torch._dynamo.callback").callback_handler
    registered = handler.register_end_callback(lambda _: call())
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` has removed it.
            handler.remove_end_callback(registered)


def has_cuda_graphs(device: torch.device) -> bool:
    """Whether any compiled code has run as a CUDA graph on this GPU, whoever has compiled it."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and trees.get_manager(device.index or 0, create_if_none_exists=False) is not None


# Kernels

# The backward passes of flash and memory-efficient attention, as `scaled_dot_product_attention` and others reach them.
ATTENTION_BACKWARDS = (
    "aten::_scaled_dot_product_flash_attention_backward",
    "aten::_scaled_dot_product_efficient_attention_backward",
    "aten::_flash_attention_backward",
    "aten::_efficient_attention_backward",
)
# The collectives by which a whole tensor becomes a DTensor. torch leaves them out for a tensor on the meta device.
DEALING_COLLECTIVES = ("c10d::scatter_", "c10d::broadcast_")


@contextmanager
def around_kernels(
    names: Sequence[str], dispatch_key: str, context: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """In this block, operators of one namespace run inside `context()`, also in autograd and in compiled code."""

    def run(kernel: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        with context():
            return kernel.call_boxed(keys, *arguments, **keywords)

    library = torch.library.Library(names[0].partition("::")[0], "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is being replaced.
            for name in names:
                if torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, dispatch_key):
                    kernel = torch.library.get_kernel(name, dispatch_key)
                    library.impl(name, partial(run, kernel), dispatch_key, with_keyset=True, allow_override=True)
        yield
    finally:
        library._destroy()


# Several ranks


def set_timeout(group: Any, seconds: float) -> None:
    """Change how long a process group's collectives wait. One that has no timeout, such as MPI's, stays as it is."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Set timeout is now only supported")
        public = getattr(torch.distributed, "set_timeout", None)  # torch 2.13 has only the private one.
        (public or torch.distributed.distributed_c10d._set_pg_timeout)(timedelta(seconds=seconds), group)


def process_groups() -> list[Any]:
    """All that this process is a member of."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def gloo_backend_of(group: Any) -> Any:
    """The part of a process group that serves the CPU, if that is gloo. Else None."""
    has_gloo = "gloo" in torch.distributed.get_backend_config(group)
    return group._get_backend(torch.device("cpu")) if has_gloo else None


def abort_process_groups() -> None:
    """End all process groups. Unlike `destroy_process_group` under NCCL, this waits for no other rank."""
    torch.distributed.distributed_c10d._abort_process_group()


def cancel_reduction(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """After DDP's forward pass: have the backward pass reduce nothing, as if both were inside `no_sync`."""
    wrapper.reducer._reset_state()


# Cross entropies

Observer = Callable[[Callable[..., Any], torch.Tensor, tuple[Any, ...]], None]
_observers: dict[int, list[Observer]] = {}  # By thread, the innermost last.
_observers_lock = threading.Lock()


@contextmanager
def observing_cross_entropy(observer: Observer) -> Iterator[None]:
    """Tell `observer` of each cross entropy and `nll_loss` of this thread, however the caller has imported it.

    It gets the function that they end in, the result, and the arguments: input, target, weight, reduction (1 is the
    mean), ignore_index and perhaps label_smoothing. Those functions are wrapped for the length of the block. The
    public way, a `TorchFunctionMode`, makes every operation slower and turns off some fused kernels.
    """
    thread = threading.get_ident()
    with _observers_lock:
        _observers.setdefault(thread, []).append(observer)
        for owner, name, _, wrapper in _cross_entropies():
            setattr(owner, name, wrapper)
    try:
        yield
    finally:
        with _observers_lock:
            _observers[thread].pop()
            if not _observers[thread]:
                del _observers[thread]
            for owner, name, function, _ in () if _observers else _cross_entropies():
                setattr(owner, name, function)


@cache
def _cross_entropies() -> list[tuple[Any, str, Any, Any]]:
    """The functions in which every cross entropy ends: where each is, its name, it, and its wrapper."""
    places: list[tuple[Any, str, Any]] = [
        (torch._C._nn, name, _observed) for name in ("cross_entropy_loss", "nll_loss_nd")
    ]
    if hasattr(nn.functional, "linear_cross_entropy"):  # From torch 2.13.
        chunked = importlib.import_module("torch.nn.modules.linear_cross_entropy")
        places.append((chunked, "_linear_cross_entropy_batch_chunked", _observed_in_chunks))
    found = [(owner, name, getattr(owner, name), wrap) for owner, name, wrap in places if hasattr(owner, name)]
    entries = [(owner, name, function, partial(wrap, function)) for owner, name, function, wrap in found]
    for owner, name, _, wrapper in entries:
        if owner is torch._C._nn:  # So that a hook can still script a model.
            torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")
    return entries


def _observed(function: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any) -> torch.Tensor:
    result = function(*arguments, **keywords)
    observers = _observers.get(threading.get_ident())
    if observers and len(arguments) >= 5:  # As `torch.nn.functional` calls it.
        observers[-1](function, result, arguments)
    return result


def _observed_in_chunks(function: Callable[..., Any], *arguments: Any) -> Any:
    """`linear_cross_entropy` never has all logits. The observer gets the loss in their place."""
    results = function(*arguments)
    observers = None if torch.compiler.is_compiling() else _observers.get(threading.get_ident())
    if observers:
        hidden, matrix, target, bias, weight, reduction, ignored, *rest = arguments

        def without_weights(*_: Any) -> Any:
            return function(hidden, matrix, target, bias, None, "mean", ignored, *rest)[0]

        observers[-1](without_weights, results[0], (results[0], target, weight, int(reduction == "mean"), ignored))
    return results


# Schedulers


def parts_of_scheduler(scheduler: Any) -> list[Any]:
    """The schedulers inside a `SequentialLR` or a `ChainedScheduler`. Any other has none."""
    return list(getattr(scheduler, "_schedulers", ()))


def loads_as_torch_does(optimizer: Any) -> bool:
    """Whether no code but torch's sees a state dict that the optimizer loads. Nothing public lists its hooks."""
    is_inherited = getattr(optimizer.load_state_dict, "__func__", None) is torch.optim.Optimizer.load_state_dict
    return is_inherited and not optimizer._optimizer_load_state_dict_pre_hooks
