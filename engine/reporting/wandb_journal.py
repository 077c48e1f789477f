"""What a run has logged for Weights & Biases and can't yet count on being there, kept in the run's folder.

wandb's client loses what it has buffered when it is killed, which offline is nearly all, and can't take a point back.
"""

from __future__ import annotations

import contextlib
import json
import uuid
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..storage import disk


class Entry(NamedTuple):
    """One value at one step. That of an image is the name of its file."""

    step: int
    key: str
    kind: Literal["number", "image", "text"]
    value: Any


class Journal:
    """Owns a folder with the entries, a line each, and their images. A client that ends well empties it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sent = -1  # The last step of the clients that have ended well.
        self.client_dir: str | None = None  # The name of the folder of an offline client that has not.
        self._file = folder / "journal.jsonl"
        self.entries: list[Entry] = []  # Those that the current client has not been given.
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):  # A kill may have cut the last line short.
            head, *lines = self._file.read_bytes().splitlines()
            self.sent, self.client_dir = json.loads(head)
            for line in lines:
                self.entries.append(Entry(*json.loads(line)))

    def rewrite(self) -> None:
        """Make the files say what the attributes do."""
        lines = [[self.sent, self.client_dir], *self.entries]
        with disk.writing(self._file):
            self.folder.mkdir(parents=True, exist_ok=True)
            disk.replace_file(self._file, "".join(json.dumps(line) + "\n" for line in lines).encode())
            for image in set(self.folder.glob("*.png")) - {self.image_of(each) for each in self.entries}:
                image.unlink()

    def add(self, entries: list[Entry]) -> None:
        self.entries += entries
        with disk.writing(self._file), self._file.open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def keep_image(self, png: bytes) -> str:
        with disk.writing(file := self.folder / f"{uuid.uuid4().hex}.png"):
            disk.replace_file(file, png)
        return file.name

    def image_of(self, entry: Entry) -> Path | None:
        return self.folder / entry.value if entry.kind == "image" else None
