"""LightningModules get what Lightning's own trainer gives them, and then the engine's exactness."""

import itertools

import pytest
import torch
from global_jobs import assert_same_run, bits_of
from jobs import DEVICE, assert_same, rows
from processes import call

lightning = pytest.importorskip("lightning")

from lightning_jobs import (  # noqa: E402
    MODULES,
    Accumulating,
    AutoEncoder,
    Base,
    Classifier,
    Gan,
    SimultaneousGan,
    built,
    fit_by_lightning,
    life,
    ours,
    points,
)

GLOBAL = {"train.dataloader.global_batch_size": 12}
FSDP = {"train.parallel.type": "fsdp"}
each_module = pytest.mark.parametrize("kind", MODULES, ids=lambda kind: kind.__name__)


def logged(folder):
    values = {}
    for row in rows(folder):
        for name, value in row.items():
            values.setdefault(name, []).append(value)
    return values


def assert_close_weights(actual, expected, tolerance=1e-6):
    tolerance = tolerance if DEVICE == "cpu" else 1e-3
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=0, check_device=False)


@pytest.mark.long_but_first
@each_module
@pytest.mark.filterwarnings("error")
def test_the_weights_and_the_logged_values_are_lightnings(kind):
    expected, data = built(kind)
    reference = fit_by_lightning(expected, data)
    module, data = built(kind)
    (trainer := ours("run", module, data)).train()

    assert_close_weights(module, expected)
    assert module.global_step == expected.global_step
    assert [each["lr"] for each in trainer.optimizer.param_groups] == [
        each["lr"] for each in reference.optimizers[0].param_groups
    ]
    values, theirs = logged("run"), reference.logger.by_name
    names = [name for name in theirs if name != "epoch" and not (kind is Accumulating and name.endswith("_step"))]
    assert names
    for name in names:
        assert values[name] == pytest.approx(theirs[name], abs=1e-5), name


@pytest.mark.long_but_first
@each_module
def test_each_is_exact_after_a_signal_inside_an_epoch(kind):
    life("whole", kind)
    assert [life("run", kind, stop_at=stop_at) for stop_at in (3, 10, None)] == [0, 3, 10]
    assert_same_run("run", "whole", extra=["iter_3", "iter_10"])


@pytest.mark.long
@each_module
def test_so_it_is_in_new_processes(kind):
    call(life, "whole", kind)
    assert [call(life, "run", kind, None, stop_at) for stop_at in (10, None)] == [0, 10]
    assert_same_run("run", "whole", extra=["iter_10"])


@pytest.mark.long
@pytest.mark.parametrize(
    "kind", [SimultaneousGan if each is Gan else each for each in MODULES], ids=lambda kind: kind.__name__
)
def test_with_a_global_batch_the_bits_are_the_same_on_any_ranks(ranks, kind):
    ranks(1, life, "alone", kind, GLOBAL)
    for count, stop_at in ((3, 1), (1, 4), (2, 8), (3, None)):
        ranks(count, life, "moved", kind, GLOBAL, stop_at)
    assert_same_run("moved", "alone", extra=["iter_1", "iter_4", "iter_8"])


@pytest.mark.long
@pytest.mark.parametrize("kind", [Classifier, AutoEncoder], ids=lambda kind: kind.__name__)
def test_so_they_are_under_fsdp(ranks, kind):
    ranks(1, life, "alone", kind, GLOBAL)
    for count, stop_at in ((2, 4), (3, None)):
        ranks(count, life, "moved", kind, GLOBAL | FSDP, stop_at)
    assert_same_run("moved", "alone", extra=["iter_4"])


class Averaging(Base):
    """Lightning's usual place for a moving average. Its other values are for one step."""

    def __init__(self, is_random):
        super().__init__(is_random)
        self.register_buffer("average", torch.zeros(3))

    def on_before_zero_grad(self, optimizer):
        self.average.lerp_(self.net[-1].bias.detach(), 0.5)

    def on_before_backward(self, loss):
        self.log("one", 1.0, reduce_fx="max")

    def on_train_epoch_end(self):
        self.log("last", self.trainer.callback_metrics["train_loss_step"])


@pytest.mark.parametrize("kind", [Classifier, SimultaneousGan, Averaging], ids=lambda kind: kind.__name__)
def test_a_global_batch_is_lightnings_large_batch(kind):
    expected, _ = built(kind)
    expected.train_dataloader = lambda: torch.utils.data.DataLoader(points(29), 12)
    theirs = fit_by_lightning(expected).logger.by_name
    module, _ = built(kind)
    ours("run", module, options=GLOBAL, train_dataset=torch.utils.data.DataLoader(points(29), 4)).train()

    assert_close_weights(module, expected, 1e-5)
    for name in theirs.keys() - {"epoch"}:
        assert logged("run")[name] == pytest.approx(theirs[name], abs=1e-4), name


def even(kind, batch_size):
    """The module with 24 samples, which two ranks share without padding."""
    module, _ = built(kind)
    data = torch.utils.data.Subset(module.train_dataloader().dataset, range(24))
    module.train_dataloader = lambda: torch.utils.data.DataLoader(data, batch_size)
    return module


