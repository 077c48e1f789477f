"""For `trainable_only`: which weights a checkpoint may leave out, and a fingerprint of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ...errors import CheckpointError
from ...storage.checksum import Digest, raw_bytes
from ...wrappers import is_sharded, named_parameters


class FrozenBase:
    """The parameters that the run has never trained. One that is frozen now may have been trained before."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._contents: dict[str, Any] = {}
        self.reset()

    def reset(self, trained: Iterable[str] = ()) -> None:
        """Take the model as it is now for the base, but for `trained`."""
        self.trained = set(trained)
        self._versions = {name: parameter._version for name, parameter in self._parameters().items()}
        self._untouched = [pair for pair in self._parameters().items() if pair[0] not in self.trained]
        self._fingerprint: tuple[list[str], dict[str, Any]] | None = None

    def names(self) -> list[str]:
        parameters = self._parameters()
        for name, parameter in parameters.items():
            if parameter.requires_grad or parameter._version != self._versions.get(name):
                self.trained.add(name)
        return [name for name in parameters if name not in self.trained]

    def note_gradients(self) -> None:
        """Call before an update. A fused step raises no version, so a parameter counts once it has had a gradient."""
        for _, parameter in self._untouched:
            if parameter.grad is not None:
                self.trained |= {name for name, each in self._untouched if each.grad is not None}
                self._untouched = [pair for pair in self._untouched if pair[0] not in self.trained]
                return

    def note_contents(self) -> None:
        """A write through `.data`, as to a momentum teacher, raises no version. It shows in `find_changed`."""
        parameters = self._parameters()
        self._contents = {name: fingerprint(parameters, [name]) for name in self.names()}

    def find_changed(self) -> None:
        parameters = self._parameters()
        self.trained |= {name for name, before in self._contents.items() if fingerprint(parameters, [name]) != before}

    def fingerprint(self, state: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
        if self._fingerprint is None or self._fingerprint[0] != names:
            self._fingerprint = names, fingerprint(state, names)
        return self._fingerprint[1]

    def _parameters(self) -> dict[str, nn.Parameter]:
        return named_parameters(self._model, aliases=True)


def fingerprint(state: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    total = Digest()
    for name in sorted(names):
        tensor = state[name].full_tensor() if is_sharded(state[name]) else state[name]
        total = total.then(Digest.of(name.encode())).then(Digest.of(raw_bytes(tensor)))
    return {"tensors": len(names), "crc32": f"{total.crc:08x}"}


def check_base(
    live: Mapping[str, Any], saved: Mapping[str, Any], expected: Mapping[str, Any], source: str
) -> list[str]:
    """The keys that a `trainable_only` checkpoint left out, if the model has the very weights it had."""
    names = [key for key in live if key not in saved and hasattr(live[key], "shape")]
    if (found := fingerprint(live, names)) != expected:
        raise CheckpointError(
            f"{source} holds only trainable parameters, and was trained on another base: it had "
            f"{expected['tensors']} frozen tensors with checksum {expected['crc32']}, and this model has "
            f"{found['tensors']} with {found['crc32']}. Build the model from the same pretrained weights."
        )
    return names
