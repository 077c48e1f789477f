"""One description of the data, whether it came as a dataset with settings or as a ready loader."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    get_worker_info,
)
from torch.utils.data import default_collate as torch_collate

from ..config.schema import LoaderSettings
from ..errors import ConfigError

_TENSORS = {torch.Tensor}
_WORKER_OPTIONS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")


@dataclass
class DataSource:
    """A dataset, and how its samples become batches."""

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
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def has_ready_batches(self) -> bool:
        """Whether the user's data or sampler decides how large a batch is."""
        return self.batch_size is None or self.batch_sampler is not None

    @property
    def is_stream(self) -> bool:
        return not is_indexed(self.dataset)


def is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def as_is(batch: Any) -> Any:
    return batch


def stack_tuples(samples: Any) -> Any:
    """`default_collate`, without its walk over types for the most common kind of sample."""
    first = samples[0]
    # A worker must stack into shared memory, which torch's does.
    if type(first) is tuple and set(map(type, first)) == _TENSORS and get_worker_info() is None:
        return list(map(torch.stack, zip(*samples, strict=True)))
    return torch_collate(samples)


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
    if isinstance(data, DataLoader):
        if sampler is not None:
            raise ConfigError("a ready DataLoader has its own sampler. Pass its dataset instead, or no sampler.")
        return _from_loader(data, settings.resume)
    if isinstance(data, (str, bytes)) or not (is_indexed(data) or isinstance(data, Iterable)):
        raise ConfigError(f"expected a dataset or a DataLoader, found a {type(data).__name__}.")
    if is_indexed(data):
        if sampler is None and not isinstance(data, Sized):
            raise ConfigError(f"{type(data).__name__} has no __len__. Add one, or pass a sampler.")
    elif sampler is not None or settings.shuffle:
        raise ConfigError("a stream sets its own order, so it takes no sampler and no `shuffle: true`.")
    # What is neither a Dataset nor indexed is a loader of the user's own, and yields batches.
    is_loader = not is_indexed(data) and not isinstance(data, IterableDataset)
    is_batched = _yields_batches(sampler)
    options = {name: getattr(settings, name) for name in _WORKER_OPTIONS}
    return DataSource(
        dataset=data,
        batch_size=None if is_loader else settings.batch_size_per_gpu or 1,
        collate=as_is if is_loader else collate or stack_tuples,
        shuffle=training if settings.shuffle is None else settings.shuffle,
        sampler=None if is_batched else sampler,
        batch_sampler=sampler if is_batched else None,
        drop_last=settings.drop_last,
        workers=0 if is_loader else settings.workers_per_gpu,
        pin_memory=pin_memory if settings.pin_memory is None else settings.pin_memory,
        resume=settings.resume,
        worker_init_fn=worker_init_fn,
        worker_options=options,
    )


def _yields_batches(sampler: Any) -> bool:
    if sampler is None or isinstance(sampler, (BatchSampler, Iterator)):
        return isinstance(sampler, BatchSampler)
    return isinstance(next(iter(copy.copy(sampler)), None), list)


def _from_loader(loader: DataLoader[Any], resume: str) -> DataSource:
    """Take a loader apart, since only then can its workers be seeded and its position be set."""
    is_plain = type(loader).__iter__ is DataLoader.__iter__ or type(loader).__name__ == "StatefulDataLoader"
    if not is_plain:
        return DataSource(loader, None, as_is, resume=resume)
    source = DataSource(
        dataset=loader.dataset,
        batch_size=loader.batch_size,
        collate=stack_tuples if loader.collate_fn is torch_collate else loader.collate_fn,
        drop_last=loader.drop_last,
        workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        resume=resume,
        worker_init_fn=loader.worker_init_fn,
        worker_options={name: getattr(loader, name) for name in _WORKER_OPTIONS},
    )
    if source.is_stream:
        return source
    sampler, batches = loader.sampler, loader.batch_sampler
    if type(batches) is BatchSampler:
        sampler, source.batch_size, source.drop_last = batches.sampler, batches.batch_size, batches.drop_last
    elif batches is not None and loader.batch_size is None:
        source.batch_sampler = batches
        return source
    is_whole = getattr(sampler, "data_source", None) is loader.dataset
    if is_whole and type(sampler) is RandomSampler and not sampler.replacement:
        source.shuffle = sampler.num_samples == len(sampler.data_source)
    if not source.shuffle and not (is_whole and type(sampler) is SequentialSampler):
        source.sampler = sampler
    return source
