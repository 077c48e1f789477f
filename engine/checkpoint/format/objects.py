"""The helper objects that some optimizers keep in their state, such as a projector, stored as data.

A file names an object's class and holds its attributes. Loading imports nothing and calls no constructor, and it makes
only classes from the packages that the live optimizer is made of.
"""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch

from ...errors import CheckpointError
from ...trees import KeyPath
from .encoding import OBJECT, TAG, decode, encode, refuse

_GENERATOR = "torch:Generator"


class ObjectEncoder:
    """Encodes the objects in one optimizer's state. Pass it to `encode` as `other`.

    It takes random generators, and the classes, functions, enum members and plain instances that `packages` define.
    Each gets a number, so that an object that occurs twice comes back as one.
    """

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = packages
        self._numbers: dict[int, int] = {}  # Each object's number in the file, by its id.
        self._open: set[int] = set()  # Those being encoded. To meet one again is a cycle, which is refused.

    @property
    def was_needed(self) -> bool:
        """Whether any object has been encoded."""
        return bool(self._numbers)

    def __call__(self, value: Any, path: KeyPath) -> Any:
        """Encode a generator, a class, a function, an enum's member or a plain object, and refuse anything else.

        Code is stored by its name, so it must be found again under that. An object that contains itself is refused.
        """
        head = {TAG: OBJECT, "number": self._numbers.setdefault(id(value), len(self._numbers))}
        if isinstance(value, torch.Generator):
            return {**head, "name": _GENERATOR, "device": value.device.type, "state": value.get_state()}
        code = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
        head["name"] = name = f"{code.__module__}:{code.__qualname__}"
        if _find(name, self._packages) is not code or id(value) in self._open:
            return refuse(value, path)
        if code is value:
            return head
        if isinstance(value, enum.Enum):
            return {**head, "value": encode(value.value, path)}
        if not _is_plain(type(value)):
            return refuse(value, path)
        self._open.add(id(value))
        attributes = encode(vars(value), path, self)
        self._open.remove(id(value))
        return {**head, "attributes": attributes}


class ObjectDecoder:
    """Rebuilds what `ObjectEncoder` has stored, from the classes of `packages`. GPU generators go to `device`."""

    def __init__(self, packages: Collection[str], device: torch.device) -> None:
        self._packages, self._device = packages, device
        self._made: dict[int, Any] = {}

    def decode(self, value: Any, leaf: Callable[[Any], Any]) -> Any:
        """Decode a state with its objects. `leaf` is applied to every other leaf, also inside the objects."""
        return decode(value, lambda each: self._object(each, leaf) if isinstance(each, dict) else leaf(each))

    def _object(self, stored: dict[str, Any], leaf: Callable[[Any], Any]) -> Any:
        if stored["number"] not in self._made:
            self._made[stored["number"]] = self._make(stored, leaf)
        return self._made[stored["number"]]

    def _make(self, stored: dict[str, Any], leaf: Callable[[Any], Any]) -> Any:
        """Build one object. An instance gets its attributes directly, without a call of its constructor."""
        if stored["name"] == _GENERATOR:
            if stored["device"] not in ("cpu", self._device.type):
                raise CheckpointError(f"The optimizer's state has a random generator that needs {stored['device']}.")
            generator = torch.Generator("cpu" if stored["device"] == "cpu" else self._device)
            return generator.set_state(stored["state"].cpu().clone())
        code = _find(stored["name"], self._packages)
        if "value" in stored and isinstance(code, enum.EnumMeta):
            return code(decode(stored["value"]))
        if "attributes" in stored and inspect.isclass(code) and _is_plain(code):
            made = object.__new__(code)
            vars(made).update(self.decode(stored["attributes"], leaf))
            return made
        if code is None or "value" in stored or "attributes" in stored:
            raise CheckpointError(
                f"The optimizer's state has a {stored['name'].replace(':', '.')}, and this optimizer's package does "
                "not. Install the version that saved it, or pass load_all_state=False."
            )
        return code


def _find(name: str, packages: Collection[str]) -> Any:
    """The class or function that a loaded module of `packages` defines under this name; else None."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module) if module.partition(".")[0] in packages else None
    for part in path.split("."):
        found = inspect.getattr_static(found, part, None)
    is_code = inspect.isclass(found) or inspect.isfunction(found)
    return found if is_code and found.__module__ == module else None  # Not what that module has only imported.


def _is_plain(kind: type) -> bool:
    """Whether its instances are their `__dict__` and nothing else."""
    own = [vars(base) for base in kind.__mro__[:-1]]
    special = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__")
    has_more = any(names.get("__slots__") or any(name in names for name in special) for names in own)
    return not has_more and any("__dict__" in names for names in own)
