"""The files, the names of a checkpoint, and what becomes of a folder."""

import collections
import gc
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import Crash, Net, Probe, assert_same, contents, make, manifest, rows, saved, state_of
from safetensors.torch import load_file, save_file
from torch import nn

from engine import CheckpointError, CheckpointProcessor, ConfigError, EpochBasedTrainer, Hook, Snapshot
from engine.checkpoint.format import pth_writer
from engine.checkpoint.format.pth_reader import read_archive
from engine.checkpoint.tools.inspection import list_run
from engine.hooks import LoadCheckpointHook


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_files_open_with_plain_torch_and_are_valid_archives(tmp_path):
    trainer = make(tmp_path, max_epochs=1, checkpoint={"best": {"metric_key": "accuracy"}})
    result = trainer.train()
    Net().load_state_dict(torch.load(tmp_path / "epoch_1.pth", weights_only=True))
    assert_same(torch.load(tmp_path / "latest.pth"), trainer.model.state_dict())
    state = torch.load(tmp_path / "epoch_1_trainer_state.pth", weights_only=True)
    assert state["optimizers"]["default"]["state"].keys() == dict(trainer.model.named_parameters()).keys()
    assert state["ranks"][0]["rng"].keys() >= {"python", "numpy", "cpu", "cuda"}
    for record in manifest(tmp_path / "epoch_1")["files"]:
        data = (tmp_path / record["name"]).read_bytes()
        assert (record["size"], int(record["crc32"], 16)) == (len(data), zipfile.crc32(data))
        assert zipfile.ZipFile(tmp_path / record["name"]).testzip() is None
    assert os.path.samefile(result.best_checkpoint, result.last_checkpoint), "one point's files are written once"
    assert os.path.samefile(tmp_path / "best.pth", result.best_checkpoint)


@pytest.mark.parametrize("zip64", [False, True])
def test_the_archive_holds_any_tensor(tmp_path, monkeypatch, zip64):
    if zip64:
        monkeypatch.setattr(pth_writer, "_ZIP64_FROM", 100)
    big = torch.randn(6, 5, 4, 3)
    usual = {str(dtype): big.to(dtype) for dtype in pth_writer._STORAGES}
    usual |= {
        "view": big[2:4, ::2],
        "tied": usual["torch.float32"],
        "empty": torch.zeros(0, 3),
        "scalar": big[0, 0, 0, 1],
    }
    usual |= {
        "channels_last": big.to(memory_format=torch.channels_last),
        "one": big[:1, 0, 0, 0],
        "wide": big[:1].expand(3, -1, -1, -1),
    }
    for content in (usual, {**usual, "unusual": big.to(torch.uint16)}):
        pth_writer.write_archive(content, tmp_path / "a.pth")
        assert zipfile.ZipFile(tmp_path / "a.pth").testzip() is None
        for mmap in (False, True):
            loaded = torch.load(tmp_path / "a.pth", weights_only=True, mmap=mmap)
            assert_same(loaded, content)
            assert loaded["tied"].data_ptr() == loaded["torch.float32"].data_ptr()


class Keeper(Hook):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"kept": self.state}

    def load_state_dict(self, state):
        self.state = state["kept"]


def test_numpy_values_paths_and_containers_come_back_as_they_were(tmp_path):
    class NumpyMetric:
        def add(self, outputs, inputs):
            pass

        def evaluate(self):
            return {"score": np.float32(0.5), "by_class": np.arange(2)}

    state = [
        *(np.float64(1.5), np.float32(2), np.bool_(True), np.str_("a"), np.arange(6, dtype=np.uint16).reshape(2, 3).T),
        *(np.array([1, "a"], dtype=object), np.zeros(0), Path("a/b"), collections.deque([1, np.int8(2)], maxlen=3)),
        *(collections.defaultdict(list, a=[1]), collections.Counter("aab"), {(1, 2): {3}}, b"", b"\xff", range(1, 5)),
    ]
    schedule = {
        "type": "LambdaLR",
        "lr_lambda": lambda epoch: np.float64(0.5) ** epoch,
        "options": {"lr_strategy": "by_epoch"},
    }
    settings = {"options": {"evaluation.metrics": [NumpyMetric]}, "lr_scheduler": schedule}
    make(tmp_path, Keeper(state), max_epochs=1, **settings).train()
    torch.load(tmp_path / "epoch_1_trainer_state.pth", weights_only=True)
    result = make(tmp_path, keeper := Keeper(), probe := Probe(), resume=True, **settings).train()
    assert (repr(keeper.state), probe.started_at) == (repr(state), 10)
    assert (result.metrics["score"], result.metrics["by_class"]) == (0.5, [0, 1])


