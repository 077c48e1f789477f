"""Threads that work beside training."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def give_way() -> None:
    """Let training go first where cores are few. On Linux a priority is a thread's own, and its children's."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(5)


def side_by_side(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Unlike a thread pool, this still works while the interpreter exits and waits for a last save."""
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
            (thread := threading.Thread(target=run, args=(index,), daemon=True)).start()
            started.append(thread)
        except RuntimeError:
            run(index)
    run(0)
    for thread in started:
        thread.join()
    if errors:
        raise errors[0]
    return results
