"""What `batch_loss` is given, and how it is called."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import ConfigError, first_few
from .forward import as_outputs
from .widening import widened

# By key, a tensor or a list with an entry for each row.
Rows = dict[str, Any]


def rows_in(outputs: Mapping[str, Any]) -> Rows:
    """A step's outputs but for `log_vars`, with 16-bit tensors in fp32. Raises ConfigError for any that are no rows."""
    rows = {key: value for key, value in outputs.items() if key != "log_vars" and value is not None}
    for key, value in rows.items():
        is_tensor = isinstance(value, torch.Tensor)
        is_list = isinstance(value, (list, tuple)) and not any(map(torch.is_tensor, value))
        if not (is_list or (is_tensor and value.ndim)):
            raise ConfigError(
                f"batch_loss gets a tensor with a row for each sample under each key, and {key!r} has no batch axis. "
                "Keep a temperature in the loss itself, and return a value that is only to be logged in `log_vars`."
            )
    counts = {key: len(value) for key, value in rows.items()}
    if len(set(counts.values())) != 1:
        found = first_few([f"{key!r} has {count}" for key, count in counts.items()], 8) or "there are none"
        raise ConfigError(f"batch_loss needs equally many rows under each key, and {found}.")
    return {key: widened(value) for key, value in rows.items()}


class BatchLoss:
    """Calls the user's module or function in fp32, where a scaler can't reach and a large batch's softmax needs it."""

    def __init__(self, loss: Any, device: torch.device) -> None:
        self._loss = loss
        self._device = device
        self._signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)

    def __call__(self, rows: Rows) -> Mapping[str, Any]:
        try:
            self._signature.bind(**rows)
        except TypeError as error:
            raise ConfigError(
                f"batch_loss({', '.join(self._signature.parameters)}) can't take the rows {', '.join(rows)}: {error}. "
                "The model must return a mapping with its arguments."
            ) from None
        with torch.autocast(self._device.type, enabled=False):
            return as_outputs(self._loss(**rows))
