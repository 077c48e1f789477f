"""Runs that count updates, and the schedule that reads their length."""

import contextlib
import math

import pytest
import torch
from by_hand import assert_bits_and_resume, backward, fresh, job, windows
from jobs import Crash, Points, Probe, Stream, assert_same, make, rows, saved, state_of

from engine import ConfigError, EngineError, EpochBasedTrainer, Hook
from engine.hooks import EvaluationHook, TextLoggerHook


def accumulating(factor):
    return {"type": "AdamW", "lr": 0.01, "options": {"cumulative_iters": factor}}


def wsd(**arguments):
    return {"type": "WarmupStableDecay", **arguments}


class Rates(Hook):
    def __init__(self):
        self.seen = []

    def before_optimizer_step(self, trainer):
        self.seen.append(trainer.optimizer.param_groups[0]["lr"] / 0.01)


def column(folder, mode, key):
    return [row[key] for row in rows(folder) if row["mode"] == mode]


def test_a_run_by_updates_evaluates_saves_and_logs_by_them():
    trainer = job("run", max_updates=20, optimizer=accumulating(3))  # An epoch is 3 + 3 + 3 + 1 batches.
    assert trainer.max_iters == 50
    assert (trainer.train().stop_reason, trainer.updates, trainer.iter) == ("max_updates", 20, 50)
    assert column("run", "val", "updates") == list(range(2, 21, 2))
    assert saved("run") == sorted(f"update_{count}" for count in range(2, 21, 2))
    assert list(zip(column("run", "train", "updates"), column("run", "train", "iter"), strict=True)) == [
        (10, 26),
        (20, 50),
    ]


@pytest.mark.parametrize(("length", "times"), [(3, 3), (19, 10), (25, 10)])
def test_it_evaluates_ten_times_at_any_length_and_last_at_its_end(length, times):
    job("run", max_updates=length).train()
    assert (len(evaluated := column("run", "val", "updates")), evaluated[-1], len(saved("run"))) == (
        times,
        length,
        times,
    )


def test_intervals_and_strategies_that_are_given_win():
    options = {"evaluation.period": {"interval": 1}, "train.checkpoint.period": {"save_strategy": "by_epoch"}}
    job("run", max_updates=30, options=options, logging={"log_strategy": "by_epoch"}).train()
    assert column("run", "val", "updates") == list(range(1, 31))
    assert (saved("run"), column("run", "train", "iter")) == (["epoch_1", "epoch_2", "epoch_3"], [10, 20, 30])


def test_by_update_is_a_strategy_in_a_run_by_epochs_too():
    options = {"evaluation.period": {"eval_strategy": "by_update", "interval": 6}}
    options["train.checkpoint.period"] = {"save_strategy": "by_update", "interval": 7}
    job("run", optimizer=accumulating(2), options=options, logging={"log_strategy": "by_update", "interval": 5}).train()
    assert (column("run", "train", "iter"), column("run", "val", "iter")) == ([10, 20, 30], [12, 24, 30])
    assert saved("run") == ["update_14", "update_15", "update_7"]


def test_any_scheduler_steps_by_updates():
    scheduler = {"type": "StepLR", "step_size": 2, "gamma": 0.5}
    job("run", rates := Rates(), max_updates=6, optimizer=accumulating(3), lr_scheduler=scheduler).train()
    assert rates.seen == [1, 1, 0.5, 0.5, 0.25, 0.25]


def test_a_skipped_update_is_made_up_for():
    class Spoil(Hook):
        PRIORITY = 10

        def after_train_iter(self, trainer):
            trainer.train_outputs["loss"] *= math.nan if trainer.iter in (2, 5) else 1

    hooks = [{"type": "NonFiniteHook", "action": "skip"}]
    (trainer := job("run", Spoil(), max_updates=6, hooks=hooks, lr_scheduler=wsd(shape="linear"))).train()
    assert (trainer.updates, trainer.iter, trainer.optimizer.param_groups[0]["lr"]) == (6, 8, 0)
    assert column("run", "val", "updates") == [1, 2, 3, 4, 5, 6]


def test_a_run_that_makes_no_updates_ends_with_an_error(monkeypatch):
    monkeypatch.setattr("engine.training.step._MAX_IDLE_WINDOWS", 15)
    trainer = job("run", max_updates=6, hooks=[{"type": "NonFiniteHook", "action": "skip"}])
    trainer.model.head.bias.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(EngineError, match="never reach max_updates"):
        trainer.train()


