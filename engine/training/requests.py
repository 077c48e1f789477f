"""What hooks have asked for and the loop has not yet done, agreed among the ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..checkpoint.history.request import SaveRequest
from ..checkpoint.history.retention import RECOVERY
from ..distributed.world import World

Message = tuple[str, Any]


class Requests:
    """A request from one rank is posted when its window ends, and acts on all when the next one does.

    In between it travels by an asynchronous all-reduce, so no step waits for it.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self.evaluation = False
        self.saves: list[SaveRequest] = []
        # Asked for at the checkpoint that the run resumed from. A crash may have come between their commits.
        self.served: list[SaveRequest] = []
        self.at_end: dict[str, SaveRequest] = {}
        self.stop: dict[str, Any] | None = None
        self.interrupt: int | None = None
        self._outbox: list[Message] = []
        self._posted: list[Message] = []
        self._answer: Callable[[], bool] | None = None

    def add(self, kind: str, content: Any, all_ranks: bool) -> None:
        if not all_ranks and self._world.size > 1:
            self._outbox.append((kind, content))
        elif kind == "evaluation":
            self.evaluation = True
        elif kind == "save":
            self.saves.append(SaveRequest(**content))
        elif kind == "at_end":
            self.at_end[SaveRequest(**content).policy.series] = SaveRequest(**content)
        elif kind == "stop":
            self.stop = self.stop if self.stop and self.stop["by"] else content
        else:
            self.interrupt = self.interrupt or content

    def post(self, interrupt: int | None) -> None:
        self._posted, self._outbox = self._outbox + ([("interrupt", interrupt)] if interrupt else []), []
        self._answer = self._world.any_later(bool(self._posted))

    def collect(self) -> None:
        answer, self._answer = self._answer, None
        if answer is not None and answer():
            for messages in self._world.gather(self._posted):
                for kind, content in messages:
                    self.add(kind, content, all_ranks=True)

    def begin_run(self) -> None:
        self.at_end, self.interrupt, self._answer = {}, None, None

    def state_dict(self, serving: list[SaveRequest]) -> dict[str, Any]:
        def lasting(requests: list[SaveRequest]) -> list[dict[str, Any]]:
            return [dataclasses.asdict(request) for request in requests if request.series != RECOVERY]

        # Only a stop that names its hook holds after a resume. Any other is served by this very save.
        stop = self.stop if self.stop and self.stop["by"] else None
        return {"evaluation": self.evaluation, "saves": lasting(self.saves), "served": lasting(serving), "stop": stop}

    def outbox_state(self) -> list[Message]:
        return [(kind, content) for kind, content in self._outbox if kind != "save" or content["series"] != RECOVERY]

    def load_state_dict(self, state: Mapping[str, Any], outbox: list[Message]) -> None:
        self.evaluation, self.stop, self._outbox = state["evaluation"], state["stop"], list(outbox)
        self.saves = [SaveRequest(**fields) for fields in state["saves"]]
        self.served = [SaveRequest(**fields) for fields in state["served"]]
