"""The collator for rows of tokens that differ in length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..errors import ConfigError, first_few

IGNORED = -100  # The label that does not count, by torch's convention.
_KEYS = {"input_ids", "labels", "position_ids", "attention_mask"}


def pad_rows(samples: Sequence[Any]) -> dict[str, Any]:
    """Pad rows on the right, where no token of a causal model attends to the padding, whatever its id is.

    If a row has `position_ids`, the batch has those and no `attention_mask`, beside which transformers would let packed
    documents attend to each other. A sample may also be a mapping of several rows, as a pair is.
    """
    if all(map(_has_several, samples)):
        return {key: pad_rows([each[key] for each in samples]) for key in samples[0]}
    rows = list(map(_without_padding, samples))
    batch = {
        "input_ids": pad_sequence([row["input_ids"] for row in rows], batch_first=True),
        "labels": pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=IGNORED),
    }
    if any("position_ids" in row for row in rows):
        positions = [row.get("position_ids", torch.arange(len(row["labels"]), device="cpu")) for row in rows]
        return batch | {"position_ids": pad_sequence(positions, batch_first=True)}
    return batch | {"attention_mask": pad_sequence([torch.ones_like(row["labels"]) for row in rows], batch_first=True)}


def _has_several(sample: Any) -> bool:
    return isinstance(sample, Mapping) and all(isinstance(row, Mapping) for row in sample.values())


def _without_padding(sample: Any) -> dict[str, torch.Tensor]:
    """Beside our datasets in a mixture, a sample may be of the user's."""
    if not isinstance(sample, Mapping) or not {"input_ids", "labels"} <= sample.keys() <= _KEYS:
        found = first_few(map(str, sample)) if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
        raise ConfigError(
            f"To be padded beside rows of tokens, a sample needs input_ids and labels, and no more. One has {found}. "
            "Leave out the rest, or set train.dataloader.collate_fn."
        )
    row = {key: torch.as_tensor(value, dtype=torch.int64, device="cpu") for key, value in sample.items()}
    mask = row.pop("attention_mask", None)
    return row if mask is None else {key: value[mask != 0] for key, value in row.items()}
