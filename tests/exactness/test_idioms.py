"""Things that people really write, each of which must resume exactly or get a clear answer."""

import itertools
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch
from jobs import Net, Points, Probe, assert_same, contents, make, rows, saved
from test_resume import stopped_and_resumed
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, StepLR
from torch.utils.data import DataLoader, IterableDataset

from engine import CheckpointError, CheckpointManager, ConfigError, Hook


class ShufflesInPlace:
    batch_size = 4  # As Hugging Face's LengthGroupedSampler has, although it yields indices.

    def __init__(self):
        self.buckets, self.passes = [list(range(20)), list(range(20, 40))], 0

    def __len__(self):
        return 40

    def __iter__(self):
        self.passes += 1
        for bucket in self.buckets:
            random.Random(self.passes).shuffle(bucket)
        return itertools.chain(*self.buckets)


class SamplerWithState(ShufflesInPlace):
    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(40), 40))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Endless(ShufflesInPlace):
    def __iter__(self):
        return (random.randrange(40) for _ in itertools.count())


class BatchesWithoutSize:
    def __iter__(self):
        return iter(torch.randperm(40).view(10, 4).tolist())


class FileStream(ShufflesInPlace, IterableDataset):
    def __iter__(self):
        return map(Points().__getitem__, super().__iter__())


@pytest.mark.long_but_first
@pytest.mark.parametrize("at", [20, 25])
@pytest.mark.parametrize("kind", [ShufflesInPlace, SamplerWithState, Endless, BatchesWithoutSize, FileStream])
def test_samplers_and_streams_that_carry_state_across_epochs(tmp_path, kind, at):
    def build(folder, hook):
        argument = "train_dataset" if kind is FileStream else "samplers"
        return make(folder, hook, arguments={argument: kind()}, options={"dataset.val": None})

    assert len(stopped_and_resumed(tmp_path, build, at)[0].batches) == 30


class ByEpoch(Points):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.x[index] + self.epoch, self.y[index]


class ReadsOutputs(Hook):
    def after_val(self, trainer):
        if self.end_of_epoch(trainer):
            trainer.model.head.bias.data += trainer.train_outputs["loss"].item()


class AddsGroup(Hook):
    def before_train_epoch(self, trainer):
        if trainer.epoch == 1:
            trainer.optimizer.add_param_group({"params": trainer.model.body.parameters()})


class SetsUpOnce(Hook):
    def before_run(self, trainer):
        nn.init.normal_(trainer.model.head.weight)
        if trainer.iter == 0:
            trainer.model.body.requires_grad_(False)


class Teacher(Hook):
    def after_optimizer_step(self, trainer):
        trainer.model.body[0].weight.data *= 0.99


class Master(torch.optim.Optimizer):
    """Keeps more precision than its parameters have."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().double())
            parameter.data.copy_(master.sub_(0.01 * parameter.grad.double()))


class Delayed(LRScheduler):
    def __init__(self, optimizer):
        self.after, self.shape = StepLR(optimizer, 1, 0.5), lambda rate: rate
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch:
            self.after.step()
        return self.after.get_last_lr()


def idiom(name):
    """The hooks, the trainer's arguments and the settings."""
    torch.manual_seed(0)
    model, scale = Net(), nn.Parameter(torch.ones(4))
    if name == "outside":
        model.register_forward_pre_hook(lambda _, batch: (batch[0] * scale, batch[1]))
        return [], {"model": model, "optimizers": torch.optim.Adam([*model.parameters(), scale])}, {}
    if name == "teacher":
        model.body.requires_grad_(False)
        return [Teacher()], {"model": model}, {"checkpoint": {"period": {"trainable_only": True}}}
    if name == "observer":
        model.body.append(torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1))
    if name == "shared":
        by_step = {"evaluation.period": {"by_epoch": False, "interval": 4}}
        return [], dict.fromkeys(("train_dataset", "eval_dataset"), ByEpoch()), {"options": by_step}
    return {
        "observer": ([], {"model": model}, {}),
        "outputs": ([ReadsOutputs()], {}, {}),
        "group": ([AddsGroup()], {"model": model, "optimizers": torch.optim.Adam(model.head.parameters())}, {}),
        "set-up": ([SetsUpOnce()], {}, {}),
        "master": ([], {"model": model, "optimizers": Master(model.parameters())}, {}),
        "nested": ([], {}, {"lr_scheduler": {"type": Delayed, "options": {"lr_strategy": "by_epoch"}}}),
    }[name]


