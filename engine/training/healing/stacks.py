"""What this process is doing, as far as its threads' stacks tell."""

from __future__ import annotations

import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from traceback import FrameSummary
from typing import NamedTuple

import torch

_ENGINE, _TORCH = Path(__file__).parents[2], Path(torch.__file__).parent
_NOT_USERS = (_ENGINE, _TORCH, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")))
_COMPILING = (_TORCH / "_dynamo/convert_frame.py", _TORCH / "_inductor/compile_fx.py")
_STORING = (_ENGINE / "checkpoint", _ENGINE / "storage")
_AMONG_RANKS = (_TORCH / "distributed", _TORCH / "nn/parallel", _ENGINE / "distributed")
_FOR_JOB = (_ENGINE / "checkpoint/saving/saver.py",)
_BACKWARD = (_TORCH / "autograd/graph.py",)

Stack = list[FrameSummary]  # The innermost frame last.


class Whereabouts(NamedTuple):
    """A rank's answer when the run has stalled."""

    iteration: int  # From 1.
    is_waiting: bool  # Where it may only be waiting for other ranks.
    place: str
    stacks: str


def _stacks() -> dict[threading.Thread, Stack]:
    frames = sys._current_frames()  # noqa: SLF001 (Python documents it)
    threads = set(threading.enumerate()) - {threading.current_thread()}
    return {each: traceback.extract_stack(frames[each.ident]) for each in threads if each.ident in frames}


def _lies_in(frame: FrameSummary, places: tuple[Path, ...]) -> bool:
    return any(Path(frame.filename).is_relative_to(place) for place in places)


def _innermost(stack: Stack) -> FrameSummary:
    return next((frame for frame in reversed(stack) if frame.filename != threading.__file__), stack[-1])


def is_busy(trainer: threading.Thread) -> bool:
    """Whether it compiles, or reads or writes a checkpoint. To wait for another rank or thread is neither."""
    for thread, stack in _stacks().items():
        if any(_lies_in(frame, _COMPILING) for frame in stack):
            return True
        is_storing = any(_lies_in(frame, _STORING) for frame in stack) and thread.name in (trainer.name, "engine-save")
        if is_storing and not _lies_in(_innermost(stack), _AMONG_RANKS + _FOR_JOB):
            return True
    return False


def whereabouts(trainer: threading.Thread, iteration: int) -> Whereabouts:
    """Where the training thread is: the innermost line of the user's, or ours if it waits for other ranks."""
    stacks = _stacks()
    own = stacks.pop(trainer)
    is_waiting = _lies_in(_innermost(own), _AMONG_RANKS + _FOR_JOB + _BACKWARD)
    if is_waiting:
        shown = next((frame for frame in reversed(own) if _lies_in(frame, (_ENGINE,))), own[-1])
    else:
        inside = own[max(index for index, frame in enumerate(own) if _lies_in(frame, (_ENGINE,))) :]
        shown = next((frame for frame in reversed(inside) if not _lies_in(frame, _NOT_USERS)), own[-1])
    is_fetching = any(frame.filename == str(_ENGINE / "data/workers.py") for frame in own)
    place = "waiting for the loader's workers" if is_fetching else f"in {shown.name} ({shown.filename}:{shown.lineno})"
    texts = (
        f"Thread {each.name}:\n{''.join(traceback.format_list(stack))}"
        for each, stack in ({trainer: own} | stacks).items()
    )
    return Whereabouts(iteration, is_waiting, place, "".join(texts))


def who_is_late(ranks: list[Whereabouts | None]) -> str:
    """A sentence that names the rank which holds up the others. None is a rank that has not answered."""
    silent = [str(rank) for rank, found in enumerate(ranks) if found is None]
    if silent:
        return f"Rank {', '.join(silent)} is late and does not answer: it is stopped or gone, or holds Python's lock."
    answers = {rank: found for rank, found in enumerate(ranks) if found is not None}
    working = {rank: found for rank, found in answers.items() if not found.is_waiting} or answers
    rank, found = min(working.items(), key=lambda item: item[1].iteration)
    return f"{f'Rank {rank} is late. ' * (len(ranks) > 1)}It is in iteration {found.iteration}, {found.place}."
