"""`engine export CKPT DIR/`, opened with `from_pretrained`."""

import json
import shutil
import sys
from pathlib import Path

import model_zoo
import peft
import pytest
import torch
import transformers
from hugging_face_jobs import SMALL, Holder, adapted, causal, logits_of, trainer_for
from jobs import write_config
from processes import engine, new_python
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from engine import CheckpointError, EpochBasedTrainer
from engine.checkpoint.format.manifest import Manifest
from engine.checkpoint.tools.export import export
from engine.checkpoint.tools.pretrained_folder import files_for
from engine.storage.location import Location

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


@pytest.mark.long_but_first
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


def assert_same_weights_file(ours, theirs):
    torch.testing.assert_close(load_file(ours), load_file(theirs), atol=0, rtol=0)


def save_untrained(model):
    EpochBasedTrainer(model, work_dir="run", device="cpu").save_checkpoint("first")


def llava():
    text = transformers.LlamaConfig(**SMALL)
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4)
    return transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(text_config=text, vision_config=vision))


RENAMED = {
    "mixtral": lambda: causal("mixtral"),
    "qwen3_moe": lambda: model_zoo.build("causal", "qwen3_moe"),
    "gpt_neox": lambda: model_zoo.build("causal", "gpt_neox"),
    "llava": llava,
    "vit": lambda: model_zoo.build("image", "vit"),
}


@pytest.mark.parametrize("kind", RENAMED)
def test_the_weights_have_the_keys_of_save_pretrained(kind):
    model = RENAMED[kind]()
    if hasattr(model, "embed_out"):
        pytest.skip("this release of transformers has the file's name for GPT-NeoX's head")
    save_untrained(model)
    export(["run/first"], "out/")
    model.save_pretrained("theirs")
    assert load_file("theirs/model.safetensors").keys() != model.state_dict().keys()
    assert_same_weights_file("out/model.safetensors", "theirs/model.safetensors")


def train_experts_on_shards():
    frugal = {"parallel": {"type": "fsdp"}, "activation_checkpointing": True}
    trainer_for(causal("mixtral"), "run", max_updates=1, **frugal).train()


@pytest.mark.long
def test_a_sharded_model_has_those_keys_too(ranks):
    ranks(2, train_experts_on_shards)
    assert export(["run"], "out/")["notes"] == []
    assert Manifest.read(Location.parse("run/update_1.manifest.json")).pretrained["layout"]["converted"]
    causal("mixtral").save_pretrained("theirs")
    assert load_file("out/model.safetensors").keys() == load_file("theirs/model.safetensors").keys()


def test_the_keys_follow_the_file_that_the_model_came_from():
    llava().save_pretrained("hub")
    weights = load_file("hub/model.safetensors")
    older = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in weights.items()}
    save_file(older, "hub/model.safetensors", metadata={"format": "pt"})
    save_untrained(opened("hub", transformers.LlavaForConditionalGeneration))
    export(["run/first"], "out/")
    assert_same_weights_file("out/model.safetensors", "hub/model.safetensors")


def test_a_manifest_without_a_layout_gives_those_keys_too():
    model = causal("mixtral")
    save_untrained(model)
    manifest = Manifest.read(Location.parse("run/first.manifest.json"))
    del manifest.pretrained["layout"]
    files = files_for(Location.parse("out"), dict(manifest), model.state_dict(), is_whole=True)
    model.save_pretrained("theirs")
    torch.testing.assert_close(files.weights["model.safetensors"], load_file("theirs/model.safetensors"))


def test_without_transformers_keys_are_renamed_and_experts_are_refused(monkeypatch):
    trainer_for(causal("mixtral"), "experts", max_updates=1).train()
    save_untrained(RENAMED["gpt_neox"]())
    monkeypatch.setitem(sys.modules, "transformers", None)
    export(["run/first"], "out/")
    assert "embed_out.weight" in load_file("out/model.safetensors")
    with pytest.raises(CheckpointError, match="pip install"):
        export(["experts"], "refused/")
    assert not Path("refused").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "has_source"),
    [
        ("llama", {"target_modules": ["q_proj"]}, True),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}, True),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [33]}, True),
        ("llama", {"target_modules": ["q_proj"]}, False),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, True),
    ],
    ids=["plain", "adapted embeddings", "trainable tokens", "its source is gone", "tied"],
)
def test_resized_embeddings_go_with_the_adapter(kind, settings, has_source):
    def resized(folder, seed):
        model = opened(folder)
        torch.manual_seed(seed)
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    causal(kind).save_pretrained("base")
    shutil.copytree("base", "source")
    model = peft.get_peft_model(resized("source", seed=1), peft.LoraConfig(r=2, **settings))
    if not has_source:
        shutil.rmtree("source")
    trainer_for(model, "run", max_updates=1, **SMALL_FILES).train()
    export(["run"], "out/")
    theirs = peft.PeftModel.from_pretrained(resized("base", seed=2), "out")
    torch.testing.assert_close(logits_of(theirs), logits_of(model))


def test_a_frozen_layer_that_the_bases_file_lacks_goes_with_the_adapter():
    def with_a_new_pooler(seed):
        torch.manual_seed(seed)
        return AutoModelForSequenceClassification.from_pretrained("base")

    transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)).save_pretrained("base")
    model = peft.get_peft_model(with_a_new_pooler(seed=1), peft.LoraConfig(r=2, task_type="SEQ_CLS"))
    save_untrained(model)
    export(["run/first"], "out/")
    theirs = peft.PeftModel.from_pretrained(with_a_new_pooler(seed=2), "out")
    assert torch.equal(logits_of(theirs), logits_of(model))


def test_a_student_opens_without_the_teacher_that_trainable_only_left_out():
    model = Holder(causal("gpt2"))
    model.teacher = causal(seed=1).requires_grad_(False)
    trainer_for(model, "run", max_updates=1, **SMALL_FILES).train()
    export(["run"], "out/")
    torch.testing.assert_close(logits_of(opened("out")), logits_of(model.lm))


@pytest.mark.parametrize(("kind", "dtype"), [("mixtral", torch.float32), ("gpt2", torch.bfloat16)])
def test_the_base_may_be_the_folder_that_a_held_model_came_from(kind, dtype):
    causal(kind).to(dtype).save_pretrained("base")
    model = Holder(opened("base").float().requires_grad_(False))
    next(each for each in model.parameters() if each.ndim == 1).requires_grad_(True)
    trainer_for(model, "run", max_updates=1, **SMALL_FILES).train()
    export(["run"], "out/", base="base")
    torch.testing.assert_close(logits_of(opened("out")), logits_of(model))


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
