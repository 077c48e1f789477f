"""What the manual documents must keep working. Running this file with `python` records what has been added."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import engine
import engine.builder
import engine.hooks
from engine.cli import app
from engine.config.schema import Section, Settings
from engine.training.session import TrainResult

PINNED = Path(__file__).parents[1] / "data" / "public_interface.txt"
TRAINER_ATTRIBUTES = ("cfg", "device", "log_buffer", "stored_cfg", "work_dir", "world")  # Beside its properties.
# The processor's other methods are not for users.
PROCESSOR_METHODS = ("save_checkpoints", "load_checkpoints")


def signature(name, function):
    """One line for each parameter, so that adding one at the end leaves the others as they are."""
    yield name
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        place = position if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        yield f"{name} {place} {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")


def members(name, kind):
    if kind is engine.Priority:
        yield from (f"{name}.{member.name}={member.value}" for member in kind)
    elif issubclass(kind, Exception):
        yield f"{name}({', '.join(base.__name__ for base in kind.__bases__)})"
    elif issubclass(kind, engine.Hook) and kind is not engine.Hook:
        yield from signature(name, kind)
        yield f"{name}.PRIORITY={int(kind.PRIORITY)}"
    else:
        yield from signature(name, kind)
        for key in PROCESSOR_METHODS if kind is engine.CheckpointProcessor else vars(kind):
            if not key.startswith("_"):
                value = getattr(kind, key)
                yield from signature(f"{name}.{key}", value) if callable(value) else [f"{name}.{key}"]


def keys(prefix, section):
    for name, field in section.model_fields.items():
        is_plain = isinstance(field.default, (bool, int, float, str))
        yield f"config {prefix}{name}" + (f"={field.default!r}" if is_plain else "")
        for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
            kind = (getattr(kind, "__args__", None) or [kind])[-1] if name == "optimizers" else kind
            if type(kind) is type(Section):
                yield from keys(f"{prefix}{name}.", kind)


def interface():
    for module in (engine, engine.hooks, engine.builder):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if isinstance(value, type):
                yield from members(name, value)
            else:
                yield from signature(name, value) if callable(value) else [name]
    yield from signature("LoadCheckpointHook.load_checkpoint", engine.hooks.LoadCheckpointHook.load_checkpoint)
    yield from (f"train().{field.name}" for field in dataclasses.fields(TrainResult))
    yield from keys("", Settings)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"engine {name} {flag}" for parameter in command.params for flag in parameter.opts)


def test_every_released_name_signature_key_and_flag_is_still_there():
    assert set(PINNED.read_text().splitlines()) - set(interface()) == set()


def test_nothing_becomes_public_without_being_pinned():
    assert set(interface()) - set(PINNED.read_text().splitlines()) == set()


def test_the_manual_names_all_that_is_pinned():
    root = Path(__file__).parents[2]
    manual = set(
        re.findall(r"\w+", "".join(page.read_text() for page in [*root.glob("*.md"), *root.glob("docs/**/*.md")]))
    )
    names = {line.split()[0].partition("=")[0].partition("(")[0].rpartition(".")[2] for line in interface()}
    assert names - manual == set()


def test_the_trainer_has_the_documented_attributes():
    from torch import nn

    assert set(TRAINER_ATTRIBUTES) - set(vars(engine.EpochBasedTrainer(nn.Linear(1, 1)))) == set()


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted({*PINNED.read_text().splitlines(), *interface()})) + "\n")
