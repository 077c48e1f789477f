"""Machines that leave and join, under tools/torchrun.sh. An agent on this host stands in for each."""

import time
from pathlib import Path

import pytest
from global_jobs import assert_same_run, config, life
from jobs import write_config
from processes import LIMIT, TORCHRUN, free_port, kill_family, started, wait_for

from engine import Hook

pytestmark = pytest.mark.long


class Gate(Hook):
    """Lets the run pass iteration 5 only on one rank, and iteration 9 only on two. Until then it marks time."""

    def before_train_iter(self, trainer):
        Path(f"{trainer.world.size}-ranks-at-{trainer.iter}").touch()
        if trainer.world.size == {5: 2, 9: 1}.get(trainer.iter):
            while not trainer._engine_core.interrupts.pending():
                trainer.world.gather(time.sleep(0.05))


def agent(folder, name, job, **variables):
    variables |= {"NPROC": "1", "PET_RDZV_CONF": "last_call_timeout=1,keep_alive_interval=2"}
    return started([TORCHRUN, job], folder / f"{name}.log", **variables)


def wait_for_file(path, process):
    wait_for(lambda: path.exists() or process.poll() is not None, LIMIT)
    assert path.exists(), (path.parent / "first.log").read_text()


class Welcome(Hook):
    """Holds a rank that is alone at the start, until its agent restarts it for the second."""

    def before_train_iter(self, trainer):
        Path("begun").touch()
        while not trainer.iter and trainer.world.size == 1 and not trainer._engine_core.interrupts.pending():
            time.sleep(0.05)


def test_an_agent_is_killed_and_comes_back_and_the_job_ends_with_the_bits_of_one_process(ranks, tmp_path):
    ranks(1, life, tmp_path / "alone", {})
    job = config(tmp_path / "run")
    job["train"] |= {"hooks": [f"{__name__}.Welcome", f"{__name__}.Gate"], "parallel": "fsdp"}
    job = write_config(tmp_path / "job.json", job)
    meeting = {"NNODES": "1:2", "ENDPOINT": f"127.0.0.1:{free_port()}"}
    with agent(tmp_path, "first", job, **meeting) as first:
        wait_for_file(tmp_path / "begun", first)
        with agent(tmp_path, "second", job, **meeting) as second:
            wait_for_file(tmp_path / "2-ranks-at-5", first)
            kill_family(second)
        wait_for_file(tmp_path / "1-ranks-at-9", first)
        with agent(tmp_path, "again", job, **meeting) as again:
            statuses = [first.wait(LIMIT), again.wait(LIMIT)]
    assert statuses == [0, 0], (tmp_path / "first.log").read_text()
    assert (tmp_path / "2-ranks-at-14").exists()
    assert "after iteration 10." in (tmp_path / "run" / "train.log").read_text().rpartition("Resuming")[2]
    assert_same_run(tmp_path / "run", tmp_path / "alone", extra=["recovery_1"])


def test_an_elastic_job_that_fails_at_each_start_gives_up(tmp_path):
    job = write_config(tmp_path / "job.json", {"train": {"max_epoch": 1}})
    meeting = {"NNODES": "1:2", "ENDPOINT": f"127.0.0.1:{free_port()}", "MAX_RESTARTS": "1"}
    with agent(tmp_path, "first", job, **meeting) as first:
        assert first.wait(LIMIT) == 1
    assert (tmp_path / "first.log").read_text().count("unknown key 'max_epoch'") == 2
