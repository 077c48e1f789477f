"""The one rule for a batch's weight: it is the count behind its loss's mean.

That is `loss_weight` if the user gives one. Else, if the loss is made of one mean cross entropy, it is that one's
denominator: the scored labels, or their class weights. Else it is the batch's samples. Accumulation, the ranks, the
global batch, `val_loss` and `perplexity` all go by it.

A cross entropy is observed where it is computed, so it may lie anywhere: in the config's loss, in a step, or deep in a
library's model, which has shifted and flattened the labels in its own way.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode, has_torch_function_unary

from ..torch_private import as_plain_tensors, is_traced, is_transformed, observing_cross_entropy, sequence_number
from ..trees import leaves

# torch's cross entropies, with the names of their positional arguments.
_ARGUMENTS: list[tuple[Any, tuple[str, ...]]] = [
    (functional.cross_entropy, ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")),
    (functional.nll_loss, ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")),
    (getattr(functional, "linear_cross_entropy", None), ("input", "linear_weight", "target")),
]


class CrossEntropy:
    """One call of `cross_entropy` or `nll_loss`, with what is needed to count its labels later.

    Attributes:
        is_mean: Whether its reduction was `mean`.
        is_sum: In an evaluation, whether it was `sum`.
        node: Its node in the autograd graph, if it has a gradient.
        is_compiled: Whether it is in compiled code, which shows neither its result nor its node.
        has_gradient: There, whether its input has one.
        plain: Its mean without smoothing and class weights, if that was asked for.
    """

    is_sum = is_compiled = has_gradient = False
    plain: torch.Tensor | None = None
    _count: Any = None

    def __init__(self, target: torch.Tensor, weights: Any, ignored: int, is_mean: bool, node: Any) -> None:
        self.target = target
        self.weights = weights
        self.ignored = ignored
        self.is_mean = is_mean
        self.node = node

    def labels(self) -> Any:
        """How many labels it has scored. Probabilities count by their rows, whatever the class weights are."""
        if self.target.is_floating_point():
            return self.target.numel() // self.target.shape[min(self.target.ndim - 1, 1)]
        return (self.target != self.ignored).sum()

    def count(self) -> Any:
        """The denominator of its mean."""
        if self._count is None and (self.weights is None or self.target.is_floating_point()):
            self._count = self.labels()
        elif self._count is None:
            is_scored = self.target != self.ignored
            self._count = (self.weights.detach().float()[self.target.long() * is_scored] * is_scored).sum()
        return self._count

    def shares_count_with(self, other: CrossEntropy) -> Any:
        """Whether both score the same places alike, as two heads or two passes do. It may be a tensor on a device."""
        if self.target.numel() != other.target.numel() or self.target.dtype != other.target.dtype:
            return False
        if self.target.is_floating_point():
            return self.count() == other.count()
        places = (self.target != self.ignored).flatten() == (other.target != other.ignored).flatten()
        return places.all() & (self.count() == other.count())

    def is_part_of(self, loss: Any) -> bool:
        """Whether `loss` is made of its result. Where that can't be told, as in compiled code, it counts as such."""
        if isinstance(loss, _Followed):
            return self in loss.sources or self.is_compiled
        if not isinstance(loss, torch.Tensor) or (self.is_compiled and loss.grad_fn is None):
            return True
        if self.is_compiled:
            return self.has_gradient
        return self.node is not None and _leads_to(loss.grad_fn, self.node)


