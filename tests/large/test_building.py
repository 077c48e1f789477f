"""A model is built whole on as few ranks as can be, and is the one that a single process builds."""

import copy
import logging.handlers
import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from global_jobs import assert_same_run, bits_of, life, make
from jobs import DEVICE, Probe, assert_same
from torch import nn

from engine import Hook
from engine.errors import ConfigError
from engine.model.deferred import build_empty
from engine.wrappers import local

BUILDS = []  # Whether each build in this process had memory for its weights.
WAYS = [(1, "ddp"), (2, "ddp"), (3, "fsdp")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Linear(7, 7), nn.BatchNorm1d(7)
        nn.init.orthogonal_(self.mix.weight, gain=1 + random.random())
        self.register_buffer("scale", torch.arange(1, 8) / 7, persistent=False)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x):
        return x + self.norm(torch.cat([y := self.mix(x), -y]))[: len(x)].tanh() * self.scale + self.shift


class Custom(nn.Module):
    """Has its own initialisation, tied weights, and buffers inside and outside the state dict."""

    def __init__(self, trait=None, classes=3):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 7), nn.Sequential(Block(), Block())
        self.first, self.last, self.head = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, classes)
        self.last.weight = self.first.weight
        with torch.no_grad():
            self.head.bias.fill_(np.random.rand())
        self.gain = 1.0
        if trait == "reads_weights":
            self.gain = 1 / self.stem.weight.norm().item()
        if trait == "draws":
            self.gain = 1 + torch.rand(()).item()
        self.register_buffer("noise", torch.randn(7) if trait == "unsaved_draw" else torch.zeros(7), persistent=False)
        BUILDS.append(not self.stem.weight.is_meta)

    def forward(self, x, y):
        logits = self.head(self.last(self.blocks(self.first(self.stem(x) * self.gain + self.noise))))
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


class Draw(Hook):
    """Shows in its state with which streams the run began."""

    first = None

    def before_run(self, trainer):
        if not trainer.iter:
            self.first = [torch.rand(()).item(), random.random(), np.random.rand()]

    def state_dict(self):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]


def job(parallel="ddp", build="eager", **model):
    return {
        "model": {"type": f"{__name__}.Custom", **model},
        "train.parallel": {"type": parallel, "build": build, "timeout": 60},
        "train.max_iters": 4,
        "train.hooks": [f"{__name__}.Draw", {"type": "EMAHook", "decay": 0.5}],
    }


def built_whole(folder, options, stop_at=None):
    """How often this rank had the whole model."""
    BUILDS.clear()
    life(folder, options, stop_at)
    return sum(BUILDS)


def said_in_building(options):
    logging.getLogger("engine").addHandler(handler := logging.handlers.BufferingHandler(100))
    make("run", options=options)
    return " ".join(record.getMessage() for record in handler.buffer)


@pytest.fixture
def alone(ranks):
    ranks(1, life, "alone", job())
    return "alone"


@pytest.mark.long
def test_under_fsdp_rank_0_alone_builds_and_the_run_is_that_of_one_process(ranks, alone):
    assert ranks(3, built_whole, "run", job("fsdp")) == [1, 0, 0]
    assert_same_run("run", alone)


@pytest.mark.long
def test_without_a_global_batch_too_all_ranks_get_the_weights_of_one_process(ranks):
    options = {"train.dataloader.global_batch_size": None, "train.optimizer": {"type": "SGD", "lr": 0.0}}
    ranks(1, life, "alone", job() | options)
    for build in ("eager", "deferred"):
        ranks(2, life, build, job("fsdp", build) | options)
    ours, theirs = bits_of("eager/iter_4"), bits_of("alone/iter_4")
    weights = [key for key in theirs if key.startswith("model.") and key.endswith(("weight", "bias", "shift"))]
    assert len(weights) == 18 and all(ours[key] == theirs[key] for key in weights)
    assert_same_run("deferred", "eager")


@pytest.mark.long_but_first
@pytest.mark.parametrize(("count", "parallel"), WAYS)
def test_a_deferred_model_is_whole_once_at_the_start_and_nowhere_at_a_resume(ranks, alone, count, parallel):
    assert ranks(count, built_whole, "run", job(parallel, "deferred"), 2) == [1, 0, 0][:count]
    assert ranks(count, built_whole, "run", job(parallel, "deferred")) == [0] * count
    assert_same_run("run", alone)


