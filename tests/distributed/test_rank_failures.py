"""Ranks that die, fail or hang; srun's variables; and the launch scripts."""

import json
import os
import signal
import sys
import time

import launching
import pytest
import rank_faults
import rank_jobs
import torch
from jobs import ROOT, SUPPORT, assert_same, config, contents, manifest, saved, write_config
from rank_jobs import Start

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
TORCHRUN = ROOT / "tools" / "torchrun.sh"


@pytest.fixture(scope="module")
def struck(tmp_path_factory):
    def fill(folder):
        command = [sys.executable, SUPPORT / "rank_faults.py", folder, *FAULTS, "SIGTERM:fsdp"]
        launching.run(command, folder / "log")

    folder = launching.once(tmp_path_factory, "faults", fill)
    return lambda fault: folder / fault.replace(":", "-")


@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_fault_all_ranks_exit_by_themselves_and_show_the_cause(struck, fault):
    statuses = json.loads((struck(fault) / "statuses.json").read_text())
    assert statuses == [1 if message else -signal.SIGKILL for message in FAULTS[fault]]
    for rank, message in enumerate(FAULTS[fault]):
        assert (message or "") in (struck(fault) / f"{rank}.err").read_text()


@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_fault_the_last_checkpoint_is_whole(struck, tmp_path, fault):
    assert saved(struck(fault) / "run") == ["iter_4"]
    rank_jobs.stack(tmp_path, "ddp", 16, start := Start()).train(struck(fault) / "run")
    assert start.iteration == 4


def test_the_log_of_rank_0_has_the_failure_of_another_rank(struck):
    assert "Rank 1 failed first: ValueError: a bad batch" in (struck("raises:ddp") / "run" / "train.log").read_text()


def test_under_srun_a_signal_to_one_rank_gives_all_its_exit_status(struck):
    assert json.loads((struck("SIGTERM:fsdp") / "statuses.json").read_text()) == [143, 143]
    assert manifest(struck("SIGTERM:fsdp") / "run" / "iter_8")["shards"] == 2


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


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    def fill(folder):
        command = [TORCHRUN, noisy_config(folder, "run")]
        launching.run(command, folder / "log", NPROC="2", PYTHON=sys.executable)

    return launching.once(tmp_path_factory, "unbroken", fill) / "run"


def test_two_machines_restart_after_a_kill_in_mid_save_and_end_with_the_same_bits(unbroken, tmp_path):
    writer = {"type": "rank_faults.FaultyWriter", "how": "SIGKILL", "marker": str(tmp_path / "struck")}
    command = [TORCHRUN, noisy_config(tmp_path, "run", checkpoint={"processor": writer})]
    endpoint = f"127.0.0.1:{rank_faults.free_port()}"
    variables = {"NNODES": "2", "NPROC": "1", "ENDPOINT": endpoint, "PYTHON": sys.executable}
    with (
        launching.started(command, tmp_path / "a.log", **variables) as first,
        launching.started(command, tmp_path / "b.log", **variables) as second,
    ):
        statuses = [first.wait(launching.LIMIT), second.wait(launching.LIMIT)]
    assert statuses == [0, 0], (tmp_path / "a.log").read_text() + (tmp_path / "b.log").read_text()
    assert (tmp_path / "struck").exists()
    assert "at epoch 1, after iteration 4." in (tmp_path / "run" / "train.log").read_text()
    assert_same(contents(tmp_path / "run"), contents(unbroken))


def test_the_torchrun_script_passes_on_sigusr1_and_exits_with_its_status(tmp_path):
    hook = {"type": "rank_faults.Fault", "how": "waits_for_signal", "marker": str(tmp_path / "waiting")}
    command = [TORCHRUN, noisy_config(tmp_path, "run", hooks=[hook])]
    with launching.started(command, tmp_path / "log", NPROC="2", PYTHON=sys.executable) as script:
        while not (tmp_path / "waiting").exists():
            assert script.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.05)
        script.send_signal(signal.SIGUSR1)
        assert script.wait(launching.LIMIT) == 138
    assert "Stopped by SIGUSR1 after iteration 8." in (tmp_path / "run" / "train.log").read_text()
    assert saved(tmp_path / "run") == ["iter_4", "iter_8"]


def test_the_torchrun_script_sets_how_long_a_rank_lives_after_a_signal(tmp_path):
    hook = {"type": "rank_faults.Fault", "how": "dawdles_after_signal", "marker": str(tmp_path / "waiting"), "rank": 0}
    command = [TORCHRUN, noisy_config(tmp_path, "run", hooks=[hook])]
    with launching.started(command, tmp_path / "log", NPROC="1", SHUTDOWN_TIMEOUT="1", PYTHON=sys.executable) as script:
        while not (tmp_path / "waiting").exists():
            assert script.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.05)
        script.send_signal(signal.SIGTERM)
        assert script.wait(launching.LIMIT) == 143
    assert saved(tmp_path / "run") == ["iter_4"]


def test_the_torchrun_script_does_not_restart_a_run_that_is_out_of_time(tmp_path):
    command = [TORCHRUN, noisy_config(tmp_path, "run", max_minutes=1e-9)]
    launching.run(command, tmp_path / "log", status=75, NPROC="1", PYTHON=sys.executable)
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
    launching.run(command, tmp_path / "log", status, PATH=f"{tmp_path}:{os.environ['PATH']}", SLURM_JOB_ID="41")
    assert (tmp_path / "srun.txt").read_text().splitlines()[-3:] == ["train", "my job.yaml", "--resume"]
    assert [path.read_text() for path in tmp_path.glob("asked")] == (["requeue 41\n"] if requeues else [])
