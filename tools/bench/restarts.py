"""The GPT job on two CPU ranks that are killed: under the launcher, and under `torchrun --max-restarts`."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from engine import EpochBasedTrainer, Hook
from engine.checkpoint.tools.inspection import list_run
from engine.reporting.goodput import goodput_of

from .estimate import Estimate
from .healing import JOB, train_gpt
from .ledger import Ledger, Update, updates_in
from .setting import FULL, QUICK, Row, Setting
from .timing import Turns, paired, ratios

_ROOT = Path(__file__).parents[2]
_OURS = ["-m", "engine", "train", "--nproc=2"]
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
_TORCHRUN += ["--max-restarts=1000", "-m", "engine", "train"]
_SECONDS_BETWEEN_KILLS = 20.0


class _Launch:
    """The job under a launcher, in a folder of its own."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process, self.folder = process, folder

    def updates(self) -> list[Update]:
        return updates_in(self.folder / "ledger")

    def await_updates(self, are_enough: Callable[[list[Update]], bool]) -> list[Update]:
        while not are_enough(updates := self.updates()):
            if self.process.poll() is not None:
                raise RuntimeError(f"The job has ended:\n{(self.folder / 'console.log').read_text()}")
            time.sleep(0.05)
        return updates

    def kill_rank(self, which: int) -> None:
        """One of the two that have trained last, by the order of their start."""
        pids = list(dict.fromkeys(each.pid for each in reversed(self.updates())))[:2]
        with contextlib.suppress(ProcessLookupError):
            os.kill(sorted(pids)[which % 2], signal.SIGKILL)


@contextlib.contextmanager
def _launched(setting: Setting, command: list[str], *options: str) -> Iterator[_Launch]:
    folder = Path(tempfile.mkdtemp(dir=setting.folder)).absolute()
    hooks = json.dumps([{"type": f"{Ledger.__module__}.Ledger", "file": str(folder / "ledger")}])
    options += (f"train.hooks={hooks}", f"model.width={min(128, setting.sizes.model_width)}")
    arguments = [str(JOB), "--device=cpu", f"--work-dir={folder / 'run'}", *(f"--set={each}" for each in options)]
    with (folder / "console.log").open("w") as log, _python([*command, *arguments], log.fileno()) as process:
        try:
            yield _Launch(process, folder)
        finally:
            process.terminate()


def _python(arguments: list[str], output: int | None = None) -> subprocess.Popen[bytes]:
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, *arguments], cwd=_ROOT, env=variables, stdout=output, stderr=output)


def _restart_seconds(setting: Setting, command: list[str], victims: Iterator[int]) -> float:
    with _launched(setting, command, "train.checkpoint.period.interval=5") as launch:
        old = {each.pid for each in launch.await_updates(lambda updates: len(updates) >= 2 * 8)}
        killed_at = time.monotonic()
        launch.kill_rank(next(victims))
        updates = launch.await_updates(lambda updates: updates[-1].pid not in old)
        return next(each.time for each in updates if each.pid not in old) - killed_at


def measure_restart(setting: Setting) -> Iterator[Row]:
    """Each round starts both anew, and kills rank 0 or rank 1 in turn."""
    theirs, ours = "From a kill to the next update, under torchrun", "under the launcher"
    contenders = {
        name: partial(_restart_seconds, setting, command, itertools.count())
        for name, command in ((theirs, _TORCHRUN), (ours, _OURS))
    }
    yield from ratios([paired(contenders, 2 * setting.sizes.few_rounds)], theirs, {ours: 0.15})


def _goodput(setting: Setting, label: str, command: list[str], interval: int, target: float | None = None) -> Row:
    """The figure is the share that is lost, since a target is an upper limit."""
    updates = 600 if setting.sizes == FULL else setting.sizes.steps
    options = f"train.checkpoint.period.interval={interval}", f"train.max_updates={updates}"
    with _launched(setting, command, *options) as launch:
        launch.await_updates(lambda updates: len(updates) >= 2)
        for kills in itertools.count():
            with contextlib.suppress(subprocess.TimeoutExpired):
                if launch.process.wait(_SECONDS_BETWEEN_KILLS):
                    raise RuntimeError(f"The job has failed:\n{(launch.folder / 'console.log').read_text()}")
                break
            launch.kill_rank(kills)
        use = list_run(str(launch.folder / "run"))["time_use"]
    lost = 100 * (1 - (goodput_of(use) or 0))
    return Row(label, Estimate.once(lost), f"{kills} kills in {use['total']:.0f} s", target, "%")


def measure_goodput(setting: Setting) -> Iterator[Row]:
    yield _goodput(setting, f"Time lost with a kill every {_SECONDS_BETWEEN_KILLS:g} s: the launcher", _OURS, 50, 10)
    for interval in (3, 10, 30) if setting.sizes == FULL else (10,):
        yield _goodput(setting, f"torchrun, saving every {interval} updates", _TORCHRUN, interval)


_UNARMED, _ARMED = "An update on two ranks, with no survivor's save", "with that armed"
_WITH_HOOK = "and with a hook of the user's in after_train_iter"


class _Count(Hook):
    count = 0

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self.count += 1


def measure_step(setting: Setting) -> Iterator[Row]:
    arguments = [str(setting.folder.absolute()), str(setting.sizes == QUICK)]
    with _python(["-m", "engine", "launch", "--nproc=2", "-m", __name__, *arguments], sys.stdout.fileno()) as process:
        if process.wait():
            raise RuntimeError(f"The job has failed:\n{(setting.folder / 'console.log').read_text()}")
    yield from ratios(
        [json.loads((setting.folder / "rounds.json").read_text())], _UNARMED, {_ARMED: 1.02, _WITH_HOOK: 1.02}
    )


def _time_steps(folder: Path, *, is_quick: bool) -> None:
    """On each rank. A run that does not save on a signal does not save for a dead rank either."""
    setting = Setting(QUICK if is_quick else FULL, torch.device("cpu"), folder, others=False)
    turns = {
        _UNARMED: Turns(partial(train_gpt, setting, "unarmed", {"train.checkpoint.on_signal": False})),
        _ARMED: Turns(partial(train_gpt, setting, "armed", {})),
        _WITH_HOOK: Turns(partial(train_gpt, setting, "hook", {"train.hooks": [{"type": _Count}]})),
    }
    rounds = paired(turns, 14 * setting.sizes.rounds, collects=False)
    if os.environ["RANK"] == "0":
        (folder / "rounds.json").write_text(json.dumps(rounds))


if __name__ == "__main__":
    _time_steps(Path(sys.argv[1]), is_quick=sys.argv[2] == "True")
