"""Models and hooks of the kinds that users of other trainers have reported trouble with."""

import pytest
import torch
from jobs import GoBack, Net, Points, Probe, assert_same, contents, make, manifest, rows
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel

from engine import CheckpointError, CheckpointManager, Hook, set_seed


class Mixing(Net):
    """Adds what `remembered` gives to its input, and calls `remember` in training."""

    def forward(self, x, y):
        outputs = super().forward(x + self.remembered(), y)
        if self.training:
            self.remember(x.detach())
        return outputs


class Queue(Mixing):
    """Its buffer grows."""

    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("queue", torch.zeros(1, 4), persistent=persistent)

    def remembered(self):
        return self.queue.mean(0)

    def remember(self, x):
        self.queue = torch.cat([self.queue, x])[-64:]


class Bank(Queue):
    """A memory bank that `state_dict` leaves out, and that is written in place."""

    def __init__(self):
        super().__init__(persistent=False)

    def remember(self, x):
        self.queue.data.lerp_(x.mean(0), 0.3)


class StartsAsNone(Mixing):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def remembered(self):
        return 0 if self.mean is None else self.mean

    def remember(self, x):
        self.mean = x.mean(0).lerp(torch.as_tensor(self.remembered()).to(x).expand(4), 0.7)


class BecomesNone(Mixing):
    """As the state of a recurrent model does at the end of a sequence."""

    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("mean", torch.ones(4), persistent=persistent)
        self.register_buffer("count", torch.tensor(0))

    def remembered(self):
        return 0 if self.mean is None else self.mean

    def remember(self, x):
        self.mean = None if int(self.count.add_(1)) in (10, 13, 17, 30) else x.mean(0)


class ComesToShare(Mixing):
    def __init__(self):
        super().__init__()
        for module in (self, self.head):
            module.register_buffer("mean", torch.zeros(4))

    def remembered(self):
        return self.head.mean

    def remember(self, x):
        if not self.mean.any():
            self.mean = self.head.mean = torch.ones_like(self.mean)
        self.mean.lerp_(x.mean(0), 0.3)


class RegistersLate(StartsAsNone):
    def __init__(self):
        Net.__init__(self)

    def remembered(self):
        return getattr(self, "mean", 0)

    def remember(self, x):
        self.register_buffer("mean", x.mean(0) + 0.5 * self.remembered())


class StartsAsItsPrior(Mixing):
    """At first the buffer and an attribute are one tensor, so a load in place would change both."""

    def __init__(self):
        super().__init__()
        self.prior = torch.full((4,), 0.4)
        self.register_buffer("mean", self.prior)

    def remembered(self):
        return self.mean - self.prior.to(self.mean)

    def remember(self, x):
        self.mean = self.mean.lerp(x.mean(0), 0.3)


class ChangesType(StartsAsNone):
    def __init__(self):
        Net.__init__(self)
        self.register_buffer("mean", torch.zeros(4, dtype=torch.long))

    def remember(self, x):
        self.mean = 0.7 * self.mean + 0.3 * x.mean(0)


class CachesInEvaluation(Net):
    """As a rotary embedding does. Training then needs the cached tensor for its backward pass."""

    table = None

    def forward(self, x, y):
        if not self.training and self.table is None:
            self.table = torch.ones(3, device=x.device)
        logits = super().forward(x, y)["logits"] * (1 if self.table is None else self.table)
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


class Forces(Net):
    """It differentiates its own output, also in an evaluation."""

    @torch.enable_grad()
    def forward(self, x, y):
        energy = self.head(self.body(x := x.clone().requires_grad_())).sum()
        logits = torch.autograd.grad(energy, x, create_graph=self.training)[0][:, :3]
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


