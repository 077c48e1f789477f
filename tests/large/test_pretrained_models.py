"""Models that others wrote, built once, loaded into shards, and computed again."""

import importlib
from pathlib import Path

import pytest
import torch
import transformers
from chat_jobs import write
from global_jobs import assert_same_run
from hugging_face_jobs import CONFIGS, adapted, causal, pad, texts
from jobs import ROOT, Probe, cli, rows
from processes import ENGINE, run_script

from engine import EpochBasedTrainer

pytestmark = pytest.mark.long

PRETRAINED = {"type": "transformers.AutoModelForCausalLM.from_pretrained", "dtype": "float32"}
PRETRAINED["pretrained_model_name_or_path"] = "base"
FRUGAL = {"activation_checkpointing": True, "parallel": {"type": "fsdp", "param_dtype": "bf16", "build": "deferred"}}


# The fork server imports this module, and the ranks then have these from their start.
for name in ("peft", *(f"transformers.models.{kind}.modeling_{kind}" for kind in CONFIGS)):
    importlib.import_module(name)


def fine_tune(folder, model, train, stop_at=None):
    """`model` is a config's, or a function that makes the one to pass."""
    usual = {"work_dir": folder, "max_updates": 3, "optimizer": {"type": "AdamW", "lr": 0.01}}
    usual |= {"dataloader": {"batch_size_per_gpu": 2, "global_batch_size": 4}}
    usual["checkpoint"] = {"period": {"by_epoch": False, "interval": 1}}
    cfg = {"train": usual | train, "model": None if callable(model) else model}
    data = {"train_dataset": texts(), "eval_dataset": texts(4), "data_collator": pad}
    probe = Probe(stop_at, "stop")
    EpochBasedTrainer(model() if callable(model) else None, cfg=cfg, callbacks=probe, **data).train(resume=True)
    return probe.started_at


def on_meta():
    with torch.device("meta"):
        settings = transformers.AutoConfig.from_pretrained("base")
        return transformers.AutoModelForCausalLM.from_config(settings, dtype="float32")


def assert_frugal_run_is_the_plain_one(ranks, model, frugal_model, **train):
    ranks(1, fine_tune, "alone", model, {"parallel": {"param_dtype": "bf16"}})
    ranks(2, fine_tune, "run", frugal_model, FRUGAL | train, 1)
    assert ranks(2, fine_tune, "run", frugal_model, FRUGAL | train) == [1, 1]
    assert_same_run("run", "alone")


@pytest.mark.parametrize("kind", CONFIGS)
def test_from_pretrained_in_a_config_trains_as_on_one_process(ranks, kind):
    causal(kind).save_pretrained("base")
    assert_frugal_run_is_the_plain_one(ranks, PRETRAINED, PRETRAINED)
    assert ranks(2, is_empty, PRETRAINED, "deferred") == [True, True]


def is_empty(model, build):
    cfg = {"model": model, "train": {"parallel": {"type": "fsdp", "build": build}}}
    return all(each.to_local().isnan().all() for each in EpochBasedTrainer(cfg=cfg).model.parameters())


@pytest.mark.parametrize(("kind", "model"), [("llama", on_meta), ("mixtral", on_meta), ("gpt2", PRETRAINED)])
def test_a_folder_of_safetensors_in_bf16_loads_into_the_shards(ranks, kind, model):
    causal(kind).bfloat16().save_pretrained("base", max_shard_size="4KB")
    assert len(list(Path("base").glob("*.safetensors"))) > 1
    assert_frugal_run_is_the_plain_one(ranks, PRETRAINED, model, load_from="base")


def test_so_does_a_peft_model_train(ranks):
    causal().save_pretrained("base")
    model = {"type": f"{adapted.__module__}.adapted", "base": "base", "lora_dropout": 0.1}
    assert_frugal_run_is_the_plain_one(ranks, model, model)
    assert ranks(2, is_empty, model, "deferred") == [True, True]


def with_adapters(device="meta"):
    import peft

    with torch.device(device):
        base = on_meta() if device == "meta" else transformers.AutoModelForCausalLM.from_pretrained("base")
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def test_and_one_on_meta_resumes(ranks):
    causal().save_pretrained("base")
    built = {"type": f"{__name__}.with_adapters", "device": "cpu"}
    ranks(1, fine_tune, "alone", built, {})
    ranks(1, fine_tune, "run", built, {}, 1)
    assert ranks(2, fine_tune, "run", with_adapters, {"parallel": "fsdp"}) == [1, 1]
    assert_same_run("run", "alone")


def test_distilgpt2_is_fine_tuned_under_fsdp_from_a_config_and_its_export_opens(tmp_path):
    write([{"text": each[:200]} for each in (ROOT / "examples/opticks.txt").read_text().split("\n\n")])
    options = ["model.name=distilbert/distilgpt2", "dataset.train.files=chats.jsonl", "dataset.val=null"]
    options += ["train.max_updates=2", "train.logging.interval=1"]
    options += ["train.dataloader.global_batch_size=2", "train.checkpoint.period.save_trainer_state=false"]
    command = [*ENGINE, "train", ROOT / "configs/fsdp.yaml", *(f"--set={option}" for option in options)]
    run_script([*command, "--nproc=2", "--max-restarts=0"], tmp_path / "log")
    log = Path("runs/fsdp/train.log").read_text()
    assert "computes 6 layers twice" in log and "WARNING" not in log and "whole model" not in Path("log").read_text()
    assert [row["iter"] for row in rows("runs/fsdp")] == [1, 2]
    cli("export", "runs/fsdp/iter_2", "out/")

    ours, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    before = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").state_dict()
    moved = [(value - before[key]).abs().max() for key, value in ours.state_dict().items()]
    assert min(moved) > 5e-5 and max(moved) < 2.1e-4  # Adam moves a weight by its rate at most.
