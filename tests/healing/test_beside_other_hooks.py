"""Healing is right beside early stopping, a plateau, the best checkpoints, another folder and the mirror."""

import pytest
import torch
from faults import HEAL, calm, incidents, spoil
from jobs import Probe, assert_same, make, manifest, saved
from mirrors import At, mirrored

from engine import CheckpointError, Hook

EVERY_25 = {"evaluation.period": {"by_epoch": False, "interval": 25}}


class Improving(Hook):
    """Makes the score a count of the iterations that have trained, so that only unchanged weights tie."""

    PRIORITY = 0
    trained = 0

    def after_optimizer_step(self, trainer):
        self.trained += 1

    def after_val(self, trainer):
        trainer.metric_values["val_loss"] = -self.trained


@pytest.mark.long
def test_an_evaluation_of_unchanged_weights_counts_for_nothing():
    job = {
        "hooks": [spoil(200, 201, 202), "RollbackHook", "EarlyStopHook"],
        "lr_scheduler": {"type": "ReduceLROnPlateau", "patience": 0, "threshold_mode": "abs"},
        "checkpoint": {"period": False, "best": {"max_checkpoint_num": -1}},
    }
    result = (trainer := make("run", Improving(), options=EVERY_25, max_epochs=40, **job)).train()
    assert (result.stop_reason, result.skipped_iters) == ("max_epochs", [[100, 202]])
    assert trainer.optimizer.param_groups[0]["lr"] == 0.01
    best = sorted(manifest(f"run/{name}")["iter"] for name in saved("run") if name.startswith("best"))
    assert best == [25, 50, 75, 100, *range(225, 401, 25)]


def test_the_best_outlasts_a_better_one_that_a_rollback_abandons():
    class Scores(Hook):
        PRIORITY = 0

        def after_val(self, trainer):
            has_healed = bool(incidents("run", "retry"))
            trainer.metric_values["val_loss"] = {10: 2.0, 20: 3.0 if has_healed else 1.0}.get(trainer.iter, 4.0)

    result = make(
        "run", Scores(), hooks=[spoil(21, 22, 23), HEAL], checkpoint={"best": {"metric_key": "val_loss"}}
    ).train()
    assert (result.best_score, manifest(result.best_checkpoint.removesuffix(".pth"))["iter"]) == (2.0, 10)
    assert sum(name.startswith("best") for name in saved("run")) == 1


def test_nine_bad_batches_in_a_row_are_healed_with_the_defaults():
    job = {"max_epochs": 15, "checkpoint": {"period": {"interval": 15}}}
    result = make("run", hooks=[spoil(*range(131, 140)), "RollbackHook"], **job).train()
    make("calm", skip_iters=[[31, 139]], **job).train()
    assert (result.skipped_iters, len(incidents("run", "retry", "skip"))) == ([[31, 139]], 2)
    assert_same(torch.load("run/epoch_15.pth"), torch.load("calm/epoch_15.pth"))


@pytest.mark.long
def test_a_run_that_goes_on_in_another_folder_heals_a_spike_that_comes_soon():
    hook = {"type": "RollbackHook", "back": 8}
    make("first", hooks=[hook], max_epochs=1).train()
    result = make("second", hooks=[spoil(12, 13, 14), hook]).train("first/epoch_1")
    assert result.skipped_iters == calm("calm", [[11, 14]])
    assert_same(torch.load("second/epoch_3.pth"), torch.load("calm/epoch_3.pth"))


@pytest.mark.long
def test_a_store_that_is_away_does_not_send_a_rollback_to_a_younger_checkpoint(remote, gate):
    def job(*hooks, work_dir, **mirror):
        faults = [spoil(22, 23, 24), {"type": "RollbackHook", "back": 8}]
        return mirrored(remote.url, *hooks, work_dir=work_dir, hooks=faults, mirror=mirror)

    def go_away():
        gate.refuses = lambda method, path: "rollback_8" in path

    with pytest.raises(SystemExit):
        job(Probe(20, "SIGTERM"), work_dir="lost").train()
    with pytest.raises(CheckpointError, match="rollback_8"):
        job(At({21: go_away}), work_dir="empty", timeout=10).train()
    gate.refuses = lambda method, path: False
    assert job(work_dir="empty").train().skipped_iters == calm("calm", [[14, 24]])
    assert_same(torch.load("empty/epoch_3.pth"), torch.load("calm/epoch_3.pth"))
