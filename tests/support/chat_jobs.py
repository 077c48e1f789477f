"""A tiny chat model with its tokenizer, conversations for it, and the real templates that TRL ships."""

import importlib.util
import itertools
import json
import random
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from jobs import DEVICE, ROOT, Probe

from engine import build_trainer
from engine.builder import build_dataset

WORDS = ["ferry", "lake", "north", "mill", "snow", "pipe", "road", "wind", "dusk", "shore", "noon", "cold", "long"]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TAGGED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SPECIAL = re.compile(r"<\|[\w ]+\|>|<\uff5c[\w\u2581]+\uff5c>|<\|?\w+\|>|<\|\w+>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def tokenizer_for(template=CHATML, eos="<|im_end|>", *, adds_bos=False, more=()):
    """A byte-level BPE that knows `WORDS`, and has as special tokens what looks like one in the template."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    specials = list(dict.fromkeys(["<pad>", "<s>", eos, *more, *_SPECIAL.findall(template or "")]))
    settings = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=specials, show_progress=False)
    inner.train_from_iterator([" ".join(WORDS * 2), *WORDS, "user", "assistant", "system"], settings)
    if adds_bos:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": eos}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **names)


def real_templates():
    """By name. Those whose names end in `_training` have `{% generation %}`."""
    spec = importlib.util.find_spec("trl")
    if spec is None:
        pytest.skip("needs trl")
    files = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja"))
    return {path.stem: path.read_text() for path in files}


def save_model(folder="base", kind="Llama", *, template=CHATML, seed=0, dtype=torch.float32, **settings):
    tokenizer = tokenizer_for(template)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(seed)
    config = getattr(transformers, f"{kind}Config")(**sizes | ids | settings)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def chats(count=24, seed=0):
    dice = random.Random(seed)

    def words(most):
        return " ".join(dice.choices(WORDS, k=dice.randint(1, most)))

    turns = ([(user(words(3)), assistant(words(6))) for _ in range(dice.randint(1, 2))] for _ in range(count))
    return [{"messages": list(itertools.chain(*each))} for each in turns]


def pairs(count=12):
    sides = zip(chats(count), chats(count, seed=1), strict=True)
    return [
        {"prompt": a["messages"][:1], "chosen": a["messages"][1:2], "rejected": b["messages"][1:2]} for a, b in sides
    ]


def write(rows, path="chats.jsonl"):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def chat_of(rows, tokenizer=None, **arguments):
    """A `Chat` of some rows, or of a file."""
    files = rows if isinstance(rows, str) else write(rows)
    return build_dataset({"type": "Chat", "files": files, "tokenizer": tokenizer or tokenizer_for(), **arguments})


def marked(sample, tokenizer):
    """A sample as text, with the scored tokens in brackets."""
    tokens = zip(sample["input_ids"].tolist(), sample["labels"].tolist(), strict=True)
    runs = [(key, [each for each, _ in run]) for key, run in itertools.groupby(tokens, lambda pair: pair[1] != -100)]
    return "".join(f"«{tokenizer.decode(ids)}»" if key else tokenizer.decode(ids) for key, ids in runs)


def all_marked(rows, tokenizer=None, **arguments):
    chat = chat_of(rows, tokenizer, **arguments)
    return [marked(chat[index], chat.tokenizer) for index in range(len(chat))]


def config(work_dir, *, lora=True, pack=True, **train):
    model = {"type": "CausalLM", "name": "base", "lora": {"r": 2, "lora_dropout": 0.1} if lora else None}
    usual = {"work_dir": str(work_dir), "max_updates": 4, "optimizer": {"type": "AdamW", "lr": 0.01}, "resume": True}
    usual |= {"dataloader": {"global_batch_size": 3}, "logging": {"interval": 1}}
    usual["checkpoint"] = {"period": {"interval": 1}}
    data = {"type": "Chat", "files": "chats.jsonl", "length": 64, "pack": pack}
    return {"model": model, "dataset": {"train": data}, "train": usual | train}


def example(name, work_dir, **train):
    """The job of `examples/dpo.py` or `examples/distill.py`, for the tiny models."""
    cfg = config(work_dir, **train) | {"custom_imports": [str(ROOT / "examples" / f"{name}.py")]}
    if name == "distill":
        return cfg | {
            "trainer": "DistillTrainer",
            "frozen_models": {"teacher": {"type": "CausalLM", "name": "teacher"}},
        }
    cfg["dataset"] = {"train": {"type": "Chat", "files": "pairs.jsonl", "pairs": True}}
    return cfg | {"trainer": "DPOTrainer", "frozen_models": {"reference": {"type": "CausalLM", "name": "base"}}}


def trainer_of(cfg, *hooks, **arguments):
    return build_trainer(None, {"cfg": cfg, "callbacks": hooks, "device": DEVICE, **arguments})


def run(cfg, stop_at=None):
    """Train, on any rank. Returns the iteration that it has started from."""
    probe = Probe(stop_at, "stop")
    trainer_of(cfg, probe).train()
    return probe.started_at
