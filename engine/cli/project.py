"""init."""

from __future__ import annotations

import os
import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from ..errors import EngineError

commands = typer.Typer()

_STARTER = ("config.yaml", "model.py", "dataset.py", "hook.py")


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or an existing folder.")]) -> None:
    """Write a small working project: a config, a model, a dataset and a hook.

    If one of its files exists already, nothing is written.
    """
    if taken := [name for name in _STARTER if os.path.lexists(folder / name)]:
        raise EngineError(f"{folder} already has {', '.join(taken)}, so nothing was written. Choose another folder.")
    source = resources.files(__package__) / "starter"
    contents = {folder / name: (source / name).read_bytes() for name in _STARTER}
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            with path.open("xb") as file:
                written.append(path)
                file.write(content)
    except OSError as error:
        for path in written:
            path.unlink()
        cause = "it is a file" if os.path.isfile(folder) else error.strerror
        raise EngineError(f"Can't write to the folder {folder}: {cause}.") from None
    print(f"Wrote {', '.join(_STARTER)} to {folder}. To train:")
    print(f"  cd {shlex.quote(str(folder))}\n  engine train config.yaml")
