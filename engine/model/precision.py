"""torch's global settings that decide how a run computes: threads, autocast, TF32 and deterministic kernels.

Each is changed for the length of a `with` block only, so the user's own code finds torch as it left it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.deterministic

from ..errors import ConfigError
from ..plan import RunPlan
from ..torch_private import ATTENTION_BACKWARDS, around_kernels

_REFUSE = 2  # torch's "debug mode" in which an operation without a deterministic kernel is an error.


def autocast(plan: RunPlan) -> contextlib.AbstractContextManager[Any]:
    """The run's mixed precision, if it has any."""
    if plan.autocast_type is None:
        return contextlib.nullcontext()
    return torch.autocast(plan.device.type, plan.autocast_type)


@contextlib.contextmanager
def without_autocast(plan: RunPlan) -> Iterator[None]:
    """For a backward pass and an update, which `train_step` may ask for while autocast is on."""
    with torch.autocast(plan.device.type, enabled=False):
        yield
    torch.clear_autocast_cache()  # Its casts are of the weights before the update.


@contextlib.contextmanager
def threads(plan: RunPlan) -> Iterator[None]:
    """The run's number of threads. The bits of a sum on the CPU depend on it, also while the model is built."""
    with Threads(plan).in_force():
        yield


class Threads:
    """The number of threads with which a run computes: the plan's or torch's own, until a resume gives it another."""

    def __init__(self, plan: RunPlan) -> None:
        self._count = plan.threads
        self._is_in_force = False

    @property
    def count(self) -> int:
        """The number, also between the trainer's calls."""
        return torch.get_num_threads() if self._is_in_force or self._count is None else self._count

    def take(self, count: int) -> None:
        """Compute with `count` threads from now on."""
        self._count = count
        if self._is_in_force:
            _set_threads(count)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Around the outermost of the trainer's calls."""
        found = torch.get_num_threads()
        _set_threads(self.count)
        self._is_in_force = True
        try:
            yield
        finally:
            self._is_in_force = False
            if self._count is not None:
                _set_threads(found)


def _set_threads(count: int) -> None:
    if count != torch.get_num_threads():  # Even the same number would change how MKL shares its work.
        torch.set_num_threads(count)


@contextlib.contextmanager
def kernels(plan: RunPlan) -> Iterator[None]:
    """The run's choice of kernels. A default does not loosen what the user's script has asked of torch."""
    is_strict = plan.train.deterministic is None and torch.get_deterministic_debug_mode() == _REFUSE
    with contextlib.ExitStack() as stack:
        if plan.deterministic and not is_strict:
            stack.enter_context(_deterministic(warn_only=plan.deterministic == "warn"))
            if plan.deterministic == "warn" and plan.device.type == "cuda":
                _make_attention_deterministic(stack)
        if plan.train.tf32 is not None:
            _set_tf32(plan.train.tf32, stack)
        yield


def _set_tf32(is_allowed: bool, stack: contextlib.ExitStack) -> None:
    """torch has an old and a new switch. The old sets both, and can't be read where they disagree."""
    backends: Any = torch.backends
    for new in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
        stack.callback(setattr, new, "fp32_precision", new.fp32_precision)
    for old, usual in ((backends.cuda.matmul, False), (backends.cudnn, True)):
        found = usual
        with contextlib.suppress(RuntimeError):
            found = old.allow_tf32
        stack.callback(setattr, old, "allow_tf32", found)
        old.allow_tf32 = is_allowed


def _make_attention_deterministic(stack: contextlib.ExitStack) -> None:
    """Where torch only warns, it takes cuDNN's attention and the others' fast backward passes, which add in any order.

    So cuDNN's is left out, and those backward passes run in the strict mode, in which they have a deterministic form.
    """
    stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    stack.enter_context(around_kernels(ATTENTION_BACKWARDS, "CUDA", _strictly))


@contextlib.contextmanager
def _strictly() -> Iterator[None]:
    found = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(_REFUSE)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(found)


@contextlib.contextmanager
def _deterministic(*, warn_only: bool) -> Iterator[None]:
    """It also turns torch's refusal of an operation into an error that names the config's key."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarked = torch.backends.cudnn.benchmark
    memory: Any = torch.utils.deterministic
    filled = memory.fill_uninitialized_memory
    memory.fill_uninitialized_memory = False  # It costs a kernel for each new tensor, and only shows others' bugs.
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error) or isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"{str(error).partition(' does not have')[0]} has no deterministic kernel. Set train.deterministic to "
            "warn to allow it. A resume is then not exact."
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        torch.backends.cudnn.benchmark = benchmarked
        memory.fill_uninitialized_memory = filled
