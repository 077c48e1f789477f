"""A mirror through outages, faults and rivals, and the process that carries its files."""

import contextlib
import threading
import uuid
from pathlib import Path

import jobs
import psutil
import pytest
import s3
import torch
from jobs import Crash, Probe, assert_same, saved
from mirrors import At, checkpoint_files, mirrored
from processes import forked_python, wait_for
from safetensors.torch import load

from engine import Hook
from engine.errors import CheckpointError

EACH_ITERATION = {"period": {"by_epoch": False, "interval": 1, "max_checkpoint_num": 1}, "async_save": False}


def assert_equals_folder(remote, folder="run"):
    there = {name: content for name, content in remote.files().items() if "/" not in name}
    assert there.pop("train.log") and there.pop("config.yaml")
    assert there == checkpoint_files(folder) | {"metrics.jsonl": Path(folder, "metrics.jsonl").read_bytes()}


def store_processes():
    with contextlib.suppress(psutil.Error):
        return [each for each in psutil.Process().children() if "engine-store" in " ".join(each.cmdline())]
    return []


def cut_off(gate):
    return lambda: setattr(gate, "refuses", lambda method, path: True)


def reconnect(gate):
    gate.refuses = lambda method, path: False


@pytest.mark.long
def test_a_step_back_that_dies_before_the_mirror_knows_of_it_leaves_no_abandoned_best_there(remote, gate):
    settings = {"best": {"metric_key": "val_loss"}, "async_save": False}
    mirrored(remote.url, checkpoint=settings).train()
    abandoned = remote.get(f"{saved('run')[0]}.pth")
    again = {"checkpoint": settings, "options": {"train.optimizer.lr": 0.001}}
    with pytest.raises(Crash):
        mirrored(remote.url, At({12: cut_off(gate)}), Probe(25), **again).train("run/epoch_1")
    reconnect(gate)
    assert abandoned in [remote.get(name) for name in remote.names() if name.startswith("best")]
    mirrored(remote.url, probe := Probe(), **again).train("run/epoch_1")
    assert probe.started_at == 20
    assert_equals_folder(remote)
    assert abandoned in [remote.get(name) for name in remote.names() if name.startswith("superseded/1/best")]


@pytest.mark.long
def test_after_an_outage_to_the_end_a_resume_uploads_all_that_is_kept(remote, gate):
    with pytest.raises(CheckpointError, match="The last upload"):
        mirrored(remote.url, At({0: cut_off(gate)}), mirror={"timeout": 0.2}).train()
    reconnect(gate)
    assert remote.saved() == []
    mirrored(remote.url).train()
    assert remote.saved() == ["epoch_1", "epoch_2", "epoch_3"]
    assert_equals_folder(remote)


@pytest.mark.long
@pytest.mark.parametrize("harm", ["deleted", "cut", "manifest"])
def test_a_start_mends_what_someone_has_harmed_in_the_mirror(remote, server, harm):
    mirrored(remote.url, max_epochs=2).train()
    if harm == "deleted":
        server.client.delete_object(Bucket=s3.BUCKET, Key=f"{remote.folder}/epoch_1.pth")
    else:
        name = "epoch_1.pth" if harm == "cut" else "epoch_1.manifest.json"
        remote.put(name, remote.get(name)[:-9])
    mirrored(remote.url).train()
    assert_equals_folder(remote)


class Outbox(Hook):
    most = 0

    def before_train_iter(self, trainer):
        self.most = max(self.most, len(list(Path("run/.outbox").glob("*"))))


@pytest.mark.long
@pytest.mark.parametrize("interval", [1, 2])
def test_a_store_that_never_answers_ends_the_wait_by_the_timeout_and_holds_little_disk(remote, gate, interval):
    is_over, unanswered = threading.Event(), []

    def never(method, path):
        unanswered.append(path)
        return is_over.wait(200)

    hooks = At({1: lambda: setattr(gate, "refuses", never)}), (outbox := Outbox())
    try:
        with pytest.raises(CheckpointError, match=r"failed for 3 s.* has not answered for [34] s"):
            mirrored(remote.url, *hooks, mirror={"timeout": 3, "interval": interval}, checkpoint=EACH_ITERATION).train()
    finally:
        is_over.set()
    assert len(unanswered) <= 3 and outbox.most <= interval
    assert saved("run") == ["iter_30"] and not store_processes() and not Path("run/.outbox").exists()


LARGE = {"model.width": 2_300_000, "model.norm": False, "dataset.val": None, "train.optimizer": "SGD"}  # 74 MB.
WEIGHTS_ONLY = {"period": {"by_epoch": False, "interval": 1, "save_trainer_state": False}}


