"""A few iterations of each shipped job, from its own config."""

import gzip
import logging
import math
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import ROOT, Crash, Probe, assert_same, cli, contents, manifest, rows, saved

from engine import EngineError, build_trainer
from engine.builder import build_dataset

pytestmark = pytest.mark.long

BASE = "distilbert/distilgpt2"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def job(name, work_dir, *hooks, options=None):
    arguments = {"work_dir": work_dir, "callbacks": hooks, "cfg_options": options, "device": "cpu"}
    return build_trainer(None, {"cfg_file": ROOT / "configs" / f"{name}.yaml", **arguments})


def both_datasets(**arguments):
    return {f"dataset.{split}.{key}": value for split in ("train", "val") for key, value in arguments.items()}


def crash_and_resume(name, options, *, at):
    """Trains `whole` unbroken and `broken` with a crash, compares them, and returns where the second went on."""
    job(name, "whole", options=options).train()
    with pytest.raises(Crash):
        job(name, "broken", Probe(at), options=options).train()
    probe = Probe()
    job(name, "broken", probe, options=options).train()
    assert_same(contents("broken"), contents("whole"))
    return probe.started_at


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return __import__


FEW_TOKENS = ["dataset.train.max_tokens=4", "dataset.val.max_tokens=4", "evaluation.dataloader.batch_size_per_gpu=1"]
SMALL = {
    "digits": ["train.max_epochs=1"],
    "gan": ["train.max_epochs=1"],
    "gpt": ["train.max_updates=2"],
    "fashion_mnist": ["train.max_epochs=1", "train.dataloader.batch_size_per_gpu=8"],
    "lora": ["train.max_iters=1", "train.dataloader.batch_size_per_gpu=1", *FEW_TOKENS],
    "fsdp": ["train.max_updates=1", "train.dataloader.global_batch_size=2", *FEW_TOKENS],
}


def printed_by(name, folder, settings):
    """All that training an example prints in this process: the log, Python's warnings, and those of torch's C++."""
    os.chdir(ROOT)  # The configs name their texts from there.
    with tempfile.TemporaryFile("w+") as file, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        found = os.dup(2)
        os.dup2(file.fileno(), 2)
        logging.getLogger("engine").addHandler(handler := logging.StreamHandler(file))
        handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
        try:
            overrides = [f"--set={each}" for each in [*settings, "evaluation.val_iters_per_epoch=1"]]
            cli("train", ROOT / "configs" / f"{name}.yaml", "--work-dir", folder, "--device=cpu", *overrides)
        finally:
            logging.getLogger("engine").removeHandler(handler)
            os.dup2(found, 2)
            os.close(found)
        file.seek(0)
        return file.read() + "".join(f"Warning: {each.message}\n" for each in caught)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml")))
def test_a_calm_run_prints_no_warning(ranks, clothes, name, count):
    data = both_datasets(folder=clothes) if name == "fashion_mnist" else {}
    arguments = name, Path("run").absolute(), [*SMALL[name], *(f"{key}={value}" for key, value in data.items())]
    printed = [printed_by(*arguments)] if count == 1 else ranks(count, printed_by, *arguments)
    assert "Finished after" in printed[0]
    assert not [
        line for line in "".join(printed).splitlines() if re.search(r"\bwarning|warning:|\[W\d", line, re.IGNORECASE)
    ]


# Fashion-MNIST


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def clothes(tmp_path):
    """48 training images in packed files, and 10 test images in unpacked ones."""
    folder, random = tmp_path / "my clothes", np.random.default_rng(0)
    folder.mkdir()
    for stem, count, suffix in (("train", 48, ".gz"), ("t10k", 10, "")):
        write_idx(folder / f"{stem}-images-idx3-ubyte{suffix}", random.integers(256, size=(count, 28, 28)))
        write_idx(folder / f"{stem}-labels-idx1-ubyte{suffix}", np.arange(count) % 10)
    return folder


def test_fashion_mnist_resumes_exactly_with_workers_and_ema(clothes):
    options = both_datasets(folder=str(clothes)) | {"train.max_epochs": 2, "train.dataloader.batch_size_per_gpu": 11}
    assert crash_and_resume("fashion_mnist", options, at=6) == 4
    assert torch.load("broken/epoch_2_trainer_state.pth")["raw_weights"]


