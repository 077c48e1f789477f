"""How a batch becomes a call of the model, and its result a mapping of outputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import ConfigError
from ..metrics.builtin import predictions_of
from ..metrics.task import IGNORED, TARGET_KEYS
from ..wrappers import unwrap

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_HINT = "Return the loss from forward, or name a loss function in the config, as in `loss: CrossEntropyLoss`."


class Forward:
    """The default `train_step` and `evaluation_step`: calls the model, and then the config's loss function.

    A batch is unpacked as the signature of the model's `forward` asks. With a loss function, the batch's last item or
    its labels are held back from the model, and go to that. If it `must_score`, a batch without labels is an error.
    """

    def __init__(self, model: nn.Module, loss: Any, *, must_score: bool = False) -> None:
        self.loss = loss
        self._must_score = must_score
        self._is_torchs_loss = str(getattr(getattr(loss, "forward", None), "__module__", "")).startswith("torch.nn.")
        self._name = type(unwrap(model)).__name__
        self._signature = inspect.signature(unwrap(model).forward)
        listed = self._signature.parameters.values()
        self._names = set(self._signature.parameters)
        # torch's own layers call their tensor `input` too.
        self._is_torchs = str(getattr(unwrap(model).forward, "__module__", "")).startswith("torch.nn.")
        takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed)
        self._takes_whole = self._names in ({"input"}, {"inputs"}) and not (self._is_torchs or takes_keywords)
        is_open = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in listed)
        self._positional = None if is_open else sum(parameter.kind in _POSITIONAL for parameter in listed)
        self._checked: set[Any] = set()

    def __call__(self, model: nn.Module, batch: Any, *, training: bool) -> Mapping[str, Any]:
        """Call the model, and return its outputs as a mapping. If the config has a loss, that is applied to them."""
        output, target = self.call(model, batch, training)
        if self.loss is None or target is None:
            if self._must_score:
                raise ConfigError(f"evaluation.loss needs the batch's labels, under one of {', '.join(TARGET_KEYS)}.")
            return as_outputs(output)
        if type(output) is not torch.Tensor and isinstance(output, Mapping):
            return {**output, "loss": self.loss(predictions_of(output), target)}
        if type(output) is not torch.Tensor and isinstance(output, (tuple, list)) and self._is_torchs_loss:
            raise ConfigError(
                f"The model returned a {type(output).__name__} of {len(output)} values, and nothing says which is for "
                f"{type(self.loss).__name__}. Name it: return {{'logits': logits}}, or your own {{'loss': loss}}."
            )
        return {"loss": self.loss(output, target), "logits": output}

    def call(self, model: nn.Module, batch: Any, training: bool) -> tuple[Any, Any]:
        """What the model returns, and the target that was held back for the loss function."""
        target = None
        if isinstance(batch, (list, tuple)):
            if self.loss is not None and len(batch) > 1:
                batch, target = batch[:-1], batch[-1]
            elif self._takes_whole:
                return model(batch), None
            elif not training:
                batch = batch[: self._positional]  # A plain model has no use for the labels.
            if len(batch) not in self._checked:
                self._check(len(batch), f"a batch of {len(batch)} values", batch, {})
            return model(*batch), target
        if not isinstance(batch, Mapping):
            return model(batch), None
        key = None if self.loss is None else next((key for key in TARGET_KEYS if key in batch), None)
        if key:
            target = batch[key]
            if self._is_torchs_loss and key not in self._checked:
                self._check_is_shifted(key, batch.get("input_ids"), target)
            if not self._takes_whole:
                batch = {name: value for name, value in batch.items() if name != key}
        if self._takes_whole:
            return model(batch), target
        if self._is_torchs and len(batch) == 1:
            return model(*batch.values()), target
        keys = tuple(batch)
        if keys not in self._checked:
            self._check(keys, f"a batch with the keys {', '.join(map(str, keys))}", (), batch)
        return model(**batch), target

    def _check_is_shifted(self, key: str, ids: Any, labels: Any) -> None:
        """A language model's labels are its input, and it shifts them itself. torch's losses don't."""
        self._checked.add(key)
        if not (isinstance(ids, torch.Tensor) and isinstance(labels, torch.Tensor) and ids.shape == labels.shape):
            return
        is_scored = labels != IGNORED
        # A masked model's labels are few, and a first one may be unmasked by chance.
        if is_scored.sum() > 4 and bool((labels == ids)[is_scored].all()):
            raise ConfigError(
                f"The batch's {key} are its input_ids, and the config's {type(self.loss).__name__} does not shift "
                "them, so the model would learn to copy its input. Take `loss` out if the model computes its own. Else "
                "name a loss of yours, which scores each position against the next label unless the model has shifted."
            )

    def _check(self, shape: Any, what: str, arguments: Any, keywords: Any) -> None:
        """Refuse a batch that `forward` can't take, with a message that shows both. Each `shape` is checked once."""
        try:
            self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            hint = f" {_HINT}" if self.loss is None and arguments else ""
            takes = ", ".join(self._signature.parameters)
            raise ConfigError(f"{self._name}.forward({takes}) can't take {what}: {error}.{hint}") from None
        self._checked.add(shape)


def as_outputs(output: Any) -> Mapping[str, Any]:
    """Whatever a step has returned, as a mapping. A lone number is the `loss`, and anything else the `output`."""
    if type(output) is dict or isinstance(output, Mapping):
        return output
    if output is None:
        return {}
    return {"loss": output} if isinstance(output, torch.Tensor) and output.shape in ((), (1,)) else {"output": output}


def loss_in(outputs: Mapping[str, Any], keys: Sequence[str]) -> torch.Tensor:
    """The sum of the outputs that are trained. Raises a `ConfigError` that shows what there is, if one is missing."""
    total = None
    for key in keys:
        loss = outputs.get(key)
        if not isinstance(loss, torch.Tensor):
            raise ConfigError(_why_no_loss(outputs, key))
        total = loss if total is None else total + loss
    assert total is not None
    return total


def _why_no_loss(outputs: Mapping[str, Any], key: str) -> str:
    returned = outputs.get("output")
    if isinstance(returned, (tuple, list)) and len(outputs) == 1:
        return (
            f"The model returned a {type(returned).__name__} of {len(returned)} values, and nothing says which is the "
            f"loss. Name it: return {{{key!r}: loss, 'logits': logits}}. A transformers model does that with "
            "return_dict=True."
        )
    return (
        f"The model returned no {key!r} tensor; its outputs are: {', '.join(outputs) or 'none'}. Return the loss, or "
        "a mapping with `loss`, or name a loss function in the config, as in `loss: CrossEntropyLoss`."
    )
