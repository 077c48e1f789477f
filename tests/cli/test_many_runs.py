"""compare, and evaluate --split."""

import json
import shutil
from pathlib import Path

import pytest
from jobs import Crash, Points, Probe, cli, config, make, rows, write_config

from engine import EngineError


def evaluations(folder, key):
    return [row[key] for row in rows(folder) if row["mode"] == "val"]


@pytest.fixture
def runs():
    make("a", optimizer={"type": "AdamW", "lr": 0.5}, checkpoint={"best": {"metric_key": "val_loss"}}).train()
    make("b [x]", optimizer={"type": "AdamW", "lr": 0.01000001, "betas": [0.8, 0.9]}, max_epochs=2).train()
    return ["a", "b [x]"]


def test_compare_gives_the_settings_that_differ_and_the_best_and_last_metrics(runs):
    report = json.loads(cli("compare", *runs, "--json"))
    differing = ["train.max_epochs", "train.optimizer.lr", "train.checkpoint.best.metric_key", "train.optimizer.betas"]
    assert report["settings"] == differing
    assert [run["settings"].get("train.optimizer.betas") for run in report["runs"]] == [None, [0.8, 0.9]]
    for run, name in zip(report["runs"], runs, strict=True):
        losses, shares = evaluations(name, "val_loss"), evaluations(name, "accuracy")
        assert (run["run"], run["iter"]) == (name, 10 * len(losses))
        assert (run["best"]["val_loss"], run["best"]["accuracy"]) == (min(losses), max(shares))
        assert (run["last"]["val_loss"], run["best_iter"]["val_loss"]) == (
            losses[-1],
            10 + 10 * losses.index(min(losses)),
        )
    assert [str(run["best_checkpoint"])[:6] for run in report["runs"]] == ["a/best", "None"]


def test_its_table_has_a_line_for_each_run(runs):
    head, *lines = cli("compare", *runs).splitlines()
    column = slice(head.index("train.optimizer.lr"), head.index("train.checkpoint"))
    assert [(line[:5].strip(), line[column].strip()) for line in lines] == [("a", "0.5"), ("b [x]", "0.01000001")]
    assert lines[0][head.index("best val_loss") :].startswith(f"{min(evaluations('a', 'val_loss')):.6g} ")


def test_it_takes_runs_that_failed_early_or_never_evaluate_and_a_config_of_the_users_own():
    with pytest.raises(Crash):
        make("failed", Probe(1)).train()
    Path("own").mkdir()
    Path("own/config.yaml").write_text("train: {max_epochs: 99}")
    make("own", max_epochs=1, options={"evaluation.period": False}).train()
    failed, own = json.loads(cli("compare", "failed", "own", "--json"))["runs"]
    assert (failed["last"], failed["iter"], own["settings"]["train.max_epochs"]) == ({}, 0, 1)
    result = make("quiet", logging=False).train()
    assert json.loads(cli("compare", "quiet", "--json"))["runs"][0]["last"].items() >= result.metrics.items()
    assert own["last"] == {"loss": rows("own")[-1]["loss"]}


def test_it_names_a_folder_that_is_no_run(runs):
    Path("empty").mkdir()
    shutil.rmtree("a")
    for name, message in (("empty", "Name the work_dir of a run"), ("a", "There is no folder a")):
        with pytest.raises(EngineError, match=message):
            cli("compare", runs[1], name)


def test_evaluate_scores_all_of_the_split_that_is_named():
    content = config("run")
    content["dataset"]["test"] = {"type": "jobs.Points", "size": 13, "seed": 2}
    content["dataset"]["val"] = {"near": content["dataset"]["val"], "far": {"type": "jobs.Points", "seed": 3}}
    content["evaluation"]["val_iters_per_epoch"] = 1
    cli("train", file := write_config("job.json", content))

    def scores(*split):
        return json.loads(cli("evaluate", file, "--checkpoint", "run", "--json", *split))

    assert scores("--split", "test") == make("other", arguments={"eval_dataset": Points(13, seed=2)}).evaluate("run")
    assert (
        scores("--split", "val/far")["val_loss"] == scores()["far/val_loss"] == scores("--split", "val")["far/val_loss"]
    )
    with pytest.raises(
        EngineError, match=r"no dataset 'tst'.* Choose with --split from: train, val/near, val/far, test"
    ):
        scores("--split", "tst")
    with pytest.raises(EngineError, match=r"dataset\.test: Points has no argument 'sise'"):
        scores("--split", "test", "--set=dataset.test.sise=3")
