"""What follows when the ranks of an attempt have ended: `judge`. And what must happen until then: `orders_for`."""

from __future__ import annotations

import enum
import signal
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..errors import signal_name
from ..process.monitor import OUT_OF_TIME

# A kill comes from outside, so it does not count as a failure. But one for lack of memory would come for ever.
KILLS_PER_RESTART = 10
_KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1)
# With these a rank has stopped together with the others, which may still be uploading.
_STOPPED = (OUT_OF_TIME, *(128 + number for number in _KILLS))


class Order(enum.Enum):
    """What a launcher is told by another node, or has found itself. It passes the first two on to its ranks."""

    PEER_LOST = enum.auto()  # A rank has failed, so no collective can end.
    TAKE_OVER = enum.auto()  # Rank 0 has ended and has not saved.
    END = enum.auto()  # Nothing is left for the ranks to do.
    MAKE_ROOM = enum.auto()  # Another node wants to join.


class RankError(NamedTuple):
    """The exception that has ended a rank."""

    summary: str  # Its type, and the first line of its message.
    text: str  # What one process would have printed.
    time: float
    is_echo: bool = False  # It only says that another rank has failed or is gone.
    is_refusal: bool = False  # Another start would meet it again.


@dataclass
class RankReport:
    """What is known of a rank. It sets most fields itself, by `link.tell`.

    Attributes:
        status: Its exit status, or minus the signal that has killed it. None while it runs.
        is_deliberate: Whether it has ended by returning or by `SystemExit`.
        was_ended: Whether the launcher has killed it.
        has_answered: Whether it has answered the news that another rank is gone.
        has_saved: Whether it has saved the run after that.
        has_stalled: Whether it has ended for `train.stall_minutes`.
        is_waiting: Whether it is the deputy, has lost contact, and waits to hear that rank 0 is gone.
        begun: The work folder of each run that it has begun.
        is_training: Whether the last of those is unfinished.
        checkpoint: The work folder, the name and the iteration of the last checkpoint that the run can go on from.
        iteration: The one in which `train()` has raised, from 1.
    """

    rank: int
    status: int | None = None
    is_deliberate: bool = False
    was_ended: bool = False
    has_answered: bool = False
    has_saved: bool = False
    has_stalled: bool = False
    is_waiting: bool = False
    begun: tuple[str, ...] = ()
    is_training: bool = False
    checkpoint: tuple[str, str, int] | None = None
    iteration: int | None = None
    error: RankError | None = None


@dataclass(frozen=True)
class NodeReport:
    """How a node's ranks have ended.

    Attributes:
        ranks: None if the node is lost.
        is_leaving: Whether its launcher has got a signal, and will exit.
        makes_room: Whether it has stopped its ranks for a node that wants to join.
    """

    name: str
    ranks: Sequence[RankReport] | None
    is_leaving: bool = False
    makes_room: bool = False


@dataclass(frozen=True)
class History:
    """What a launch remembers of its attempts. Every node has a copy, so it outlasts any of them.

    Attributes:
        failures: Those since the run last got further.
        kills: Likewise. A lost node is one.
        last_error: What tells the last failure from another, if it was an exception.
        begun: See `Attempt`, also for `unfinished`.
        furthest: By work folder, the iteration of its furthest checkpoint.
        checkpoint: The name of the one that the run would go on from.
        spent: The seconds since the first attempt began.
    """

    attempts: int = 0
    failures: int = 0
    kills: int = 0
    last_error: tuple[str, int | None] | None = None
    begun: tuple[str, ...] = ()
    unfinished: str | None = None
    furthest: Mapping[str, int] = field(default_factory=dict)
    checkpoint: str | None = None
    spent: float = 0.0


class Verdict(NamedTuple):
    """What all nodes do next."""

    history: History
    status: int | None  # To exit with. None for another attempt.
    message: str = ""
    regroups: bool = False  # Whether the nodes must meet anew before that.


def orders_for(ranks: Sequence[RankReport], given: Collection[Order]) -> set[Order]:
    """What follows from the reports of a node's ranks so far, and from the orders that any node has `given`."""
    ended = [rank for rank in ranks if rank.status is not None]
    if any(rank.has_stalled or rank.has_saved for rank in ended):
        return {Order.END}
    failed = [rank for rank in ended if rank.status and not (rank.is_deliberate and rank.status in _STOPPED)]
    if not failed and not any(rank.error or rank.is_waiting for rank in ranks) and Order.PEER_LOST not in given:
        return set()
    return {Order.PEER_LOST} | ({Order.TAKE_OVER} if any(rank.rank == 0 for rank in ended) else set())


