"""Writes the `.pth` format straight from tensors' memory, and takes the file's checksum on the way.

The format is an uncompressed zip archive: `data.pkl` is a pickle of the state without the tensors' values, and each
`data/<n>` has those of one tensor. `torch.save` writes the same, but most of its time goes into a slow CRC. Here each
record's CRC is taken once with zlib-ng, and they are combined into that of the whole file.
"""

from __future__ import annotations

import io
import pickle
import struct
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...storage.checksum import Digest, digest_file, raw_bytes
from ...storage.disk import sync
from ...storage.durable_file import DurableFile
from ...torch_private import rebuild_tensor

_STORAGES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
    torch.complex64: "ComplexFloatStorage",
    torch.complex128: "ComplexDoubleStorage",
}
_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_DATE = 0x21  # 1980-01-01, so that equal states give equal files.


class _Storage(NamedTuple):
    """Stands for a tensor's bytes in the pickle. They follow as a record of their own."""

    key: int


class _UnusualTensorError(Exception):
    """A tensor that only `torch.save` knows how to write."""


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A key that is equal for tied tensors, which are stored once."""
    if tensor.layout is not torch.strided or type(tensor) is not torch.Tensor or not tensor.numel():
        return (id(tensor),)
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device(), signs


class _Pickler(pickle.Pickler):
    """Pickles as torch does, and collects the tensors whose bytes are still to be written."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[torch.Tensor] = []
        self._keys: dict[tuple[Any, ...], int] = {}

    def reducer_override(self, value: Any) -> Any:
        """Pickle a tensor as a dense one on a storage of its own, so that a view does not bring its base along."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if type(value) is not torch.Tensor or value.layout is not torch.strided or value.dtype not in _STORAGES:
            raise _UnusualTensorError
        if len(self.tensors) % 8 == 0:
            time.sleep(0)  # Hands over the GIL. Else each of training's operations would wait 5 ms for it.
        key = self._keys.setdefault(identity(value), len(self.tensors))
        if key == len(self.tensors):
            self.tensors.append(value)
        strides = [1] * value.ndim
        for axis in range(value.ndim - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(value.shape[axis], 1)
        arguments: Any = (_Storage(key), 0, tuple(value.shape), tuple(strides), False, OrderedDict())
        return rebuild_tensor, arguments

    def persistent_id(self, value: Any) -> Any:
        """Refer to a tensor's record in the way that `torch.load` expects."""
        if type(value) is not _Storage:
            return None
        tensor = self.tensors[value.key]
        return "storage", getattr(torch, _STORAGES[tensor.dtype]), str(value.key), "cpu", tensor.numel()


def write_archive(content: Any, path: Path) -> Digest:
    """Write `content` durably to a file that `torch.load` opens, and return the file's size and checksum."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    try:
        pickler.dump(content)
    except _UnusualTensorError:  # Sparse, quantized, or of a newer type.
        with path.open("wb") as stream:
            torch.save(content, stream)
        sync(path)
        return digest_file(path)

    def records() -> Iterator[tuple[str, Any]]:
        yield "data.pkl", pickled.getbuffer()
        yield "byteorder", sys.byteorder.encode()
        for key, tensor in enumerate(pickler.tensors):
            yield f"data/{key}", raw_bytes(tensor)
        yield "version", b"3\n"

    written = Digest()
    directory = []
    with DurableFile(path) as file:
        for name, data in records():
            digest = Digest.of(data)
            header, entry = _headers(f"archive/{name}".encode(), digest, written.size)
            file.write(header)
            file.write(data)
            written = written.then(Digest.of(header)).then(digest)
            directory.append(entry)
        ending = _ending(directory, written.size)
        file.write(ending)
    return written.then(Digest.of(ending))


def _headers(name: bytes, digest: Digest, offset: int) -> tuple[bytes, bytes]:
    """A record's local header, padded so that its data is aligned, and its entry in the directory."""
    is_long, is_far = digest.size >= _ZIP64_FROM, offset >= _ZIP64_FROM
    size = 0xFFFFFFFF if is_long else digest.size
    common = struct.pack("<5H3IH", 45 if is_long or is_far else 20, 0, 0, 0, _DATE, digest.crc, size, size, len(name))
    wide = [digest.size] * 2 if is_long else []
    extra = _zip64(wide)
    padding = -(offset + 30 + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    header = b"PK\3\4" + common + struct.pack("<H", len(extra)) + name + extra
    extra = _zip64([*wide, offset] if is_far else wide)
    place = struct.pack("<4H2I", len(extra), 0, 0, 0, 0, 0xFFFFFFFF if is_far else offset)
    return header, b"PK\1\2" + struct.pack("<H", 45) + common + place + name + extra


def _zip64(values: list[int]) -> bytes:
    """The extra field for sizes and offsets that don't fit 32 bits. Empty if there are none."""
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _ending(entries: list[bytes], offset: int) -> bytes:
    """The archive's directory, which starts at `offset`, and its end records in both the 64-bit and the 32-bit form."""
    directory = b"".join(entries)
    count = len(entries)
    size = len(directory)
    record = b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, count, count, size, offset)
    locator = b"PK\6\7" + struct.pack("<IQI", 0, offset + size, 1)
    count, size, offset = min(count, 0xFFFF), min(size, 0xFFFFFFFF), min(offset, 0xFFFFFFFF)
    return directory + record + locator + b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, size, offset, 0)