def test_state_that_cannot_be_saved_is_refused_before_the_first_batch(tmp_path):
    with pytest.raises(CheckpointError, match=r"hooks\.Keeper\.kept\[1\]: loading a function"):
        make(tmp_path, Keeper([1, lambda: 2]), probe := Probe()).train()
    assert not probe.iterations


def test_missing_hook_state_is_a_warning(tmp_path, caplog):
    make(tmp_path, max_epochs=1).train()
    make(tmp_path, Keeper(1), resume=True).train()
    assert "no state for the hook Keeper" in caplog.text
    assert "Keeper was added" in caplog.text


class SafetensorsProcessor(CheckpointProcessor):
    def save_checkpoints(self, snapshot, prefix):
        Path(f"{prefix}_model").mkdir()
        save_file(snapshot.model, f"{prefix}_model/weights.safetensors")
        if snapshot.trainer_state is None:
            return [f"{prefix}_model"]
        torch.save(snapshot.trainer_state, f"{prefix}.state")
        return [f"{prefix}_model", f"{prefix}.state"]

    def load_checkpoints(self, prefix, load_all_state):
        state = torch.load(f"{prefix}.state") if load_all_state else None
        return Snapshot(load_file(f"{prefix}_model/weights.safetensors"), state)


def test_a_users_processor_serves_saving_and_loading(tmp_path):
    unbroken = make(tmp_path / "a")
    expected = unbroken.train().metrics
    settings = {"period": {"max_checkpoint_num": 1}, "best": {"save_trainer_state": False}}
    first = make(tmp_path / "b", max_epochs=2, checkpoint=settings)
    first.set_processor(SafetensorsProcessor())
    first.train()
    settings["processor"] = {"type": SafetensorsProcessor}
    resumed = make(tmp_path / "b", probe := Probe(), checkpoint=settings)
    resumed.train(tmp_path / "b/epoch_2.state")
    assert probe.started_at == 20
    assert_same(state_of(resumed), state_of(unbroken))
    assert make(tmp_path / "c", checkpoint=settings).evaluate(tmp_path / "b") == expected
    assert sorted(path.name for path in (tmp_path / "b").glob("epoch*")) == [
        "epoch_3.manifest.json",
        "epoch_3.state",
        "epoch_3_model",
    ]
    with pytest.raises(CheckpointError, match="another CheckpointProcessor"):
        make(tmp_path / "c").evaluate(tmp_path / "b")


@pytest.mark.parametrize(
    "name",
    [
        "epoch_2",
        "epoch_2.pth",
        "epoch_2_trainer_state.pth",
        "epoch_2.manifest.json",
        "latest",
        "latest.pth",
        "",
        "best",
        "best.pth",
    ],
)
def test_each_name_of_a_checkpoint_works_after_the_folder_has_moved(tmp_path, name):
    make(tmp_path / "run", max_epochs=2, checkpoint={"best": {"save_dir": "bests"}}).train()
    folder = (tmp_path / "run").rename(tmp_path / "moved [1].v2")
    trainer = make(tmp_path / "other")
    meta = LoadCheckpointHook.load_checkpoint(f"{folder}/{name}", trainer)
    assert (meta["iter"], trainer.iter, trainer.epoch, len(trainer.optimizer.state)) == (20, 20, 2, 6)


def test_loading_by_hand_and_then_training_is_a_resume(tmp_path):
    unbroken = make(tmp_path / "a", checkpoint={"period": {"by_epoch": False, "interval": 7}})
    unbroken.train()
    trainer = make(tmp_path / "b", probe := Probe())
    LoadCheckpointHook.load_checkpoint(tmp_path / "a/iter_14", trainer)
    trainer.train()
    assert probe.started_at == 14
    assert_same(state_of(trainer), state_of(unbroken))


