"""Fine-tunes a causal language model with LoRA on a text file. Needs the extra `lora`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from engine import DATASETS, MODELS, ConfigError
from engine.errors import import_extra


def pretrained(kind: str, base: str, **options: Any) -> Any:
    try:
        return getattr(import_extra("transformers", "lora"), kind).from_pretrained(base, **options)
    except OSError as error:
        raise ConfigError(f"can't load {base!r}, which must be a Hugging Face name or a folder: {error}") from None


@MODELS.register_module()
class LoraLM(nn.Module):
    """`lora` holds the arguments of peft's LoraConfig."""

    def __init__(self, base: str, lora: dict[str, Any]) -> None:
        super().__init__()
        peft = import_extra("peft", "lora")
        model = pretrained("AutoModelForCausalLM", base, dtype=torch.float32)
        self.lm = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))

    def forward(self, **batch: torch.Tensor) -> Any:
        return self.lm(**batch)


def read_text(path: Path, encoding: str | None) -> str:
    try:
        text = path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}. Set `path` to a text file.") from None
    except (UnicodeError, LookupError) as error:
        raise ConfigError(f"can't read {path} as text: {error}. Set `encoding` to the file's.") from None
    if "\0" in text:  # What UTF-16 without a BOM looks like as UTF-8.
        raise ConfigError(f"can't read {path} as text: it has NUL characters. Set `encoding` to the file's.")
    return text


@DATASETS.register_module("TextFile")
def text_file(
    path: str,
    base: str,
    split: Literal["train", "val"],
    max_tokens: int = 128,
    held_out: float = 0.15,
    encoding: str | None = None,
) -> Any:
    """A Hugging Face dataset of paragraphs, cut into pieces of `max_tokens`. The last pieces are held out as `val`."""
    text = read_text(Path(path).expanduser(), encoding)
    paragraphs = [paragraph.strip() for paragraph in re.split(r"\n\s*\n", text)]
    tokens = pretrained("AutoTokenizer", base)(paragraphs, verbose=False)["input_ids"]
    pieces = [tuple(ids[start : start + max_tokens]) for ids in tokens for start in range(0, len(ids), max_tokens)]
    pieces = [piece for piece in pieces if len(piece) > 1]  # A first token is never predicted.
    border = int(len(pieces) * (1 - held_out))
    seen = set(pieces[:border])
    chosen = pieces[:border] if split == "train" else [piece for piece in pieces[border:] if piece not in seen]
    if not chosen:
        raise ConfigError(f"{path} has too little text: nothing is left for `{split}` with held_out {held_out}.")
    return import_extra("datasets", "lora").Dataset.from_dict({"input_ids": chosen})


def collator(base: str) -> Any:
    """Pads a batch, and adds its labels."""
    tokenizer = pretrained("AutoTokenizer", base, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return import_extra("transformers", "lora").DataCollatorForLanguageModeling(tokenizer, mlm=False)
