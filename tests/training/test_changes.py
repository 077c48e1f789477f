"""What differs from the saved run either takes effect or is named in the log."""

import random
import re
from collections import deque
from functools import partial

import pytest
import torch
from jobs import ROOT, Net, Points, Probe, SeekingStream, Stream, assert_same, config, contents, make
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import Sampler

from engine import CheckpointError, CheckpointManager, ConfigError, EpochBasedTrainer, Hook, rng
from engine.training import precision


class SetRate(Hook):
    def __init__(self, rate):
        self.rate = rate

    def before_run(self, trainer):
        trainer.optimizer.param_groups[0]["lr"] = self.rate


@pytest.mark.parametrize(("first", "is_named"), [([], True), ([SetRate(0.3)], True), ([SetRate(0.5)], False)])
def test_a_rate_that_before_run_sets_and_the_resume_undoes_is_named(tmp_path, caplog, first, is_named):
    schedule = {"type": "StepLR", "step_size": 1}
    make(tmp_path, *first, max_epochs=1, lr_scheduler=schedule).train()
    make(tmp_path, SetRate(0.5), lr_scheduler=schedule).train(resume=True)
    assert ("before_run set lr of group 0 to 0.5" in caplog.text and "train.optimizer" in caplog.text) == is_named


class Prune(Hook):
    def before_train_epoch(self, trainer):
        if trainer.epoch == 1:
            prune.l1_unstructured(trainer.model.body[0], "weight", 0.5)


@pytest.mark.parametrize("at", [13, 20, 23])
def test_a_run_that_a_hook_has_pruned_resumes_exactly(tmp_path, at):
    job = {"resume": True, "hooks": [{"type": "EMAHook", "decay": 0.9}]}
    scores = make(tmp_path / "a", Prune(), **job).train().metrics
    with pytest.raises(SystemExit):
        make(tmp_path / "b", Prune(), Probe(at, "SIGTERM"), **job).train()
    make(tmp_path / "b", Prune(), **job).train()
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert make(tmp_path / "c").evaluate(tmp_path / "b") == scores
    assert "body.0.weight_orig" in torch.load(tmp_path / "a/epoch_3_trainer_state.pth")["raw_weights"]


def test_another_change_of_the_model_is_refused_with_advice_that_loses_nothing(tmp_path):
    class Normalise(Hook):
        def after_train_epoch(self, trainer):
            nn.utils.parametrizations.weight_norm(trainer.model.head)

    make(tmp_path, Normalise(), max_epochs=1).train()
    with pytest.raises(CheckpointError, match="make that change before you resume"):
        make(tmp_path).train(resume=True)


@pytest.fixture
def two_threads():
    yield lambda: torch.set_num_threads(2)
    torch.set_num_threads(1)


def test_the_log_names_the_device_and_a_change_of_threads(tmp_path, caplog, two_threads):
    make(tmp_path / "a", max_epochs=1, arguments={"device": "cpu"}).train()
    assert "Training on cpu, with 1 thread(s)" in (tmp_path / "a/train.log").read_text()
    with CheckpointManager(tmp_path / "b", model=Net()) as manager:
        manager.step(1)
    two_threads()
    make(tmp_path / "a", arguments={"device": "cpu"}).train(resume=True)
    with CheckpointManager(tmp_path / "b", model=Net()) as manager:
        manager.resume()
    assert caplog.text.count("The resume is not exact: threads: 1 -> 2.") == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can't use a GPU")
def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(precision, "_DRIVER", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    make(tmp_path / "a", max_iters=1).train()
    assert "uses no GPU" not in caplog.text
    make(tmp_path / "b", max_iters=1, arguments={"device": None}).train()
    assert "has NVIDIA's driver, but torch uses no GPU" in caplog.text


@pytest.mark.cuda
def test_another_gpu_or_tf32_setting_is_named_at_a_resume(tmp_path, caplog, monkeypatch):
    job = {"arguments": {"device": "cuda"}, "deterministic": True, "resume": True}
    name = torch.cuda.get_device_name()
    make(tmp_path, max_epochs=1, **job).train()
    make(tmp_path, max_epochs=2, **job).train()
    assert f"Training on cuda:0 ({name})" in caplog.text
    assert "not exact" not in caplog.text
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Another")
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    make(tmp_path, **job).train()
    assert f"not exact: GPU: {name} -> Another; TF32 for matmul: False -> True." in caplog.text


@pytest.mark.cuda
def test_a_gpus_stream_is_not_set_unless_it_has_moved(monkeypatch):
    """Setting it reseeds cuDNN's dropout, and `after_save` comes when the disk is done."""
    calls, set_state = [], torch.cuda.set_rng_state
    torch.rand(1, device="cuda")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *arguments: calls.append(set_state(*arguments)))
    with rng.preserved():
        torch.rand(1)
    assert not calls
    with rng.preserved():
        inside = torch.rand(3, device="cuda")
    assert torch.equal(torch.rand(3, device="cuda"), inside)


class Scattering(Net):
    def forward(self, x, y):
        return super().forward(x.clone().put_(torch.tensor([0, 0]), torch.zeros(2)), y)


