"""Builds the job from a LightningModule's methods, and calls its steps."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..builder import TRAINERS, build_dataset, build_model
from ..errors import ConfigError
from ..hooks import LrSchedulerHook, OptimizerHook
from ..rng import seeded, set_seed
from ..trainer import EpochBasedTrainer
from .hook import LightningHook, StateHook
from .job import Redirected, checked, has_global_batch, is_sharded, overrides, setting
from .optimizers import LaterSchedulers, parse_optimizers

_BUILDING_HOOKS = ("setup", "configure_model")
_STEPS = {"validation": "validation_step", "test": "test_step", "predict": "predict_step"}


@TRAINERS.register_module("lightning")
@TRAINERS.register_module()
class LightningTrainer(EpochBasedTrainer):
    """Trains a LightningModule, with the optimizers of its `configure_optimizers`.

    `train` is Lightning's `fit`, and takes its `.ckpt` too. `evaluate` is its `validate`.

    Args:
        module: The LightningModule. By default the config's `model`.
        datamodule: A LightningDataModule, or a config section that builds one. `train_dataset`, `eval_dataset` and
            the config's `dataset` win over its loaders, and those over the module's own.
        options: The other arguments of `EpochBasedTrainer`.

    Raises:
        ConfigError: The module overrides a hook of Lightning's that is not called here.
    """

    keeps_modes = True

    def __init__(self, module: Any = None, datamodule: Any = None, **options: Any) -> None:
        self.module: Any = None if module is None else checked(self.unwrap_module(module), "LightningModule")
        self.datamodule: Any = datamodule
        self._given = module
        self._hook = LightningHook(self)
        self._is_fit_set_up = False
        options["eval_dataset"] = _by_number(options.get("eval_dataset"))
        made: dict[str, Any] = {"train_dataset": self._train_data, "eval_dataset": self._validation_data}
        made["optimizers"] = self._configure_optimizers
        if options.get("optimizers") and module is not None and overrides(self.module, "configure_optimizers"):
            raise ConfigError("The module has configure_optimizers, so pass no optimizers.")
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        super().__init__(self._build_module, **made | given)
        self.register_hook(self._hook)
        if self._hook.schedules:
            self.register_hook(LrSchedulerHook(lr_strategy="no"))
        later = LaterSchedulers(self._hook.schedules)
        if later.indices:
            self.register_hook(StateHook("lr_schedulers", later))
        if self.datamodule is not None and overrides(self.datamodule, "state_dict"):
            self.register_hook(StateHook(type(self.datamodule).__qualname__, self.datamodule))

    # Building

    def _build_module(self) -> nn.Module:
        """Build the module and the data module, and call their hooks up to `configure_model`."""
        for key in ("loss", "batch_loss", "evaluation.loss"):
            if setting(self, key):
                raise ConfigError(f"{key}: a LightningModule computes its own losses. Take this out of the config.")
        if self.module is None:
            if not self.cfg.get("model"):
                raise ConfigError("There is no module. Set `model` in the config, or pass one.")
            self._given = self.module = checked(build_model(self.cfg.model), "LightningModule")
        if isinstance(self.datamodule, (str, Mapping)):
            self.datamodule = build_dataset(self.datamodule)
        if self.datamodule is not None:
            checked(self.datamodule, "LightningDataModule")
        self._restore_forward = torch.compiler.disable(lambda: vars(self.module).pop("forward", None))
        self._attach()
        self._seed = torch.initial_seed()
        self.world.on_each(self._prepare_data)
        set_seed(self._seed)  # Some ranks have prepared nothing, and a resume finds it done.
        # A trainer that only scores may have no training data, but a module's setup may build its layers from that.
        self._is_for_fit = any(setting(self, f"train.max_{unit}") for unit in ("epochs", "iters", "updates"))
        self._is_fit_set_up = self._is_for_fit or any(overrides(self.module, each) for each in _BUILDING_HOOKS)
        if self._is_fit_set_up:
            self._call_both("setup", "fit")
        self.module.configure_model()
        return self._given  # type: ignore[no-any-return]

    def _attach(self) -> None:
        """The module gets our methods in place of the four that need the insides of Lightning's trainer."""
        hook = self._hook
        for owner in self._owners:
            owner.trainer = hook.view
        ours: dict[str, Any] = {"log": hook.logs.log, "clip_gradients": hook.clip_gradients}
        ours |= {"optimizers": hook.manual.optimizers, "manual_backward": hook.manual.backward}
        for name, method in ours.items():
            vars(self.module)[name] = Redirected(self.module, name, method, hook.view)

    @property
    def _owners(self) -> list[Any]:
        return [each for each in (self.datamodule, self.module) if each is not None]

    def _prepare_data(self) -> None:
        for owner in self._owners:
            if self.world.is_main or (owner.prepare_data_per_node and not self._hook.view.local_rank):
                owner.prepare_data()

    def _call_both(self, name: str, stage: str) -> None:
        for owner in self._owners:
            getattr(owner, name)(stage=stage)

    def _loaders(self, split: str) -> Any:
        """What the data module or the module has for a split, unless the config has that."""
        name = f"{split}_dataloader"
        owner = next((each for each in self._owners if overrides(each, name)), None)
        loaders = None if owner is None or setting(self, f"dataset.{split}") else getattr(owner, name)()
        self._hook.loaders[split] = loaders
        sets = _by_number(loaders)
        return (
            {name: _as_batches(each) for name, each in sets.items()} if isinstance(sets, Mapping) else _as_batches(sets)
        )

    def _train_data(self) -> Any:
        data = self._loaders("train")
        if isinstance(data, Mapping):
            raise ConfigError("train_dataloader gives several loaders. Join their datasets, in a Mixture for example.")
        return data

    def _validation_data(self) -> Any:
        return self._loaders("val") if self._is_fit_set_up and overrides(self.module, "validation_step") else None

    def _configure_optimizers(self, module: Any, count_updates: Callable[[], int | None]) -> Any:
        """Each optimizer goes with its first scheduler."""
        self._hook.count_updates = count_updates
        if module.device != self.device:  # FSDP has moved the weights, and not told the module.
            module.to(self.device)
        if not (self._is_for_fit and overrides(module, "configure_optimizers")):
            return None, None
        optimizers, schedules = parse_optimizers(
            module.configure_optimizers(), is_automatic=module.automatic_optimization
        )
        for key in ("optimizer.type", "optimizers", *(["lr_scheduler"] if schedules else [])):
            if setting(self, f"train.{key}"):
                raise ConfigError(f"train.{key}: the module's configure_optimizers sets that. Take one of the two out.")
        if module.automatic_optimization and len(optimizers) > 1:
            raise ConfigError("configure_optimizers gives several optimizers. Set automatic_optimization to False.")
        self._hook.schedules = schedules
        pairs = [
            (optimizer, next((each.scheduler for each in schedules if each.scheduler.optimizer is optimizer), None))
            for optimizer in optimizers
        ]
        return pairs[0] if len(pairs) == 1 else {str(index): pair for index, pair in enumerate(pairs)}

    # The trainer's calls

    def train(self, *arguments: Any, **options: Any) -> Any:
        """Lightning's `fit`. See `EpochBasedTrainer.train`."""
        self._check_can_train()
        self._attach()
        if not self._is_fit_set_up:
            self._set_up("fit")
        self._is_fit_set_up = True
        result = super().train(*arguments, **options)
        self._is_fit_set_up = False
        self._call_both("teardown", "fit")
        return result

    def evaluate(
        self, checkpoint_path: Any = None, *, dataset: Any = None, strict: bool | None = None
    ) -> dict[str, Any]:
        """Lightning's `validate`: returns what the module has logged. The `dataset` "test" means a call of `test`."""
        if isinstance(dataset, str) and dataset == "test":
            return self.test(checkpoint_path, strict=strict)
        with self._scoring("validation", "validate"):
            data = self._loaders("val") if dataset is None and not self.has_validation else _by_number(dataset)
            return super().evaluate(checkpoint_path, dataset=data, strict=strict)

    def test(self, checkpoint_path: Any = None, *, dataset: Any = None, strict: bool | None = None) -> dict[str, Any]:
        """`evaluate` with `test_step`, on `dataset`, or else the config's `dataset.test` or the `test_dataloader`."""
        with self._scoring("test", "test"):
            data = self._loaders("test") if dataset is None else dataset
            return super().evaluate(
                checkpoint_path, dataset="test" if data is None else _by_number(data), strict=strict
            )

    def predict(self, dataset: Any, saving_fn: Callable[[Any, Any], Any], checkpoint_path: Any = None) -> None:
        """Hand `saving_fn` each batch with what `predict_step` gives. A `dataset` of None is `predict_dataloader`."""
        with self._scoring("predict", "predict"):
            data = _by_number(self._loaders("predict") if dataset is None else dataset)
            if data is None or isinstance(data, Mapping):
                raise ConfigError("predict takes one dataset or loader. Pass it, or define predict_dataloader.")
            super().predict(data, saving_fn, checkpoint_path)
            self._hook.end_prediction()

    @contextlib.contextmanager
    def _scoring(self, phase: str, stage: str) -> Iterator[None]:
        """Around a direct call. One that a hook makes during training finds all set up."""
        hook, step = self._hook, _STEPS[phase]
        if phase != "predict" and not overrides(self.module, step):
            raise ConfigError(f"{type(self.module).__name__} has no {step}.")
        self._attach()
        needs_setup = not (hook.is_fitting and phase == "validation")
        if needs_setup:
            self._set_up(stage)
        with hook.scoring(phase):
            yield
        if needs_setup:
            self._call_both("teardown", stage)

    def _set_up(self, stage: str) -> None:
        """From the same seed as the first time, so that a random split is the same and no sample changes sides."""
        before = list(self.module.parameters())
        with seeded(self._seed):
            self._call_both("setup", stage)
            self.module.configure_model()
        if list(map(id, self.module.parameters())) != list(map(id, before)):
            raise ConfigError(
                f"setup({stage!r}) or configure_model has made new parameters in place of the trainer's. "
                "Build each layer only if it is not there yet."
            )

    def _check_can_train(self) -> None:
        """Refuse a module that lacks a step which the job needs, or that asks for what the trainer can't do exactly."""
        module, name = self.module, type(self.module).__name__
        [hook] = self.get_hook(OptimizerHook)
        if not self._is_for_fit:
            raise ConfigError(
                "This trainer was built without max_epochs, max_iters or max_updates, and so can only score."
            )
        if not overrides(module, "training_step"):
            raise ConfigError(f"{name} has no training_step.")
        if self.has_validation and not overrides(module, "validation_step"):
            raise ConfigError(f"There is validation data, but {name} has no validation_step.")
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise ConfigError("training_step takes a dataloader_iter, but a resume must know each batch. Take `batch`.")
        if hook.grad_clip and overrides(module, "configure_gradient_clipping"):
            raise ConfigError("The module's configure_gradient_clipping takes the place of grad_clip. Take one out.")
        is_fp16 = setting(self, "train.precision") == "fp16"
        if not module.automatic_optimization and (is_fp16 or is_sharded(module) or hook.cumulative_iters > 1):
            raise ConfigError("Manual optimization can't go with fp16, FSDP or cumulative_iters.")

    # The steps

    def train_step(self, model: nn.Module, inputs: Any) -> Any:
        """Call `training_step`. Without a global batch, the batches of an update count alike, as in Lightning."""
        hook, module = self._hook, self.module
        with hook.logs.of_step(inputs):
            if module.automatic_optimization:
                result = self._step(model, "training_step", inputs, self.inner_iter)
            else:
                with hook.manual.stepping():
                    result = self._step(model, "training_step", inputs, self.inner_iter)
        outputs = self._outputs_of(result)
        if "loss" not in outputs or not module.automatic_optimization:
            self.update(None)
        elif hook.is_fitting and not has_global_batch(self):
            outputs["loss_weight"] = 1
        return outputs

    def _outputs_of(self, result: Any) -> dict[str, Any]:
        outputs = {} if result is None else dict(result) if isinstance(result, Mapping) else {"loss": result}
        is_automatic = self.module.automatic_optimization
        if is_automatic and result is None and self.world.size > 1 and not has_global_batch(self):
            raise ConfigError("training_step has returned None on one rank, for whose gradients the others would wait.")
        if is_automatic and result is not None and not isinstance(outputs.get("loss"), torch.Tensor):
            raise ConfigError("training_step must return a loss tensor, a dict with one as `loss`, or None.")
        return outputs

    def evaluation_step(self, data: Any) -> Any:
        """Call `validation_step`, `test_step` or `predict_step`. The scores are what they log."""
        hook = self._hook
        step = functools.partial(self._step, self.model, _STEPS[hook.phase])
        if hook.phase == "predict":
            return hook.predict(step, data)
        result = hook.score(step, data)
        outputs = result if isinstance(result, Mapping) else {}
        return {key: value for key, value in outputs.items() if "loss" not in str(key) and key != "log_vars"}

    def _step(self, model: nn.Module, name: str, *arguments: Any) -> Any:
        """FSDP and `torch.compile` act on a call of the model, so for those the step stands in for its `forward`."""
        module = self.module
        step = getattr(module, name)
        arguments = _as_many_as(step, arguments)
        if model is module and not is_sharded(module):
            return step(*arguments)
        with contextlib.ExitStack() as stack:
            if is_sharded(module):  # A call of the module inside the step would free its weights.
                stack.enter_context(module.register_forward_hook(lambda *_: module.unshard()))
            stack.callback(self._restore_forward)
            vars(module)["forward"] = functools.partial(_in_turn, self._restore_forward, step)
            return model(*arguments)


def _in_turn(first: Callable[[], Any], step: Callable[..., Any], *arguments: Any) -> Any:
    first()
    return step(*arguments)


def _by_number(loaders: Any) -> Any:
    """Lightning's list of loaders as a mapping of sets, or as the only one. Anything else stays as it is."""
    loaders = getattr(loaders, "flattened", loaders)  # Those of a CombinedLoader.
    if not (isinstance(loaders, (list, tuple)) and loaders and isinstance(loaders[0], DataLoader)):
        return loaders
    return loaders[0] if len(loaders) == 1 else {str(index): each for index, each in enumerate(loaders)}


def _as_batches(loader: Any) -> Any:
    """Lightning takes each item of whatever a hook gives as a batch, also of a bare dataset."""
    is_dataset = isinstance(loader, Dataset) or hasattr(loader, "__getitem__")
    return DataLoader(loader, batch_size=None, collate_fn=_unchanged) if is_dataset else loader


def _unchanged(batch: Any) -> Any:
    return batch


def _as_many_as(step: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A step need not take the batch's index."""
    parameters = inspect.signature(step).parameters.values()
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return arguments if takes_any or len(parameters) > 1 else arguments[:1]
