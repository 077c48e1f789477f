"""A run with RollbackHook ends with the bits of a new run that skips what it has skipped."""

import random
import shutil

import pytest
import torch
from faults import HEAL, Flip, Spoil, assert_same_end, calm, flip, heal, incidents, kinds_of, spoil
from jobs import Crash, Net, Points, Probe, assert_same, cli, flip_byte, make, saved, state_of
from torch import nn

from engine import CheckpointError, ConfigError, EngineError, EpochBasedTrainer, Hook
from engine.hooks import RollbackHook


class Busy(Hook):
    """Has state, draws numbers, logs and asks for things, in each stage of an iteration."""

    def __init__(self):
        self.total, self.losses = torch.zeros(()), []

    def before_train_iter(self, trainer):
        self.total += random.random() + torch.rand(())

    def after_micro_batch(self, trainer):
        trainer.log_buffer.update({"top": trainer.train_outputs["logits"].max()})

    def after_train_iter(self, trainer):
        if self.every_n_iters(trainer, 7):
            trainer.request_evaluation(all_ranks=True)
        self.losses.append(trainer.train_outputs["loss"].item())

    def state_dict(self):
        return {"total": self.total, "losses": self.losses}

    def load_state_dict(self, state):
        self.total, self.losses = state["total"], state["losses"]


BUSY = {"train.hooks": [f"{__name__}.Busy", "EMAHook"], "train.logging.interval": 3, "train.max_epochs": 4}
ACCUMULATING = {"train.optimizer.options.cumulative_iters": 3}
BY_STEP = {"type": "StepLR", "step_size": 3, "gamma": 0.9, "options": {"lr_strategy": "by_step"}}
JOBS = {
    "plain": {},
    "accumulation": {**ACCUMULATING, "train.lr_scheduler": BY_STEP},
    "one checkpoint": {"train.checkpoint.period": {"save_strategy": "by_step", "interval": 1, "max_checkpoint_num": 1}},
    "fp16": {"train.precision": "fp16", "train.optimizer.options.grad_clip": {"max_norm": 1}},
    "a global batch": {"train.dataloader": {"batch_size_per_gpu": 2, "global_batch_size": 4}},
    "a stream": {**ACCUMULATING, "dataset.train": {"type": "jobs.Stream"}},
    "workers": {"train.dataloader.workers_per_gpu": 1, "train.checkpoint.async_save": "overlap"},
    "updates": {"train.max_updates": 36, "train.lr_scheduler": {"type": "WarmupStableDecay", "warmup": 4}},
    "a closure": {"train.optimizer": {"type": "LBFGS", "max_iter": 2, "lr": 0.01}},
}
# Every job meets a lone spike in the quick tests. The faults that cost rollbacks take longer.
QUICK = ["plain", "accumulation", "a global batch"]
MOSTLY_LONG = [pytest.param(job, marks=[] if job in QUICK else [pytest.mark.long]) for job in JOBS]


@pytest.mark.long_but_first
@pytest.mark.parametrize(("job", "factor"), [*((job, None) for job in JOBS), ("accumulation", 1e4), ("fp16", 1e4)])
def test_a_lone_spike_is_dropped_and_leaves_what_a_skip_does(job, factor):
    options = BUSY | JOBS[job]
    skipped = heal("run", [spoil(25, factor=factor)], options)
    assert skipped == ([[24, 26]] if ACCUMULATING.items() <= options.items() else [[25, 25]])
    assert kinds_of("run") == ["spike", "recovered"]
    calm("calm", skipped, options)
    assert_same_end("run", "calm")


@pytest.mark.parametrize("job", MOSTLY_LONG)
def test_a_fault_that_comes_once_leaves_no_trace(job, caplog):
    options = BUSY | JOBS[job]
    assert heal("run", [flip(23)], options) == []
    # The harmed model may get a whole batch right, between two spikes.
    assert [kind for kind in kinds_of("run") if kind not in ("spike", "recovered")] == [
        "retry",
        "landed",
        "machine_fault",
    ]
    assert "the machine was at fault" in caplog.text
    calm("calm", [], options)
    assert_same_end("run", "calm")


@pytest.mark.parametrize("job", MOSTLY_LONG)
def test_a_fault_that_returns_is_skipped_from_back_iterations_before(job):
    options = BUSY | JOBS[job]
    is_accumulating = ACCUMULATING.items() <= options.items()
    skipped = heal("run", [spoil(*range(21, 30 if is_accumulating else 24))], options)
    assert skipped == ([[14, 29]] if is_accumulating else [[16, 23]])
    assert kinds_of("run") == [*["spike"] * 3, "retry", "landed", *["spike"] * 3, "skip", "landed"]
    calm("calm", skipped, options)
    assert_same_end("run", "calm")


