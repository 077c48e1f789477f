"""transformers' tokenizers: loading one, and noting in a checkpoint which one a run has used."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.generators import find_parts
from ..errors import ConfigError, import_extra
from .chat.template import Template
from .transformers_files import quietly

_REVISION = "engine_revision"  # Among a tokenizer's `init_kwargs`.
_SPECIALS = ("eos_token", "pad_token")


def load(source: Any, revision: str | None = None) -> Any:
    """The tokenizer of a hub name or a folder, or a copy of the one that is given. It runs no code of the model's.

    Raises:
        ConfigError: There is none, or it is not one of the `tokenizers` library.
    """
    tokenizer = _from_files(os.fspath(source), revision) if isinstance(source, (str, os.PathLike)) else source
    if not getattr(tokenizer, "is_fast", False):
        raise ConfigError(f"a {type(tokenizer).__name__} does not say where its tokens lie. Use a fast tokenizer.")
    return copy.deepcopy(tokenizer) if tokenizer is source else tokenizer


def _from_files(source: str, revision: str | None) -> Any:
    """Load a tokenizer from the hub or a folder, without running any code from there."""
    loader = import_extra("transformers", "lora").AutoTokenizer
    try:
        with quietly():
            tokenizer = loader.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"can't load the tokenizer of {source}: {cause}") from None
    # For a folder that has a model alone, transformers makes a tokenizer of nothing but special tokens.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 2:
        raise ConfigError(f"can't load the tokenizer of {source}: it has no files of one.")
    tokenizer.init_kwargs[_REVISION] = revision
    return tokenizer


def encoder_of(tokenizer: Any) -> Any:
    """A tokenizer's own object of the `tokenizers` library, set to neither cut nor pad, whatever its file says."""
    encoder = tokenizer.backend_tokenizer
    encoder.no_truncation()
    encoder.no_padding()
    encoder.encode_special_tokens = False
    return encoder


def opening_of(tokenizer: Any) -> list[int]:
    """The tokens that it puts before a document, such as Llama's BOS."""
    probe = encoder_of(tokenizer).encode("a")
    return list(probe.ids[: probe.special_tokens_mask.index(0)]) if 0 in probe.special_tokens_mask else []


def digest_of(tokenizer: Any) -> str:
    """A hash of all that decides which tokens a conversation gets."""
    specials = {key: str(value) for key, value in tokenizer.special_tokens_map.items()}
    terms = [encoder_of(tokenizer).to_str(), specials, tokenizer.chat_template]
    return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()


def describe_held(owners: list[Any]) -> dict[str, Any] | None:
    """Where the tokenizer in `owners` is from, and what a run may have changed of it. Its files are too large."""
    kind = sys.modules["transformers.tokenization_utils_base"].PreTrainedTokenizerBase
    found = [each for each in find_parts(owners, lambda value: isinstance(value, kind)) if each.name_or_path]
    notes = list(map(_describe, found))
    return notes[0] if notes and all(note == notes[0] for note in notes) else None


def _describe(tokenizer: Any) -> dict[str, Any]:
    source = str(tokenizer.name_or_path)
    return {
        "source": os.path.abspath(source) if os.path.isdir(source) else source,
        "revision": tokenizer.init_kwargs.get(_REVISION),
        "vocabulary": _vocabulary_digest(tokenizer),
        "template": tokenizer.chat_template,
        "specials": {key: str(getattr(tokenizer, key)) for key in _SPECIALS if getattr(tokenizer, key)},
    }


def _vocabulary_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]


def differ(first: tuple[str, str | None], second: tuple[str, str | None]) -> bool:
    """Whether the tokenizers of two sources give a word other ids. False if one has none. Added tokens don't count."""
    try:
        one, other = (encoder_of(load(*each)).get_vocab(with_added_tokens=False) for each in (first, second))
    except ConfigError:
        return False
    shared = one.keys() & other.keys()
    return len(shared) < min(len(one), len(other)) / 2 or any(one[token] != other[token] for token in shared)


def files_of(note: Mapping[str, Any]) -> tuple[dict[str, bytes], list[int]]:
    """What `save_pretrained` writes of the tokenizer that `note` describes, and the ids that end its answers.

    Raises:
        ConfigError: It can't be loaded, or its source has another vocabulary than the run had.
    """
    tokenizer = _from_files(note["source"], note["revision"])
    del tokenizer.init_kwargs[_REVISION]
    if note.get("vocabulary", _vocabulary_digest(tokenizer)) != _vocabulary_digest(tokenizer):
        raise ConfigError(f"the run's tokenizer had other tokens than that of {note['source']} has.")
    tokenizer.chat_template = note.get("template", tokenizer.chat_template)
    for key in _SPECIALS:
        setattr(tokenizer, key, note.get("specials", {}).get(key, getattr(tokenizer, key)))
    ends = [tokenizer.eos_token]
    if note.get("template"):
        with contextlib.suppress(ConfigError):  # A template that fails on a plain exchange has made no answers.
            ends.insert(0, Template(tokenizer, {}).end_token)
    ids = tokenizer.convert_tokens_to_ids(list(dict.fromkeys(filter(None, ends))))
    with tempfile.TemporaryDirectory(prefix="engine-") as folder, quietly():
        tokenizer.save_pretrained(folder)
        paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}, ids
