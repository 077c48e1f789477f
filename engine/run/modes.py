"""What a run has changed of `requires_grad` and of train/eval modes, so that an earlier freeze holds."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from ..wrappers import unwrapped

Flags = dict[str, dict[str, bool]]


class Modes:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.note_usual()

    def note_usual(self) -> None:
        """What the user's code sets up at each start is not the run's change."""
        self._usual = self._flags()

    def changed(self) -> Flags:
        return {
            kind: {name: flag for name, flag in flags.items() if self._usual[kind].get(name) != flag}
            for kind, flags in self._flags().items()
        }

    def restore(self, changed: Mapping[str, Mapping[str, bool]]) -> None:
        training, trainable = ({**self._usual[kind], **changed[kind]} for kind in ("training", "requires_grad"))
        with unwrapped(self._model) as plain:
            for name, module in plain.named_modules():
                module.training = training.get(name, module.training)
            for name, parameter in plain.named_parameters():
                parameter.requires_grad_(trainable.get(name, parameter.requires_grad))

    def _flags(self) -> Flags:
        with unwrapped(self._model) as plain:
            return {
                "training": {name: module.training for name, module in plain.named_modules()},
                "requires_grad": {name: parameter.requires_grad for name, parameter in plain.named_parameters()},
            }
