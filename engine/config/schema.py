"""The keys of a config, with their types and defaults.

Each section is a pydantic model, and `Settings` is the root. The docstring below a field is what the reference and
editors show. A `Component` is only known to be a mapping here: its arguments are checked when it is built.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from .other_names import hint_for
from .paths import ConfigPath
from .secrets import as_found

_UNKNOWN: Final = "unknown_key"


def _whole(value: Any) -> Any:
    """Turn a whole float into an int, since `1e5` is how people write 100000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _from_shorthand(value: Any) -> Any:
    """Expand a name or a class alone to `{type: ...}`."""
    return {"type": value} if isinstance(value, (str, type)) or callable(value) else value


def _as_range(value: Any) -> Any:
    """Check a `[first, last]` of `skip_iters`."""
    ends = [_whole(each) for each in value] if isinstance(value, (list, tuple)) else []
    if len(ends) != 2 or any(type(each) is not int for each in ends) or not 1 <= ends[0] <= ends[1]:
        raise PydanticCustomError("range", "a range [first, last] of whole numbers from 1, with the smaller one first")
    return ends


Count = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Iterations = Annotated[list[int], BeforeValidator(_as_range)]
PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]
Component = Annotated[dict[str, Any], BeforeValidator(_from_shorthand, json_schema_input_type=dict[str, Any] | str)]
HookShorthand = dict[str, Any] | bool | None


class Section(BaseModel):
    """The base of the config's validated sections."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any) -> Any:
        """Refuse an unknown key with a hint, and let a key without a value mean its default."""
        if not isinstance(content, Mapping):
            return content
        for key in content:
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise PydanticCustomError(_UNKNOWN, _UNKNOWN, {"key": key, "hint": hint_for(key, cls.model_fields)})
        return {key: value for key, value in content.items() if value is not None or key not in cls.model_fields}


class LoaderSettings(Section):
    """How a dataset becomes batches."""

    batch_size_per_gpu: Count | None = None
    """Samples in a batch on each rank, or with a global batch in a micro-batch. Training defaults to 1, and evaluation
    to training's value."""
    workers_per_gpu: int = Field(default=0, ge=0)
    """Loader processes for each rank."""
    shuffle: bool | None = None
    """On by default for training on a map-style dataset. The order follows from the seed and the epoch."""
    drop_last: bool = False
    """Leave out an epoch's last batch if it is short."""
    resume: Literal["auto", "seek", "replay", "restart"] = "auto"
    """How a stream gets back to its position at a resume. `seek` loads its `state_dict`, `replay` reads the epoch again
    up to there, and `auto` chooses. `restart` is like `auto`, but if the position can't be found again it reads the
    data from the start, where the others refuse."""
    collate_fn: Component | None = None
    """A function, or a class to build, that joins samples into a batch. Evaluation defaults to training's."""
    sampler: Component | None = None
    """A sampler class. It gets the dataset as `data_source` or `dataset` if it takes one."""
    batch_sampler: Component | None = None
    """Like `sampler`, but one that gives each batch's indices."""
    worker_init_fn: Component | None = None
    """A function to call in each worker."""
    pin_memory: bool | None = None
    """As in torch's `DataLoader`. On by default on CUDA."""
    persistent_workers: bool = False
    """As in torch's `DataLoader`. A stream's workers are never persistent."""
    prefetch_factor: Count | None = None
    """As in torch's `DataLoader`."""
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None
    """How workers start: `fork`, `spawn` or `forkserver`."""
    timeout: float = Field(default=0, ge=0)
    """Seconds to wait for a worker's batch; 0 waits for ever."""


class TrainLoaderSettings(LoaderSettings):
    """How the training data becomes batches."""

    global_batch_size: Count | None = None
    """Samples in one update, over all ranks. It is split into micro-batches of `batch_size_per_gpu`, and the run then
    has the same bits on any number of ranks."""
    buffers: Literal["alike", "first"] = "alike"
    """With a global batch, `alike` refuses a model in which micro-batches leave different state, such as a queue.
    `first` keeps the first micro-batch's state instead. Batch norm needs neither."""
    max_bad_samples: Annotated[int, Field(ge=0), BeforeValidator(_whole)] = 0
    """How many samples may raise an error. One that fails twice is replaced by a seeded choice, and recorded."""