@pytest.mark.long_but_first
@pytest.mark.filterwarnings("ignore:.*quantization")
@pytest.mark.parametrize("at", [14, 20])
@pytest.mark.parametrize(
    "name", ["outside", "teacher", "observer", "shared", "outputs", "group", "set-up", "master", "nested"]
)
def test_an_idiom_resumes_exactly(tmp_path, name, at):
    def build(folder, hook):
        hooks, arguments, settings = idiom(name)
        return make(folder, hook, *hooks, arguments=arguments, **settings)

    stopped_and_resumed(tmp_path, build, at)


def test_the_same_optimizer_and_scheduler_serve_a_new_trainer(tmp_path):
    model = Net()
    pair = (optimizer := torch.optim.SGD(model.parameters(), 0.1)), StepLR(optimizer, 1, 0.5)
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path, Probe(25, "SIGINT"), arguments={"model": model, "optimizers": pair}).train()
    make(tmp_path, probe := Probe(), arguments={"model": model, "optimizers": pair}).train(resume=True)
    assert (probe.started_at, optimizer.param_groups[0]["lr"]) == (25, 0.0125)


def test_going_back_on_the_same_trainer_undoes_a_later_freeze(tmp_path):
    class FreezeLate(Hook):
        def before_train_epoch(self, trainer):
            if trainer.epoch == 2:
                trainer.model.body.requires_grad_(False)

    trainer = make(tmp_path, FreezeLate(), probe := Probe())
    trainer.train()
    expected = contents(tmp_path)
    trainer.train(tmp_path / "epoch_1")
    assert probe.started_at == 10
    assert_same(contents(tmp_path), expected)


def test_a_requeued_command_goes_on_when_the_folders_are_mounted_elsewhere(tmp_path, monkeypatch):
    make(tmp_path / "here/base", max_epochs=1).train()
    monkeypatch.chdir(tmp_path / "here")
    make("run", resume=True, max_epochs=2).train("base/epoch_1", False)
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "there"))
    make("run", probe := Probe(), resume=True).train("base/epoch_1", False)
    assert probe.started_at == 20


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"type": "AdamW"}, {"type": "Adamax"}),
        ({"type": "Adam"}, {"type": "Adam", "amsgrad": True}),
        ({"type": "RMSprop"}, {"type": "RMSprop", "momentum": 0.9, "centered": True}),
    ],
)
def test_a_setting_that_needs_more_optimizer_state_can_be_turned_on(tmp_path, before, after):
    make(tmp_path, optimizer=before, max_epochs=1).train()
    make(tmp_path, probe := Probe(), optimizer=after).train(resume=True)
    assert probe.iterations == list(range(10, 30))


def test_an_early_stop_in_memory_gives_way_to_a_raised_limit(tmp_path):
    trainer = make(tmp_path, hooks=[{"type": "EarlyStopHook", "patience": 1, "min_delta": 9}])
    reached = []
    for trainer.max_epochs in (3, 3, 9):
        trainer.train()
        reached.append(trainer.epoch)
    assert reached == [2, 2, 3]


def test_a_second_run_without_checkpoints_keeps_both_logs(tmp_path):
    for epochs in (1, 2):
        make(tmp_path, checkpoint=False, max_epochs=epochs).train()
    assert (rows(tmp_path)[-1]["iter"], rows(tmp_path / "superseded/1")[-1]["iter"]) == (20, 10)


def test_a_child_that_a_hook_forks_can_be_terminated(tmp_path):
    class Fork(Hook):
        def after_train_epoch(self, trainer):
            ready = multiprocessing.Event()
            child = multiprocessing.get_context("fork").Process(target=lambda: (ready.set(), time.sleep(60)))
            child.start()
            ready.wait()
            child.terminate()
            child.join()
            self.status = child.exitcode

    make(tmp_path, hook := Fork(), max_epochs=1).train()
    assert hook.status == -signal.SIGTERM


