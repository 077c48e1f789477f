"""torchmetrics: how a metric that training has made is stored."""

from __future__ import annotations

import sys


def is_metric(cls: type) -> bool:
    """Whether it is a metric of torchmetrics, whose own `__getstate__` leaves out the closures that it holds."""
    return issubclass(cls, sys.modules["torchmetrics.metric"].Metric)
