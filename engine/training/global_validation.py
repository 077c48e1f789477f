"""With a global batch, a validation batch finds and leaves the same on whichever rank it is scored."""

from __future__ import annotations

import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from .. import rng
from ..data.feed import Feed
from ..distributed.world import World, in_turn
from ..errors import first_few
from ..optim.buffer_copy import BufferCopy
from ..reporting.log_buffer import LogBuffer
from ..storage.checksum import content_mark
from ..wrappers import named_modules
from .tally import as_number

T = TypeVar("T")


@dataclass
class GlobalValidation:
    """Seeds each batch by its position, puts the buffers back after it, and shares what it has logged."""

    seed: int
    modules: Sequence[nn.Module]  # The model, and the loss if that is one.
    log_buffer: LogBuffer
    world: World
    device: torch.device
    logger: logging.Logger
    _has_compared: bool = field(default=False, init=False)
    _named: set[Feed] = field(default_factory=set, init=False)

    def around(self, batches: Generator[T, None, None], feed: Feed) -> Generator[T, None, None]:
        """Reading it to its end is a collective."""
        world, buffers, logged = self.world, BufferCopy(*self.modules), []
        try:
            for count, batch in enumerate(batches):
                self._seed(1 + count * world.size + world.rank)
                with self.log_buffer.diverted() as rows:
                    yield batch
                logged.append(rows)
                self._compare(buffers)
                buffers.put_back()
        finally:
            batches.close()
            buffers.put_back()
        self._seed(0)
        self._share([[(key, float(as_number(value)), count) for key, value, count in rows] for rows in logged])
        if feed.splits_itself and feed not in self._named:
            self._named.add(feed)
            self.logger.warning(
                f"The bits depend on the number of ranks: the validation stream {type(feed.source.dataset).__name__} "
                "gives each rank its own share."
            )

    def _seed(self, position: int) -> None:
        rng.seed_run(rng.offset(rng.derive(self.seed, "validation"), position), self.device)

    def _share(self, own: list[list[Any]]) -> None:
        for rows in in_turn(self.world.gather(own)):
            for row in rows:
                self.log_buffer.add(*row)

    def _compare(self, buffers: BufferCopy) -> None:
        """The run's first batch alone, since it waits for the device."""
        if self._has_compared:
            return
        self._has_compared = True
        prefixes = {module: prefix for root in self.modules for prefix, module in named_modules(root)}
        if changed := [prefixes.get(module, "") + name for module, name in buffers.changed(content_mark)]:
            self.logger.warning(
                f"A validation batch has changed {first_few(changed)}. With a global batch, the buffers are put back "
                "after each, so that they don't depend on the ranks."
            )
