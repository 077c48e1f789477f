"""What the micro-batches of a global batch leave in the model and the trainer is the same on any ranks, or refused."""

import random
import time
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from jobs import Net, Points, Probe, assert_same, config, make
from torch import nn

from engine import ConfigError, EpochBasedTrainer, Hook

GLOBAL = {"batch_size_per_gpu": 2, "global_batch_size": 8}


class Queue(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(6, 4))

    def forward(self, x, y):
        self.queue.data[:] = torch.cat([x, self.queue])[:6]
        return super().forward(x + self.queue.mean(0), y)


class RouterCounts(Net):
    def __init__(self):
        super().__init__()
        self.counts = torch.zeros(3)

    def forward(self, x, y):
        self.counts += y.cpu().bincount(minlength=3)
        return super().forward(x, y)


class RunningMean(Net):
    mean = 0.0

    def forward(self, x, y):
        self.mean = 0.9 * self.mean + 0.1 * x.mean()
        return super().forward(x - self.mean, y)


class History(Net):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x, y):
        self.history.append(x.mean().item())
        return super().forward(x - sum(self.history), y)


@pytest.mark.parametrize(
    ("kind", "name"), [(Queue, "queue"), (RouterCounts, "counts"), (RunningMean, "mean"), (History, "history")]
)
def test_state_that_differs_and_is_read_again_is_refused_until_the_first_is_asked_for(kind, name):
    with pytest.raises(ConfigError, match=rf"different values in model\.{name}, .*`train.dataloader.buffers: first`"):
        make("refused", options={"model.type": kind}, dataloader=GLOBAL).train()
    result = make("first", options={"model.type": kind}, dataloader=GLOBAL | {"buffers": "first"}).train()
    assert result.stop_reason == "max_epochs"


