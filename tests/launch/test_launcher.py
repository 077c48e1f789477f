"""The launcher on one node: signals, errors, restarts, scripts, and what it leaves behind."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from faults import is_first_time
from jobs import rows, saved
from launches import assert_as_calm, hook, job, ledger, rank_processes, train, train_calmly, wait_until
from processes import ENGINE, LIMIT, engine, run_script, started, wait_for

from engine import Hook

pytestmark = pytest.mark.long


def launcher_at_gate(*flags, **variables):
    return started([*ENGINE, "train", "job.json", "--nproc=2", *flags], "log", **variables)


def is_waiting():
    return Path("waiting").exists()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("name", "to_all"), [("SIGUSR1", False), ("SIGTERM", True), ("SIGINT", False)])
def test_a_signal_saves_and_gives_the_status_of_one_process(name, to_all):
    """A scheduler signals every process of a job. The job listens on loopback alone, with no variable that says so."""
    job(hook("Gate", at=6))
    with launcher_at_gate(GLOO_SOCKET_IFNAME=None, NCCL_SOCKET_IFNAME=None) as launcher:
        wait_until(is_waiting, launcher)
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        listening = [each for member in family for each in member.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        for member in family if to_all else family[:1]:
            member.send_signal(getattr(signal, name))
        assert launcher.wait(LIMIT) == 128 + getattr(signal, name), Path("log").read_text()
    assert "recovery_7" in saved("run") and "Traceback" not in Path("log").read_text()
    wait_for(lambda: all(map(has_ended, family)))


def test_the_ranks_of_a_killed_launcher_save_and_end_and_the_same_command_goes_on():
    job(hook("Gate", at=6))
    with launcher_at_gate() as launcher:
        wait_until(is_waiting, launcher)
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
        wait_for(lambda: all(map(has_ended, family)))
    Path("open").touch()
    train()
    assert [each["iter"] for each in ledger("start")] == [0, 0, 7, 7]
    assert_as_calm()


class Deaf(Hook):
    def before_train_iter(self, trainer):
        if trainer.iter == 6:
            Path("waiting").touch()
            time.sleep(LIMIT)


def test_ranks_that_outlast_the_grace_are_killed():
    job(hook(f"{__name__}.Deaf"))
    with launcher_at_gate("--grace=1") as launcher:
        wait_until(is_waiting, launcher)
        ranks = rank_processes(launcher)
        launcher.terminate()
        assert launcher.wait(LIMIT) == 143
    assert "had not ended 1 s after the signal" in Path("log").read_text()
    wait_for(lambda: not any(map(psutil.pid_exists, ranks)))


def test_a_run_that_is_out_of_time_is_not_started_again():
    job(options={"train.max_minutes": 1e-9})
    assert train(status=75).count("Stopped by max_minutes") == 1


class Failing(Hook):
    """Raises on rank 1 before each iteration after those in `at`."""

    _should_save = False

    def __init__(self, at, once=True):
        self.at, self.once = at, once

    def before_train_iter(self, trainer):
        is_due = trainer.world.rank == 1 and trainer.iter in self.at
        if is_due and (is_first_time(f"failed{trainer.iter}") or not self.once):
            raise ValueError("a bad batch")


def test_an_error_is_shown_once_with_where_the_run_goes_on_and_progress_renews_the_restarts():
    job(hook(f"{__name__}.Failing", at=[2, 6, 9]))
    log = train("--max-restarts=1")
    assert log.count("Traceback") == log.count("ValueError: a bad batch\n") == 3, log
    assert "Rank 1 has failed in iteration 7. The run goes on from run/recovery_6 (restart 1 of 1)." in log
    assert_as_calm()


def test_the_same_error_in_the_same_iteration_ends_the_launch():
    job(hook(f"{__name__}.Failing", at=[6], once=False))
    log = train(status=1)
    assert len(ledger("start")) == 4 and log.count("Traceback") == 1
    assert log.endswith("in iteration 7 again, with ValueError: a bad batch\nAnother start would not help.\n")


class Guard(Hook):
    def after_train_iter(self, trainer):
        if trainer.world.rank == 1 and trainer.iter >= 6:
            threading.Thread(target=time.sleep, args=[LIMIT]).start()  # An interpreter would wait for it.
            raise ValueError("the loss is too high")


def test_an_error_after_the_update_on_one_rank_is_not_stepped_over():
    job(hook(f"{__name__}.Guard"))
    assert "in iteration 7 again, with ValueError: the loss is too high" in train("--grace=3", status=1)


def test_a_refusal_by_the_ranks_is_shown_once_and_not_tried_again():
    job(options={"model.depth": 3})
    log = train(status=1)
    assert log.startswith("Error: ") and log.count("'depth'") == 1 and "restart" not in log


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"train.max_epoch": 1}, ["--nproc=2"], "unknown key 'max_epoch'"),
        ({}, ["--nproc=5"], "4 micro-batch"),
        ({}, ["--nproc=2", "--nnodes=1:3", "--endpoint=127.0.0.1:1"], "4 micro-batch"),
        ({"train.dataloader": {}}, ["--nnodes=1:2", "--endpoint=127.0.0.1:1"], "global_batch_size"),
    ],
)
def test_what_can_be_known_beforehand_is_refused_before_any_rank_starts(options, flags, message):
    job(options=options)
    done = engine("train", "job.json", *flags)
    assert done.returncode == 1 and done.stderr.count(message) == 1, done.stderr
    assert not Path("run").exists()


SCRIPT = """
import atexit, os, random, sys
import numpy, torch
from engine import EpochBasedTrainer

