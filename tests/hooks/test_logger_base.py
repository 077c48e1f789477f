"""What any logger gets: a user's own `LoggerHook`, images and texts, validation's losses, and the speeds."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hugging_face_jobs import causal, texts, trainer_for
from jobs import Net, Points, Probe, assert_same, make, rows, state_of
from matplotlib.figure import Figure
from PIL import Image

from engine import ConfigError, Hook
from engine.hooks import LoggerHook
from engine.reporting.images import as_pixels
from engine.reporting.throughput import Throughput


class Kept(LoggerHook):
    """As users write one: with an `__init__` and an `after_init` that call nothing of ours."""

    def __init__(self):
        self.rows, self.media = [], []

    def after_init(self, trainer):
        pass

    def write(self, trainer, mode, iteration, values):
        self.rows.append({"mode": mode, "iter": iteration, **values})

    def write_image(self, trainer, name, iteration, image):
        self.media.append((name, iteration, image.shape))

    def write_text(self, trainer, name, iteration, text):
        self.media.append((name, iteration, text))


class Shows(Hook):
    def before_run(self, trainer):
        trainer.log_text("start", "here")

    def before_train_epoch(self, trainer):
        trainer.log_text("epoch", str(trainer.epoch))

    def after_train_iter(self, trainer):
        if self.every_n_iters(trainer, 15):
            trainer.log_image("batch", trainer.data_batch[0])

    def after_val(self, trainer):
        trainer.log_text("score", "good")


def test_a_users_logger_gets_the_rows_of_the_text_log():
    make("run", kept := Kept()).train()
    assert kept.rows == [{key: value for key, value in row.items() if key != "epoch"} for row in rows("run")]


def test_images_and_texts_come_at_their_step_and_not_again_in_a_replayed_epoch():
    with pytest.raises(SystemExit):
        make("run", kept := Kept(), Shows(), Probe(13, "SIGTERM"), max_epochs=2).train()
    (trainer := make("run", kept, Shows(), max_epochs=2)).train(resume=True)
    trainer.evaluate()
    assert kept.media == [
        *[("start", 0, "here"), ("epoch", 0, "0"), ("score", 10, "good"), ("epoch", 10, "1")],
        *[("start", 13, "here"), ("batch", 15, (4, 4, 3)), ("score", 20, "good")],
    ]
    (plain := make("plain", max_epochs=2)).train()
    assert_same(state_of(trainer), state_of(plain))


def test_what_cannot_be_shown_is_named_once_a_second_text_is_kept_and_control_codes_stay_text(caplog):
    class Careless(Shows):
        def after_val(self, trainer):
            trainer.log_text("sample", "a\x1b[2Jb\nc")
            trainer.log_text("sample", "another")

    make("bare", Careless(), logging=False).train()
    make("run", Careless()).train()
    assert [caplog.text.count(text) for text in ("No logger shows the image", "sample/2 at iter 10: another")] == [1, 1]
    assert "sample at iter 10: a\\x1b[2Jb\nc\n" in Path("run/train.log").read_text()


RED = np.zeros((5, 6, 3), np.uint8) + np.array([255, 0, 0], np.uint8)


@pytest.mark.parametrize(
    "image",
    [
        RED,
        RED / 255,
        RED.transpose(2, 0, 1),
        torch.tensor(RED),
        Image.fromarray(RED),
        Image.fromarray(RED).convert("P"),
        torch.tensor(RED).permute(2, 0, 1).div(127.5).sub(1).bfloat16().requires_grad_(),
        torch.tensor(RED).permute(2, 0, 1)[None].long(),
    ],
)
def test_an_image_may_be_held_in_any_usual_way(image):
    assert np.array_equal(pixels := as_pixels(image), RED) and pixels.dtype == np.uint8


def test_a_batch_is_a_grid_and_a_figure_is_drawn():
    batch = torch.tensor([0.0, 0.2, torch.nan]).reshape(3, 1, 1, 1).expand(3, 1, 2, 5)
    assert as_pixels(batch)[::2, ::5, 0].tolist() == [[0, 51], [0, 0]]
    assert as_pixels(np.full((1, 1), 255.0)).tolist() == [[[255] * 3]]
    assert as_pixels(torch.eye(3).bool())[:, :, 1].tolist() == (255 * np.eye(3)).tolist()
    assert as_pixels(Figure(figsize=(2, 1), dpi=10, facecolor="red"))[9, 19].tolist() == [255, 0, 0, 255]


@pytest.mark.parametrize("image", [torch.zeros(5), torch.zeros(5, 6, 7), torch.zeros(0, 3, 5, 5), "a.png"])
def test_anything_else_is_refused(image):
    with pytest.raises(ConfigError, match="An image"):
        as_pixels(image)


class Detailed(Net):
    def forward(self, x, y):
        outputs = super().forward(x, y)
        hits = outputs["logits"].argmax(1) == y
        return {**outputs, "aux_loss": x.mean(), "log_vars": {"hits": hits, "accuracy": -1, "size": len(x)}}


def test_validation_logs_every_loss_and_log_vars_by_the_samples():
    class Clashing:
        def add(self, outputs, batch):
            pass

        def evaluate(self):
            return {"val_accuracy": 7}

    options = {"model": {"type": Detailed}, "evaluation.metrics": ["accuracy", {"type": Clashing}]}
    scores = make("run", options=options, checkpoint={"best": {"metric_key": "val_aux_loss"}}).train().metrics
    assert scores["val_aux_loss"] == pytest.approx(Points(10, seed=1).x.mean().item())
    assert (scores["val_hits"], scores["val_size"], scores["val_accuracy"]) == pytest.approx(
        (scores["accuracy"], 3.6, 7)
    )
    assert rows("run")[-1].items() >= scores.items()


def speeds(folder):
    found = [row for row in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()) if "loss" in row]
    return [{key: value * row["iter_time"] for key, value in row["time"].items() if "_per_" in key} for row in found]


def test_the_speeds_are_inside_time():
    make("points", options={"evaluation.period": False}).train()
    assert speeds("points") == [pytest.approx({"samples_per_second": 4})] * 3
    pairs = [(row, row) for row in torch.zeros(40, 3, dtype=torch.long)]
    options = {
        "model": {"type": torch.nn.Embedding, "num_embeddings": 3, "embedding_dim": 3},
        "loss": "CrossEntropyLoss",
    }
    make("pairs", options={**options, "dataset.val": None}, arguments={"train_dataset": pairs}).train()
    assert speeds("pairs") == [pytest.approx({"samples_per_second": 4, "tokens_per_second": 12})] * 3
    trainer_for(
        causal(), "texts", max_updates=14, logging={"interval": 14}, hooks=[{"type": "EvaluationHook", "interval": 14}]
    ).train()
    tokens = sum(len(row["input_ids"]) for row in texts()) / 14
    assert speeds("texts") == [pytest.approx({"samples_per_second": 2, "tokens_per_second": tokens})]


def test_tokens_are_counted_in_each_batch_that_has_them():
    counter = Throughput(torch.device("cpu"), is_global=False)
    tokens = torch.zeros(4, 3, dtype=torch.long)
    assert [counter.tokens_in(batch) for batch in ((tokens, tokens[:, 0]), (tokens, tokens))] == [0, 12]


def test_samples_are_counted_as_the_loader_has_them_whatever_the_shapes():
    class Joined(Net):
        def forward(self, x, y):
            return super().forward(x.T, y[: x.shape[1]])

    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x.T, y.repeat(5)

    options = {"model": {"type": Joined}, "dataset.val": None, "train.dataloader.batch_size_per_gpu": 2}
    make("run", options=options, arguments={"data_collator": collate}, max_epochs=1).train()
    assert speeds("run") == [pytest.approx({"samples_per_second": 2})] * 2
