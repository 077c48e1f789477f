"""Going on from the real Hugging Face Trainer, and from the folders of transformers and peft."""

import shutil

import pytest
import safetensors.torch
import torch
import transformers
from hugging_face_jobs import CONFIGS, SMALL, Holder, adapted, causal, logits_of, pad, texts, trainer_for
from jobs import Probe, assert_same

from engine import CheckpointError
from engine.checkpoint.tools.convert import convert
from engine.hooks import LoadCheckpointHook

ADAMW = {
    "type": "AdamW",
    "lr": 0.01,
    "weight_decay": 0.1,
    "options": {"cumulative_iters": 3, "grad_clip": {"max_norm": 1}},
}
# Adam divides the rounding error of a gradient that should be 0, as that of a key's bias, by itself.
ADAMW["eps"] = 1e-4
SETTINGS = {
    "max_updates": 20,
    "optimizer": ADAMW,
    "lr_scheduler": {"type": "WarmupStableDecay", "warmup": 4, "shape": "linear"},
}
GROUPS = {
    "their order": [{"min_ndim": 2}, {"max_ndim": 1, "weight_decay": 0}],
    "the other order": [{"max_ndim": 1, "weight_decay": 0}],
    "three groups": [{"match": "*.0.*", "max_ndim": 1, "weight_decay": 0}, {"max_ndim": 1, "weight_decay": 0}],
}


def train_theirs(model, folder):
    if not hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        pytest.skip("this Trainer always shuffles, and counts each row's unscored first token")
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_steps=20,
        learning_rate=0.01,
        weight_decay=0.1,
        adam_epsilon=1e-4,
        warmup_steps=4,
        save_steps=10,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model.loss_type = "ForCausalLM"  # GPT-2 has none, and the Trainer then counts each row's unscored first token.
    transformers.Trainer(model, arguments, data_collator=pad, train_dataset=texts()).train()
    return model


@pytest.fixture(scope="module", params=["llama", "gpt2", "mixtral"])
def theirs(request, tmp_path_factory):
    """The kind of model, its Trainer's folder, and the weights after 20 updates."""
    folder = tmp_path_factory.mktemp(request.param)
    return request.param, folder, train_theirs(causal(request.param), folder).state_dict()


def assert_close(model, expected):
    ours = {key: value.cpu() for key, value in model.state_dict().items()}
    print(f"largest difference: {max((ours[key] - expected[key]).abs().max() for key in ours):.1e}")
    torch.testing.assert_close(ours, expected, atol=5e-6, rtol=0)


@pytest.mark.long_but_first
def test_twenty_updates_agree_with_the_trainers_from_the_start(theirs):
    kind, _, expected = theirs
    (trainer := trainer_for(causal(kind), "run", param_groups=GROUPS["the other order"], **SETTINGS)).train()
    assert_close(trainer.model, expected)


@pytest.mark.long_but_first
@pytest.mark.parametrize("groups", GROUPS)
def test_and_from_its_tenth_checkpoint_whatever_the_groups(theirs, groups):
    kind, folder, expected = theirs
    trainer = trainer_for(causal(kind, seed=1), "run", probe := Probe(), param_groups=GROUPS[groups], **SETTINGS)
    trainer.train(folder / "checkpoint-10")
    assert probe.started_at == 28
    assert_close(trainer.model, expected)


def test_also_once_it_is_converted_and_with_a_scheduler_of_torchs(theirs):
    kind, folder, expected = theirs
    convert(str(folder / "checkpoint-10"), "converted/tenth")
    scheduler = {"type": "LambdaLR", "lr_lambda": lambda t: t / 4 if t < 4 else (20 - t) / 16}
    settings = {**SETTINGS, "lr_scheduler": scheduler, "param_groups": GROUPS["the other order"]}
    (trainer := trainer_for(Holder(causal(kind, seed=1)), "run", **settings)).train("converted/tenth")
    assert_close(trainer.model.lm, expected)


