"""Checksums of files, and quick fingerprints of tensors.

Files have a CRC-32. A zip archive needs that anyway, so one pass over the data serves both, and the CRCs of pieces can
be combined. It detects damage, and is no defence against tampering.
"""

from __future__ import annotations

import os
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from zlib_ng import zlib_ng

from ..process.threads import side_by_side

_CHUNK = 2**19
_WORDS = 2**22
_MIN_PER_THREAD = 2**24


class Digest(NamedTuple):
    """The size and the CRC-32 of some bytes."""

    size: int = 0
    crc: int = 0

    @classmethod
    def of(cls, data: Any) -> Digest:
        return cls(memoryview(data).nbytes, zlib_ng.crc32(data))

    def then(self, other: Digest) -> Digest:
        """The digest of both pieces of data, one after the other."""
        return Digest(self.size + other.size, zlib_ng.crc32_combine(self.crc, other.crc, other.size))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A dense tensor's values in row-major order; without a copy where it is such on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # One element counts as contiguous whatever its stride, but `view` is stricter.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def digest_file(path: Path) -> Digest:
    """The size and the CRC-32 of a file. A large one is read by several threads."""
    pieces = _pieces(path.stat().st_size)
    return reduce(Digest.then, side_by_side([partial(_digest_range, path, *pair) for pair in pieces]))


def digest_memory(data: Any) -> Digest:
    """`Digest.of` a buffer of bytes. A large one is read by several threads."""
    if len(data) < 2 * _MIN_PER_THREAD:
        return Digest.of(data)
    view = memoryview(data)
    return reduce(Digest.then, side_by_side([partial(Digest.of, view[start:end]) for start, end in _pieces(len(view))]))


def _pieces(size: int) -> list[tuple[int, int]]:
    """The range of bytes for each thread."""
    threads = max(1, min(os.cpu_count() or 1, 8, size // _MIN_PER_THREAD))
    return list(pairwise(size * index // threads for index in range(threads + 1)))


def _digest_range(path: Path, start: int, end: int) -> Digest:
    buffer = memoryview(bytearray(min(_CHUNK, end - start)))
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(buffer[: end - start - size]):
            size += count
            crc = zlib_ng.crc32(buffer[:count], crc)
    return Digest(size, crc)


def mark_of_copy(tensor: torch.Tensor) -> int:
    """`content_mark` of a copy, for a tensor that may yet be resized, as FSDP's are.

    Memory that NumPy has seen can't be resized any more.
    """
    return content_mark(tensor.detach().clone())


def content_mark(value: Any) -> int:
    """A fingerprint of a tensor's or an array's values, to tell whether they have changed.

    It is equal for equal values on one kind of device. A tensor on a GPU is summed there, not copied.
    """
    if not isinstance(value, torch.Tensor):
        return Digest.of(value.tobytes()).crc
    if value.layout is not torch.strided or value.is_quantized:
        value = value.dequantize() if value.is_quantized else value.to_dense()
    if value.is_cpu:
        return Digest.of(raw_bytes(value)).crc
    return hash(tuple(DeviceMark(value).sums.tolist()))


class DeviceMark:
    """The fingerprint of a dense tensor, left on its GPU. Only comparing two waits for that."""

    def __init__(self, tensor: torch.Tensor) -> None:
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        flat = flat.as_strided(flat.shape, (1,)).view(torch.int32 if flat.element_size() % 4 == 0 else torch.uint8)
        weights = torch.arange(1, 2 * min(len(flat), _WORDS) + 1, 2, device=flat.device)  # So that the order counts.
        self.sums = torch.stack([(part * weights[: len(part)]).sum() for part in flat.split(_WORDS)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMark) and torch.equal(self.sums, other.sums)
