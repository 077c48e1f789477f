"""Keeps an object in a child process, and lets any thread of the run call its methods.

The clients of network services live there. In the training process they would compete for Python's lock, draw the
pauses between their retries from the run's `random`, and could not be stopped when a request hangs.

Requests are pickled to the child's standard input, and answers come back on its standard output. Each has a number,
since the child serves every request on a thread of its own and answers in any order. `multiprocessing` is not used:
its `spawn` imports the user's script again, and its `fork` copies a process that has threads and a GPU context.

The child imports this module, so neither this nor the module of its object may import torch.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import IO, Any, cast

from .threads import start_thread

# The child's arguments: its name, which is only there for `ps`, the parent's id, and the parent's `sys.path`.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _serve; _serve(int(sys.argv[2]))"
_SIGN_OF_LIFE = (-1, None, None)  # An answer to no request.
_START_SECONDS = 120.0  # For the child's imports, which are slow on a network file system.
_POLL_SECONDS = 0.05


class HelperLostError(Exception):
    """The process has ended or hung before it answered. The arguments are the cause, and the seconds of silence."""


class HelperProcess:
    """One life of a child process, and the object in it. The constructor does not wait for either.

    The child ignores the signals that stop a job, since the run still needs it for its last save. It ends with
    `close`, or by itself once its parent is gone.

    Args:
        name: Shown as `engine-<name>` in the list of processes.
        build: Makes the object in the child, so it must be picklable. It is given a function without arguments, by
            which a long call can show that it still makes progress.
        errors: The classes of errors that keep their class on the way to the caller. Any other arrives as a
            `RuntimeError`. Only the message travels, since a client's own errors often can't be unpickled.
        patience: The seconds for which a call may wait without any word from the child.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[Callable[[], None]], object],
        errors: tuple[type[Exception], ...],
        patience: float = math.inf,
    ) -> None:
        self.is_ready = False  # Whether the object has been built.
        self._patience = patience
        self._heard_at = time.monotonic() + _START_SECONDS
        self._numbers = itertools.count()
        self._open_calls: dict[int, tuple[futures.Future[Any], float]] = {}  # The answer, and the extra seconds.
        command = [sys.executable, "-c", _PROGRAM, f"engine-{name}", str(os.getpid()), *map(os.path.abspath, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._pipe = _Pipe(cast(IO[bytes], self._process.stdin))
        self._pipe.send((build, errors))
        start_thread(f"{name}-answers", self._listen, self._process.stdout)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def call(self, method: str, *arguments: Any, extra_seconds: float = 0) -> Any:
        """Call a method of the object, wait, and return its result or raise its error.

        `extra_seconds` is added to the patience of all calls while this one is open: an upload that fills the
        network link delays the others too.

        Raises:
            HelperLostError: The process has died or was closed, or the patience has run out and it has been killed.
        """
        number = next(self._numbers)
        answer: futures.Future[Any] = futures.Future()
        self._open_calls[number] = answer, extra_seconds
        asked_at = time.monotonic()
        try:
            self._pipe.send((number, method, arguments))
            while not futures.wait([answer], _POLL_SECONDS).done:
                silence = time.monotonic() - max(asked_at, self._heard_at)
                if silence > self._patience + sum(extra for _, extra in list(self._open_calls.values())):
                    self.close()
                    raise HelperLostError(f"it has not answered for {silence:.0f} s", silence)
                if self.has_ended:
                    raise HelperLostError(f"the process that reaches it has ended ({self._process.returncode})", 0)
        finally:
            del self._open_calls[number]
        return answer.result()

    def close(self) -> None:
        """Kill the process, whatever it is doing. The calls that still wait raise `HelperLostError`."""
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _listen(self, answers: IO[bytes]) -> None:
        """Hand each answer to the call that waits for it, until the child's output ends."""
        with answers, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                number, result, error = pickle.load(answers)
                self._heard_at = time.monotonic()
                self.is_ready = True
                answer, _ = self._open_calls.get(number, (futures.Future(), 0))  # Else nobody waits for it.
                if error is None:
                    answer.set_result(result)
                else:
                    answer.set_exception(error)


class _Pipe:
    """The writing end of a pipe, for several threads. A broken one is no error: each side watches the other's life."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()

    def send(self, message: object) -> None:
        content = pickle.dumps(message)
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._file.write(content)
            self._file.flush()

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._file.close()


def _serve(parent: int) -> None:
    """The child's main function: build the object, then start a thread for each request."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    start_thread("parent-watch", _die_with, parent)
    answers = _Pipe(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # What a library prints must not get among the answers.

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            answers.send((number, getattr(target, method)(*arguments), None))
        except Exception as error:
            kind = next((kind for kind in errors if isinstance(error, kind)), RuntimeError)
            answers.send((number, None, kind(getattr(error, "strerror", None) or str(error) or type(error).__name__)))

    try:
        build, errors = pickle.load(sys.stdin.buffer)
        target = build(partial(answers.send, _SIGN_OF_LIFE))
        answers.send(_SIGN_OF_LIFE)
        while True:
            start_thread("request", answer, *pickle.load(sys.stdin.buffer))
    except EOFError:
        os._exit(0)


def _die_with(parent: int) -> None:
    """Exit when the parent has. The end of the input comes too late, as its forked workers hold the pipe open too."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(0)
