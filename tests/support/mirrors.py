"""Jobs with a mirror, and the tests' own view of one."""

import json
import time
import uuid
import zlib
from pathlib import Path

from jobs import make, saved

from engine import Hook

ENDINGS = (".pth", "_trainer_state.pth", ".manifest.json")


class Remote:
    """A new folder in the bucket."""

    def __init__(self, server):
        self.server, self.folder = server, uuid.uuid4().hex
        self.url = f"s3://bucket/{self.folder}"

    def names(self):
        return self.server.keys(self.folder)

    def saved(self):
        return [key.removesuffix(ENDINGS[2]) for key in self.names() if key.endswith(ENDINGS[2]) and "/" not in key]

    def get(self, name):
        return self.server.get(f"{self.folder}/{name}")

    def put(self, name, data):
        self.server.put(f"{self.folder}/{name}", data)

    def files(self):
        return {key: self.get(key) for key in self.names()}

    def fill_from(self, folder):
        for name in [*files_of(*saved(folder)), "metrics.jsonl"]:
            self.put(name, (Path(folder) / name).read_bytes())


def mirrored(url, *hooks, work_dir="run", mirror=None, checkpoint=None, **train):
    checkpoint = {**(checkpoint or {}), "mirror": {"url": str(url), **(mirror or {})}}
    return make(work_dir, *hooks, checkpoint=checkpoint, **{"resume": True, **train})


def files_of(*names):
    return sorted(name + ending for name in names for ending in ENDINGS)


def checkpoint_files(folder):
    found = (file for file in Path(folder).glob("*") if file.name.endswith(ENDINGS) and not file.is_symlink())
    return {file.name: file.read_bytes() for file in found}


def has_whole_checkpoint(folder):
    """One to resume from, by its checksums."""
    files = checkpoint_files(folder)
    manifests = (json.loads(content) for name, content in files.items() if name.endswith(ENDINGS[2]))
    return any(
        each["resumable"] and all(is_sound(files.get(record["name"], b""), record) for record in each["files"])
        for each in manifests
    )


def is_sound(content, record):
    return (len(content), f"{zlib.crc32(content):08x}") == (record["size"], record["crc32"])


class At(Hook):
    def __init__(self, actions):
        self.actions = actions

    def before_train_iter(self, trainer):
        self.actions.get(trainer.iter, lambda: None)()


class KeepsStep(Hook):
    """Waits for the mirror before each iteration, so that every checkpoint goes up and comes down."""

    def before_train_iter(self, trainer):
        while trainer.world.is_main and trainer._engine_core.checkpointer._storage._mirror._has_work():
            time.sleep(0.001)
