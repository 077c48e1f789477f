"""Notices when the user's code exchanges values between ranks, as a loss that gathers its negatives does."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from .. import libraries
from ..torch_private import PROCESS_GROUP_EXCHANGES

# The modules through which a call of the user's reaches a process group.
_PASSING_ON = (
    *("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch.distributed.nn."),
    *("torch.autograd.", "torch.utils._contextlib", f"{__package__}.world", __name__),
)


@contextlib.contextmanager
def noticing_collectives(notice: Callable[[], None]) -> Iterator[None]:
    """Call `notice` before each collective that the user's code starts in the block.

    torch has no hook for that, so the methods of its process groups are wrapped. FSDP and the engine use the same
    groups inside a forward pass, and so the caller decides whose collective it is.
    """
    is_noticing = threading.Lock()  # `notice` may exchange something itself.

    def wrapped(method: Any) -> Any:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if _is_users_call() and not is_noticing.locked():
                with is_noticing:
                    notice()
            return method(*arguments, **keywords)

        return call

    methods = {name: vars(dist.ProcessGroup)[name] for name in PROCESS_GROUP_EXCHANGES & vars(dist.ProcessGroup).keys()}
    for name, method in methods.items():
        setattr(dist.ProcessGroup, name, wrapped(method))
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(dist.ProcessGroup, name, method)


def _is_users_call() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        frame = frame.f_back
    caller = "torch" if frame is None else frame.f_globals.get("__name__", "")
    return caller.partition(".")[0] != "torch" and not libraries.is_core(caller)