def test_a_kernel_that_is_never_deterministic_has_a_way_out(tmp_path):
    job = {"options": {"model.type": Scattering}, "arguments": {"device": "cpu"}, "max_iters": 2}
    with pytest.raises(ConfigError, match=r"put_ has no deterministic kernel\. Set train\.deterministic to warn"):
        make(tmp_path / "a", deterministic=True, **job).train()
    with pytest.warns(UserWarning, match="put_ does not have a deterministic implementation"):
        assert make(tmp_path / "b", deterministic="warn", **job).train().stop_reason == "max_iters"


class Counting(Hook):
    def __init__(self):
        self.steps, self.start_time = 0, 0.0

    def after_train_iter(self, trainer):
        self.steps, self.start_time = self.steps + 1, self.start_time + 1

    def before_train_epoch(self, trainer):
        self.epoch = trainer.epoch  # The replay of this stage sets it again.

    def before_run(self, trainer):
        self.epoch = -1


class CountingNet(Net):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x, y):
        self.calls += self.training
        return super().forward(x, y)


class CountingPoints(Points):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __getitem__(self, index):
        self.count += 1
        return super().__getitem__(index)


class Pool(Sampler):
    """It uses up a pool across epochs, and has no state_dict."""

    def __init__(self):
        self.pool = deque(range(400))

    def __len__(self):
        return 40

    def __iter__(self):
        return iter([self.pool.popleft() * 7 % 37 for _ in range(40)])


class Forgetful(SeekingStream):
    def load_state_dict(self, state):
        self.start = state["position"] - 1


class Unseeded(Stream):
    def __iter__(self):
        return (self.points[index] for index in random.SystemRandom().sample(range(40), 40))


UNSAVED = {
    "hook": (lambda: {"callbacks": [Counting()]}, "the bits will differ: Counting.steps is 0 and was 13."),
    "module": (lambda: {"model": CountingNet()}, "the bits will differ: model.calls is 0 and was 13."),
    "dataset": (lambda: {"train_dataset": CountingPoints()}, "will differ: CountingPoints.count is 0 and was 52."),
    "sampler": (lambda: {"samplers": Pool()}, "not exact: Pool gives this epoch another order"),
    "stream's state": (lambda: {"train_dataset": Forgetful()}, "not exact: Forgetful goes on with another batch"),
    "stream's order": (lambda: {"train_dataset": Unseeded()}, "not exact: Unseeded goes on with another batch"),
    "nothing": (lambda: {"train_dataset": SeekingStream()}, None),
}


@pytest.mark.parametrize("kind", UNSAVED)
def test_state_that_no_checkpoint_holds_is_named_at_a_resume(tmp_path, caplog, kind):
    arguments, line = UNSAVED[kind]
    first, second = (EpochBasedTrainer(cfg=config(tmp_path), device="cpu", **arguments()) for _ in range(2))
    first.register_hook(Probe(13, "SIGTERM"))
    second.register_hook(Probe())
    with pytest.raises(SystemExit):
        first.train()
    caplog.clear()
    second.train(resume=True)
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [line in warning for warning in warnings] == ([True] if line else [])


def test_a_change_that_persistent_workers_miss_is_named(tmp_path, caplog):
    class Harden(Hook):
        def before_train_epoch(self, trainer):
            points.augment = trainer.epoch == 2

    loader = {"batch_size_per_gpu": 4, "workers_per_gpu": 1, "persistent_workers": True}
    make(tmp_path, Harden(), arguments={"train_dataset": (points := Points())}, dataloader=loader).train()
    assert caplog.text.count("The dataset's augment changed, but persistent workers") == 1


def test_a_hook_that_changes_training_in_after_save_is_named(tmp_path, caplog):
    class Decay(Hook):
        def after_save(self, trainer, path):
            trainer.optimizer.param_groups[0]["lr"] /= 2

    make(tmp_path, Decay()).train()
    assert caplog.text.count("changed the weights or the rate in after_save") == 1


def test_each_stage_sees_the_weights_mode_and_gradients_that_the_manual_says(tmp_path):
    seen, hook = {}, Hook()

    def look(stage, trainer, *_):
        if trainer.iter > 10 and trainer.evaluation_weights:
            weight, average = trainer.model.head.weight, trainer.evaluation_weights["head.weight"]
            is_swapped = torch.equal(average, trained[0]) and not torch.equal(weight, average)
            found = "average" if is_swapped else "trained", "train" if trainer.model.training else "eval"
            seen[stage] = (*found, "on" if torch.is_grad_enabled() else "off")

    class Note(Hook):
        def after_optimizer_step(self, trainer):
            trained[:] = [trainer.model.head.weight.detach().clone()]

    trained = []
    table = (ROOT / "docs/hooks.md").read_text().partition("| Stage | Weights |")[2].partition("\n\n")[0]
    said = {
        stage: tuple(cell.split()[0].lower().rstrip(",") for cell in row.split("|")[2:5])
        for row in table.splitlines()[2:]
        for stage in re.findall(r"`(\w+)`", row.split("|")[1])
    }
    for stage in said:
        setattr(hook, stage, partial(look, stage))
    make(tmp_path, hook, Note(), hooks=["EMAHook"]).train()
    assert seen == {stage: cells for stage, cells in said.items() if stage in seen}
    assert said.keys() - seen.keys() == {"after_init", "before_run", "on_exception"}
