"""Builds the datasets and their feeds, each when it is first needed."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.utils.data import DataLoader, Dataset

from .. import libraries, rng
from ..builder import DATASETS
from ..builder.arguments import parameters
from ..builder.build import build, build_function, construct, split_spec
from ..builder.registry import IMPORTABLE
from ..config.loading import LoadedConfig
from ..config.paths import ConfigPath
from ..config.schema import LoaderSettings
from ..data.feed import Feed
from ..data.generators import find_parts
from ..data.indexed import IndexedFeed
from ..data.mixture import Mixture, unreached_sources
from ..data.padding import pad_rows
from ..data.source import describe, yields_batches
from ..data.state import DataState
from ..data.streams.feed import StreamFeed
from ..data.tokens import TokenRows, blame_for, token_datasets
from ..errors import ConfigError, add_note, first_few, nearest, suggest
from ..model import precision
from ..plan import RunPlan
from ..reporting.incidents import BAD_SAMPLE, DEAD_WORKER, Incident
from ..reporting.records import RunRecords
from ..state.tracker import Tracker
from ..training.progress import Progress
from . import global_batch

SPLITS = ("train", "val")


def is_function(argument: Any) -> bool:
    """Whether an argument of the trainer is to be called for its value. A model or a dataset may be callable too."""
    return inspect.isroutine(argument) or isinstance(argument, functools.partial)


def dataset_specs(config: LoadedConfig, split: str) -> dict[str, tuple[Any, ConfigPath]]:
    """A split's datasets by name. A single one has the name ""."""
    for key in config.settings.dataset:
        match = "val" if key in ("eval", "valid", "validation") else nearest(key, SPLITS)
        if key not in SPLITS and match:
            raise (config.place / "dataset" / key).error(f"unknown key {key!r}. Did you mean {match!r}?")
    spec, place = config.settings.dataset.get(split), config.place / "dataset" / split
    is_named = (
        isinstance(spec, Mapping) and "type" not in spec and all(isinstance(item, Mapping) for item in spec.values())
    )
    if split == "val" and is_named:
        return {str(name): (item, place / name) for name, item in spec.items()}  # type: ignore[union-attr]
    return {} if spec is None else {"": (spec, place)}


def split_named(config: LoadedConfig, name: str) -> tuple[Any, ConfigPath]:
    """What `--split` means: a key of `dataset`, or `val/NAME`."""
    specs = {
        f"{key}/{inner}" if inner else key: found
        for key in config.settings.dataset
        for inner, found in dataset_specs(config, key).items()
    }
    if name not in specs:
        choices = f" Choose with --split from: {', '.join(specs)}." if specs else ""
        raise (config.place / "dataset").error(f"there is no dataset {name!r}.{choices}")
    return specs[name]


