"""Whether a run that resumes inside an epoch ends with the weights of an unbroken one, in each trainer.

Each is seeded and saves as its own docs advise. The unbroken run saves in its second epoch and goes on. A second run,
built in the same way but with zeros for weights, resumes from that checkpoint. All have SGD at one constant rate.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from .setting import Row, Setting
from .workloads import BATCH, hugging_face_trainer, lightning_module, trainer_for

_SIZE, _EPOCHS, _SAVED_AT = 20 * BATCH, 3, 27


class _Points(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, is_augmented: bool) -> None:
        self._x = torch.randn(_SIZE, 16, generator=torch.Generator().manual_seed(0))
        self._is_augmented = is_augmented

    def __len__(self) -> int:
        return _SIZE

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x = self._x[index]
        return x + 0.1 * torch.randn(16) if self._is_augmented else x, x[:4].argmax()


# It takes the model, the data, the number of loader workers, the folder, and whether to resume.
_Train = Callable[[nn.Module, _Points, int, Path, bool], None]


def _ours(model: nn.Module, data: _Points, workers: int, folder: Path, resumes: bool) -> None:
    loader = {"batch_size_per_gpu": BATCH, "workers_per_gpu": workers}
    settings = {"dataloader": loader, "checkpoint": {"period": {"by_epoch": False, "interval": _SAVED_AT}}}
    own = folder / ("resumed" if resumes else "unbroken")
    trainer = trainer_for(model, data, own, torch.device("cpu"), max_epochs=_EPOCHS, **settings)
    trainer.train(str(folder / f"unbroken/iter_{_SAVED_AT}") if resumes else None, load_all_state=True)


def _lightning(model: nn.Module, data: _Points, workers: int, folder: Path, resumes: bool) -> None:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    module = lightning_module(model)
    lightning.seed_everything(0, workers=True)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=_SAVED_AT, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=_EPOCHS, accelerator="cpu", logger=False, callbacks=[saver])
    loader = StatefulDataLoader(data, BATCH, shuffle=True, num_workers=workers)
    trainer.fit(module, loader, ckpt_path=folder / f"step={_SAVED_AT}.ckpt" if resumes else None)


def _hugging_face(model: nn.Module, data: _Points, workers: int, folder: Path, resumes: bool) -> None:
    options = {"num_train_epochs": _EPOCHS, "save_steps": _SAVED_AT, "dataloader_num_workers": workers}
    trainer = hugging_face_trainer(model, data, folder, use_cpu=True, **options)
    trainer.train(str(folder / f"checkpoint-{_SAVED_AT}") if resumes else None)


def _weights(train: _Train, workers: int, folder: Path, *, resumes: bool) -> Tensor:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))
    for parameter in model.parameters() if resumes else ():  # So that a start from scratch can't pass for a resume.
        nn.init.zeros_(parameter)
    train(model, _Points(is_augmented=workers > 0), workers, folder, resumes)
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def measure(setting: Setting) -> Iterator[Row]:
    others: dict[str, _Train] = {"Lightning": _lightning, "Hugging Face Trainer": _hugging_face}
    trainers = {"engine": _ours} | (others if setting.others else {})
    jobs = {"shuffling and dropout": 0, "also augmentation in 2 workers": 2}
    for (job, workers), (name, train) in itertools.product(jobs.items(), trainers.items()):
        folder = setting.folder / f"{name} {workers}"
        unbroken = _weights(train, workers, folder, resumes=False)
        if not torch.equal(unbroken, _weights(train, workers, folder / "again", resumes=False)):
            raise RuntimeError(f"Two unbroken runs of {name} differ, so its resume can't be judged.")
        apart = float((unbroken - _weights(train, workers, folder, resumes=True)).abs().max())
        yield Row(f"A resume with {job}: {name}", None, f"off by {apart:.1e}" if apart else "the same bits")
