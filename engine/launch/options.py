"""What a launch is asked to do, from its flags or else from torchrun's `PET_` variables."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import ConfigError, suggest

_DEFAULT_PORT = 29400
# The settings of torch's rendezvous that `PET_RDZV_CONF` may have, in seconds or as counts, with our defaults.
_TIMES = {
    "join_timeout": 600,
    "last_call_timeout": 5,  # torch waits 30 s for more nodes. Here one that comes late costs a short restart.
    "close_timeout": 30,
    "heartbeat_timeout": 5,
    "read_timeout": 60,
    "keep_alive_interval": 5,
    "keep_alive_max_attempt": 3,
}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class LaunchOptions:
    """A launch's settings, which are the same on all nodes but for `nproc` and the last three.

    Attributes:
        nproc: The ranks on this node. None means one for each GPU.
        endpoint: The host and the port at which the nodes meet. None for a job on one node.
        job_id: Tells jobs at one endpoint apart.
        max_restarts: How many failures in a row, without progress between them, are followed by a restart.
        grace: The seconds that ranks get to save, after a signal or the loss of another rank.
        times: The settings of torch's rendezvous.
        node_rank: This node's place among the others, if the scheduler gives one.
        is_host: Whether this node is the endpoint, where its address does not tell.
        address: By which other nodes reach this one, if that is not its name.
    """

    nproc: int | None = None
    min_nodes: int = 1
    max_nodes: int = 1
    endpoint: tuple[str, int] | None = None
    job_id: str = "engine"
    max_restarts: int = 3
    grace: float = 600.0
    times: Mapping[str, int] = field(default_factory=_TIMES.copy)
    node_rank: int | None = None
    is_host: bool | None = None
    address: str | None = None

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes


def is_loopback(host: str) -> bool:
    """By how it is written. A node's own name may resolve to loopback there, and to its address elsewhere."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_rank(environment: Mapping[str, str]) -> bool:
    """Whether a launcher has started this process. Kubeflow sets `RANK` for the launcher too, but not this."""
    return "LOCAL_RANK" in environment


def is_asked_for(environment: Mapping[str, str]) -> bool:
    """Whether the variables alone ask for a launch, as those of a Kubeflow job do."""
    return not is_rank(environment) and any(environment.get(name) for name in ("PET_NPROC_PER_NODE", "PET_NNODES"))


def read_options(flags: Mapping[str, object], environment: Mapping[str, str]) -> LaunchOptions:
    """The options for the command line's `flags`, in which None means that a flag was not given.

    Raises:
        ConfigError: A value is wrong. The message names its flag or its variable.
    """

    def given(flag: str, variable: str, default: str = "") -> tuple[str, str]:
        """A value as text, and where it comes from."""
        if flags.get(flag) is not None:
            return str(flags[flag]), f"--{flag.replace('_', '-')}"
        return environment.get(variable) or default, variable

    backend = environment.get("PET_RDZV_BACKEND") or "c10d"
    if backend not in ("c10d", "static"):
        raise ConfigError(f"PET_RDZV_BACKEND is {backend!r}, but the launcher's nodes meet by c10d alone.")
    min_nodes, max_nodes = _node_range(*given("nnodes", "PET_NNODES", "1"))
    master = ":".join(filter(None, (environment.get(f"PET_MASTER_{name}") for name in ("ADDR", "PORT"))))
    times, is_host = _rendezvous_settings(environment.get("PET_RDZV_CONF", ""))
    node_rank = _count(environment["PET_NODE_RANK"], "PET_NODE_RANK", 0) if environment.get("PET_NODE_RANK") else None
    return LaunchOptions(
        nproc=_ranks(*given("nproc", "PET_NPROC_PER_NODE", "auto")),
        min_nodes=min_nodes,
        max_nodes=max_nodes,
        endpoint=_endpoint(*given("endpoint", "PET_RDZV_ENDPOINT", master)) if max_nodes > 1 else None,
        job_id=given("job_id", "PET_RDZV_ID")[0] or "engine",
        max_restarts=_count(*given("max_restarts", "PET_MAX_RESTARTS", "3"), least=0),
        grace=_seconds(*given("grace", "PET_SHUTDOWN_TIMEOUT", "600")),
        times=times,
        node_rank=node_rank,
        is_host=node_rank == 0 if is_host is None and node_rank is not None and master else is_host,
        address=environment.get("PET_LOCAL_ADDR") or None,
    )


def _count(text: str, source: str, least: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise ConfigError(f"{source}: expected a whole number from {least} on, found {text!r}.")
    return int(text)


def _seconds(text: str, source: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ConfigError(f"{source}: expected a number of seconds, found {text!r}.")
    return float(text)


def _ranks(text: str, source: str) -> int | None:
    if text in ("auto", "gpu"):
        return None
    if text == "cpu":
        return os.cpu_count() or 1
    if not re.fullmatch(r"[1-9][0-9]{0,2}", text):
        raise ConfigError(f"{source}: expected a number of ranks from 1 to 999, or auto, found {text!r}.")
    return int(text)


def _node_range(text: str, source: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,5})(?::([1-9][0-9]{0,5}))?", text)
    if match is None or int(match[2] or match[1]) < int(match[1]):
        raise ConfigError(f"{source}: expected a number of nodes, or MIN:MAX as in 1:4, found {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _endpoint(text: str, source: str) -> tuple[str, int]:
    if not text:
        raise ConfigError(
            "Several nodes need a place to meet. Add --endpoint HOST:PORT, with a free port on one of them."
        )
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text)
    if match is None or not 0 < int(match[3] or _DEFAULT_PORT) < 2**16:
        raise ConfigError(f"{source}: expected HOST:PORT, as in node1:{_DEFAULT_PORT}, found {text!r}.")
    return match[1] or match[2], int(match[3] or _DEFAULT_PORT)


def _rendezvous_settings(text: str) -> tuple[dict[str, int], bool | None]:
    """The times and `is_host`, from pairs such as `join_timeout=900,is_host=1`."""
    pairs = {key.strip(): value.strip() for key, _, value in (each.partition("=") for each in text.split(",") if each)}
    is_host = pairs.pop("is_host", None)
    if is_host is not None and is_host.lower() not in _TRUTH:
        raise ConfigError(f"PET_RDZV_CONF: is_host is 1 or 0, found {is_host!r}.")
    if "timeout" in pairs:  # The static backend's name for it.
        pairs.setdefault("join_timeout", pairs.pop("timeout"))
    for key in pairs.keys() - _TIMES.keys():
        raise ConfigError(f"PET_RDZV_CONF: unknown key {key!r}.{suggest(key, [*_TIMES, 'is_host'])}")
    times = {key: _count(value, f"PET_RDZV_CONF: {key}", least=1) for key, value in pairs.items()}
    return _TIMES | times, None if is_host is None else _TRUTH[is_host.lower()]
