"""Accuracy of models whose right score is known, for each way in which outputs can stand to labels."""

import pytest
import torch
import transformers
from jobs import assert_same, make
from torch import nn

from engine import ConfigError


def score(folder, model, data, loss=None, **settings):
    options = {"loss": loss, "train.optimizer": None, "evaluation.metrics": [{"type": "accuracy", **settings}]}
    return make(folder, options=options, arguments={"model": model, "eval_dataset": data}).evaluate()["accuracy"]


class Counter(transformers.GPT2LMHeadModel):
    """Always predicts the next number."""

    def __init__(self):
        super().__init__(transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))

    def forward(self, input_ids, labels):
        outputs = super().forward(input_ids=input_ids, labels=labels)
        outputs.logits = nn.functional.one_hot(input_ids + 1, 9).float()
        return outputs


def test_a_causal_model_is_scored_against_the_next_token(tmp_path):
    data = [{"input_ids": torch.arange(start, start + 5), "labels": torch.arange(start, start + 5)} for start in (0, 2)]
    assert score(tmp_path, Counter(), data) == 1
    assert score(tmp_path, Counter(), data, shifted=False) == 0
    plain = [(nn.functional.one_hot(row["labels"] + 1, 9).float(), row["labels"]) for row in data]
    assert (score(tmp_path, nn.Identity(), plain), score(tmp_path, nn.Identity(), plain, shifted=True)) == (0, 1)


@pytest.mark.parametrize("is_shifted_already", [False, True])
def test_so_is_one_inside_a_module_that_makes_outputs_of_its_own(tmp_path, is_shifted_already):
    class Repacking(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Counter()

        def forward(self, input_ids, labels):
            return {"logits": self.inner(input_ids, labels).logits}

    data = [{"input_ids": torch.arange(5), "labels": torch.arange(5) + is_shifted_already}]
    assert score(tmp_path, Repacking(), data) == 1


LOGITS, TAGS = torch.tensor([3.0, -3, 4, -3]), torch.tensor([1.0, 0, 1, 0])


@pytest.mark.parametrize(
    ("outputs", "loss", "settings", "expected"),
    [
        (LOGITS, "BCEWithLogitsLoss", {}, 1),
        (LOGITS.sigmoid(), "BCELoss", {}, 1),
        (LOGITS.abs(), "BCEWithLogitsLoss", {}, 0.5),
        (LOGITS, None, {"multilabel": True}, 1),
        (LOGITS, None, {}, 0),
        (LOGITS, "BCEWithLogitsLoss", {"multilabel": False}, 0),
    ],
)
def test_each_logit_is_a_label_of_its_own_under_a_binary_loss(tmp_path, outputs, loss, settings, expected):
    assert score(tmp_path, nn.Identity(), [(outputs, TAGS)], loss, **settings) == expected


def test_a_single_score_is_judged_as_its_loss_means_it(tmp_path):
    probabilities = list(zip(LOGITS.sigmoid()[:, None], TAGS[:, None], strict=True))
    assert score(tmp_path, nn.Identity(), probabilities, "BCELoss", multilabel=False) == 1
    assert score(tmp_path, nn.Identity(), list(zip(LOGITS, 2 * TAGS - 1, strict=True)), "SoftMarginLoss") == 1


def test_the_classes_are_on_the_axis_that_the_loss_has_them_on(tmp_path):
    labels = torch.tensor([1, 2, 0])  # As many positions as classes, so the shapes say nothing.
    data = [(nn.functional.one_hot(labels).T.float(), labels)]
    assert score(tmp_path, nn.Identity(), data, "CrossEntropyLoss") == 1
    assert score(tmp_path, nn.Identity(), data, class_dim=1) == 1
    assert score(tmp_path, nn.Identity(), data) == 0
    with pytest.raises(ConfigError, match=r"\[1, 3, 3\] have no class_dim 3"):
        score(tmp_path, nn.Identity(), data, class_dim=3)


def test_the_label_that_the_loss_ignores_does_not_count(tmp_path):
    data = [(torch.eye(3)[0], torch.tensor(label)) for label in (0, 1, 255, 255)]
    assert score(tmp_path, nn.Identity(), data, {"type": "CrossEntropyLoss", "ignore_index": 255}) == 0.5


class Balanced(nn.Module):
    """A loss with a running mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, logits, labels):
        loss = nn.functional.cross_entropy(logits, labels)
        if self.training:
            self.mean.lerp_(loss.detach(), 0.1)
        return loss / self.mean.clone()


def test_an_evaluation_leaves_the_state_of_the_loss_alone(tmp_path):
    options = {"model": {"type": "torch.nn.Linear", "in_features": 4, "out_features": 3}, "loss": {"type": Balanced}}
    trainers = [make(tmp_path / "a", options=options), make(tmp_path / "b", options={**options, "dataset.val": None})]
    for trainer in trainers:
        trainer.train()
    assert_same(*(trainer.model.state_dict() for trainer in trainers))
