"""What a manifest notes of another library's model, so that `export` needs neither the model nor the user's code."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn

from ...distributed.world import World
from ...libraries import AdaptedModel, Pretrained, pretrained_in


class PretrainedNote:
    """Makes the manifest's `pretrained` entry for `model`. It is made anew at each save, since configs may change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._keys_without = -1  # How many keys the model had when it was last found to hold no library's model.
        self._keys_without_adapter = -1  # Likewise, for a model with adapters.
        self._inner: Pretrained | None = None
        self._unlike_source: set[str] | None = None  # It is found once, so that all ranks agree on when.

    def make(self, keys: Collection[str], trained: Collection[str]) -> dict[str, Any] | None:
        """The entry for a model whose state dict has `keys`, of which the run has changed those in `trained`.

        It has the `prefix` of the library's model, its `source`, and its `files` or `adapters`; or else only a `fault`,
        which says why the library could not tell. None for a model that holds nothing of the kind.
        """
        inner = None if len(keys) == self._keys_without else pretrained_in(self._model)
        if inner is None:
            self._keys_without = len(keys)
            return None
        if self._inner is None or inner != self._inner:  # An equal one from an earlier save has its look-ups cached.
            self._inner = inner
        try:
            source = getattr(inner.module, "name_or_path", None) or None
            content = self._inner.describe(keys, trained)
        except Exception as error:  # No checkpoint may be lost for the sake of an export.
            return {"fault": str(error) or type(error).__name__}
        return {"prefix": inner.prefix, "source": source and str(source), **content}

    def unlike_source(self, keys: Collection[str], world: World) -> set[str]:
        """The parameters of an adapter's base that can't be had from the base's own files. A collective.

        An adapter is of no use without them, so a save treats them as trained. Rank 0 answers for all, since the
        other nodes may not have those files.
        """
        if self._unlike_source is None and len(keys) != self._keys_without_adapter:
            inner = pretrained_in(self._model)
            if isinstance(inner, AdaptedModel):
                self._unlike_source = world.on_main(inner.unlike_source)
            else:
                self._keys_without_adapter = len(keys)
        return self._unlike_source or set()
