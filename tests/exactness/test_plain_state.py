"""What training changes is saved, wherever the user's code keeps it. What can't be made exact is refused."""

import copy
import itertools
import json
import random
import signal
import threading
import time
from pathlib import Path

import global_jobs
import numpy as np
import pytest
import torch
import torchmetrics
from jobs import (
    Crash,
    GoBack,
    Net,
    Points,
    Probe,
    assert_same,
    cli,
    config,
    contents,
    make,
    manifest,
    signal_now,
    state_of,
)
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import Subset, default_collate

from engine import CheckpointError, ConfigError, EpochBasedTrainer, Hook
from engine.hooks import LoadCheckpointHook
from engine.state import packing
from engine.training.parts import plain
from engine.wrappers import local

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def assert_exact(build, at=13):
    """`build(folder, *hooks)` makes the job anew. Returns the trainer that has resumed it after a SIGTERM."""
    (unbroken := build("unbroken")).train()
    with pytest.raises(SystemExit):
        build("stopped", Probe(at, "SIGTERM")).train()
    (resumed := build("stopped", probe := Probe())).train(resume=True)
    assert probe.started_at == at
    assert_same(state_of(resumed), state_of(unbroken))
    assert_same(contents("stopped"), contents("unbroken"))
    return resumed


def with_hook(kind, **train):
    return lambda folder, *hooks: make(folder, kind(), *hooks, **train)


def with_model(kind, *own_hooks):
    return lambda folder, *hooks: make(folder, *(each() for each in own_hooks), *hooks, options={"model.type": kind})


def attributes_in(checkpoint):
    return json.loads(cli("inspect", checkpoint, "--json"))["attributes"]


def nudge(trainer, amount):
    trainer.model.head.bias.data[0] += 1e-3 * float(amount)


# Where state is kept


class Annealed(Net):
    mean = None
    mode = "warm"

    def __init__(self):
        super().__init__()
        self.calls, self.dice = 0, random.Random(0)
        self.accuracy = [torchmetrics.Accuracy("multiclass", num_classes=3)]

    def forward(self, x, y):
        if not self.training:
            return super().forward(x, y)
        self.calls += 1
        self.mean = x.mean(0) if self.mean is None else 0.9 * self.mean + 0.1 * x.mean(0)
        outputs = super().forward((x - self.mean) * (1 + self.dice.random() / self.calls) + len(self.mode), y)
        self.accuracy[0].to(x.device).update(outputs["logits"], y)
        return outputs | {"loss": outputs["loss"] * (1 + self.accuracy[0].compute())}


class SetsOnce(Hook):
    def after_train_iter(self, trainer):
        if trainer.iter == 4:
            trainer.model.mode = "annealed"
            trainer.model.body[-1].p = 0.5


def test_a_modules_attributes_are_restored_and_the_log_and_inspect_name_them(caplog):
    assert_exact(with_model(Annealed, SetsOnce))
    names = attributes_in("stopped/epoch_1")
    assert {"model.calls", "model.mean", "model.mode", "model.dice[...]", "model.body.3.p"} <= set(names)
    assert "Restored what training has changed: model." in caplog.text
    assert "model.calls" in cli("inspect", "stopped/epoch_1")


def test_a_job_without_such_state_is_saved_in_the_first_format():
    make("run", max_epochs=1).train()
    assert (attributes_in("run/epoch_1"), manifest("run/epoch_1")["format"]) == ([], 1)


class Declaring(EpochBasedTrainer):
    steps = scratch = 0

    def train_step(self, model, inputs):
        self.steps += 1
        self.scratch += 1
        return super().train_step(model, [inputs[0] + 1 / self.steps, inputs[1]])

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_subclasses_state_dict_takes_the_place_of_its_attributes():
    resumed = assert_exact(lambda folder, *hooks: Declaring(cfg=config(folder), callbacks=hooks))
    assert (resumed.steps, resumed.scratch) == (30, 17)


class Summing(Hook):
    def __init__(self, total=0.0):
        self.total = total

    def after_train_iter(self, trainer):
        self.total += trainer.train_outputs["loss"].item()
        nudge(trainer, self.total)


class OnlyDumps(Summing):
    def state_dict(self):
        return {"total": self.total}


