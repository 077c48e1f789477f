"""Threads that work beside training."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def start_thread(name: str, target: Callable[..., Any], *arguments: Any) -> threading.Thread:
    """Call `target(*arguments)` on a new thread, named `engine-<name>`, which does not keep the process alive."""
    thread = threading.Thread(target=target, args=arguments, name=f"engine-{name}", daemon=True)
    thread.start()
    return thread


def give_way() -> None:
    """Let training go first where cores are few. On Linux a priority is a thread's own, and its children's."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(5)


def side_by_side(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Make the calls at the same time, and return their results in order. The first error is raised.

    Unlike a thread pool, this still works while the interpreter exits and waits for a last save.
    """
    results: list[Any] = [None] * len(calls)
    errors: list[BaseException] = []

    def run(index: int) -> None:
        try:
            results[index] = calls[index]()
        except BaseException as error:
            errors.append(error)

    started = []
    for index in range(1, len(calls)):
        try:
            started.append(start_thread("side-by-side", run, index))
        except RuntimeError:  # There is no room for a thread.
            run(index)
    run(0)
    for thread in started:
        thread.join()
    if errors:
        raise errors[0]
    return results
