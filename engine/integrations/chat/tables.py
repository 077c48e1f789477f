"""The two tables behind a `Chat`: the tokens of its sequences, and which of those make each row.

The first does not depend on `length`, `pack` or `too_long`, so changing those tokenizes nothing again.
"""

from __future__ import annotations

import json
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigError, import_extra
from .. import tokenizers
from . import cache, files
from .formats import conversation_of, pair_of
from .packing import pack
from .template import Sequence, Template

# What is tokenized at once, and so bounds the memory.
_BATCH_CHARACTERS = 2**19
_BATCH_ROWS = 2**16


class _Entry(NamedTuple):
    """A sequence, with the file's number and the place that it comes from, and whether it is the first from there."""

    sequence: Sequence
    file: int
    place: str
    is_first: bool


def token_batches(paths: list[str], tokenizer: Any, variables: dict[str, Any], *, pairs: bool) -> Iterator[Any]:
    """The table of sequences, in the files' order. Raises ConfigError, with file and line, for a row that has none."""
    template, opening = Template(tokenizer, variables), tokenizers.opening_of(tokenizer)
    entries: list[_Entry] = []
    characters = 0
    for number, path in enumerate(paths):
        for place, row in files.read_rows(path):
            try:
                sequences = _sequences_of(row, template, pairs=pairs)
            except ConfigError as error:
                raise ConfigError(f"{path}, {place}: {error}") from None
            entries += [_Entry(each, number, place, not index) for index, each in enumerate(sequences)]
            characters += sum(len(each.text) for each in sequences)
            if characters >= _BATCH_CHARACTERS:
                yield _tokenized(entries, paths, tokenizer, opening)
                entries, characters = [], 0
    if entries:
        yield _tokenized(entries, paths, tokenizer, opening)


def _sequences_of(row: Any, template: Template, *, pairs: bool) -> list[Sequence]:
    sequences = [
        each for side in (pair_of(row) if pairs else [conversation_of(row)]) for each in template.sequences(side)
    ]
    if pairs and len(sequences) > 2:
        raise ConfigError("the chat template rewrites earlier turns, so each side of a pair can have only one answer.")
    for each in sequences:
        files.check_text(each.text)
    return sequences


def _tokenized(entries: list[_Entry], paths: list[str], tokenizer: Any, opening: list[int]) -> Any:
    """A batch of the table. A token is scored if it has a character of a span, and is not a sequence's first."""
    arrow = import_extra("pyarrow", "lora")
    texts = [entry.sequence.text for entry in entries]
    ids: list[int] = []
    marks = bytearray()
    borders, firsts, checksums = [0], [], []
    for entry, encoding in zip(
        entries, tokenizers.encoder_of(tokenizer).encode_batch(texts, False, False), strict=True
    ):
        before = opening if entry.sequence.is_plain else []
        own, offsets = before + encoding.ids, encoding.offsets
        scored = bytearray(len(own))
        for start, end in entry.sequence.spans:
            first = max(bisect_right(offsets, start, key=lambda each: each[1]) + len(before), 1)
            last = bisect_left(offsets, end, key=lambda each: each[0]) + len(before)
            scored[first:last] = b"\1" * (last - first)
        if 1 not in scored:
            raise ConfigError(f"{paths[entry.file]}, {entry.place}: there is nothing to score.")
        ids += own
        marks += scored
        borders.append(len(ids))
        firsts.append(scored.index(1))
        checksums.append(zlib.crc32(scored, zlib.crc32(np.array(own, "<i4").data)))
    starts = np.array(borders, np.int32)
    return arrow.record_batch(
        {
            "ids": arrow.ListArray.from_arrays(starts, np.array(ids, np.int32)),
            "scored": arrow.ListArray.from_arrays(starts, np.frombuffer(marks, np.bool_)),
            "length": np.diff(starts),
            "first_scored": np.array(firsts, np.int32),
            "checksum": np.array(checksums, np.uint32),
            "file": np.array([entry.file for entry in entries], np.int32),
            "place": [entry.place for entry in entries],
            "is_first": [entry.is_first for entry in entries],
        }
    )


