"""However an update's samples are split, it is the update of one batch in a plain loop. So are the scores."""

import copy
import math
import threading

import pytest
import torch
from jobs import rows
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DistributedSampler, default_collate

from engine import ConfigError, EpochBasedTrainer, Hook

LENGTHS = (6, 1, 2, 6, 1, 1, 2, 1, 5)
SPLITS = {
    "accumulated": {"batch": 4, "window": 3},
    "a short last batch": {"batch": 8, "window": 2},
    "a global batch": {"batch": 4, "global_batch_size": 12},
}


def padded_rows(lengths=LENGTHS):
    generator = torch.Generator().manual_seed(0)
    x, y = (
        torch.randn(len(lengths), 4, 6, generator=generator),
        torch.randint(3, (len(lengths), 6), generator=generator),
    )
    return [(x[row], y[row].masked_fill(torch.arange(6) >= length, -100)) for row, length in enumerate(lengths)]


class Tagger(nn.Module):
    """Returns what `finish` makes of its logits and the labels."""

    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.finish = nn.Conv1d(4, 3, 1), finish

    def forward(self, x, y):
        return self.finish(self.layer(x), y)


def by_hand_over_tokens(logits, y):
    return cross_entropy(logits, y, reduction="sum") / (y != -100).sum()


def over_rows(logits, y):
    """As DPO's: the model has computed a mean over tokens, which the loss does not use."""
    cross_entropy(logits, y)
    return cross_entropy(logits, y, reduction="none").sum(1).sqrt().mean()


LOSSES = {
    "padded": cross_entropy,
    "class weights": lambda logits, y: cross_entropy(logits, y, torch.tensor([1.0, 5, 10]).to(y.device)),
    "a class of weight 0": lambda logits, y: cross_entropy(logits, y, torch.tensor([0.0, 1, 0]).to(y.device)),
    "smoothed and scaled": lambda logits, y: 2 * cross_entropy(logits, y, label_smoothing=0.2),
    "nll": lambda logits, y: nn.functional.nll_loss(logits.log_softmax(1), y),
    "an auxiliary head": lambda logits, y: cross_entropy(logits, y) + cross_entropy(logits.tanh(), y.clone()),
    "one that is only logged": lambda logits, y: [cross_entropy(logits, y), logits.square().mean()][1],
    "one that replaces another": lambda logits, y: [cross_entropy(logits, y), LOSSES["class weights"](logits, y)][1],
    "no cross entropy": lambda logits, y: mse_loss(logits, logits.detach().sign()),
}


def trainer_for(folder, model, batch, window=1, kind=EpochBasedTrainer, hooks=(), cfg=None, device="cpu", **loader):
    train = {"max_epochs": 1, "logging": {"interval": 1}, "dataloader": {"batch_size_per_gpu": batch, "shuffle": False}}
    train["optimizer"] = {"type": "SGD", "lr": 1.0, "options": {"cumulative_iters": window}}
    train["dataloader"] |= loader
    data = {"train_dataset": padded_rows(), "eval_dataset": padded_rows()}
    return kind(model, cfg={"train": train}, cfg_options=cfg, callbacks=hooks, work_dir=folder, device=device, **data)


def plain_update(model, loss_of):
    """The weights after one step on all rows, and their loss."""
    model, (x, y) = copy.deepcopy(model), default_collate(padded_rows())
    loss_of(model.layer(x), y).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return model.state_dict(), loss_of(model.layer(x), y).item()


def update_by_trainer(folder, name, **settings):
    trainer = trainer_for(folder, model := Tagger(LOSSES[name]), **settings)
    loss = trainer.train().metrics["val_loss"]
    return {key: getattr(value, "full_tensor", value.cpu)() for key, value in model.state_dict().items()}, loss


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", LOSSES)
def test_an_update_and_its_score_are_those_of_one_batch(tmp_path, name, split, device):
    expected = plain_update(Tagger(None), LOSSES[name])
    actual = update_by_trainer(tmp_path, name, **SPLITS[split], device=device)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ["padded", "an auxiliary head", "no cross entropy", "class weights"])
