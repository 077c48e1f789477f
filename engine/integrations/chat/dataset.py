"""`Chat`: conversations from files, as rows of tokens in which the assistant's are scored."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ... import libraries
from ...builder.registry import DATASETS
from ...data.tokens import TokenRows
from ...distributed.world import World
from ...errors import ConfigError, first_few, import_extra, suggest
from ...logs import make_logger
from ...metrics.task import IGNORED
from .. import tokenizers
from . import cache, tables
from .files import digest_of, paths_of

# A part of each cache's name. Raise it with any change to the tokens or the rows that a file gives.
_VERSION = 2
_QUIET_BYTES = 2**22


@DATASETS.register_module()
class Chat(TokenRows):
    """Conversations for a causal language model. They are tokenized once, into a cache.

    A row of a file has `messages`, ShareGPT's `conversations`, `prompt` with `completion`, Alpaca's fields, or `text`.
    A sample has `input_ids` and `labels`, which are -100 but for the assistant's turns with their end tokens. The
    trainer pads the samples of a batch.

    Args:
        files: Paths or glob patterns, of JSON lines, JSON arrays or Parquet files.
        length: The most tokens in a sample.
        pack: Have whole conversations share a sample, which then has `position_ids` that keep them apart.
        too_long: What to do with a conversation that has more tokens. `truncate` keeps its beginning.
        tokenizer: A hub name, a folder or a tokenizer. In a trainer's config, by default the model's.
        template: A file with a chat template, in place of the tokenizer's.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`. A row may have its own.
        pairs: Read rows with `chosen` and `rejected`. A sample then has those two keys, each with a row of tokens.

    Raises:
        ConfigError: A file is missing or empty, or a row is broken or has nothing to score. The message has its line.
    """

    def __init__(
        self,
        files: str | list[str],
        length: int = 2048,
        pack: bool = False,
        too_long: Literal["error", "skip", "truncate"] = "error",
        tokenizer: Any = None,
        template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        pairs: bool = False,
    ) -> None:
        if length < 2:
            raise ConfigError(f"length is the most tokens in a row, so 2 or more, found {length}.")
        if pack and pairs:
            raise ConfigError("the sides of a pair are scored by their rows, so `pairs` can't go with `pack`.")
        self.has_documents, self.needs_padding = pack, True
        self._layout = tables.Layout(length, pack, too_long, pairs)
        self._paths = paths_of(files)
        self.tokenizer = _tokenizer(tokenizer, template)
        self._variables = dict(chat_template_kwargs or {})
        _check_known(self._variables, self.tokenizer)
        terms = self._terms()
        sequences = cache.cached(terms, lambda: self._tokenize(terms))
        rows = cache.cached([terms, vars(self._layout)], lambda: self._layout.batches(sequences, self._paths))
        self._sequences, self._rows = cache.open_table(sequences), cache.open_table(rows)
        self._summary = tables.summary_of(rows)

    def _terms(self) -> list[Any]:
        """All that the tokens follow from."""
        versions = [_VERSION, *(import_extra(name, "lora").__version__ for name in ("transformers", "tokenizers"))]
        contents = list(map(digest_of, self._paths))
        return [versions, contents, tokenizers.digest_of(self.tokenizer), repr(self._variables), self._layout.pairs]

    def _tokenize(self, terms: list[Any]) -> Iterator[Any]:
        if sum(map(os.path.getsize, self._paths)) > _QUIET_BYTES:
            make_logger(World.current().is_main).info(f"Tokenizing {self._name}. A later start finds it in the cache.")
        yield from tables.token_batches(self._paths, self.tokenizer, self._variables, pairs=self._layout.pairs)
        if self._terms() != terms:
            raise ConfigError(f"{self._name} has changed while it was read. Start again when it is complete.")

    @property
    def _name(self) -> str:
        return first_few(map(os.path.basename, self._paths), 2)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        members = self._rows.data["members"][range(len(self))[index]].as_py()
        parts = list(map(self._sequence, members))
        if self._layout.pairs:
            return dict(zip(("chosen", "rejected"), parts, strict=True))
        if not self._layout.pack:
            return parts[0]
        row = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        return row | {"position_ids": torch.cat([torch.arange(len(part["input_ids"]), device="cpu") for part in parts])}

    def _sequence(self, index: int) -> dict[str, torch.Tensor]:
        table, most = self._sequences.data, self._layout.length
        ids, scored = (table[key][index].values[:most].to_numpy(zero_copy_only=False) for key in ("ids", "scored"))
        ids = ids.astype(np.int64)
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(np.where(scored, ids, IGNORED))}

    def checksums(self) -> dict[str, str]:
        return {self._paths[0]: f"{self._summary.tokens} tokens with checksum {self._summary.checksum}"}

    def largest_ids(self) -> dict[str, int]:
        """That of the tokenizer, which is the likely cause of any that is too large."""
        return {self._paths[0]: len(self.tokenizer) - 1}

    def describe(self) -> str:
        summary, layout = self._summary, self._layout
        fill = summary.tokens / (len(self) * layout.length * (1 + layout.pairs))
        cut = summary.too_long - summary.skipped
        lost = [f"{count:,} {fate}" for count, fate in ((cut, "truncated"), (summary.skipped, "skipped")) if count]
        return (
            f"{self._name}: {summary.conversations:,} conversations, {summary.tokens:,} tokens, "
            f"in {len(self):,} rows of {layout.length} that are {fill:.1%} full."
            + (f" By `too_long`, {' and '.join(lost)}." if lost else "")
        )

    def marked_row(self) -> str:
        sample = self[0]
        row = sample.get("chosen", sample)
        runs = itertools.groupby(zip(*(row[key].tolist() for key in ("input_ids", "labels")), strict=True), _is_scored)
        encoder = tokenizers.encoder_of(self.tokenizer)
        texts = ((is_scored, encoder.decode([token for token, _ in run], False)) for is_scored, run in runs)
        return "".join(f"[[{text}]]" if is_scored else text for is_scored, text in texts)


def _is_scored(token: tuple[int, int]) -> bool:
    return token[1] != IGNORED


def _tokenizer(given: Any, template: str | None) -> Any:
    """The tokenizer that is given, or else the model's. The file `template` replaces its chat template."""
    source = (given, None) if given is not None else libraries.source_of_model()
    if source is None:
        raise ConfigError("set `tokenizer` to a hub name or a folder: there is no pretrained model to take it from.")
    tokenizer = tokenizers.load(*source)
    if template is not None:
        try:
            tokenizer.chat_template = Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConfigError(f"can't read the file of the `template`, {template[:200]}: {cause}.") from None
        if not tokenizer.chat_template.strip():
            raise ConfigError(f"the file of the `template`, {template}, is empty.")
    return tokenizer


def _check_known(variables: dict[str, Any], tokenizer: Any) -> None:
    """A template passes over a variable that it does not name."""
    words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
    for name in sorted(variables.keys() - words):
        raise ConfigError(f"chat_template_kwargs: the chat template has no variable {name!r}.{suggest(name, words)}")
