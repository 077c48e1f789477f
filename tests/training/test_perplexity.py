"""How `perplexity` sums its batches."""

import itertools
import math

import pytest

from engine.metrics.builtin import Perplexity


def perplexity_of(*ranks):
    """Each of `ranks` is a list of its batches' losses."""
    merged = Perplexity()
    for losses in ranks:
        metric = Perplexity()
        for loss in losses:
            metric.add({"loss": loss, "loss_weight": 3}, None)
        merged.merge(metric)
    return merged.evaluate()["perplexity"]


def test_its_bits_depend_neither_on_the_order_of_batches_nor_on_the_ranks():
    orders = itertools.permutations([0.1, 0.7, 1e-9, 30.3, 2.2])
    assert len({perplexity_of(order[:cut], order[cut:]) for order in orders for cut in (0, 2)}) == 1


@pytest.mark.parametrize("losses", [[], [1.0, math.nan], [math.inf, -math.inf]])
def test_it_is_nan_where_there_is_no_mean(losses):
    assert math.isnan(perplexity_of(losses))


def test_an_infinite_loss_makes_it_infinite():
    assert perplexity_of([1.0], [math.inf]) == math.inf
