"""Draws the figure of `engine plot`, with a panel for each logged value and a colour for each run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from .. import ranges
from ..errors import EngineError, suggest
from ..hooks.watcher import TRAIN_LOSS
from ..redaction import safe_line
from ..reporting import incidents
from .curves import TIMES, Curves, Series

_COLUMNS = 3
_MAX_PANELS = 24
_MAX_TITLE = 80
_MAX_MARKERS = 40  # A curve with more points is drawn as a plain line.
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_TRAIN: Any = {"linewidth": 1.2, "alpha": 0.5}
_VAL: Any = {"linewidth": 1.6, "marker": "o", "markersize": 3}
_RESUME: Any = {"linestyle": "--", "linewidth": 1, "alpha": 0.7}
_BEST: Any = {"linestyle": "", "marker": "*", "markersize": 14, "markeredgecolor": "black", "markeredgewidth": 0.6}
_SKIPPED: Any = {"alpha": 0.15, "linewidth": 0}
# Each kind's name in the legend, and its marker at the top of a panel.
_INCIDENTS = {
    incidents.SPIKE: ("spike", "x"),
    incidents.RETRY: ("rollback", "<"),
    incidents.SKIP: ("rollback", "<"),
    incidents.GAVE_UP: ("gave up", "X"),
    incidents.BAD_SAMPLE: ("bad sample", "s"),
    incidents.DEAD_WORKER: ("dead worker", "d"),
    incidents.STALL: ("stall", "o"),
}
_INCIDENT: Any = {"linestyle": "", "markersize": 6, "fillstyle": "none"}


def draw(runs: Sequence[Curves], keys: Sequence[str]) -> Figure:
    """Draw the curves of some runs. All panels share the axis of iterations.

    Args:
        runs: The runs, in the order of their colours.
        keys: The values to draw. If it is empty, all are drawn but the times.

    Raises:
        EngineError: No run has one of the `keys`, or there is nothing or too much to draw.
    """
    panels = _panels(runs, keys)
    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    with rc_context(_STYLE):
        figure = Figure(figsize=(max(3.7 * columns, 7), 2.9 * rows + 0.3 + 0.2 * len(runs)), dpi=110)
        figure.set_layout_engine("constrained")
        first = None
        for index, (title, series) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, index, sharex=first)
            first = first or axes
            _draw_panel(axes, title, series, runs)
        _add_legends(figure, runs)
    return figure


def _panels(runs: Sequence[Curves], keys: Sequence[str]) -> dict[str, list[Series]]:
    """Choose the panels, each with its title and its series.

    Losses come first and learning rates last. The training and the validation loss share a panel.
    """
    found = dict.fromkeys(series for run in runs for series in run.points)
    known = {key for _, key in found}
    for key in keys:
        if key not in known:
            raise EngineError(f"--key: no run has logged {key!r}.{suggest(key, known)}")
    panels: dict[str, list[Series]] = {}
    for mode, key in found:
        is_optional = key in TIMES or (key == TRAIN_LOSS and ("train", "loss") in found)
        if key in keys or not (keys or is_optional):
            title = "loss" if key in ("val_loss", TRAIN_LOSS) else key
            panels.setdefault(title, []).append((mode, key))
    if not panels:
        raise EngineError("Only times have been logged. To draw them, pass --key iter_time.")
    if len(panels) > _MAX_PANELS:
        raise EngineError(f"There are {len(panels)} values to draw. Choose up to {_MAX_PANELS} with --key.")
    return dict(sorted(panels.items(), key=lambda item: (_is_rate(item[0]), "loss" not in item[0])))


def _is_rate(key: str) -> bool:
    return key.partition("/")[0] == "lr"


def _draw_panel(axes: Axes, title: str, series: list[Series], runs: Sequence[Curves]) -> None:
    """Draw each run's `series`, with its best checkpoint, its resumes and its incidents."""
    drawn = []
    for index, run in enumerate(runs):
        colour = f"C{index}"
        for mode, key in series:
            points = run.points.get((mode, key))
            if not points:
                continue
            style = _TRAIN if mode == "train" or key == TRAIN_LOSS else _VAL
            if len(points) == 1 or len(points) > _MAX_MARKERS:
                style = style | {"marker": "o" if len(points) == 1 else ""}
            axes.plot(list(points), list(points.values()), color=colour, label=key, **style)
            drawn += [value for value in points.values() if math.isfinite(value)]
            if mode == "val" and run.best and run.best.summary.iter in points:
                best = run.best.summary.iter
                axes.plot(best, points[best], color=colour, label="best", zorder=3, **_BEST)
        for iteration in run.resumes:
            axes.axvline(iteration, color=colour, label="resume", **_RESUME)
        _mark_incidents(axes, run, colour)
    # On a linear scale the first steps of a loss would flatten the rest.
    if ("loss" in title or "perplexity" in title) and drawn and min(drawn) > 0 and max(drawn) > 10 * min(drawn):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if max(drawn) < 1e3 * min(drawn) else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title(safe_line(title.replace("lr", "learning rate", 1) if _is_rate(title) else title, _MAX_TITLE))
    axes.set_xlabel("iteration")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)


