"""A few iterations of each shipped job, from its own config."""

import gzip
import logging
import math
import os
import re
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_jobs import save_model, write
from global_jobs import assert_same_run
from jobs import ROOT, Crash, Probe, assert_same, cli, contents, rows, saved
from processes import ENGINE, forked_python, run_script, wait_for

from engine import EngineError, build_trainer

pytestmark = pytest.mark.long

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


TINY = ["train.max_iters=1", "model.name=base"]
SMALL = {
    "digits": ["train.max_epochs=1"],
    "gan": ["train.max_epochs=1"],
    "gpt": ["train.max_updates=2"],
    "fashion_mnist": ["train.max_epochs=1", "train.dataloader.batch_size_per_gpu=8"],
    "chat": [*TINY, "train.max_iters=6"],  # Its schedule needs as many.
    "dpo": [*TINY, "frozen_models.reference.name=base"],
    "distill": [*TINY, "model.num_hidden_layers=2", "frozen_models.teacher.name=base"],
    "fsdp": ["train.max_updates=1", "model.name=base", "dataset.train.length=256", "dataset.val.length=256"],
}


def printed_by(name, folder, settings):
    """All that training an example prints in this process: the log, Python's warnings, and those of torch's C++."""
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
def test_a_calm_run_prints_no_warning(ranks, clothes, example, name, count):
    Path("examples").symlink_to(ROOT / "examples")  # The configs name their texts from the checkout's root.
    example("chat_data").main(Path("data"))
    save_model()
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


# Chat


def test_smollm2_is_killed_moves_to_two_ranks_and_then_answers_as_it_was_taught(example):
    """With two of the script's facts and fewer epochs, since an update takes seconds."""
    import transformers

    data = example("chat_data")
    facts = list(data.FACTS)[1:3]
    write([{"messages": data.exchange(question, task)} for question in data.QUESTIONS[:4] for task in facts])
    options = ["dataset.train.files=chats.jsonl", "dataset.val=null", "train.max_epochs=10", "train.optimizer.lr=2e-3"]
    command = ["train", ROOT / "configs/chat.yaml", *(f"--set={each}" for each in options)]
    with forked_python("-m", "engine", *command, "--work-dir=calm") as calm:
        with forked_python("-m", "engine", *command, "--work-dir=run") as killed:
            wait_for(lambda: "epoch_3" in saved("run") or killed.poll() is not None, 600)
        assert killed.returncode == -signal.SIGKILL and "epoch_10" not in saved("run")
        run_script([*ENGINE, *command, "--work-dir=run", "--nproc=2"], Path("log"))
        assert calm.wait() == 0
    assert_same_run("run", "calm")
    assert "on 2 rank(s)" in Path("run/train.log").read_text() and not re.search("(?i)warning", Path("log").read_text())

    cli("export", "run/latest", "merged/", "--merge")
    for name, has_learned in (("merged", True), ("HuggingFaceTB/SmolLM2-135M-Instruct", False)):
        chat = transformers.pipeline("text-generation", name, dtype=torch.float32, device="cpu")
        for task in facts:
            question, answer = data.exchange(data.QUESTIONS[0], task)
            [result] = chat([question], max_new_tokens=16, do_sample=False)
            assert (result["generated_text"][-1] == answer) == has_learned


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
    [
        ("digits", "sklearn.datasets", "examples"),
        ("gan", "sklearn.datasets", "examples"),
        ("chat", "transformers", "lora"),
    ],
)
def test_a_missing_extra_is_reported_with_the_command_that_installs_it(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(EngineError, match=re.escape(f"pip install '.[{extra}]'")):
        job(name, "run").train()
