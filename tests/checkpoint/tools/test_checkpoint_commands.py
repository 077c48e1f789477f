"""ls, inspect, verify, diff, convert and export."""

import json
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from jobs import TESTS, Net, Points, Probe, assert_same, flip_byte, make, manifest, state_of
from processes import engine
from safetensors.torch import load_file, load_model
from torch import nn
from typer.testing import CliRunner

from engine import CheckpointManager, CheckpointProcessor, Snapshot
from engine.checkpoint.format.encoding import TAG
from engine.checkpoint.format.manifest import Manifest
from engine.checkpoint.history import commit
from engine.checkpoint.processor import record_files
from engine.cli import app
from engine.errors import EngineError
from engine.hooks import EMAHook

DATA = TESTS / "data" / "foreign"
LIGHTNING = DATA / "lightning" / "epoch=0-step=12.ckpt"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def text(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def report(*arguments):
    return json.loads(text(*arguments, "--json"))


def refused(cause, *arguments):
    with pytest.raises(EngineError, match=cause):
        invoke(*arguments)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def weights(path):
    return torch.load(path, weights_only=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    period = {"max_checkpoint_num": 2, "keep_every": 2}
    best = {"metric_key": "val_loss", "save_dir": "top", "save_trainer_state": False}
    trainer = make(folder, max_epochs=5, checkpoint={"period": period, "best": best})
    trainer.train()
    trainer.save_checkpoint("[b]final")
    return folder


@pytest.fixture
def run(finished):
    return Path(shutil.copytree(finished, "run", symlinks=True))


@pytest.fixture
def bucket(tmp_path):
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


def test_ls_gives_position_metrics_size_and_why_each_is_kept(run):
    rows = {row["name"]: row for row in report("ls", run)["checkpoints"]}
    (best,) = (f"top/{path.stem}" for path in run.glob("top/*.pth"))
    assert {name: row["kept"] for name, row in rows.items()} == {
        "epoch_2": "for good (keep_every)",
        "epoch_4": "for good (keep_every)",
        "epoch_5": "recent 1 of 2",
        best: "best 1 of 1 by min val_loss",
        "[b]final": "named",
    }
    row = rows["epoch_4"]
    assert (row["epoch"], row["iter"], row["metrics"]) == (4, 40, manifest(run / "epoch_4")["metrics"])
    assert row["size"] == sum(path.stat().st_size for path in run.glob("epoch_4*.pth"))
    shown = text("ls", run)
    assert f"{best} (best)" in shown and "[b]final (latest)" in shown and "weights only" in shown
    (run / "epoch_2.manifest.json").write_text("{")
    assert "epoch_2.manifest.json is damaged" in text("ls", run)
    refused("not a run's folder", "ls", "nowhere")


def test_inspect_says_what_is_inside_without_reading_the_values(run):
    found = report("inspect", run / "epoch_4.pth")
    assert {key: each["shape"] for key, each in found["tensors"].items()} == {
        key: list(value.shape) for key, value in Net().state_dict().items()
    }
    assert found["counters"] == {"epoch": 4, "iter": 40, "inner_iter": 0, "updates": 40}
    assert found["optimizers"] == {"default": {"type": "AdamW", "lr": [0.01]}}
    assert "head.weight" in text("inspect", run / "best")
    torch.save({"odd\x1b[2J": torch.zeros(10_000)}, "big.pth")
    flip_byte("big.pth")
    assert "odd\\x1b[2J  float32  [10000]" in text("inspect", "big.pth")
    found = report("inspect", LIGHTNING)
    assert (found["format"], found["counters"]["iter"]) == ("Lightning 2.6.6", 12)
    assert "engine convert" in text("inspect", DATA / "modelscope_single" / "epoch_1.pth")


@pytest.mark.parametrize(
    ("damage", "name", "cause"),
    [
        (flip_byte, "epoch_4_trainer_state.pth", "checksum mismatch"),
        (os.remove, "epoch_4.pth", "is missing"),
        (flip_byte, "epoch_4.manifest.json", "is damaged"),
        (os.remove, "epoch_4.manifest.json", "has lost its manifest"),
    ],
)
def test_verify_fails_on_damage_and_names_it(run, damage, name, cause):
    assert [each["ok"] for each in report("verify", run)["checkpoints"]] == [True] * 5
    damage(run / name)
    result = invoke("verify", run, "--json")
    (bad,) = (each for each in json.loads(result.stdout)["checkpoints"] if not each["ok"])
    assert result.exit_code == 1 and "epoch_4" in bad["checkpoint"] and cause in bad["problems"][0]
    assert text("verify", run / "epoch_5").split() == ["ok", "run/epoch_5"]


def test_verify_checks_a_file_without_a_manifest_by_its_own_checksums():
    torch.save({"weight": torch.zeros(10_000)}, "bare.pth")
    assert "without a manifest" in text("verify", "bare.pth")
    flip_byte("bare.pth")
    result = invoke("verify", "bare.pth")
    assert result.exit_code == 1 and "checksum mismatch" in result.stdout


def test_verify_of_a_folder_without_checkpoints_fails_with_one_line():
    os.mkdir("empty")
    result = engine("verify", "empty")
    assert (result.returncode, result.stderr) == (1, "Error: empty has no checkpoints.\n")


def test_diff_lists_the_tensors_settings_and_counters_that_differ(run):
    assert report("diff", run / "epoch_4", run / "epoch_4.pth")["same"]
    make("other", max_epochs=1, options={"train.optimizer.lr": 0.02}).train()
    found = report("diff", run / "epoch_4", "other")
    a, b = weights(run / "epoch_4.pth"), weights("other/epoch_1.pth")
    assert found["counters"]["iter"] == {"a": 40, "b": 10}
    assert found["settings"]["train.optimizer.lr"] == {"a": 0.01, "b": 0.02}
    assert {key: each["max_abs_diff"] for key, each in found["tensors"].items()} == pytest.approx(
        {key: (a[key] - b[key]).abs().max().item() for key in a}
    )
    assert "optimizers.default.state.head.bias.exp_avg" in found["state"]
    assert "0.01 -> 0.02" in text("diff", run / "epoch_4", "other")


def test_diff_compares_bits_and_shapes():
    nan = torch.tensor([float("nan"), 1.0])
    torch.save({"same": nan, "wider": torch.ones(2), "gone": nan, "moved": nan}, "a.pth")
    torch.save({"same": nan, "wider": torch.ones(3), "moved": torch.tensor([0.0, 1.0])}, "b.pth")
    assert report("diff", "a.pth", "b.pth")["tensors"] == {
        "wider": {"a": "float32[2]", "b": "float32[3]"},
        "gone": {"only_in": "a", "a": "float32[2]"},
        "moved": {"max_abs_diff": None},
    }


@pytest.mark.long_but_first
@pytest.mark.parametrize("name", json.loads((DATA / "expected.json").read_text()))
def test_convert_commits_files_that_plain_torch_opens_and_that_hold_the_same(name):
    written = report("convert", DATA / name, "out/start")
    assert written["resumable"] == (not name.startswith("hf"))
    assert manifest("out/start")["format"] == 1 and report("verify", "out")["ok"]
    assert "net.4.bias" in weights("out/start.pth")
    assert not written["resumable"] or weights("out/start_trainer_state.pth")["optimizers"]
    found = report("diff", DATA / name, "out/start")
    assert found["same"] or (not written["resumable"] and not found["tensors"]), found


def test_a_converted_checkpoint_of_ours_resumes_exactly(run):
    text("convert", run / "epoch_2", "copies/")
    trainer = make("next", probe := Probe(), max_epochs=5)
    trainer.train("copies/epoch_2")
    assert probe.started_at == 20
    assert_same(trainer.model.state_dict(), weights(run / "epoch_5.pth"))


def test_convert_and_export_never_change_an_input_nor_replace_an_output_unasked(run):
    shutil.copytree(DATA / "modelscope", "theirs")
    shutil.copy(DATA / "hf" / "model.safetensors", "hf.safetensors")
    os.symlink("hf.safetensors", "link.safetensors")
    text("convert", LIGHTNING, "out/a")
    text("export", LIGHTNING, "out/a.safetensors")
    before = files(".")
    refused("is an input", "convert", "theirs/epoch_1.pth", "theirs", "--force")
    refused("is an input", "convert", run / "epoch_4", run / "epoch_4.pth", "--force")
    refused("is an input", "export", "hf.safetensors", "link.safetensors", "--force")
    refused("is an input", "export", run / "epoch_4", run / "epoch_4_trainer_state.pth", "--force")
    refused("names the checkpoint", "export", run / "epoch_4", run / "epoch_5", "--force")
    refused("exists.*--force", "convert", "hf.safetensors", "out/a")
    refused("exists.*--force", "export", "hf.safetensors", "out/a.safetensors")
    refused("Can't write", "export", "hf.safetensors", "hf.safetensors/a.safetensors")
    assert files(".") == before
    text("convert", "hf.safetensors", "out/a", "--force")
    text("export", "hf.safetensors", "out/a.safetensors", "--force")
    assert_same([weights("out/a.pth"), load_file("out/a.safetensors")], [load_file("hf.safetensors")] * 2)
    assert sorted(path.name for path in files("out")) == ["a.manifest.json", "a.pth", "a.safetensors"]


def test_export_averages_floats_and_takes_counts_from_the_last(run):
    text("export", run / "epoch_2", run / "epoch_4", run / "epoch_5", "mean.safetensors")
    states = [weights(run / f"epoch_{epoch}.pth") for epoch in (2, 4, 5)]
    for key, value in load_file("mean.safetensors").items():
        mean = (sum(state[key].double() for state in states) / 3).float()
        assert torch.equal(value, mean if value.is_floating_point() else torch.tensor(50)), key
    assert load_file("mean.safetensors").keys() == states[0].keys()
    refused("only one of them has", "export", run / "epoch_2", LIGHTNING, "mixed.safetensors")
    torch.save(Net(width=5).state_dict(), "narrow.pth")
    refused("differ in the shape of body.0.weight", "export", run / "epoch_2", "narrow.pth", "mixed.safetensors")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 4)
        self.output = nn.Linear(4, 3, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.output(x + self.embedding(y)), y)


def test_an_output_layer_tied_to_the_embedding_is_stored_once_and_loads_strictly():
    trained = make("run", max_epochs=2, options={"evaluation.metrics": []}, arguments={"model": Tied()})
    trained.train()
    saved = weights("run/epoch_2.pth")
    assert saved["output.weight"].data_ptr() == saved["embedding.weight"].data_ptr()
    assert report("export", "run", "tied.safetensors")["tied"] == {"output.weight": "embedding.weight"}
    assert list(load_file("tied.safetensors")) == ["embedding.weight"]
    trainer = make("next", options={"evaluation.metrics": []}, arguments={"model": (model := Tied())})
    assert trainer.evaluate("tied.safetensors", strict=True) == trained.evaluate()
    assert model.output.weight is model.embedding.weight
    load_model(theirs := Tied(), "tied.safetensors", strict=True)
    assert_same([model.state_dict(), theirs.state_dict()], [saved, saved])
    assert report("export", "run/epoch_1", "run/epoch_2", "mean.safetensors")["tensors"] == 1


def test_export_takes_the_moving_average_unless_told_raw():
    trainer = make("run", EMAHook(decay=0.9), max_epochs=1)
    trainer.train()
    text("export", "run", "average.safetensors")
    text("export", "run", "raw.safetensors", "--raw")
    assert_same(load_file("raw.safetensors"), state_of(trainer)["model"])
    assert torch.equal(
        load_file("average.safetensors")["head.bias"], trainer._engine_core.state.scored.averages["head.bias"]
    )
    refused("has no trainer state", "export", "average.safetensors", "again.safetensors", "--raw")


def test_export_of_trainable_only_says_what_it_lacks_and_takes_only_the_right_base():
    model = Net(norm=False)
    model.body.requires_grad_(False)
    torch.save(model.state_dict(), "base.pth")
    torch.save(Net(norm=False).state_dict(), "other.pth")
    make("run", max_epochs=1, checkpoint={"period": {"trainable_only": True}}, arguments={"model": model}).train()
    assert "lacks the 2 frozen tensors" in text("export", "run", "head.safetensors")
    assert sorted(load_file("head.safetensors")) == ["head.bias", "head.weight"]
    text("export", "run", "all.safetensors", "--base", "base.pth")
    assert_same(load_file("all.safetensors"), model.state_dict())
    refused("other.pth is not the base", "export", "run", "wrong.safetensors", "--base", "other.pth")
    refused("takes no --base", "export", "base.pth", "wrong.safetensors", "--base", "other.pth")


def test_a_sharded_checkpoint_opens_on_one_process():
    full = torch.arange(12.0).reshape(4, 3)
    os.mkdir("run")
    staged, written = commit.staging_prefix(Path("run"), "a"), []
    for rank in range(2):
        piece = {TAG: "shard", "shape": [4, 3], "offset": [2 * rank, 0], "data": full[2 * rank :][:2].clone()}
        snapshot = Snapshot({"weight": piece, "twin": piece})
        written += CheckpointProcessor().save_checkpoints(snapshot, f"{staged}_rank{rank}")
    fields = {"name": "a", "run_id": "r", "serial": 1, "time": "", "resumable": False, "policy": {"series": "s"}}
    commit.commit(Path("run"), Manifest(**fields, shards=2, files=record_files(staged, written)))
    assert report("inspect", "run")["tensors"]["twin"] == {"shape": [4, 3], "dtype": "float32", "tied_to": "weight"}
    text("export", "run", "whole.safetensors")
    text("convert", "run", "whole")
    assert_same(load_file("whole.safetensors"), {"weight": full})
    assert_same(weights("whole.pth"), {"weight": full, "twin": full})
    assert report("diff", "run", "whole")["same"]


def test_every_command_takes_a_url(run, bucket):
    fsspec.filesystem("memory").put(str(run), f"{bucket}/run", recursive=True)
    assert "epoch_4" in [row["name"] for row in report("ls", f"{bucket}/run")["checkpoints"]]
    assert report("inspect", f"{bucket}/run/epoch_4")["counters"]["iter"] == 40
    text("convert", f"{bucket}/run/epoch_2", f"{bucket}/copy/a")
    refused("exists", "convert", run / "epoch_4", f"{bucket}/copy/a")
    text("convert", run / "epoch_4", f"{bucket}/copy/a", "--force")
    assert report("diff", f"{bucket}/copy", run / "epoch_4")["same"]
    text("export", f"{bucket}/copy/a", f"{bucket}/model.safetensors")
    assert report("diff", f"{bucket}/model.safetensors", run / "epoch_4")["tensors"] == {}
    assert report("verify", f"{bucket}/run")["ok"]
    fsspec.filesystem("memory").pipe(f"{bucket}/run/epoch_4.pth", b"cut")
    assert invoke("verify", f"{bucket}/run").exit_code == 1


class OneFile(CheckpointProcessor):
    def save_checkpoints(self, snapshot, prefix):
        torch.save([snapshot.model, snapshot.trainer_state], f"{prefix}.all")
        return [f"{prefix}.all"]

    def load_checkpoints(self, prefix, load_all_state):
        return Snapshot(*weights(f"{prefix}.all"))


def test_a_custom_processors_checkpoint_asks_for_its_class():
    with CheckpointManager("run", processor=OneFile(), model=(model := Net())) as manager:
        manager.step(1)
    assert report("verify", "run")["ok"] and "pass --processor" in text("inspect", "run")
    refused("custom CheckpointProcessor.*--processor", "export", "run", "a.safetensors")
    refused("not a subclass", "export", "run", "a.safetensors", "--processor", f"jobs.{Points.__name__}")
    text("export", "run", "a.safetensors", "--processor", f"{__name__}.OneFile")
    assert_same(load_file("a.safetensors"), model.state_dict())


def test_export_without_its_output_does_not_take_the_last_input_for_it(run):
    shutil.copy(LIGHTNING, "last.ckpt")
    before = files(".")
    refused("last.ckpt, is the output", "export", LIGHTNING, "last.ckpt", "--force")
    refused("epoch_9, is the output", "export", run / "epoch_4", run / "epoch_9")
    assert files(".") == before
    assert report("export", LIGHTNING, "new/")["file"] == "new/model.safetensors"


def test_inspect_shows_an_optimizer_that_has_no_rate():
    optimizer = {"state": {}, "param_groups": [{"lr": None, "params": [0]}]}
    torch.save({"model": Net().state_dict(), "optimizer": optimizer}, "a.pt")
    assert report("inspect", "a.pt")["optimizers"]["optimizer"]["lr"] == [None]
    assert "lr None" in text("inspect", "a.pt")
