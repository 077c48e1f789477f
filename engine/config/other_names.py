"""Hints for people who come from other trainers, and write a name that no spelling check would lead from to ours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from ..errors import suggest

F = TypeVar("F", bound=Callable[..., Any])

# These are in the same place, under another name.
_KNOWN_AS = {
    "batch_size": "batch_size_per_gpu",
    "num_workers": "workers_per_gpu",
    "epochs": "max_epochs",
    "max_steps": "max_updates",
    "warmup_steps": "warmup",
    "scheduler": "lr_scheduler",
    "callbacks": "hooks",
    "save_file_name": "filename",
    "max_keep_ckpts": "max_checkpoint_num",
    "monitor": "metric_key",
}
# These have no key of their own here, so each gets a sentence.
_PRECISION = "Set train.precision to fp16 or bf16."
_ELSEWHERE = {
    "save_best": "Set train.checkpoint.best to keep the best, and leave it out not to.",
    "lr_scheduler_hook": "Put its arguments, such as metric_key, in train.lr_scheduler.options.",
    "optimizer_hook": "Put its arguments, such as cumulative_iters, in train.optimizer.options.",
    "use_fp16": _PRECISION,
    "TorchAMPOptimizerHook": _PRECISION,
    "ApexAMPOptimizerHook": _PRECISION,
    "NoneLrSchedulerHook": "Set train.lr_scheduler.options.lr_strategy to no.",
    "NoneOptimizerHook": "Override train_step, and call update(loss) there.",
    "DDPHook": "Start the job with `engine train CONFIG --nproc N`.",
    "launcher": "Start the job with `engine train CONFIG --nproc N`.",
    "train_iters_per_epoch": "Set train.train_iters_per_epoch in the config, or in cfg_options.",
    "val_iters_per_epoch": "Set evaluation.val_iters_per_epoch in the config, or in cfg_options.",
    "compile": "Set train.compile in the config, or in cfg_options.",
    "compile_options": "Set train.compile to them.",
    "preprocessor": "Do its work in the dataset, or in data_collator.",
    "early_stop_strategy": "It checks after each evaluation, so set evaluation.period.",
    "output_dir": "Checkpoints go to save_dir, and `engine export` writes a model to hand on.",
    "push_to_hub": "There is no hub. train.checkpoint.mirror uploads to object storage.",
}


def hint_for(name: object, known: Iterable[str]) -> str:
    """A sentence to follow an error about the unknown key, argument or type `name`, given the `known` ones."""
    known = list(known)
    if _KNOWN_AS.get(str(name)) in known:
        return suggest(_KNOWN_AS[str(name)], known)
    return f" {_ELSEWHERE[name]}" if isinstance(name, str) and name in _ELSEWHERE else suggest(name, known)


def with_hints(constructor: F) -> F:
    """Decorate a trainer's constructor, so that another trainer's argument raises a `TypeError` with our equivalent."""

    @functools.wraps(constructor)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords.keys() & _ELSEWHERE.keys():
            raise TypeError(f"{constructor.__qualname__}() has no argument {name!r}. {_ELSEWHERE[name]}")
        return constructor(*arguments, **keywords)

    return cast(F, call)
