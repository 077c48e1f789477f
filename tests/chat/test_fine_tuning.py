"""`CausalLM` on `Chat`, from a config: the loss, other ranks, mixtures, checkpoints and the log."""

import copy
import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from chat_jobs import chat_of, chats, config, run, save_model, tokenizer_for, trainer_of, write
from global_jobs import assert_same_run
from jobs import cli, manifest, rows, saved, write_config

from engine import ConfigError, Hook
from engine.builder import build_model
from engine.data.padding import pad_rows

# The fork server imports this module, and the ranks then have these from their start.
for name in ("peft", "datasets", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)

FSDP = {"parallel": {"type": "fsdp", "build": "deferred"}, "activation_checkpointing": True}


@pytest.fixture(autouse=True)
def _job():
    save_model()
    write(chats())


def plain_sums(model, chat):
    """Each conversation by itself in transformers' model: its summed loss, its scored and its right tokens."""
    for sample in chat:
        outputs = model(**{key: value[None] for key, value in sample.items()})
        wanted = sample["labels"][1:]
        count = (wanted != -100).sum()
        yield outputs.loss * count, count, (outputs.logits[0, :-1].argmax(1) == wanted).sum()


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"), [("Llama", {}), ("Gemma2", {"final_logit_softcapping": 0.5}), ("GPT2", {})]
)
def test_an_update_is_that_of_the_conversations_one_by_one(pack, kind, settings):
    save_model(
        "base", kind, **settings | ({"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if kind == "GPT2" else {})
    )
    loader = {"batch_size_per_gpu": 3, "global_batch_size": 24}
    trainer = trainer_of(
        config("run", lora=False, pack=pack, max_updates=1, dataloader=loader, optimizer={"type": "SGD", "lr": 1})
    )
    trainer.train()

    plain = transformers.AutoModelForCausalLM.from_pretrained("base")
    total, count, _ = map(sum, zip(*plain_sums(plain, chat_of(chats())), strict=True))
    (total / count).backward()
    assert rows("run")[0]["loss"] == pytest.approx((total / count).item(), rel=1e-6)
    for ours, theirs in zip(trainer.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs - theirs.grad, atol=1e-6, rtol=0)


@pytest.mark.parametrize("pack", [False, True])
def test_so_are_the_scores(pack):
    cfg = config("run", lora=False, pack=pack, max_updates=30, dataloader={"batch_size_per_gpu": 3}, checkpoint=False)
    cfg["dataset"]["val"], cfg["evaluation"] = (
        cfg["dataset"]["train"],
        {"metrics": ["perplexity", "accuracy"], "period": False},
    )
    trainer = trainer_of(cfg)
    trainer.train()
    scores = trainer.evaluate()
    with torch.no_grad():
        total, count, right = map(
            sum, zip(*plain_sums(trainer.model.model.cpu().eval(), chat_of(chats())), strict=True)
        )
    expected = {"val_loss": total / count, "perplexity": (total / count).exp(), "accuracy": right / count}
    assert right and scores == pytest.approx({key: value.item() for key, value in expected.items()}, rel=1e-5)


def test_the_head_gets_the_scored_tokens_alone():
    model, chat = build_model({"type": "CausalLM", "name": "base", "lora": True}), chat_of(chats())
    batch, seen = pad_rows([chat[index] for index in range(4)]), []
    model.model.get_output_embeddings().register_forward_hook(lambda _, inputs, logits: seen.append(logits.shape[1]))
    logits, log_probs = (model(**batch, returns=kind) for kind in ("logits", "log_probs"))
    is_scored = batch["labels"][:, 1:] != -100
    assert seen == [is_scored.sum()] * 2
    torch.testing.assert_close(logits, model(batch["input_ids"]).logits[:, :-1][is_scored])
    plain = transformers.AutoModelForCausalLM.from_pretrained("base")
    torch.testing.assert_close(log_probs, -torch.stack([each[0] for each in plain_sums(plain, chat)][:4]))


def test_a_mixture_of_experts_keeps_its_balancing_loss():
    save_model("experts", "Mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    batch = pad_rows([chat_of(chats())[index] for index in range(4)])
    expected = transformers.AutoModelForCausalLM.from_pretrained("experts")(**batch)
    assert expected.aux_loss > 0.1
    torch.testing.assert_close(build_model({"type": "CausalLM", "name": "experts"})(**batch)["loss"], expected.loss)


def test_lora_covers_all_linear_layers_and_every_checkpoint_holds_it_alone():
    class Asking(Hook):
        def after_train_iter(self, trainer):
            trainer.request_checkpoint(f"asked_{trainer.iter}")

    trainer = trainer_of(config("run", max_updates=2), Asking())
    trainer.train()
    trainer.save_checkpoint("by_hand")
    assert len(saved("run")) == 5
    for name in saved("run"):
        keys = torch.load(f"run/{name}.pth")
        assert len(keys) == 2 * 7 * 2 and all("lora_" in key for key in keys)
    run(config("whole", checkpoint={"period": {"trainable_only": False}}))
    assert manifest("whole/update_4")["base"] is None


@pytest.mark.parametrize(
    ("precision", "options", "frozen"),
    [("fp32", {}, torch.float32), ("bf16", {}, torch.bfloat16), ("fp32", {"dtype": "bfloat16"}, torch.bfloat16)],
)
def test_a_base_in_16_bits_follows_the_precision_unless_its_type_is_chosen(precision, options, frozen):
    save_model(dtype=torch.bfloat16)
    cfg = config("run", precision=precision, max_updates=1)
    cfg["model"] |= options
    trainer = trainer_of(cfg)
    trainer.train()
    types = {name: each.dtype for name, each in trainer.model.named_parameters() if "norm" not in name}
    assert {kind for name, kind in types.items() if "lora_" in name} == {torch.float32}
    assert {kind for name, kind in types.items() if "lora_" not in name} == {frozen}


@pytest.mark.long
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("train", [{}, FSDP], ids=["ddp", "fsdp"])
def test_a_run_that_moves_to_other_ranks_has_the_same_bits(ranks, lora, train):
    save_model(dtype=torch.bfloat16)
    usual = {"lora": lora, "max_updates": 5, "dataloader": {"global_batch_size": 3, "workers_per_gpu": int(lora)}}
    ranks(1, run, config("alone", **usual))
    ranks(1, run, config("run", **usual), 1)
    assert ranks(2, run, config("run", **usual, **train), 3) == [1, 1]
    assert ranks(3, run, config("run", **usual, **train)) == [3] * 3
    assert_same_run("run", "alone")
    assert "WARNING" not in Path("run/train.log").read_text() and "can't be" not in Path("run/train.log").read_text()


@pytest.mark.long
def test_compiling_changes_no_more_than_rounding():
    for name, train in {"eager": {}, "compiled": {"compile": {"backend": "eager"}}}.items():
        run(config(name, lora=False, max_updates=2, **train))
    assert [row["loss"] for row in rows("compiled")] == pytest.approx([row["loss"] for row in rows("eager")], rel=1e-5)


class Batches(Hook):
    _should_save = False

    def before_run(self, trainer):
        self.seen = []

    def before_micro_batch(self, trainer):
        self.seen.append(copy.deepcopy(trainer.data_batch))


def test_chats_and_token_files_mix_in_one_batch():
    np.save("tokens.npy", np.tile([30, 31, 32, 33, 2], 40))
    sources = {"packed": config("")["dataset"]["train"], "plain": config("", pack=False)["dataset"]["train"]}
    sources["tokens"] = {"type": "TokenDataset", "files": "tokens.npy", "length": 7, "eos": 2}
    cfg = config("run", lora=False, max_updates=1, dataloader={"batch_size_per_gpu": 6})
    cfg["dataset"]["train"] = {
        "type": "Mixture",
        "sources": {k: {"weight": 1, "dataset": v} for k, v in sources.items()},
    }
    trainer_of(cfg, batches := Batches()).train()

    [batch] = batches.seen
    starts = (batch["position_ids"].flatten() == 0).nonzero()[1:, 0].cpu()
    documents = zip(*(batch[key].cpu().flatten().tensor_split(starts) for key in ("input_ids", "labels")), strict=True)
    samples = [{"input_ids": ids, "labels": labels} for ids, labels in documents if len(ids) > 1]
    assert sum(30 <= each["input_ids"][0] <= 33 for each in samples) >= 2 and len(samples) > 8
    total, count, _ = map(
        sum, zip(*plain_sums(transformers.AutoModelForCausalLM.from_pretrained("base"), samples), strict=True)
    )
    assert rows("run")[0]["loss"] == pytest.approx((total / count).item(), rel=1e-5)


def test_a_plain_model_of_transformers_takes_the_same_chat():
    cfg = config("plain", lora=False)
    cfg["model"] = {
        "type": "transformers.AutoModelForCausalLM.from_pretrained",
        "pretrained_model_name_or_path": "base",
    }
    run(cfg), run(config("ours", lora=False))
    assert [row["loss"] for row in rows("plain")] == pytest.approx([row["loss"] for row in rows("ours")], rel=1e-5)


@pytest.mark.parametrize(("kind", "settings"), [("Mamba", {"state_size": 4}), ("Bloom", {})])
def test_packing_is_refused_for_a_model_that_does_not_keep_documents_apart(kind, settings):
    save_model("base", kind, **settings)
    with pytest.raises(ConfigError, match=r"does not score the documents of a packed row.*`pack`"):
        run(config("run", lora=False))
    run(config("unpacked", lora=False, pack=False, max_updates=1))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_sees_later_tokens_is_refused(precision):
    save_model("base", "Bert", initializer_range=0.3)
    with pytest.raises(ConfigError, match="The model lets a token see those after it"):
        run(config("run", lora=False, pack=False, precision=precision))


def test_labels_that_are_shifted_already_are_refused():
    np.save("tokens.npy", np.arange(200))
    cfg = config("run") | {
        "dataset": {"train": {"type": "TokenDataset", "files": "*.npy", "length": 16, "shift": True}}
    }
    with pytest.raises(ConfigError, match="one token ahead of its input_ids"):
        run(cfg)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "./nowhere"}, "model: can't load './nowhere' as a causal language model"),
        ({"lroa": {}}, "can't load 'base'.*lroa"),
        ({"lora": {"rank": 2}}, "lora: LoraConfig has no argument 'rank'"),
        ({"lora": {"target_modules": ["query"]}}, "lora.target_modules: the model has no layer 'query'"),
        ({"lora": {"target_modules": ["q_proj", "vproj"]}}, "no layer 'vproj'. Did you mean 'v_proj'"),
        ({"lora": {"modules_to_save": ["lmhead"]}}, "lora.modules_to_save: the model has no layer 'lmhead'"),
        ({"lora": {"init_lora_weights": "pissa_niter_4"}}, "lora: pissa_niter changes the base at random"),
        ({"dtype": "half-float"}, "can't load 'base'.*half-float"),
        ({"hidden_size": 8}, "can't load 'base'"),
        ({"num_hidden_layers": 3}, "base has no values for model.layers.2"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(change, message):
    cfg = config("run")
    cfg["model"] |= change
    with pytest.raises(ConfigError, match=message):
        trainer_of(cfg)


def test_a_folder_without_a_tokenizer_is_refused():
    for file in Path("base").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match=r"dataset\.train: can't load the tokenizer of .*base"):
        run(config("run"))


def test_a_resume_on_other_conversations_says_so(caplog):
    run(config("run"), 2)
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("lake", "mill"))
    run(config("run"))
    assert re.search(r"The resume is not exact: the token file chats\.jsonl: \d+ tokens with checksum", caplog.text)


