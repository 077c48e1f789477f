"""A rank is killed, another saves the last whole update, and the run ends as a calm one does."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from faults import is_first_time
from global_jobs import FEATURES
from jobs import rows
from launches import assert_as_calm, hook, job, rank_processes, repeats, strikes, train, train_calmly, wait_until
from processes import ENGINE, LIMIT, started

from engine import Hook
from engine.training import survivor

pytestmark = pytest.mark.long

# Epochs have five iterations, and every fourth is saved.
STAGES = [
    ("before_train_iter", 1),
    ("before_micro_batch", 2),
    ("after_train_iter", 3),
    ("after_train_iter", 4),
    ("before_train_epoch", 5),
    ("before_optimizer_step", 6),
    ("before_train_iter", 8),
    ("before_val", 10),
    ("after_micro_batch", 11),
    ("after_val", 15),
    ("after_train_iter", 17),
    ("after_train_epoch", 20),
]
PERIODIC_ALONE = {"train.checkpoint.best": None, "train.checkpoint.async_save": False}


def striking(*plan):
    return hook("Strike", plan=plan)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_in_any_stage_repeats_one_update_at_most(rank):
    job(striking(*([*each, rank] for each in STAGES)), options={"train.max_epochs": 5})
    log = train()
    assert strikes() == len(repeats()) == log.count(f"Rank {rank} was killed by SIGKILL.") == len(STAGES)
    assert max(repeats()) <= 1, log
    assert "Traceback" not in log and "WARNING" not in log
    assert_as_calm()


def test_kills_at_random_moments_repeat_one_update_each_at_most(request):
    """A kill may come at any time after a rank's fork, and so in its start too."""
    kills, draw = request.config.getoption("--kills"), random.Random(0)
    options = {"train.max_epochs": 2 * kills, "train.parallel.timeout": 2 * LIMIT}  # No rank may wait for that.
    job(hook("Gate", at=10 * kills - 1), options=options)
    earlier = set()
    with started([*ENGINE, "train", "job.json", "--nproc=2"], "log") as launcher:
        for _ in range(kills):
            wait_until(lambda: len(rank_processes(launcher) - earlier) == 2, launcher)
            ranks = rank_processes(launcher) - earlier
            time.sleep(draw.uniform(0, 1.2))
            os.kill(draw.choice(sorted(ranks)), signal.SIGKILL)
            earlier.update(ranks)
        Path("open").touch()
        assert launcher.wait(LIMIT) == 0, Path("log").read_text()[-4000:]
    log = Path("log").read_text()
    print(f"{kills} kills, {len(repeats())} after a start; {sum(repeats())} updates repeated, {max(repeats())} at most")
    assert log.count("was killed by SIGKILL.") == kills and max(repeats()) <= 1, log
    assert_as_calm()


@pytest.mark.parametrize(
    "features",
    [
        ("stream_in_workers", "fp16", "overlap"),
        ("seeking_stream", "two_optimizers", "loss_weight"),
        ("sampler", "skip_iters", "activation_checkpointing"),
    ],
    ids="-".join,
)
def test_so_it_is_with_other_data_and_optimizers_on_three_ranks(features):
    options = {key: value for name in features for key, value in FEATURES[name].items()}
    plan = [["before_micro_batch", 3, 0], ["after_train_iter", 4, 2], ["before_train_iter", 8, 0]]
    job(striking(*plan, ["before_optimizer_step", 9, 1], ["after_train_iter", 11, 0]), options=options)
    log = train("--nproc=3")
    assert strikes() == 5 and max(repeats()) <= 1, log
    assert "WARNING" not in log
    assert_as_calm()


class Announced(Hook):
    def after_save(self, trainer, path):
        Path(f"announced-{Path(path).stem}").touch()


