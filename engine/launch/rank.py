"""What runs in each process of a launch: the user's program, and a thread that listens to the launcher.

The process is a fork of a server that has imported this module. So it first undoes what a new interpreter would not
have in common with the others.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np
import torch

from ..distributed.launch import close_connections
from ..distributed.world import is_lost_contact
from ..errors import ConfigError, EngineError, PeerError, as_shown
from ..process import link
from ..process.threads import start_thread
from ..redaction import safe_line, safe_traceback
from .policy import Order, RankError
from .ranks import STOP_SIGNALS

_ABOVE_PROGRAM = (
    __name__,
    *(f"{__name__.partition('.')[0]}.cli.{each}" for each in ("launching", "arguments")),
    "runpy",
)


def run_rank(
    program: Callable[[], object],
    variables: Mapping[str, str],
    attempt: link.Attempt,
    connection: Connection,
    grace: float,
) -> NoReturn:
    """Run `program`, and tell the launcher how it has ended. An exception is for the launcher to show."""
    gc.freeze()  # A collection would write to every inherited object, and so copy its page.
    atexit.register(gc.unfreeze)  # Else an extension such as triton's reports its objects as leaks.
    os.setsid()  # The launcher can then end it with its children, and a Ctrl-C comes once.
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)
    torch.default_generator.seed()
    np.random.seed()
    own = link.connect(connection, attempt)
    start_thread("launcher", _listen, own, grace)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        status = _status_of(program)
        link.tell(is_deliberate=True)
    except BaseException as error:
        if link.current() is None:  # A child that the program has forked.
            raise
        link.tell(error=_described(error, own))
        status = 1
    if own.has_lost_peer.is_set():  # An orderly exit takes a second, for which the restart would wait.
        _flush_files()
        os._exit(status)
    ctypes.pythonapi.Py_Exit(status)  # As an interpreter ends. multiprocessing would leave files unflushed.
    raise AssertionError


def _flush_files() -> None:
    own = [each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)]
    for file in [*own, sys.stdout, sys.stderr]:
        with contextlib.suppress(OSError, ValueError):
            file.flush()


def _status_of(program: Callable[[], object]) -> int:
    try:
        program()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        raise EngineError(str(ending.code)) from None
    return 0


def _described(error: BaseException, own: link.Link) -> RankError:
    first_line = str(error).partition("\n")[0]
    summary = safe_line(f"{type(error).__name__}: {first_line}", 300)
    is_echo = isinstance(error, PeerError) or is_lost_contact(error)
    if isinstance(error, EngineError):
        # What the disk or the network has caused in mid-run may pass.
        may_pass = not isinstance(error, ConfigError) and isinstance(error.__context__, OSError) and bool(own.begun)
        return RankError(summary, as_shown(error), time.time(), is_echo, is_refusal=not may_pass)
    return RankError(summary, safe_traceback(_without_launcher(error)).rstrip(), time.time(), is_echo)


def _without_launcher(error: BaseException) -> BaseException:
    """Drop the frames above the user's program from a traceback."""
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__") in _ABOVE_PROGRAM:
        trace = trace.tb_next
    return error.with_traceback(trace)


def _listen(own: link.Link, grace: float) -> None:
    """Follow the launcher's orders. If it is gone, the run saves and stops, and no process of it stays."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            order = own.connection.recv()
            link.tell(has_answered=True)
            own.has_lost_peer.set()
            close_connections()
            if order is Order.TAKE_OVER:
                own.may_take_over.set()
    own.may_take_over.set()  # If rank 0 lives, it has the folder's lock.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(grace)
    os.killpg(0, signal.SIGKILL)
