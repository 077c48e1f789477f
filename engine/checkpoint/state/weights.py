"""Loads a state dict into a model, and says what did not fit.

A load has three steps: `compare` the keys and shapes, `check` whether that fit is good enough for the purpose, and
`load` what matches. So a file that is refused leaves the model as it was. Keys are always those of the plain model,
without DDP's or `torch.compile`'s prefixes.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn

from ...errors import CheckpointError, first_few
from ...torch_private import metadata_of, own_buffers, set_metadata, state_loader_of
from ...wrappers import is_sharded, local, named_parameters, unwrapped
from ..format.encoding import decode
from ..format.pth_writer import identity
from ..format.shards import Scattered, copy_into, owned

# What weights are loaded for, which decides how closely they must fit.
Purpose = Literal["resume", "evaluate", "finetune"]


@dataclass
class WeightFit:
    """How a file's keys compare with the model's. An entry of `reshaped` also gives both shapes."""

    matched: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)

    def table(self) -> str:
        """A line for each kind of key that does not fit. It is empty if all do."""
        rows = {"missing": self.missing, "unexpected": self.unexpected, "reshaped": self.reshaped}
        return "\n".join(f"  {kind:<10} {len(keys):>4}  {first_few(keys)}" for kind, keys in rows.items() if keys)


def state_of(model: nn.Module) -> dict[str, Any]:
    """The state dict of the plain model, whatever wraps it or its parts."""
    with unwrapped(model) as plain:
        return plain.state_dict()


def without_lazy(state: dict[str, Any]) -> dict[str, Any]:
    """Remove the entries of lazy layers that have had no batch, and so have no values. Returns `state` itself."""
    for key in [key for key, value in state.items() if nn.parameter.is_lazy(value)]:
        del state[key]
    return state


def resizable_buffers(model: nn.Module) -> set[str]:
    """The keys of the buffers that may be loaded with another shape than they have.

    These are the ones whose module has loading code of its own, as a quantization observer has to resize them.
    """
    with unwrapped(model) as plain:
        return {
            f"{path}.{name}".lstrip(".")
            for path, module in plain.named_modules()
            if not state_loader_of(module).__module__.startswith("torch.nn.modules")
            for name in own_buffers(module)
        }


def compare(
    live: Mapping[str, Any], saved: Mapping[str, Any], left_out: Collection[str] = (), resizable: Collection[str] = ()
) -> WeightFit:
    """Compare the model's state dict `live` with a file's.

    Keys in `left_out` are not missing if the file lacks them, and those in `resizable` match in any shape.
    """
    fit = WeightFit(unexpected=[key for key in saved if key not in live])
    for key in (key for key in live if key in saved):
        shapes = [_shape(saved[key]), _shape(live[key])]
        if None in shapes or shapes[0] == shapes[1] or key in resizable:
            fit.matched.append(key)
        else:
            fit.reshaped.append(f"{key} (file {shapes[0]}, model {shapes[1]})")
    absent = [key for key in live if key not in saved and key not in left_out and not nn.parameter.is_lazy(live[key])]
    # A format that stores a tied tensor once has only one of its names.
    filled = {_memory(live[key]) for key in fit.matched} if absent else set()
    fit.missing = [key for key in absent if _memory(live[key]) not in filled]
    return fit


def check(fit: WeightFit, source: str, purpose: Purpose, strict: bool | None, logger: logging.Logger) -> None:
    """Raise CheckpointError if the file `source` fits too badly, and else log what is skipped.

    Unless `strict` is given, the purpose decides. A resume needs the same keys, an evaluation allows the file to have
    more, and fine-tuning takes whatever fits. A file of which nothing fits is always refused.
    """
    if not fit.matched and fit.table():
        raise CheckpointError(f"{source} has no weights that fit this model:\n{fit.table()}")
    needs_all = purpose != "finetune" if strict is None else strict
    allows_more = purpose != "resume" if strict is None else not strict
    if (needs_all and (fit.missing or fit.reshaped)) or (fit.unexpected and not allows_more):
        advice = "Pass strict=False to skip these keys."
        if purpose == "resume" and fit.unexpected:
            advice = (
                "If the saved run changed its model while it trained, make that change before you resume. "
                "Pass strict=False only to skip these keys: the layers then keep the values that they have now."
            )
        raise CheckpointError(f"{source} does not fit this model:\n{fit.table()}\n{advice}")
    if fit.table():
        logger.warning(f"Loaded {len(fit.matched)} tensors from {source}, and skipped:\n{fit.table()}")


def load(model: nn.Module, saved: Mapping[str, Any]) -> list[str]:
    """Copy what fits from `saved` into the model, and return those keys.

    Tensors are filled in place, so a large or sharded model needs no second copy. `load_state_dict` is still called
    afterwards, for the model's own loading hooks and extra state.
    """
    with unwrapped(model) as plain, torch.no_grad():
        live = plain.state_dict()
        own = {_memory(tensor) for tensor in chain(plain.parameters(), plain.buffers())}
        values: Any = OrderedDict()
        set_metadata(values, metadata_of(saved) or metadata_of(live))
        for key in compare(live, saved, resizable=resizable_buffers(plain)).matched:
            is_own = is_sharded(live[key]) or _memory(live[key]) in own  # An empty shard has no address.
            if _shape(live[key]) is not None and _shape(saved[key]) == _shape(live[key]) and is_own:
                copy_into(live[key], saved[key])
                values[key] = live[key]  # Copying a tensor to itself costs nothing.
            else:
                values[key] = decode(saved[key], owned)
        plain.load_state_dict(values, strict=False)
    return list(values)


def like_parameters(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Copies of saved parameters, placed, sharded and tied as the model's own are."""
    copies: dict[nn.Parameter, torch.Tensor] = {}
    result = {}
    for name, parameter in named_parameters(model, aliases=True).items():
        if name in saved and saved[name].shape == parameter.shape:
            if parameter not in copies:
                copies[parameter] = torch.empty_like(parameter.detach())
                copy_into(copies[parameter], saved[name])
            result[name] = copies[parameter]
    return result


def _shape(value: Any) -> list[int] | None:
    """The shape of a tensor, whole or in shards. None for extra state and for a lazy layer's tensors."""
    if isinstance(value, Scattered) or (isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)):
        return list(value.shape)
    return None


def _memory(value: Any) -> Any:
    """A key that is equal for live tensors that are tied. What has no memory on this rank equals only itself."""
    if _shape(value) is None or (is_sharded(value) and not local(value).numel()):
        return id(value)
    return identity(local(value).detach()) if value.numel() else id(value)
