"""Picks this process's device, and joins the ranks that a launcher has started: ours, torchrun or srun."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ..errors import ConfigError, EngineError
from ..process import link
from ..torch_private import abort_process_groups, gloo_backend_of, process_groups
from .world import World

_UNUSED_TAG = 2**30


def launch_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """torch.distributed's variables for this process; none if it runs alone."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        found = {name: environment[name] for name in ("RANK", "WORLD_SIZE")}
        found["LOCAL_RANK"] = environment.get("LOCAL_RANK", "0")
    elif "SLURM_STEP_NUM_TASKS" in environment:  # Set by srun. A batch script itself has no step.
        # `gpu[07-09,12],cpu3` starts with gpu07.
        hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment["SLURM_STEP_NODELIST"])
        port = 20000 + (int(environment["SLURM_JOB_ID"]) * 16 + int(environment.get("SLURM_STEP_ID", 0))) % 10000
        found = {
            "RANK": environment["SLURM_PROCID"],
            "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
            "LOCAL_RANK": environment["SLURM_LOCALID"],
            "MASTER_ADDR": environment.get("MASTER_ADDR", hosts.split(",")[0]),
            "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
        }
        # `4(x2),3` is four tasks on each of two nodes, and three on the last.
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        if tasks := [count for count, nodes in groups for _ in range(int(nodes or 1))]:
            found["LOCAL_WORLD_SIZE"] = tasks[int(environment.get("SLURM_NODEID", 0))]
    else:
        return {}
    return found if int(found["WORLD_SIZE"]) > 1 else {}


def choose_device(wanted: str | torch.device | None) -> torch.device:
    """The device asked for, or the best one present. Under a launcher, `cuda` is this rank's GPU."""
    launched = launch_variables(os.environ)
    if wanted is None:
        has_mps = torch.backends.mps.is_available() and not launched
        wanted = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        device = torch.device(wanted.replace("gpu", "cuda") if isinstance(wanted, str) else wanted)
    except (RuntimeError, TypeError):
        raise ConfigError(f"{wanted!r} is not a device. Use cpu, cuda, cuda:N or mps.") from None
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("The device mps was asked for, but this machine has none.")
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ConfigError(f"The device {device} was asked for, but torch sees {count} CUDA device(s).")
    if device.index is None:
        index = int(launched["LOCAL_RANK"]) % count if launched else torch.cuda.current_device()
        device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def join(device: torch.device, timeout: float) -> World:
    """Start the process group, unless the user has, or nothing launched several ranks."""
    launched = launch_variables(os.environ)
    if not launched or dist.is_initialized():
        return World.current(timeout)
    os.environ.update(launched)
    limit = timedelta(seconds=timeout)
    store, rank, size = next(rendezvous("env://", timeout=limit))
    attempt = "engine" if link.current() else _agree_on_attempt(store, rank, size, timeout)
    store = dist.PrefixStore(attempt, store)  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    world = World.current(timeout, store)
    atexit.register(_leave, world, device)
    if device.type == "cuda":
        _check_own_gpu(world, device)
    return world


def _check_own_gpu(world: World, device: torch.device) -> None:
    """NCCL can't join two ranks on one GPU. An index does not tell, as each rank may see other GPUs. A collective."""
    gpus = world.gather((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
    for rank, gpu in enumerate(gpus):
        if gpus.index(gpu) != rank:
            raise ConfigError(
                f"Ranks {gpus.index(gpu)} and {rank} are on the same GPU of {gpu[0]}, and NCCL needs one for each. "
                "Start one rank for each GPU and name the device `cuda`, or use the CPU (--device cpu)."
            )


def _leave(world: World, device: torch.device) -> None:
    """At the program's exit, end the process groups.

    NCCL's orderly shutdown waits for the other ranks, which are waiting for this one if it has failed. The program may
    have caught that error itself, so GPUs never take that way. They only finish the work that they have queued.
    """
    if not dist.is_initialized():
        return
    if device.type != "cuda":
        dist.destroy_process_group()
        return
    has_uncaught_error = hasattr(sys, "last_value")
    if not world.has_failed and not has_uncaught_error:
        torch.cuda.synchronize(device)
    abort_process_groups()


def close_connections() -> None:
    """From any thread: make each collective that waits for this rank fail, on this rank and on the others.

    gloo has no call for that. But it closes all of a group's connections once a wait in it has timed out.
    """
    groups = process_groups() if dist.is_initialized() else []
    for group in groups:
        backend = gloo_backend_of(group)
        for peer in range(group.size()) if backend else ():
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):  # One that is closed already raises at once.
                    backend.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    for group in groups:
        if "nccl" in dist.get_backend_config(group):
            with contextlib.suppress(RuntimeError):
                group.abort()


def _agree_on_attempt(store: Any, rank: int, size: int, timeout: float) -> str:
    """A key prefix that is new for this start of the job.

    torchrun keeps its store across restarts, dead workers' addresses included, and its count of restarts
    can differ between machines. So each rank posts a fresh token, and rank 0 answers whichever it finds.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"engine/hello/{rank}", token)
        attempt: str = store.get(f"engine/answer/{token}").decode()
        store.add(f"engine/joined/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + timeout
    while (joined := store.add(f"engine/joined/{token}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise EngineError(f"Only {joined + 1} of {size} ranks started within {timeout:g} s.")
        for other in range(1, size):
            if store.check([f"engine/hello/{other}"]):
                store.set(f"engine/answer/{store.get(f'engine/hello/{other}').decode()}", token)
        time.sleep(0.02)
    return token
