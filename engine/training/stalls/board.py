"""Where the ranks' watchdogs leave word for each other: the store, which a hung collective does not block."""

from __future__ import annotations

import json
import time
from typing import Any

from ...distributed.world import World

_PREFIX = "engine/stall/"


class Board:
    """No call waits long. If the store has gone with its rank, nothing is found."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._own: dict[str, Any] = {}

    def post(self, key: str, value: Any) -> None:
        self._own[key] = value
        self._world.ask_store(lambda store: store.set(_PREFIX + key, json.dumps(value)))

    def read(self, keys: list[str]) -> list[Any]:
        """None for a key that nobody has posted."""

        def ask(store: Any) -> list[Any]:
            return [json.loads(store.get(_PREFIX + key)) if store.check([_PREFIX + key]) else None for key in keys]

        found = self._world.ask_store(ask) or [None] * len(keys)
        return [self._own.get(key, value) for key, value in zip(keys, found, strict=True)]

    def await_all(self, keys: list[str], seconds: float) -> list[Any]:
        deadline = time.monotonic() + seconds
        while None in (found := self.read(keys)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found
