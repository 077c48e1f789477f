"""Everything of a run that is not the model, as the checkpoint processor sees it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import rng
from ..checkpoint.format.encoding import decode, encode
from ..checkpoint.format.shards import owned
from ..checkpoint.history.request import SaveRequest
from ..checkpoint.state.frozen_base import FrozenBase
from ..checkpoint.state.optimizers import load_optimizer_state, optimizer_state
from ..config.loading import LoadedConfig
from ..errors import CheckpointError
from ..reporting.log_buffer import is_scalar
from ..setup.datasets import Datasets
from ..trees import leaves, map_tensors
from ..wrappers import is_sharded, named_parameters
from . import changes
from .counters import COUNTERS, complete_counters
from .hook_runner import HookRunner
from .modes import ModelModes
from .requests import Requests

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

# A hook's state above this size is taken to be the same on all ranks, and is saved from rank 0 alone.
_PER_RANK_BYTES = 2**20


class TrainState:
    def __init__(
        self,
        trainer: EpochBasedTrainer,
        config: LoadedConfig,
        hooks: HookRunner,
        datasets: Datasets,
        requests: Requests,
        loss: Any,
    ) -> None:
        self._trainer, self._config, self._hooks = trainer, config, hooks
        self._datasets, self._requests = datasets, requests
        self._loss = loss if isinstance(loss, nn.Module) and loss.state_dict() else None
        self.base = FrozenBase(trainer.model)
        self.in_epoch = False  # `before_train_epoch` has been called, and `after_train_epoch` has not.
        self.epoch_is_read = False  # The epoch's last batch is trained, and its end is still to come.
        self.groups_at_epoch_start: dict[str, int] = {}  # By optimizer. `before_train_epoch` may add one.
        self.serving: list[SaveRequest] = []
        self.modes = ModelModes(trainer.model)

    @property
    def model(self) -> nn.Module:
        return self._trainer.model

    @property
    def logger(self) -> logging.Logger:
        return self._trainer.logger

    @property
    def evaluation_weights(self) -> dict[str, torch.Tensor] | None:
        return self._trainer.evaluation_weights

    def state_dict(self, *, with_hooks: bool = True) -> dict[str, Any]:
        optimization, parameters = self._trainer.optimization, named_parameters(self.model)
        schedules, updaters = optimization.schedules, optimization.updaters
        return {
            **self.loop_state(with_hooks=with_hooks),
            "optimizers": {name: optimizer_state(each.optimizer, parameters) for name, each in schedules.items()},
            "schedulers": {
                name: each.scheduler_state() for name, each in schedules.items() if each.scheduler is not None
            },
            "schedules": {name: each.state_dict() for name, each in schedules.items()},
            "scalers": {name: each.scaler.state_dict() for name, each in updaters.items() if each.scaler is not None},
            "objects": {} if self._loss is None else {"loss": self._loss.state_dict()},
        }

    def loop_state(self, *, with_hooks: bool = True) -> dict[str, Any]:
        """The state without the optimizers' part."""
        trainer = self._trainer
        hooks = {name: hook.state_dict() for name, hook in self._hooks.stateful().items() if with_hooks}
        own = {
            "rng": rng.capture(),
            "data": self._datasets.train.state_dict() if trainer.iter else None,
            "log_buffer": trainer.log_buffer.state_dict(),
            # For the hooks of an evaluation or an epoch's end that is still to come.
            "outputs": {key: value for key, value in trainer.train_outputs.items() if is_scalar(value)},
            "outbox": self._requests.outbox_state(),
            "hooks": {name: state for name, state in hooks.items() if not trainer.world.is_main and _is_small(state)},
        }
        if trainer.world.size > 1:
            own = map_tensors(torch.Tensor.cpu, encode(own))
        return {
            "counters": {name: getattr(trainer, name) for name in COUNTERS},
            "hooks": hooks,
            "ranks": trainer.world.gather_on_main(own),
            "run": {
                "in_epoch": self.in_epoch,
                "epoch_is_read": self.epoch_is_read,
                "batches_left": trainer.batches_left,
                "groups_at_epoch_start": self.groups_at_epoch_start,
                "metrics": trainer.metric_values,
                "requests": self._requests.state_dict(self.serving),
                "modes": self.modes.state_dict(),
                "rows": trainer.records.last_rows,
                "given": self.given(),
            },
        }

    def copy_of_loop_state(self) -> dict[str, Any]:
        return self._private_copy(self.loop_state())

    def blank(self, *, with_hooks: bool) -> dict[str, Any]:
        """The state of a run that has not trained yet, although a checkpoint's counters may be loaded already."""
        state = self._private_copy(self.state_dict(with_hooks=with_hooks))
        state["run"] |= {"in_epoch": False, "epoch_is_read": False}
        return {**state, "counters": dict.fromkeys(COUNTERS, 0)}

    def _private_copy(self, state: dict[str, Any]) -> dict[str, Any]:
        """For this rank to load again, in this process."""
        state = map_tensors(torch.Tensor.clone, encode(state))
        return {**state, "ranks": [state["ranks"][0]] * self._trainer.world.size}

    def given(self) -> dict[str, Any]:
        trainer = self._trainer
        conditions = {"ranks": trainer.world.size, "threads": torch.get_num_threads(), "device": trainer.device.type}
        conditions |= {"torch": str(torch.__version__), "seed": self._config.settings.seed}
        return {
            "config": self._config.stored,
            "hooks": changes.hook_settings(trainer.hooks, self._hooks.arguments),
            "limits": {"max_epochs": trainer.max_epochs, "max_iters": trainer.iter_limit},
            "conditions": conditions | (self._datasets.train.settings() if trainer.iter else {}),
        }

    def stop_terms(self, hook: str) -> dict[str, Any]:
        given = self.given()
        return {"limits": given["limits"], "settings": given["hooks"].get(hook)}

    def load_counters(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        if "run" in state:
            counters = state["counters"]
            self.in_epoch, self.epoch_is_read = state["run"]["in_epoch"], state["run"]["epoch_is_read"]
        else:
            length = trainer.iters_per_epoch
            counters = complete_counters(state, length, trainer.optimization.cumulative_iters)
            self.in_epoch, self.epoch_is_read = counters["inner_iter"] > 0, counters["inner_iter"] == length
        for name in COUNTERS:
            setattr(trainer, name, counters[name])

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the lines for the log: changed settings, and whatever keeps the resume from being exact."""
        self.load_counters(state)
        changed = self._load_optimization(state) if "optimizers" in state else []
        own = self._own_part(state)
        remarks = self._load_hooks(state, own)
        if "run" in state:
            listed, inexact = self._load_run(state, own)
            changed = listed + changed
        else:
            position = self._trainer.inner_iter * self._datasets.train.samples_per_step
            self._datasets.train.load_state_dict({"epoch": self._trainer.epoch, "position": position})
            lacks = ["the order of the data", *state.get("lacks", []), *([] if "rng" in own else ["the RNG state"])]
            inexact = [f"the file lacks {', '.join(dict.fromkeys(lacks))}"]
        if self._trainer.device.type == "cuda" and not self._config.settings.train.deterministic:
            inexact.append("train.deterministic is off, and some GPU kernels differ from call to call")
        if changed:
            remarks.append(
                "Changed since the checkpoint, and now in force:\n  " + "\n  ".join(changes.without_repeats(changed))
            )
        if inexact:
            remarks.append(f"The resume is not exact: {'; '.join(inexact)}.")
        return remarks + list(filter(None, [self._load_rng(state, own)]))

    def _own_part(self, state: Mapping[str, Any]) -> dict[str, Any]:
        ranks = state.get("ranks") or [{}]
        part: dict[str, Any] = decode(ranks[self._trainer.world.rank % len(ranks)], owned)
        return part

    def _load_optimization(self, state: Mapping[str, Any]) -> list[str]:
        optimization, parameters = self._trainer.optimization, named_parameters(self.model)
        counters = {name: getattr(self._trainer, name) for name in COUNTERS}
        saved_names = list(state["optimizers"])
        # Where no name is shared, as with other trainers' files, the order decides.
        by_order = len(saved_names) == len(optimization.schedules) and optimization.schedules.keys().isdisjoint(
            saved_names
        )
        remarks = []
        for index, (name, schedule) in enumerate(optimization.schedules.items()):
            key = saved_names[index] if by_order else name
            if key in saved_names:
                lines = load_optimizer_state(schedule.optimizer, state["optimizers"][key], parameters)
            else:
                lines = [f"the checkpoint has no state for the optimizer {name!r}"]
            parts = (decode(state.get(part, {}).get(key), owned) for part in ("schedules", "schedulers", "scalers"))
            schedule_state, scheduler_state, scaler_state = parts
            keeps_rate = key in saved_names and not state.get("stale_rate")
            lines += schedule.restore(schedule_state, scheduler_state, counters, keeps_rate=keeps_rate)
            if scaler_state and (scaler := optimization.updaters[name].scaler) is not None:
                scaler.load_state_dict(scaler_state)
            remarks += [line if len(optimization.schedules) == 1 else f"{name}.{line}" for line in lines]
        if self._loss is not None and "loss" in state.get("objects", {}):
            self._loss.load_state_dict(decode(state["objects"]["loss"], owned), strict=False)
        optimization.discard()
        return remarks

    def _load_hooks(self, state: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
        saved, remarks = state.get("hooks", {}), []
        per_rank = own.get("hooks", {}) if len(state.get("ranks", ())) == self._trainer.world.size else {}
        for name, hook in self._hooks.stateful().items():
            key = name if name in saved or "run" in state else type(hook).__name__
            if key not in saved:
                remarks.append(f"The checkpoint has no state for the hook {name}, which starts anew.")
                continue
            try:
                hook.load_state_dict(per_rank[key] if key in per_rank else decode(saved[key], owned))
            except (KeyError, TypeError) as error:
                if "run" in state:
                    raise
                remarks.append(f"The file's state for {key} is not of this hook's kind ({error!r}), so it starts anew.")
        return remarks

    def _load_run(self, state: Mapping[str, Any], own: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        trainer, run = self._trainer, decode(state["run"], owned)
        old, new = run["given"], self.given()
        trainer.metric_values, trainer.records.last_rows = run["metrics"], run["rows"]
        trainer.train_outputs, trainer.batches_left = own["outputs"], run["batches_left"]
        self.groups_at_epoch_start = run["groups_at_epoch_start"]
        trainer.log_buffer.load_state_dict(own["log_buffer"])
        if own["data"] is not None or trainer.iter or "train" in vars(self._datasets):
            self._datasets.train.load_state_dict(own["data"] or {"epoch": None, "position": 0})
        self._requests.load_state_dict(
            run["requests"], own["outbox"] if trainer.world.rank < len(state["ranks"]) else []
        )
        if self._requests.stop and not changes.stop_holds(self._requests.stop, new):
            self._requests.stop = None
        self._requests.evaluation &= self._datasets.has_validation
        self.modes.load_state_dict(run["modes"])
        return changes.changed_settings(old, new), changes.differences(old["conditions"], new["conditions"])

    def _load_rng(self, state: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
        if "rng" not in own:
            return None
        if (rank := self._trainer.world.rank) >= len(state["ranks"]):  # A new rank must not repeat another's stream.
            rng.set_seed(rng.derive(self._config.settings.seed, rank, self._trainer.iter))
            return None
        try:
            return rng.restore(own["rng"])
        except (RuntimeError, ValueError, TypeError) as error:
            raise CheckpointError(f"The checkpoint's RNG state does not fit this machine: {error}") from None


def _is_small(state: Any) -> bool:
    arrays = [leaf for _, leaf in leaves(state) if hasattr(leaf, "nbytes")]
    return not any(map(is_sharded, arrays)) and sum(array.nbytes for array in arrays) < _PER_RANK_BYTES
