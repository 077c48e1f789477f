"""Optimizers that others wrote, and state that is not laid out as torch's own is."""

import enum
import sys
from collections import deque

import pytest
import torch
from jobs import GoBack, Net, Points, Probe, assert_same, make, manifest, notes_of, state_of
from torch import nn

from engine import CheckpointError, CheckpointManager, Hook, set_seed

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def trainer_with(folder, factory, *hooks, device="cpu", model=Net, options=None, **train):
    set_seed(0)
    arguments = {"model": (built := model()), "optimizers": (factory(built), None), "device": device}
    return make(folder, *hooks, arguments=arguments, options=options, **{"resume": True, **train})


def assert_resumes_exactly(folder, factory, **settings):
    unbroken = trainer_with(folder / "a", factory, **settings)
    unbroken.train()
    with pytest.raises(SystemExit):
        trainer_with(folder / "b", factory, Probe(13, "SIGTERM"), **settings).train()
    resumed = trainer_with(folder / "b", factory, probe := Probe(), **settings)
    resumed.train()
    assert probe.started_at == 13
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    return resumed


class Counting(torch.optim.Optimizer):
    """Keeps a count under a key that is no parameter."""

    key = "steps"

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.state[self.key] = self.state.get(self.key, 0) + 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad * 0.1 / self.state[self.key]


class CountingUnderAName(Counting):
    key = "head.bias"