class Datasets:
    """A run's feeds, of the data that was passed or else of the config's. It is the `Feeds` that the loop reads.

    Each is built when it is first asked for, so an evaluation needs no training data.
    """

    def __init__(
        self,
        plan: RunPlan,
        model: nn.Module,
        given: Mapping[str, Any],
        collator: Any,
        samplers: Any,
        records: RunRecords,
        progress: Progress,
    ) -> None:
        self._plan = plan
        self._model = model
        self._config = config = plan.config
        self._given = {**given, "val": self._made(given["val"])}
        self._records = records
        self._progress = progress
        self._token_datasets: WeakValueDictionary[int, TokenRows] = WeakValueDictionary()  # Of any feed, by id.
        self._collators = _by_split(collator, "data_collator", shared=True)
        self._samplers = _by_split(samplers, "samplers", shared=False)
        self.tracker = Tracker()
        self.has_validation = self._given["val"] is not None or bool(dataset_specs(config, "val"))
        self.epoch_cap = config.settings.train.train_iters_per_epoch

    @property
    def has_built_train(self) -> bool:
        return "train" in vars(self)

    @property
    def epoch_length(self) -> int | None:
        return min(filter(None, [self.train.length, self.epoch_cap]), default=None)

    @functools.cached_property
    def train(self) -> Feed:
        """The feed of the training data, dealt into micro-batches if the run has a global batch."""
        data = self._datasets("train")
        if not data:
            raise self._config.place.error("there is no training data. Set dataset.train, or pass train_dataset.")
        feed = self.feed(data[""], "train", self._samplers.get("train"), prefix="")
        if feed.source.max_bad_samples and feed.source.is_stream:
            raise (self._config.place / "train" / "dataloader" / "max_bad_samples").error(
                "a stream that has raised can't go on. Catch the error in its __iter__."
            )
        _check_mixtures(feed.source.dataset)
        global_batch.divide(feed.source, self._plan)
        if feed.length == 0:
            raise ConfigError(f"The training data gives no batch: {_why_empty(feed)}.")
        return feed

    @functools.cached_property
    def validation(self) -> dict[str, Feed]:
        feeds = {
            name: self.feed(data, "val", self._samplers.get("val"), prefix=f"val.{name}." if name else "val.")
            for name, data in self._datasets("val").items()
        }
        return _with_batches(feeds, "The validation data")

    def to_score(self, data: Any, *, is_whole: bool) -> dict[str, Feed]:
        """By name, feeds of other data: a key of the config's `dataset`, a dataset, or a mapping of those."""
        sets = dict(data) if isinstance(data, Mapping) else {data if isinstance(data, str) else "": data}
        if not sets or (isinstance(data, (list, tuple)) and data and isinstance(data[0], (Dataset, DataLoader))):
            raise ConfigError("evaluate takes one dataset, or a mapping of names to several.")
        built = {
            name: self.build(*split_named(self._config, each)) if isinstance(each, str) else each
            for name, each in sets.items()
        }
        feeds = {name: self.feed(each, "val", is_whole=is_whole) for name, each in built.items()}
        return _with_batches(feeds, "The data")

    @contextlib.contextmanager
    def naming_token_files(self) -> Iterator[None]:
        try:
            yield
        except (IndexError, RuntimeError) as error:
            note = blame_for(error, list(self._token_datasets.values()))
            if note:
                add_note(error, note, otherwise=self._records.logger.error)
            raise

    def built(self) -> list[Feed]:
        feeds = [vars(self).get("train"), *vars(self).get("validation", {}).values()]
        return [feed for feed in feeds if feed is not None]

    def close(self) -> None:
        for feed in self.built():
            feed.close()

    def _datasets(self, split: str) -> dict[str, Any]:
        """A split's datasets by name: those that were passed, or else the config's."""
        given = self._made(self._given[split])
        if given is not None:
            return dict(given) if split == "val" and isinstance(given, Mapping) else {"": given}
        return {name: self.build(spec, place) for name, (spec, place) in dataset_specs(self._config, split).items()}

    def _made(self, argument: Any) -> Any:
        """A function makes its data under the same seed as the config's are."""
        if not is_function(argument):
            return argument
        with rng.preserved(self._config.settings.seed), precision.threads(self._plan):
            return argument()

    def build(self, spec: Any, place: ConfigPath) -> Any:
        """A dataset of the config's. Each has the same seed, so that a random split is the same in all of them."""
        with rng.preserved(self._config.settings.seed), precision.threads(self._plan), libraries.for_model(self._model):
            return build(spec, DATASETS, place)

    def feed(
        self, data: Any, split: str, sampler: Any = None, *, prefix: str | None = None, is_whole: bool = False
    ) -> Feed:
        """A feed of any data, with the loader settings of `split`. Its sampler is built under the run's seed.

        With a `prefix` for their names, the user's objects are part of the run's state. If it `is_whole`, the settings
        that choose or leave out samples don't apply.
        """
        settings, place = self._loader_settings(split)
        if is_whole:
            settings = settings.model_copy(update={"drop_last": False, "sampler": None, "batch_sampler": None})
        padding = pad_rows if any(each.needs_padding for each in token_datasets(data)) else None
        try:
            with rng.preserved(self._config.settings.seed):
                collate = self._collators.get(split) or _function(settings.collate_fn, place / "collate_fn")
                source = describe(
                    data,
                    settings,
                    collate=collate or padding,
                    sampler=_sampler(settings, data, place) if sampler is None else sampler,
                    worker_init_fn=_function(settings.worker_init_fn, place / "worker_init_fn"),
                    training=split == "train",
                    pin_memory=self._plan.device.type == "cuda",
                )
            self._token_datasets.update((id(each), each) for each in token_datasets(source.dataset))
            kind = StreamFeed if source.is_stream else IndexedFeed
            return kind(
                source,
                self._plan.seed,
                self._plan.world,
                self._records.logger,
                self._report,
                DataState(self.tracker, prefix),
            )
        except ConfigError as error:
            raise (
                error if str(error).startswith(str(place)) else ConfigPath(("dataset", split)).error(str(error))
            ) from None

    def _report(self, cause: str, sample: int | str | None) -> None:
        """Record a bad sample, or without one a dead worker."""
        kind = DEAD_WORKER if sample is None else BAD_SAMPLE
        self._records.incidents.note(Incident(kind=kind, iter=self._progress.iter + 1, sample=sample, cause=cause))

    def _loader_settings(self, split: str) -> tuple[LoaderSettings, ConfigPath]:
        """Validation takes the batch size and the collator from training, unless it has its own."""
        train = self._config.settings.train.dataloader
        if split == "train":
            return train, self._config.place / "train" / "dataloader"
        own = self._config.settings.evaluation.dataloader
        inherited = {
            key: getattr(train, key) for key in ("batch_size_per_gpu", "collate_fn") if getattr(own, key) is None
        }
        return own.model_copy(update=inherited), self._config.place / "evaluation" / "dataloader"


