"""Damaged files, failing disks and diverged runs."""

import errno
import json
import math
import os
import resource
from pathlib import Path

import pytest
import torch
from jobs import Probe, assert_same, contents, flip_byte, make, manifest, saved

from engine import CheckpointError, EngineError, Hook
from engine.checkpoint.format.manifest import FileRecord, Manifest
from engine.checkpoint.saving.divergence import find_divergence
from engine.checkpoint.snapshot import Snapshot
from engine.storage.checksum import digest_file


def edit_manifest(prefix, change):
    content = manifest(prefix)
    change(content)
    Path(f"{prefix}.manifest.json").write_text(json.dumps(content))


DAMAGE = {
    "flipped": (lambda at: flip_byte(f"{at}.pth"), r"epoch_3\.pth is damaged \(checksum mismatch\)"),
    "flipped state": (lambda at: flip_byte(f"{at}_trainer_state.pth"), r"epoch_3_trainer_state\.pth is damaged"),
    "truncated": (lambda at: os.truncate(f"{at}.pth", 100), r"epoch_3\.pth is damaged \(it has 100 bytes"),
    "half a pair": (lambda at: os.unlink(f"{at}_trainer_state.pth"), r"epoch_3_trainer_state\.pth is missing"),
    "broken manifest": (lambda at: os.truncate(f"{at}.manifest.json", 50), r"epoch_3\.manifest\.json is damaged"),
    "altered manifest": (lambda at: edit_manifest(at, lambda m: m.update(updates=1)), r"json is damaged \(checksum"),
    "pointing outside": (
        lambda at: edit_manifest(at, lambda m: m["files"][0].update(name="epoch_3/../../outside.pth")),
        r"epoch_3\.manifest\.json is damaged \(it points outside",
    ),
}


@pytest.mark.long_but_first
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_an_error_by_name_and_a_loud_fallback_on_resume(tmp_path, caplog, kind):
    folder, (damage, message) = tmp_path / "run", DAMAGE[kind]
    make(folder).train()
    expected = contents(folder)
    (tmp_path / "outside.pth").write_text("mine")
    damage(folder / "epoch_3")
    trainer = make(folder, probe := Probe())
    before = trainer.model.head.weight.clone()
    for name in ("epoch_3", "latest"):
        with pytest.raises(CheckpointError, match=message):
            trainer.train(folder / name)
    assert torch.equal(trainer.model.head.weight, before)

    trainer.train(resume=True)
    assert probe.started_at == 20
    assert "Resuming from epoch_2" in caplog.text
    assert_same(contents(folder), expected)
    assert saved(folder / "superseded/1") == ["epoch_3"]
    assert (tmp_path / "outside.pth").read_text() == "mine"


@pytest.mark.parametrize("damage", [lambda at: flip_byte(f"{at}.pth"), lambda at: os.unlink(f"{at}.manifest.json")])
def test_a_resume_never_starts_from_zero_when_there_was_a_checkpoint(tmp_path, damage):
    make(tmp_path, max_epochs=1).train()
    damage(tmp_path / "epoch_1")
    with pytest.raises(CheckpointError, match=r"epoch_1.*no whole checkpoint.*fresh"):
        make(tmp_path).train(resume=True)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    make(tmp_path).train()
    edit_manifest(tmp_path / "epoch_3", lambda content: content.update(format=4, checksum="of a new kind"))
    with pytest.raises(CheckpointError, match=r"epoch_3\.manifest\.json has checkpoint format 4.*upgrade"):
        make(tmp_path).train(resume=True)


def test_a_newer_version_of_the_same_format_loads_with_a_warning(tmp_path, caplog):
    make(tmp_path, max_epochs=1).train()
    newer = Manifest(**{**manifest(tmp_path / "epoch_1"), "engine_version": "99.0"})
    (tmp_path / "epoch_1.manifest.json").write_bytes(newer.to_bytes())
    make(tmp_path, probe := Probe()).train(resume=True)
    assert (probe.started_at, "newer version 99.0" in caplog.text) == (10, True)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("suffix", [".pth", "_trainer_state.pth"])
def test_loading_runs_no_code_even_when_the_checksums_fit(tmp_path, suffix):
    make(tmp_path / "run", max_epochs=1).train()
    torch.save({"head.bias": Payload()}, tmp_path / f"run/epoch_1{suffix}")
    forged = Manifest(**manifest(tmp_path / "run/epoch_1"))
    forged.files = [FileRecord.of(file.name, digest_file(tmp_path / "run" / file.name)) for file in forged.files]
    (tmp_path / "run/epoch_1.manifest.json").write_bytes(forged.to_bytes())
    with pytest.raises(CheckpointError, match="running its code"):
        make(tmp_path / "run").train(resume=True)
    assert not Path("code-ran").exists()


@pytest.mark.parametrize("async_save", [False, True, "overlap"])
def test_a_disk_that_fills_up_stops_the_run_and_leaves_earlier_checkpoints_whole(tmp_path, async_save):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fill(Hook):
        def after_train_epoch(self, trainer):
            if trainer.epoch == 1:
                trainer._engine_core.checkpointer.wait()
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))

    settings = {"options": {"model.width": 20_000}, "resume": True}
    settings["checkpoint"] = {"period": {"max_checkpoint_num": 1}, "async_save": async_save}
    try:
        with pytest.raises(
            CheckpointError, match=r"Can't save .*epoch_2 \(epoch_2_trainer_state.pth\): File too large"
        ):
            make(tmp_path, Fill(), **settings).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.rglob("epoch_2*"))
    make(tmp_path, probe := Probe(), **settings).train()
    assert probe.started_at == 10


def test_a_folder_that_cannot_be_written_is_reported_before_the_first_batch(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(EngineError, match=r"Can't write to the folder .*file: it is a file"):
        make(tmp_path / "file").train()

    def read_only(path, *arguments, **keywords):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    trainer = make(tmp_path / "run", probe := Probe())
    monkeypatch.setattr(Path, "mkdir", read_only)
    with pytest.raises(EngineError, match=r"Can't write to the folder .*run: Read-only file system"):
        trainer.train()
    assert not probe.iterations


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda trainer: trainer.model.head.bias.data.fill_(math.nan), r"head\.bias holds NaN"),
        (lambda trainer: trainer.model.head.bias.data.fill_(math.inf), r"head\.bias holds infinity"),
        (lambda trainer: trainer.model.body[1].running_var.fill_(math.nan), "running_var holds NaN"),
        (
            lambda trainer: trainer.optimizer.state[trainer.model.head.bias]["exp_avg"].fill_(math.nan),
            "exp_avg holds NaN",
        ),
    ],
)
def test_a_diverged_state_is_not_committed(tmp_path, spoil, message):
    class Spoil(Hook):
        def after_init(self, trainer):
            trainer.model.register_buffer("mask", torch.tensor([-math.inf, math.inf]))

        def after_train_epoch(self, trainer):
            if trainer.epoch == 2:
                spoil(trainer)

    with pytest.raises(CheckpointError, match=f"diverged: .*{message}"):
        make(tmp_path, Spoil(), checkpoint={"period": {"max_checkpoint_num": 1}}).train()
    assert saved(tmp_path) == ["epoch_2"]


@pytest.mark.parametrize(("value", "found"), [(float("nan"), "NaN"), (float("inf"), "infinity")])
def test_divergence_shows_in_another_ranks_shard_of_the_trained_weights(value, found):
    shard = Snapshot({"fc.weight": torch.ones(2)}, {"raw_weights.fc.weight": torch.tensor([1, value])})
    assert find_divergence(shard, {"fc.weight"}) == f"fc.weight holds {found}"
