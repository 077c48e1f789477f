"""What the trainer must know of the inside of Hugging Face's `datasets`."""

from __future__ import annotations

import sys
from typing import Any

from packaging.version import Version

from .generators import find_parts

_EXACT_FROM = Version("5.0.1")


def is_hugging_faces(value: Any) -> bool:
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)  # People have a `datasets` of their own too.
    return isinstance(kind, type) and isinstance(value, kind) and hasattr(value, "_ex_iterable")


def why_lossy(dataset: Any) -> str | None:
    """For such a stream, or one that wraps it and so passes on its state. None if it can seek."""
    waiting = [stream._ex_iterable for stream in find_parts([dataset], is_hugging_faces)]
    if waiting and Version(version := sys.modules["datasets"].__version__) < _EXACT_FROM:
        return f"datasets {version} loses or repeats samples when it seeks"
    while waiting:
        if (step := waiting.pop()) is not None:
            if "BufferShuffled" in type(step).__name__:
                return "the state of a shuffled Hugging Face stream leaves out its buffer"
            waiting += [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", [])]
    return None


def forget_start(dataset: Any) -> None:
    """Such a stream starts from a loaded state until `set_epoch` changes its epoch, which a wrapper may never call."""
    for stream in find_parts([dataset], is_hugging_faces):
        stream.load_state_dict(None)


def first_rows(value: Any, count: int) -> list[list[int]]:
    """If `value` is a shuffled or selected table, one list: the numbers of the rows that it begins with."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    indices = getattr(value, "_indices", None) if isinstance(kind, type) and isinstance(value, kind) else None
    return [] if indices is None else [indices.column(0)[:count].to_pylist()]
