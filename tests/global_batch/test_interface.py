"""What hooks see under a global batch, what is refused, and what the log names."""

from collections import Counter

import jobs
import pytest
import torch
from global_jobs import Count, Decoder, assert_same_run, life, make
from jobs import Points, Probe, manifest, rows, saved
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from engine import CheckpointError, ConfigError, EpochBasedTrainer, Hook, Priority


class Stages(Hook):
    PRIORITY = Priority.HIGH

    def __init__(self):
        self.calls, self.losses, self.means = [], [], []

    def before_train_iter(self, trainer):
        self.calls.append("(")

    def before_micro_batch(self, trainer):
        self.calls.append(len(trainer.data_batch[0]))

    def after_micro_batch(self, trainer):
        self.losses.append(trainer.train_outputs["loss"].item())

    def after_optimizer_step(self, trainer):
        self.calls.append("step")

    def after_train_iter(self, trainer):
        self.calls.append(")")
        self.means.append(trainer.train_outputs["loss"].item())


def test_an_iteration_is_one_global_batch_and_its_outputs_are_means():
    (trainer := make("run", stages := Stages(), options={"train.max_epochs": 1})).train()
    assert stages.calls == ["(", 3, 3, 3, 3, ")", "step"] * 4 + ["(", 3, 2, ")", "step"]
    assert (trainer.iter, trainer.updates, trainer.iters_per_epoch) == (5, 5, 5)
    assert stages.means[0] == pytest.approx(sum(stages.losses[:4]) / 4)
    assert stages.means[-1] == pytest.approx((3 * stages.losses[-2] + 2 * stages.losses[-1]) / 5)


def test_the_micro_batch_stages_come_without_a_global_batch_too():
    jobs.make("run", stages := Stages(), max_iters=2).train()
    assert stages.calls == ["(", 4, ")", "step"] * 2
    assert stages.losses == stages.means


class Penalty(Hook):
    PRIORITY = Priority.HIGH

    def __init__(self, stage="after_micro_batch"):
        setattr(self, stage, self.add)

    def add(self, trainer):
        trainer.train_outputs["loss"] = trainer.train_outputs["loss"] + trainer.model.unused.sum()


@pytest.mark.parametrize("size", [12, None])
def test_what_a_hook_adds_to_a_micro_batchs_loss_is_trained(size):
    options = {"train.optimizer": {"type": "SGD", "lr": 0.25}, "train.max_iters": 2}
    (trainer := make("run", Penalty(), options={**options, "train.dataloader.global_batch_size": size})).train()
    assert trainer.model.unused.tolist() == [0.5] * 3


def test_a_change_to_the_mean_loss_is_an_error():
    with pytest.raises(ConfigError, match=r"changed 'loss' in after_train_iter.*after_micro_batch"):
        make("run", Penalty("after_train_iter")).train()


@pytest.mark.parametrize("stage", ["before_train_iter", "after_train_iter", "before_optimizer_step"])
def test_data_batch_in_an_iterations_stage_names_the_other_stages(stage):
    setattr(hook := Hook(), stage, lambda trainer: trainer.data_batch)
    with pytest.raises(ConfigError, match="before_micro_batch or after_micro_batch"):
        (trainer := make("run", hook)).train()
    assert trainer.data_batch is None


def test_so_does_setting_it_or_asking_for_logits():
    (hook := Hook()).before_train_iter = lambda trainer: setattr(trainer, "data_batch", [])
    with pytest.raises(ConfigError, match="before_micro_batch or after_micro_batch"):
        make("set", hook).train()
    (hook := Hook()).after_train_iter = lambda trainer: trainer.train_outputs["logits"]
    with pytest.raises(KeyError, match="Use after_micro_batch"):
        make("logits", hook).train()


class Twice(EpochBasedTrainer):
    def train_step(self, model, inputs):
        for _ in range(2):
            self.update(model(*inputs)["loss"])


def test_two_updates_of_one_optimizer_in_a_micro_batch_are_refused():
    with pytest.raises(ConfigError, match="update was called twice"):
        make("run", kind=Twice).train()


def with_layer(layer):
    (model := Decoder()).extra = layer
    return {"model": model}


SPLIT = {"type": "torch.utils.data.DistributedSampler", "num_replicas": 1, "rank": 0}


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"train.dataloader.global_batch_size": 10}, {}, "10 is no multiple of a micro-batch.*Make it 9 or 12"),
        ({"train.dataloader.global_batch_size": 0}, {}, "global_batch_size: expected greater than or equal to 1"),
        ({"evaluation.dataloader.global_batch_size": 6}, {}, "unknown key 'global_batch_size'"),
        ({"train.optimizer.options.cumulative_iters": 2}, {}, "nothing to accumulate"),
        ({"train.hooks": [{"type": "GradientAccumulationHook", "scheduling": {2: 2}}]}, {}, "nothing to accumulate"),
        ({"train.dataloader.sampler": SPLIT}, {}, "DistributedSampler gives each rank its own share"),
        ({"train.optimizer.options.grad_clip": {"max_norm": 1, "norm_type": 3}}, {}, "Use 1, 2 or inf"),
        ({}, with_layer(nn.SyncBatchNorm(3)), "extra is a SyncBatchNorm"),
        ({}, with_layer(nn.LazyLinear(3)), "extra.weight.*Call the model once"),
        ({"train.dataloader.batch_size_per_gpu": None}, {"train_dataset": iter([])}, "Set batch_size_per_gpu"),
        ({"train.dataloader.drop_last": True}, {"train_dataset": Points(11)}, "11 samples for a batch of 12"),
    ],
)
def test_what_cant_work_is_refused_before_the_folder_is_made(tmp_path, options, arguments, message):
    with pytest.raises(ConfigError, match=message):
        make("run", options=options, **arguments).train()
    assert not (tmp_path / "run").exists()


