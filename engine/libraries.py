"""What the engine asks about objects from other libraries, and who answers.

A model from transformers or peft, or a stream from `datasets`, needs treatment that only knowledge of that library can
give. That knowledge lives in `engine.integrations`, one module for each library. The rest of the engine calls the
functions here, and gets plain values or one of the protocols below.

An integration is imported at the first question that it could answer, and only if the program has imported its library.
Otherwise no object can be from that library, so the answer is known. Only `export` has one imported.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

from torch import nn

from .wrappers import named_modules, unwrap

# For each integration, the module of its library that any object of interest needs.
_NEEDS = {
    "transformers": "transformers.modeling_utils",
    "tokenizers": "transformers.tokenization_utils_base",
    "peft": "peft",
    "datasets": "datasets",
    "torchmetrics": "torchmetrics.metric",
}


def _integration(name: str) -> Any:
    """The module `engine.integrations.<name>`, or None if the program has not imported that library."""
    if sys.modules.get(_NEEDS[name]) is None:
        return None
    return importlib.import_module(f".integrations.{name}", __package__)


def is_core(module_name: str) -> bool:
    """Whether a module is the engine's own. `engine.lightning` is not: it runs the user's code, as a subclass does."""
    package, _, rest = module_name.partition(".")
    return package == __package__ and rest.partition(".")[0] != "lightning"


# Models


class ModelWrapper(nn.Module):
    """The base of a built-in model that is nothing but a library's, and so is exported as that.

    Attributes:
        has_adapter: Whether checkpoints leave out its frozen weights by default.
        has_chosen_type: Whether the user has chosen the type of its weights. Else they follow `train.precision`.
        revision: That of its files on the hub, if the user has named one.
        changes: The keys of the library's config that the user has set, and without which it computes something else.
    """

    has_adapter = has_chosen_type = False
    revision: str | None = None
    changes: Collection[str] = ()


def wrappers_in(model: nn.Module) -> list[ModelWrapper]:
    """Those that `model` is or holds."""
    return [module for module in model.modules() if isinstance(module, ModelWrapper)]


class Scoring(Protocol):
    """How a library's model, which computes its own loss, scores its outputs against a batch's labels."""

    @property
    def is_multilabel(self) -> bool:
        """Whether each logit is a yes or no of its own."""

    def is_shifted(self, outputs: Any, batch: Any) -> bool:
        """Whether each position was scored against the next label, as in a causal language model."""


class Pretrained(Protocol):
    """The part of a user's model that a library can save and load by itself, and the prefix of its keys there."""

    module: Any
    prefix: str

    def describe(self, keys: Collection[str], trained: Collection[str]) -> dict[str, Any]:
        """What `export` needs to write the library's folder, as JSON data: the model's `files`, or its `adapters`.

        `keys` are those of the whole model's state dict, and `trained` those of them that the run has changed.
        """


