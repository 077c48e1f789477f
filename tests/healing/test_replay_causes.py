"""`engine replay` blames the sample, the module or the iteration in which a NaN has really begun."""

import json
import math

import pytest
import torch
from jobs import cli
from processes import engine
from torch import nn
from torch.utils.data import default_collate

from engine import EngineError, EpochBasedTrainer, Hook

HERE = __name__


def points(x=None, y=None, masked=False):
    """Sample 6 has these values."""
    data = [{"x": torch.full((4,), index / 8), "y": torch.tensor([index + 1.0])} for index in range(8)]
    data[6] |= {key: torch.full_like(data[6][key], float(each)) for key, each in (("x", x), ("y", y)) if each}
    return [each | {"mask": torch.tensor([0, -math.inf])} for each in data] if masked else data


class Log(nn.Module):
    def forward(self, y):
        return y.log()


class Model(nn.Module):
    def __init__(self, way="log"):
        super().__init__()
        self.way, self.layer, self.log = way, nn.Linear(4, 1), Log()

    def forward(self, x, y, mask=None):
        z = self.layer(x)
        if self.way == "rows":
            return {"z": z, "y": y}
        if self.way == "aux":
            return {"loss": z.mean(), "aux_loss": self.log(y).mean()}
        return {"loss": z.mean() + self.log(y).mean()}


def of_rows(z, y):
    return (z @ z.T).mean() * y.log().mean()


class Reversing:
    def __call__(self, samples):
        return default_collate(samples[::-1])


class OwnStep(EpochBasedTrainer):
    def train_step(self, model, inputs):
        return {"loss": (model.layer(inputs["x"]) * inputs["y"].log()).mean()}


def diverged(data, way="log", *, loader=(), train=(), cls=EpochBasedTrainer, **top):
    cfg = {
        "model": {"type": f"{HERE}.Model", "way": way},
        "dataset": {"train": {"type": f"{HERE}.points", **data}},
        "train": {
            "max_epochs": 1,
            "optimizer": {"type": "SGD"},
            "dataloader": {"batch_size_per_gpu": 4, "shuffle": False, **dict(loader)},
            **dict(train),
        },
        **top,
    }
    with pytest.raises(EngineError, match="diverged"):
        cls(cfg=cfg, work_dir="run").train()


def replayed(at):
    return json.loads(cli("replay", "run/config.yaml", "--iter", at, "--json"))


def test_the_sample_is_named_wherever_the_collator_has_put_it():
    diverged({"x": "nan"}, loader={"collate_fn": {"type": f"{HERE}.Reversing"}})
    found = replayed(2)
    assert (found["non_finite_samples"], found["non_finite_rows"]) == ([6], [1])


def test_a_mask_is_no_bad_sample():
    diverged({"y": -1, "masked": True})
    text = cli("replay", "run/config.yaml", "--iter", 2)
    assert "the output of the module 'log' (Log)" in text
    assert "The batch is not finite" not in text
    assert "The dataset" not in text


def test_minus_infinity_that_reaches_the_loss_is_no_mask():
    diverged({"y": "0"})
    found = replayed(2)
    assert (found["first_non_finite"], found["non_finite_after"]) == ("log", {})


class Mask(nn.Module):
    def forward(self):
        return torch.tensor([0, -math.inf])


class OfLogarithms(nn.Module):
    """Its layer makes a NaN of the logarithms of a row of zeros."""

    def __init__(self, way):
        super().__init__()
        self.way, self.mask, self.log, self.layer = way, Mask(), nn.Sequential(Log(), nn.Identity()), nn.Linear(4, 1)
        self.layer.weight.data = torch.tensor([[1.0, -1, 1, -1]])

    def forward(self, x, y):
        scale = self.mask().softmax(0)[0] if self.way == "masked" else 1
        return {"loss": self.layer(scale * (x.log() if self.way == "inline" else self.log(x))).mean()}


@pytest.mark.parametrize(
    ("way", "sources"),
    [
        ("module", {"log.0": "Log"}),
        ("masked", {"mask": "Mask", "log.0": "Log"}),
        ("inline", {"OfLogarithms": "OfLogarithms"}),
    ],
)
def test_each_module_that_has_made_a_minus_infinity_before_the_first_nan_is_named(way, sources):
    diverged({}, model={"type": f"{HERE}.OfLogarithms", "way": way})
    found = replayed(1)
    assert (found["first_non_finite"], found["non_finite_after"]) == ("layer", sources)
    text = cli("replay", "run/config.yaml", "--iter", 1)
    assert all(f"-inf arises in the module {name!r} ({kind})." in text for name, kind in sources.items())
    assert "The next value that is not finite is the output of the module 'layer' (Linear)." in text
    assert "The first computed value" not in text


def test_a_batch_that_a_hook_has_spoiled_is_not_the_datasets_fault():
    diverged({}, train={"hooks": [{"type": f"{HERE}.Divide"}]})
    found = replayed(1)
    assert (found["non_finite_inputs"], found["non_finite_samples"]) == ({"batch['x']": "nan"}, [])


class Divide(Hook):
    def before_micro_batch(self, trainer):
        trainer.data_batch["x"] /= 0


def test_no_module_is_blamed_for_what_train_step_has_done():
    diverged({"y": -1}, cls=OwnStep, trainer={"type": f"{HERE}.OwnStep"})
    assert "comes from code outside the modules" in cli("replay", "run/config.yaml", "--iter", 2)


def test_a_loss_that_is_only_logged_is_traced_too():
    diverged({"y": -1}, "aux")
    found = replayed(2)
    assert (found["first_non_finite"], found["logged"]["aux_loss"], found["spike_returned"]) == ("log", None, True)


@pytest.mark.parametrize(("at", "other"), [(2, 4), (4, None)])
def test_another_iteration_of_the_update_is_named_as_such(at, other):
    optimizer = {"type": "SGD", "options": {"cumulative_iters": 4}}
    diverged({"x": "nan"}, loader={"batch_size_per_gpu": 2}, train={"optimizer": optimizer})
    found = replayed(at)
    assert (found["non_finite_iter"], found["non_finite_micro_batch"]) == (other, None if other else 1)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize(("data", "module"), [({"x": "nan"}, "layer"), ({"y": -1}, "train_step")])
def test_a_batch_loss_has_the_same_cause_on_any_ranks(data, module, ranks):
    loader = {"batch_size_per_gpu": 2, "global_batch_size": 8}
    diverged(data, "rows", loader=loader, batch_loss={"type": f"{HERE}.of_rows"})
    words = ("replay", "run/config.yaml", "--iter", 1, "--json")
    found = json.loads(cli(*words) if ranks == 1 else engine("launch", "--nproc", 2, "-m", "engine", *words).stdout)
    assert found["first_non_finite"] == module
    place = found["non_finite_micro_batch"], found["non_finite_samples"]
    assert place == ((4, [6]) if module == "layer" else (None, []))
