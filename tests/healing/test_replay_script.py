"""`engine replay` of a script, which passes its own objects to the trainer."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from jobs import rows
from processes import engine, python

SCRIPT = """
import sys
import torch
from torch import nn
from engine import EpochBasedTrainer

class Mine(EpochBasedTrainer):
    def train_step(self, model, inputs):
        x, y = inputs
        return {"loss": nn.functional.mse_loss(model(x), y)}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
x, y = torch.randn(48, 4), torch.randn(48, 1)
if "--spoil" in sys.argv:
    x[22, 0] = torch.nan
train = {"dataloader": {"batch_size_per_gpu": 4, "shuffle": False}, "logging": {"interval": 1}}
trainer = Mine(
    model,
    cfg={"train": train},
    train_dataset=torch.utils.data.TensorDataset(x, y),
    optimizers=(torch.optim.Adam(model.parameters(), 0.01), None),
    max_epochs=int(sys.argv[1]),
    work_dir="run",
    device="cpu",
)
trainer.train(ARGUMENTS)
open("went on", "w").close()
"""


def write(arguments="resume=True", name="job.py"):
    Path(name).write_text(SCRIPT.replace("ARGUMENTS", arguments))


def train(*arguments):
    done = python("job.py", *arguments)
    assert done.returncode == 0, done.stderr
    Path("went on").unlink()


def replayed(*arguments):
    done = engine("replay", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_step_is_the_runs_and_the_script_ends_there_with_the_folder_as_it_was():
    write("fresh=True")
    train("2")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    losses = {row["iter"]: row["loss"] for row in rows("run") if "loss" in row}
    for at, start in [(5, 0), (15, 12)]:
        found = replayed("job.py", "--iter", at, "2")
        assert (found["start"], found["verified"], found["loss"]) == (start, True, losses[at])
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    assert not Path("went on").exists()


def test_the_command_of_a_divergence_leads_to_the_sample():
    write()
    error = python("job.py", "2", "--spoil").stderr
    command, _, explanation = error.rpartition("To see that step: ")[2].partition(", where ")
    assert explanation.startswith("JOB is the script")
    assert "arguments go at the end, after --" in explanation
    assert "name that script in place of the config" in engine("replay", "run/config.yaml", "--iter", 1).stderr
    words = [word.replace("JOB", "job.py") for word in shlex.split(command)]
    found = replayed(*words[2:], "--", "2", "--spoil")
    assert [found["samples"][row] for row in found["non_finite_rows"]] == [22]


@pytest.mark.long
def test_a_script_that_starts_from_weights_is_replayed_from_them():
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    torch.save(model.state_dict(), "weights.pth")
    write("'weights.pth', load_all_state=False")
    train("1")
    found = replayed("job.py", "--iter", 5, "1")
    assert (found["start"], found["verified"]) == (0, True)


@pytest.mark.long
def test_a_module_is_replayed_under_the_runs_limits_and_with_the_flags():
    write()
    train("2")
    assert replayed("-m", "job", "--iter", 20, "1")["verified"]
    done = engine("replay", "job.py", "--iter", 5, "--set", "seed=7", "2")
    assert (done.returncode, "The replay is not the run" in done.stderr) == (1, True)


@pytest.mark.long
def test_a_run_of_two_ranks_is_replayed_on_two():
    write()
    assert engine("launch", "--nproc", 2, "job.py", "2").returncode == 0
    done = engine("launch", "--nproc", 2, "-m", "engine", "replay", "job.py", "--iter", 9, "2")
    assert done.returncode == 0, done.stderr
    assert "replayed from iteration 6. It has logged the same 3 row(s)" in done.stdout


def edit(old, new):
    Path("job.py").write_text(Path("job.py").read_text().replace(old, new))


@pytest.mark.parametrize(("at", "status"), [(5, 0), (500, 1)])
def test_no_code_of_the_script_runs_after_the_replay(at, status):
    write()
    train("1")
    ending = "import atexit; atexit.register(open, 'went on', 'w')\ntry:\n    trainer.train()\nexcept:\n    pass"
    edit("trainer.train(resume=True)", ending)
    done = engine("replay", "job.py", "--iter", at, "1")
    assert (done.returncode, Path("went on").exists()) == (status, False), done.stderr
    assert "Choose --iter from 1 to 12" in done.stderr if status else "Iteration 5, replayed" in done.stdout


OTHER = """
data = [(torch.ones(4), torch.ones(1))]
train = {"optimizer": {"type": "SGD"}}
other = Mine(nn.Linear(4, 1), cfg={"train": train}, train_dataset=data, max_epochs=1, work_dir="other")
"""


@pytest.mark.long
def test_a_trainer_that_is_only_built_does_not_matter_and_an_earlier_stage_is_refused():
    write()
    edit("trainer.train(", f"{OTHER}trainer.train(")
    train("1")
    assert replayed("job.py", "--iter", 5, "1")["verified"]
    edit("trainer.train(", "other.train()\ntrainer.train(")
    train("1")
    done = engine("replay", "job.py", "--iter", 1, "--work-dir", "run", "1")
    assert (done.returncode, "first train() is that of the run in other" in done.stderr) == (1, True), done.stderr


@pytest.mark.long
def test_paths_are_those_of_the_command_line_wherever_the_script_goes():
    write()
    edit("torch.manual_seed", "import os; os.makedirs('deep', exist_ok=True); os.chdir('deep')\ntorch.manual_seed")
    edit("trainer.train(", "trainer.work_dir = 'late'\ntrainer.train(")
    assert python("job.py", "1").returncode == 0
    assert "Add: --work-dir late" in engine("replay", "job.py", "--iter", 5, "1").stderr
    assert replayed("job.py", "--iter", 5, "--work-dir", "deep/late", "--out", "step.pt", "1")["verified"]
    assert Path("step.pt").is_file()


def test_a_script_that_starts_its_own_processes_trains_in_none_of_them():
    write("fresh=True")
    Path("outer.py").write_text("import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'job.py', '1']))")
    done = engine("replay", "outer.py", "--iter", 1)
    assert (done.returncode, "can't follow a script" in done.stderr, Path("run").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["empty.py"], "empty.py has ended without a call of train()"),
        (["leaves.py"], "leaves.py has ended without a call of train()"),
        (["missing.py"], "There is no file missing.py"),
        (["config.yaml", "more"], "Only a script takes arguments"),
    ],
)
def test_what_is_no_job_is_refused(words, message):
    Path("empty.py").touch()
    Path("leaves.py").write_text("raise SystemExit(0)")
    done = engine("replay", *words, "--iter", 1)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr
