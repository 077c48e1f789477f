"""Errors whose message says all there is to say. The command line shows them without a traceback."""

from __future__ import annotations

import difflib
import importlib
import signal
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from .redaction import hide, safe_lines


class EngineError(RuntimeError):
    """Bad input, or a fault of the surroundings. The message names the cause and the place, and shows no secret."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(hide(each) if isinstance(each, str) else each for each in arguments))


class ConfigError(EngineError, ValueError):
    """A config or an argument is wrong."""


class FolderInUseError(EngineError):
    """Another run has the folder."""


class PeerError(EngineError):
    """Another rank has failed or is gone, and this one can't go on without it."""


class CheckpointError(EngineError):
    """A checkpoint can't be saved or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not what was saved, so `resume` may fall back to an earlier one."""


class DivergedError(EngineError):
    """Training has met a NaN or an infinity. The arguments are the message and the iteration."""

    def __str__(self) -> str:
        return str(self.args[0])


class DivergedStateError(DivergedError, CheckpointError):
    """A state was not saved, since it holds NaN."""


def as_shown(error: EngineError) -> str:
    """An error with its notes, as the command line shows it."""
    return safe_lines("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))


def add_note(error: BaseException, note: str, otherwise: Callable[[str], None]) -> None:
    """Have a line printed below an error's traceback. Python 3.10 has no notes, so there `otherwise` gets the line."""
    if sys.version_info >= (3, 11):
        error.add_note(hide(note))
    else:
        otherwise(note)


def nearest(name: object, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name).lower()[:200], by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence to follow an error about `name`: the nearest valid name, or else all of them."""
    names = sorted(known)
    match = nearest(name, names)
    if match:
        return f" Did you mean {match!r}?"
    return f" Choose from: {first_few(names, 25)}." if names else ""


def first_few(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def missing_extra(package: str, extra: str) -> EngineError:
    """The error for an optional `package` that is not installed. It names the extra that brings it."""
    return EngineError(f"{package} is not installed. In your clone of trainer-engine, run: pip install '.[{extra}]'")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(error.name or module, extra) from error


def signal_name(number: int) -> str:
    """Such as `SIGKILL`. A real-time signal has no name, and goes by its number."""
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
