"""One small job for other trainers and for ours. Its model notes the samples that it has seen."""

import torch
from torch import nn
from torch.utils.data import Dataset

from engine import EpochBasedTrainer, Hook

POINTS = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))


class Pair(nn.Module):
    """An encoder and a decoder of equal shapes, and with `has_head` a layer of other shapes."""

    def __init__(self, is_reordered=False, has_head=False):
        super().__init__()
        for name in ("decoder", "encoder") if is_reordered else ("encoder", "decoder"):
            self.add_module(name, nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
        self.head = nn.Linear(4, 3) if has_head else None
        self.seen = []

    def forward(self, index):
        self.seen += index.tolist()
        outputs = self.decoder(self.encoder(POINTS[index]))
        outputs = outputs if self.head is None else self.head(outputs)
        return {"loss": (outputs[:, :3] - POINTS[index, 1:]).square().mean()}


class Rows(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"index": torch.tensor(index)}


def moments_of(model, optimizer):
    """Copies of Adam's two moments, by the names of their parameters in alphabetical order."""
    return {
        name: [optimizer.state[parameter][key].clone() for key in ("exp_avg", "exp_avg_sq")]
        for name, parameter in sorted(model.named_parameters())
        if parameter in optimizer.state
    }


class Watch(Hook):
    """Notes the moments that training goes on with."""

    moments = None

    def before_train_iter(self, trainer):
        if self.moments is None:
            self.moments = moments_of(trainer.model, trainer.optimizer)


def our_trainer(model, data, *hooks, batch, epochs, window=1, drop_last=False, passed=None, **train):
    """`passed` is an optimizer in place of the config's."""
    settings = {
        "work_dir": "run",
        "max_epochs": epochs,
        "dataloader": {"batch_size_per_gpu": batch, "shuffle": False, "drop_last": drop_last},
        "optimizer": {"options": {"cumulative_iters": window}} | ({} if passed else {"type": "AdamW", "lr": 0.01}),
        "checkpoint": {"period": False},
    }
    arguments = {"optimizers": (passed, None)} if passed else {}
    cfg = {"train": settings | train}
    return EpochBasedTrainer(model, cfg=cfg, train_dataset=data, callbacks=hooks, device="cpu", **arguments)


def hugging_face_run(model, data, folder, *, batch, window, epochs, optimizer=None, callbacks=None, **more):
    """Train with the Hugging Face Trainer, which saves after each update. The order of the samples is its own."""
    import transformers

    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=window,
        num_train_epochs=epochs,
        learning_rate=0.01,
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **more,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=callbacks
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