class SharedList(Hook):
    """A closure and an attribute have one list, and two attributes get one in training."""

    def before_run(self, trainer):
        self.norms = norms = []
        trainer.model.head.register_forward_hook(lambda layer, inputs, output: norms.append(output.norm().item()))

    def after_train_iter(self, trainer):
        if trainer.iter == 2:
            self.one = self.other = []
        if trainer.iter >= 2:
            self.one.append(1)
            nudge(trainer, sum(self.norms) + len(self.other))


class LateAverage(Hook):
    average = None

    def after_train_iter(self, trainer):
        if trainer.iter == 5:
            self.average = torch.optim.swa_utils.AveragedModel(trainer.model)
        if self.average is not None:
            self.average.update_parameters(trainer.model)
            nudge(trainer, self.average.module.head.weight.sum().item())


LATE_LAYERS = {
    "an LSTM": lambda: nn.LSTM(4, 4),
    "a parametrized norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "a spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
}


class Late(Hook):
    """Makes some of torch's objects in mid-run, and changes one that it has had from the start."""

    average = None

    def __init__(self, layer):
        self.layer, self.noise = layer, torch.distributions.Normal(0.0, 1.0)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), 0.1)

    def after_train_iter(self, trainer):
        if trainer.iter == 5:
            self.average = swa_utils.AveragedModel(self.layer, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
            self.schedule = swa_utils.SWALR(self.optimizer, 0.01, anneal_epochs=20)
            self.prior = torch.distributions.Normal(1.0, 2.0)
        self.noise.scale = self.noise.scale * 0.9
        if self.average is not None:
            next(self.layer.parameters()).data += 0.1
            self.average.update_parameters(self.layer)
            self.optimizer.step()
            self.schedule.step()
            with torch.no_grad():
                total = self.average(torch.ones(1, 4))[0].sum()
            nudge(trainer, total + self.schedule.get_last_lr()[0] + self.noise.scale + self.prior.scale)


@pytest.mark.parametrize("layer", LATE_LAYERS)
def test_torchs_own_objects_are_state_too(layer):
    def build(folder, *hooks):
        torch.manual_seed(0)
        return make(folder, Late(LATE_LAYERS[layer]()), *hooks)

    assert_exact(build)


class OwnOptimizer(Hook):
    """As SAC tunes its temperature."""

    def __init__(self):
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.optimizer = torch.optim.Adam([self.log_alpha], 0.1)

    def after_train_iter(self, trainer):
        self.optimizer.zero_grad()
        (self.log_alpha.exp() - trainer.train_outputs["loss"].item()).square().backward()
        self.optimizer.step()
        nudge(trainer, self.log_alpha.item())


class OwnWindow(OwnOptimizer):
    """Adds up gradients over several iterations, in a parameter that it has from the start and in one that it makes."""

    late = None

    def after_train_iter(self, trainer):
        self.late = torch.zeros((), requires_grad=True) if self.late is None else self.late
        (self.log_alpha.exp() + self.late - trainer.train_outputs["loss"].item()).square().backward()
        if trainer.iter % 5 == 4:
            self.optimizer.step()
            self.optimizer.zero_grad()
        nudge(trainer, self.log_alpha.item() + self.late.grad.item())


class Anchor(Hook):
    """`before_run` copies the weights, which in a resume are the trained ones: one way anew, and the other in place."""

    def __init__(self):
        self.head = torch.zeros(3, 8)

    def before_run(self, trainer):
        self.first = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
        self.head.copy_(trainer.model.head.weight.detach())

    def after_optimizer_step(self, trainer):
        for name, parameter in trainer.model.named_parameters():
            parameter.data.lerp_(self.first[name], 0.1)
        nudge(trainer, self.head.sum())


class HooksOnFirstUse(Hook):
    is_attached = False

    def before_train_iter(self, trainer):
        if not self.is_attached:
            trainer.model.head.register_forward_hook(lambda layer, inputs, output: output / 2)
            self.is_attached = True


class OpensOnFirstUse(Summing):
    is_open = False

    def after_train_iter(self, trainer):
        if not self.is_open:
            self.file, self.is_open = Path(trainer.work_dir, "losses.txt").open("a"), True  # noqa: SIM115
        print(trainer.iter, file=self.file, flush=True)
        super().after_train_iter(trainer)


class MasksOnce(Hook):
    is_attached = False

    def before_train_iter(self, trainer):
        if not self.is_attached:
            trainer.model.head.weight.register_hook(lambda gradient: gradient * (gradient > 0))
            self.is_attached = True


class FlipsOnce(Hook):
    has_flipped = False

    def after_train_iter(self, trainer):
        if not self.has_flipped:
            nudge(trainer, 100)
            self.has_flipped = True


def test_a_flag_starts_anew_with_the_function_that_it_guards_and_no_other_does():
    assert_exact(lambda folder, *hooks: make(folder, MasksOnce(), FlipsOnce(), *hooks))


def test_a_list_in_the_body_of_a_class_is_state():
    def build(folder, *hooks):
        class Sloppy(Hook):
            losses = []  # noqa: RUF012

            def after_train_iter(self, trainer):
                self.losses.append(trainer.train_outputs["loss"].item())
                nudge(trainer, sum(self.losses))

        return make(folder, Sloppy(), *hooks)

    assert_exact(build)


@pytest.mark.parametrize(
    "make_item",
    [
        torch.tensor,
        lambda number: {"step": number, "kind": "train"},
        lambda number: (number, torch.tensor(number)),
        str,
    ],
)
def test_a_long_history_comes_back(make_item):
    class History(Hook):
        def __init__(self):
            self.items = []

        def after_train_iter(self, trainer):
            self.items += map(make_item, range(len(self.items), len(self.items) + 50))

    make("run", History(), max_epochs=1).train()
    make("run", hook := History(), max_epochs=1).train(resume=True)
    assert_same(hook.items, list(map(make_item, range(500))))


class TextPool(Hook):
    """Text from the web has queries and the word "token" in it, and is no secret for that."""

    TEXTS = (
        "see https://example.org/watch?v=abc for more",
        "SyntaxError: Unexpected token: 'return'",
        "db(password=x)",
    )

    def __init__(self):
        self.pool, self.counts = [], {}

    def after_train_iter(self, trainer):
        self.latest = self.TEXTS[trainer.iter % 2]
        self.pool.append({"text": self.TEXTS[trainer.iter % 3]})
        self.counts[self.latest] = self.counts.get(self.latest, 0) + 1
        nudge(trainer, len(self.pool) + self.counts[self.latest])


class Timer(Hook):
    def __init__(self):
        self.last, self.seconds = time.time(), {"start": time.perf_counter()}

    def after_train_iter(self, trainer):
        self.seconds[trainer.iter], self.last = time.time() - self.last, time.time()


class CountsValidation(Hook):
    batches = 0

    def after_val_iter(self, trainer):
        self.batches += 1

    def after_train_iter(self, trainer):
        nudge(trainer, self.batches)


@pytest.mark.long_but_first
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "kind",
    [
        *(Summing, OnlyDumps, SharedList, LateAverage, OwnOptimizer, OwnWindow),
        *(Anchor, HooksOnFirstUse, OpensOnFirstUse, TextPool, Timer),
    ],
)
def test_a_hook_resumes_exactly(kind):
    assert_exact(with_hook(kind))


