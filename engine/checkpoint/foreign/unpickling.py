"""Opens a `torch.save` file that names classes of other packages, without importing or calling any of them.

Other trainers pickle configs, callbacks and the like beside the weights, and `torch.load(weights_only=True)` refuses
the whole file for that. So `unpickle` takes three steps:

1. Scan the pickle's instructions for the classes and functions that it names.
2. Let torch's restricted loader read it, with an inert stand-in allowed under each of those names.
3. Strip the stand-ins from the result, after rebuilding the few that are mere data.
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
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage import disk
from ...torch_private import metadata_of, set_metadata

# Containers that stand in as plain ones, even if the pickle leaves them empty.
_CONTAINERS = {"collections.defaultdict": dict, "collections.deque": list}
# The instructions that fill a container, and its kind.
_FILLS = {"SETITEM": dict, "SETITEMS": dict, "APPEND": list, "APPENDS": list}
_SCALARS = (int, float, complex, str, bytes, bytearray, np.generic, torch.dtype, torch.device)
_MARK = object()
_CHUNK = 2**22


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
    """The file's content as containers, tensors and NumPy values. What only code could rebuild is left out.

    Tensors are mapped, not read. With `verify`, the archive's checksums are checked first, which reads it once. Raises
    CheckpointError, which calls the file `shown`, if it is damaged or can't be opened safely.
    """
    with _opened(path, shown, verify) as content:
        if isinstance(content, Opaque) and not content.origin.startswith("numpy"):
            raise CheckpointError(
                f"{shown} holds a whole pickled {content.origin}, which only its own code can rebuild. "
                "Save its state_dict() instead."
            )
        return _plain(content, {})


def attributes_in(path: Path, shown: str) -> dict[str, Any]:
    """The attributes of the one object that a file holds, as far as they are data. It raises as `unpickle` does."""
    with _opened(path, shown, verify=True) as content:
        attributes = _plain(content.state if isinstance(content, Opaque) else content, {})
    return attributes if isinstance(attributes, dict) else {}


@contextmanager
def _opened(path: Path, shown: str, verify: bool) -> Iterator[Any]:
    """The file's content with its stand-ins. Whatever a hostile file makes the block raise is a CheckpointError."""
    try:
        with ExitStack() as stack, path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            archive = path
            if file.read(2) != b"PK":
                archive = Path(stack.enter_context(tempfile.TemporaryDirectory()), "repacked")
                _repack(file, archive)
            usage = _scan(archive, shown, verify)
            stand_ins: list[Any] = [
                (_stand_in(name, kind), spelling) for name, kind in usage.items() for spelling in _spellings(name)
            ]
            with torch.serialization.safe_globals([*stand_ins, Opaque]), disk.spelled(archive) as spelled:
                content = torch.load(spelled, map_location="cpu", weights_only=True, mmap=archive == path)
        yield content
    except (CheckpointError, OSError):
        raise
    except Exception as error:  # Bytes that are no pickle can make a parser raise anything.
        raise CheckpointError(f"{shown} is not a checkpoint that can be opened safely: {_cause(error)}.") from None