def test_a_run_starts_from_a_resume_else_load_from_else_scratch(tmp_path, caplog):
    torch.save(weights := Net().state_dict(), "base.pth")

    class Check(Hook):
        def before_run(self, trainer):
            self.has_base = torch.equal(trainer.model.head.weight, weights["head.weight"])

    for settings, has_base, line in [
        ({"work_dir": "a"}, False, "Starting from scratch"),
        ({"work_dir": "b", "load_from": "base.pth", "max_epochs": 1}, True, "Starting from the weights of base.pth"),
        ({"work_dir": "b", "load_from": "base.pth"}, False, "Resuming from b/epoch_1 (saved 20"),
    ]:
        make(settings.pop("work_dir"), check := Check(), resume=True, **settings).train()
        assert check.has_base == has_base
        assert line in caplog.text


def test_a_mistyped_checkpoint_is_an_error_and_no_fresh_start(tmp_path):
    make(tmp_path / "a", max_epochs=1).train()
    trainer = make(tmp_path / "b", probe := Probe(), resume=True, load_from=str(tmp_path / "a/epoch_1"))
    with pytest.raises(CheckpointError, match=r"There is no checkpoint .*epoch_11\. .* has epoch_1"):
        trainer.train(tmp_path / "a/epoch_11")
    assert not probe.iterations


def test_weights_alone_start_at_zero_and_cannot_be_resumed(tmp_path):
    make(tmp_path / "a").train()
    shutil.copy(tmp_path / "a/epoch_3.pth", "bare.pth")
    with pytest.raises(CheckpointError, match="load_all_state=False"):
        make(tmp_path / "b").train("bare.pth")
    runs = [make(tmp_path / folder, max_epochs=1) for folder in "bc"]
    runs[0].train("bare.pth", load_all_state=False)
    runs[1].train(tmp_path / "a", load_all_state=False)
    assert runs[0].iter == 10
    assert_same(state_of(runs[0]), state_of(runs[1]))


@pytest.mark.long_but_first
@pytest.mark.parametrize("strict", [None, False, True])
@pytest.mark.parametrize("fault", ["missing", "unexpected", "reshaped"])
@pytest.mark.parametrize("use", ["resume", "evaluate", "finetune"])
def test_keys_that_do_not_fit_are_refused_or_reported(tmp_path, caplog, use, fault, strict):
    ours, theirs = Net(), Net()
    if fault != "missing":
        theirs.extra = nn.Linear(2, 2)
    if fault != "unexpected":
        ours.extra = nn.Linear(3, 3)
    make(tmp_path / "a", arguments={"model": theirs}, max_iters=1).train()
    trainer, before = make(tmp_path / "b", arguments={"model": ours}, max_iters=1), ours.head.weight.clone()

    def load():
        if use == "evaluate":
            return trainer.evaluate(tmp_path / "a", strict=strict)
        return trainer.train(tmp_path / "a", use == "resume", strict=strict)

    is_error = use != "finetune" if strict is None else strict
    if is_error:
        with pytest.raises(CheckpointError, match=f"{fault} +2 +extra.weight"):
            load()
        assert torch.equal(ours.head.weight, before)
    else:
        load()
        assert f"{fault:<10}    2  extra.weight" in caplog.text


def test_a_resume_does_not_replace_a_run_that_has_saved_weights_alone(tmp_path):
    settings = {"checkpoint": {"period": {"save_trainer_state": False}}, "resume": True}
    make(tmp_path, max_epochs=1, **settings).train()
    with pytest.raises(CheckpointError, match=r"has weights alone.*--weights-only.*--fresh"):
        make(tmp_path, **settings).train()
    make(tmp_path, max_epochs=1, **settings).train(tmp_path / "epoch_1", load_all_state=False, fresh=True)


def test_one_that_was_cut_off_before_its_first_whole_checkpoint_starts_again(tmp_path, caplog):
    make(tmp_path, max_epochs=1, checkpoint={"period": False, "best": {"save_trainer_state": False}}).train()
    make(tmp_path, probe := Probe(), max_iters=1).train(resume=True)
    assert probe.iterations == [0]
    assert "before its first checkpoint with trainer state" in caplog.text


