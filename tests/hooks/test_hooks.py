import json
import time
from dataclasses import dataclass

import pytest
from jobs import Crash, Points, Probe, Stream, make, rows, saved

from engine import ConfigError, Hook, Priority
from engine.hooks import CheckpointHook, EarlyStopHook, TextLoggerHook
from engine.hooks.hook import STAGES


def spy(calls, stages):
    methods = {stage: lambda self, trainer, *_, stage=stage: calls.append(stage) for stage in stages}
    return type("Spy", (Hook,), methods)()


def test_the_stages_come_in_the_documented_order(tmp_path):
    calls = []
    options = {"dataset.train.size": 8, "dataset.val.size": 3, "train.checkpoint.async_save": False}
    stages = [stage for stage in STAGES if "micro_batch" not in stage]
    make(tmp_path, spy(calls, stages), options=options, max_epochs=1).train()
    step = [
        "before_train_iter",
        "before_grad_clip",
        "before_optimizer_step",
        "after_optimizer_step",
        "after_train_iter",
    ]
    evaluation = ["before_val", "before_val_epoch", "before_val_iter", "after_val_iter", "after_val_epoch", "after_val"]
    start, end = ["after_init", "before_run", "before_train_epoch"], ["after_train_epoch", "after_save", "after_run"]
    assert calls == start + step * 2 + evaluation + end


def test_the_micro_batch_stages_come_between_those_of_the_iteration(tmp_path):
    calls = []
    make(tmp_path, spy(calls, STAGES), max_iters=1).train()
    step = [
        "before_micro_batch",
        "after_micro_batch",
        "before_grad_clip",
        "before_optimizer_step",
        "after_optimizer_step",
    ]
    assert calls[3:10] == ["before_train_iter", *step, "after_train_iter"]


def test_generic_stages_serve_training_and_evaluation(tmp_path):
    calls = []
    make(tmp_path, spy(calls, ["before_epoch", "after_epoch", "before_iter", "after_iter"]), max_epochs=1).train()
    assert [calls.count(stage) for stage in ("before_epoch", "after_epoch", "before_iter", "after_iter")] == [
        2,
        2,
        13,
        13,
    ]


@pytest.mark.parametrize(("how", "expected"), [("crash", ["on_exception"]), ("stop", ["after_run"])])
def test_an_epoch_that_is_cut_short_has_no_end(tmp_path, how, expected):
    calls = []
    trainer = make(tmp_path, Probe(3, how), spy(calls, ["after_train_epoch", "after_run", "on_exception"]))
    try:
        assert trainer.train().stop_reason == "requested"
    except Crash:
        assert how == "crash"
    assert calls == expected


def test_hooks_run_by_priority_and_then_by_registration_and_are_logged(tmp_path):
    calls = []

    @dataclass
    class Say(Hook):
        word: str

        def before_run(self, trainer):
            calls.append(self.word)

    listed = [{"type": Say, "word": "last", "priority": 99, "name": "Late"}, {"type": Say, "word": "b"}]
    trainer = make(tmp_path, Say("c"), hooks=listed, max_epochs=1)
    trainer.register_hook_from_cfg({"type": Say, "word": "a", "priority": Priority.HIGHEST})
    trainer.train()
    assert calls == ["a", "b", "c", "last"]
    assert "Late (99)" in (tmp_path / "train.log").read_text()
    trainer.get_hook("Late")[0].own_stage = lambda trainer: calls.append("own")
    trainer.invoke_hook("own_stage")
    assert calls[-1] == "own"


@pytest.mark.parametrize("data", [Points(12), Stream(12)])
def test_the_helpers_and_counters(tmp_path, data):
    seen = []

    class Look(Hook):
        def after_train_iter(self, trainer):
            flags = [
                self.every_n_epochs(trainer, 2),
                self.every_n_iters(trainer, 2),
                self.every_n_inner_iters(trainer, 2),
            ]
            flags += [self.end_of_epoch(trainer), self.is_last_epoch(trainer), self.is_last_iter(trainer)]
            seen.append(
                f"{trainer.epoch}{trainer.iter}{trainer.inner_iter} " + "".join(str(int(flag)) for flag in flags)
            )

    make(tmp_path, Look(), arguments={"train_dataset": data}, max_epochs=2).train()
    assert seen == ["000 000000", "011 011000", "022 000100", "130 110010", "141 101010", "152 110111"]


