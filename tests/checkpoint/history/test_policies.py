"""What is kept, under which names, and when a run stops."""

import contextlib
import math
import os
import random
from types import SimpleNamespace

import pytest
import torch
from jobs import Crash, Net, Points, Probe, assert_same, contents, make, manifest, saved, state_of
from torch import nn

from engine import CheckpointError, ConfigError, Hook, Priority
from engine.checkpoint.format.manifest import Policy
from engine.checkpoint.history import retention


class Script(Hook):
    """Makes the n-th epoch's evaluation give the n-th score."""

    PRIORITY = Priority.HIGHEST

    def __init__(self, **scores):
        self.scores = scores

    def after_val(self, trainer):
        trainer.metric_values.update({key: values[trainer.epoch] for key, values in self.scores.items()})


def best_of(folder):
    return [name for name in saved(folder) if name.startswith("best")]


@pytest.mark.parametrize("seed", range(200))
def test_retention_agrees_with_a_plain_model(seed):
    dice = random.Random(seed)
    rule, keep, recent, every = (
        dice.choice(["min", "max"]),
        dice.choice([1, 2, 3, -1]),
        dice.randint(1, 3),
        dice.randint(2, 5),
    )
    scores = [
        dice.choice([math.nan, 0.0, -2.5, 0.5, 0.5, 1.5e-5, math.inf, dice.uniform(-1, 1)])
        for _ in range(dice.randint(1, 15))
    ]
    kept = []
    for serial, score in enumerate(scores, 1):
        scored = Policy(series="best", keep=keep, score=score, rule=rule)
        policies = [Policy(series="period", keep=recent, permanent=serial % every == 0)]
        policies += [scored] * retention.earns_place(scored, [entry for entry in kept if entry.policy.series == "best"])
        kept += [SimpleNamespace(policy=policy, serial=serial, resumable=True) for policy in policies]
        if dice.random() < 0.3:
            dice.shuffle(kept)  # A restart finds the manifests in any order, and perhaps before they were pruned.
        else:
            kept = [entry for entry in kept if entry not in retention.prunable(kept)]
    kept = [entry for entry in kept if entry not in retention.surplus(kept)]

    serials = range(1, len(scores) + 1)
    ranking = [n for n in serials if not math.isnan(scores[n - 1])]
    ranking.sort(key=lambda n: scores[n - 1], reverse=rule == "max")
    expected = {("best", n) for n in (ranking if keep == -1 else ranking[:keep])}
    expected |= {("period", n) for n in serials if n % every == 0 or n in serials[-recent:]}
    assert {(entry.policy.series, entry.serial) for entry in kept} == expected
    assert getattr(retention.best(kept), "serial", None) == next(iter(ranking), None)


def test_the_most_recent_and_every_nth_are_kept(tmp_path):
    make(tmp_path, max_epochs=8, checkpoint={"period": {"max_checkpoint_num": 2, "keep_every": 3}}).train()
    assert saved(tmp_path) == ["epoch_3", "epoch_6", "epoch_7", "epoch_8"]
    make(tmp_path, max_epochs=9, resume=True, checkpoint={"period": {"max_checkpoint_num": 1, "keep_every": 3}}).train()
    assert saved(tmp_path) == ["epoch_3", "epoch_6", "epoch_9"]


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ({"interval": 2}, ["epoch_2", "epoch_3"]),
        ({"interval": 2, "save_last": False}, ["epoch_2"]),
        ({"save_strategy": "no"}, []),
        ({"by_epoch": False, "interval": 20}, ["iter_20", "iter_30"]),
    ],
)
def test_the_last_state_is_saved_unless_that_is_off(tmp_path, period, expected):
    make(tmp_path, checkpoint={"period": period}).train()
    assert saved(tmp_path) == expected


def test_the_best_three_of_the_whole_run_survive_a_resume(tmp_path):
    script, settings = (
        Script(accuracy=[0.5, 0.9, 0.1, 0.6, 0.7, 0.8, 0.95]),
        {"best": {"metric_key": "accuracy", "max_checkpoint_num": 3}},
    )
    make(tmp_path, script, max_epochs=4, checkpoint=settings).train()
    result = make(tmp_path, script, probe := Probe(), max_epochs=7, resume=True, checkpoint=settings).train()
    assert best_of(tmp_path) == ["best_epoch2_accuracy0.9", "best_epoch6_accuracy0.8", "best_epoch7_accuracy0.95"]
    assert (probe.started_at, result.best_score) == (40, 0.95)


