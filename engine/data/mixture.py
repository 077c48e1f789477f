"""Several datasets, drawn from in fixed shares."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from ..builder.build import build
from ..builder.registry import DATASETS, fallback_in
from ..config.paths import ConfigPath
from ..errors import ConfigError, suggest
from .permutation import Permutation
from .shares import BLOCK, Shares
from .source import has_state, is_indexed

_KEYS = ("weight", "dataset")


class Pick(NamedTuple):
    """A sample of a mixture, by its source and its index there."""

    source: str
    sample: int


@fallback_in(DATASETS)
class Mixture(Dataset[Any]):
    """Map-style `sources` by name, each with a `weight` and a `dataset`. An epoch has `size` samples, or their sum.

    The shares hold to one sample in every block of 1,000, and a source is used up before a sample of it comes again.
    """

    def __init__(self, sources: Mapping[str, Mapping[str, Any]], size: int | None = None) -> None:
        self.weights: dict[str, float] = {}
        self.datasets: dict[str, Any] = {}
        for name in sorted(sources):  # The order in the config must not decide the bits.
            self.weights[name], self.datasets[name] = _checked(sources[name], ConfigPath(("sources", name)))
        if not any(self.weights.values()):
            raise ConfigError("a Mixture needs a source whose weight is above 0.")
        if size is not None and size < 1:
            raise ConfigError(f"size is the samples of an epoch, so 1 or more, found {size}.")
        self._size = size or sum(map(len, self.datasets.values()))
        self._order = MixtureOrder(self, seed=0)
        if any(map(has_state, self.datasets.values())):  # The trainer goes by whether a dataset has these.
            self.state_dict, self.load_state_dict = self._state_dict, self._load_state_dict

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int | Pick) -> Any:
        """A training run keeps an order of its own, under its seed and across epochs, and asks for picks."""
        if not isinstance(index, Pick):
            place = range(self._size)[index]
            [index] = self._order[place : place + 1]
        return self.datasets[index.source][index.sample]

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets.values():
            if callable(getattr(dataset, "set_epoch", None)):
                dataset.set_epoch(epoch)

    def _engine_sources(self) -> list[Any]:
        return list(self.datasets.values())

    def _state_dict(self) -> dict[str, Any]:
        return {name: dataset.state_dict() for name, dataset in self.datasets.items() if has_state(dataset)}

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, dataset in self.datasets.items():
            if name in state and has_state(dataset):
                dataset.load_state_dict(state[name])


def _checked(source: Mapping[str, Any], place: ConfigPath) -> tuple[float, Any]:
    for key in source:
        if key not in _KEYS:
            raise place.error(f"unknown key {key!r}.{suggest(key, _KEYS)}")
    if lacking := [key for key in _KEYS if key not in source]:
        raise place.error(f"the key {lacking[0]!r} is missing.")
    weight, dataset = source["weight"], source["dataset"]
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise (place / "weight").error(f"expected a finite number of 0 or more, found {weight!r}.")
    if isinstance(dataset, (str, Mapping)):
        dataset = build(dataset, DATASETS, place / "dataset")
    if not is_indexed(dataset) or not hasattr(dataset, "__len__"):
        raise place.error(f"a source needs __getitem__ and __len__, which {type(dataset).__name__} does not have.")
    if not len(dataset):
        raise place.error("the source is empty.")
    return float(weight), dataset


class MixtureOrder:
    """An epoch's picks, by position. It owns how far each source has come, which goes on from epoch to epoch.

    The turns are counted from when the weights last changed, so any position is found without a walk to it.
    """

    def __init__(self, mixture: Mixture, seed: int) -> None:
        self._seed, self._weights = seed, dict(mixture.weights)
        self._lengths = {name: len(dataset) for name, dataset in mixture.datasets.items()}
        self._shares = Shares(list(self._weights.values()))
        self._mixture = mixture
        self.restart()

    def restart(self) -> None:
        self._before: dict[str, int] = {}  # Each source's samples until that change, also if it is gone since.
        self._start = 0  # The turns from that change to the epoch's start. Below 0 if it came inside this epoch.
        self._passes: dict[str, tuple[int, Permutation]] = {}
        self._block, self._picks = -1, list[Pick]()

    def __len__(self) -> int:
        return len(self._mixture)

    def __getitem__(self, where: slice) -> list[Pick]:
        places = range(len(self))[where]
        return [self._pick(*divmod(self._start + place, BLOCK)) for place in places]

    def _pick(self, block: int, inside: int) -> Pick:
        if block != self._block:
            names, counts = list(self._weights), self._counts(block * BLOCK)
            self._block, self._picks = block, []
            for name in map(names.__getitem__, self._shares.turns(block)):
                self._picks.append(Pick(name, self._sample(name, counts[name])))
                counts[name] += 1
        return self._picks[inside]

    def _sample(self, name: str, count: int) -> int:
        """Each pass over a source has an order of its own."""
        number, place = divmod(count, self._lengths[name])
        if name not in self._passes or self._passes[name][0] != number:
            self._passes[name] = number, Permutation(self._lengths[name], self._seed, "mixture", name, number)
        return self._passes[name][1][place]

    def _counts(self, turn: int) -> dict[str, int]:
        return _added(self._before, self._weights, self._shares.counts(turn))

    def next_epoch(self, consumed: int) -> None:
        self._start += consumed

    def used(self, position: int) -> dict[str, float]:
        """For each source, the passes over it that are done at that position of the epoch."""
        counts = self._counts(self._start + position)
        return {name: counts[name] / length for name, length in self._lengths.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights, "lengths": self._lengths, "before": self._before, "start": self._start}

    def load_state_dict(self, state: Mapping[str, Any], position: int) -> list[str]:
        """Weights that have changed apply from `position` on. Returns the sources whose length has changed."""
        self.restart()
        self._before, self._start = dict(state["before"]), state["start"]
        if (old := state["weights"]) != self._weights:
            counts = Shares(list(old.values())).counts(self._start + position)
            self._before, self._start = _added(self._before, old, counts), -position
        return [name for name, length in self._lengths.items() if state["lengths"].get(name, length) != length]


def _added(before: Mapping[str, int], names: Mapping[str, Any], counts: Sequence[int]) -> dict[str, int]:
    return {**before, **{name: before.get(name, 0) + count for name, count in zip(names, counts, strict=True)}}
