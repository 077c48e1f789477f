"""Reads the rows of JSON and Parquet files, each with its place for error messages.

JSON goes through Python's parser. That of `datasets` can't name a line, and makes dates of text that looks like them.
"""

from __future__ import annotations

import bz2
import contextlib
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...data.token_files import find_paths
from ...errors import ConfigError, import_extra

# A row's place in its file, such as "line 3", and the row.
Rows = Iterator[tuple[str, Any]]

_BLANK = re.compile(r"\s*")
_PARQUET_ROWS = 256
_CODECS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda raw: io.BufferedReader(import_extra("pyarrow", "lora").CompressedInputStream(raw, "zstd")),
}
_ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz", *(f".tar{suffix}" for suffix in _CODECS))


def paths_of(files: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    """The files that some paths or patterns match, each once."""
    patterns: Sequence[Any] = [files] if isinstance(files, (str, os.PathLike)) else files
    if not patterns:
        raise ConfigError("`files` is empty. Name a file of JSON lines, a JSON array or a Parquet file.")
    return find_paths(map(str, patterns), "*.jsonl")


def digest_of(path: str) -> str:
    """A hash of all that decides a file's rows: its bytes, and how they are read."""
    digest = hashlib.sha256(f"{_is_parquet(path)} {_codec_of(path)}".encode())
    with _reading(path), open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def read_rows(path: str) -> Rows:
    """The rows of a file of JSON lines, a JSON array or a Parquet file. The first two may be compressed.

    Raises:
        ConfigError: The file can't be read, is broken, or has no row.
    """
    if path.lower().endswith(_ARCHIVES):
        raise ConfigError(f"{path} is an archive, which may hold several files. Unpack it, and name those.")
    is_empty = True
    with _reading(path):
        for row in _parquet_rows(path) if _is_parquet(path) else _json_rows(path):
            is_empty = False
            yield row
    if is_empty:
        raise ConfigError(f"{path} is empty: line 1 should be its first row.")


def read_text(path: str, most: int) -> str:
    """The first `most` characters of a text file in UTF-8."""
    with _reading(path), open(path, encoding="utf-8-sig") as file:
        return file.read(most)


def _is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def _codec_of(path: str) -> str | None:
    return next((suffix for suffix in _CODECS if path.lower().endswith(suffix)), None)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise ConfigError(f"can't read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _json_rows(path: str) -> Rows:
    """The rows of a file of JSON lines, or of one JSON array. It may be compressed."""
    codec = _codec_of(path)
    with open(path, "rb") as raw, _CODECS[codec](raw) if codec else raw as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        # Bytes of another encoding get through as lone surrogates, and are refused once their line is known.
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        is_first = True
        for number, line in enumerate(text, 1):
            line = line.lstrip("\ufeff")  # Files that were joined have a mark at each seam.
            if is_first and line.lstrip().startswith("["):
                yield from _array_rows(path, "\n" * (number - 1) + line + text.read())
            elif line.strip():
                is_first = False
                with _parsing(path, number):
                    row = json.loads(line.rstrip("\n"))
                yield f"line {number}", row


def _array_rows(path: str, text: str) -> Rows:
    """The items of a JSON array, one by one, so that each has its line."""
    decoder = json.JSONDecoder()

    def after_blanks(index: int) -> int:
        return _BLANK.match(text, index).end()  # type: ignore[union-attr]

    at = after_blanks(text.index("[") + 1)
    line, counted, item = 1, 0, 0
    while not text.startswith("]", at):
        line += text.count("\n", counted, at)
        counted = at
        item += 1
        with _parsing(path, 1):
            row, end = decoder.raw_decode(text, at)
            at = after_blanks(end)
            if not text.startswith((",", "]"), at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        yield f"line {line} (item {item})", row
        at = after_blanks(at + 1) if text[at] == "," else at
    with _parsing(path, 1):
        if after_blanks(at + 1) < len(text):
            raise json.JSONDecodeError("Extra data after the array", text, after_blanks(at + 1))


@contextlib.contextmanager
def _parsing(path: str, first_line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {first_line + error.lineno - 1}: this is not JSON ({error.msg}: column {error.colno}). "
            "A file has a JSON object on each line, or one array of them, or is Parquet and ends in .parquet."
        ) from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{path}, line {first_line}: a number is too long, or the nesting too deep.") from None


def _parquet_rows(path: str) -> Rows:
    """`datasets` decodes the columns that it has stored as JSON."""
    datasets, arrow = import_extra("datasets", "lora"), import_extra("pyarrow", "lora")
    number = 0
    try:
        with open(path, "rb") as file:
            table = import_extra("pyarrow.parquet", "lora").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False):
                rows = datasets.Dataset(arrow.Table.from_batches([batch]), fingerprint="rows")
                for row in rows:
                    number += 1
                    yield f"row {number}", _without_filling(row, rows.features)
    except arrow.ArrowException as error:
        raise ConfigError(f"can't read {path} as Parquet: {error}") from None


def _without_filling(value: Any, feature: Any) -> Any:
    """A table gives each mapping the keys of all the others in its column, with null."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _without_filling(each, feature[key]) for key, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_without_filling(each, feature.feature) for each in value]
    return value


def check_text(text: str) -> None:
    """Refuse what is no text, as bytes of another encoding or half of an escaped pair are not."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.start].encode(errors="replace").decode()
        raise ConfigError(f"after {near!r} comes a character that is not Unicode. Save the file as UTF-8.") from None