def test_counting_does_not_wait_for_the_gpu(tmp_path, name, split):
    class Forbid(Hook):
        PRIORITY = 45  # Just after the update.

        def before_micro_batch(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if trainer.epoch == 1 else "default")

        def after_train_iter(self, trainer):
            torch.cuda.set_sync_debug_mode("default")

    weights = torch.tensor([1.0, 5, 10], device="cuda")
    loss = (lambda logits, y: cross_entropy(logits, y, weights)) if name == "class weights" else LOSSES[name]
    trainer = trainer_for(
        tmp_path, Tagger(loss), hooks=[Forbid()], cfg={"train.max_epochs": 2}, device="cuda", **SPLITS[split]
    )
    try:
        assert trainer.train().stop_reason == "max_epochs"
    finally:
        torch.cuda.set_sync_debug_mode("default")


class UpdatesItself(EpochBasedTrainer):
    def train_step(self, model, inputs):
        loss = model(*inputs)
        self.update(loss)
        return {"loss": loss, "loss_weight": (inputs[1] != -100).sum()}


def on_three_ranks(folder, kind, parallel):
    return update_by_trainer(folder, "padded", batch=2, window=2, kind=kind, cfg={"train.parallel": parallel})


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    ("kind", "parallel"), [(EpochBasedTrainer, "ddp"), (UpdatesItself, "ddp"), (UpdatesItself, "fsdp")]
)
def test_so_they_are_across_ranks(ranks, kind, parallel):
    actual = ranks(3, on_three_ranks, "run", kind, parallel)[0]
    torch.testing.assert_close(actual, plain_update(Tagger(None), cross_entropy), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("split", SPLITS)
def test_a_step_that_updates_by_itself_is_weighed_alike(tmp_path, split):
    actual = update_by_trainer(tmp_path, "padded", kind=UpdatesItself, **SPLITS[split])
    torch.testing.assert_close(actual, plain_update(Tagger(None), cross_entropy), atol=1e-5, rtol=1e-5)


def test_a_loss_weight_that_comes_too_late_for_its_update_is_refused(tmp_path):
    trainer = trainer_for(tmp_path, Tagger(by_hand_over_tokens), 4, 3, UpdatesItself)
    with pytest.raises(ConfigError, match=r"loss_weight of 15, .* by 4. .*update\(loss, weight=loss_weight\)"):
        trainer.train()
    assert trainer.updates == 0


@pytest.mark.parametrize("split", SPLITS)
def test_a_cross_entropy_that_the_loss_does_not_use_does_not_count(tmp_path, split):
    trainer_for(tmp_path, model := Tagger(over_rows), **SPLITS[split]).train()
    torch.testing.assert_close(model.state_dict(), plain_update(Tagger(None), over_rows)[0])


def test_other_terms_still_train_in_batches_without_labels(tmp_path):
    def semi_supervised(logits, y):
        return logits.square().mean() + cross_entropy(logits, torch.full_like(y, -100)).nan_to_num()

    loss = trainer_for(tmp_path, model := Tagger(semi_supervised), 4, 3).train().metrics["val_loss"]
    torch.testing.assert_close((model.state_dict(), loss), plain_update(Tagger(None), semi_supervised))


def test_in_fp16_a_first_batch_with_few_labels_does_not_make_the_next_overflow(tmp_path):
    x, y = torch.randn(2, 4, 512), torch.zeros(2, 512, dtype=torch.long)
    y[0, 1:] = -100
    train = {"max_epochs": 5, "precision": "fp16", "dataloader": {"shuffle": False}}
    train["optimizer"] = {"type": "SGD", "lr": 0.01, "options": {"cumulative_iters": 2}}
    model = Tagger(lambda logits, y: cross_entropy(logits, y) / 8)
    trainer = EpochBasedTrainer(model, cfg={"train": train}, train_dataset=list(zip(x, y, strict=True)), device="cpu")
    trainer.train()
    assert trainer.updates == 5


def test_a_cross_entropy_under_vmap_counts_by_samples_and_a_hook_can_script_one(tmp_path):
    class Scripts(Hook):
        def after_train_iter(self, trainer):
            if hasattr(torch.jit, "script"):  # torch 2.16 has none.
                torch.jit.script(nn.CrossEntropyLoss(label_smoothing=0.1))

    def by_task(logits, y):
        return torch.vmap(lambda scores, labels: cross_entropy(scores.T, labels))(logits, y).mean()

    loss = trainer_for(tmp_path, model := Tagger(by_task), 4, 3, hooks=[Scripts()]).train().metrics["val_loss"]
    torch.testing.assert_close((model.state_dict(), loss), plain_update(Tagger(None), by_task))


@pytest.mark.parametrize("hand_on", [torch.Tensor.detach, torch.Tensor.item, lambda loss: torch.stack([loss]).cpu()])
def test_a_score_is_weighed_however_the_step_hands_it_on(tmp_path, hand_on):
    scorer = trainer_for(tmp_path, Tagger(lambda logits, y: {"loss": hand_on(cross_entropy(logits, y))}), 4)
    expected = Tagger(cross_entropy)(*default_collate(padded_rows())).item()
    assert scorer.evaluate()["val_loss"] == pytest.approx(expected)


def test_an_evaluation_leaves_plain_tensors(tmp_path):
    kept = []
    trainer_for(tmp_path, Tagger(lambda logits, y: kept.append(2 * cross_entropy(logits, y)) or kept[-1]), 4).evaluate()
    assert [(type(each), vars(each)) for each in kept] == [(torch.Tensor, {})] * 3


def test_samples_are_counted_by_the_loader_whatever_axis_they_are_on(tmp_path):
    def time_first(samples):
        return [each.movedim(0, -1) for each in default_collate(samples)]

    class TimeFirst(Tagger):
        def forward(self, x, y):
            return super().forward(x.movedim(-1, 0), y.movedim(-1, 0))

    loss = LOSSES["no cross entropy"]
    trainer_for(tmp_path, model := TimeFirst(loss), 8, 2, collate_fn=time_first).train()
    torch.testing.assert_close(model.state_dict(), plain_update(Tagger(None), loss)[0])


@pytest.mark.long
@pytest.mark.parametrize("how", ["by the config", "by the user"])
def test_compiled_code_is_weighed_alike(tmp_path, how):
    torch.compiler.reset()
    model, options = Tagger(LOSSES["class weights"]), {"backend": "aot_eager", "fullgraph": True}
    cfg = {"train.compile": options if how == "by the config" else False}
    given = model if how == "by the config" else torch.compile(model, **options)
    loss = trainer_for(tmp_path, given, 4, 3, cfg=cfg).train().metrics["val_loss"]
    expected = plain_update(Tagger(None), LOSSES["class weights"])
    torch.testing.assert_close((model.state_dict(), loss), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.long
def test_a_compiled_function_that_hides_the_count_is_scored_right_and_not_accumulated(tmp_path):
    def hidden():
        torch.compiler.reset()
        compiled = torch.compile(lambda logits, y: cross_entropy(logits, y), backend="aot_eager")
        return Tagger(lambda logits, y: compiled(logits, y))

    expected = Tagger(cross_entropy)(*default_collate(padded_rows())).item()
    assert trainer_for(tmp_path, hidden(), 4).evaluate()["val_loss"] == pytest.approx(expected)
    with pytest.raises(ConfigError, match="Return that count as loss_weight"):
        trainer_for(tmp_path, hidden(), 4, 3).train()


def test_torch_is_left_as_it_was_and_other_threads_are_not_counted(tmp_path):
    class Elsewhere(Hook):
        def after_micro_batch(self, trainer):
            thread = threading.Thread(target=cross_entropy, args=(torch.ones(2, 3), torch.ones(2).long()))
            thread.start(), thread.join()

        after_val_iter = after_micro_batch

    found = torch._C._nn.cross_entropy_loss
    actual = update_by_trainer(tmp_path, "padded", batch=4, window=3, hooks=[Elsewhere()])
    torch.testing.assert_close(actual, plain_update(Tagger(None), cross_entropy), atol=1e-5, rtol=1e-5)
    assert torch._C._nn.cross_entropy_loss is found


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    "finish",
    [
        LOSSES["class weights"],
        LOSSES["smoothed and scaled"],
        lambda logits, y: cross_entropy(logits, y) + logits.square().mean(),
        by_hand_over_tokens,
        lambda logits, y: [cross_entropy(-logits, y), cross_entropy(logits, y) + logits.square().mean()][1],
        lambda logits, y: {
            "loss": by_hand_over_tokens(logits, y) + cross_entropy(logits.repeat(1, 1, 2), y.repeat(1, 2)),
            "loss_weight": (y != -100).sum(),
        },
    ],
)
def test_perplexity_is_of_the_plain_likelihood(tmp_path, finish, batch):
    trainer = trainer_for(tmp_path, Tagger(finish), batch, cfg={"evaluation.metrics": ["perplexity"]})
    expected = math.exp(Tagger(cross_entropy)(*default_collate(padded_rows())).item())
    assert trainer.evaluate()["perplexity"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("split", ["accumulated", "a global batch"])
def test_log_vars_are_means_over_samples(tmp_path, split):
    def finish(logits, y):
        whole = (y != -100).all(1).float()
        return {"loss": cross_entropy(logits, y), "loss_weight": whole.sum() + 1, "log_vars": {"whole": whole}}

    interval = {"train.logging": {"log_strategy": "by_epoch"}}
    result = trainer_for(tmp_path, Tagger(finish), cfg=interval, **SPLITS[split]).train()
    assert rows(tmp_path)[0]["whole"] == result.metrics["val_whole"] == pytest.approx(2 / 9)


class Padding(DistributedSampler):
    """Any subclass may pad in its own way."""


def scored_by_padding_sampler(batched):
    data = padded_rows()
    sampler = Padding(data, shuffle=True)
    batches = {"batch_sampler": torch.utils.data.BatchSampler(sampler, 2, False)} if batched else {"sampler": sampler}
    loader = torch.utils.data.DataLoader(data, **batches)
    return EpochBasedTrainer(Tagger(cross_entropy), eval_dataset=loader, device="cpu").evaluate()["val_loss"]


@pytest.mark.parametrize("batched", [False, True])
def test_the_repeats_with_which_a_sampler_pads_the_ranks_are_not_scored(ranks, batched):
    expected = Tagger(cross_entropy)(*default_collate(padded_rows())).item()
    assert ranks(2, scored_by_padding_sampler, batched) == pytest.approx([expected] * 2)


def without_labels(folder, settings, scored=0, count=9):
    data = padded_rows([0] * (count - scored) + [3] * scored)
    cfg = {"train.max_epochs": 2, "train.optimizer.lr": 0.1}
    kind = lambda *model, **options: EpochBasedTrainer(*model, **options | {"train_dataset": data})  # noqa: E731
    return trainer_for(folder, Tagger(cross_entropy), kind=kind, cfg=cfg, **settings).train().stop_reason


@pytest.mark.parametrize("settings", [{"batch": 2}, *SPLITS.values()], ids=str)
def test_data_without_any_scored_label_is_refused_and_one_label_is_enough(settings):
    with pytest.raises(ConfigError, match="has had a label that counts"):
        without_labels("none", settings)
    assert without_labels("one", settings, scored=1) == "max_epochs"


def test_short_first_epochs_without_labels_are_no_reason_to_refuse():
    data = {"train_dataset": padded_rows([0, 0, 3, 3])}
    kind = lambda *model, **options: EpochBasedTrainer(*model, **options | data)  # noqa: E731
    cfg = {"train.max_epochs": 4, "train.train_iters_per_epoch": 1}
    assert trainer_for("run", Tagger(cross_entropy), 1, kind=kind, cfg=cfg).train().stop_reason == "max_epochs"


@pytest.mark.parametrize("weights", [[1, 5, 10], [1.0, 5.0, 10.0]])
def test_a_list_in_the_config_is_a_losss_class_weights(weights):
    model = Tagger(None).layer
    trainer_for("run", model, 4, 3, cfg={"loss": {"type": "CrossEntropyLoss", "weight": weights}}).train()
    expected = plain_update(Tagger(None), LOSSES["class weights"])[0]
    torch.testing.assert_close(model.weight.detach(), expected["layer.weight"])


def test_a_long_epoch_without_labels_is_refused_early():
    with pytest.raises(ConfigError, match="None of the first 100 updates has had"):
        without_labels("run", {"batch": 1}, count=500)


def test_a_label_on_one_rank_is_enough_for_all(ranks):
    assert ranks(2, without_labels, "one", {"batch": 1}, 1, 8) == ["max_epochs"] * 2
    assert all("label that counts" in each for each in ranks.errors(2, without_labels, "none", {"batch": 1}))
