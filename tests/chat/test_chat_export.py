"""`engine export` of a fine-tuned language model: the tokenizer, `--merge` and `--dtype`."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from chat_jobs import CHATML, chats, config, save_model, tokenizer_for, trainer_of, write
from hugging_face_jobs import Holder, adapted, causal, logits_of, trainer_for
from jobs import assert_same, cli, make
from safetensors.torch import load_file

from engine import CheckpointError
from engine.checkpoint.tools.export import export

IDS = torch.arange(3, 20)[None]


def trained(*, lora=True, data=None, model=None, **train):
    """The logits of a run's last weights."""
    write(chats())
    cfg = config("run", lora=bool(lora), **train)
    cfg["model"] |= {"lora": lora} if isinstance(lora, dict) else {}
    cfg["model"] |= model or {}
    cfg["dataset"]["train"] |= data or {}
    trainer = trainer_of(cfg)
    trainer.train()
    return trainer.model.cpu().float().eval()(IDS).logits


def opened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_the_folder_is_what_save_pretrained_writes_of_the_model_and_its_tokenizer():
    save_model()
    logits = trained(lora=False)
    assert export(["run/latest"], "out/")["notes"] == []
    assert names_in("out") == names_in("base")
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert torch.equal(opened("out")(IDS).logits, logits)
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(each) for each in ("out", "base"))
    assert ours.apply_chat_template(chats()[0]["messages"]) == theirs.apply_chat_template(chats()[0]["messages"])


def test_an_adapters_folder_has_the_adapter_and_the_tokenizer():
    save_model()
    logits = trained()
    cli("export", "run/latest", "out/")
    assert [name for name in names_in("out") if "token" not in name] == [
        "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja",
    ]  # fmt: skip
    assert torch.equal(peft.AutoPeftModelForCausalLM.from_pretrained("out")(IDS).logits, logits)
    cfg = config("again", load_from="out")
    cfg["dataset"]["val"] = cfg["dataset"]["train"]
    assert trainer_of(cfg).evaluate("out") == trainer_of(cfg).evaluate("run/latest")
    cfg["model"]["name"] = "out"
    with pytest.raises(ValueError, match=r"out is an adapter.*train\.load_from"):
        trainer_of(cfg)


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    ("lora", "settings", "train"),
    [
        ({"r": 2}, {"dtype": torch.bfloat16}, {}),
        ({"r": 2}, {"dtype": torch.bfloat16, "tie_word_embeddings": True}, {"precision": "bf16"}),
        ({"r": 2, "use_dora": True}, {}, {"checkpoint": {"period": {"trainable_only": False}}}),
        ({"r": 2, "init_lora_weights": "pissa"}, {}, {}),
        ({"r": 2}, {}, {"model": {"dtype": "bf16"}, "precision": "bf16"}),
        ({"r": 2, "target_modules": ["q_proj", "lm_head"]}, {"tie_word_embeddings": True}, {}),
        ({"r": 2, "target_modules": ["embed_tokens"]}, {"tie_word_embeddings": True}, {}),
        ({"r": 2, "modules_to_save": ["lm_head"]}, {"tie_word_embeddings": True}, {}),
        ({"r": 2}, {"kind": "GPT2"}, {}),
        ({"r": 2, "target_modules": ["q_proj"]}, {"kind": "Mixtral", "num_local_experts": 2}, {}),
    ],
    ids=["bf16 file", "bf16 run", "dora", "pissa", "rounded", "tied head", "tied input", "saved head", "gpt2", "moe"],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_merge_gives_a_plain_model_with_the_trained_logits(lora, settings, train):
    save_model(**settings)
    logits = trained(lora=lora, **train)
    cli("export", "run/latest", "out/", "--merge")
    assert names_in("out") == names_in("base")
    merged, base = opened("out"), opened("base").float()
    torch.testing.assert_close(merged(IDS).logits, logits, atol=2e-5, rtol=0)
    assert (base(IDS).logits - logits).abs().max() > 1e-3
    is_one_layer = "lm_head" in str(lora) or "embed" in str(lora)
    assert merged.config.tie_word_embeddings == (base.config.tie_word_embeddings and not is_one_layer)


@pytest.mark.parametrize("wrap", [lambda model: model, Holder], ids=["bare", "wrapped"])
def test_so_it_does_for_a_peft_model_of_the_users(wrap):
    causal().save_pretrained("base")
    model = adapted("base")
    trainer_for(wrap(model), "run", checkpoint={"period": {"trainable_only": True}}).train()
    export(["run/latest"], "out/", merge=True)
    torch.testing.assert_close(logits_of(opened("out")), logits_of(model.cpu()))