def test_fashion_mnist_trains_without_the_test_set_and_scores_it_afterwards(clothes, example):
    hidden = clothes.parent / "t10k-images-idx3-ubyte"
    (clothes / hidden.name).rename(hidden)
    options = both_datasets(folder=str(clothes)) | {"train.max_epochs": 1}
    job("fashion_mnist", "run", options=options).train()
    hidden.rename(clothes / hidden.name)

    scores = job("fashion_mnist", "run", options=options | {"dataset.val.split": "test"}).evaluate("run/best")

    model = example("fashion_mnist").FashionNet().eval()
    model.load_state_dict(torch.load("run/best.pth"))
    pixels = np.frombuffer((clothes / hidden.name).read_bytes(), np.uint8, offset=16).reshape(10, 1, 28, 28)
    logits = model(torch.tensor(pixels) / 128 - 0.5)
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(10), label_smoothing=0.1)
    assert scores["val_loss"] == pytest.approx(loss.item())


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist_is_split_in_three(example):
    train, val, test = (example("fashion_mnist").FashionMNIST(split) for split in ("train", "val", "test"))
    assert (len(train), len(val), len(test)) == (55000, 5000, 10000)
    assert np.bincount(train.labels + val.labels).tolist() == [6000] * 10
    trainer = job("fashion_mnist", "run")
    assert trainer.max_iters == 12 * 430


def test_missing_fashion_mnist_says_how_to_get_it():
    with pytest.raises(EngineError, match=r"dataset\.train.*not in nowhere.*apt-get install dataset-fashion-mnist"):
        job("fashion_mnist", "run", options=both_datasets(folder="nowhere")).train()
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["t10k-images-idx3-ubyte", "train-images-idx3-ubyte.gz"])
@pytest.mark.parametrize("kept", [0, 100])
def test_a_fashion_mnist_file_that_was_cut_short_is_named(clothes, example, name, kept):
    (clothes / name).write_bytes((clothes / name).read_bytes()[:kept])
    with pytest.raises(EngineError, match=f"can't read .*{name}"):
        example("fashion_mnist").FashionMNIST("test" if "t10k" in name else "train", str(clothes))


# LoRA

SHORT = """It was a cold morning, and the lake had frozen over.

Nobody came.

The ferryman lit his pipe and waited by the shore until noon had passed.

Then it snowed.

At dusk two travellers asked him for the way to the mill.

He pointed north.

They thanked him and walked on.

The road was long, and the wind did not let up all night.
"""


@pytest.fixture
def short_lora():
    Path("short.txt").write_text(SHORT)
    return both_datasets(path="short.txt", held_out=0.25) | {"train.checkpoint.period.interval": 2}


def pieces(path, split, **arguments):
    dataset = build_dataset({"type": "TextFile", "path": str(path), "base": BASE, "split": split, **arguments})
    return [tuple(row["input_ids"]) for row in dataset]


def test_lora_resumes_exactly_from_small_files_and_peft_loads_the_result(short_lora):
    from peft import PeftModel
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert crash_and_resume("lora", short_lora, at=3) == 2
    for run in ("broken", "whole"):
        cli("export", f"{run}/best", f"{run}/adapter/")
    assert_same(*(load_file(f"{run}/adapter/adapter_model.safetensors") for run in ("broken", "whole")))
    for name in saved("broken"):
        assert sum(file["size"] for file in manifest(f"broken/{name}")["files"]) < 8e6

    trainer = job("lora", "broken", options=short_lora)
    perplexity = trainer.evaluate("broken/best")["perplexity"]
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(BASE), "broken/adapter").eval()
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    held_out = [tokenizer(text.strip(), return_tensors="pt").input_ids for text in SHORT.split("\n\n")[-2:]]
    with torch.no_grad():
        logits = theirs(held_out[0]).logits
        assert torch.equal(trainer.model.eval().lm(held_out[0]).logits, logits)
        loss = sum(theirs(ids, labels=ids).loss * (ids.numel() - 1) for ids in held_out)
        with theirs.disable_adapter():
            assert not torch.allclose(theirs(held_out[0]).logits, logits, atol=1e-2)
    assert perplexity == pytest.approx(math.exp(loss / sum(ids.numel() - 1 for ids in held_out)), rel=1e-4)


