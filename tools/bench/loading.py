"""A load into the live tensors of a model and its optimizer, with the files in the page cache."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial

import torch

from . import formats
from .setting import Row, Setting
from .timing import paired, ratios, timed
from .workloads import State, Tower


def measure(setting: Setting) -> Iterator[Row]:
    baseline, ours = "A load: torch.load and load_state_dict", "engine, verified"
    kinds: dict[str, type[formats.Format]] = {
        baseline: formats.TorchSave,
        ours: formats.Ours,
        "engine, verified, into a new optimizer": formats.OursIntoNewOptimizer,
    }
    if setting.others:
        kinds |= {"torch.load with mmap": formats.TorchMapped, "safetensors": formats.Safetensors, "DCP": formats.Dcp}
    state = State.of(Tower(setting.sizes.layers, setting.sizes.width), setting.device)
    expected = copy.deepcopy(state.tensors())
    loaders = formats.build(kinds, state, setting.folder)
    for loader in loaders.values():
        loader.save()
        loader.wait()
        loader.close()

    def load(name: str) -> float:
        for tensor in state.tensors().values():
            tensor.zero_()
        seconds = timed(loaders[name].load)
        loaded = state.tensors()
        if not all(torch.equal(loaded[key], tensor) for key, tensor in expected.items()):
            raise RuntimeError(f"{name} did not restore the state.")
        return seconds

    contenders = {name: partial(load, name) for name in loaders}
    return ratios([paired(contenders, setting.sizes.few_rounds)], baseline, {ours: 0.8})
