"""The courier's own process. It answers requests from its standard input, each on a thread."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from typing import IO, Any

from .transfer import is_s3, put_in_parts

# The errors that mean something to a `Location`, by name. Any other travels as its text.
ERRORS = {kind.__name__: kind for kind in (FileNotFoundError, NotADirectoryError, PermissionError, NotImplementedError)}
SIGN_OF_LIFE = -1  # In place of a request's number.


def serve(parent: int) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):  # The run saves on these, and has yet to upload that.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    with contextlib.suppress(AttributeError, OSError):
        os.nice(5)
    answers = _Answers(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    try:
        fs = pickle.load(sys.stdin.buffer)
        if is_s3(fs):
            with contextlib.suppress(Exception):  # It takes a while, and the first request tells of a failure.
                fs.connect()
        answers.send(SIGN_OF_LIFE)
        while True:
            threading.Thread(target=answers.answer, args=(fs, *pickle.load(sys.stdin.buffer)), daemon=True).start()
    except (EOFError, BrokenPipeError):
        os._exit(0)


def _die_with(parent: int) -> None:
    """The end of the input comes late, since the run's forked workers hold the pipe open too."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(0)


class _Answers:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def send(self, number: int, error: str | None = None, result: Any = None) -> None:
        message = pickle.dumps((number, error, result))
        with self._lock:
            self._pipe.write(message)
            self._pipe.flush()

    def answer(self, fs: Any, number: int, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        try:
            if method == "put_file":
                result = put_in_parts(fs, *arguments, on_progress=lambda: self.send(SIGN_OF_LIFE))  # type: ignore[func-returns-value, misc]
            else:
                result = getattr(fs, method)(*arguments, **options)
            self.send(number, None, result if method in ("info", "ls", "cat_file") else None)
        except Exception as error:
            kind = next((name for name, known in ERRORS.items() if isinstance(error, known)), "")
            with contextlib.suppress(BrokenPipeError):
                self.send(number, kind, getattr(error, "strerror", None) or str(error) or type(error).__name__)
