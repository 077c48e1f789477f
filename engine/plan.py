"""What a run is going to do, decided once from its config and the place where it runs."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from . import torch_private
from .config.loading import LoadedConfig
from .config.paths import ConfigPath
from .config.schema import TrainSettings
from .distributed import launch
from .distributed.world import Mesh, World
from .errors import first_few

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class RunPlan:
    """The settings of a run, and all that follows from them. Every part of the core is built from it.

    It holds no state and no other part. What hooks decide, such as the length of a window, is not here, because a hook
    can be added after the trainer is built.
    """

    config: LoadedConfig
    train: TrainSettings  # The config's section of that name.
    place: ConfigPath  # The config's root, for errors.
    seed: int
    device: torch.device
    world: World
    mesh: Mesh  # How the config wants the model spread over the ranks.
    global_batch_size: int | None
    threads: int | None  # Those of a new run. None leaves torch's setting alone.
    deterministic: bool | Literal["warn"]
    autocast_type: torch.dtype | None
    param_type: torch.dtype | None  # What layers compute with under `parallel.param_dtype`.
    compile_options: dict[str, Any] | None  # None without `train.compile`.
    asks_for_cuda_graphs: bool  # Whether `train.compile` does.
    is_device_chosen: bool = True  # Whether the user has named the device.
    has_own_step: bool = False  # Whether `train_step` is overridden.
    keeps_modes: bool = False  # The trainer's attribute of that name.

    @property
    def is_global(self) -> bool:
        """Whether the run has a global batch."""
        return self.global_batch_size is not None

    @property
    def has_batch_loss(self) -> bool:
        """Whether the run's loss is one over the rows of a whole batch."""
        return self.config.settings.batch_loss is not None

    @property
    def has_cuda_graphs(self) -> bool:
        """Whether a step may run a CUDA graph, which writes its outputs and gradients to the same memory each time.

        Those that the user has compiled show from their first forward pass on.
        """
        return self.asks_for_cuda_graphs or (self.device.type == "cuda" and torch_private.has_cuda_graphs(self.device))


def make_plan(
    config: LoadedConfig, device: str | torch.device | None, *, has_own_step: bool = False, keeps_modes: bool = False
) -> RunPlan:
    """Choose the device, join the other ranks, and derive the rest from the config. A collective."""
    train = config.settings.train
    chosen = launch.choose_device(device)
    if _deterministic(train, chosen):  # cuBLAS reads this once, at its first use.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    world = launch.join(chosen, train.parallel.timeout)
    if world.size > 1 and "timeout" in train.parallel.model_fields_set:  # The user may have started the group.
        torch_private.set_timeout(None, train.parallel.timeout)
    plan = plan_for(config, chosen, world)
    return replace(plan, is_device_chosen=device is not None, has_own_step=has_own_step, keeps_modes=keeps_modes)


def plan_for(config: LoadedConfig, device: torch.device, world: World) -> RunPlan:
    """What the config means on this device and among these ranks. It changes nothing."""
    train = config.settings.train
    _check_parallel(train, world, config.place / "train" / "parallel")
    global_batch_size = train.dataloader.global_batch_size
    compile_options = {} if train.compile is True else None if train.compile is False else train.compile
    return RunPlan(
        config=config,
        train=train,
        place=config.place,
        seed=config.settings.seed,
        device=device,
        world=world,
        mesh=world.mesh(shards=max(world.size // train.parallel.replicas, 1) if train.parallel.type == "fsdp" else 1),
        global_batch_size=global_batch_size,
        # torchrun gives each rank one thread and a lone process takes every core, but the bits depend on the number.
        threads=train.threads or (1 if global_batch_size and device.type == "cpu" else None),
        deterministic=_deterministic(train, device),
        autocast_type=_TYPES.get(train.precision),
        param_type=_TYPES.get(train.parallel.param_dtype or ""),
        compile_options=compile_options,
        asks_for_cuda_graphs=device.type == "cuda" and _asks_for_cuda_graphs(compile_options or {}),
    )


def _deterministic(train: TrainSettings, device: torch.device) -> bool | Literal["warn"]:
    if train.deterministic is not None:
        return train.deterministic
    return "warn" if device.type == "cuda" else False


def _check_parallel(train: TrainSettings, world: World, place: ConfigPath) -> None:
    """Refuse settings of `train.parallel` that contradict each other, the precision or the number of ranks."""
    replicas = train.parallel.replicas
    if replicas > 1 and train.parallel.type != "fsdp":
        raise (place / "replicas").error("under DDP every rank is a replica. Take this out, or set `type: fsdp`.")
    if world.size > 1 and world.size % replicas:
        fitting = [str(each) for each in range(1, world.size + 1) if not world.size % each]
        raise (place / "replicas").error(
            f"{replicas} does not divide the {world.size} ranks. These do: {first_few(fitting, 12)}."
        )
    if train.parallel.param_dtype not in (None, train.precision):
        raise (place / "param_dtype").error(
            f"it is {train.parallel.param_dtype}, and train.precision is {train.precision}. Choose one."
        )


def _asks_for_cuda_graphs(options: dict[str, Any]) -> bool:
    if options.get("mode") in ("reduce-overhead", "max-autotune") or options.get("backend") == "cudagraphs":
        return True
    return bool((options.get("options") or {}).get("triton.cudagraphs"))
