"""Moves the client of a network store into a helper process, for as long as a run mirrors its checkpoints.

`in_own_process` gives a `Location` whose file system is a `StoreProcess`, and `close` ends that. Code that uses the
location sees no difference, except that a store which hangs raises `SilenceError` in time.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..process.helper import HelperLostError, HelperProcess
from . import transfers
from .location import Location, Relay
from .traffic import TrafficWatch, can_count_traffic
from .transfers import PARTS_AT_ONCE, SilenceError, is_s3, part_size

_IN_THIS_PROCESS = ("fsspec.implementations.local", "fsspec.implementations.memory", "__main__")
# The errors that mean something to a `Location`.
_ERRORS = (FileNotFoundError, NotADirectoryError, PermissionError, NotImplementedError)
_SLOWEST_LINK = 2**18  # Bytes a second. Where traffic can't be counted, an upload that is slower counts as silent.


def in_own_process(location: Location) -> Location:
    """The same place, reached from a helper process if its file system can live in one. `close` must follow."""
    if not _can_travel(location.fs):
        return location
    try:
        pickled = pickle.dumps(location.fs)
    except (pickle.PicklingError, TypeError, AttributeError):  # Such as a session among its options.
        return location
    return replace(location, fs=StoreProcess(location.fs, pickled, location.patience))


def close(location: Location) -> None:
    """End the process that `in_own_process` has started for a location, if any."""
    if isinstance(location.fs, StoreProcess):
        location.fs.close()


@contextlib.contextmanager
def for_download(location: Location) -> Iterator[Location]:
    """Gives a location from which a large file can be downloaded, and whose patience holds meanwhile.

    Only a helper process can be watched for traffic, and stopped. So one is started for the block if need be.
    """
    if math.isinf(location.patience) or isinstance(location.fs, Relay):
        yield location
        return
    relayed = in_own_process(location)
    try:
        yield relayed
    finally:
        close(relayed)


def _can_travel(fs: Any) -> bool:
    """Whether a file system, and any that it wraps, shows the same files in another process.

    Only those that fsspec lists are trusted. One that the user has registered may keep its files in this process,
    as `memory://` does.
    """
    from fsspec import AbstractFileSystem
    from fsspec.registry import known_implementations

    packages = {entry["class"].replace(":", ".").partition(".")[0] for entry in known_implementations.values()}
    module = type(fs).__module__
    if module.partition(".")[0] not in packages or module in _IN_THIS_PROCESS:
        return False
    inner = vars(fs).get("fs")
    return not isinstance(inner, AbstractFileSystem) or _can_travel(inner)


class StoreProcess(Relay):
    """Stands in for an fsspec file system, and passes each method call to a copy of it in a helper process.

    Any thread may use it. When the process dies or hangs, the open calls raise `SilenceError`, and the next call
    starts another process.
    """

    def __init__(self, fs: Any, pickled: bytes, patience: float) -> None:
        # The two attributes that a `Location` reads.
        self.async_impl = getattr(fs, "async_impl", False)
        self.host = getattr(fs, "host", None)
        self._is_s3 = is_s3(fs)
        self._start = partial(HelperProcess, "store", partial(_Client, pickled), _ERRORS, patience)
        self._lock = threading.Lock()
        self._helper: HelperProcess | None = self._start()

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def transfer(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._call(function, *arguments)

    def close(self) -> None:
        """End the process for good."""
        with self._lock:
            if self._helper is not None:
                self._helper.close()
            self._helper = None

    def _call(self, request: str | Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Have the helper call a method of the file system, or a function of `transfers`. A dead one is replaced."""
        with self._lock:
            if self._helper is None:
                raise SilenceError("the run has closed it", 0)
            if self._helper.has_ended:
                self._helper.close()
                self._helper = self._start()
            helper = self._helper
        extra = 0 if can_count_traffic() else self._seconds_for(request, arguments)
        try:
            return helper.call("ask", request, arguments, options, extra_seconds=extra)
        except HelperLostError as error:
            raise SilenceError(*error.args) from None

    def _seconds_for(self, request: str | Callable[..., Any], arguments: tuple[Any, ...]) -> float:
        """Where traffic can't be counted, how long a healthy request may be silent: the time for what moves at once.

        A copy gives no sign of life there, and is left to the client's own timeouts.
        """
        if request is transfers.put_in_parts:
            size = os.path.getsize(arguments[0])
            return (min(size, PARTS_AT_ONCE * part_size(size)) if self._is_s3 else size) / _SLOWEST_LINK
        if request is transfers.get_in_parts:
            return PARTS_AT_ONCE * part_size(0) / _SLOWEST_LINK
        if request in ("pipe_file", transfers.append):
            return len(arguments[-1]) / _SLOWEST_LINK
        return math.inf if request in ("cp_file", "mv") else 0


class _Client:
    """The helper process's side: the real file system."""

    def __init__(self, pickled: bytes, show_life: Callable[[], None]) -> None:
        with contextlib.suppress(AttributeError, OSError):
            os.nice(5)  # Training goes first where cores are few.
        self._fs = pickle.loads(pickled)
        self._traffic = TrafficWatch(show_life)
        if is_s3(self._fs):
            with contextlib.suppress(Exception):  # It takes a while, and the first request tells of a failure.
                self._fs.connect()

    def ask(self, request: str | Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Call a method of the file system, or a function of `transfers`.

        Of the methods only reads return their results, as others may not be picklable.
        """
        with self._traffic.request():
            if request in (transfers.put_in_parts, transfers.get_in_parts):
                options = {"on_progress": self._traffic.note_progress}
            if callable(request):
                return request(self._fs, *arguments, **options)
            result = getattr(self._fs, request)(*arguments, **options)
        return result if request in ("info", "cat_file") else None
