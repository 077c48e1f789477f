"""Which parameters a selection of the config means, and which group each of them falls into."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import combinations

from torch import nn

from ..config.schema import ParamGroup, Selection
from ..errors import ConfigError, first_few, nearest
from ..wrappers import named_parameters


def has_conditions(selection: Selection) -> bool:
    """Whether a selection narrows the parameters at all."""
    return (selection.match, selection.min_ndim, selection.max_ndim) != (None, None, None)


def fits(selection: Selection, name: str, parameter: nn.Parameter) -> bool:
    """Whether a parameter of this name meets the conditions."""
    return _fits_name(selection, name) and _fits_ndim(selection, name, parameter)


def select(selection: Selection, model: nn.Module) -> dict[nn.Parameter, None]:
    """The parameters that meet the conditions, in the model's order. A tied one may fit by any of its names."""
    named = named_parameters(model, aliases=True)
    fitting = {each for name, each in named.items() if fits(selection, name, each)}
    return dict.fromkeys(parameter for parameter in named.values() if parameter in fitting)


def check_matches(selection: Selection, model: nn.Module) -> None:
    """Refuse a selection that means no parameter, or has a pattern that fits no name."""
    names = list(named_parameters(model, aliases=True))
    for pattern in _patterns(selection):
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ConfigError(f"{pattern!r} matches no parameter.{_advice(pattern, names)}")
    if not select(selection, model):
        raise ConfigError(f"{describe(selection)} matches no parameter.")


def describe(selection: Selection) -> str:
    """A selection as a short name, for the log and for errors."""
    parts = ["|".join(_patterns(selection))]
    parts += [
        f"{key}_{getattr(selection, key)}" for key in ("min_ndim", "max_ndim") if getattr(selection, key) is not None
    ]
    return ",".join(filter(None, parts)) or "*"


def first_matches(rules: Sequence[ParamGroup], model: nn.Module) -> dict[nn.Parameter, int]:
    """For each parameter that a rule matches, the index of the first that does."""
    return {parameter: index for index, rule in reversed(list(enumerate(rules))) for parameter in select(rule, model)}


def check_disjoint(claims: Mapping[str, Collection[nn.Parameter]], model: nn.Module) -> None:
    """Refuse optimizers that share a parameter. `claims` has each one's, by its name."""
    for (first, ours), (second, theirs) in combinations(claims.items(), 2):
        if both := set(ours).intersection(theirs):
            names = [name for name, parameter in named_parameters(model).items() if parameter in both]
            raise ConfigError(
                f"The optimizers {first!r} and {second!r} both have {first_few(names) or 'a parameter'}, which would "
                "be updated twice. Narrow the choice of one, or let it choose nothing and so get the rest."
            )


def _patterns(selection: Selection) -> list[str]:
    return [selection.match] if isinstance(selection.match, str) else selection.match or []


def _fits_name(selection: Selection, name: str) -> bool:
    return selection.match is None or any(fnmatchcase(name, pattern) for pattern in _patterns(selection))


def _fits_ndim(selection: Selection, name: str, parameter: nn.Parameter) -> bool:
    if selection.min_ndim is None and selection.max_ndim is None:
        return True
    if nn.parameter.is_lazy(parameter):
        raise ConfigError(f"{name} is lazy, and has no dimensions before its first batch. Choose it by `match`.")
    too_many = selection.max_ndim is not None and parameter.ndim > selection.max_ndim
    return parameter.ndim >= (selection.min_ndim or 0) and not too_many


def _advice(pattern: str, names: list[str]) -> str:
    """What the user may have meant by a pattern that fits no name."""
    bare = pattern.strip("*.^$")
    for wider in (f"{bare}.*", f"*.{bare}", f"*{bare}*"):
        if any(fnmatchcase(name, wider) for name in names):
            return f" A pattern must fit the whole name, and * stands for any text. Did you mean {wider!r}?"
    if near := nearest(bare, {name.partition(".")[0] for name in names if "." in name}):
        return f" Did you mean '{near}.*'?"
    return f" The model has {first_few(names, 6)}."