def test_an_endless_sampler_serves_a_run_by_updates():
    class Endless(torch.utils.data.Sampler):
        def __iter__(self):
            while True:
                yield from torch.randperm(40).tolist()

    settings = {"max_epochs": None, "max_updates": 14, "optimizer": accumulating(2), "lr_scheduler": wsd(warmup=2)}
    (trainer := make("run", arguments={"samplers": Endless()}, **settings)).train()
    assert (trainer.epoch, trainer.iter, trainer.updates) == (0, 28, 14)


SHAPES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - done**0.5,
}


@pytest.mark.long_but_first
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("warmup", "decay"), [(4, 5), (0.2, 0.25), (4, 0.25)])
def test_the_schedule_warms_up_holds_and_decays(shape, warmup, decay):
    scheduler = wsd(warmup=warmup, decay=decay, shape=shape, final=0.1)
    job("run", rates := Rates(), max_updates=20, optimizer=accumulating(3), lr_scheduler=scheduler).train()
    assert rates.seen == pytest.approx(
        [0, 0.25, 0.5, 0.75, *[1] * 11, *(0.1 + 0.9 * SHAPES[shape](t / 5) for t in range(5))]
    )


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": None, "max_iters": 30}])
def test_it_reads_the_length_of_a_run_by_epochs_or_iterations(limit):
    job("run", rates := Rates(), optimizer=accumulating(3), lr_scheduler=wsd(warmup=2, shape="linear"), **limit).train()
    assert rates.seen == pytest.approx([0, 0.5, *(1 - t / 10 for t in range(10))])


def test_it_gives_the_bits_of_a_hand_written_loop(tmp_path):
    optimizer = torch.optim.AdamW((model := fresh()).parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t / 3 if t < 3 else min(1, 1 - (t - 7) / 8))
    for window in windows(3, 2):
        backward(model, window)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    settings = {"max_updates": 15, "optimizer": accumulating(2), "lr_scheduler": wsd(warmup=3, decay=8, shape="linear")}
    assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, **settings))


def of_length(folder, length, *hooks, **scheduler):
    settings = {"optimizer": accumulating(3), "lr_scheduler": wsd(**{"warmup": 4, "decay": 0.2, **scheduler})}
    return make(folder, *hooks, max_epochs=None, max_updates=length, hooks=[{"type": "EMAHook"}], **settings)


