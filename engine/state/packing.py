"""Turns the values in the user's attributes into data for a checkpoint, and that into values again.

Numbers, text, tensors, arrays and lists of scalars stay as they are. Anything else becomes a dict whose key `is` says
what it was, such as `{"is": "tuple", "items": [1, 2]}`. An object that every start of the job builds is stored by its
name alone, so whatever refers to it does so again after a resume.

Unpacking imports nothing and calls no constructor of the user's. It finds classes and functions by name in the modules
that the program has imported, and takes none from Python's own library.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import swa_utils

from .. import libraries
from ..redaction import hide, hide_in_urls, holds_credential, is_secret
from ..torch_private import renew_weight_lists, without_weak_references
from ..wrappers import is_sharded, local, offset_of
from .attributes import ENGINE, Kind, generator_state, kind_of, left_out, namespace_of, package_of, set_generator_state
from .marks import SCALARS, has_values, is_scalar
from .savepoint import memory_of, write_into
from .withheld import Withheld

_CONTAINERS: tuple[Any, ...] = (OrderedDict, defaultdict, dict, list, deque, set)  # A subclass before its base.
_BUILT_IN = {kind.__name__: kind for kind in (*_CONTAINERS, int, float, str, bool)}
_GENERATORS = {"python": random.Random, "legacy": np.random.RandomState}
# Each makes a function for an `AveragedModel`, whose closure has its arguments alone.
_AVERAGINGS = {
    name: getattr(swa_utils, name)
    for name in ("get_ema_multi_avg_fn", "get_swa_multi_avg_fn", "get_ema_avg_fn", "get_swa_avg_fn")
}
_MANY = 256  # So many numbers in a list are stored as an array, which is quicker.
_DEEPEST = 100
_CLASS_OF = "class of"
_PURE = ("torch.nn.", "torch.optim.")  # The parts of torch whose functions only compute.


class UnstorableError(Exception):
    """A value can't be stored, or what was stored can't be made in this program."""


class Names:
    """The objects that every start of the job builds, by names that are the same in each.

    Attributes:
        tables: By its name, the first items of each long container. Those go by their positions.
    """

    def __init__(self) -> None:
        self.tables: dict[str, list[Any]] = {}
        self._positions: dict[str, dict[int, int]] = {}
        self.objects: dict[str, Any] = {}
        self._by_id: dict[int, str] = {}

    def add(self, name: str, value: Any) -> str:
        """Name an object, unless it has a name already. Returns its name, which has a number if `name` was taken."""
        if id(value) not in self._by_id:
            free, count = name, 1
            while free in self.objects:
                count += 1
                free = f"{name}#{count}"
            self.objects[free] = value
            self._by_id[id(value)] = free
        return self._by_id[id(value)]

    def of(self, value: Any) -> str | None:
        return self._by_id.get(id(value))

    def among_rows(self, items: list[Any]) -> tuple[str, list[int]] | None:
        """If all of them are items of one table, such as the samples that a curriculum has picked: which."""
        for name, rows in self.tables.items():
            if type(rows[0]) is type(items[0]):
                if name not in self._positions:
                    self._positions[name] = dict(zip(map(id, rows), range(len(rows)), strict=True))
                with contextlib.suppress(KeyError):
                    return name, [self._positions[name][id(item)] for item in items]
        return None

    @functools.cached_property
    def classes(self) -> dict[str, type]:
        """Those of the objects, among which may be some that no module has, since a function defines them."""
        return {_name_of_code(kind): kind for kind in set(map(type, self.objects.values()))}

    def name_of_code(self, code: Any) -> str | None:
        """The name by which `code` finds it. A class that is made as the program runs goes by one of its instances."""
        name = _name_of_code(code)
        if self.code(name) is code:
            return name
        return next((f"{_CLASS_OF}:{name}" for name, each in self.objects.items() if type(each) is code), None)

    def code(self, name: str) -> Any:
        """The class or function that has this name, if a checkpoint may refer to it. Else None."""
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = inspect.getattr_static(found, part, None)
        found = found.__func__ if isinstance(found, staticmethod) else self.classes.get(name, found)
        found = type(self.objects.get(path)) if module == _CLASS_OF else found
        if isinstance(found, type):
            is_data = kind_of(found) not in (None, Kind.RESOURCE) or issubclass(found, enum.Enum)
            return found if is_data or found in _BUILT_IN.values() else None
        if module == "torch" or module.startswith("torch."):  # Only its operators.
            is_operator = inspect.isbuiltin(found) and module in ("torch", "torch._C._nn")
            return found if is_operator or (inspect.isfunction(found) and module.startswith(_PURE)) else None
        is_own = inspect.isfunction(found) and found.__module__ == module
        return found if is_own and package_of(found) not in sys.stdlib_module_names else None


def _name_of_code(code: Any) -> str:
    path = code.__name__ if inspect.isbuiltin(code) else getattr(code, "__qualname__", "")
    return f"{getattr(code, '__module__', None)}:{path}"


def has_secret(key: Any, value: Any, *, may_be_data: bool = False) -> bool:
    """Whether a text, which stands under `key`, is a secret or has one in it.

    Text that `may_be_data`, as that in a pool of web pages is, is not taken for one by a mere `password=`.
    """
    text = value.decode("latin-1") if type(value) is bytes else value
    if type(text) is not str:
        return False
    is_word = key == "token" and len(text) < 12 and text.isalpha()  # Of a vocabulary.
    if (is_secret(key, text) and not is_word) or holds_credential(text):
        return True
    return not may_be_data and hide(text) != hide_in_urls(text)


class Packer:
    """Packs the values of one checkpoint. An object that occurs twice among them comes back as one.

    Args:
        names: The objects to store by name.
        copies: Whether to copy tensors and arrays. Else the result shares them with the live values.
        accepts: Says whether an object that has no name may be packed.
    """

    def __init__(self, names: Names, *, copies: bool, accepts: Callable[[Any], bool] = lambda value: True) -> None:
        self._names = names
        self._accepts = accepts
        self._copies = copies
        self._packed: dict[int, tuple[str, Any]] = {}  # By id, each new object's label. It is kept alive.
        self._entry = ""
        self._count_before = 0
        self._keeps_views = True

    @functools.cached_property
    def _weights(self) -> dict[int | None, str]:
        """The names of the whole parameters, by the address of their memory."""
        named = ((name, each) for name, each in self._names.objects.items() if type(each) is nn.Parameter)
        return {memory_of(each): name for name, each in named if memory_of(each)}

    def pack(self, entry: str, key: Any, value: Any, *, keeps_views: bool = True) -> Any:
        """The data for `value`, which stands under `key` and is stored as `entry`. Raises `UnstorableError`.

        With `keeps_views`, a tensor that shares a weight's memory comes back as such, and has no values of its own.
        """
        self._entry = entry
        self._keeps_views = keeps_views
        self._count_before = len(self._packed)
        try:
            return self._pack(value, key, 0)
        except UnstorableError:
            while len(self._packed) > self._count_before:
                self._packed.popitem()
            raise

    def _pack(self, value: Any, key: Any, depth: int) -> Any:
        """A value as plain data, in which the key `is` tells its kind.

        An object that every start builds is stored by its name. One that was packed before is stored by its label, so
        that it comes back as one object. Raises UnstorableError for what can't be stored.
        """
        if is_scalar(value) and not has_secret(key, value, may_be_data=depth > 0):
            return value
        is_tuple = isinstance(value, (tuple, frozenset))
        name = None if is_tuple else self._names.of(value)
        if name is not None:
            return {"is": "named", "name": name}
        if id(value) in self._packed:
            return {"is": "same", "as": self._packed[id(value)][0]}
        if is_scalar(value) or depth > _DEEPEST or not self._accepts(value):
            raise UnstorableError
        if is_tuple:
            named = {"class": self._code(type(value))} if hasattr(value, "_fields") else {}
            kind = "tuple" if isinstance(value, tuple) else "frozenset"
            return {"is": kind, "items": self._items(list(value), key, depth), **named}
        if type(value) is Withheld:
            inner = self._pack(value.withheld_value, key, depth + 1)
            return {"is": "withheld", "value": inner, "why": value.withheld_message} if value.withheld_lasts else inner
        label = f"{self._entry}#{len(self._packed) - self._count_before}"
        self._packed[id(value)] = label, value
        return {"label": label, **self._pack_new(value, key, depth + 1)}

    def _pack_new(self, value: Any, key: Any, depth: int) -> dict[str, Any]:
        """The content of an object that training has made. Functions and classes are stored by their names."""
        kind = kind_of(type(value))
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return self._pack_values(value)
        if kind is Kind.GENERATOR:
            return _pack_generator(value)
        if kind in (Kind.DICT, Kind.COLLECTION):
            return self._pack_container(value, key, depth)
        if kind in (Kind.OBJECT, Kind.COMPONENT, Kind.MODULE):
            _blank(type(value))
            return {"is": "object", "class": self._code(type(value)), "attributes": self._attributes(value, depth)}
        if isinstance(value, enum.Enum):
            return {"is": "member", "class": self._code(type(value)), "name": value.name}
        if type(value) is MethodType and hasattr(type(value.__self__), value.__name__):
            return {"is": "method", "of": self._pack(value.__self__, None, depth), "name": value.__name__}
        if type(value) is functools.partial:
            return {"is": "partial", "items": self._items([value.func, value.args, value.keywords], None, depth)}
        maker = _name_of_code(value).removeprefix(f"{swa_utils.__name__}:").partition(".<locals>")[0]
        if maker in _AVERAGINGS:
            arguments = inspect.getclosurevars(inspect.unwrap(value)).nonlocals
            return {"is": "averaging", "by": maker, "arguments": dict(arguments)}
        return {"is": "code", "name": self._code(value)}

    def _pack_values(self, value: Any) -> dict[str, Any]:
        """An array or a tensor. A view of a weight is stored as its place in that, and so stays a view."""
        if isinstance(value, np.ndarray):
            if isinstance(value, np.memmap) or (value.dtype.hasobject and not all(map(is_scalar, value.flat))):
                raise UnstorableError
            return {"is": "values", "values": value.copy() if self._copies else value}
        if not has_values(value):
            raise UnstorableError
        weight = self._weights.get(memory_of(value)) if self._keeps_views and type(value) is torch.Tensor else None
        if weight is not None and value.dtype is self._names.objects[weight].dtype:
            offset = value.storage_offset() - self._names.objects[weight].storage_offset()
            return {"is": "view", "of": weight, "shape": [*value.shape], "strides": [*value.stride()], "offset": offset}
        packed = {"is": "values", "values": value.detach().clone() if self._copies else value.detach()}
        if is_sharded(value):
            packed["like"] = self._sharded_like(value)
        if isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
            packed |= {"requires_grad": value.requires_grad, "is_parameter": isinstance(value, nn.Parameter)}
            if value.grad is not None and not is_sharded(value):
                packed["grad"] = value.grad.clone() if self._copies else value.grad
        return packed

    def _sharded_like(self, tensor: Any) -> str:
        """The name of a tensor that is cut in the same way. After a resume, that says how this one is to be cut."""
        for name, other in self._names.objects.items():
            if is_sharded(other) and (other.shape, other.placements) == (tensor.shape, tensor.placements):
                return name
        raise UnstorableError

    def _pack_container(self, value: Any, key: Any, depth: int) -> dict[str, Any]:
        """A list, a set, a deque or a dict. For a subclass, its class and its attributes go along."""
        base = next(base for base in _CONTAINERS if isinstance(value, base))
        packed: dict[str, Any] = {"is": base.__name__}
        if type(value) is not base:
            packed |= {"class": self._code(type(value)), "attributes": self._attributes(value, depth)}
        if base is deque:
            packed["maxlen"] = value.maxlen
        if base is defaultdict:
            packed["factory"] = self._pack(value.default_factory, None, depth)
        if not isinstance(value, dict):
            return packed | {"items": self._items(list(value), key, depth)}
        pairs = list(base.items(value))
        keys = self._items([key for key, _ in pairs], None, depth)
        if any(type(item) in (str, bytes) for _, item in pairs):  # Their keys say whether they are secrets.
            return packed | {"keys": keys, "items": [self._pack(item, key, depth) for key, item in pairs]}
        return packed | {"keys": keys, "items": self._items([item for _, item in pairs], None, depth)}

    def _items(self, items: list[Any], key: Any, depth: int) -> Any:
        types = set(map(type, items))
        if len(items) >= _MANY and (types == {float} or (types == {int} and max(map(abs, items)) < 2**63)):
            return np.array(items)
        if types <= SCALARS - {str, bytes}:
            return items
        together = self._together(items, key, depth) if len(items) >= _MANY and len(types) == 1 else None
        return together or [self._pack(item, key, depth + 1) for item in items]

    def _together(self, items: list[Any], key: Any, depth: int) -> Any:
        """Many items of one type at once, if they are alike. A history has thousands, and training waits for this."""
        first = items[0]
        if rows := self._names.among_rows(items):
            return {"of": rows[0], "positions": np.array(rows[1])}
        if type(first) is str:
            return None if has_secret(key, "\n".join(set(items)), may_be_data=True) else items
        ids = set(map(id, items))
        if len(ids) < len(items) or not ids.isdisjoint(self._packed) or any(map(self._names.of, items)):
            return None
        if type(first) is torch.Tensor and first.layout is torch.strided and first.numel() <= _MANY:
            forms = {(each.shape, each.dtype, each.device, each.requires_grad and each.is_leaf) for each in items}
            with torch.no_grad():
                return (
                    {"stacked": torch.stack(items)}
                    if forms == {(first.shape, first.dtype, first.device, False)}
                    else None
                )
        if type(first) is dict and first and len(set(map(tuple, items))) == 1:
            columns = [self._items([each[name] for each in items], name, depth + 1) for name in first]
            return {"keys": self._items(list(first), None, depth), "columns": columns}
        if type(first) is tuple and first and len(set(map(len, items))) == 1:
            return {"columns": [self._items(list(column), key, depth + 1) for column in zip(*items, strict=True)]}
        return None

    def _attributes(self, value: Any, depth: int) -> dict[str, Any]:
        """Without the `forward` by which the engine has a layer computed twice, which a copy of the model gets too."""
        table = value.__getstate__() if libraries.is_metric(type(value)) else namespace_of(value)
        is_recomputed = package_of(type(table.get("forward"))) == ENGINE
        skipped = [*left_out(value), *(["forward"] if is_recomputed else [])]
        table = without_weak_references(table) if isinstance(value, nn.Module) else table
        return {name: self._pack(each, name, depth) for name, each in table.items() if name not in skipped}

    def _code(self, code: Any) -> str:
        name = self._names.name_of_code(code)
        if name is None:
            raise UnstorableError
        return name


def _pack_generator(generator: Any) -> dict[str, Any]:
    if type(generator) is torch.Generator:
        maker = generator.device.type
    elif type(generator) is np.random.Generator:
        maker = "numpy"
    else:
        maker = next((name for name, kind in _GENERATORS.items() if type(generator) is kind), "")
    if not maker:
        raise UnstorableError
    return {"is": "generator", "maker": maker, "state": generator_state(generator)}


def _blank(kind: Any, base: Any = object) -> Any:
    """An instance that no constructor has touched. A class that keeps its data in C refuses that."""
    base = next((each for each in kind.__mro__ if each.__name__ == "SimpleNamespace"), base)
    try:
        return base.__new__(kind)
    except TypeError:
        raise UnstorableError from None


class Unpacker:
    """Makes what one `Packer` has packed, in the same order. The results take over the tensors that they are given."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._made: dict[str, Any] = {}

    def unpack(self, packed: Any) -> Any:
        """The value. Raises `UnstorableError` if this program lacks an object or a class that it names."""
        if type(packed) is not dict:
            return packed
        kind = packed["is"]
        if kind == "named":
            return _look_up(self._names.objects, packed["name"])
        if kind == "same":
            return _look_up(self._made, packed["as"])
        if kind == "withheld":
            return Withheld(self.unpack(packed["value"]), packed["why"], lasting=True)
        if kind == "frozenset":
            return frozenset(self._items(packed["items"]))
        if kind == "tuple":
            return tuple.__new__(self._class(packed, tuple), self._items(packed["items"]))
        if kind == "object" or kind in _BUILT_IN:
            return self._fill(packed)
        made = self._made[packed["label"]] = self._make(packed)
        return made

    def _make(self, packed: Mapping[str, Any]) -> Any:
        """Build a packed value that is neither a container nor an object with attributes."""
        kind = packed["is"]
        if kind == "values":
            return self._values(packed)
        if kind == "view":
            weight = _look_up(self._names.objects, packed["of"]).detach()
            return weight.as_strided(packed["shape"], packed["strides"], weight.storage_offset() + packed["offset"])
        if kind == "averaging":
            return _look_up(_AVERAGINGS, packed["by"])(**packed["arguments"])
        if kind == "generator":
            return _make_generator(packed["maker"], packed["state"])
        if kind == "member":
            return _look_up(self._class(packed, enum.Enum).__members__, packed["name"])
        if kind == "method":
            owner = self.unpack(packed["of"])
            function = inspect.getattr_static(type(owner), packed["name"], None)
            if not inspect.isfunction(function):
                raise UnstorableError
            return MethodType(function, owner)
        if kind == "partial":
            function, arguments, keywords = self._items(packed["items"])
            return functools.partial(function, *arguments, **keywords)
        return self._code(packed["name"])

    def _values(self, packed: Mapping[str, Any]) -> Any:
        """An array or a tensor, sharded as the weight that it was `like`, and with its gradient if it had one."""
        values = packed["values"]
        if "like" in packed:
            like = _look_up(self._names.objects, packed["like"])
            values, saved = torch.empty_like(like.detach(), dtype=values.dtype), values
            fill(values, saved)
        if packed.get("is_parameter"):
            values = nn.Parameter(values, packed["requires_grad"])
        elif packed.get("requires_grad"):
            values.requires_grad_()
        if "grad" in packed:
            values.grad = packed["grad"]
        return values

    def _fill(self, packed: Mapping[str, Any]) -> Any:
        """A container or an object. It is made before its parts, which may refer to it."""
        base: Any = _BUILT_IN.get(packed["is"], object)
        made = self._made[packed["label"]] = _blank(self._class(packed, base), base)
        if base is deque:
            deque.__init__(made, (), packed["maxlen"])
        if base is defaultdict:
            made.default_factory = self.unpack(packed["factory"])
        for name, each in packed.get("attributes", {}).items():
            namespace_of(made)[name] = self.unpack(each)
        if libraries.is_metric(type(made)):
            made.__setstate__({})
        if isinstance(made, nn.RNNBase):
            renew_weight_lists(made)
        if "keys" in packed:
            for key, item in zip(self._items(packed["keys"]), self._items(packed["items"]), strict=True):
                base.__setitem__(made, key, item)
        elif "items" in packed:
            (set.update if base is set else base.extend)(made, self._items(packed["items"]))
        return made

    def _items(self, items: Any) -> list[Any]:
        """A container's items.

        Many that are alike are stored compactly: stacked, as positions in a dataset's table, or by columns.
        """
        if type(items) is not dict:
            return items.tolist() if isinstance(items, np.ndarray) else list(map(self.unpack, items))
        if "stacked" in items:
            return [each.clone() for each in items["stacked"]]
        if "positions" in items:
            rows = _look_up(self._names.tables, items["of"])
            if items["positions"].max() >= len(rows):
                raise UnstorableError
            return [rows[position] for position in items["positions"].tolist()]
        tuples = list(zip(*map(self._items, items["columns"]), strict=True))
        keys = self._items(items["keys"]) if "keys" in items else None
        return tuples if keys is None else [dict(zip(keys, each, strict=True)) for each in tuples]

    def _class(self, packed: Mapping[str, Any], base: type) -> Any:
        kind = self._code(packed["class"]) if "class" in packed else base
        if not isinstance(kind, type) or not issubclass(kind, base):
            raise UnstorableError
        return kind

    def _code(self, name: str) -> Any:
        code = self._names.code(name)
        if code is None:
            raise UnstorableError
        return code


def _look_up(table: Mapping[str, Any], name: str) -> Any:
    if name not in table:
        raise UnstorableError
    return table[name]


def _make_generator(maker: str, state: Any) -> Any:
    """A new generator in `state`. `maker` is the library that has made it, or for one of torch's its device."""
    generator: Any
    if maker == "numpy":
        kind = getattr(np.random, state["bit_generator"], None)
        if not isinstance(kind, type) or not issubclass(kind, np.random.BitGenerator):
            raise UnstorableError
        generator = np.random.Generator(kind())
    elif maker == "cuda" and not torch.cuda.is_available():
        raise UnstorableError
    else:
        generator = _GENERATORS[maker]() if maker in _GENERATORS else torch.Generator(maker)
    set_generator_state(generator, state)
    return generator


def fill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a tensor saved values. If it is sharded and they are whole, it takes its own part."""
    if not is_sharded(tensor):
        write_into(tensor, values.to(tensor.device))
        return
    part = local(tensor)
    if not is_sharded(values):
        values = values[
            tuple(slice(start, start + size) for start, size in zip(offset_of(tensor), part.shape, strict=True))
        ]
    part.copy_(local(values))
