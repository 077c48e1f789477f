"""`engine export --merge`: builds a checkpoint's base with its adapter again, and has peft add the two up."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.foreign.hugging_face import ADAPTER_CONFIG, CONFIG
from ..errors import CheckpointError, first_few, import_extra
from . import transformers_files


def merge(
    note: Mapping[str, Any], source: str, fill: Callable[[dict[str, Any]], Mapping[str, Any]]
) -> transformers_files.Model:
    """See `libraries.merge_adapter`. The sum is in fp32, since 16 bits would round away much of what was trained."""
    name, adapter = next(iter(note["adapters"].items()))
    prefix = note["base_prefix"]
    with transformers_files.quietly(), tempfile.TemporaryDirectory(prefix="engine-") as folder:
        Path(folder, ADAPTER_CONFIG).write_bytes(adapter["config"].encode())
        peft = import_extra("peft", "lora")
        config = peft.PeftConfig.from_pretrained(folder)
        if config.is_prompt_learning:
            raise CheckpointError("A learned prompt is no change to the weights, so it can't be merged.")
        base = _base(note, source)
        model = peft.get_peft_model(base, config, name)
        tensors = fill({prefix + key: value for key, value in base.state_dict().items()})
        own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        unexpected = base.load_state_dict(own, strict=False).unexpected_keys
        foreign = [key for key in unexpected if not set(key.split(".")) & set(note["adapters"])]
        if foreign:
            raise CheckpointError(f"The base {source} has no place for {first_few(foreign)}, so --merge would lose it.")
        was_tied = getattr(base.config, "tie_word_embeddings", False)
        _untie_adapted(base)
        try:
            merged = model.merge_and_unload(safe_merge=True)
        except (ValueError, NotImplementedError, AttributeError) as error:
            raise CheckpointError(f"peft can't merge this adapter: {error}") from None
    head = merged.get_output_embeddings()
    if was_tied and head is not None:
        embeddings = merged.get_input_embeddings().weight
        merged.config.tie_word_embeddings = is_same = torch.equal(head.weight, embeddings)
        head.weight = embeddings if is_same else head.weight
    return transformers_files.Model(merged, "")


def _base(note: Mapping[str, Any], source: str) -> Any:
    """The base with the run's config. What its files lack, or have in another shape, is in the checkpoint."""
    files = note["base_files"]
    settings = json.loads(files[CONFIG])
    if "quantization_config" in settings:
        raise CheckpointError("The base is quantized, so the adapter can't be added to its weights. Drop --merge.")
    empty = transformers_files.empty_model(files[CONFIG], settings["architectures"][0])
    if empty is None:
        raise CheckpointError(f"transformers has no {settings['architectures'][0]}, and export runs no other code.")
    revision = note["base"]["revision"] if source == note["base"]["source"] else None
    try:
        dtype = settings.get("dtype") or torch.float32  # The run's, which may have rounded the values of the files.
        options = {"dtype": dtype, "ignore_mismatched_sizes": True, "use_kernels": False}
        base = type(empty.module).from_pretrained(source, config=empty.module.config, revision=revision, **options)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointError(f"Can't load the base {source}: {cause} --base names another folder.") from None
    base.config.dtype = torch.float32
    return base.float()


def _untie_adapted(base: Any) -> None:
    """An adapter on the embeddings or on the head changes that layer alone, but merging would change a tied one too."""
    head = base.get_output_embeddings()
    layer = head.get_base_layer() if hasattr(head, "get_base_layer") else head
    if isinstance(layer, torch.nn.Linear):
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
