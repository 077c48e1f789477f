"""Fine-tuning SmolLM2 beside TRL's `SFTTrainer`, and preparing many conversations. It reads Linux's /proc.

Each contender is a process of its own, so that its peak of memory is its own too. They take turns at updates.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from engine import EpochBasedTrainer, Hook
from engine.builder import build_dataset

from .estimate import Estimate
from .memory import megabytes, resident
from .setting import FULL, Row, Setting
from .timing import now, paired, quotients, seconds_of

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
_LENGTH, _ROWS = 512, 2
_WORDS = (Path(__file__).parents[2] / "examples/opticks.txt").read_text().split()
_SPAWN = multiprocessing.get_context("spawn")


def _write_chats(path: Path, count: int, most_words: int, most_turns: int) -> None:
    """Questions and answers that are stretches of a book. An answer has twice a question's words, on average."""
    dice = random.Random(0)

    def said(role: str, most: int) -> dict[str, str]:
        start = dice.randrange(len(_WORDS) - most)
        return {"role": role, "content": " ".join(_WORDS[start : start + dice.randint(2, most)])}

    with path.open("w") as file:
        for _ in range(count):
            turns = [("user", most_words // 2), ("assistant", most_words)] * dice.randint(1, most_turns)
            print(json.dumps({"messages": [said(*turn) for turn in turns]}), file=file)


def _chat(path: Path, length: int) -> dict[str, Any]:
    return {"type": "Chat", "files": str(path), "length": length, "pack": True, "tokenizer": _MODEL}


class _Turn:
    """In a contender: reports each update's seconds for a token and the peak of memory, and waits for its next turn."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._tokens = 0
        self._pipe.recv()
        self._started = now()

    def end(self, tokens_so_far: int) -> None:
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else resident("VmHWM")
        self._pipe.send(((now() - self._started) / (tokens_so_far - self._tokens), peak))
        self._tokens = tokens_so_far
        self._pipe.recv()
        self._started = now()


def _train_ours(path: Path, turn: _Turn) -> None:
    class Timed(Hook):
        _should_save = False

        def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
            turn.end(int(trainer.log_buffer.throughput.tokens_of_run))

    train = {"max_epochs": 1, "dataloader": {"batch_size_per_gpu": _ROWS}, "checkpoint": False}
    train["optimizer"] = {"type": "AdamW", "lr": 2e-4, "weight_decay": 0, "options": {"grad_clip": {"max_norm": 1}}}
    config = {"model": {"type": "CausalLM", "name": _MODEL, "lora": _LORA}, "dataset": {"train": _chat(path, _LENGTH)}}
    EpochBasedTrainer(cfg=config | {"train": train}, work_dir=path.with_name("ours"), callbacks=Timed()).train()


def _train_trl(path: Path, turn: _Turn) -> None:
    """In fp32 and without activation checkpointing, as ours is. Its defaults have both, which on a CPU are slower."""
    import datasets
    import peft
    import transformers
    import trl

    class Counting(trl.SFTTrainer):
        tokens = 0

        def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
            self.tokens += inputs["input_ids"].numel()  # Its packed batches have no padding.
            return super().training_step(model, inputs, *others)

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            turn.end(trainer.tokens)

    settings = trl.SFTConfig(
        output_dir=str(path.with_name("trl")),
        packing=True,
        max_length=_LENGTH,
        per_device_train_batch_size=_ROWS,
        assistant_only_loss=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        learning_rate=2e-4,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, path.read_text().splitlines())))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", **_LORA)
    trainer = Counting(_MODEL, settings, train_dataset=rows, peft_config=lora, callbacks=[Timed()])
    trainer.train()


def _contend(train: Callable[[Path, _Turn], None], path: Path, pipe: Connection) -> None:
    os.environ["HF_DATASETS_CACHE"] = str(path.with_name("cache"))
    with path.with_name("console.log").open("a") as log, redirect_stdout(log), redirect_stderr(log):
        train(path, _Turn(pipe))


def measure_training(setting: Setting) -> Iterator[Row]:
    path = setting.folder / "chats.jsonl"
    _write_chats(path, 1000, most_words=60, most_turns=3)
    trainers = {"ours": _train_ours} | ({"TRL": _train_trl} if setting.others else {})
    peaks: dict[str, int] = {}

    def update(name: str, pipe: Connection) -> float:
        pipe.send(None)
        seconds, peaks[name] = pipe.recv()
        return seconds

    with ExitStack() as stack:
        contenders = {}
        for name, train in trainers.items():
            pipe, theirs = _SPAWN.Pipe()
            process = _SPAWN.Process(target=_contend, args=(train, path, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            contenders[name] = partial(update, name, pipe)
        rounds = paired(contenders, setting.sizes.rounds)
    speeds = {name: f"{1 / seconds_of(rounds, name):.0f} tokens/s" for name in trainers}
    if setting.others:
        yield Row("SmolLM2 with LoRA on packed rows, in TRL's SFTTrainer", None, speeds["TRL"])
        yield Row("Our time for a token", Estimate.of(quotients(rounds, "ours", "TRL")), speeds["ours"], 0.909)
        memory = f"{megabytes(peaks['ours'])} of {megabytes(peaks['TRL'])}"
        yield Row("Our peak of memory", Estimate.once(peaks["ours"] / peaks["TRL"]), memory, 1)
    else:
        yield Row("SmolLM2 with LoRA on packed rows", None, speeds["ours"])
    _, _, fill = _in_new_process(path, _LENGTH)
    yield Row("Room that is left in our rows", Estimate.once(100 * (1 - fill)), "", 2, "%")


def _prepare(path: Path, length: int) -> tuple[float, int, float]:
    """The seconds until a `Chat` has given a row, the process's peak of memory, and how full some of its rows are."""
    os.environ["HF_DATASETS_CACHE"] = str(path.with_name("cache"))
    import datasets  # noqa: F401  The imports take the same for any file.
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    with path.with_name("console.log").open("a") as sys.stderr:
        started = time.perf_counter()
        chat = build_dataset(_chat(path, length) | {"tokenizer": tokenizer})
        chat[len(chat) // 2]
        seconds, peak = time.perf_counter() - started, resident("VmHWM")
    sys.stderr = sys.__stderr__
    sizes = [len(chat[index]["input_ids"]) for index in range(0, len(chat), len(chat) // 5000 + 1)]
    return seconds, peak, sum(sizes) / (len(sizes) * length)


def _in_new_process(path: Path, length: int) -> tuple[float, int, float]:
    with ProcessPoolExecutor(1, _SPAWN) as child:
        return child.submit(_prepare, path, length).result()


def measure_preparing(setting: Setting) -> Iterator[Row]:
    many = 1_000_000 if setting.sizes == FULL else 20_000
    first, second = {}, {}
    for count in (1000, many // 10, many):
        path = setting.folder / f"{count}.jsonl"
        _write_chats(path, count, most_words=12, most_turns=1)
        first[count], second[count] = _in_new_process(path, 2048), _in_new_process(path, 2048)
    (seconds, peak, fill), (few_seconds, few_peak, _) = first[many], first[many // 10]
    label = f"Preparing {many:,} conversations, against a tenth"
    yield Row(label, Estimate.once(seconds / few_seconds), f"{seconds:.0f} s, rows {fill:.1%} full", 11)
    yield Row("Its peak of memory", Estimate.once(peak / few_peak), f"{megabytes(peak)} of {megabytes(few_peak)}", 1.1)
    more = second[many][0] - second[1000][0]
    yield Row("A second start, beyond one with 1,000", Estimate.once(more), f"{second[many][0]:.2f} s", 2, "s")
