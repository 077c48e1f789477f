"""Finds files of tokens, tells them from files of other kinds, and reads them."""

from __future__ import annotations

import codecs
import glob
import os
import re
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..errors import ConfigError, EngineError
from ..storage.checksum import Digest

# llm.c and modded-nanogpt begin a file with 256 integers: a mark for the tokens' type, a version, and their count.
_HEADER_BYTES = 1024
_MARKS = {20240520: "uint16", 20240801: "uint32"}

# A raw file has no header, so any bytes would pass for tokens. These are how files of other kinds begin.
_SAVE_AGAIN = "Write its tokens with numpy.save"
_LEAVE_OUT = "Leave it out of `files`"
_OTHER_KINDS = {
    rb"version https://git-lfs": ("a pointer of Git LFS", "Fetch the file with `git lfs pull`"),
    rb"MMIDIDX\0|TNTIDX\0\0": ("an index of Megatron's", "Name only the .bin file beside it"),
    rb"PK\x03\x04": ("a zip archive, as from numpy.savez or torch.save", _SAVE_AGAIN),
    rb"\x80\x02\x8a\x0al\xfc|\x80[\x04\x05]\x95.{4}\0{4}": ("a pickle", f"{_LEAVE_OUT}. {_SAVE_AGAIN} if it has any"),
    rb"\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh\d1AY&SY|\x04\x22\x4d\x18": ("compressed", "Unpack it"),
    rb".{257}ustar[\0 ]": ("a tar archive", "Unpack it"),
    rb"PAR1|ARROW1|\xff{4}.{4}\x10\0{3}|\x89HDF\r\n": ("a table in Parquet, Arrow or HDF5", _SAVE_AGAIN),
    rb'.{4}\0{4}\{"[ -~]{8}': ("a safetensors file", _SAVE_AGAIN),
}
# Tokens of two bytes or more never look like text for long: their high bytes are small, or run through all values.
_TEXT = re.compile(r"[^\0-\x08\x0b\x0c\x0e-\x1f\x7f]{16,}")

# A checksum covers this many blocks, evenly spread, so a huge file costs no more than a small one.
_BLOCKS = 16
_BLOCK_BYTES = 4096


