"""Models that torch's DDP alone can't train: with caches in buffers, and with checkpointing of their own."""

import copy

import pytest
import torch
import torch.distributed as dist
from jobs import Probe, assert_same
from rank_jobs import Stack, assert_close, reducing_iterations, sgd, stack, stopped_and_unbroken, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine import EpochBasedTrainer


class RunAgain(torch.autograd.Function):
    """Checkpointing as other libraries write it: the graph shows nothing of the layer's parameters."""

    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.layer(context.x).backward(gradient)
        return None, context.x.grad


class Checkpointed(Stack):
    """`how` applies to the batches that begin with a positive number, so the ranks often differ in it."""

    def __init__(self, how=None, repeats=False):
        super().__init__()
        self.how, self.repeats = how, repeats

    def forward(self, x, y):
        hidden = self.stem(x)
        for block in [*self.blocks, *self.blocks] if self.repeats else self.blocks:
            if self.how is None or x[0, 0] < 0 or not self.training:
                hidden = block(hidden).tanh()
            elif self.how == "torch":
                hidden = checkpoint(block, hidden, use_reentrant=True).tanh()
            else:
                hidden = RunAgain.apply(block, hidden).tanh()
        logits = self.module(hidden)  # `mix` is unused.
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


def with_and_without(how, repeats, window):
    results = []
    for each in (how, None):
        options = {"model": {"type": Checkpointed, "how": each, "repeats": repeats}, "train.max_epochs": 1}
        options["train.optimizer"] = sgd(cumulative_iters=window)
        trainer = stack(str(each), "ddp", 4, options=options)
        trainer.train()
        results.append(weights(trainer))
    return results


@pytest.mark.long_but_first
@pytest.mark.parametrize(("how", "repeats", "window"), [("torch", False, 1), ("torch", True, 2), ("own", True, 1)])
def test_reentrant_checkpointing_trains_as_the_plain_model_does(ranks, how, repeats, window):
    results = ranks(2, with_and_without, how, repeats, window)
    assert_same(results[1], results[0])
    (assert_close if repeats else assert_same)(*results[0])


def resumed_with_checkpointing():
    options = {"model": {"type": Checkpointed, "how": "torch", "repeats": True}}
    return stopped_and_unbroken(lambda folder, *hooks: stack(folder, "ddp", 4, *hooks, options=options))


@pytest.mark.long
def test_and_resumes_exactly_on_three_ranks(ranks):
    assert_same(*ranks(3, resumed_with_checkpointing)[0])


def reductions_with_checkpointing():
    options = {"model": {"type": Checkpointed, "how": "torch"}, "train.optimizer": sgd(cumulative_iters=3)}
    return reducing_iterations(options)


def test_its_gradients_still_go_through_the_wrapper_once_in_a_window(ranks):
    assert ranks(2, reductions_with_checkpointing) == [[3, 6, 9, 12]] * 2


# Caches


def on_rows(folder, model, lengths, *hooks, kind=EpochBasedTrainer):
    """Rank 0 gets the rows at even places, and rank 1 the others."""
    dice = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 32, (length,), generator=dice) for length in lengths]
    train = {"work_dir": folder, "max_epochs": 1, "optimizer": sgd(), "parallel": {"timeout": 120}}
    train["dataloader"] = {"batch_size_per_gpu": 1, "shuffle": False}
    data = [{"input_ids": row, "labels": row} for row in rows]
    return kind(model, cfg={"train": train}, train_dataset=data, eval_dataset=data[:3], callbacks=hooks, device="cpu")


class Table(nn.Module):
    """Makes its rows when it first needs them, and more when they are too few."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("rows", None, persistent=False)

    def forward(self, length):
        if length > self.length:
            self.length, self.rows = length, torch.arange(float(length)).cos()
        return self.rows[:length, None]


class Positional(nn.Module):
    def __init__(self, is_cached):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(32, 4), nn.Linear(4, 32)
        self.table = Table() if is_cached else None
        self.register_buffer("mask", torch.ones(()), persistent=False)
        self.rank = None

    def forward(self, input_ids, labels):
        logits = self.head(self.embedding(input_ids[0]) + (self.table or Table())(input_ids.shape[1]))
        return {"loss": nn.functional.cross_entropy(logits, labels[0])}


class OwnStep(EpochBasedTrainer):
    def train_step(self, model, inputs):
        return model(**inputs)


def with_and_without_a_cache(kind, is_wrapped):
    results = []
    for is_cached in (True, False):
        model = Positional(is_cached)
        given = nn.parallel.DistributedDataParallel(model) if is_wrapped else model
        trainer = on_rows(str(is_cached), given, [4, 9, 5, 7, 12, 3, 6, 11], kind=kind)
        model.rank = dist.get_rank()
        trainer.train()
        assert model.rank == dist.get_rank()
        results.append(weights(trainer))
    return results


@pytest.mark.parametrize(
    ("kind", "is_wrapped"), [(EpochBasedTrainer, False), (EpochBasedTrainer, True), (OwnStep, False)]
)
def test_a_cache_that_grows_on_each_rank_by_itself_changes_nothing(ranks, kind, is_wrapped):
    for cached, plain in ranks(2, with_and_without_a_cache, kind, is_wrapped):
        assert_same(cached, plain)


def llama_with_dynamic_rope():
    import transformers
    from hugging_face_jobs import DECODER

    torch.manual_seed(0)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**DECODER, max_position_embeddings=8, rope_parameters=rope, initializer_range=0.5)
    )


ROPE_LENGTHS = [5, 20, 5, 14, 16, 4, 4, 12, 6, 18, 5, 10]


def with_dynamic_rope():
    unbroken = on_rows("unbroken", llama_with_dynamic_rope(), ROPE_LENGTHS)
    unbroken.train()
    with pytest.raises(SystemExit):
        on_rows("run", llama_with_dynamic_rope(), ROPE_LENGTHS, Probe(2, "SIGTERM")).train()
    resumed = on_rows("run", llama_with_dynamic_rope(), ROPE_LENGTHS, probe := Probe())
    resumed.train(resume=True)
    assert 0 < probe.started_at < 6
    return weights(unbroken), weights(resumed)


def by_hand_from_the_first_rows_cache():
    """Both rows of an update find the cache as the first row of the update before has left it."""
    model, dice = llama_with_dynamic_rope(), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    rows = [torch.randint(3, 32, (1, length), generator=dice) for length in ROPE_LENGTHS]
    for pair in zip(rows[::2], rows[1::2], strict=True):
        caches = [copy.deepcopy(model.model.rotary_emb) for _ in pair]
        for row, model.model.rotary_emb in zip(pair, caches, strict=True):
            share = (row.numel() - 1) / sum(each.numel() - 1 for each in pair)
            (model(input_ids=row, labels=row).loss * share).backward()
        model.model.rotary_emb = caches[0]
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.long
def test_a_llama_with_dynamic_rope_trains_with_rank_0s_cache_and_resumes_exactly(ranks):
    pytest.importorskip("transformers")
    for unbroken, resumed in ranks(2, with_dynamic_rope):
        assert_same(resumed, unbroken)
        torch.testing.assert_close(unbroken, dict(by_hand_from_the_first_rows_cache()), rtol=0, atol=1e-4)