def test_without_a_fault_the_hook_changes_nothing():
    assert heal("run", [], BUSY) == calm("calm", [], BUSY) == []
    assert_same_end("run", "calm")
    assert incidents("run") == []
    assert [name for name in saved("run") if "rollback" in name] == ["rollback_25", "rollback_30", "rollback_35"]


def test_drops_since_are_forgotten_and_earlier_ones_stand():
    class Once(Spoil):
        _should_save = False

        def _is_due(self, trainer):
            return super()._is_due(trainer) and not self.at.remove(trainer.iter + 1)

    hooks = Once([12, 18]), Flip(20), RollbackHook(back=7)
    assert make("run", *hooks).train().skipped_iters == [[12, 12]]
    assert incidents("run", "landed")[0]["iter"] == 7
    calm("calm", [[12, 12]])
    assert_same_end("run", "calm")


def test_an_early_fault_goes_back_to_the_start():
    assert heal("run", [spoil(2, 3, 4)], back=100) == calm("calm", [[1, 4]])
    assert_same_end("run", "calm")


@pytest.mark.parametrize(
    "fault",
    [flip(29), flip(30, factor="inf"), flip(12, factor="nan", name="body.1.running_var"), flip(20, factor="nan")],
)
def test_harm_that_no_three_spikes_show_is_healed_too(fault):
    assert heal("run", [fault]) == calm("calm", [])
    assert_same_end("run", "calm")


def test_a_spike_of_the_data_in_the_last_iteration_is_dropped():
    assert heal("run", [spoil(30)]) == calm("calm", [[30, 30]])
    assert_same_end("run", "calm")


def test_a_damaged_checkpoint_is_passed_over(caplog):
    (damage := Hook()).after_train_iter = lambda trainer: trainer.iter == 21 and flip_byte("run/rollback_15.pth")
    options = {"train.checkpoint.async_save": False}
    assert make("run", damage, Flip(21), RollbackHook(back=5), options=options).train().skipped_iters == []
    assert "Looking for another checkpoint" in caplog.text
    calm("calm", [])
    assert_same_end("run", "calm")


def test_after_max_rollbacks_the_run_stops_and_lists_its_incidents(tmp_path):
    for _ in range(2):  # A requeue does not get a new allowance.
        with pytest.raises(EngineError, match="has used its 2 rollback") as caught:
            heal("run", [spoil(*range(11, 22))], max_rollbacks=2)
    assert "Dropped iteration 11: loss is nan." in str(caught.value)
    assert "skips iterations 6-13" in str(caught.value)
    assert f"engine replay {tmp_path}/run/config.yaml --iter 14 --work-dir {tmp_path}/run" in str(caught.value)
    assert "go on from run/rollback_5 in another work_dir" in str(caught.value)
    assert len(incidents("run", "retry", "skip")) == 2
    assert heal("run", [spoil(*range(11, 22))], max_rollbacks=4) == calm("calm", [[6, 21]])
    assert_same_end("run", "calm")


@pytest.mark.parametrize("at", [21, 22, 24])
def test_a_stop_among_the_spikes_changes_nothing(at):
    make("run", Probe(at, "stop"), hooks=[spoil(21, 22, 23), HEAL]).train()
    assert heal("run", [spoil(21, 22, 23)]) == calm("calm", [[16, 23]])
    assert_same_end("run", "calm")


def test_a_resume_from_before_a_drop_keeps_it_although_the_spike_does_not_return():
    with pytest.raises(Crash):
        make("run", Probe(14), hooks=[spoil(12), HEAL]).train()
    assert heal("run", []) == calm("calm", [[12, 12]])
    assert_same_end("run", "calm")


def test_a_checkpoint_inside_a_skipped_range_takes_it_along():
    heal("run", [spoil(21, 22, 23)])
    assert make("elsewhere").train("run/epoch_2").skipped_iters == [[16, 23]]
    assert_same_end("elsewhere", "run")


def test_fresh_forgets_the_incidents():
    heal("run", [spoil(12)])
    assert make("run", hooks=[HEAL]).train(fresh=True).skipped_iters == []
    assert (kinds_of("run"), kinds_of("run/superseded/1")) == ([], ["spike", "recovered"])


def test_on_a_new_machine_the_mirror_has_the_incidents_and_a_checkpoint_that_is_old_enough(tmp_path):
    options = {"train.checkpoint.mirror.url": str(tmp_path / "mirror")}
    make("run", Probe(20, "stop"), options=options, hooks=[spoil(8), HEAL]).train()
    shutil.rmtree("run")
    assert heal("run", [spoil(21, 22, 23)], options) == calm("calm", [[8, 8], [16, 23]])
    assert_same_end("run", "calm")
    assert incidents("mirror") == incidents("run")
    assert kinds_of("run")[0] == "spike"


