"""Whatever the job and wherever it stops, the resumed run ends as the unbroken one does.

And wherever it goes back to, it ends as a new trainer that resumes from there does.
"""

import contextlib
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import incidents, spoil
from jobs import (
    Crash,
    Net,
    Points,
    Probe,
    SeekingStream,
    Stream,
    assert_same,
    contents,
    make,
    manifest,
    numbered_draws,
    saved,
    signal_now,
    state_of,
)
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler

from engine import Hook, Priority
from engine.builder import build_dataset
from engine.hooks import LoadCheckpointHook


def pytest_generate_tests(metafunc):
    draws = metafunc.config.getoption("--draws")
    count = draws // 2 if "goes_back" in metafunc.function.__name__ else draws
    metafunc.parametrize("draw", numbered_draws(count, quick=20))


class Meddler(Hook):
    """Draws from every stream in every stage, and lets its state reach the weights."""

    def __init__(self):
        self.total = np.float64(0)

    def before_epoch(self, trainer):
        self.total += random.random() + np.random.normal() + torch.rand(()).item()

    before_iter = after_iter = after_epoch = before_epoch

    def before_train_epoch(self, trainer):
        self.before_epoch(trainer)
        trainer.model.head.bias.data.mul_(0.9)
        if trainer.epoch == 1:
            trainer.model.body.requires_grad_(False).eval()

    def after_optimizer_step(self, trainer):
        trainer.model.head.bias.data.add_(1e-5 * self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def stop_once(at, how):
    """Healing repeats iterations, and a second Ctrl-C would leave no save."""
    has_stopped = False

    class Once(Probe):
        def after_train_iter(self, trainer):
            nonlocal has_stopped
            self.at = None if has_stopped else at
            has_stopped = has_stopped or trainer.iter + 1 == at
            super().after_train_iter(trainer)

    return Once(at, how)


class SignalInEvaluation(Hook):
    _should_save = False

    def __init__(self, at):
        self.at = at

    def after_val_iter(self, trainer):
        if self.at is not None and trainer.iter >= self.at:
            signal_now(signal.SIGUSR1)


class OwnGenerator(Points):
    def __init__(self, size):
        super().__init__(size)
        self.generator = np.random.default_rng()

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.generator.normal(0, 0.1), y


class Batches:
    """A loader that is no DataLoader."""

    def __init__(self, size):
        self.loader = DataLoader(Points(size, augment=True), batch_size=4, shuffle=True)

    def __iter__(self):
        return iter(self.loader)


class Weighted(Net):
    def forward(self, x, y):
        return {**super().forward(x, y), "loss_weight": (y > 0).sum() + 1}


def mixture_of(*datasets):
    sources = {str(at): {"weight": at + 1, "dataset": dataset} for at, dataset in enumerate(datasets)}
    return build_dataset({"type": "Mixture", "sources": sources, "size": len(datasets[0])})


def data_arguments(kind, size, workers):
    points = Points(size, augment=True)
    loader = {"num_workers": workers}
    return {
        "map": lambda: {"train_dataset": points},
        "own generator": lambda: {"train_dataset": OwnGenerator(size)},
        "sampler": lambda: {"train_dataset": points, "samplers": WeightedRandomSampler(range(1, size + 1), size)},
        "loader": lambda: {"train_dataset": DataLoader(points, batch_size=5, shuffle=True, **loader)},
        "batch sampler": lambda: {
            "train_dataset": points,
            "samplers": BatchSampler(RandomSampler(points, generator=torch.Generator()), 3, drop_last=False),
        },
        "stream": lambda: {"train_dataset": Stream(size)},
        "seeking stream": lambda: {"train_dataset": SeekingStream(size)},
        "stream loader": lambda: {"train_dataset": DataLoader(SeekingStream(size), batch_size=3, **loader)},
        "mixture": lambda: {"train_dataset": mixture_of(points, OwnGenerator(5))},
        "batches": lambda: {"train_dataset": Batches(size)},
    }[kind]()


KINDS = ["map", "own generator", "sampler", "loader", "batch sampler"]
KINDS += ["stream", "seeking stream", "stream loader", "batches", "mixture"]
SCHEDULERS = [
    None,
    {"type": "StepLR", "step_size": 2, "gamma": 0.7},
    {"type": "CosineAnnealingLR", "T_max": 20},
    {"type": "OneCycleLR", "max_lr": 0.02, "total_steps": 100},
    {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.2},
]


def vary(dice, train, options):
    """Make the job one that counts updates, groups its parameters or has a less usual optimizer, perhaps all."""
    pick, chance = dice.choice, lambda share: dice.random() < share
    window = train["optimizer"]["options"]
    if chance(0.5):
        train |= {"max_updates": dice.randint(4, 12), "max_epochs": pick([None, 3]), "max_iters": None}
        train["checkpoint"]["period"] |= {"save_strategy": pick([None, "by_update"])}
        if chance(0.6):
            shape = pick(["cosine", "linear", "sqrt"])
            train["lr_scheduler"] = {
                "type": "WarmupStableDecay",
                "warmup": 0.3,
                "decay": pick([None, 0.4]),
                "shape": shape,
            }
    if chance(0.3):
        train["logging"]["log_strategy"] = pick(["by_update", "by_epoch"])
        options["evaluation.period"] = {"eval_strategy": "by_update", "interval": dice.randint(1, 4)}
    for hook in train["hooks"]:
        hook |= {"decay_warmup": True} if hook["type"] == "EMAHook" and chance(0.5) else {}
    kind = pick(["as it is", "joint", "schedule-free", "LBFGS", "SAM"])
    if kind != "LBFGS" and chance(0.5):
        train["param_groups"] = [{"max_ndim": 1, "weight_decay": 0}, {"match": "body.*", "lr_scale": 0.5}]
    if kind in ("LBFGS", "SAM") and train["precision"] == "fp16":
        train["precision"] = "fp32"
    if kind == "joint":
        rest = {"optimizer": train["optimizer"], "lr_scheduler": train.pop("lr_scheduler", None)}
        muon = {"min_ndim": 2, "optimizer": {"type": "Muon", "lr": 0.02, "options": window}}
        train |= {"optimizer": None, "optimizers": {"muon": muon, "rest": rest}}
    elif kind != "as it is":
        train["optimizer"] = {**UNUSUAL[kind], "options": {**window, "closure": kind == "SAM"}}
        if kind != "SAM" and train.get("lr_scheduler", {}).get("type") == "OneCycleLR":
            train["lr_scheduler"] = {**train["lr_scheduler"], "cycle_momentum": False}


UNUSUAL = {
    "schedule-free": {"type": "schedulefree.AdamWScheduleFree", "lr": 0.02},
    "LBFGS": {"type": "LBFGS", "lr": 0.02, "max_iter": 2, "history_size": 3},
    "SAM": {"type": "pytorch_optimizer.SAM", "base_optimizer": "SGD", "lr": 0.05, "momentum": 0.9},
}


def add_healing_and_savings(dice, train):
    """Make the job one that skips iterations, heals, computes a layer twice or casts its weights, perhaps all."""
    if dice.random() < 0.25:
        first = dice.randint(1, 8)
        train["skip_iters"] = [[first, first + dice.randint(0, 2)]]
    if dice.random() < 0.25:
        spikes = [spoil(dice.randint(2, 9))] if dice.random() < 0.6 else []
        train["hooks"] += [*spikes, {"type": "RollbackHook", "back": dice.randint(2, 6)}]
    if dice.random() < 0.25:
        train["activation_checkpointing"] = ["Sequential"]  # The body, with its batch norm and dropout.
    if train["precision"] != "fp32" and dice.random() < 0.5:
        train["parallel"] = {"param_dtype": train["precision"]}


def draw_job(dice):
    """A function that builds the drawn trainer in a folder."""
    pick, chance = dice.choice, lambda share: dice.random() < share
    kind, size, workers = pick(KINDS), dice.randint(9, 30), pick([0, 0, 0, 1, 2])
    factor, meddles, is_weighted = pick([1, 1, 2, 3]), chance(0.5), chance(0.3)
    strategies = ["by_epoch", "by_step"]
    checkpoint = {
        "async_save": pick([True, True, False, "overlap"]),
        "period": {
            "save_strategy": (strategy := pick(strategies)),
            "interval": 1 if strategy == "by_epoch" else dice.randint(1, 5),
            "max_checkpoint_num": pick([-1, 1, 2]),
            "keep_every": pick([None, 3]),
            "filename": pick([None, None, "run-{epoch:02d}"]),
            "trainable_only": chance(0.2),
        },
    }
    if chance(0.6):
        checkpoint["best"] = {
            "metric_key": pick(["val_loss", "accuracy", "train_loss"]),
            "max_checkpoint_num": pick([1, 2, -1]),
            "interval": pick([1, 1, 2]),
            "save_trainer_state": chance(0.6),
            "restore_best": chance(0.2),
        }
        # A run that ends before `train_loss` has been checked has no best, and restoring that is an error.
        checkpoint["best"]["restore_best"] &= checkpoint["best"]["metric_key"] != "train_loss"
    hooks = [{"type": "EMAHook", "decay": 0.8}] if chance(0.3) else []
    hooks += [{"type": "EarlyStopHook", "patience": 3, "min_delta": 0.03}] if chance(0.25) else []
    hooks += [{"type": "NonFiniteHook", "action": "skip"}] if chance(0.15) else []
    if factor == 1 and chance(0.3):
        hooks.append({"type": "GradientAccumulationHook", "scheduling": {2: 3}})
    clip = {"max_norm": 0.5} if chance(0.5) else None
    train = {
        "resume": True,
        "max_epochs": 3,
        "max_iters": dice.randint(8, 16) if chance(0.2) else None,
        "train_iters_per_epoch": dice.randint(2, 4) if chance(0.2) else None,
        "precision": pick(["fp32", "fp32", "bf16", "fp16"]),
        "dataloader": {
            "batch_size_per_gpu": dice.randint(2, 4),
            "workers_per_gpu": workers,
            "persistent_workers": bool(workers) and chance(0.5),
            "drop_last": chance(0.2),
        },
        "optimizer": {
            **pick([{"type": "AdamW", "lr": 0.01}, {"type": "SGD", "lr": 0.05, "momentum": 0.9}]),
            "options": {"cumulative_iters": factor, "grad_clip": clip},
        },
        "checkpoint": checkpoint,
        "logging": {"interval": dice.randint(1, 4)},
        "hooks": hooks,
    }
    if scheduler := pick(SCHEDULERS):
        warmup = {"type": pick(["LinearWarmup", "ExponentialWarmup"]), "warmup_iters": 2} if chance(0.5) else None
        options = {"lr_strategy": pick([*strategies, "by_update"]), "warmup": warmup}
        train["lr_scheduler"] = {**scheduler, "options": options}
    evaluation = {"eval_strategy": "by_step", "interval": dice.randint(2, 5)} if chance(0.5) else {}
    options = {"evaluation.period": evaluation, "model": {"type": Weighted if is_weighted else Net}}
    if chance(0.5):
        vary(dice, train, options)
    add_healing_and_savings(dice, train)
    print(kind, size, workers, meddles, train, options)  # pytest shows it if the draw fails.

    def build(folder, *extra):
        own = [Meddler()] if meddles else []
        return make(folder, *own, *extra, options=options, arguments=data_arguments(kind, size, workers), **train)

    return build


def furthest(folder):
    manifests = [manifest(folder / name) for name in saved(folder)]
    return max((each["iter"] for each in manifests if each["resumable"]), default=0)


@pytest.mark.long_but_first
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_run_that_is_stopped_and_resumed_ends_as_the_unbroken_one(draw, tmp_path):
    dice = random.Random(draw)
    build = draw_job(dice)
    unbroken = build(tmp_path / "unbroken")
    expected = unbroken.train()

    folder, goes_on_at = tmp_path / "stopped", 0
    for at in sorted(dice.sample(range(1, unbroken.iter + 1), min(dice.randint(1, 3), unbroken.iter))):
        how = dice.choice(["crash", "SIGTERM", "SIGINT", "evaluation"])
        probe = Probe() if how == "evaluation" else stop_once(at, how)
        trainer = build(folder, probe, SignalInEvaluation(at if how == "evaluation" else None))
        with contextlib.suppress(Crash, SystemExit, KeyboardInterrupt):
            trainer.train()
        assert probe.started_at == goes_on_at
        goes_on_at = furthest(folder)
        if how != "crash":
            assert goes_on_at == trainer.iter, "a signal must lose no iteration"

    resumed = build(folder, probe := Probe())
    result = resumed.train()
    assert probe.started_at == goes_on_at
    if not incidents(folder):  # Healing repeats iterations.
        assert probe.iterations == list(range(goes_on_at, unbroken.iter))
    assert_same_ending((resumed, result), (unbroken, expected))


def assert_same_ending(actual, expected):
    """Each is a trainer and its result."""
    (ours, result), (theirs, other) = actual, expected
    assert_same(state_of(ours), state_of(theirs))
    assert saved(ours.work_dir) == saved(theirs.work_dir)
    assert_same(contents(ours.work_dir), contents(theirs.work_dir))
    for field in ("metrics", "best_score", "stop_reason", "skipped_iters"):
        assert getattr(result, field) == getattr(other, field), field


class Detour(Hook):
    """Calls `leave` at each of `turns`, a stage and an iteration. The run differs after each, so nothing repeats."""

    PRIORITY = Priority.LOWEST
    _should_save = False

    def __init__(self, turns, leave):
        self.turns, self.leave, self.taken = turns, leave, []
        self.is_leaving = False

    def visit(self, trainer, stage):
        if self.is_leaving or trainer.replaying or len(self.taken) == len(self.turns):
            return
        its_stage, its_iteration = self.turns[len(self.taken)]
        is_last_chance = trainer.is_finished or (stage == "after_train_iter" and self.is_last_iter(trainer))
        if (stage == its_stage and trainer.iter >= its_iteration) or (is_last_chance and not self.taken):
            trainer._engine_core.checkpointer.wait()
            if targets := [name for name in saved(trainer.work_dir) if is_behind(trainer, name)]:
                self.is_leaving = True
                self.leave(self, trainer, targets)

    def before_train_epoch(self, trainer):
        self.visit(trainer, "before_train_epoch")

    def after_train_iter(self, trainer):
        if not trainer.iter:
            trainer.request_checkpoint("first")
        self.visit(trainer, "after_train_iter")

    def after_val(self, trainer):
        self.visit(trainer, "after_val")

    def after_train_epoch(self, trainer):
        self.visit(trainer, "after_train_epoch")

    def after_optimizer_step(self, trainer):
        trainer.model.head.bias.data.add_(torch.tensor([0.01, 0, -0.01], device=trainer.device) * len(self.taken))

    def before_run(self, trainer):
        self.is_leaving = False

    # Not `load_state_dict`, which is called for a dropped window too.
    _engine_after_rollback = before_run


def is_behind(trainer, name):
    found = manifest(Path(trainer.work_dir, name))
    return found["resumable"] and found["iter"] <= trainer.iter


STAGES = ["after_train_iter", "after_train_iter", "before_train_epoch", "after_val", "after_train_epoch"]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_run_that_goes_back_ends_as_a_new_trainer_that_resumes_from_there(draw, tmp_path):
    dice = random.Random(f"rollback {draw}")
    build = draw_job(dice)
    turns = [(dice.choice(STAGES), dice.randint(1, 12)) for _ in range(dice.randint(1, 3))]
    dies_after = dice.choice([None, 1, 2])

    def request(detour, trainer, targets):
        # A dropped window asks again, and its first request stands. So the choice must be the same.
        detour.taken.append(target := random.Random(f"{draw} {len(detour.taken)}").choice(targets))
        landings.append(manifest(Path(trainer.work_dir, target))["iter"])
        if dice.random() < 0.3:
            LoadCheckpointHook.load_checkpoint(Path(trainer.work_dir, target), trainer)
        else:
            trainer.request_rollback(target)

    class Landed(Hook):
        """Notes the first iteration after each rollback. A crash there must find the rollback durable."""

        def before_train_iter(self, trainer):
            if not detour.is_leaving and len(went_on_at) < len(landings):
                went_on_at.extend([None] * (len(landings) - len(went_on_at) - 1) + [trainer.iter])
                if len(landings) == dies_after:
                    raise Crash

    landings, went_on_at, detour = [], [], Detour(turns, request)
    trainer = build(tmp_path / "back", detour, Landed())
    try:
        result = trainer.train()
    except Crash:
        trainer = build(tmp_path / "back", detour, Landed(), probe := Probe())
        result = trainer.train()
        assert probe.started_at == went_on_at[dies_after - 1]
    assert all(at in (None, landing) for at, landing in zip(went_on_at, landings, strict=False))

    def crash(other, trainer, targets):
        if len(other.taken) < len(detour.taken):
            other.taken.append(detour.taken[len(other.taken)])
            raise Crash

    other, start = Detour(turns, crash), None
    while True:
        with contextlib.suppress(Crash):
            restarted = build(tmp_path / "restarted", other)
            expected = restarted.train(start, resume=False)
            break
        start = tmp_path / "restarted" / other.taken[-1]
    assert other.taken == detour.taken != []
    assert_same_ending((trainer, result), (restarted, expected))
