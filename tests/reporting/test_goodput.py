"""Goodput, from jobs that sleep for known times. A busy machine can only add to those, so each is a lower bound."""

import json
import re
import time
from pathlib import Path

import pytest
from jobs import ROOT, Crash, Probe, cli, make, manifest

from engine import Hook
from engine.reporting.goodput import in_words

STEP, EVALUATION, GAP = 0.02, 0.05, 0.5
PERIOD = {"period": {"save_strategy": "by_step", "interval": 4}}


class Sleeps(Hook):
    def before_train_iter(self, trainer):
        time.sleep(STEP)

    def before_val(self, trainer):
        time.sleep(EVALUATION)


def use_of(run):
    return json.loads(cli("ls", run, "--json"))["time_use"]


def test_it_counts_from_the_first_start_and_what_is_repeated_counts_once():
    started = time.time()
    with pytest.raises(Crash):
        make("run", Sleeps(), Probe(7), checkpoint=PERIOD, max_iters=12).train()
    before = manifest("run/iter_4")["time_use"]
    time.sleep(GAP)
    make("run", Sleeps(), checkpoint=PERIOD, max_iters=12).train(resume=True)
    use = use_of("run")
    assert use["first_start"] == before["first_start"] >= started - 0.001
    assert use["total"] <= time.time() - started + 0.001
    assert use["updates"] >= 12 * STEP and use["evaluation"] >= EVALUATION
    parts = sum(use[key] for key in ("updates", "evaluation", "checkpoint", "start"))
    assert use["total"] - parts >= GAP + 2 * STEP


class GoesBack(Hook):
    _should_save = False

    def __init__(self):
        self.has_asked = False

    def after_train_iter(self, trainer):
        if trainer.iter == 7 and not self.has_asked:
            self.has_asked = True
            time.sleep(GAP)
            trainer.request_rollback("iter_4")


def test_updates_that_are_rolled_back_do_not_count():
    make("run", Sleeps(), GoesBack(), checkpoint=PERIOD, max_iters=12).train()
    use = use_of("run")
    assert use["updates"] >= 12 * STEP
    assert use["total"] - sum(use[key] for key in ("updates", "evaluation", "checkpoint", "start")) >= GAP


def test_the_last_lines_and_ls_give_it_and_a_fresh_run_counts_anew():
    make("run", max_iters=2).train()
    assert re.search(r"Goodput: [\d.]+% of .*\n.* Finished after", Path("run/train.log").read_text())
    started = time.time()
    make("run", max_iters=2).train(fresh=True)
    report = json.loads(cli("ls", "run", "--json"))
    assert report["time_use"]["first_start"] >= started - 0.001
    assert report["goodput"] == report["time_use"]["updates"] / report["time_use"]["total"]
    assert f"Goodput: {report['goodput']:.1%} of " in cli("ls", "run")


def test_a_run_that_starts_from_the_checkpoint_of_another_counts_anew():
    make("other", max_iters=2).train()
    started = time.time()
    make("run", max_iters=4).train("other/latest")
    assert use_of("run")["first_start"] >= started - 0.001


def test_the_line_has_each_share():
    use = {"total": 2000.0, "updates": 1500.0, "evaluation": 100.0, "checkpoint": 20.0, "start": 40.0}
    assert in_words(use) == (
        "Goodput: 75.0% of the 2,000.0 s since the first start went to updates that count. "
        "The rest: evaluation 5.0%, saving 1.0%, starting 2.0%, stopped, repeating or other 17.0%."
    )


def test_a_run_of_an_earlier_release_has_none():
    run = next(each.parent for each in (ROOT / "tests/data/format2").rglob("*.manifest.json"))
    assert json.loads(cli("ls", run, "--json"))["goodput"] is None
    assert "Goodput" not in cli("ls", run)