@runtime_checkable
class FullModel(Pretrained, Protocol):
    """A pretrained model whose files hold all of its weights."""

    def fit_weights(self, saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors of the library's file `saved`, under the keys that they have in the state dict `live`."""

    def as_saved(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The module's tensors `weights`, renamed and split as they are in the library's file."""


@runtime_checkable
class AdaptedModel(Pretrained, Protocol):
    """A pretrained model with adapters, whose files hold an adapter and leave out the base."""

    def fit_adapter(
        self, saved: dict[str, Any], live: Mapping[str, Any], settings: Mapping[str, Any], shown: str
    ) -> tuple[dict[str, Any], list[str]]:
        """The tensors of an adapter's file under their keys in `live`, and the keys of the base, which it leaves out.

        Raises CheckpointError, which calls the file `shown`, if its `settings` are not those of the active adapter.
        """

    def unlike_source(self) -> set[str]:
        """The keys of the base's parameters that its own files don't have, such as resized embeddings or a new head."""

    def fit_base(self, saved: dict[str, Any], live: Mapping[str, Any], shown: str) -> tuple[dict[str, Any], list[str]]:
        """The tensors of a file of the model without adapters under their keys in `live`, and the adapters' own keys.

        Raises CheckpointError, which calls the file `shown`, if the adapters were computed from the base that it had.
        """


def scoring_of(model: nn.Module) -> Scoring | None:
    """How the library's model inside `model` scores labels. None if there is no such model."""
    library = _integration("transformers")
    return library.scoring_of(model) if library else None


def never_saved(model: nn.Module) -> set[str]:
    """The keys of the constants that a library leaves out of its files, such as a table of sinusoids."""
    library = _integration("transformers")
    return library.never_saved(model) if library else set()


def heads_of(model: nn.Module) -> dict[str, str]:
    """By the key of each language model's output weights, that of its embeddings, where the two are not tied."""
    library = _integration("transformers")
    return library.heads_of(model) if library else {}


def pretrained_in(model: nn.Module) -> Pretrained | None:
    """The model itself if it is a library's, or else the only such module in it.

    Beside one that is trained, a frozen one (a teacher, say) does not count.
    """
    # peft is asked first, since a transformers model may carry adapters.
    libraries = [library for library in map(_integration, ("peft", "transformers")) if library]
    if not libraries:
        return None
    found: list[Pretrained] = []
    for prefix, module in named_modules(model):
        if found and prefix.startswith(found[-1].prefix):
            continue
        library = next((library for library in libraries if library.serves(module)), None)
        if library:
            found.append(library.Model(module, prefix))
    if len(found) > 1:
        found = [each for each in found if any(parameter.requires_grad for parameter in each.module.parameters())]
    return found[0] if len(found) == 1 else None


def empty_pretrained(config: str, class_name: str) -> FullModel | None:
    """A model without values, from the text of its config file. None if the library has no class of that name.

    It is for `export`, which has no live model, and so imports the library. That may raise ImportError.
    """
    files = importlib.import_module(".integrations.transformers_files", __package__)
    model: FullModel | None = files.empty_model(config, class_name)
    return model


def merge_adapter(
    note: Mapping[str, Any], source: str, fill: Callable[[dict[str, Any]], Mapping[str, Any]]
) -> FullModel:
    """For `export`: the base that a manifest's `note` describes, with its active adapter added into its weights.

    The base is read from `source`. `fill` gets the state dict with the adapter, under the run's keys, and returns the
    tensors that replace its own. It raises CheckpointError if the adapter can't be merged.
    """
    model: FullModel = importlib.import_module(".integrations.peft_merging", __package__).merge(note, source, fill)
    return model


def restore_unsaved_buffers(model: nn.Module, build_empty: Callable[[Callable[[], Any]], nn.Module]) -> None:
    """Give values to the buffers that are on the meta device and in no checkpoint, where a library knows them.

    `build_empty(factory)` builds a module whose parameters take no memory and whose buffers are real.
    """
    if library := _integration("transformers"):
        library.restore_unsaved_buffers(model, build_empty)


def left_in_eval_mode(model: nn.Module) -> dict[str, nn.Module]:
    """By prefix, the pretrained models in `model` that their library has loaded in eval mode.

    One that has adapters counts as a whole with them, since some lie outside it, as a learned prompt does.
    """
    library, adapters = _integration("transformers"), _integration("peft")
    found = library.left_in_eval_mode(model) if library else {}
    adapted = (
        {prefix: each for prefix, each in named_modules(model) if adapters.serves(each)} if found and adapters else {}
    )
    modules = adapted | found
    outermost = (next((each for each in adapted if prefix.startswith(each)), prefix) for prefix in found)
    return {prefix: modules[prefix] for prefix in outermost}


def without_cache(model: nn.Module) -> AbstractContextManager[Any]:
    """A context, which can be used again and again, in which the library's models keep no cache for generating."""
    library = _integration("transformers")
    return (library and library.without_cache(model)) or nullcontext()


def is_settings(cls: type) -> bool:
    """Whether the instances of `cls` are the settings of a library's model, which are large and no batch changes."""
    library = _integration("transformers")
    return bool(library and library.is_settings(cls))


def is_stateless(cls: type) -> bool:
    """Whether the instances of `cls` are a library's tokenizers or tables, whose attributes hold no state."""
    return any(library.is_stateless(cls) for library in map(_integration, ("transformers", "datasets")) if library)


def is_metric(cls: type) -> bool:
    """Whether it is a library's metric. Its `__getstate__` gives data, and its `__setstate__` only takes that."""
    library = _integration("torchmetrics")
    return bool(library and library.is_metric(cls))


def keeps_only_caches(module: nn.Module) -> bool:
    """Whether what a library's layer keeps outside its state dict follows from its inputs, as RoPE's tables do."""
    library = _integration("transformers")
    return bool(library and library.keeps_only_caches(module))


# Tokenizers

_model_of_run: ContextVar[nn.Module | None] = ContextVar("model_of_run", default=None)


@contextmanager
def for_model(model: nn.Module) -> Iterator[None]:
    """Around building a dataset, which may then ask for `source_of_model`, however deep in a mixture it lies."""
    token = _model_of_run.set(model)
    try:
        yield
    finally:
        _model_of_run.reset(token)


def source_of_model() -> tuple[str, str | None] | None:
    """`source_of` the model of the run whose dataset is being built."""
    model = _model_of_run.get()
    return None if model is None else source_of(model)


def source_of(model: nn.Module) -> tuple[str, str | None] | None:
    """The hub name or the folder that the pretrained model in `model` is from, and its revision. None if unknown."""
    inner = pretrained_in(model)
    name = getattr(inner.module, "name_or_path", None) if inner else None
    if not name:
        return None
    revision = next((each.revision for each in wrappers_in(model)), None)
    return os.path.abspath(name) if os.path.isdir(name) else str(name), revision


def describe_tokenizer(owners: list[Any]) -> dict[str, Any] | None:
    """What `export` needs to write the one tokenizer that `owners` hold, as JSON data. None if there is no such one."""
    library = _integration("tokenizers")
    return library.describe_held(owners) if library else None


def have_other_tokens(first: nn.Module, second: nn.Module) -> bool:
    """Whether two of the engine's own language models are known to mean other words by the same ids."""
    one, other = (source_of(each) if isinstance(unwrap(each), ModelWrapper) else None for each in (first, second))
    if not one or not other or one == other:
        return False
    return bool(importlib.import_module(".integrations.tokenizers", __package__).differ(one, other))


def tokenizer_files(note: Mapping[str, Any]) -> tuple[dict[str, bytes], list[int]]:
    """For `export`: the files of a tokenizer that was so described, and its end tokens. May raise `EngineError`."""
    library = importlib.import_module(".integrations.tokenizers", __package__)
    found: tuple[dict[str, bytes], list[int]] = library.files_of(note)
    return found


# Datasets


def is_library_stream(dataset: Any) -> bool:
    """Whether `dataset` is itself a library's stream, as opposed to a user's wrapper around one."""
    library = _integration("datasets")
    return bool(library and library.is_stream(dataset))


def why_lossy(dataset: Any) -> str | None:
    """Why loading the state of a library's stream inside `dataset` would lose or repeat samples. None if it won't."""
    library = _integration("datasets")
    return library.why_lossy(dataset) if library else None


def forget_start(dataset: Any) -> None:
    """Make the library's streams inside `dataset` begin their next pass at the start, not at a state loaded before."""
    if library := _integration("datasets"):
        library.forget_start(dataset)
