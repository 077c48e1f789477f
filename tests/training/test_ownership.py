"""The core's parts own their state, and the trainer is only a view of it."""

import gc
import logging
from dataclasses import dataclass, field, fields
from types import FunctionType, ModuleType
from unittest import mock

import pytest
from jobs import Probe, assert_same, config, make, state_of

from engine import EpochBasedTrainer
from engine.hooks import EarlyStopHook
from engine.training.hook_runner import HookRunner
from engine.training.start import Held, History, Source, Start, StartOptions, choose_start


def test_of_all_that_a_trainer_holds_only_the_hook_runner_refers_back_to_it(tmp_path):
    trainer = make(tmp_path, hooks=["EMAHook", "EarlyStopHook"])
    trainer.train()
    holders, seen, waiting = [], set(), list(vars(trainer).values())
    while waiting:
        if id(value := waiting.pop()) in seen or isinstance(value, (type, ModuleType)):
            continue
        seen.add(id(value))
        # A function's globals would lead to everything.
        inside = value.__closure__ or () if isinstance(value, FunctionType) else gc.get_referents(value)
        if any(each is trainer for each in inside):
            holders.append(value)
        waiting += [each for each in inside if each is not trainer]
    [holder] = holders
    [runner] = [each for each in [holder, *gc.get_referrers(holder)] if isinstance(each, HookRunner)]
    assert runner.hooks == trainer.hooks


def test_the_documented_attributes_are_plain_ones(tmp_path):
    class Early(EpochBasedTrainer):
        max_epochs = 99

        def __init__(self, **arguments):
            self.iter, self._step, self._loop = -1, "mine", "mine"
            super().__init__(**arguments)

    trainer = Early(cfg=config(tmp_path), device="cpu")
    with mock.patch.object(trainer, "max_epochs", 1):
        trainer.train()
    assert (vars(trainer)["iter"], trainer.max_epochs, trainer._step, trainer._loop) == (10, 3, "mine", "mine")


def test_no_attribute_that_a_user_sets_can_hide_a_method_of_the_core(tmp_path):
    trainer = make(tmp_path)
    sharing = [each for each in vars(trainer._engine_core).values() if getattr(each, "__dict__", None) is vars(trainer)]
    assert len(sharing) == 6
    for record in sharing:
        assert {name for name in dir(type(record)) if not name.startswith("__")} <= {
            each.name for each in fields(record)
        }


def test_a_logger_of_the_users_gets_every_line(tmp_path, caplog):
    trainer = make(tmp_path, max_epochs=1)
    trainer.logger = logging.getLogger("mine")
    with caplog.at_level(logging.INFO, "mine"):
        trainer.train()
    assert {record.name for record in caplog.records} == {"mine"}
    assert all(word in caplog.text for word in ("Starting from scratch", "iter 10/10", "Saved", "Finished"))


def test_a_subclass_can_say_when_the_run_ends(tmp_path):
    class Impatient(EpochBasedTrainer):
        @property
        def stop_reason(self):
            return "enough" if self.iter >= 4 else super().stop_reason

    trainer = Impatient(cfg=config(tmp_path / "a"), device="cpu")
    assert trainer.train().stop_reason == "enough"
    (expected := make(tmp_path / "b", max_iters=4)).train()
    assert_same(state_of(trainer), state_of(expected))


def later_release():
    """EarlyStopHook as a later release might have it."""

    @dataclass
    class Later(EarlyStopHook):
        cooldown: int = 0
        ignored: list = field(default_factory=list)

    Later.__name__, Later.__module__ = EarlyStopHook.__name__, EarlyStopHook.__module__
    return Later


@pytest.mark.parametrize(("added", "goes_on"), [({}, False), ({"cooldown": 0}, False), ({"cooldown": 2}, True)])
def test_a_new_field_on_a_hook_is_a_changed_setting_only_if_it_is_not_the_default(tmp_path, caplog, added, goes_on):
    settings = {"max_epochs": 9, "resume": True}
    stopping = {"patience": 1, "min_delta": 100}
    assert make(tmp_path, EarlyStopHook(**stopping), **settings).train().stop_reason == "early_stop"
    make(tmp_path, later_release()(**stopping, **added), probe := Probe(), **settings).train()
    assert (probe.started_at, bool(probe.iterations)) == (20, goes_on)
    assert ("cooldown: 0 -> 2" in caplog.text, "(not set)" in caplog.text) == (goes_on, False)


NAMED, RESUME, USUALLY = {"checkpoint": "a"}, {"resume": True}, {"resume_by_default": True}
EMPTY, FULL, GROWN = History(), History(can_resume=True), History(can_resume=True, grew_from_checkpoint=True)


@pytest.mark.parametrize(
    ("options", "held", "history", "expected"),
    [
        ({}, Held.NEW, FULL, Start(Source.ZERO)),
        ({"load_from": "b"}, Held.NEW, EMPTY, Start(Source.LOAD_FROM)),
        ({"load_from": "b", **RESUME}, Held.NEW, EMPTY, Start(Source.LOAD_FROM, found_nothing=True)),
        ({"load_from": "b", **USUALLY}, Held.NEW, FULL, Start(Source.FURTHEST)),
        ({"resume": False, **USUALLY}, Held.NEW, FULL, Start(Source.ZERO)),
        ({"fresh": True, **USUALLY}, Held.PAUSED, FULL, Start(Source.ZERO)),
        (NAMED | RESUME, Held.NEW, FULL, Start(Source.NAMED)),
        (NAMED | RESUME, Held.NEW, GROWN, Start(Source.FURTHEST)),
        (NAMED, Held.PAUSED, GROWN, Start(Source.NAMED)),
        (USUALLY, Held.PAUSED, FULL, Start(Source.MEMORY)),
        (RESUME, Held.PAUSED, FULL, Start(Source.FURTHEST)),
        (RESUME, Held.PAUSED, EMPTY, Start(Source.MEMORY, found_nothing=True)),
        (USUALLY, Held.TORN, FULL, Start(Source.FURTHEST)),
        ({}, Held.TORN, FULL, Start(Source.MEMORY)),
    ],
)
def test_where_a_run_starts(options, held, history, expected):
    assert choose_start(StartOptions(**options), held, False, history) == expected
