"""The shipped GPT job, made smaller. `docs/reference/examples.md` has the commands for the whole one."""

import json
import os
import signal

import pytest
from jobs import ROOT, cli, rows

from engine import Hook, build_trainer

SMALL = {"model.width": 16, "model.layers": 2, "train.max_updates": 20, "train.checkpoint.period.interval": 4}
SMALL |= {"train.logging.interval": 2, "evaluation.period.interval": 10, "train.checkpoint.async_save": False}


class Kill(Hook):
    def __init__(self, at):
        self.at = at

    def before_run(self, trainer):
        self.started_at = trainer.iter

    def after_micro_batch(self, trainer):
        if trainer.iter == self.at:
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, kill_at):
    arguments = {"work_dir": folder, "callbacks": (kill := Kill(kill_at)), "cfg_options": SMALL, "device": "cpu"}
    build_trainer(None, {"cfg_file": ROOT / "configs/gpt.yaml", **arguments}).train()
    return kill.started_at


@pytest.mark.long
def test_on_one_three_and_two_ranks_with_kills_between_it_equals_an_unbroken_run(ranks):
    ranks(1, train, "unbroken", None)
    assert ranks.outcomes(1, train, "run", 5) == [{}]
    assert ranks.outcomes(3, train, "run", 14) == [{}] * 3
    assert ranks(2, train, "run", None) == [12, 12]
    assert json.loads(cli("diff", "unbroken/latest", "run/latest", "--json"))["same"]
    assert rows("run") == rows("unbroken")
    first, *_, last = (row for row in rows("run") if row["mode"] == "train")
    assert last["loss"] < first["loss"]
    assert last["used/opticks"] > first["used/opticks"] > 0