def test_a_lower_rate_of_the_configs_own_group_is_kept(theirs, caplog):
    kind, folder, _ = theirs
    groups = [{"match": "*.0.*", "lr_scale": 0.1}]
    (trainer := trainer_for(causal(kind), "run", max_updates=11, param_groups=groups)).train(folder / "checkpoint-10")
    assert [group["lr"] for group in trainer.optimizer.param_groups] == [0.001, 0.01]
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {11}
    assert "keeps its own settings" in caplog.text


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    causal().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.mark.parametrize(
    ("settings", "groups"),
    [({}, []), ({"modules_to_save": ["norm"]}, GROUPS["the other order"])],
    ids=["plain", "norms"],
)
def test_a_run_goes_on_from_the_trainers_checkpoint_of_an_adapter(base, tmp_path, settings, groups):
    expected = train_theirs(adapted(base, **settings), tmp_path / "theirs").state_dict()
    trainer = trainer_for(adapted(base, **settings), "run", param_groups=groups, **SETTINGS)
    trainer.train(tmp_path / "theirs/checkpoint-10")
    assert_close(trainer.model, expected)


ADAPTERS = {
    "lora": {},
    "dora with a head": {"use_dora": True, "modules_to_save": ["lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "ia3": {"kind": "IA3Config"},
    "prompt": {"kind": "PromptTuningConfig", "num_virtual_tokens": 2},
}


def saved_adapter(base, folder, **settings):
    model = adapted(base, **settings)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.normal_()
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("holder", [lambda model: model, Holder], ids=["alone", "held"])
def test_an_adapters_folder_loads_whole(base, name, holder, caplog):
    expected = logits_of(saved_adapter(base, "adapter", **ADAPTERS[name]))
    model = holder(adapted(base, **ADAPTERS[name]))
    assert not torch.equal(logits_of(model), expected)
    trainer_for(model, "run").evaluate("adapter", strict=True)
    torch.testing.assert_close(logits_of(model), expected)
    assert "skipped" not in caplog.text


BASES = {
    **ADAPTERS,
    "tokens": {"trainable_token_indices": [3, 4]},
    "a tied head": {"modules_to_save": ["lm_head"]},
    "fused experts": {},
}


@pytest.mark.long_but_first
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("holder", [lambda model: model, Holder], ids=["alone", "held"])
def test_a_bases_folder_loads_into_a_peft_model_as_if_that_were_built_from_it(name, holder, caplog):
    for seed, folder in enumerate(("base", "other")):
        config = CONFIGS["mixtral" if name == "fused experts" else "llama"]()
        config.tie_word_embeddings = name == "a tied head"
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    model = holder(adapted("other", **BASES[name]))
    trainer_for(model, "run", load_from="base", max_updates=1, optimizer={"type": "SGD", "lr": 0.0}).train()
    torch.testing.assert_close(model.cpu().state_dict(), holder(adapted("base", **BASES[name])).state_dict())
    assert not [record for record in caplog.records if record.name.startswith("engine") and record.levelname != "INFO"]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_tied_models_folder_gives_an_untied_model_its_head(has_adapter):
    for folder in ("tied", "untied"):
        config = CONFIGS["llama"]()
        config.tie_word_embeddings = folder == "tied"
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    model = adapted("untied") if has_adapter else transformers.AutoModelForCausalLM.from_pretrained("untied")
    trainer_for(model, "run", load_from="tied", max_updates=1, optimizer={"type": "SGD", "lr": 0.0}).train()
    torch.testing.assert_close(logits_of(model), logits_of(transformers.AutoModelForCausalLM.from_pretrained("tied")))


def test_a_folder_opens_without_what_the_library_never_saves_and_with_what_it_no_longer_reads():
    sizes = dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 1)
    config = transformers.MarianConfig(vocab_size=50, d_model=8, pad_token_id=0, decoder_start_token_id=0, **sizes)
    (saved := transformers.MarianMTModel(config)).save_pretrained("marian")
    trainer = trainer_for(model := transformers.MarianMTModel(config), "a")
    LoadCheckpointHook.load_checkpoint("marian", trainer, False, True)
    assert_same(model.cpu().state_dict(), saved.state_dict())

    (saved := causal("gpt2")).save_pretrained("gpt2")
    weights = safetensors.torch.load_file("gpt2/model.safetensors") | {"transformer.h.0.attn.bias": torch.ones(1)}
    safetensors.torch.save_file(weights, "gpt2/model.safetensors", {"format": "pt"})
    untied = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained("gpt2", tie_word_embeddings=False))
    LoadCheckpointHook.load_checkpoint("gpt2", trainer_for(untied, "b"), False, True)
    torch.testing.assert_close(logits_of(untied), logits_of(saved))


