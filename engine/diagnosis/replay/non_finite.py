"""Finds the module in which a step's first NaN or infinity arises."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ...trees import leaves
from ...wrappers import local


class Tracer:
    """Watches the outputs and gradients of modules during a step, and remembers the first that is not finite.

    Run the forward and the backward pass inside `tracing()`, and then read `culprit`. A gradient is blamed on the
    innermost module that was running when its node of the autograd graph was made.

    Args:
        modules: The modules to watch, by name.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._running: list[str] = []
        self._nodes: set[Any] = set()
        self._first: tuple[str, str] | None = None
        self._masked: tuple[str, str] | None = None  # Minus infinity is how masks are written, so it is a last guess.

    @property
    def culprit(self) -> tuple[str, str] | None:
        """The name of the module to blame and either "output" or "gradient", or None if all values were finite."""
        return self._first or self._masked

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Hook the modules for the length of the block. TorchScript modules take no hooks, and are left out."""
        with ExitStack() as stack:
            for name, module in self._modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(partial(self._leave, name), always_call=True))
            yield

    def _enter(self, name: str, module: nn.Module, arguments: Any, keywords: Any) -> None:
        if self._running:
            self._claim(self._running[-1], (arguments, keywords))
        self._running.append(name)

    def _leave(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        self._running = self._running[:-1]
        self._look(name, "output", output)
        self._claim(name, output)

    def _claim(self, name: str, values: Any) -> None:
        """Watch the gradients of the graph's nodes behind `values` that have no module yet, on behalf of `name`."""
        waiting = [leaf.grad_fn for _, leaf in leaves(values) if isinstance(leaf, torch.Tensor)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._nodes and node.next_functions:
                self._nodes.add(node)
                node.register_hook(lambda gradients, _: self._look(name, "gradient", gradients))
                waiting += [following for following, _ in node.next_functions]

    def _look(self, name: str, what: str, values: Any) -> None:
        """Note `name` as the culprit if it is the first whose `values` hold a NaN or an infinity."""
        for _, leaf in leaves(values) if self._first is None else ():
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.layout is torch.strided:
                tensor = local(leaf).detach()
                if not (tensor < math.inf).all():
                    self._first = name, what
                elif self._masked is None and tensor.isinf().any():
                    self._masked = name, what
