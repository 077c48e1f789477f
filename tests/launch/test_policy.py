"""What the launcher does after an attempt, for the sequences that take too long with real processes."""

import signal

import pytest

from engine.launch.policy import History, NodeReport, Order, RankError, RankReport, judge, orders_for

ECHO = RankError("PeerError: lost", "Error: Rank 0 lost contact", 1.0, is_echo=True)


def launch(*attempts, max_restarts=3):
    """Each attempt is how rank 1 ends, while rank 0 loses contact. Returns the verdicts up to the last."""
    history, verdicts = History(), []
    for fields in attempts:
        ranks = [RankReport(0, status=1, error=ECHO), RankReport(1, **fields)]
        verdicts.append(judge(history, [NodeReport("a", ranks)], max_restarts))
        history = verdicts[-1].history
        if verdicts[-1].status is not None:
            break
    return verdicts


def raises(kind, iteration, **more):
    return {"status": 1, "iteration": iteration, "error": RankError(f"{kind}: no", f"Traceback of {kind}", 2.0), **more}


def test_the_fourth_failure_without_progress_ends_the_launch():
    verdicts = launch(*(raises("ValueError", iteration) for iteration in range(1, 9)))
    assert [each.status for each in verdicts] == [None, None, None, 1]
    assert verdicts[0].message.startswith("Traceback of ValueError\nRank 1 has failed in iteration 1.")
    assert verdicts[-1].message.endswith("That is 4 failures without progress, so the launch ends.")


def test_only_a_checkpoint_beyond_all_earlier_ones_is_progress():
    def saved(*iterations):
        attempts = (
            raises("E", 90 + n, checkpoint=("run", f"run/iter_{each}", each)) for n, each in enumerate(iterations)
        )
        return [each.status for each in launch(*attempts, max_restarts=1)]

    assert saved(4, 8, 12) == [None] * 3
    assert saved(4, 8, 6) == [None, None, 1]


def test_an_error_at_the_start_that_has_passed_once_is_tried_again():
    kill = {"status": -signal.SIGKILL, "checkpoint": ("run", "run/iter_4", 4)}
    assert [each.status for each in launch(raises("A", None), kill, raises("A", None))] == [None] * 3
    assert [each.status for each in launch(raises("A", None), raises("A", None))] == [None, 1]


def test_another_error_in_the_same_iteration_is_tried_again():
    assert [each.status for each in launch(raises("A", 7), raises("B", 7), raises("B", 7))] == [None, None, 1]


def test_kills_are_no_failures_but_those_for_lack_of_memory_do_not_go_on_for_ever():
    verdicts = launch(*[{"status": -signal.SIGKILL}] * 40)
    assert [each.status for each in verdicts] == [None] * 30 + [137]
    assert verdicts[0].message == "Rank 1 was killed by SIGKILL. The ranks start again."


def test_a_crash_is_a_failure():
    assert [each.status for each in launch(*[{"status": -signal.SIGSEGV}] * 9)] == [None, None, None, 139]


def test_without_restarts_a_kill_ends_the_launch_too():
    assert [each.status for each in launch({"status": -signal.SIGKILL}, max_restarts=0)] == [137]


@pytest.mark.parametrize(
    ("ended", "orders"),
    [
        (RankReport(1, status=0, is_deliberate=True), set()),
        (RankReport(1, status=75, is_deliberate=True), set()),
        (RankReport(1, status=-9), {Order.PEER_LOST}),
        (RankReport(0, status=-9), {Order.PEER_LOST, Order.TAKE_OVER}),
        (RankReport(0, status=1, has_saved=True), {Order.END}),
    ],
)
def test_the_others_are_left_to_upload_after_a_rank_has_stopped_and_told_after_one_has_failed(ended, orders):
    assert orders_for([ended, RankReport(2)], ()) == orders
