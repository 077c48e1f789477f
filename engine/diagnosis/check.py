"""`engine check-resume`: finds out whether a job resumes exactly, and if not, why.

`check_resume` runs a few short trials of the job, each in a new process and a scratch folder. A trial (`trial.py`)
returns fingerprints of all state before and after each iteration. The other functions compare those, and touch nothing.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config.loading import load_config
from ..errors import ConfigError, EngineError, first_few
from ..launch.launcher import check_gpus

Trial = Mapping[str, Any]  # What `trial.run_trial` returns, after a trip through JSON.

_ENGINE = __name__.partition(".")[0]
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# By the kind of state: how to mend an attribute that was found unsaved, and what to suspect if none was found.
_REMEDIES = {
    "hook": "Take it out of `_not_saved`, or keep it in the hook's state_dict, or in a form that can be stored.",
    "module": "Take it out of `_not_saved`, or keep it in a buffer, or in the module's get_extra_state.",
    "data": "Derive it from the index, the epoch (set_epoch) and the global RNG, or give the dataset a state_dict.",
    "trainer": "Take it out of `_not_saved`, or keep it in a form that can be stored.",
}
_SUSPECTS = {
    "data": "the dataset, sampler or collator keeps state that is not saved, perhaps in a worker. " + _REMEDIES["data"],
    "hook": "a hook's load_state_dict does not restore all that its state_dict returns.",
    "rng": "some code draws random numbers only once in a process, such as when it fills a cache.",
    "optimizer": "the optimizer or the scheduler keeps state that its state_dict leaves out.",
    "metric": "the validation data or a metric keeps state that is not saved.",
}
# The same, for a run that differs only on another number of ranks.
_OWN_COPY = "Each rank has a copy of its own, which sees that rank's micro-batches alone."
_RANK_REMEDIES = {
    "hook": "Update it in an iteration's stages, from the mean outputs.",
    "module": "Go by trainer.iter, or keep it in a buffer.",
    "data": "Derive it from the index, the epoch (set_epoch) and the global RNG.",
    "trainer": "Go by self.iter, or keep it in a buffer of the model.",
}
_RANK_SUSPECTS = {
    "data": "the dataset, sampler or collator goes by the rank, or by what its own copy has given before.",
    "hook": "the hook's state goes by the rank, or by that rank's micro-batches. " + _RANK_REMEDIES["hook"],
    "outputs": "the model, the step or a hook goes by the rank, exchanges values, or has a generator of its own.",
    "metric": "a metric adds floats by the ranks or merges only in part, or the model goes by the rank in eval mode.",
}


class Verdict(NamedTuple):
    """Whether the job has passed, and the lines that `check-resume` prints."""

    passed: bool
    lines: list[str]


class Difference(NamedTuple):
    """The first piece of state in which two runs differ. `kind` is a word such as `data`, `hook` or `rng`."""

    iteration: int
    when: str
    kind: str
    piece: str

    def verdict(self, heading: str, cause: str) -> Verdict:
        """The failed verdict that reports this difference and its likely cause."""
        where = f"The first difference is {self.when} iteration {self.iteration}, in {self.piece}."
        return _not_exact(heading, where, f"Likely cause: {cause}")


def check_resume(
    config: Path,
    options: dict[str, Any],
    device: str | None,
    iterations: int | None,
    tell: Callable[[str], None],
    ranks: Sequence[int] = (1,),
) -> Verdict:
    """Train a job twice unbroken and once stopped and resumed, and compare.

    Args:
        config: The job's config file.
        options: Overrides of its keys.
        device: The device, or None for the best one present.
        iterations: The length of each run, or None for the default.
        tell: Gets a line of progress before each trial.
        ranks: The numbers of ranks that the stopped run has in turn. A single number stands for both of its parts.

    Raises:
        EngineError: The job fails, or is too short to be stopped so often.
    """
    ranks = [*ranks, *ranks] if len(ranks) == 1 else list(ranks)
    is_global = load_config(config, options=options).settings.train.dataloader.global_batch_size is not None
    if len(set(ranks)) > 1 and not is_global:
        heading = "the job has no global batch, so its batches and its sums depend on the number of ranks."
        return _not_exact(heading, "Set train.dataloader.global_batch_size.")
    check_gpus(max(ranks), device)
    usual = 1 if is_global else ranks[0]  # The ranks of the unbroken runs.
    job = {"config": str(config), "options": options, "device": device, "iterations": iterations}
    with tempfile.TemporaryDirectory(prefix="engine-check-") as scratch:

        def trial(folder: str, what: str, count: int, stop_at: int | None = None) -> Trial:
            tell(f"{what}{f' on {count} rank(s)' if max(ranks) > 1 else ''} ...")
            own = {"stop_at": stop_at, "most_ranks": max(ranks), "work_dir": str(Path(scratch, folder))}
            return _run(Path(scratch, "job.json"), job | own, count)

        first = trial("first", "Training unbroken", usual)
        stops = _choose_stops(first, len(ranks) - 1)
        second = trial("second", "Training unbroken again", usual)
        difference = _first_difference(first, second)
        if difference:
            return _unrepeatable(difference, first["device"])

        among_ranks = None
        if ranks != [1, 1]:
            parts: list[Trial] = []
            for count, stop in zip(ranks, [*stops, None], strict=True):
                parts.append(
                    trial("moved", f"Training up to {f'iteration {stop}' if stop else 'the end'}", count, stop)
                )
                if _first_difference(first, {**parts[-1], "end": first["end"]}):  # A resume from it may be refused.
                    break
            among_ranks = _judge_ranks(first, second, parts, ranks, stops)
            if among_ranks.passed:
                return among_ranks
        trial("stopped", f"Training up to iteration {stops[0]}", usual, stops[0])
        plain = _judge_resume(first, second, trial("stopped", "Resuming in a new process", usual), stops[0])
        # The ranks are to blame only if a plain resume is exact.
        return among_ranks if among_ranks and plain.passed else plain


def _run(job_file: Path, job: dict[str, Any], ranks: int) -> Trial:
    """Run one trial in new processes, by the launcher if there are several ranks, and return its fingerprints."""
    job_file.write_text(json.dumps(job))
    outcome_file = job_file.with_suffix(".out")
    outcome_file.unlink(missing_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
    launcher = ["-m", _ENGINE, "launch", f"--nproc={ranks}", "--nnodes=1", "--max-restarts=0"]
    command = [sys.executable, *(launcher if ranks > 1 else []), "-m", f"{__package__}.trial", str(job_file)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if not outcome_file.exists():
        output = done.stdout.decode(errors="replace")
        trace = output[max(output.find("Traceback"), 0) :]
        raise EngineError(f"The job failed with status {done.returncode}:\n{trace}")
    outcome: Trial = json.loads(outcome_file.read_text())
    if "error" in outcome:
        raise EngineError(outcome["error"])
    return outcome


def _choose_stops(unbroken: Trial, count: int) -> list[int]:
    """Choose `count` iterations after which the loop can save, spread over the run.

    They lie inside an epoch if possible, since that is the harder case.
    """
    records = {int(number): record for number, record in unbroken["iterations"].items()}
    points = {number for number, record in records.items() if record["can_stop"] and number < len(records)}
    if not points:
        raise ConfigError("The job ends with its first update, so there is no point at which to stop it.")
    if len(points) < count:
        raise ConfigError(f"The trial has too few updates for {count + 1} parts. Raise --iterations.")
    chosen: set[int] = set()
    for index in range(count):
        aim = (0.6 if count == 1 else (index + 1) / (count + 1)) * len(records)
        chosen.add(min(sorted(points - chosen), key=lambda each: (records[each]["ends_epoch"], abs(each - aim))))
    return sorted(chosen)


def _unrepeatable(difference: Difference, device: str) -> Verdict:
    """The verdict on a job whose two unbroken runs differ."""
    if difference.kind == "data":
        cause = "the data depends on the clock, an unseeded generator, or the order of a set or of a folder's files."
    else:
        cause = "some code uses the clock, an unseeded generator or the order of a set."
        cause += " On a GPU, set train.deterministic: true." if device != "cpu" else ""
    return difference.verdict("the job is not repeatable at all. Two unbroken runs differ.", cause)


def _judge_resume(first: Trial, second: Trial, resumed: Trial, stop: int) -> Verdict:
    """Compare a run that was resumed after iteration `stop` with the two unbroken ones."""
    stopped = f"the run was stopped after iteration {stop}"
    if _first_iteration(resumed) != stop + 1:
        return _not_exact(f"{stopped}, and did not go on from there.")
    unsaved = _unsaved(first, second, resumed, str(stop + 1))
    difference = _first_difference(first, resumed)
    if difference:
        cause = _SUSPECTS.get(difference.kind, "some code keeps state that is not saved, as in a global or a closure.")
        if first["left_out"]:
            cause = f"no checkpoint can hold {first_few(first['left_out'])}. Keep its position or its values as data."
        for kind, owner, names in unsaved:
            if (kind == "data") == (difference.kind == "data"):
                cause = f"{owner} keeps state that is not saved ({names}). {_REMEDIES[kind]}"
                break
        return difference.verdict(f"{stopped}, and the resume differs.", cause)
    summary = f"stopped after {stop} and resumed in a new process: every piece of state is the same."
    notes = [
        f"{owner} starts {names} anew at a resume. That had no effect in these iterations."
        for _, owner, names in unsaved
    ]
    return _exact(first, f"{len(first['iterations'])} iterations, {summary}", notes)


def _judge_ranks(first: Trial, second: Trial, parts: list[Trial], ranks: list[int], stops: list[int]) -> Verdict:
    """Compare the `parts` of one run, each on its number of `ranks`, with the two unbroken runs."""
    for part, count, done in zip(parts, ranks, [0, *stops], strict=False):
        if _first_iteration(part) != done + 1:
            return _not_exact(f"the run was stopped after iteration {done}, and did not go on from there.")
        # Only the last part has reached the end of the run.
        difference = _first_difference(first, part if part is parts[-1] else {**part, "end": first["end"]})
        if difference:
            cause = _cause_among_ranks(first, second, part, difference)
            return difference.verdict(f"on {count} rank(s), the run differs from an unbroken one.", cause)
    summary = (
        f"{len(first['iterations'])} iterations on {', then '.join(map(str, ranks))} rank(s), stopped after "
        f"{' and '.join(map(str, stops))}: every piece of state is that of an unbroken run."
    )
    return _exact(first, summary, [f"this had no effect here, but {cause}." for cause in first["causes"]])


def _cause_among_ranks(first: Trial, second: Trial, part: Trial, difference: Difference) -> str:
    """Why a run depends on its ranks: what the trainer itself has noticed, else an attribute, else a guess."""
    if first["causes"]:
        return "; or ".join(first["causes"]) + "."
    # An attribute that has differed inside an iteration shows before the next.
    following = str(difference.iteration + 1)
    number = following if following in part["iterations"] else str(difference.iteration)
    for kind, owner, names in _unsaved(first, second, part, number):
        if (kind == "data") == (difference.kind == "data") and difference.kind != "metric":
            return f"{owner} keeps state ({names}). {_OWN_COPY} {_RANK_REMEDIES[kind]}"
    guess = "a hook or a module goes by the rank, or changes weights or gradients in a micro-batch."
    return _RANK_SUSPECTS.get(difference.kind, guess)


def _exact(first: Trial, summary: str, notes: list[str]) -> Verdict:
    """The verdict on a job whose runs agree. It still fails if it sets `async_save: overlap` and is unsafe for it."""
    lines = ["exact", summary, *(f"Note: {note}" for note in notes)]
    if first["written"] is None:  # Several ranks don't watch for writes.
        return Verdict(True, lines)
    if not first["written"]:
        return Verdict(True, [*lines, "The job is safe for async_save: overlap."])
    written = first_few(dict.fromkeys(first["written"]))
    unsafe = f"The job is not safe for async_save: overlap, since it changes {written} outside the optimizer's step."
    if first["uses_overlap"]:
        return _not_exact("the config sets async_save: overlap.", unsafe, "Use async_save: true.")
    return Verdict(True, [*lines, unsafe])


def _not_exact(heading: str, *details: str) -> Verdict:
    return Verdict(False, [f"not exact: {heading}", *details])


def _first_iteration(trial: Trial) -> int:
    return min(map(int, trial["iterations"]), default=0)


def _first_difference(expected: Trial, actual: Trial) -> Difference | None:
    """The earliest fingerprint of `actual` that is not as expected, or None if all are. Each is named `kind:piece`."""
    moments = [
        (int(number), when, expected["iterations"].get(number, {}).get(when, {}), record[when])
        for number, record in actual["iterations"].items()
        for when in ("before", "after")
    ]
    last = max(map(int, actual["iterations"]), default=0)
    moments.append((last, "at the end of the run, after", expected["end"], actual["end"]))
    for iteration, when, ours, theirs in moments:
        for key in {**ours, **theirs}:
            if ours.get(key) != theirs.get(key):
                return Difference(iteration, when, *key.split(":", 1))
    return None


def _unsaved(first: Trial, second: Trial, resumed: Trial, iteration: str) -> list[tuple[str, str, str]]:
    """Find the attributes on which the unbroken runs agree before an iteration, and the resumed one does not.

    Returns:
        For each object that has any: its kind, its name, and the attributes' names as text.
    """
    one, two, other = (trial["iterations"][iteration]["attributes"] for trial in (first, second, resumed))
    owners: dict[tuple[str, str], list[str]] = {}
    for key in one:
        if one[key] == two.get(key) != other.get(key):
            kind, _, rest = key.partition(":")
            owner, _, name = rest.rpartition(":")
            owners.setdefault((kind, owner), []).append(name)
    return [(kind, owner, first_few(names)) for (kind, owner), names in owners.items()]
