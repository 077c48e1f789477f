"""Builds the simulated GPU, on which the tests marked `cuda` run where there is no real one.

The simulation has tensors with `is_cuda`, pinned memory, a generator for each device, errors for mixed devices, late
copies on side streams, and NCCL by way of gloo. Its kernels are the CPU's, so it shows nothing of cuDNN, real NCCL,
CUDA graphs, races, memory or speed.
"""

import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).parent / "simulated_gpu"
IS_SIMULATED = "SIMULATED_GPU" in os.environ


def why_not_simulated():
    if torch.version.cuda or torch.version.hip or os.uname().sysname != "Linux":
        return "it needs the CPU build of torch, on Linux"
    return None if shutil.which("g++") else "it needs g++"


def build(folder):
    root = Path(torch.__file__).parent
    command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-w", SOURCE / "device.cpp", "-o", folder / "device.so"]
    command += [f"-I{root}/include", f"-L{root}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{root}/lib"]
    subprocess.run(command, check=True)


def variables(folder):
    """The environment in which a new Python has the GPUs that were built in `folder`."""
    folders = filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")])
    return {"SIMULATED_GPU": str(folder / "device.so"), "PYTHONPATH": os.pathsep.join(folders)}
