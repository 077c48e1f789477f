"""What is a spike, and what is noise."""

import math

import numpy as np
import pytest

from engine.optim.spikes import is_spike

SIZE = 5000
NOISE = {
    "normal": lambda dice: 2 + 0.1 * dice.normal(size=SIZE),
    "by factors": lambda dice: dice.lognormal(0, 1, SIZE),
    "of one sample": lambda dice: dice.normal(size=SIZE) ** 2,
    "around 0": lambda dice: dice.normal(size=SIZE),
    "falling": lambda dice: np.geomspace(10, 1e-3, SIZE) * dice.lognormal(0, 0.3, SIZE),
    "rising": lambda dice: np.linspace(1, 5, SIZE) + 0.05 * dice.normal(size=SIZE),
    "nearly constant": lambda dice: 2.3026 + 1e-7 * dice.normal(size=SIZE) + 0.01 * (np.arange(SIZE) % 500 == 499),
    "constant": lambda dice: np.full(SIZE, 0.5) + 1e-3 * (np.arange(SIZE) > 300),
    "mostly 0": lambda dice: 0.05 * (np.arange(SIZE) % 200 == 199),
}


@pytest.mark.parametrize("kind", NOISE)
def test_noise_is_no_spike(kind):
    values = NOISE[kind](np.random.default_rng(0)).tolist()
    assert [at for at, value in enumerate(values) if is_spike(value, values[max(at - 128, 0) : at], 6)] == []


@pytest.mark.parametrize(("kind", "value"), [("normal", 3), ("by factors", 1000), ("around 0", 10), ("constant", 0.6)])
def test_what_is_far_above_it_is_one(kind, value):
    healthy = NOISE[kind](np.random.default_rng(0))[:128].tolist()
    assert (is_spike(value, healthy, 6), is_spike(value, healthy, 60), is_spike(-value, healthy, 6)) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_is_one_from_the_start(value):
    assert is_spike(value, [], 6)
    assert not is_spike(1e30, [1.0, 1.1, 0.9], 6)


def test_a_few_values_that_happen_to_be_close_make_no_spike_of_noise():
    assert not is_spike(1.434, [0.98, 1.006, 0.99, 1.0], 6)
    assert is_spike(100, [0.98, 1.006, 0.99, 1.0], 6)
