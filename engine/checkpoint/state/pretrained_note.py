"""What a manifest notes of another library's model, so that `export` needs neither the model nor the user's code."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from ... import libraries
from ...distributed.world import World
from ...libraries import AdaptedModel, Pretrained, pretrained_in
from ...wrappers import unwrap


class PretrainedNote:
    """Makes the manifest's `pretrained` entry for `model`. It is made anew at each save, since configs may change."""

    def __init__(self, model: nn.Module, data_objects: Callable[[], list[Any]]) -> None:
        self._model = model
        self._data_objects = data_objects
        self._origin: tuple[str, str | None] | None = None
        self._tokenizer: dict[str, Any] | None = None
        self._keys_without = -1  # How many keys the model had when it was last found to hold no library's model.
        self._keys_without_adapter = -1  # Likewise, for a model with adapters.
        self._inner: Pretrained | None = None
        self._unlike_source: set[str] | None = None  # It is found once, so that all ranks agree on when.

    def make(self, keys: Collection[str], trained: Collection[str]) -> dict[str, Any] | None:
        """The entry for a model whose state dict has `keys`, of which the run has changed those in `trained`.

        It has the `prefix` of the library's model, its `source`, and its `files` or `adapters`; or else only a `fault`,
        which says why the library could not tell. None for a model that holds nothing of the kind.
        It may say where the `base` and the `tokenizer` are, that the model `is_alone` in a built-in one, and the
        keys of its config that that one `changes`.
        """
        inner = None if len(keys) == self._keys_without else pretrained_in(self._model)
        if inner is None:
            self._keys_without = len(keys)
            return None
        if self._inner is None or inner != self._inner:  # An equal one from an earlier save has its look-ups cached.
            self._inner = inner
            self._origin = libraries.source_of(self._model)
        try:
            source = getattr(inner.module, "name_or_path", None) or None
            note = {"prefix": inner.prefix, "source": source and str(source), **self._inner.describe(keys, trained)}
            self._tokenizer = self._tokenizer or libraries.describe_tokenizer(self._data_objects())
        except Exception as error:  # No checkpoint may be lost for the sake of an export.
            return {"fault": str(error) or type(error).__name__}
        base = self._origin and {"source": self._origin[0], "revision": self._origin[1]}
        outer = unwrap(self._model)
        is_ours = isinstance(outer, libraries.ModelWrapper)
        changes = outer.changes if isinstance(outer, libraries.ModelWrapper) else ()
        is_alone = is_ours and all(key.startswith(inner.prefix) for key in keys)
        more = {
            "base": base,
            "tokenizer": self._tokenizer or (is_ours and base),
            "is_alone": is_alone,
            "changes": changes,
        }
        return note | {key: value for key, value in more.items() if value}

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