def test_the_checkpoint_that_rank_0_was_writing_when_it_died_is_kept_too():
    job(hook("DiesSaving", at=12), hook("Gate", at=14), hook(f"{__name__}.Announced"))
    with started([*ENGINE, "train", "job.json", "--nproc=2"], "log") as launcher:
        wait_until(lambda: repeats(), launcher)
        Path("open").touch()
        assert launcher.wait(LIMIT) == 0
    assert max(repeats()) <= 1 and Path("run/iter_12.pth").exists() and Path("announced-iter_12").exists()
    assert "Saved run/iter_12." in Path("log").read_text()
    assert_as_calm()


def test_if_the_survivor_dies_too_the_run_goes_on_from_its_last_checkpoint():
    job(striking(["before_train_iter", 7, 1]), hook("DiesSaving", at=7), options=PERIODIC_ALONE)
    assert "The run goes on from run/iter_4." in train()
    assert repeats() == [3]
    assert_as_calm()


class OnMain(Hook):
    """Keeps a count on rank 0 alone."""

    def __init__(self):
        self.count = 0

    def after_train_iter(self, trainer):
        self.count += trainer.world.is_main


def test_a_survivor_that_lacks_a_hooks_state_does_not_save_and_says_why():
    job(hook(f"{__name__}.OnMain"), striking(["before_train_iter", 7, 0]), options=PERIODIC_ALONE)
    log = train()
    assert "rank 1 can't save the run: hooks.OnMain.count differs between the ranks" in log
    assert repeats() == [3]
    train_calmly()
    assert rows("run") == rows("calm")


class Decides(Hook):
    """On rank 0 alone, and after the update. That rank dies once, just before, and once a little later."""

    def after_train_iter(self, trainer):
        if trainer.world.is_main and trainer.iter in (6, 8):
            if trainer.world.size > 1 and is_first_time(f"died{trainer.iter}"):
                os.kill(os.getpid(), signal.SIGKILL)
            trainer.log_buffer.update({"own": trainer.iter})
            trainer.request_checkpoint(f"asked_at_{trainer.iter}")
            trainer.request_evaluation()


def test_what_the_dead_rank_alone_would_have_done_after_the_update_is_not_lost():
    job(hook(f"{__name__}.Decides"), striking(["before_val", 7, 0], ["before_train_iter", 9, 0]))
    assert "WARNING" not in train()
    assert repeats() == [1, 0, 1, 0] and [row["own"] for row in rows("run") if "own" in row] == [6, 8]
    assert_as_calm()


class Large(Hook):
    def before_run(self, trainer):
        survivor._COPY_BYTES = 0


def test_without_a_copy_of_the_state_such_a_kill_costs_the_updates_since_the_last_checkpoint():
    plan = [["after_train_iter", 6, 0], ["before_micro_batch", 9, 0]]
    job(hook(f"{__name__}.Large"), striking(*plan), options=PERIODIC_ALONE)
    assert train().count("whose hooks that rank has not ended") == 1
    assert repeats() == [3, 0]
    assert_as_calm()


class AsksEarly(Hook):
    def before_train_epoch(self, trainer):
        trainer.request_checkpoint(f"early_{trainer.epoch}")


def test_a_request_from_the_start_of_an_epoch_is_not_served_an_iteration_early():
    job(hook(f"{__name__}.AsksEarly"), striking(["before_micro_batch", 5, 1]))
    train()
    assert_as_calm()


def test_a_sharded_run_goes_on_from_its_last_checkpoint():
    options = PERIODIC_ALONE | {"train.parallel": "fsdp"}
    job(striking(["before_train_iter", 7, 0], ["after_train_iter", 9, 1]), options=options)
    train()
    assert repeats() == [3, 2]
    assert_as_calm()


def test_a_rank_that_is_frozen_costs_no_update_once_the_others_time_out():
    plan = [["before_train_iter", 3, 0], ["before_train_iter", 7, 1]]
    job(hook("Strike", plan=plan, how="SIGSTOP"), options={"train.parallel.timeout": 5})
    train("--grace=5")
    assert repeats() == [0, 0]
    assert_as_calm()
