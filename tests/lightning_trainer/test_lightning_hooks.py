"""Each hook and attribute of Lightning's works as it does there, or is refused by name."""

import copy
import inspect
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torchmetrics
from jobs import DEVICE, assert_same, cli, rows, write_config
from processes import engine
from torch.utils.data import DataLoader, random_split

from engine import ConfigError, EpochBasedTrainer, LightningTrainer

lightning = pytest.importorskip("lightning")

from lightning.pytorch.core import hooks  # noqa: E402
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel  # noqa: E402
from lightning.pytorch.utilities import CombinedLoader  # noqa: E402
from lightning_jobs import Base, Classifier, Gan, built, fit_by_lightning, life, ours, points, theirs  # noqa: E402

GLOBAL = {"train.dataloader.global_batch_size": 12}
OF_MODULE = [
    *("training_step", "validation_step", "test_step", "predict_step", "configure_callbacks", "configure_optimizers"),
    *("backward", "configure_gradient_clipping", "lr_scheduler_step", "optimizer_step", "optimizer_zero_grad"),
]
# The other methods of the two classes, which are for the user to call.
NO_HOOKS = {
    *("forward", "log", "log_dict", "print", "all_gather", "optimizers", "lr_schedulers", "manual_backward"),
    *("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer", "clip_gradients", "freeze", "unfreeze"),
    *("to_onnx", "to_torchscript", "to_tensorrt"),
}


def methods_of(*kinds):
    return [name for kind in kinds for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_"]


MODULE_HOOKS = [*methods_of(hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks), *OF_MODULE]
DATA_HOOKS = methods_of(hooks.DataHooks, lightning.LightningDataModule)
REFUSED = {
    *("on_validation_model_eval", "on_validation_model_train", "on_validation_model_zero_grad", "on_test_model_eval"),
    *("on_test_model_train", "on_predict_model_eval", "on_before_batch_transfer", "transfer_batch_to_device"),
    *("backward", "optimizer_step", "optimizer_zero_grad", "on_save_checkpoint", "on_load_checkpoint"),
    *("configure_callbacks", "configure_sharded_model"),
}
# Each trainer calls these when it needs their result or saves, so their place among the others is its own affair.
ON_DEMAND = {"prepare_data", "state_dict", "load_state_dict", "on_exception", "train_dataloader", "val_dataloader"}


def test_the_lists_have_every_method_that_lightning_defines():
    assert set(methods_of(lightning.LightningModule)) <= {*OF_MODULE, *NO_HOOKS}
    assert {*MODULE_HOOKS, *DATA_HOOKS} >= REFUSED | ON_DEMAND


class Loaders:
    def train_dataloader(self):
        return DataLoader(points(12), 4)

    def val_dataloader(self):
        return [DataLoader(points(8), 4), DataLoader(points(3), 4)]

    def test_dataloader(self):
        return DataLoader(points(8), batch_size=4)

    predict_dataloader = test_dataloader


class Whole(Loaders, Base):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self(batch[0]).sum())
        return {"index": batch_idx}

    def test_step(self, batch, batch_idx):
        self.log("test_sum", self(batch[0]).sum())

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class WholeByHand(Whole):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class WholeData(Loaders, lightning.LightningDataModule):
    pass