def test_so_does_our_own_checkpoint_of_the_base_and_an_adapter_on_top(base):
    expected = logits_of(saved_adapter(base, "adapter"))
    trainer_for(causal(), "plain").save_checkpoint("base")
    causal(seed=1).save_pretrained("other")
    trainer_for(model := adapted("other"), "run", load_from="plain/base").evaluate("adapter")
    torch.testing.assert_close(logits_of(model), expected)


def test_an_adapter_that_was_computed_from_its_base_takes_no_other(base):
    with pytest.raises(CheckpointError, match="init_lora_weights='pissa' has computed the adapter"):
        trainer_for(adapted(base, init_lora_weights="pissa"), "run", load_from=str(base)).train()


def test_a_language_models_folder_starts_a_classifier_but_no_deeper_model():
    config = transformers.BertConfig(**SMALL)
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    LoadCheckpointHook.load_checkpoint(
        "bert", trainer_for(transformers.BertForSequenceClassification(config), "a"), False
    )
    config.num_hidden_layers = 3
    with pytest.raises(CheckpointError, match=r"more than a new head or adapter: bert\.encoder\.layer\.2"):
        trainer_for(transformers.BertForSequenceClassification(config), "b", load_from="bert").train()


def test_a_small_checkpoint_of_a_run_from_an_adapter_resumes_exactly(base):
    saved_adapter(base, "adapter")
    settings = {"load_from": "adapter", "resume": True, "checkpoint": {"period": {"trainable_only": True}}}
    (unbroken := trainer_for(adapted(base), "unbroken", **settings)).train()
    with pytest.raises(SystemExit):
        trainer_for(adapted(base), "stopped", Probe(2, "SIGTERM"), **settings).train()
    (resumed := trainer_for(adapted(base), "stopped", **settings)).train()
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda base: adapted(base, lora_alpha=8), "has lora_alpha=4, and this model's has 8"),
        (lambda base: adapted(base, target_modules=["q_proj", "k_proj", "v_proj"]), "missing +4 .*k_proj.lora_A"),
        (lambda base: adapted(base, kind="IA3Config"), "has peft_type=LORA, and this model's has IA3"),
        (lambda base: causal(), "is a peft adapter, and this model has none"),
    ],
)
def test_an_adapter_that_is_not_the_models_is_refused(base, model, message):
    saved_adapter(base, "adapter")
    with pytest.raises(CheckpointError, match=message):
        trainer_for(model(base), "run").evaluate("adapter")


def test_a_damaged_config_of_an_adapter_is_named(base, tmp_path):
    saved_adapter(base, "adapter")
    (tmp_path / "adapter/adapter_config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"adapter/adapter_config\.json is damaged"):
        trainer_for(adapted(base), "run").evaluate("adapter")


def test_the_trainers_folder_opens_by_a_url(theirs):
    import fsspec

    kind, folder, expected = theirs
    shutil.copytree(folder / "checkpoint-10", "tenth")
    fsspec.filesystem("memory").put("tenth", f"/{kind}/checkpoint-10", recursive=True)
    trainer = trainer_for(causal(kind, seed=1), "run", param_groups=GROUPS["their order"], **SETTINGS)
    trainer.train(f"memory://{kind}/checkpoint-10")
    assert_close(trainer.model, expected)
