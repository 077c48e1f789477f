"""Whatever takes a batch back takes all of it back: buffers, extra state and attributes, in the model and the loss."""

import collections
import copy
import functools
import gc
import math
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from engine import EpochBasedTrainer, Hook
from engine.state.savepoint import Savepoint


class Counting(nn.Module):
    """Counts its calls in every place where a module can keep a number."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.register_buffer("in_buffer", torch.zeros((), dtype=torch.long))
        self.extra = {"calls": 0}
        self.in_attribute = 0
        self.in_list = []
        self.in_tensor = torch.zeros(())
        self.in_array = np.zeros(1)
        self.generator = random.Random(0)

    def forward(self, x):
        self.in_buffer += 1
        self.extra["calls"] += 1
        self.in_attribute += 1
        self.in_list.append(self.generator.random())
        self.in_tensor += 1
        self.in_array += 1
        return self.layer(x)

    def get_extra_state(self):
        return dict(self.extra)

    def set_extra_state(self, state):
        self.extra = dict(state)

    def counts(self):
        places = (self.in_buffer, self.extra["calls"], self.in_attribute, len(self.in_list), self.in_tensor)
        return {int(count) for count in (*places, self.in_array[0])}


def eight_batches(poisoned=None):
    """Of two samples each. The batch `poisoned` has a target that is NaN."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(16, 4, generator=generator), torch.randn(16, 1, generator=generator)
    if poisoned is not None:
        y[2 * poisoned] = math.nan
    return list(zip(x, y, strict=True))


def trained(folder, model, data, *callbacks, loss="MSELoss", options=None, dataloader=None, **train):
    train |= {
        "max_epochs": 1,
        "optimizer": {"type": "SGD", "lr": 0.01, "options": options or {}},
        "dataloader": {"batch_size_per_gpu": 2, "shuffle": False, **(dataloader or {})},
    }
    cfg = {"loss": {"type": loss}, "train": train}
    trainer = EpochBasedTrainer(model, cfg=cfg, train_dataset=data, callbacks=callbacks, work_dir=folder, device="cpu")
    trainer.train()
    return trainer


# Each micro-batch draws another number from the model's generator, and keeps it.
GLOBAL = {"global_batch_size": 8, "buffers": "first"}
SKIP = {"type": "NonFiniteHook", "action": "skip"}
WAYS = {
    "a skipped window": (7, 4, {"hooks": [SKIP]}),
    "a skipped window of two batches": (6, 4, {"hooks": [SKIP], "options": {"cumulative_iters": 2}}),
    "a dropped window": (7, 4, {"hooks": ["RollbackHook"]}),
    "a dropped window of two batches": (6, 5, {"hooks": ["RollbackHook"], "options": {"cumulative_iters": 2}}),
    "a closure": (8, None, {"options": {"closure": True}}),
    "a closure over two batches": (8, None, {"options": {"closure": True, "cumulative_iters": 2}}),
    "a global batch": (2, None, {"dataloader": GLOBAL}),
    "a global batch with a closure": (2, None, {"dataloader": GLOBAL, "options": {"closure": True}}),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_place_counts_the_batches_that_were_kept(tmp_path, way):
    expected, poisoned, settings = WAYS[way]
    trained(tmp_path, model := Counting(), eight_batches(poisoned), **settings)
    assert model.counts() == {expected}
    fresh = random.Random(0)
    assert model.in_list == [fresh.random() for _ in range(expected)]


class ScaledByRunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, output, target):
        loss = nn.functional.mse_loss(output, target)
        self.mean.lerp_(loss.detach(), 0.1)
        return loss / self.mean.clone()


def test_a_skipped_batch_leaves_nothing_in_the_loss(tmp_path):
    def weights_after(name, data):
        torch.manual_seed(0)
        trainer = trained(tmp_path / name, model := nn.Linear(4, 1), data, loss=ScaledByRunningMean, hooks=[SKIP])
        return trainer.updates, model.weight.tolist()

    healthy = eight_batches()
    updates, weights = weights_after("skipped", eight_batches(poisoned=2))
    assert updates == 7
    assert (updates, weights) == weights_after("without it", healthy[:4] + healthy[6:])