def shown(value):
    if isinstance(value, torch.Tensor):
        return round(value.sum().item(), 3)
    if isinstance(value, dict):
        return {key: shown(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(shown, value))
    return value if isinstance(value, (int, str, type(None))) else "an object"


def noting(base, names, calls):
    """A subclass whose hooks note their arguments, the counters, and for a batch the mode and the gradients."""

    def noted(name):
        def hook(self, *arguments, **keywords):
            given = [*arguments, *keywords.values()]
            call = [base.__name__, name, shown([getattr(each, "value", each) for each in given])]
            call += [self.trainer.current_epoch, self.trainer.global_step]
            if "_batch_" in name or name.endswith(("_step", "epoch_end")):
                call += [self.trainer.lightning_module.training, torch.is_grad_enabled() and "optimizer" not in name]
            if name in ("on_after_backward", "on_before_optimizer_step"):
                call += [shown([each.grad for each in self.parameters()])]
            calls.append(call)
            return getattr(base, name)(self, *arguments, **keywords)

        hook.__signature__ = inspect.signature(getattr(base, name))
        return hook

    return type(base.__name__, (base,), {name: noted(name) for name in names if name not in REFUSED})


def calls_by(run, kind, has_data):
    calls = []
    module, _ = built(noting(kind, MODULE_HOOKS, calls))
    run(module, noting(WholeData, DATA_HOOKS, calls)() if has_data else None)
    return calls


def by_lightning(module, data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = theirs(max_epochs=2)
        for call in (trainer.fit, trainer.validate, trainer.test):
            call(module, datamodule=data, **({} if call == trainer.fit else {"verbose": False}))
        trainer.predict(module, datamodule=data)


def by_us(module, data):
    trainer = ours("run", module, data, max_epochs=2, device="cpu")
    trainer.train(), trainer.evaluate(), trainer.test(), trainer.predict(None, lambda *_: None)


@pytest.mark.parametrize("kind", [Whole, WholeByHand], ids=["automatic", "manual"])
@pytest.mark.parametrize("has_data", [False, True], ids=["alone", "with a data module"])
def test_the_hooks_are_called_in_lightnings_order_with_its_arguments(kind, has_data):
    actual, expected = (calls_by(run, kind, has_data) for run in (by_us, by_lightning))
    assert [each for each in actual if each[1] not in ON_DEMAND] == [
        each for each in expected if each[1] not in ON_DEMAND
    ]
    assert {tuple(each[:2]) for each in expected} <= {tuple(each[:2]) for each in actual}
    assert [each[1] for each in actual[: 1 + has_data]] == ["prepare_data"] * (1 + has_data)
    if kind is Whole and not has_data:
        assert {each[1] for each in actual} == set(MODULE_HOOKS) - REFUSED
    if has_data:
        called = {each[1] for each in actual if each[0] == "WholeData"}
        assert called == set(DATA_HOOKS) - REFUSED - {"load_state_dict", "on_exception"}


def test_the_data_module_hears_of_an_error_and_gets_its_state_back():
    heard = []

    class Data(WholeData):
        on_exception = load_state_dict = staticmethod(heard.append)

        def state_dict(self):
            return {"count": 3}

    class Failing(Whole):
        def on_train_epoch_start(self):
            assert not self.current_epoch

    with pytest.raises(AssertionError) as caught:
        ours("run", Failing(), Data()).train()
    assert heard[-1] is caught.value
    ours("run", Whole(), Data()).train(resume=True)
    assert heard[-1] == {"count": 3}


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_hook_that_is_not_called_is_refused_by_name(name):
    replaced = {name: lambda self, *arguments: None}
    with pytest.raises(ConfigError, match=f"Mine overrides {name}, "):
        ours("run", type("Mine", (Base,), replaced)())
    if name in DATA_HOOKS:
        with pytest.raises(ConfigError, match=f"Mine overrides {name}, "):
            ours("run", Base(), type("Mine", (WholeData,), replaced)())


def test_each_attribute_of_lightnings_trainer_is_there_or_is_refused_by_name():
    found, expected = {}, {}
    names = [name for name in dir(theirs()) if name[0] != "_"]

    class Looking(Base):
        window = 2

        def on_train_batch_end(self, outputs, batch, batch_idx):
            for name in names if (self.current_epoch, batch_idx) == (1, 6) else ():
                try:
                    (found if hasattr(self.trainer, "_hook") else expected)[name] = getattr(self.trainer, name)
                except ConfigError as error:
                    assert f"self.trainer.{name}, " in str(error)

    fit_by_lightning(Looking())
    ours("run", Looking()).train()
    plain = {name: value for name, value in found.items() if isinstance(value, (int, float))}
    assert plain == {name: expected[name] for name in plain}
    assert plain.keys() >= {"current_epoch", "global_step", "estimated_stepping_batches", "is_last_batch", "max_epochs"}


def with_methods(base=Base, **methods):
    return type("Mine", (base,), methods)()


def sgd(self):
    return torch.optim.SGD(self.parameters(), lr=0.1)


def plateau(self, **keys):
    optimizer = sgd(self)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **keys}}


