"""The launcher and the survivor's save on CUDA. It needs two GPUs, which the simulation has."""

import os

import pytest
import torch
from launches import assert_as_calm, hook, job, repeats, train

pytestmark = pytest.mark.cuda


def test_kills_of_either_rank_repeat_one_update_at_most():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    plan = [["before_micro_batch", 2, 0], ["before_train_iter", 4, 0], ["before_optimizer_step", 6, 1]]
    job(hook("Strike", plan=plan), options={"train.deterministic": True, "train.max_epochs": 2})
    log = train(CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES"))
    assert "Training on cuda" in log and len(repeats()) == 3 and max(repeats()) <= 1, log
    assert_as_calm(device="cuda")
