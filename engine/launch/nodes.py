"""How the launchers of a job find each other, and agree on what follows an attempt.

They meet by torch's elastic rendezvous, at the start and whenever a node leaves or joins. In between they keep their
places, so a restart waits for no rendezvous. The first node leads: it has rank 0 and the ranks' store, and it judges.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from ..errors import EngineError
from .options import LaunchOptions, is_loopback
from .policy import History, NodeReport, Order, Verdict

Judge = Callable[[Sequence[NodeReport]], Verdict]

LOOPBACK = "127.0.0.1"
_PAUSE = 0.02
_BEAT_SECONDS = 0.5
_STORE_ERRORS = (dist.DistError, rendezvous.RendezvousConnectionError)


class Place(NamedTuple):
    """This node's place in one attempt."""

    node: int
    sizes: Sequence[int]  # Each node's ranks.
    store: tuple[str, int]  # Where they meet. It is new for each attempt, and so has no dead rank's address.
    history: History


class JobOverError(Exception):
    """The job has ended while this node was waiting to join."""


class OneNode:
    """A job on this node alone, whose sockets all stay on loopback. `Nodes` has the same methods."""

    def __init__(self, nproc: int) -> None:
        self.name = socket.gethostname()
        self._nproc = nproc
        self._store: Any = None

    def meet(self, last: Verdict) -> Place:
        """Wait until the ranks can start."""
        self._store = _serve_store(LOOPBACK, 0)
        return Place(0, [self._nproc], (LOOPBACK, self._store.port), last.history)

    def exchange(self, found: set[Order]) -> set[Order]:
        """While the ranks run: tell the other nodes what this one has found. Returns what all have."""
        return found

    def agree(self, report: NodeReport, judge: Judge) -> Verdict:
        """Once this node's ranks have ended: wait for the others', and return the verdict on them all."""
        return judge([report])


class _Member(NamedTuple):
    """What a node tells the others when they meet. They are sorted by this."""

    is_guest: bool  # The endpoint's node comes first, since it is the one that is there as long as the job runs.
    place: int
    name: str
    nproc: int
    history: History