def test_two_hooks_of_one_class_keep_their_own_state():
    assert_exact(lambda folder, *hooks: make(folder, Summing(1.0), Summing(5.0), *hooks))


def test_the_numbers_of_before_run_are_made_anew():
    class Planned(Hook):
        def before_run(self, trainer):
            self.length, self.rates = trainer.max_iters, torch.linspace(1, 0, trainer.max_iters)

    make("run", Planned(), max_epochs=1).train()
    make("run", hook := Planned()).train(resume=True)
    assert (hook.length, len(hook.rates)) == (30, 30)


class Quantized(Net):
    def __init__(self):
        super().__init__()
        self.body.append(torch.ao.quantization.FakeQuantize())


@pytest.mark.filterwarnings("ignore:.*quantization")
def test_an_evaluation_that_a_signal_cuts_short_leaves_nothing_in_buffers_or_hooks():
    class Signal(Hook):
        _should_save = False

        def after_val_iter(self, trainer):
            signal_now(signal.SIGTERM)

    build = with_model(Quantized, CountsValidation)
    build("unbroken").train()
    with pytest.raises(SystemExit):
        build("stopped", Signal()).train()
    build("stopped").train(resume=True)
    assert_same(contents("stopped"), contents("unbroken"))


# Data


class Counting(Points):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return self.x[index] + 1 / self.calls, self.y[index]


