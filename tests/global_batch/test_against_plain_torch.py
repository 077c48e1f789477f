"""A global batch trains as one large batch does in plain PyTorch."""

import copy
import itertools
import math

import pytest
import torch
from global_jobs import Decoder, assert_same_run, life, make
from jobs import Points, rows
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from engine import EpochBasedTrainer, Hook
from engine.distributed.world import World
from engine.optim.exact_norm import exact_norm
from engine.wrappers import is_sharded

CALM = {
    "model.dropout": 0.0,
    "model.norm": False,
    "dataset.train.augment": False,
    "train.dataloader.shuffle": False,
    "train.max_epochs": 2,
    "train.logging.interval": 1,
    "train.optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9, "options": {"grad_clip": {"max_norm": 1.0}}},
}


class Steady(Decoder):
    """Treats each sample by itself, as a comparison between batch sizes needs."""

    def forward(self, x, y):
        ignored = y[:1] * 0 + (0 if self.weighted else -100)
        outputs = super().forward(torch.cat([x[:1] * 0, x]), torch.cat([ignored, y]))
        return {**outputs, "logits": outputs["logits"][1:]}


def weights_of(trainer):
    state = trainer.unwrap_module(trainer.model).state_dict()
    return {key: (each.full_tensor() if is_sharded(each) else each).clone() for key, each in state.items()}


def trained(folder, options):
    first = weights_of(trainer := make(folder, options=options, device="cpu"))
    trainer.train()
    return first, weights_of(trainer)


