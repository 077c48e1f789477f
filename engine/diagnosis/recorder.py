"""Takes a fingerprint of each piece of a run's state, before and after every iteration."""

from __future__ import annotations

import signal
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import rng
from ..checkpoint.state.optimizer_record import encoded_record
from ..checkpoint.state.weights import state_of
from ..distributed.world import in_turn
from ..hooks import Hook, Priority
from ..state.attributes import Kind, generator_state, kind_of
from ..storage.checksum import Digest, raw_bytes
from ..torch_private import MODULE_INTERNALS, non_persistent_buffers, own_buffers
from ..trainer import EpochBasedTrainer
from ..training.hook_runner import is_built_in, is_stateful
from ..trees import dotted, leaves
from ..wrappers import is_sharded, named_parameters, unwrapped

# Larger attributes are data, not state, and reading them at every iteration would take long.
_MAX_ATTRIBUTE_ITEMS = 10_000


def fingerprint(value: Any, depth: int = 0) -> str:
    """Equal for equal values in any process. Of an object that is not plain data, its attributes count."""
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        whole = value.full_tensor() if is_sharded(value) else value.to_dense()  # type: ignore[attr-defined]
        return f"{value.dtype}{list(value.shape)}{Digest.of(raw_bytes(whole)).crc:08x}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.shape}{Digest.of(value.tobytes()).crc:08x}"
    if value is None or isinstance(value, (bool, int, float, str, bytes, np.generic)):
        return repr(value)
    if depth > 6:
        return type(value).__name__
    parts = [fingerprint(part, depth + 1) for part in _parts(value)]
    return f"{Digest.of(repr(sorted(parts) if isinstance(value, (set, frozenset)) else parts).encode()).crc:08x}"


def _parts(value: Any) -> list[Any]:
    """What counts of a value that is no leaf. A module, a hook or a function has nothing."""
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    if kind_of(type(value)) is Kind.GENERATOR:
        return [generator_state(value)]
    is_opaque = isinstance(value, (nn.Module, Hook, EpochBasedTrainer)) or callable(value)
    return [] if is_opaque else [getattr(value, "__dict__", None)]


