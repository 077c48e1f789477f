"""This engine against another checkout of it, side by side in one process."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

from . import saving, step
from .setting import Row, Setting
from .timing import paired, ratios
from .workloads import State, Tower

_NAME, _OURS = "other_engine", "this version"


def _load(checkout: Path) -> ModuleType:
    """The package under another name, which its relative imports allow."""
    spec = importlib.util.spec_from_file_location(_NAME, checkout / "engine" / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def measure(setting: Setting) -> Iterator[Row]:
    assert setting.other_version is not None
    other, sizes = _load(setting.other_version), setting.sizes
    baseline = "A step with default hooks: the other version"
    yield from ratios(
        step.compare(setting, {baseline: partial(step.ours, version=other), _OURS: step.ours}), baseline, {_OURS: 1}
    )
    # A large state's pause is its copy, and a small one's is all the rest.
    small = State.of(Tower(sizes.layers, 8), setting.device)
    for state, passes, count in (
        (small, sizes.passes, sizes.step_rounds),
        (saving.large_state(setting), 1, sizes.rounds),
    ):
        baseline = f"Pause of a save, {state.nbytes / 1e6:.1f} MB: the other version"
        rounds = [
            paired(
                {baseline: saving.pauses(setting, state, version=other), _OURS: saving.pauses(setting, state)},
                count,
                collects=False,
            )
            for _ in range(passes)
        ]
        yield from ratios(rounds, baseline, {_OURS: 1})
