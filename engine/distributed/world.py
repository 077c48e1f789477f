"""The ranks of a job. On one process, nothing here costs anything."""

from __future__ import annotations

import contextlib
import io
import math
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..errors import EngineError, PeerError
from ..process.native_threads import guard_forks_and_exit
from ..process.threads import start_thread
from ..torch_private import set_timeout
from ..wrappers import is_sharded

T = TypeVar("T")

_WORLDS: weakref.WeakKeyDictionary[Any, World] = weakref.WeakKeyDictionary()
_FIRST_FAILURE = "first_failure"
_STORE_SECONDS = 2.0  # The longest wait for one answer of the store.
_MEETING_SECONDS = 5.0  # The longest wait for the other ranks to fail too.
# gloo raises a plain RuntimeError: with the path of its source file, or on a connection that had timed out before.
_GLOO_MARKS = ("/gloo/", "timeout caused pair closure")


class _Packer(pickle.Pickler):
    """A plain pickle puts a tensor on its sender's GPU, where it fits none of ours and starts a CUDA context."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda and not is_sharded(value):
            return _on_own_gpu, (value.detach().cpu(),)
        return NotImplemented


def _on_own_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """Unpickles a tensor that was on its sender's GPU."""
    return tensor.cuda()


def _packed(value: Any) -> bytes:
    stream = io.BytesIO()
    _Packer(stream).dump(value)
    return stream.getvalue()


def is_lost_contact(error: BaseException) -> bool:
    """Whether `error` only says that another rank is gone."""
    is_gloos = type(error) is RuntimeError and any(mark in str(error) for mark in _GLOO_MARKS)
    return is_gloos or isinstance(error, dist.DistError)


@contextlib.contextmanager
def unless_contact_is_lost() -> Iterator[None]:
    """Around a collective that a rank can do without. The next one raises that error again."""
    try:
        yield
    except RuntimeError as error:
        if not is_lost_contact(error):
            raise


def _within(seconds: float, ask: Callable[[], T]) -> T | None:
    """The store's answer, or None. If the rank that holds it is frozen, no timeout of its own ends the call."""
    answers: list[T] = []

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            answers.append(ask())

    start_thread("store", run).join(seconds)
    return answers[0] if answers else None


class Share(NamedTuple):
    """The data is dealt out among `among` readers, and this rank is the `turn`-th of them, from 0."""

    turn: int
    among: int


WHOLE = Share(0, 1)


class Mesh(NamedTuple):
    """This rank's place in a grid of all ranks with two named axes.

    Under DDP every rank is a replica with one shard, and under plain FSDP there is one replica. The ranks of a replica
    are neighbours, so that they share a node's fast links.
    """

    replica: Share  # Which copy of the model it helps to hold.
    shard: Share  # Which part of each parameter it has.

    def for_torch(self, device: torch.device, timeout: float) -> Any:
        """The `DeviceMesh` that FSDP shards over, on which a rank waits `timeout` seconds. A collective."""
        from torch.distributed.device_mesh import init_device_mesh

        if self.replica.among == 1:
            mesh = init_device_mesh(device.type, (self.shard.among,))
        else:
            mesh = init_device_mesh(device.type, (self.replica.among, self.shard.among), mesh_dim_names=self._fields)
        for group in mesh.get_all_groups():
            if group is not dist.group.WORLD:  # A new group has torch's default, and not that one's.
                set_timeout(group, timeout)
        return mesh


def in_turn(shares: Sequence[Sequence[T]]) -> list[T]:
    """What the ranks have taken in turn, in the order that one process would have it."""
    return [share[turn] for turn in range(max(map(len, shares))) for share in shares if turn < len(share)]