class Weight:
    """A batch's share in a mean over several. Most steps never need the number, so it is worked out when asked for.

    Args:
        given: The user's `loss_weight`, or None.
        loss: What is weighed. A cross entropy counts only if it is part of that.
        calls: The cross entropies that the batch has computed.
        samples: Gives the batch's samples.
    """

    __slots__ = ("_calls", "_count", "_loss", "_room", "_samples", "is_given", "may_divide_by_zero")

    def __init__(self, given: Any, loss: Any, calls: Sequence[CrossEntropy], samples: Callable[[], int]) -> None:
        self.is_given = self.may_divide_by_zero = given is not None
        self._count = given
        self._loss = loss
        self._calls = calls
        self._samples = samples

    def count(self) -> Any:
        """A number, or a tensor that may be on a device."""
        if self._count is None:
            self._count = self._counted()
            self._loss, self._calls = None, ()
        return self._count

    def room(self) -> int:
        """How many labels the batch has room for, scored or not."""
        self.count()
        return self._room

    def _counted(self) -> Any:
        """The labels that the loss is a mean over, if its cross entropies agree on that. Else the samples.

        On a GPU the choice is made there, by `torch.where`, so that the step does not wait.
        """
        loss, self._room = self._loss, 0
        means = [call for call in self._calls if call.is_mean and call.is_part_of(loss)]
        if not means:
            return self._samples()
        first, *others = means
        # An ignored label gets no gradient. One whose class has the weight 0 gets 0/0.
        self.may_divide_by_zero = first.weights is not None
        self._room = 0 if first.target.is_floating_point() else first.target.numel()
        count, holds = first.count(), True
        for other in others:
            holds = holds & first.shares_count_with(other)
        if isinstance(loss, torch.Tensor) and (first.node is None or loss.grad_fn is not first.node):
            # Without labels a mean is NaN. A loss that has a value even so has other terms, which must not be lost.
            holds = holds & ((count != 0) | (loss.detach().nan_to_num() == 0).all())
        if isinstance(holds, torch.Tensor):
            return torch.where(holds, count, self._samples())
        return count if holds else self._samples()


class _Followed(torch.Tensor):
    """In an evaluation, the class of whatever is made of a cross entropy, until the batch ends.

    Without gradients there is no graph to tell a loss's `sources` by.
    """

    sources: frozenset[CrossEntropy]
    followed: list[torch.Tensor]  # All of the batch's, which get their own class back at its end.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with as_plain_tensors():
            result = function(*arguments, **(keywords or {}))
        made = arguments[0] if function is torch.Tensor.__setitem__ else result
        if type(made) in (torch.Tensor, cls):
            inputs = [leaf for _, leaf in leaves((arguments, keywords)) if isinstance(leaf, cls)]
            if inputs:
                _follow(made, frozenset().union(*(each.sources for each in inputs)), inputs[0].followed)
        return result


def _follow(tensor: Any, sources: frozenset[CrossEntropy], followed: list[torch.Tensor]) -> None:
    if type(tensor) is torch.Tensor:
        tensor.__class__ = _Followed
        followed.append(tensor)
    tensor.sources, tensor.followed = sources, followed


def _leads_to(root: Any, node: Any) -> bool:
    """Whether `node` is in the graph below `root`. Only what was computed after it needs to be searched."""
    first = sequence_number(node)
    waiting, seen = [root], set()
    while waiting:
        each = waiting.pop()
        if each is node:
            return True
        if each is not None and each not in seen and sequence_number(each) >= first:
            seen.add(each)
            waiting += [following for following, _ in each.next_functions]
    return False