def on_a_rank(kind, options):
    ours("run", even(kind, 4), options=options).train()


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options"), [(Classifier, {}), (Classifier, FSDP), (Gan, {})], ids=["ddp", "fsdp", "gan"]
)
def test_two_ranks_give_what_lightning_gives_for_their_joint_batches(ranks, kind, options):
    expected = even(kind, 8)
    theirs = fit_by_lightning(expected).logger.by_name
    ranks(2, on_a_rank, kind, options)

    module, _ = built(kind)
    ours("scored", module).evaluate("run/epoch_3")
    assert_close_weights(module, expected, 1e-5)
    for name in theirs.keys() - {"epoch"}:
        assert logged("run")[name] == pytest.approx(theirs[name], abs=1e-5), name


@pytest.mark.long
@pytest.mark.parametrize("kind", [Classifier, Gan], ids=lambda kind: kind.__name__)
def test_two_ranks_resume_exactly_without_a_global_batch(ranks, kind):
    ranks(2, life, "whole", kind)
    for stop_at in (5, None):
        ranks(2, life, "run", kind, None, stop_at)
    assert repr(rows("run")) == repr(rows("whole"))
    assert bits_of("run/epoch_3") == bits_of("whole/epoch_3")


def fit_and_save(kind, **when):
    module, data = built(kind)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1, **when)
    fit_by_lightning(module, data, enable_checkpointing=True, callbacks=[saver])
    return module


@pytest.mark.long_but_first
@each_module
def test_a_run_goes_on_from_lightnings_own_checkpoint_as_it_does_there(kind):
    fit_and_save(kind)
    expected, data = built(kind)
    fit_by_lightning(expected, data, "epoch=1.ckpt")
    module, data = built(kind)
    ours("run", module, data).train("epoch=1.ckpt")
    assert_close_weights(module, expected)


@pytest.mark.parametrize("kind", [each for each in MODULES if each is not AutoEncoder], ids=lambda kind: kind.__name__)
def test_from_inside_an_epoch_it_trains_the_batches_that_were_left(kind):
    """The autoencoder has an attribute that Lightning does not save."""
    expected = fit_and_save(kind, every_n_train_steps=5 if kind is Accumulating else 10)
    module, data = built(kind)
    ours("run", module, data).train("epoch=1.ckpt")
    assert_close_weights(module, expected)


class Spiking(Classifier):
    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        return outputs["loss"] * (float("nan") if (self.current_epoch, batch_idx) == (1, 2) else 1)


def test_a_healed_run_is_one_that_skips_the_bad_batch():
    healed, skipping = built(Spiking)[0], built(Classifier)[0]
    result = ours("healed", healed, options={"train.hooks": [{"type": "RollbackHook"}]}).train()
    ours("skipping", skipping, options={"train.skip_iters": result.skipped_iters}).train()

    assert result.skipped_iters == [[10, 10]]
    assert_same(healed.state_dict(), skipping.state_dict())
    assert logged("healed")["seen"] == [27, 23, 27]
    assert logged("healed")["train_acc_epoch"] == logged("skipping")["train_acc_epoch"]


class WithClosure(Base):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)


class LeavesOut(Accumulating):
    def training_step(self, batch, batch_idx):
        return None if batch_idx in (1, 6) else super().training_step(batch, batch_idx)


class AccumulatesByHand(Base):
    """Its gradients wait over batches, and are lost at a validation, as the epoch's last are."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 3 == 2:
            torch.nn.utils.clip_grad_value_(self.parameters(), 0.2)
            self.optimizers().step()
            self.optimizers().zero_grad()


class InEvalMode(Base):
    def __init__(self, is_random):
        super().__init__(is_random)
        self.net.insert(1, torch.nn.BatchNorm1d(8))
        self.eval()


class ReadyBatches(Accumulating):
    """Its data is no loader, and its outputs have a key that means something to the engine."""

    def train_dataloader(self):
        return torch.utils.data.TensorDataset(*(each.unflatten(0, (7, 4)) for each in points(28).tensors))

    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "loss_weight": batch_idx + 1}


class Toggling(Gan):
    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                self.manual_backward(self.score(self.generator(batch[0]), 1))
                optimizer.step()
                optimizer.zero_grad()


OTHERS = [WithClosure, LeavesOut, AccumulatesByHand, InEvalMode, ReadyBatches, Toggling]


@pytest.mark.parametrize("kind", OTHERS, ids=lambda kind: kind.__name__)
def test_other_ways_to_train_are_lightnings_too_and_resume(kind):
    expected, _ = built(kind)
    fit_by_lightning(expected)
    for stop_at in (4, 8, None):
        life("run", kind, stop_at=stop_at, is_random=False)
    module, _ = built(kind)
    module.load_state_dict(torch.load("run/epoch_3.pth"))
    assert_close_weights(module, expected, 1e-5)


@pytest.mark.long
@pytest.mark.parametrize(("how", "kind"), list(itertools.product(["config", "passed"], [Classifier, Gan])))
def test_a_compiled_module_trains_the_same(how, kind):
    expected, module = built(kind)[0], built(kind)[0]
    ours("plain", expected).train()
    if how == "config":
        ours("run", module, options={"train.compile": {"backend": "eager"}}).train()
    else:
        ours("run", torch.compile(module, backend="eager")).train()
    assert_same(module.state_dict(), expected.state_dict())
    assert rows("run") == rows("plain")
