"""Measures a rank's peak memory through a save and a resume, under DDP and under FSDP. Linux only.

    python tools/fsdp_memory.py

The model has 40 layers of 2048 x 2048, which with AdamW's two moments is 2.0 GB of state. One launch trains
two iterations and saves; a second resumes, trains two more and saves. DDP on 4 ranks needs about 17 GB.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH = 2048


def train(options: argparse.Namespace) -> None:
    """One rank of one launch."""
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    from engine import EpochBasedTrainer

    settings = {
        "work_dir": options.folder / "run",
        "max_iters": options.iterations,
        "resume": True,
        "parallel": options.parallel,
        "dataloader": {"batch_size_per_gpu": 2},
        "optimizer": {"type": "AdamW"},
        "checkpoint": {"period": {"max_checkpoint_num": 1}},
    }
    torch.manual_seed(0)
    trainer = EpochBasedTrainer(
        nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(options.layers))),
        cfg={"loss": "MSELoss", "train": settings},
        train_dataset=TensorDataset(torch.randn(256, WIDTH), torch.randn(256, WIDTH)),
        device="cpu",
    )
    trainer.train()
    peaks = trainer.world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    if trainer.world.is_main:
        (options.folder / "peaks.json").write_text(json.dumps(peaks))


def measure(parallel: str, options: argparse.Namespace) -> list[int]:
    """Each rank's peak resident size in bytes, over both launches."""
    launches = []
    with tempfile.TemporaryDirectory() as folder:
        for stage, iterations in (("save", 2), ("resume", 4)):
            command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command += [f"--nproc-per-node={options.ranks}", __file__, f"--layers={options.layers}"]
            command += [f"--parallel={parallel}", f"--iterations={iterations}", f"--folder={folder}"]
            variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            subprocess.run(command, env=variables, check=True)
            launches.append(json.loads(Path(folder, "peaks.json").read_text()))
            print(f"{parallel:<4} {stage:<6} GB by rank:", *(f"{peak / 1e9:.2f}" for peak in launches[-1]), flush=True)
    return [max(peaks) for peaks in zip(*launches, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=40)
    for name, kind in (("--parallel", str), ("--iterations", int), ("--folder", Path)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.parallel:
        train(options)
        return
    print(f"State: {options.layers * (WIDTH + 1) * WIDTH * 4 * 3 / 1e9:.2f} GB on {options.ranks} ranks", flush=True)
    ddp, fsdp = measure("ddp", options), measure("fsdp", options)
    ratio = max(fsdp) / min(ddp)
    print(f"FSDP's largest rank takes {max(fsdp) / max(ddp):.2f} of DDP's largest, and {ratio:.2f} of its smallest.")
    sys.exit(0 if ratio <= 0.5 else 1)


if __name__ == "__main__":
    main()