class CountingWithState(Counting):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class CountingCollator:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        x, y = default_collate(samples)
        return x + 1 / self.calls, y


class Pool:
    """Takes its indices from a pool that lasts for more than an epoch."""

    def __init__(self):
        self.pool = []

    def __len__(self):
        return 24

    def __iter__(self):
        for _ in range(24):
            self.pool = self.pool or random.sample(range(40), 40)
            yield self.pool.pop()


class Caching(Points):
    """Notes the latest index, fills a cache, and makes its generator on first use."""

    noise = None

    def __init__(self):
        super().__init__()
        self.cache, self.latest = {}, None

    def __getitem__(self, index):
        self.latest, self.noise = index, self.noise or np.random.default_rng()
        self.cache.setdefault(index, f"private record {index}")
        return self.x[index] + self.noise.normal(), self.y[index]


def with_data(workers=0, **makers):
    loader = {"batch_size_per_gpu": 4, "workers_per_gpu": workers}
    return lambda folder, *hooks: make(
        folder, *hooks, arguments={key: each() for key, each in makers.items()}, dataloader=loader
    )


COUNTS = [{"train_dataset": Counting}, {"train_dataset": CountingWithState}, {"data_collator": CountingCollator}]


@pytest.mark.long_but_first
@pytest.mark.parametrize("makers", [*COUNTS, {"samplers": Pool}])
@pytest.mark.parametrize("at", [12, 13])
def test_data_that_counts_in_this_process_resumes_exactly(makers, at):
    assert_exact(with_data(**makers), at)


@pytest.mark.parametrize("makers", COUNTS)
def test_data_that_counts_in_workers_is_refused(makers):
    with pytest.raises(ConfigError, match=r"Reading changes (dataset|collator)\.calls, and each worker.*`_not_saved`"):
        with_data(2, **makers)("run").train()


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 2])
def test_a_cache_is_neither_saved_nor_taken_for_a_count(workers):
    assert_exact(with_data(workers, train_dataset=Caching))
    assert b"private record" not in Path("stopped/epoch_2_trainer_state.pth").read_bytes()


class Sharded(Points):
    """Keeps the shard that it has read last, and counts its reads."""

    calls = 0

    def __init__(self, load):
        super().__init__()
        self.load, self.number, self.shard = load, 0, load(self.x[:20])

    def __getitem__(self, index):
        self.calls += 1
        if index // 20 != self.number:
            self.number, self.shard = index // 20, self.load(self.x[index // 20 * 20 :][:20])
        return torch.tensor(self.shard[index % 20].tolist()) + 1 / self.calls, self.y[index]


def mapped(rows):
    np.save(name := f"{rows.sum()}.npy", rows.numpy())
    return np.load(name, mmap_mode="r")


@pytest.mark.long_but_first
@pytest.mark.parametrize("load", [list, lambda rows: dict(enumerate(rows)), mapped], ids=["list", "dict", "memory map"])
@pytest.mark.parametrize("at", [13, 17])
def test_the_number_of_a_shard_goes_with_the_shard(load, at):
    loader = {"batch_size_per_gpu": 4, "shuffle": False}
    assert_exact(
        lambda folder, *hooks: make(folder, *hooks, arguments={"train_dataset": Sharded(load)}, dataloader=loader), at
    )


def test_rows_that_a_dataset_has_picked_are_saved_by_their_positions():
    class Picking(Rows):
        def set_epoch(self, epoch):
            self.rows = random.sample(self.rows, 900 - epoch)

    assert_exact(with_data(train_dataset=Picking))
    assert b"private record" not in Path("stopped/epoch_2_trainer_state.pth").read_bytes()


class Relabel(Hook):
    def __init__(self, rows):
        self.rows = rows

    def after_train_iter(self, trainer):
        self.rows[trainer.iter]["label"] = trainer.iter % 3
        random.shuffle(self.rows)


