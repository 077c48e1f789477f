"""CUDA's RNG against a stand-in for `torch.cuda`, and the real thing where there is a GPU."""

from types import SimpleNamespace

import pytest
import torch
from jobs import Probe, assert_same, contents, make, state_of

from engine import Hook, rng


class StandIn:
    current = 0

    def __init__(self, count):
        self.streams = [torch.Generator().manual_seed(100 + device) for device in range(count)]

    def is_available(self):
        return bool(self.streams)

    is_initialized = is_available

    def current_device(self):
        return self.current

    def device_count(self):
        return len(self.streams)

    def get_rng_state_all(self):
        return [stream.get_state() for stream in self.streams]

    def set_rng_state(self, state, device):
        self.streams[device].set_state(state)

    def manual_seed_all(self, seed):
        for stream in self.streams:
            stream.manual_seed(seed)


def draws_with(monkeypatch, count, folder, **settings):
    cuda, draws = StandIn(count), {}
    monkeypatch.setattr(rng, "torch", SimpleNamespace(**{**vars(torch), "cuda": cuda}))

    class Draw(Hook):
        def before_iter(self, trainer):
            numbers = [torch.rand((), generator=stream).item() for stream in cuda.streams]
            if trainer.mode == "train":
                draws[trainer.iter] = numbers

    make(folder, Draw(), resume=True, **settings).train()
    return draws


@pytest.mark.parametrize(
    ("count", "line"), [(2, None), (1, "restored it for 1"), (0, "restored it for 0"), (3, "restored it for 2")]
)
def test_cuda_rng_is_restored_for_the_devices_that_both_have(tmp_path, monkeypatch, caplog, count, line):
    unbroken = draws_with(monkeypatch, 2, tmp_path / "a")
    draws_with(monkeypatch, 2, tmp_path / "b", max_iters=13)
    resumed = draws_with(monkeypatch, count, tmp_path / "b")
    assert {at: numbers[:2] for at, numbers in resumed.items()} == {at: unbroken[at][:count] for at in range(13, 30)}
    assert line in caplog.text if line else "CUDA RNG" not in caplog.text


def test_a_run_takes_its_stream_along_to_another_gpu(monkeypatch):
    monkeypatch.setattr(rng, "torch", SimpleNamespace(**{**vars(torch), "cuda": (cuda := StandIn(2))}))
    state, expected = rng.capture(), torch.rand(3, generator=cuda.streams[0])
    cuda.current = 1
    rng.restore(state)
    assert torch.equal(torch.rand(3, generator=cuda.streams[1]), expected)


DEVICES = [
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]


@pytest.mark.parametrize("async_save", [False, True, "overlap"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_resume_on_an_accelerator_is_exact_and_its_files_open_on_the_cpu(tmp_path, device, precision, async_save):
    settings = {"arguments": {"device": device}, "precision": precision, "deterministic": True, "resume": True}
    settings |= {"hooks": ["EMAHook"], "checkpoint": {"async_save": async_save}}
    unbroken = make(tmp_path / "a", **settings)
    scores = unbroken.train().metrics
    with pytest.raises(SystemExit):
        make(tmp_path / "b", Probe(13, "SIGTERM"), **settings).train()
    resumed = make(tmp_path / "b", probe := Probe(), **settings)
    resumed.train()
    assert probe.started_at == 13
    assert_same(state_of(resumed), state_of(unbroken))
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert make(tmp_path / "c").evaluate(tmp_path / "b")["val_loss"] == pytest.approx(scores["val_loss"], rel=0.02)


@pytest.mark.parametrize("device", DEVICES[:1])
def test_a_step_that_does_not_log_does_not_wait_for_the_gpu(tmp_path, device):
    class Forbid(Hook):
        def before_train_iter(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.iter < 8 else "default")

    options = {"train.optimizer.options": {"cumulative_iters": 2, "grad_clip": {"max_norm": 1.0}}}
    try:
        assert (
            make(tmp_path, Forbid(), options=options, arguments={"device": device}).train().stop_reason == "max_epochs"
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_deterministic_is_on_for_the_run_alone(tmp_path, monkeypatch):
    class Look(Hook):
        def before_train_iter(self, trainer):
            self.was_on = torch.are_deterministic_algorithms_enabled()

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    make(tmp_path, look := Look(), deterministic=True, max_iters=1).train()
    assert (look.was_on, torch.are_deterministic_algorithms_enabled()) == (True, False)


def test_a_batch_of_any_shape_moves_to_the_device():
    from collections import namedtuple
    from dataclasses import make_dataclass

    from engine.trees import to_device

    one = torch.ones(1)
    batch = {"a": namedtuple("Pair", "x name")(one, "text"), "b": [make_dataclass("Box", ["x"])(one)]}
    packed = to_device(torch.nn.utils.rnn.pack_sequence([one]), torch.device("meta"))
    assert (packed.data.is_meta, packed.batch_sizes.is_cpu) == (True, True)
    moved = to_device(batch, torch.device("meta"))
    assert (moved["a"].x.is_meta, moved["a"].name, moved["b"][0].x.is_meta, batch["a"].x.is_meta) == (
        True,
        "text",
        True,
        False,
    )
