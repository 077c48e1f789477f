"""Opens a `torch.save` file that names classes of other packages, without importing or calling any of them.

torch's restricted loader does the reading. Each class or function that it does not know gets an inert stand-in.
"""

from __future__ import annotations

import _compat_pickle
import pickletools
import re
import tempfile
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage import disk
from .old_format import repack

_CONTAINERS = {"collections.defaultdict": dict, "collections.deque": list}
_FILLS = {"SETITEM": dict, "SETITEMS": dict, "APPEND": list, "APPENDS": list}
_MARK = object()


class Opaque:
    """Stands in for an object, and only notes what it would have been built from."""

    origin = "object"
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any) -> Opaque:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


def unpickle(path: Path, shown: str, *, verify: bool) -> Any:
    """The content as containers, tensors and NumPy values. What only code could rebuild is left out."""
    try:
        with _as_archive(path) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            usage = _scan(archive, shown, verify)
            stand_ins: list[Any] = [
                (_stand_in(name, kind), spelling) for name, kind in usage.items() for spelling in _spellings(name)
            ]
            with torch.serialization.safe_globals([*stand_ins, Opaque]), disk.spelled(archive) as spelled:
                content = torch.load(spelled, map_location="cpu", weights_only=True, mmap=archive == path)
        if isinstance(content, Opaque) and not content.origin.startswith("numpy"):
            raise CheckpointError(
                f"{shown} holds a whole pickled {content.origin}, which only its own code can rebuild. "
                "Save its state_dict() instead."
            )
        return _plain(content, {})
    except (CheckpointError, OSError):
        raise
    except Exception as error:  # Bytes that are no pickle can make a parser raise anything.
        raise CheckpointError(f"{shown} is not a checkpoint that can be opened safely: {_cause(error)}.") from None


@contextmanager
def _as_archive(path: Path) -> Iterator[Path]:
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            yield path
            return
        file.seek(0)
        with tempfile.TemporaryDirectory() as folder:
            repack(file, archive := Path(folder, "repacked"))
            yield archive


def _cause(error: Exception) -> str:
    """Without torch's advice to turn the protection off."""
    text = str(error)
    if found := re.search(r"GLOBAL (\S+) whose module", text):
        return f"it would run {found[1]}"
    if "Unsupported operand" in text:
        return "it was not written by torch.save with its default pickle protocol"
    if "TorchScript" in text:
        return "it is a TorchScript program"
    lines = text.rpartition("WeightsUnpickler error:")[2].strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__


def _scan(path: Path, shown: str, verify: bool) -> dict[str, type | None]:
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
            # torch.load checks no CRC. torch.save can be told to write none, which leaves 0.
            for record in (record for record in records if verify and record.CRC):
                with archive.open(record) as stream:
                    while stream.read(2**22):
                        pass
            pickled = next((record for record in records if record.filename.partition("/")[2] == "data.pkl"), None)
            if pickled is None:
                raise CheckpointError(f"{shown} is not a checkpoint: it is a zip archive that torch did not write.")
            if not pickled.CRC:
                del pickled.CRC  # zipfile then checks none.
            with archive.open(pickled) as stream:
                return _usage(stream)
    except zipfile.BadZipFile as error:
        cause = "checksum mismatch" if "CRC" in str(error) else "the archive is cut short or broken"
        raise DamagedCheckpointError(f"{shown} is damaged ({cause}).") from None


def _usage(stream: IO[bytes]) -> dict[str, type | None]:
    """The globals that a pickle names, and whether it fills their instances like a dict or like a list.

    torch's loader fills only true dicts and lists, so a stand-in has to know beforehand which to be.
    This follows the pickle's stack, holding for each entry only the global that it came from.
    """
    usage: dict[str, type | None] = {}
    stack: list[Any] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        name, before = opcode.name, opcode.stack_before
        if name == "GLOBAL":
            stack.append(str(argument).replace(" ", ".", 1))
            usage.setdefault(stack[-1], _CONTAINERS.get(stack[-1]))
        elif name == "MARK":
            stack.append(_MARK)
        elif name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo.get(argument))
        else:
            count = len(before)
            if pickletools.markobject in before:
                while stack.pop() is not _MARK:
                    pass
                count = before.index(pickletools.markobject)
            taken = [stack.pop() for _ in range(count)]
            source = taken[-1] if name in ("REDUCE", "NEWOBJ", "BUILD", *_FILLS) else None
            if source in usage and name in _FILLS:
                usage[source] = _FILLS[name]
            stack += [source] * len(opcode.stack_after)
    return usage


def _spellings(path: str) -> set[str]:
    """Protocol 2 spells the standard library as Python 2 did, and torch translates some of it."""
    module, _, name = path.rpartition(".")
    modern = _compat_pickle.NAME_MAPPING.get((module, name), (_compat_pickle.IMPORT_MAPPING.get(module, module), name))
    return {path, ".".join(modern)}


def _stand_in(name: str, kind: type | None) -> Any:
    if "builtins.getattr" in _spellings(name):  # How a method or a nested class is pickled. The result may be called.
        return lambda *arguments: Opaque
    if kind is None:
        return type("StandIn", (Opaque,), {"origin": name})
    # An OrderedDict also takes the attributes that subclasses of dict bring along.
    return type("StandIn", (), {"__new__": lambda *arguments: OrderedDict() if kind is dict else []})


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """`value` without stand-ins, or `Opaque` if it is one. A dict loses such entries, and a list has None there."""
    if value is None or isinstance(value, (torch.Tensor, torch.Size, torch.dtype, torch.device, np.ndarray)):
        return value
    if isinstance(value, (int, float, complex, str, bytes, bytearray, np.generic)):
        return value
    if id(value) in done:
        return done[id(value)]
    done[id(value)] = Opaque  # For a container that holds itself.
    result: Any = Opaque
    if isinstance(value, dict):
        pairs = ((_plain(key, done), _plain(item, done)) for key, item in type(value).items(value))
        kept = {key: item for key, item in pairs if key is not Opaque and item is not Opaque}
        result = type(value)(kept) if type(value) in (OrderedDict, Counter) else kept
        if isinstance(versions := getattr(value, "_metadata", None), dict) and type(result) is OrderedDict:
            result._metadata = _plain(versions, done)  # type: ignore[attr-defined]
    elif type(value) in (list, tuple, set):
        result = type(value)(None if (item := _plain(each, done)) is Opaque else item for each in value)
    elif isinstance(value, Opaque):
        result = _rebuild(value)
    done[id(value)] = result
    return result


def _rebuild(value: Opaque) -> Any:
    """The few kinds of objects that are data: paths, torch's version, and NumPy's arrays and scalars."""
    package, name = value.origin.partition(".")[0], value.origin.rpartition(".")[2]
    try:
        if package == "pathlib":
            return PurePosixPath(*value.arguments)
        if name == "TorchVersion":
            return str(*value.arguments)
        if (package, name) == ("numpy", "scalar"):
            return np.frombuffer(value.arguments[1], _dtype(value.arguments[0]))[0]
        if (package, name) == ("numpy", "_reconstruct"):
            shape, dtype, is_fortran, raw = value.state[-4:]
            # `frombuffer` refuses a dtype of objects, whose bytes would be pointers.
            array = np.frombuffer(raw if all(shape) else b"", _dtype(dtype))
            return array.reshape(shape, order="F" if is_fortran else "C").copy()
    except (TypeError, ValueError, IndexError, AttributeError):
        pass
    return Opaque


def _dtype(value: Any) -> Any:
    return value if isinstance(value, np.dtype) else np.dtype(str(value.arguments[0])).newbyteorder(value.state[1])
