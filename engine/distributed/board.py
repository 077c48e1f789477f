"""Where the ranks' threads leave word for each other: the store, which no collective blocks."""

from __future__ import annotations

import json
import time
from typing import Any

from .world import World


class Board:
    """No call waits long. If the store has gone with its rank, nothing is found."""

    def __init__(self, world: World, name: str) -> None:
        self._world, self._prefix = world, f"engine/{name}/"
        self._own: dict[str, Any] = {}

    def post(self, key: str, value: Any) -> None:
        self._own[key] = value
        self._world.ask_store(lambda store: store.set(self._prefix + key, json.dumps(value)))

    def read(self, keys: list[str]) -> list[Any]:
        """None for a key that nobody has posted."""

        def ask(store: Any) -> list[Any]:
            return [
                json.loads(store.get(self._prefix + key)) if store.check([self._prefix + key]) else None for key in keys
            ]

        found = self._world.ask_store(ask) or [None] * len(keys)
        return [self._own.get(key, value) for key, value in zip(keys, found, strict=True)]

    def await_all(self, keys: list[str], seconds: float) -> list[Any]:
        deadline = time.monotonic() + seconds
        while None in (found := self.read(keys)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found
