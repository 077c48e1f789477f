"""A job for the launcher, hooks that strike its ranks, and a ledger of what each has trained."""

import contextlib
import functools
import json
import os
import random
import signal
import time
from pathlib import Path

from faults import is_first_time
from global_jobs import assert_same_run, config
from jobs import saved, signal_now, write_config
from processes import ENGINE, LIMIT, call, run_script, wait_for

from engine import CheckpointProcessor, EpochBasedTrainer, Hook

_OBSERVERS = ("Ledger", "Strike", "DiesSaving", "Gate", "Stages")  # A calm run goes without these hooks.


class Temper(Hook):
    """Plain state that affects training."""

    def __init__(self):
        self.noise, self.losses, self.factor = random.Random(5), [], 1.0

    def after_micro_batch(self, trainer):
        trainer.train_outputs["loss"] = trainer.train_outputs["loss"] * self.factor

    def after_train_iter(self, trainer):
        self.losses = [*self.losses[-2:], trainer.train_outputs["loss"].item()]
        self.factor = 1 / (1 + sum(self.losses) / 10) + self.noise.random() / 10

    def before_train_epoch(self, trainer):
        self.factor *= 0.9

    def after_train_epoch(self, trainer):
        self.losses.reverse()

    def after_val(self, trainer):
        self.factor += trainer.metric_values["accuracy"] / 10


class Ledger(Hook):
    """Each rank appends a line to one file when it starts, and after each update."""

    _should_save = False

    def __init__(self, file):
        self.file = file

    def before_run(self, trainer):
        self._note(trainer, "start", trainer.iter)

    def after_optimizer_step(self, trainer):
        self._note(trainer, "update", trainer.iter + 1)

    def _note(self, trainer, what, iteration):
        line = {"what": what, "iter": iteration, "rank": trainer.world.rank, "ranks": trainer.world.size}
        with open(self.file, "a") as file:
            file.write(json.dumps(line | {"pid": os.getpid()}) + "\n")


def ledger(what=None):
    lines = Path("ledger").read_text().splitlines(keepends=True) if Path("ledger").exists() else []
    entries = [json.loads(line) for line in lines if line.endswith("\n")]
    return [each for each in entries if what in (None, each["what"])]


def repeats():
    """For each start of rank 0 after its first, how many updates that some rank had made are made again."""
    found, furthest = [], 0
    for each in ledger():
        if each["what"] == "update":
            furthest = max(furthest, each["iter"])
        elif each["rank"] == 0:
            found.append(furthest - each["iter"])
            furthest = each["iter"]
    return found[1:]


class Strike(Hook):
    """Each of `plan` is a stage, the value of `trainer.iter` there, and the rank that gets a signal there, once."""

    _should_save = False

    def __init__(self, plan, how="SIGKILL"):
        self.plan, self.how, self.folder = plan, how, os.getcwd()
        for stage in {stage for stage, _, _ in plan}:
            setattr(self, stage, lambda trainer, *_, stage=stage: self._strike(trainer, stage))

    def _strike(self, trainer, stage):
        here = [stage, trainer.iter, trainer.world.rank]
        if here in self.plan and is_first_time(f"{self.folder}/struck-{stage}-{here[1]}-{here[2]}"):
            signal_now(getattr(signal, self.how))


class DiesSaving(Hook):
    """Kills the first process that has written the files of iteration `at`, before it can commit them."""

    def __init__(self, at):
        write, marker = CheckpointProcessor.save_checkpoints, os.path.abspath("struck-saving")

        def write_and_die(processor, snapshot, prefix):
            files = write(processor, snapshot, prefix)
            if snapshot.meta["iter"] == at and is_first_time(marker):
                time.sleep(0.3)  # Training goes on meanwhile.
                os.kill(os.getpid(), signal.SIGKILL)
            return files

        CheckpointProcessor.save_checkpoints = write_and_die


class Gate(Hook):
    """Marks time before the iteration after `at`, until there is a file `open` or a signal."""

    _should_save = False

    def __init__(self, at):
        self.at, self.folder = at, os.getcwd()

    def before_train_iter(self, trainer):
        if trainer.iter == self.at:
            Path(self.folder, "waiting").touch()
            while not any(trainer.world.gather(self._may_pass(trainer))):
                time.sleep(0.02)

    def _may_pass(self, trainer):
        return Path(self.folder, "open").exists() or trainer._engine_core.interrupts.pending()


def rank_processes(launcher):
    """Each leads a session of its own."""
    import psutil  # Not above: `make test-gpu` does without it.

    found = set()
    for each in psutil.Process(launcher.pid).children(recursive=True):
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(each.pid) == each.pid and each.status() != psutil.STATUS_ZOMBIE:
                found.add(each.pid)
    return found


def strikes():
    return len(list(Path().glob("struck-*")))


def job(*hooks, options=None, name="job.json"):
    """Writes the config of a run in `run`: loader workers, batch norm, an EMA, plain state and pruned checkpoints."""
    own = {
        "train.dataloader.workers_per_gpu": 1,
        "train.checkpoint.period": {"save_strategy": "by_step", "interval": 4, "max_checkpoint_num": 2},
        "train.checkpoint.best": {"metric_key": "val_loss"},
        "train.hooks": [
            {"type": "EMAHook", "decay": 0.8},
            hook("Temper"),
            hook("Ledger", file=os.path.abspath("ledger")),
            *hooks,
        ],
    }
    settings = config("run")
    for key, value in (own | (options or {})).items():
        *sections, last = key.split(".")
        functools.reduce(lambda section, name: section.setdefault(name, {}), sections, settings)[last] = value
    return write_config(Path(name).absolute(), settings)


def hook(name, **arguments):
    return {"type": name if "." in name else f"{__name__}.{name}", **arguments}


def train(*flags, status=0, **variables):
    """Runs `job.json` on two ranks. Returns what the terminal shows."""
    run_script([*ENGINE, "train", "job.json", "--nproc=2", *flags], "log", status, **variables)
    return Path("log").read_text()


def _train_calmly(options, device):
    settings = json.loads(Path("job.json").read_text())
    settings["train"]["hooks"] = [each for each in settings["train"]["hooks"] if not each["type"].endswith(_OBSERVERS)]
    EpochBasedTrainer(cfg=settings, cfg_options=options, work_dir="calm", device=device).train()


def train_calmly(options=None, device="cpu"):
    """Runs `job.json` in the folder `calm`, as one process that nothing stops."""
    call(_train_calmly, options, device)


def assert_as_calm(folder="run", options=None, device="cpu"):
    """The run has the rows, the kept checkpoints and the bits of a calm one."""
    train_calmly(options, device)
    assert saved(folder) == saved("calm")
    assert_same_run(folder, "calm")


def wait_until(condition, process, log="log"):
    """While the process runs."""
    wait_for(lambda: condition() or process.poll() is not None, LIMIT)
    assert condition(), Path(log).read_text()[-4000:]