@dataclass
class Summary:
    """What a layout has made of the conversations. `tokens` are those in its rows, and `checksum` is of those too."""

    conversations: int
    too_long: int
    skipped: int
    tokens: int
    checksum: str


def summary_of(rows: Path) -> Summary:
    """The summary that is stored with a table of rows."""
    return Summary(**json.loads(next(cache.read_batches(rows)).schema.metadata[b"summary"]))


@dataclass
class Layout:
    """How sequences become rows. The fields are `Chat`'s arguments of those names."""

    length: int
    pack: bool
    too_long: str
    pairs: bool

    def batches(self, sequences: Path, paths: list[str]) -> Iterator[Any]:
        """The table of rows, for the table of `sequences`. A row lists its `members`, and the schema a `Summary`."""
        arrow = import_extra("pyarrow", "lora")
        lengths, summary = self._kept_lengths(sequences, paths)
        members = arrow.list_(arrow.int64())
        schema = arrow.schema({"members": members}, metadata={"summary": json.dumps(vars(summary))})
        blocks: Iterable[NDArray[np.int64]]
        blocks = pack(lengths, self.length) if self.pack else [np.flatnonzero(lengths).reshape(-1, 1 + self.pairs)]
        for sizes, indices in _in_batches(blocks):
            starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
            yield arrow.record_batch([arrow.ListArray.from_arrays(starts, indices)], schema=schema)

    def _kept_lengths(self, sequences: Path, paths: list[str]) -> tuple[NDArray[np.int32], Summary]:
        """Each sequence's length in a row, which is 0 for one that is left out. A batch has whole conversations."""
        kept = []
        summary = Summary(0, 0, 0, 0, "")
        checksum = zlib.crc32(repr((self.length, self.pack)).encode())
        longest, first_long = 0, ""
        for batch in cache.read_batches(sequences):
            lengths = batch["length"].to_numpy()
            conversation = np.cumsum(batch["is_first"].to_numpy(zero_copy_only=False))
            is_long = lengths > self.length
            if is_long.any() and not first_long:
                index = int(is_long.argmax())
                first_long = f"{paths[batch['file'][index].as_py()]}, {batch['place'][index].as_py()}"
            is_dropped = batch["first_scored"].to_numpy() >= self.length if self.too_long == "truncate" else is_long
            if self.pairs or self.too_long != "truncate":
                is_dropped = np.isin(conversation, conversation[is_dropped])
            kept.append(np.where(is_dropped, 0, np.minimum(lengths, self.length)).astype(np.int32))
            longest = max(longest, int(lengths.max()))
            checksum = zlib.crc32(batch["checksum"].to_numpy()[~is_dropped], checksum)
            summary.conversations += int(conversation[-1])
            summary.too_long += len(np.unique(conversation[is_long]))
            summary.skipped += int(conversation[-1]) - len(np.unique(conversation[~is_dropped]))
            summary.tokens += int(kept[-1].sum(dtype=np.int64))
        counted = (
            f"{summary.too_long:,} of {summary.conversations:,} conversations have more tokens than `length`, "
            f"{self.length}. The longest has {longest:,}, and the first is {first_long}."
        )
        if summary.too_long and self.too_long == "error":
            raise ConfigError(f"{counted} Raise `length`, or set `too_long` to skip or truncate.")
        if not summary.tokens:
            raise ConfigError(f"{counted} With `too_long: {self.too_long}` nothing is left to score. Raise `length`.")
        summary.checksum = f"{checksum:08x}"
        return np.concatenate(kept), summary


def _in_batches(blocks: Iterable[NDArray[np.int64]]) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """The rows' sizes and their members, in batches that are neither tiny nor huge."""
    pieces = (block[at : at + _BATCH_ROWS] for block in blocks for at in range(0, len(block), _BATCH_ROWS))
    waiting: list[NDArray[np.int64]] = []
    rows = 0
    while (piece := next(pieces, None)) is not None or waiting:
        if piece is not None:
            waiting.append(piece)
            rows += len(piece)
        if piece is None or rows >= _BATCH_ROWS:
            sizes = np.repeat([each.shape[1] for each in waiting], list(map(len, waiting)))
            yield sizes, np.concatenate([each.ravel() for each in waiting])
            waiting, rows = [], 0
