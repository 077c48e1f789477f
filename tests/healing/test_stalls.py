"""`train.stall_minutes`, in real processes."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from faults import assert_same_end, calm, incidents, is_first_time
from jobs import Points, config, make, write_config
from processes import ENGINE, engine, run_script

from engine import CheckpointProcessor, Hook

pytestmark = pytest.mark.long

STALL = 0.05  # 3 s


class Hang(Hook):
    def __init__(self, how="sleep", rank=0, once=True):
        self.how, self.rank, self.once = how, rank, once

    def before_train_iter(self, trainer):
        if (trainer.iter, trainer.world.rank) == (13, self.rank) and (is_first_time("hung") or not self.once):
            self.hang_here()

    def hang_here(self):
        os.kill(os.getpid(), signal.SIGSTOP) if self.how == "stop" else time.sleep(600)


def job(**hang):
    hooks = [{"type": f"{__name__}.Hang", **hang}]
    return write_config("job.json", config("run", stall_minutes=STALL, hooks=hooks))


def hung(options):
    hooks = [{"type": f"{__name__}.Hang", **options}]
    calm("run", [], {"train.stall_minutes": STALL, "train.hooks": hooks, "train.max_epochs": 4})


def test_a_hung_process_exits_with_75_and_its_stack_and_a_resume_is_exact():
    assert engine("train", job()).returncode == 75
    log = Path("run/train.log").read_text()
    assert "no progress for 0.05 min. It is in iteration 14, in hang_here (" in log
    assert "in before_train_iter" in log
    assert [(each["kind"], each["iter"]) for each in incidents("run")] == [("stall", 14)]
    assert calm("run", []) == calm("calm", [])
    assert_same_end("run", "calm")


@pytest.mark.parametrize("late", [0, 2])
def test_the_late_rank_is_named_and_every_ranks_stack_is_in_the_log(ranks, late):
    assert ranks.outcomes(3, hung, {"rank": late}) == [{}] * 3
    log = Path("run/train.log").read_text()
    assert f"Rank {late} is late. It is in iteration 14, in hang_here" in log
    assert [log.count(f"Rank {rank}, in iteration 14:") for rank in range(3)] == [1] * 3


def hung_at_the_start():
    (hook := Hook()).before_run = lambda trainer: time.sleep(600)
    os.environ["ENGINE_STALL_FILE"] = "status"
    make("run", hook, stall_minutes=0.01, resume=True).train()


def test_stalls_before_any_checkpoint_are_counted_too(ranks):
    statuses = [ranks.outcomes(1, hung_at_the_start) and Path("status").read_text() for _ in range(5)]
    assert statuses == ["75", "75", "75", "1", "75"]


class SlowToRepeat(torch.utils.data.IterableDataset):
    def __iter__(self):
        points, has_died = Points(), Path("died").exists()
        for index in range(40):
            time.sleep(0.1 * (has_died and index < 20))
            if index == 32 and is_first_time("died"):
                os.kill(os.getpid(), signal.SIGKILL)
            yield points[index]


def catching_up():
    options = {"train.dataloader.workers_per_gpu": 1, "dataset.train": {"type": f"{__name__}.SlowToRepeat"}}
    return make("run", options=options, stall_minutes=1 / 60, max_epochs=1).train().stop_reason


def test_catching_up_with_a_stream_after_a_dead_worker_counts_as_progress(ranks):
    assert ranks(1, catching_up) == ["max_epochs"]


class SlowSaves(CheckpointProcessor):
    def save_checkpoints(self, *arguments, **keywords):
        time.sleep(1.5)
        return super().save_checkpoints(*arguments, **keywords)


class SlowPoints(Points):
    def __getitem__(self, index):
        time.sleep(0.06)
        return super().__getitem__(index)


def slow_backend(graph, inputs):
    time.sleep(1.5)
    return graph.forward


def slow():
    """Each takes longer than a stall. On several ranks, the others wait for the first's save."""
    options = {"train.checkpoint.async_save": False, "train.compile": {"backend": slow_backend}, "train.max_iters": 2}
    validation = SlowPoints(25 * int(os.environ["WORLD_SIZE"]))
    options["evaluation.dataloader.batch_size_per_gpu"] = 1
    trainer = make("run", options=options, arguments={"eval_dataset": validation}, stall_minutes=1 / 60)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # The imports are not what is tested.
    trainer.set_processor(SlowSaves())
    return trainer.train().stop_reason


@pytest.mark.parametrize("count", [1, 2])
def test_evaluation_saving_and_compiling_count_as_progress(ranks, count):
    assert ranks(count, slow) == ["max_iters"] * count


def test_the_launcher_starts_the_job_again_after_a_rank_was_stopped(ranks):
    run_script([*ENGINE, "train", job(how="stop"), "--nproc=2"], "log")
    assert "Rank 0 is late and does not answer" in Path("run/train.log").read_text()
    ranks(2, calm, "calm", [])
    assert_same_end("run", "calm")


def test_it_does_not_do_so_for_ever():
    run_script([*ENGINE, "train", job(once=False), "--nproc=1"], "log", status=1)
    assert Path("log").read_text().count("The run has stalled.") == 3
    assert "stalled 4 times without getting further" in Path("run/train.log").read_text()
