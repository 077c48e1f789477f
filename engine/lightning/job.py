"""What the other modules ask about a job: which of Lightning's methods it replaces, and how it is set to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ..errors import ConfigError
from ..trainer import EpochBasedTrainer

if TYPE_CHECKING:
    from .view import TrainerView


_PACKAGES = ("lightning", "pytorch_lightning")
_MODES = "The trainer sets the modes. To keep a part in one, override the module's train()."
_MOVING = "The trainer moves batches. Change one in the collator, or in on_after_batch_transfer."
_UPDATING = "The trainer makes the update. Use a scheduler, on_before_optimizer_step, or manual optimization."
_SAVING = "The module's attributes are saved without it. For other state, define get_extra_state and set_extra_state."
# The methods that are never called, each with what to do instead.
_REFUSED = {
    **dict.fromkeys(["on_validation_model_eval", "on_validation_model_train", "on_test_model_eval"], _MODES),
    **dict.fromkeys(["on_test_model_train", "on_predict_model_eval"], _MODES),
    **dict.fromkeys(["on_before_batch_transfer", "transfer_batch_to_device"], _MOVING),
    **dict.fromkeys(["backward", "optimizer_step", "optimizer_zero_grad", "on_validation_model_zero_grad"], _UPDATING),
    **dict.fromkeys(["on_save_checkpoint", "on_load_checkpoint"], _SAVING),
    **dict.fromkeys(["log", "optimizers", "manual_backward", "clip_gradients"], "Give your method another name."),
    "configure_callbacks": "Pass hooks of this trainer's as `callbacks`.",
    "configure_sharded_model": "Use configure_model.",
}


def base_of(owner: Any) -> type | None:
    """Lightning's class of a module or a data module, from either of its two packages."""
    theirs = (each for each in type(owner).__mro__ if each.__module__.partition(".")[0] in _PACKAGES)
    return next((each for each in theirs if each.__name__ in ("LightningModule", "LightningDataModule")), None)


def overrides(owner: Any, name: str) -> bool:
    """Whether a method of Lightning's has been replaced, in a class or on the object."""
    theirs, own = getattr(base_of(owner), name, None), vars(owner).get(name)
    is_on_object = callable(own) and not isinstance(own, Redirected) and getattr(own, "__func__", None) is not theirs
    return theirs is not None and (is_on_object or getattr(type(owner), name) is not theirs)


def checked(owner: Any, kind: str) -> Any:
    if getattr(base_of(owner), "__name__", None) != kind:
        hint = " Pass loaders as train_dataset and eval_dataset." if isinstance(owner, DataLoader) else ""
        raise ConfigError(f"LightningTrainer needs a {kind}, found a {type(owner).__name__}.{hint}")
    for name, advice in _REFUSED.items():
        if overrides(owner, name):
            raise ConfigError(f"{type(owner).__name__} overrides {name}, which LightningTrainer won't call. {advice}")
    return owner


class Redirected:
    """A method of the module that is ours while the module is our trainer's. A copy or a pickle has Lightning's."""

    def __init__(self, module: Any, name: str, ours: Callable[..., Any], view: TrainerView) -> None:
        self._module = module
        self._theirs = functools.partial(getattr(base_of(module), name), module)
        self._ours = torch.compiler.disable(ours)
        self._view = view

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return (self._ours if self._module.trainer is self._view else self._theirs)(*arguments, **options)

    def __reduce__(self) -> Any:
        return getattr, (self._module, self._theirs.func.__name__)


def setting(trainer: EpochBasedTrainer, key: str) -> Any:
    """The config's value for a dotted key, or None."""
    value: Any = trainer.cfg
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def has_global_batch(trainer: EpochBasedTrainer) -> bool:
    return bool(setting(trainer, "train.dataloader.global_batch_size"))


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP has the module."""
    return hasattr(module, "unshard")
