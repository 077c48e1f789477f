"""Which of two values of a metric is better."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from ..errors import ConfigError, nearest

Rule = Literal["min", "max"]

# Words in the names of metrics for which lower is better, and higher.
_LOWER = {"loss", "error", "err", "perplexity", "ppl", "wer", "cer", "rmse", "mse", "mae", "mape", "nll", "fid"}
_HIGHER = {
    *("accuracy", "acc", "a1", "a2", "a3", "f1", "fmeasure", "hmean", "map", "ap", "iou", "miou", "dice"),
    *("precision", "recall", "auc", "auroc", "bleu", "rouge", "psnr", "ssim", "r2", "reward"),
}


def direction(key: str, rule: str) -> Rule:
    """Whether the metric `key` should go down or up: `rule` itself, or for "auto" what the words of `key` say.

    Raises ConfigError for any other rule, and if the words say nothing.
    """
    if rule in ("min", "max"):
        return "min" if rule == "min" else "max"
    if rule != "auto":
        raise ConfigError(f"rule must be min, max or auto, found {rule!r}.")
    # The last part decides, since a validation set's name comes first: `error_set/accuracy`.
    for part in reversed(key.split("/")):
        camel_case_apart = re.sub("(?<=[a-z0-9])(?=[A-Z][a-z])", " ", part)
        words = re.findall(r"[a-z0-9]+", f"{part} {camel_case_apart}".lower())
        known = {form for word in words for form in (word, word.rstrip("0123456789"))}
        if known & _LOWER:  # `dice_loss` is a loss.
            return "min"
        if known & _HIGHER:
            return "max"
    raise ConfigError(f"rule: auto does not know whether {key!r} should go up or down. Set rule to min or max.")


def is_better(value: float, best: float | None, rule: Rule, margin: float = 0.0) -> bool:
    """Whether `value` beats `best` by more than `margin`. NaN never does, and any other value beats None."""
    if math.isnan(value):
        return False
    if best is None:
        return True
    return value < best - margin if rule == "min" else value > best + margin


def look_up(values: Mapping[str, Any], key: str, asker: str) -> float:
    """The metric `key` among `values`. Raises ConfigError, in the name of `asker`, if it is absent or no number."""
    if key not in values:
        match = nearest(key, values)
        hint = f" Did you mean {match!r}?" if match else ""
        raise ConfigError(
            f"{asker}: nothing produces the metric {key!r}. There are: {', '.join(values) or 'none'}.{hint}"
        )
    try:
        return float(values[key])
    except (TypeError, ValueError):
        raise ConfigError(f"{asker}: the metric {key!r} is not a single number.") from None
