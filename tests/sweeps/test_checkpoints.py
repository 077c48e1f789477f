"""Checkpoints that other trainers write here, with drawn batch sizes, windows and groups.

Ours goes on from each with other drawn ones. It must start with the same moments on the same parameters, and train the
samples that were left, or else refuse. With the same settings it must not refuse.

Some files hold no trace of their batch size, such as Lightning's from its first epoch. Their counts are read as this
run's, and the log says so. Those that then leave other samples are counted as `not recorded`, and only a file that
really lacks the size may be among them.
"""

import logging
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from foreign_jobs import Pair, Rows, Watch, hugging_face_run, moments_of, our_trainer
from jobs import assert_same
from torch.utils.data import DataLoader

from engine import CheckpointError

pytestmark = pytest.mark.long

EPOCHS = 4
# For each way to group: the group of a parameter by its name and value, each group's settings, and the same as rules.
GROUPS = {
    "one": (lambda name, value: 0, [{}], []),
    "decay": (lambda name, value: int(value.ndim < 2), [{}, {"weight_decay": 0}], [{"max_ndim": 1, "weight_decay": 0}]),
    "decoder": (
        lambda name, value: int("decoder" in name),
        [{}, {"lr": 0.001}],
        [{"match": "decoder.*", "lr_scale": 0.1}],
    ),
    "encoder": (
        lambda name, value: int("encoder" in name),
        [{}, {"lr": 0.003}],
        [{"match": "encoder.*", "lr_scale": 0.3}],
    ),
    "biases": (
        lambda name, value: int(not name.endswith("bias")),
        [{"weight_decay": 0}, {}],
        [{"match": "*.bias", "weight_decay": 0}],
    ),
}


@dataclass(frozen=True)
class Settings:
    batch: int
    window: int
    groups: str


@dataclass(frozen=True)
class Job:
    samples: int
    drop_last: bool
    has_head: bool
    is_frozen: bool  # The encoder's first weight is not trained.
    settings: Settings

    def model(self, is_reordered=False):
        model = Pair(is_reordered, self.has_head)
        model.encoder[0].weight.requires_grad_(not self.is_frozen)
        return model

    def optimizer(self, model):
        group_of, settings, _ = GROUPS[self.settings.groups]
        groups = [{"params": [], **each} for each in settings]
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                groups[group_of(name, parameter)]["params"].append(parameter)
        return torch.optim.AdamW(groups, lr=0.01)

    def loader(self):
        return DataLoader(Rows(self.samples), self.settings.batch, drop_last=self.drop_last)


@dataclass
class Saved:
    """A file, and what its trainer had when it wrote it. `may_lack_size`: its counters don't settle the batch size."""

    path: Path
    moments: dict
    seen: int
    may_lack_size: bool


def by_hugging_face(job, folder, dice):
    import transformers

    model, files = job.model(), []

    class Note(transformers.TrainerCallback):
        def on_save(self, args, state, control, optimizer, **_):
            moments = moments_of(model, optimizer)
            files.append(Saved(folder / f"checkpoint-{state.global_step}", moments, len(model.seen), False))

    # Its own optimizer has the groups of "decay".
    own = None if job.settings.groups == "decay" else job.optimizer(model)
    sizes = {"batch": job.settings.batch, "window": job.settings.window, "dataloader_drop_last": job.drop_last}
    hugging_face_run(model, Rows(job.samples), folder, epochs=EPOCHS - 1, optimizer=own, callbacks=[Note()], **sizes)
    return files


def by_lightning(job, folder, dice):
    import lightning

    files = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return job.optimizer(self.model)

    class Noting(lightning.Trainer):
        def save_checkpoint(self, path, *arguments, **options):
            super().save_checkpoint(path, *arguments, **options)
            model = self.lightning_module.model
            is_inside = self.fit_loop.epoch_loop.batch_progress.current.processed < self.num_training_batches
            may_lack_size = is_inside and (not self.current_epoch or has_several_sizes(job))
            files.append(Saved(path, moments_of(model, self.optimizers[0]), len(model.seen), may_lack_size))

    when = dice.choice([{"every_n_train_steps": 1}, {"every_n_train_steps": 1}, {"every_n_epochs": 1}])
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1, **when)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = Noting(max_epochs=EPOCHS - 1, accumulate_grad_batches=job.settings.window, callbacks=[saver], **quiet)
    trainer.fit(Module(), job.loader())
    return files


