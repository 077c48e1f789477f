"""Jobs with a global batch, and all that must be the same of them on any number of ranks."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from jobs import DEVICE, Points, Probe, manifest, rows, saved
from torch import nn
from torch.utils.data import Sampler

from engine import EpochBasedTrainer, Hook, Priority
from engine.checkpoint.format.encoding import decode
from engine.checkpoint.format.shards import whole
from engine.checkpoint.tools.contents import open_checkpoint
from engine.storage.checksum import raw_bytes
from engine.trees import dotted, leaves

WIDTH = 13  # No number of ranks divides it, and no vector's length.


class Layer(nn.Module):
    """Uses `memory` twice, as a decoder does, so the order in which autograd adds its gradient matters."""

    def __init__(self, dropout, norm):
        super().__init__()
        self.mix, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.rare = nn.Parameter(torch.ones(2, WIDTH))

    def forward(self, hidden, memory, is_rare):
        mixed = self.mix(hidden) * self.key(memory).sigmoid() + self.value(memory)
        mixed = self.norm(torch.cat([mixed, -mixed]))[: len(mixed)]  # Batch norm refuses a batch of one.
        return hidden + self.dropout((mixed * self.rare.mean(0) if is_rare else mixed).tanh())


class Decoder(nn.Module):
    """Has tied weights, parameters that few micro-batches use, one that none does, and a cache that grows."""

    def __init__(self, dropout=0.2, norm=True, weighted=False, noisy=False, checkpoints=None, repeats=False):
        super().__init__()
        self.stem, self.encoder = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Layer(dropout, norm) for _ in range(3))
        self.last, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
        self.last.weight = self.encoder.weight
        self.unused = nn.Parameter(torch.ones(3))
        self.weighted, self.noisy, self.checkpoints, self.repeats = weighted, noisy, checkpoints, repeats
        self.register_buffer("steps", torch.arange(1.0), persistent=False)
        self.known = 1

    def forward(self, x, y):
        if self.training and (needed := int(3 * x.nan_to_num().abs().max())) > self.known:
            self.steps, self.known = torch.arange(float(needed), device=x.device), needed
        assert len(self.steps) == self.known
        if self.noisy:  # In eval mode too.
            x = x + 0.01 * (torch.randn_like(x) + random.random() + np.random.rand())
        hidden, is_rare = self.stem(x), bool(x[0, 0] > 1)
        memory = self.encoder(hidden)
        for layer in [*self.layers, *self.layers[: self.repeats]]:
            if self.checkpoints is None or not self.training:
                hidden = layer(hidden, memory, is_rare)
            else:
                from torch.utils.checkpoint import checkpoint

                hidden = checkpoint(layer, hidden, memory, is_rare, use_reentrant=self.checkpoints == "reentrant")
        logits = self.head(self.last(hidden)).float()
        outputs = {"logits": logits, "log_vars": {"size": logits.abs().mean()}}
        if not self.weighted:
            return {"loss": nn.functional.cross_entropy(logits, y), **outputs}
        total, count = nn.functional.cross_entropy(logits, y, ignore_index=0, reduction="sum"), (y != 0).sum()
        return {"loss": total / count, "loss_weight": count, **outputs}


class Backwards(Sampler):
    """Draws from the global RNG, and leaves some samples out."""

    def __init__(self, data_source):
        self.size = len(data_source) - 3

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(torch.randperm(self.size).flip(0).tolist())


class Ragged(Backwards):
    """A batch sampler whose batches differ in size."""

    def __len__(self):
        return len(range(0, self.size, 3))

    def __iter__(self):
        order = list(super().__iter__())
        return (order[first : first + 1 + first % 2 * 2] for first in range(0, self.size, 3))


class Shake(Hook):
    """Draws numbers in each stage. Rank 0 draws more, as it does when it logs a sample."""

    def __init__(self):
        self.total = 0.0

    def before_train_iter(self, trainer):
        self.total += random.random() + torch.rand(()).item()
        if trainer.world.is_main:
            torch.rand(3)

    def before_micro_batch(self, trainer):
        x, y = trainer.data_batch
        trainer.data_batch = [x + 0.01 * torch.randn_like(x), y]

    def after_micro_batch(self, trainer):
        trainer.log_buffer.update({"top": trainer.train_outputs["logits"].max()}, len(trainer.data_batch[0]))

    def after_train_iter(self, trainer):
        self.total += np.random.rand() + trainer.train_outputs["loss"].nan_to_num().item()
        if trainer.iter == 4 and trainer.world.is_main:
            trainer.request_checkpoint("asked")
            trainer.request_evaluation()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Rivals(EpochBasedTrainer):
    """Updates one optimizer by one loss, and the other by that and by one of its own."""

    def train_step(self, model, inputs):
        outputs = model(*inputs)
        self.update(outputs["loss"], "layers", weight=outputs.get("loss_weight"))
        self.update(outputs["loss"] + outputs["log_vars"]["size"], "rest")
        return outputs


class Count(Hook):
    """Notes what this rank has trained on."""

    PRIORITY = Priority.HIGHEST
    _should_save = False

    def __init__(self):
        self.micro_batches, self.samples = [], []

    def before_micro_batch(self, trainer):
        self.micro_batches.append(trainer.iter)
        self.samples += trainer.data_batch[0][:, 0].tolist()


def config(work_dir):
    """53 samples are 4 global batches of 4 micro-batches, and a short one of 2."""
    return {
        "model": {"type": "global_jobs.Decoder"},
        "dataset": {
            "train": {"type": "jobs.Points", "size": 53, "augment": True},
            "val": {"type": "jobs.Points", "size": 14, "seed": 1},
        },
        "train": {
            "work_dir": str(work_dir),
            "max_epochs": 3,
            "deterministic": DEVICE != "cpu",
            "dataloader": {"batch_size_per_gpu": 3, "global_batch_size": 12, "buffers": "first"},
            "optimizer": {"type": "AdamW", "lr": 0.01},
            "parallel": {"timeout": 60},
            "logging": {"interval": 2},
            "checkpoint": {"period": {"save_strategy": "by_step", "interval": 2}},
        },
        "evaluation": {"metrics": ["accuracy", "perplexity"]},
    }


def make(work_dir, *hooks, options=None, kind=EpochBasedTrainer, **arguments):
    return kind(cfg=config(work_dir), cfg_options=options, callbacks=hooks, **{"device": DEVICE, **arguments})


def life(work_dir, options, stop_at=None, how="stop", kind=EpochBasedTrainer):
    """Goes on with the run in `work_dir`. Each rank leaves a file with where it began and what it trained."""
    probe, count = Probe(None if how == "SIGKILL" else stop_at, how), Count()

    def report():
        found = {"started_at": probe.started_at, "micro_batches": count.micro_batches, "samples": count.samples}
        torch.save(found, f"{work_dir}.{os.environ.get('RANK', 0)}.pt")
        return found

    class Kill(Hook):
        def before_optimizer_step(self, trainer):
            if how == "SIGKILL" and trainer.iter + 1 == stop_at:
                report()
                trainer.world.gather(None)
                os.kill(os.getpid(), signal.SIGKILL)

    try:
        make(work_dir, probe, count, Kill(), options=options, kind=kind).train(resume=True)
    except SystemExit:
        assert how == "SIGTERM"
    return report()


def _bits(value):
    value = whole(value)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, raw_bytes(value.to_dense()).tobytes()
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


def bits_of(checkpoint):
    """All that it holds, but for the config, and for where it differs if the run was stopped there."""
    snapshot = open_checkpoint(str(checkpoint), None).snapshot
    state = decode({key: value for key, value in snapshot.trainer_state.items() if key != "forms"})
    state["run"] = {key: state["run"][key] for key in ("metrics", "modes", "in_epoch")}
    state["ranks"] = [{key: value for key, value in own.items() if key != "forms"} for own in state["ranks"]]
    return {dotted(path): _bits(leaf) for path, leaf in leaves({"model": dict(snapshot.model), **state})}


def assert_same_run(actual, expected, extra=()):
    """`extra` names the checkpoints that a stop may have added."""
    assert repr(rows(actual)) == repr(rows(expected))
    assert set(saved(expected)) <= set(saved(actual)) <= {*saved(expected), *extra}
    for name in saved(expected):
        ours, theirs = bits_of(Path(actual, name)), bits_of(Path(expected, name))
        differing = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
        assert not differing, f"{name}: {differing[:5]}"
        assert manifest(Path(actual, name))["metrics"] == manifest(Path(expected, name))["metrics"]


def mixture():
    sources = {"a": (0.7, 20), "b": (0.3, 31)}
    return {
        "type": "Mixture",
        "sources": {
            name: {"weight": weight, "dataset": {"type": Points, "size": size, "augment": True}}
            for name, (weight, size) in sources.items()
        },
    }


def _loader(**settings):
    return {f"train.dataloader.{key}": value for key, value in settings.items()}


def _clipped(**clip):
    return {"train.optimizer.options": {"grad_clip": clip}}


_TWO = {
    "train.optimizer": None,
    "train.optimizers": {
        "layers": {
            "optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.9, "options": {"grad_clip": {"max_norm": 0.2}}}
        },
        "rest": {"optimizer": {"type": "AdamW", "lr": 0.01}},
    },
}
SPOILT = 5  # The iteration in which the choice `healing` has NaN in its batch.
# A job takes one choice from each row at most.
CHOICES = [
    {
        "workers": _loader(workers_per_gpu=1),
        "sampler": _loader(sampler="global_jobs.Backwards"),
        "batch_sampler": _loader(sampler="global_jobs.Ragged"),
        "drop_last": _loader(drop_last=True),
        "mixture": {"dataset.train": mixture()},
        "stream": {"dataset.train": {"type": "jobs.Stream", "size": 53}},
        "stream_in_workers": {"dataset.train": {"type": "jobs.Stream", "size": 53}, **_loader(workers_per_gpu=2)},
        "seeking_stream": {"dataset.train": {"type": "jobs.SeekingStream", "size": 53}},
    },
    {"seven": _loader(batch_size_per_gpu=2, global_batch_size=14)},
    {"loss_weight": {"model.weighted": True}},
    {"noise": {"model.noisy": True}},
    {
        "checkpointing": {"model.checkpoints": "plain"},
        "repeated_layer": {"model.repeats": True},
        # In an earlier torch, FSDP itself fails on such a layer that runs twice.
        "reentrant": {"model.checkpoints": "reentrant", "model.repeats": torch.__version__ >= "2.12"},
        "activation_checkpointing": {"train.activation_checkpointing": True},
    },
    {
        "norm": _clipped(max_norm=0.3),
        "norm_1": _clipped(max_norm=2.0, norm_type=1),
        "norm_inf": _clipped(max_norm=0.05, norm_type="inf"),
        "value": _clipped(clip_value=0.02),
        "two_optimizers": _TWO,
        "own_step": _TWO,
    },
    {
        "bf16": {"train.precision": "bf16"},
        "fp16": {"train.precision": "fp16"},
        "bf16_weights": {"train.parallel.param_dtype": "bf16"},
        "fp16_weights": {"train.parallel.param_dtype": "fp16"},
    },
    {
        "ema": {"train.hooks": [{"type": "EMAHook", "decay": 0.8}]},
        "hook": {"train.hooks": ["global_jobs.Shake"]},
        "healing": {"train.hooks": [{"type": "faults.Spoil", "at": [SPOILT]}, {"type": "RollbackHook", "back": 4}]},
    },
    {
        "best": {"train.checkpoint.best": {"metric_key": "val_loss"}},
        "overlap": {"train.checkpoint.async_save": "overlap"},
    },
    {"skip_iters": {"train.skip_iters": [[2, 3]]}},
]
FEATURES = {name: options for row in CHOICES for name, options in row.items()}


def job_with(names):
    """Its options, and its trainer's class."""
    options = {key: value for name in names for key, value in FEATURES[name].items()}
    return options, Rivals if "own_step" in names else EpochBasedTrainer
