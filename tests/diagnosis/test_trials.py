"""`train --dry-run`, `train --overfit` and ProfilerHook."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from jobs import Net, Points, Probe, Stream, assert_same, cli, config, make, saved, state_of, write_config
from processes import engine
from torch.nn.functional import cross_entropy

from engine import ConfigError, EngineError, Hook
from engine.diagnosis.overfit import RepeatingFeed
from engine.hooks import ProfilerHook

OUTSIDE = {
    "hooks": [{"type": "MLflowHook", "tracking_uri": "sqlite:///outside.db"}, "WandbHook"],
    "checkpoint": {"mirror": {"url": "mirror"}, "period": {"save_dir": str(Path("/proc/nowhere"))}},
}


class Watch(Hook):
    calls = []  # noqa: RUF012 (the command line builds the hook)

    def after_train_iter(self, trainer):
        self.calls.append((trainer.iter, trainer.optimizer.param_groups[0]["lr"], trainer.data_batch[0].sum().item()))
        trainer.data_batch[0].zero_()


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(Watch, "calls", [])
    return Watch.calls


def job(watched=True, **train):
    train["hooks"] = [*train.get("hooks", []), *[f"{__name__}.Watch"] * watched]
    return write_config("job.json", config("runs/a", **train))


def report_of(text):
    return dict(re.findall(r"^  (\w+(?: \w+)?)  +(.*)$", text, re.MULTILINE))


def test_a_dry_run_tries_the_real_schedule_reports_and_leaves_nothing(calls):
    optimizer = {"type": "AdamW", "lr": 0.01, "options": {"cumulative_iters": 2}}
    scheduler = {"type": "WarmupStableDecay", "warmup": 400}
    text = cli(
        "train",
        job(max_epochs=None, max_updates=20000, optimizer=optimizer, lr_scheduler=scheduler, **OUTSIDE),
        "--dry-run",
    )
    assert "The dry run passed: 10 iterations, a save, a resume and 2 more." in text
    assert [call[:2] for call in calls] == [(at, pytest.approx(0.01 * (at // 2) / 400)) for at in range(12)]
    report = report_of(text)
    assert report["parameters"] == "83, of which 83 are trained"
    assert report["memory"] == "weights 332 bytes, gradients 332 bytes, optimizer 688 bytes"
    assert report["whole run"].endswith("iterations 40,000, updates 20,000, evaluations 10, saves 10")
    assert ("accuracy=" in report["evaluation"], report["not tried"]) == (True, "MLflowHook, WandbHook")
    assert [path.name for path in Path().iterdir()] == ["job.json"]


class Judged(Net):
    """Has one kind of loss or another, and a layer that it never calls."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.spare = kind, torch.nn.Linear(1, 1, bias=False)

    def forward(self, x, y):
        hidden = self.body(x if len(x) > 1 else torch.cat([x, -x]))[: len(x)]
        logits = self.head(hidden + torch.randn_like(hidden) * (self.kind == "noisy"))
        if self.kind == "contrastive":
            return {"loss": cross_entropy(hidden @ hidden.T, torch.arange(len(x))), "logits": logits}
        is_scored = x[:, :3] > x[:, :3].min(1, keepdim=True).values + x[:, 3:].abs()
        is_scored[:, 0] = True
        over_tokens = (logits.square() * is_scored).sum() / is_scored.sum()
        weight = {"loss_weight": is_scored.sum()} if self.kind == "weighed" else {}
        return {"loss": cross_entropy(logits, y) if self.kind == "plain" else over_tokens, "logits": logits, **weight}


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [
        ("plain", "the update of 2 and 6 samples is that of one batch"),
        ("weighed", "the update of 2 and 6 samples is that of one batch"),
        ("contrastive", "the update of 2 and 6 samples is off by"),
        ("over tokens", "the update of 2 and 6 samples is off by"),
        ("noisy", "not measured: the step draws random numbers"),
    ],
)
def test_a_dry_run_finds_a_loss_that_depends_on_how_the_samples_are_split(kind, verdict):
    optimizer = {"type": "SGD", "lr": 0.01, "options": {"cumulative_iters": 2}}
    file = job(False, optimizer=optimizer, dataloader={"batch_size_per_gpu": 8})
    text = cli("train", file, "--dry-run", f"--set=model={{type: {__name__}.Judged, kind: {kind}}}")
    report = report_of(text)
    assert report["split batch"].startswith(verdict)
    assert ("This run splits them" in text) == ("off by" in verdict)
    assert ("they are the same" in report["scores"]) == ("one batch" in verdict)
    assert "spare.weight" in report["no gradient"] and "body" not in report["no gradient"]


