"""Runs one check over a library's whole catalogue, or a seeded sample of it, and accounts for every member."""

import random
import shutil
import tempfile
import warnings
from collections import defaultdict

from engine import EngineError


class CannotBuild(Exception):
    """A member that can't be made small, or that fails in a plain loop too."""


def sweep(request, title, members, check, sample):
    """Call `check(member, folder)` for each, and print the outcomes. Returns the members' names by outcome.

    A check returns nothing if it has held, or another outcome by name. An error of the engine's is a refusal, and
    any other is a difference, for which the test fails.
    """
    if not request.config.getoption("--whole-sweeps"):
        members = random.Random(title).sample(members, min(sample, len(members)))
    outcomes = defaultdict(list)
    for member in members:
        name, folder = "/".join(member) if isinstance(member, tuple) else member, tempfile.mkdtemp(dir=".")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                outcomes[check(member, folder) or "held"].append(name)
        except CannotBuild as reason:
            outcomes["could not be built"].append(f"{name}: {reason!s:.200}")
        except EngineError as refusal:
            outcomes["refused"].append(f"{name}: {refusal!s:.300}")
        except Exception as difference:
            outcomes["differed"].append(f"{name}: {type(difference).__name__}: {difference!s:.400}")
        shutil.rmtree(folder)
    print(f"{title}: {len(outcomes['held'])} of {len(members)} held")
    for outcome, names in outcomes.items():
        if outcome != "held":
            print(f"{len(names)} {outcome}", *names, sep="\n  ")
    assert outcomes["held"]
    assert not outcomes["differed"], "\n".join(outcomes["differed"])
    return outcomes
