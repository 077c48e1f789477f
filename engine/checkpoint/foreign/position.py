"""Where in this run's data another trainer's checkpoint stands.

Other trainers count batches or updates, and this run's may have another size. So the position is carried over as whole
epochs, and the samples of the open one. Where a file does not record enough for that, its counts are read as this very
job's. If something else in the file then contradicts the result, it is refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import CheckpointError
from ..format.manifest import COUNTERS

# fp16's loss scaler skips some updates at the start, and then about one in 2,000. No optimizer counts those.
_SKIPPED_AT_FIRST = 20
_SKIPPED_SHARE = 0.001


class RunShape(NamedTuple):
    """What must be known of the run that goes on from another trainer's state."""

    epoch_length: int | None  # In batches.
    epoch_samples: int | None  # None unless an epoch is one pass over a dataset of known length.
    drop_last: bool
    window: int  # The batches of one update.
    samples_per_step: int
    hooks: Mapping[str, str]  # Each hook's class, by the hook's name.
    has_averages: bool
    max_epochs: int | None


class Position(NamedTuple):
    """The counters to go on with, and the samples of the open epoch that are consumed.

    With `is_assumed`, that holds only if the other trainer's batches had the size of this run's.
    """

    counters: dict[str, int]
    samples: int
    is_assumed: bool


def position_of(state: Mapping[str, Any], shape: RunShape) -> Position:
    """The position of `state`, which is a `ForeignCheckpoint.trainer_state` or a manager's.

    Raises CheckpointError if the file was trained with other batches, and does not record enough to convert its counts.
    """
    epoch, done, inner, updates = (state["counters"].get(name) for name in COUNTERS)
    if state.get("iter_counts_updates") and updates is None:
        updates = done
    size: float
    if epoch is None:
        epoch, inner, done = _as_in_this_run(state, shape)
        size, is_assumed = shape.samples_per_step, bool(done)
    elif inner is None:
        inner = _batches_beyond(epoch, done, shape)
        size, is_assumed = shape.samples_per_step, bool(inner)
    else:
        size, is_assumed = _batch_size(state, shape) if inner else (0, False)
    samples = round(inner * size)
    is_whole = bool(inner) and inner == state.get("epoch_length")
    inner = shape.epoch_length if is_whole and shape.epoch_length else _batches_done(samples, shape)
    # Some trainers save on an epoch's last batch, before they end the epoch.
    is_end_pending = state.get("epoch_end_pending") and shape.epoch_length
    if (is_whole or inner == shape.epoch_length) and not is_end_pending:
        epoch, inner, samples = epoch + 1, 0, 0
    if done is None:
        done = epoch * shape.epoch_length + inner if shape.epoch_length else max((updates or 0) * shape.window, inner)
    if updates is None:
        updates = done // shape.window
    return Position(dict(zip(COUNTERS, (epoch, done, inner, updates), strict=True)), samples, is_assumed)


def _batches_done(samples: int, shape: RunShape) -> int:
    """This run's `inner_iter` after `samples`. It is such that the epoch's length less it is what is left to train."""
    if shape.epoch_length and shape.epoch_samples:
        left = max(shape.epoch_samples - samples, 0) / shape.samples_per_step
        return shape.epoch_length - (math.floor(left) if shape.drop_last else math.ceil(left))
    batches = math.ceil(samples / shape.samples_per_step)
    return min(batches, shape.epoch_length or batches)


# A file that says which epoch is open, and how far


def _batch_size(state: Mapping[str, Any], shape: RunShape) -> tuple[float, bool]:
    """The samples behind each count of the file's `inner_iter`, and whether that is a mere assumption."""
    if state.get("batch_size"):
        return state["batch_size"], False
    epoch, done, inner, updates = (state["counters"].get(name) for name in COUNTERS)
    length = state.get("epoch_length")
    if not length and epoch and done and done > inner and (done - inner) % epoch == 0:
        length = (done - inner) // epoch
    ours = shape.samples_per_step * (shape.window if state.get("inner_counts_updates") else 1)
    if not length:
        if inner > (shape.epoch_length or inner):
            raise _refusal(f"is at batch {inner} of an epoch, and this run's epochs have {shape.epoch_length}")
        if state.get("counts_both") and not epoch and inner // shape.window != updates:
            raise _refusal(f"has made {updates} updates in {inner} batches, and here an update has {shape.window}")
        return ours, True
    if not shape.epoch_length or inner == length:
        return ours, inner != length
    sizes = _sizes_that_give(length, shape.epoch_samples) if shape.epoch_samples else range(0)
    if ours in sizes:
        return ours, len(sizes) > 1
    if len(sizes) > 1:
        raise _refusal(f"is inside an epoch of {length} batches, each of which had {sizes[0]} to {sizes[-1]} samples")
    # Where the data is other than it was, or an epoch is no pass over it, the same share of the epoch is left.
    return sizes[0] if sizes else shape.epoch_length * shape.samples_per_step / length, False


