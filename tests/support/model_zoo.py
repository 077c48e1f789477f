"""Every architecture in transformers' lists for five tasks, built tiny and with no dropout or other noise."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import huggingface_hub
import peft
import torch
import transformers
from sweeping import CannotBuild
from torch import nn
from torch.utils.data import default_collate
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

AUTO_CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "masked": transformers.AutoModelForMaskedLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "image": transformers.AutoModelForImageClassification,
}
MODEL_TYPES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "sequence": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "sequence": "SEQ_CLS"}

VOCABULARY = 128
PAD, BOS, EOS = 1, 0, 2
WORDS = range(5, 96)  # The ids of the samples. Special tokens are outside them.
LENGTH = 16
LABEL_LENGTH = 12  # Of a sequence-to-sequence model's targets.
CLASSES = 3
IMAGE_SIZE = 32
MOST_VALUES = 7_000_000  # In a model's parameters and buffers.

# The largest value of a setting whose whole name matches. The first pattern that does so counts.
LIMITS = {
    r"(.*_)?vocab(_size.*)?|codebook_size|num_hash_buckets": VOCABULARY,
    r"max_(.*_)?position_embeddings|n_positions|n_ctx|max_seq_len|max_(source|target)_positions|context_length": 64,
    r"(.*_)?(num_experts_per_tok|moe_topk|moe_k|top_k_experts)": 2,
    r"(.*_)?(n_groups?|topk_group|n_shared_experts|first_k_dense_replace|num_dense_layers)": 1,
    r"(.*_)?(experts|expert_num)": 4,
    r"(.*_)?(num_key_value_heads|num_kv_heads|num_query_groups|heads?)": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim|(.*_)?(d_state|state_size)|(.*_)?chunk_size": 8,
    r"(.*_)?(head_dim|head_size|d_head|dim_head|d_kv|kv_channels|rank|lowrank)": 16,
    r"(.*_)?((intermediate|ffn_hidden|feed_forward)_size|ffn_dim|d_ff|dim_ff|dff|[dn]_inner|mlp_dim).*": 64,
    r"(.*_)?((hidden|embed|embedding|emb)_(size|dim)|d_model|n_embd).*": 32,
    r"dim|lru_width|(.*_)?(projection|proj|output|input|in|out)_(dim|size)|num_filters|(.*_)?bottleneck_size": 32,
    r"image_size": IMAGE_SIZE,
    r"patch_size": 8,
}
LAYER_COUNT = re.compile(r"(.*_)?(num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers)|depth|num_blocks")
RANDOM = re.compile(r".*(drop|jitter|noise).*|mask_(time|feature)_prob")
SPECIAL_TOKEN = re.compile(r".*_token_(id|index)")

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# What the rules above don't get right, by the model type of a config or of a config inside one.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "bit": {"num_groups": 2},
    "blt": {"use_cache": False},
    "cvt": {"embed_dim": [16, 16, 32], "depth": [1, 2, 3], "drop_path_rate": [0.0, 0.0, 0.0]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "donut-swin": {"window_size": 2, "patch_size": 2},
    "dots1": EXPERTS,
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.2, "hidden_dim": 320},
    "esm": {"vocab_size": VOCABULARY, "mask_token_id": 4},
    "esmc": {"vocab_size": VOCABULARY},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": IMAGE_SIZE},
    "led": {"attention_window": 8},
    "levit": {"architectures": ["LevitForImageClassification"], "image_size": 64, "patch_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": 8},
    "longformer": {"attention_window": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": 16},
    "mobilevitv2": {"image_size": 64, "width_multiplier": 0.25},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"d_latents": 32, "num_self_attends_per_block": 1, "max_position_embeddings": LENGTH},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [4, 4], "attn_layers": ["local", "local"]},
    "swin": {"window_size": 2, "patch_size": 2},
    "textnet": {"hidden_sizes": [64, 64, 32, 32, 32], "image_size": [IMAGE_SIZE, IMAGE_SIZE]},
    "xlnet": {"d_head": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "attention_hidden_size": 64},
}


def architectures() -> list[tuple[str, str]]:
    """Return each task with each model type that transformers lists for it."""
    return [(task, model_type) for task, model_types in MODEL_TYPES.items() for model_type in sorted(model_types)]


def build(task: str, model_type: str) -> PreTrainedModel:
    """Return a tiny fp32 model in train mode, with the same weights at each call."""
    with _attempt():
        with torch.device("meta"):
            outline = AUTO_CLASSES[task].from_config(_config(task, model_type))
        size = sum(tensor.numel() for tensor in [*outline.parameters(), *outline.buffers()])
        if size > MOST_VALUES:
            raise CannotBuild(f"it still has {size:,} values")
        torch.manual_seed(0)
        model = AUTO_CLASSES[task].from_config(_config(task, model_type), dtype=torch.float32).train()
        for module in model.modules():
            if isinstance(module, (nn.Dropout, nn.Dropout1d, nn.Dropout2d)):
                module.p = 0.0  # Some have a rate that no setting reaches.
        _try_a_step(model, samples(task, model_type, model, 2))
    return model


def samples(task: str, model_type: str, model: nn.Module, count: int) -> list[dict[str, torch.Tensor]]:
    """Return rows for `model(**batch)`, padded to one length. A longer list begins with the rows of a shorter one."""
    generator = torch.Generator().manual_seed(1)
    if task == "image":
        return [_image_row(model.config, generator) for _ in range(count)]
    if task == "seq2seq" and not model.config.is_encoder_decoder:
        task = "causal"  # Speech models with a decoder alone are in this list too.
    rows = [_token_row(task, index, generator) for index in range(count)]
    if model_type == "fsmt":  # It does not make the decoder's inputs from the labels.
        rows = [row | {"decoder_input_ids": row["labels"].roll(1).clamp(min=PAD)} for row in rows]
    return rows


def with_lora(model: PreTrainedModel, task: str) -> peft.PeftModel:
    """Put LoRA on the model's linear layers, in place. Its B matrices are not zero, so it changes the outputs."""
    with _attempt():
        torch.manual_seed(2)
        config = peft.LoraConfig(
            r=2,
            target_modules="all-linear",
            task_type=PEFT_TASKS.get(task),
            init_lora_weights=False,
        )
        adapted = peft.get_peft_model(model, config).train()
        _try_a_step(adapted, samples(task, model.config.model_type, model, 2))
    return adapted


