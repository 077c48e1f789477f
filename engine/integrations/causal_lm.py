"""`CausalLM`: a pretrained language model from its name, with LoRA if the config asks for it."""

from __future__ import annotations

import re
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional

from ..builder.arguments import check_arguments
from ..builder.registry import MODELS
from ..config.paths import ConfigPath
from ..errors import ConfigError, first_few, import_extra, suggest
from ..libraries import ModelWrapper
from ..metrics.task import IGNORED

# The keys of a model's config that change nothing of what the trained model answers.
_OF_TRAINING = re.compile(r"dtype|drop|use_cache|router_logits|aux_loss")
_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@MODELS.register_module()
class CausalLM(ModelWrapper):
    """A causal language model of transformers', which computes logits for the scored tokens alone.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        lora: The arguments of peft's `LoraConfig`, or true for its defaults. It covers all linear layers but the head
            unless it has `target_modules`. Checkpoints then hold the adapter alone.
        options: Further arguments of `from_pretrained`, such as `revision` or `attn_implementation`. Without a `dtype`,
            the weights are fp32 under `precision: fp32`, and else frozen ones keep the type of their file.

    Attributes:
        model: The model of transformers or peft, as for `generate`.

    Raises:
        ConfigError: The model can't be loaded, or an argument is wrong.
    """

    def __init__(self, name: str, lora: dict[str, Any] | bool | None = None, **options: Any) -> None:
        super().__init__()
        model = _pretrained(name, options)
        self.has_adapter = lora is not None and lora is not False
        self.has_chosen_type = bool(options.keys() & {"dtype", "torch_dtype"})
        self.revision = options.get("revision")
        self.changes = [key for key in options if key in model.config.to_dict() and not _OF_TRAINING.search(key)]
        self.model = _with_lora(model, lora if isinstance(lora, dict) else {}) if self.has_adapter else model
        self.train()

    def forward(
        self,
        input_ids: torch.Tensor,
        labels: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        returns: Literal["loss", "logits", "log_probs"] = "loss",
    ) -> Any:
        """Score each position against the next label.

        Args:
            input_ids: Rows of tokens.
            labels: The same, with -100 for the tokens that are not scored. Without them, the result is the model's own.
            attention_mask: 0 for padding.
            position_ids: For packed rows. They start again at 0 with each document.
            returns: `loss` gives a mapping with the mean `loss`, and in eval mode each position's `predictions`.
                `logits` gives a matrix with a row for each scored token. `log_probs` gives each row's sum over those.
        """
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        inputs = {key: value for key, value in inputs.items() if value is not None}
        if labels is None:
            return self._run(inputs)
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        # A compiled graph has fixed shapes, so there a loss is taken over all positions.
        if torch.compiler.is_compiling() and returns != "logits":
            places = torch.arange(labels.numel(), device=labels.device)
        else:
            places = torch.compiler.disable(_scored)(input_ids, targets)
        logits, added = self._logits_at(places, inputs)
        targets = targets.flatten()[places]
        if returns == "logits":
            return logits
        if returns == "log_probs":
            losses = functional.cross_entropy(logits, targets, reduction="none")
            return -losses.new_zeros(labels.numel()).index_put((places,), losses).view_as(labels).sum(1)
        if returns != "loss":
            raise ConfigError(f"CausalLM returns `loss`, `logits` or `log_probs`, found {returns!r}.")
        loss = functional.cross_entropy(logits, targets)
        outputs = {"loss": loss if added is None else loss + added}
        if not self.training:
            unscored = labels.new_full((labels.numel(),), IGNORED)
            outputs["predictions"] = unscored.index_put((places,), logits.argmax(1)).view_as(labels)
        return outputs

    def _run(self, inputs: dict[str, Any]) -> Any:
        """With a cache, packed documents would attend to each other. FlashAttention finds them only in a single row."""
        is_flash = "flash" in str(vars(self.model.config).get("_attn_implementation_internal"))
        if not (is_flash and "position_ids" in inputs):
            return self.model(**inputs, use_cache=False, return_dict=True)
        in_one_row = {key: value.reshape(1, -1) for key, value in inputs.items()}
        outputs = self.model(**in_one_row, use_cache=False, return_dict=True)
        if outputs.logits.shape[1] == inputs["input_ids"].numel():
            outputs.logits = outputs.logits.view(*inputs["input_ids"].shape, -1)
        return outputs

    def _logits_at(self, places: torch.Tensor, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The logits at `places` of the flattened rows, and the term that a mixture of experts adds to its loss.

        The model runs whole, so whatever it does to its logits is done. Only its head is handed fewer positions.
        """
        positions = inputs["input_ids"].numel()

        def keep_scored(head: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
            hidden, *others = arguments
            is_by_position = hidden.ndim == 3 and hidden.shape[0] * hidden.shape[1] == positions
            return (hidden.flatten(0, 1).index_select(0, places)[None], *others) if is_by_position else None

        head = self.model.get_output_embeddings()
        if head is None or torch.compiler.is_compiling():
            outputs = self._run(inputs)
        else:
            with head.register_forward_pre_hook(keep_scored):
                outputs = self._run(inputs)
        logits = outputs.logits.flatten(0, 1)
        if len(logits) != len(places):  # The model has used its head's weights without calling it.
            logits = logits.index_select(0, places)
        balance = outputs.get("aux_loss")
        added = balance * self.model.config.router_aux_loss_coef if isinstance(balance, torch.Tensor) else None
        return logits.float(), added


def _scored(input_ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The places in the flattened rows whose next label is scored. Finding them waits for the device."""
    is_scored = targets != IGNORED
    places = is_scored.flatten().nonzero()[:, 0]
    ahead = (targets[:, :-2] == input_ids[:, 2:]) | ~is_scored[:, :-2]
    is_unlike = (targets[:, :-2] != input_ids[:, 1:-1]) & is_scored[:, :-2]
    if bool(ahead.all() & (is_unlike.sum() > 4)):
        raise ConfigError(
            "The batch's labels are one token ahead of its input_ids, and CausalLM shifts them itself, so it would "
            "learn to skip a token. Give it labels that equal the inputs, as TokenDataset does without `shift`."
        )
    return places


def _pretrained(name: str, options: dict[str, Any]) -> Any:
    """Load a causal language model. A folder that lacks some of its weights is refused, where transformers warns."""
    transformers = import_extra("transformers", "lora")
    # Kernels from the hub are taken where they can be fetched, so a resume on another node might get other bits.
    defaults = {"trust_remote_code": False, "use_kernels": False}
    if options.get("dtype") in _TYPES:
        options = options | {"dtype": _TYPES[options["dtype"]]}
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, **defaults | options, output_loading_info=True
        )
    except Exception as error:  # transformers has no class of its own for a wrong argument.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"can't load {name!r} as a causal language model: {cause}") from None
    if getattr(model, "peft_config", None):
        raise ConfigError(f"{name} is an adapter. Name its base here with the same `lora`, and it in train.load_from.")
    if report["missing_keys"]:
        raise ConfigError(
            f"{name} has no values for {first_few(sorted(report['missing_keys']))}, which would start at random."
        )
    return model