class LossCounter:
    """Notes the cross entropies of the current batch, between `begin` and `end`, while it is `attached`.

    In eager code it is told of each call, which costs the other operations nothing. Compiled code makes no calls, so a
    step that has any must run inside `tracing()`.

    Attributes:
        calls: Those of the current batch. None between batches.
        has_compiled_code: Whether steps need `tracing()`.
        has_missed: Whether the current batch has compiled a cross entropy outside of that.
    """

    def __init__(self, has_compiled_code: bool) -> None:
        self.calls: list[CrossEntropy] | None = None
        self.has_compiled_code = has_compiled_code
        self.has_missed = False
        self._is_evaluating = self._wants_likelihood = False
        self._followed: list[torch.Tensor] = []
        self._mode = _Tracing(self)

    @contextlib.contextmanager
    def attached(self, *, is_evaluating: bool = False, wants_likelihood: bool = False) -> Iterator[None]:
        """Around training, or a pass over validation data, which may come in the middle of a training batch."""
        found = self.calls, self._is_evaluating, self._wants_likelihood
        self.calls, self._is_evaluating, self._wants_likelihood = None, is_evaluating, wants_likelihood
        try:
            with observing_cross_entropy(self._observe):
                yield
        finally:
            self.end()
            self.calls, self._is_evaluating, self._wants_likelihood = found

    def begin(self) -> None:
        self.calls = []
        self.has_missed = False

    def end(self) -> None:
        self.calls = None
        while self._followed:
            tensor: Any = self._followed.pop()
            del tensor.sources, tensor.followed
            tensor.__class__ = torch.Tensor

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """Around forward and backward passes. A layer that is computed again must be compiled as it first was."""
        return self._mode if self.has_compiled_code and not self._mode.is_active else contextlib.nullcontext()

    def weight(self, given: Any, loss: Any, samples: Callable[[], int]) -> Weight:
        """The weight of `loss`, which the current batch has computed."""
        return Weight(given, loss, self.calls or (), samples)

    def _observe(self, function: Callable[..., Any], result: torch.Tensor, arguments: tuple[Any, ...]) -> None:
        """Note one eager call of a cross entropy. An evaluation also keeps what perplexity needs of it."""
        scores, target, weights, reduction, ignored = arguments[:5]
        if self.calls is None or is_transformed(scores):  # Inside `vmap` it is no mean over the batch.
            return
        if type(scores) is not torch.Tensor and is_traced(scores):
            self.has_missed = self.has_missed or not self.has_compiled_code
            self.has_compiled_code = True
            return
        call = CrossEntropy(target, weights, ignored, reduction == 1, result.grad_fn)
        self.calls.append(call)
        if not self._is_evaluating:
            return
        call.is_sum = reduction == 2
        if self._wants_likelihood:
            is_plain = call.is_mean and weights is None and not any(arguments[5:])
            call.plain = result.clone() if is_plain else function(scores, target, None, 1, ignored)
        if type(result) is torch.Tensor and call.is_mean:
            _follow(result, frozenset([call]), self._followed)

    def note_traced(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        """While a call is being compiled. What this does becomes part of the compiled code."""
        if self.calls is None:
            return
        scores, target, ignored = options["input"], options["target"], options.get("ignore_index")
        ignored = -100 if ignored is None else ignored
        is_mean = options.get("reduction", "mean") == "mean"
        call = CrossEntropy(target, options.get("weight"), ignored, is_mean, None)
        call.is_compiled, call.has_gradient = True, scores.requires_grad
        if self._wants_likelihood:
            plain = {key: options[key] for key in options if key not in ("weight", "label_smoothing", "reduction")}
            call.plain = function(**plain)
        self.calls.append(call)


class _Tracing(TorchFunctionMode):
    """`torch.compile` traces through a mode, and repeats what it does to a list each time that the code runs."""

    def __init__(self, counter: LossCounter) -> None:
        super().__init__()
        self._counter = counter
        self.is_active = False

    def __enter__(self) -> Any:
        self.is_active = True
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        self.is_active = False
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if torch.compiler.is_compiling():
            for each, names in _ARGUMENTS:
                if function is each:
                    self._counter.note_traced(function, {**dict(zip(names, arguments, strict=False)), **keywords})
        return function(*arguments, **keywords)


def backward(loss: torch.Tensor, inputs: Sequence[torch.Tensor] | None = None, *, keeps_graph: bool) -> None:
    """`loss.backward`, in which `LossCounter.tracing` stays in force. Given tensors, torch would suspend it."""
    if type(loss) is torch.Tensor and has_torch_function_unary(loss):
        edges = None if inputs is None else list(map(get_gradient_edge, inputs))
        torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)], keeps_graph, inputs=edges)
    else:
        torch.autograd.backward(loss, retain_graph=keeps_graph, inputs=inputs)


def exact_sum(numbers: Sequence[float]) -> float:
    """A sum that does not depend on the order. `fsum` alone raises on infinities of both signs."""
    return math.fsum(numbers) if all(map(math.isfinite, numbers)) else float(sum(numbers))
