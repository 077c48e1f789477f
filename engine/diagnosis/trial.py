"""One short run of the user's job, in a process of its own."""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path
from typing import Any

from ..builder import build_trainer
from ..config.tree import Config
from ..errors import EngineError
from .recorder import Recorder

_EVALUATION_BATCHES = 2
# They write outside the work folder.
_LEFT_OUT = ("MLflowHook",)


def run_trial(
    config: str, options: dict[str, Any], device: str | None, work_dir: str, iterations: int | None, stop_at: int | None
) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def shorten(cfg: Config) -> None:
        train, evaluation = _section(cfg, "train"), _section(cfg, "evaluation")
        checkpoint = _section(train, "checkpoint")
        found["uses_overlap"] = checkpoint.get("async_save") == "overlap"
        optimizers = [train.copy(), *(each.copy() for each in (train.get("optimizers") or {}).values())]
        factor = max(_section(_section(each, "optimizer"), "options").get("cumulative_iters", 1) for each in optimizers)
        length = iterations or max(16, 5 * factor)
        _cap(train, "max_iters", length)
        if train.get("max_epochs") != 1:
            _cap(train, "train_iters_per_epoch", math.ceil(0.4 * length))  # So that the run crosses two epochs' ends.
        _cap(evaluation, "val_iters_per_epoch", _EVALUATION_BATCHES)
        train.update(max_minutes=None, resume=True)
        checkpoint.update(mirror=None, on_signal=True, async_save=True)
        train.hooks = [hook for hook in train.get("hooks") or [] if not any(name in str(hook) for name in _LEFT_OUT)]

    arguments = {"cfg_file": config, "cfg_options": options, "cfg_modify_fn": shorten, "work_dir": work_dir}
    trainer = build_trainer(None, arguments | ({"device": device} if device else {}))
    for index, hook in enumerate(trainer.hooks):
        if hook._engine_traits().save_dir is not None:
            setattr(hook, "save_dir", str(Path(work_dir, f"save_dir_{index}")))  # noqa: B010 (only some hooks have it)
    recorder = Recorder(trainer, stop_at)
    try:
        trainer.train()
    except SystemExit:
        if trainer.iter != stop_at:
            raise
    return {
        **found,
        "iterations": recorder.iterations,
        "end": recorder.state(),
        "written": recorder.written_outside_step,
        "device": trainer.device.type,
    }


def _section(parent: Config, key: str) -> Config:
    if not isinstance(parent.get(key), dict):
        parent[key] = {"period": False} if key == "checkpoint" and parent.get(key) is False else {}
    section: Config = parent[key]
    return section


def _cap(section: Config, key: str, limit: int) -> None:
    section[key] = min(section.get(key) or limit, limit)


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    try:
        outcome = run_trial(**json.loads(job_file.read_text()))
    except EngineError as error:
        outcome = {"error": str(error)}
    job_file.with_suffix(".out").write_text(json.dumps(outcome))
