"""Eight LightningModules in the manner of Lightning's own examples, and the two trainers for them."""

import collections
import logging
import warnings

import lightning
import torch
import torchmetrics
from jobs import DEVICE, Probe
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, random_split

from engine import LightningTrainer, set_seed

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
EPOCHS = 3


def points(size, seed=0):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


class Base(lightning.LightningModule):
    """27 samples are seven batches, of which the last is short. With `is_random` it shuffles, and has dropout."""

    def __init__(self, is_random=False, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.2 * is_random), nn.Linear(8, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = cross_entropy(self(x), y)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", cross_entropy(self(x), y), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(points(27), 4, shuffle=self.hparams.is_random)

    def val_dataloader(self):
        return DataLoader(points(18, seed=1), 4)


class Classifier(Base):
    def __init__(self, is_random=False):
        super().__init__(is_random)
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.val_auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        kinds = (torchmetrics.Precision, torchmetrics.Recall)
        scores = [kind("multiclass", num_classes=3, average="macro") for kind in kinds]
        self.val_scores = torchmetrics.MetricCollection(scores, prefix="val_")
        self.pearson = torchmetrics.PearsonCorrCoef()

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.train_acc(logits, y)
        self.log("train_acc", self.train_acc, on_step=True, on_epoch=True)
        self.log("seen", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": cross_entropy(logits, y), "logits": logits}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.val_scores.update(logits, y)
        self.val_auroc.update(logits, y)
        self.pearson.update(logits[:, 0], x[:, 0])
        self.log_dict(self.val_scores)
        self.log("val_auroc", self.val_auroc)
        self.log("largest", logits.max(), reduce_fx=torch.max)

    def on_validation_epoch_end(self):
        self.log("val_pearson", self.pearson.compute())
        self.pearson.reset()


class AutoEncoder(Base):
    """It has a schedule by epochs, and a running mean that only a checkpoint's plain state holds."""

    def __init__(self, is_random=False):
        super().__init__(is_random)
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 6))
        self.weight = 0.0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.weight = 0.9 * self.weight + 0.1 * float(outputs["loss"]) + 1e-3 * self.global_step

    def training_step(self, batch):
        code = self(batch[0])
        losses = {"reconstruction": mse_loss(self.decoder(code), batch[0]), "size": code.square().mean()}
        self.log_dict(losses, on_step=False, on_epoch=True)
        return losses["reconstruction"] + self.weight * losses["size"]

    def validation_step(self, batch):
        self.log("val_loss", mse_loss(self.decoder(self(batch[0])), batch[0]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Gan(Base):
    """The generator's backward pass leaves gradients in the critic, which only the next batch clears."""

    def __init__(self, is_random=False):
        super().__init__(is_random)
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(), nn.Linear(8, 6))

    def score(self, x, target):
        logits = self(x).sum(1)
        return binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))

    def training_step(self, batch, batch_idx):
        real, _ = batch
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn_like(real) if self.hparams.is_random else real.flip(1).sin())

        self.toggle_optimizer(for_critic)
        critic_loss = (self.score(real, 1) + self.score(fake.detach(), 0)) / 2
        for_critic.zero_grad()
        self.manual_backward(critic_loss)
        self.clip_gradients(for_critic, gradient_clip_val=0.3, gradient_clip_algorithm="norm")
        for_critic.step()
        self.untoggle_optimizer(for_critic)

        generator_loss = self.score(fake, 1)
        for_generator.zero_grad()
        self.manual_backward(generator_loss)
        for_generator.step()
        self.lr_schedulers().step()
        self.log_dict({"g_loss": generator_loss, "d_loss": critic_loss}, on_epoch=True)
        self.log("step", float(self.global_step), on_step=False, on_epoch=True, reduce_fx="max")

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.score(batch[0], 1))

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters(), 0.02, (0.5, 0.999)) for each in (self.generator, self.net)]
        return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.97)]


class SimultaneousGan(Gan):
    """Both losses come before the first step, as a global batch needs it. It collects outputs in lists."""

    def __init__(self, is_random=False):
        super().__init__(is_random)
        self.losses, self.scores = [], collections.defaultdict(list)

    def training_step(self, batch, batch_idx):
        real, _ = batch
        fake = self.generator(torch.randn_like(real) if self.hparams.is_random else real.flip(1).sin())
        losses = self.score(fake, 1), (self.score(real, 1) + self.score(fake.detach(), 0)) / 2
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            assert isinstance(optimizer, torch.optim.Adam)
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, gradient_clip_val=0.3)
            optimizer.step()
        self.lr_schedulers().step()
        self.losses.append(losses[0] * len(real))
        self.log("step", float(self.global_step))
        self.log("samples", float(len(real)), reduce_fx="sum")

    def on_train_epoch_end(self):
        self.log("g_total", torch.stack(self.losses).sum())
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        self.scores["real"].append(self.all_gather(self(batch[0])))

    def on_validation_epoch_end(self):
        scores = self.all_gather(torch.cat(self.scores["real"]))
        self.log_dict({"val_mean": scores.mean(), "val_first": scores[:8].sum()}, sync_dist=True, reduce_fx="sum")
        self.scores.clear()