class Rows:
    def __init__(self):
        self.rows = [{"text": f"private record {index}", "x": index / 999, "label": 0} for index in range(999)]

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((4,), self.rows[index]["x"]), sum(row["label"] for row in self.rows) % 3


def test_of_a_long_table_only_the_order_and_the_changed_rows_are_saved():
    assert_exact(
        lambda folder, *hooks: make(folder, Relabel((data := Rows()).rows), *hooks, arguments={"train_dataset": data})
    )
    assert 0 < Path("stopped/epoch_1_trainer_state.pth").read_bytes().count(b"private record") <= 10


class Scaled(Points):
    def __init__(self):
        super().__init__()
        self.options = {"scale": 1.0}

    def __getitem__(self, index):
        return torch.full((4,), self.options["scale"]), self.y[index]


def test_persistent_workers_see_what_a_hook_has_changed():
    data, seen = Scaled(), []

    class Grow(Hook):
        def before_train_iter(self, trainer):
            seen.append(trainer.data_batch[0].mean().item())

        def after_train_epoch(self, trainer):
            data.options["scale"] += 1

    loader = {"batch_size_per_gpu": 4, "workers_per_gpu": 1, "persistent_workers": True}
    make("run", Grow(), arguments={"train_dataset": Subset(data, range(8))}, dataloader=loader).train()
    assert seen == [1, 1, 2, 2, 3, 3]


# What is not saved


class Client:
    def __init__(self):
        self.lock, self.calls = threading.Lock(), 0


def test_secrets_resources_and_code_are_left_out_and_fail_no_save(caplog):
    class Careless(Hook):
        _not_saved = ("seconds",)

        def __init__(self):
            self.client, self.numbers, self.seconds = Client(), itertools.count(), 0
            self.session = {"api_key": "s3cr3t-from-the-start", "calls": 0}

        def after_train_iter(self, trainer):
            self.client.calls += 1
            self.seconds += 1
            self.session["calls"] += 1
            self.headers = {"Authorization": "Bearer s3cr3t-made-later"}
            self.url = "https://user:s3cr3t-in-a-url@example.org"
            self.rule = lambda x: x

    make("run", Careless(), max_epochs=1).train()
    assert attributes_in("run/epoch_1") == ["hooks.Careless.session[...]"]
    assert not any(b"s3cr3t" in file.read_bytes() for file in Path("run").glob("*.*"))
    make("run", hook := Careless(), max_epochs=2).train(resume=True)
    assert (hook.session, hook.client.calls) == ({"api_key": "s3cr3t-from-the-start", "calls": 20}, 10)
    assert (
        "No checkpoint can hold "
        + ", ".join(f"hooks.Careless.{each}" for each in ("headers", "url", "rule", "numbers"))
        in caplog.text
    )


@pytest.mark.parametrize(
    "name", ["os:system", "posix:system", "builtins:eval", "torch:load", "subprocess:Popen", "torch.hub:load"]
)
def test_a_checkpoint_cannot_name_code_that_reaches_outside(name):
    with pytest.raises(packing.UnstorableError):
        packing.Unpacker(packing.Names()).unpack({"is": "code", "label": "", "name": name})


def test_a_first_value_that_the_user_has_changed_is_refused_with_both(caplog):
    make("run", Summing(0.0), max_epochs=1).train()
    with pytest.raises(CheckpointError, match=r"hooks.Summing.total is 2.5 .* was 0.0 .*`_not_saved = \('total',\)`"):
        make("run", Summing(2.5)).train(resume=True)
    (hook := Summing(2.5))._not_saved = ("total",)
    make("run", hook, max_epochs=1).train(resume=True)
    assert hook.total == 2.5


def test_diff_shows_the_attributes_and_goes_by_the_rest():
    for folder in "ab":
        make(folder, Timer(), max_epochs=1).train()
    report = json.loads(cli("diff", "a/epoch_1", "b/epoch_1", "--json"))
    assert report["same"]
    assert "hooks.Timer.last" in report["attributes"]


# In one process