# Tokens so far, and the time left


@pytest.mark.long_but_first
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("loader", [{"batch_size_per_gpu": 2}, {"batch_size_per_gpu": 2, "global_batch_size": 4}])
def test_rows_and_lines_count_the_tokens_without_padding_through_a_stop(caplog, pack, loader):
    cfg = config("run", pack=pack, max_updates=None, max_epochs=2, dataloader=loader, checkpoint=True)
    run(cfg, 2), run(cfg)
    in_epoch = sum(len(tokenizer_for().apply_chat_template(each["messages"])["input_ids"]) - 1 for each in chats())
    assert [rows("run")[index]["tokens"] for index in (len(rows("run")) // 2 - 1, -1)] == [in_epoch, 2 * in_epoch]
    times = [json.loads(line)["time"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert times[-2]["seconds_left"] > times[-1]["seconds_left"] == 0 and times[-1]["tokens_per_second"] > 0
    assert re.search(rf"tokens {2 * in_epoch}  iter_time \S+  tokens/s \d+  left 0:00:00", caplog.text)


@pytest.mark.long
def test_without_a_global_batch_the_count_is_of_all_ranks_however_many_come(ranks):
    write([chats()[0]] * 24)
    size = len(chat_of("chats.jsonl")[0]["input_ids"])
    for count, updates in ((2, 1), (2, 2), (3, 3), (1, 4)):
        ranks(count, run, config("run", pack=False, max_updates=updates, dataloader={"batch_size_per_gpu": 1}))
    assert [row["tokens"] / size for row in rows("run")] == [2, 4, 7, 8]


def test_the_dry_run_marks_the_scored_tokens_and_says_how_full_the_rows_are():
    write([{"prompt": "ferry \x1b[2J", "completion": "lake"}] * 9)
    size = len(chat_of("chats.jsonl")[0]["input_ids"])
    cfg = config("run", max_updates=20)
    cfg["dataset"]["train"]["length"] = 3 * size + 1
    printed = cli("train", write_config("job.json", cfg), "--dry-run")
    assert (
        f"9 conversations, {9 * size} tokens, in 3 rows of {3 * size + 1} that are {3 * size / (3 * size + 1):.1%} full"
        in printed
    )
    assert printed.count("  <|im_start|>assistant\n  [[lake<|im_end|>]]") == 3 and "\x1b" not in printed


def test_predict_builds_a_chat_with_the_models_tokenizer():
    cfg = config("run", pack=False)
    cfg["dataset"]["val"] = cfg["dataset"]["train"]
    run(cfg)
    cli("predict", write_config("job.json", cfg), "--checkpoint", "run/latest", "--out", "out.jsonl")
    assert len(Path("out.jsonl").read_text().splitlines()) == 24