class OwnShare(IterableDataset):
    def __iter__(self):
        return (Points()[index] for index in range(torch.distributed.get_rank(), 40, 2))


class Skipping(Decoder):
    """Runs one of two layers, by its batch."""

    def forward(self, x, y):
        hidden = self.stem(x)
        logits = self.head(self.layers[int(x[0, 0] > 0)](hidden, hidden, False))
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


class Peek(Hook):
    def before_micro_batch(self, trainer):
        trainer.model(*trainer.data_batch)


def wrapped(folder):
    make(folder, model=nn.parallel.DistributedDataParallel(Decoder()), device="cpu").train()


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train.dataloader.global_batch_size": 3}, "too few for 2 ranks"),
        ({"dataset.train": {"type": f"{__name__}.OwnShare"}}, "OwnShare gives each rank its own share"),
        ({"model.type": f"{__name__}.Skipping", "train.parallel.type": "fsdp"}, "have not all run the same layers"),
        ({"train.hooks": [f"{__name__}.Peek"], "train.parallel.type": "fsdp"}, "calls the model in before_micro_batch"),
    ],
)
def test_every_rank_refuses(ranks, options, message):
    assert [message in error for error in ranks.errors(2, life, "run", options)] == [True, True]


def test_a_model_in_its_own_ddp_wrapper_is_refused(ranks):
    assert all("Pass the plain model" in error for error in ranks.errors(2, wrapped, "run"))


@pytest.mark.long
def test_under_ddp_micro_batches_may_run_different_layers(ranks):
    for count in (1, 3):
        ranks(count, life, f"on_{count}", {"model.type": f"{__name__}.Skipping", "train.max_iters": 6})
    assert_same_run("on_3", "on_1")


class Initialising(Decoder):
    def forward(self, x, y):
        self.stem.bias.detach().copy_(x.mean())
        return super().forward(x, y)


class Capped(Decoder):
    def __init__(self):
        super().__init__()
        self.extra = nn.Embedding(2, 2, max_norm=1)


@pytest.mark.parametrize(
    ("model", "message"), [("Capped", "extra has a max_norm"), ("Initialising", "micro-batch has changed stem.bias")]
)
def test_a_forward_pass_that_changes_weights_is_refused_on_several_ranks(ranks, model, message):
    options = {"model.type": f"{__name__}.{model}", "train.max_iters": 1}
    assert [message in error for error in ranks.errors(2, life, "two", options)] == [True, True]
    assert make("one", options=options).train().stop_reason == "max_iters"


FSDP = {"train.parallel.type": "fsdp"}


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({**FSDP, "train.optimizer.fused": True}, {}, "a fused AdamW rounds by the shards"),
        ({**FSDP, "train.optimizer": "Adafactor"}, {}, "Adafactor may round by the shards"),
        (
            {**FSDP, "train.precision": "bf16-true"},
            with_layer(nn.Linear(2, 2, dtype=torch.bfloat16)),
            "steps of extra.weight, extra.bias round",
        ),
        ({"train.compile": {"backend": "eager", "disable": True, "dynamic": True}}, {}, "dynamic: false"),
    ],
)
def test_what_depends_on_the_ranks_is_named(caplog, options, arguments, message):
    make("run", options={**options, "train.max_iters": 1}, **arguments).train()
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith("The bits depend on the number of ranks")
    assert message in warning


class Tracker(Hook):
    total = 0.0

    def after_micro_batch(self, trainer):
        self.total += trainer.train_outputs["loss"].item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.long
def test_hook_state_that_differs_by_rank_is_named_once_and_kept_for_the_same_ranks(ranks, tmp_path):
    options = {"train.hooks": [f"{__name__}.Tracker"], "train.max_iters": 6}
    ranks(2, life, "unbroken", options)
    assert (tmp_path / "unbroken/train.log").read_text().count("hook Tracker differs between ranks") == 1
    for stop in (3, None):
        ranks(2, life, "run", options, stop)
    first, second = (torch.load(f"{run}/iter_6_trainer_state.pth")["ranks"][1]["hooks"] for run in ("run", "unbroken"))
    assert first == second != {}
    with pytest.raises(CheckpointError, match="Tracker differed between the checkpoint's 2 ranks"):
        life("run", options | {"train.max_iters": 7})


