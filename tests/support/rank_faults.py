"""Faults on two ranks that nothing supervises, as under srun: `rank_faults.py FOLDER name:parallel ...`.

Each rank is a fork of this process, which saves importing torch again, and runs the command line.
"""

import gc
import json
import os
import signal
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from engine import CheckpointProcessor, Hook

EXIT_LIMIT = 120


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def is_first_time(marker):
    """Also notes when the fault came."""
    if Path(marker).exists():
        return False
    Path(marker).touch()
    return True


@dataclass
class Fault(Hook):
    """Strikes one rank in the seventh iteration, once the save at the fourth is durable."""

    how: str
    marker: str
    rank: int = 1

    def after_train_iter(self, trainer):
        if trainer.iter != 6:
            return
        while not Path(trainer.work_dir, "iter_4.manifest.json").exists():
            time.sleep(0.01)
        if trainer.world.rank != self.rank or not is_first_time(self.marker):
            return
        if self.how == "raises":
            raise ValueError("a bad batch")
        if self.how == "hangs":
            while not Path(self.marker).with_name("gone").exists():
                time.sleep(0.05)
        elif self.how in ("waits_for_signal", "dawdles_after_signal"):
            while not trainer._engine_core.interrupts.pending():
                time.sleep(0.01)
            if self.how == "dawdles_after_signal":
                time.sleep(20)  # Less than torchrun's own 30 s.
        else:
            os.kill(os.getpid(), getattr(signal, self.how))


@dataclass
class FaultyWriter(CheckpointProcessor):
    """Strikes one rank in the save at the eighth iteration, when its files are written and not yet committed."""

    how: str
    marker: str
    rank: int = 1

    def save_checkpoints(self, snapshot, prefix):
        files = super().save_checkpoints(snapshot, prefix)
        if snapshot.meta["iter"] == 8 and int(os.environ["RANK"]) == self.rank and is_first_time(self.marker):
            if self.how == "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, "No space left on device")
        return files


def overrides(name, parallel, marker):
    writer = {"type": "rank_faults.FaultyWriter", "marker": marker, "rank": int(parallel == "fsdp")}
    if name in ("full_disk", "dies_saving"):
        return {"train.checkpoint.processor": {**writer, "how": "SIGKILL" if name == "dies_saving" else name}}
    hook = {"type": "rank_faults.Fault", "how": name.removeprefix("main_"), "marker": marker}
    options = {"train.hooks": [{**hook, "rank": 0 if name.startswith("main_") else 1}]}
    return options | ({"train.parallel.timeout": 8} if name in ("hangs", "main_SIGSTOP") else {})


def become_rank(rank, port, here, options):
    """The variables are those in srun's manual."""
    from jobs import config, write_config

    from engine.cli import main

    os.dup2(os.open(here / f"{rank}.err", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS="2", SLURM_STEP_ID="0")
    os.environ.update(SLURM_JOB_ID="7", SLURM_STEP_NODELIST="127.0.0.[1]", MASTER_PORT=str(port))
    sys.argv = ["engine", "train", str(write_config(here / f"{rank}.json", config(here / "run"))), "--device=cpu"]
    sys.argv += [f"--set={key}={json.dumps(value)}" for key, value in options.items()]
    main()


def play(folder, scenario):
    from rank_jobs import stack_options

    name, parallel = scenario.split(":")
    (here := folder / f"{name}-{parallel}").mkdir()
    options = {**stack_options(parallel, 8), **overrides(name, parallel, str(here / "struck"))}
    port, ranks, statuses = free_port(), {}, [None, None]
    for rank in range(2):
        if not (pid := os.fork()):
            become_rank(rank, port, here, options)
        ranks[pid] = rank
    deadline = time.monotonic() + EXIT_LIMIT
    while ranks and time.monotonic() < deadline:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            statuses[ranks.pop(pid)] = os.waitstatus_to_exitcode(status)
            (here / "gone").touch()
            for frozen in ranks if name == "main_SIGSTOP" else ():
                os.kill(frozen, signal.SIGKILL)
        time.sleep(0.02)
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    (here / "statuses.json").write_text(json.dumps(statuses))
    if (here / "struck").exists():
        print(f"{scenario}: {statuses}, {time.time() - (here / 'struck').stat().st_mtime:.1f} s after the fault")
        sys.stdout.flush()


if __name__ == "__main__":
    import torch._dynamo
    import torch.distributed.fsdp  # noqa: F401

    import engine.trainer  # noqa: F401

    gc.freeze()  # Else each fork spends seconds on collecting the modules when it exits.
    for each in sys.argv[2:]:
        play(Path(sys.argv[1]), each)
