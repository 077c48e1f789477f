"""A script may give a hook to rank 0 alone, whatever stages it has."""

import pytest
from jobs import Probe, assert_same, contents, make

from engine import Hook

pytestmark = pytest.mark.long


def life(work_dir, stage, stop_at, strategy="ddp", **train):
    hook = type("OnRank0", (Hook,), {stage: lambda self, trainer, *_: None})() if stage else None
    parallel = {"type": strategy, "timeout": 20}
    trainer = make(work_dir, Probe(stop_at, "stop"), parallel=parallel, max_epochs=2, resume=True, **train)
    if hook and trainer.world.is_main:
        trainer.register_hook(hook)
    trainer.train()


@pytest.mark.parametrize("stage", ["before_run", "before_train_epoch", "after_train_epoch", "after_val", "after_save"])
def test_the_ranks_stay_in_step_through_a_resume(ranks, stage):
    for folder, hooked in (("run", stage), ("plain", None)):
        for stop_at in (3, None):
            ranks(2, life, folder, hooked, stop_at)
    assert_same(contents("run"), contents("plain"))


def life_with_a_filler(work_dir, stage):
    life(work_dir, stage, None, "fsdp", dataloader={"global_batch_size": 12, "batch_size_per_gpu": 4})


def test_so_they_do_in_a_round_for_which_one_has_no_micro_batch(ranks):
    for folder, hooked in (("run", "after_micro_batch"), ("plain", None)):
        ranks(2, life_with_a_filler, folder, hooked)
    assert_same(contents("run"), contents("plain"))