def has_several_sizes(job):
    """Whether another batch size gives an epoch of as many batches."""
    sizes = range(1, job.samples + 1)
    return sum(len(job.loader()) in (job.samples // size, -(-job.samples // size)) for size in sizes) > 1


def by_a_plain_loop(job, folder, dice):
    """It saves its batches or its updates after each update, or its epoch, from 0 or from 1, after each epoch."""
    model, loader, files = job.model(), job.loader(), []
    optimizer = job.optimizer(model)
    counter = dice.choice(["iteration", "global_step", "epoch", "epoch and global_step"])
    first_epoch = dice.choice([0, 1])
    batches = updates = 0
    folder.mkdir()

    def save(**counts):
        path = folder / f"{len(files)}.pt"
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **counts}, path)
        files.append(Saved(path, moments_of(model, optimizer), len(model.seen), True))

    for epoch in range(first_epoch, first_epoch + EPOCHS - 1):
        for index, batch in enumerate(loader, 1):
            model(**batch)["loss"].backward()
            batches += 1
            if index % job.settings.window == 0 or index == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                updates += 1
                if "epoch" not in counter:
                    save(**{counter: batches if counter == "iteration" else updates})
        if "epoch" in counter:
            save(epoch=epoch, **({"global_step": updates} if "step" in counter else {}))
    return files


WRITERS = {"Hugging Face": by_hugging_face, "Lightning": by_lightning, "a plain loop": by_a_plain_loop}


def draw_settings(dice):
    return Settings(dice.choice([1, 2, 3, 4, 6]), dice.choice([1, 1, 2, 3]), dice.choice(list(GROUPS)))


def samples_left(job, saved, batch):
    """The indices that a run at `batch` has yet to train."""

    def whole_batches(indices, size):
        return list(indices[: len(indices) // size * size] if job.drop_last else indices)

    epochs, inside = divmod(saved.seen, len(whole_batches(range(job.samples), job.settings.batch)))
    passes = [range(inside, job.samples), *[range(job.samples)] * (EPOCHS - epochs - 1)]
    return [index for indices in passes for index in whole_batches(indices, batch)]


def go_on(job, saved, ours, is_reordered, work_dir, caplog):
    """The outcome of going on from one file. A silent difference raises."""
    model, watch = job.model(is_reordered), Watch()
    sizes = {"batch": ours.batch, "window": ours.window, "drop_last": job.drop_last, "epochs": EPOCHS}
    trainer = our_trainer(
        model, Rows(job.samples), watch, work_dir=work_dir, param_groups=GROUPS[ours.groups][2], **sizes
    )
    caplog.clear()
    try:
        trainer.train(saved.path)
    except CheckpointError as error:
        is_about_groups = "optimizer" in str(error)
        sizes = [(each.batch, each.window) for each in (ours, job.settings)]
        assert ours.groups != job.settings.groups if is_about_groups else sizes[0] != sizes[1], error
        return "refused for its groups" if is_about_groups else "refused for its batches"
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    if watch.moments is not None:
        assert_same(watch.moments, saved.moments)
    if model.seen == samples_left(job, saved, ours.batch):
        return "held"
    assert saved.may_lack_size and "its batch size, which is taken to be this run's" in caplog.text
    assert (ours.batch, ours.window) != (job.settings.batch, job.settings.window)
    return "not recorded"


@pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::FutureWarning", "ignore:.*does not have many workers"
)
@pytest.mark.parametrize("writer", WRITERS)
def test_the_same_moments_on_the_same_parameters_and_the_same_samples_left(writer, request, tmp_path, caplog):
    outcomes, faults = Counter(), []
    for seed in range(60 if request.config.getoption("--whole-sweeps") else 4):
        dice = random.Random(f"{writer} {seed}")
        job = Job(dice.randint(12, 30), *(dice.random() < 0.3 for _ in range(3)), draw_settings(dice))
        torch.manual_seed(seed)
        try:
            files = WRITERS[writer](job, tmp_path / f"theirs{seed}", dice)
        except ImportError as error:
            outcomes[f"could not be built ({error})"] += 1
            continue
        for attempt in range(5):
            saved = dice.choice(files)
            ours = draw_settings(dice) if attempt else job.settings
            # Hugging Face's file does not have the order of the layers.
            is_reordered = writer != "Hugging Face" and dice.random() < 0.3
            try:
                outcomes[go_on(job, saved, ours, is_reordered, f"ours{seed}-{attempt}", caplog)] += 1
            except AssertionError as error:
                faults.append(f"{job}, {Path(saved.path).name}, {ours}: {error}")
    print(f"{writer}: {', '.join(f'{count} {what}' for what, count in outcomes.most_common())}; {len(faults)} silent")
    assert not faults, "\n".join(faults)
    assert outcomes["held"]
