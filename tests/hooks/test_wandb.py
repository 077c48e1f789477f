"""WandbHook, offline and against a server on loopback, held against an unbroken run's metrics.jsonl."""

import contextlib
import gzip
import html
import http.server
import json
import re
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from jobs import Crash, GoBack, Probe, assert_same, make, state_of
from processes import python
from showing import IMAGES, TEXTS, Showing, value_of
from test_loggers import EVERY, curves_in

from engine import EngineError
from engine.hooks import WandbHook
from engine.reporting.images import as_png

pytestmark = pytest.mark.long

BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _local_only(monkeypatch, tmp_path):
    variables = {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "BASE_URL": "http://127.0.0.1:9",
        "X_DISABLE_STATS": "true",
    }
    variables |= {f"{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    if sys.modules.get("wandb"):
        sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    (trainer := make(folder := tmp_path_factory.mktemp("unbroken"), **EVERY)).train()
    return curves_in(folder), state_of(trainer)


def job(*hooks, **arguments):
    return make("run", WandbHook(interval=2, project="tests", **arguments), *hooks, **EVERY)


def records_in(file):
    """A `.wandb` file is a log of LevelDB's: blocks of fragments, each with a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = file.read_bytes(), HEADER, b""
    while (at := at + (-at % BLOCK if -at % BLOCK < HEADER else 0)) + HEADER <= len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        parts, at = parts + content[at + HEADER : at + HEADER + length], at + HEADER + length
        if kind in (1, 4):  # Whole, or the last part.
            yield Record.FromString(parts)
            parts = b""


def read_offline(folder):
    """What `wandb sync` would send: the runs, the curves, the images and the texts."""
    runs, curves, images, texts = [], {}, {}, {}
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        for record in records_in(file):
            runs += [record.run] if record.HasField("run") else []
            for item in record.history.item:
                key, *inner = item.nested_key or [item.key]
                step, value = record.history.step.num, json.loads(item.value_json)
                if inner == ["path"] and (media := file.parent / "files" / value).suffix == ".png":
                    images.setdefault(key, []).append((step, value_of(media)))
                elif inner == ["path"]:
                    shown = re.search(r"<pre[^>]*>([^<]*)</pre>", media.read_text())[1]
                    texts.setdefault(key, []).append((step, html.unescape(shown)))
                elif not inner and not key.startswith("_"):
                    curves.setdefault(key, []).append((step, value))
    return runs, curves, images, texts


def assert_offline_shows(trainer, unbroken):
    runs, curves, images, texts = read_offline("run")
    assert {(run.run_id, run.project, run.display_name) for run in runs} == {(trainer.run_id, "tests", "run")}
    assert (curves, images, texts) == (unbroken[0], IMAGES, TEXTS)
    assert_same(state_of(trainer), unbroken[1])
    assert not list(Path("run/wandb").glob("unsent-*/*.png"))


class SignalInEvaluation(Probe):
    """It comes between the row of training and that of the evaluation, which have one step."""

    def after_val_iter(self, trainer):
        Probe(trainer.iter + 1, "SIGTERM").after_train_iter(trainer)


def test_stops_crashes_and_a_rollback_leave_one_run_with_each_step_once(unbroken):
    for stop in (Probe(5, "SIGTERM"), SignalInEvaluation(), Probe(17), Probe(20, "SIGTERM")):
        with pytest.raises((Crash, SystemExit)):
            job(Showing(), stop).train()
    job(Showing(), GoBack(27, "epoch_1")).train()
    (trainer := job(Showing())).train()
    assert_offline_shows(trainer, unbroken)
    config = {item.key: json.loads(item.value_json) for item in read_offline("run")[0][0].config.update}
    assert config["train"]["optimizer"] == {"type": "AdamW", "lr": 0.01}


KILLED = """
import os, signal, sys, psutil
from test_wandb import Probe, Showing, job

class All(Probe):
    def after_train_iter(self, trainer):
        if trainer.iter + 1 == self.at:
            trainer._engine_core.checkpointer.wait()
            for child in psutil.Process().children(recursive=True):
                child.send_signal(getattr(signal, self.how))
        super().after_train_iter(trainer)

job(Showing(), All(int(sys.argv[1]), sys.argv[2])).train()
"""


def test_so_do_signals_that_reach_wandbs_own_process_too(unbroken):
    for at, how, status in ((13, "SIGKILL", -9), (16, "SIGTERM", 143), (25, "SIGKILL", -9)):
        done = python("-c", KILLED, at, how)
        assert done.returncode == status, done.stderr
    (trainer := job(Showing())).train()
    assert_offline_shows(trainer, unbroken)


def test_a_resume_sends_the_journal_that_an_earlier_release_left():
    (first := make("run", Probe(10, "stop"), **EVERY)).train()
    killed_client = Path("run/wandb/offline-run-old")
    killed_client.mkdir(parents=True)
    (killed_client / "run.wandb").touch()
    journal = Path(f"run/wandb/unsent-{first.run_id}-WandbHook")
    journal.mkdir()
    (journal / "a.png").write_bytes(as_png(np.full((2, 2, 3), 7, np.uint8)))
    (journal / "journal.jsonl").write_text(
        '[2, "offline-run-old"]\n'
        '[2, "train/old", "number", 0.5]\n'  # An earlier client has sent it.
        '[4, "train/old", "number", 1.5]\n'
        '[6, "train/old", "number", Infinity]\n'
        '[7, "picture", "image", "a.png"]\n'
        '[8, "note", "text", "<b>"]\n'
        '[12, "train/old", "number", 2.5]\n'  # After the checkpoint.
        '[14, "cut sh'
    )
    job().train()
    _, curves, images, texts = read_offline("run")
    assert curves["train/old"] == [(4, 1.5), (6, float("inf"))]
    assert (images, texts) == ({"picture": [(7, 7)]}, {"note": [(8, "<b>")]})
    assert [file.name for file in killed_client.iterdir()] == ["run.killed"]


def test_a_missing_extra_is_reported_before_the_first_batch(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(EngineError, match=r"pip install '\.\[wandb\]'"):
        job(probe := Probe()).train()
    assert not probe.iterations


class Server(http.server.BaseHTTPRequestHandler):
    """As much of W&B's as its client needs to make a run, stream its history and resume it."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        if self.server.status != 200:
            self.send_error(self.server.status)
            return
        if self.path.endswith("/file_stream"):
            part = request.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
            self.server.history[part["offset"] : part["offset"] + len(part["content"])] = part["content"]
        answer = json.dumps({"data": self.data_for(request)} if self.path == "/graphql" else {}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def data_for(self, request):
        history, project = self.server.history, {"name": "tests", "entity": {"name": "team"}}
        if "upsertBucket" in request["query"]:
            self.server.runs |= {request["variables"].get("name")} - {None}
            run = {
                "id": "1",
                "name": next(iter(self.server.runs)),
                "project": project,
                "historyLineCount": len(history),
            }
            return {"upsertBucket": {"bucket": run}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "historyTail" in request["query"] and self.server.runs:
            run = {
                "id": "1",
                "name": next(iter(self.server.runs)),
                "config": "{}",
                "wandbConfig": '{"t": 1}',
                "tags": [],
            }
            run |= {"historyLineCount": len(history), "historyTail": json.dumps(history[-1:]), "summaryMetrics": "{}"}
            return {"model": {**project, "bucket": run | {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}}}
        return {"viewer": {"id": "1", "entity": "team", "username": "team"}} if "viewer" in request["query"] else {}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.history, server.runs, server.status = [], set(), 200
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        variables = {"MODE": "online", "BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield server
        server.shutdown()


def assert_server_shows(server, trainer, unbroken):
    curves = {}
    for row in map(json.loads, server.history):
        for key in (key for key in row if not key.startswith("_")):
            curves.setdefault(key, []).append((row["_step"], row[key]))
    assert (server.runs, curves) == ({trainer.run_id}, unbroken[0])


def test_a_server_gets_each_step_once_also_from_machines_that_have_only_the_checkpoint(server, unbroken):
    for stop in (Probe(5, "SIGTERM"), SignalInEvaluation(), Probe(17), Probe(20, "SIGTERM")):
        with pytest.raises((Crash, SystemExit)):
            job(stop).train()
        shutil.rmtree("run/wandb")
    (trainer := job()).train()
    assert_server_shows(server, trainer, unbroken)


def test_a_server_that_is_away_gets_the_rest_from_a_resume(server, unbroken, monkeypatch, caplog):
    server.status = 503
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    with contextlib.suppress(SystemExit):
        job(Probe(15, "SIGTERM")).train()
    assert "Training goes on" in caplog.text
    sys.modules["wandb"].teardown()
    server.status = 200
    monkeypatch.delenv("WANDB_INIT_TIMEOUT")
    (trainer := job()).train()
    assert_server_shows(server, trainer, unbroken)


def test_a_key_that_the_server_refuses_is_an_error_before_the_first_batch(server):
    server.status = 401
    with pytest.raises(EngineError, match="Can't log to W&B"):
        job(probe := Probe()).train()
    assert not probe.iterations
