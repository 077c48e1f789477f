import json
from pathlib import Path

import pytest
import yaml
from jobs import ROOT, assert_same, config, contents, make, saved, write_config
from processes import engine, new_python
from typer.testing import CliRunner

from engine import __version__
from engine.cli import app

USER_HOOK = """
from dataclasses import dataclass
from engine import HOOKS, Hook

@HOOKS.register_module()
@dataclass
class CountingHook(Hook):
    word: str
    count: int = 0

    def after_train_epoch(self, trainer):
        self.count += 1
        print(self.word, self.count)

    def before_val(self, trainer):
        print("noise")

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
"""


@pytest.mark.long
def test_a_users_hook_runs_at_its_priority_and_a_new_process_resumes_with_the_same_bits(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/my_hooks.py").write_text(USER_HOOK)
    hooks = [
        {"type": "CountingHook", "word": word, "name": word, "priority": at}
        for word, at in (("late", "LOW"), ("early", 5))
    ]
    job = write_config("project/job.json", {**config("unused", hooks=hooks), "custom_imports": ["my_hooks.py"]})
    assert engine("train", job, "--work-dir", "run", "--set", "train.max_epochs=2").returncode == 0
    resume = ["train", job, "--work-dir", "run", "--checkpoint", "run/epoch_2"]
    resumed = new_python("-m", "engine", *resume, PYTHONHASHSEED="random")
    assert resumed.stdout.splitlines() == ["noise", "noise", "early 3", "late 3"]
    assert "at epoch 3, after iteration 20" in resumed.stderr
    expected = make("unbroken").train().metrics
    assert_same(contents("run"), contents("unbroken"))
    assert json.loads(engine("evaluate", job, "--checkpoint", "run", "--json").stdout) == expected


def test_help_and_version_do_not_import_torch():
    for flag, expected in (("--help", "check-resume"), ("--version", __version__)):
        done = new_python("-X", "importtime", "-m", "engine", flag)
        assert done.returncode == 0, done.stderr
        assert expected in done.stdout
        assert "torch" not in done.stderr


@pytest.mark.long
def test_our_errors_are_one_message_and_the_users_keep_their_traceback():
    job = write_config("[red]job.json", config("run", max_epoch=5))
    ours = engine("train", job)
    assert ours.returncode == 1
    assert ours.stderr == "Error: [red]job.json: train.max_epoch: unknown key 'max_epoch'. Did you mean 'max_epochs'?\n"
    theirs = engine("train", write_config("job.json", config("run", hooks=[{"type": "jobs.Probe", "at": 2}])))
    assert theirs.returncode == 1
    assert "in after_train_iter" in theirs.stderr
    assert "in after_train_iter" in Path("run/train.log").read_text()


def test_config_prints_the_merged_config_and_the_hook_order(capfd):
    write_config("base.json", config("run"))
    Path("job.yaml").write_text("_base_: base.json\ntrain: {hooks: [{type: EMAHook, priority: HIGHEST}]}")
    output = CliRunner().invoke(app, ["config", "job.yaml", "--set", "train.max_epochs=9"]).stdout
    assert yaml.safe_load(output) == config("run", max_epochs=9, hooks=[{"type": "EMAHook", "priority": "HIGHEST"}])
    assert "EMAHook (0), LoadCheckpointHook (30)" in output


def test_resume_fresh_and_weights_only():
    def train(*flags):
        return CliRunner().invoke(app, ["train", str(write_config("job.json", config("run"))), *flags])

    assert [
        train(*flags).exit_code for flags in ([], [], ["--resume"], ["--resume", "--fresh"], ["--weights-only"])
    ] == [0, 1, 0, 1, 2]
    assert train("--fresh", "--checkpoint", "run/epoch_1", "--weights-only").exit_code == 0
    assert saved("run") == saved("run/superseded/1") == ["epoch_1", "epoch_2", "epoch_3"]
    assert "accuracy: 0." in CliRunner().invoke(app, ["evaluate", "job.json", "--checkpoint", "run"]).stdout


@pytest.mark.long
def test_the_digits_job_reaches_its_accuracy():
    job = str(ROOT / "configs/digits.yaml")
    assert CliRunner().invoke(app, ["train", job, "--work-dir", "run"]).exit_code == 0
    scores = json.loads(CliRunner().invoke(app, ["evaluate", job, "--checkpoint", "run/best", "--json"]).stdout)
    assert scores["accuracy"] >= 0.98


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_resumes(path):
    assert yaml.safe_load(path.read_text())["train"]["resume"] is True
