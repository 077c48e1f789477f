"""Plain PyTorch loops over the job of `jobs.py`, which the trainer's results are held against."""

import copy

import pytest
import torch
from jobs import DEVICE, Crash, Net, Points, Probe, assert_same, config, contents, state_of

from engine import EpochBasedTrainer, set_seed

BATCH, SIZE = 4, 40


def fresh(kind=Net, **arguments):
    """A model, with the random streams as they are after it is built."""
    set_seed(0)
    return kind(**arguments).to(DEVICE)


def windows(epochs, factor=1):
    """The batches of each update, in the order of an unshuffled run."""
    data = Points(SIZE)
    batches = list(zip(data.x.to(DEVICE).split(BATCH), data.y.to(DEVICE).split(BATCH), strict=True))
    return [batches[at : at + factor] for _ in range(epochs) for at in range(0, len(batches), factor)]


def backward(model, window):
    losses = [model(*batch)["loss"] / len(window) for batch in window]
    for loss in losses:
        loss.backward()
    return sum(loss.detach() for loss in losses)


def job(work_dir, *hooks, model=None, kind=EpochBasedTrainer, options=None, **train):
    """The trainer for those batches. Its model starts as `fresh()` does, and so does its dropout."""
    cfg = config(work_dir, **{"dataloader": {"batch_size_per_gpu": BATCH, "shuffle": False}, **train})
    cfg["dataset"]["train"]["augment"], cfg["seed"] = False, 0
    cfg["model"] = model or cfg["model"]
    if "optimizers" in train:
        del cfg["train"]["optimizer"]
    if "max_updates" in train and "max_epochs" not in train:
        del cfg["train"]["max_epochs"]
    return kind(cfg=cfg, cfg_options=copy.deepcopy(options), callbacks=hooks, device=DEVICE)


def assert_bits_and_resume(folder, model, build, stops=((13, "SIGTERM"), (24, "crash"))):
    """`build(folder, *hooks)` trains to the weights of `model`, unbroken and stopped. Returns the unbroken trainer."""
    (unbroken := build(folder / "unbroken")).train()
    assert_same(unbroken.model.state_dict(), model.state_dict())
    for at, how in stops:
        with pytest.raises((SystemExit, Crash)):
            build(folder / "stopped", Probe(at, how)).train(resume=True)
    (resumed := build(folder / "stopped", probe := Probe())).train(resume=True)
    assert 0 < probe.started_at < unbroken.iter
    assert_same(state_of(resumed), state_of(unbroken))
    assert_same(contents(folder / "stopped"), contents(folder / "unbroken"))
    return unbroken


def clip(model, max_norm):
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
