"""Lets a command run the user's own program, and take over the trainer that it builds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Protocol

from ..config.loading import LoadedConfig
from ..config.tree import Config
from ..errors import ConfigError
from ..training.start import StartOptions


class Takeover(Protocol):
    """What a trainer calls in place of loading its config and of training. A `device` wins over the program's."""

    device: str | None

    def load_config(
        self,
        file: Any,
        mapping: Mapping[str, Any] | None,
        options: Mapping[str, Any] | None,
        modify: Callable[[Config], Config | None] | None,
        arguments: Mapping[str, Any],
    ) -> LoadedConfig: ...

    def train(self, trainer: Any, options: StartOptions) -> NoReturn: ...


_OWNER = "ENGINE_TAKEOVER_PID"  # In the environment, so that a process which the program starts has it too.
_takeovers: list[Takeover | None] = [None]


@contextlib.contextmanager
def taken_over(by: Takeover | None) -> Iterator[None]:
    """Inside, trainers turn to `by`, or with None do their usual work."""
    _takeovers.append(by)
    _tell_children()
    try:
        yield
    finally:
        _takeovers.pop()
        _tell_children()


def _tell_children() -> None:
    if _takeovers[-1] is None:
        os.environ.pop(_OWNER, None)
    else:
        os.environ[_OWNER] = str(os.getpid())


def current_takeover() -> Takeover | None:
    """The takeover under way. In another process a trainer would train for real, so there it is refused."""
    if os.environ.get(_OWNER) not in (None, str(os.getpid())):
        raise ConfigError(
            "engine replay can't follow a script into the processes that it starts. Have the script be one rank, "
            "and run: engine launch --nproc N -m engine replay ..."
        )
    return _takeovers[-1]
