"""Ranks that die, fail or hang; srun's variables; and the launch scripts."""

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
from jobs import ROOT, assert_same, config, contents, manifest, saved, write_config
from processes import LIMIT, TORCHRUN, forked_python, free_port, run_script, started, wait_for
from rank_jobs import Start, stack, stack_options

from engine import CheckpointProcessor, EpochBasedTrainer, Hook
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
        elif self.how in ("waits_for_signal", "dawdles_after_signal"):
            wait_for(trainer._engine_core.interrupts.pending)
            if self.how == "dawdles_after_signal":
                time.sleep(20)  # Less than torchrun's own 30 s.
        else:
            os.kill(os.getpid(), getattr(signal, self.how))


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


def noisy_config(folder, name, **train):
    checkpoint = {"period": {"interval": 4, "save_strategy": "by_step"}, **train.pop("checkpoint", {})}
    return write_config(folder / f"{name}.json", config(folder / name, parallel="fsdp", checkpoint=checkpoint, **train))


def train(file):
    EpochBasedTrainer(cfg_file=file, device="cpu").train()


def test_two_machines_restart_after_a_kill_in_mid_save_and_end_with_the_same_bits(launched, tmp_path):
    launched(2, train, noisy_config(tmp_path, "unbroken"))
    writer = {"type": f"{__name__}.FaultyWriter", "how": "dies_saving"}
    command = [TORCHRUN, noisy_config(tmp_path, "run", checkpoint={"processor": writer})]
    endpoint = f"127.0.0.1:{free_port()}"
    variables = {"NNODES": "2", "NPROC": "1", "ENDPOINT": endpoint}
    with (
        started(command, tmp_path / "a.log", **variables) as first,
        started(command, tmp_path / "b.log", **variables) as second,
    ):
        statuses = [first.wait(LIMIT), second.wait(LIMIT)]
    assert statuses == [0, 0], (tmp_path / "a.log").read_text() + (tmp_path / "b.log").read_text()
    assert (tmp_path / "struck").exists()
    assert "at epoch 1, after iteration 4." in (tmp_path / "run" / "train.log").read_text()
    assert_same(contents(tmp_path / "run"), contents("unbroken"))


def test_the_torchrun_script_passes_on_sigusr1_and_exits_with_its_status(tmp_path):
    hook = {"type": f"{__name__}.Fault", "how": "waits_for_signal"}
    command = [TORCHRUN, noisy_config(tmp_path, "run", hooks=[hook])]
    with started(command, tmp_path / "log", NPROC="2") as script:
        wait_for(lambda: Path("struck").exists() or script.poll() is not None, LIMIT)
        assert script.poll() is None, Path("log").read_text()
        script.send_signal(signal.SIGUSR1)
        assert script.wait(LIMIT) == 138
    assert "Stopped by SIGUSR1 after iteration 8." in (tmp_path / "run" / "train.log").read_text()
    assert saved(tmp_path / "run") == ["iter_4", "iter_8"]


def test_the_torchrun_script_sets_how_long_a_rank_lives_after_a_signal(tmp_path):
    hook = {"type": f"{__name__}.Fault", "how": "dawdles_after_signal", "rank": 0}
    command = [TORCHRUN, noisy_config(tmp_path, "run", hooks=[hook])]
    with started(command, tmp_path / "log", NPROC="1", SHUTDOWN_TIMEOUT="1") as script:
        wait_for(lambda: Path("struck").exists() or script.poll() is not None, LIMIT)
        assert script.poll() is None, Path("log").read_text()
        script.send_signal(signal.SIGTERM)
        assert script.wait(LIMIT) == 143
    assert saved(tmp_path / "run") == ["iter_4"]


def test_the_torchrun_script_does_not_restart_a_run_that_is_out_of_time(tmp_path):
    command = [TORCHRUN, noisy_config(tmp_path, "run", max_minutes=1e-9)]
    run_script(command, tmp_path / "log", status=75, NPROC="1")
    assert (tmp_path / "log").read_text().count("Stopped by max_minutes") == 1


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (1, False), (137, False), (75, True), (138, True)])
def test_the_sbatch_script_requeues_only_a_run_that_has_saved_and_stopped(tmp_path, status, requeues):
    for name, body in {
        "srun": f'printf "%s\\n" "$@" > srun.txt; exit {status}',
        "scontrol": 'echo "$@" > asked',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = ["bash", ROOT / "tools" / "slurm.sbatch", "my job.yaml"]
    run_script(command, tmp_path / "log", status, PATH=f"{tmp_path}:{os.environ['PATH']}", SLURM_JOB_ID="41")
    assert (tmp_path / "srun.txt").read_text().splitlines()[-3:] == ["train", "my job.yaml", "--resume"]
    assert [path.read_text() for path in tmp_path.glob("asked")] == (["requeue 41\n"] if requeues else [])