def _by_split(value: Any, name: str, *, shared: bool) -> Mapping[str, Any]:
    """An argument that may be a mapping by split. A single value is for training, or if `shared` for both."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(SPLITS if shared else ["train"], value)
    for key in value:
        if key not in SPLITS:
            raise ConfigError(f"{name}: unknown key {key!r}.{suggest(key, SPLITS)}")
    return value


def _function(spec: Any, place: ConfigPath) -> Any:
    return None if spec is None else build_function(spec, place)


def _sampler(settings: LoaderSettings, dataset: Any, section: ConfigPath) -> Any:
    """The config's sampler or batch sampler, which gets the dataset if it takes one."""
    if settings.sampler is not None and settings.batch_sampler is not None:
        raise section.error("give either `sampler` or `batch_sampler`, not both.")
    key = "sampler" if settings.batch_sampler is None else "batch_sampler"
    spec, place = getattr(settings, key), section / key
    if spec is None:
        return None
    factory, given = split_spec(spec, IMPORTABLE, place)
    takes: dict[str, Any] = {name: dataset for name in ("data_source", "dataset") if name in parameters(factory)[0]}
    sampler = construct(factory, given, place, defaults=takes)
    if key == "batch_sampler" and not yields_batches(sampler):
        raise place.error(
            f"{type(sampler).__name__} gives no lists of indices. "
            "Make each a list, or name it as `sampler` if it gives single ones."
        )
    return sampler


def _check_mixtures(dataset: Any) -> None:
    """Only a mixture that the feed reads itself goes on from epoch to epoch. Inside another, it has one order."""
    parts = list(dataset.datasets.values()) if isinstance(dataset, Mixture) else [dataset]
    for mixture in find_parts(parts, lambda value: isinstance(value, Mixture)):
        unreached = unreached_sources(mixture)
        if unreached:
            raise ConfigError(
                f"{type(dataset).__name__} holds a Mixture, which would then give the same samples in every epoch, and "
                f"some of {first_few(unreached)} never. Make the Mixture the training dataset, and wrap its sources."
            )


def _with_batches(feeds: dict[str, Feed], what: str) -> dict[str, Feed]:
    for name, feed in feeds.items():
        if feed.length == 0:
            raise ConfigError(f"{what} {name + ' ' if name else ''}gives no batch: {_why_empty(feed)}.")
    return feeds


def _why_empty(feed: Feed) -> str:
    if feed.source.drop_last and len(feed.source.dataset):
        return f"drop_last is on, and it has {len(feed.source.dataset)} samples for a batch of {feed.samples_per_step}"
    return "it is empty"