@pytest.mark.long
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("count", "parallel"), [(1, "ddp"), (3, "ddp"), (3, "fsdp")])
def test_it_matches_one_large_batch_with_the_short_last_one(ranks, count, parallel, weighted):
    options = {**CALM, "model.type": f"{__name__}.Steady", "model.weighted": weighted, "train.parallel.type": parallel}
    first, last = ranks(count, trained, "run", options)[0]

    model, expected = Steady(0.0, False, weighted), []
    model.load_state_dict(first)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in [*DataLoader(Points(53), 12)] * 2:
        optimizer.zero_grad()
        (loss := model(x, y)["loss"]).backward()
        expected += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
    torch.testing.assert_close(last, dict(model.state_dict()), atol=1e-6, rtol=0)
    logged = [row[key] for row in rows("run") if row["mode"] == "train" for key in ("loss", "grad_norm")]
    assert logged == pytest.approx(expected, abs=2e-6)


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 2])
def test_a_layer_that_runs_twice_under_reentrant_checkpointing_is_updated_without_a_global_batch(ranks, count):
    if count > 1 and torch.__version__ < "2.12":
        pytest.skip("FSDP itself fails on such a layer")
    options = {**CALM, "model.type": f"{__name__}.Steady", "model.repeats": True, "dataset.train.size": 48}
    options |= {"train.dataloader": {"batch_size_per_gpu": 12, "shuffle": False}}
    [(_, expected)] = ranks(1, trained, "plain", options)
    options |= {"model.checkpoints": "reentrant", "train.parallel.type": "fsdp"}
    _, found = ranks(count, trained, "run", {**options, "train.dataloader.batch_size_per_gpu": 12 // count})[0]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_batch_norm_keeps_the_statistics_of_each_first_micro_batch():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    expected, data = copy.deepcopy(model[0]), Points(24)
    options = {**CALM, "loss": "CrossEntropyLoss", "train.max_epochs": 1, "dataset.val": None}
    make("run", options=options, model=model, train_dataset=data, device="cpu").train()
    for first in (0, 12):
        expected(data.x[first : first + 3])
    assert all(torch.equal(*pair) for pair in zip(model[0].buffers(), expected.buffers(), strict=True))


class Noises(Hook):
    def __init__(self):
        self.drawn = []

    def before_micro_batch(self, trainer):
        self.drawn.append(torch.rand(()).item())

    before_train_iter = after_train_iter = before_micro_batch


def test_no_two_micro_batches_or_stages_draw_the_same():
    make("run", noises := Noises()).train()
    assert len(set(noises.drawn)) == len(noises.drawn) == 3 * (18 + 2 * 5)


@pytest.mark.parametrize("norm_type", [1.0, 2.0, math.inf])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_the_norm_is_right_to_the_last_bits(norm_type, scale):
    torch.manual_seed(0)
    tensors = [torch.randn(300_000) * scale, torch.randn(7, 3) * scale * 100, torch.zeros(4), torch.zeros(0)]
    expected = torch.cat([each.flatten() for each in tensors]).double().norm(norm_type)
    assert exact_norm(tensors, norm_type, World()).item() == pytest.approx(expected.item(), rel=2e-7, abs=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_gradient_that_is_not_finite_shows_in_the_norm(value):
    norm = exact_norm([torch.ones(3), torch.tensor([1.0, value])], 2.0, World())
    assert repr(norm.item()) == repr(abs(value))


class Sentences(Dataset):
    """Rows of 12 tokens, of which 3 to 11 are scored."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        tokens = torch.randint(3, 11, (12,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(12) > 3 + index % 9, -100)}


def language_model(folder, parallel):
    from hugging_face_jobs import causal

    options = {**CALM, "dataset.val": None, "evaluation": {}, "train.parallel.type": parallel}
    trainer = make(folder, options=options, model=causal(), train_dataset=Sentences(), device="cpu")
    trainer.train()
    return weights_of(trainer)


@pytest.mark.long
def test_a_transformers_model_counts_tokens_and_has_the_same_bits_under_fsdp(ranks):
    from hugging_face_jobs import causal

    [alone] = ranks(1, language_model, "alone", "ddp")
    ranks(3, language_model, "shared", "fsdp")
    assert_same_run("shared", "alone")
    model = causal().train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for indices in [range(12), range(12, 20)] * 2:
        optimizer.zero_grad()
        model(**default_collate([Sentences()[index] for index in indices])).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(alone, dict(model.state_dict()), atol=1e-6, rtol=0)


@pytest.mark.long
def test_a_closure_sees_the_whole_global_batch_on_any_ranks(ranks):
    options = {**CALM, "model.type": f"{__name__}.Steady", "train.max_iters": 5}
    options["train.optimizer"] = {"type": "LBFGS", "lr": 0.3, "max_iter": 2}
    [(first, last)] = ranks(1, trained, "calm", options)
    model = Steady(0.0, False)
    model.load_state_dict(first)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=2)
    for x, y in DataLoader(Points(53), 12):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := model(x, y)["loss"]).backward()
            return loss

        optimizer.step(closure)
    torch.testing.assert_close(last, dict(model.state_dict()), atol=2e-4, rtol=0)

    noisy = {"train.optimizer": options["train.optimizer"], "train.max_iters": 6}
    for count in (1, 3):
        ranks(count, life, f"on_{count}", noisy)
    assert_same_run("on_3", "on_1")


class Unusual(nn.Module):
    """Has sparse, complex and channels-last gradients, and one that is -0.0 where it exists."""

    def __init__(self):
        super().__init__()
        self.table, self.image = (
            nn.Embedding(9, 4, sparse=True),
            nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        )
        self.turn, self.mute = nn.Parameter(torch.randn(5, dtype=torch.cfloat)), nn.Parameter(torch.ones(3))

    def forward(self, x, y):
        hidden = (x + self.table(y) * self.turn[:4].conj().mul(1j).real).view(-1, 2, 2, 1).expand(-1, 2, 2, 2)
        logits = self.image(hidden).flatten(1)
        silence = (self.mute * -0.0).sum() if x[0, 0] > 0 else 0
        return {"loss": nn.functional.cross_entropy(logits, y) + silence, "logits": logits}


def test_unusual_gradients_have_the_same_bits(ranks):
    optimizers = {"table": {"optimizer": "SparseAdam"}, "rest": {"optimizer": {"type": "SGD", "momentum": 0.9}}}
    options = {"model": {"type": f"{__name__}.Unusual"}, "train.optimizer": None, "train.optimizers": optimizers}
    for count in (1, 3):
        ranks(count, life, f"on_{count}", {**options, "train.max_iters": 6})
    assert_same_run("on_3", "on_1")


class Adversaries(EpochBasedTrainer):
    def train_step(self, model, inputs):
        real, softplus = inputs[0], nn.functional.softplus
        fake = model.generator(torch.randn_like(real))
        critic_loss = softplus(model.critic(fake.detach())).mean() + softplus(-model.critic(real)).mean()
        self.update(critic_loss, "critic")
        generator_loss = softplus(-model.critic(fake)).mean()
        self.update(generator_loss, "generator")
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def test_a_gan_has_the_same_bits_and_both_its_optimizers_step_at_the_end(ranks):
    from rank_jobs import Pair

    class Plain(Adversaries):
        def train_step(self, model, inputs):
            seen.append([each.clone() for each in model.parameters()])
            return super().train_step(model, inputs)

    optimizers = {name: {"optimizer": "Adam"} for name in ("critic", "generator")}
    options = {"model": {"type": "rank_jobs.Pair"}, "train.optimizer": None, "train.optimizers": optimizers}
    options |= {"dataset.val": None, "evaluation": {}, "train.max_iters": 6}
    ranks(1, life, "alone", options, None, "stop", Adversaries)
    ranks(3, life, "ddp", options, None, "stop", Adversaries)
    assert_same_run("ddp", "alone")

    seen = []
    make("watched", options=options, kind=Plain, model=Pair(), device="cpu").train()
    moves = [all(not torch.equal(*pair) for pair in zip(*both, strict=True)) for both in itertools.pairwise(seen[:9])]
    assert moves == [False, False, False, True] * 2
