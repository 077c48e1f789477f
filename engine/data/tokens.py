"""Files of tokens, cut into windows for a language model."""

from __future__ import annotations

import glob
import os
from bisect import bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ..builder.registry import DATASETS
from ..errors import ConfigError

_MAX_OPEN = 128  # Each map holds a file descriptor.
# llm.c and modded-nanogpt begin a file with 256 integers: a mark for the tokens' type, a version, and their count.
_HEADER_BYTES = 1024
_MARKS = {20240520: "uint16", 20240801: "uint32"}


class _TokenFile(NamedTuple):
    """Where in a file the tokens are: `tokens` of them, from byte `offset` on."""

    path: str
    dtype: np.dtype[Any]
    offset: int
    tokens: int


@DATASETS.register_module()
class TokenDataset(Dataset[dict[str, torch.Tensor]]):
    """Windows of tokens from memory-mapped `.bin` and `.npy` files, for a language model.

    A sample has `input_ids` and `labels`. A window lies in one file, so less than a window at the end of each is left
    out.

    Args:
        files: Paths or glob patterns.
        length: The tokens of a window.
        dtype: The type of the tokens, such as `uint16`, for files whose header does not say.
        shift: Make the labels the next tokens. By default they equal the inputs, as transformers wants them.

    Raises:
        ConfigError: A file is missing, cut short or of another type, or none is as long as a window.
    """

    def __init__(self, files: str | list[str], length: int, dtype: str | None = None, shift: bool = False) -> None:
        if length < 1:
            raise ConfigError(f"length is the tokens of a window, so 1 or more, found {length}.")
        patterns = [files] if isinstance(files, (str, os.PathLike)) else files
        paths = [path for pattern in patterns for path in _matching_files(pattern)]
        self._files = [_read_header(path, _as_dtype(dtype)) for path in paths]
        self._length = length
        self._shift = int(shift)
        # The index of each file's first window, and at the end the number of all windows.
        self._starts = [0, *accumulate(max(file.tokens - self._shift, 0) // length for file in self._files)]
        if not self._starts[-1]:
            longest = max((file.tokens for file in self._files), default=0)
            raise ConfigError(
                f"no file of {files} has the {length + self._shift} tokens of a window: at most {longest}."
            )
        self._maps: dict[int, NDArray[Any]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        first = (index - self._starts[number]) * self._length
        window = torch.from_numpy(np.array(self._map(number)[first : first + self._length + self._shift], np.int64))
        return {"input_ids": window[: self._length], "labels": window[self._shift :].clone()}

    def _map(self, number: int) -> NDArray[Any]:
        """The tokens of file `number`, mapped on first use. The oldest map is closed to make room."""
        if number not in self._maps:
            if len(self._maps) == _MAX_OPEN:
                del self._maps[next(iter(self._maps))]
            file = self._files[number]
            self._maps[number] = np.memmap(file.path, file.dtype, "r", file.offset, (file.tokens,))
        return self._maps[number]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the maps, which would be pickled with all their content. A spawned worker makes its own."""
        return {**vars(self), "_maps": {}}


def _matching_files(pattern: str) -> list[str]:
    """The sorted files that a pattern matches. A file of that very name wins, since a path may hold brackets."""
    pattern = os.path.expanduser(pattern)
    paths = [pattern] if os.path.isfile(pattern) else sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    if not paths:
        hint = f" For the files in that folder, write {os.path.join(pattern, '*.bin')}."
        raise ConfigError(f"no file matches {pattern}.{hint if os.path.isdir(pattern) else ''}")
    return list(map(os.path.abspath, paths))


def _as_dtype(name: str | None) -> np.dtype[Any] | None:
    """The NumPy type that the user's `dtype` names, which must be one of whole numbers."""
    try:
        if name is None or np.dtype(name).kind in "iu":
            return None if name is None else np.dtype(name)
    except TypeError:
        pass
    raise ConfigError(f"dtype must be a type of whole numbers, such as uint16 or uint32, found {name!r}.")


def _read_header(path: str, dtype: np.dtype[Any] | None) -> _TokenFile:
    """Find the type and the place of a file's tokens, and check them against its size and the user's `dtype`."""
    try:
        size = os.path.getsize(path)
        with open(path, "rb") as file:
            head = file.read(12)
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}.") from None
    mark = int.from_bytes(head[:4], "little")
    count = None  # The number of tokens, if a header gives it.
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        offset, own, count = _read_npy_header(path)
    elif len(head) == 12 and mark in _MARKS:
        offset = _HEADER_BYTES
        own = np.dtype(_MARKS[mark])
        count = int.from_bytes(head[8:], "little")
    elif dtype is None:
        raise ConfigError(f"{path} does not say what type its tokens have. Set dtype, as in `dtype: uint16`.")
    else:
        offset = 0
        own = dtype
    if dtype is not None and own != dtype:
        raise ConfigError(f"{path} says that its tokens are {own}, and dtype is {dtype}.")
    tokens, rest = divmod(size - offset, own.itemsize)
    if rest or count not in (None, tokens):
        whole = "a whole number of" if count is None else str(count)
        raise ConfigError(
            f"{path} has {size} bytes, which is not {whole} {own} tokens. It is cut short, or of another type."
        )
    return _TokenFile(path, own, offset, tokens)


def _read_npy_header(path: str) -> tuple[int, np.dtype[Any], int]:
    """The offset, type and number of the tokens in a `.npy` file. Its rows, if any, count as one long row."""
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ConfigError(f"can't read {path} as an array of tokens: {error}.") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise ConfigError(f"{path} must hold whole numbers in C order, found {array.dtype} of the shape {array.shape}.")
    return array.offset, array.dtype, array.size