def running_accuracy(self, batch, batch_idx):
    outputs = Classifier.training_step(self, batch, batch_idx)
    self.log("running", self.train_acc.compute())
    return outputs


def only_backward(self, batch, batch_idx):
    self.manual_backward(self(batch[0]).sum())


def scaling_gradients(self, batch, batch_idx):
    only_backward(self, batch, batch_idx)
    torch.nn.utils.clip_grad_norm_(self.parameters(), 1e-3)
    self.optimizers().step()


def with_closure(self, batch, batch_idx):
    self.optimizers().step(lambda: only_backward(self, batch, batch_idx))


def clamping(self, batch, batch_idx):
    with_closure(self, batch, batch_idx)
    self.net[0].weight.data.clamp_(-0.1, 0.1)


def with_running_mean(self, stage):
    self.mean = torchmetrics.RunningMean()


def updating_it(self, batch, batch_idx):
    self.mean(batch[0].mean())
    self.log("mean", self.mean, on_step=False, on_epoch=True)
    return self(batch[0]).sum() / 100


BY_HAND = {"automatic_optimization": False}
BAD = {
    "Set automatic_optimization to False": ({"configure_optimizers": lambda self: [sgd(self), sgd(self)]}, {}),
    "must return an optimizer": ({"configure_optimizers": lambda self: None}, {}),
    "without a `monitor`": ({"configure_optimizers": plateau}, {}),
    "monitors 'los', but .* val_loss": ({"configure_optimizers": lambda self: plateau(self, monitor="los")}, {}),
    "with scheduler, intervall": ({"configure_optimizers": lambda self: plateau(self, intervall="step")}, {}),
    "train.optimizer.type: the module's": ({}, {"train.optimizer.type": "SGD"}),
    "loss: a LightningModule computes": ({}, {"loss": "MSELoss"}),
    "a loss tensor": ({"training_step": lambda self, batch: 1.0}, {}),
    "dataloader_iter": ({"training_step": lambda self, dataloader_iter: None}, {}),
    "several loaders": ({"train_dataloader": Loaders.val_dataloader}, {}),
    r"found the shape \[4, 6\]": ({"training_step": lambda self, batch: self.log("x", batch[0])}, {}),
    "mean, sum, min or max": ({"on_train_start": lambda self: self.log("x", 1, reduce_fx=torch.median)}, {}),
    "has returned -1": ({"on_train_batch_start": lambda *_: -1}, {}),
    "sets self.trainer.max_epochs": ({"on_train_start": lambda self: setattr(self.trainer, "max_epochs", 9)}, {}),
    "self.logger.add_histogram": ({"on_train_start": lambda self: self.logger.experiment.add_histogram}, {}),
    "on_after_backward can't": ({"on_after_backward": lambda self: None, "window": 2}, {}),
    "manual_backward is for": ({"training_step": only_backward}, {}),
    "can't go with fp16": (BY_HAND, {"train.precision": "fp16"}),
    "needs automatic optimization": (
        BY_HAND | {"training_step": with_closure, "configure_optimizers": lambda m: torch.optim.LBFGS(m.parameters())},
        {},
    ),
    "without the batch": ({"on_train_batch_start": lambda self, batch, index: batch[0]}, GLOBAL),
    "no step after it": (BY_HAND | {"training_step": only_backward}, GLOBAL),
    "has changed gradients": (BY_HAND | {"training_step": scaling_gradients}, GLOBAL),
    "uses weights after their optimizer's step": (BY_HAND | {"training_step": clamping}, GLOBAL),
    "would still be the old ones": ({"base": Gan}, GLOBAL),
    "updated mean, which goes by the order": ({"setup": with_running_mean, "training_step": updating_it}, GLOBAL),
    "can't reach the other micro-batches": ({"training_step": lambda self, batch: self.all_gather(batch[0])}, GLOBAL),
    "has added ema.0.weight": ({"on_fit_start": lambda self: setattr(self, "ema", copy.deepcopy(self.net))}, {}),
    "gives several loaders": ({"train_dataloader": lambda self: CombinedLoader(Loaders.val_dataloader(self))}, {}),
    "compute or reset on train_acc": ({"base": Classifier, "training_step": running_accuracy}, GLOBAL),
}


