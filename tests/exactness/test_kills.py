"""Sudden death, with background saving on. `lives.py` asserts where each life went on, and the final bits."""

import math
from functools import partial

import lives
import pytest
from lives import manager_job, trainer_job
from processes import call

pytestmark = pytest.mark.long

JOBS = {"trainer": trainer_job, "manager": manager_job}


@pytest.fixture
def run(request):
    """`run(way, job, folder, *arguments)` gives what that way of killing the job saw."""
    warmed_up = partial(lives.warmed_up, before_fsync=request.config.getoption("--before-fsync"))
    return partial(call, warmed_up, seconds=math.inf)  # `make kills` takes long.


@pytest.mark.parametrize("kind", JOBS)
def test_a_crash_before_any_file_operation_loses_no_committed_checkpoint(run, tmp_path, kind):
    seen = run(lives.crash, JOBS[kind], tmp_path)
    print(f"\n{kind}: {len(seen)} crashes")
    assert {operation for operation, _ in seen} >= {"write", "rename", "link", "unlink"}
    committed = [iteration for _, iteration in seen]
    assert committed == sorted(committed)
    assert set(committed) == {0, 1, 2, 3, 4}


def test_a_crash_while_fresh_moves_the_old_run_loses_none_of_it(run, tmp_path):
    assert {started for _, started in run(lives.supersede, trainer_job, tmp_path)} == {0, 1, 4}


@pytest.mark.parametrize(("how", "first"), [("branch", 5), ("step_back", 3), ("fresh", 0)])
def test_after_a_crash_at_any_point_of_a_new_start_the_same_command_ends_as_if_unbroken(run, tmp_path, how, first):
    starts = [started for _, started in run(lives.requeue, trainer_job, tmp_path, how)]
    print(f"\n{how}: {len(starts)} crashes")
    assert (starts, starts[0]) == (sorted(starts), first)


def test_a_crash_at_any_point_of_a_rollback_leaves_it_done_or_not_begun(run, tmp_path):
    starts = [started for _, started in run(lives.rollback, trainer_job, tmp_path)]
    print(f"\nrollback: {len(starts)} crashes")
    assert (starts, set(starts)) == (sorted(starts, reverse=True), {3, 1})


@pytest.mark.parametrize(("fault", "last"), [("returns", "skip"), ("passes", "retry")])
def test_a_crash_at_any_point_of_healing_changes_nothing(run, tmp_path, fault, last, request):
    seen = run(lives.healing, trainer_job, tmp_path, fault, request.config.getoption("--stride"))
    print(f"\n{fault}: {len(seen)} crashes")
    assert {kinds[-1] for kinds in seen if kinds} >= {"retry", last, "landed"}


@pytest.mark.parametrize("kind", JOBS)
def test_sigkills_at_random_moments_change_nothing(run, tmp_path, kind, request):
    seen = run(lives.kill, JOBS[kind], tmp_path, kills := request.config.getoption("--kills"))
    print(f"\n{kind}: {seen}")
    assert seen["kills"] == kills
    assert seen["different starts"] > 1


@pytest.mark.parametrize(("how", "first"), [("plain", 0), ("step_back", 3), ("fresh", 0)])
def test_after_a_kill_before_any_change_to_the_mirror_the_same_command_makes_it_hold_what_is_kept(
    run, tmp_path, how, first
):
    starts = run(lives.mirroring, trainer_job, tmp_path, how)
    print(f"\n{how}: {len(starts) // 2} kills")
    assert len(starts) > 40 and min(starts) == first
