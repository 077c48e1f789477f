"""Repacks a file in the format from before torch 1.6 as a zip archive, which is all that torch 2.16 opens safely.

Such a file is five pickles: a magic number, a version, the system's sizes, the content, and the keys of its storages.
Each storage follows, as a count of elements in 8 bytes and then the elements.
"""

from __future__ import annotations

import pickletools
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

_CHUNK = 2**22


class _Op(NamedTuple):
    """An instruction of a pickle. One that fetches from the memo has what it fetches as its value."""

    name: str
    value: Any
    position: int


def repack(file: IO[bytes], target: Path) -> None:
    """No pickle is run. Raises ValueError for a file of another kind."""
    if torch.serialization.MAGIC_NUMBER not in [op.value for op in _ops(file)]:
        raise ValueError("it is a pickle that torch.save did not write")
    for _ in range(2):
        _ops(file)
    content, element_sizes = _content(file)
    keys = [op.value for op in _ops(file) if isinstance(op.value, str)]
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/data.pkl", content)
        for key in keys:
            left = int.from_bytes(_read(file, 8), "little") * element_sizes[key]
            with archive.open(f"archive/data/{key}", "w", force_zip64=True) as record:
                while left:
                    left -= record.write(_read(file, min(left, _CHUNK)))


def _content(file: IO[bytes]) -> tuple[bytes, dict[str, int]]:
    """The next pickle as an archive has it, and the size of an element in each storage that it refers to."""
    start, ops = file.tell(), _ops(file)
    element_sizes, cuts, pieces = {}, [], []
    for index in (index for index, op in enumerate(ops) if op.name == "BINPERSID"):
        # A reference is ("storage", type, key, device, count, view). In an archive it has no view.
        if index < 7 or ops[index - 7].value != "storage" or ops[index - 2].name != "NONE":
            raise ValueError("it holds a whole pickled module, or a view of a storage")
        kind, key = str(ops[index - 6].value).rpartition(" ")[2], ops[index - 5].value
        element_sizes[key] = 1 if kind == "UntypedStorage" else torch.serialization.StorageType(kind).dtype.itemsize
        cuts.append(ops[index - 2].position)
    for end in [*cuts, file.tell()]:
        file.seek(start)
        pieces.append(file.read(end - start))
        start = end + 1
    return b"".join(pieces), element_sizes


def _ops(file: IO[bytes]) -> list[_Op]:
    """Those of the next pickle, without the ones that write to its memo."""
    ops: list[_Op] = []
    memo: dict[Any, Any] = {}
    for opcode, value, position in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            memo[value] = ops[-1].value
        else:
            ops.append(_Op(opcode.name, memo.get(value) if opcode.name.endswith("GET") else value, position or 0))
    return ops


def _read(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise ValueError("it is cut short")
    return data
