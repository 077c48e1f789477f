"""How much of a model a file may leave without values, and how much of a file a model may leave unused."""

import functools

import pytest
import torch
from jobs import make
from torch import nn

from engine import CheckpointError
from engine.checkpoint.state import weights


class Block(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.dense = nn.Linear(width, width)
        if rank:
            self.down = nn.Linear(width, rank)
            self.up = nn.Linear(rank, width)

    def forward(self, x):
        return self.dense(x).tanh()


class Deep(nn.Module):
    """A stem, a stack of blocks under the name `stack`, and a head. `early` is a second head that is declared first."""

    def __init__(self, depth=6, width=8, classes=3, rank=0, stack="layers", head="head", early=0, table=5):
        super().__init__()
        self.early = nn.Linear(width, early) if early else None
        self.table = nn.Embedding(table, 4)
        self.stem = nn.Linear(4, width)
        self.add_module(stack, nn.Sequential(*(Block(width, rank) for _ in range(depth))))
        self.add_module(head, nn.Linear(width, classes))
        self.register_buffer("positions", torch.arange(3), persistent=False)
        self.names = stack, head

    def forward(self, x, y):
        logits = self.get_submodule(self.names[1])(self.get_submodule(self.names[0])(self.stem(x)))
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


def start_from(weights, model, **train):
    torch.save(weights, "file.pth")
    still = {"type": "SGD", "lr": 0.0}
    make("run", arguments={"model": model}, load_from="file.pth", max_iters=1, optimizer=still, **train).train()
    assert torch.equal(model.stem.weight.cpu(), weights["stem.weight"])


NEW = {
    "other classes": ({}, {"classes": 7}),
    "another head": ({}, {"head": "classifier"}),
    "a head larger than the rest": ({}, {"classes": 1000}),
    "a head that is declared first": ({}, {"early": 2}),
    "other classes of that": ({"early": 2}, {"early": 6}),
    "adapters": ({}, {"rank": 2}),
    "adapters and a head": ({}, {"rank": 2, "classes": 7}),
    "fewer layers": ({}, {"depth": 3}),
}
MORE = {
    "more layers": ({}, {"depth": 7}),
    "a renamed backbone": ({}, {"stack": "blocks"}),
    "a renamed backbone and head": ({}, {"stack": "blocks", "head": "classifier"}),
    "another width": ({}, {"width": 16}),
    "another vocabulary": ({}, {"table": 6}),
    "more layers and a head": ({}, {"depth": 7, "classes": 7}),
}


@pytest.mark.parametrize("kind", NEW)
def test_load_from_may_leave_a_new_head_or_adapter_without_values(kind, caplog):
    theirs, ours = NEW[kind]
    start_from(Deep(**theirs).state_dict(), Deep(**ours))
    assert "skipped" in caplog.text
    assert {record.levelname for record in caplog.records} == {"INFO"}


@pytest.mark.parametrize("kind", MORE)
def test_more_than_that_is_refused(kind):
    theirs, ours = MORE[kind]
    with pytest.raises(CheckpointError, match="more than a new head or adapter"):
        start_from(Deep(**theirs).state_dict(), Deep(**ours))


@pytest.mark.parametrize("kept", [("stem",), ("stem", "head"), ("table", "stem")])
def test_a_file_of_a_few_layers_needs_the_line_that_the_refusal_prints(kept):
    weights = {key: value for key, value in Deep().state_dict().items() if key.startswith(kept)}
    with pytest.raises(CheckpointError, match=r"add \{type: LoadCheckpointHook, strict: false\} to train.hooks"):
        start_from(weights, Deep())
    start_from(weights, Deep(), hooks=[{"type": "LoadCheckpointHook", "strict": False}])


@pytest.mark.parametrize("theirs", [{"depth": 6}, {"depth": 3, "rank": 2}], ids=["layers", "adapters"])
def test_an_evaluation_refuses_a_model_that_is_only_a_part_of_the_files(theirs):
    torch.save(Deep(**theirs).state_dict(), "file.pth")
    trainer = make("run", arguments={"model": Deep(depth=3)})
    with pytest.raises(CheckpointError, match=r"unexpected .*layers\.\d"):
        trainer.evaluate("file.pth")
    assert trainer.evaluate("file.pth", strict=False)


def test_it_takes_a_file_whose_other_tensors_cannot_change_the_outputs():
    theirs = Deep()
    held = {f"model.{key}": value for key, value in theirs.state_dict().items()}
    torch.save(held | {"model.positions": theirs.positions, "criterion.weight": torch.ones(3)}, "file.pth")
    assert (
        make("a", arguments={"model": Deep()}).evaluate("file.pth") == make("b", arguments={"model": theirs}).evaluate()
    )


def test_a_file_with_two_values_for_a_tied_tensor_is_refused():
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
        model[1].weight = model[0].weight
        return make("run", arguments={"model": model}, options={"loss": "CrossEntropyLoss"})

    state = {key: value.clone() for key, value in tied().model.state_dict().items()}
    torch.save(state, "alike.pth")
    torch.save(state | {"1.weight": torch.ones(4, 4)}, "apart.pth")
    assert tied().evaluate("alike.pth").keys() == tied().evaluate("apart.pth", strict=False).keys()
    with pytest.raises(CheckpointError, match=r"different values for 0\.weight and 1\.weight"):
        tied().evaluate("apart.pth")


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale), persistent=False)
        self.weight = torch.nn.Parameter(torch.tensor(scale))

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, scale):
        self.inverse = 1 / scale


def test_extra_state_that_is_a_buffer_is_given_to_its_setter():
    weights.load(model := Scaled(1.0), Scaled(4.0).state_dict())
    assert model.inverse == 0.25


@pytest.mark.parametrize("method", ["load_state_dict", "_load_from_state_dict"])
def test_a_loader_that_is_patched_in_gets_all_keys(method):
    model, seen = torch.nn.Linear(2, 2), []
    setattr(model, method, functools.wraps(getattr(model, method))(lambda state, *_, **__: seen.extend(state)))
    weights.load(model, torch.nn.Linear(2, 2).state_dict())
    assert seen == ["weight", "bias"]
