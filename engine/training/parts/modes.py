"""The modes that a model trains in, and what a run has changed of them and of `requires_grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from ... import libraries
from ...wrappers import named_modules, named_parameters

Flags = dict[str, dict[str, bool]]


def restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Give each module its mode. They come outermost first, and `train` may be the user's own."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


class ModelModes:
    """Sets the modes that a model trains in, and saves what the run has changed of them and of `requires_grad`.

    Only changes are saved, so what the user sets up before the first start, or newly sets in `before_run`, stays.

    Attributes:
        resting: By prefix, the pretrained models that are still in the eval mode in which they were loaded. Each is put
            in train mode once it holds a parameter that `is_trained`. A frozen one, such as a teacher, stays.
    """

    def __init__(self, model: nn.Module, is_trained: Callable[[nn.Parameter], bool], *, keeps_modes: bool) -> None:
        self._model = model
        self._is_trained = is_trained
        self.resting = {} if keeps_modes else libraries.left_in_eval_mode(model)
        self.wake()
        self._pretrained = self.resting
        self._usual = self._flags()
        self._by_start = self._since(self._usual)
        self._kept: list[tuple[nn.Module, bool]] = []

    def wake(self) -> None:
        """Put those of `resting` in train mode that are trained by now."""
        woken = [
            prefix
            for prefix, module in self.resting.items()
            if any(each.requires_grad and self._is_trained(each) for each in module.parameters())
        ]
        if not woken:
            return
        inside = {each for prefix in woken for each in self.resting[prefix].modules()}
        others = [(module, module.training) for module in self._model.modules() if module not in inside]
        self._model.train()  # The user's own `train` may keep some of it in eval mode, such as a frozen batch norm.
        modes = {module: module.training for module in inside} | dict(others)
        restore_modes([(module, modes[module]) for module in self._model.modules()])
        self.resting = {prefix: module for prefix, module in self.resting.items() if prefix not in woken}

    def keep(self) -> None:
        """Note the modes that the model has trained in, for `begin_training`."""
        self._kept = [(module, module.training) for module in self._model.modules()]

    def begin_training(self) -> None:
        """A model that is wholly in eval mode has been used in between. It gets back the modes that it trained in."""
        if not any(module.training for module in self._model.modules()):
            restore_modes(self._kept)

    @contextmanager
    def starting(self, is_first: bool) -> Iterator[None]:
        """Around `before_run`. What the user set up before the first start is not the run's change."""
        before = self._flags()
        if is_first:
            self._usual = before
        yield
        self._by_start = self._since(before)

    def state_dict(self) -> dict[str, Any]:
        woken = [prefix for prefix in self._pretrained if prefix not in self.resting]
        return {"changed": self._since(self._usual), "by_start": self._by_start} | ({"woken": woken} if woken else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What `before_run` sets now, and did not set in the saved run, is a changed setting and wins."""
        self.resting = {key: each for key, each in self._pretrained.items() if key not in state.get("woken", ())}
        training, trainable = (
            self._usual[kind]
            | state["changed"][kind]
            | {name: flag for name, flag in self._by_start[kind].items() if name not in state["by_start"][kind]}
            for kind in ("training", "requires_grad")
        )
        for prefix, module in named_modules(self._model):
            module.training = training.get(prefix[:-1], module.training)
        for name, parameter in named_parameters(self._model).items():
            parameter.requires_grad = trainable.get(name, parameter.requires_grad)  # A lazy one refuses the method.

    def remember(self) -> Callable[[], None]:
        """Returns what freezes and unfreezes the parameters as they are now. A savepoint has the modules' modes."""
        flags = [(parameter, parameter.requires_grad) for parameter in self._model.parameters()]
        resting = self.resting

        def undo() -> None:
            self.resting = resting
            for parameter, flag in flags:
                parameter.requires_grad = flag

        return undo

    def in_eval_mode(self) -> list[str]:
        """The names of the modules that are in eval mode."""
        return [name or "the model itself" for name, training in self._flags()["training"].items() if not training]

    def _since(self, earlier: Flags) -> Flags:
        return {
            kind: {name: flag for name, flag in flags.items() if earlier[kind].get(name) != flag}
            for kind, flags in self._flags().items()
        }

    def _flags(self) -> Flags:
        return {
            "training": {prefix[:-1]: module.training for prefix, module in named_modules(self._model)},
            "requires_grad": {name: each.requires_grad for name, each in named_parameters(self._model).items()},
        }
