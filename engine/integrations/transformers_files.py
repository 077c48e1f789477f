"""What transformers' files hold of a model, and what they call its tensors."""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .. import libraries, rng
from ..checkpoint.foreign.hugging_face import CONFIG, GENERATION_CONFIG
from ..wrappers import class_of, named_modules, named_parameters, unwrapped

# The names that a model's weights may have in its folder, in the order in which `from_pretrained` looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass
class Model(libraries.FullModel):
    """A `PreTrainedModel` without adapters, whose keys in the user's model start with `prefix`."""

    module: Any
    prefix: str
    # The layout of a large model takes a second to find, so `describe` keeps it while the model has these keys.
    _model_keys: list[str] = field(default_factory=list, compare=False)
    _layout: dict[str, Any] | None = field(default=None, compare=False)

    def describe(self, keys: Collection[str], trained: Collection[str]) -> dict[str, Any]:
        """The text of the config files that `save_pretrained` would write, by their names, and its `layout`."""
        if self._model_keys != list(keys):
            own = [key.removeprefix(self.prefix) for key in keys if key.startswith(self.prefix)]
            try:
                self._layout = self._find_layout(own)
            except Exception:  # The configs are of use without it, and `export` then goes by them.
                self._layout = None
            self._model_keys = list(keys)
        return {"files": config_files(self.module), "layout": self._layout}

    def as_saved(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        with unwrapped(self.module) as plain, quietly():
            return dict(_library("core_model_loading").revert_weight_conversion(plain, dict(weights)))

    def fit_weights(self, saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """Try the keys as they are, under our prefix, and as transformers converts them. The most matches win."""
        # The file may be of the bare model, or of another module around it. The model's first key shows which.
        first = next(key for key in live if key.startswith(self.prefix)).removeprefix(self.prefix)
        outer = next((key.removesuffix(first) for key in saved if key.endswith(f".{first}")), "")
        moved = {self.prefix + key.removeprefix(outer): value for key, value in saved.items()}
        options = [saved, moved]
        if not live.keys() >= moved.keys():
            options.append({self.prefix + key: value for key, value in self._converted(saved).items()})
        return max(options, key=lambda option: (len(live.keys() & option.keys()), -len(option)))

    def _converted(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A `save_pretrained` file under the module's keys.

        transformers renames and fuses tensors as it loads them, so it is made to load the file into a twin of the
        module. What it could not place is passed on as it is, for the caller's report of keys that don't match.
        """
        # In the file's own type, only the tensors that are fused need memory.
        types = {value.dtype for value in saved.values() if torch.is_tensor(value) and value.is_floating_point()}
        is_narrow = types in ({torch.bfloat16}, {torch.float16})
        dtype = types.pop() if is_narrow else self.module.dtype
        twin, unset, unexpected = _load_twin(self.module, copy.deepcopy(self.module.config), saved, dtype=dtype)
        loaded = {key: value for key, value in twin.state_dict().items() if key not in unset}
        return {key: saved[key] for key in unset | unexpected if key in saved} | loaded

    def _find_layout(self, keys: list[str]) -> dict[str, Any]:
        """How `save_pretrained` would make its file from the module's `keys`. It is tried on tensors without values.

        Returns:
            `keys`: For each key of the file, the module's key of the same tensor, or None if it is cut or joined.
            `converted`: The module's keys that those others are made from.
            `class`: The nearest class of transformers' own, which can make them.
        """
        known = (kind for kind in class_of(self.module).__mro__ if kind.__module__.startswith("transformers.models."))
        layout: dict[str, Any] = {
            "keys": {key: key for key in keys},
            "converted": [],
            "class": next((k.__name__ for k in known), ""),
        }
        if getattr(self.module, "hf_quantizer", None) is not None:  # Its quantizer decides, from the values.
            return layout
        tensors: dict[str, torch.Tensor] = {**named_parameters(self.module, aliases=True)}
        for prefix, module in named_modules(self.module):
            tensors.update((prefix + name, buffer) for name, buffer in module.named_buffers(recurse=False))
        shapes = {key: tensors[key].shape if key in tensors else () for key in self._saved_keys(keys, tensors)}
        stand_ins = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        key_of = {id(value): key for key, value in stand_ins.items()}
        origins = {name: key_of.get(id(value)) for name, value in self.as_saved(stand_ins).items()}
        return layout | {"keys": origins, "converted": sorted(stand_ins.keys() - origins.values())}

    def _saved_keys(self, keys: list[str], tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """Those of the `keys` that `save_pretrained` keeps: one for a tied tensor, and none for some constants.

        It drops the others from the state dict that it is given, also on a process that it tells to write nothing.
        Earlier versions write all the same, and take each key out as they do.
        """
        stand_ins = {id(tensor): torch.empty(1, device="cpu") for tensor in tensors.values()}
        state = {key: stand_ins[id(tensors[key])] if key in tensors else torch.empty(1, device="cpu") for key in keys}
        with unwrapped(self.module) as plain, quietly(), tempfile.TemporaryDirectory(prefix="engine-") as folder:
            model = object.__new__(type(plain))  # A shallow copy, since it writes to the model's config.
            vars(model).update(vars(plain), config=copy.deepcopy(plain.config))
            try:
                _library("modeling_utils").PreTrainedModel.save_pretrained(
                    model, folder, is_main_process=False, state_dict=state, save_original_format=False
                )
            except RuntimeError:  # The user has tied weights that `from_pretrained` won't, so each needs its copy.
                return keys
            kept = set(state).union(*(load_file(file) for file in Path(folder).glob("*.safetensors")))
        return [key for key in keys if key in kept]


def config_files(model: Any) -> dict[str, str]:
    """The text of the config files that `save_pretrained` would write, by their names."""
    config = copy.deepcopy(model.config)
    config.architectures = [class_of(model).__name__]
    config.dtype = model.dtype
    vars(config).pop("transformers_weights", None)  # It names a file of the folder that the model came from.
    files = {CONFIG: config.to_json_string()}
    if model.can_generate() and model.generation_config is not None:
        files[GENERATION_CONFIG] = model.generation_config.to_json_string()
    return files


def empty_model(config: str, class_name: str) -> Model | None:
    """The model of that class and config on the meta device. Only transformers' own code runs."""
    kind = getattr(_library(), class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, _library("modeling_utils").PreTrainedModel)):
        return None
    with quietly(), tempfile.TemporaryDirectory(prefix="engine-") as folder:
        Path(folder, CONFIG).write_bytes(config.encode())
        # A config may name kernels on the hub in place of these.
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        settings = kind.config_class.from_pretrained(folder, **plain)  # type: ignore[attr-defined]
        with torch.device("meta"):
            return Model(kind(settings), "")


def unlike_source(model: Any) -> set[str]:
    """The names of the tensors that the files which `model` came from lack, or have in another shape.

    It loads the files' headers into a twin without values. If they can't be read, the embeddings may have been resized
    for all that is known, so the answer is their names.
    """
    try:
        config = copy.deepcopy(model.config)
        vars(config).pop("quantization_config", None)
        _, unset, _ = _load_twin(model, config, _headers(model.name_or_path, config), device_map="meta")
    except Exception:  # transformers has errors of all kinds for files that it can't find or place.
        return _embedding_names(model)
    # A quantized weight has a shape or a type of its own, in the model and in the file alike.
    packed = {name for name, value in named_parameters(model).items() if not value.is_floating_point()}
    return unset - {name.replace(".base_layer.", ".") for name in packed}


def _headers(source: str, config: Any) -> dict[str, torch.Tensor]:
    """The tensors of a model's folder, or of its copy in the hub's cache, without their values."""
    find = _library("utils").cached_file
    for name in filter(None, [getattr(config, "transformers_weights", None), *_WEIGHTS]):
        with contextlib.suppress(OSError):
            file = Path(find(source, name, local_files_only=True))
            break
    else:
        raise FileNotFoundError(source)
    names = set(json.loads(file.read_bytes())["weight_map"].values()) if file.suffix == ".json" else {file.name}
    read = _library("modeling_utils").load_state_dict
    return {key: value for name in names for key, value in read(str(file.parent / name), "meta").items()}


def _embedding_names(model: Any) -> set[str]:
    """The names that the parameters of a model's input and output embeddings have in its files."""
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):
        return set()
    prefixes = [prefix for prefix, module in named_modules(model) if module in layers]
    return {prefix + name for prefix in prefixes for name in ("weight", "bias")}


def _load_twin(model: Any, config: Any, saved: Mapping[str, Any], **options: Any) -> tuple[Any, set[str], set[str]]:
    """Load a file's tensors into a new model of the same class.

    Returns:
        That model, its keys that got no value, and the file's that found no place.
    """
    with quietly():
        twin, report = class_of(model).from_pretrained(
            None,
            config=config,
            state_dict=dict(saved),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,
            **options,
        )
    unset = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    return twin, unset, set(report["unexpected_keys"])


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Let transformers work on a stand-in, without its reports and progress bars, or a trace in the random streams."""
    logs = _library("utils.logging")
    with contextlib.ExitStack() as stack:
        stack.enter_context(rng.preserved())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logs.set_verbosity, logs.get_verbosity())
        logs.set_verbosity_error()
        if logs.is_progress_bar_enabled():
            stack.callback(logs.enable_progress_bar)
            logs.disable_progress_bar()
        yield


def _library(module: str = "") -> Any:
    """transformers, or one of its modules."""
    return importlib.import_module(f"transformers.{module}".rstrip("."))