def _with_lora(model: Any, given: dict[str, Any]) -> Any:
    """Wrap the model by peft. `given` are the arguments of `LoraConfig`, and each layer that they name must exist."""
    peft = import_extra("peft", "lora")
    place = ConfigPath(("lora",))
    # GPT-2 and its kin keep their linear layers' weights transposed.
    transposed = import_extra("transformers.pytorch_utils", "lora").Conv1D
    is_transposed = any(isinstance(module, transposed) for module in model.modules())
    defaults = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "fan_in_fan_out": is_transposed}
    if str(given.get("init_lora_weights")).startswith("pissa_niter"):
        raise place.error("pissa_niter changes the base at random, so the adapter would fit no other. Use pissa.")
    arguments: dict[str, Any] = defaults | check_arguments(peft.LoraConfig, given, (), place)
    names = [f".{name}" for name, _ in model.named_modules()]
    for key in ("target_modules", "modules_to_save"):  # peft is content if one of a list is found.
        for wanted in arguments[key] if isinstance(arguments.get(key), list) else ():
            if not any(name.endswith(f".{wanted}") for name in names):
                layers = {name.rpartition(".")[2] for name in names}
                raise (place / key).error(f"the model has no layer {wanted!r}.{suggest(wanted, layers)}")
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**arguments))
    except ValueError as error:
        raise place.error(str(error)) from None