def test_listing_a_default_configures_it_unless_it_has_a_name(tmp_path):
    period = {"period": {"max_checkpoint_num": 2}}
    [hook] = make(tmp_path, checkpoint=period, hooks=[{"type": "CheckpointHook", "interval": 5}]).get_hook(
        CheckpointHook
    )
    assert (hook.interval, hook.max_checkpoint_num) == (5, 2)
    assert len(make(tmp_path, hooks=[{"type": "CheckpointHook", "name": "Other"}]).get_hook(CheckpointHook)) == 2
    assert make(tmp_path, own := CheckpointHook(interval=2)).get_hook(CheckpointHook) == [own]
    assert make(tmp_path, logging=False).get_hook(TextLoggerHook) == []


def test_two_stateful_hooks_of_one_name_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="Two hooks are named 'EarlyStopHook/val_loss'"):
        make(tmp_path, EarlyStopHook(), EarlyStopHook(patience=9))
    quiet = EarlyStopHook()
    quiet._should_save = False
    assert len(make(tmp_path, EarlyStopHook(), EarlyStopHook("accuracy"), quiet).get_hook(EarlyStopHook)) == 3


def test_a_built_in_hook_starts_clean_in_a_new_run(tmp_path):
    hook = EarlyStopHook(patience=2, min_delta=100)
    epochs = []
    for folder in ("a", "b"):
        trainer = make(tmp_path / folder, hook, max_epochs=9)
        assert trainer.train().stop_reason == "early_stop"
        epochs.append(trainer.epoch)
    assert epochs == [3, 3]


def test_a_request_inside_a_window_is_named_for_the_iteration_that_closes_it(tmp_path):
    class Ask(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 0:
                trainer.request_checkpoint()
                trainer.request_checkpoint("chosen", save_dir="elsewhere", save_trainer_state=False)
                trainer.request_evaluation()

    options = {
        "train.optimizer.options.cumulative_iters": 4,
        "evaluation.period": False,
        "train.checkpoint.period": False,
    }
    make(tmp_path, Ask(), options=options).train()
    assert (saved(tmp_path), saved(tmp_path / "elsewhere")) == (["iter_4"], ["chosen"])
    assert [row["iter"] for row in rows(tmp_path) if row["mode"] == "val"] == [4]


def test_the_log_has_the_means_and_the_rate_that_was_used(tmp_path):
    losses = []

    class Note(Hook):
        def after_train_iter(self, trainer):
            losses.append(trainer.train_outputs["loss"].item())

    scheduler = {"type": "ExponentialLR", "gamma": 0.5, "options": {"lr_strategy": "by_step"}}
    make(tmp_path, Note(), max_epochs=1, logging={"interval": 5}, lr_scheduler=scheduler).train()
    first, second, scores = rows(tmp_path)
    assert first == {
        "mode": "train",
        "epoch": 1,
        "iter": 5,
        "lr": 0.01 / 16,
        "loss": pytest.approx(sum(losses[:5]) / 5),
    }
    assert second["loss"] == pytest.approx(sum(losses[5:]) / 5)
    assert scores["train_loss"] == pytest.approx(sum(losses) / 10)


def test_a_slow_hook_is_named_where_the_time_went(tmp_path):
    class Sleeper(Hook):
        def before_train_iter(self, trainer):
            time.sleep(0.05)

    make(tmp_path, Sleeper(), max_epochs=1).train()
    times = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["time"]
    assert times.keys() == {"total", "data", "step", "evaluation", "checkpoint", "hooks"}
    assert times["hooks"]["Sleeper"] >= 0.5
    assert "Slow hooks, included above: " in (tmp_path / "train.log").read_text()
