"""`engine export CKPT DIR/`, opened with `from_pretrained`."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hugging_face_jobs import SMALL, Holder, adapted, causal, logits_of, trainer_for
from jobs import write_config
from processes import engine, new_python
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from engine import CheckpointError, EpochBasedTrainer
from engine.checkpoint.tools.export import export

SMALL_FILES = {"checkpoint": {"period": {"trainable_only": True}}}


def opened(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_transformers_model_gives_the_same_logits(kind):
    (model := causal(kind)).generation_config.max_new_tokens = 7
    trainer_for(model, "run").train()
    report = export(["run"], "out/")
    assert (report["added"], report["notes"]) == (["config.json", "generation_config.json"], [])
    torch.testing.assert_close(logits_of(theirs := opened("out")), logits_of(model))
    assert (theirs.config.architectures, theirs.generation_config.max_new_tokens) == ([type(model).__name__], 7)


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)),
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
        ),
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=16)),
        lambda: causal().to(torch.bfloat16),
    ],
    ids=["bert", "t5", "vit", "bf16"],
)
def test_tied_and_renamed_weights_and_their_type_come_back(build):
    EpochBasedTrainer(model := build(), work_dir="run", device="cpu").save_checkpoint("first")
    export(["run/first"], "out/")
    torch.testing.assert_close(opened("out", type(model)).state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_model_inside_a_module_of_the_users_opens_and_so_does_that_module():
    (model := Holder(causal("gpt2"))).scale = torch.nn.Parameter(torch.ones(()))
    (trainer := trainer_for(model, "run", hooks=[{"type": "EMAHook", "decay": 0.5}])).train()
    assert export(["run"], "out/")["notes"] == ["from_pretrained gives the model's lm, without scale."]
    with trainer.scored_weights():
        torch.testing.assert_close(logits_of(theirs := opened("out")), logits_of(model))
    assert trainer.evaluate("out", strict=True) == trainer.evaluate("run")
    assert trainer_for(causal("gpt2", seed=1), "plain").evaluate("out") == trainer.evaluate("run")
    trainer_for(tuned := opened("out"), "tuned").train()
    export(["tuned"], "second/")
    torch.testing.assert_close(logits_of(opened("second")), logits_of(tuned))
    theirs.save_pretrained("again")
    assert torch.equal(logits_of(opened("again")), logits_of(theirs))


@pytest.fixture
def base(tmp_path):
    causal().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "modules_to_save": ["lm_head"]},
        {"kind": "IA3Config"},
        {"kind": "PromptTuningConfig", "num_virtual_tokens": 2},
    ],
    ids=["lora", "dora with a head", "ia3", "prompt"],
)
@pytest.mark.parametrize("holder", [lambda model: model, Holder], ids=["alone", "held"])
def test_an_adapter_gives_the_same_logits_and_has_pefts_own_files(base, settings, holder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Else peft asks the hub whether "out" has a tokenizer.
    trainer_for(holder(model := adapted(base, **settings)), "run", **SMALL_FILES).train()
    assert export(["run"], "out/")["notes"] == [
        f"A tokenizer or a processor is not in a checkpoint: take it from {base}."
    ]
    torch.testing.assert_close(logits_of(peft.AutoPeftModelForCausalLM.from_pretrained("out")), logits_of(model))
    model.save_pretrained("theirs")
    torch.testing.assert_close(*(load_file(f"{each}/adapter_model.safetensors") for each in ("out", "theirs")))
    trainer_for(other := holder(adapted(base, **settings)), "other").evaluate("out")
    assert torch.equal(logits_of(other), logits_of(model))


def test_what_a_run_has_trained_of_the_base_goes_with_the_adapter(base):
    (model := adapted(base)).base_model.model.model.norm.requires_grad_(True)
    trainer_for(model, "run", **SMALL_FILES).train()
    export(["run"], "out/")
    torch.testing.assert_close(logits_of(peft.PeftModel.from_pretrained(opened(base), "out")), logits_of(model))


def test_an_adapter_that_transformers_holds_itself(base):
    (model := opened(base)).add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    trainer_for(model, "run", **SMALL_FILES).train()
    export(["run"], "out/")
    torch.testing.assert_close(logits_of(AutoModelForCausalLM.from_pretrained("out")), logits_of(model))


def test_an_adapter_whose_file_peft_computes_is_saved_and_export_says_what_to_do(base):
    trainer_for(adapted(base, "PromptEncoderConfig", num_virtual_tokens=2), "run").train()
    report = export(["run"], "out/")
    assert (report["added"], "call its save_pretrained" in report["notes"][0]) == ([], True)


def test_a_checkpoint_without_its_frozen_weights_gets_no_config_unless_they_are_added(base):
    (model := opened(base)).model.layers[0].requires_grad_(False)
    trainer_for(model, "run", **SMALL_FILES).train()
    assert export(["run"], "part/")["added"] == []
    export(["run"], "whole/", base=base)
    torch.testing.assert_close(logits_of(opened("whole")), logits_of(model))


def test_a_config_that_is_there_already_is_kept_unless_forced():
    trainer_for(causal(), "run").train()
    Path("out").mkdir()
    Path("out/config.json").write_text("{}")
    assert "config.json was there already" in export(["run"], "out/")["notes"][0]
    assert Path("out/config.json").read_text() == "{}"
    export(["run"], "out/", force=True)
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "llama"


def test_files_in_the_folder_that_would_mislead_from_pretrained_are_named_and_kept(base):
    trainer_for(Holder(causal()), "held").train()
    Path("own").mkdir()
    Path("own/config.json").write_text("{}")
    report = export(["held"], "own/", force=True)
    assert (report["added"], "can't open" in report["notes"][0], Path("own/config.json").read_text()) == (
        [],
        True,
        "{}",
    )
    adapted(base).save_pretrained("adapter")
    with pytest.raises(CheckpointError, match="has an adapter"):
        export(["held"], "adapter/", force=True)


@pytest.mark.long
def test_export_needs_neither_library_nor_the_users_code(base):
    trainer_for(Holder(adapted(base)), "run").train()
    code = "import sys; sys.modules.update(transformers=None, peft=None, hugging_face_jobs=None)\n"
    code += "import engine.cli; engine.cli.main()"
    done = new_python("-c", code, "export", "run", "out/")
    assert done.returncode == 0, done.stderr
    assert peft.PeftConfig.from_pretrained("out").r == 2


DISTILBERT = "distilbert/distilbert-base-uncased"
REVIEWS = """
from transformers import AutoTokenizer

