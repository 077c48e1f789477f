"""`batch_loss`: a loss that gets the rows of a whole global batch."""

import copy
import functools
import itertools
import weakref

import pytest
import torch
from global_jobs import assert_same_run
from jobs import DEVICE, Probe, assert_same, rows
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from engine import ConfigError, EpochBasedTrainer, Hook

SIZE = 29  # Two global batches of four micro-batches, and a short one of two, of which the last is short too.
FSDP = {"train.parallel.type": "fsdp"}


def pairs(size=SIZE, seed=0):
    images = torch.randn(size, 5, generator=torch.Generator().manual_seed(seed))
    return [(image, image.flip(0).sin(), index) for index, image in enumerate(images)]


class Tower(nn.Sequential):
    def __init__(self, dropout):
        super().__init__(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, 5))


class Towers(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.towers = nn.ModuleList([Tower(dropout), Tower(dropout)])

    def forward(self, image, text, index):
        images, texts = (normalize(tower(each)) for tower, each in zip(self.towers, (image, text), strict=True))
        return {"images": images, "texts": texts, "index": index}


def plain_clip(images, texts, index, scale=3.0):
    logits = scale * images @ texts.T
    own = torch.arange(len(logits), device=logits.device)
    return (cross_entropy(logits, own) + cross_entropy(logits.T, own)) / 2


class Clip(nn.Module):
    """With a learned temperature, and a queue of the samples that it has seen."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("queue", torch.full((2 * SIZE,), -1))

    def forward(self, images, texts, index):
        if self.training:
            self.queue.copy_(torch.cat([self.queue[len(index) :], index]))
        return {"loss": plain_clip(images, texts, index, self.log_scale.exp()), "log_vars": {"rows": len(index)}}


def make(work_dir, *hooks, options=None, model=None, kind=EpochBasedTrainer):
    train = {"work_dir": str(work_dir), "max_epochs": 2, "optimizer": {"type": "AdamW", "lr": 0.02}}
    train |= {"dataloader": {"batch_size_per_gpu": 3, "global_batch_size": 12}, "logging": {"interval": 1}}
    train |= {"parallel": {"timeout": 60}, "resume": True}
    cfg = {"model": f"{__name__}.Towers", "batch_loss": f"{__name__}.Clip", "train": train}
    data = {"train_dataset": pairs(), "eval_dataset": pairs(8, seed=1)}
    return kind(model, cfg=cfg, cfg_options=options, callbacks=hooks, device=DEVICE, **data)


def loss_of(trainer):
    return trainer._engine_core.state.modules.loss


def life(work_dir, options, stop_at=None):
    trainer = make(work_dir, Probe(stop_at, "stop"), options=options)
    trainer.train()
    return loss_of(trainer).queue.tolist()


@pytest.mark.parametrize(
    "loader",
    [{}, {"batch_size_per_gpu": 12}, {"batch_size_per_gpu": 12, "global_batch_size": None}],
    ids=["micro-batches", "one", "no global batch"],
)
def test_the_updates_are_those_of_one_large_batch(loader):
    options = {f"train.dataloader.{key}": value for key, value in {"shuffle": False, **loader}.items()}
    options |= {"train.optimizer": {"type": "SGD", "lr": 0.3}, "train.max_epochs": 1}
    model, loss, losses = Towers(dropout=0).to(DEVICE), Clip().to(DEVICE), []
    (trainer := make("run", options=options, model=copy.deepcopy(model))).train()

    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], lr=0.3)
    for batch in torch.utils.data.DataLoader(pairs(), 12):
        losses.append(loss(**model(*(each.to(DEVICE) for each in batch)))["loss"])
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    ours = [trainer.model.state_dict(), loss_of(trainer).state_dict()]
    torch.testing.assert_close(ours, [model.state_dict(), loss.state_dict()], atol=1e-6, rtol=0)
    logged = [row for row in rows("run") if row["mode"] == "train"]
    assert [row["loss"] for row in logged] == pytest.approx([each.item() for each in losses], abs=1e-5)
    assert [row["rows"] for row in logged] == [12, 12, 5]


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{}, {"train.precision": "bf16"}, {"train.precision": "fp16"}, {"train.parallel.param_dtype": "bf16"}],
    ids=["fp32", "bf16", "fp16", "bf16 weights"],
)
def test_the_bits_are_the_same_on_any_ranks_and_through_stops(ranks, options):
    [queue] = ranks(1, life, "alone", options)
    assert sorted(queue[:SIZE]) == sorted(queue[SIZE:]) == list(range(SIZE))
    for count, more in itertools.product((2, 3), ({}, FSDP)):
        folder = f"{count}-{len(more)}"
        assert ranks(count, life, folder, options | more) == [queue] * count
        assert_same_run(folder, "alone")
    for count, more, stop_at in ((3, FSDP, 1), (1, {}, 2), (2, {}, 4), (2, FSDP, None)):
        ranks(count, life, "moved", options | more, stop_at)
    assert_same_run("moved", "alone", extra=[f"iter_{each}" for each in (1, 2, 4)])


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, FSDP], ids=["ddp", "fsdp"])
def test_so_they_are_where_the_last_batch_is_a_single_micro_batch(ranks, more):
    options = {"train.dataloader.batch_size_per_gpu": 6}
    assert ranks(2, life, "run", options | more) == ranks(1, life, "alone", options) * 2
    assert_same_run("run", "alone")


class Watched(Towers):
    """Notes at each call how many graphs of earlier calls are alive."""

    _not_saved = ("graphs", "alive")

    def __init__(self):
        super().__init__()
        self.graphs, self.alive = [], []
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, image, text, index):
        if not self.training:
            return super().forward(image, text, index)
        self.calls += 1
        self.alive.append(sum(each() is not None for each in self.graphs))
        held = {}

        def pack(tensor):
            kept = held.setdefault("mark", torch.empty(0))
            return tensor.detach(), kept

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda pair: pair[0]):
            outputs = super().forward(image, text, index)
        self.graphs.append(weakref.ref(held.pop("mark")))
        return outputs


class Tally(Hook):
    micro_batches = 0

    def before_micro_batch(self, trainer):
        self.micro_batches += 1


@pytest.mark.parametrize(("size", "micro_batches", "calls"), [(3, 10, 20), (12, 3, 3)])
def test_one_graph_lives_at_a_time_and_the_first_pass_leaves_no_trace(size, micro_batches, calls):
    options = {"train.dataloader.batch_size_per_gpu": size, "train.max_epochs": 1}
    make("run", tally := Tally(), options=options, model=(model := Watched())).train()
    assert model.alive == [0] * calls
    assert (model.calls, tally.micro_batches) == (3, micro_batches)


def test_a_function_gets_the_configs_arguments_and_in_validation_each_batch():
    trainer = make("run", options={"batch_loss": {"type": f"{__name__}.plain_clip", "scale": 5.0}})
    scored = trainer.train().metrics["val_loss"]
    batches = [[each.to(DEVICE) for each in batch] for batch in torch.utils.data.DataLoader(pairs(8, seed=1), 3)]
    total = sum(len(each[0]) * plain_clip(**trainer.model.eval()(*each), scale=5.0).item() for each in batches)
    assert scored == pytest.approx(total / 8)


def test_a_hook_that_changes_a_batch_changes_it_alike_in_both_passes():
    class Noise(Hook):
        def before_micro_batch(self, trainer):
            trainer.data_batch[0].add_(torch.randn_like(trainer.data_batch[0]))

    make("stopped", Noise(), Probe(2, "stop")).train()
    trainers = [make(name, Noise()) for name in ("stopped", "unbroken")]
    [each.train() for each in trainers]
    assert_same(*(each.model.state_dict() for each in trainers))


class Changed(Towers):
    _not_saved = ("change",)

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, image, text, index):
        outputs = super().forward(image, text, index)
        return outputs | self.change(outputs)


COUNT = itertools.count(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: {"texts": found["texts"][:2]}, "equally many rows .* 'images' has 3, 'texts' has 2"),
        (lambda found: {"scale": torch.tensor(1.0)}, "'scale' has no batch axis"),
        (lambda found: {"other": found["texts"]}, "can't take the rows images, texts, index, other"),
        (lambda found: {"texts": found["texts"] * next(COUNT)}, "second pass .* not given the texts .* Most likely"),
        (lambda found: {"texts": found["texts"][:, : 1 + next(COUNT) % 2]}, "unlike rows under 'texts'"),
    ],
)
def test_rows_that_cannot_be_joined_or_repeated_are_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        make("run", model=Changed(change)).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"train.dataloader.global_batch_size": None, "train.optimizer.options": {"cumulative_iters": 2}},
            "batch_loss: with accumulation or several ranks .* train.dataloader.global_batch_size",
        ),
        ({"loss": "MSELoss"}, "batch_loss: give either this or `loss`"),
        ({"train.optimizer": {"type": "LBFGS"}}, "batch_loss: an optimizer with a closure"),
    ],
)
def test_a_job_in_which_it_would_see_a_part_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        make("run", options=options).train()


def test_so_is_a_step_that_updates_by_itself():
    class Eager(EpochBasedTrainer):
        def train_step(self, model, inputs):
            outputs = model(*inputs)
            self.update(outputs["images"].sum())
            return outputs

    with pytest.raises(ConfigError, match="train_step returns the rows, and does not call update"):
        make("run", kind=Eager).train()


def closing_over(model):
    return lambda images, texts, index: plain_clip(images, texts, index, model.towers[0][0].bias.sum().exp())


def in_place(images, texts, index):
    return plain_clip(images.mul_(3), texts, index)


def two_terms(images, texts, index):
    return {"loss": plain_clip(images, texts, index), "spread": images.std()}


class Halve(Hook):
    def after_micro_batch(self, trainer):
        trainer.train_outputs["loss"] = trainer.train_outputs["loss"] / 2


@pytest.mark.parametrize("case", ["parameter of the model", "in place", "any rows", "partial", "frozen", "two keys"])
def test_micro_batches_give_the_update_of_a_single_one(case):
    start, found = Towers(dropout=0).requires_grad_(case != "frozen"), []
    for size in (3, 12):
        model = copy.deepcopy(start)
        loss = {"parameter of the model": closing_over(model), "in place": in_place, "frozen": Clip}
        loss |= {"any rows": lambda **rows: plain_clip(**rows), "partial": functools.partial(plain_clip, scale=2.0)}
        options = {"batch_loss": {"type": loss.get(case, two_terms)}, "train.dataloader.batch_size_per_gpu": size}
        keys = ["loss", "spread"] if case == "two keys" else ["loss"]
        options["train.optimizer"] = {"type": "SGD", "lr": 0.1, "options": {"loss_keys": keys}}
        (trainer := make(f"run{size}", Halve(), options=options, model=model)).train()
        found.append([each for group in trainer.optimizer.param_groups for each in group["params"]])
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_a_hook_that_trains_another_output_of_the_loss_is_refused():
    class Add(Hook):
        def after_micro_batch(self, trainer):
            trainer.train_outputs["loss"] = trainer.train_outputs["loss"] + trainer.train_outputs["spread"]

    with pytest.raises(ConfigError, match="A hook trains an output of batch_loss"):
        make("run", Add(), options={"batch_loss": {"type": two_terms}}).train()


def test_so_are_views_one_after_the_other_and_a_momentum_update_in_the_step():
    with pytest.raises(ConfigError, match="would get 2 rows for each sample"):
        make("views", model=Changed(lambda found: {key: torch.cat([each] * 2) for key, each in found.items()})).train()

    class Following(Towers):
        def forward(self, *batch):
            self.towers[1][0].weight.data.lerp_(self.towers[0][0].weight.data, 1e-5)
            return super().forward(*batch)

    with pytest.raises(ConfigError, match=r"has changed towers\.1\.0\.weight, which the two passes"):
        make("run", model=Following()).train()


def test_validation_has_a_row_named_loss_and_an_evaluations_loss_takes_the_same_rows():
    def count(images, texts, index, loss):
        return loss.sum() / len(loss) + 7

    model = Changed(lambda found: {"loss": torch.ones(len(found["index"]))})
    assert make("run", model=model, options={"batch_loss": {"type": count}}).evaluate() == {"val_loss": 8}
    assert make("run", model=model, options={"evaluation.loss": {"type": count}}).evaluate() == {"val_loss": 8}
