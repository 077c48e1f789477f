"""Finds the input or the module in which a step's first NaN or infinity arises."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...trees import leaves
from ...wrappers import class_of, local

OUTSIDE = "train_step"  # Stands for the code between the modules, such as a function that computes the loss.


class Place(NamedTuple):
    """Where in a window a rank is. The ranks' places compare in the order of time."""

    iteration: int
    call: int  # Counts the iteration's calls of `train_step`, from 0. A `batch_loss` has two for each micro-batch.


class Culprit(NamedTuple):
    """A step's first value that is not finite."""

    place: Place
    what: str  # "output" or "gradient"
    module: str
    module_class: str | None = None  # None for `OUTSIDE`.
    operation: str | None = None  # For a gradient, its node of the autograd graph.
    rows: tuple[int, ...] = ()  # The indices along the tensor's first axis that have it. Empty if all do.


@dataclass
class _Call:
    """A module that is running."""

    name: str
    has_minus_infinity: bool  # Whether it has been given one, or is known to have made one.


class Tracer:
    """Watches the outputs and gradients of modules during a step, and remembers the first that is not finite.

    Run the forward and the backward pass inside `tracing()`, and then read `culprit`. A gradient is blamed on the
    innermost module that was running when its node of the autograd graph was made.

    Args:
        modules: The modules to watch, by name.

    Attributes:
        place: The caller keeps it current.
        culprit: None while all values are finite.
        minus_infinities: The modules that have made a `-inf` before the culprit, by name with their classes. That is
            how masks are written, but also what a logarithm of 0 gives, and the values can't tell which it is.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.place = Place(0, 0)
        self.culprit: Culprit | None = None
        self.minus_infinities: dict[str, str] = {}
        self._modules = modules
        self._running: list[_Call] = []
        self._nodes: set[Any] = set()
        self._masked: Culprit | None = None  # The first `-inf`, which only an infinite loss convicts.

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Hook the modules for the length of the block. TorchScript modules take no hooks, and are left out."""
        with ExitStack() as stack:
            for name, module in self._modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(partial(self._leave, name), always_call=True))
            yield

    def note_loss(self, loss: float) -> None:
        """If no module is to blame for a loss that is not finite, it has come of the code around them."""
        if self.culprit is None and not math.isfinite(loss):
            self.culprit = (self._masked if math.isinf(loss) else None) or Culprit(self.place, "output", OUTSIDE)

    def _enter(self, name: str, module: nn.Module, arguments: Any, keywords: Any) -> None:
        given = arguments, keywords
        self._claim(self._running[-1].name if self._running else OUTSIDE, given)
        self._running.append(_Call(name, self._note_minus_infinity(given)))

    def _leave(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        self._look(name, None, output)
        passes_one_on = self._note_minus_infinity(output)
        self._running = self._running[:-1]
        if passes_one_on and self._running:
            self._running[-1].has_minus_infinity = True
        self._claim(name, output)

    def _note_minus_infinity(self, values: Any) -> bool:
        """Whether `values`, which the innermost running module hands on, hold one. If it had none, it has made it."""
        is_found = self.culprit is None and "-inf" in worst_values(values).values()
        if is_found and self._running and not self._running[-1].has_minus_infinity:
            call = self._running[-1]
            call.has_minus_infinity = True
            self.minus_infinities[call.name] = class_of(self._modules[call.name]).__name__
        return is_found

    def _claim(self, name: str, values: Any) -> None:
        """Watch the gradients of the graph's nodes behind `values` that have no module yet, on behalf of `name`."""
        waiting = [leaf.grad_fn for _, leaf in leaves(values) if isinstance(leaf, torch.Tensor)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._nodes and node.next_functions:
                self._nodes.add(node)
                node.register_hook(partial(self._look_at_node, name, node.name()))
                waiting += [following for following, _ in node.next_functions]

    def _look_at_node(self, name: str, operation: str, given: Any, taken: Any) -> None:
        """A node that takes a bad gradient only passes it on. It comes from the code after the last module."""
        if self.culprit is None and worst_values(taken):
            self.culprit = Culprit(self.place, "gradient", OUTSIDE)
        self._look(name, operation, given)

    def _look(self, name: str, operation: str | None, values: Any) -> None:
        """Note `name` as the culprit if it is the first whose `values` hold a NaN or an infinity.

        They are its outputs, or the gradients that `operation` gives.
        """
        for _, tensor in _floats_in(values) if self.culprit is None else ():
            is_bad = ~tensor.isfinite() if operation else ~(tensor < math.inf)
            if is_bad.any():
                self.culprit = self.culprit or self._blame(name, operation, is_bad)
            elif self._masked is None and tensor.isinf().any():
                self._masked = self._blame(name, operation, tensor.isinf())

    def _blame(self, name: str, operation: str | None, is_bad: torch.Tensor) -> Culprit:
        by_row = is_bad.reshape(len(is_bad) if is_bad.ndim else 1, -1).any(1)
        rows = () if by_row.all() else tuple(by_row.nonzero().flatten().tolist())
        kind = class_of(self._modules[name]).__name__ if name in self._modules else None
        return Culprit(self.place, "gradient" if operation else "output", name, kind, operation, rows)


def _floats_in(tree: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Its dense tensors, arrays and numbers of a floating type, each after its key, as in `['labels']`."""
    for path, leaf in leaves(tree):
        if isinstance(leaf, (float, np.floating)) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
            leaf = torch.tensor(np.array(leaf, dtype=float))
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.layout is torch.strided:
            yield "".join(f"[{key!r}]" for key in path), local(leaf).detach()


def worst_values(tree: Any) -> dict[str, str]:
    """By key, for what is not finite in `tree`: the first of `nan`, `inf` and `-inf` that it holds."""
    return {
        key: "nan" if tensor.isnan().any() else "inf" if tensor.isposinf().any() else "-inf"
        for key, tensor in _floats_in(tree)
        if not tensor.isfinite().all()
    }


def is_bad_sample(dataset: Any, index: Any) -> bool:
    """Whether it holds a NaN or plus infinity when it is read again.

    A row of the batch would not tell, since a collator may sort the samples or put them along another axis.
    """
    with suppress(Exception):  # Some datasets give only whole batches.
        return bool({*worst_values(dataset[index]).values()} - {"-inf"})
    return False


def non_finite_weights(parameters: Mapping[str, nn.Parameter]) -> set[str]:
    """The names of those that hold a NaN or an infinity, on this rank."""
    dense = {name: local(each) for name, each in parameters.items() if not nn.parameter.is_lazy(each)}
    return {name for name, each in dense.items() if each.layout is torch.strided and not each.isfinite().all()}