class Plateau(Base):
    """The same optimizer has a warm-up by steps."""

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.6)
        warmup = lr_scheduler.LinearLR(optimizer, 0.2, total_iters=12)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}, {"scheduler": warmup, "interval": "step"}]


class Accumulating(Base):
    """The epoch's last window has one batch of three."""

    window = 3

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, gradient_clip_val=0.5 if self.current_epoch else 0.2)


class SeveralLoaders(Base):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        self.log("val_loss", cross_entropy(self(x), y))
        right = (self(x).argmax(1) == y).float().mean()
        self.log(["clean", "noisy"][dataloader_idx], right, add_dataloader_idx=False)

    def val_dataloader(self):
        return [DataLoader(points(18, seed=1), 4), DataLoader(points(7, seed=2), 3)]


class FineTune(lightning.LightningModule):
    def __init__(self, is_random=False):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        self.is_random = is_random
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        dropout = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.1 * is_random)
        self.model = BertForSequenceClassification(BertConfig(vocab_size=20, **sizes, **dropout))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, batch_idx):
        return self(**batch)[0]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss, logits = self(**batch)[:2]
        self.log_dict({"val_loss": loss, "val_acc": self.accuracy(logits, batch["labels"])})

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        named = list(self.model.named_parameters())
        groups = [
            {"params": [each for name, each in named if "bias" not in name], "weight_decay": 0.01},
            {"params": [each for name, each in named if "bias" in name], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4)
        scheduler = get_linear_schedule_with_warmup(optimizer, 3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 1}]

    def texts(self, size, seed):
        tokens = torch.randint(1, 20, (size, 5), generator=torch.Generator().manual_seed(seed))
        return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]

    def train_dataloader(self):
        return DataLoader(self.texts(27, 0), 4, shuffle=self.is_random)

    def val_dataloader(self):
        return DataLoader(self.texts(18, 1), 4)


class Data(lightning.LightningDataModule):
    def __init__(self, is_random=False):
        super().__init__()
        self.is_random = is_random
        self.batches = 0

    def prepare_data(self):
        torch.save(points(45).tensors, "points.pt")

    def setup(self, stage):
        generator = torch.default_generator if self.is_random else torch.Generator().manual_seed(0)
        self.train, self.val = random_split(TensorDataset(*torch.load("points.pt")), [27, 18], generator)
        self.features = 6

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 1), batch[1]

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=self.is_random)

    def val_dataloader(self):
        return DataLoader(self.val, 4)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]


class BuiltInSetup(Base):
    """Its first layer is made when the data is known, and its rate follows the data module's state."""

    def setup(self, stage):
        if not hasattr(self, "first"):
            self.first = nn.Linear(self.trainer.datamodule.features, 6)
            nn.init.eye_(self.first.weight), nn.init.zeros_(self.first.bias)

    def forward(self, x):
        return self.net(self.first(x))

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.datamodule.batches += 1
        self.optimizers().param_groups[0]["lr"] = 0.1 / self.trainer.datamodule.batches


MODULES = [Classifier, AutoEncoder, Gan, Plateau, Accumulating, SeveralLoaders, FineTune, BuiltInSetup]


def built(kind, is_random=False):
    """The module, and its data module or None."""
    set_seed(0)
    return kind(is_random), Data(is_random) if kind is BuiltInSetup else None


class Values(lightning.pytorch.loggers.Logger):
    """Keeps what Lightning logs."""

    name, version = "values", 0

    def __init__(self):
        super().__init__()
        self.by_name = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.by_name.setdefault(name, []).append(value)

    def log_hyperparams(self, params):
        pass


def theirs(module=None, **options):
    settings = {"max_epochs": EPOCHS, "accelerator": "cpu", "logger": Values(), "log_every_n_steps": 1}
    settings |= {"num_sanity_val_steps": 0, "accumulate_grad_batches": getattr(module, "window", 1)}
    settings |= dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(**settings | options)


def fit_by_lightning(module, data=None, checkpoint=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = theirs(module, **options)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    return trainer


def ours(work_dir, module, data=None, *hooks, options=None, **arguments):
    train = {"max_epochs": EPOCHS, "logging": {"interval": 1}, "parallel": {"timeout": 60}}
    if "train.dataloader.global_batch_size" not in (options or {}):
        train["optimizer"] = {"options": {"cumulative_iters": getattr(module, "window", 1)}}
    arguments = {"cfg_options": options, "callbacks": hooks, "work_dir": work_dir, "device": DEVICE, **arguments}
    return LightningTrainer(module, data, cfg={"train": train}, **arguments)


def life(work_dir, kind, options=None, stop_at=None, is_random=True):
    """Goes on with the run in `work_dir`, and gets SIGTERM after `stop_at` iterations. Returns where it began."""
    probe = Probe(stop_at, "SIGTERM")
    try:
        ours(work_dir, *built(kind, is_random), probe, options=options).train(resume=True)
    except SystemExit:
        assert stop_at is not None
    return probe.started_at
