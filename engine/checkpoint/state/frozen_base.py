"""For `trainable_only`: which weights a checkpoint may leave out, and a fingerprint of them.

The weights that a run never changes are its base. A checkpoint stores their fingerprint in place of their values, and a
load checks with `check_base` that the model was built with the same ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ...errors import CheckpointError
from ...storage.checksum import Digest, raw_bytes
from ...torch_private import write_count
from ...wrappers import is_sharded, named_parameters

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class FrozenBase:
    """Tracks which parameters of `model` the run has never trained.

    `requires_grad` alone can't tell, since a parameter that is frozen now may have been trained before. So one also
    counts as trained, for good, once it was written in place, has had a gradient, or has other contents.

    Attributes:
        trained: The names of the parameters that are known to be trained. `names` brings it up to date.
        has_untouched: Whether `note_gradients` has anything to look at. If not, the step may skip the call.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._contents: dict[str, Any] = {}
        self.reset()

    def reset(self, trained: Iterable[str] = ()) -> None:
        """Take the model as it is now for the base, but for `trained`."""
        self.trained = set(trained)
        self._versions = {name: write_count(parameter) for name, parameter in self._by_name().items()}
        self._watch(self._by_name())
        self._fingerprint: tuple[list[str], dict[str, Any]] | None = None

    def names(self) -> list[str]:
        """The names of the parameters that are still as they were at `reset`, and frozen."""
        parameters = self._by_name()
        for name, parameter in parameters.items():
            if parameter.requires_grad or write_count(parameter) != self._versions.get(name):
                self.trained.add(name)
        return [name for name in parameters if name not in self.trained]

    def note_gradients(self) -> None:
        """Count the parameters that have a gradient as trained.

        Call it before an update, since a fused optimizer's step does not show in torch's count of writes.
        """
        touched = {name for name, parameter in self._untouched.items() if parameter.grad is not None}
        if touched:
            self.trained |= touched
            self._watch(self._untouched)

    def note_contents(self) -> None:
        """Take a checksum of each parameter of the base, for `find_changed`.

        A write through `.data`, as to a momentum teacher, shows in no other way.
        """
        parameters = self._by_name()
        self._contents = {name: fingerprint(parameters, [name]) for name in self.names()}

    def find_changed(self) -> None:
        """Count the parameters whose contents have changed since `note_contents` as trained."""
        parameters = self._by_name()
        self.trained |= {name for name, before in self._contents.items() if fingerprint(parameters, [name]) != before}

    def fingerprint(self, state: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
        """The fingerprint of the tensors `names` in `state`. It is computed again only when the names change."""
        if self._fingerprint is None or self._fingerprint[0] != names:
            self._fingerprint = names, fingerprint(state, names)
        return self._fingerprint[1]

    def _watch(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Have `note_gradients` look at those of `parameters` that do not count as trained yet."""
        self._untouched = {name: parameter for name, parameter in parameters.items() if name not in self.trained}
        self.has_untouched = bool(self._untouched)

    def _by_name(self) -> dict[str, nn.Parameter]:
        return named_parameters(self._model, aliases=True)


def fingerprint(
    state: Mapping[str, Any], names: list[str], types: Mapping[str, torch.dtype] | None = None
) -> dict[str, Any]:
    """The count of the tensors `names` in `state`, and a checksum of their names and bytes.

    A float tensor counts as if it had its entry in `types`, if it would lose nothing by that.
    Sharded tensors are gathered, so all ranks must call this together.
    """
    total = Digest()
    for name in sorted(names):
        tensor = state[name].full_tensor() if is_sharded(state[name]) else state[name]
        dtype = (types or {}).get(name)
        if dtype is not None and tensor.dtype in _FLOATS and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor):
            tensor = tensor.to(dtype)
        total = total.then(Digest.of(name.encode())).then(Digest.of(raw_bytes(tensor)))
    return {"tensors": len(names), "crc32": f"{total.crc:08x}"}


def check_base(
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    expected: Mapping[str, Any],
    source: str,
    built_types: Mapping[str, torch.dtype] | None = None,
) -> list[str]:
    """The keys of the model's state `live` that the `trainable_only` checkpoint `saved` has left out.

    Raises CheckpointError, which calls the checkpoint `source`, unless their fingerprint is the `expected` one.
    `built_types` has the types of those tensors that were built with 16 bits.
    """
    names = [key for key in live if key not in saved and hasattr(live[key], "shape")]
    found = fingerprint(live, names)
    # One of the two runs may have widened its base, which changes no value.
    others = [built_types, *(dict.fromkeys(names, dtype) for dtype in _FLOATS)]
    if found != expected and all(fingerprint(live, names, types) != expected for types in others):
        raise CheckpointError(
            f"{source} holds only trainable parameters, and was trained on another base: it had "
            f"{expected['tensors']} frozen tensors with checksum {expected['crc32']}, and this model has "
            f"{found['tensors']} with {found['crc32']}. Build the model from the same pretrained weights."
        )
    return names