def dry_run_on_ranks(file):
    return cli("train", file, "--dry-run")


@pytest.mark.parametrize(
    "settings",
    [{"parallel": "ddp"}, {"parallel": "fsdp", "dataloader": {"global_batch_size": 8, "batch_size_per_gpu": 4}}],
)
def test_so_it_does_on_several_ranks(ranks, settings):
    report = report_of(ranks(2, dry_run_on_ranks, job(False, **settings).absolute())[0])
    assert report["split batch"] == "the update of 1 and 3 samples is that of one batch"
    assert (report["scores"], report.get("no gradient")) == ("in batches of 4 and 2, they are the same", None)


def test_a_dry_run_shows_the_rate_over_the_whole_run():
    scheduler = {"type": "WarmupStableDecay", "warmup": 100, "shape": "linear"}
    report = report_of(cli("train", job(False, max_epochs=None, max_updates=1001, lr_scheduler=scheduler), "--dry-run"))
    rates = " ".join(f"{0.01 * min(at / 100, (1001 - at) / 901):.2g}" for at in range(0, 1001, 100))
    assert report["learning rate"] == f"{rates}, over 1,001 updates; the peak is 0.01 in update 101"


def test_a_dry_run_leaves_a_run_in_the_folder_alone_and_can_start_from_it(calls):
    make("runs/a", max_epochs=1).train()
    before = {path: path.read_bytes() for path in Path("runs/a").iterdir() if path.is_file()}
    report = report_of(cli("train", job(resume=True), "--dry-run", "--checkpoint", "runs/a"))
    assert (calls[0][0], "iterations 20," in report["whole run"]) == (10, True)
    assert "needs --resume or --fresh" in cli("train", job(), "--dry-run")
    assert {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["train.max_iters=1", "train.checkpoint=false"], "iterations 1, updates 1, evaluations 1, saves 0"),
        (["dataset.val=null", "evaluation.metrics=[]"], "iterations 30, updates 30, evaluations 0, saves 3"),
        (["dataset.train.type=jobs.Stream"], "unknown: the data has no length, and the run counts epochs"),
    ],
)
def test_a_dry_run_of_an_unusual_job(settings, expected):
    text = cli("train", job(), "--dry-run", *(f"--set={each}" for each in settings))
    assert report_of(text)["whole run"].endswith(expected)


def test_a_dry_run_finds_what_would_fail_at_the_first_evaluation_or_for_an_extra(monkeypatch):
    with pytest.raises(ConfigError, match="nothing produces the metric 'acuracy'"):
        cli("train", job(checkpoint={"best": {"metric_key": "acuracy", "rule": "max"}}), "--dry-run")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(EngineError, match=r"\[wandb\]"):
        cli("train", job(hooks=["WandbHook"]), "--dry-run")
    assert [path.name for path in Path().iterdir()] == ["job.json"]


