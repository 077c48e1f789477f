"""The objects of the user's that make up a job, and which record each of their parts gets."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from ..torch_private import gradient_hooks_of, hooks_of, own_buffers, own_children, own_parameters
from ..trees import KeyPath
from ..wrappers import is_sharded, named_modules
from .attributes import (
    ENGINE,
    LONG,
    LONG_IN_DATASET,
    Found,
    Kind,
    attributes_of,
    find_job_state,
    has_state,
    kind_of,
    name_of_path,
    package_of,
)
from .marks import has_values, is_scalar
from .packing import Names
from .records import Attributes, Contents, Declared, Draws, Gradient, Record, Values, ignored_in_modules


@dataclass
class Job:
    """The user's objects.

    Attributes:
        roots: Those whose state is wanted, by name.
        outside: Those whose state has another owner, by name. A root may refer to them.
        models: The roots whose weights, buffers, extra state and modes a checkpoint has anyway.
        datasets: The roots that samples are read from, which may keep a cache.
        streams: The roots under which a `state_dict` is a position in a pass, and so does not count as state.
    """

    roots: dict[str, Any]
    outside: dict[str, Any] = field(default_factory=dict)
    models: Collection[str] = ()
    datasets: Collection[str] = ()
    streams: Collection[str] = ()


def records_of(job: Job, names: Names) -> list[Record]:
    """A record for each object that can change, not yet noted. It gives `names` all that state may refer to."""
    for name, value in job.outside.items():
        names.add(name, value)
    saved = {module for name in job.models for _, module in named_modules(job.roots[name])}
    holders: dict[KeyPath, str] = {}
    records: list[Record] = []
    for path, kind, value in _without_declared(job, saved):
        if names.of(value) is not None or kind is Kind.TUPLE:
            continue
        name, root = names.add(name_of_path(path), value), path[0]
        if kind in (Kind.MODULE, Kind.OBJECT, Kind.COMPONENT):
            holders[path] = name
        holder = next((holders[path[:end]] for end in range(len(path), 0, -1) if path[:end] in holders), root)
        if kind is Kind.MODULE:
            records += _records_of_module(value, name, root, names, is_saved=value in saved)
        elif kind in (Kind.OBJECT, Kind.COMPONENT):
            record = (Declared if _declares_state(job, path, value) else Attributes)(value, name, root, holder)
            record.is_nested = kind is Kind.OBJECT
            records.append(record)
        elif kind in (Kind.DICT, Kind.COLLECTION):
            records.append(Contents(value, name, root, holder))
        elif kind is Kind.GENERATOR:
            records.append(Draws(value, name, root, holder))
        elif _can_change(value) and not (kind is Kind.BUFFER and names.objects[holder] in saved):
            records.append(Values(value, name, root, holder))
    records += [each for record in records for each in _name_the_rest(record, names)]
    tensors = [each for each in records if isinstance(each, Values) and _may_get_gradient(each.live)]
    return records + [Gradient(each.live, f"{each.name}.grad", each.root, each.holder) for each in tensors]


def _records_of_module(module: nn.Module, name: str, root: str, names: Names, *, is_saved: bool) -> list[Record]:
    """One that no checkpoint has, such as a teacher in a hook, has its weights and its tables recorded too."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    attributes = Attributes(module, name, root, name)
    attributes.ignored = ignored_in_modules(has_saved_modes=is_saved)
    records: list[Record] = [] if is_saved and _has_extra_state(module) else [attributes]
    for key, parameter in own_parameters(module).items():
        if parameter is not None and names.of(parameter) is None:
            label = names.add(f"{name}.{key}", parameter)
            records += [Values(parameter, label, root, name)] if not is_saved and _can_change(parameter) else []
    if not is_saved and not hasattr(type(module), "reshard"):  # FSDP swaps the parameters at each call.
        tables = {
            "parameters": own_parameters(module),
            "buffers": own_buffers(module),
            "children": own_children(module),
        }
        records += [Contents(table, names.add(f"{name}.{key}()", table), root, name) for key, table in tables.items()]
    return records


def _name_the_rest(record: Record, names: Names) -> list[Record]:
    """Name what an object holds and the walker does not list, such as a function. A loose parameter gets a record."""
    live = record.live
    held: dict[Any, Any] = {}
    if isinstance(record, Attributes):
        held = attributes_of(live)
        if isinstance(live, nn.Module):
            held |= {f"hook {index}": each for index, each in enumerate(functions_of(live).values())}
    elif isinstance(record, Contents) and len(live) <= LONG and not isinstance(live, set):
        held = dict(live) if isinstance(live, dict) else dict(enumerate(live))
    records: list[Record] = []
    for key, value in held.items():
        # A text needs a name only if it is a secret, which is then not stored when its container is.
        is_wanted = type(value) is str if isinstance(live, dict) and is_scalar(value) else not is_scalar(value)
        is_walked = kind_of(type(value)) in (Kind.DICT, Kind.COLLECTION)  # It has a name unless it is a row of data.
        is_row = (
            isinstance(record, Contents)
            and (is_walked or len(held) > LONG_IN_DATASET)
            and not isinstance(value, nn.Parameter)
        )
        if is_wanted and not is_row and not isinstance(value, tuple) and names.of(value) is None:
            name = names.add(name_of_path((record.name, key)), value)
            if isinstance(value, nn.Parameter) and _can_change(value):
                records.append(Values(value, name, record.root, record.holder))
    return records


def _without_declared(job: Job, saved: Collection[nn.Module]) -> Iterator[Found]:
    """What the walker finds, but for what lies inside an object that says by itself what its state is."""
    closed: dict[int, set[KeyPath]] = {}  # By their length.
    for path, kind, value in find_job_state(job.roots, job.outside.values()):
        if any(path[:length] in some for length, some in closed.items()):
            continue
        yield path, kind, value
        if kind is Kind.MODULE and value in saved and _has_extra_state(value):
            closed.setdefault(len(path) + 1, set()).update((*path, key) for key in attributes_of(value))
        elif kind in (Kind.OBJECT, Kind.COMPONENT) and _declares_state(job, path, value):
            closed.setdefault(len(path), set()).add(path)


def _declares_state(job: Job, path: KeyPath, value: Any) -> bool:
    return path[0] not in job.streams and has_own_state(value)


def has_own_state(value: Any) -> bool:
    """Whether a class of the user's says what its state is. torch's optimizers go by their attributes."""
    methods = (getattr(type(value), name, Job) for name in ("state_dict", "load_state_dict"))
    return all(package_of(each) not in ("torch", ENGINE) for each in methods) and has_state(value)


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def _can_change(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not isinstance(value, np.memmap)
    return has_values(value) and not value.is_inference() and value.grad_fn is None


def _may_get_gradient(value: Any) -> bool:
    is_trainable = isinstance(value, nn.Parameter) or getattr(value, "requires_grad", False)
    return is_trainable and not is_sharded(value)


def functions_of(module: nn.Module) -> dict[int, Any]:
    """By id, a module's forward and backward hooks, those of its weights, and a `forward` that code has given it."""
    if isinstance(module, torch.jit.ScriptModule):
        return {}
    functions = [each for hooks in hooks_of(module).values() for each in hooks]
    functions += [each for weight in own_parameters(module).values() for each in gradient_hooks_of(weight)]
    return {id(each): each for each in [*functions, vars(module).get("forward")] if each is not None}
