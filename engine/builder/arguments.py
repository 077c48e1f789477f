"""Checks the arguments that a config gives a component against its signature and annotations.

Only what a file can hold is checked: scalars, and lists and mappings of them. Any other object passes as it is.
"""

from __future__ import annotations

import collections.abc
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from ..config.other_names import hint_for
from ..config.paths import ConfigPath
from ..config.schema import describe

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_SCALARS = (bool, int, float, str, Path, type(None))
_CONTAINERS = (list, tuple, dict, collections.abc.Sequence, collections.abc.Mapping, collections.abc.Iterable)
_TENSOR_OR_NONE = list[float] | None


# Hooks build requests and evaluations build metrics while a run goes on, so the checks are cached.
@functools.lru_cache(256)
def parameters(factory: Callable[..., Any]) -> tuple[Mapping[str, inspect.Parameter], bool]:
    """The arguments that `factory` takes by name, and whether it takes any others."""
    try:
        listed = inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return {}, True
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed.values())
    return types.MappingProxyType({name: each for name, each in listed.items() if each.kind in _NAMED}), is_open


def check_arguments(
    factory: Callable[..., Any], given: Mapping[str, Any], supplied: Collection[str], place: ConfigPath
) -> dict[str, Any]:
    """Check the arguments for `factory`, and convert them to the types that it declares.

    Args:
        factory: The class or function that will be called.
        given: The config's arguments.
        supplied: The names of those that the caller will add.
        place: Where in the config they are, for errors.

    Raises:
        ConfigError: An argument is unknown, missing, or of the wrong type.
    """
    name = getattr(factory, "__name__", repr(factory))
    known, is_open = parameters(factory)
    for key in given:
        if not isinstance(key, str) or (key not in known and not is_open):
            raise place.error(f"{name} has no argument {key!r}.{hint_for(key, set(known) - set(supplied))}")
    for key, parameter in known.items():
        if parameter.default is parameter.empty and key not in given and key not in supplied:
            raise place.error(f"{name} needs the argument {key!r}.")
    checked = dict(given)
    for key in given.keys() & known.keys():
        if given[key] is not known[key].default:  # Much code has `size: int = None`.
            checked[key] = _convert(given[key], _adapter(factory, key), place / key)
            if isinstance(checked[key], list) and data_type(factory, known[key]) is _TENSOR_OR_NONE:
                checked[key] = _as_tensor(checked[key])
    return checked


def _as_tensor(numbers: list[float]) -> Any:
    import torch

    return torch.tensor(numbers, dtype=torch.get_default_dtype())


def data_type(factory: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """The part of an argument's annotation that a config file can express, or `Any` if that can't be told."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        owners = getattr(factory, "__mro__", [factory])[::-1]
        names = {key: value for owner in owners for key, value in vars(sys.modules.get(owner.__module__, sys)).items()}
        try:
            annotation = eval(annotation, names)  # What typing.get_type_hints does, for one argument.
        except Exception:
            return Any
    return _expressible(annotation)


def _expressible(annotation: Any) -> Any:
    """Reduce an annotation to scalars and containers of them. Whatever else it allows becomes `Any`."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        # torch's `lr: float | Tensor`: a file can't hold a tensor.
        kept = tuple(_expressible(member) for member in members if getattr(member, "__name__", "") != "Tensor")
        if kept == (type(None),):  # A loss's `weight: Tensor | None`, for which it holds a list.
            return _TENSOR_OR_NONE
        return Any if Any in kept else Union[kept]  # noqa: UP007
    if origin is Literal or annotation in _SCALARS or annotation in _CONTAINERS[:3]:
        return annotation
    if origin in _CONTAINERS and members:
        container = list if origin is collections.abc.Iterable else origin
        return container[tuple(member if member is ... else _expressible(member) for member in members)]
    return Any


@functools.lru_cache(1024)
def _adapter(factory: Callable[..., Any], name: str) -> TypeAdapter[Any]:
    return TypeAdapter(data_type(factory, parameters(factory)[0][name]))


def _convert(value: Any, adapter: TypeAdapter[Any], place: ConfigPath) -> Any:
    """Return `value` if it has the adapter's type, or else convert it if that keeps its meaning, or else raise."""
    if not _is_data(value):
        return value
    try:
        adapter.validate_python(value, strict=True)
        return value
    except ValidationError as error:
        # Lax mode gives a tuple for a list, 1000 for 1e3, a path for text and 1 for JSON's key "1".
        with contextlib.suppress(ValidationError):
            converted = adapter.validate_python(value)
            if not _changes_meaning(value, converted):
                return converted
        raise place.error(describe(error, place)) from None


def _is_data(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in _SCALARS


def _changes_meaning(value: Any, converted: Any) -> bool:
    """Whether a conversion is one that the user would not expect, such as of `"5"` to 5, or of `true` to 1."""
    if isinstance(value, dict) and isinstance(converted, dict):
        return _changes_meaning(list(value.values()), list(converted.values()))
    if isinstance(value, (list, tuple)) and isinstance(converted, (list, tuple)):
        return len(value) != len(converted) or any(map(_changes_meaning, value, converted))
    if isinstance(value, str):
        return not isinstance(converted, (str, Path))
    return isinstance(value, bool) != isinstance(converted, bool)
