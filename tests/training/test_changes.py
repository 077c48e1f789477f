"""What differs from the saved run either takes effect or is named in the log."""

import random
import re
from collections import deque
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from jobs import ROOT, GoBack, Net, Points, Probe, SeekingStream, Stream, assert_same, config, contents, make
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import Sampler

from engine import CheckpointError, CheckpointManager, ConfigError, EpochBasedTrainer, Hook, rng
from engine.setup import preflight


class SetRate(Hook):
    def __init__(self, rate):
        self.rate = rate

    def before_run(self, trainer):
        trainer.optimizer.param_groups[0]["lr"] = self.rate


@pytest.mark.parametrize(("first", "is_refused"), [([], True), ([SetRate(0.3)], True), ([SetRate(0.5)], False)])
def test_a_rate_that_before_run_sets_and_the_resume_would_undo_is_refused(tmp_path, first, is_refused):
    schedule = {"type": "StepLR", "step_size": 1}
    make(tmp_path, *first, max_epochs=1, lr_scheduler=schedule).train()
    refusal = pytest.raises(CheckpointError, match=r"before_run set lr of group 0 to 0\.5.*train\.optimizer")
    with refusal if is_refused else nullcontext():
        make(tmp_path, SetRate(0.5), lr_scheduler=schedule).train(resume=True)


class SetRateEarly(Hook):
    def after_init(self, trainer):
        trainer.optimizer.param_groups[0]["lr"] = 0.5


@pytest.mark.parametrize("how", ["by a hook", "by hand", "not at all"])
def test_so_is_one_that_is_set_earlier(tmp_path, how):
    schedule = {"type": "StepLR", "step_size": 1, "options": {"warmup": {"type": "LinearWarmup", "warmup_iters": 2}}}
    schedule["options"]["lr_strategy"] = "by_epoch"
    make(tmp_path, max_epochs=1, lr_scheduler=schedule).train()
    options = {"train.optimizer.lr": 0.02}
    trainer = make(tmp_path, *[SetRateEarly()] * (how == "by a hook"), lr_scheduler=schedule, options=options)
    if how == "by hand":
        trainer.optimizer.param_groups[0]["lr"] = 0.5
    with nullcontext() if how == "not at all" else pytest.raises(CheckpointError, match=r"set lr of group 0 to 0\.5,"):
        trainer.train(resume=True)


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


class PruneGradually(Hook):
    def before_train_iter(self, trainer):
        if trainer.iter % 4 == 3:
            prune.l1_unstructured(trainer.model.body[0], "weight", 0.2)


@pytest.mark.parametrize("at", [7, 11, 15])
def test_so_does_one_that_is_stopped_just_before_a_further_pruning(tmp_path, at):
    job = {"resume": True, "max_epochs": 2, "optimizer": {"type": "Adam", "lr": 0.3}}
    make(tmp_path / "a", PruneGradually(), **job).train()
    with pytest.raises(SystemExit):
        make(tmp_path / "b", PruneGradually(), Probe(at, "SIGTERM"), **job).train()
    make(tmp_path / "b", PruneGradually(), probe := Probe(), **job).train()
    assert probe.started_at == at
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def test_a_run_can_go_back_to_before_its_pruning(tmp_path):
    job = {"hooks": [{"type": "EMAHook", "decay": 0.9}]}
    (trainer := make(tmp_path / "a", Prune(), **job)).train()
    make(tmp_path / "b", Prune(), back := GoBack(17, tmp_path / "b/epoch_1"), **job).train()
    assert back.at is None
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert trainer.evaluate(tmp_path / "a/epoch_1") == make(tmp_path / "c").evaluate(tmp_path / "a/epoch_1")


def test_a_mask_that_the_model_came_with_stays(tmp_path):
    torch.save(dense := Net().state_dict(), "dense.pth")
    trainer = make(tmp_path, load_from="dense.pth", max_iters=1, optimizer={"type": "SGD", "lr": 0.0})
    prune.l1_unstructured(trainer.model.body[0], "weight", 0.5)
    trainer.train()
    assert trainer.model.body[0].weight_mask.mean() == 0.5
    assert torch.equal(trainer.model.body[0].weight_orig.cpu(), dense["body.0.weight"])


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
    make(tmp_path / "a", max_epochs=2, arguments={"device": "cpu"}).train(resume=True)
    with CheckpointManager(tmp_path / "b", model=Net()) as manager:
        manager.resume()
    assert caplog.text.count("The run goes on with its 1 thread(s) in place of 2") == 2
    make(tmp_path / "a", threads=2, arguments={"device": "cpu"}).train(resume=True)
    assert caplog.text.count("The resume is not exact: threads: 1 -> 2.") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can't use a GPU")
