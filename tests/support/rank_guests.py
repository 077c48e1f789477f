"""Other people's optimizers, models, metrics and hooks on two ranks, and on their GPUs if TEST_DEVICE says so."""

import os

import pytest
import rank_jobs
import torch
from jobs import Net, Points, Probe, make
from rank_jobs import gathered
from scenarios import play
from torch import nn

from engine import EngineError, Hook, set_seed
from engine.trees import map_tensors

RANK = int(os.environ.get("RANK", 0))
AUROC = {"type": "torchmetrics.classification.MulticlassAUROC", "num_classes": 3}


def weights(trainer):
    return map_tensors(torch.Tensor.cpu, gathered(dict(trainer.unwrap_module(trainer.model).state_dict())))


def stopped_and_unbroken(here, build, at=7):
    (unbroken := build(here / "a")).train()
    with pytest.raises(SystemExit):
        build(here / "b", Probe(at, "SIGTERM")).train()
    (resumed := build(here / "b", probe := Probe())).train(resume=True)
    assert probe.started_at >= at
    return weights(resumed), weights(unbroken)


def noisy(here, parallel):
    return stopped_and_unbroken(here, lambda folder, *hooks: rank_jobs.noisy(folder, parallel, 2, *hooks))


def feature(here, parallel, name):
    return stopped_and_unbroken(here, lambda folder, *hooks: rank_jobs.with_feature(folder, parallel, 8, name, *hooks))


def zero(here):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(folder, *hooks):
        make(folder)  # It starts the process group.
        set_seed(0)
        optimizer = ZeroRedundancyOptimizer((model := Net()).parameters(), torch.optim.AdamW, lr=0.01)
        arguments = {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}
        return make(folder, *hooks, arguments=arguments)

    return stopped_and_unbroken(here, build)


def wrapper(here):
    from test_optimizers import Lookahead

    return stopped_and_unbroken(here, lambda folder, *hooks: with_fsdp(folder, Lookahead, *hooks))


def with_fsdp(folder, factory, *hooks):
    from torch.distributed.fsdp import fully_shard

    make(folder)
    set_seed(0)
    model = fully_shard(rank_jobs.Stack())
    return rank_jobs.stack(folder, "fsdp", 8, *hooks, model=model, optimizers=(factory(model), None))


def fresh_again(here):
    trainer = with_fsdp(here, lambda model: torch.optim.Adagrad(model.parameters()))
    trainer.train()
    trainer.train(fresh=True)
    return [state["step"].item() for state in trainer.optimizer.state.values()]


def tokens(here):
    import test_weighting

    return test_weighting.trained(here, test_weighting.MODELS["causal"], test_weighting.texts((8, 2, 0, 7)), 1, 2)


def sparse(here):
    from test_optimizers import Bag

    class Own(rank_jobs.EpochBasedTrainer):
        def train_step(self, model, inputs):
            return model(*inputs)

    options = {"train.optimizer": {"type": "SparseAdam", "options": {"grad_clip": {"max_norm": 0.1}}}}
    results = []
    for kind in (rank_jobs.EpochBasedTrainer, Own):
        set_seed(0)
        trainer = kind(Bag(sparse=True), cfg=rank_jobs.config(here / kind.__name__), cfg_options=options, device="cpu")
        trainer.train()
        results.append(weights(trainer))
    return results


def tensor_parallel(here):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    make(here)
    model = parallelize_module(Net(), init_device_mesh("cpu", (2,)), {"body.0": ColwiseParallel()})
    with pytest.raises(EngineError) as caught:
        make(here, arguments={"model": model})
    return str(caught.value)


class Bank(Hook):
    """A megabyte of state, whose order is each rank's own, or else the same on all."""

    def __init__(self, name, differs):
        self.name, self.differs, self.rows = name, differs, torch.zeros(1)

    def after_train_iter(self, trainer):
        self.rows = torch.arange(2**18, device=trainer.device).roll(RANK * self.differs).float()

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def banks(here):
    for _ in range(2):
        make(here, *(hooks := [Bank("own", True), Bank("same", False)]), max_epochs=1, resume=True).train()
    return [(hook.rows[0].item(), hook.rows.device.type) for hook in hooks]


def auroc(here):
    options = {"dataset.val.size": 43, "evaluation.metrics": [AUROC]}
    sizes = (64, 8)
    return [make(here, options={**options, "evaluation.dataloader.batch_size_per_gpu": n}).evaluate() for n in sizes]


def lengths(here, split):
    with pytest.raises(EngineError) as caught:
        make(here, probe := Probe(), arguments={f"{split}_dataset": Points(40 - 9 * RANK)}).train()
    return str(caught.value), len(probe.iterations)


def misspelt(here, parallel):
    def build(folder, key, *hooks):
        return rank_jobs.stack(folder, parallel, 8, *hooks, options={"train.checkpoint.best.metric_key": key})

    (unbroken := build(here / "a", "accuracy")).train()
    with pytest.raises(EngineError, match="val_accuracy"):
        build(here / "b", "val_accuracy").train()
    (resumed := build(here / "b", "accuracy", probe := Probe())).train(resume=True)
    assert probe.started_at == 6
    return weights(resumed), weights(unbroken)


class Balanced(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("mean", torch.ones(()), persistent=persistent)

    def forward(self, logits, labels):
        loss = nn.functional.cross_entropy(logits, labels)
        return loss / self.mean.lerp_(loss.detach(), 0.5 * self.training).clone()


def own_loss(here, kind):
    options = {"model": {"type": "torch.nn.Linear", "in_features": 4, "out_features": 3}}
    options["loss"] = {"type": Balanced, "persistent": kind == "persistent"}
    return stopped_and_unbroken(here, lambda folder, *hooks: make(folder, *hooks, options=options))


if __name__ == "__main__":
    play(globals())