class Noting(Net):
    """Counts its calls, has a norm, and keeps notes on the latest batch that no later call reads."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.terms, self.features = [], {}

    def forward(self, x, y):
        self.calls += self.training
        self.terms.clear()
        self.terms.append(x.square().mean())
        self.latest = self.features["input"] = x * (1 + 1 / self.calls)
        outputs = super().forward(self.latest, y)
        return outputs | {"loss": outputs["loss"] + sum(self.terms) * self.features["input"].mean()}


class Caching(EpochBasedTrainer):
    steps = 0

    def train_step(self, model, inputs):
        self.steps += 1
        return super().train_step(model, [inputs[0] + 1 / self.steps, inputs[1]])


def noting(folder, parallel="ddp"):
    cfg = config(folder, dataloader=GLOBAL, max_epochs=1, parallel=parallel) | {"model": {"type": Noting}}
    (trainer := Caching(cfg=cfg, device="cpu")).train()
    weight = trainer.model.head.weight
    return (
        trainer.steps,
        trainer.model.calls,
        type(trainer.model.latest),
        getattr(weight, "full_tensor", weight.detach)(),
    )


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_counts_and_notes_are_fine_and_an_idle_ranks_repeat_leaves_no_trace(ranks, parallel):
    expected = noting("one")
    assert expected[:3] == (5, 5, torch.Tensor)
    assert_same(ranks(3, noting, "three", parallel), [expected] * 3)


@dataclass(frozen=True)
class Phase:
    calls: int
    scale: torch.Tensor
    dice: random.Random
    layer: nn.Module


class Renewing(Net):
    """Each call replaces an object, uses an entry of a table that is ordered by use, and keeps an activation."""

    def __init__(self):
        super().__init__()
        self.phase = Phase(0, torch.ones(()), random.Random(0), self.head)
        self.table = OrderedDict(a=0.1, b=0.2, c=0.3)
        self.memory = torch.zeros(())

    def forward(self, x, y):
        old = self.phase
        assert old.layer is self.head
        self.phase = Phase(old.calls + 1, old.scale * 0.9, random.Random(old.dice.random()), old.layer)
        self.table.move_to_end(key := next(iter(self.table)))
        outputs = super().forward(x * old.scale + old.dice.random() + self.table[key] + self.memory.detach(), y)
        self.memory = outputs["loss"] / 10
        return outputs


def renewing(folder):
    """The last batch of each epoch has one micro-batch, so the other ranks are idle in it."""
    arguments = {"train_dataset": Points(18)}
    loader = GLOBAL | {"buffers": "first"}
    trainer = make(folder, options={"model.type": Renewing}, arguments=arguments, dataloader=loader, max_epochs=2)
    trainer.train()
    return trainer.model.phase.calls, trainer.model.head.weight.detach()


def test_objects_and_activations_that_the_first_micro_batch_leaves_reach_every_rank(ranks):
    assert_same(ranks(3, renewing, "three"), [renewing("one")] * 3)


class Drawing(Net):
    """Counts, draws and collects in validation too."""

    def __init__(self):
        super().__init__()
        self.calls, self.dice, self.labels = 0, random.Random(0), []

    def forward(self, x, y):
        self.calls += 1
        self.labels += [] if self.training else y.tolist()
        return super().forward(x + self.dice.random() + self.training / self.calls, y)


class ReadsLabels(Hook):
    _should_save = False

    def after_val(self, trainer):
        self.count = sum(trainer.world.gather(len(trainer.model.labels)))


def drawing(folder, has_hook):
    hooks = [ReadsLabels()] if has_hook else []
    arguments = {"eval_dataset": Points(9)}
    trainer = make(
        folder, *hooks, options={"model.type": Drawing}, arguments=arguments, dataloader=GLOBAL, max_epochs=2
    )
    metrics = trainer.train().metrics
    assert [hook.count for hook in hooks] == [9] * has_hook
    return trainer.model.calls, metrics, trainer.model.head.weight.detach()


@pytest.mark.parametrize("has_hook", [False, True])
def test_what_validation_leaves_in_the_model_is_there_for_its_hooks_and_not_for_training(ranks, has_hook):
    expected = drawing("one", has_hook)
    assert expected[0] == 10
    assert_same(ranks(3, drawing, "three", has_hook), [expected] * 3)


class LateQueue(Queue):
    """Fills its queue in one iteration alone."""

    calls = 0

    def forward(self, x, y):
        self.calls += self.training
        return Queue.forward(self, x, y) if self.calls == 6 else Net.forward(self, x + self.queue.mean(0), y)


def test_state_that_differs_in_any_one_iteration_is_refused():
    with pytest.raises(ConfigError, match=r"different values in model\.queue"):
        make("run", options={"model.type": LateQueue}, dataloader=GLOBAL, max_epochs=2).train()


class WithMomentum(Net):
    def __init__(self):
        super().__init__()
        self.target = nn.Linear(8, 3).requires_grad_(False)

    def forward(self, x, y):
        self.target.weight.data.lerp_(self.head.weight.data, 0.1)
        return super().forward(x, y)


def with_momentum():
    make("run", options={"model.type": WithMomentum}, dataloader=GLOBAL).train()


def test_a_forward_pass_that_writes_to_weights_through_data_is_refused(ranks):
    assert all("A micro-batch has changed target.weight" in each for each in ranks.errors(2, with_momentum))


class Gathering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, y):
        if dist.is_initialized():
            dist.all_gather([torch.empty_like(x) for _ in range(dist.get_world_size())], x)
        logits = self.layer(x)
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


def gathering(loader):
    torch.manual_seed(0)
    arguments = {"model": Gathering(), "eval_dataset": Points(5)}
    trainer = make("run", arguments=arguments, dataloader=loader, parallel={"timeout": 20})
    return trainer.train() if "global_batch_size" in loader else trainer.evaluate()


def test_a_collective_in_a_micro_batch_is_refused(ranks):
    assert all("A micro-batch exchanges values with other ranks" in each for each in ranks.errors(2, gathering, GLOBAL))


class LateGathering(Gathering):
    calls = 0

    def forward(self, x, y):
        self.calls += self.training
        logits = self.layer(x)
        return super().forward(x, y) if self.calls == 6 else {"loss": logits.square().mean(), "logits": logits}


def late_gathering():
    make("run", arguments={"model": LateGathering()}, dataloader=GLOBAL, max_epochs=2).train()


def test_a_collective_in_any_one_iteration_is_refused(ranks):
    errors = ranks.errors(2, late_gathering)
    assert all("A micro-batch exchanges values with other ranks" in each for each in errors), errors


@pytest.mark.parametrize("size", [2, 5], ids=["three batches", "one batch"])
def test_a_forward_pass_with_a_collective_scores_any_number_of_batches(ranks, size):
    loader = {"batch_size_per_gpu": size}
    assert ranks(2, gathering, loader) == [pytest.approx(gathering(loader))] * 2


class OwnTotal(Hook):
    total = 0.0

    def after_micro_batch(self, trainer):
        self.total += trainer.train_outputs["loss"].item()


class OwnNote(Hook):
    def after_micro_batch(self, trainer):
        self.latest = trainer.train_outputs["loss"].item()

    def after_train_iter(self, trainer):
        self.seconds, self.time = time.time() - getattr(self, "time", 0), time.time()


class MainsLog(Hook):
    def __init__(self):
        self.log = []

    def after_train_iter(self, trainer):
        if trainer.world.is_main:
            self.log.append(trainer.iter)


def life(kind, at):
    make("run", hook := kind(), Probe(at, "stop"), dataloader=GLOBAL, max_epochs=2).train(resume=True)
    return getattr(hook, "log", None)


def test_a_ranks_own_value_cannot_be_used_on_other_ranks(ranks):
    ranks(2, life, OwnTotal, 3)
    with pytest.raises(
        ConfigError, match=r"hooks.OwnTotal.total differed between the checkpoint's 2 ranks.*_not_saved"
    ):
        life(OwnTotal, None)


def test_it_can_be_overwritten_and_any_ranks_time_will_do(ranks):
    ranks(2, life, OwnNote, 3)
    assert life(OwnNote, None) is None


def test_what_rank_0_alone_keeps_goes_through_any_changes_of_ranks(ranks):
    for count, at in ((2, 2), (3, 4), (3, 6), (2, None)):
        logs = ranks(count, life, MainsLog, at)
    assert logs[0] == list(range(10))


class CountingData(Points):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index)


def counting_data():
    make("run", arguments={"train_dataset": CountingData()}, dataloader=GLOBAL).train()


def test_a_dataset_that_counts_on_each_rank_is_refused(ranks):
    assert all("dataset.calls, and each rank has a copy" in each for each in ranks.errors(2, counting_data))
