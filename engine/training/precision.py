"""How a run computes: its device, threads, mixed precision, deterministic kernels, and what it computes twice."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import rng
from ..config.schema import TrainSettings
from ..distributed.parallel import Parallel
from ..errors import ConfigError
from ..wrappers import unwrap
from .casts import Casts
from .recompute import recomputing

_DRIVER = "/dev/nvidiactl"
_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def param_dtype(settings: TrainSettings) -> torch.dtype | None:
    return _TYPES.get(settings.parallel.param_dtype or "")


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

    def __init__(
        self,
        settings: TrainSettings,
        device: torch.device,
        parallel: Parallel,
        recomputed: list[nn.Module],
        *,
        is_chosen: bool,
    ) -> None:
        """`is_chosen` says that the user has named the device."""
        model = self._model = unwrap(parallel.model)
        self._parallel, self._recomputed, self._tf32, self._is_attached = parallel, recomputed, settings.tf32, False
        self._casts = None if (narrow := param_dtype(settings)) is None else Casts(narrow, swaps=not parallel.sharded)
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
        if self._recomputed:
            logger.info(f"Activation checkpointing computes {len(self._recomputed)} layers twice.")
        if self._parallel.sharded and self.is_mixed and self._casts is None:
            self._warn_of_copy(logger)

    def _warn_of_copy(self, logger: logging.Logger) -> None:
        name = next(name for name, dtype in _TYPES.items() if dtype is self._type)
        if wide := sum(each.numel() for each in self._model.parameters() if each.dtype is torch.float32):
            size = f"{2 * wide / 1e9:.1f} GB" if wide >= 5e8 else f"{math.ceil(2 * wide / 1e6)} MB"
            logger.warning(
                f"Under FSDP in {name} without train.parallel.param_dtype, autocast keeps a copy of the weights "
                f"between the forward and the backward pass: up to {size} on every rank. "
                f"`param_dtype: {name}` avoids that, and gives other bits."
            )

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
        with self.threads(), self._deterministic_kernels(), self._tf32_kernels(), self._attached():
            yield

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        """Between the trainer's calls the model is the user's plain one. An evaluation may come inside training."""
        with contextlib.ExitStack() as stack:
            if not self._is_attached:
                self._is_attached = True
                stack.callback(setattr, self, "_is_attached", False)
                stack.enter_context(recomputing(self._recomputed, self._casts, self._parallel.compile))
                if self._casts is not None:
                    stack.enter_context(self._casts.attached(self._model))
            yield

    @contextlib.contextmanager
    def _tf32_kernels(self) -> Iterator[None]:
        """torch has an old and a new switch. The old sets both, and can't be read where they disagree."""
        backends: Any = torch.backends
        with contextlib.ExitStack() as stack:
            if self._tf32 is not None:
                for new in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
                    stack.callback(setattr, new, "fp32_precision", new.fp32_precision)
                for old, usual in ((backends.cuda.matmul, False), (backends.cudnn, True)):
                    found = usual
                    with contextlib.suppress(RuntimeError):
                        found = old.allow_tf32
                    stack.callback(setattr, old, "allow_tf32", found)
                    old.allow_tf32 = self._tf32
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
