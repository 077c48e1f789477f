"""The model's half of a snapshot."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from ... import libraries
from ...distributed.world import World
from ...errors import CheckpointError
from ...model.deferred import MissingWeights
from ...optim.scored import ScoredWeights
from ...wrappers import device_of, local, named_parameters
from ..format.encoding import encode
from ..format.shards import whole
from ..snapshot import Snapshot
from . import weights
from .buffers import Buffers
from .frozen_base import FrozenBase, check_base
from .pretrained_note import PretrainedNote
from .pruning import Pruning
from .weights import Purpose


class ModelState:
    """Captures and restores a model's weights and their averages, and owns the record of which were ever trained.

    `name` is what the user calls the model, where a file may hold several. `beside` are the run's other modules.
    `built_types` has the 16-bit tensors that a run may widen. A resume widens those that the saved run had widened.
    `data_objects` gives the run's datasets and collators, which may hold its tokenizer.
    """

    def __init__(
        self,
        model: nn.Module,
        scored: ScoredWeights,
        logger: logging.Logger,
        beside: Mapping[str, nn.Module],
        name: str | None = None,
        missing: MissingWeights | None = None,
        built_types: Mapping[str, torch.dtype] | None = None,
        data_objects: Callable[[], list[Any]] = list,
    ) -> None:
        self.model, self.name, self.missing = model, name, missing or MissingWeights(model, World())
        self.base, self.buffers, self.pruning = FrozenBase(model), Buffers(model, beside), Pruning(model)
        self.pretrained = PretrainedNote(model, data_objects)
        self._scored = scored
        self._logger = logger
        self._built_types = built_types or {}

    def begin(self) -> None:
        """Before the first batch: what changes in the model's structure from here on is the run's doing."""
        self.buffers.begin()
        self.pruning.begin()

    def complete(self, but: Collection[str] = ()) -> None:
        """Give values to the weights that have none yet. A collective."""
        if self.missing.fill(but):
            self.base.reset(self.base.trained)

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    def parameters(self) -> dict[str, nn.Parameter]:
        """Under every name that the model file has for them."""
        return named_parameters(self.model, aliases=True)

    def capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model file's content, and the trained weights that averages have replaced in it."""
        self.buffers.note_in(state := weights.without_lazy(weights.state_of(self.model)))
        model = encode(state, ("model",))
        averages = {key: value for key, value in self._scored.for_file().items() if key in model}
        raw = {key: model[key] for key in averages}
        model.update(averages)
        return model, raw

    def check(
        self, snapshot: Snapshot, source: str, purpose: Purpose, strict: bool | None, under: Snapshot | None = None
    ) -> None:
        """Refuse a snapshot that does not fit the model, as it is or once `under` is restored. The model stays."""
        if base := snapshot.meta.get("base"):
            self.complete(but=snapshot.model.keys())
        if purpose == "finetune":
            self.pruning.under_own_masks(snapshot.model)
        live = self._live(snapshot, under)
        left_out = snapshot.meta.get("left_out", [])
        if base:
            left_out = check_base(live, snapshot.model, base, source, self._built_types)
        left_out = {*left_out, *libraries.never_saved(self.model)}
        fit = weights.compare(live, snapshot.model, left_out, weights.resizable_buffers(self.model))
        if fit.unexpected and purpose != "resume":  # What can't change the model's outputs is not held against a file.
            spare = {*snapshot.meta.get("spare", ()), *weights.buffer_names(self.model)} if strict is None else ()
            fit.unexpected = [key for key in fit.unexpected if key not in spare]
        new = set(snapshot.meta.get("new", ()))
        gaps = weights.backbone_gaps(self.model, snapshot.model, fit, new) if purpose == "finetune" else []
        weights.check(fit, source, purpose, strict, self._logger, gaps)
        if strict is not False:
            weights.check_ties(live, snapshot.model, fit, source)

    def has_base_of(self, snapshot: Snapshot, under: Snapshot | None = None) -> bool:
        """Whether the weights that `snapshot` leaves out, if any, are the model's, or would be after `under`."""
        try:
            if base := snapshot.meta.get("base"):
                check_base(self._live(snapshot, under), snapshot.model, base, "", self._built_types)
        except CheckpointError:
            return False
        return True

    def _live(self, snapshot: Snapshot, under: Snapshot | None) -> dict[str, Any]:
        live = self.pruning.as_if_pruned(weights.state_of(self.model), snapshot.model)
        live = self.buffers.as_if_shaped(live, snapshot.model, is_resume=snapshot.trainer_state is not None)
        if under is not None:
            for key in weights.compare(live, under.model).matched:
                if key not in snapshot.model and isinstance(live[key], torch.Tensor):
                    live[key] = whole(under.model[key]).to(live[key].dtype)
        return live

    def restore(self, snapshot: Snapshot) -> None:
        """Load the weights and their averages. The model first gets the file's masks and shapes of buffers."""
        state = snapshot.trainer_state or {}
        raw = state.get("raw_weights") or {}
        live = copy.copy(snapshot.model)
        live.update(raw)
        self.pruning.prune_like(live)
        self.buffers.shape_like(snapshot.model, is_resume=snapshot.trainer_state is not None)
        if self._built_types and snapshot.trainer_state is not None:
            weights.widen_like(self.model, live)
        self.missing.note_loaded(weights.load(self.model, live))
        self.pruning.apply_masks()
        self._scored.are_trained = bool(raw)
        averages = self._scored.averages
        if averages is not None:
            averages.clear()
            self._scored.follow_names()
            saved = {key: snapshot.model[key] for key in raw if key in snapshot.model}
            saved = next(iter(state.get("averages", {}).values()), saved)  # Some trainers keep them apart.
            averages.update(weights.as_averages(self.model, saved))
        self.base.reset(state.get("trained") or (snapshot.model if snapshot.meta.get("base") else ()))

    def widen_like(self, snapshot: Snapshot) -> None:
        """Before weights are loaded to be scored: a model in 16 bits would round away most of what was trained."""
        if self._built_types:
            weights.widen_like(self.model, snapshot.model)

    def drop_averages(self) -> None:
        if self._scored.averages:
            self._scored.averages.clear()

    def stable_tensors(self) -> set[int]:
        """The addresses of the weights that only an optimizer's step changes. Buffers change in the forward pass."""
        embeddings = (each for each in self.model.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag)))
        renormed = {local(module.weight).data_ptr() for module in embeddings if module.max_norm is not None}
        tensors = [*self.model.parameters(), *(self._scored.averages or {}).values()]
        return {local(tensor).data_ptr() for tensor in tensors} - renormed