def judge(history: History, nodes: Sequence[NodeReport], max_restarts: int) -> Verdict:
    """Decide whether the launch ends or goes on, and what to tell the user."""
    ranks = [rank for node in nodes for rank in node.ranks or ()]
    lost = [node.name for node in nodes if node.ranks is None]
    history = _with_progress(history, ranks)
    statuses = [rank.status for rank in ranks if rank.is_deliberate and rank.status]
    if all(rank.status == 0 for rank in ranks) and (not lost or nodes[0].ranks):
        return Verdict(history, 0)
    if OUT_OF_TIME in statuses:
        return Verdict(history, OUT_OF_TIME)

    failed = sorted((rank for rank in ranks if rank.error), key=lambda rank: (rank.error and rank.error.time) or 0)
    causes = [rank for rank in failed if rank.error and not rank.error.is_echo]
    is_planned = any(node.is_leaving or node.makes_room for node in nodes)
    if causes:
        verdict = _after_error(history, causes, max_restarts)
    elif is_planned:
        leaving = [node.name for node in nodes if node.is_leaving]
        news = f"The node {leaving[0]} has left." if leaving else "Another node joins."
        verdict = Verdict(history, None, f"{news} {_going_on(history)}.")
    elif statuses:  # A signal to a rank itself, or the script's own `sys.exit`.
        verdict = Verdict(history, statuses[0])
    elif lost:
        verdict = _after_kill(history, f"The node {lost[0]} is lost.", 1, max_restarts)
    else:
        verdict = _after_exit(history, ranks, failed, max_restarts)
    return verdict._replace(regroups=is_planned or bool(lost))


def _with_progress(history: History, ranks: Sequence[RankReport]) -> History:
    """A checkpoint beyond all earlier ones is progress, after which the failures are counted anew."""
    history = replace(history, attempts=history.attempts + 1)
    for folder, name, iteration in (rank.checkpoint for rank in ranks if rank.checkpoint):
        if iteration > history.furthest.get(folder, 0):
            history = replace(history, failures=0, kills=0, furthest={**history.furthest, folder: iteration})
            if history.last_error and history.last_error[1] is None:  # It was no iteration's, and has passed once.
                history = replace(history, last_error=None)
        history = replace(history, checkpoint=name)
    begun = max((rank.begun for rank in ranks), key=len, default=())
    if begun:
        is_open = all(rank.is_training for rank in ranks if rank.begun == begun) and begun[-1] in history.furthest
        others = history.unfinished if history.unfinished not in begun else None
        counts = Counter(history.begun) | Counter(begun)
        history = replace(history, begun=tuple(counts.elements()), unfinished=begun[-1] if is_open else others)
    return history


def _after_error(history: History, causes: Sequence[RankReport], max_restarts: int) -> Verdict:
    """`causes` are the ranks that have raised an error of their own, the first one first."""
    rank, error = causes[0], causes[0].error
    assert error is not None
    if all(each.error and each.error.is_refusal for each in causes):
        return Verdict(history, 1, error.text)
    mark = error.summary.partition(":")[0] if rank.iteration else error.summary, rank.iteration
    news = f"Rank {rank.rank} has failed{f' in iteration {rank.iteration}' if rank.iteration else ''}"
    if mark == history.last_error:
        return Verdict(history, 1, f"{news} again, with {error.summary}\nAnother start would not help.")
    return _after_failure(replace(history, last_error=mark), f"{error.text}\n{news}.", 1, max_restarts)


def _after_exit(history: History, ranks: Sequence[RankReport], failed: Sequence[RankReport], limit: int) -> Verdict:
    """No rank has an error of its own: one has stalled, has been killed, has crashed or does not answer."""
    stalled = [rank for rank in ranks if rank.has_stalled and not rank.was_ended]
    if stalled and stalled[0].status != OUT_OF_TIME:  # It has stalled too often, and has said so.
        return Verdict(history, 1)
    if stalled:
        return _after_failure(history, "The run has stalled.", OUT_OF_TIME, limit)
    dead = [rank for rank in ranks if rank.status and not rank.error and not rank.was_ended]
    if not dead:
        silent = [f"Rank {rank.rank} does not answer." for rank in ranks if rank.was_ended and not rank.has_answered]
        echoes = [rank.error.text for rank in failed if rank.error]
        return _after_failure(history, next(iter(silent + echoes), "A rank hangs."), 1, limit)
    rank, status = dead[0].rank, dead[0].status or 0
    if status > 0:
        return _after_failure(history, f"Rank {rank} has exited with status {status}.", status, limit)
    news = f"Rank {rank} was killed by {signal_name(-status)}."
    return (_after_kill if -status in _KILLS else _after_failure)(history, news, 128 - status, limit)


def _after_failure(history: History, news: str, status: int, max_restarts: int) -> Verdict:
    history = replace(history, failures=history.failures + 1)
    if history.failures > max_restarts:
        ending = f" That is {history.failures} failures without progress, so the launch ends." if max_restarts else ""
        return Verdict(history, status, news + ending)
    return Verdict(history, None, f"{news} {_going_on(history)} (restart {history.failures} of {max_restarts}).")


def _after_kill(history: History, news: str, status: int, max_restarts: int) -> Verdict:
    history = replace(history, kills=history.kills + 1)
    if history.kills > KILLS_PER_RESTART * max_restarts:
        ending = f" That is {history.kills} kills without progress, as for lack of memory, so the launch ends."
        return Verdict(history, status, news + (ending if max_restarts else ""))
    return Verdict(history, None, f"{news} {_going_on(history)}.")


def _going_on(history: History) -> str:
    return f"The run goes on from {history.checkpoint}" if history.checkpoint else "The ranks start again"