@pytest.mark.parametrize("message", BAD)
def test_what_would_not_be_as_in_lightning_is_refused(message):
    methods, options = BAD[message]
    with pytest.raises(ConfigError, match=message):
        ours("run", with_methods(**methods), options=options).train()


def test_each_trainer_refuses_the_others_model():
    cfg = {"train": {"max_epochs": 1, "work_dir": "run", "optimizer": {"type": "SGD"}}}
    with pytest.raises(ConfigError, match="has a training_step, which this trainer would not call"):
        EpochBasedTrainer(Base(), cfg=cfg, train_dataset=points(4)).train()
    with pytest.raises(ConfigError, match="needs a LightningModule, found a Linear"):
        LightningTrainer(torch.nn.Linear(1, 1), cfg=cfg)
    with pytest.raises(ConfigError, match="Pass loaders as train_dataset"):
        LightningTrainer(Base(), DataLoader(points(4)), cfg=cfg)


def test_a_setup_that_splits_at_random_gives_the_test_set_no_training_sample():
    class Splitting(lightning.LightningDataModule):
        def setup(self, stage):
            self.train, self.test = random_split(points(24), [16, 8])

        def train_dataloader(self):
            return DataLoader(self.train, 4)

        def test_dataloader(self):
            return DataLoader(self.test, 4)

    trainer = ours("run", Whole(), data := Splitting())
    trainer.train()
    trained, state = set(data.train.indices), torch.get_rng_state()
    assert trainer.test().keys() == {"test_sum"}
    assert trained.isdisjoint(data.test.indices)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trainer_without_a_limit_scores_without_the_training_data():
    class OnlyScored(WholeData):
        def setup(self, stage):
            assert stage != "fit"

    trainer = LightningTrainer(module := Whole(), OnlyScored(), device=DEVICE)
    assert trainer.test() == trainer.evaluate(dataset="test") != {}
    assert trainer.evaluate() == trainer.evaluate(dataset=module.val_dataloader()) != {}
    assert not hasattr(module.trainer, "fit_loop")
    with pytest.raises(ConfigError, match="can only score"):
        trainer.train()


def test_a_setup_that_replaces_layers_at_each_call_is_refused():
    trainer = ours("run", with_methods(setup=lambda self, stage: setattr(self, "net", torch.nn.Linear(6, 3))))
    trainer.train()
    with pytest.raises(ConfigError, match="only if it is not there yet"):
        trainer.evaluate()


def test_afterwards_the_module_can_be_copied_pickled_and_given_to_lightning():
    module, expected = built(Gan)[0], built(Gan)[0]
    ours("run", module, device="cpu").train()
    fit_by_lightning(expected)
    fit_by_lightning(expected)
    assert b"engine" not in pickle.dumps(module)
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        ours("other", copy.deepcopy(each))
        fit_by_lightning(each)
        assert_same(each.state_dict(), expected.state_dict())


def test_the_module_can_stop_the_run_and_show_images():
    def on_validation_epoch_end(self):
        self.logger.experiment.add_image("grid", torch.rand(3, 4, 4), self.current_epoch)
        self.trainer.should_stop = self.current_epoch == 1

    result = ours("run", with_methods(on_validation_epoch_end=on_validation_epoch_end)).train()
    assert result.stop_reason == "should_stop"
    assert sorted(each.name for each in Path("run/logged_images/grid").iterdir()) == ["14.png", "7.png"]


