"""One description of the data, whether it came as a dataset with settings or as a ready loader."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from ..config.schema import LoaderSettings, TrainLoaderSettings
from ..errors import ConfigError

_WORKER_OPTIONS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")


@dataclass
class DataSource:
    """A dataset, and how its samples become batches. `describe` makes one, and a feed reads from it.

    The fields mean what the arguments of torch's `DataLoader` and the config's `dataloader` keys of the same names do.
    """

    dataset: Any
    batch_size: int | None  # None: each item is a batch already.
    collate: Callable[[Any], Any]
    shuffle: bool = False
    sampler: Iterable[Any] | None = None
    batch_sampler: Iterable[Any] | None = None
    drop_last: bool = False
    workers: int = 0
    pin_memory: bool = False
    resume: str = "auto"
    worker_init_fn: Callable[[int], None] | None = None
    worker_options: dict[str, Any] = field(default_factory=dict)
    max_bad_samples: int = 0
    global_batch_size: int | None = None
    micro_batches: int | None = None  # In a whole global batch.

    @property
    def own_sampler(self) -> Any:
        """The user's sampler or batch sampler, or None if the trainer makes the order."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def has_ready_batches(self) -> bool:
        """Whether the user's data or sampler decides how large a batch is."""
        return self.batch_size is None or self.batch_sampler is not None

    @property
    def stated_batch_size(self) -> int | None:
        """The `batch_size` of the user's loader or batch sampler that makes ready batches, if it has one."""
        maker = self.dataset if self.own_sampler is None else self.own_sampler
        sizes = (getattr(each, "batch_size", None) for each in (maker, getattr(maker, "batch_sampler", None)))
        return next(filter(None, sizes), None)

    @property
    def is_collated(self) -> bool:
        """Whether a batch is made of several items of the dataset, and not of one that is a batch already."""
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def is_stream(self) -> bool:
        return not is_indexed(self.dataset)


def is_indexed(dataset: Any) -> bool:
    """Whether `dataset` is map-style, and not a stream."""
    return hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)


def set_epoch(value: Any, epoch: int) -> None:
    """Call `value.set_epoch(epoch)`, if there is such a method."""
    if callable(getattr(value, "set_epoch", None)):
        value.set_epoch(epoch)


def as_is(batch: Any) -> Any:
    """The collator for data that comes in batches."""
    return batch


def describe(
    data: Any,
    settings: LoaderSettings,
    *,
    collate: Callable[[Any], Any] | None,
    sampler: Iterable[Any] | None,
    worker_init_fn: Callable[[int], None] | None,
    training: bool,
    pin_memory: bool,
) -> DataSource:
    """Check the user's data, and describe it for a feed.

    Args:
        data: A map-style dataset, an `IterableDataset`, a `DataLoader`, or any other iterable of batches.
        settings: The config's `dataloader` section. A ready `DataLoader` keeps its own batch size, order and workers.
        collate: Joins samples into a batch. By default, torch's `default_collate`.
        sampler: A sampler or a batch sampler, for a map-style dataset.
        worker_init_fn: Is called in each worker.
        training: Whether to shuffle if `settings` does not say.
        pin_memory: Whether to pin if `settings` does not say.

    Raises:
        ConfigError: `data` is none of these, or does not go with the sampler or the shuffling.
    """
    max_bad_samples = settings.max_bad_samples if isinstance(settings, TrainLoaderSettings) else 0
    if isinstance(data, DataLoader):
        if sampler is not None:
            raise ConfigError("a ready DataLoader has its own sampler. Pass its dataset instead, or no sampler.")
        return replace(_from_loader(data), resume=settings.resume, max_bad_samples=max_bad_samples)
    if isinstance(data, (str, bytes)) or not (is_indexed(data) or isinstance(data, Iterable)):
        raise ConfigError(f"expected a dataset or a DataLoader, found a {type(data).__name__}.")
    if is_indexed(data):
        if sampler is None and not isinstance(data, Sized):
            raise ConfigError(f"{type(data).__name__} has no __len__. Add one, or pass a sampler.")
    elif sampler is not None or settings.shuffle:
        raise ConfigError("a stream sets its own order, so it takes no sampler and no `shuffle: true`.")
    # What is neither a Dataset nor indexed is a loader of the user's own, and yields batches.
    is_loader = not is_indexed(data) and not isinstance(data, IterableDataset)
    is_batched = yields_batches(sampler)
    return DataSource(
        dataset=data,
        batch_size=None if is_loader else settings.batch_size_per_gpu or 1,
        collate=as_is if is_loader else collate or default_collate,
        shuffle=training if settings.shuffle is None else settings.shuffle,
        sampler=None if is_batched else sampler,
        batch_sampler=sampler if is_batched else None,
        drop_last=settings.drop_last,
        workers=0 if is_loader else settings.workers_per_gpu,
        pin_memory=pin_memory if settings.pin_memory is None else settings.pin_memory,
        resume=settings.resume,
        worker_init_fn=worker_init_fn,
        worker_options={name: getattr(settings, name) for name in _WORKER_OPTIONS},
        max_bad_samples=max_bad_samples,
    )


def yields_batches(sampler: Any) -> bool:
    """Whether `sampler` is a batch sampler. A copy of it is tried, but not an iterator, which would lose an item."""
    if sampler is None or isinstance(sampler, (BatchSampler, Iterator)):
        return isinstance(sampler, BatchSampler)
    return isinstance(next(iter(copy.copy(sampler)), None), list)


def _from_loader(loader: DataLoader[Any]) -> DataSource:
    """Take a `DataLoader` apart, since only then can its workers be seeded and its position be set.

    A subclass with an `__iter__` of its own is kept whole, as a stream of batches. torch's plain sequential and random
    samplers give way to the trainer's own order.
    """
    is_plain = type(loader).__iter__ is DataLoader.__iter__ or type(loader).__name__ == "StatefulDataLoader"
    if not is_plain:
        return DataSource(loader, None, as_is)
    source = DataSource(
        dataset=loader.dataset,
        batch_size=loader.batch_size,
        collate=loader.collate_fn,
        drop_last=loader.drop_last,
        workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        worker_options={name: getattr(loader, name) for name in _WORKER_OPTIONS},
    )
    if source.is_stream:
        return source
    sampler, batches = loader.sampler, loader.batch_sampler
    if type(batches) is BatchSampler:
        sampler = batches.sampler
        source.batch_size = batches.batch_size
        source.drop_last = batches.drop_last
    elif batches is not None and loader.batch_size is None:
        source.batch_sampler = batches
        return source
    is_whole = getattr(sampler, "data_source", None) is loader.dataset
    if is_whole and type(sampler) is RandomSampler and not sampler.replacement:
        source.shuffle = sampler.num_samples == len(sampler.data_source)
    if not source.shuffle and not (is_whole and type(sampler) is SequentialSampler):
        source.sampler = sampler
    return source