@pytest.mark.long
@pytest.mark.parametrize(("classes", "whole"), [(3, [0, 0]), (5, [1, 0])])
def test_load_from_spares_the_build_if_it_covers_the_model(ranks, classes, whole):
    torch.save(Custom().state_dict(), "base.pth")
    options = {"train.load_from": "base.pth", "train.hooks": []}
    ranks(1, life, "alone", job(classes=classes) | options)
    assert ranks(2, built_whole, "run", job("fsdp", "deferred", classes=classes) | options) == whole
    assert_same_run("run", "alone")


@pytest.mark.long
@pytest.mark.parametrize("build", ["eager", "deferred"])
@pytest.mark.parametrize("trait", ["reads_weights", "draws", "unsaved_draw"])
def test_a_constructor_that_needs_more_than_shapes_still_gives_the_run_of_one_process(ranks, trait, build):
    ranks(1, life, "alone", job(trait=trait))
    ranks(2, life, "run", job("fsdp", build, trait=trait), 2)
    ranks(2, life, "run", job("fsdp", build, trait=trait))
    assert_same_run("run", "alone")
    said = ranks(2, said_in_building, job("fsdp", build, trait=trait))[0]
    assert ("the model can't be deferred" in said) == (build == "deferred")
    assert ("1 more rank(s) build the whole model" in said) == (trait != "unsaved_draw")


class Holds:
    def __init__(self, values):
        self.values = values

    def __call__(self, x):
        return x + self.values


def with_extra(kind):
    """Has something that an empty build would get wrong, where no state dict shows it."""
    model, noise = Custom(), torch.randn(7)
    callables = {"object": Holds(noise), "partial": partial(torch.add, other=noise), "closure": lambda x: x + noise}
    if kind in callables:
        model.first.extra = callables[kind]
        model.first.register_forward_hook(lambda layer, inputs, output: layer.extra(output))
    elif kind == "hook":
        model.first.register_forward_hook(lambda layer, inputs, output: output + noise)
    elif kind == "hidden_module":
        model.first.extra = [nn.Linear(7, 7).requires_grad_(False)]
        model.first.register_forward_hook(lambda layer, inputs, output: layer.extra[0](output))
    elif kind == "gradient_hook":
        model.head.weight.register_hook(torch.zeros_like)
    elif kind == "shared_memory":
        model.last.bias.data = model.first.bias.data
    elif kind == "listed":
        model.first.bias = bias = nn.Parameter(torch.ones(7))
        model.first.extra = [bias]
        model.first.register_forward_hook(lambda layer, inputs, output: output + layer.extra[0])
    return model


@pytest.mark.long
@pytest.mark.parametrize("kind", ["object", "partial", "closure", "hook", "hidden_module"])
def test_so_does_one_that_hides_what_it_has_drawn(ranks, kind):
    options = job("fsdp") | {"model": {"type": f"{__name__}.with_extra", "kind": kind}, "train.max_iters": 2}
    ranks(1, life, "alone", options)
    ranks(2, life, "run", options)
    assert_same_run("run", "alone")


@pytest.mark.parametrize("kind", ["closure", "hidden_module", "gradient_hook", "shared_memory", "listed"])
def test_a_model_is_not_deferred_if_that_would_lose_something(kind, caplog):
    for build in ("eager", "deferred"):
        make(build, options=job(build=build) | {"model": {"type": f"{__name__}.with_extra", "kind": kind}}).train()
    assert_same_run("deferred", "eager")
    assert "can't be deferred" in caplog.text


def torchs_layers():
    norms = [nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.utils.spectral_norm(nn.Linear(2, 2))]
    return nn.Sequential(*norms, nn.LSTM(2, 2), nn.Transformer(4, 2, 1, 1, 4, batch_first=True))


def test_torchs_own_layers_can_be_deferred(caplog):
    trainer = make("run", options=job(build="deferred") | {"model": f"{__name__}.torchs_layers"})
    assert "can't be deferred" not in caplog.text and all(each.isnan().all() for each in trainer.model.parameters())


@pytest.mark.long
def test_a_deferred_model_that_keeps_only_its_trained_weights_is_built_for_the_rest(ranks):
    options = {"train.checkpoint.period.trainable_only": True, "model": f"{__name__}.frozen", "train.hooks": []}
    ranks(1, life, "alone", job() | options)
    ranks(2, life, "run", job("fsdp", "deferred") | options, 2)
    assert ranks(2, built_whole, "run", job("fsdp", "deferred") | options) == [1, 0]
    assert_same_run("run", "alone")


