"""Which parameters a file of pretrained weights may leave without values: those of a new head or a new adapter.

Anything else that the file does not fill is a part of the backbone, which would train from random values. Names don't
tell the two apart, so this goes by where a parameter lies, and by whether the file has anything like it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping

Shape = tuple[int, ...]

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_REPLACED_LAYERS = 2  # A head of a dense layer and an output layer may take the place of another.


def not_new(
    model: Mapping[str, Shape], unfilled: Collection[str], file: Mapping[str, Shape], lookups: Collection[str]
) -> list[str]:
    """Those of the `unfilled` parameters that are neither a new head's nor a new adapter's.

    Args:
        model: The shape of each of the model's parameters, in its order.
        unfilled: Those that the file lacks, or has in another shape.
        file: The shape of each of the file's tensors.
        lookups: The tables of the model's embeddings, whose first axis counts inputs and not outputs.
    """
    keys = list(model)
    filled = [key for key in keys if key not in unfilled]
    if not filled:
        return keys
    unplaced = {shape for key, shape in file.items() if key not in model}
    blocks = {(_INDEX.sub("*", key), model[key]) for key in filled}
    last_layer = _layer_of(keys[-1])

    def repeats_a_block(key: str) -> bool:
        """As `layers.5.weight` does, where the file has `layers.0.weight`."""
        is_plain_output = _layer_of(key) == last_layer and key.count(".") <= 1
        return (_INDEX.sub("*", key), model[key]) in blocks and not is_plain_output

    def is_replaced(key: str) -> bool:
        """The file has it in another shape, or perhaps under another name."""
        return key in file or model[key] in unplaced

    def has_other_outputs(key: str) -> bool:
        """No layer reads these outputs, or that one would have other inputs too."""
        return key in file and key not in lookups and file[key][1:] == model[key][1:]

    # A head comes after all that is filled. It is no larger than that, and is not the old layers under new names.
    head = keys[keys.index(filled[-1]) + 1 :]
    replaced = {_layer_of(key) for key in head if is_replaced(key) and len(model[key]) > 1}
    if len(head) > len(filled) or len(replaced) > _REPLACED_LAYERS:
        head = []
    # An adapter lies anywhere. The file has nothing like it, and it is smaller than what is filled.
    inside = keys[: keys.index(filled[-1])]
    added = [key for key in inside if key in unfilled and (not is_replaced(key) or has_other_outputs(key))]
    tail = keys[len(inside) + 1 :]
    if added and not head and not any(map(is_replaced, tail)):
        added += tail
    if sum(math.prod(model[key]) for key in added) > sum(math.prod(model[key]) for key in filled):
        added = []
    new = {key for key in (*head, *added) if not repeats_a_block(key)}
    return [key for key in keys if key in unfilled and key not in new]


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]
