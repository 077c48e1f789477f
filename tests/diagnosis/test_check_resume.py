import json
import os
import random

import pytest
from jobs import ROOT, Net, Points, cli, config, environment, write_config
from processes import engine

from engine import EngineError, Hook
from engine.diagnosis import check, trial


class ForgetfulHook(Hook):
    _not_saved = ("calls",)

    def __init__(self, scale=1e-3):
        self.calls, self.scale = 0, scale

    def after_optimizer_step(self, trainer):
        self.calls += 1
        trainer.model.head.bias.data += self.scale * self.calls


class Iterating(Hook):
    def __init__(self):
        self.scales = (1e-3 * count for count in range(99))

    def after_optimizer_step(self, trainer):
        trainer.model.head.bias.data[0] += next(self.scales)


class Clamp(Hook):
    def before_train_iter(self, trainer):
        trainer.model.head.weight.data *= 0.99


class CountingData(Points):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 1e-3 * len(self.reads), y


class WarmingNet(Net):
    steps = 0
    _not_saved = ("steps",)

    def forward(self, x, y):
        self.steps += self.training
        return super().forward(x * min(1, self.steps / 100), y)


class Unseeded(Net):
    def forward(self, x, y):
        return super().forward(x + random.SystemRandom().random() * x**2, y)


@pytest.fixture
def verdict(monkeypatch):
    """The trials run in this process, which takes a tenth of the time. Their objects are new all the same."""
    monkeypatch.setattr(check, "_run", lambda _, job, count: json.loads(json.dumps(trial.run_trial(**job))))

    def run(options):
        result = check.check_resume(write_config("job.json", config("run")), options, None, None, print)
        assert os.listdir() == ["job.json"]
        return result.passed, "\n".join(result.lines)

    return run


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model.type": f"{__name__}.Unseeded"}, ["not repeatable at all", "after iteration 1, in the output loss"]),
        (
            {"train.hooks": [f"{__name__}.ForgetfulHook"]},
            [
                "after iteration 11, in the model's head.bias",
                "the hook ForgetfulHook keeps state that is not saved (calls)",
            ],
        ),
        (
            {"dataset.train.type": f"{__name__}.CountingData"},
            ["before iteration 11, in the batch", "the dataset CountingData keeps state that is not saved (reads)"],
        ),
        (
            {"model.type": f"{__name__}.WarmingNet"},
            ["after iteration 11", "the module WarmingNet keeps state that is not saved (steps)"],
        ),
        ({"train.hooks": [f"{__name__}.Iterating"]}, ["no checkpoint can hold hooks.Iterating.scales"]),
        (
            {"train.hooks": [f"{__name__}.Clamp"], "train.checkpoint.async_save": "overlap"},
            ["not safe for async_save: overlap, since it changes head.weight"],
        ),
    ],
)
def test_a_broken_job_gets_its_cause_named(verdict, options, expected):
    passed, text = verdict(options)
    assert not passed
    assert text.startswith("not exact")
    assert [part for part in expected if part not in text] == []


def test_a_sound_job_passes_and_nothing_is_written_outside(verdict, tmp_path):
    options = {
        "train.hooks": [{"type": f"{__name__}.ForgetfulHook", "scale": 0}, "EMAHook"],
        "train.optimizer.options.cumulative_iters": 4,
    }
    passed, text = verdict(
        {
            **options,
            "train.checkpoint": {
                "best": {"save_dir": str(tmp_path / "best")},
                "mirror": {"url": str(tmp_path / "mirror")},
            },
        }
    )
    assert passed
    assert "Note: the hook ForgetfulHook starts calls anew" in text
    assert text.endswith("The job is safe for async_save: overlap.")


@pytest.mark.long
def test_the_command_passes_the_digits_job():
    done = engine("check-resume", ROOT / "configs/digits.yaml")
    assert (done.returncode, done.stdout.splitlines()[0], os.listdir()) == (0, "exact", [])


@pytest.mark.long
def test_a_job_that_fails_shows_its_traceback(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    job = write_config("job.json", config("run", hooks=[{"type": "jobs.Probe", "at": 2}]))
    with pytest.raises(EngineError, match=r"(?s)Traceback.*Crash"):
        check.check_resume(job, {}, None, None, print)


# With --ranks


def as_json(job):
    return json.loads(json.dumps(trial.run_trial(**job)))


@pytest.fixture
def on_ranks(monkeypatch, ranks):
    """The ranks are forked, which takes a tenth of torchrun's time."""
    monkeypatch.setattr(check, "_run", lambda _, job, count: ranks(count, as_json, job)[0])

    def run(options, counts=(1, 3, 2)):
        options = {"train.dataloader.global_batch_size": 12, **options}
        result = check.check_resume(write_config("job.json", config("run")), options, "cpu", 8, print, counts)
        return result.passed, "\n".join(result.lines)

    return run


class ByRank(Net):
    def forward(self, x, y):
        return super().forward(x + self.training * int(os.environ["RANK"]) * x**2, y)


class LossSum(Hook):
    total = 0.0

    def after_micro_batch(self, trainer):
        self.total += trainer.train_outputs["loss"].item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"model.type": f"{__name__}.ByRank"},
            ["on 3 rank(s)", "the output loss of micro-batch 2", "goes by the rank"],
        ),
        ({"train.hooks": [f"{__name__}.LossSum"]}, ["total in the state of LossSum", "Update it in an iteration's"]),
        ({"train.hooks": [f"{__name__}.ForgetfulHook"]}, ["ForgetfulHook keeps state that is not saved (calls)"]),
        # Whether a fused step really differs depends on the processor's vectors, so the model sees to it that runs do.
        (
            {"train.parallel": "fsdp", "train.optimizer.fused": True, "model.type": f"{__name__}.ByRank"},
            ["a fused AdamW rounds"],
        ),
        ({"train.dataloader.global_batch_size": None}, ["has no global batch"]),
    ],
)
def test_what_depends_on_the_ranks_is_named(on_ranks, options, expected):
    passed, text = on_ranks(options)
    assert not passed
    assert [part for part in expected if part not in text] == [], text


@pytest.mark.long
def test_the_same_ranks_need_no_global_batch(on_ranks):
    passed, text = on_ranks({"train.dataloader.global_batch_size": None}, [2])
    assert passed
    assert "8 iterations on 2, then 2 rank(s)" in text


@pytest.mark.long
def test_the_command_passes_the_gpt_job_on_changing_ranks():
    small = ["--set=model.width=16", "--set=model.layers=2", "--set=train.parallel=fsdp", "--iterations=6"]
    done = engine("check-resume", ROOT / "configs/gpt.yaml", "--ranks", "1,2", *small)
    assert (done.returncode, done.stdout.splitlines()[0], os.listdir()) == (0, "exact", []), done.stderr
    assert "on 1, then 2 rank(s)" in done.stdout


@pytest.mark.parametrize("text", ["", "0", "1,,2", "two", "1000"])
def test_ranks_that_are_no_list_of_numbers_are_refused(text):
    with pytest.raises(EngineError, match="--ranks takes numbers"):
        cli("check-resume", ROOT / "configs/gpt.yaml", "--ranks", text)
