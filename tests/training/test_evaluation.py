import math

import numpy as np
import pytest
import torch
from jobs import Net, Points, Stream, assert_same, make, saved, state_of
from torch import nn

from engine import CheckpointError, ConfigError, EpochBasedTrainer, Hook
from engine.builder import build_metric
from engine.metrics.ranking import direction


def test_the_metrics_are_means_over_samples(tmp_path):
    trainer = make(tmp_path, options={"evaluation.metrics": ["accuracy", "perplexity"]})
    result = trainer.train()
    points = Points(10, seed=1)
    outputs = trainer.model.eval()(points.x, points.y)
    loss, right = outputs["loss"].item(), (outputs["logits"].argmax(1) == points.y).sum().item()
    assert result.metrics == pytest.approx({"val_loss": loss, "accuracy": right / 10, "perplexity": math.exp(loss)})
    assert trainer.evaluate() == result.metrics


def test_evaluating_does_not_change_training(tmp_path):
    class Freeze(Hook):
        def before_run(self, trainer):
            trainer.model.body[1].eval()

    every_step = {"evaluation.period": {"by_epoch": False}, "dataset.val.augment": True}
    often, never = (
        make(tmp_path / "a", Freeze(), options=every_step),
        make(tmp_path / "b", Freeze(), options={"dataset.val": None}),
    )
    often.train()
    never.train()
    assert_same(state_of(often), state_of(never))
    assert [module.training for module in often.model.body] == [True, False, True, True]


def test_named_sets_own_metrics_and_torchmetrics(tmp_path):
    class Count:
        seen = 0

        def add(self, outputs, inputs):
            self.seen += len(inputs[0])

        def evaluate(self):
            return {"count": np.int64(self.seen)}

    theirs = {"type": "torchmetrics.Accuracy", "task": "multiclass", "num_classes": 3, "name": "theirs"}
    options = {"evaluation.metrics": ["accuracy", Count, theirs]}
    trainer = make(tmp_path, options=options, arguments={"eval_dataset": {"a": Points(5), "b": Stream(7)}})
    trainer.evaluate()
    scores = trainer.evaluate()
    assert (scores["a/count"], scores["b/count"]) == (5, 7)
    assert scores["b/theirs"] == pytest.approx(scores["b/accuracy"])


def test_a_direct_evaluation_loads_weights_alone_and_writes_nothing(tmp_path):
    expected = make(tmp_path / "run", checkpoint={"best": True}).train().metrics
    (tmp_path / "run/epoch_3_trainer_state.pth").unlink()
    trainer = make(tmp_path / "other", checkpoint={"best": True}, hooks=[{"type": "EarlyStopHook", "patience": 1}])
    assert trainer.evaluate(tmp_path / "run/epoch_3") == trainer.evaluate() == expected
    assert (trainer.iter, trainer.is_finished, trainer.optimizer.state) == (0, False, {})
    assert not (tmp_path / "other").exists()


def test_a_second_train_continues_from_memory(tmp_path):
    unbroken = make(tmp_path / "a", max_epochs=4)
    unbroken.train()
    trainer = make(tmp_path / "b", max_iters=13)
    trainer.train()
    torch.rand(3)
    trainer.evaluate()
    trainer.max_iters, trainer.max_epochs = None, 4
    trainer.train()
    assert_same(state_of(trainer), state_of(unbroken))
    assert saved(tmp_path / "b") == ["epoch_1", "epoch_2", "epoch_3", "epoch_4", "iter_13"]

    trainer.evaluate(tmp_path / "b/epoch_1")
    assert trainer.train().stop_reason == "max_epochs"
    trainer.max_epochs = 5
    with pytest.raises(CheckpointError, match=r"Another checkpoint's weights .*resume=True"):
        trainer.train()
    trainer.train(resume=True)
    unbroken.max_epochs = 5
    unbroken.train()
    assert_same(state_of(trainer), state_of(unbroken))


def test_predict_hands_over_each_batch_in_order(tmp_path):
    model, points, seen = nn.Sequential(nn.Linear(4, 3), nn.Dropout()), Points(10), []
    torch.save(weights := nn.Sequential(nn.Linear(4, 3)).state_dict(), "weights.pth")
    trainer = EpochBasedTrainer(model, cfg={"evaluation": {"dataloader": {"batch_size_per_gpu": 4}}}, device="cpu")
    trainer.predict(points, lambda inputs, outputs: seen.append(outputs), "weights.pth")
    torch.testing.assert_close(torch.cat(seen), points.x @ weights["0.weight"].T + weights["0.bias"])
    assert [len(batch) for batch in seen] == [4, 4, 2]
    assert model.training


def test_evaluation_without_data_or_with_a_wrong_metric_says_so(tmp_path):
    with pytest.raises(ConfigError, match="no validation data"):
        EpochBasedTrainer(Net()).evaluate()
    with pytest.raises(ConfigError, match="Points has no method add"):
        make(tmp_path, options={"evaluation.metrics": ["jobs.Points"]}).train()


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        ([[0.1, 0.9], [0.8, 0.2], [0.0, 1.0]], [1, 1, -100], 0.5),
        ([[2.0], [-1.0]], [1.0, 1.0], 0.5),
        ([[0.1, 0.9], [0.8, 0.2]], [[0.0, 1.0], [1.0, 0.0]], 1.0),
        ([[[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]], [[1, 2]], 0.5),
        ([2, 0], [2, 0], 1.0),
    ],
)
def test_accuracy_reads_the_usual_shapes(scores, labels, expected):
    metric = build_metric("accuracy")
    metric.add({"logits": torch.tensor(scores)}, {"labels": torch.tensor(labels)})
    assert metric.evaluate() == {"accuracy": expected}


def test_auto_knows_metrics_by_whole_word():
    lower = [
        "val_loss",
        "val/loss",
        "error",
        "perplexity",
        "WER",
        "RMSE",
        "dice_loss",
        "accuracy_set/val_loss",
        "valLoss",
    ]
    higher = [
        "accuracy",
        "acc5",
        "a1",
        "F1",
        "fmeasure",
        "hmean",
        "mAP",
        "mIoU",
        "IoU",
        "top1_acc",
        "error_set/accuracy",
    ]
    assert [direction(key, "auto") for key in lower + higher] == ["min"] * len(lower) + ["max"] * len(higher)
    for key in ("glossary", "tower", "heatmap"):
        with pytest.raises(ConfigError, match="Set rule to min or max"):
            direction(key, "auto")
