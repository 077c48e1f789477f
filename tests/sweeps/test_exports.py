"""`engine export` of every architecture, against the library's own `save_pretrained`."""

import contextlib
import random
import shutil
import warnings
from collections import defaultdict
from pathlib import Path

import model_zoo
import peft
import pytest
import torch
from hugging_face_jobs import Holder
from safetensors.torch import load_file
from torch.utils.data import default_collate

from engine import CheckpointError, EpochBasedTrainer
from engine.checkpoint.tools.export import export

SAMPLE = 5


def logits_of(model, batch):
    torch.manual_seed(0)  # Some attention draws hashes or blocks at random.
    with torch.no_grad():
        return model.eval()(**batch).logits


def export_of(model):
    EpochBasedTrainer(model, work_dir="scratch/run", device="cpu").save_checkpoint("first")
    export(["scratch/run/first"], "scratch/ours/")


@contextlib.contextmanager
def librarys_own_work():
    """If the library can't save and open a model by itself, there is nothing to compare with."""
    try:
        yield
    except Exception as error:
        raise model_zoo.CannotBuild(f"the library's own files fail: {type(error).__name__}") from error


def compare_whole_model(task, model_type, is_wrapped):
    model = model_zoo.build(task, model_type)
    batch = default_collate(model_zoo.samples(task, model_type, model, 2))
    with torch.no_grad():  # Else a tensor that is left out and made anew, such as a norm's ones, would not show.
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
    export_of(Holder(model) if is_wrapped else model)

    def opened(folder):
        return type(model).from_pretrained(folder, use_kernels=False)

    with librarys_own_work():
        model.save_pretrained("scratch/theirs")
    ours = load_file("scratch/ours/pretrained.safetensors" if is_wrapped else "scratch/ours/model.safetensors")
    torch.testing.assert_close(ours, load_file("scratch/theirs/model.safetensors"), atol=0, rtol=0)
    with librarys_own_work():
        torch.testing.assert_close(logits_of(opened("scratch/theirs"), batch), logits_of(model, batch))
    torch.testing.assert_close(logits_of(opened("scratch/ours"), batch), logits_of(model, batch))


def compare_adapter(task, model_type):
    model = model_zoo.build(task, model_type)
    batch = default_collate(model_zoo.samples(task, model_type, model, 2))

    def base():
        return type(model).from_pretrained("scratch/base", use_kernels=False)

    def opened(folder):
        return peft.PeftModel.from_pretrained(base(), folder)

    with librarys_own_work():
        model.save_pretrained("scratch/base")
        loaded = base()
    adapted = model_zoo.with_lora(loaded, task)
    export_of(adapted)
    with librarys_own_work():
        adapted.save_pretrained("scratch/theirs")
    ours = load_file("scratch/ours/adapter_model.safetensors")
    theirs = load_file("scratch/theirs/adapter_model.safetensors")
    # Training changes a batch norm's statistics, which peft's file lacks. They are all that ours may have more.
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    ours = {key: value for key, value in ours.items() if key in theirs or not key.endswith(statistics)}
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    with librarys_own_work():
        torch.testing.assert_close(logits_of(opened("scratch/theirs"), batch), logits_of(adapted, batch))
    torch.testing.assert_close(logits_of(opened("scratch/ours"), batch), logits_of(adapted, batch))


@pytest.mark.long
@pytest.mark.parametrize("form", ["bare", "wrapped", "lora"])
def test_an_export_has_the_librarys_own_keys_and_opens_with_the_same_logits(form, request, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    warnings.simplefilter("ignore")
    architectures = model_zoo.architectures()
    wanted = len(architectures)
    if not request.config.getoption("--whole-sweeps"):
        architectures, wanted = random.Random(form).sample(architectures, wanted), SAMPLE

    outcomes = defaultdict(list)
    for task, model_type in architectures:
        if len(outcomes["held"]) >= wanted:  # Which of them can be built depends on the library's version.
            break
        name = f"{task}/{model_type}"
        try:
            if form == "lora":
                compare_adapter(task, model_type)
            else:
                compare_whole_model(task, model_type, is_wrapped=form == "wrapped")
        except model_zoo.CannotBuild as reason:
            outcomes["could not be built"].append(f"{name}: {reason}")
        except CheckpointError as refusal:
            outcomes["refused"].append(f"{name}: {refusal}")
        except Exception as difference:
            outcomes["differed"].append(f"{name}: {type(difference).__name__}: {str(difference)[:400]}")
        else:
            outcomes["held"].append(name)
        if Path("scratch").exists():
            shutil.rmtree("scratch")

    print(f"Exports, {form}: {len(outcomes['held'])} held")
    for outcome in ("refused", "could not be built", "differed"):
        print(f"{len(outcomes[outcome])} {outcome}", *outcomes[outcome], sep="\n  ")
    assert outcomes["held"]
    assert not outcomes["differed"]