@pytest.mark.parametrize(("data", "iterations"), [(Points, 300), (Stream, 60)])
def test_overfit_trains_on_so_many_batches_and_saves_nothing(calls, data, iterations, caplog):
    stop = {"type": "EarlyStopHook", "patience": 1, "min_delta": 10}
    file = job(max_epochs=30, **OUTSIDE | {"hooks": [*OUTSIDE["hooks"], stop]})
    text = cli("train", file, "--overfit", 2, f"--set=dataset.train.type=jobs.{data.__name__}")
    sums = [call[2] for call in calls]
    assert sums == sums[:2] * (iterations // 2) and len({0, *sums}) == 3
    first, last = map(float, re.search(r"on 2 batches, and the loss went from (\S+) to (\S+)\. Nothing", text).groups())
    assert last < first / 3
    assert ("Saved" in caplog.text, [path.name for path in Path().iterdir()]) == (False, ["job.json"])


def test_overfit_leaves_nothing_after_sigterm():
    done = engine("train", job(False, hooks=[{"type": "jobs.Probe", "at": 3, "how": "SIGTERM"}]), "--overfit", 1)
    assert (done.returncode, [path.name for path in Path().iterdir()]) == (143, ["job.json"])


@pytest.mark.long
def test_check_resume_fits_a_long_schedule_by_updates_into_its_trials():
    file = job(False, max_epochs=None, max_updates=20000, lr_scheduler={"type": "WarmupStableDecay", "warmup": 400})
    assert (done := engine("check-resume", file)).returncode == 0, done.stdout + done.stderr


def spans_in(file):
    names = [event.get("name", "") for event in json.loads(Path(file).read_text())["traceEvents"]]
    return [int(name.split()[1]) for name in names if name.startswith("iteration ")], names.count(
        "Optimizer.step#AdamW.step"
    )


def test_the_profiler_traces_the_chosen_iterations_and_changes_nothing(caplog):
    (plain := make("plain")).train()
    (traced := make("run", hooks=[{"type": "ProfilerHook", "iters": [9, 11]}])).train()
    assert_same(state_of(traced), state_of(plain))
    assert spans_in("run/profile/iters_9-11_rank0.pt.trace.json") == ([9, 10, 11], 3)
    assert "Self CPU" in caplog.text and saved("run") == saved("plain")


def test_a_stop_among_them_leaves_a_trace_for_each_part():
    with pytest.raises(SystemExit):
        make("run", ProfilerHook((3, 6)), Probe(4, "SIGTERM")).train()
    assert not torch.autograd._profiler_enabled()
    make("run", ProfilerHook((3, 6))).train(resume=True)
    assert [spans_in(file)[0] for file in sorted(Path("run/profile").iterdir())] == [[3, 4], [5, 6]]


def test_iterations_that_cannot_be_traced_are_named(caplog):
    with pytest.raises(ConfigError, match="the first and the last iteration"):
        ProfilerHook((5, 2))
    make("run", ProfilerHook((50, 60))).train()
    assert "ProfilerHook starts at iteration 50, and the run has 30" in caplog.text


def test_a_dry_run_scores_the_same_samples_at_both_batch_sizes():
    report = report_of(cli("train", job(watched=False, dataloader={"batch_size_per_gpu": 1}), "--dry-run"))
    assert report["scores"] == "in batches of 1 and 2, they are the same"


class OwnWandbHook(Watch):
    pass


def test_a_trial_runs_a_hook_of_the_users_whatever_its_name(calls):
    report = report_of(cli("train", job(False, hooks=[f"{__name__}.OwnWandbHook"]), "--dry-run"))
    assert calls and "not tried" not in report


def test_a_dry_run_tells_of_a_taken_folder_whose_checkpoints_are_in_a_save_dir():
    settings = {"max_epochs": 1, "checkpoint": {"period": {"save_dir": "elsewhere"}}}
    make("runs/a", **settings).train()
    assert "runs/a" in cli("train", job(False, **settings), "--dry-run")


def test_repeated_batches_keep_their_sizes():
    feed = make("run", dataloader={"batch_size_per_gpu": 30})._engine_core.state.feeds.train
    repeating = RepeatingFeed(feed, 2, None)
    assert [repeating.latest_samples for _ in repeating.train(0, None, None)] == [30, 10]
