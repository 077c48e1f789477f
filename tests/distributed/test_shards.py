"""FSDP's shards and their checkpoints, and resumes on another number of ranks.

What the ranks run is the function above each test. They run it in the test's folder.
"""

import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import Points, assert_same, cli, flip_byte, manifest, saved
from rank_jobs import SAMPLES, Seen, Stack, assert_close, finish, movable, stack
from safetensors.torch import load_model
from torch import nn

from engine import CheckpointProcessor, EngineError, Hook

pytestmark = pytest.mark.long


# Which modules are sharded


class Levels(nn.Module):
    """Keeps its blocks in bare modules, which are never called."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList([nn.Module(), nn.Module()])
        for level in self.levels:
            level.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x, y):
        for block in (block for level in self.levels for block in level.blocks):
            x = block(x)
        return {"loss": nn.functional.cross_entropy(x, y), "logits": x}


def sharded_modules(kind):
    from torch.distributed.fsdp import FSDPModule

    trainer = stack("run", "fsdp", 8, options={"model.type": kind, "train.max_iters": 2})
    trainer.train()
    return [name for name, module in trainer.model.named_modules() if isinstance(module, FSDPModule)]


def test_fsdp_shards_the_repeated_blocks_by_default(launched):
    assert launched(2, sharded_modules, Stack)[0] == ["", "blocks.0", "blocks.1"]


def test_fsdp_looks_for_blocks_inside_modules_that_are_never_called(launched):
    blocks = [f"levels.{level}.blocks.{block}" for level in (0, 1) for block in (0, 1)]
    assert launched(2, sharded_modules, Levels)[0] == ["", *blocks]


def refusal(what):
    model = Stack()
    if what == "scalar":
        model.scale = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(EngineError) as caught:
        stack("run", "fsdp", 8, options={"train.parallel.wrap": ["Blok"]} if what == "wrap" else None, model=model)
    return str(caught.value)


@pytest.mark.parametrize(("what", "message"), [("wrap", "Did you mean 'Block'?"), ("scalar", "without axes: scale")])
def test_what_fsdp_cannot_shard_is_refused_by_name(launched, what, message):
    assert all(message in error for error in launched(2, refusal, what))


# Saving shards


def unbroken_state():
    return finish(stack("unbroken", "fsdp", 8))["state"]


def saved_between_two_calls_of_train():
    trainer = stack("run", "fsdp", 8, options={"train.max_iters": 4})
    trainer.train()
    trainer.save_checkpoint("by_hand")
    trainer.max_iters = None
    return finish(trainer), unbroken_state()


def test_a_sharded_trainer_saves_outside_the_loop_and_goes_on_from_memory(launched):
    for result, expected in launched(2, saved_between_two_calls_of_train):
        assert result["start"] == 4
        assert_same(result["state"], expected)
    assert manifest("run/by_hand")["shards"] == 2


def resumed_after_damage():
    unbroken = finish(stack("run", "fsdp", 8))["state"]
    if dist.get_rank() == 0:
        flip_byte("run/iter_12_rank1_trainer_state.pth")
    dist.barrier()
    return finish(stack("run", "fsdp", 8, options={"train.resume": True})), unbroken


def test_a_damaged_shard_makes_all_ranks_fall_back_to_one_checkpoint(launched):
    for result, expected in launched(2, resumed_after_damage):
        assert result["start"] == 8
        assert_same(result["state"], expected)
    assert "iter_12_rank1_trainer_state.pth is damaged" in Path("run/train.log").read_text()


def write_during_the_copy(parallel):
    class Meddle(Hook):
        def before_train_iter(self, trainer):
            if trainer.iter == 4:
                with torch.no_grad():
                    trainer.unwrap_module(trainer.model).stem.weight.mul_(2)

    # The run ends there, so all ranks learn of the failure at one exchange.
    options = {"train.checkpoint.async_save": "overlap", "train.max_iters": 5}
    with pytest.raises(EngineError, match=r"stem\.weight was changed outside the optimizer's step"):
        stack("run", parallel, 8, Meddle(), options=options).train()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_write_during_an_overlapped_copy_stops_all_ranks_before_the_commit(launched, parallel):
    launched(2, write_during_the_copy, parallel)
    assert saved("run") == []


def short_of_memory():
    """Rank 1 has no room for a copy of its state, and so saves in the foreground."""
    expected = unbroken_state()
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr("engine.checkpoint.saving.host_copy.HostBuffers.stage", lambda *_: None)
        return finish(stack("run", "fsdp", 8, options={"train.checkpoint.async_save": "overlap"}))["state"], expected


def test_a_rank_that_is_short_of_memory_does_not_block_an_overlapped_save(launched):
    assert_same(*launched(2, short_of_memory)[1])
    assert saved("run") == ["iter_12", "iter_4", "iter_8"]


def fill_the_disk_of_rank_1():
    class Full(CheckpointProcessor):
        def save_checkpoints(self, snapshot, prefix):
            if dist.get_rank() == 1 and snapshot.meta["iter"] == 8:
                raise OSError(28, "No space left on device")
            return super().save_checkpoints(snapshot, prefix)

    trainer = stack("run", "fsdp", 8, options={"train.checkpoint.async_save": False})
    trainer.set_processor(Full())
    with pytest.raises(EngineError, match="No space left on device"):
        trainer.train()


def test_a_shard_that_fails_stops_every_rank_with_its_cause_and_commits_nothing(launched):
    launched(2, fill_the_disk_of_rank_1)
    assert saved("run") == ["iter_4"]
    assert not list(Path("run").rglob("iter_8*"))


def refusal_in_own_folder():
    os.mkdir(os.environ["RANK"])
    os.chdir(os.environ["RANK"])
    with pytest.raises(EngineError) as caught:
        stack("run", "fsdp", 8).train()
        stack("run", "fsdp", 8).train(resume=True)
    return str(caught.value)


def test_ranks_that_see_different_folders_all_refuse_fsdp(launched):
    assert all("Rank 1 does not see the folder" in error for error in launched(2, refusal_in_own_folder))


# Reading them on other ranks


def first_half(parallel):
    """Leaves the checkpoint `left/iter_4`, and returns the state in it."""
    return finish(movable("left", parallel, int(os.environ["WORLD_SIZE"]), **{"train.max_iters": 4}))["state"]


def second_half(parallel):
    return finish(movable("moved", parallel, int(os.environ["WORLD_SIZE"])), "left")


def test_the_manifest_lists_every_shard_and_each_holds_only_its_own_rows(launched):
    launched(3, first_half, "fsdp")
    names = {f"iter_4_rank{rank}{end}" for rank in range(3) for end in (".pth", "_trainer_state.pth")}
    assert {record["name"] for record in manifest("left/iter_4")["files"]} == names
    files = {name: torch.load(f"left/{name}", weights_only=True) for name in names}
    assert [len(files[f"iter_4_rank{rank}.pth"]["stem.weight"]["data"]) for rank in range(3)] == [2, 2, 1]


def test_one_process_evaluates_a_sharded_checkpoint(launched):
    expected = launched(3, first_half, "fsdp")[0]["average"]
    trainer = movable("alone", "fsdp", 1)
    metrics = trainer.evaluate("left")
    assert_same(trainer.model.state_dict(), expected)
    points = Points(10, seed=1)
    assert metrics["val_loss"] == pytest.approx(trainer.model(points.x, points.y)["loss"].item())


def test_one_process_inspects_verifies_and_exports_a_sharded_checkpoint(launched):
    expected = launched(3, first_half, "fsdp")[0]["average"]
    cli("inspect", "left/iter_4")
    cli("verify", "left/iter_4")
    cli("export", "left/iter_4", "weights.safetensors")
    model = Stack(tied=True)
    load_model(model, "weights.safetensors")
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize(
    ("source", "source_count", "parallel", "count"),
    [
        ("ddp", 1, "ddp", 3),
        ("ddp", 1, "fsdp", 3),
        ("fsdp", 3, "fsdp", 4),
        ("fsdp", 4, "fsdp", 2),
        ("ddp", 3, "fsdp", 2),
        ("fsdp", 3, "ddp", 2),
        ("fsdp", 2, "fsdp", 3),
        ("ddp", 2, "ddp", 3),
        ("ddp", 2, "ddp", 1),
        ("fsdp", 2, "fsdp", 1),
        ("fsdp", 3, "fsdp", 1),
        ("fsdp", 4, "fsdp", 1),
    ],
)
def test_a_checkpoint_resumes_on_other_ranks(launched, source, source_count, parallel, count):
    left = launched(source_count, first_half, source)[0]
    result = launched(count, second_half, parallel)[-1]
    assert result["start"] == 4
    assert_same(result["loaded"], left)
    assert_close(result["state"], finish(movable("whole", "ddp", 1))["state"])


def samples_trained(folder, max_iters, checkpoint):
    """With batches of 5 on each rank. Returns the iteration at which it started too."""
    trainer = stack(folder, "ddp", 5, seen := Seen(), options={"train.max_epochs": 1, "train.max_iters": max_iters})
    return finish(trainer, checkpoint)["start"], Counter(index for batch in seen.batches for index in batch)


def together(results):
    return sum((samples for _, samples in results), Counter())


def test_three_ranks_train_every_sample_that_two_had_not_seen(launched):
    before = together(launched(2, samples_trained, "left", 4, None))
    results = launched(3, samples_trained, "moved", None, "left")
    assert [start for start, _ in results] == [4] * 3
    assert together(results).keys() == set(range(SAMPLES)) - before.keys()
    assert (before.total(), together(results).total()) == (40, 57)  # One repeat fills the last batch.


def test_one_process_trains_every_sample_that_two_ranks_had_not_seen(launched):
    before = together(launched(2, samples_trained, "left", 4, None))
    start, after = samples_trained("moved", None, "left")
    assert start == 4
    assert before + after == Counter(range(SAMPLES))