class CacheWithALength(Mixing):
    """The buffer alone, without the attribute, would make it fail."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", None, persistent=False)
        self.length = None

    def remembered(self):
        if self.table is None or self.length < 4:
            self.table, self.length = torch.arange(4.0, device=self.head.bias.device) / 10, 4
        return self.table

    def remember(self, x):
        pass


def lazy():
    model = Net()
    model.unused = nn.LazyLinear(2)
    model.body[0], model.body[1] = nn.LazyLinear(8), nn.LazyBatchNorm1d()
    return model


def quantization_aware():
    model = Net()
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    return torch.ao.quantization.prepare_qat(model)


def reparametrized():
    model = Net()
    nn.utils.parametrizations.spectral_norm(model.body[0])
    nn.utils.parametrizations.orthogonal(model.head)
    return model


MODELS = {
    "a buffer that grows": Queue,
    "one that also is not persistent": lambda: Queue(persistent=False),
    "a memory bank": Bank,
    "a buffer that starts as None": StartsAsNone,
    "a buffer that becomes None": BecomesNone,
    "one that does and is not persistent": lambda: BecomesNone(persistent=False),
    "two buffers that become one": ComesToShare,
    "a buffer that is registered late": RegistersLate,
    "a buffer that shares its first value": StartsAsItsPrior,
    "a buffer that changes its type": ChangesType,
    "a cache from an evaluation": CachesInEvaluation,
    "a cache with a length": CacheWithALength,
    "gradients in an evaluation": Forces,
    "lazy layers": lazy,
    "quantization-aware training": quantization_aware,
    "parametrizations": reparametrized,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(quantization|reduce_range|lr_scheduler.step)")


def trainer_for(folder, name, *hooks, device="cpu", **train):
    set_seed(0)
    return make(folder, *hooks, arguments={"model": MODELS[name](), "device": device}, resume=True, **train)


@pytest.mark.long_but_first
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", MODELS)
def test_it_resumes_and_evaluates_as_the_unbroken_run(tmp_path, caplog, name, device):
    settings = {"hooks": ["EMAHook"], "device": device, "deterministic": True}
    unbroken = trainer_for(tmp_path / "a", name, Probe(), **settings)
    result = unbroken.train()
    with pytest.raises(SystemExit):
        trainer_for(tmp_path / "b", name, Probe(13, "SIGTERM"), **settings).train()
    trainer_for(tmp_path / "b", name, probe := Probe(), **settings).train()
    assert probe.started_at == 13
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert "not exact" not in caplog.text
    # The model file has no non-persistent buffer, and torch's observers also learn from an evaluation.
    if "not persistent" not in name and name not in ("a memory bank", "quantization-aware training"):
        assert trainer_for(tmp_path / "c", name, device=device).evaluate(tmp_path / "b/epoch_3") == result.metrics


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_it_goes_back_to_where_the_unbroken_run_was(tmp_path, name):
    class SavesFirst(Hook):
        def before_run(self, trainer):
            trainer.request_checkpoint("first")

    for target in ("epoch_1", "first")[: 1 if name == "lazy layers" else 2]:  # Those can't be made lazy again.
        trainer_for(unbroken := tmp_path / f"a{target}", name, SavesFirst()).train()
        folder = tmp_path / f"b{target}"
        trainer_for(folder, name, SavesFirst(), back := GoBack(17, folder / target)).train()
        assert back.at is None
        assert_same(*(torch.load(each / "epoch_3.pth") for each in (folder, unbroken)))


def test_a_buffer_of_another_size_that_training_did_not_change_is_still_refused(tmp_path):
    def model(size):
        (net := Net()).register_buffer("positions", torch.arange(size))
        return net

    make(tmp_path, arguments={"model": model(5)}, max_epochs=1).train()
    with pytest.raises(CheckpointError, match=r"positions \(file \[5\], model \[6\]\)"):
        make(tmp_path, arguments={"model": model(6)}).train(resume=True)


def test_a_non_persistent_buffer_that_training_did_not_change_follows_the_new_config(tmp_path):
    def model(base):
        (net := Net()).register_buffer("frequencies", torch.full((2,), base), persistent=False)
        return net

    make(tmp_path, arguments={"model": model(1.0)}, max_epochs=1).train()
    (trainer := make(tmp_path, arguments={"model": model(2.0)})).train(resume=True)
    assert trainer.model.frequencies.tolist() == [2, 2]
    assert manifest(tmp_path / "epoch_3")["format"] == 1


class LossWithABank(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, 3), persistent=persistent)

    def forward(self, logits, y):
        loss = nn.functional.cross_entropy(logits - self.bank.mean(0), y)
        if self.training:
            self.bank = torch.cat([self.bank, logits.detach()])
        return loss


@pytest.mark.parametrize("persistent", [True, False])
def test_the_buffers_of_a_loss_and_of_a_managers_other_modules_come_back_too(tmp_path, persistent):
    options = {"model": {"type": nn.Linear, "in_features": 4, "out_features": 3}}
    options |= {"loss": {"type": LossWithABank, "persistent": persistent}}
    make(tmp_path / "a", options=options).train()
    make(tmp_path / "b", options=options, max_epochs=1).train()
    make(tmp_path / "b", probe := Probe(), options=options).train(resume=True)
    assert probe.started_at == 10
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))

    first, second = LossWithABank(persistent), LossWithABank(persistent)
    with CheckpointManager(tmp_path / "c", model=Net(), loss=first, interval=1) as manager:
        first(torch.ones(2, 3), torch.zeros(2, dtype=torch.long))
        manager.step(1)
    with CheckpointManager(tmp_path / "c", model=Net(), loss=second) as manager:
        assert manager.resume() == 1
    assert second.bank.tolist() == [[0] * 3, [1] * 3, [1] * 3]


class Unfreezes(Hook):
    def before_run(self, trainer):
        if trainer.epoch < 1:
            trainer.model.body.requires_grad_(False)

    def before_train_epoch(self, trainer):
        if trainer.epoch == 1:
            trainer.model.body.requires_grad_(True)
            trainer.optimizer.add_param_group({"params": trainer.model.body.parameters(), "lr": 0.001})


class Averaging(Hook):
    """Stochastic weight averaging, with its own scheduler from the second epoch on."""

    scheduler = None

    def after_init(self, trainer):
        self.trainer, self.average = trainer, AveragedModel(trainer.model)

    def after_train_epoch(self, trainer):
        self.scheduler = self.scheduler or SWALR(trainer.optimizer, 0.002, anneal_epochs=3)
        self.average.update_parameters(trainer.model)
        self.scheduler.step()

    def state_dict(self):
        return {"average": self.average.state_dict(), "scheduler": self.scheduler and self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.average.load_state_dict(state["average"])
        if state["scheduler"]:
            self.scheduler = SWALR(self.trainer.optimizer, 0.002, anneal_epochs=3)
            self.scheduler.load_state_dict(state["scheduler"])


SCHEDULES = {
    "milestones": (Hook, {"type": "MultiStepLR", "milestones": [2, 3], "gamma": 0.1}),
    "cosine": (Hook, {"type": "CosineAnnealingLR", "T_max": 4}),
    "a group that is added": (Unfreezes, {"type": "StepLR", "step_size": 1, "gamma": 0.5}),
    "weight averaging": (Averaging, None),
}


@pytest.mark.long_but_first
@pytest.mark.parametrize("at", [10, 15, 20, 25])
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rate_goes_on_where_it_was(tmp_path, name, at):
    def build(folder, probe):
        set_seed(0)
        (hook, scheduler), model = SCHEDULES[name], Net()
        optimizer = torch.optim.AdamW((model.head if hook is Unfreezes else model).parameters(), 0.01)
        arguments = {"model": model, "optimizers": optimizer}
        return make(folder, hook(), probe, arguments=arguments, lr_scheduler=scheduler, max_epochs=4, resume=True)

    build(tmp_path / "a", Probe()).train()
    with pytest.raises(SystemExit):
        build(tmp_path / "b", Probe(at, "SIGTERM")).train()
    build(tmp_path / "b", probe := Probe()).train()
    assert probe.started_at == at
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert len({row["lr"] for row in rows(tmp_path / "b") if "lr" in row}) > 1


def test_the_validation_loss_does_not_depend_on_the_batch_size(tmp_path):
    model, (x, y) = Net().eval(), Points(10, seed=1)[:10]
    expected = model(x, y)["loss"].item()
    for size in (1, 3, 10):
        trainer = make(tmp_path, arguments={"model": model}, options={"evaluation.dataloader.batch_size_per_gpu": size})
        assert trainer.evaluate()["val_loss"] == pytest.approx(expected)


def test_a_model_without_a_loss_in_eval_mode_gets_no_val_loss(tmp_path):
    class Detector(Net):
        def forward(self, x, y):
            return {"loss": None, **super().forward(x, y)} if self.training else {"loss": None, "logits": x[:, :3]}

    assert make(tmp_path, arguments={"model": Detector()}, max_epochs=1).train().metrics == {"accuracy": 1.0}
