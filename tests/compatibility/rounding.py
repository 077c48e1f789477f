"""Tells whether this processor rounds as the one that made the recorded runs did. Only then can bits be compared."""

import functools
import hashlib

import torch
from recorded_jobs import X
from torch import nn

RECORDING_PROCESSOR = "95269d0bbc1c3ac2"  # An AMD EPYC with AVX2, and torch 2.13.


@functools.cache
def fingerprint():
    """A digest of plain PyTorch loops with the kernels and shapes of the recorded jobs, and nothing of the engine."""
    numbers = []
    for kind, options in [(torch.optim.AdamW, {"lr": 0.05}), (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9})]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        optimizer = kind(model.parameters(), **options)
        for x in X.split(2) * 4:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
            loss.backward()
            optimizer.step()
            numbers += [loss.item(), *(each.tolist() for each in model.parameters())]
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]


def tolerance():
    """How far a number may be from its record: not at all where the rounding is the same."""
    return 0 if fingerprint() == RECORDING_PROCESSOR else 1e-5
