"""The benchmark's statistics. Its timings are not tested."""

import random
import runpy

import pytest
from jobs import ROOT
from scipy import stats

Estimate = runpy.run_path(str(ROOT / "tools/bench/estimate.py"))["Estimate"]


@pytest.mark.parametrize("count", [6, 9, 11, 21, 30, 100])
def test_the_interval_is_that_of_the_sign_test(count):
    dice = random.Random(count)
    samples = [dice.lognormvariate(0, 1) for _ in range(count)]
    assert Estimate.of(samples)[1:] == tuple(stats.quantile_test(samples).confidence_interval(0.95))


def test_a_target_is_met_or_missed_only_by_the_whole_interval():
    assert [Estimate(1.0, 0.9, 1.1).verdict(target) for target in (0.8, 1.05, 1.1)] == ["MISSED", "unclear", "met"]