TEXTS = ["A fine film.", "Dull, and far too long.", "I loved every minute of it.", "Not worth the ticket."]

def reviews(name):
    rows = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    return [{"labels": at % 2, **{key: rows[key][at] for key in rows}} for at in range(len(TEXTS))]
"""


@pytest.mark.long
def test_distilbert_is_fine_tuned_and_exported_from_a_config_and_a_dataset():
    Path("reviews.py").write_text(REVIEWS)
    data = {"type": "reviews.reviews", "name": DISTILBERT}
    groups = [
        {"match": "distilbert.*bias", "lr_scale": 0.1, "weight_decay": 0},
        {"match": "distilbert.*", "lr_scale": 0.1},
        {"match": "*bias", "weight_decay": 0},
    ]
    train = {"work_dir": "run", "max_updates": 4, "optimizer": {"type": "AdamW", "lr": 1e-3}, "param_groups": groups}
    train |= {
        "dataloader": {"batch_size_per_gpu": 2},
        "checkpoint": {"period": {"interval": 4, "save_trainer_state": False}},
    }
    model = {"type": "transformers.AutoModelForSequenceClassification.from_pretrained"}
    model |= {"pretrained_model_name_or_path": DISTILBERT, "num_labels": 2}
    write_config("job.json", {"model": model, "dataset": {"train": data, "test": data}, "train": train})
    for command in ("train job.json", "export run out/", "predict job.json --checkpoint run --out ours.pt"):
        assert (done := engine(*command.split(), CUDA_VISIBLE_DEVICES="")).returncode == 0, done.stderr

    exec(REVIEWS, names := {})
    batch = torch.utils.data.default_collate(names["reviews"](DISTILBERT)[:2])
    theirs = opened("out", AutoModelForSequenceClassification)
    with torch.no_grad():
        assert torch.equal(theirs(**batch).logits, torch.load("ours.pt")["logits"][:2])
    before = transformers.AutoModel.from_pretrained(DISTILBERT).transformer.layer[0].ffn.lin1.weight
    moved = (theirs.distilbert.transformer.layer[0].ffn.lin1.weight - before).abs().max()
    assert 1e-4 < moved < 4.1e-4  # Adam moves a weight by its rate at most.
