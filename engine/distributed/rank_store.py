"""Messages between the ranks' threads, which get through even while the training threads hang in a collective."""

from __future__ import annotations

import json
import time
from typing import Any

from .world import World


class RankStore:
    """JSON values in torch.distributed's store, under keys that begin with `name`.

    Any thread may use it, and no call waits for more than a few seconds. If the store has gone with the rank that held
    it, only this rank's own values are found.
    """

    def __init__(self, world: World, name: str) -> None:
        self._world = world
        self._prefix = f"engine/{name}/"
        self._own: dict[str, Any] = {}

    def post(self, key: str, value: Any) -> None:
        """Set a key for all ranks to read."""
        self._own[key] = value
        self._world.ask_store(lambda store: store.set(self._prefix + key, json.dumps(value)))

    def read(self, keys: list[str]) -> list[Any]:
        """The value of each key, or None for one that nobody has posted."""

        def ask(store: Any) -> list[Any]:
            return [
                json.loads(store.get(self._prefix + key)) if store.check([self._prefix + key]) else None for key in keys
            ]

        found = self._world.ask_store(ask) or [None] * len(keys)
        return [self._own.get(key, value) for key, value in zip(keys, found, strict=True)]

    def await_all(self, keys: list[str], seconds: float) -> list[Any]:
        """Read the keys until all are there, or until `seconds` have passed."""
        deadline = time.monotonic() + seconds
        found = self.read(keys)
        while None in found and time.monotonic() < deadline:
            time.sleep(0.05)
            found = self.read(keys)
        return found
