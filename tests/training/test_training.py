"""The loop against hand-written PyTorch."""

import copy
import math

import pytest
import torch
from faults import spoil
from jobs import Net, Points, Probe, Stream, assert_same, make, rows, saved, state_of
from torch import nn
from torch.utils.data import DataLoader, default_collate

from engine import ConfigError, EngineError, EpochBasedTrainer, Hook, set_seed

IN_ORDER = {"dataset.train.augment": False, "train.dataloader.shuffle": False}


def batches_of(points, size):
    return [
        default_collate([points[i] for i in range(at, min(at + size, len(points)))])
        for at in range(0, len(points), size)
    ]


class Rates(Hook):
    def __init__(self):
        self.seen = []

    def before_train_iter(self, trainer):
        self.seen.append(trainer.optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_weights_equal_those_of_a_hand_written_loop(tmp_path, precision):
    trainer = make(
        tmp_path,
        options=IN_ORDER,
        precision=precision,
        optimizer={"type": "AdamW", "lr": 0.01, "options": {"cumulative_iters": 4, "grad_clip": {"max_norm": 0.3}}},
        lr_scheduler={
            "type": "StepLR",
            "step_size": 2,
            "gamma": 0.5,
            "options": {"lr_strategy": "by_update", "warmup": {"type": "LinearWarmup", "warmup_iters": 3}},
        },
    )
    trainer.train()

    torch.manual_seed(42)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    batches, step = batches_of(Points(), 4), 0
    for _ in range(3):
        for window in (batches[:4], batches[4:8], batches[8:]):
            for x, y in window:
                with torch.autocast("cpu", torch.float16 if precision == "fp16" else None, enabled=precision != "fp32"):
                    loss = model(x, y)["loss"]
                scaler.scale(loss / len(window)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (step // 2) * (0.1 + 0.9 * step / 3 if step < 3 else 1)
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            step += scaler.get_scale() >= scale
    assert trainer.updates == step > 4
    assert_same(trainer.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_short_last_window_equals_its_batches_joined(tmp_path, as_stream):
    points = Points(24)
    data = iter(batches_of(points, 4)) if as_stream else points
    sgd = {"type": "SGD", "lr": 0.1, "options": {"cumulative_iters": 4}}
    options = {**IN_ORDER, "model.dropout": 0.0, "model.norm": False}
    trainer = make(tmp_path, options=options, arguments={"train_dataset": data}, optimizer=sgd, max_epochs=1)
    model = copy.deepcopy(trainer.model)
    trainer.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches_of(points, 16):
        optimizer.zero_grad()
        model(x, y)["loss"].backward()
        optimizer.step()
    assert trainer.updates == 2
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=0, atol=1e-6)


def test_loss_weight_gives_the_gradient_of_one_batch_of_all_tokens(tmp_path):
    class Tokens(Net):
        def forward(self, x, y):
            return {**super().forward(x, y), "loss_weight": len(y)}

    points, model = Points(10), Tokens(dropout=0, norm=False)
    joined = copy.deepcopy(model)
    data = DataLoader(points, batch_sampler=[[0], list(range(1, 10))])
    sgd = {"type": "SGD", "lr": 1.0, "options": {"cumulative_iters": 2}}
    make(tmp_path, arguments={"model": model, "train_dataset": data}, optimizer=sgd, max_epochs=1).train()
    joined(points.x, points.y)["loss"].backward()
    for ours, theirs in zip(model.parameters(), joined.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs - theirs.grad, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "factor"),
    [
        ("ConstantWarmup", lambda t: 0.2),
        ("LinearWarmup", lambda t: 0.2 + 0.8 * t / 4),
        ("ExponentialWarmup", lambda t: 0.2 ** (1 - t / 4)),
    ],
)
def test_warmup_multiplies_the_schedules_rate(tmp_path, kind, factor):
    options = {"lr_strategy": "by_step", "warmup": {"type": kind, "warmup_iters": 4, "warmup_ratio": 0.2}}
    make(
        tmp_path,
        rates := Rates(),
        max_epochs=1,
        lr_scheduler={"type": "ExponentialLR", "gamma": 0.9, "options": options},
    ).train()
    assert rates.seen == pytest.approx([0.01 * 0.9**t * (factor(t) if t < 4 else 1) for t in range(10)], rel=1e-12)


def test_a_schedule_by_step_starts_with_the_first_update(tmp_path):
    scheduler = {"type": "ExponentialLR", "gamma": 0.5, "options": {"by_epoch": False}}
    make(
        tmp_path,
        rates := Rates(),
        max_iters=6,
        lr_scheduler=scheduler,
        options={"train.optimizer.options.cumulative_iters": 3},
    ).train()
    assert rates.seen == [0.01, 0.01, 0.01, 0.005, 0.0025, 0.00125]


def test_a_plateau_schedule_follows_its_metric(tmp_path):
    scheduler = {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.99, "factor": 0.5}
    make(tmp_path, rates := Rates(), max_epochs=4, lr_scheduler=scheduler).train()
    assert rates.seen[::10] == [0.01, 0.01, 0.005, 0.0025]


def test_schedulers_in_sequence_are_built_from_the_config(tmp_path):
    parts = [{"type": "ConstantLR", "factor": 0.5, "total_iters": 1}, {"type": "ExponentialLR", "gamma": 0.1}]
    scheduler = {"type": "SequentialLR", "schedulers": parts, "milestones": [1], "options": {"by_epoch": True}}
    make(tmp_path, rates := Rates(), lr_scheduler=scheduler).train()
    assert rates.seen[::10] == pytest.approx([0.005, 0.01, 0.001])


def test_a_schedule_that_would_fail_is_refused_and_a_long_warmup_is_named(tmp_path, caplog):
    cycle = {"type": "OneCycleLR", "max_lr": 0.1, "total_steps": 29, "options": {"lr_strategy": "by_step"}}
    with pytest.raises(ConfigError, match=r"total_steps=29.*30 times"):
        make(tmp_path / "a", probe := Probe(), lr_scheduler=cycle).train()
    assert not probe.iterations
    warmup = {"warmup": {"type": "LinearWarmup", "warmup_iters": 500}, "by_epoch": True}
    make(tmp_path / "b", lr_scheduler={"type": "StepLR", "step_size": 1, "options": warmup}).train()
    assert "lasts 500 epochs, of which the run has 3" in caplog.text


def test_the_accumulation_factor_is_1_until_the_first_listed_epoch(tmp_path):
    trainer = make(tmp_path, max_epochs=4, hooks=[{"type": "GradientAccumulationHook", "scheduling": {"2": 5, "4": 4}}])
    trainer.train()
    assert trainer.updates == 10 + 2 + 2 + 3


class ByName(Net):
    def forward(self, x, labels):
        return {**super().forward(x, labels), "aux_loss": torch.tensor(2.0), "log_vars": {"three": 3}, "other": 4.0}


class Whole(Net):
    def forward(self, inputs):
        return super().forward(inputs["x"], inputs["labels"])["loss"]


class LogitsByName(Net):
    def forward(self, x):
        return {"logits": self.head(self.body(x))}


@pytest.mark.parametrize("kind", [ByName, Whole, LogitsByName, "plain"])
def test_each_calling_convention_trains_the_same(tmp_path, kind):
    options = {**IN_ORDER, "dataset.val": None}
    reference = make(tmp_path / "reference", options=options)
    reference.train()
    points = Points()
    data = [{"x": x, "labels": y} for x, y in zip(points.x, points.y, strict=True)]
    if kind == "plain":
        kind, data = lambda: nn.Sequential((net := Net()).body, net.head), points
    if kind not in (ByName, Whole):
        options["loss"] = "CrossEntropyLoss"
    trainer = make(tmp_path / "run", options={**options, "model": {"type": kind}}, arguments={"train_dataset": data})
    trainer.train()
    assert_same(list(trainer.model.parameters()), list(reference.model.parameters()))
    if kind is ByName:
        row = rows(tmp_path / "run")[0]
        assert (row["aux_loss"], row["three"], "other" in row) == (2, 3, False)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = nn.Linear(4, 4), nn.Linear(4, 1)

    def losses(self, x):
        yield "judge", (self.judge(self.maker(x)) - self.judge(x)).mean() ** 2
        yield "maker", self.judge(self.maker(x)).mean() ** 2


class PairTrainer(EpochBasedTrainer):
    def train_step(self, model, inputs):
        losses = {}
        for name, loss in model.losses(inputs[0]):
            self.update(loss, name)
            losses[f"{name}_loss"] = loss
        return losses


def test_several_optimizers_each_get_their_own_gradients_and_schedule(tmp_path):
    optimizers = {
        name: {"optimizer": {"type": "SGD", "lr": rate}, "lr_scheduler": {"type": "ExponentialLR", "gamma": 0.5}}
        for name, rate in (("maker", 0.1), ("judge", 0.05))
    }
    cfg = {
        "train": {"max_epochs": 2, "optimizers": optimizers, "dataloader": {"batch_size_per_gpu": 4, "shuffle": False}}
    }
    model = Pair()
    by_hand = copy.deepcopy(model)
    PairTrainer(model, cfg=cfg, train_dataset=Points(), work_dir=tmp_path).train()
    for epoch in range(2):
        for x, _ in batches_of(Points(), 4):
            for name, loss in by_hand.losses(x):
                by_hand.zero_grad()
                loss.backward()
                torch.optim.SGD(
                    getattr(by_hand, name).parameters(), optimizers[name]["optimizer"]["lr"] * 0.5**epoch
                ).step()
    assert_same(model.state_dict(), by_hand.state_dict())
    with pytest.raises(ConfigError, match="override train_step"):
        EpochBasedTrainer(model, cfg=cfg, train_dataset=Points()).train()


def test_arguments_win_over_the_config(tmp_path):
    set_seed(1)
    model = Net().eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    arguments = {"model": model, "optimizers": (optimizer, None), "max_epochs": 1, "work_dir": tmp_path / "given"}
    trainer = make(tmp_path / "config", arguments={**arguments, "train_dataset": Points(8)})
    trainer.train()
    assert (trainer.optimizer, trainer.model, model.training, trainer.iter) == (optimizer, model, True, 2)
    assert saved(tmp_path / "given") == ["epoch_1"]


def test_limits_cut_epochs_and_runs(tmp_path):
    trainer = make(tmp_path, train_iters_per_epoch=4, max_iters=10, arguments={"train_dataset": Stream(100)})
    result = trainer.train()
    assert (trainer.epoch, trainer.iter, trainer.inner_iter, result.stop_reason) == (2, 10, 2, "max_iters")
    assert saved(tmp_path) == ["epoch_1", "epoch_2", "iter_10"]
    assert [row["iter"] for row in rows(tmp_path) if row["mode"] == "val"] == [4, 8, 10]


def test_a_compiled_model_trains_the_same_and_saves_plain_keys(tmp_path):
    plain, compiled = (
        make(tmp_path / "a", max_epochs=1),
        make(tmp_path / "b", max_epochs=1, compile={"backend": "eager"}),
    )
    plain.train()
    compiled.train()
    assert compiled.model is not compiled.unwrap_module(compiled.model)
    assert_same(torch.load(tmp_path / "b/epoch_1.pth"), plain.model.state_dict())


class Poison(Hook):
    def before_train_iter(self, trainer):
        if trainer.iter == 4:
            trainer.data_batch[0][0] = math.nan


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(tmp_path):
    with pytest.raises(EngineError, match="loss was nan at iteration 5"):
        make(tmp_path, Poison(), logging=False, checkpoint={"period": {"by_epoch": False, "interval": 3}}).train()
    assert saved(tmp_path) == ["iter_3"]


def test_skipping_a_bad_batch_equals_never_seeing_it(tmp_path):
    settings = {"options": {**IN_ORDER, "model.dropout": 0.0}, "max_epochs": 1}
    skipping = make(tmp_path / "a", Poison(), hooks=[{"type": "NonFiniteHook", "action": "skip"}], **settings)
    skipping.train()
    batches = batches_of(Points(), 4)
    clean = make(tmp_path / "b", arguments={"train_dataset": iter(batches[:4] + batches[5:])}, **settings)
    clean.train()
    assert skipping.updates == 9
    assert_same(state_of(skipping)["model"], state_of(clean)["model"])
    assert math.isfinite(rows(tmp_path / "a")[0]["loss"])


def test_the_end_of_a_run_counts_the_skipped_updates_of_all_its_starts(tmp_path, caplog):
    hooks = [{"type": "NonFiniteHook", "action": "skip"}, spoil(3, *range(8, 21))]
    make(tmp_path, hooks=hooks, max_epochs=1).train()
    make(tmp_path, hooks=hooks, max_epochs=2).train(resume=True)
    assert "has skipped 14 update(s). All from iteration 8 on were among them" in caplog.text


def test_a_run_that_skips_every_update_is_stopped(tmp_path):
    hooks = [{"type": "NonFiniteHook", "action": "skip"}, spoil(*range(3, 1200))]
    trainer = make(tmp_path, hooks=hooks, max_epochs=None, max_iters=1200, checkpoint=False, logging=False)
    with pytest.raises(EngineError, match="diverged: none of the 1000 updates from iteration 3 on was finite"):
        trainer.train()


class NoLoss(Net):
    def forward(self, x, y):
        return {"logits": super().forward(x, y)["logits"]}


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"model": {"type": NoLoss}}, {}, "returned no 'loss' tensor; its outputs are: logits"),
        ({}, {"model": nn.Linear(4, 3)}, "can't take a batch of 2 values.*name a loss function"),
        ({}, {"train_dataset": [{"x": 1, "z": 2}]}, "can't take a batch with the keys x, z"),
        ({}, {"train_dataset": []}, "training data gives no batch: it is empty"),
        ({}, {"train_dataset": Stream(0)}, "gave no batch in epoch 1"),
        ({}, {"train_dataset": iter(batches_of(Points(), 4))}, "can be read only once"),
        ({}, {"eval_dataset": []}, "validation data gives no batch"),
        ({}, {"train_dataset": "data.csv"}, "expected a dataset or a DataLoader, found a str"),
        ({"train.dataloader": {"drop_last": True, "batch_size_per_gpu": 64}}, {}, "40 samples for a batch of 64"),
        ({"train.max_epochs": None}, {}, "the run has no end"),
        ({"train.optimizer": None}, {}, "there is no optimizer"),
        ({"train.checkpoint.best.metric_key": "f1"}, {}, "There are: val_loss, accuracy, train_loss"),
        ({"train.checkpoint.best": True, "dataset.val": None}, {}, "no validation data"),
        ({}, {"device": "cuda:99"}, "torch sees"),
    ],
)
def test_a_job_that_cannot_train_says_why(tmp_path, options, arguments, message):
    with pytest.raises(ConfigError, match=message):
        make(tmp_path, options=options, arguments=arguments).train()
