"""A command's output file, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import EngineError
from ..storage import disk


@contextlib.contextmanager
def output_file(path: Path, *, replace: bool) -> Iterator[BinaryIO]:
    """The file is opened first, so that a path that can't be written is found before the work is done."""

    def check() -> None:
        if os.path.isdir(path):
            raise EngineError(f"{path} is a folder. Name a file.")
        if os.path.lexists(path) and not replace:
            raise EngineError(f"{path} exists. Choose another name, or pass --force to replace it.")

    check()
    with contextlib.ExitStack() as stack:
        with disk.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(stack.enter_context(disk.replacing(path)).open("wb"))
        try:
            yield file
        except OSError as error:
            # Any other may be from the user's code, which runs meanwhile and keeps its traceback.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename:
                raise
            with disk.writing(path), stack:
                raise
        check()
        with disk.writing(path):
            stack.close()
