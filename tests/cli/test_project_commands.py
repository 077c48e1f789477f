"""init, predict, plot, list and schema."""

import copy
import dataclasses
import errno
import json
import os
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from jobs import ROOT, Crash, Net, Points, Probe, assert_same, cli, config, contents, make, rows, write_config
from torch import nn

from engine import ConfigError, EngineError, EpochBasedTrainer
from engine.cli.curves import read_curves
from engine.cli.figure import draw
from engine.config.reader import read_file


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    """One for all tests, as its classes can be registered only once in a process."""
    folder = tmp_path_factory.mktemp("starter") / "new project"
    assert f"cd '{folder}'" in cli("init", folder)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that crashed in its second epoch and was resumed."""
    folder = tmp_path_factory.mktemp("runs") / "a $1_{ [b] $"
    settings = {"checkpoint": {"best": {"metric_key": "val_loss"}}, "logging": {"interval": 5}, "resume": True}
    with pytest.raises(Crash):
        make(folder, Probe(17), **settings).train()
    make(folder, **settings).train()
    return folder


# init


@pytest.mark.long
def test_the_starter_learns_and_resumes_to_the_same_bits(starter):
    cli("train", starter / "config.yaml", "--work-dir", starter / "runs/first")
    assert rows(starter / "runs/first")[-1]["accuracy"] > 0.95
    with pytest.raises(Crash):
        EpochBasedTrainer(cfg_file=starter / "config.yaml", callbacks=[Probe(333)]).train()
    EpochBasedTrainer(cfg_file=starter / "config.yaml", callbacks=[probe := Probe()]).train()
    assert probe.started_at == 300
    assert_same(contents("runs/first"), contents(starter / "runs/first"))
    assert Path("runs/first/train.log").read_text().count("The accuracy has reached") == 1


def test_init_writes_nothing_if_one_of_its_files_exists(tmp_path):
    Path("hook.py").write_text("mine")
    with pytest.raises(EngineError, match=r"already has hook\.py"):
        cli("init", ".")
    with pytest.raises(EngineError, match="it is a file"):
        cli("init", "hook.py")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"hook.py": "mine"}


# predict


def logits_of(run, points):
    model = Net().eval()
    model.load_state_dict(torch.load(run / "epoch_2.pth"))
    with torch.no_grad():
        return model(points.x, points.y)["logits"]


def predict(run, out, *arguments, **datasets):
    content = config("unused")
    content["dataset"] |= datasets
    content["evaluation"]["dataloader"] = {"shuffle": True, "drop_last": True, "workers_per_gpu": 2}
    return cli("predict", write_config("job.json", content), "--checkpoint", run / "epoch_2", "--out", out, *arguments)


def test_predict_writes_each_sample_in_order_whatever_the_loader_settings(run):
    assert "10 samples of dataset.val" in predict(run, "out/val.jsonl")
    lines = [json.loads(line) for line in Path("out/val.jsonl").read_text().splitlines()]
    assert [(line["index"], list(line)) for line in lines] == [(index, ["index", "logits"]) for index in range(10)]
    torch.testing.assert_close(torch.tensor([line["logits"] for line in lines]), logits_of(run, Points(10, seed=1)))
    assert not Path("unused").exists()


@pytest.mark.parametrize(
    ("arguments", "datasets"),
    [
        ([], {"test": {"type": "jobs.Points", "size": 9}}),
        ([], {"test": {"type": "jobs.SeekingStream", "size": 9, "augment": False}}),
        (["--split", "val/b"], {"val": {"a": {"type": "jobs.Points"}, "b": {"type": "jobs.Points", "size": 9}}}),
    ],
)
def test_predict_takes_the_test_set_or_the_named_one(run, arguments, datasets):
    predict(run, "out.pt", *arguments, **datasets)
    torch.testing.assert_close(torch.load("out.pt", weights_only=True), {"logits": logits_of(run, Points(9))})


class Ragged(Net):
    def forward(self, x, y):
        return x[:, : len(x)], {"names": [f"class {label}" for label in y], "nan": x[:, 0].numpy() * float("nan")}


class LossOnly(Net):
    def forward(self, x, y):
        return super().forward(x, y)["loss"]


class Failing(Net):
    def forward(self, x, y):
        if len(x) < 4:
            raise Crash
        return nn.functional.relu(x)


def test_predict_keeps_nested_ragged_and_text_outputs(run):
    points, model = Points(10, seed=1), ["--set", f"model.type={__name__}.Ragged"]
    predict(run, "out.pt", *model)
    saved = torch.load("out.pt", weights_only=True)
    assert_same(saved["output.0"], [*points.x[:8], *points.x[8:, :2]])
    assert saved["output.1.names"] == [f"class {label}" for label in points.y]
    predict(run, "out.jsonl", *model)
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["output.1.nan"] == "nan"


@dataclasses.dataclass
class Choice:
    index: torch.Tensor


class Choosing(Net):
    def forward(self, x, y):
        return Choice(y + 100)


def test_predict_takes_a_dataclass_and_an_output_named_index_leaves_the_samples_number(run):
    predict(run, "out.jsonl", "--set", f"model.type={__name__}.Choosing")
    lines = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert lines == [{"index": index, "output.index": int(y) + 100} for index, y in enumerate(Points(10, seed=1).y)]


def test_predict_on_a_full_disk_says_so_and_leaves_no_file(run, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(EngineError, match=r"Can't write out\.jsonl: No space"):
        predict(run, "out.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["job.json"]


def test_predict_replaces_a_file_only_when_asked_and_only_with_a_whole_one(run, tmp_path):
    Path("out.jsonl").write_text("mine")
    with pytest.raises(EngineError, match="--force"):
        predict(run, "out.jsonl")
    with pytest.raises(Crash):
        predict(run, "out.jsonl", "--force", "--set", f"model.type={__name__}.Failing")
    assert Path("out.jsonl").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.json", "out.jsonl"]
    predict(run, "out.jsonl", "--force")
    assert len(Path("out.jsonl").read_text().splitlines()) == 10


@pytest.mark.parametrize(
    ("out", "arguments", "message"),
    [
        ("out.txt", [], r"must end in \.jsonl or \.pt"),
        ("out.pt", ["--split", "tset"], "no dataset 'tset'. Choose with --split from: train, val"),
        ("out.pt", ["--set", f"model.type={__name__}.LossOnly"], "Return the predictions too"),
        ("job.json/out.pt", [], "Can't write job.json/out.pt"),
    ],
)
def test_predict_refuses_bad_input(run, out, arguments, message):
    with pytest.raises(EngineError, match=message):
        predict(run, out, *arguments)
    assert not Path(out).exists()


# plot


def lines_of(figure):
    found = {}
    for axes in figure.axes:
        for line in axes.lines:
            found.setdefault((axes.get_title(), line.get_label()), []).append(line.get_xydata().tolist())
    return found


def test_the_plot_has_each_curve_the_best_checkpoint_and_the_resume(run):
    make("other", max_epochs=1).train()
    figure = draw([read_curves(str(run)), read_curves("other")], [])
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy", "learning rate"]
    lines = lines_of(figure)
    for title, key in [("loss", "loss"), ("loss", "val_loss"), ("accuracy", "accuracy"), ("learning rate", "lr")]:
        logged = [[[row["iter"], row[key]] for row in rows(each) if key in row] for each in (run, "other")]
        assert lines[title, key] == logged
    assert lines["loss", "best"] == [[min(lines["loss", "val_loss"][0], key=lambda point: point[1])]]
    assert [line[0][0] for line in lines["accuracy", "resume"]] == [10]


def test_plot_draws_a_time_when_asked(run):
    lines = lines_of(draw([read_curves(str(run))], ["iter_time"]))
    written = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged = [[row["iter"], row["iter_time"]] for row in written if row["mode"] == "train"]
    assert lines["iter_time", "iter_time"][0] == logged


def test_plot_copes_with_a_cut_last_line_and_values_that_are_no_numbers(run):
    shutil.copytree(run, folder := Path(run.name), symlinks=True)
    with open(folder / "metrics.jsonl", "ab") as file:
        file.write(b'{"mode": "train", "iter": 35, "loss": "nan", "note": "text", "each": [1]}\n{"mode": "tr\xc3')
    assert list(read_curves(str(folder)).points["train", "loss"]) == [5, 10, 15, 20, 25, 30, 35]
    cli("plot", folder, "--out", "curves.png", "--key", "loss")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_plot_says_what_is_wrong(run, monkeypatch):
    Path("begun").mkdir()
    Path("begun/metrics.jsonl").write_text('{"mode"')
    for arguments, message in [
        (["."], r"has no metrics\.jsonl"),
        (["begun"], "has no metrics yet"),
        ([run, "nowhere"], "no folder nowhere"),
        ([run, "--out", "model.pth"], r"must end in one of \.png"),
        ([run, "--key", "acuracy"], "Did you mean 'accuracy'"),
    ]:
        with pytest.raises(EngineError, match=message):
            cli("plot", *arguments)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(EngineError, match=r"pip install '\.\[plot\]'"):
        cli("plot", run)
    assert not Path("curves.png").exists()


# list and schema


def test_list_shows_the_arguments_that_a_config_can_give(starter):
    listed = json.loads(cli("list", "--json", "--config", starter / "config.yaml"))
    assert listed["datasets"]["Spirals"]["arguments"]["size"] == {"required": True, "type": "int"}
    assert listed["optimizers"]["AdamW"]["arguments"]["betas"]["default"] == [0.9, 0.999]
    assert "params" not in listed["optimizers"]["AdamW"]["arguments"]
    text = cli("list", "lr_schedulers")
    assert "  StepLR(step_size, gamma=0.1, last_epoch=-1)\n" in text
    assert "AdamW" not in text
    with pytest.raises(EngineError, match="Did you mean 'hooks'"):
        cli("list", "hook")


@pytest.fixture(scope="module")
def schema():
    return jsonschema.Draft7Validator(json.loads(cli("schema")))


def changed(path, value):
    node = content = copy.deepcopy(config("run"))
    *parents, last = path.split(".")
    for key in parents:
        node = node.setdefault(key, {})
    node[last] = value
    return content


def test_the_schema_is_valid_and_passes_the_shipped_configs(schema, starter):
    jsonschema.Draft7Validator.check_schema(schema.schema)
    files = [starter / "config.yaml", *(ROOT / "configs").rglob("*.yaml")]
    assert len(files) > 1
    for file in files:
        schema.validate(read_file(file))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("train.max_epochs", "${env:EPOCHS}"),
        ("train.dataloader", None),
        ("train.checkpoint", False),
        ("train.parallel", "ddp"),
        ("train.optimizer", "SGD"),
        ("train.optimizer.betas", [0.9, 0.95]),
        ("train.optimizer.options", {"cumulative_iters": 2, "grad_clip": {"max_norm": 1}}),
        ("train.lr_scheduler", {"type": "StepLR", "step_size": 2, "options": {"lr_strategy": "by_step"}}),
        ("train.hooks", [{"type": "GradientAccumulationHook", "scheduling": {"2": 2}, "priority": "HIGH"}, "EMAHook"]),
        ("evaluation.metrics", "accuracy"),
        ("my_own_key", {"any": "thing"}),
    ],
)
def test_the_schema_passes_what_the_trainer_takes(schema, path, value, monkeypatch):
    monkeypatch.setenv("EPOCHS", "2")
    EpochBasedTrainer(cfg=changed(path, value), device="cpu")
    assert schema.is_valid(changed(path, value))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("train.max_epoch", 3),
        ("train.max_epochs", 0),
        ("train.precision", "fp8"),
        ("train.dataloader.batch_size", 3),
        ("train.optimizer.weight_deacy", 0.1),
        ("train.optimizer.lr", "fast"),
        ("train.optimizer.options", {"grad_clip": {"max_nrom": 1}}),
        ("train.lr_scheduler", {"type": "StepLR", "step_size": 1, "gama": 0.5}),
        ("train.checkpoint.best", {"metric": "accuracy"}),
        ("train.hooks", [{"type": "EarlyStopHook", "patince": 3}]),
        ("train.hooks", [{"type": "EMAHook", "priority": "SOON"}]),
        ("evaluation.period", {"eval_strategy": "by_day"}),
    ],
)
def test_the_schema_fails_what_the_trainer_refuses(schema, path, value):
    with pytest.raises(ConfigError):
        EpochBasedTrainer(cfg=changed(path, value), device="cpu")
    assert not schema.is_valid(changed(path, value))


def test_with_a_config_the_schema_knows_the_users_own_components(starter):
    own = jsonschema.Draft7Validator(json.loads(cli("schema", "--config", starter / "config.yaml")))
    own.validate(read_file(starter / "config.yaml"))
    own.validate({"model": {"type": "my.package.Net", "any": 1}})
    assert not own.is_valid({"model": {"type": "SpiralNet", "widht": 1}})
    assert not own.is_valid({"model": {"type": "SprialNet"}})
