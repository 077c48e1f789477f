"""The jobs behind `data/format2`, one for each reason to write that format. Never write the folders again.

They were made by `python format2_job.py FOLDER KIND`, for zero under `torchrun --nproc-per-node 2`.
Each run stops after iteration 7, and `expected.pth` has the weights of the unbroken run after iteration 12.
"""

import contextlib
import os
import sys

import torch
from format1_job import DATA, Tally, new_model
from torch import nn

from engine import EpochBasedTrainer, set_seed

RANKS = int(os.environ.get("WORLD_SIZE", 1))


class Momentum:
    def __init__(self, parameter):
        self.value = torch.zeros_like(parameter).t().contiguous().t()  # With strides of its own.


class WithHelpers(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", Momentum(parameter))
            parameter.sub_(momentum.value.mul_(0.9).add_(parameter.grad), alpha=self.param_groups[0]["lr"])


class OwnLayout(torch.optim.Adam):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Remembering(nn.Module):
    """One buffer is not in the state dict, and the other grows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.register_buffer("peaks", torch.zeros(0))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        self.peaks = torch.cat([self.peaks, x.max().view(1)])
        return x - self.mean + self.peaks.sum() / 10


class Flaky(list):
    """With `fails`, the eighth batch can't be read."""

    def __init__(self, fails):
        super().__init__(DATA)
        self.left = 7 * 8 if fails else -1

    def __getitem__(self, index):
        if self.left == 0:
            raise OSError("The disk is gone.")
        self.left -= 1
        x, label = super().__getitem__(index)
        return x + torch.randn(4) / 10, label


def new_trainer(folder, kind, hook, fails=False):
    """Without dropout, one process at batch 8 goes on as two ranks at batch 4 would."""
    model = new_model(0 if kind == "zero" else 0.3)
    if kind == "buffers":
        model.insert(0, Remembering())
    if kind == "zero" and RANKS > 1:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        optimizer = {"helpers": WithHelpers, "layout": OwnLayout}.get(kind, torch.optim.Adam)(model.parameters())
    optimizer.param_groups[0]["lr"] = 0.05
    train = {
        "work_dir": str(folder),
        "resume": True,
        "max_iters": 12,
        "dataloader": {"batch_size_per_gpu": 8 // RANKS},
        "checkpoint": {"period": False},
    }
    return EpochBasedTrainer(
        model,
        cfg={"loss": "CrossEntropyLoss", "train": train},
        train_dataset=Flaky(fails) if kind == "fetch" else DATA,
        optimizers=(optimizer, None),
        callbacks=[hook],
        device="cpu",
    )


def main(folder, kind):
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
    set_seed(0)
    with contextlib.suppress(SystemExit, OSError):  # On several ranks a signal acts one iteration later.
        new_trainer(folder, kind, Tally({"fetch": None, "zero": 6}.get(kind, 7)), fails=True).train()
    (unbroken := new_trainer(f"{folder}-unbroken", kind, Tally())).train()
    if os.environ.get("RANK", "0") == "0":
        torch.save(unbroken.unwrap_module(unbroken.model).state_dict(), f"{folder}/expected.pth")


if __name__ == "__main__":
    import format2_job  # A checkpoint names the module of a helper object.

    format2_job.main(*sys.argv[1:])
