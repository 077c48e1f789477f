"""The launcher's loop: meet the other nodes, run this node's ranks until they end, and follow the verdict.

torch's own agent is not used. It kills the other ranks when one fails, before any of them could save, and takes every
status but 0 for a failure.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import ConfigError
from ..process.link import Attempt
from . import ranks as local
from .options import LaunchOptions, is_loopback
from .policy import History, NodeReport, Order, Verdict, judge, orders_for

if TYPE_CHECKING:
    from .nodes import OneNode, Place

_WATCH_SECONDS = 0.05


def launch(
    program: Callable[[], object], options: LaunchOptions, count_ranks: Callable[[int | None], int] | None = None
) -> int:
    """Run `program` on each of this node's ranks, and again after a failure. Returns the status to exit with.

    Args:
        program: It must be possible to pickle.
        options: The launch's settings.
        count_ranks: Gets `options.nproc`, and returns this node's ranks or refuses the job. By default `one_per_gpu`.

    Raises:
        EngineError: The job is refused, or the nodes don't meet.
    """
    with _Signals() as signals:
        try:
            with signals.interrupting():
                _set_variables(options)
                local.start_server()  # It imports torch while this process does.
                nodes = _nodes_for(options, (count_ranks or one_per_gpu)(options.nproc))
                local.await_server()
            return _run(program, options, nodes, signals)
        except _InterruptedError:
            return 128 + signals.received[0]


def one_per_gpu(nproc: int | None) -> int:
    """The ranks that `--nproc` means: for `auto` one for each GPU, and one if there is none."""
    import torch

    return nproc or torch.cuda.device_count() or 1


def check_gpus(ranks: int, device: str | None) -> None:
    """Refuse more ranks than this node has GPUs, if they would train on those."""
    import torch

    gpus = torch.cuda.device_count() if (device or "cuda").startswith(("cuda", "gpu")) else 0
    if 0 < gpus < ranks:
        raise ConfigError(f"{ranks} ranks need a GPU each, and torch sees {gpus}. Start fewer, or use --device cpu.")


def _set_variables(options: LaunchOptions) -> None:
    """Those that libraries read when they are imported, and so before a rank is forked."""
    if options.nproc != 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # As under torchrun.
    if options.endpoint is not None:  # Else torch prints a C++ stack for each call to a store that is lost.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if options.endpoint is None or is_loopback(options.endpoint[0]):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")


def _nodes_for(options: LaunchOptions, nproc: int) -> OneNode:
    from .nodes import Nodes, OneNode

    return OneNode(nproc) if options.endpoint is None else Nodes(nproc, options, _say)


def _run(program: Callable[[], object], options: LaunchOptions, nodes: OneNode, signals: _Signals) -> int:
    """Start this node's ranks again and again, until the nodes agree on an exit status or a signal ends this one.

    Each attempt has three parts: the nodes meet, each watches its own ranks until they end, and the first judges.
    """
    from .nodes import JobOverError

    verdict = Verdict(History(), None)
    began: float | None = None
    while verdict.status is None:
        try:
            with signals.interrupting():
                place = nodes.meet(verdict)
        except JobOverError:
            _say("The job has ended before this node could join.")
            return 0
        began = began or time.monotonic() - place.history.spent
        history = replace(place.history, spent=time.monotonic() - began)
        attempt = _attempt_at(place, history, options)
        ranks = local.LocalRanks(program, _variables(place, options), attempt, options.grace)
        with contextlib.closing(ranks), _suspending(ranks):
            orders = _watch(ranks, nodes, signals)
        report = NodeReport(nodes.name, ranks.reports, bool(signals.received), Order.MAKE_ROOM in orders)
        verdict = nodes.agree(report, partial(judge, history, max_restarts=options.max_restarts))
        if signals.received and verdict.status is None:
            if any(rank.was_ended for rank in ranks.reports):
                _say(f"The ranks had not ended {options.grace:g} s after the signal, and were killed. See --grace.")
            return 128 + signals.received[0]
        _say(verdict.message)
    return verdict.status


def _watch(ranks: local.LocalRanks, nodes: OneNode, signals: _Signals) -> set[Order]:
    """Until this node's ranks have ended. Returns the orders that any node has given."""
    followed: set[Order] = set()
    passed_on = 0
    while ranks.are_running:
        ranks.watch(_WATCH_SECONDS)
        for number in signals.received[passed_on:]:
            ranks.stop(signal.SIGTERM if number == signal.SIGHUP else number)
            passed_on += 1
        orders = nodes.exchange(orders_for(ranks.reports, followed))
        for order in sorted(orders - followed, key=lambda order: order.value):
            if order is Order.END:
                ranks.end()
            elif order is Order.MAKE_ROOM:
                _say("Another node is waiting, so the run saves and stops.")
                ranks.stop(signal.SIGUSR1)
            else:
                ranks.tell(order)
        followed |= orders
    return followed


@contextlib.contextmanager
def _suspending(ranks: local.LocalRanks) -> Iterator[None]:
    """Have Ctrl-Z stop the ranks too, which the terminal does not reach."""

    def suspend(number: int, frame: object) -> None:
        ranks.signal_all(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        ranks.signal_all(signal.SIGCONT)

    found = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, found)


def _attempt_at(place: Place, history: History, options: LaunchOptions) -> Attempt:
    deputy = place.sizes[0] if len(place.sizes) > 1 else 1 if place.sizes[0] > 1 else None
    return Attempt(history.begun, history.unfinished, history.spent, options.is_elastic, deputy)


def _variables(place: Place, options: LaunchOptions) -> Iterator[dict[str, str]]:
    """Those that torchrun would give each of this node's ranks."""
    first, total = sum(place.sizes[: place.node]), sum(place.sizes)
    for index in range(place.sizes[place.node]):
        variables = {
            "RANK": first + index,
            "WORLD_SIZE": total,
            "LOCAL_RANK": index,
            "LOCAL_WORLD_SIZE": place.sizes[place.node],
            "GROUP_RANK": place.node,
            "GROUP_WORLD_SIZE": len(place.sizes),
            "MASTER_ADDR": place.store[0],
            "MASTER_PORT": place.store[1],
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": place.history.attempts,
            "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
            "TORCHELASTIC_RUN_ID": options.job_id,
        }
        yield {name: str(value) for name, value in variables.items()}


def _say(message: str) -> None:
    """On a terminal it first clears the line, in which a rank that was killed has left its bar."""
    if message:
        with contextlib.suppress(OSError, ValueError):  # A closed pipe must not end a run.
            clear = "\r\x1b[K" if sys.stderr.isatty() else ""
            print(clear + message, file=sys.stderr, flush=True)


class _InterruptedError(BaseException):
    """A signal has come while no rank was running."""


class _Signals:
    """The stop signals that the launcher gets within its block. Under `nohup`, a hang-up stays ignored."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._interrupts = False
        self._found: dict[int, Any] = {}

    def __enter__(self) -> _Signals:
        for number in local.STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                self._found[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._found.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        self.received.append(number)
        if self._interrupts:
            self._interrupts = False
            raise _InterruptedError

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """A block that a signal ends at once, also one that has come before it."""
        self._interrupts = True
        try:
            if self.received:
                raise _InterruptedError
            yield
        finally:
            self._interrupts = False
