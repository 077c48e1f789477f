"""Python runs this at its start if this folder is on PYTHONPATH, so that child processes have the GPUs too."""

import ctypes
import os

ctypes.CDLL(os.environ["SIMULATED_GPU"])  # Before torch, which asks only once whether there is CUDA.

import simulated_cuda  # noqa: E402
import simulated_nccl  # noqa: E402

simulated_cuda.install()
simulated_nccl.install()
