"""transformers' models: their modes and caches, how they score labels, and their unsaved buffers."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import libraries, rng
from ..metrics.task import IGNORED
from ..torch_private import own_buffers
from ..wrappers import class_of, named_modules, named_parameters
from .transformers_files import Model as Model

# The output classes of the models that score each position against the next label.
_SHIFTING = re.compile("CausalLM|DoubleHeads|WithLMHead")


def serves(module: nn.Module) -> bool:
    """Whether `module` is a `PreTrainedModel`."""
    return isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel)


def is_settings(cls: type) -> bool:
    """Whether it is a model's config. Every layer refers to that, and it may list thousands of labels."""
    return _is_subclass(cls, "configuration_utils", "PretrainedConfig")


def is_stateless(cls: type) -> bool:
    """Whether it is a tokenizer, which changes only its caches."""
    return _is_subclass(cls, "tokenization_utils_base", "PreTrainedTokenizerBase")


def _is_subclass(cls: type, module_name: str, class_name: str) -> bool:
    module = sys.modules.get(f"transformers.{module_name}")
    return module is not None and issubclass(cls, getattr(module, class_name))


def keeps_only_caches(module: nn.Module) -> bool:
    """The library's own layers do, since `save_pretrained` keeps nothing but the state dict."""
    return str(class_of(module).__module__).startswith("transformers.")


def left_in_eval_mode(model: nn.Module) -> dict[str, nn.Module]:
    """`from_pretrained` leaves its path in the model, and all of it in eval mode."""
    found: dict[str, nn.Module] = {}
    for prefix, module in named_modules(model):
        if serves(module) and not module.training and module.name_or_path and not prefix.startswith(tuple(found)):
            found[prefix] = module
    return found


def never_saved(model: nn.Module) -> set[str]:
    models = [(prefix, module) for prefix, module in named_modules(model) if serves(module)]
    return {prefix + key for prefix, module in models for key in getattr(module, "_keys_to_ignore_on_save", None) or ()}


def heads_of(model: nn.Module) -> dict[str, str]:
    keys = {parameter: key for key, parameter in named_parameters(model).items()}
    heads = {}
    models: list[Any] = list(filter(serves, model.modules()))
    for module in models:
        with contextlib.suppress(AttributeError, KeyError, NotImplementedError):  # It lacks one of the two.
            heads[keys[module.get_output_embeddings().weight]] = keys[module.get_input_embeddings().weight]
    return {head: embeddings for head, embeddings in heads.items() if head != embeddings}


def without_cache(model: nn.Module) -> WithoutCache | None:
    return WithoutCache(model) if any(map(serves, model.modules())) else None


class WithoutCache:
    """Turns `use_cache` off in the models' configs for a block. With a cache, packed documents attend to each other.

    `generate` goes by a config of its own, and so keeps its cache.
    """

    def __init__(self, model: nn.Module) -> None:
        configs = {id(each.config): each.config for _, each in named_modules(model) if serves(each)}
        self._settings = [vars(config) for config in configs.values()]
        self._turned_off: list[list[dict[str, Any]]] = []  # For each block that is open.

    def __enter__(self) -> None:
        self._turned_off.append([each for each in self._settings if each.get("use_cache")])
        for settings in self._turned_off[-1]:
            settings["use_cache"] = False

    def __exit__(self, *error: object) -> None:
        for settings in self._turned_off.pop():
            settings["use_cache"] = True


def scoring_of(model: nn.Module) -> Scoring | None:
    """The scoring of the transformers models in `model`, which may lie inside an adapter or a module of the user's."""
    found = []
    waiting = [model]
    while waiting:
        module = waiting.pop(0)
        if serves(module):
            found.append(module)
        else:
            waiting += module.children()
    found.sort(key=lambda each: not any(parameter.requires_grad for parameter in each.parameters()))
    return Scoring(found) if found else None


@dataclass
class Scoring(libraries.Scoring):
    """Tells from a model's outputs and the batch how its logits go with the labels.

    `models` are the outermost transformers models, the trained ones first. The first is taken to make the outputs.
    """

    models: list[Any]

    @property
    def is_multilabel(self) -> bool:
        # A model sets `problem_type` at its first batch, so this can't be settled in advance.
        return any(getattr(model.config, "problem_type", None) == "multi_label_classification" for model in self.models)

    def is_shifted(self, outputs: Any, batch: Any) -> bool:
        """Whether the model scores each position against the next one's label, as a causal language model does."""
        model = self.models[0]
        # BART's decoder and its kin leave the shift to the user.
        if not _has_text(batch) or hasattr(model.config, "decoder_layers"):
            return False
        if _is_model_output(outputs):
            return bool(_SHIFTING.search(type(outputs).__name__))
        # A module of the user's has made the outputs. If the labels are the input itself, a model that generates has
        # shifted them, since it would have nothing to learn otherwise.
        labels = batch["labels"]
        inputs = batch.get("input_ids")
        is_input = inputs is not None and bool(((labels == inputs) | (labels == IGNORED)).all())
        return is_input and model.can_generate() and not model.config.is_encoder_decoder


def _is_model_output(outputs: Any) -> bool:
    return isinstance(outputs, sys.modules["transformers.utils.generic"].ModelOutput)


def _has_text(batch: Any) -> bool:
    """Whether there is a label for each token of the input. A speech model's labels have a length of their own."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get("labels"), torch.Tensor):
        return False
    labels = batch["labels"]
    inputs = next((batch[key] for key in ("input_ids", "inputs_embeds") if batch.get(key) is not None), None)
    return labels.ndim >= 2 and isinstance(inputs, torch.Tensor) and inputs.shape[: labels.ndim] == labels.shape


def restore_unsaved_buffers(model: nn.Module, build_empty: Callable[[Callable[[], Any]], nn.Module]) -> None:
    """Take the buffers that no checkpoint has, such as a rotary embedding's, from a twin built from the same config."""
    for _, module in named_modules(model):
        if not serves(module):
            continue
        lost = [name for name, buffer in module.named_buffers(remove_duplicate=False) if buffer.is_meta]
        if not lost:
            continue
        with rng.preserved(), torch.device("cpu"):
            twin = build_empty(functools.partial(class_of(module), copy.deepcopy(module.config)))
        saved = twin.state_dict()
        for name, buffer in twin.named_buffers(remove_duplicate=False):
            if name in lost and name not in saved:
                path, _, leaf = name.rpartition(".")
                own_buffers(module.get_submodule(path))[leaf] = buffer