def test_odd_keys_and_values_give_flat_names_and_the_right_ranking(tmp_path):
    folder = tmp_path / "accuracy_exp"
    best = {"metric_key": "val/loss", "max_checkpoint_num": -1}
    result = make(folder, Script(**{"val/loss": [0.0, -2.5, 1.5e-05]}), checkpoint={"best": best}).train()
    assert best_of(folder) == ["best_epoch1_val_loss0", "best_epoch2_val_loss-2.5", "best_epoch3_val_loss1.5e-05"]
    assert result.best_checkpoint == str(folder / "best_epoch2_val_loss-2.5.pth")


def test_nan_never_ranks_and_in_a_tie_the_earlier_stays(tmp_path):
    result = make(tmp_path, Script(val_loss=[math.nan, 0.5, 0.4, 0.4]), max_epochs=4, checkpoint={"best": True}).train()
    assert (best_of(tmp_path), result.best_score) == (["best_epoch3_val_loss0.4"], 0.4)


def test_the_best_file_holds_the_very_weights_that_were_scored(tmp_path):
    scored = {}

    class Note(Hook):
        def after_val(self, trainer):
            scored[trainer.iter] = {key: value.clone() for key, value in trainer.model.state_dict().items()}

    options = {
        "train.optimizer.options.cumulative_iters": 4,
        "evaluation.period": {"by_epoch": False, "interval": 10},
        "dataset.train.size": 160,
    }
    trainer = make(
        tmp_path, Note(), options=options, max_epochs=1, checkpoint={"best": {"rule": "max", "restore_best": True}}
    )
    result = trainer.train()
    assert list(scored) == [12, 20, 32, 40]
    assert_same(torch.load(result.best_checkpoint), scored[12])
    assert_same(trainer.model.state_dict(), scored[12])
    assert trainer.evaluate()["val_loss"] == result.best_score


def test_several_metrics_each_keep_their_best_and_the_first_is_the_best(tmp_path):
    second = {"type": "BestCkptSaverHook", "metric_key": "wer", "interval": 2, "save_trainer_state": False}
    script = Script(accuracy=[0.1, 0.2, 0.9, 0.3], wer=[0.0, 0.5, 0.1, 0.6])
    result = make(
        tmp_path, script, max_epochs=4, checkpoint={"best": {"metric_key": "accuracy"}}, hooks=[second]
    ).train()
    assert best_of(tmp_path) == ["best_epoch2_wer0.5", "best_epoch3_accuracy0.9"]
    assert result.best_score == 0.9
    assert not (tmp_path / "best_epoch2_wer0.5_trainer_state.pth").exists()


def test_without_validation_the_training_loss_ranks(tmp_path):
    result = make(tmp_path, options={"dataset.val": None}, checkpoint={"best": {"metric_key": "train_loss"}}).train()
    assert result.best_score == min(manifest(tmp_path / f"epoch_{n}")["metrics"]["train_loss"] for n in (1, 2, 3))


def test_a_separate_folder_is_enough_to_resume_from(tmp_path):
    settings = {"resume": True, "checkpoint": {"period": {"save_dir": str(tmp_path / "lasting")}}}
    make(tmp_path / "a", max_epochs=2, **settings).train()
    make(tmp_path / "b", probe := Probe(), **settings).train()
    assert (probe.started_at, saved(tmp_path / "b"), len(saved(tmp_path / "lasting"))) == (20, [], 3)


def test_a_template_gives_names_and_a_taken_name_gets_a_version(tmp_path):
    script = Script(val_loss=[0.9124] * 3)
    make(tmp_path / "a", script, checkpoint={"period": {"filename": "run-{epoch:02d}-{val_loss:.3f}"}}).train()
    assert saved(tmp_path / "a")[-1] == "run-epoch=03-val_loss=0.912"
    make(tmp_path / "b", script, checkpoint={"period": {"filename": "{val_loss:.1f}"}}).train()
    assert saved(tmp_path / "b") == ["val_loss=0.9", "val_loss=0.9_v1", "val_loss=0.9_v2"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{f1}", "There are: val_loss, accuracy"),
        ("{epoch.__class__}", "a field is"),
        ("{epoch[0]}", "a field is"),
        ("{epoch!r}", "a field is"),
        ("{epoch:999999}", "a field is"),
        ("../{epoch}", "can't name"),
        ("{epoch", "expected '}'"),
        ("{val_loss:d}", "format code"),
    ],
)
def test_a_wrong_template_is_refused(tmp_path, template, message):
    with pytest.raises(ConfigError, match=message):
        make(tmp_path, checkpoint={"period": {"filename": template}}).train()


