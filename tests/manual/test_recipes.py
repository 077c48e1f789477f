"""What `test_docs.py` can't show by running the recipes once."""

from pathlib import Path

import optuna
import pytest
from jobs import ROOT
from processes import python
from test_docs import blocks

pytestmark = pytest.mark.long

# The process kills itself at that many evaluations from its start.
KILL = """
import os, sys
evaluations, evaluate = [], Prune.after_val
def after_val(self, trainer):
    evaluate(self, trainer)
    evaluations.append(trainer.updates)
    if len(evaluations) == int(sys.argv[1]):
        os.kill(os.getpid(), 9)
Prune.after_val = after_val
"""


def sweep(folder, *kills):
    first, *_, last = blocks(ROOT / "docs/guide/recipes.md", "python")
    Path(folder).mkdir()
    Path(folder, "sweep.py").write_text(first + last.replace("\nstorage =", f"{KILL}\nstorage ="))
    for at in (*kills, 0):
        done = python("sweep.py", at, cwd=folder)
        assert done.returncode == (-9 if at else 0), done.stderr
    study = optuna.load_study(study_name="rate", storage=f"sqlite:///{Path(folder).absolute()}/sweep.db")
    return [(trial.state.name, trial.params, trial.value, trial.intermediate_values) for trial in study.trials]


def test_the_sweep_ends_as_an_unbroken_one_after_kills():
    unbroken = sweep("unbroken")
    assert {trial[0] for trial in unbroken} == {"COMPLETE", "PRUNED"}
    assert sweep("killed", 6, 17) == unbroken
    assert "Resuming from" in Path("killed/sweep/0/train.log").read_text()