class Rivals(EpochBasedTrainer):
    """The second optimizer's loss is computed after the first has stepped."""

    spoilt = ()

    def train_step(self, model, inputs):
        self.update(model(*inputs)["loss"], "body")
        loss = model(*inputs)["loss"] * (torch.nan if self.iter + 1 in self.spoilt else 1)
        self.update(loss, "head")
        return {"loss": loss}


@pytest.mark.parametrize(("spoilt", "skipped"), [([13], [[13, 13]]), ([13, 14, 15], [[8, 15]])])
def test_a_spike_after_one_optimizer_has_stepped_takes_that_step_back(spoilt, skipped):
    def trained(folder, **train):
        train |= {"work_dir": folder, "max_epochs": 2, "dataloader": {"batch_size_per_gpu": 4}}
        train["optimizers"] = {name: {"optimizer": "AdamW"} for name in ("body", "head")}
        trainer = Rivals(cfg={"model": "jobs.Net", "train": train}, train_dataset=Points(augment=True))
        trainer.spoilt = spoilt
        return trainer.train().skipped_iters, trainer.updates

    assert trained("run", hooks=[HEAL]) == trained("calm", skip_iters=skipped) == (skipped, 40)
    assert_same_end("run", "calm")


def test_a_fault_that_comes_once_inside_a_window_is_tried_again_and_leaves_no_trace():
    class Early(Flip):
        before_train_iter, after_train_iter = Flip.after_train_iter, Hook.after_train_iter

    assert make("run", Early(13, -1e6), RollbackHook(back=5)).train().skipped_iters == calm("calm", [])
    assert kinds_of("run") == ["spike", "landed", "machine_fault"]
    assert_same_end("run", "calm")


class Picky(Hook):
    """As scikit-learn's metrics are."""

    def after_val_iter(self, trainer):
        assert trainer.eval_outputs["logits"].isfinite().all()


@pytest.mark.parametrize("fault", [flip(20, factor=-1e6), flip(19, factor="nan"), flip(30, factor=1e30)])
def test_harmed_weights_are_neither_evaluated_nor_the_result(fault):
    stopper = {"type": "EarlyStopHook", "metric_key": "val_loss", "patience": 1, "min_delta": 0}
    options = {"train.hooks": [f"{__name__}.Picky", stopper]}
    assert heal("run", [fault], options) == calm("calm", [], options)
    assert_same_end("run", "calm")


def test_a_run_that_ends_in_a_spike_does_not_claim_to_be_healthy(caplog):
    heal("run", [spoil(30)])
    assert "healthy again" not in caplog.text
    assert "nothing shows that its weights are healthy" in caplog.text


class Regression(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, y):
        return {"loss": ((super().forward(x * 0)[:, 0] - y) ** 2).mean()}


@pytest.mark.parametrize("loader", [{"batch_size_per_gpu": 128}, {"batch_size_per_gpu": 32, "global_batch_size": 128}])
def test_the_noise_of_a_short_last_batch_is_no_spike(loader):
    targets = torch.randn(1025, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(1024), 3) + 1
    train = {"max_epochs": 2, "dataloader": loader | {"shuffle": False}, "optimizer": {"type": "SGD", "lr": 1e-3}}
    (model := Regression()).bias.detach().fill_(0.99)
    data = torch.utils.data.TensorDataset(torch.ones(1025, 1), targets)
    trainer = EpochBasedTrainer(model=model, cfg={"train": train | {"hooks": [HEAL]}}, train_dataset=data)
    assert trainer.train().skipped_iters == []


def test_a_hook_may_ask_for_an_output_as_an_attribute():
    (hook := Hook()).after_train_iter = lambda trainer: trainer.iter == 4 and trainer.train_outputs.logits
    assert make("run", hook, skip_iters=[[5, 5]]).train().skipped_iters == [[5, 5]]


class Noting(Net):
    calls = 0

    def forward(self, x, y):
        self.calls += self.training
        return super().forward(x + self.calls / 100, y)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Clamping(Net):
    def forward(self, x, y):
        self.head.bias.detach().add_(x.mean() / 100 * self.training)
        return super().forward(x, y)


@pytest.mark.parametrize("model", ["Noting", "Clamping"])
def test_what_a_forward_pass_changes_is_taken_back(model):
    options = {"model.type": f"{__name__}.{model}"}
    assert heal("run", [spoil(13)], options) == calm("calm", [[13, 13]], options)
    assert_same_end("run", "calm")