class SetsOnce(Hook):
    """Remembers in a plain attribute that it has changed the model, in the very iteration that trains nothing."""

    has_set = False

    def before_train_iter(self, trainer):
        if trainer.iter >= 4 and not self.has_set:
            self.has_set = True
            trainer.model.temperature = 0.5


@pytest.mark.parametrize("hook", [SKIP, "RollbackHook"])
def test_what_a_hook_sets_on_the_model_outlasts_a_window_that_trains_nothing(tmp_path, hook):
    trained(tmp_path, model := Counting(), eight_batches(poisoned=4), SetsOnce(), hooks=[hook])
    assert (model.temperature, model.counts()) == (0.5, {7})


class Block(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.register_forward_hook(lambda layer, inputs, output: note(inputs[0], output))

    def forward(self, x):
        return self.layer(x).tanh().float()


class CountsOutputs(Hook):
    def __init__(self):
        self.references = []
        self.alive = []

    def note(self, *tensors):
        self.references += map(weakref.ref, tensors)

    def before_train_iter(self, trainer):
        trainer.train_outputs = {}
        self.alive.append(sum(reference() is not None for reference in self.references))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("param_dtype", [None, "bf16"])
def test_no_output_of_a_finished_step_waits_for_the_garbage_collector(tmp_path, recomputes, param_dtype):
    counter = CountsOutputs()
    model = nn.Sequential(*[Block(counter.note) for _ in range(32)], nn.Linear(4, 1))
    settings = {"precision": "bf16", "parallel": {"param_dtype": param_dtype}, "activation_checkpointing": recomputes}
    gc.disable()
    try:
        trained(tmp_path, model, eight_batches(), counter, **settings)
    finally:
        gc.enable()
    assert counter.alive == [0] * 8


class Lazy(nn.Module):
    """Adds a forward hook in its first call and notes that in a flag, as transformers' models do."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1, bias=False)
        self.is_hooked = False

    def forward(self, x):
        if not self.is_hooked:
            self.layer.register_forward_hook(lambda layer, inputs, output: output / 2)
            self.is_hooked = True
        return self.layer(x)


@pytest.mark.parametrize("way", WAYS)
def test_a_hook_that_a_model_adds_in_its_first_call_is_there_once(tmp_path, way):
    _, poisoned, settings = WAYS[way]
    trained(tmp_path, model := Lazy(), eight_batches(poisoned and 0), **settings)
    assert torch.equal(model(torch.ones(4)), model.layer.weight @ torch.ones(4) / 2)


class Monitor:
    def __init__(self, layer, file):
        self.layer, self.file = layer, file


class Node:
    def __init__(self, following):
        self.following = following


@pytest.mark.long_but_first
@pytest.mark.parametrize("way", WAYS)
def test_no_attribute_hides_a_layer_or_stops_the_walk(tmp_path, way):
    expected, poisoned, settings = WAYS[way]
    model = nn.Sequential(Counting())
    model.chain = functools.reduce(lambda node, _: Node(node), range(2000), None)
    with (tmp_path / "log").open("w") as file:
        model.monitor = Monitor(model[0], file)
        trained(tmp_path / "run", model, eight_batches(poisoned), **settings)
    assert model[0].counts() == {expected}


@pytest.mark.parametrize("way", WAYS)
def test_a_long_list_loses_what_was_appended(tmp_path, way):
    expected, poisoned, settings = WAYS[way]
    model = Counting()
    model.in_list = [None] * 5000
    trained(tmp_path, model, eight_batches(poisoned), **settings)
    fresh = random.Random(0)
    assert model.in_list == [None] * 5000 + [fresh.random() for _ in range(expected)]


class CountingInLargePlaces(Counting):
    def __init__(self):
        super().__init__()
        self.in_tensor, self.in_array = torch.zeros(2**19), np.zeros(2**18)
        self.by_word = dict.fromkeys(range(5000), 0)
        self.rows = [[0] for _ in range(2000)]

    def forward(self, x):
        self.by_word[17] += 1
        self.rows[3][0] += 1
        return super().forward(x)

    def counts(self):
        return {self.in_tensor[-1].item(), self.in_array[-1], self.by_word[17], self.rows[3][0]}


@pytest.mark.parametrize("way", WAYS)
def test_state_of_any_size_is_taken_back(tmp_path, way):
    expected, poisoned, settings = WAYS[way]
    trained(tmp_path, model := CountingInLargePlaces(), eight_batches(poisoned), **settings)
    assert model.counts() == {expected}


@pytest.mark.parametrize("way", WAYS)
def test_attributes_that_are_declared_no_state_are_left_alone(tmp_path, way):
    expected, poisoned, settings = WAYS[way]
    model = Counting()
    model._not_saved = ("in_attribute", "in_tensor")
    trained(tmp_path, model, eight_batches(poisoned), **settings)
    assert model.in_buffer == expected
    assert model.in_attribute == model.in_tensor > expected


def test_the_rows_of_a_long_history_are_copied_together_and_still_come_back():
    hook = Hook()
    hook.history = [{"iter": index, "loss": 0.5} for index in range(5000)]
    hook.pairs = [(index, 0.5) for index in range(5000)]
    expected, row = copy.deepcopy(hook.history), hook.history[7]
    savepoint = Savepoint({"hook": hook})
    assert len(savepoint.found) == 3
    row["loss"] = hook.history[9]["more"] = 1.0
    hook.history.reverse()
    hook.history.append({})
    savepoint.restore()
    assert hook.history == expected
    assert hook.history[7] is row


def rows_of_an_idle_rank():
    trained("run", model := CountingInLargePlaces(), eight_batches()[:10], dataloader=GLOBAL)
    return model.counts()


def test_a_changed_row_of_a_long_table_reaches_an_idle_rank(ranks):
    assert ranks(2, rows_of_an_idle_rank) == [{2}] * 2


def test_data_that_is_declared_and_a_librarys_config_are_not_copied():
    transformers = pytest.importorskip("transformers")
    model = transformers.ViTModel(transformers.ViTConfig(hidden_size=12, num_hidden_layers=1, num_labels=5000))
    model.table, model._not_saved = torch.zeros(2**19), ("table",)
    savepoint = Savepoint({"model": model})
    assert savepoint.values == {}
    assert max(len(each.kept) for each in savepoint.containers.values()) < 100


def test_a_step_of_the_users_keeps_its_attributes_until_it_returns(tmp_path):
    class TwoUpdates(EpochBasedTrainer):
        def train_step(self, model, inputs):
            model.hidden = model["first"](inputs[0])
            self.update((model["second"](model.hidden.detach()) - inputs[1]).square().mean(), "second")
            self.update(model.hidden.square().mean(), "first")

    model = nn.ModuleDict({"first": nn.Linear(4, 4), "second": Counting()})
    train = {"max_epochs": 1, "hooks": [SKIP], "dataloader": {"batch_size_per_gpu": 2, "shuffle": False}}
    train["optimizers"] = {name: {"optimizer": {"type": "SGD", "lr": 0.01}} for name in model}
    trainer = TwoUpdates(model, cfg={"train": train}, train_dataset=eight_batches(3), work_dir=tmp_path, device="cpu")
    trainer.train()
    assert (trainer.updates, model["second"].counts()) == (15, {7})


def test_a_skip_leaves_what_a_hook_has_written_between_the_batches(tmp_path):
    class Halves(Hook):
        def before_train_iter(self, trainer):
            if trainer.iter == 5:
                trainer.model.scale.fill_(0.5)

    model = Counting()
    model.scale = torch.ones(())
    trained(tmp_path, model, eight_batches(4), Halves(), hooks=[SKIP], options={"cumulative_iters": 2})
    assert (model.scale.item(), model.counts()) == (0.5, {6})


class Remembering(nn.Module):
    """Keeps things that can't be sent to another rank, one of them with its input."""

    def __init__(self):
        super().__init__()
        self.counting, self.lazy = Counting(), Lazy()

    def forward(self, x):
        hidden = self.counting(x) + self.lazy(x)
        self.last = {"x": x, "hidden": hidden}
        self.by_layer = {self.lazy: 1}
        self.sums = collections.defaultdict(lambda: 0.0)
        return hidden


def remembering(folder, count, global_batch_size):
    """Trains on `count` batches that come ready, and so are the very tensors that the model keeps."""
    torch.manual_seed(0)
    batches = [(torch.randn(2, 4), torch.randn(2, 1)) for _ in range(count)]
    found = copy.deepcopy(batches)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    dataloader = GLOBAL | {"global_batch_size": global_batch_size, "shuffle": None}
    trained(folder, model := Remembering(), loader, dataloader=dataloader)
    torch.testing.assert_close(batches, found, rtol=0, atol=0)
    return model.counting.counts(), model.counting.in_list, model.eval()(torch.ones(4)).tolist()


@pytest.mark.parametrize(("count", "size"), [(8, 8), (8, 4), (1, 4)], ids=["two rounds", "one round", "an idle rank"])
def test_every_rank_ends_with_the_state_of_one_process_and_its_own_data(ranks, count, size):
    assert ranks(2, remembering, "two", count, size) == [remembering("one", count, size)] * 2


class Cached(nn.Module):
    def __init__(self, helper):
        super().__init__()
        self.layer, self.helper = nn.Linear(4, 4), helper

    def forward(self, x, cache):
        cache["total"] = x + cache["total"]
        return self.layer(cache["total"]).tanh()


class WithCache(nn.Module):
    def __init__(self, kind, helper):
        super().__init__()
        self.blocks, self.kind = nn.ModuleList([Cached(helper), Cached(helper)]), kind

    def forward(self, x):
        cache = self.kind({"total": torch.zeros(())})
        for block in self.blocks:
            x = block(x, cache)
        return x.sum(1, keepdim=True)


@pytest.mark.parametrize("kind", [dict, collections.UserDict, collections.ChainMap])
def test_recomputing_finds_a_cache_as_it_was_and_copies_no_object_of_the_layers(tmp_path, kind):
    class Helper:
        def __copy__(self):
            raise AssertionError("It may own a folder, or a connection.")

    def weights(name, recomputes):
        torch.manual_seed(0)
        model = WithCache(kind, Helper())
        trained(tmp_path / name, model, eight_batches(), activation_checkpointing=recomputes)
        return [each.tolist() for each in model.parameters()]

    assert weights("twice", True) == weights("once", False)


class Noise:
    def __init__(self):
        self.calls, self.generator, self.scale = 0, random.Random(0), torch.ones(())

    def __call__(self, x):
        self.calls += 1
        self.scale *= 0.9
        return x * (self.calls + self.generator.random()) * self.scale.item()


class Noisy(Cached):
    def forward(self, x):
        return self.helper(self.layer(x)).tanh()


def test_recomputing_finds_the_objects_in_a_layer_as_they_were(tmp_path):
    def result(name, recomputes):
        torch.manual_seed(0)
        noise = Noise()
        model = nn.Sequential(Noisy(noise), Noisy(noise), nn.Linear(4, 1))
        trained(tmp_path / name, model, eight_batches(), activation_checkpointing=recomputes)
        return noise.calls, [each.tolist() for each in model.parameters()]

    assert result("twice", ["Noisy"]) == result("once", False)