class MirrorSettings(Section):
    """A second home for the run's checkpoints."""

    url: PathText
    """Any fsspec URL, or a folder such as a network mount. Each run needs its own."""
    interval: Count = 1
    """Upload every n-th save. Best, named and `keep_every` checkpoints, the last one and a save on a signal are always
    uploaded."""
    storage_options: dict[str, Any] = {}
    """Arguments for the fsspec file system, such as `key`, `secret` and `endpoint_url`. They count as secrets."""
    timeout: float = Field(default=300, gt=0)
    """Seconds to keep retrying failed uploads once training is over. It is also the longest that the store may be
    silent (2.5 at least), and that a rollback waits for it."""


class CheckpointSettings(Section):
    """When and how the run saves."""

    period: HookShorthand = None
    """Arguments of `CheckpointHook`, or false. By default it saves each epoch, or ten times in a run with
    `max_updates`."""
    best: HookShorthand = None
    """Arguments of `BestCkptSaverHook`, or true for its defaults. Off by default."""
    mirror: MirrorSettings | None = None
    """A second home for the checkpoints, such as an object store."""
    async_save: Literal[True, False, "overlap"] = True
    """true copies the state and writes it in the background. `overlap` also makes the copy during the next step. false
    makes training wait for the write, and needs no memory for a copy."""
    on_signal: bool = True
    """Save and stop on SIGTERM, SIGUSR1 and Ctrl-C. Under the launcher, also save when another rank dies."""
    processor: Component | None = None
    """A subclass of `CheckpointProcessor`, for another layout of the files."""


class ParallelSettings(Section):
    """How several ranks share the model."""

    type: Literal["ddp", "fsdp"] = "ddp"
    """`ddp` keeps the whole model on each rank. `fsdp` shards weights, gradients and optimizer state. One process
    ignores it."""
    wrap: list[str] | None = None
    """Class names of the layers that FSDP shards. By default, the repeated members of a `ModuleList` or
    `Sequential`."""
    replicas: Count = 1
    """Split the ranks into this many groups of neighbours. FSDP shards within each group, and only gradients cross
    between them. It must divide the number of ranks."""
    param_dtype: Literal["bf16", "fp16"] | None = None
    """`bf16` or `fp16`: gather the weights and compute in this type, also under DDP and on one process. The weights
    themselves stay in fp32. It sets `precision` to the same type."""
    build: Literal["eager", "deferred"] = "eager"
    """`eager` builds the config's model whole, under FSDP on rank 0 alone. `deferred` builds it without weights, and
    each rank then reads its own share from the checkpoint or from `load_from`."""
    timeout: float = Field(default=600, gt=0)
    """Seconds that a rank waits for the others before it gives up. It must cover your slowest evaluation, load and
    save, and under FSDP the building of the model."""


class Selection(Section):
    """Chooses the parameters that meet all its conditions."""

    match: str | list[str] | None = None
    """A pattern for a parameter's whole name, such as `backbone.*`, or a list of them. A tied parameter may match by
    any of its names."""
    min_ndim: int | None = Field(default=None, ge=0)
    """The fewest dimensions. 2 leaves out biases and the scales of norms."""
    max_ndim: int | None = Field(default=None, ge=0)
    """The most dimensions. 1 selects biases and the scales of norms."""


