"""Runs the program that has started a run, and takes its trainer over for a replay."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ...checkpoint.history.folders import CONFIG, own_records
from ...config.loading import LoadedConfig, load_config
from ...config.tree import Config
from ...errors import CheckpointError, ConfigError, EngineError, as_shown
from ...setup.takeover import taken_over
from ...storage.location import Location
from ...trainer import EpochBasedTrainer
from ...training.start import StartOptions
from ..scratch import confine_config
from .route import Route, find_route, holds_run
from .run import Wanted, look


class _Done(BaseException):
    """Ends a program that only builds a trainer and trains it."""


class _Job(NamedTuple):
    """What is known of a trainer that the program has built."""

    cfg: Config
    work_dir: str  # Its own, in place of which it has the scratch folder.
    route: Route | ConfigError  # The error matters only if this is the one that trains.


def replay(program: Callable[[], object], wanted: Wanted, *, script: str | None) -> None:
    """Run a program that builds a trainer, and in place of its first `train()` replay an iteration.

    If the program is the user's `script`, the process ends there. Not even its `finally` or `atexit` may go on, since
    they often save the model, which would replace the run's with the replay's.
    """
    with tempfile.TemporaryDirectory(prefix="engine-replay-") as scratch:
        try:
            with taken_over(_Replayer(wanted, scratch, is_script=script is not None)):
                program()
        except _Done:
            return
        except SystemExit as end:
            if end.code:
                raise
        except CheckpointError as error:
            if script is None or scratch not in str(error):
                raise
            raise ConfigError(
                f"{script} reads its run's folder before it trains, but in a replay a trainer's work_dir is an empty "
                f"one. Give the checkpoint's whole path, or leave that step out. {error}"
            ) from error
    raise ConfigError(f"{script} has ended without a call of train(), so there is nothing to replay.")


@contextlib.contextmanager
def _ending_the_process(scratch: str) -> Iterator[None]:
    """Exit after the block as the command line would, but without unwinding the stack."""
    status = 1
    try:
        yield
        status = 0
    except EngineError as error:
        print(as_shown(error), file=sys.stderr)
    except (Exception, KeyboardInterrupt):
        sys.excepthook(*sys.exc_info())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


class _Replayer:
    """Has the program build its trainers for a scratch folder, with the skips and the limits that the run had."""

    def __init__(self, wanted: Wanted, scratch: str, *, is_script: bool) -> None:
        self._wanted, self._scratch, self._is_script = wanted, scratch, is_script
        self._jobs: list[_Job] = []
        self.device = wanted.device

    def load_config(
        self,
        file: Any,
        mapping: Mapping[str, Any] | None,
        options: Mapping[str, Any] | None,
        modify: Callable[[Config], Config | None] | None,
        arguments: Mapping[str, Any],
    ) -> LoadedConfig:
        """Find the route with the job's own config, and return the config that takes it."""
        wanted = self._wanted
        options = {**(options or {}), **wanted.options}
        arguments = {key: value for key, value in arguments.items() if key not in wanted.options}
        own = load_config(file, mapping, options, modify, arguments)
        is_stored = file is not None and Path(file).name == CONFIG and CONFIG in own_records(Path(file).parent)
        work_dir = str(Path(file).parent if is_stored else own.settings.train.work_dir)
        route: Route | ConfigError
        try:
            route = find_route(wanted.folder or Location.parse(work_dir), wanted.target, own.settings.train)
        except ConfigError as error:
            route = error

        def confine(_: Config) -> Config:
            confine_config(own.cfg)
            if isinstance(route, Route):
                own.cfg.train.skip_iters = list(map(list, route.skips))
                own.cfg.train.update(route.limits_after(wanted.target - 1))
            return own.cfg

        confined = load_config(file, mapping, options, confine, {"train.work_dir": self._scratch})
        self._jobs.append(_Job(confined.cfg, work_dir, route))
        return confined

    def train(self, trainer: EpochBasedTrainer, options: StartOptions) -> NoReturn:
        with _ending_the_process(self._scratch) if self._is_script else contextlib.nullcontext():
            route = self._route_of(trainer)
            trainer.work_dir = trainer.world.broadcast(self._scratch)
            with taken_over(None), contextlib.ExitStack() as stack:
                found = look(trainer, options, route, self._wanted, stack)
            if found is not None:
                self._wanted.show(found)
        raise _Done

    def _route_of(self, trainer: EpochBasedTrainer) -> Route:
        """Refuses a trainer whose run is not the one that is wanted, as in a script with two stages."""
        job, folder = next(each for each in self._jobs if each.cfg is trainer.cfg), self._wanted.folder
        is_moved = os.path.realpath(trainer.work_dir) != os.path.realpath(self._scratch)
        work_dir = str(trainer.work_dir) if is_moved else job.work_dir
        if is_moved and folder is None:
            raise ConfigError(f"The script sets work_dir after it has built the trainer. Add: --work-dir {work_dir}")
        if isinstance(job.route, ConfigError):
            raise job.route
        own = Location.parse(work_dir).absolute()
        is_named = folder is None or str(own) == str(folder) or job.route.work_dir == work_dir
        if self._is_script and not is_named and holds_run(own):
            raise ConfigError(
                f"The script's first train() is that of the run in {work_dir}, and not of the one in {folder}. Give it "
                "arguments with which it trains that one first."
            )
        return job.route
