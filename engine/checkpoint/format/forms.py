"""How each tensor of a trainer state lay in memory.

The files hold every tensor dense and on the CPU. But a kernel's rounding can depend on strides, and an update through
one view must still show in another. So a table beside the state has the form of each tensor that was otherwise.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from ...torch_private import negated_view
from ...trees import KeyPath
from .pth_reader import copy_out
from .shards import owned

KEY = "forms"
_MODELS = "model"  # In place of the model's device, which is another on each rank and perhaps after a resume.
_CPU = torch.device("cpu")

# What is unusual about one tensor: its `device`, its `strides`, the `block` of memory that it shares with others and
# its `offset` in that, and its lazy `conj` and `neg` flags.
Form = dict[str, Any]


def describe(tree: Mapping[str, Any], home: torch.device) -> dict[str, Any]:
    """Make the table of forms for an encoded state, whose model is on the device `home`. It is stored under `KEY`."""
    found: list[tuple[KeyPath, Any, torch.Tensor]] = []
    _find_tensors(tree, (), found)
    addresses = [_address(tensor) for _, _, tensor in found]
    users = Counter(addresses)
    blocks: dict[int, int] = {}
    table = []
    for (path, key, tensor), address in zip(found, addresses, strict=True):
        form: Form = {}
        if not tensor.is_cpu:
            form["device"] = _MODELS if tensor.device == home else str(tensor.device)
        if address is not None:
            if users[address] > 1:
                form |= {"block": blocks.setdefault(address, len(blocks)), "offset": tensor.storage_offset()}
            if users[address] > 1 or (tensor.ndim and tensor.stride() != _dense_strides(tensor.shape)):
                form["strides"] = tensor.stride()
            if tensor.is_conj() or tensor.is_neg():
                form |= {"conj": tensor.is_conj(), "neg": tensor.is_neg()}
        if form:
            table.append([(*path, key), form])
    return {"home": home.type, "tensors": table}


def _find_tensors(tree: Any, path: KeyPath, found: list[tuple[KeyPath, Any, torch.Tensor]]) -> None:
    """Append each tensor to `found`, with its container's path and its key.

    This is part of a save's pause. Encoded state has few types, which makes it several times as fast as `leaves`.
    """
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        kind = type(value)
        if kind is torch.Tensor:
            found.append((path, key, value))
        elif kind is list or kind is tuple or isinstance(value, dict):
            _find_tensors(value, (*path, key), found)


def _address(tensor: torch.Tensor) -> int | None:
    """Where the tensor's storage starts; None if it has no plain one."""
    if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
        return None
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size() or None


@functools.lru_cache(maxsize=4096)
def _dense_strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


class Forms:
    """Turns the tensors of a saved state into ones of the reader's own, each as it was.

    `tree` is a state with its table. A checkpoint without a table gives dense tensors on the CPU.
    """

    def __init__(self, tree: Mapping[str, Any], home: torch.device) -> None:
        table = tree.get(KEY) or {}
        self.are_known = bool(table)
        # After a move between CPU and GPU, nothing says which tensors were meant to follow the model.
        self.know_devices = table.get("home") == home.type
        self._home = home
        self._forms: dict[int, Form] = {}
        self._spans: dict[int, tuple[int, int]] = {}  # The bytes of each block that its tensors use.
        self._blocks: dict[int, torch.Tensor] = {}
        for path, form in table.get("tensors", ()):
            with contextlib.suppress(LookupError):  # A user's processor may have dropped a part.
                tensor: Any = functools.reduce(operator.getitem, path, tree)
                if type(tensor) is torch.Tensor:
                    self._learn(tensor, form)

    def _learn(self, tensor: torch.Tensor, form: Form) -> None:
        """Note a tensor's form, and widen its block to hold it. Both ends keep their alignment to 64 bytes."""
        self._forms[id(tensor)] = form
        if "block" in form:
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, form["strides"], strict=True))
            start, end = (tensor.element_size() * (form["offset"] + index) for index in (0, last + 1))
            low, high = self._spans.get(form["block"], (start, end))
            self._spans[form["block"]] = min(low, start - start % 64), max(high, end + -end % 64)

    def revive(self, saved: Any, spare: Any = None) -> Any:
        """A copy of a saved value that no longer depends on its file, with the form that it had.

        `spare` is a live tensor to fill in place of a new one, if it has the right form.
        """
        if type(saved) is not torch.Tensor:
            return owned(saved)
        form = self._forms.get(id(saved), {})
        device = self._device(form.get("device"))
        if saved.layout is not torch.strided or saved.is_quantized:
            return saved.to(device, copy=True)
        strides = tuple(form.get("strides") or _dense_strides(saved.shape))
        if "block" in form:
            target = self._view_of_block(form, saved, device)
        elif "conj" not in form and _is_like(spare, saved, strides, device):
            target = spare
        else:
            target = torch.empty_strided(saved.shape, strides, dtype=saved.dtype, device=device)
        target = target.conj() if form.get("conj") else target
        target = negated_view(target) if form.get("neg") else target
        # An expanded tensor has one element for a whole axis, and torch refuses to write to it many times.
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
        copy_out(target.detach()[once], saved[once])
        return target

    def _view_of_block(self, form: Form, saved: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A view into the memory that a tensor shared with others, which is allocated for the first of them."""
        block = form["block"]
        start, end = self._spans[block]
        if block not in self._blocks:
            self._blocks[block] = torch.zeros(end - start, dtype=torch.uint8, device=device)
        offset = form["offset"] - start // saved.element_size()
        return self._blocks[block].view(saved.dtype).as_strided(saved.shape, form["strides"], offset).detach()

    def _device(self, name: str | None) -> torch.device:
        """The device for a saved name. If that was the model's, or is a GPU that is not here, it is the model's."""
        if name is None:
            return _CPU
        device = self._home if name == _MODELS else torch.device(name)
        return device if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count() else self._home


def _is_like(spare: Any, saved: torch.Tensor, strides: tuple[int, ...], device: torch.device) -> bool:
    """Whether `spare` is a plain tensor of this form, and fills a storage of its own."""
    if type(spare) is not torch.Tensor or spare.layout is not torch.strided or spare.is_conj() or spare.is_neg():
        return False
    is_alone = spare.untyped_storage().nbytes() == spare.nbytes
    has_form = spare.stride() == strides and spare.device == device
    return is_alone and has_form and spare.shape == saved.shape and spare.dtype == saved.dtype