class Lookahead:
    """No subclass of Optimizer, and with a layout of its own."""

    def __init__(self, model):
        self.inner = torch.optim.Adam(model.parameters(), lr=0.01)
        self.param_groups, self.count, self.slow = self.inner.param_groups, 0, None

    @torch.no_grad()
    def step(self):
        self.inner.step()
        parameters, self.count = self.param_groups[0]["params"], self.count + 1
        self.slow = self.slow or [parameter.clone() for parameter in parameters]
        for parameter, slow in zip(parameters, self.slow, strict=True) if self.count % 4 == 0 else ():
            parameter.copy_(slow.lerp_(parameter, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count, "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.count, self.slow = state["count"], state["slow"]


class Way(enum.Enum):
    UP, DOWN = 1, -1


class Helper:
    def __init__(self, parameter):
        self.generator, self.way = torch.Generator().manual_seed(1), Way.DOWN
        self.recent = deque([torch.zeros_like(parameter)], maxlen=2)


class WithHelpers(Counting):
    """All parameters share the first one's helper, for its generator."""

    @torch.no_grad()
    def step(self):
        for parameter in (parameters := self.param_groups[0]["params"]):
            state = self.state[parameter]
            if not state:
                state["own"], state["name"], state["norms"] = Helper(parameter), "text", deque(maxlen=3)
                state["first"] = self.state[parameters[0]]["own"]
            state["own"].recent.append(parameter.grad.clone())
            state["norms"].append(parameter.grad.norm())
            size = torch.rand((), generator=state["first"].generator).item() / len(state["name"])
            parameter += state["own"].way.value * size * sum(state["own"].recent) / (1 + sum(state["norms"]))


OTHERS = {
    "adafactor": lambda model: pytest.importorskip("transformers.optimization").Adafactor(model.parameters()),
    "counting": Counting,
    "key that is a name": CountingUnderAName,
    "wrapper": Lookahead,
    "objects": WithHelpers,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", OTHERS)
def test_an_optimizer_with_state_of_its_own_kind_resumes_exactly(tmp_path, kind, device):
    assert_resumes_exactly(tmp_path, OTHERS[kind], device=device)
    assert manifest(tmp_path / "b/epoch_3")["format"] == (1 if kind in ("adafactor", "counting") else 2)


@pytest.mark.parametrize("kind", OTHERS)
def test_such_an_optimizer_goes_back_exactly(tmp_path, kind):
    (unbroken := trainer_with(tmp_path / "a", OTHERS[kind])).train()
    (trainer := trainer_with(tmp_path / "b", OTHERS[kind], GoBack(17, "epoch_1"))).train()
    assert_same(trainer.model.state_dict(), unbroken.model.state_dict())


def test_a_wrapper_keeps_its_warm_up_and_its_count_of_updates_under_fp16(tmp_path):
    hook = {"type": "LrSchedulerHook", "lr_strategy": "by_update", "warmup": {"warmup_iters": 20}}
    hook["warmup"]["type"] = "LinearWarmup"
    trainer = assert_resumes_exactly(tmp_path, Lookahead, precision="fp16", hooks=[hook])
    assert trainer.updates == trainer.optimizer.count > 20


def test_a_layout_of_its_own_is_refused_for_parameters_in_another_order(tmp_path):
    def reversed_order(model):
        optimizer = Lookahead(model)
        optimizer.param_groups[0]["params"].reverse()
        return optimizer

    trainer_with(tmp_path, Lookahead, max_epochs=1).train()
    with pytest.raises(CheckpointError, match=r"layout of its own.*from head\.bias on"):
        trainer_with(tmp_path, reversed_order).train()


def test_an_optimizer_of_the_same_name_from_another_package_starts_without_state(tmp_path, caplog):
    trainer_with(tmp_path, lambda model: torch.optim.Adafactor(model.parameters()), max_epochs=1).train()
    (trainer := trainer_with(tmp_path, OTHERS["adafactor"], max_epochs=2)).train()
    assert "now transformers's Adafactor" in caplog.text
    assert {state["step"] for state in trainer.optimizer.state.values()} == {10}


def test_an_object_is_made_only_from_the_optimizers_own_package(tmp_path, monkeypatch):
    trainer_with(tmp_path, WithHelpers, max_epochs=1).train()
    monkeypatch.setattr(sys.modules[__name__], "Helper", nn.Linear)  # A name that the module has only imported.
    with pytest.raises(CheckpointError, match=r"has a test_optimizers\.Helper, and this optimizer's package does not"):
        trainer_with(tmp_path, WithHelpers).train()


def test_state_that_cannot_be_saved_is_refused_after_the_first_update(tmp_path):
    class WithLayer(Counting):
        def step(self):
            self.state["layer"] = nn.Linear(1, 1)

    with pytest.raises(CheckpointError, match=r"optimizers\.default\.state\.layer: loading a Linear"):
        trainer_with(tmp_path, WithLayer, probe := Probe()).train()
    assert probe.iterations == [0]


def odd_tensors(device):
    flat, plain = torch.arange(40.0, device=device), torch.randn(3, 4, 2, 2, device=device)
    tensors = {
        "transposed": torch.randn(5, 5, device=device).T,
        "channels_last": plain.contiguous(memory_format=torch.channels_last),
        "every_other": torch.randn(9, device=device)[1::2],
        "expanded": torch.randn(3, 1, device=device).expand(3, 4),
        "one_row": torch.randn(5, 1, device=device).T,
        "double": torch.randn(3, dtype=torch.float64, device=device),
        "bytes": torch.ones(8, 4, dtype=torch.uint8, device=device),
        "on_the_host": torch.randn(8, 4),
        "empty": torch.empty(0, 3, device=device),
        "flat": flat[20:],
        "window": flat[23:29].view(2, 3),
    }
    waves = torch.randn(3, dtype=torch.complex64)
    return tensors | {"plain": waves, "conjugate": waves.conj(), "negative": waves.conj().imag}


def form_of(tensor):
    return tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


class Holder(Hook):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("owner", ["optimizer", "hook", "manager"])
def test_every_tensor_comes_back_as_it_was(tmp_path, owner, async_save, device):
    def live(tensors):
        holder = Holder(tensors)
        if owner == "manager":
            model = nn.Linear(1, 1).to(device)
            with CheckpointManager(tmp_path, async_save=async_save, model=model, holder=holder) as manager:
                manager.step(manager.resume() + 1)
            return holder.state
        hooks = [holder] if owner == "hook" else []
        trainer = trainer_with(tmp_path, Counting, *hooks, device=device, checkpoint={"async_save": async_save})
        first = next(trainer.model.parameters())
        trainer.optimizer.state[first] = tensors if owner == "optimizer" else {}
        trainer.train()
        return holder.state if owner == "hook" else trainer.optimizer.state[first]

    live(before := odd_tensors(device))
    after = live({})
    assert {name: form_of(each) for name, each in after.items()} == {name: form_of(before[name]) for name in before}
    assert_same(after, before)
    after["window"].zero_()
    assert after["flat"][2:10].tolist() == [22, 0, 0, 0, 0, 0, 0, 29]


@pytest.mark.parametrize("kind", ["NAdam", "ASGD"])
def test_the_numbers_in_torchs_state_are_not_cast_to_bf16(tmp_path, kind, caplog):
    class Half(Net):
        def __init__(self):
            super().__init__()
            self.bfloat16()

        def forward(self, x, y):
            return super().forward(x.bfloat16(), y)

    def factory(model):
        return getattr(torch.optim, kind)(model.parameters())

    with pytest.raises(RuntimeError) as caught:
        trainer_with(tmp_path / "wide", factory, model=Half).train()
    assert "set train.precision to bf16 or bf16-true" in notes_of(caught.value, caplog)
    trainer = assert_resumes_exactly(tmp_path, factory, model=Half, precision="bf16-true")
    numbers = [value for state in trainer.optimizer.state.values() for value in state.values() if not value.ndim]
    assert {number.dtype for number in numbers} == {torch.float32}


@pytest.mark.parametrize("device", DEVICES)
def test_a_layer_that_a_fused_step_trained_once_is_in_a_trainable_only_file(tmp_path, device):
    class Blink(Hook):
        def before_train_iter(self, trainer):
            trainer.model.body[0].requires_grad_(trainer.iter == 13)

    def frozen():
        (model := Net()).body[0].requires_grad_(False)
        return model

    def fused(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, fused=True)

    settings = {"model": frozen, "device": device, "checkpoint": {"period": {"trainable_only": True}}}
    (trainer := trainer_with(tmp_path, fused, Blink(), **settings)).train()
    assert "body.0.weight" not in torch.load(tmp_path / "epoch_1.pth")
    assert torch.equal(torch.load(tmp_path / "epoch_3.pth")["body.0.weight"], trainer.model.body[0].weight.cpu())


SWITCHES = [
    ("cpu", {}, {"fused": True}),
    ("cpu", {"fused": True}, {"foreach": True}),
    pytest.param("cuda", {}, {"fused": True}, marks=pytest.mark.cuda),
    pytest.param("cuda", {}, {"capturable": True}, marks=pytest.mark.cuda),
    pytest.param("cuda", {"fused": True}, {}, marks=pytest.mark.cuda),
]


@pytest.mark.parametrize("is_foreign", [False, True])
@pytest.mark.parametrize(("device", "before", "after"), SWITCHES)
def test_how_a_step_is_computed_can_change_at_a_resume(tmp_path, device, before, after, is_foreign):
    def build(folder, switches, **train):
        options = {f"train.optimizer.{key}": value for key, value in switches.items()}
        return make(tmp_path / folder, options=options, arguments={"device": device}, precision="fp16", **train)

    (first := build("a", before, max_epochs=1)).train()
    torch.save({"model": first.model.state_dict(), "optimizer": first.optimizer.state_dict()}, tmp_path / "theirs.pt")
    (trainer := build("b", after)).train(tmp_path / ("theirs.pt" if is_foreign else "a/epoch_1"))
    assert all(trainer.optimizer.param_groups[0][key] == after.get(key) for key in ("fused", "foreach"))
    for state in trainer.optimizer.state.values():
        assert state["step"].item() == trainer.updates > first.updates
        assert state["step"].device.type == (device if after.keys() & {"fused", "capturable"} else "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_a_rate_that_is_a_tensor_stays_that_tensor(tmp_path, device):
    rates = []

    def factory(model):
        rates.append(torch.tensor(0.01, device=device))
        return torch.optim.AdamW(model.parameters(), lr=rates[-1], fused=True)

    schedule = {"type": "StepLR", "step_size": 1, "gamma": 0.5}
    trainer = assert_resumes_exactly(tmp_path, factory, device=device, lr_scheduler=schedule)
    assert trainer.optimizer.param_groups[0]["lr"] is rates[-1]
    assert rates[-1].item() == pytest.approx(0.01 / 8)


def test_loading_an_optimizer_does_not_compare_each_parameters_index_with_every_other(tmp_path, monkeypatch):
    comparisons, model = [], nn.ParameterList(torch.ones(1) for _ in range(100))

    class Index(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return int(self) == other

    cast = torch.optim.Optimizer._process_value_according_to_param_policy
    counting = staticmethod(lambda parameter, value, index, *rest: cast(parameter, value, Index(index), *rest))
    monkeypatch.setattr(torch.optim.Optimizer, cast.__name__, counting)
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=3)
    with CheckpointManager(tmp_path, model=model, optimizer=optimizer) as manager:
        manager.step(1)
        optimizer.state.clear()
        manager.load(tmp_path / "latest")
    assert 100 <= len(comparisons) <= 1000
    assert [optimizer.state[each]["sum"].item() for each in model] == [3] * 100


def test_a_hook_that_adapts_the_saved_state_gets_plain_lists_and_may_remove_itself(tmp_path):
    seen, model = [], nn.Linear(1, 1)

    def once(_, state):
        seen.extend(type(group["params"]) for group in state["param_groups"])
        handle.remove()

    optimizer = torch.optim.Adagrad(model.parameters())
    handle = optimizer.register_load_state_dict_pre_hook(once)
    with CheckpointManager(tmp_path, model=model, optimizer=optimizer) as manager:
        manager.step(1)
        manager.load(tmp_path / "latest")
    assert seen == [list]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["Adagrad", "NAdam", "ASGD", "wrapper"])
def test_a_passed_optimizers_state_moves_with_the_model(tmp_path, kind):
    def stepped(model):
        optimizer = Lookahead(model) if kind == "wrapper" else getattr(torch.optim, kind)(model.parameters())
        model(*Points()[:8])["loss"].backward()
        optimizer.step()
        return optimizer

    def without_dropout():
        return Net(dropout=0, norm=False)

    trainers = [trainer_with(tmp_path / at, stepped, device=at, model=without_dropout) for at in ("cpu", "cuda")]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(state_of(each)["model"] for each in trainers), check_device=False, atol=1e-3, rtol=0)


class Bag(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(5, 3, sparse=sparse)

    def forward(self, x, y):
        logits = self.table((x.abs() * 2).long().clamp(max=4)).sum(1)  # Rows occur several times in a batch.
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits, "loss_weight": (y > 0).sum() + 1}


@pytest.mark.long_but_first
@pytest.mark.parametrize("clip", [None, {"max_norm": 0.1}, {"max_norm": 0.1, "norm_type": "inf"}, {"clip_value": 0.05}])
@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "SparseAdam"])
def test_sparse_gradients_are_accumulated_and_clipped_as_dense_ones_are(tmp_path, kind, clip):
    class Note(Hook):
        gradient = None

        def before_optimizer_step(self, trainer):
            self.gradient = trainer.model.table.weight.grad.to_dense() if self.gradient is None else self.gradient

    def first_gradient(kind, sparse):
        hooks = [{"type": "OptimizerHook", "cumulative_iters": 3, "grad_clip": clip}]
        trainer = trainer_with(
            tmp_path / str(sparse),
            lambda model: getattr(torch.optim, kind)(model.parameters(), lr=0.1),
            note := Note(),
            model=lambda: Bag(sparse),
            hooks=hooks,
        )
        assert trainer.train().stop_reason == "max_epochs"
        return note.gradient

    torch.testing.assert_close(first_gradient(kind, sparse=True), first_gradient("SGD", sparse=False))


