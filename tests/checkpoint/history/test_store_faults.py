"""Stores that mislead, stall or work otherwise than S3, and clocks that are wrong."""

import datetime
import hashlib
import itertools
import os
import threading
import time
import uuid
from pathlib import Path

import fsspec
import pytest
import s3
from fsspec.implementations.memory import MemoryFileSystem
from jobs import Crash, GoBack, Probe, assert_same, make, manifest, state_of
from mirrors import At, KeepsStep, checkpoint_files, files_of, mirrored
from processes import wait_for

from engine.checkpoint.format.manifest import Manifest
from engine.errors import CheckpointError
from engine.storage import store_process, transfers
from engine.storage.location import Location

PAGE = b"<html><body><h1>We will be back soon.</h1></body></html>"
EVERY_FOURTH = {"period": {"by_epoch": False, "interval": 4}, "async_save": False}


# Maintenance


@pytest.mark.long_but_first
@pytest.mark.parametrize("part", ["list-type=2", "list-type=2&prefix={folder}%2F&", "manifest.json", "state.pth"])
def test_a_page_in_place_of_an_answer_is_an_error_and_neither_an_empty_mirror_nor_damage(remote, gate, part):
    make("first", max_epochs=2).train()
    remote.fill_from("first")
    before, part = remote.files(), part.format(folder=remote.folder)
    gate.refuses = lambda method, path: method == "GET" and part in path and "epoch_1" not in path and PAGE
    with pytest.raises(CheckpointError, match=r"is no listing|has sent 56 bytes for a file of"):
        mirrored(remote.url, probe := Probe(1), mirror={"timeout": 1}).train()
    assert (probe.iterations, remote.files()) == ([], before)


def test_in_the_middle_of_a_run_it_is_an_outage_and_no_takeover(remote, gate, caplog):
    def begin():
        gate.refuses = lambda method, path: PAGE

    def end():
        wait_for(lambda: "is tried again" in caplog.text or hook.has_lost())
        gate.refuses = lambda method, path: False

    hook = At({5: begin, 15: end})
    hook.has_lost = lambda: trainer._engine_core.checkpointer._mirror.lost is not None
    (trainer := mirrored(remote.url, hook)).train()
    assert remote.saved() == ["epoch_1", "epoch_2", "epoch_3"]


def test_a_listing_of_several_pages_is_read_to_its_end_or_not_at_all(remote, gate, monkeypatch):
    for name in "abcde":
        remote.put(name, b"x")
    folder = Location.parse(remote.url)
    monkeypatch.setitem(folder.fs.req_kw, "MaxKeys", 2)
    assert sorted(folder.files()) == list("abcde")
    gate.refuses = lambda method, path: "continuation-token" in path and PAGE
    with pytest.raises(CheckpointError, match="is no listing"):
        folder.files()


class Cloud(MemoryFileSystem):
    """A store in memory, for a test to give the ways of another."""

    protocol = "cloud"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("cloud://"))


def mirror_on(kind):
    fsspec.register_implementation("cloud", kind, clobber=True)
    return f"cloud://{uuid.uuid4().hex}"


def test_any_store_whose_listing_shows_nothing_is_refused():
    class Blind(Cloud):
        def ls(self, path, detail=True, **options):
            return []

    with pytest.raises(CheckpointError, match="its listing lacks a file that was just written"):
        mirrored(mirror_on(Blind), Probe(1)).train()


# Clocks