def frozen():
    model = Custom()
    model.blocks.requires_grad_(False)
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_deferred_model_can_be_evaluated_and_saved_before_any_training(device):
    eager, deferred = (make(build, options=job(build=build), device=device) for build in ("eager", "deferred"))
    assert deferred.evaluate() == eager.evaluate()
    path = make("saved", options=job(build="deferred") | {"train.hooks": []}, device=device).save_checkpoint("first")
    assert_same(torch.load(path), {key: value.cpu() for key, value in eager.model.state_dict().items()})


def changed_early(parallel):
    trainer = make("run", options=job(parallel, "deferred"))
    with torch.no_grad():
        trainer.model.stem.weight.mul_(0.5)
    local(trainer.model.head.weight).data[0] = 0
    trainer.train()


@pytest.mark.parametrize(("count", "parallel"), [(1, "ddp"), (2, "fsdp")])
def test_a_change_to_weights_that_do_not_exist_yet_is_refused(ranks, count, parallel):
    errors = ranks.errors(count, changed_early, parallel)
    assert all("stem.weight, head.weight was changed before it had values" in error for error in errors)


def test_an_empty_build_computes_no_weights_and_makes_buffers_where_it_would():
    def build():
        layer = nn.Linear(10**6, 10**6, device="meta")
        layer.weight = nn.Parameter(torch.zeros(1).expand(10**6, 10**6))  # To fill it would take 4 TB.
        nn.init.normal_(layer.weight), nn.init.trunc_normal_(layer.weight), layer.weight.data.uniform_()
        layer.register_buffer("steps", torch.arange(3, device=layer.weight.device))
        return nn.Sequential(layer, copy.deepcopy(nn.Linear(2, 2)).to("cpu", torch.bfloat16).requires_grad_(False))

    first, second = build_empty(build)
    assert first.steps.tolist() == [0, 1, 2] and type(first.weight) is type(second.weight) is nn.Parameter
    assert (second.weight.device.type, second.weight.dtype, second.weight.requires_grad) == (
        "meta",
        torch.bfloat16,
        False,
    )


# Models that are passed on the meta device


class Plain(Custom):
    def __init__(self):
        super().__init__()
        for module in self.modules():
            module._non_persistent_buffers_set.clear()


def passed(folder, parallel, device, stop_at=None, load_from=None, kind=Plain, own_optimizer=False):
    with torch.device(device):
        model = kind()
    options = job(parallel) | {"train.load_from": load_from, "train.hooks": [], "model": None}
    given = {"optimizers": (torch.optim.AdamW(model.parameters(), lr=0.01), None)} if own_optimizer else {}
    make(folder, probe := Probe(stop_at, "stop"), options=options, model=model, **given).train(resume=True)
    return probe.started_at


@pytest.mark.long
@pytest.mark.parametrize(("count", "parallel"), WAYS)
def test_a_model_on_meta_takes_its_values_from_load_from_or_a_resume(ranks, count, parallel):
    torch.save(Plain().state_dict(), "base.pth")
    ranks(1, passed, "alone", "ddp", "cpu", None, "base.pth", Plain, True)
    ranks(count, passed, "run", parallel, "meta", 2, "base.pth", Plain, True)
    os.remove("base.pth")
    assert ranks(count, passed, "run", parallel, "meta", None, None, Plain, True) == [2] * count
    assert_same_run("run", "alone")


@pytest.mark.parametrize(("count", "parallel"), [(1, "ddp"), (2, "fsdp")])
def test_what_is_left_on_meta_is_refused_before_the_first_batch(ranks, count, parallel):
    torch.save({key: value for key, value in Plain().state_dict().items() if key != "head.bias"}, "part.pth")
    torch.save(Custom().state_dict(), "whole.pth")
    for name, arguments in [("stem.weight", ()), ("head.bias", ("part.pth",)), ("noise", ("whole.pth", Custom))]:
        errors = ranks.errors(count, passed, name, parallel, "meta", None, *arguments)
        assert all(error.startswith("ConfigError") and name in error and "meta device" in error for error in errors)
        assert not Path(name, "metrics.jsonl").exists() or not Path(name, "metrics.jsonl").read_text()


def test_evaluating_a_model_without_values_is_refused():
    with torch.device("meta"):
        model = Plain()
    with pytest.raises(ConfigError, match="came on the meta device"):
        make("run", options=job() | {"model": None}, model=model, device=DEVICE).evaluate()


def test_so_is_a_plain_tensor_on_meta():
    with torch.device("meta"):
        (model := Plain()).head.table = torch.ones(3)
    with pytest.raises(ConfigError, match=r"head\.table came on the meta device, and is a plain attribute"):
        make("run", options=job() | {"model": None}, model=model)
