"""The benchmark's statistics, and that its rows run. Its timings are not tested."""

import random
import re
import runpy

import pytest
from jobs import ROOT
from processes import new_python
from scipy import stats

Estimate = runpy.run_path(str(ROOT / "tools/bench/estimate.py"))["Estimate"]


@pytest.mark.parametrize("count", [6, 9, 11, 21, 30, 100])
def test_the_interval_is_that_of_the_sign_test(count):
    dice = random.Random(count)
    samples = [dice.lognormvariate(0, 1) for _ in range(count)]
    assert Estimate.of(samples)[1:] == tuple(stats.quantile_test(samples).confidence_interval(0.95))


def test_a_target_is_met_or_missed_only_by_the_whole_interval():
    assert [Estimate(1.0, 0.9, 1.1).verdict(target) for target in (0.8, 1.05, 1.1)] == ["MISSED", "unclear", "met"]


@pytest.mark.long
@pytest.mark.parametrize("row", ["step", "ranks", "batch_loss", "pause", "load", "resume", "growth"])
def test_a_row_runs_at_tiny_sizes_and_judges_its_targets(row):
    done = new_python("-m", "tools.bench", "--quick", "--no-others", "--only", row)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^Of [1-9]\d* targets", done.stdout, re.MULTILINE)
