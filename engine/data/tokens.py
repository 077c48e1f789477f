"""Datasets of tokens for a language model: what the trainer asks of them, and the one that cuts files into windows."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..builder.registry import DATASETS
from ..errors import ConfigError
from .generators import find_parts
from .padding import IGNORED
from .token_files import find_files

# What torch says of an id that an embedding or a loss has no place for. A GPU says no more than the last.
_BEYOND_VOCABULARY = re.compile("out of range in self|out of bounds|Class values must be|device-side assert")


class TokenRows(Dataset[dict[str, Any]], ABC):
    """The base of the built-in datasets whose samples are rows of tokens. They are found inside mixtures and wrappers.

    Attributes:
        has_documents: Whether a row has several, which its `position_ids` are to keep apart.
        needs_padding: Whether batches are made by `pad_rows`, unless the user has a collator.
    """

    has_documents = needs_padding = False

    @abstractmethod
    def checksums(self) -> dict[str, str]:
        """For each file's path, a text that differs if its tokens do."""

    @abstractmethod
    def largest_ids(self) -> dict[str, int]:
        """For each file's path, the largest id that it may have given, or a negative one if it has given any."""

    def describe(self) -> str | None:
        """A line for the log, if there is more to say than the config does."""
        return None

    def marked_row(self) -> str | None:
        """The first row as text, with `[[` and `]]` around the scored tokens. None if there is no tokenizer."""
        return None


@DATASETS.register_module()
class TokenDataset(TokenRows):
    """Windows of tokens from `.bin` and `.npy` files, for a language model.

    A sample has `input_ids` and `labels`. A window lies in one file, so less than a window at the end of each is left
    out.

    Args:
        files: Paths or glob patterns. A file that several of them match is read once.
        length: The tokens of a window.
        dtype: The type of the tokens in a raw file, such as `uint16`. A `.npy` file says its own, and so does a `.bin`
            file with llm.c's header.
        shift: Make the labels the next tokens, as the config's `loss` needs them. By default they equal the inputs, as
            transformers wants them.
        eos: The id of the token that ends a document. A sample then has `position_ids`, which start again after each,
            and no document's first token is scored.

    Raises:
        ConfigError: A file is missing, empty, cut short or of another kind, or none is as long as a window.
    """

    def __init__(
        self, files: str | list[str], length: int, dtype: str | None = None, shift: bool = False, eos: int | None = None
    ) -> None:
        if length < 1:
            raise ConfigError(f"length is the tokens of a window, so 1 or more, found {length}.")
        self._files = find_files([files] if isinstance(files, (str, os.PathLike)) else files, dtype)
        if eos is not None and eos < 0:
            raise ConfigError(f"eos is the id of a token, so 0 or more, found {eos}.")
        self._length = length
        self._eos = eos
        self.has_documents = self.needs_padding = eos is not None
        self._shift = int(shift)
        # The index of each file's first window, and at the end the number of all windows.
        self._starts = [0, *accumulate(max(file.tokens - self._shift, 0) // length for file in self._files)]
        if not self._starts[-1]:
            longest = max((file.tokens for file in self._files), default=0)
            raise ConfigError(
                f"no file of {files} has the {length + self._shift} tokens of a window: at most {longest}."
            )
        # The largest id that each file has given. It is in shared memory, so that what workers read counts too.
        self._largest = torch.zeros(len(self._files), dtype=torch.int64, device="cpu").share_memory_()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        """One row of tokens. With `eos`, positions start again at each document, whose first token is no label."""
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        tokens = self._files[number].read((index - self._starts[number]) * self._length, self._length + self._shift)
        # Without its sign, a negative id is the largest of all.
        largest = self._largest.numpy().view(np.uint64)
        largest[number] = max(tokens.view(np.uint64).max(), largest[number])
        window = torch.from_numpy(tokens)
        if self._eos is None:
            return {"input_ids": window[: self._length], "labels": window[self._shift :].clone()}
        is_first = np.concatenate([[False], tokens[:-1] == self._eos])
        places = np.arange(len(tokens))
        positions = places - np.maximum.accumulate(places * is_first)
        return {
            "input_ids": window[: self._length],
            "labels": torch.from_numpy(np.where(is_first, IGNORED, tokens)[self._shift :]),
            "position_ids": torch.from_numpy(positions[: self._length]),
        }

    def checksums(self) -> dict[str, str]:
        return {file.path: f"{file.tokens} tokens with checksum {file.checksum}" for file in self._files}

    def largest_ids(self) -> dict[str, int]:
        return dict(zip((file.path for file in self._files), self._largest.tolist(), strict=True))


def token_datasets(dataset: Any) -> list[TokenRows]:
    """Those that `dataset` is or holds, as a mixture or a wrapper does."""
    return find_parts([dataset], lambda value: isinstance(value, TokenRows))


def file_settings(dataset: Any) -> dict[str, str]:
    """What a resume compares of the token files in `dataset`. Their names stay the same if they all move together."""
    found = {path: text for each in token_datasets(dataset) for path, text in each.checksums().items()}
    try:
        folder = os.path.commonpath([os.path.dirname(path) for path in found])
    except ValueError:  # There are none, or they are on several drives.
        folder = ""
    return {f"the token file {path.removeprefix(folder).lstrip(os.sep)}": text for path, text in found.items()}


def blame_for(error: Exception, datasets: Sequence[TokenRows]) -> str | None:
    """If `error` is what an id beyond a model's vocabulary causes, a sentence that names the file. Else None.

    Nothing is checked beforehand, since only the model knows which ids it can take. But if any was too large, so is
    the largest.
    """
    found = [(path, largest) for dataset in datasets for path, largest in dataset.largest_ids().items() if largest]
    if not found or not _BEYOND_VOCABULARY.search(str(error)):
        return None
    path, largest = max(found, key=lambda each: (each[1] < 0, each[1]))
    return (
        f"Of the token ids that were read, the furthest out is {largest}, in {path}. If the model's vocabulary does "
        "not have it, that file is from another tokenizer, or of another dtype."
    )
