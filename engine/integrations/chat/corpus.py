"""`engine tokenize`: writes documents as files of tokens, for `TokenDataset`."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigError, first_few
from ...storage import disk
from .. import tokenizers
from . import files

FILE_TOKENS = 10**8
# A tokenizer takes some 150 bytes of memory for each character of a document.
LONGEST_DOCUMENT = 2**24
_BATCH_CHARACTERS = 2**20
_TEXT_SUFFIXES = (".txt", ".md")


def tokenize(patterns: list[str], out: Path, tokenizer_name: str, field: str) -> dict[str, Any]:
    """Write the documents of some files to the new folder `out`, each with the tokenizer's end token after it.

    A text file is one document. In any other, each row has one under `field`. The folder appears whole or not at all.

    Returns:
        A report with the `files`, the counts of `documents` and `tokens`, their `dtype`, and the id `eos`.

    Raises:
        ConfigError: A file or a row is broken, or `out` is in the way.
    """
    paths = files.paths_of(patterns)
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise ConfigError(f"The last argument, {out}, is the output, and exists. Name a new or an empty folder.")
    tokenizer = tokenizers.load(tokenizer_name)
    if tokenizer.eos_token_id is None:
        raise ConfigError(f"the tokenizer of {tokenizer_name} has no token that ends a document.")
    dtype = np.dtype(np.uint16 if max(tokenizer.get_vocab().values()) < 2**16 else np.uint32)
    report: dict[str, Any] = {"files": [], "documents": 0, "tokens": 0}
    target = out.resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with disk.writing(out, ConfigError):
            draft.mkdir(parents=True)
            for number, documents in enumerate(_in_files(_tokens(paths, field, tokenizer, dtype))):
                file = draft / f"tokens_{number:05}.npy"
                np.save(file, np.concatenate([tokens for tokens, _ in documents]))
                disk.sync(file)
                report["files"].append(str(out / file.name))
                report["documents"] += sum(count for _, count in documents)
                report["tokens"] += sum(len(tokens) for tokens, _ in documents)
            if not report["tokens"]:
                raise ConfigError(f"{first_few(paths)} has no text.")
            disk.sync(draft)
            os.replace(draft, target)
            disk.sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return report | {"dtype": dtype.name, "eos": tokenizer.eos_token_id}


# The tokens of some documents, and how many those are.
_Batch = tuple[NDArray[Any], int]


def _in_files(batches: Iterator[_Batch]) -> Iterator[list[_Batch]]:
    waiting: list[_Batch] = []
    tokens = 0
    for batch in batches:
        waiting.append(batch)
        tokens += len(batch[0])
        if tokens >= FILE_TOKENS:
            yield waiting
            waiting, tokens = [], 0
    if waiting:
        yield waiting


def _tokens(paths: list[str], field: str, tokenizer: Any, dtype: np.dtype[Any]) -> Iterator[_Batch]:
    """The files' documents as tokens, in batches. Each document ends with the tokenizer's end token."""
    encoder, opening = tokenizers.encoder_of(tokenizer), tokenizers.opening_of(tokenizer)
    encoder.encode_special_tokens = True  # A document that quotes the end token does not end there.
    eos = tokenizer.eos_token_id

    def encoded(texts: list[str]) -> _Batch:
        ids = ([*opening, *each.ids, eos] for each in encoder.encode_batch_fast(texts, add_special_tokens=False))
        return np.concatenate([np.array(each, dtype) for each in ids]), len(texts)

    texts: list[str] = []
    characters = 0
    for path in paths:
        for text in filter(str.strip, _documents(path, field)):
            texts.append(text)
            characters += len(text)
            if characters >= _BATCH_CHARACTERS:
                yield encoded(texts)
                texts, characters = [], 0
    if texts:
        yield encoded(texts)


def _documents(path: str, field: str) -> Iterator[str]:
    """A text file as one document, or the `field` of each row of any other. An error names the file and the row."""
    is_text = path.lower().endswith(_TEXT_SUFFIXES)
    for place, row in (
        [("its text", {field: files.read_text(path, LONGEST_DOCUMENT + 1)})] if is_text else files.read_rows(path)
    ):
        try:
            text = row.get(field) if isinstance(row, dict) else None
            if not isinstance(text, str):
                keys = f" It has {first_few(row, 8)}." if isinstance(row, dict) and row else ""
                raise ConfigError(f"the row has no text under `{field}`.{keys} --field names another key.")
            if len(text) > LONGEST_DOCUMENT:
                raise ConfigError(
                    f"a document can have {LONGEST_DOCUMENT:,} characters at most. Split it into several."
                )
            files.check_text(text)
        except ConfigError as error:
            raise ConfigError(f"{path}, {place}: {error}") from None
        yield text