def test_an_overflow_that_the_scaler_handles_is_no_spike():
    trainers = [make(name, *hooks, precision="fp16") for name, hooks in (("run", [RollbackHook()]), ("calm", []))]
    for trainer in trainers:
        trainer.model.head.weight.register_hook(lambda each, at=trainer: each * (torch.inf if 9 <= at.iter < 14 else 1))
        assert trainer.train().skipped_iters == []
    assert trainers[0].updates <= 25
    assert_same(*map(state_of, trainers))


def test_a_lazy_model_gets_its_first_checkpoint_after_a_window():
    def lazy():
        (model := Net()).head = nn.LazyLinear(3)
        return {"model": model}

    assert make("run", Spoil([4, 5, 6]), RollbackHook(), arguments=lazy()).train().skipped_iters == [[2, 6]]


@pytest.mark.long
@pytest.mark.parametrize("way", [{}, {"train.parallel.type": "fsdp"}, ACCUMULATING])
def test_on_three_ranks_of_which_one_has_the_fault(ranks, way):
    options = BUSY | way | {"dataset.train.size": 120}
    faults = [
        spoil(9, rank=2, factor=None if way is ACCUMULATING else 1e5),
        flip(16),
        spoil(*range(31, 38 if way is ACCUMULATING else 34), rank=1),
    ]
    [skipped, *others] = ranks(3, heal, "run", faults, options)
    assert others == [skipped] * 2
    assert skipped == ([[7, 9], [24, 39]] if way is ACCUMULATING else [[9, 9], [26, 33]])
    ranks(3, calm, "calm", skipped, options)
    assert_same_end("run", "calm")


@pytest.mark.long
def test_with_a_global_batch_the_ranks_decide_as_one_process_does(ranks):
    options = BUSY | {"train.dataloader": {"batch_size_per_gpu": 2, "global_batch_size": 6}, "dataset.train.size": 60}
    faults = [spoil(9, factor=1e4), flip(16), spoil(31, 32, 33)]
    assert ranks(2, heal, "run", faults, options | {"train.parallel.type": "fsdp"})[0] == [[9, 9], [26, 33]]
    assert ranks(1, heal, "alone", faults, options) == [[[9, 9], [26, 33]]]
    assert_same_end("run", "alone")
    assert [each.get("cause") for each in incidents("run")] == [each.get("cause") for each in incidents("alone")]


def test_the_incidents_are_listed_drawn_and_summed_up(caplog):
    from engine.cli.curves import read_curves
    from engine.cli.figure import draw

    heal("run", [spoil(8), spoil(21, 22, 23)])
    summed = (
        "Incidents: 4 spikes, 2 rollbacks. Skipped 9 in all: iterations 8, 16-23. Rollbacks repeated 16 iterations."
    )
    assert summed in caplog.messages[-3:]
    assert "Dropped iteration 8: loss is nan. To see that step: engine replay " in caplog.text
    assert "skips iterations 16-23" in cli("ls", "run")
    assert "for RollbackHook" in cli("ls", "run")
    panel = draw([read_curves("run")], ["loss"]).axes[0]
    marks = {line.get_label(): list(line.get_xdata()) for line in panel.lines}
    assert (marks["spike"], marks["rollback"]) == ([8, 21, 22, 23, 21, 22, 23], [23, 23])
    corners = [patch.get_patch_transform().transform(patch.get_path().vertices) for patch in panel.patches]
    assert [(min(each[:, 0]), max(each[:, 0])) for each in corners] == [(15, 23)]


def test_without_the_hook_a_divergence_prints_the_command():
    with pytest.raises(EngineError, match=r"engine replay '.*/my run/config.yaml' --iter 7 --work-dir '.*/my run'"):
        make("my run", hooks=[spoil(7)]).train()
    with pytest.raises(CheckpointError, match=r"was not saved.*engine replay .*/other/config.yaml --iter 10"):
        make("other", hooks=[flip(10, factor="nan")], checkpoint={"async_save": False}).train()


@pytest.mark.parametrize(
    "arguments", [{"sigma": 0}, {"history": 2}, {"patience": 0}, {"back": 1.5}, {"max_rollbacks": -1}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        RollbackHook(**arguments)


def test_data_that_cant_be_read_again_is_refused():
    with pytest.raises(ConfigError, match="RollbackHook must be able to go back"):
        make("run", RollbackHook(), arguments={"train_dataset": iter([])}).train()


def test_a_run_that_is_asked_to_stop_where_the_hook_saves_has_that_checkpoint_after_its_resume():
    job = {"hooks": [{"type": "RollbackHook", "back": 4}], "max_iters": 11, "resume": True}
    make("run", Probe(8, "stop"), **job).train()
    make("run", **job).train()
    assert "rollback_8" in saved("run")