class World:
    """The ranks of a job: this one's place among them, and the small messages that they exchange.

    `share` is this rank's part of the data, and `mesh` its part of the model. The other methods are collectives unless
    they say otherwise, so every rank must call them in the same order. They go over a gloo group of their own, and so
    never wait for a GPU or get between its collectives.
    """

    def __init__(
        self, group: Any = None, *, background: World | None = None, store: Any = None, timeout: float = math.inf
    ) -> None:
        self._group = group
        self.timeout = timeout  # The seconds that a rank waits for the others.
        self._store = store
        self.rank: int = 0 if group is None else dist.get_rank()
        self.size: int = 1 if group is None else dist.get_world_size()
        self.is_main = self.rank == 0
        self.share = Share(self.rank, self.size)
        self.has_failed = False
        self._meetings = 0
        # Two threads can't share a group, so the checkpoint writer has another.
        self.background = background or self

    @classmethod
    def current(cls, timeout: float = 600, store: Any = None) -> World:
        """The ranks of torch.distributed's default group, or this process alone."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        guard_forks_and_exit()
        if dist.get_world_size() == 1:
            return cls()
        if dist.group.WORLD not in _WORLDS:
            groups = [dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)) for _ in range(2)]
            _WORLDS[dist.group.WORLD] = cls(groups[0], background=cls(groups[1]), store=store, timeout=timeout)
        return _WORLDS[dist.group.WORLD]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """A block in which this rank is the only one, and so the first. Its `share` of the data stays."""
        found = dict(vars(self))
        vars(self).update(vars(World()), share=self.share)
        try:
            yield
        finally:
            vars(self).update(found)

    def mesh(self, shards: int) -> Mesh:
        """The grid in which each parameter is cut into `shards` parts."""
        return Mesh(replica=Share(self.rank // shards, self.size // shards), shard=Share(self.rank % shards, shards))

    def mesh_of(self, tensor: Any) -> Mesh:
        """The grid over which a tensor lies, whoever has sharded it. All ranks are replicas of a plain one."""
        return self.mesh(tensor.device_mesh.shape[-1] if is_sharded(tensor) else 1)

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, on the value's device. It goes through the default group, and so waits for no GPU."""
        if self.size > 1:
            value = value.clone()
            dist.all_reduce(value)
        return value

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        """The mean over ranks, as `sum` gives the sum."""
        return value if self.size == 1 else self.sum(value / self.size)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, _packed(value), group=self._group)
        return list(map(pickle.loads, values))

    def gather_on_main(self, value: T) -> list[T]:
        """Every rank's value on rank 0. Other ranks get their own alone."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.gather_object(_packed(value), values if self.is_main else None, dst=0, group=self._group)
        return list(map(pickle.loads, values)) if self.is_main else [value]

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value that the rank `source` has, on every rank."""
        if self.size == 1:
            return value
        box = [_packed(value) if self.rank == source else b""]
        dist.broadcast_object_list(box, src=source, group=self._group)
        return value if self.rank == source else pickle.loads(box[0])

    def pass_on(self, tensor: torch.Tensor, chain: Sequence[int]) -> None:
        """Fill a tensor on the CPU from the first rank of `chain`, by way of each next one. Only those call this."""
        turn = chain.index(self.rank)
        if turn and tensor.numel():
            dist.recv(tensor, chain[turn - 1], group=self._group)
        if turn + 1 < len(chain) and tensor.numel():
            dist.send(tensor, chain[turn + 1], group=self._group)

    def any(self, flag: bool) -> bool:
        """Whether any rank has `flag` set."""
        return flag if self.size == 1 else self.any_later(flag)()

    def any_each(self, flags: list[bool]) -> list[bool]:
        """For each of `flags`, whether any rank has it set."""
        if self.size == 1:
            return flags
        totals = torch.tensor(flags, dtype=torch.int32, device="cpu")
        dist.all_reduce(totals, group=self._group)
        return list(map(bool, totals.tolist()))

    def any_later(self, flag: bool) -> Callable[[], bool]:
        """Start asking whether any rank has `flag` set. The result waits for the answer."""
        if self.size == 1:
            return lambda: flag
        total = torch.tensor([int(flag)], device="cpu")
        work = dist.all_reduce(total, group=self._group, async_op=True)

        def answer() -> bool:
            work.wait()
            return bool(total.item())

        return answer

    def differs(self, number: int) -> bool:
        """Whether the ranks have different numbers. It takes one exchange, where `gather` takes two."""
        extremes = torch.tensor([number, -number], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self._group)
        return bool(extremes.sum().item())

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. If `action` fails on one rank it fails on all, with the same cause."""
        if self.size == 1:
            return [action()]
        outcome: tuple[Any, Exception | None]
        own: Exception | None = None
        try:
            outcome = action(), None
        except Exception as error:
            own = error
            is_ours = type(error).__module__ == EngineError.__module__
            outcome = None, error if is_ours else PeerError(f"Rank {self.rank} failed: {error!r}")
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                raise own or failure
        results: list[Any] = [result for result, _ in outcomes]
        return results

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result or its error."""
        return self.on_each(lambda: action() if self.is_main else None)[0]  # type: ignore[return-value]

    def ask_store(self, ask: Callable[[Any], T]) -> T | None:
        """From any thread, and no collective. None on one process, or if the store does not answer soon."""
        if self.size == 1:
            return None
        return _within(_STORE_SECONDS, lambda: ask(self._store or dist.group.WORLD.get_group_store()))  # type: ignore[union-attr]

    def all_have_failed_at(self, place: str) -> bool:
        """After an error: whether every rank comes to ask this for the same `place` soon. All get the same answer.

        Only then can they go on with collectives. This goes through the store, since the others may be inside one.
        """
        if self.size == 1:
            return True
        self._meetings += 1
        key = f"engine/failed/{self._meetings}/{place}"

        def meet() -> bool:
            store = self._store or dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
            deadline = time.monotonic() + min(self.timeout, _MEETING_SECONDS)
            count = store.add(key, 1)
            while count < self.size and time.monotonic() < deadline:
                time.sleep(0.02)
                count = store.add(key, 0)
            return bool(store.compare_set(f"{key}/all", "", "yes" if count == self.size else "no") == b"yes")

        return bool(_within(_MEETING_SECONDS + _STORE_SECONDS, meet))

    def first_failure(self, error: BaseException) -> str | None:
        """The cause, if `error` only says that another rank is gone. Any other error is noted as such a cause.

        This is no collective, and the store may be gone with the rank that held it.
        """
        if self.size == 1:
            return None
        self.has_failed = True
        is_echo = is_lost_contact(error)

        def ask() -> str | None:
            if not is_echo:
                own = f"Rank {self.rank} failed first: {type(error).__name__}: {error}"
                self._store.compare_set(_FIRST_FAILURE, "", own)
            elif self._store.check([_FIRST_FAILURE]):
                return str(self._store.get(_FIRST_FAILURE).decode())
            return None

        cause = None if self._store is None else _within(_STORE_SECONDS, ask)
        if cause:
            return cause
        if not is_echo:
            return None
        if "NCCL" in str(error):  # It may be the setup, such as two ranks on one GPU, and the last line says so.
            return f"NCCL failed on rank {self.rank}, or another rank has died or hangs: {error}"
        detail = str(error).partition("\n")[0].partition(". This is typically")[0]
        return f"Rank {self.rank} lost contact with another rank, which has died or hangs: {detail}"
