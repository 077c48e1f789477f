"""Logs to Weights & Biases.

wandb's client sends from a process of its own, so no step waits for it. But it confirms nothing, and when it is
killed it loses what it has buffered, which offline is nearly all. So the points stay in the files of the `Outbox`
until a client has ended well.
"""

from __future__ import annotations

import contextlib
import html
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ... import rng
from ...builder import HOOKS
from ...errors import EngineError, import_extra
from ...redaction import HIDDEN, hide, hide_in_source, is_secret_argument
from ...reporting.outbox import Head, Outbox, Point
from ..core import core_of
from .dashboard import OutboxHook, run_id_for

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_END_SECONDS = 30.0  # The longest that a run waits for the server, once its last checkpoint is saved.
_LATER = "Training goes on, and a resume sends what is missing."


@HOOKS.register_module()
@dataclass
class WandbHook(OutboxHook):
    """Logs curves, images, texts and the config to one W&B run, however often the run is resumed.

    W&B takes each step once, and only in order. A checkpoint may lie between two writes of one step, so a step is
    held back until the next begins or the run is finished. A resume skips the steps that W&B has. A server that
    refuses the run at its start is an `EngineError`; one that does not answer is a warning.

    Args:
        project: By default wandb's own setting, such as `WANDB_PROJECT`.
        entity: Likewise.
        tags: Likewise.
        run_name: By default the name of `work_dir`.
        mode: By default `WANDB_MODE`, else "online".
    """

    _SERVICE = "wandb"

    project: str | None = None
    entity: str | None = None
    run_name: str | None = None
    tags: list[str] | None = None
    mode: Literal["online", "offline"] | None = None

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        super()._engine_attach(trainer)
        self._run: Any = None  # wandb's. It is None on other ranks, and once the server or the client has failed.
        self._sent = -1  # The last step that W&B has, or that the client has been given.
        self._is_open = False  # Only on rank 0, from `before_run` to the run's end.
        # The numbers of the last step. They are the hook's state, for a resume on a node that has no outbox.
        self._last: list[Point] = []

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """Open the W&B run, and keep in the outbox the points up to the checkpoint that W&B lacks."""
        with rng.preserved():
            self._wandb = import_extra("wandb", "wandb")
            import_extra("PIL.Image", "wandb")
        if not trainer.world.is_main:
            return
        work_dir = core_of(trainer).checkpointer.work_dir
        self._outbox = Outbox(work_dir / "wandb" / f"unsent-{run_id_for('WandbHook', trainer)}-{self._file_name}")
        # The recipient is the folder of an offline client that has not ended well. All that it was given is sent
        # again, so `wandb sync` must skip its file.
        self._sent, killed_client = self._outbox.head
        if killed_client is not None:
            for file in (work_dir / "wandb" / Path(killed_client).name).glob("*.wandb"):
                file.rename(file.with_suffix(".killed"))
        with rng.preserved(), _command_line_hidden():
            run = self._run = self._open(trainer, work_dir)
        if run is not None and run.resumed:
            self._sent = max(self._sent, run.step - 1)
        client = Path(run.dir).parent.name if run is not None and run.offline else None
        self._outbox.reopen(Head(self._sent, client), trainer.iter)
        self._is_open = True
        self._has_queued_state = False

    def _open(self, trainer: EpochBasedTrainer, work_dir: Path) -> Any:
        """Start or resume wandb's run. Returns None if the server is away, which must not stop a preempted job."""
        try:
            run = self._wandb.init(
                project=self.project,
                entity=self.entity,
                name=hide(self.run_name or work_dir.resolve().name),
                tags=self.tags and [hide(tag) for tag in self.tags],
                mode=self.mode,
                dir=work_dir,
                id=trainer.run_id,
                resume="allow",
                reinit="create_new",
                config=dict(trainer.stored_cfg),
                allow_val_change=True,
                settings=self._wandb.Settings(
                    console="off", silent=True, finish_timeout=_END_SECONDS, finish_timeout_raises=True
                ),
            )
        except Exception as error:
            cause = f"Can't log to W&B: {_cause_of(error)}."
            if not re.search(r"timed? ?out|deadline exceeded", cause, re.IGNORECASE):
                raise EngineError(cause) from None
            trainer.logger.warning(f"{cause} {_LATER}")
            return None
        place = f"{run.id}, offline" if run.offline else run.url or run.id  # Offline, `url` prints a warning.
        trainer.logger.info(f"Logging to the W&B run {place}.")
        return run

    def _add(self, trainer: EpochBasedTrainer, points: list[Point]) -> None:
        if not self._is_open:
            return
        step = points[0].step
        self._queue(points)
        if points[0].kind == "number":
            self._last = [point for point in self._last if point.step == step] + points
        self._send(trainer, before=step)

    def _queue(self, points: list[Point]) -> None:
        """Put in the outbox what W&B can still take. The state goes first, since it is loaded after `before_run`."""
        if not self._has_queued_state:
            self._has_queued_state = True
            points = self._last + points
        self._outbox.add([point for point in points if point.step > self._sent])

    def _send(self, trainer: EpochBasedTrainer, before: float) -> None:
        """Give the client a row for each step before `before`. Of two points for one key, the first counts."""
        if self._run is None:
            return
        try:
            with rng.preserved():
                for step, points in groupby(self._outbox.take(before), lambda point: point.step):
                    row = {point.key: self._as_value(point) for point in reversed(list(points))}
                    self._run.log(row, step=step, commit=True)
                    self._sent = step
        except Exception as error:  # Its errors have no class in common.
            self._run = None
            trainer.logger.warning(f"W&B's client has failed: {_cause_of(error)}. {_LATER}")

    def _as_value(self, point: Point) -> Any:
        """What wandb takes for a point. It has no type for plain text, so a text becomes a page of HTML."""
        if point.kind == "image":
            return self._wandb.Image(str(self._outbox.folder / point.value))
        if point.kind == "text":
            page = f'<pre style="white-space: pre-wrap">{html.escape(point.value)}</pre>'
            return self._wandb.Html(page, data_is_not_path=True)
        return point.value

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        if self._is_open:
            self._outbox.drop_after(trainer.iter)

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        """Send the last step too, which was held back, and finish the W&B run."""
        if self._is_open:
            self._queue([])
            self._send(trainer, before=math.inf)
        self._end(trainer, exit_code=0)

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        """End the W&B run as failed. The last step stays held back, since a resume may add to it."""
        self._end(trainer, exit_code=1)

    def _end(self, trainer: EpochBasedTrainer, exit_code: int) -> None:
        """Finish wandb's run. Only if that works do the points that it was given leave the outbox's files."""
        run, self._run = self._run, None
        was_open, self._is_open = self._is_open, False
        if run is None or not was_open or core_of(trainer).interrupts.is_forced:
            return
        try:
            with rng.preserved():
                run.finish(exit_code)
        except Exception:  # It has timed out, or its process has had the job's signal too.
            trainer.logger.warning("W&B may lack the end of this run. A resume sends it.")
        else:
            self._outbox.rewrite(Head(self._sent))

    def state_dict(self) -> dict[str, Any]:
        """The last step's numbers. They have no time, so that equal runs have equal checkpoints."""
        return {"last": [[point.step, point.key, point.kind, point.value] for point in self._last]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last = [Point(*point) for point in state_dict["last"]]


@contextlib.contextmanager
def _command_line_hidden() -> Iterator[None]:
    """wandb sends `sys.argv`, and has no setting for it. So for the block it is without the secrets of any flag."""
    given = sys.argv
    sys.argv = [
        HIDDEN if is_secret_argument(given, index) else hide(hide_in_source(word, has_bare_values=True))
        for index, word in enumerate(given)
    ]
    try:
        yield
    finally:
        sys.argv = given


def _cause_of(error: Exception) -> str:
    """An error of wandb's as a part of our sentence, without credentials."""
    return hide(str(error)).strip().rstrip(".") or type(error).__name__
