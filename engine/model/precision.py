"""torch's global settings that decide how a run computes: threads, autocast, TF32 and deterministic kernels.

Each is changed for the length of a `with` block only, so the user's own code finds torch as it left it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import ConfigError
from ..plan import RunPlan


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
    found = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if plan.threads is not None and plan.threads != found:
            torch.set_num_threads(plan.threads)
            stack.callback(torch.set_num_threads, found)
        yield


@contextlib.contextmanager
def kernels(plan: RunPlan) -> Iterator[None]:
    """The run's threads, and its choice of kernels."""
    with threads(plan), contextlib.ExitStack() as stack:
        if plan.train.deterministic:
            stack.enter_context(_deterministic(warn_only=plan.train.deterministic == "warn"))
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


@contextlib.contextmanager
def _deterministic(*, warn_only: bool) -> Iterator[None]:
    """It also turns torch's refusal of an operation into an error that names the config's key."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarked = torch.backends.cudnn.benchmark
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
