"""The global random streams: Python's, NumPy's, torch's and each accelerator's."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

_32_BITS = 0xFFFFFFFF


def set_seed(seed: int) -> None:
    """Seed Python, NumPy and torch on every device. Call it before you build a model yourself."""
    random.seed(seed)
    np.random.seed(seed & _32_BITS)
    torch.manual_seed(seed)


def derive(*parts: object) -> int:
    """A 32-bit seed that is a function of `parts` alone, on any machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def offset(base: int, key: int) -> int:
    """The seed for `key`, such as a batch's position. Seeds have 32 bits, so a larger key is hashed and not wrapped."""
    return base + key if key <= _32_BITS else derive(base, key)


def capture() -> dict[str, Any]:
    """The state of every stream, as tensors and plain values."""
    version, words, gaussian = random.getstate()
    state: dict[str, Any] = {
        "python": {"version": version, "words": torch.from_numpy(np.array(words)), "gaussian": gaussian},
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
        # Asking CUDA for its state would start it in a process that trains on the CPU.
        "cuda": list(torch.cuda.get_rng_state_all()) if torch.cuda.is_initialized() else [],
    }
    if state["cuda"]:
        state["cuda_device"] = torch.cuda.current_device()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def restore(state: Mapping[str, Any]) -> str | None:
    """Set the streams that `state` has. Returns a remark if the CUDA devices are not the same."""
    python = state.get("python")
    if python:
        random.setstate((python["version"], tuple(python["words"].tolist()), python["gaussian"]))
    if state.get("numpy") is not None:
        np.random.set_state(state["numpy"])
    if state.get("cpu") is not None:
        torch.set_rng_state(state["cpu"].clone())
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"].clone())
    saved = state.get("cuda") or []
    present = torch.cuda.device_count() if saved and torch.cuda.is_available() else 0
    for device, stream in enumerate(saved[:present]):
        torch.cuda.set_rng_state(stream.clone(), device)
    if present and "cuda_device" in state and torch.cuda.is_initialized():  # The run may be on another GPU now.
        then, now = state["cuda_device"], torch.cuda.current_device()
        if then < present and now < len(saved):  # The two change places, so that no stream is there twice.
            torch.cuda.set_rng_state(saved[now].clone(), then)
        torch.cuda.set_rng_state(saved[then].clone(), now)
    if len(saved) == present:
        return None
    return (
        f"The checkpoint has CUDA RNG for {len(saved)} device(s) and this machine has {present}: "
        f"restored it for {min(len(saved), present)}."
    )


def remember() -> Callable[[], object]:
    """Returns what puts every stream back as it is now, for a savepoint."""
    return partial(restore, capture())


@contextmanager
def preserved(seed: int | None = None) -> Iterator[None]:
    """Leave every stream as it was found. With `seed`, the block starts from that seed."""
    state = capture()
    try:
        if seed is not None:
            seed_host(seed)
            if state["cuda"]:
                torch.cuda.manual_seed_all(seed)
            if "mps" in state:
                torch.mps.manual_seed(seed)
        yield
    finally:
        # Setting a GPU's stream also reseeds cuDNN's dropout, so one that has not moved is left alone.
        now = torch.cuda.get_rng_state_all() if state["cuda"] else []
        has_moved = not all(torch.equal(*pair) for pair in zip(now, state["cuda"], strict=True))
        restore(state if has_moved else {**state, "cuda": []})


def seeded(seed: int) -> AbstractContextManager[None]:
    """A block whose random streams (Python's, NumPy's and torch's) start from `seed`. Afterwards they are as before."""
    return preserved(seed)


def reseed_cudnn(device: torch.device) -> None:
    """Make cuDNN's recurrent layers take their dropout from the device's stream again, which a checkpoint holds."""
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


def seed_host(seed: int) -> None:
    """Seed the streams that datasets draw from, in a few microseconds."""
    seed &= _32_BITS
    random.seed(seed)
    # torch and NumPy turn the same integer into the same raw stream.
    np.random.seed(seed ^ 0x9E3779B9)
    torch.default_generator.manual_seed(seed)


def seed_run(seed: int, device: torch.device) -> None:
    """Seed the streams that a model on `device` draws from. `set_seed` would take long, and reach every GPU."""
    seed_host(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


Bookmark = tuple[int, int, torch.Tensor] | dict[str, Any]  # From `leave`, or else from `capture`.


def leave() -> Bookmark:
    """A cheap bookmark in the host's streams, for `come_back`.

    Copying Python's and NumPy's states would take a third of a small step. Instead both go on from a
    seed that is drawn from them now. Python's is wide, as a chain of 32-bit seeds soon runs in a circle.
    """
    wide = random.getrandbits(96)
    return wide, (wide ^ int(np.random.random() * _32_BITS)) & _32_BITS, torch.default_generator.get_state()


def come_back(bookmark: Bookmark) -> None:
    """Put the host's streams where a bookmark from `leave` or from `capture` says. A GPU's is left alone."""
    if isinstance(bookmark, dict):
        restore({**bookmark, "cuda": []})
        return
    random.seed(bookmark[0])
    np.random.seed(bookmark[1])
    torch.default_generator.set_state(bookmark[2])