@pytest.mark.long_but_first
@pytest.mark.parametrize("folder", ["cooldown", "long"])
@pytest.mark.parametrize(("start", "length"), [(12, 15), (12, 20), (32, 50)])
def test_a_cooldown_or_a_longer_run_has_the_bits_of_a_run_of_that_length(folder, start, length, caplog):
    of_length("long", 40).train()
    (planned := of_length("planned", length)).train()
    with pytest.raises(SystemExit):
        of_length(folder, length, Probe(start * 10 // 4 + 4, "SIGTERM")).train(f"long/update_{start}", resume=False)
    (changed := of_length(folder, length)).train(resume=True)
    assert_same(state_of(changed), state_of(planned))
    assert_same(*(torch.load(f"{each}/update_{length}.pth") for each in (folder, "planned")))
    assert "will not have the bits" not in caplog.text


@pytest.mark.parametrize(
    ("start", "length", "warmup", "cause"),
    [
        (36, 50, 4, "it is at update 36, and the decay began at 32"),
        (28, 30, 4, "it is at update 28, and the decay would have begun at 24"),
        (12, 20, 0.1, "its warm-up had 4 updates, and would have 2"),
    ],
)
def test_else_the_log_says_why_not(start, length, warmup, cause, caplog):
    of_length("long", 40, warmup=warmup).train()
    (trainer := of_length("other", length, warmup=warmup)).train(f"long/update_{start}")
    assert f"will not have the bits of one that had {length} updates from its start: {cause}." in caplog.text
    assert (trainer.updates, trainer.optimizer.param_groups[0]["lr"]) == (length, 0)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (
            wsd(warmup=15, decay=6),
            "20 updates, which is too few for WarmupStableDecay's warm-up of 15 and its decay of 6",
        ),
        (wsd(warmup=21), "too few"),
        (wsd(warmup=0.6, decay=0.6), "too few"),
        (wsd(warmup=2.5), "whole number of updates or a share"),
        (wsd(shape="cosin"), "shape"),
        (wsd(final=2), "share of the peak"),
        (wsd(options={"lr_strategy": "by_epoch"}), "counts updates"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused_before_the_first_batch(scheduler, message):
    with pytest.raises(ConfigError, match=message):
        job("run", probe := Probe(), max_updates=20, lr_scheduler=scheduler).train()
    assert not probe.iterations


def test_a_stream_needs_max_updates_for_it():
    with pytest.raises(ConfigError, match=r"Set train\.max_updates"):
        make("run", arguments={"train_dataset": Stream()}, lr_scheduler=wsd()).train()


def test_where_another_limit_comes_first_the_ten_are_of_the_real_length(caplog):
    job("run", max_epochs=3, max_updates=10**5, lr_scheduler={"type": "StepLR", "step_size": 1}).train()
    assert column("run", "val", "updates") == list(range(3, 31, 3))
    assert "StepLR counts updates, of which the run has 30" in caplog.text


def test_the_schedule_follows_a_limit_that_a_hook_changes(tmp_path):
    class Shorten(Hook):
        def before_train_iter(self, trainer):
            trainer.max_updates = 30 if trainer.iter >= 8 else 100

    settings = {"lr_scheduler": wsd(warmup=2, decay=10), "options": {"train.checkpoint.period": {"interval": 5}}}
    (planned := job("planned", max_updates=30, **settings)).train()
    assert_bits_and_resume(tmp_path, planned.model, lambda *given: job(*given, Shorten(), max_updates=100, **settings))


def test_max_updates_can_not_be_set_in_a_run_that_does_not_count_updates():
    with pytest.raises(ConfigError, match=r"Set train\.max_updates in the config"):
        job("run").max_updates = 5


def test_the_schedule_of_an_optimizer_that_leaves_out_updates_still_ends_with_the_run():
    class Uneven(EpochBasedTrainer):
        def train_step(self, model, inputs):
            for name in ("head", "body")[: 1 if self.iter % 3 else 2]:
                self.update(model(*inputs)["loss"], name)

    entry = {"optimizer": {"type": "SGD", "lr": 1e-3}, "lr_scheduler": wsd(shape="linear", final=0.5)}
    (trainer := job("run", kind=Uneven, max_updates=12, optimizers={"head": entry, "body": entry})).train()
    assert [
        (each.scheduler.last_epoch, *each.rates) for each in trainer._engine_core.state.optimization.schedules.values()
    ] == [(12, 5e-4)] * 2


def test_a_logged_value_named_updates_leaves_the_count():
    class Logs(Hook):
        def before_train_iter(self, trainer):
            trainer.log_buffer.add("updates", 0.5)

    job("run", Logs(), max_updates=10).train()
    assert (column("run", "train", "updates"), column("run", "train", "train/updates")) == ([10], [0.5])


def test_a_subclass_with_an_init_or_names_of_its_own_works_as_before():
    class Scoring(EvaluationHook):
        def __init__(self):
            pass

        def before_run(self, trainer):
            pass

        def after_train_iter(self, trainer):
            if trainer.iter == 4:
                trainer.request_evaluation()

    class Logging(TextLoggerHook):
        def __init__(self):
            super().__init__()
            self.log_strategy = "verbose"

    job("run", Scoring(), Logging()).train()
    assert (column("run", "val", "iter"), column("run", "train", "iter")) == ([5], [10, 20, 30])


@pytest.mark.parametrize("size", [2, 10])
def test_the_length_of_a_run_follows_a_change_of_the_batch_size_inside_an_epoch(size, caplog):
    class Lengths(Hook):
        def after_train_iter(self, trainer):
            lengths.add(trainer.max_iters)

    lengths, schedule = set(), {"type": "StepLR", "step_size": 3, "options": {"lr_strategy": "by_update"}}
    make("run", Probe(15, "stop"), max_epochs=2, lr_scheduler=schedule).train()
    caplog.clear()
    resumed = make("run", Lengths(), max_epochs=2, lr_scheduler=schedule, dataloader={"batch_size_per_gpu": size})
    resumed.train(resume=True)
    assert lengths == {resumed.iter} == {15 + 20 // size}
    assert "of which the run has" not in caplog.text


@pytest.mark.parametrize("stage", ["after_train_epoch", "after_val"])
def test_a_stage_that_a_resume_repeats_sees_the_length_that_the_epoch_has_turned_out_to_have(stage):
    class Guessing(torch.utils.data.BatchSampler):
        def __len__(self):
            return super().__len__() - 2

    def lengths(folder, *, fails):
        def look(self, trainer):
            if fails:
                raise Crash
            seen.append(trainer.max_iters)

        seen, hook = [], type("Looking", (Hook,), {stage: look})()
        data = torch.utils.data.DataLoader(Points(), batch_sampler=Guessing(range(40), 4, False))
        options = {"evaluation.period": {"eval_strategy": "by_step", "interval": 7}}
        with contextlib.suppress(Crash):
            make(folder, hook, options=options, arguments={"train_dataset": data}, dataloader={}, resume=True).train()
        return seen

    lengths("stopped", fails=True)
    assert lengths("stopped", fails=False) == lengths("unbroken", fails=False)
