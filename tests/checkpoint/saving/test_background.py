"""Saving while training goes on."""

import copy
import threading

import psutil
import pytest
import torch
from jobs import Net, assert_same, contents, make, saved
from torch import nn

from engine import CheckpointError, CheckpointProcessor, Hook
from engine.checkpoint.saving import host_copy

EVERY_FIVE = {"by_epoch": False, "interval": 5}


class Restless(Net):
    """Its forward pass changes buffers, and weights too."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4, max_norm=0.5)

    def forward(self, x, y):
        return super().forward(x + self.table(y), y)


class SlowDisk(CheckpointProcessor, Hook):
    """A write waits until training has gone on for three iterations."""

    def __init__(self):
        self.iteration, self.moved, self.buffers, self.threads = 0, threading.Condition(), set(), set()

    def after_train_iter(self, trainer):
        with self.moved:
            self.iteration = trainer.iter + 1
            self.moved.notify_all()

    def save_checkpoints(self, snapshot, prefix):
        with self.moved:
            assert self.moved.wait_for(lambda: self.iteration >= min(snapshot.meta["iter"] + 3, 30), timeout=60)
        self.buffers |= {tensor.data_ptr() for tensor in snapshot.model.values()}
        self.threads.add(threading.current_thread())
        return super().save_checkpoints(snapshot, prefix)


@pytest.mark.parametrize("mode", [True, "overlap"])
def test_on_a_slow_disk_each_file_holds_one_iterations_state(tmp_path, monkeypatch, mode):
    def build(folder, async_save, *hooks):
        checkpoint = {"period": EVERY_FIVE, "async_save": async_save}
        return make(folder, *hooks, options={"model": {"type": Restless}}, hooks=["EMAHook"], checkpoint=checkpoint)

    build(tmp_path / "a", False).train()
    forward_done, finish = threading.Event(), host_copy.HostCopy.finish

    def copy_late(self):
        if self._late and disk.iteration < 30:
            forward_done.clear()
            forward_done.wait(0.2)
        finish(self)

    monkeypatch.setattr(host_copy.HostCopy, "finish", copy_late)
    trainer = build(tmp_path / "b", mode, disk := SlowDisk())
    trainer.model.register_forward_hook(lambda *_: forward_done.set())
    trainer.set_processor(disk)
    trainer.train()
    files = contents(tmp_path / "b")
    assert files["iter_15_trainer_state.pth"]["default"]["state"]["head.bias"]["step"] == 15
    assert_same(files, contents(tmp_path / "a"))
    assert threading.main_thread() not in disk.threads


def test_buffers_are_used_again():
    stager, snapshot = host_copy.HostBuffers(), host_copy.Snapshot({"big": torch.ones(2**20), "small": torch.ones(3)})
    first, second = (stager.stage([snapshot], ()).snapshots[0].model for _ in range(2))
    assert_same(second, snapshot.model)
    assert all(first[key] is second[key] is not snapshot.model[key] for key in first)


def test_a_write_that_is_seen_during_an_overlapped_copy_stops_the_run(tmp_path):
    class Clamp(Hook):
        def before_train_iter(self, trainer):
            if trainer.iter == 15:
                with torch.no_grad():
                    trainer.model.head.weight.clamp_(-0.1, 0.1)

    with pytest.raises(CheckpointError, match=r"head\.weight was changed outside the optimizer's step"):
        make(tmp_path, Clamp(), checkpoint={"period": EVERY_FIVE, "async_save": "overlap"}).train()
    assert saved(tmp_path) == ["iter_10", "iter_5"]


def test_the_memory_of_this_machine_is_known():
    assert 0 < host_copy.available_memory() <= psutil.virtual_memory().total


CACHE = "inactive_file 0\nactive_file 0\n"
NEARLY_FULL = {
    "machine": {"proc/meminfo": "MemAvailable: 1 kB\n"},
    "cgroup v1": {
        "proc/self/cgroup": "4:memory:/job\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{2**34}\n",
        "sys/fs/cgroup/memory/job/memory.usage_in_bytes": f"{2**34 - 1000}\n",
        "sys/fs/cgroup/memory/job/memory.stat": CACHE,
    },
    "parent in cgroup v2": {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": f"{2**34}\n",
        "sys/fs/cgroup/job/memory.current": f"{2**34 - 1000}\n",
        "sys/fs/cgroup/job/memory.stat": CACHE,
    },
}


@pytest.mark.parametrize("limit", NEARLY_FULL)
def test_when_memory_is_short_the_save_is_in_the_foreground_and_says_so(tmp_path, monkeypatch, caplog, limit):
    root = tmp_path / "root"
    for name, content in {"proc/meminfo": f"MemAvailable: {2**24} kB\n", **NEARLY_FULL[limit]}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    monkeypatch.setattr(host_copy, "Path", lambda first, *rest: root.joinpath(first.lstrip("/"), *rest))
    trainer = make(tmp_path, options={"model.width": 50_000}, max_epochs=2, train_iters_per_epoch=1)
    trainer.train()
    assert caplog.text.count("Memory is too short") == 1
    assert_same(torch.load(tmp_path / "epoch_2.pth"), trainer.model.state_dict())


def test_after_save_gets_each_checkpoint_once_it_is_durable(tmp_path):
    class Check(Hook):
        def __init__(self):
            self.weights, self.announced = [], []

        def after_train_epoch(self, trainer):
            self.weights.append(copy.deepcopy(trainer.model.state_dict()))

        def after_save(self, trainer, path):
            self.announced.append(torch.load(path))

    make(tmp_path, check := Check()).train()
    assert_same(check.announced, check.weights)


def test_a_large_tensor_is_loaded_in_pieces(tmp_path):
    model = Net()
    model.register_buffer("large", torch.randn(1, 3, 2**21 + 5))
    make(tmp_path, arguments={"model": model}, max_iters=1).train()
    other = copy.deepcopy(model)
    other.large.zero_()
    make(tmp_path, arguments={"model": other}).evaluate(tmp_path)
    assert torch.equal(other.large, model.large)