def test_the_engines_hooks_watch_what_the_module_logs():
    options = {"train.checkpoint.best": {"metric_key": "val_auroc", "rule": "max"}}
    trainer = ours("run", built(Classifier)[0], options=options)
    result = trainer.train()
    assert result.best_score == max(row["val_auroc"] for row in rows("run") if row["mode"] == "val")
    assert trainer.evaluate("best")["val_auroc"] == result.best_score


def test_lightnings_own_demo_classes_train_as_they_are():
    module = BoringModel()
    expected = copy.deepcopy(module)
    data = BoringDataModule()
    fit_by_lightning(expected, copy.deepcopy(data), max_epochs=1)
    LightningTrainer(module, data, work_dir="run", max_epochs=1, device="cpu").train()
    assert_same(module.state_dict(), expected.state_dict())


def config(**train):
    trainer = {"type": "lightning", "datamodule": {"type": "lightning_jobs.Data", "is_random": True}}
    train = {"work_dir": "run", "max_epochs": 2, **train}
    return write_config("job.json", {"trainer": trainer, "model": "lightning_jobs.BuiltInSetup", "train": train})


def test_the_commands_take_a_config_that_names_the_trainer():
    assert "is that of one batch" in cli("train", config(), "--dry-run", "--device", DEVICE)
    cli("train", "job.json", "--device", DEVICE)
    assert f"val_loss: {rows('run')[-2]['val_loss']:.3f}"[:-1] in cli(
        "evaluate", "job.json", "--checkpoint", "run/latest", "--device", DEVICE
    )


@pytest.mark.long
def test_check_resume_and_the_launcher_take_it_too():
    config(dataloader={"global_batch_size": 12})
    for arguments in (["check-resume"], ["train", "--nproc", "2"], ["train", "--set", "train.work_dir=alone"]):
        done = engine(arguments[0], "job.json", *arguments[1:], "--device", "cpu")
        assert done.returncode == 0, done.stdout + done.stderr
    assert_same(torch.load("run/epoch_2.pth"), torch.load("alone/epoch_2.pth"))


class Gathering(Base):
    """A metric that gets this rank's share at the epoch's end alone, and a gather of that share's size."""

    def __init__(self, is_random):
        super().__init__()
        self.total, self.outputs = torchmetrics.SumMetric(), []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(batch[0][:, 0])

    def on_validation_epoch_end(self):
        values = torch.cat(self.outputs)
        self.outputs.clear()
        self.total.update(values)
        self.log_dict({"total": self.total.compute(), "samples": self.all_gather(len(values)).sum()})
        self.log("synced", float(len(values)), sync_dist=True, reduce_fx="sum")
        self.total.reset()


@pytest.mark.long
def test_what_a_hook_merges_by_itself_counts_each_sample_once(ranks):
    ranks(2, life, "run", Gathering)
    last = [row for row in rows("run") if row["mode"] == "val"][-1]
    total = points(18, seed=1).tensors[0][:, 0].sum().item()
    assert (last["total"], last["samples"], last["synced"]) == (pytest.approx(total, abs=1e-5), 18, 18)


class GatheringEachBatch(Base):
    """Its three validation batches leave one of two ranks without a second."""

    setup, training_step = with_running_mean, updating_it

    def validation_step(self, batch, batch_idx):
        self.log("ranks", float(len(self.all_gather(batch[0].sum()))))

    def val_dataloader(self):
        return DataLoader(points(12), 4)


@pytest.mark.long
def test_a_gather_in_each_validation_batch_and_a_running_mean_work_on_two_ranks(ranks):
    ranks(2, life, "run", GatheringEachBatch)
    assert [row["ranks"] for row in rows("run") if row["mode"] == "val"] == [2, 2, 2]
    assert [-1 < row["mean"] < 1 for row in rows("run") if "mean" in row] == [True] * 3
