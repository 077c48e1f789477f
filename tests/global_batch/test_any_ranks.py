"""With a global batch, any ranks give the bits of one process."""

import random
from collections import Counter

import pytest
import torch
from faults import incidents
from global_jobs import CHOICES, SPOILT, assert_same_run, job_with, life
from jobs import manifest, numbered_draws, saved

from engine.setup.global_batch import ELEMENTWISE

WAYS = ["ddp", "fsdp"]


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        metafunc.parametrize("draw", numbered_draws(metafunc.config.getoption("--rank-draws"), quick=2))


def on(parallel, options):
    return {**options, "train.parallel.type": parallel}


@pytest.mark.long
def test_a_job_that_moves_between_ranks_ends_as_one_unbroken_process(ranks, tmp_path, draw):
    chance = random.Random(draw)
    names = [chance.choice(list(row)) for row in CHOICES if chance.random() < 0.6]
    if {"reentrant", "own_step"} <= set(names):  # torch can't differentiate such a graph for some parameters alone.
        names.remove("reentrant")
    options, kind = job_with(names)
    options["seed"] = draw
    [unbroken] = ranks(1, life, tmp_path / "unbroken", options, None, "stop", kind)
    counts = Counter(unbroken["micro_batches"])
    last = max(counts) + 1
    # A kill strikes before an update, which an iteration that is skipped or dropped does not have.
    updating = [each + 1 for each in counts if not ("healing" in names and each + 1 == SPOILT)]
    stops = sorted(chance.sample(updating[:-1], chance.randint(1, 3)))
    run, reached, count, parallel = tmp_path / "run", 0, 0, chance.choice(WAYS)
    for stop in [*stops, None]:
        count = chance.choice([each for each in (1, 2, 3, 4) if each != count])
        parallel, how = WAYS[parallel == "ddp"], chance.choice(["stop", "SIGTERM", "SIGKILL"])
        print(names, count, parallel, stop, how)
        outcomes = ranks.outcomes(count, life, run, on(parallel, options), stop, how, kind)
        assert not any(print(each["traceback"]) or True for each in outcomes if "error" in each)
        for rank in range(count):
            report = torch.load(f"{run}.{rank}.pt")
            assert report["started_at"] == reached
            turns = range(reached, stop or last)
            assert report["micro_batches"] == [each for each in turns for _ in range(rank, counts[each], count)]
        newest = max((manifest(run / name)["iter"] for name in saved(run)), default=0)
        assert newest == (stop or last) or (how == "SIGKILL" and stop - 5 < newest < stop)
        reached = newest
    assert_same_run(run, tmp_path / "unbroken", extra=[f"iter_{stop}" for stop in stops])


@pytest.mark.long
@pytest.mark.parametrize("column", range(max(map(len, CHOICES))))
def test_each_feature_has_the_same_bits_on_three_ranks(ranks, tmp_path, column):
    options, kind = job_with([list(row)[column] for row in CHOICES if column < len(row)])
    options["train.max_iters"] = 7
    ranks(1, life, tmp_path / "alone", options, None, "stop", kind)
    for parallel in WAYS:
        folder = tmp_path / parallel
        ranks(3, life, folder, on(parallel, options), None, "stop", kind)
        assert_same_run(folder, tmp_path / "alone")
        log, spikes = (folder / "train.log").read_text(), incidents(folder, "spike")
        assert log.count("WARNING") == len(spikes)


def with_each_optimizer(folder, parallel):
    for name in ELEMENTWISE:
        for foreach in (False, True):
            optimizer = {"type": name, "lr": 0.01, "weight_decay": 0.01, "foreach": foreach}
            optimizer |= {"SGD": {"momentum": 0.9, "nesterov": True}, "RMSprop": {"centered": True}}.get(name, {})
            options = {"train.optimizer": optimizer, "train.max_iters": 8, "train.checkpoint.period.interval": 8}
            options["train.dataloader.global_batch_size"] = 9  # One round of micro-batches on three ranks.
            options["model"] = {"type": "jobs.Net", "width": 67}  # Uneven shards, each of several vectors and a rest.
            life(folder / f"{name}-{foreach}", on(parallel, {**options, "dataset.val": None}))


@pytest.mark.long
def test_the_listed_optimizers_step_alike_on_shards(ranks, tmp_path):
    for count in (1, 3):
        (tmp_path / str(count)).mkdir()
        ranks(count, with_each_optimizer, tmp_path / str(count), "fsdp")
    runs = [each for each in (tmp_path / "1").iterdir() if each.is_dir()]
    assert len(runs) == 2 * len(ELEMENTWISE)
    for run in runs:
        assert_same_run(tmp_path / "3" / run.name, run)