def _sizes_that_give(length: int, samples: int) -> range:
    """The batch sizes that cut `samples` into `length` batches, with or without a short last one."""
    largest = (samples - 1) // (length - 1) if length > 1 else samples
    return range(samples // (length + 1) + 1, largest + 1)


def _batches_beyond(epoch: int, done: int | None, shape: RunShape) -> int:
    """The batches of the open epoch, for a file that gives only its whole epochs and perhaps all its batches."""
    if done is None or not shape.epoch_length:
        return 0
    beyond = done - epoch * shape.epoch_length
    if 0 <= beyond <= shape.epoch_length:
        return beyond
    if epoch and done % epoch == 0:
        return 0
    raise _refusal(f"has done {done} batches in {epoch} whole epochs, and this run's epochs have {shape.epoch_length}")


# A file that has a count alone


def _as_in_this_run(state: Mapping[str, Any], shape: RunShape) -> tuple[int, int, int]:
    """The whole epochs, the batches of the open one and all batches that this run has at the file's count."""
    counters, length = state["counters"], shape.epoch_length
    named = state.get("named_epoch")
    count = counters.get("iter")
    is_updates = count is None or state.get("iter_counts_updates")
    unit = "updates" if is_updates else "batches"
    if count is None:
        count = state.get("steps") or counters.get("updates", 0)
    if not length:
        done = count * shape.window if is_updates else count
        return 0, done, done
    if is_updates:
        epoch, windows = divmod(count, math.ceil(length / shape.window))
        inner = windows * shape.window
    else:
        epoch, inner = divmod(count, length)
    if named is None and shape.max_epochs is not None and epoch >= shape.max_epochs:
        raise _refusal(f"has done {count} {unit}, which in this run are all of its {shape.max_epochs} epochs")
    if named is None:
        return epoch, inner, epoch * length + inner
    # The file's epoch may count from 0 or from 1, and may be over or not.
    ended = _epoch_ended_by(count, named, state, shape) if is_updates and inner else None
    if ended is not None:
        epoch, inner = ended, 0
    fits = named in ((epoch, epoch + 1) if inner else (epoch - 1, epoch))
    # A loop that saves no count of its own can go on from an epoch's end alone, so that is where it saves.
    their_inner = counters.get("inner_iter", inner if "iter" in counters else 0)
    if not fits or their_inner not in (inner, inner or length):
        raise _refusal(
            f"is of epoch {named} after {count} {unit}, which in this run are {epoch} epochs and {inner} batches"
        )
    return epoch, inner, epoch * length + inner


def _epoch_ended_by(updates: int, named: int, state: Mapping[str, Any], shape: RunShape) -> int | None:
    """The whole epochs of a loop that has saved after so many `updates` at the end of its epoch `named`, if it has.

    A loop may step on an epoch's short last window, carry it into the next epoch, or drop it.
    """
    length, window = shape.epoch_length or 0, shape.window
    may_lack = _SKIPPED_AT_FIRST + updates * _SKIPPED_SHARE if state.get("scalers") else 0
    for epochs in (named, named + 1):
        counts = (epochs * math.ceil(length / window), epochs * length // window, epochs * (length // window))
        if any(0 <= count - updates <= may_lack for count in counts):
            return epochs
    return None


def _refusal(finding: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {finding}. It does not record its batch size, so the samples that are left can't be known. "
        "Go on with the batch size, cumulative_iters and number of ranks that it had: from our first checkpoint on "
        "they may change. Or pass load_all_state=False (--weights-only) to start anew from its weights."
    )