def _cause(error: Exception) -> str:
    """Why torch's loader has failed, in one line and without its advice to turn the protection off."""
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
    """The `_usage` of the archive's pickle, after a check of all checksums if `verify`."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
            # torch.load checks no CRC. torch.save can be told to write none, which leaves 0.
            for record in (record for record in records if verify and record.CRC):
                with archive.open(record) as stream:
                    while stream.read(_CHUNK):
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
        name = opcode.name
        before = opcode.stack_before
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
    """The names under which torch may look for the global `path`.

    Protocol 2 spells the standard library as Python 2 did, and torch translates some of it.
    """
    module, _, name = path.rpartition(".")
    modern = _compat_pickle.NAME_MAPPING.get((module, name), (_compat_pickle.IMPORT_MAPPING.get(module, module), name))
    return {path, ".".join(modern)}


def _stand_in(name: str, kind: type | None) -> Any:
    """What the loader calls in place of the global `name`. `kind` is dict or list if the pickle fills the result."""
    if "builtins.getattr" in _spellings(name):  # How a method or a nested class is pickled. The result may be called.
        return lambda *arguments: Opaque
    if kind is None:
        return type("StandIn", (Opaque,), {"origin": name})
    # An OrderedDict also takes the attributes that subclasses of dict bring along.
    return type("StandIn", (), {"__new__": lambda *arguments: OrderedDict() if kind is dict else []})


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """`value` without stand-ins, or `Opaque` if it is one. A dict loses such entries, and a list has None there.

    `done` holds the results by `id`, so that what is shared stays shared.
    """
    if value is None or isinstance(value, (*_SCALARS, torch.Tensor, torch.Size, np.ndarray)):
        return value
    if id(value) in done:
        return done[id(value)]
    done[id(value)] = Opaque  # For a container that holds itself.
    result: Any = Opaque
    if isinstance(value, dict):
        pairs = ((_plain(key, done), _plain(item, done)) for key, item in type(value).items(value))
        kept = {key: item for key, item in pairs if key is not Opaque and item is not Opaque}
        result = type(value)(kept) if type(value) in (OrderedDict, Counter) else kept
        if isinstance(metadata_of(value), dict) and type(result) is OrderedDict:
            set_metadata(result, _plain(metadata_of(value), done))
    elif type(value) in (list, tuple, set):
        items = (_plain(item, done) for item in value)
        result = type(value)(None if item is Opaque else item for item in items)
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
    """The NumPy dtype that `value` is, or stands in for."""
    return value if isinstance(value, np.dtype) else np.dtype(str(value.arguments[0])).newbyteorder(value.state[1])


# The format from before torch 1.6


class _Op(NamedTuple):
    """An instruction of a pickle. One that fetches from the memo has what it fetches as its value."""

    name: str
    value: Any
    position: int


def _repack(file: IO[bytes], target: Path) -> None:
    """Write a file of the old format to `target` as a zip archive, which is all that torch 2.16 opens safely.

    Such a file is five pickles: a magic number, a version, the system's sizes, the content, and the keys of its
    storages. Each storage follows, as a count of elements in 8 bytes and then the elements. No pickle is run. Raises
    ValueError for a file of another kind.
    """
    file.seek(0)
    if torch.serialization.MAGIC_NUMBER not in [op.value for op in _ops(file)]:
        raise ValueError("it is a pickle that torch.save did not write")
    _ops(file)  # The version.
    _ops(file)  # The system's sizes.
    content, element_sizes = _repacked_pickle(file)
    keys = [op.value for op in _ops(file) if isinstance(op.value, str)]
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/data.pkl", content)
        for key in keys:
            left = int.from_bytes(_read(file, 8), "little") * element_sizes[key]
            with archive.open(f"archive/data/{key}", "w", force_zip64=True) as record:
                while left:
                    left -= record.write(_read(file, min(left, _CHUNK)))


def _repacked_pickle(file: IO[bytes]) -> tuple[bytes, dict[str, int]]:
    """The next pickle as an archive has it, and the size of an element in each storage that it refers to."""
    start = file.tell()
    ops = _ops(file)
    element_sizes = {}
    cuts = []  # Where the bytes to leave out are.
    for index in (index for index, op in enumerate(ops) if op.name == "BINPERSID"):
        # A reference is ("storage", type, key, device, count, view). In an archive it has no view.
        if index < 7 or ops[index - 7].value != "storage" or ops[index - 2].name != "NONE":
            raise ValueError("it holds a whole pickled module, or a view of a storage")
        kind = str(ops[index - 6].value).rpartition(" ")[2]
        key = ops[index - 5].value
        element_sizes[key] = 1 if kind == "UntypedStorage" else torch.serialization.StorageType(kind).dtype.itemsize
        cuts.append(ops[index - 2].position)
    pieces = []
    for end in [*cuts, file.tell()]:
        file.seek(start)
        pieces.append(file.read(end - start))
        start = end + 1
    return b"".join(pieces), element_sizes


def _ops(file: IO[bytes]) -> list[_Op]:
    """The instructions of the next pickle, without the ones that write to its memo."""
    ops: list[_Op] = []
    memo: dict[Any, Any] = {}
    for opcode, value, position in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            memo[value] = ops[-1].value
        else:
            ops.append(_Op(opcode.name, memo.get(value) if opcode.name.endswith("GET") else value, position or 0))
    return ops


def _read(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise ValueError("it is cut short")
    return data
