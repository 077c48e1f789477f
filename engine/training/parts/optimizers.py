"""The optimizers' part of a trainer's state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

from ...checkpoint.format.encoding import decode
from ...checkpoint.state.optimizer_record import capture_optimizer
from ...checkpoint.state.optimizers import matching_groups, name_parameters, restore_optimizer
from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...errors import CheckpointError, first_few
from ...model.modules import Modules
from ...optim.optimization import Optimization
from ...optim.schedule import Schedule
from ...wrappers import named_parameters

_JOINT = "*"  # The key of the scaler that several optimizers have on one loss.


class OptimizersPart(Part):
    """Each optimizer with its scheduler, schedule and scaler, and the state of the config's loss.

    Optimizer state is stored by the names of the parameters, so a resume may group them otherwise. Settings that the
    user has changed since the checkpoint stay in force, and are reported.
    """

    def __init__(self, optimization: Optimization, modules: Modules, *, has_own_loss: bool) -> None:
        self.optimization = optimization
        self.model = modules.trained
        loss = modules.beside_model.get("loss")
        self.loss = loss if loss is not None and loss.state_dict() else None
        self.has_own_loss = has_own_loss  # Whether this rank's has seen other batches than rank 0's.

    def capture(self, state: CapturedState) -> None:
        """Store the optimizers with their schedulers and loss scalers, and the state of a loss that is a module."""
        schedules, joint = self.optimization.schedules, self.optimization.joint
        updaters = self.optimization.updaters | ({_JOINT: joint} if joint else {})
        parameters = named_parameters(self.model)
        state.shared |= {
            "optimizers": {},
            "schedulers": {
                name: each.scheduler_state() for name, each in schedules.items() if each.scheduler is not None
            },
            "schedules": {name: each.state_dict() for name, each in schedules.items()},
            "scalers": {name: each.scaler.state_dict() for name, each in updaters.items() if each.scaler is not None},
            "objects": {} if self.loss is None else {"loss": self.loss.state_dict()},
        }
        if self.loss is not None and self.has_own_loss:
            state.own["loss"] = self.loss.state_dict()
        for name, each in schedules.items():
            capture_optimizer(state, name, each.optimizer, parameters)

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        """Load what `capture` has stored, or refuse if that would undo what the user's code has just set."""
        state = saved.shared
        if "optimizers" not in state:
            return
        self.check(saved)
        names = self._saved_names(state)
        for name, key in names.items():
            remarks.changed += [line if len(names) == 1 else f"{name}.{line}" for line in self._load(name, key, saved)]
            history = saved.take(state.get("schedules", {}).get(key)) or {}
            undone = self.optimization.schedules[name].undone_at_start(history)
            if undone:
                raise CheckpointError(
                    f"Code up to before_run set {first_few(undone, 2)}: the checkpoint's optimizer is restored after "
                    "that stage. To go on with another value, change it in train.optimizer or in the optimizer that "
                    "you pass, or set it in before_train_iter."
                )
        joint = self.optimization.joint
        if joint and joint.scaler and state.get("scalers", {}).get(_JOINT):
            joint.scaler.load_state_dict(saved.take(state["scalers"][_JOINT]))
        if self.loss is not None and "loss" in state.get("objects", {}):
            self.loss.load_state_dict(saved.own.get("loss") or saved.take(state["objects"]["loss"]), strict=False)
        self.optimization.discard()

    def remember(self) -> Callable[[], None]:
        """The groups, their settings and the schedules. The optimizers' own state changes only with the weights."""
        return self.optimization.remember()

    def check(self, saved: SavedState) -> None:
        for name, key in self._saved_names(saved.shared).items():
            if key in saved.shared["optimizers"]:
                schedule = self.optimization.schedules[name]
                by_rules = any(schedule.group_names)
                name_parameters(saved, key, schedule.optimizer, named_parameters(self.model), by_rules=by_rules)

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        """Drop the groups and the keys that have been added since, and the state of an optimizer that `saved` lacks."""
        for name, key in self._saved_names(saved.shared).items():
            known = [(blank.shared, name), *([(saved.shared, key)] if key in saved.shared["optimizers"] else [])]
            groups = [decode(state["optimizers"][at]["param_groups"]) for state, at in known]
            schedulers = [decode(state.get("schedulers", {}).get(at)) or {} for state, at in known]
            self.optimization.drop_later_groups({name: max(map(len, groups))})
            self.optimization.schedules[name].drop_later_keys(
                [set().union(*filter(None, same)) for same in zip_longest(*groups)],
                {each for scheduler in schedulers for each in scheduler},
            )
            if len(known) == 1:
                self._load(name, name, blank)

    def _saved_names(self, state: Mapping[str, Any]) -> dict[str, str]:
        """What each optimizer is called in the checkpoint. Where no name is shared, the order decides."""
        ours, theirs = list(self.optimization.schedules), list(state["optimizers"])
        by_order = len(ours) == len(theirs) and set(ours).isdisjoint(theirs)
        if "schedules" not in state and not by_order and set(ours) - set(theirs) and set(theirs) - set(ours):
            raise CheckpointError(
                f"The checkpoint has the optimizers {', '.join(theirs)}, and this run has {', '.join(ours)}. Give them "
                "the same names in train.optimizers, or pass load_all_state=False to take the weights alone."
            )
        return dict(zip(ours, theirs if by_order else ours, strict=True))

    def _load(self, name: str, key: str, saved: SavedState) -> list[str]:
        """Restore the optimizer `name` from the checkpoint's `key`. Returns a line for each changed setting."""
        state, parameters = saved.shared, named_parameters(self.model)
        schedule = self.optimization.schedules[name]
        optimizer = state["optimizers"].get(key)
        lines = [f"the checkpoint has no state for the optimizer {name!r}"]
        order: list[int | None] = []
        if optimizer is not None:
            lines = restore_optimizer(saved, key, schedule.optimizer, parameters)
            order = matching_groups(schedule.optimizer, optimizer, parameters)
        history, scheduler, scaler_state = (
            saved.take(state.get(part, {}).get(key)) for part in ("schedules", "schedulers", "scalers")
        )
        if history is not None:
            lines += schedule.restore(history, scheduler, state["counters"], order)
        else:
            groups = [] if optimizer is None else decode(optimizer["param_groups"])
            lines += _catch_up(schedule, groups, order, scheduler, state["counters"])
        scaler = self.optimization.updaters[name].scaler
        if scaler_state and scaler is not None:
            scaler.load_state_dict(scaler_state)
        return lines


def _catch_up(
    schedule: Schedule, groups: list[Any], order: list[Any], scheduler: Any, counters: Mapping[str, int]
) -> list[str]:
    """For another trainer's file, whose scheduler has lists with an entry for each of its own `groups`."""
    if scheduler and None in order:
        scheduler = {key: value for key, value in scheduler.items() if key == "last_epoch"}
    elif scheduler and order:
        listed = {key: each for key, each in scheduler.items() if type(each) is list and len(each) == len(groups)}
        by_group = {key: each for key, each in listed.items() if "lr" in key or "momentum" in key}
        scheduler = scheduler | {key: [each[at] for at in order] for key, each in by_group.items()}
    return schedule.catch_up(scheduler, counters, keeps_rate=bool(order) and None not in order and "lr" in groups[0])
