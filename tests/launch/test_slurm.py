"""The script that `engine init` writes, with stand-ins for SLURM's commands and the variables that it documents."""

import os
from pathlib import Path

import pytest
from jobs import cli
from processes import run_script

JOB = {"SLURM_JOB_ID": "41", "SLURM_JOB_NUM_NODES": "2"}


def submit(status, **variables):
    """Returns the arguments that `srun` has got, and those of each `scontrol`."""
    cli("init", "project")
    Path("bin").mkdir()
    programs = {"srun": f'printf "%s\\n" "$@" > srun.txt; exit {status}', "scontrol": 'echo "$@" > asked'}
    for name, body in (programs | {"hostname": "echo first"}).items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    path = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    run_script(["bash", "project/train.sbatch", "my job.yaml"], "log", status, PATH=path, **JOB, **variables)
    return Path("srun.txt").read_text().splitlines(), [each.read_text() for each in Path().glob("asked")]


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (1, False), (137, False), (75, True), (138, True)])
def test_it_requeues_only_a_run_that_has_saved_and_stopped(status, requeues):
    arguments, asked = submit(status)
    flags = ["--resume", "--nnodes=2", "--endpoint=first:20041", "--job-id=41"]
    assert arguments[-6:] == ["train", *flags, "my job.yaml"]
    assert asked == (["requeue 41\n"] if requeues else [])


def test_in_an_array_it_requeues_its_own_task():
    assert submit(138, SLURM_ARRAY_JOB_ID="41", SLURM_ARRAY_TASK_ID="3")[1] == ["requeue 41_3\n"]


def test_each_launcher_gets_all_cores_of_its_node():
    assert {"--ntasks=2", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"} <= set(submit(0)[0])
    assert "\n#SBATCH --exclusive\n" in Path("project/train.sbatch").read_text().partition("\nset -u")[0]
