"""Logs to Weights & Biases."""

from __future__ import annotations

import html
import math
import re
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ... import rng
from ...builder import HOOKS
from ...config.secrets import redact
from ...errors import ConfigError, EngineError, import_extra
from ...reporting.images import Pixels, as_png
from ...reporting.scalars import scalars
from ...reporting.wandb_journal import Entry, Journal
from ..core import core_of
from ..logger import LoggerHook
from ..traits import Traits

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_END_SECONDS = 30.0  # The longest that a run waits for the server, once its last checkpoint is saved.
_LATER = "Training goes on, and a resume sends what is missing."


@HOOKS.register_module()
@dataclass
class WandbHook(LoggerHook):
    """Logs curves, images, texts and the config to one W&B run, however often the run is resumed.

    W&B takes each step once, and only in order. A checkpoint may lie between two writes of one step, so a step is
    held back until the next begins or the run is finished. A resume skips the steps that W&B has.
    """

    project: str | None = None
    entity: str | None = None
    run_name: str | None = None
    tags: list[str] | None = None
    mode: Literal["online", "offline"] | None = None

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), service="wandb")

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        super()._engine_attach(trainer)
        self._run: Any = None
        self._journal: Journal | None = None
        self._has_caught_up = False
        self._last: list[Entry] = []  # The numbers of the last step, for a resume that has no journal.

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        with rng.preserved():
            self._wandb = import_extra("wandb", "wandb")
            import_extra("PIL.Image", "wandb")
        if not trainer.world.is_main:
            return
        if trainer.run_id is None:
            raise ConfigError("WandbHook must run after LoadCheckpointHook. Give it a priority above 30.")
        work_dir = core_of(trainer).checkpointer.work_dir
        journal = Journal(work_dir / "wandb" / f"unsent-{trainer.run_id}-{re.sub(r'[^A-Za-z0-9]', '_', self.name)}")
        if journal.client_dir is not None:  # Whatever is in its file is sent again, so `wandb sync` must skip it.
            for file in (journal.folder.parent / Path(journal.client_dir).name).glob("*.wandb"):
                file.rename(file.with_suffix(".killed"))
        with rng.preserved():
            self._run = self._open(trainer, work_dir)
        is_offline = self._run is not None and self._run.offline
        journal.client_dir = Path(self._run.dir).parent.name if is_offline else None
        if self._run is not None and self._run.resumed:
            journal.sent = max(journal.sent, self._run.step - 1)
        journal.entries = [entry for entry in journal.entries if journal.sent < entry.step <= trainer.iter]
        journal.rewrite()
        self._journal, self._sent, self._has_caught_up = journal, journal.sent, False

    def _open(self, trainer: EpochBasedTrainer, work_dir: Path) -> Any:
        """None if the server can't be reached, which must not keep a preempted run from going on."""
        wandb = self._wandb
        try:
            run = wandb.init(
                project=self.project,
                entity=self.entity,
                name=self.run_name or work_dir.resolve().name,
                tags=self.tags,
                mode=self.mode,
                dir=work_dir,
                id=trainer.run_id,
                resume="allow",
                reinit="create_new",
                config=dict(trainer.stored_cfg),
                allow_val_change=True,
                settings=wandb.Settings(
                    console="off", silent=True, finish_timeout=_END_SECONDS, finish_timeout_raises=True
                ),
            )
        except Exception as error:
            cause = f"Can't log to W&B: {_cause_of(error)}."
            if not re.search(r"timed? ?out|deadline exceeded", cause, re.IGNORECASE):
                raise EngineError(cause) from None
            trainer.logger.warning(f"{cause} {_LATER}")
            return None
        trainer.logger.info(f"Logging to the W&B run {run.url or run.id + ', offline'}.")
        return run

    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        self._add(trainer, [Entry(iteration, key, "number", value) for key, value in scalars(mode, values).items()])

    def write_image(self, trainer: EpochBasedTrainer, name: str, iteration: int, image: Pixels) -> None:
        if self._journal is not None and iteration > self._sent:
            self._add(trainer, [Entry(iteration, name, "image", self._journal.keep_image(as_png(image, "wandb")))])

    def write_text(self, trainer: EpochBasedTrainer, name: str, iteration: int, text: str) -> None:
        self._add(trainer, [Entry(iteration, name, "text", text)])

    def _add(self, trainer: EpochBasedTrainer, entries: list[Entry]) -> None:
        if self._journal is None or not entries:
            return
        self._note(entries)
        if numbers := [entry for entry in entries if entry.kind == "number"]:
            self._last = [entry for entry in self._last if entry.step == numbers[0].step] + numbers
        self._send(trainer, before=entries[0].step)

    def _note(self, entries: list[Entry]) -> None:
        assert self._journal is not None
        if not self._has_caught_up:  # The hook has its state only after `before_run`.
            entries, self._has_caught_up = self._last + entries, True
        self._journal.add([entry for entry in entries if entry.step > self._sent])

    def _send(self, trainer: EpochBasedTrainer, before: float) -> None:
        """Give the client the steps before that one. Of two entries for one key, the first counts."""
        assert self._journal is not None
        if self._run is None:
            return
        due = sorted((entry for entry in self._journal.entries if entry.step < before), key=lambda entry: entry.step)
        self._journal.entries = [entry for entry in self._journal.entries if entry.step >= before]
        try:
            with rng.preserved():
                for step, entries in groupby(due, lambda entry: entry.step):
                    row = {entry.key: self._as_value(entry) for entry in reversed(list(entries))}
                    self._run.log(row, step=step, commit=True)
                    self._sent = step
        except Exception as error:  # Its errors have no class in common.
            self._run = None
            trainer.logger.warning(f"W&B's client has failed: {_cause_of(error)}. {_LATER}")

    def _as_value(self, entry: Entry) -> Any:
        assert self._journal is not None
        if entry.kind == "image":
            return self._wandb.Image(str(self._journal.image_of(entry)))
        if entry.kind == "text":
            page = f'<pre style="white-space: pre-wrap">{html.escape(entry.value)}</pre>'
            return self._wandb.Html(page, data_is_not_path=True)
        return entry.value

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        if self._journal is not None:
            self._journal.entries = [entry for entry in self._journal.entries if entry.step <= trainer.iter]

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        if self._journal is not None:
            self._note([])
            self._send(trainer, before=math.inf)
        self._end(trainer, 0)

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self._end(trainer, 1)

    def _end(self, trainer: EpochBasedTrainer, exit_code: int) -> None:
        run, journal, self._run, self._journal = self._run, self._journal, None, None
        if run is None or journal is None or core_of(trainer).interrupts.is_forced:
            return
        try:
            with rng.preserved():
                run.finish(exit_code)
        except Exception:  # It has timed out, or its process has had the job's signal too.
            trainer.logger.warning("W&B may lack the end of this run. A resume sends it.")
        else:
            journal.sent, journal.client_dir = self._sent, None
            journal.rewrite()

    def state_dict(self) -> dict[str, Any]:
        return {"last": [list(entry) for entry in self._last]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last = [Entry(*entry) for entry in state_dict["last"]]


def _cause_of(error: Exception) -> str:
    return redact(str(error)).strip().rstrip(".") or type(error).__name__
