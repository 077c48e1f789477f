"""The messages by which the ranks add gradients in a fixed order.

A message has a row for each rank. An all-to-all hands each rank its row of every rank's message, and it adds those to
its slice of the sum in the order of the ranks. So each element goes through the very additions that one process makes.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..trees import as_real
from ..wrappers import local
from .world import World

Gradients = dict[nn.Parameter, torch.Tensor]

# What a micro-batch without a gradient adds. 0.0 would turn a sum of -0.0 into 0.0.
_NOTHING = -0.0
_ALIGNMENT = 128  # In elements. A kernel may go by a tensor's address, which on one process is a new allocation's.


class GradientSlice(ABC):
    """This rank's slice of the gradient sums of some parameters, which have one type and device.

    Call `send` and then `settle` once in each round. A subclass says how the gradients are laid out in rows of `width`
    numbers, and how the sums come out again.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], width: int, world: World) -> None:
        self.parameters = list(parameters)
        self._world = world
        self._shape = (world.size, width)
        self._type = parameters[0].dtype.to_real()
        self._device = parameters[0].device
        self.size = world.size * width * self._type.itemsize  # Of a message, in bytes.
        self._total: torch.Tensor | None = None
        self._arriving: tuple[Any, torch.Tensor] | None = None

    def _empty(self) -> torch.Tensor:
        return torch.empty(self._shape, dtype=self._type, device=self._device)

    @abstractmethod
    def _pack(self, gradients: Gradients) -> torch.Tensor:
        """A message of its parameters' gradients, which it takes out of `gradients`."""

    def send(self, gradients: Gradients, live: int) -> None:
        """Start an exchange, in which the first `live` ranks count. `settle` must follow."""
        outgoing, incoming = self._pack(gradients), self._empty()
        self._arriving = dist.all_to_all_single(incoming, outgoing, async_op=True), incoming[:live]

    def settle(self) -> None:
        """Wait for the exchange that `send` has started, and add the rows that have arrived."""
        assert self._arriving is not None
        (work, incoming), self._arriving = self._arriving, None
        work.wait()
        rows = list(incoming)
        if self._total is None:
            self._total = rows.pop(0).clone() if len(rows) == 1 else rows.pop(0) + rows.pop(0)
        for row in rows:
            self._total.add_(row)


class WholeSlice(GradientSlice):
    """For parameters that every rank has whole. They lie one after another, and the rows cut across them."""

    def __init__(self, parameters: Sequence[nn.Parameter], world: World) -> None:
        self._counts = [each.numel() * (1 + each.is_complex()) for each in parameters]
        self._starts = [0, *accumulate(count + -count % _ALIGNMENT for count in self._counts)]
        super().__init__(parameters, -(-self._starts[-1] // world.size), world)
        self.message: torch.Tensor | None = None  # The last one, whose memory the whole sums can have.

    def _places(self, message: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Each parameter with the view of `message` that holds its gradient."""
        flat = message.view(-1)
        for parameter, start, count in zip(self.parameters, self._starts, self._counts, strict=False):
            yield parameter, flat[start : start + count].view(as_real(parameter.detach()).shape)

    def _pack(self, gradients: Gradients) -> torch.Tensor:
        message = self.message = self._empty()
        for parameter, place in self._places(message):
            gradient = gradients.pop(parameter, None)
            place.fill_(_NOTHING) if gradient is None else place.copy_(as_real(gradient))
        return message

    def wholes(self) -> Gradients:
        """The whole sums, each laid out as its parameter is. A collective."""
        assert self._total is not None
        gathered, sums = self._empty() if self.message is None else self.message, {}
        if gathered.is_cpu:  # gloo gathers by way of a copy, which takes as long again.
            gathered[self._world.rank] = self._total
            for work in [dist.broadcast(row, rank, async_op=True) for rank, row in enumerate(gathered)]:
                work.wait()
        else:
            dist.all_gather(list(gathered), self._total)
        self._total = self.message = None
        for parameter, place in self._places(gathered):
            whole = torch.view_as_complex(place) if parameter.is_complex() else place
            sums[parameter] = whole if parameter.is_contiguous() else torch.empty_like(parameter).copy_(whole)
        return sums


class ShardSlice(GradientSlice):
    """For FSDP's parameters. A shard's row has its rows of each, with padding where it has fewer than the first.

    The replicas of a shard each add a part of that row, so a message is no larger for them.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], world: World) -> None:
        mesh = world.mesh_of(parameters[0])
        self._replicas = mesh.replica.among
        self._shards = mesh.shard.among
        self._pieces = [
            -(-each.shape[0] // self._shards) * math.prod(each.shape[1:]) * (1 + each.is_complex())
            for each in parameters
        ]
        self._pieces.append(-sum(self._pieces) % self._replicas)
        super().__init__(parameters, sum(self._pieces) // self._replicas, world)

    def _pack(self, gradients: Gradients) -> torch.Tensor:
        """The message of an all-to-all: a row for each rank, with its pieces. It empties `gradients`."""
        message = self._empty().view(self._shards, sum(self._pieces))
        for parameter, columns in zip(self.parameters, message.split(self._pieces, dim=1), strict=False):
            gradient = gradients.pop(parameter, None)
            if gradient is None or not gradient.numel():
                columns.fill_(_NOTHING)
                continue
            flat, width = as_real(gradient).reshape(-1), columns.shape[1]
            rows, rest = divmod(len(flat), width)
            columns[:rows] = flat[: rows * width].view(rows, width)
            if rest:
                columns[rows, :rest] = flat[rows * width :]
        return message.view(self._shards, self._replicas, self._shape[1]).transpose(0, 1).reshape(self._shape)

    def shards(self) -> Gradients:
        """This rank's part of each sum, as a plain tensor. With replicas, a collective."""
        assert self._total is not None
        total, sums = self._total, {}
        if self._replicas > 1:
            total = total.new_empty(self._replicas, len(total))
            dist.all_gather(list(total), self._total, self.parameters[0].device_mesh.get_group(0))  # type: ignore[attr-defined]
        for parameter, flat in zip(self.parameters, total.view(-1).split(self._pieces), strict=False):
            like = as_real(local(parameter))
            part = flat[: like.numel()].view(like.shape)
            sums[parameter] = torch.view_as_complex(part) if parameter.is_complex() else part
        return sums


class Exchanges:
    """The exchanges that are under way. They are waited for late, so that a device computes in the meantime."""

    def __init__(self) -> None:
        self._slices: deque[GradientSlice] = deque()

    def send(self, message: GradientSlice, gradients: Gradients, live: int, room: int) -> None:
        """Earlier messages are waited for until they hold no more than `room` bytes together with this one."""
        while self._slices and (
            message in self._slices or sum(each.size for each in self._slices) + message.size > room
        ):
            self._slices.popleft().settle()
        message.send(gradients, live)
        self._slices.append(message)

    def settle(self) -> None:
        """Wait for all of them."""
        while self._slices:
            self._slices.popleft().settle()
