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
from ...model.widening import NARROW_TYPES
from ...torch_private import has_load_hooks, has_own_loader, is_of_torchs_layers, metadata_of, own_buffers, set_metadata
from ...wrappers import is_sharded, local, named_modules, named_parameters, unwrapped
from ..format.encoding import decode
from ..format.pth_writer import identity
from ..format.shards import Scattered, copy_into, owned
from .new_layers import not_new

# What weights are loaded for, which decides how closely they must fit.
Purpose = Literal["resume", "evaluate", "finetune"]
_NOT_STRICT = "pass strict=False, or add {type: LoadCheckpointHook, strict: false} to train.hooks."


@dataclass
class WeightFit:
    """How a file's keys compare with the model's. `reshaped` has both shapes of each key, as text."""

    matched: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    reshaped: dict[str, str] = field(default_factory=dict)

    def table(self) -> str:
        """A line for each kind of key that does not fit. It is empty if all do."""
        reshaped = [f"{key} ({shapes})" for key, shapes in self.reshaped.items()]
        rows = {"missing": self.missing, "unexpected": self.unexpected, "reshaped": reshaped}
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
            if has_own_loader(module)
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
            fit.reshaped[key] = f"file {shapes[0]}, model {shapes[1]}"
    absent = [key for key in live if key not in saved and key not in left_out and not nn.parameter.is_lazy(live[key])]
    # A format that stores a tied tensor once has only one of its names.
    filled = {_memory(live[key]) for key in fit.matched} if absent else set()
    fit.missing = [key for key in absent if _memory(live[key]) not in filled]
    return fit


def buffer_names(model: nn.Module) -> set[str]:
    """The keys of all the model's buffers. A file may have one that the model computes and no longer stores."""
    with unwrapped(model) as plain:
        return {name for name, _ in plain.named_buffers(remove_duplicate=False)}


def backbone_gaps(model: nn.Module, saved: Mapping[str, Any], fit: WeightFit, new: Collection[str]) -> list[str]:
    """The parameters that `saved` leaves without values, although they are no new head's or adapter's.

    `new` are the keys that a library knows to be an adapter's.
    """
    unfilled = {*fit.missing, *fit.reshaped}
    if not unfilled:
        return []
    parameters = named_parameters(model, aliases=True)
    shapes = {key: tuple(each.shape) for key, each in parameters.items() if _shape(each) is not None and key not in new}
    relevant = {*shapes, *fit.unexpected}
    file = {key: tuple(saved[key].shape) for key in saved if key in relevant and _shape(saved[key]) is not None}
    tables = (nn.Embedding, nn.EmbeddingBag)
    lookups = {f"{prefix}weight" for prefix, module in named_modules(model) if isinstance(module, tables)}
    return not_new(shapes, unfilled, file, lookups)


def check_ties(live: Mapping[str, Any], saved: Mapping[str, Any], fit: WeightFit, source: str) -> None:
    """Refuse a file that has two values for a tensor which the model has once. One would overwrite the other."""
    firsts: dict[Any, str] = {}
    for key in fit.matched:
        first = firsts.setdefault(_memory(live[key]), key)
        one, other = saved[first], saved[key]
        if first == key or not all(type(each) is torch.Tensor for each in (one, other)) or live[key].is_meta:
            continue
        if identity(one) != identity(other) and not torch.equal(one.nan_to_num(), other.nan_to_num().to(one.dtype)):
            raise CheckpointError(
                f"{source} has different values for {first} and {key}, which are one tensor in this model. Build the "
                f"model without that tie. To give both the second one's, {_NOT_STRICT}"
            )


def check(
    fit: WeightFit, source: str, purpose: Purpose, strict: bool | None, logger: logging.Logger, gaps: Collection[str]
) -> None:
    """Raise CheckpointError if the file `source` fits too badly, and else log what is skipped.

    Unless `strict` is given, the purpose decides. A resume and an evaluation need the same keys. Fine-tuning allows the
    file to have more, and to lack a new head or adapter, but to leave no `gaps` in the backbone. A file of which
    nothing fits is always refused.
    """
    table = fit.table()
    if not table:
        return
    if not fit.matched:
        raise CheckpointError(f"{source} has no weights that fit this model:\n{table}")
    if strict or (strict is None and (purpose != "finetune" or gaps)):
        advice = f"To skip these keys, {_NOT_STRICT}"
        if purpose == "resume" and fit.unexpected:
            advice = (
                "If the saved run changed its model while it trained, make that change before you resume. "
                "Pass strict=False only to skip these keys: the layers then keep the values that they have now."
            )
        elif strict is None and purpose == "finetune":
            advice = (
                f"That is more than a new head or adapter: {first_few(gaps)} would train from the values that the "
                f"model was built with. If that is meant, {_NOT_STRICT}"
            )
        raise CheckpointError(f"{source} does not fit this model:\n{table}\n{advice}")
    logger.info(f"Loaded {len(fit.matched)} tensors from {source}, and skipped:\n{table}")


def is_narrow(value: Any) -> bool:
    """Whether `value` is a tensor of 16-bit floats, whole or in shards."""
    return getattr(value, "dtype", None) in NARROW_TYPES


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
        matched = compare(live, saved, resizable=resizable_buffers(plain)).matched
        is_watched = _has_loading_code(plain)
        for key in matched:
            is_own = is_sharded(live[key]) or _memory(live[key]) in own  # An empty shard has no address.
            if _shape(live[key]) is not None and _shape(saved[key]) == _shape(live[key]) and is_own:
                copy_into(live[key], saved[key])
                # What no code needs to see is left out, since torch searches all keys for each layer.
                if is_watched or key.endswith("_extra_state"):
                    values[key] = live[key]  # Copying a tensor to itself costs nothing.
            else:
                values[key] = decode(saved[key], owned)
        plain.load_state_dict(values, strict=False)
    return matched


def _has_loading_code(model: nn.Module) -> bool:
    """Whether any code but that of torch's own layers sees what the model loads."""
    is_overridden = not is_of_torchs_layers(model.load_state_dict)
    return is_overridden or any(has_own_loader(module) or has_load_hooks(module) for module in model.modules())


def widen_like(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give 32 bits to each 16-bit weight or buffer that has them in `saved`. The tensors stay the same objects.

    Raises CheckpointError, before it changes any, if one of them is sharded.
    """
    with unwrapped(model) as plain:
        tensors = chain(plain.named_parameters(remove_duplicate=False), plain.named_buffers(remove_duplicate=False))
        wide = {key for key, value in saved.items() if getattr(value, "dtype", None) is torch.float32}
        due = {key: tensor for key, tensor in tensors if key in wide and is_narrow(tensor)}
    sharded = [key for key, tensor in due.items() if is_sharded(tensor)]
    if sharded:
        raise CheckpointError(
            f"The checkpoint has {first_few(sharded)} in fp32, and the sharded model has 16 bits there, so loading "
            "would round them. Call .float() on these layers when the model is built."
        )
    for tensor in due.values():
        tensor.data = tensor.data.float()


def as_averages(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Copies of saved averages, placed, sharded and tied as the model's parameters are, with 32 bits at least."""
    copies: dict[nn.Parameter, torch.Tensor] = {}
    result = {}
    for name, parameter in named_parameters(model, aliases=True).items():
        if name in saved and saved[name].shape == parameter.shape:
            if parameter not in copies:
                dtype = torch.float32 if is_narrow(parameter) else parameter.dtype
                copies[parameter] = torch.empty_like(parameter.detach(), dtype=dtype)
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
