"""The schedulers of torch, transformers and timm under each kind of limit, against a plain loop and through a stop."""

import importlib
import inspect
import sys
import types
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from jobs import Net, Probe, make, rows
from sweeping import CannotBuild, sweep
from torch.optim import lr_scheduler

from engine import ConfigError, set_seed

EPOCHS, UPDATES = 3, 15  # An epoch has 10 batches, in windows of 2.
LIMITS = {"max_epochs": EPOCHS, "max_iters": 2 * UPDATES, "max_updates": UPDATES}
STRATEGIES = {"unnamed": None, "by_epoch": "by_epoch", "by_update": "by_update"}
# Values for the arguments of any scheduler, by their names. One with another that has no default can't be built.
ARGUMENTS = {
    **dict.fromkeys(("step_size", "T_0", "step_size_up", "decay_t", "num_warmup_steps", "num_decay_steps"), 2),
    **dict.fromkeys(("total_steps", "num_training_steps", "t_initial", "total_iters"), UPDATES),
    "T_max": 3,
    "gamma": 0.5,
    "decay_rate": 0.5,
    "milestones": [2],
    "max_lr": 0.1,
    "base_lr": 0.01,
    "lr_lambda": lambda step: 0.9 ** (step % 4),
    "swa_lr": 0.01,
    "min_lr_rate": 0.1,
    "patience": 0,
}
# The manual's rule, for a run with max_epochs. None is a refusal.
OWN_UNITS = {"OneCycleLR": "by_update", "CyclicLR": "by_update"}
BY_EPOCH = ("StepLR", "MultiStepLR", "ExponentialLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts")


def timms_schedulers():
    """The rest of timm needs torchvision, so its package is stood in for. `make sweeps` installs it."""
    if not (folder := Path(sys.prefix, "timm", "timm")).exists():
        pytest.skip("needs timm's schedulers: make sweeps")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "timm", package := types.ModuleType("timm"))
        package.__path__ = [str(folder)]
        return importlib.import_module("timm.scheduler")


@cache
def catalogue(library):
    if library == "torch":
        names = [name for name in lr_scheduler.__all__ if name != "LRScheduler"]
        return {name: getattr(lr_scheduler, name) for name in names} | {"SWALR": torch.optim.swa_utils.SWALR}
    if library == "transformers":
        functions = pytest.importorskip("transformers.optimization").TYPE_TO_SCHEDULER_FUNCTION
        return {kind.value: function for kind, function in functions.items()}
    classes = {name: kind for name, kind in vars(timms_schedulers()).items() if inspect.isclass(kind)}
    by_updates = {f"{name} by updates": partial(kind, t_in_epochs=False) for name, kind in classes.items()}
    return classes | {name: kind for name, kind in by_updates.items() if "t_in_epochs" in takes(kind.func)}


def takes(factory):
    return inspect.signature(factory).parameters


def build(factory, optimizer):
    arguments = {name: value for name, value in ARGUMENTS.items() if name in takes(factory)}
    if "schedulers" in takes(factory):
        arguments["schedulers"] = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    if "MultiStepLRScheduler" in repr(factory):
        arguments["decay_t"] = [2]
    return factory(optimizer=optimizer, **arguments)


def parts(factory):
    set_seed(0)
    optimizer = torch.optim.SGD((model := Net()).parameters(), lr=0.1, momentum=0.9)
    try:
        return model, optimizer, build(factory, optimizer)
    except TypeError as error:
        raise CannotBuild(error) from None


def by_hand(factory, unit, losses):
    """The rate of each update. A plateau scheduler gets the run's own `losses`, by the update that they follow."""
    _, optimizer, scheduler = parts(factory)
    rates = []
    for update in range(1, UPDATES + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        epoch, inside = divmod(update, UPDATES // EPOCHS)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            for loss in losses.get(update, ()):
                scheduler.step(loss)
        elif hasattr(scheduler, "step_update"):  # As timm's own loop does.
            scheduler.step_update(update)
            for done in [epoch] * (not inside):
                scheduler.step(done)
        elif unit == "by_update" or not inside:
            scheduler.step()
    return rates


def check(member, folder):
    library, name, limit, strategy = member
    factory = catalogue(library)[name]
    unit = STRATEGIES[strategy] or OWN_UNITS.get(name)
    unit = unit or ("by_update" if limit != "max_epochs" else "by_epoch" if name in BY_EPOCH else None)
    try:
        for stop in (7, None):
            model, optimizer, scheduler = parts(factory)
            hooks = [{"type": "LrSchedulerHook", "lr_strategy": STRATEGIES[strategy]}]
            hooks += [{"type": "OptimizerHook", "cumulative_iters": 2}]
            train = {"max_epochs": None, limit: LIMITS[limit], "hooks": hooks, "resume": True}
            train["logging"] = {"interval": 1, "log_strategy": "by_update"}
            arguments = {"model": model, "optimizers": (optimizer, scheduler)}
            make(folder, Probe(stop, "stop"), arguments=arguments, **train).train()
    except ConfigError as error:
        assert not rows(folder)
        if "lr_strategy" in str(error):
            return "were refused, with the unit to name"
        raise
    has_own_unit = hasattr(scheduler, "step_update") or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    assert unit or has_own_unit, "Its unit was guessed."
    losses = {row["iter"] // 2: [row["val_loss"]] for row in rows(folder) if row["mode"] == "val"}
    assert [row["lr"] for row in rows(folder) if row["mode"] == "train"] == by_hand(factory, unit, losses)
    return None


@pytest.mark.long
@pytest.mark.parametrize("library", ["torch", "transformers", "timm"])
def test_a_scheduler_gives_the_rates_of_a_plain_loop_or_is_refused(request, library):
    members = [(library, name, limit, each) for name in catalogue(library) for limit in LIMITS for each in STRATEGIES]
    sweep(request, f"Schedulers of {library}", members, check, sample=10)
