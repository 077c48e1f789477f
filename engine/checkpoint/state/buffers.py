"""Buffers that `load_state_dict` would not bring back: those that training replaces, and non-persistent ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...torch_private import metadata_of, own_buffers, own_parameters
from ...wrappers import device_of, named_modules
from .buffer_holder import Holder, form_of
from .parts import CapturedState, Part, Remarks, SavedState

# In the `_metadata` of a model file, for each buffer that was replaced: whether it was on the model's device, or None
# if it became that, or the key of an earlier buffer that is the same tensor.
_REPLACED = "replaced_buffers"


class Buffers(Part):
    """Owns the record of how the run found the buffers of the model, and of the modules `beside` it.

    Only what the run itself has changed is treated here. A buffer that follows from a changed config stays as it is
    built, or is refused for its shape.
    """

    def __init__(self, model: nn.Module, beside: Mapping[str, nn.Module]) -> None:
        self._model, self._roots = model, {"": model} | {f"{name}/": module for name, module in beside.items()}
        self._beside = tuple(self._roots)[1:]
        self._holders: dict[str, Holder] = {}

    def begin(self) -> None:
        """Before the first batch. What is set up until then, the next start sets up too."""
        for prefix, module in self._modules().items():
            self._holder(prefix, module)

    def note_in(self, state: Any) -> None:
        """Say in the model's state dict which buffers the run has replaced, so that an evaluation knows it too."""
        home, firsts = device_of(self._model), dict[int, str]()
        replaced: dict[str, bool | str | None] = {}
        for key, _, _, now in self._changed(hidden=False):
            if now is None and not key.startswith(self._beside):
                replaced[key] = None
            elif now is not None and key in state:
                replaced[key] = now.device == home if firsts.setdefault(id(now), key) == key else firsts[id(now)]
        metadata = metadata_of(state)
        if replaced and metadata is not None:
            metadata[""] = {**metadata.get("", {}), _REPLACED: replaced}

    def as_if_shaped(self, live: dict[str, Any], saved: Mapping[str, Any], *, is_resume: bool) -> dict[str, Any]:
        """The model's state dict, with the buffers that `shape_like` would give it."""
        for key in [*self._newer_than(saved, is_resume), *self._replaced_in(saved)]:
            live.pop(key, None)
            live |= {key: saved[key]} if key in saved else {}
        return live

    def shape_like(self, saved: Mapping[str, Any], *, is_resume: bool) -> None:
        """Before a model file is loaded: a new tensor for each buffer that its run had replaced, and for no other."""
        for holder, name in self._newer_than(saved, is_resume).values():
            holder.put_back(name)
        made: dict[str, torch.Tensor | None] = {}
        for key, (prefix, module, how) in self._replaced_in(saved).items():
            if how is None or (isinstance(how, str) and how in made):
                made[key] = None if how is None else made[how]
            else:
                made[key] = torch.empty_like(saved[key], device=device_of(self._model) if how else "cpu")
            self._holder(prefix, module).put(key.removeprefix(prefix), made[key], is_hidden=False)

    def capture(self, state: CapturedState) -> None:
        for key, holder, name, now in self._outside_model_file():
            # Nothing makes the buffers of the other modules alike on all ranks.
            found = (state.own if key.startswith(self._beside) else state.shared).setdefault("buffers", {})
            # A cache goes with what the module has noted about it, such as the length that it was made for.
            entry = found.setdefault(key.removesuffix(name), {"attributes": holder.changed_attributes(), "buffers": {}})
            entry["buffers"][name] = now, holder.is_replaced(name), holder.is_hidden(name)
            state.need_format(2)

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        found = saved.take(saved.shared.get("buffers", {})) | saved.own.get("buffers", {})
        for key, holder, name, _ in self._outside_model_file():
            holder.set_attributes({})
            if not holder.put_back(name) and name not in found.get(key.removesuffix(name), {}).get("buffers", ()):
                remarks.inexact.append(f"the non-persistent buffer {key} has been written to since")
        modules = self._modules() if found else {}
        for prefix in found.keys() & modules.keys():
            holder = self._holder(prefix, modules[prefix])
            for name, (tensor, is_replaced, is_hidden) in found[prefix]["buffers"].items():
                if is_replaced or holder.forms.get(name) != form_of(tensor):
                    holder.put(name, tensor, is_hidden=is_hidden)
                else:
                    getattr(holder.module, name).detach().copy_(tensor)
            holder.set_attributes(found[prefix]["attributes"])

    def rewind(self, blank: SavedState, saved: SavedState) -> None:
        """`restore` leaves nothing behind."""

    def _modules(self) -> dict[str, nn.Module]:
        return {top + prefix: module for top, root in self._roots.items() for prefix, module in named_modules(root)}

    def _holder(self, prefix: str, module: nn.Module) -> Holder:
        if prefix not in self._holders or self._holders[prefix].module is not module:
            self._holders[prefix] = Holder(module)
        return self._holders[prefix]

    def _changed(self, *, hidden: bool) -> list[tuple[str, Holder, str, torch.Tensor | None]]:
        """With its key, holder and name: each buffer that was replaced, or else each hidden one that differs."""
        return [
            (prefix + name, holder, name, now)
            for prefix, holder in self._holders.items()
            if own_buffers(holder.module)
            for name, now in (holder.differing() if hidden else holder.replaced())
        ]

    def _outside_model_file(self) -> list[tuple[str, Holder, str, torch.Tensor | None]]:
        beside = (
            [entry for entry in self._changed(hidden=False) if entry[0].startswith(self._beside)]
            if self._beside
            else []
        )
        return self._changed(hidden=True) + beside

    def _replaced_in(self, saved: Mapping[str, Any]) -> dict[str, tuple[str, nn.Module, bool | str | None]]:
        replaced = (metadata_of(saved) or {}).get("", {}).get(_REPLACED, {})
        modules = self._modules() if replaced else {}
        return {
            key: (prefix, modules[prefix], how)
            for key, how in replaced.items()
            if (how is None or form_of(saved.get(key))) and (prefix := key[: key.rfind(".") + 1]) in modules
            if key.removeprefix(prefix) not in own_parameters(modules[prefix])
        }

    def _newer_than(self, saved: Mapping[str, Any], is_resume: bool) -> dict[str, tuple[Holder, str]]:
        """The buffers that this run has replaced, and that `saved` has as they were at first."""
        return {
            key: (holder, name)
            for key, holder, name, _ in self._changed(hidden=False)
            if not key.startswith(self._beside) and form_of(saved.get(key)) == holder.forms.get(name)
            if is_resume or key in saved
        }
