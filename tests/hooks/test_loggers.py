"""TensorBoard and MLflow, read back with their own readers and held against an unbroken run's metrics.jsonl."""

import base64
import contextlib
import http.server
import io
import json
import math
import os
import random
import shutil
import sys
import threading
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
from jobs import Crash, GoBack, Probe, assert_same, make, rows, state_of
from processes import python
from showing import IMAGES, TEXTS, Showing, value_of
from tensorboard.backend.event_processing import event_accumulator, plugin_event_multiplexer

from engine import ConfigError, EngineError, Hook
from engine.hooks import MLflowHook, TensorboardHook
from engine.reporting.images import as_png

EVERY = {"logging": {"interval": 2}, "resume": True}


@pytest.fixture(autouse=True)
def _local_only(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def loggers():
    return TensorboardHook(interval=2), MLflowHook(interval=2)


def client(folder):
    import mlflow

    return mlflow.MlflowClient(f"sqlite:///{Path(folder).resolve()}/mlflow.db")


KILLED = """
import logging, os, sys
import alembic  # Any import of it gives its own logger a NullHandler.
from jobs import Probe, make
from engine import Hook
from engine.hooks import MLflowHook, TensorboardHook

def settings():
    names = ["", "sqlalchemy.engine", "alembic", "mlflow", "engine"]
    return [(list(each.handlers), each.level, each.propagate) for each in map(logging.getLogger, names)]

class Check(Hook):
    def before_train_iter(self, trainer):
        assert settings() == found, settings()
        assert "MLFLOW_CONFIGURE_LOGGING" not in os.environ

os.environ.pop("MLFLOW_TRACKING_URI", None)
found = settings()
for at in (7, 17):
    if not (child := os.fork()):
        hooks = TensorboardHook(interval=2), MLflowHook(interval=2), Check(), Probe(at, "SIGKILL")
        make(sys.argv[1], *hooks, logging={"interval": 2}, resume=True, checkpoint={"async_save": False}).train()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run that was killed before its first checkpoint, and again after it."""
    folder = tmp_path_factory.mktemp("killed") / "a run #1"
    done = python("-c", KILLED, folder, MLFLOW_DISABLE_TELEMETRY="true")
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("database")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(folder)
        client(folder).search_experiments()
    return folder / "mlflow.db"


@pytest.fixture
def run(empty_database, tmp_path):
    """A folder with a database that has no run. Building a new one takes seconds."""
    (tmp_path / "run").mkdir()
    shutil.copy(empty_database, tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run without these loggers: its curves, and its final state."""
    folder = tmp_path_factory.mktemp("unbroken")
    (trainer := make(folder, **EVERY)).train()
    return curves_in(folder), state_of(trainer)


def curves_in(folder):
    curves = {}
    for row in rows(folder):
        for key in row.keys() - {"mode", "epoch", "iter"}:
            curves.setdefault(f"{row['mode']}/{key}", []).append((row["iter"], row[key]))
    return curves


def assert_tensorboard_shows(folder, expected):
    expected = {tag: [(step, np.float32(value)) for step, value in points] for tag, points in expected.items()}
    old = event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()
    assert {tag: [(event.step, event.value) for event in old.Scalars(tag)] for tag in old.Tags()["scalars"]} == expected
    new = plugin_event_multiplexer.EventMultiplexer(tensor_size_guidance={"scalars": 0})
    new.AddRunsFromDirectory(str(folder / "tensorboard")).Reload()
    assert list(new.Runs()) == ["."]
    tags = new.Runs()["."]["tensors"]
    assert {tag: [(e.step, e.tensor_proto.float_val[0]) for e in new.Tensors(".", tag)] for tag in tags} == expected


def mlflow_curves(folder, run):
    history = {key: client(folder).get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: sorted((point.step, point.value) for point in points) for key, points in history.items()}


def assert_both_show(folder, expected):
    assert_tensorboard_shows(folder, expected)
    [run] = client(folder).search_runs(["0"])
    assert run.info.status == "FINISHED"
    assert mlflow_curves(folder, run) == expected


@pytest.mark.long
def test_kills_before_and_after_the_first_checkpoint_leave_one_run_with_each_step_once(killed, unbroken, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "moved")
    [events] = (folder / "tensorboard").iterdir()
    os.truncate(events, events.stat().st_size - 5)  # As if the kill had come in the middle of a write.
    (trainer := make(folder, *loggers(), probe := Probe(), **EVERY)).train()
    assert probe.started_at == 10
    assert_both_show(folder, unbroken[0])
    assert_same(state_of(trainer), unbroken[1])


@pytest.mark.long
def test_crashes_around_an_evaluation_that_a_signal_put_off_leave_each_step_once(run, unbroken):
    """The checkpoint lies between the two writes of step 20, and the second is made twice."""
    with pytest.raises(SystemExit):
        make(run, *loggers(), Probe(20, "SIGTERM"), **EVERY).train()
    assert client(run).search_runs(["0"])[0].info.status == "KILLED"

    class CrashAfterVal(Hook):
        PRIORITY = 100

        def after_val(self, trainer):
            raise Crash

    with pytest.raises(Crash):
        make(run, *loggers(), CrashAfterVal(), **EVERY).train()
    assert client(run).search_runs(["0"])[0].info.status == "FAILED"
    make(run, *loggers(), probe := Probe(), **EVERY).train()
    assert probe.started_at == 20
    assert_both_show(run, unbroken[0])


@pytest.mark.long
def test_a_second_train_goes_on_with_the_run_and_fresh_starts_another(run, unbroken):
    trainer = make(run, *loggers(), Probe(15, "stop"), **EVERY)
    trainer.train()
    trainer.train()
    assert_both_show(run, unbroken[0])
    trainer.max_epochs = 1
    trainer.train(fresh=True)
    assert_tensorboard_shows(run, curves_in(run))
    new, old = client(run).search_runs(["0"], order_by=["start_time DESC"])
    assert mlflow_curves(run, old) == unbroken[0]
    assert mlflow_curves(run, new) == curves_in(run)
    assert [step for step, _ in curves_in(run)["train/loss"]] == [2, 4, 6, 8, 10]


def test_tensorboard_forgets_the_steps_that_a_return_to_an_earlier_checkpoint_abandons(tmp_path):
    make("run", TensorboardHook(interval=2), **EVERY).train()
    options = {"train.optimizer.lr": 0.5, "train.max_epochs": 2}
    make("run", TensorboardHook(interval=2), probe := Probe(), options=options, **EVERY).train("run/epoch_1")
    assert probe.started_at == 10
    assert curves_in("run")["train/lr"][-1] == (20, 0.5)
    assert_tensorboard_shows(tmp_path / "run", curves_in("run"))


@pytest.mark.parametrize(("at", "target"), [(25, "epoch_1"), (27, "epoch_2")])
def test_after_a_rollback_each_curve_has_each_step_once(run, unbroken, at, target):
    make(run, *loggers(), GoBack(at, target), probe := Probe(), **EVERY).train()
    assert len(probe.iterations) > 30
    assert_both_show(run, unbroken[0])


def test_tensorboard_forgets_the_steps_that_a_rollback_abandons():
    class Shorten(GoBack):
        def ask(self, trainer):
            super().ask(trainer)
            trainer.max_iters = 16

    make("run", TensorboardHook(interval=2), Shorten(25, "epoch_1"), **EVERY).train()
    assert curves_in("run")["train/loss"][-1][0] == 16
    assert_tensorboard_shows(Path("run"), curves_in("run"))


def test_mlflow_gets_the_config_without_its_secrets_and_any_name_of_a_value(run, monkeypatch):
    class Odd(Hook):
        def after_train_iter(self, trainer):
            trainer.log_buffer.add("acc@5 (%)/../x", 1.0)

    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    hooks = [{"type": "MLflowHook", "experiment": "it's mine", "run_name": "first", "tags": {"team": "a"}}]
    make(run, Odd(), hooks=hooks, max_epochs=1, options={"token": "${env:TOKEN}"}).train()
    [found] = client(run).search_runs([client(run).get_experiment_by_name("it's mine").experiment_id])
    assert (found.info.run_name, found.data.tags["team"]) == ("first", "a")
    assert found.data.params["train.optimizer.lr"] == "0.01"
    assert found.data.params["token"] == "${env:TOKEN}"
    assert found.data.metrics["train/acc_5 ___/_/x"] == 1.0


def test_names_that_mlflow_spells_alike_keep_a_curve_each_also_across_a_resume(run):
    def train(epochs, values):
        class Naming(Hook):
            def after_train_iter(self, trainer):
                trainer.log_buffer.update(values)

        options = {"own": {"a@": 1, "a#": 2}}
        make(run, Naming(), MLflowHook(), max_epochs=epochs, resume=True, options=options).train()

    train(1, {"a@5": 1, "b_1": 2})
    train(2, {"a@5": 1, "a_5": 3, "a#5": 4, "b@1": 5})
    [found] = client(run).search_runs(["0"])
    curves = {
        key: [(point.step, point.value) for point in client(run).get_metric_history(found.info.run_id, key)]
        for key in found.data.metrics
        if key.startswith(("train/a_", "train/b_"))
    }
    assert (curves.pop("train/a_5"), curves.pop("train/b_1")) == ([(10, 1), (20, 1)], [(10, 2)])
    assert sorted(curves.values()) == [[(20, 3)], [(20, 4)], [(20, 5)]]
    assert sorted(value for key, value in found.data.params.items() if key.startswith("own.")) == ["1", "2"]


def test_a_store_that_fails_for_a_while_neither_ends_the_run_nor_loses_points(run, unbroken, monkeypatch, caplog):
    import mlflow

    real, calls = mlflow.MlflowClient.log_batch, []

    def flaky(self, run_id, metrics=(), **arguments):
        random.random()  # MLflow draws the jitter of its retries from the global stream.
        calls.append(metrics)
        if len(calls) == 4:
            raise ConnectionError("the store is down")
        return real(self, run_id, metrics, **arguments)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", flaky)
    (trainer := make(run, *loggers(), **EVERY)).train()
    assert caplog.text.count("the store is down. Training goes on") == 1
    assert_both_show(run, unbroken[0])
    assert_same(state_of(trainer), unbroken[1])


def test_a_resume_sends_the_points_that_an_earlier_release_left_unsent(run):
    (first := make(run, Probe(10, "stop"), **EVERY)).train()
    image = base64.b64encode(as_png(np.full((2, 2, 3), 7, np.uint8))).decode()
    lines = [
        [first.run_id, [["train/old", 1.5, 1000, 2], ["train/old", math.nan, 2000, 4]]],
        ["another", [["train/old", 9.0, 1000, 6]]],
        [first.run_id, [["images/at/step/00000007.png", image, 3000, 7]]],
        [first.run_id, [["texts/note/00000008.txt", base64.b64encode("é".encode()).decode(), 3000, 8]]],
        [first.run_id, [["train/old", 2.5, 4000, 12]]],  # After the checkpoint, so the run would log it again.
    ]
    (run / ".mlflow-unsent-MLflowHook").write_text("".join(json.dumps(line) + "\n" for line in lines) + '["cut sh')
    make(run, MLflowHook(interval=2), **EVERY).train()

    [found] = client(run).search_runs(["0"])
    history = client(run).get_metric_history(found.info.run_id, "train/old")
    assert sorted((point.step, str(point.value), point.timestamp) for point in history) == [
        (2, "1.5", 1000),
        (4, "nan", 2000),
    ]
    folder = Path(client(run).download_artifacts(found.info.run_id, ""))
    assert value_of(folder / "images/at/step/00000007.png") == 7
    assert (folder / "texts/note/00000008.txt").read_bytes().decode() == "é"
    assert not list(run.glob(".mlflow-*"))


@pytest.mark.parametrize("credentials", ["ann:s3cr3t-w0rd", "s3cr3t-w0rd"])
def test_credentials_in_the_tracking_uri_reach_no_message_and_no_file(credentials, tmp_path, caplog, capfd):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403, "s3cr3t-w0rd is not welcome")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        uri = f"http://{credentials}@127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(EngineError, match=r"Can't log to MLflow at http://\*\*\*@127.0.0.1.*403") as caught:
                make("run", hooks=[{"type": "MLflowHook", "tracking_uri": uri}]).train()
        finally:
            server.shutdown()
    make("saved", hook := MLflowHook(tracking_uri=uri), options={"uri": uri}).save_checkpoint("named")
    files = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert "s3cr3t" not in "".join([str(caught.value), repr(hook), caplog.text, *capfd.readouterr(), *files])


@pytest.mark.parametrize(
    ("hook", "module", "extra"),
    [(TensorboardHook, "tensorboard.compat.proto.event_pb2", "tensorboard"), (MLflowHook, "mlflow", "mlflow")],
)
def test_a_missing_extra_is_reported_before_the_first_batch_with_its_command(hook, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(EngineError, match=rf"pip install '\.\[{extra}\]'"):
        make("run", hook(), probe := Probe()).train()
    assert not probe.iterations


def test_mlflow_refuses_a_priority_at_which_the_run_is_not_known_yet():
    with pytest.raises(ConfigError, match="must run after LoadCheckpointHook"):
        make("run", hooks=[{"type": "MLflowHook", "priority": "HIGHEST"}]).train()


def test_what_a_user_has_written_to_the_tensorboard_folder_survives_a_resume():
    from torch.utils.tensorboard import SummaryWriter

    class Draw(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter in (5, 15, 25) and trainer.iter not in drawn:
                drawn.add(trainer.iter)
                writer.add_image("sample", np.zeros((3, 2, 2)), trainer.iter)

    drawn = set()
    with pytest.raises(Crash), SummaryWriter("run/tensorboard") as writer:
        make("run", TensorboardHook(interval=2), Draw(), Probe(17), **EVERY).train()
    with SummaryWriter("run/tensorboard") as writer:
        make("run", TensorboardHook(interval=2), Draw(), GoBack(23, "epoch_1"), **EVERY).train()
    events = event_accumulator.EventAccumulator("run/tensorboard").Reload()
    assert [image.step for image in events.Images("sample")] == [5, 15, 25]
    assert [event.step for event in events.Scalars("train/loss")] == list(range(2, 31, 2))


class Tracking(http.server.ThreadingHTTPServer):
    """As much of MLflow's REST interface as the hook uses. Its `mood` is "well", "busy" or "silent"."""

    daemon_threads, block_on_close = True, False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answering)
        self.mood, self.points, self.status, self.closed = "well", [], None, threading.Event()
        self.uri = f"http://127.0.0.1:{self.server_port}"

    def answer(self, route, body):
        metrics = [{"key": key, "value": 0, "timestamp": 0, "step": 0} for key in {each["key"] for each in self.points}]
        info = {"run_id": "1", "experiment_id": "0", "lifecycle_stage": "active", "status": "RUNNING", "start_time": 1}
        run = {"info": info, "data": {"metrics": metrics}}
        self.points += body.get("metrics", [])
        found = {
            "get-by-name": {"experiment": {"experiment_id": "0", "name": "Default"}},
            "search": {"runs": [run] if self.status else []},
            "get-history": {"metrics": [each for each in self.points if each["key"] == body.get("metric_key")]},
        }
        self.status = body.get("status", "RUNNING" if route == "create" else self.status)
        return found.get(route, {"run": run, "run_info": info})

    def curves(self):
        curves = {}
        for point in self.points:
            curves.setdefault(point["key"], []).append((int(point["step"]), point["value"]))
        return curves


class Answering(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        address = urllib.parse.urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.server.mood == "silent":
            self.server.closed.wait()
        elif self.server.mood == "busy":
            self.send_error(503)
        else:
            body = {**(body or {}), **dict(urllib.parse.parse_qsl(address.query))}
            answer = json.dumps(self.server.answer(address.path.rpartition("/")[2], body)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Tracking() as tracking:
        threading.Thread(target=tracking.serve_forever, args=[0.01], daemon=True).start()
        yield tracking
        tracking.closed.set()
        tracking.shutdown()


@pytest.mark.long
@pytest.mark.parametrize("mood", ["busy", "silent"])
def test_a_server_that_is_down_holds_up_no_step_and_no_stop_and_loses_no_point(server, unbroken, caplog, mood):
    class Outage(Probe):
        def before_train_iter(self, trainer):
            server.mood = mood if trainer.iter >= 5 else "well"

    with pytest.raises(SystemExit):
        make("run", MLflowHook(interval=2, tracking_uri=server.uri), Outage(17, "SIGTERM"), **EVERY).train()
    assert "MLflow lacks the end of this run" in caplog.text
    assert all(int(point["step"]) <= 4 for point in server.points)
    server.mood = "well"
    (trainer := make("run", MLflowHook(interval=2, tracking_uri=server.uri), **EVERY)).train()
    assert (server.curves(), server.status) == (unbroken[0], "FINISHED")
    assert_same(state_of(trainer), unbroken[1])


def test_a_run_starts_while_its_server_is_down(server, unbroken, caplog):
    class Recovery(Hook):
        def before_train_iter(self, trainer):
            server.mood = "well"

    server.mood = "busy"
    make("run", MLflowHook(interval=2, tracking_uri=server.uri), Recovery(), **EVERY).train()
    assert "Training goes on, and the points are sent later" in caplog.text
    assert (server.curves(), server.status) == (unbroken[0], "FINISHED")


@pytest.mark.parametrize("how", ["crash", "SIGTERM"])
def test_images_and_texts_are_there_once_for_each_step_across_resumes(run, how):
    for at in (5, 10, 11, 11, 17, 20, 26):
        with contextlib.suppress(Crash, SystemExit):
            make(run, *loggers(), Showing(), Probe(at, how), **EVERY).train()
    make(run, *loggers(), Showing(), GoBack(28, "epoch_1"), **EVERY).train()

    events = event_accumulator.EventAccumulator(str(run / "tensorboard"), {"images": 0, "tensors": 0}).Reload()
    images = {tag: events.Images(tag) for tag in events.Tags()["images"]}
    assert {
        tag: [(each.step, value_of(io.BytesIO(each.encoded_image_string))) for each in images[tag]] for tag in images
    } == IMAGES
    texts = [(each.step, each.tensor_proto.string_val[0].decode()) for each in events.Tensors("epoch/text_summary")]
    assert texts == [(step, f"    {text}") for step, text in TEXTS["epoch"]]
    assert list(events.PluginTagToContent("text")) == ["epoch/text_summary"]

    [found] = client(run).search_runs(["0"])
    folder = Path(client(run).download_artifacts(found.info.run_id, ""))
    files = {name: sorted((folder / "images" / name).iterdir()) for name in IMAGES}
    assert {name: [(int(file.stem), value_of(file)) for file in files[name]] for name in files} == IMAGES
    assert [(int(file.stem), file.read_text()) for file in sorted(folder.glob("texts/epoch/*"))] == TEXTS["epoch"]
    assert not Path("mlruns").exists()


def test_artifacts_that_the_store_refuses_do_not_hold_up_the_curves(run, unbroken, caplog):
    Path("taken").touch()
    client(run).create_experiment("mine", str(Path("taken/artifacts").absolute()))
    make(run, MLflowHook(interval=2, experiment="mine"), Showing(), **EVERY).train()
    [found] = client(run).search_runs([client(run).get_experiment_by_name("mine").experiment_id])
    assert len(client(run).get_metric_history(found.info.run_id, "train/loss")) == len(unbroken[0]["train/loss"])
    assert caplog.text.count("Images and texts that it does not take are left out") == 1