def test_the_workers_of_a_wrapped_loader_live_through_a_signal(tmp_path):
    class Wrapper:
        def __iter__(self):
            yield from DataLoader(Points(), 4, num_workers=1)

    class SignalWorkers(Hook):
        def after_train_iter(self, trainer):
            for child in multiprocessing.active_children() if trainer.iter == 1 else ():
                self.status = os.system(f"kill -TERM {child.pid}")  # From another process, as a scheduler would.

    result = make(tmp_path, hook := SignalWorkers(), max_epochs=1, arguments={"train_dataset": Wrapper()}).train()
    assert (hook.status, result.stop_reason) == (0, "max_epochs")


def test_a_template_has_nan_before_the_first_evaluation(tmp_path):
    settings = {"checkpoint": {"period": {"filename": "{epoch}-{accuracy:.0f}"}}}
    make(tmp_path / "a", options={"evaluation.period.interval": 2}, **settings).train()
    assert saved(tmp_path / "a")[0] == "epoch=1-accuracy=nan"
    with pytest.raises(ConfigError, match="without validation data"):
        make(tmp_path / "b", options={"dataset.val": None}, **settings).train()


def test_a_second_step_for_one_iteration_only_brings_the_metric(tmp_path):
    with CheckpointManager(tmp_path, keep_recent=2, model=Net()) as manager:
        manager.step(1)
        manager.step(2)
        manager.step(2, metric=0.5)
    assert saved(tmp_path) == ["best_iter2_metric0.5", "checkpoint_1", "checkpoint_2"]


def test_a_hook_cannot_load_over_the_training_weights_but_can_save_at_the_end(tmp_path):
    class Meddle(Hook):
        def after_train_epoch(self, trainer):
            if trainer.epoch == 2:
                with pytest.raises(CheckpointError, match="would replace the weights"):
                    trainer.evaluate(tmp_path / "epoch_1")

        def before_run(self, trainer):
            trainer.register_hook(late := Probe())
            assert late.started_at == 0

        def after_run(self, trainer):
            trainer.request_checkpoint("final")

    make(tmp_path, Meddle()).train()
    assert_same(torch.load(tmp_path / "final.pth"), torch.load(tmp_path / "epoch_3.pth"))
    make(tmp_path).save_checkpoint("bystander")
    assert "bystander" not in os.readlink(tmp_path / "latest.pth")


def test_a_baseline_is_not_the_result_and_the_loss_keys_give_val_loss(tmp_path):
    class TwoLosses(Net):
        def forward(self, x, y):
            outputs = super().forward(x, y)
            return {
                "a_loss": outputs["loss"],
                "b_loss": torch.tensor(10.0),
                "logits": outputs["logits"],
                "log_vars": {"x": x},
            }

    options = {
        "model": {"type": TwoLosses},
        "train.optimizer.options.loss_keys": ["a_loss", "b_loss"],
        "evaluation.period.interval": 5,
    }
    trainer = make(tmp_path, options=options)
    baseline = trainer.evaluate()["val_loss"]
    assert 10 < trainer.train().metrics["val_loss"] < baseline


def test_a_lost_best_is_an_error_at_the_end(tmp_path):
    settings = {"checkpoint": {"best": {"rule": "max", "restore_best": True}}, "resume": True}
    os.unlink(make(tmp_path, max_epochs=2, **settings).train().best_checkpoint)
    with pytest.raises(CheckpointError, match=r"restore_best: .* is missing"):
        make(tmp_path, **settings).train()
    assert (tmp_path / "epoch_3.pth").exists()


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"optimizers": torch.optim.SGD(Net().parameters())}, "none of this model's parameters"),
        ({"train.optimizer": {"type": "LBFGS"}, "train.precision": "fp16"}, {}, "gets a closure"),
        ({"train.lr_scheduler": {"type": "StepLR", "step_size": 0}}, {}, "step_size(=|, but got )0"),
        ({"train.compile": {"backend": "eagr"}}, {}, "Did you mean 'eager'"),
        ({"train.work_dir": ""}, {}, "it is empty"),
        ({"train.checkpoint.period.save_dir": ".staging"}, {}, "uses itself"),
    ],
)
def test_a_certain_mistake_is_refused(tmp_path, options, arguments, message):
    with pytest.raises(ConfigError, match=message):
        make(tmp_path, options=options, arguments=arguments).train()


def test_a_traced_model_trains(tmp_path):
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 3)))
    assert (
        make(tmp_path, arguments={"model": model}, options={"loss": "CrossEntropyLoss"}).train().metrics["accuracy"]
        > 0.3
    )
