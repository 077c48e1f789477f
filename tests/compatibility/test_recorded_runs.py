"""A config and a seed give the released engine's run, and its stopped runs go on as it would have taken them."""

import json
import shutil
import sys

import pytest
import recorded_jobs
import rounding
import torch
from processes import run_script
from recorded_jobs import ALONE, ON_TWO_RANKS, RECORDED, STOPPED_AT, ending, replay

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def assert_ends_as_recorded(actual, job, start):
    expected = json.loads((RECORDED / job / "ending.json").read_text())
    traces = [{at: notes for at, notes in trace.items() if int(at) > start} for trace in expected["trace"]]
    torch.testing.assert_close(actual.pop("numbers"), expected.pop("numbers"), rtol=0, atol=rounding.tolerance())
    assert actual == {**expected, "started_at": start, "trace": traces}


@pytest.mark.long_but_first
@pytest.mark.parametrize("job", ALONE)
def test_a_new_run_and_a_released_runs_resume_end_as_recorded(tmp_path, job):
    endings = replay(tmp_path, job)
    assert_ends_as_recorded(endings["new"], job, 0)
    assert_ends_as_recorded(endings["resumed"], job, STOPPED_AT)


@pytest.mark.long
def test_they_do_on_their_own_number_of_ranks_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run_script([*torchrun, recorded_jobs.__file__, "replay", tmp_path, *ON_TWO_RANKS], "log")
    for job in ON_TWO_RANKS:
        endings = json.loads((tmp_path / job / "ending.json").read_text())
        assert_ends_as_recorded(endings["new"], job, 0)
        assert_ends_as_recorded(endings["resumed"], job, STOPPED_AT)


@pytest.mark.parametrize("job", ON_TWO_RANKS)
def test_so_do_they_from_a_mirror_on_machines_that_share_nothing(machines, tmp_path, job):
    options = {"train.checkpoint.mirror.url": str(shutil.copytree(RECORDED / job / "run", tmp_path / "mirror"))}
    actual = machines("ab", ending, "run", job, options)[0]
    assert_ends_as_recorded(json.loads(json.dumps(actual)), job, STOPPED_AT)


def test_a_released_run_that_stopped_early_stays_stopped(tmp_path):
    folder = shutil.copytree(RECORDED / "early_stop/ended", tmp_path / "run")
    assert_ends_as_recorded(ending(folder, "early_stop"), "early_stop", 18)