print("drew", random.random(), numpy.random.rand(), torch.rand(()).item(), flush=True)
atexit.register(print, "exited", sys.argv[1:], os.environ["RANK"])
notes = open(os.path.join(os.path.dirname(__file__), f"notes{os.environ['RANK']}"), "a")
notes.write(os.path.dirname(__file__) + "\\n")
if __name__ == "__main__":
    EpochBasedTrainer(cfg_file="job.json").train(fresh=True)
"""


def test_a_script_is_run_as_python_would_and_a_restart_resumes_although_it_asks_for_a_fresh_start():
    job(hook("Strike", plan=[["before_train_iter", 6, 0]]))
    Path("my script.py").write_text(SCRIPT)
    run_script([*ENGINE, "launch", "--nproc", "2", "my script.py", "--nproc", "a b"], "log")
    log = Path("log").read_text()
    assert [each["iter"] for each in ledger("start")] == [0, 0, 6, 6]
    assert all(log.count(f"exited ['--nproc', 'a b'] {rank}") == 1 for rank in "01")
    draws = [draw for line in log.splitlines() if line.startswith("drew") for draw in line.split()[1:]]
    assert len(set(draws)) == 12
    assert [Path(f"notes{rank}").read_text().splitlines() for rank in "01"] == [[os.getcwd()], [os.getcwd()] * 2]
    assert not Path("run/superseded").exists()
    assert_as_calm()


def launch_script(body, status):
    Path("script.py").write_text(f"import os\nfrom engine import *\nfrom engine.hooks import *\n{body}")
    run_script([*ENGINE, "launch", "--nproc=2", "script.py"], "log", status)
    return Path("log").read_text()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "trainer = EpochBasedTrainer(cfg_file='job.json', cfg_options={'train.max_epochs': 1})\n"
            "trainer.train()\ntrainer.max_epochs = 3\ntrainer.train()",
            "has called train() more than once",
        ),
        (
            "EpochBasedTrainer(cfg_file='job.json', work_dir=os.environ['TORCHELASTIC_RESTART_COUNT']).train()",
            "is not finished, and the job now trains in",
        ),
    ],
    ids=["twice", "elsewhere"],
)
def test_a_script_that_would_not_come_back_to_its_run_is_not_started_again(body, message):
    job(hook("Strike", plan=[["before_train_iter", 6, 0]]))
    assert launch_script(body, status=1).count(message) == 1
    assert len(list(Path().glob("*/recovery_6.pth"))) == 1


SEVERAL_RUNS = """
EpochBasedTrainer(cfg_file="job.json", cfg_options={"train.max_epochs": 1}, work_dir="first").train()
trainer = EpochBasedTrainer(cfg_file="job.json", work_dir="second")
LoadCheckpointHook.load_checkpoint("first/iter_4", trainer, load_all_state=True)
trainer.train()
"""


def test_a_script_with_several_runs_goes_on_in_the_last_although_it_loads_a_checkpoint_by_hand():
    job(hook("Strike", plan=[["before_train_iter", 7, 0]]))
    launch_script(SEVERAL_RUNS, status=0)
    assert [each["iter"] for each in ledger("start") if each["rank"] == 0] == [0, 4, 5, 7]
    train_calmly()
    assert rows("second")[-1] == rows("calm")[-1]


ON_RANK_0_ALONE = """
class Prints(Hook):
    def after_train_iter(self, trainer):
        print(trainer.iter)

EpochBasedTrainer(cfg_file="job.json", callbacks=[Prints()] if os.environ["RANK"] == "0" else []).train()
"""


def test_a_script_may_give_a_hook_to_rank_0_alone():
    job(options={"train.hooks": []})
    launch_script(ON_RANK_0_ALONE, status=0)
    train_calmly()
    assert rows("run") == rows("calm")


def test_a_traceback_begins_in_the_script():
    log = launch_script("raise KeyError(1)", status=1)
    assert log.splitlines()[1].startswith(f'  File "{Path("script.py").absolute()}", line 4'), log


def test_ctrl_z_stops_the_ranks_too():
    job(hook("Gate", at=6))
    with launcher_at_gate() as launcher:
        wait_until(is_waiting, launcher)
        family = [psutil.Process(pid) for pid in (launcher.pid, *rank_processes(launcher))]
        launcher.send_signal(signal.SIGTSTP)
        wait_for(lambda: {each.status() for each in family} == {psutil.STATUS_STOPPED})
        Path("open").touch()
        launcher.send_signal(signal.SIGCONT)
        assert launcher.wait(LIMIT) == 0
    assert len(ledger("start")) == 2


def test_a_scripts_own_status_is_the_launchers_also_where_tmpdir_is_too_long_for_a_socket():
    (scratch := Path("long" * 30).absolute()).mkdir()
    Path("quits.py").write_text("import sys; print('ran', flush=True); sys.exit(3)")
    run_script([*ENGINE, "launch", "-m", "quits"], "log", 3, TMPDIR=str(scratch))
    assert Path("log").read_text() == "ran\n"


def test_the_variables_of_a_kubeflow_job_need_no_flags():
    job()
    run_script([*ENGINE, "train", "job.json"], "log", PET_NPROC_PER_NODE="2", PET_NNODES="1", RANK="0", WORLD_SIZE="1")
    assert {(each["rank"], each["ranks"]) for each in ledger()} == {(0, 2), (1, 2)}


def test_restarts_go_on_when_the_process_that_forks_the_ranks_is_killed():
    job(hook("Gate", at=6))
    with launcher_at_gate() as launcher:
        wait_until(is_waiting, launcher)
        os.kill(psutil.Process(min(rank_processes(launcher))).ppid(), signal.SIGKILL)
        wait_until(lambda: len(ledger("start")) == 4, launcher)
        Path("open").touch()
        assert launcher.wait(LIMIT) == 0, Path("log").read_text()
    assert_as_calm()
