"""Tiny transformers and peft models, with rows of unequal length."""

import torch
import transformers
from jobs import DEVICE
from torch import nn

from engine import EpochBasedTrainer

VOCABULARY = 32
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL["num_attention_heads"] = 2
DECODER = {**SMALL, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**DECODER, attention_bias=True),
    "gpt2": lambda: transformers.GPT2Config(**GPT2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    # Its files have a tensor for each expert, and its model one for all.
    "mixtral": lambda: transformers.MixtralConfig(**DECODER, num_local_experts=2, experts_implementation="eager"),
}


def causal(kind="llama", seed=0):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())


def adapted(base, kind="LoraConfig", **settings):
    import peft

    usual = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]} if kind == "LoraConfig" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(1)
    return peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", **usual | settings))


class Holder(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, **inputs):
        return self.lm(**inputs)


def texts(count=28):
    dice = torch.Generator().manual_seed(0)
    lengths = torch.randint(3, 12, (count,), generator=dice)
    return [{"input_ids": torch.randint(3, VOCABULARY, (length,), generator=dice)} for length in lengths]


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def trainer_for(model, work_dir, *hooks, **train):
    loader = {"batch_size_per_gpu": 2, "shuffle": False}
    usual = {
        "work_dir": str(work_dir),
        "max_updates": 3,
        "optimizer": {"type": "AdamW", "lr": 0.01},
        "dataloader": loader,
    }
    data = {"train_dataset": texts(), "eval_dataset": texts(4), "data_collator": pad}
    return EpochBasedTrainer(model, cfg={"train": usual | train}, callbacks=hooks, device=DEVICE, **data)


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=pad(texts(2))["input_ids"].to(next(model.parameters()).device)).logits.cpu()
