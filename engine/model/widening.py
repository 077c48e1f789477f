"""Trained weights are fp32. In 16 bits most updates are smaller than a weight's last digit, and so are lost."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .. import libraries
from ..errors import ConfigError, first_few
from ..optim import kinds
from ..plan import RunPlan
from ..torch_private import own_buffers, own_parameters
from ..trees import map_tensors
from ..wrappers import is_sharded, named_modules, named_parameters, users_ddp
from .deferred import tensors_of

NARROW_TYPES = (torch.bfloat16, torch.float16)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Widening:
    """Turns 16-bit weights into fp32 when they are first trained, in place, so optimizers keep their parameters.

    Under autocast that is all, and frozen weights stay small. Under `fp32` a layer can't mix types, so the whole model
    follows, and so do the batches. Quantized weights have a class of their own, and stay as they are.

    Attributes:
        built_types: By name, the type that each 16-bit tensor was built with.
        waiting: The parameters that still have 16 bits. If there are none, `follow` need not be called.
        widens_batches: Whether the whole model has been widened.
    """

    def __init__(self, model: nn.Module, plan: RunPlan) -> None:
        self._model = model
        self._plan = plan
        narrow = {name: each.dtype for name, each in tensors_of(model).items() if _is_narrow(each)}
        if plan.train.precision == "bf16-true" and not narrow:
            raise (plan.place / "train" / "precision").error(
                "bf16-true trains 16-bit weights as they are, but the model has none. Use bf16, or a bfloat16 model."
            )
        self.built_types = {} if plan.train.precision == "bf16-true" else narrow
        self.waiting: list[nn.Parameter] = []
        self.widens_batches = False
        self._late: dict[str, torch.dtype] = {}  # What had 16 bits when the run began.
        self.note_placed()

    def note_placed(self) -> None:
        """Take the model as it is now for the run's start. Sharding has replaced its parameters."""
        tensors = tensors_of(self._model) if self.built_types else {}
        self._late = {name: kind for name, kind in self.built_types.items() if tensors[name].dtype is kind}
        self._was_whole = self.widens_batches
        self._list_waiting()

    def _list_waiting(self) -> None:
        parameters = named_parameters(self._model) if self._late else {}
        self.waiting = [each for name, each in parameters.items() if name in self._late and _is_narrow(each)]

    def follow(self, is_trained: Callable[[nn.Parameter], bool], optimizers: Iterable[Any]) -> list[str]:
        """Widen what is trained by now, and return its names. A checkpoint may have widened some already."""
        due = {
            each for each in self.waiting if each.dtype not in NARROW_TYPES or (each.requires_grad and is_trained(each))
        }
        if not due:
            return []
        names = [name for name, each in named_parameters(self._model).items() if each in due]
        if users_ddp(self._model) is not None or any(map(is_sharded, due)):
            raise ConfigError(
                f"{first_few(names)} is trained in 16 bits, and can't be widened in a model that is sharded or in DDP "
                "already. Call .float() on it before that, or set `train.precision: bf16-true`."
            )
        is_whole = self._plan.autocast_type is None
        for _, module in named_modules(self._model):
            own = list(filter(_is_tensor, own_parameters(module).values()))
            buffers = list(filter(_is_tensor, own_buffers(module).values()))
            # On the CPU, autocast leaves a norm alone, and 16-bit weights refuse an input in fp32.
            is_all = is_whole or (isinstance(module, _NORMS) and (self._plan.device.type == "cpu" or due & set(own)))
            for tensor in [*own, *buffers] if is_all else due.intersection(own):
                _widen(tensor, optimizers)
        self.widens_batches = is_whole
        self._list_waiting()
        return names

    def describe(self, names: list[str]) -> str:
        """A line for the log on what `follow` has returned."""
        what = "the whole model is" if self.widens_batches else "they are"
        return (
            f"{len(names)} trained weights have 16 bits, so {what} widened to fp32. `precision: bf16-true` would not."
        )

    def rewind(self) -> None:
        """Before a rollback loads its weights: narrow what the run has widened, as a new process would have it."""
        tensors = tensors_of(self._model) if self._late else {}
        for name, kind in self._late.items():
            if name in tensors and tensors[name].dtype is not kind:
                tensors[name].grad = None
                tensors[name].data = tensors[name].data.to(kind)
        self.widens_batches = self._was_whole
        self._list_waiting()


def follow_precision(model: nn.Module, plan: RunPlan) -> None:
    """Under `precision: fp32`, widen a model that need not be trained for that, unless the user has chosen its type."""
    is_chosen = any(each.has_chosen_type for each in libraries.wrappers_in(model))
    if plan.train.precision == "fp32" and not is_chosen:
        for tensor in tensors_of(model).values():
            if not is_sharded(tensor):
                _widen(tensor, ())


def widened(batch: Any) -> Any:
    """A batch with its 16-bit tensors in fp32."""
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in NARROW_TYPES else tensor, batch)


def _is_tensor(value: Any) -> bool:
    return value is not None


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.dtype in NARROW_TYPES and (type(tensor) in (torch.Tensor, nn.Parameter) or is_sharded(tensor))


def _widen(tensor: torch.Tensor, optimizers: Iterable[Any]) -> None:
    """With its gradient, and the state that an optimizer such as Adagrad has made for it in advance."""
    if not _is_narrow(tensor):
        return
    gradient, tensor.grad = tensor.grad, None
    tensor.data = tensor.data.float()
    tensor.grad = None if gradient is None else gradient.float()
    for states in map(kinds.states, optimizers):
        if tensor in states:
            states[tensor] = widened(states[tensor])