class Recorder:
    """Takes the fingerprints of one trial, which `check.py` compares with those of another.

    Its two hooks run first and last in each stage. With `stop_at`, it signals its own process there.
    """

    def __init__(self, trainer: EpochBasedTrainer, stop_at: int | None) -> None:
        self.iterations: dict[int, dict[str, Any]] = {}
        self.written_outside_step: list[str] = []
        self._trainer, self._core, self._stop_at = trainer, trainer._engine_core, stop_at
        self._stable: dict[str, str] = {}
        self._micro_batches: list[dict[str, str]] = []  # This rank's, of a global batch.
        recorder = self

        class FirstRecorder(Hook):
            """Sees the state before any other hook has touched it."""

            PRIORITY = Priority.HIGHEST

            def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
                recorder.before_iteration()

            def before_micro_batch(self, trainer: EpochBasedTrainer) -> None:
                recorder.before_micro_batch()

            def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
                recorder.before_step()

        class LastRecorder(Hook):
            """Sees the state once all other hooks are done."""

            PRIORITY = Priority.LOWEST

            def after_micro_batch(self, trainer: EpochBasedTrainer) -> None:
                recorder.after_micro_batch()

            def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
                recorder.after_iteration()

        trainer.register_hook(FirstRecorder())
        trainer.register_hook(LastRecorder())

    def before_iteration(self) -> None:
        trainer = self._trainer
        batch = {} if self._core.plan.is_global else {"data:the batch": fingerprint(trainer.data_batch)}
        self.iterations[trainer.iter + 1] = {"before": batch | self.state(), "attributes": self._attributes()}
        self._micro_batches = []
        if not self._core.state.optimization.window.filled and trainer.world.size == 1:
            self._stable = self._stable_tensors()

    def before_micro_batch(self) -> None:
        if self._core.plan.is_global:
            self._micro_batches.append({"data:the data": fingerprint(self._trainer.data_batch)})

    def after_micro_batch(self) -> None:
        if self._core.plan.is_global:
            self._micro_batches[-1] |= self._losses()

    def _losses(self) -> dict[str, str]:
        outputs = self._trainer.train_outputs
        return {f"outputs:the output {key}": fingerprint(value) for key, value in outputs.items() if "loss" in key}

    def _of_all_micro_batches(self) -> dict[str, str]:
        """The data and the losses of a global batch's micro-batches, numbered as one process would have them."""
        ranks = self._trainer.world.gather(self._micro_batches)
        return {
            f"{key} of micro-batch {number}": value
            for number, pieces in enumerate(in_turn(ranks), 1)
            for key, value in pieces.items()
        }

    def before_step(self) -> None:
        """Note the tensors that have changed outside an update, which `async_save: overlap` does not allow."""
        before, self._stable = self._stable, {}
        if before:
            after = self._stable_tensors()
            self.written_outside_step += [name for name in before if after.get(name) != before[name]]

    def after_iteration(self) -> None:
        trainer = self._trainer
        record = self.iterations[trainer.iter + 1]
        record["after"] = self._of_all_micro_batches() | self._losses() | self.state()
        record["can_stop"] = self._core.state.optimization.window.closes
        record["ends_epoch"] = Hook.end_of_epoch(trainer)
        if trainer.iter + 1 != self._stop_at:
            return
        if trainer.world.size == 1:
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)  # Unlike `os.kill`, it runs the handler at once.
        else:  # A signal may act a window later.
            self._core.state.requests.add("interrupt", 128 + signal.SIGTERM, all_ranks=True)

    def state(self) -> dict[str, str]:
        """Each key is a kind, a colon, and what people call the piece."""
        trainer, parameters = self._trainer, named_parameters(self._trainer.model)
        pieces: dict[str, Any] = {}
        for hook in filter(is_stateful, trainer.hooks):
            pieces |= {
                f"hook:{dotted(path)} in the state of {hook.name}": leaf for path, leaf in leaves(hook.state_dict())
            }
        pieces |= {f"rng:the {name} RNG": state for name, state in rng.capture().items()}
        for name, optimizer in trainer.optimizers.items():
            packed = encoded_record(optimizer, parameters, name)[0]
            pieces[f"optimizer:the rate and settings of the optimizer {name}"] = packed["param_groups"]
            pieces |= {f"optimizer:the optimizer's state for {key}": state for key, state in packed["state"].items()}
            if "whole" in packed:
                pieces[f"optimizer:the state of the optimizer {name}"] = packed["whole"]
        pieces |= {f"model:the model's {key}": value for key, value in state_of(trainer.model).items()}
        pieces |= {
            f"model:the average of {key}": value for key, value in (self._core.state.scored.averages or {}).items()
        }
        pieces |= {f"metric:the metric {key}": value for key, value in trainer.metric_values.items()}
        return {key: fingerprint(value) for key, value in pieces.items()}

    def _stable_tensors(self) -> dict[str, str]:
        """Fingerprints of the tensors that a save may copy late."""
        trainer = self._trainer
        addresses, parameters = self._core.state.stable_tensors(), named_parameters(trainer.model)
        states = {name: encoded_record(each, parameters, name)[0]["state"] for name, each in trainer.optimizers.items()}
        tensors = [*leaves(parameters), *leaves(states, ("optimizers",))]
        return {
            dotted(path): fingerprint(leaf)
            for path, leaf in tensors
            if isinstance(leaf, torch.Tensor) and leaf.data_ptr() in addresses
        }

    def _attributes(self) -> dict[str, str]:
        """What the user's objects hold, saved or not. A difference here points to a cause."""
        trainer = self._trainer
        owners = {f"hook:the hook {hook.name}": vars(hook) for hook in trainer.hooks if not is_built_in(hook)}
        with unwrapped(trainer.model) as plain:
            for name, module in plain.named_modules():
                own = {key: value for key, value in vars(module).items() if key not in MODULE_INTERNALS}
                own |= {key: own_buffers(module)[key] for key in non_persistent_buffers(module)}
                owners[f"module:the module {name or type(module).__name__.removeprefix('FSDP')}"] = own
        source = self._core.state.feeds.train.source
        for role, part in (("dataset", source.dataset), ("sampler", source.sampler), ("collator", source.collate)):
            owners[f"data:the {role} {type(part).__name__}"] = getattr(part, "__dict__", {})
        if not is_built_in(trainer):
            owners[f"trainer:the trainer {type(trainer).__name__}"] = {
                key: value for key, value in vars(trainer).items() if isinstance(value, (int, float, torch.Tensor))
            }
        return {
            f"{owner}:{key}": fingerprint(value, depth=4)
            for owner, attributes in owners.items()
            for key, value in attributes.items()
            if _size(value) <= _MAX_ATTRIBUTE_ITEMS
        }


def _size(value: Any) -> int:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return int(np.prod(value.shape))
    return len(value) if isinstance(value, (list, tuple, dict, set, deque)) else 1