class ParamGroup(Selection):
    """Parameters with settings of their own. Any other key, such as `weight_decay`, is one of the optimizer's."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """What the log calls the group. By default, its conditions."""
    lr_scale: float = Field(default=1, ge=0)
    """A factor on the optimizer's learning rate. A scheduler's floor, such as `eta_min`, is not scaled."""


class NamedOptimizer(Selection):
    """One of several optimizers, and the parameters that it trains."""

    module: str | None = None
    """The submodule that it trains. An entry with no `module` and no conditions trains the submodule of its own name,
    or if there is none, all that the other entries leave."""
    optimizer: Component
    """The optimizer. A `grad_clip` in its `options` clips it apart from the others."""
    lr_scheduler: Component | None = None
    """Its scheduler, with the arguments of `LrSchedulerHook` as `options`."""


def _checkpoint_shorthand(value: Any) -> Any:
    """Expand `checkpoint: true` to the defaults, and `false` to no periodic save and none on a signal."""
    if isinstance(value, bool):
        return {} if value else {"period": False, "on_signal": False}
    return value


class TrainSettings(Section):
    """All that concerns training."""

    work_dir: PathText = "work_dir"
    """The folder for checkpoints and logs."""
    max_epochs: Count | None = None
    """End after this many epochs. A run needs one of the three limits, and ends at the first that it reaches."""
    max_iters: Count | None = None
    """End after this many iterations."""
    max_updates: Count | None = None
    """End after this many updates. Saves, evaluations, logs and the scheduler then count updates too."""
    train_iters_per_epoch: Count | None = None
    """End each epoch after this many batches at most. The next epoch reads on from there."""
    max_minutes: float | None = Field(default=None, gt=0)
    """Save and exit with status 75 this long after `train()` was called."""
    stall_minutes: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Exit with status 75, and every rank's stacks in the log, after this long without progress."""
    skip_iters: list[Iterations] = []
    """Ranges of iterations that train nothing, from 1 and inclusive, as in `[[120, 140]]`."""
    resume: bool = False
    """Continue `work_dir` if it has a checkpoint."""
    load_from: PathText | None = None
    """Pretrained weights to start from. They are not used when the run resumes."""
    precision: Literal["fp32", "bf16", "fp16", "bf16-true"] = "fp32"
    """`fp32`, or mixed precision in `bf16` or `fp16`, with the trained weights in fp32. `bf16-true` trains 16-bit
    weights as they are."""
    tf32: bool | None = None
    """Whether float32 matmuls and convolutions on a GPU may use TF32. By default, torch's settings stay."""
    activation_checkpointing: bool | list[str] = False
    """Save memory by computing layers again in the backward pass. true means the layers that FSDP would shard, and a
    list names classes."""
    compile: bool | dict[str, Any] = False
    """true, or arguments of `torch.compile`."""
    deterministic: bool | Literal["warn"] | None = None
    """Use deterministic kernels. `warn` allows operations that have none, and true refuses them. The default is `warn`
    on CUDA, and else false."""
    threads: Count | None = None
    """torch's threads on the CPU, which the bits depend on. A resume defaults to the saved number, and a new run to
    torch's own, or to 1 with a global batch on the CPU."""
    parallel: Annotated[
        ParallelSettings,
        BeforeValidator(_from_shorthand, json_schema_input_type=ParallelSettings | Literal["ddp", "fsdp"]),
    ] = ParallelSettings()
    """`ddp`, `fsdp`, or the section below."""
    dataloader: TrainLoaderSettings = TrainLoaderSettings()
    """The section below."""
    optimizer: Component | None = None
    """The optimizer. Its `options` are the arguments of `OptimizerHook`, such as `cumulative_iters` and `grad_clip`."""
    param_groups: list[ParamGroup] = []
    """Rules that give some parameters other settings. The first that matches a parameter wins."""
    lr_scheduler: Component | None = None
    """The scheduler. Its `options` are the arguments of `LrSchedulerHook`, such as `lr_strategy` and `warmup`."""
    optimizers: dict[str, NamedOptimizer] | None = None
    """Several optimizers by name. They share one loss, unless `train_step` calls `update` for each."""
    checkpoint: Annotated[
        CheckpointSettings, BeforeValidator(_checkpoint_shorthand, json_schema_input_type=CheckpointSettings | bool)
    ] = CheckpointSettings()
    """The section below. false turns off periodic saves and the save on a signal."""
    logging: HookShorthand = None
    """Arguments of `TextLoggerHook`, such as `interval`. false turns off its lines and `metrics.jsonl`."""
    progress: HookShorthand = None
    """false turns the progress bar off."""
    hooks: list[Component] = []
    """A list of hooks, each a component."""

    @model_validator(mode="after")
    def _compute_in_param_dtype(self) -> TrainSettings:
        """Let `param_dtype` turn autocast on. Without it, the losses and the norms would be in that type too."""
        if self.parallel.param_dtype is not None and self.precision == "fp32":
            self.precision = self.parallel.param_dtype
        return self


