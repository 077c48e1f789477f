"""Runs a few calls side by side."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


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