def _marks_of(run: Curves) -> dict[tuple[str, str], list[int]]:
    """The iterations of a run's incidents, by the label and the marker that they are drawn with."""
    marks: dict[tuple[str, str], list[int]] = {}
    for each in run.incidents:
        if each.kind in _INCIDENTS:
            marks.setdefault(_INCIDENTS[each.kind], []).append(each.iter)
    return marks


def _mark_incidents(axes: Axes, run: Curves, colour: str) -> None:
    """Mark a run's incidents along the top of a panel, and shade the iterations that it has skipped."""
    for (label, marker), at in _marks_of(run).items():
        height = 0.88 if label == "spike" else 0.95  # Lower, since a rollback comes at the same iteration.
        top = axes.get_xaxis_transform()
        axes.plot(at, [height] * len(at), marker=marker, color=colour, label=label, transform=top, **_INCIDENT)
    for first, last in ranges.merged(skip for each in run.incidents for skip in each.skips):
        axes.axvspan(first - 1, last, color=colour, label="skipped", **_SKIPPED)


def _add_legends(figure: Figure, runs: Sequence[Curves]) -> None:
    """Add a legend of the runs above the panels, and one of the marks that they use below."""
    names = [
        Line2D([], [], color=f"C{index}", linewidth=4, label=safe_line(_label(run), 200))
        for index, run in enumerate(runs)
    ]
    figure.legend(handles=names, loc="outside upper left", frameon=False)
    modes = {mode for run in runs for mode, _ in run.points}
    marks = [
        ("training", _TRAIN, "train" in modes),
        ("validation", _VAL, "val" in modes),
        ("best checkpoint", _BEST | {"markersize": 11}, any(run.best for run in runs)),
        ("resume", _RESUME, any(run.resumes for run in runs)),
    ]
    colour = "C0" if len(runs) == 1 else "dimgray"
    kinds = dict.fromkeys(kind for run in runs for kind in _marks_of(run))
    marks += [(label, _INCIDENT | {"marker": marker}, True) for label, marker in kinds]
    handles: list[Any] = [Line2D([], [], color=colour, label=label, **style) for label, style, used in marks if used]
    if any(each.skips for run in runs for each in run.incidents):
        handles.append(Patch(color=colour, label="skipped", **_SKIPPED))
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)


def _label(run: Curves) -> str:
    """A run's name in the legend, with its best score if it has one."""
    if run.best is None:
        return run.name
    policy = run.best.policy
    return f"{run.name}  (best {policy.metric_key or 'score'} {policy.score:.4g} at iteration {run.best.summary.iter})"
