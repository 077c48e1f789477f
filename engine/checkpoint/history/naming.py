"""The names of checkpoints: checking those that users choose, filling in templates, and finding a free one.

A template is written like a format string, but it comes from a config, so it can't reach attributes or leave the
folder.
"""

from __future__ import annotations

import itertools
import re
import string
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import ConfigError
from ...metrics.ranking import look_up
from .catalog import ALIASES

_MAX_BYTES = 200
_COUNTERS = ("epoch", "iter", "step", "updates")
_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f]')


def check_name(name: str) -> str:
    """Return a name of the user's choice without `.pth`. A path or a reserved name is a `ConfigError`."""
    if not isinstance(name, str):
        raise ConfigError(f"A checkpoint's name must be text, found {name!r}.")
    name = name.removesuffix(".pth")
    if not name or name.startswith(".") or _UNSAFE.search(name) or len(name.encode()) > _MAX_BYTES:
        raise ConfigError(f"{name!r} can't name a checkpoint: use a plain file name, and save_dir for the folder.")
    if name in ALIASES or name.endswith("_trainer_state"):
        raise ConfigError(f"{name!r} can't name a checkpoint, since the trainer uses that name itself.")
    return name


def check_template(template: str) -> None:
    """Raise `ConfigError` for a template that could not be filled in, long before the first save would."""
    from_template(template, dict.fromkeys([*metrics_in(template), *_COUNTERS], 1))


def metrics_in(template: str) -> list[str]:
    """The fields of a template that are not counters, and so must be metrics."""
    try:
        return [field for _, field, _, _ in string.Formatter().parse(template) if field and field not in _COUNTERS]
    except ValueError as error:
        raise ConfigError(f"filename {template!r}: {error}.") from None


def from_template(template: str, values: Mapping[str, Any]) -> str:
    """Fill in a template from counters and metrics: `run-{epoch:02d}` gives `run-epoch=03`."""
    name = ""
    for text, field, spec, conversion in string.Formatter().parse(template):
        name += text
        if field is None:
            continue
        if not field or conversion or re.search(r"\[|\._", field) or re.search(r"\{|\d{3}", spec or ""):
            raise ConfigError(
                f"filename {template!r}: a field is a counter or a metric, and a format, as in {{val_loss:.3f}}."
            )
        value = look_up(values, field, f"filename {template!r}")
        try:
            name += f"{flat(field)}={flat(format(int(value) if field in _COUNTERS else value, spec or ''))}"
        except ValueError as error:
            raise ConfigError(f"filename {template!r}: {error}.") from None
    return check_name(name)


def flat(text: str) -> str:
    """Replace the characters that some file system refuses in a name."""
    return _UNSAFE.sub("_", text)


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """The first of `name`, `name_v1`, `name_v2`, ... that is not taken."""
    candidates = itertools.chain([name], (f"{name}_v{version}" for version in itertools.count(1)))
    return next(candidate for candidate in candidates if not is_taken(candidate))