class Nodes(OneNode):
    """A job on several nodes."""

    def __init__(self, nproc: int, options: LaunchOptions, say: Callable[[str], None]) -> None:
        super().__init__(nproc)
        assert options.endpoint is not None
        self._options = options
        self._host, self._port = options.endpoint
        self._say = say
        self._is_at_endpoint = _is_own_address(self._host) if options.is_host is None else options.is_host
        self._patience = options.times["keep_alive_interval"] * options.times["keep_alive_max_attempt"]
        self._server: Any = None  # The endpoint's store, if this process has it.
        self._handler: Any = None  # None while the endpoint is away.
        self._round: Any = None  # The store of the nodes that have met.
        self._members: list[_Member] = []
        self._node = self._attempt = 0
        self._orders: set[Order] = set()  # Those of this attempt that all nodes can know.
        self._beats: dict[int, tuple[int, float]] = {}  # Each node's last count, and when that was first seen.
        self._beaten_at = 0.0

    # Before an attempt

    def meet(self, last: Verdict) -> Place:
        """Find this node's place in the next attempt.

        The nodes regroup first if `last` says so, or if the store is lost.
        """
        regroups = last.regroups
        while True:
            try:
                if regroups or self._handler is None:
                    self._regroup(last.history)
                place = self._begin_attempt(max((each.history for each in self._members), key=_attempts), last.history)
                if place is not None:
                    return place
            except _STORE_ERRORS:
                self._handler = None
            except (rendezvous.RendezvousClosedError, rendezvous.RendezvousGracefulExitError):
                raise JobOverError from None
            except rendezvous.RendezvousTimeoutError:
                waited, wanted = self._options.times["join_timeout"], self._options.min_nodes
                raise EngineError(f"Fewer than {wanted} nodes have come to {self._endpoint} in {waited} s.") from None
            regroups = True

    @property
    def _endpoint(self) -> str:
        return f"{self._host}:{self._port}"

    def _regroup(self, history: History) -> None:
        """Go through torch's rendezvous, and put the nodes in order. The one that serves the store is first."""
        options = self._options
        if self._handler is None:
            self._handler = self._connect()
        met = self._handler.next_rendezvous()
        self._round, self._attempt = met.store, 0
        place = met.rank if options.node_rank is None else options.node_rank
        own = _Member(self._server is None, place, self.name, self._nproc, history)
        met.store.set(f"member/{met.rank}", pickle.dumps(own))
        members = [pickle.loads(met.store.get(f"member/{rank}")) for rank in range(met.world_size)]
        order = sorted(range(met.world_size), key=lambda rank: (*members[rank][:2], rank))
        self._members, self._node = [members[rank] for rank in order], order.index(met.rank)
        self._say(
            f"This is node {self._node} of {len(order)}, with {sum(each.nproc for each in members)} rank(s) in all."
        )

    def _connect(self) -> Any:
        """The rendezvous at the endpoint. Whichever launcher on that node comes first serves it."""
        options = self._options
        if self._server is None and self._is_at_endpoint:
            with contextlib.suppress(OSError, dist.DistError):  # The port is taken.
                self._server = _serve_store(self._host, self._port)
        self._await_endpoint()
        store = TCPStore(self._host, self._port, timeout=timedelta(seconds=options.times["read_timeout"]))
        nodes = options.min_nodes, options.max_nodes
        parameters = rendezvous.RendezvousParameters(
            "c10d", self._endpoint, options.job_id, *nodes, local_addr=options.address or self.name, **options.times
        )
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Else it starts a store for the ranks too.
        return create_handler(store, C10dRendezvousBackend(store, options.job_id), parameters)

    def _await_endpoint(self) -> None:
        """torch would wait too, but in C, where no signal ends it."""
        seconds = self._options.times["join_timeout"]
        deadline, is_first = time.monotonic() + seconds, True
        while True:
            try:
                socket.create_connection((self._host, self._port), timeout=5).close()
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    cause = error.strerror or error
                    raise EngineError(
                        f"No launcher has answered at {self._endpoint} for {seconds} s: {cause}."
                    ) from None
            if is_first:
                self._say(f"Waiting for the launcher at {self._endpoint}.")
            is_first = False
            time.sleep(0.2)

    def _begin_attempt(self, *histories: History) -> Place | None:
        """None if the leader is lost before it has said where the ranks meet."""
        self._attempt += 1
        self._orders = set()
        self._beats = {}
        if not self._node:
            address = self._options.address or (self._host if self._is_at_endpoint else socket.getfqdn())
            self._store = _serve_store(address, 0)
            self._post("store", (address, self._store.port))
        store = self._await("store", node=0)
        sizes = [each.nproc for each in self._members]
        return store and Place(self._node, sizes, store, max(histories, key=_attempts))

    # During an attempt

    def exchange(self, found: set[Order]) -> set[Order]:
        """Without the endpoint or the leader, rank 0 is gone too."""
        try:
            if self._handler is not None:
                return self._exchange(found)
        except _STORE_ERRORS:
            self._handler = None
        return found | {Order.PEER_LOST} | ({Order.TAKE_OVER} if self._node else set())

    def _exchange(self, found: set[Order]) -> set[Order]:
        if self._beat():
            watched = [0] if self._node else range(1, len(self._members))
            if any(map(self._is_lost, watched)):
                found = found | {Order.PEER_LOST} | ({Order.TAKE_OVER} if self._node else set())
            if not self._node and self._handler.num_nodes_waiting():
                found = found | {Order.MAKE_ROOM}
        key = self._key("orders")
        self._round.append(key, "".join(f"{order.name} " for order in found - self._orders))  # It makes the key too.
        self._orders = {Order[name] for name in self._round.get(key).decode().split()}
        return self._orders

    def _beat(self) -> bool:
        """Show that this node is there, if that is due. Returns whether it was."""
        if time.monotonic() - self._beaten_at < _BEAT_SECONDS:
            return False
        self._beaten_at = time.monotonic()
        self._round.add(f"beat/{self._node}", 1)
        return True

    def _is_lost(self, node: int) -> bool:
        """It goes by this node's clock alone."""
        count, now = self._round.add(f"beat/{node}", 0), time.monotonic()
        if node not in self._beats or self._beats[node][0] != count:
            self._beats[node] = count, now
        return now - self._beats[node][1] > self._patience

    # After an attempt

    def agree(self, report: NodeReport, judge: Judge) -> Verdict:
        """A node that can't hear the leader's verdict judges by what it knows."""
        verdict = None
        try:
            if self._handler is not None:
                verdict = self._follow(report) if self._node else self._lead(report, judge)
        except _STORE_ERRORS:
            self._handler = None
        return verdict or judge([NodeReport(self._members[0].name, None), report])

    def _lead(self, report: NodeReport, judge: Judge) -> Verdict:
        """On the first node: gather the reports, judge, and post the verdict. A silent node counts as lost."""
        others = range(1, len(self._members))
        reports = [self._await(f"report/{node}", node) or NodeReport(self._members[node].name, None) for node in others]
        verdict = judge([report, *reports])
        self._post("verdict", verdict)
        if verdict.status is not None or report.is_leaving:  # The store may go with this process.
            for node in (node for node, each in zip(others, reports, strict=True) if each.ranks is not None):
                self._await(f"heard/{node}", node)
        if verdict.status is not None:
            are_waiting = self._handler.num_nodes_waiting()
            self._handler.shutdown()
            time.sleep(2.5 if are_waiting else 0)  # They look once a second.
        return verdict

    def _follow(self, report: NodeReport) -> Verdict | None:
        self._post(f"report/{self._node}", report)
        verdict: Verdict | None = self._await("verdict", node=0)
        with contextlib.suppress(*_STORE_ERRORS):
            self._post(f"heard/{self._node}", True)
        return verdict

    def _key(self, name: str) -> str:
        return f"{self._attempt}/{name}"

    def _post(self, name: str, value: object) -> None:
        self._round.set(self._key(name), pickle.dumps(value))

    def _await(self, name: str, node: int) -> Any:
        """What `node` posts under this name, or None if it is lost first."""
        while not self._round.check([self._key(name)]):
            if self._beat() and self._is_lost(node):
                return None
            time.sleep(_PAUSE)
        return pickle.loads(self._round.get(self._key(name)))


def _attempts(history: History) -> int:
    return history.attempts


def _is_own_address(host: str) -> bool:
    """Whether a socket can be bound to it."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


def _serve_store(host: str, port: int) -> Any:
    """A store that others reach at `host`. By itself, torch's listens on every interface."""
    if not is_loopback(host):
        return TCPStore(host, port, is_master=True, wait_for_workers=False)
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