def test_a_compressed_sparse_parameter_trains_with_accumulation_and_clipping(tmp_path):
    class Compressed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(3, 4).mul(0.1).to_sparse_csr())

        def forward(self, x, y):
            logits = torch.sparse.mm(self.weight, x.T).T
            return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}

    hooks = [{"type": "OptimizerHook", "cumulative_iters": 3, "grad_clip": {"max_norm": 0.1}}]
    trainer = trainer_with(
        tmp_path, lambda model: torch.optim.SGD(model.parameters(), 1), model=Compressed, hooks=hooks
    )
    trainer.train()
    assert 0.5 < trainer.model.weight.values().norm() < 0.2 + 12 * 0.1


def test_both_parts_of_a_complex_gradient_are_clipped_by_value(tmp_path):
    class Rotating(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(2, dtype=torch.cfloat))

        def forward(self, x, y):
            return {"loss": (self.weight * torch.tensor([3 + 0.25j, -3j])).real.sum(), "logits": x[:, :3]}

    hooks = [{"type": "OptimizerHook", "grad_clip": {"clip_value": 0.5}}]
    trainer = trainer_with(
        tmp_path, lambda model: torch.optim.SGD(model.parameters(), 1), model=Rotating, hooks=hooks, max_iters=1
    )
    trainer.train()
    assert trainer.model.weight.tolist() == [-0.5 + 0.25j, -0.5j]


@pytest.mark.parametrize("period", [{"save_strategy": "no"}, {"save_trainer_state": False}])
def test_state_that_cannot_be_saved_is_refused_unless_not_even_a_signal_would_save_it(tmp_path, period):
    class Closing(torch.optim.SGD):
        def step(self):
            self.state["later"] = {"call": lambda: None}

    def trainer(on_signal):
        checkpoint = {"period": period, "on_signal": on_signal}
        return trainer_with(tmp_path / str(on_signal), lambda model: Closing(model.parameters()), checkpoint=checkpoint)

    assert trainer(on_signal=False).train().stop_reason == "max_epochs"
    with pytest.raises(CheckpointError, match="A save on a signal would fail"):
        trainer(on_signal=True).train()