def test_merge_checks_the_base_and_takes_one_that_has_moved():
    save_model()
    logits = trained()
    shutil.move("base", "moved")
    with pytest.raises(CheckpointError, match=r"Can't load the base .*base.*--base"):
        export(["run/latest"], "out/", merge=True)
    with pytest.raises(CheckpointError, match="other is not the base"):
        export(["run/latest"], "out/", merge=True, base=save_model("other", seed=1))
    assert not Path("out").exists()
    assert export(["run/latest"], "out/", merge=True, base="moved")["notes"] == []
    torch.testing.assert_close(opened("out")(IDS).logits, logits)
    assert "tokenizer.json" in names_in("out")


def test_merge_takes_the_checkpoint_that_the_run_began_from_as_its_base():
    save_model()
    trained(lora=False)
    shutil.move("run", "first")
    logits = trained(load_from="first/latest")
    with pytest.raises(CheckpointError, match=r"is not the base .* The run loaded .*first.* --base"):
        export(["run/latest"], "out/", merge=True)
    assert export(["run/latest"], "out/", merge=True, base="first/latest")["notes"] == []
    torch.testing.assert_close(opened("out")(IDS).logits, logits)


def test_an_adapter_does_not_open_on_a_base_whose_config_the_run_has_changed():
    save_model()
    logits = trained(model={"rms_norm_eps": 0.1, "attention_dropout": 0.1})
    [note] = export(["run/latest"], "out/")["notes"]
    assert note.startswith("The run changed rms_norm_eps in the config of base")
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] is None
    base = transformers.AutoModelForCausalLM.from_pretrained("base", rms_norm_eps=0.1)
    assert torch.equal(peft.PeftModel.from_pretrained(base, "out")(IDS).logits, logits)


def test_generating_stops_at_the_end_of_a_turn_where_the_tokenizer_ends_a_text_otherwise():
    tokenizer = tokenizer_for(eos="<|endoftext|>")
    save_model(vocab_size=len(tokenizer))
    tokenizer.save_pretrained("base")
    trained()
    turn, text = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    export(["run/latest"], "out/", merge=True)
    assert opened("out").generation_config.eos_token_id == [turn, text]
    [note] = export(["run/latest"], "adapter/")["notes"]
    assert f"eos_token_id=[{turn}]" in note


def test_merge_is_refused_without_an_adapter():
    make("run").train()
    with pytest.raises(CheckpointError, match="has no adapter to merge"):
        export(["run/latest"], "out/", merge=True)


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_dtype_casts_the_weights_and_the_config_says_so(flags):
    save_model()
    trained(lora=bool(flags))
    cli("export", "run/latest", "wide/", *flags), cli("export", "run/latest", "narrow/", "--dtype", "bf16", *flags)
    assert_same(
        load_file("narrow/model.safetensors"), {k: v.bfloat16() for k, v in load_file("wide/model.safetensors").items()}
    )
    assert [opened(each).dtype for each in ("wide", "narrow")] == [torch.float32, torch.bfloat16]


def test_a_value_that_fp16_cannot_hold_is_refused():
    torch.save({"weight": torch.tensor([1e5]), "count": torch.tensor([70001])}, "a.pth")
    with pytest.raises(CheckpointError, match="weight has values that are too large"):
        export(["a.pth"], "a.safetensors", dtype="fp16")
    export(["a.pth"], "a.safetensors", dtype="bf16")
    assert load_file("a.safetensors")["count"] == 70001


def test_the_tokenizer_is_the_one_that_the_run_has_used_and_generating_stops_at_its_end():
    save_model(template=None, eos_token_id=0, vocab_size=400)
    tokenizer_for().save_pretrained("other")
    Path("mine.jinja").write_text("Hello " + CHATML)
    trained(lora=False, data={"tokenizer": "other", "template": "mine.jinja"})
    cli("export", "run/latest", "out/")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == "Hello " + CHATML
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == [2, 0]


def test_one_whose_files_have_changed_since_is_left_out():
    save_model()
    trained(lora=False)
    tokenizer_for(more=["<new>"]).save_pretrained("base")
    [note] = export(["run/latest"], "out/")["notes"]
    assert "lacks the tokenizer: the run's tokenizer had other tokens" in note
    assert names_in("out") == ["config.json", "generation_config.json", "model.safetensors"]
