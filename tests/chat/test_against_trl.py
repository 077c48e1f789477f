"""Ten updates beside TRL's trainers, from the same weights on the same conversations."""

import datasets
import peft
import pytest
import torch
import transformers
from chat_jobs import TAGGED, chats, config, example, pairs, save_model, trainer_of, write
from jobs import rows

trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

THEIRS = {"max_steps": 10, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_epsilon": 1e-6}
THEIRS |= {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "train_sampling_strategy": "sequential"}
THEIRS |= {"output_dir": "theirs", "save_strategy": "no", "report_to": "none", "logging_steps": 1}
ADAMW = {"type": "AdamW", "lr": 1e-3, "eps": 1e-6, "weight_decay": 0, "options": {"grad_clip": {"max_norm": 1}}}


def compare(cfg, their_trainer, *, lora):
    """`their_trainer` gets a copy of our model before training."""
    cfg["model"]["lora"] = {"r": 2} if lora else None
    ours = trainer_of(cfg, device="cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    first = {key: value.clone() for key, value in ours.model.model.state_dict().items()}
    model.load_state_dict(first)
    theirs = their_trainer(model)
    theirs.train(), ours.train()

    losses = [each["loss"] for each in theirs.state.log_history if "loss" in each]
    assert len(losses) == 10 and [row["loss"] for row in rows("ours")] == pytest.approx(losses, abs=1e-5)
    found, expected = ours.model.model.state_dict(), model.state_dict()
    apart = max((value - expected[key]).abs().max() for key, value in found.items())
    moved = max((value - first[key]).abs().max() for key, value in found.items())
    print(f"The weights have moved by {moved:.1e}, and are {apart:.1e} from TRL's.")
    assert apart < 1e-5 and moved > 5e-3


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("pack", [False, True])
def test_sft(pack, lora):
    """The two lay out packed rows differently, so there each update has all conversations."""
    save_model(template=TAGGED)
    write(chats())
    size = 24 if pack else 6
    loader = {"batch_size_per_gpu": 2, "global_batch_size": size, "shuffle": False}
    options = {"packing": pack, "max_length": 64, "assistant_only_loss": True, "per_device_train_batch_size": size}

    def their_trainer(model):
        return trl.SFTTrainer(
            model, trl.SFTConfig(**THEIRS, **options), train_dataset=datasets.Dataset.from_list(chats())
        )

    compare(config("ours", pack=pack, max_updates=10, dataloader=loader, optimizer=ADAMW), their_trainer, lora=lora)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo(lora):
    """TRL scores all that follows the prompt, so this template has nothing after an end token."""
    save_model(template=TAGGED.replace("{{ '\n' }}", ""))
    write(pairs(), "pairs.jsonl")
    loader = {"batch_size_per_gpu": 2, "global_batch_size": 4, "shuffle": False}

    def their_trainer(model):
        reference = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
        settings = trl.DPOConfig(**THEIRS, beta=0.1, per_device_train_batch_size=4)
        return trl.DPOTrainer(model, reference, settings, train_dataset=datasets.Dataset.from_list(pairs()))

    compare(example("dpo", "ours", max_updates=10, dataloader=loader, optimizer=ADAMW), their_trainer, lora=lora)
