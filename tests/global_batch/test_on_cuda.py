"""A global batch on CUDA. It needs two GPUs, which the simulation has."""

import pytest
import torch
from global_jobs import assert_same_run, job_with, make
from jobs import Probe

from engine import Hook

pytestmark = pytest.mark.cuda


def on_gpu(folder, names, parallel, stop):
    options, kind = job_with(names)
    options |= {"train.parallel.type": parallel, "train.deterministic": True, "train.max_iters": 8}
    options["train.dataloader.global_batch_size"] = 9
    make(folder, Probe(stop, "stop"), options=options, kind=kind, device="cuda").train(resume=True)


@pytest.mark.parametrize("names", [("loss_weight", "norm", "ema", "noise"), ("own_step", "fp16", "hook")], ids=str)
def test_it_moves_from_ddp_to_fsdp_to_one_gpu_with_the_same_bits(ranks, names):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ranks(1, on_gpu, "alone", names, "ddp", None)
    for count, parallel, stop in [(2, "ddp", 2), (2, "fsdp", 6), (1, "ddp", None)]:
        ranks(count, on_gpu, "run", names, parallel, stop)
    assert_same_run("run", "alone")


class Forbid(Hook):
    def before_train_iter(self, trainer):
        torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.iter < 4 else "default")


def unlogged(folder, parallel):
    options = {"model": {"type": "rank_jobs.Stack", "weighted": True}, "train.parallel.type": parallel}
    options |= {"train.optimizer.options.grad_clip.max_norm": 1, "train.checkpoint": False, "train.logging": False}
    return make(folder, Forbid(), options=options, device="cuda").train().stop_reason


@pytest.mark.parametrize(("count", "parallel"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_a_step_that_does_not_log_does_not_wait_for_the_gpu(ranks, count, parallel):
    if torch.cuda.device_count() < count:
        pytest.skip("needs two GPUs")
    assert ranks(count, unlogged, "run", parallel) == ["max_epochs"] * count
