"""From the fingerprints of a few runs to a verdict. Pure functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import first_few

Trial = Mapping[str, Any]

_REMEDIES = {
    "hook": "Return it from the hook's state_dict, and take it back in load_state_dict.",
    "module": "Make it a persistent buffer, or return it from the module's get_extra_state.",
    "data": "Derive it from the index, the epoch (set_epoch) and the global RNG, or give the dataset a state_dict.",
    "trainer": "Keep it in a hook that has a state_dict, or in a buffer of the model.",
}
_SUSPECTS = {
    "data": "the dataset, sampler or collator keeps state that is not saved, perhaps in a worker. " + _REMEDIES["data"],
    "hook": "a hook's load_state_dict does not restore all that its state_dict returns.",
    "rng": "some code draws random numbers only once in a process, such as when it fills a cache.",
    "optimizer": "the optimizer or the scheduler keeps state that its state_dict leaves out.",
    "metric": "the validation data or a metric keeps state that is not saved.",
}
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


@dataclass(frozen=True)
class Difference:
    """The first piece of state in which two runs differ."""

    iteration: int
    when: str
    kind: str
    piece: str

    def __str__(self) -> str:
        return f"The first difference is {self.when} iteration {self.iteration}, in {self.piece}."


@dataclass(frozen=True)
class Verdict:
    """What `check-resume` prints, and whether the job has passed."""

    passed: bool
    lines: list[str]


NO_GLOBAL_BATCH = Verdict(
    False,
    [
        "not exact: the job has no global batch, so its batches and its sums depend on the number of ranks.",
        "Set train.dataloader.global_batch_size.",
    ],
)


def choose_stops(unbroken: Trial, count: int) -> list[int]:
    """Points where the loop can save, spread over the run: inside an epoch if possible, as that is the harder case."""
    records = {int(number): record for number, record in unbroken["iterations"].items()}
    points = {number for number, record in records.items() if record["can_stop"] and number < len(records)}
    chosen: set[int] = set()
    for index in range(min(count, len(points))):
        aim = (0.6 if count == 1 else (index + 1) / (count + 1)) * len(records)
        chosen.add(min(sorted(points - chosen), key=lambda each: (records[each]["ends_epoch"], abs(each - aim))))
    return sorted(chosen)


def unrepeatable(first: Trial, second: Trial) -> Verdict | None:
    if (difference := first_difference(first, second)) is None:
        return None
    if difference.kind == "data":
        cause = "the data depends on the clock, an unseeded generator, or the order of a set or of a folder's files."
    else:
        cause = "some code uses the clock, an unseeded generator or the order of a set."
        cause += " On a GPU, set train.deterministic: true." if first["device"] != "cpu" else ""
    return Verdict(
        False,
        [
            "not exact: the job is not repeatable at all. Two unbroken runs differ.",
            str(difference),
            f"Likely cause: {cause}",
        ],
    )


def judge(first: Trial, second: Trial, resumed: Trial, stop: int) -> Verdict:
    went_on_at = min(map(int, resumed["iterations"]), default=0)
    if went_on_at != stop + 1:
        return Verdict(False, [f"not exact: the run was stopped after iteration {stop}, and did not go on from there."])
    unsaved = _unsaved(first, second, resumed, str(went_on_at))
    if difference := first_difference(first, resumed):
        likely = [found for found in unsaved if (found[0] == "data") == (difference.kind == "data")]
        if likely:
            kind, owner, names = likely[0]
            cause = f"{owner} keeps state that is not saved ({first_few(names)}). {_REMEDIES[kind]}"
        else:
            cause = _SUSPECTS.get(
                difference.kind, "a hook or a module keeps state that is not saved, perhaps in a global."
            )
        return Verdict(
            False,
            [
                f"not exact: the run was stopped after iteration {stop}, and the resume differs.",
                str(difference),
                f"Likely cause: {cause}",
            ],
        )
    lines = [
        "exact",
        f"{len(first['iterations'])} iterations, stopped after {stop} and resumed in a new process: "
        "every piece of state is the same.",
    ]
    lines += [
        f"Note: {owner} starts {first_few(names)} anew at a resume. That had no effect in these iterations."
        for _, owner, names in unsaved
    ]
    return _with_overlap(first, lines)


def judge_ranks(
    first: Trial, second: Trial, lives: Sequence[Trial], ranks: Sequence[int], stops: Sequence[int]
) -> Verdict:
    """`lives` are the parts of one run, each on its number of `ranks`."""
    for life, count, done in zip(lives, ranks, [0, *stops], strict=True):
        if min(map(int, life["iterations"]), default=0) != done + 1:
            return Verdict(
                False, [f"not exact: the run was stopped after iteration {done}, and did not go on from there."]
            )
        if difference := first_difference(first, life if life is lives[-1] else {**life, "end": first["end"]}):
            cause = _cause_among_ranks(first, second, life, difference)
            heading = f"not exact: on {count} rank(s), the run differs from an unbroken one."
            return Verdict(False, [heading, str(difference), f"Likely cause: {cause}"])
    lines = [
        "exact",
        f"{len(first['iterations'])} iterations on {', then '.join(map(str, ranks))} rank(s), stopped after "
        f"{' and '.join(map(str, stops))}: every piece of state is that of an unbroken run.",
    ]
    return _with_overlap(first, lines + [f"Note: this had no effect here, but {each}." for each in first["causes"]])


def _cause_among_ranks(first: Trial, second: Trial, life: Trial, difference: Difference) -> str:
    if first["causes"]:
        return "; or ".join(first["causes"]) + "."
    # An attribute that has differed inside an iteration shows before the next.
    if (number := str(difference.iteration + 1)) not in life["iterations"]:
        number = str(difference.iteration)
    for kind, owner, names in _unsaved(first, second, life, number):
        if (kind == "data") == (difference.kind == "data") and difference.kind != "metric":
            return f"{owner} keeps state ({first_few(names)}). {_OWN_COPY} {_RANK_REMEDIES[kind]}"
    return _RANK_SUSPECTS.get(
        difference.kind, "a hook or a module goes by the rank, or changes weights or gradients in a micro-batch."
    )


def _with_overlap(first: Trial, lines: list[str]) -> Verdict:
    if first["written"] is None:
        return Verdict(True, lines)
    if not (written := list(dict.fromkeys(first["written"]))):
        return Verdict(True, [*lines, "The job is safe for async_save: overlap."])
    unsafe = (
        "The job is not safe for async_save: overlap, "
        f"since it changes {first_few(written)} outside the optimizer's step."
    )
    if first["uses_overlap"]:
        return Verdict(False, ["not exact: the config sets async_save: overlap.", unsafe, "Use async_save: true."])
    return Verdict(True, [*lines, unsafe])


def first_difference(expected: Trial, actual: Trial) -> Difference | None:
    for iteration, when, ours, theirs in _moments(expected, actual):
        for key in {**ours, **theirs}:
            if ours.get(key) != theirs.get(key):
                return Difference(iteration, when, *key.split(":", 1))
    return None


def _moments(expected: Trial, actual: Trial) -> Iterator[tuple[int, str, Mapping[str, str], Mapping[str, str]]]:
    last = 0
    for number, record in actual["iterations"].items():
        last = int(number)
        for when in ("before", "after"):
            yield last, when, expected["iterations"].get(number, {}).get(when, {}), record[when]
    yield last, "at the end of the run, after", expected["end"], actual["end"]


def _unsaved(first: Trial, second: Trial, resumed: Trial, iteration: str) -> list[tuple[str, str, list[str]]]:
    """Attributes on which the unbroken runs agree, and the resumed one does not: their kind, owner and names."""
    one, two, other = (trial["iterations"][iteration]["attributes"] for trial in (first, second, resumed))
    owners: dict[tuple[str, str], list[str]] = {}
    for key in one:
        if one[key] == two.get(key) != other.get(key):
            kind, _, rest = key.partition(":")
            owner, _, name = rest.rpartition(":")
            owners.setdefault((kind, owner), []).append(name)
    return [(kind, owner, names) for (kind, owner), names in owners.items()]