class FailingParts:
    """Notes each attempt at a part, and fails every `nth`. The first two wait for each other."""

    def __init__(self, refusal, nth):
        self.refusal, self.nth, self.attempts, self.starts = refusal, nth, [], 0
        self.lock, self.pair = threading.Lock(), threading.Barrier(2)

    def __call__(self, method, path):
        self.starts += method == "POST" and "?uploads" in path
        if "partNumber" not in path:
            return False
        with self.lock:
            self.attempts.append(path)
            count = len(self.attempts)
        if count <= 2:
            self.pair.wait(60)
        return count % self.nth == 0 and self.refusal

    def assert_only_those_were_sent_again(self):
        failed = len(self.attempts) // self.nth
        assert (self.starts, self.pair.broken) == (1, False)
        assert failed and len(self.attempts) == len(set(self.attempts)) + failed


@pytest.mark.long
def test_parts_go_up_several_at_a_time_and_one_that_fails_is_sent_again_alone(remote, gate, caplog):
    gate.refuses = parts = FailingParts(500, 8)
    mirrored(remote.url, mirror={"timeout": 30}, max_iters=1, checkpoint=WEIGHTS_ONLY, options=LARGE).train()
    parts.assert_only_those_were_sent_again()
    assert remote.get("iter_1.pth") == Path("run/iter_1.pth").read_bytes()
    assert "is tried again" not in caplog.text


def test_so_is_a_part_of_an_export_whose_connection_is_reset(remote, gate):
    torch.save(weights := {"weight": torch.randn(7_000_000)}, "weights.pth")
    gate.refuses = parts = FailingParts("reset", 3)
    jobs.cli("export", "weights.pth", f"{remote.url}/model.safetensors")
    parts.assert_only_those_were_sent_again()
    assert_same(load(remote.get("model.safetensors")), weights)


@pytest.mark.parametrize("newer_has_ended", [False, True])
def test_of_two_runs_on_one_url_the_newer_takes_over_and_the_earlier_stops(newer_has_ended):
    def start_newer():
        wait_for(lambda: saved("copy") == ["epoch_1"])
        with contextlib.suppress(Crash):
            mirrored("copy", Probe(None if newer_has_ended else 25), work_dir="newer", **other).train()

    other = {"options": {"train.optimizer.lr": 0.5}}
    with pytest.raises(CheckpointError, match=r"A later start on .* has taken over the mirror .*copy"):
        mirrored("copy", At({15: start_newer})).train()
    newer = checkpoint_files("newer")
    assert checkpoint_files("copy") == newer != checkpoint_files("run")
    assert saved("copy") == ["epoch_1", "epoch_2", "epoch_3"][: 2 + newer_has_ended]


SCRIPT = """
import os, sys, time
from pathlib import Path

with open("imported", "a") as file:
    print(os.getpid(), file=file)

from engine import Hook
from mirrors import mirrored

class Wait(Hook):
    def before_train_iter(self, trainer):
        if trainer.iter == 25:
            Path("waiting").touch()
            time.sleep(300)

mirrored(sys.argv[1], Wait(), dataloader={"batch_size_per_gpu": 4, "workers_per_gpu": 1}).train()
"""


@pytest.mark.long
def test_the_child_does_not_import_the_script_and_dies_with_its_parent(remote):
    Path("script.py").write_text(SCRIPT)
    with forked_python("script.py", remote.url) as process:
        wait_for(lambda: Path("waiting").exists() and "epoch_2" in remote.saved())
        family = psutil.Process(process.pid).children()
        [child] = [each for each in family if "engine-store" in " ".join(each.cmdline())]
        assert not any("libtorch" in each.path for each in child.memory_maps())
        process.kill()

        def is_gone():
            with contextlib.suppress(psutil.NoSuchProcess):
                return child.status() == psutil.STATUS_ZOMBIE
            return True

        wait_for(is_gone)
    assert Path("imported").read_text().split() == [str(process.pid)]


@pytest.mark.long
def test_a_child_that_is_killed_is_started_again(remote):
    mirrored(remote.url, At({15: lambda: store_processes()[0].kill()})).train()
    assert_equals_folder(remote)
    assert not store_processes()


def test_a_file_system_that_lives_in_the_process_gets_no_child():
    seen = []
    mirrored(f"memory://{uuid.uuid4().hex}", At({15: lambda: seen.append(store_processes())})).train()
    assert seen == [[]]
