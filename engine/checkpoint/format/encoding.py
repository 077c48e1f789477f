"""Converts state to what `torch.load(weights_only=True)` accepts, and back to what it was.

Loading a checkpoint thus never runs code. Tensors, numbers, text, lists, tuples and plain dicts are stored as they are.
Any other value that is data becomes a dict with a tag, such as `{"__engine__": "range", "bounds": [0, 8, 2]}`.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from ...config.tree import Config
from ...errors import CheckpointError
from ...torch_private import metadata_of, set_metadata
from ...trees import KeyPath, dotted

TAG = "__engine__"
OBJECT = "object"  # The tag of what `objects.py` stores.

Encoder = Callable[[Any, KeyPath], Any]

_AS_THEY_ARE = {type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set, deque)}


def refuse(value: Any, path: KeyPath) -> Any:
    """Raise the error for a value that is no data, and say where in the state it is."""
    raise CheckpointError(
        f"Can't save {dotted(path) or 'the state'}: loading a {type(value).__name__} would have to run code. "
        "Store tensors, NumPy values, numbers, text, or lists and dicts of them."
    )


def encode(value: Any, path: KeyPath = (), other: Encoder = refuse) -> Any:
    """A copy of `value` that can be stored, and that shares only its tensors. Encoding twice changes nothing.

    Args:
        value: Any nesting of containers, tensors, NumPy values, paths, numbers and text.
        path: Where `value` lies in the state, for error messages.
        other: Encodes whatever else it finds. By default that is a `CheckpointError`.
    """
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is torch.Tensor and not value.requires_grad):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad or kind is torch.nn.Parameter else value
    if kind in (list, tuple):
        return kind([encode(item, (*path, index), other) for index, item in enumerate(value)])
    if kind is dict or isinstance(value, Mapping):
        return _encode_mapping(value, path, other)
    if isinstance(value, (np.ndarray, np.generic)):
        return _encode_numpy(value, path)
    if kind in (set, frozenset, deque):
        return {TAG: kind.__name__, "items": encode(list(value), path, other), "maxlen": getattr(value, "maxlen", None)}
    if kind in (bytes, bytearray):
        return {TAG: kind.__name__, "text": value.decode("latin-1")}
    if kind is range:
        return {TAG: "range", "bounds": [value.start, value.stop, value.step]}
    if isinstance(value, PurePath):
        return {TAG: "path", "text": str(value)}
    if kind is torch.torch_version.TorchVersion:
        return str(value)
    return other(value, path)


def _encode_mapping(value: Mapping[Any, Any], path: KeyPath, other: Encoder) -> Any:
    """A common kind of dict with text or integer keys stays one. Any other mapping becomes a tagged list of pairs."""
    kind = type(value)
    if kind in (dict, OrderedDict, Counter) and set(map(type, value)) <= {str, int}:
        # Training waits for this, and most items need no call.
        items = {
            key: item if type(item) in _AS_THEY_ARE else encode(item, (*path, key), other)
            for key, item in value.items()
        }
        return items if kind is dict else mapping_like(value, items, encode)
    pairs = [[encode(key, path, other), encode(item, (*path, key), other)] for key, item in value.items()]
    factory = getattr(value, "default_factory", None) if kind is defaultdict else None
    if factory is not None and factory not in _FACTORIES.values():
        raise CheckpointError(f"Can't save {dotted(path)}: its default_factory is code. Store dict(...) of it.")
    name = "Config" if kind.__module__.startswith("addict") else kind.__name__
    return {TAG: "mapping", "kind": name, "items": pairs, "factory": factory and factory.__name__}


def mapping_like(original: Any, items: dict[Any, Any], convert: Callable[[Any], Any] = lambda same: same) -> Any:
    """`items` as a mapping of the type of `original`. A state dict's module versions go along, through `convert`."""
    if type(original) is dict:
        return items
    result = type(original)(items)
    metadata = metadata_of(original)
    if metadata is not None:
        set_metadata(result, convert(metadata))
    return result


def _encode_numpy(value: Any, path: KeyPath) -> dict[str, Any]:
    """Store an array or a scalar as its bytes, so that every dtype comes back exactly."""
    array = np.asarray(value)
    head = {TAG: "numpy", "shape": list(array.shape), "scalar": isinstance(value, np.generic)}
    if array.dtype.hasobject:
        return {**head, "objects": encode(array.reshape(-1).tolist(), path)}
    raw = np.frombuffer(array.tobytes(), np.uint8).copy()
    return {**head, "dtype": np.lib.format.dtype_to_descr(array.dtype), "bytes": torch.from_numpy(raw)}


def decode(value: Any, tensor: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """The inverse of `encode`.

    `tensor` is applied to each leaf that was stored as it is, tensor or not, and to each object that `objects.py` has
    stored, still encoded. By default the result shares its tensors with `value`.
    """
    if type(value) in (list, tuple):
        return type(value)([decode(item, tensor) for item in value])
    if not isinstance(value, dict):
        return tensor(value)
    if TAG not in value:
        return mapping_like(value, {key: decode(item, tensor) for key, item in value.items()})
    tag = value[TAG]
    if tag == OBJECT:
        return tensor(value)
    if tag == "numpy":
        return _decode_numpy(value)
    if tag == "path":
        return Path(value["text"])
    if tag == "range":
        return range(*value["bounds"])
    if tag in ("bytes", "bytearray"):
        return (bytes if tag == "bytes" else bytearray)(value["text"], "latin-1")
    members = decode(value["items"], tensor)
    if tag == "deque":
        return deque(members, value["maxlen"])
    if tag != "mapping":
        return set(members) if tag == "set" else frozenset(members)
    if value["kind"] == "defaultdict":
        return defaultdict(_FACTORIES.get(value["factory"]), members)
    kinds: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter, "Config": Config}
    return kinds.get(value["kind"], dict)(dict(members))


def _decode_numpy(value: dict[str, Any]) -> Any:
    if "objects" in value:
        array = np.fromiter(decode(value["objects"]), object, len(value["objects"]))
    else:
        dtype = np.lib.format.descr_to_dtype(value["dtype"])
        raw = value["bytes"].numpy().tobytes()
        array = np.frombuffer(raw, dtype).copy() if dtype.itemsize else np.zeros(value["shape"], dtype)
    array = array.reshape(value["shape"])
    return array[()] if value["scalar"] else array