def set_clock_back(monkeypatch):
    class Behind(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.now(tz) - datetime.timedelta(hours=1)

    monkeypatch.setattr("engine.checkpoint.history.run_history.datetime", Behind)


@pytest.mark.parametrize("further", ["run", "copy"])
def test_the_place_that_is_further_counts_although_its_saves_have_earlier_times(further):
    mirrored("copy", max_iters=28, checkpoint=EVERY_FOURTH).train()
    for name in ("iter_20", "iter_24", "iter_28"):
        file = Path(further, f"{name}.manifest.json")
        stored = Manifest.read(Location(str(file)))
        earlier = datetime.datetime.fromisoformat(stored.time) - datetime.timedelta(hours=1)
        file.write_bytes(stored.model_copy(update={"time": earlier.isoformat()}).to_bytes())
        for each in files_of(name):
            Path({"run": "copy", "copy": "run"}[further], each).unlink()
    mirrored("copy", probe := Probe(), checkpoint=EVERY_FOURTH).train()
    assert probe.started_at == 28


@pytest.mark.parametrize("how", ["step back", "fresh"])
def test_what_was_saved_later_counts_although_the_clock_was_set_back(how, monkeypatch):
    mirrored("copy").train()
    set_clock_back(monkeypatch)
    with pytest.raises(Crash):
        make("run", Probe(25)).train(**{"step back": {"checkpoint_path": "run/epoch_1"}, "fresh": {"fresh": True}}[how])
    assert manifest("run/epoch_2")["time"] > manifest("copy/epoch_3")["time"]
    mirrored("copy", probe := Probe()).train()
    assert probe.started_at == 20


def test_also_on_a_new_node_whose_clock_is_behind(monkeypatch):
    mirrored("copy").train()
    set_clock_back(monkeypatch)
    mirrored("copy", work_dir="node", max_epochs=1).train(fresh=True)
    mirrored("copy", probe := Probe()).train()
    assert probe.started_at == 10


# Large files

LARGE = {"model.width": 300_000, "model.norm": False, "dataset.val": None, "train.optimizer": "SGD"}  # 9.6 MB.


def test_a_resume_asks_again_for_each_part_that_fails_and_for_no_other(remote, gate, monkeypatch):
    monkeypatch.setattr(transfers, "_PART", 2**17)
    (first := make("first", max_iters=1, options=LARGE, logging={"interval": 1})).train()
    remote.fill_from("first")
    numbers = itertools.count(1)
    gate.refuses = lambda method, path: method == "GET" and path.endswith("_1.pth") and not next(numbers) % 10 and 500
    (trainer := make("run", max_iters=1, options=LARGE)).train(f"{remote.url}/latest")
    assert_same(state_of(trainer), state_of(first))
    size = Path("first/iter_1.pth").stat().st_size
    assert sum(count for path, count in gate.fetched if path.endswith("_1.pth")) == size
    assert next(numbers) > size // 2**17 + 5


@pytest.mark.long
def test_so_does_the_process_that_reaches_a_mirror(remote, gate):
    remote.put("large", content := os.urandom(3 * 2**23 + 5))
    numbers = itertools.count(1)
    gate.refuses = lambda method, path: method == "GET" and next(numbers) in (2, 5, 6, 7) and 500
    with store_process.for_download(Location.parse(remote.url, timeout=60)) as folder:
        (folder / "large").download(Path("copy"))
    assert Path("copy").read_bytes() == content
    assert (len(gate.ranges), len(set(gate.ranges))) == (8, 4)


@pytest.fixture
def falls_silent(gate):
    """`falls_silent(method)` has the gate stop in the middle of such requests for a model file, for the whole test."""
    is_over, chunks = threading.Event(), itertools.count()

    def start(stalled):
        def on_chunk(method, path):
            if method == stalled and "iter_1.pth" in path and next(chunks) > 20:
                is_over.wait(120)

        gate.on_chunk = on_chunk

    yield start
    is_over.set()


@pytest.mark.long
def test_silence_inside_an_upload_ends_it_by_the_timeout(remote, falls_silent):
    falls_silent("PUT")
    larger = LARGE | {"model.width": 600_000}
    with pytest.raises(CheckpointError, match=r"failed for 3 s.* has not answered for [34] s"):
        mirrored(remote.url, mirror={"timeout": 3}, max_iters=1, options=larger).train()


@pytest.mark.long
@pytest.mark.parametrize("name", [None, "latest"])
def test_and_so_does_silence_inside_a_download(remote, falls_silent, name):
    make("first", max_iters=1, options=LARGE, logging={"interval": 1}).train()
    remote.fill_from("first")
    falls_silent("GET")
    with pytest.raises(CheckpointError, match=r"iter_1.pth: it has not answered for [34] s"):
        mirrored(remote.url, mirror={"timeout": 3}, options=LARGE).train(name and f"{remote.url}/{name}")


@pytest.mark.long
def test_a_link_on_which_a_part_takes_longer_than_the_timeout_is_not_silent(remote, gate):
    Path("file").write_bytes(content := os.urandom(2**23))
    gate.on_chunk = lambda method, path: time.sleep(0.04)  # 5 s for the file.
    with store_process.for_download(Location.parse(remote.url, timeout=3)) as folder:
        (folder / "file").write(Path("file"))
        (folder / "file").download(Path("copy"))
    assert Path("copy").read_bytes() == content


@pytest.mark.long
def test_a_log_that_has_grown_is_completed_within_the_store(remote, gate):
    def log(size):
        with open("run/train.log", "ab") as file:
            file.write(b"." * size + b"\n")

    mirrored(remote.url, At({0: lambda: log(6 * 2**20)}), KeepsStep(), checkpoint=EVERY_FOURTH).train()
    assert Path("run/train.log").read_bytes().startswith(remote.get("train.log"))
    assert b"Finished after 30 iterations" in remote.get("train.log")
    sent = [size for path, size in gate.sent if path.startswith(f"/{s3.BUCKET}/{remote.folder}/train.log")]
    assert len(sent) > 8 and sum(sent) < 7 * 2**20


# Google's and Azure's ways


@pytest.mark.parametrize("key", ["etag", "crc32c"])
def test_a_file_that_another_run_has_overwritten_is_known_by_any_stores_tag(key):
    class Tagged(Cloud):
        def info(self, path, **options):
            found = super().info(path, **options)
            return found | ({key: hashlib.md5(self.cat_file(path)).hexdigest()} if found["type"] == "file" else {})

        def ls(self, path, detail=True, **options):
            names = super().ls(path, detail=False)
            return [self.info(name) for name in names] if detail else names

    url, store = mirror_on(Tagged), Tagged()

    def overwrite():
        store.pipe_file(f"{url}/epoch_1.pth", bytes(store.size(f"{url}/epoch_1.pth")))

    mirrored(url, KeepsStep(), At({15: overwrite}), checkpoint={"async_save": False}).train()
    assert store.cat_file(f"{url}/epoch_1.pth") == Path("run/epoch_1.pth").read_bytes()


class CopiesLater(Cloud):
    """A copy is empty at first, and is filled once it has been asked about `looks` times, if its source is there."""

    looks = 2

    def __init__(self, **options):
        super().__init__(**options)
        self.pending = {}

    def cp_file(self, source, target, **options):
        self.pipe_file(target, b"")
        self.pending[self._strip_protocol(target)] = source, itertools.count(1)

    def info(self, path, **options):
        source, looks = self.pending.get(self._strip_protocol(path), (None, None))
        if source and next(looks) == self.looks and self.exists(source):
            self.pipe_file(path, self.cat_file(source))
        return super().info(path, **options)


def test_a_copy_that_the_store_makes_in_its_own_time_is_awaited_before_its_source_goes():
    url, abandoned = mirror_on(CopiesLater), {}
    note = At({24: lambda: abandoned or abandoned.update(checkpoint_files("run"))})
    mirrored(url, KeepsStep(), note, GoBack(25, "epoch_1"), checkpoint={"async_save": False}).train()
    for name in files_of("epoch_2"):
        assert Cloud().cat_file(f"{url}/superseded/1/{name}") == abandoned[name]


@pytest.mark.long
def test_a_copy_that_never_ends_is_an_error():
    class NeverCopies(CopiesLater):
        looks = None

    folder = Location.parse(mirror_on(NeverCopies), timeout=0.1)
    (folder / "source").write(b"weights")
    with pytest.raises(CheckpointError, match=r"The copy of .*source to .*target has not come to its end"):
        (folder / "source").copy_to(folder / "target")
