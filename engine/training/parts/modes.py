"""What a run has changed of `requires_grad` and of train/eval modes, so that an earlier freeze holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from ...wrappers import named_modules, named_parameters

Flags = dict[str, dict[str, bool]]


class ModelModes:
    """Saves which modules are in eval mode and which parameters are frozen, as far as the run has changed that.

    Only changes are saved, so what the user sets up before the first start, or newly sets in `before_run`, stays.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._usual = self._flags()
        self._by_start = self._since(self._usual)

    @contextmanager
    def starting(self, is_first: bool) -> Iterator[None]:
        """Around `before_run`. What the user set up before the first start is not the run's change."""
        before = self._flags()
        if is_first:
            self._usual = before
        yield
        self._by_start = self._since(before)

    def state_dict(self) -> dict[str, Flags]:
        return {"changed": self._since(self._usual), "by_start": self._by_start}

    def load_state_dict(self, state: Mapping[str, Flags]) -> None:
        """What `before_run` sets now, and did not set in the saved run, is a changed setting and wins."""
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

        def undo() -> None:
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