@contextlib.contextmanager
def _attempt() -> Iterator[None]:
    """Work offline, quietly and with a random stream of one's own, and turn any failure into `CannotBuild`."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    offline = mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    try:
        with offline, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    except CannotBuild:
        raise
    except Exception as error:
        raise CannotBuild(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _try_a_step(model: nn.Module, rows: list[dict[str, torch.Tensor]]) -> None:
    """Run a forward and a backward pass, and leave the weights and buffers as they were."""
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    loss = model(**default_collate(rows)).loss
    if loss is None or loss.ndim:
        raise CannotBuild("it gives no single loss for labels")
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if not all(tensor.isfinite().all() for tensor in [loss, *gradients]):
        raise CannotBuild("its loss or a gradient is not finite")
    model.zero_grad()
    model.load_state_dict(before)


def _config(task: str, model_type: str) -> PreTrainedConfig:
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _small_settings(kind())
    if task in ("sequence", "image"):
        settings["num_labels"] = CLASSES
    if task == "causal" and hasattr(kind, "is_decoder"):
        settings["is_decoder"] = True
    return kind(**settings)


def _small_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the arguments that make a small config of the same class."""
    stored = vars(config)
    defaults = {field.name: stored[field.name] for field in dataclasses.fields(config) if field.name in stored}
    settings = _few_layers(defaults)
    for name, value in defaults.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **_small_settings(value)}
        elif name not in settings and _small_value(name, value) != value:
            settings[name] = _small_value(name, value)
    large_ids = [name for name, value in defaults.items() if SPECIAL_TOKEN.fullmatch(name) and type(value) is int]
    settings.update(zip(large_ids, range(WORDS.stop, VOCABULARY), strict=False))
    if any("vocab_size" in name or name == "pad_token_id" for name in defaults):
        settings.update(pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
    if config.is_encoder_decoder:
        settings.update(pad_token_id=PAD, decoder_start_token_id=BOS)
    return settings | OVERRIDES.get(config.model_type, {})


def _few_layers(defaults: dict[str, Any]) -> dict[str, Any]:
    """Keep two layers, or up to four where the config lists layers of different kinds."""
    settings: dict[str, Any] = {}
    for name, count in defaults.items():
        if not (LAYER_COUNT.fullmatch(name) and type(count) is int and count > 2):
            continue
        lists = {
            key: value for key, value in defaults.items() if isinstance(value, (list, tuple)) and len(value) == count
        }
        kinds = [[value[layer] for key, value in lists.items() if "type" in key] for layer in range(count)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        if len(kept) == 1:
            kept = [0, 1]
        settings[name] = len(kept)
        for key, value in lists.items():
            settings[key] = _small_value(key, [value[layer] for layer in kept])
    return settings


def _small_value(name: str, value: Any) -> Any:
    if RANDOM.fullmatch(name) and type(value) is float:
        return 0.0
    if name == "depths" and value:
        return [min(depth, 1) for depth in value]
    if name in ("hidden_sizes", "embed_dims") and value:
        return [16 * (stage + 1) for stage in range(len(value))]
    if name in ("num_heads", "num_attention_heads", "num_attention_heads_per_layer") and isinstance(
        value, (list, tuple)
    ):
        return [2] * len(value)
    if type(value) is int:
        return next((min(value, limit) for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), value)
    return value


def _token_row(task: str, index: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    length = (LENGTH, 5, 12, 4, 7, 15, 6)[index % 7]
    ids = torch.randint(WORDS.start, WORDS.stop, (LENGTH,), generator=generator)
    targets = torch.randint(WORDS.start, WORDS.stop, (LENGTH,), generator=generator)
    is_token = torch.arange(LENGTH) < length
    ids[length - 1] = EOS  # BART's kin classify by it.
    ids[~is_token] = PAD
    if task == "causal":
        labels = ids.where(is_token, -100)
    elif task == "masked":
        labels = targets.where(is_token & (torch.arange(LENGTH) % 3 != 0), -100)
    elif task == "seq2seq":
        labels = targets.where(torch.arange(LENGTH) < length - 2, -100)[:LABEL_LENGTH]
    else:
        labels = targets[0] % CLASSES
    return {"input_ids": ids, "attention_mask": is_token.long(), "labels": labels}


def _image_row(config: PreTrainedConfig, generator: torch.Generator) -> dict[str, torch.Tensor]:
    size = getattr(getattr(config, "vision_config", config), "image_size", IMAGE_SIZE)
    height, width = size if isinstance(size, (list, tuple)) else (size, size)
    pixels = torch.randn(3, height, width, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (), generator=generator)}
