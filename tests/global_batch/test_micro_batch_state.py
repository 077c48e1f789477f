"""What the micro-batches of a global batch leave in the model and the trainer is the same on any ranks, or refused."""

import random
import time
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torchmetrics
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


@pytest.mark.long_but_first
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
    """Counts, draws and collects in validation too, and its scores depend on the first two."""

    def __init__(self):
        super().__init__()
        self.calls, self.dice, self.labels, self.draws = 0, random.Random(0), [], []
        self._not_saved = ("draws",)
        self.mean = torchmetrics.SumMetric()

    def forward(self, x, y):
        self.calls += 1
        draw = self.dice.random()
        if torch.is_grad_enabled():
            self.draws.append(draw)
        else:
            self.labels += y.tolist()
            self.mean.update(len(y))
        return super().forward(x + draw + 1 / self.calls, y)


class ReadsLabels(Hook):
    _should_save = False

    def after_train_epoch(self, trainer):
        self.counts = sum(trainer.world.gather(len(trainer.model.labels))), trainer.model.mean.compute().item()
        trainer.model.mean.reset()


class DrawingTrainer(EpochBasedTrainer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.generator = torch.Generator().manual_seed(0)

    def train_step(self, model, inputs):
        return super().train_step(model, [inputs[0] + torch.rand((), generator=self.generator), inputs[1]])

    def evaluation_step(self, data):
        self.model.train()  # As for Monte Carlo dropout.
        outputs = super().evaluation_step([data[0] + torch.rand((), generator=self.generator), data[1]])
        self.model.eval()
        return outputs


def drawing(folder, has_hook, kind=EpochBasedTrainer):
    hooks = [ReadsLabels()] if has_hook else []
    cfg = config(folder, dataloader=GLOBAL, max_epochs=2) | {"model": {"type": Drawing}}
    trainer = kind(cfg=cfg, eval_dataset=Points(9), callbacks=hooks, device="cpu")
    metrics = trainer.train().metrics
    assert [hook.counts for hook in hooks] == [(9, 9)] * has_hook
    assert len(set(trainer.model.draws)) == len(trainer.model.draws)
    return trainer.model.calls, metrics, trainer.model.head.weight.detach()


@pytest.mark.long
def test_what_validation_leaves_in_the_model_is_there_for_its_hooks_and_not_for_training_or_a_score(ranks):
    expected = drawing("one", has_hook=False)
    assert expected[0] == 10
    assert_same([drawing("hook", True), *ranks(3, drawing, "three", True)], [expected] * 4)


def test_the_same_holds_for_a_subclass_of_the_trainer(ranks):
    assert_same(ranks(2, drawing, "two", False, DrawingTrainer), [drawing("one", False, DrawingTrainer)] * 2)


class MonteCarlo(EpochBasedTrainer):
    def evaluation_step(self, data):
        self.model.train()
        return super().evaluation_step(data)


def test_a_mode_that_validation_has_set_does_not_reach_training():
    (trainer := MonteCarlo(cfg=config("run", dataloader=GLOBAL, max_epochs=2), device="cpu")).train()
    assert all(module.training for module in trainer.model.modules())


class ReadsCalls(Hook):
    def after_val(self, trainer):
        trainer.log_buffer.add("calls", trainer.model.calls + 0)


def test_a_sum_over_the_validation_batches_is_refused_and_not_cut_to_the_last():
    with pytest.raises(ConfigError, match=r"Validation batches have changed model\.calls.*_not_saved"):
        make("run", ReadsCalls(), options={"model.type": Drawing}, dataloader=GLOBAL).train()


class Lazy(Net):
    basis = None

    def forward(self, x, y):
        if self.basis is None:
            self.basis, self.view = torch.eye(4).mT, self.head.weight.detach()[1:, :2]
        return super().forward(x @ self.basis + self.view.sum(), y)


def lazy(folder, at=None):
    trainer = make(folder, Probe(at, "stop"), options={"model.type": Lazy}, dataloader=GLOBAL, max_epochs=2)
    trainer.train(resume=True)
    return trainer.model.basis.stride(), trainer.model.head.weight.detach()


@pytest.mark.long
def test_a_tensor_keeps_its_strides_and_a_view_of_a_weight_stays_one_on_other_ranks_and_in_a_resume(ranks):
    ranks(2, lazy, "two", 3)
    assert_same(ranks(2, lazy, "two"), [lazy("one")] * 2)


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


@pytest.mark.long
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