def test_what_the_user_has_changed_for_a_resume_is_no_warning(tmp_path, caplog):
    make(tmp_path, max_epochs=1).train()
    changes = {"optimizer": {"type": "AdamW", "lr": 0.02}, "dataloader": {"batch_size_per_gpu": 8}}
    make(tmp_path, max_epochs=2, hooks=["EarlyStopHook"], **changes).train(resume=True)
    assert "now in force" in caplog.text and "not exact: batch size: 4 -> 8" in caplog.text
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_no_matching_key_is_always_an_error(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), "other.pth")
    with pytest.raises(CheckpointError, match="no weights that fit"):
        make(tmp_path / "run").train("other.pth", load_all_state=False, strict=False)


def test_moments_follow_their_parameters_when_layers_are_reordered(tmp_path):
    def model(order):
        net = Net()
        for name in order:
            net.add_module(name, nn.Linear(4, 4))
        net.register_forward_pre_hook(lambda net, batch: (net.second(net.first(batch[0])), batch[1]))
        return net

    first = make(tmp_path, arguments={"model": model(["first", "second"])}, max_epochs=1)
    first.train()
    second = make(tmp_path, arguments={"model": model(["second", "first"])})
    LoadCheckpointHook.load_checkpoint(tmp_path, second)
    assert_same(second.optimizer.state[second.model.first.weight], first.optimizer.state[first.model.first.weight])


def test_starting_anew_in_a_used_folder_is_refused_and_changes_nothing(tmp_path):
    make(tmp_path).train()
    before = files_in(tmp_path)
    with pytest.raises(CheckpointError, match=r"already has checkpoints.*resume.*fresh"):
        make(tmp_path).train()
    with pytest.raises(CheckpointError, match="already has checkpoints"):
        make(tmp_path).train(tmp_path / "epoch_1", load_all_state=False)
    assert files_in(tmp_path) == before


def test_fresh_moves_the_old_run_only_once_it_is_in_the_way(tmp_path, caplog):
    folder = tmp_path / "run"
    make(folder).train()
    old = contents(folder)
    with pytest.raises(Crash):
        make(folder, Probe(5), resume=True, logging={"interval": 1}).train(fresh=True)
    assert_same(contents(folder), old)

    make(folder, probe := Probe(), resume=True, max_epochs=1, options={"seed": 1}).train(fresh=True)
    assert (probe.started_at, saved(folder), len(rows(folder))) == (0, ["epoch_1"], 2)
    assert_same(contents(folder / "superseded/2"), old)
    assert "superseded/2" in caplog.text


def test_going_back_supersedes_what_came_later_and_a_requeue_goes_on(tmp_path):
    make(tmp_path).train()
    old = contents(tmp_path)
    with pytest.raises(Crash):
        make(tmp_path, first := Probe(25), resume=True).train(tmp_path / "epoch_1")
    assert (saved(tmp_path), saved(tmp_path / "superseded/1")) == (["epoch_1", "epoch_2"], ["epoch_2", "epoch_3"])
    assert rows(tmp_path / "superseded/1") == old["rows"]
    make(tmp_path, second := Probe(), resume=True).train(tmp_path / "epoch_1")
    assert (first.started_at, second.started_at) == (10, 20)
    assert_same(contents(tmp_path), old)


def test_a_requeued_fine_tuning_goes_on_but_another_checkpoint_is_loaded_as_asked(tmp_path):
    make(tmp_path / "base").train()
    starts = []
    for name, limit in (("epoch_1", 1), ("epoch_1.pth", 2), ("epoch_2", 2)):
        make(tmp_path / "run", probe := Probe(), resume=True, max_epochs=limit).train(tmp_path / "base" / name, False)
        starts.append(probe.started_at)
    assert starts == [0, 10, 0]