class TokenFile:
    """A file of tokens. It is opened for each read: a map would end the process if the file were cut short.

    Attributes:
        path: The absolute path.
        tokens: How many it has.
        checksum: Of a sample of its tokens, which tells it from a file that is written anew.

    Raises:
        ConfigError: It can't be read, is empty or of another kind, or does not fit `dtype`.
    """

    def __init__(self, path: str, dtype: np.dtype[Any] | None) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                self._stamp = _stamp_of(file)
                self._size = os.fstat(file.fileno()).st_size
                self._offset, self._dtype, self.tokens = _read_header(path, file.read(_BLOCK_BYTES), self._size, dtype)
                self.checksum = self._checksum_of(file)
        except OSError as error:
            raise ConfigError(f"can't read {path}: {error.strerror}.") from None

    def read(self, first: int, count: int) -> NDArray[np.int64]:
        """That many tokens, from the one at `first`. Raises EngineError if the file is no longer what it was."""
        size = count * self._dtype.itemsize
        with open(self.path, "rb") as file:
            file.seek(self._offset + first * self._dtype.itemsize)
            data = file.read(size)
            stamp = _stamp_of(file)
            if len(data) < size or stamp != self._stamp:
                self._check_unchanged(file)
                self._stamp = stamp
        return np.frombuffer(data, self._dtype, count).astype(np.int64)

    def _check_unchanged(self, file: BinaryIO) -> None:
        """Raise unless the tokens are still there. The file may well have been touched, copied back or added to."""
        size = os.fstat(file.fileno()).st_size
        if size < self._size:
            change = f"was cut short while it was in use, from {self._size} bytes to {size}"
        elif self._checksum_of(file) != self.checksum:
            change = "was written anew while it was in use"
        else:
            return
        raise EngineError(f"{self.path} {change}. Put the file back as it was, and resume.")

    def _checksum_of(self, file: BinaryIO) -> str:
        total = Digest()
        last = max(self._size - _BLOCK_BYTES, self._offset)
        for start in sorted(
            {self._offset + (last - self._offset) * block // (_BLOCKS - 1) for block in range(_BLOCKS)}
        ):
            file.seek(start)
            total = total.then(Digest.of(file.read(min(_BLOCK_BYTES, self._size - start))))
        return f"{total.crc:08x}"


def _stamp_of(file: BinaryIO) -> tuple[int, int, int]:
    """What changes when a file is written to or replaced."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def find_files(patterns: Iterable[str], dtype: str | None) -> list[TokenFile]:
    """The token files that the patterns match."""
    return [TokenFile(path, _as_dtype(dtype)) for path in find_paths(patterns, "*.bin")]


def find_paths(patterns: Iterable[str], usual: str) -> list[str]:
    """The files that the patterns match, each once, in the order of the patterns and then of their names.

    `usual` is the pattern that an error suggests for the files in a folder.
    """
    paths: dict[tuple[str, str], str] = {}
    for pattern in patterns:
        for path in _matches(pattern, usual):
            folder, name = os.path.split(path)
            paths.setdefault((os.path.realpath(folder), name), path)
    return list(paths.values())


def _matches(pattern: str, usual: str) -> list[str]:
    """All but the folders that a pattern matches. A file of that very name wins, since a path may hold brackets."""
    pattern = os.path.expanduser(pattern)
    found = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True))
    paths = [os.path.abspath(path) for path in found if not os.path.isdir(path)]
    if not paths:
        hint = f" For the files in that folder, write {os.path.join(pattern, usual)}."
        raise ConfigError(f"no file matches {pattern}.{hint if os.path.isdir(pattern) else ''}")
    for path in paths:
        if not os.path.exists(path):
            raise ConfigError(
                f"{path} is a link to {os.path.realpath(path)}, which is missing. Mend or delete the link."
            )
        if not os.path.isfile(path):
            raise ConfigError(f"{path} is not a regular file. {_LEAVE_OUT}.")
    return paths


def _as_dtype(name: str | None) -> np.dtype[Any] | None:
    """The NumPy type that the user's `dtype` names, which must be one of whole numbers."""
    try:
        if name is None or np.dtype(name).kind in "iu":
            return None if name is None else np.dtype(name)
    except TypeError:
        pass
    raise ConfigError(f"dtype must be a type of whole numbers, such as uint16 or uint32, found {name!r}.")


def _read_header(path: str, head: bytes, size: int, dtype: np.dtype[Any] | None) -> tuple[int, np.dtype[Any], int]:
    """The offset, type and number of the tokens in a file of `size` bytes that begins with `head`."""
    mark = int.from_bytes(head[:4], "little")
    count = None  # The number of tokens, if a header gives it.
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        offset, own, count = _read_npy_header(path)
    elif len(head) >= 12 and mark in _MARKS:
        offset = _HEADER_BYTES
        own = np.dtype(_MARKS[mark])
        count = int.from_bytes(head[8:12], "little")
    else:
        offset = 0
        own = _raw_type(path, head, dtype)
    if dtype is not None and own != dtype:
        raise ConfigError(f"{path} says that its tokens are {own}, and dtype is {dtype}.")
    tokens, rest = divmod(size - offset, own.itemsize)
    if rest or count not in (None, tokens):
        whole = "a whole number of" if count is None else str(count)
        raise ConfigError(
            f"{path} has {size} bytes, which is not {whole} {own} tokens. It is cut short, or of another type."
        )
    if not tokens:
        raise ConfigError(f"{path} is empty. Write it again, or delete it.")
    return offset, own, tokens


def _raw_type(path: str, head: bytes, dtype: np.dtype[Any] | None) -> np.dtype[Any]:
    """The type of the tokens in a file without a header, once its first bytes show no file of another kind."""
    for start, (kind, advice) in _OTHER_KINDS.items():
        if re.match(start, head, re.DOTALL):
            raise ConfigError(f"{path} is {kind}, and not a file of tokens. {advice}.")
    if (dtype is None or dtype.itemsize > 1) and _is_text(head):
        raise ConfigError(
            f"{path} is text, and not a file of tokens. {_LEAVE_OUT}, or for its bytes set `dtype: uint8`."
        )
    if dtype is None and head:
        raise ConfigError(f"{path} does not say what type its tokens have. Set dtype, as in `dtype: uint16`.")
    if dtype is None:  # It is empty, which the caller says.
        return np.dtype(np.uint8)
    if _has_wider_tokens(head, dtype):
        raise ConfigError(
            f"{path} has tokens that are wider than {dtype}: read so, every second one is 0 or nearly. Set a wider "
            f"dtype, such as uint{16 * dtype.itemsize}. If they are meant, write them with numpy.save."
        )
    return dtype


def _has_wider_tokens(head: bytes, dtype: np.dtype[Any]) -> bool:
    """Whether the numbers come in pairs of a low half that varies and a high half that a vocabulary leaves empty."""
    if dtype.itemsize == 8:
        return False
    pairs = np.frombuffer(head, f"<u{dtype.itemsize}", len(head) // dtype.itemsize // 2 * 2).reshape(-1, 2)
    return len(np.unique(pairs[:, 0])) > 32 and bool(pairs[:, 1].max() < 4)


def _is_text(head: bytes) -> bool:
    try:
        return bool(_TEXT.fullmatch(codecs.getincrementaldecoder("utf-8")().decode(head)))
    except UnicodeDecodeError:
        return False


def _read_npy_header(path: str) -> tuple[int, np.dtype[Any], int]:
    """The offset, type and number of the tokens in a `.npy` file. Its rows, if any, count as one long row."""
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ConfigError(f"can't read {path} as an array of tokens: {error}.") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise ConfigError(f"{path} must hold whole numbers in C order, found {array.dtype} of the shape {array.shape}.")
    return array.offset, array.dtype, array.size
