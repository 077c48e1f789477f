"""Ranks that die, fail or hang with no launcher to watch them, and srun's variables."""

import contextlib
import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from faults import is_first_time
from jobs import config, manifest, saved, signal_now, write_config
from processes import forked_python, free_port, wait_for
from rank_jobs import Start, stack, stack_options

from engine import CheckpointProcessor, Hook
from engine.distributed.launch import launch_variables
from engine.distributed.world import World

pytestmark = pytest.mark.long

# The fault, and what each rank says on standard error. A killed rank says nothing.
FAULTS = {
    "raises:ddp": ["Error: Rank 1 failed first: ValueError: a bad batch", "ValueError: a bad batch"],
    "main_raises:fsdp": ["ValueError: a bad batch", "Error: Rank "],
    "SIGKILL:ddp": ["Error: Rank 0 lost contact with another rank", None],
    "main_SIGKILL:fsdp": [None, "Error: Rank 1 lost contact with another rank"],
    "dies_saving:fsdp": ["Error: Rank 0 lost contact with another rank", None],
    "full_disk:ddp": ["No space left on device", "Error: "],
    "full_disk:fsdp": ["No space left on device", "No space left on device"],
    "hangs:ddp": ["Error: Rank 0 lost contact with another rank, which has died or hangs", "Error: "],
    "main_SIGSTOP:ddp": [None, "Error: Rank 1 lost contact with another rank, which has died or hangs"],
}


@dataclass
class Fault(Hook):
    """Strikes one rank in the seventh iteration, once the fourth is saved. It leaves the file `struck`."""

    how: str
    rank: int = 1

    def after_train_iter(self, trainer):
        if trainer.iter != 6:
            return
        wait_for(Path(trainer.work_dir, "iter_4.manifest.json").exists)
        if trainer.world.rank != self.rank or not is_first_time("struck"):
            return
        if self.how == "raises":
            raise ValueError("a bad batch")
        if self.how == "hangs":
            wait_for(Path("one_has_ended").exists)
        else:
            signal_now(getattr(signal, self.how))


@dataclass
class FaultyWriter(CheckpointProcessor):
    """Strikes one rank in the save at the eighth iteration, when its files are written and not yet committed."""

    how: str
    rank: int = 1

    def save_checkpoints(self, snapshot, prefix):
        files = super().save_checkpoints(snapshot, prefix)
        if snapshot.meta["iter"] == 8 and int(os.environ["RANK"]) == self.rank and is_first_time("struck"):
            if self.how == "dies_saving":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, "No space left on device")
        return files


def options_for(how, parallel):
    if how in ("full_disk", "dies_saving"):
        writer = {"type": f"{__name__}.FaultyWriter", "how": how, "rank": int(parallel == "fsdp")}
        return {"train.checkpoint.processor": writer}
    hook = {"type": f"{__name__}.Fault", "how": how.removeprefix("main_"), "rank": 0 if how.startswith("main_") else 1}
    return {"train.hooks": [hook]} | ({"train.parallel.timeout": 4} if how in ("hangs", "main_SIGSTOP") else {})


def strike_under_srun(fault):
    """Trains `run` on two ranks that nothing supervises. Returns their exit statuses and their standard errors."""
    how, parallel = fault.split(":")
    options = stack_options(parallel, 8) | options_for(how, parallel)
    command = ["-m", "engine", "train", write_config("job.json", config("run")), "--device=cpu"]
    command += [f"--set={key}={json.dumps(value)}" for key, value in options.items()]
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}  # As in srun's manual.
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1]", "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as running:
        tasks = [
            running.enter_context(forked_python(*command, SLURM_PROCID=rank, SLURM_LOCALID=rank, **step))
            for rank in "01"
        ]
        wait_for(lambda: any(task.poll() is not None for task in tasks))
        Path("one_has_ended").touch()
        if how == "main_SIGSTOP":
            tasks[0].kill()
        statuses = [task.wait(120) for task in tasks]
        errors = [task.stderr for task in tasks]
    print(f"{fault}: {statuses}, {time.time() - Path('struck').stat().st_mtime:.1f} s after the fault")
    return statuses, errors


@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_fault_all_ranks_exit_by_themselves_show_the_cause_and_leave_a_whole_checkpoint(fault):
    statuses, errors = strike_under_srun(fault)
    assert statuses == [1 if message else -signal.SIGKILL for message in FAULTS[fault]]
    for message, error in zip(FAULTS[fault], errors, strict=True):
        assert (message or "") in error
    if fault == "raises:ddp":
        assert "Rank 1 failed first: ValueError: a bad batch" in Path("run/train.log").read_text()

    assert saved("run") == ["iter_4"]
    stack("alone", "ddp", 16, start := Start()).train("run")
    assert start.iteration == 4


def test_under_srun_a_signal_to_one_rank_gives_all_its_exit_status():
    statuses, _ = strike_under_srun("SIGTERM:fsdp")
    assert statuses == [143, 143]
    assert manifest("run/iter_8")["shards"] == 2


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[07-09,12],cpu3", "gpu07"), ("a,b[1-2]", "a"), ("r[1-2]n[03,05]", "r1n03"), ("x", "x")]
)
def test_srun_ranks_meet_on_the_first_node_of_the_step(nodes, first):
    step = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0"}
    found = launch_variables({**step, "SLURM_PROCID": "5", "SLURM_LOCALID": "1"})
    port = found.pop("MASTER_PORT")
    assert found == {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": first}
    other_step = launch_variables({**step, "SLURM_STEP_ID": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"})
    assert other_step["MASTER_PORT"] != port


@pytest.mark.parametrize(("node", "count"), [("0", "4"), ("1", "4"), ("2", "3")])
def test_srun_ranks_know_how_many_share_their_machine(node, count):
    step = {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_NODELIST": "n[1-3]", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
    task = {"SLURM_JOB_ID": "41", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": node}
    assert launch_variables(step | task)["LOCAL_WORLD_SIZE"] == count


def test_an_nccl_error_keeps_the_line_with_its_cause():
    world = World()
    world.size = 2
    error = torch.distributed.DistBackendError("NCCL error: invalid usage\nLast error:\nDuplicate GPU detected")
    assert "Duplicate GPU detected" in world.first_failure(error)


def test_a_batch_script_without_srun_is_one_process():
    assert launch_variables({"SLURM_JOB_ID": "41", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) == {}
