"""Scoring other data, by another loss or with gradients, and showing samples without any data."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from jobs import DEVICE, Points, Probe, assert_same, contents, make, rows, state_of
from torch import nn
from torch.utils.data import DataLoader

from engine import ConfigError, EpochBasedTrainer, Hook

TEST = {"dataset.test": {"type": "jobs.Points", "size": 23, "seed": 2}}
BEST = {"best": {"metric_key": "val_loss"}}


def test_other_data_is_scored_whole_as_validation_data_would_be():
    shortened = {"evaluation.val_iters_per_epoch": 1, "evaluation.dataloader.drop_last": True}
    (trainer := make("run", options=TEST | shortened)).train()
    own, test = dict(trainer.metric_values), Points(23, seed=2)
    expected = make("other", arguments={"eval_dataset": test}).evaluate("run/latest")
    for dataset in ("test", test, DataLoader(test, 4)):
        assert trainer.evaluate(dataset=dataset) == expected
    named = trainer.evaluate(dataset={"a": "test", "b": test})
    assert named == {f"{name}/{key}": value for name in "ab" for key, value in expected.items()}
    assert trainer.metric_values == own


@pytest.mark.parametrize(
    ("dataset", "message"),
    [("tset", "there is no dataset 'tset'"), ([], "gives no batch"), ({}, "one dataset"), ([Points()], "one dataset")],
)
def test_data_that_there_is_not_is_refused(dataset, message):
    with pytest.raises(ConfigError, match=message):
        make("run", options=TEST).evaluate(dataset=dataset)


def test_best_and_latest_are_the_runs_own():
    make("run", checkpoint=BEST, max_epochs=1).train()
    for name in ("best", "latest"):
        assert make("run").evaluate(name) == make("other").evaluate(f"run/{name}") != make("run").evaluate()
    make("run", probe := Probe(), checkpoint=BEST).train("latest")
    assert probe.started_at == 10
    outputs = []
    for trainer, name in ((make("run"), "best"), (make("other"), "run/best")):
        trainer.predict(Points(2), lambda _, found: outputs.append(found), name)
    assert_same(*outputs)


def trainer_of(model, cfg, **arguments):
    return EpochBasedTrainer(model, cfg=cfg, device=DEVICE, **arguments)


@pytest.mark.parametrize("loss", ["CrossEntropyLoss", "torch.nn.functional.cross_entropy"])
def test_the_evaluations_loss_replaces_the_trained_one_and_changes_no_weight(loss):
    cfg = {"model": {"type": "torch.nn.Linear", "in_features": 4, "out_features": 3}}
    cfg |= {"loss": {"type": "CrossEntropyLoss", "label_smoothing": 0.3}}
    cfg |= {"train": {"max_epochs": 2, "optimizer": "Adam", "dataloader": {"batch_size_per_gpu": 4}}}
    data = {"train_dataset": Points(), "eval_dataset": (val := Points(10, seed=1))}
    (usual := trainer_of(None, cfg, work_dir="usual", **data)).train()
    result = (trainer := trainer_of(None, cfg | {"evaluation": {"loss": loss}}, work_dir="run", **data)).train()
    assert_same(state_of(trainer), state_of(usual))
    expected = nn.functional.cross_entropy(trainer.model.cpu()(val.x), val.y)
    assert result.metrics["val_loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize(
    "losses",
    [
        {"loss": {"type": "torch.nn.functional.cross_entropy", "ignore_index": 0}},
        {
            "loss": {"type": "CrossEntropyLoss", "ignore_index": 0},
            "evaluation.loss": {"type": lambda logits, labels: logits.mean()},
        },
    ],
    ids=["function", "own evaluation loss"],
)
def test_accuracy_leaves_out_what_the_trained_loss_ignores(losses):
    model, data = nn.Linear(4, 3), Points(30)
    expected = (model(data.x).argmax(1) == data.y)[data.y != 0].float().mean().item()
    cfg = {"evaluation": {"metrics": "accuracy", "dataloader": {"batch_size_per_gpu": 30}}}
    scores = trainer_of(model, cfg, cfg_options=losses, eval_dataset=data).evaluate()
    assert scores["accuracy"] == pytest.approx(expected)


def test_an_evaluations_loss_that_finds_no_labels_is_refused():
    class Own(nn.Linear):
        def forward(self, image, mask):
            return {"loss": (super().forward(image) - mask).square().mean()}

    data = [{"image": torch.ones(1), "mask": torch.ones(1)}]
    with pytest.raises(ConfigError, match="labels"):
        trainer_of(Own(1, 1), {"evaluation": {"loss": "L1Loss"}}, eval_dataset=data).evaluate()


class Forces(nn.Linear):
    def forward(self, x, y):
        x = x.detach().requires_grad_()
        [force] = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
        return {"loss": force.square().mean()}


def test_with_grad_a_model_can_differentiate_in_an_evaluation():
    model, data = Forces(4, 1), Points(6)
    expected = model(data.x, None)["loss"].item()
    with pytest.raises(RuntimeError, match="does not require grad"):
        trainer_of(model, {}, eval_dataset=data).evaluate()
    assert trainer_of(model, {"evaluation": {"grad": True}}, eval_dataset=data).evaluate() == {
        "val_loss": pytest.approx(expected)
    }
    assert model.weight.grad is None


def test_each_set_can_have_metrics_of_its_own():
    sets = {"eval_dataset": {"a": Points(5), "b": Points(6)}}
    metrics = {"evaluation.metrics": {"*": "accuracy", "b": ["perplexity"], "test": [{"type": "perplexity"}]}}
    trainer = make("run", options=TEST | metrics, arguments=sets)
    assert sorted(trainer.evaluate()) == ["a/accuracy", "a/val_loss", "b/accuracy", "b/perplexity", "b/val_loss"]
    assert sorted(trainer.evaluate(dataset="test")) == ["accuracy", "perplexity", "val_loss"]
    with pytest.raises(ConfigError, match=r"evaluation\.metrics\.c: there is no set 'c'"):
        make("run", options={"evaluation.metrics": {"c": "accuracy"}}, arguments=sets).train()
    with pytest.raises(ConfigError, match="there is no set 'vall'"):
        make("run", options={"evaluation.metrics": {"vall": "accuracy"}}).evaluate()


@pytest.mark.parametrize("has_references", [False, True])
def test_a_metric_of_text_gets_the_texts(has_references):
    class Hearing(EpochBasedTrainer):
        def evaluation_step(self, data):
            return {"predictions": data["heard"]} | ({"labels": data["said"]} if has_references else {})

    texts = [("a b c", "a x c"), ("d e", "d e"), ("f", "f g h")]
    data = [{"heard": heard, "said": said, "labels": 0 if has_references else said} for heard, said in texts]
    evaluation = {"metrics": ["torchmetrics.text.WordErrorRate"], "dataloader": {"batch_size_per_gpu": 2}}
    scorer = Hearing(nn.Linear(1, 1), cfg={"evaluation": evaluation}, eval_dataset=data)
    assert scorer.evaluate() == {"word_error_rate": pytest.approx(3 / 8)}


class Samples(Hook):
    def after_val(self, trainer):
        trainer.log_image("../a sample", torch.rand(3, 4, 5))


def test_samples_are_shown_at_the_interval_without_data_and_reach_the_folder():
    options = {"dataset.val": None, "evaluation.period": {"eval_strategy": "by_step", "interval": 12}}
    make("run", Samples(), Probe(15, "stop"), options=options).train()
    make("run", Samples(), options=options).train(resume=True)
    make("plain", options={"dataset.val": None}).train()
    files = sorted(Path("run").rglob("*.png"))
    assert [str(each) for each in files] == [f"run/logged_images/%2E%2E%2Fa sample/{at}.png" for at in (12, 24, 30)]
    assert np.asarray(PIL.Image.open(files[0])).shape == (4, 5, 3)
    assert rows("run") == rows("plain")
    assert_same(contents("run")["epoch_3.pth"], contents("plain")["epoch_3.pth"])


def test_what_such_a_hook_scores_gets_a_row():
    class Score(Hook):
        def after_val(self, trainer):
            trainer.metric_values["fid"] = 3.0

    make("run", Score(), options={"dataset.val": None, "evaluation.period": True}).train()
    assert [row["fid"] for row in rows("run") if row["mode"] == "val"] == [3.0] * 3


def test_a_batch_sampler_in_the_config_is_one_that_is_passed():
    spec = "global_jobs.Ragged"
    (ours := make("run", options={"train.dataloader.batch_sampler": spec})).train()
    (other := make("other", options={"train.dataloader.sampler": spec})).train()
    assert_same(state_of(ours), state_of(other))
    assert ours.iter == 3 * 13
    with pytest.raises(ConfigError, match=r"batch_sampler: Backwards gives no lists of indices"):
        make("bad", options={"train.dataloader.batch_sampler": "global_jobs.Backwards"}).train()
    with pytest.raises(ConfigError, match="either `sampler` or `batch_sampler`"):
        make("bad", options={f"train.dataloader.{key}": spec for key in ("sampler", "batch_sampler")}).train()