def test_a_rollback_takes_back_all_but_the_hook_that_asked():
    class Retry(Hook):
        tries = 0

        def after_train_iter(self, trainer):
            if trainer.iter == 14 and self.tries < 2:
                self.tries += 1
                trainer.request_rollback("epoch_1")

    with_model(Annealed, Summing, LateAverage)("unbroken").train()
    with_model(Annealed, Summing, LateAverage)("back", retry := Retry()).train()
    assert retry.tries == 2
    assert_same(contents("back"), contents("unbroken"))


@pytest.mark.parametrize("kind", [Summing, Anchor, LateAverage])
def test_a_second_call_goes_on_from_memory_and_its_checkpoints_serve_a_new_trainer(kind):
    make("unbroken", kind()).train()
    (trainer := make("run", kind(), max_epochs=1)).train()
    trainer.max_epochs = 2
    trainer.train()
    make("run", kind()).train(resume=True)
    assert_same(contents("run"), contents("unbroken"))


def test_a_new_trainer_may_resume_with_the_objects_of_one_that_has_failed():
    make("unbroken", Summing()).train()
    with pytest.raises(Crash):
        make("run", hook := Summing(), Probe(15)).train()
    make("run", hook).train(resume=True)
    assert_same(contents("run"), contents("unbroken"))


def test_a_fresh_run_resets_what_training_has_changed_and_keeps_what_the_user_has():
    class Steps(Hook):
        steps, size = 0, 1

        def after_train_iter(self, trainer):
            self.steps += self.size

    (trainer := make("run", hook := Steps(), max_epochs=1)).train()
    hook.size = 3
    trainer.train(fresh=True)
    assert hook.steps == 30


def test_a_tensor_that_the_user_fills_between_two_runs_stays():
    class Table(Hook):
        def __init__(self):
            self.values = torch.zeros(10**5)

    (trainer := make("run", hook := Table(), max_epochs=1)).train()
    hook.values.fill_(2)
    trainer.train(fresh=True)
    assert hook.values.mean() == 2


class Bank(Hook):
    def __init__(self):
        self.bank = torch.zeros(100)

    def after_train_iter(self, trainer):
        self.bank.data += trainer.iter > 12
        nudge(trainer, self.bank.sum())


def test_a_rollback_that_cannot_put_a_large_tensor_back_is_refused(monkeypatch):
    make("unbroken", Bank()).train()
    make("copied", Bank(), GoBack(15, "epoch_1")).train()
    assert_same(contents("copied"), contents("unbroken"))
    monkeypatch.setattr(plain, "_COPIED", 399)
    with pytest.raises(CheckpointError, match=r"changed hooks.Bank.bank since .* new process"):
        make("large", Bank(), GoBack(15, "epoch_1")).train()


# On several ranks


class ShardedAverage(Hook):
    """Has a sharded tensor and a value of its rank."""

    def before_run(self, trainer):
        self.average, self.total = copy.deepcopy(trainer.model.head.weight.detach()), 0.0

    def after_train_iter(self, trainer):
        self.average.lerp_(trainer.model.head.weight.detach(), 0.5)
        self.total += trainer.train_outputs["loss"].item()


class DeclaredShardedAverage(ShardedAverage):
    def state_dict(self):
        return {"average": self.average, "total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
        packing.fill(self.average, state["average"])


def sharded_life(kind, folder, epochs):
    make(folder, hook := kind(), parallel="fsdp", max_epochs=epochs).train(resume=True)
    return hook.total, local(hook.average).clone()


@pytest.mark.long
@pytest.mark.parametrize("kind", [ShardedAverage, DeclaredShardedAverage])
def test_each_rank_gets_its_own_value_and_its_own_shard(ranks, kind):
    expected = ranks(2, sharded_life, kind, "unbroken", 2)
    assert expected[0][0] != expected[1][0]
    ranks(2, sharded_life, kind, "stopped", 1)
    assert_same(ranks(2, sharded_life, kind, "stopped", 2), expected)


def test_a_cache_that_has_grown_may_be_loaded_by_hand_before_a_resume():
    global_jobs.make("calm").train()
    global_jobs.make("run", Probe(7, "stop")).train()
    trainer = global_jobs.make("run")
    LoadCheckpointHook.load_checkpoint("calm/iter_2", trainer, load_all_state=True)
    trainer.train(resume=True)
    global_jobs.assert_same_run("run", "calm", extra=["iter_7", "recovery_7"])
