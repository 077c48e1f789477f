"""The outbox's files, as a later start finds them."""

import json
import math
import subprocess
import sys

from jobs import environment

from engine.reporting.outbox import Head, Outbox, Point


def number(step, value=1.0):
    return Point(step, "train/loss", "number", value, time=1000)


def test_a_later_start_finds_the_head_and_the_points_without_a_line_that_was_cut_short(tmp_path):
    outbox = Outbox(tmp_path / "outbox")
    outbox.reopen(Head(2, "someone"), step=2)
    outbox.add([number(4), number(6), number(8)])
    with (outbox.folder / "journal.jsonl").open("a") as file:
        file.write('[10, "train/lo')
    later = Outbox(outbox.folder)
    assert later.head == Head(2, "someone")
    later.reopen(Head(4), step=6)
    later.add([number(7)])
    assert Outbox(outbox.folder).waiting() == [number(6), number(7)]


def test_nan_and_infinity_are_stored_as_strict_json_and_come_back_as_numbers(tmp_path):
    Outbox(tmp_path / "outbox").add([number(1, math.nan), number(2, -math.inf), Point(3, "note", "text", "nan")])
    lines = (tmp_path / "outbox/journal.jsonl").read_text().splitlines()
    assert [json.loads(line)[3] for line in lines[1:]] == ["nan", "-inf", "nan"]
    nan, infinity, text = (point.value for point in Outbox(tmp_path / "outbox").waiting())
    assert math.isnan(nan)
    assert (infinity, text) == (-math.inf, "nan")


def test_the_folder_goes_when_all_is_confirmed_and_comes_back_with_its_head(tmp_path):
    outbox = Outbox(tmp_path / "outbox")
    outbox.reopen(Head(recipient="run"), step=0)
    outbox.add([Point(1, "picture", "image", b"png"), number(2)])
    outbox.confirm(1)
    assert outbox.folder.exists()
    outbox.confirm(1)
    assert not outbox.folder.exists()
    outbox.add([number(3)])
    later = Outbox(outbox.folder)
    assert (later.head.recipient, later.waiting()) == ("run", [number(3)])


def test_the_modules_of_the_helper_processes_import_no_torch():
    modules = "engine.process.helper, engine.reporting.mlflow_store, engine.storage.store_process"
    program = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], env=environment(), timeout=60, check=False).returncode == 0