def test_a_lora_window_has_the_gradient_of_its_batches_joined(short_lora):
    def gradients(batch, window):
        options = {"train.dataloader.batch_size_per_gpu": batch, "train.optimizer.options.cumulative_iters": window}
        options |= {"train.max_iters": window, "train.checkpoint": False, "evaluation.period": False}
        trainer = job("lora", f"run{batch}", options=short_lora | options)
        trainer.model.eval()  # Dropout depends on the shape of the batch.
        trainer.train()
        return torch.cat([state["exp_avg"].flatten() for state in trainer.optimizer.state.values()])

    joined = gradients(4, 1)
    assert (gradients(1, 4) - joined).norm() < 1e-3 * joined.norm()


def test_held_out_text_is_never_trained_on(example):
    example("lora")
    Path("repeats.txt").write_text(SHORT + "\nNobody came.\n")
    train, val = (pieces("repeats.txt", split, held_out=0.3, max_tokens=8) for split in ("train", "val"))
    assert train and val
    assert not set(train) & set(val)
    assert max(map(len, train)) == 8


FRENCH = "Mon frère était déjà là, près de l'entrée.\n\nLe garçon a mangé une crème brûlée à côté de lui.\n"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n" * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", [SHORT, FRENCH, RUSSIAN], ids=["english", "french", "russian"])
def test_unicode_text_is_read_in_any_encoding(example, text, encoding):
    Path("text").write_text(text, encoding, newline="\r\n")
    assert example("lora").read_text(Path("text"), None if "8" in encoding else encoding) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(FRENCH, "cp1252"), (RUSSIAN, "cp1251"), (SHORT, "utf-16"), (SHORT, "utf-16-le")],
    ids=["french", "russian", "utf-16", "utf-16 without a BOM"],
)
def test_an_encoding_other_than_utf_8_must_be_named(example, text, encoding):
    Path("text").write_text(text, encoding)
    assert example("lora").read_text(Path("text"), encoding) == text
    with pytest.raises(EngineError, match="Set `encoding` to the file's"):
        example("lora").read_text(Path("text"), None)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, {}, "can't read mine.txt: No such file"),
        (b"", {}, "mine.txt has too little text"),
        (bytes(range(256)) * 4, {}, "can't read mine.txt as text"),
        (FRENCH.encode("cp1252"), {"encoding": "utf-8"}, "can't read mine.txt as text"),
        (b"Some text.", {"encoding": "utf-9"}, "unknown encoding: utf-9"),
        (b"Some text.", {"base": "./no model"}, "can't load './no model'"),
    ],
    ids=["missing", "empty", "binary", "wrong encoding", "unknown encoding", "no model"],
)
def test_text_that_cannot_be_used_is_reported(example, content, arguments, message):
    example("lora")
    if content is not None:
        Path("mine.txt").write_bytes(content)
    with pytest.raises(EngineError, match=message):
        pieces("mine.txt", "train", **arguments)


# The digits and the GAN


def test_the_gan_resumes_exactly_and_each_half_follows_its_own_schedule():
    options = {"train.max_epochs": 3, "train.checkpoint.period.interval": 1, "train.logging.interval": 22}
    assert crash_and_resume("gan", options, at=30) == 22
    last = rows("broken")[-1]
    assert last["lr/generator"] == pytest.approx(1e-3 * (1 + math.cos(math.pi * 2 / 300)) / 2, rel=1e-9)
    assert last["lr/discriminator"] == pytest.approx(2e-3 * (1 - 0.9 * 2 / 300), rel=1e-9)


def test_the_gan_script_counts_what_the_digits_classifier_finds(example, monkeypatch, capsys):
    assert job("digits", "digits", options={"train.max_epochs": 1}).train().metrics["accuracy"] > 0.8
    job("gan", "gan", options={"train.max_epochs": 1}).train()
    monkeypatch.setattr(sys, "argv", ["gan.py", "gan/latest.pth", "digits/best.pth"])
    example("gan").main()
    shares = re.findall(r"^(\d): ([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)
    assert [digit for digit, _ in shares] == list("0123456789")
    assert sum(float(share) for _, share in shares) == pytest.approx(100)


def test_the_gan_script_says_how_to_get_a_missing_model(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gan.py", "a.pth", "b.pth"])
    with pytest.raises(SystemExit):
        example("gan").main()
    assert "there is no file a.pth. `engine train configs/gan.yaml`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("digits", "sklearn.datasets", "examples"), ("gan", "sklearn.datasets", "examples"), ("lora", "peft", "lora")],
)
def test_a_missing_extra_is_reported_with_the_command_that_installs_it(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(EngineError, match=re.escape(f"pip install '.[{extra}]'")):
        job(name, "run").train()