def test_early_stopping_counts_across_restarts_and_holds_until_its_limit_is_raised(tmp_path, caplog):
    def run(probe, patience=3):
        hooks = [{"type": "EarlyStopHook", "patience": patience, "min_delta": 0.1}]
        trainer = make(tmp_path, Script(val_loss=[2, 1] + [0.95] * 20), probe, max_epochs=20, resume=True, hooks=hooks)
        with contextlib.suppress(Crash):
            assert trainer.train().stop_reason == "early_stop"
        return probe.started_at, trainer.epoch

    assert [run(Probe(21)), run(Probe(41)), run(Probe()), run(Probe())] == [(0, 2), (20, 4), (40, 5), (50, 5)]
    assert "val_loss has not improved on 1 in 3 checks" in caplog.text
    assert run(Probe(), patience=5) == (50, 7)


def test_early_stopping_ends_a_run_whose_metric_is_not_finite(tmp_path):
    trainer = make(tmp_path, Script(val_loss=[1, math.inf, 0]), hooks=["EarlyStopHook"])
    assert (trainer.train().stop_reason, trainer.epoch) == ("early_stop", 2)


def test_evaluation_and_the_model_file_use_the_average_and_a_resume_is_exact(tmp_path):
    class ByFormula(Hook):
        def before_run(self, trainer):
            self.average = {name: value.detach().double() for name, value in trainer.model.named_parameters()}

        def after_optimizer_step(self, trainer):
            for name, value in trainer.model.named_parameters():
                self.average[name] = 0.9 * self.average[name] + 0.1 * value.detach().double()

    settings = {"hooks": [{"type": "EMAHook", "decay": 0.9, "decay_warmup": False}], "resume": True}
    unbroken, plain = make(tmp_path / "a", formula := ByFormula(), **settings), make(tmp_path / "plain")
    scores = unbroken.train().metrics
    assert plain.train().metrics != scores
    assert_same(state_of(unbroken), state_of(plain))
    file = torch.load(tmp_path / "a/epoch_3.pth")
    torch.testing.assert_close(
        {name: file[name].double() for name in formula.average}, formula.average, rtol=0, atol=1e-6
    )
    assert plain.evaluate(tmp_path / "a/epoch_3") == scores

    make(tmp_path / "b", max_epochs=2, **settings).train()
    make(tmp_path / "b", probe := Probe(), **settings).train()
    assert probe.started_at == 20
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def adapted(seed):
    torch.manual_seed(seed)
    model = Net(width=512, norm=False)
    model.body.insert(1, nn.Linear(512, 512))
    model.body.requires_grad_(False)
    return model


@pytest.mark.parametrize("base_from", ["the model", "load_from"])
def test_trainable_only_is_small_resumes_and_refuses_another_base(tmp_path, base_from):
    torch.save(adapted(0).state_dict(), "base.pth")
    settings = {"resume": True, "checkpoint": {"period": {"trainable_only": True}}}

    def build(folder, probe, seed, **more):
        more |= {"load_from": "base.pth"} if base_from == "load_from" else {}
        return make(
            folder, probe, arguments={"model": adapted(seed if more.get("load_from") else 0)}, **settings, **more
        )

    unbroken = build(tmp_path / "a", Probe(), 1)
    scores = unbroken.train().metrics
    with pytest.raises(SystemExit):
        build(tmp_path / "b", Probe(14, "SIGTERM"), 2).train()
    assert os.path.getsize(tmp_path / "b/recovery_14.pth") < os.path.getsize("base.pth") / 50
    resumed = build(tmp_path / "b", probe := Probe(), 3)
    resumed.train()
    assert probe.started_at == 14
    assert_same(state_of(resumed), state_of(unbroken))
    assert build(tmp_path / "c", Probe(), 4).evaluate(tmp_path / "b") == scores
    torch.save(adapted(9).state_dict(), "base.pth")
    with pytest.raises(CheckpointError, match="another base"):
        make(tmp_path / "c", arguments={"model": adapted(9), "eval_dataset": Points()}).evaluate(tmp_path / "b")
