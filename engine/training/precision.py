"""How a run computes: its device, threads, mixed precision and deterministic kernels."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import rng
from ..config.schema import TrainSettings
from ..errors import ConfigError

_DRIVER = "/dev/nvidiactl"
_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def prepare(settings: TrainSettings) -> None:
    """Before CUDA starts, since cuBLAS reads this once."""
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def thread_count(settings: TrainSettings, device: torch.device) -> int | None:
    """torchrun gives each rank one thread, and a lone process takes every core. So a global batch needs a number."""
    return settings.threads or (1 if settings.dataloader.global_batch_size and device.type == "cpu" else None)


@contextlib.contextmanager
def threads(count: int | None) -> Iterator[None]:
    if count is None or count == (found := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(found)


class Precision:
    """How a run computes. It changes torch's settings only inside its `with` blocks."""

    def __init__(self, settings: TrainSettings, device: torch.device, model: nn.Module, *, is_chosen: bool) -> None:
        """`is_chosen` says that the user has named the device."""
        self._type, self._device = _TYPES.get(settings.precision), device
        self._deterministic, self._is_chosen = settings.deterministic, is_chosen
        self.thread_count = thread_count(settings, device)
        self._layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        # Their dropout has a generator inside cuDNN, which nothing can save.
        self.reseeds = device.type == "cuda" and bool(settings.deterministic) and bool(self._layers)
        # A CUDA graph writes its outputs and gradients to the same memory each time that it runs.
        options = settings.compile if isinstance(settings.compile, dict) else {}
        self.has_graphs = device.type == "cuda" and (
            options.get("mode") in ("reduce-overhead", "max-autotune")
            or options.get("backend") == "cudagraphs"
            or bool((options.get("options") or {}).get("triton.cudagraphs"))
        )
        self.is_mixed = self._type is not None

    def describe(self, logger: logging.Logger) -> None:
        device = self._device
        name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        logger.info(
            f"Training on {device}{name}, with {torch.get_num_threads()} thread(s) and torch {torch.__version__}."
        )
        has_driver = os.path.exists(_DRIVER) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        if device.type == "cpu" and not self._is_chosen and has_driver:
            cause = "it can't start CUDA" if torch.version.cuda else "this is its build for the CPU"
            logger.warning(f"This machine has NVIDIA's driver, but torch uses no GPU: {cause}.")

    def before_step(self) -> None:
        """Only where `reseeds` or `has_graphs` says so."""
        if self.reseeds and any(layer.dropout and layer.training for layer in self._layers):
            rng.reseed_cudnn(self._device)
        if self.has_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._type) if self.is_mixed else contextlib.nullcontext()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Without autocast, for an update that `train_step` makes itself."""
        with torch.autocast(self._device.type, enabled=False):
            yield
        torch.clear_autocast_cache()  # Its casts are of the weights before the step.

    def threads(self) -> contextlib.AbstractContextManager[None]:
        return threads(self.thread_count)

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        with self.threads(), self._deterministic_kernels():
            yield

    @contextlib.contextmanager
    def _deterministic_kernels(self) -> Iterator[None]:
        if not self._deterministic:
            yield
            return
        was_on = torch.are_deterministic_algorithms_enabled()
        warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
        benchmarked, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        torch.use_deterministic_algorithms(True, warn_only=self._deterministic == "warn")
        try:
            yield
        except RuntimeError as error:
            if "does not have a deterministic implementation" not in str(error) or isinstance(error, ConfigError):
                raise
            raise ConfigError(
                f"{str(error).partition(' does not have')[0]} has no deterministic kernel. Set train.deterministic to "
                "warn to allow it. A resume is then not exact."
            ) from error
        finally:
            torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
            torch.backends.cudnn.benchmark = benchmarked