def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(preflight, "_DRIVER", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    make(tmp_path / "a", max_iters=1).train()
    assert "NVIDIA" not in caplog.text
    make(tmp_path / "b", max_iters=1, arguments={"device": None}).train()
    assert [each.levelname for each in caplog.records if "torch is a build for the CPU" in each.message] == ["INFO"]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(ConfigError, match=r"has NVIDIA's driver, but torch can't start CUDA.*device='cpu'"):
        make(tmp_path / "c", max_iters=1, arguments={"device": None}).train()
    assert not (tmp_path / "c").exists()


@pytest.mark.cuda
def test_another_gpu_or_tf32_setting_is_named_at_a_resume(tmp_path, caplog, monkeypatch, request):
    job = {"arguments": {"device": "cuda"}, "deterministic": True, "resume": True}
    name = torch.cuda.get_device_name()
    make(tmp_path, max_epochs=1, **job).train()
    make(tmp_path, max_epochs=2, **job).train()
    assert f"Training on cuda:0 ({name})" in caplog.text
    assert "not exact" not in caplog.text
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Another")
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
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


class Diffusion(Hook):
    timestep = 0

    def after_train_iter(self, trainer):
        self.timestep += 1


class Carrying(Net):
    def __init__(self):
        super().__init__()
        self.carried = torch.zeros(8)

    def forward(self, x, y):
        self.carried = self.carried + 1
        return super().forward(x, y)


class Annealed(nn.CrossEntropyLoss):
    calls = 0

    def forward(self, logits, labels):
        self.calls += self.training
        return super().forward(logits, labels)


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


KEEPING = {
    "hook": lambda: {"callbacks": [Counting()]},
    "module": lambda: {"model": CountingNet()},
    "class's default": lambda: {"callbacks": [Diffusion()]},
    "tensor": lambda: {"model": Carrying()},
    "loss": lambda: {"model": nn.Linear(4, 3), "cfg_options": {"loss": {"type": Annealed}}},
    "dataset": lambda: {"train_dataset": CountingPoints()},
    "sampler": lambda: {"samplers": Pool()},
}


def stop_and_resume(folder, arguments):
    first, second = (EpochBasedTrainer(cfg=config(folder), device="cpu", **arguments()) for _ in range(2))
    first.register_hook(Probe(13, "SIGTERM"))
    with pytest.raises(SystemExit):
        first.train()
    second.train(resume=True)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("hook", "hooks.Counting.steps"),
        ("module", "model.calls"),
        ("class's default", "hooks.Diffusion.timestep"),
        ("tensor", "model.carried"),
        ("loss", "loss.calls"),
        ("dataset", "dataset.count"),
        ("sampler", "sampler.pool"),
    ],
)
def test_a_resume_names_what_it_has_restored_and_warns_of_nothing(tmp_path, caplog, kind, name):
    stop_and_resume(tmp_path, KEEPING[kind])
    resume = caplog.text.rpartition("Resuming from")[2]
    assert f"Restored what training has changed: {name}" in resume
    assert "WARNING" not in resume


@pytest.mark.parametrize("kind", [Forgetful, Unseeded])
def test_a_stream_that_goes_on_with_another_batch_is_refused(tmp_path, kind):
    with pytest.raises(CheckpointError, match=f"{kind.__name__} goes on with another batch"):
        stop_and_resume(tmp_path, lambda: {"train_dataset": kind()})


@pytest.mark.parametrize("every_epoch", [False, True])
def test_a_list_that_a_hook_has_set_in_a_stream_comes_back(tmp_path, every_epoch):
    class Reweigh(Hook):
        def before_run(self, trainer):
            if every_epoch and trainer.epoch:
                self.after_train_epoch(trainer)

        def before_train_iter(self, trainer):
            seen.append(stream.weights)

        def after_train_epoch(self, trainer):
            stream.weights = [5, 0]

    seen = []
    for epochs in (1, 2):
        (stream := Stream()).weights = [1, 1]
        make(tmp_path, Reweigh(), arguments={"train_dataset": stream}, max_epochs=epochs, resume=True).train()
    assert seen == [[1, 1]] * 10 + [[5, 0]] * 10


def test_persistent_workers_see_a_change_to_the_datasets_numbers(tmp_path):
    class Harden(Hook):
        def before_train_epoch(self, trainer):
            self.points.augment = trainer.epoch == 2

    def run(is_persistent):
        loader = {"batch_size_per_gpu": 4, "workers_per_gpu": 1, "persistent_workers": is_persistent}
        (hook := Harden()).points = Points()
        trainer = make(tmp_path / str(is_persistent), hook, arguments={"train_dataset": hook.points}, dataloader=loader)
        return trainer.train().metrics

    assert run(True) == run(False)


def test_a_hook_that_changes_training_in_after_save_is_refused(tmp_path):
    class Decay(Hook):
        def after_save(self, trainer, path):
            trainer.optimizer.param_groups[0]["lr"] /= 2

    with pytest.raises(ConfigError, match="changed the weights or the rate in after_save"):
        make(tmp_path, Decay()).train()


def test_each_stage_sees_the_weights_mode_and_gradients_that_the_manual_says(tmp_path):
    seen, hook = {}, Hook()

    def look(stage, trainer, *_):
        if trainer.iter > 10 and trainer._engine_core.state.scored.averages:
            weight, average = trainer.model.head.weight, trainer._engine_core.state.scored.averages["head.weight"]
            is_swapped = torch.equal(average, trained[0]) and not torch.equal(weight, average)
            found = "average" if is_swapped else "trained", "train" if trainer.model.training else "eval"
            seen[stage] = (*found, "on" if torch.is_grad_enabled() else "off")

    class Note(Hook):
        def after_optimizer_step(self, trainer):
            trained[:] = [trainer.model.head.weight.detach().clone()]

    trained = []
    table = (ROOT / "docs/reference/extending.md").read_text().partition("| Stage | Weights |")[2].partition("\n\n")[0]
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