class Threads(Hook):
    def after_init(self, trainer):
        self.seen = {torch.get_num_threads()}

    def before_iter(self, trainer):
        self.seen.add(torch.get_num_threads())


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 1), ({"train.threads": 3}, 3), ({"train.dataloader.global_batch_size": None}, 2)],
)
def test_a_global_batch_has_one_thread_unless_the_config_says_otherwise(caplog, options, expected):
    torch.set_num_threads(2)
    try:
        make("run", threads := Threads(), options={**options, "train.max_iters": 1}, device="cpu").train()
        assert (threads.seen, torch.get_num_threads()) == ({expected}, 2)
    finally:
        torch.set_num_threads(1)
    assert ("a global batch uses 1" in caplog.text) == (expected == 1)


@pytest.mark.long_but_first
@pytest.mark.parametrize("data", [{"type": "jobs.Points"}, {"type": "jobs.Stream"}])
@pytest.mark.parametrize(("before", "after"), [(None, 12), (12, None), (12, 6), (6, 15)])
def test_a_resume_with_another_global_batch_sees_each_sample_once_and_says_so(caplog, data, before, after):
    counts = [Count(), Count()]
    for size, count, stop in zip((before, after), counts, (2, None), strict=True):
        options = {"dataset.train": {**data, "size": 53, "augment": False}, "train.max_epochs": 1}
        options["train.dataloader.global_batch_size"] = size
        make("run", count, Probe(stop, "stop"), options=options).train(resume=True)
    assert len(counts[0].samples) == 2 * (before or 3)
    assert Counter(counts[0].samples + counts[1].samples) == Counter(Points(53).x[:, 0].tolist())
    assert f"not exact: global batch size: {before or 'none'} -> {after or 'none'}" in caplog.text
    assert caplog.text.count("not exact") == 1


@pytest.mark.long
def test_a_resume_on_other_ranks_has_no_remark_and_the_checkpoint_no_rank(ranks, tmp_path):
    ranks(3, life, "run", {}, 3)
    assert len(torch.load("run/iter_3_trainer_state.pth")["ranks"]) == 1
    assert manifest("run/iter_3")["format"] == 3  # The length of the model's cache is plain state.
    ranks(2, life, "run", {}, 5)
    assert "WARNING" not in (tmp_path / "run/train.log").read_text()


class Vast:
    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return torch.tensor([index % 1000, index // 10**7, 0, 0]) / 1000, index % 3


def test_ten_billion_samples_are_shuffled_without_a_table():
    make("run", count := Count(), options={"train.max_iters": 2}, train_dataset=Vast()).train()
    assert len(set(count.samples)) > 20


def test_a_ready_loader_gives_the_micro_batches():
    loader = DataLoader(Points(20), batch_size=4, shuffle=True)
    make("run", stages := Stages(), options={"train.max_epochs": 1}, train_dataset=loader).train()
    assert stages.calls == ["(", 4, 4, 4, ")", "step", "(", 4, 4, ")", "step"]


class Spoil(Hook):
    def before_micro_batch(self, trainer):
        if trainer.iter == 2 and torch.rand(()) < 0.5:
            trainer.data_batch[0][0, 1:] = 1
            trainer.data_batch[1] = torch.full_like(trainer.data_batch[1], -100)

    def after_micro_batch(self, trainer):
        if trainer.iter == 3 and torch.rand(()) < 0.5:
            trainer.train_outputs["loss"] = trainer.train_outputs["loss"] * torch.inf


@pytest.mark.long
def test_all_ranks_skip_an_update_that_one_micro_batch_has_spoilt(ranks):
    options = {"train.hooks": [f"{__name__}.Spoil", {"type": "NonFiniteHook", "action": "skip"}], "train.max_iters": 6}
    for count in (1, 3):
        ranks(count, life, f"on_{count}", {**options, **FSDP})
    assert_same_run("on_3", "on_1")
    assert manifest("on_3/iter_6")["updates"] == 5  # A micro-batch without labels spoils nothing.


@pytest.mark.long
def test_a_rollback_on_other_ranks_ends_as_a_run_without_one(ranks):
    ranks(1, life, "alone", {"train.max_iters": 8})
    back = {"type": "jobs.GoBack", "at": 5, "target": "iter_2", "rank": 1}
    ranks(3, life, "run", {"train.max_iters": 8, "train.hooks": [back], **FSDP})
    assert_same_run("run", "alone")


@pytest.mark.long
def test_the_best_an_early_stop_and_a_plateau_decide_alike(ranks):
    options = {
        "train.max_epochs": 12,
        "train.optimizer.lr": 0.2,
        "train.lr_scheduler": {"type": "ReduceLROnPlateau", "patience": 0, "options": {"metric_key": "val_loss"}},
        "train.hooks": [{"type": "EarlyStopHook", "metric_key": "val_loss", "patience": 2}],
        "train.checkpoint": {"best": {"metric_key": "perplexity"}},
    }
    for count in (1, 4):
        ranks(count, life, f"on_{count}", options)
    assert_same_run("on_4", "on_1")
    assert saved("on_4") == saved("on_1")
    assert rows("on_1")[-1]["epoch"] < 12
    assert len({row["lr"] for row in rows("on_1") if "lr" in row}) > 1
