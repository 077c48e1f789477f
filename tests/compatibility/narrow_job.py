"""The jobs behind tests/data/narrow, which hold bf16 weights, moments and averages.

The engine of commit c69e46c trained those as they were. Run this file with that one, in an empty folder, to write them.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from engine import EpochBasedTrainer

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.head(self.body(x.to(self.body.weight.dtype))).float().square().mean()}


class Momentum(torch.optim.Optimizer):
    """Not one of torch's. Its step fails unless its state has the type of the gradients."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                moment = self.state[parameter].setdefault("exp_avg", torch.zeros_like(parameter))
                parameter.sub_(moment.lerp_(parameter.grad, 0.1), alpha=0.1)


def trainer_for(name, dtype, *hooks, epochs=1, is_frozen=False, **train):
    """The job `name`, on a model whose first values are those of bf16, in `dtype`."""
    torch.manual_seed(0)
    model = Net().bfloat16().to(dtype)
    if name == "trainable_only":  # A base of mixed types.
        model.body.scale = nn.Parameter(torch.ones(1))
    model.body.requires_grad_(name != "trainable_only" and not is_frozen)
    settings = {
        "work_dir": name,
        "max_epochs": epochs,
        "hooks": [{"type": "EMAHook", "decay": 0.5}],
        "dataloader": {"batch_size_per_gpu": 4},
        "checkpoint": {"period": {"trainable_only": name == "trainable_only"}},
    }
    optimizer = (
        Momentum(model.parameters()) if name == "other_optimizer" else torch.optim.AdamW(model.parameters(), 0.1)
    )
    data = TensorDataset(X)
    arguments = {"train_dataset": data, "eval_dataset": data, "callbacks": hooks, "device": "cpu"}
    return EpochBasedTrainer(model, cfg={"train": settings | train}, optimizers=(optimizer, None), **arguments)


JOBS = ("adamw", "other_optimizer", "trainable_only")

if __name__ == "__main__":
    for job in JOBS:
        trainer_for(job, torch.bfloat16).train()
