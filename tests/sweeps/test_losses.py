"""All of `torch.nn`'s losses, with their weights and ignored labels, against one batch in a plain loop."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
from sweeping import CannotBuild, sweep
from torch import nn
from torch.utils.data import default_collate

from engine import EpochBasedTrainer

ROWS, CLASSES, PLACES = 9, 4, 5
LOSSES = [name for name in nn.modules.loss.__all__ if name != "NLLLoss2d"]  # That one is another name for NLLLoss.
OPTIONS = {
    "plain": {},
    "weight": {"weight": torch.tensor([1.0, 5, 10, 0.5])},
    "pos_weight": {"pos_weight": torch.tensor([1.0, 5, 10, 0.5])},
    "ignore_index": {"ignore_index": 1},
    "weight and ignore_index": {"weight": torch.tensor([1.0, 5, 10, 0.5]), "ignore_index": 1},
    "label_smoothing": {"label_smoothing": 0.1, "weight": torch.tensor([1.0, 5, 10, 0.5])},
}
if hasattr(nn, "LinearCrossEntropyOptions"):
    OPTIONS["in chunks"] = {"options": nn.LinearCrossEntropyOptions(), **OPTIONS["weight"]}


def rows():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASSES, (ROWS, PLACES), generator=generator)
    labels[torch.arange(PLACES) >= torch.tensor([5, 1, 2, 5, 1, 1, 2, 1, 4])[:, None]] = -100
    return list(zip(torch.randn(ROWS, 3, PLACES, generator=generator), labels, strict=True))


# The ways in which losses are called, on scores of (rows, classes, places) and padded labels. Each takes all that fit.
CALLS = {
    "padded labels": lambda loss, x, y: loss(x, y),
    "flattened": lambda loss, x, y: loss(x.transpose(1, 2).flatten(0, 1), y.flatten()),
    "classes": lambda loss, x, y: loss(x[..., 0], y[:, 0]),
    "probabilities": lambda loss, x, y: loss(x[..., 0].sigmoid(), x[..., 1].detach().softmax(1)),
    "label sets": lambda loss, x, y: loss(x[..., 0], y[:, :CLASSES].clamp(min=-1)),
    "signed pairs": lambda loss, x, y: loss(x[..., 0], x[..., 1], 1 - 2 * (y[:, 0] % 2)),
    "ranked pairs": lambda loss, x, y: loss(x[:, :1, 0], x[:, :1, 1], 1.0 - 2 * (y[:, :1] % 2)),
    "triples": lambda loss, x, y: loss(x[..., 0], x[..., 1], x[..., 2].exp()),
    "sequences": lambda loss, x, y: loss(
        x.log_softmax(1).permute(2, 0, 1), y[:, :2].clamp(min=1), torch.full([len(y)], PLACES), (y[:, :2] >= 0).sum(1)
    ),
}


class Model(nn.Module):
    def __init__(self, loss, call):
        super().__init__()
        self.layer, self.loss, self.call = nn.Conv1d(3, CLASSES, 1), loss, call

    def forward(self, x, y):
        return self.call(self.loss, self.layer(x), y)


def model_for(name, option, call):
    torch.manual_seed(0)
    needed = {key: CLASSES for key in ("in_features", "num_classes") if key in takes(name)}
    model = Model(getattr(nn, name)(**needed, **OPTIONS[option]), CALLS[call])
    if "ignore_index" in OPTIONS[option]:  # Then the padding is a label like any other.
        model.call = lambda loss, x, y: CALLS[call](loss, x, y.where(y >= 0, 1))
    model(*default_collate(rows())).backward()
    return model


def takes(name):
    return inspect.signature(getattr(nn, name)).parameters


def members():
    for name in LOSSES:
        for option in [option for option, values in OPTIONS.items() if values.keys() <= takes(name).keys()]:
            fitting = []
            for call in CALLS:
                try:
                    model_for(name, option, call)
                    fitting.append(call)
                except Exception:
                    continue
            yield from ((name, option, call) for call in fitting or ["no call fits"])


def check(member, folder):
    if member[2] not in CALLS:
        raise CannotBuild("no way of calling it fits")
    plain = model_for(*member)
    start = copy.deepcopy(plain)
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    expected = plain.state_dict(), plain(*default_collate(rows())).item()
    for window, loader in ((3, {}), (1, {"global_batch_size": 12})):
        train = {
            "max_epochs": 1,
            "checkpoint": False,
            "dataloader": {"batch_size_per_gpu": 4, "shuffle": False, **loader},
        }
        train["optimizer"] = {"type": "SGD", "lr": 1.0, "options": {"cumulative_iters": window}}
        data = {"train_dataset": rows(), "eval_dataset": rows(), "work_dir": Path(folder, str(window))}
        trainer = EpochBasedTrainer(model := copy.deepcopy(start), cfg={"train": train}, device="cpu", **data)
        loss = trainer.train().metrics["val_loss"]
        torch.testing.assert_close((model.state_dict(), loss), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_an_update_and_its_score_are_those_of_one_batch(request):
    outcomes = sweep(request, "Losses", list(members()), check, sample=20)
    assert not outcomes["refused"]
