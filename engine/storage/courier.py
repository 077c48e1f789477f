"""Reaches a network store from a child process.

There a client neither competes with training for Python's lock nor draws from the run's `random`, and a request that
hangs can be ended.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .courier_process import ERRORS, SIGN_OF_LIFE
from .location import Location, SilenceError
from .transfer import PARTS_AT_ONCE, is_s3, part_size

# It imports what the run would, but never the user's script.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from engine.storage.courier_process import serve; serve(int(sys.argv[1]))"
)
_IN_THIS_PROCESS = ("fsspec.implementations.local", "fsspec.implementations.memory", "__main__")
_LEAST_PATIENCE, _START_SECONDS = 2.5, 120.0
_SLOWEST_LINK = 2**18  # Bytes a second. An upload that is slower still counts as silent.


def by_courier(location: Location, patience: float) -> Location:
    """The same place, through a courier if its file system can live in another process. `close` ends that."""
    try:
        packed = pickle.dumps(location.fs) if _can_travel(location.fs) else None
    except (pickle.PicklingError, TypeError, AttributeError):  # Such as a session among its options.
        packed = None
    return location if packed is None else replace(location, fs=Courier(location.fs, packed, patience))


def close(location: Location) -> None:
    if isinstance(location.fs, Courier):
        location.fs.close()


def _can_travel(fs: Any) -> bool:
    """A class that the user has registered may keep its files in this process, as `memory://` does."""
    from fsspec import AbstractFileSystem
    from fsspec.registry import known_implementations

    packages = {entry["class"].replace(":", ".").partition(".")[0] for entry in known_implementations.values()}
    module, inner = type(fs).__module__, vars(fs).get("fs")
    is_sound = module.partition(".")[0] in packages and module not in _IN_THIS_PROCESS
    return is_sound and (not isinstance(inner, AbstractFileSystem) or _can_travel(inner))


@dataclass
class _Request:
    seconds: float  # That it may take without a sign of life, beyond the courier's patience.
    done: threading.Event = field(default_factory=threading.Event)
    answer: tuple[str | None, Any] = (None, None)


class _Child:
    """One life of the process, and its open requests."""

    def __init__(self, packed: bytes) -> None:
        command = [sys.executable, "-c", _PROGRAM, str(os.getpid()), *map(os.path.abspath, sys.path)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.requests: dict[int, _Request] = {}
        self.heard_at = time.monotonic() + _START_SECONDS
        self._lock = threading.Lock()
        self.send(packed)
        threading.Thread(target=self._listen, name="engine-courier", daemon=True).start()

    def send(self, message: bytes) -> None:
        assert self.process.stdin is not None
        with self._lock, contextlib.suppress(OSError, ValueError):  # Whoever waits for the answer sees it dead.
            self.process.stdin.write(message)
            self.process.stdin.flush()

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                number, *answer = pickle.load(pipe)
                self.heard_at = time.monotonic()
                if number != SIGN_OF_LIFE and (request := self.requests.get(number)):
                    request.answer = answer[0], answer[1]
                    request.done.set()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        with self._lock, contextlib.suppress(OSError):
            assert self.process.stdin is not None
            self.process.stdin.close()


class Courier:
    """Stands in for a file system, from any thread. It owns the child, and starts another if that has died or hung."""

    def __init__(self, fs: Any, packed: bytes, patience: float) -> None:
        self.async_impl, self.host = getattr(fs, "async_impl", False), getattr(fs, "host", None)
        self._packed, self._patience, self._is_s3 = packed, max(patience, _LEAST_PATIENCE), is_s3(fs)
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._child: _Child | None = _Child(packed)

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def close(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child is not None:
            child.end()

    def _living(self) -> _Child:
        with self._lock:
            if self._child is None:
                raise SilenceError("the run has closed it", 0)
            if self._child.process.poll() is not None:
                self._child.end()
                self._child = _Child(self._packed)
            return self._child

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        child, number, asked_at = self._living(), next(self._numbers), time.monotonic()
        request = child.requests[number] = _Request(self._seconds_for(method, arguments))
        try:
            child.send(pickle.dumps((number, method, arguments, options)))
            while not request.done.wait(0.05):
                silence = time.monotonic() - max(asked_at, child.heard_at)
                if silence > self._patience + sum(each.seconds for each in list(child.requests.values())):
                    child.end()
                    raise SilenceError(f"it has not answered for {silence:.0f} s", silence)
                if child.process.poll() is not None:
                    raise SilenceError(f"the process that reaches it has ended ({child.process.returncode})", 0)
        finally:
            del child.requests[number]
        if (kind := request.answer[0]) is not None:
            raise ERRORS.get(kind, RuntimeError)(request.answer[1])
        return request.answer[1]

    def _seconds_for(self, method: str, arguments: tuple[Any, ...]) -> float:
        """A copy or a download gives no sign of life, and is left to the client's own timeouts."""
        if method == "put_file":
            size = os.path.getsize(arguments[0])
            return (min(size, PARTS_AT_ONCE * part_size(size)) if self._is_s3 else size) / _SLOWEST_LINK
        if method == "pipe_file":
            return len(arguments[1]) / _SLOWEST_LINK
        return math.inf if method in ("cp_file", "mv", "get_file") else 0