def test_resuming_into_another_folder_leaves_the_source_and_brings_the_best(tmp_path):
    worse_each_epoch = {"best": {"metric_key": "val_loss", "rule": "max"}, "period": {"max_checkpoint_num": 1}}
    make(tmp_path / "whole", checkpoint=worse_each_epoch).train()
    make(tmp_path / "source", checkpoint=worse_each_epoch, max_epochs=2).train()
    before = files_in(tmp_path / "source")
    result = make(tmp_path / "other", probe := Probe(), checkpoint=worse_each_epoch).train(tmp_path / "source")
    assert probe.started_at == 20
    assert files_in(tmp_path / "source") == before
    assert Path(result.best_checkpoint).name.startswith("best_epoch1_")
    assert_same(contents(tmp_path / "other"), contents(tmp_path / "whole"))


def test_files_of_the_user_are_never_touched(tmp_path):
    for name in ("epoch_1.pth", "latest.pth", "config.yaml", "web.manifest.json"):
        (tmp_path / name).write_text("mine")
    make(tmp_path, checkpoint={"period": {"max_checkpoint_num": 2}}, max_epochs=2).train()
    assert "epoch_1_v1" in saved(tmp_path)
    make(tmp_path, checkpoint={"period": {"max_checkpoint_num": 1}}).train(fresh=True)
    assert {
        (tmp_path / name).read_text() for name in ("epoch_1.pth", "latest.pth", "config.yaml", "web.manifest.json")
    } == {"mine"}


def test_a_chosen_name_is_never_pruned_and_moves_when_saved_again(tmp_path):
    trainer = make(tmp_path, checkpoint={"period": {"max_checkpoint_num": 1}})
    trainer.save_checkpoint("start")
    trainer.save_checkpoint("mine")
    trainer.train()
    assert trainer.save_checkpoint("mine") == str(tmp_path / "mine.pth")
    assert saved(tmp_path) == ["epoch_3", "mine", "start"]
    assert (manifest(tmp_path / "start")["iter"], manifest(tmp_path / "mine")["iter"]) == (0, 30)
    for name in ("../out", "best", ""):
        with pytest.raises(ConfigError, match="can't name a checkpoint"):
            trainer.save_checkpoint(name)


def test_a_trainer_that_starts_over_forgets_its_run(tmp_path):
    torch.save(Net().state_dict(), "base.pth")

    class SetUpLate(Keeper):
        def __init__(self):
            pass

        def before_run(self, trainer):
            self.state = torch.rand(1)

    settings = {"lr_scheduler": {"type": "StepLR", "step_size": 1}, "hooks": ["EMAHook", SetUpLate]}
    new, used = make(tmp_path / "a", **settings), make(tmp_path / "b", **settings)
    new.train("base.pth", load_all_state=False)
    used.train()
    used.train("base.pth", load_all_state=False, fresh=True)
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def test_a_model_alone_can_be_saved(tmp_path):
    model = nn.Linear(2, 2)
    path = EpochBasedTrainer(model, work_dir=tmp_path).save_checkpoint("alone")
    assert_same(torch.load(path), model.state_dict())
    assert json.loads((tmp_path / "alone.manifest.json").read_text())["format"] == 1


def test_a_file_without_the_frozen_weights_has_the_modules_versions():
    trainer = make("run", max_epochs=1, checkpoint={"period": {"trainable_only": True}})
    trainer.model.head.requires_grad_(False)
    trainer.train()
    stored = torch.load("run/epoch_1.pth")
    assert "head.weight" not in stored and stored._metadata == trainer.model.state_dict()._metadata


def test_ls_gives_latest_to_the_checkpoint_that_it_names():
    make("run", max_epochs=2, checkpoint={"period": {"save_trainer_state": False}}).train()
    assert [row["aliases"] for row in list_run("run")["checkpoints"]][-1] == ["latest"]


@pytest.mark.parametrize("is_on", [True, False])
def test_reading_many_tensors_starts_one_collection_at_most_and_leaves_the_collector_as_it_was(is_on):
    torch.save({str(index): torch.ones(1) for index in range(500)}, "many.pth")
    phases = []
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    try:
        gc.collect(0)
        phases.clear()
        gc.enable() if is_on else gc.disable()
        assert len(read_archive(Path("many.pth"))) == 500
        assert phases.count("start") <= 1
        with pytest.raises(CheckpointError, match="missing"):
            read_archive(Path("none.pth"))
        assert gc.isenabled() == is_on
    finally:
        gc.callbacks.pop()
        gc.enable()
