"""What a LightningModule finds as `self.trainer` and `self.logger`."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..errors import ConfigError
from ..hooks import Hook
from .job import has_global_batch, setting

if TYPE_CHECKING:
    from .hook import LightningHook
    from .trainer import LightningTrainer


_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed", "bf16-true": "bf16-true"}


class _MissingError(ConfigError, AttributeError):
    """A module that asks with `hasattr` is ready to do without."""


class _Refusing:
    """Stands for an object of Lightning's, and refuses by name what it does not have of that."""

    _NAME = "trainer"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _MissingError(f"The module uses self.{self._NAME}.{name}, which LightningTrainer does not provide.")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name != "should_stop":
            raise ConfigError(f"The module sets self.{self._NAME}.{name}, which LightningTrainer would ignore.")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> _Refusing:
        return self

    def __reduce__(self) -> Any:
        """A data module, which refers to its trainer, may be sent to the loader's workers."""
        return type(None), ()


def _of_trainer(read: Callable[[Any], Any]) -> Any:
    return property(lambda view: read(vars(view)["_trainer"]))


def _of_hook(read: Callable[[Any], Any]) -> Any:
    return property(lambda view: read(vars(view)["_hook"]))


class TrainerView(_Refusing):
    """The module's `self.trainer`, under Lightning's names. It works while the trainer is being built, too."""

    def __init__(self, trainer: LightningTrainer, hook: LightningHook) -> None:
        self._trainer = trainer
        self._hook = hook

    lightning_module = model = _of_trainer(lambda trainer: trainer.module)
    datamodule = _of_trainer(lambda trainer: trainer.datamodule)
    default_root_dir = log_dir = _of_trainer(lambda trainer: trainer.work_dir)
    global_rank = _of_trainer(lambda trainer: trainer.world.rank)
    world_size = _of_trainer(lambda trainer: trainer.world.size)
    is_global_zero = _of_trainer(lambda trainer: trainer.world.is_main)
    local_rank = _of_trainer(lambda trainer: int(os.environ.get("LOCAL_RANK", trainer.world.rank)))
    current_epoch = _of_trainer(lambda trainer: getattr(trainer, "epoch", 0))
    max_epochs = _of_trainer(lambda trainer: getattr(trainer, "max_epochs", setting(trainer, "train.max_epochs")))
    max_steps = _of_trainer(
        lambda trainer: getattr(trainer, "max_updates", setting(trainer, "train.max_updates")) or -1
    )
    num_training_batches = _of_trainer(lambda trainer: getattr(trainer, "iters_per_epoch", None) or math.inf)
    is_last_batch = _of_trainer(Hook.end_of_epoch)
    optimizers = _of_trainer(lambda trainer: list(getattr(trainer, "optimizers", {}).values()))
    strategy = property(lambda view: _Strategy(vars(view)["_trainer"], vars(view)["_hook"]))
    logger = _of_trainer(lambda trainer: _Logger(trainer))
    loggers = _of_trainer(lambda trainer: [_Logger(trainer)])
    lr_scheduler_configs = _of_hook(lambda hook: hook.schedules)
    callback_metrics = logged_metrics = _of_hook(lambda hook: hook.logs.latest)
    training = _of_hook(lambda hook: hook.is_fitting and not hook.is_scoring)
    validating = _of_hook(lambda hook: hook.is_scoring and hook.phase == "validation")
    testing = _of_hook(lambda hook: hook.phase == "test")
    predicting = _of_hook(lambda hook: hook.phase == "predict")
    train_dataloader = _of_hook(lambda hook: hook.loaders.get("train"))
    val_dataloaders = _of_hook(lambda hook: hook.loaders.get("val"))
    test_dataloaders = _of_hook(lambda hook: hook.loaders.get("test"))
    num_devices = _of_trainer(lambda trainer: int(os.environ.get("LOCAL_WORLD_SIZE", trainer.world.size)))
    num_nodes = property(lambda view: view.world_size // view.num_devices)
    precision = _of_trainer(lambda trainer: _PRECISIONS[setting(trainer, "train.precision") or "fp32"])
    sanity_checking = fast_dev_run = False
    progress_bar_callback = None

    @property
    def global_step(self) -> int:
        return getattr(self._trainer, "updates", 0) + self._hook.extra_steps + self._hook.manual.waiting_steps

    @property
    def estimated_stepping_batches(self) -> float:
        if self._hook.count_updates is None:
            raise ConfigError("self.trainer.estimated_stepping_batches is known from configure_optimizers on.")
        return self._hook.count_updates() or math.inf

    @property
    def accumulate_grad_batches(self) -> int:
        """Before the hooks are built, the config's word for it is all there is, and `before_run` checks that."""
        if self._hook.is_fitting:
            return self._trainer.update_window.size
        self._hook.stated_window = setting(self._trainer, "train.optimizer.options.cumulative_iters") or 1
        return self._hook.stated_window

    @property
    def should_stop(self) -> bool:
        return self._trainer.is_finished

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            self._trainer.request_stop("should_stop")


class _Strategy(_Refusing):
    """The ways in which a module reaches the other ranks."""

    _NAME = "trainer.strategy"

    def __init__(self, trainer: LightningTrainer, hook: LightningHook) -> None:
        self._trainer = trainer
        self._hook = hook

    root_device = _of_trainer(lambda trainer: trainer.device)

    def barrier(self, name: str | None = None) -> None:
        if self._trainer.world.size > 1:
            torch.distributed.barrier()

    def broadcast(self, value: Any, src: int = 0) -> Any:
        return self._trainer.world.gather(value)[src]

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        """With a global batch the module is as on one process, since every rank gets what all have collected.

        Without one the ranks may have unequal shares of the validation data, which the backend can't gather.
        """
        record = self._hook.logs.record
        if has_global_batch(self._trainer) and record is not None and record.phase == "train" and record.has_step:
            raise ConfigError("With a global batch, all_gather can't reach the other micro-batches. Train without one.")
        if self._trainer.world.size == 1 or has_global_batch(self._trainer):
            return tensor
        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            shape = torch.tensor([tensor.numel()], device=tensor.device)
            gather = importlib.import_module("torch.distributed.nn.functional").all_gather
            if torch.cat(gather(shape, group)).unique().numel() > 1:
                raise ConfigError(
                    "self.all_gather needs one shape on all ranks, and their shares of the data differ in size. "
                    "Use a metric, such as torchmetrics' CatMetric, or torch.distributed.all_gather_object."
                )
            return torch.stack(gather(tensor.contiguous(), group))


class _Logger(_Refusing):
    """The module's `self.logger`, and that one's `experiment`. All goes to the run's loggers, at the current step."""

    _NAME = "logger"

    def __init__(self, trainer: LightningTrainer) -> None:
        self._trainer = trainer

    log_dir = save_dir = _of_trainer(lambda trainer: trainer.work_dir)

    @property
    def experiment(self) -> _Logger:
        return self

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._trainer.log_buffer.update(metrics)

    def log_hyperparams(self, params: Any, metrics: Any = None) -> None:
        self._trainer.logger.info(f"Hyperparameters: {params}")

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        self.log_metrics({tag: scalar_value})

    def add_image(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "") -> None:
        self._trainer.log_image(tag, img_tensor)

    add_images = add_figure = add_image

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        self._trainer.log_text(tag, text_string)
