"""Wherever a job keeps its state, and of whatever type, it is exact through stops, rollbacks and a change of ranks."""

import contextlib
import random

import keeping
import pytest
from jobs import Crash, GoBack, Probe, assert_same, contents, numbered_draws, state_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        draws, has_ranks = metafunc.config.getoption("--draws"), "ranks" in metafunc.fixturenames
        metafunc.parametrize(
            "draw", numbered_draws(draws // 10, quick=1) if has_ranks else numbered_draws(draws, quick=15)
        )


def values_of(keepers):
    return [each.read() for each in keepers]


@pytest.mark.long_but_first
def test_a_drawn_job_is_exact_through_stops_and_rollbacks(draw):
    job, dice = keeping.draw_job(draw, is_global=draw % 4 == 3), random.Random(draw)
    print(job)  # pytest shows it if the draw fails.
    unbroken, keepers = keeping.build(job, "unbroken")
    unbroken.train()

    for at in [*sorted(dice.sample(range(1, unbroken.iter), dice.randint(1, 3))), None]:
        hooks = [Probe(at, dice.choice(["crash", "SIGTERM"]))]
        if dice.random() < 0.6:
            turn = dice.randint(3, unbroken.iter)
            hooks += [] if turn == at else [GoBack(turn, f"iter_{2 * dice.randint(1, (turn - 1) // 2)}")]
        trainer, again = keeping.build(job, "stopped", *hooks)
        with contextlib.suppress(Crash, SystemExit):
            trainer.train()
    assert values_of(again) == values_of(keepers)
    assert_same(state_of(trainer), state_of(unbroken))
    assert_same(contents("stopped"), contents("unbroken"))


def life(job, folder, at):
    trainer, keepers = keeping.build(job, folder, Probe(at, "stop"))
    trainer.train()
    return values_of(keepers), state_of(trainer)


@pytest.mark.long
def test_a_drawn_job_with_a_global_batch_is_exact_on_other_ranks(draw, ranks):
    job, dice = keeping.draw_job(f"ranks {draw}", is_global=True), random.Random(draw)
    print(job)
    for count, at in zip(dice.sample([1, 2, 3], 3), [*sorted(dice.sample(range(1, 12), 2)), None], strict=True):
        ends = ranks(count, life, job, "moved", at)
    assert_same(ends, [life(job, "unbroken", None)] * count)


@pytest.mark.long_but_first
@pytest.mark.parametrize("place", keeping.PLACES)
def test_the_state_of_these_jobs_decides_their_weights(place):
    job = keeping.draw_job(0) | {"kept": {place: ("float", False)}, "dataloader": {"batch_size_per_gpu": 4}}
    expected = life(job, "unbroken", None)[1]["model"]
    for at in (12, None):
        trainer, [keeper] = keeping.build(job, "forgetful", Probe(at, "stop"))
        keeper._not_saved = ("kept",)
        trainer.train()
    assert not trainer.model.head.weight.equal(expected["head.weight"])