ALL_SETS: Final = "*"
Metrics = Annotated[
    list[Component],
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value], json_schema_input_type=list[Component] | Component
    ),
]


def _by_set(value: Any) -> Any:
    return value if isinstance(value, Mapping) and "type" not in value else {ALL_SETS: value}


class EvaluationSettings(Section):
    """When the run evaluates, and by which metrics."""

    dataloader: LoaderSettings = LoaderSettings()
    """The section below."""
    metrics: Annotated[
        dict[str, Metrics], BeforeValidator(_by_set, json_schema_input_type=Metrics | dict[str, Metrics])
    ] = {}
    """A list of metrics, or a mapping of the sets' names to lists, in which `*` stands for every set."""
    loss: Component | None = None
    """A loss function to score with, in place of the training loss."""
    grad: bool = False
    """Keep gradients on, for a model that differentiates in its forward pass."""
    period: HookShorthand = None
    """Arguments of `EvaluationHook`, or false. By default it evaluates each epoch, or ten times in a run with
    `max_updates`."""
    val_iters_per_epoch: Count | None = None
    """Evaluate on this many batches of each validation set at most."""


class Settings(Section):
    """The keys that the engine reads. `_base_` names configs to inherit from, and any other key is your own."""

    model_config = ConfigDict(extra="ignore")

    custom_imports: list[str] = []
    """Modules, or `.py` files relative to the config, to import first."""
    trainer: Component | None = None
    """The trainer class that the command line and `build_trainer` build. By default `EpochBasedTrainer`."""
    model: Component | None = None
    """The model, unless one is passed to the trainer."""
    loss: Component | None = None
    """A loss module or function, for a model that returns no loss itself."""
    batch_loss: Component | None = None
    """In place of `loss`: one that gets the model's outputs for a whole global batch at once, as a contrastive loss
    needs."""
    frozen_models: dict[str, Component] = {}
    """Models by name that are never trained or saved, such as a teacher. `load_from` in one names its weights."""
    dataset: dict[str, Any] = {}
    """The datasets `train` and `val`, and any others such as `test`. `val` may hold several by name."""
    seed: int = Field(default=42, ge=0, lt=2**63)
    """Seeds the model that the trainer builds, the data and training."""
    train: TrainSettings = TrainSettings()
    """The section below."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """The section below."""


def validate(content: Mapping[str, Any], place: ConfigPath) -> Settings:
    """Check a merged config, whose root is `place`, and return its settings.

    Raises:
        ConfigError: For the first problem. It names the file, the path of keys, and what was expected.
    """
    try:
        return Settings.model_validate(content)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] != _UNKNOWN)  # A slip may explain the others.
        value: Any = content
        keys: Any = problem["loc"]
        for key in keys:  # Besides keys, pydantic lists the members of unions that it tried.
            if (isinstance(value, Mapping) and key in value) or (isinstance(value, list) and isinstance(key, int)):
                place, value = place / key, value[key]
        if problem["type"] == _UNKNOWN:
            key, hint = problem["ctx"]["key"], problem["ctx"]["hint"]
            raise (place / key).error(f"unknown key {key!r}.{hint}") from None
        if problem["type"] == "missing":
            raise place.error(f"the key {problem['loc'][-1]!r} is missing.") from None
        raise place.error(describe(error, place)) from None


def describe(error: ValidationError, place: ConfigPath) -> str:
    """Say what was expected and what was found, for the first value that pydantic has refused at `place`."""
    problems = error.errors()
    given = problems[0]["input"]
    wanted = dict.fromkeys(
        "a mapping" if "dictionary" in problem["msg"] else problem["msg"].removeprefix("Input should be ")
        for problem in problems
        if problem["input"] is given and problem["loc"][:-1] == problems[0]["loc"][:-1]
    )
    hint = " Write true or false." if str(given).lower() in ("yes", "no", "on", "off") else ""
    hint = " Write it without quotes." if isinstance(given, str) and re.fullmatch(r"[\d.]+", given) else hint
    return f"expected {' or '.join(wanted)}, found {as_found(given, place)}.{hint}"
