"""The mirror, and checkpoints named by a URL, against the S3 server of moto or, by S3_SERVER, of SeaweedFS."""

import functools
import http.server
import json
import os
import random
import shutil
import signal
import sys
import threading
import traceback
import uuid
from pathlib import Path

import fsspec
import jobs
import pytest
import s3
import torch
from jobs import Crash, GoBack, Net, Probe, assert_same, contents, flip_byte, make, saved, state_of
from mirrors import ENDINGS, At, Remote, files_of, mirrored
from processes import engine, forked_python, wait_for

from engine import CheckpointManager, Hook, cli
from engine.errors import CheckpointError, DamagedCheckpointError, EngineError
from engine.redaction import hide

pytestmark = pytest.mark.usefixtures("gate")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Three epochs without a mirror."""
    trainer = make(tmp_path_factory.mktemp("unbroken"))
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def published(server, tmp_path_factory):
    """A run in the bucket whose best checkpoint is not its last, and the same in a folder."""
    folder, remote = tmp_path_factory.mktemp("published"), Remote(server)
    make(folder, checkpoint={"best": {"metric_key": "val_loss", "rule": "max"}}).train()
    assert any(name.startswith("best_epoch1") for name in saved(folder))
    remote.fill_from(folder)
    return remote, folder


def assert_resumes(url, at, unbroken, **settings):
    probe = Probe()
    trainer = mirrored(url, probe, **settings)
    trainer.train()
    assert probe.iterations == list(range(at, 30))
    assert_same(state_of(trainer), state_of(unbroken))
    assert jobs.rows("run") == jobs.rows(unbroken.work_dir)


HANG = """
import os, time
from engine import Hook

class WaitToBeKilled(Hook):
    def before_train_iter(self, trainer):
        if trainer.iter == 25 and os.environ.get("HANG"):
            time.sleep(300)
"""


@pytest.mark.long
def test_a_killed_run_whose_folder_is_deleted_resumes_from_s3_to_the_unbroken_bits(remote, unbroken, gate):
    """With forked loader workers. The kill comes when the second checkpoint is half uploaded."""
    job = jobs.config(
        "run",
        resume=True,
        checkpoint={"mirror": {"url": remote.url}},
        dataloader={"batch_size_per_gpu": 4, "workers_per_gpu": 2},
        hooks=[{"type": "hang.WaitToBeKilled"}],
    )
    jobs.write_config("job.json", job)
    Path("hang.py").write_text(HANG)
    half_uploaded = threading.Event()

    def refuses(method, path):
        if method == "PUT" and path.endswith("epoch_2_trainer_state.pth"):
            half_uploaded.set()
        return half_uploaded.is_set()

    gate.refuses = refuses
    with forked_python("-m", "engine", "train", "job.json", HANG="1") as process:
        wait_for(lambda: half_uploaded.is_set() or process.poll() is not None)
        os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert remote.saved() == ["epoch_1"] and "epoch_2.pth" in remote.names()
    shutil.rmtree("run")
    gate.refuses = lambda method, path: False

    result = engine("train", "job.json")
    assert result.returncode == 0, result.stderr
    assert "at epoch 2, after iteration 10." in result.stderr and "Traceback" not in result.stderr
    assert_same(contents("run"), contents(unbroken.work_dir))
    checkpoints = files_of("epoch_1", "epoch_2", "epoch_3")
    assert remote.names() == sorted([*checkpoints, "config.yaml", "metrics.jsonl", "train.log"])
    assert all(remote.get(name) == Path("run", name).read_bytes() for name in checkpoints)


@pytest.mark.long
def test_the_mirror_has_the_records_and_the_kept_checkpoints_with_each_manifest_last_in_and_first_out(remote, gate):
    Path("model.py").write_text("WIDTH = 8\n")
    hook = At({25: lambda: wait_for(lambda: "epoch_2" in remote.saved())})
    settings = {"period": {"max_checkpoint_num": 1}, "async_save": False}
    mirrored(remote.url, hook, checkpoint=settings, hooks=[{"type": "CodeSnapshotHook"}]).train()
    assert remote.names() == sorted([*files_of("epoch_3"), "code.tar.gz", "config.yaml", "metrics.jsonl", "train.log"])
    for name in ("code.tar.gz", "config.yaml", "metrics.jsonl"):
        assert remote.get(name) == Path("run", name).read_bytes()
    assert b"Finished after 30 iterations" in remote.get("train.log")

    def when(method, name):
        return gate.requests.index((method, f"/{s3.BUCKET}/{remote.folder}/{name}"))

    for ending in ENDINGS[:2]:
        assert when("PUT", f"epoch_3{ending}") < when("PUT", "epoch_3.manifest.json")
        assert when("DELETE", f"epoch_2{ending}") > when("DELETE", "epoch_2.manifest.json")
    assert when("DELETE", "epoch_2.manifest.json") > when("PUT", "epoch_3.manifest.json")


def test_every_nth_save_is_uploaded_and_the_best_the_named_and_the_last_always(remote):
    settings = {"period": {"by_epoch": False, "interval": 5}, "best": {"metric_key": "val_loss", "rule": "max"}}
    hook = At({14: lambda: trainer.request_checkpoint("chosen")})
    trainer = mirrored(remote.url, hook, mirror={"interval": 4}, checkpoint=settings)
    best = Path(trainer.train().best_checkpoint).stem
    assert best.startswith("best_epoch1") and len(saved("run")) == 8
    assert remote.saved() == [best, "chosen", "iter_20", "iter_30"]


def test_a_new_machine_gets_the_best_too_and_keeps_what_an_unbroken_run_keeps():
    settings = {"period": {"max_checkpoint_num": 1}, "best": {"metric_key": "val_loss", "rule": "max"}}
    make("unbroken", checkpoint=settings).train()
    with pytest.raises(Crash):
        mirrored("copy", Probe(25), checkpoint=settings).train()
    assert "jobs.Crash" in Path("copy/train.log").read_text()
    shutil.rmtree("run")
    mirrored("copy", probe := Probe(), checkpoint=settings).train()
    assert probe.started_at == 20
    assert_same(contents("run"), contents("unbroken"))
    assert_same(contents("copy"), contents("unbroken"))


@pytest.mark.long
def test_a_stop_on_a_signal_is_uploaded_whatever_the_interval(remote, unbroken):
    with pytest.raises(SystemExit) as stop:
        mirrored(remote.url, Probe(14, "SIGTERM"), mirror={"interval": 100}).train()
    assert stop.value.code == 128 + signal.SIGTERM
    assert remote.saved() == ["recovery_14"]
    shutil.rmtree("run")
    assert_resumes(remote.url, 14, unbroken, mirror={"interval": 100})
    assert remote.saved() == ["epoch_3"]


def test_a_resume_from_a_url_that_keeps_one_leaves_the_source_untouched(published, unbroken, gate):
    source, folder = published
    settings = {"period": {"max_checkpoint_num": 1}, "best": {"metric_key": "val_loss", "rule": "max"}}
    trainer = make("run", probe := Probe(), checkpoint=settings)
    trainer.train(f"{source.url}/epoch_2")
    assert probe.started_at == 20
    assert_same(state_of(trainer), state_of(unbroken))
    assert saved("run") == [saved(folder)[0], "epoch_3"]
    assert jobs.rows("run") == jobs.rows(folder)
    assert {method for method, _ in gate.requests} == {"GET", "HEAD"}


@pytest.mark.parametrize("name", ["", "latest", "best", "epoch_2_trainer_state.pth"])
def test_a_url_names_the_checkpoint_that_the_same_path_names(published, name):
    source, folder = published
    assert make("run").evaluate(f"{source.url}/{name}") == make("run").evaluate(folder / name)


def test_load_from_and_the_manager_take_a_url(published, remote):
    source, folder = published
    by_url, by_path = (
        make(name, load_from=f"{root}/epoch_1.pth", max_epochs=1) for name, root in [("a", source.url), ("b", folder)]
    )
    by_url.train(), by_path.train()
    assert_same(state_of(by_url), state_of(by_path))

    with CheckpointManager("loop", model=by_url.model) as manager:
        manager.step(7)
    for name in files_of("checkpoint_7"):
        remote.put(name, Path("loop", name).read_bytes())
    model = Net()
    assert CheckpointManager("other", model=model).load(f"{remote.url}/latest") == 7
    assert_same(model.state_dict(), by_url.model.state_dict())

    with pytest.raises(CheckpointError, match=f"There is no checkpoint {source.url}/epoch_9. .* has epoch_3"):
        make("c").train(f"{source.url}/epoch_9")


def test_a_url_in_the_mirrors_bucket_is_read_with_its_storage_options(published, server, gate):
    source, folder = published
    gate.refuses = lambda method, path: True
    options = {"storage_options": {"endpoint_url": f"http://{s3.HOST}:{server.port}"}}
    assert mirrored(source.url, mirror=options).evaluate(f"{source.url}/best") == make("run").evaluate(folder / "best")


def test_bare_weights_load_from_a_web_server_that_lists_no_folders(caplog):
    class Files(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(403)

        def log_message(self, *arguments):
            pass

    torch.save((model := Net()).state_dict(), "weights.pth")
    with s3.serving(functools.partial(Files, directory=os.getcwd())) as web:
        url = web.url.replace("://", "://user:web-password@") + "/weights.pth"
        trainer = make("run", load_from=url, max_epochs=1)
        trainer.evaluate()
        assert_same(trainer.model.state_dict(), model.state_dict())
        make("run", load_from=url, max_epochs=1).train()
        with pytest.raises(CheckpointError, match="There is no checkpoint") as failure:
            trainer.evaluate(url + "x")
    assert "weights.pth" in caplog.text and "web-password" not in caplog.text + str(failure.value)
    assert not [file for file in Path("run").iterdir() if file.is_file() and b"web-password" in file.read_bytes()]


@pytest.mark.long
def test_an_outage_is_logged_and_retried_while_training_goes_on_with_the_same_random_numbers(remote, gate, caplog):
    class Draws(Hook):
        def __init__(self):
            self.numbers = []

        def after_train_iter(self, trainer):
            self.numbers.append(random.random())

    def cut():
        gate.refuses = lambda method, path: True

    def mend():
        wait_for(lambda: "is tried again" in caplog.text)
        assert saved("run") == ["epoch_2"] and remote.saved() == []
        gate.refuses = lambda method, path: False

    settings = {"period": {"max_checkpoint_num": 1}, "async_save": False}
    make("unbroken", expected := Draws(), checkpoint=settings).train()
    mirrored(remote.url, At({0: cut, 25: mend}), draws := Draws(), checkpoint=settings).train()
    assert draws.numbers == expected.numbers
    assert "WARNING The upload to the mirror failed, and is tried again" in remote.get("train.log").decode()
    assert [key for key in remote.names() if "epoch" in key] == files_of("epoch_3")


@pytest.mark.long
def test_a_failed_last_upload_is_said_and_exits_non_zero_and_a_resume_makes_up_for_it(
    remote, gate, unbroken, monkeypatch, capsys
):
    gate.refuses = lambda method, path: method == "PUT" and path.endswith("epoch_3_trainer_state.pth")
    jobs.write_config("job.json", jobs.config("run", checkpoint={"mirror": {"url": remote.url, "timeout": 0.2}}))
    monkeypatch.setattr(sys, "argv", ["engine", "train", "job.json"])
    monkeypatch.setattr("warnings.formatwarning", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 1
    assert f"Error: The last upload to {remote.url} failed" in capsys.readouterr().err
    assert remote.saved() == ["epoch_1", "epoch_2"]
    wait_for(lambda: all(thread.name != "engine-mirror" for thread in threading.enumerate()))
    gate.refuses = lambda method, path: False
    assert_resumes(remote.url, 30, unbroken)
    assert [key for key in remote.names() if "epoch" in key] == files_of("epoch_1", "epoch_2", "epoch_3")


def test_a_wrong_bucket_or_key_is_reported_before_the_first_batch(server, remote):
    with pytest.raises(CheckpointError, match=r"mirror: can't write to s3://no-such/run: .*bucket does not exist"):
        mirrored("s3://no-such/run", probe := Probe()).train()
    keys = {"key": "wrong-key-id", "client_kwargs": {"aws_session_token": "wrong-token"}, "secret": "wrong-secret"}
    with server.checking_keys(), pytest.raises(CheckpointError, match=r"can't write to s3://.*(?i:key)") as failure:
        mirrored(remote.url, probe, mirror={"storage_options": keys}).train()
    assert "wrong-" not in str(failure.value)
    assert probe.iterations == []


@pytest.mark.long_but_first
@pytest.mark.parametrize("name", ["epoch_3_trainer_state.pth", "epoch_3.manifest.json"])
def test_a_damaged_checkpoint_in_the_mirror_is_passed_over_and_replaced(remote, unbroken, caplog, name):
    remote.fill_from(unbroken.work_dir)
    remote.put(name, damaged := remote.get(name)[:-100])
    with pytest.raises(DamagedCheckpointError, match=f"{remote.url}/{name} is damaged"):
        make("other").train(f"{remote.url}/latest")
    assert_resumes(remote.url, 20, unbroken)
    assert f"{remote.url}/{name} is damaged" in caplog.text
    assert remote.saved() == ["epoch_1", "epoch_2", "epoch_3"]
    assert remote.get(name) == Path("run", name).read_bytes()
    assert remote.get(f"superseded/1/{name}") == damaged


def test_a_mirror_with_no_whole_checkpoint_is_an_error_and_not_a_fresh_start():
    mirrored("copy", max_epochs=1).train()
    shutil.rmtree("run")
    flip_byte("copy/epoch_1.pth")
    with pytest.raises(CheckpointError, match=r"copy/epoch_1.pth is damaged .* no whole checkpoint"):
        mirrored("copy").train()


@pytest.mark.parametrize("name", ["epoch_2.pth", "epoch_2.manifest.json"])
def test_a_damaged_local_checkpoint_is_replaced_by_its_copy(unbroken, name):
    with pytest.raises(Crash):
        mirrored("copy", Probe(25)).train()
    flip_byte(f"run/{name}")
    assert_resumes("copy", 20, unbroken)
    assert saved("run") == saved("copy") == ["epoch_1", "epoch_2", "epoch_3"]


@pytest.mark.long
def test_a_mirror_with_another_run_needs_resume_or_fresh_and_fresh_keeps_that_run(remote, unbroken):
    remote.fill_from(unbroken.work_dir)
    remote.put("code.tar.gz", b"the old run's")
    old = remote.files()
    with pytest.raises(CheckpointError, match=f"{remote.url} already has checkpoints"):
        mirrored(remote.url, resume=False).train()
    mirrored(remote.url, probe := Probe(), max_epochs=1).train(fresh=True)
    assert probe.started_at == 0
    new = {name: Path("run", name).read_bytes() for name in [*files_of("epoch_1"), "config.yaml", "metrics.jsonl"]}
    files = remote.files()
    assert files.pop("train.log") and files == new | {f"superseded/1/{name}": data for name, data in old.items()}


def test_a_machine_whose_folder_is_behind_or_has_an_older_run_goes_on_from_the_mirror(unbroken):
    make("older", max_epochs=3, arguments={"seed": 1}).train()
    with pytest.raises(Crash):
        mirrored("copy", Probe(15), work_dir="behind").train()
    with pytest.raises(Crash):
        mirrored("copy", Probe(25), work_dir="elsewhere").train()
    for folder in ("behind", "older"):
        shutil.copytree("copy", f"copy_{folder}")
        os.rename(folder, "run")
        assert_resumes(f"copy_{folder}", 20, unbroken)
        assert Path("run/superseded/1/epoch_3.pth").exists() == (folder == "older")
        shutil.rmtree("run")


def test_a_step_back_holds_even_if_the_mirror_has_missed_it():
    mirrored("copy").train()
    with pytest.raises(Crash):
        make("run", Probe(25), options={"train.optimizer.lr": 0.5}).train("run/epoch_1")
    mirrored("copy", probe := Probe(), max_epochs=2, options={"train.optimizer.lr": 0.5}).train()
    assert probe.started_at == 20
    assert_same(contents("copy"), contents("run"))
    assert saved("copy/superseded/1") == ["epoch_2", "epoch_3"]


def test_naming_a_checkpoint_of_the_own_mirror_continues_that_run(unbroken):
    with pytest.raises(Crash):
        mirrored("copy", Probe(25)).train()
    shutil.rmtree("run")
    make("taken", max_epochs=1).train()
    with pytest.raises(CheckpointError, match="taken already has checkpoints"):
        mirrored("copy", work_dir="taken", resume=False).train("copy/latest")
    mirrored("copy", probe := Probe(), resume=False).train("copy/latest")
    assert probe.started_at == 20
    assert_same(contents("copy"), contents(unbroken.work_dir))
    assert not Path("copy/superseded").exists()


def test_a_best_checkpoint_that_an_earlier_start_did_not_upload_goes_up_with_the_next_save():
    settings = {"best": {"metric_key": "val_loss", "rule": "max"}}
    make("run", checkpoint=settings, max_epochs=1).train()
    with pytest.raises(Crash):
        mirrored("copy", Probe(25), checkpoint=settings).train()
    assert saved("copy") == [saved("run")[0], "epoch_1", "epoch_2"]


@pytest.mark.long
def test_credentials_reach_no_log_stored_config_or_checkpoint(remote, gate, monkeypatch, caplog):
    monkeypatch.setenv("STORE_SECRET", s3.SECRET)
    options = {"key": s3.KEY, "secret": "${env:STORE_SECRET}", "client_kwargs": {"endpoint_url": gate.url}}
    notes = {"signed": "https://localhost/a?sig=query-secret", "mixed": "ftp://u:url-secret@${env:AWS_DEFAULT_REGION}"}

    def refuses(method, path):
        return path.endswith("epoch_1.pth") and "is tried again" not in caplog.text

    gate.refuses = refuses
    mirrored(remote.url, mirror={"storage_options": options}, max_epochs=1, options={"notes": notes}).train()
    stored = jobs.manifest("run/epoch_1")["config"]["train"]["checkpoint"]["mirror"]["storage_options"]
    assert stored == {"key": "***", "secret": "${env:STORE_SECRET}", "client_kwargs": {"endpoint_url": "***"}}
    local = [file.read_bytes() for file in Path("run").iterdir() if file.is_file()]
    everything = b"".join([caplog.text.encode(), *local, *remote.files().values()])
    assert b"is tried again" in everything
    assert not [secret for secret in (s3.KEY, s3.SECRET, "query-secret", "url-secret") if secret.encode() in everything]


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        ({"url": "s3://key:hush/hush@bucket/run"}, r"s3://\*\*\*@bucket/run: an S3 URL can't hold a key"),
        ({"url": "s4://key:hush@bucket/run"}, r"mirror: Can't open s4://\*\*\*@bucket/run: Protocol not known"),
        ({"url": "s3://bucket/run", "storage_options": {"client_kwargs": {"typo": "hush"}}}, "can't write to .*typo"),
        ("s3://k:hush@bucket", "mirror: expected a mapping"),
        ({"url": "./run/"}, "run is the work_dir itself"),
    ],
)
def test_a_bad_mirror_is_refused_without_showing_its_credentials(mirror, message):
    with pytest.raises(EngineError, match=message) as failure:
        make("run", checkpoint={"mirror": mirror}).train()
    assert "hush" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ftp://me:p@ss@host/run", "ftp://***@host/run"),
        ("https://token@host/a.pth?sig=1&x=2 failed", "https://***@host/a.pth?*** failed"),
        ("http://host:9000/run@2/latest", "http://host:9000/run@2/latest"),
        ("abfs://container@account/run", "abfs://container@account/run"),
    ],
)
def test_a_url_is_shown_without_its_credentials_and_otherwise_whole(text, shown):
    assert hide(text) == shown


def test_without_s3fs_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    message = r"s3fs is not installed\. .* pip install '\.\[s3\]'"
    with pytest.raises(EngineError, match=message):
        mirrored("s3://bucket/run").train()
    with pytest.raises(EngineError, match=message):
        make("run").evaluate("s3://bucket/run/best")


def test_any_fsspec_file_system_serves_as_a_mirror(unbroken):
    url = f"memory://{uuid.uuid4().hex}"
    with pytest.raises(Crash):
        mirrored(url, Probe(25)).train()
    shutil.rmtree("run")
    assert_resumes(url, 20, unbroken)
    assert json.loads(fsspec.filesystem("memory").cat_file(f"{url}/epoch_3.manifest.json"))["iter"] == 30


# Rollbacks


class Landing(Probe):
    """Calls `action` at the first iteration after a rollback."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def before_train_iter(self, trainer):
        if self.iterations and trainer.iter <= self.iterations[-1]:
            self.action()


@pytest.mark.long
def test_a_rollback_reaches_the_mirror_at_once(remote, unbroken):
    seen = []
    uploaded = At({24: lambda: wait_for(lambda: "epoch_2" in remote.saved())})
    landing = Landing(lambda: seen.append((remote.saved(), remote.get("metrics.jsonl").count(b"\n"))))
    mirrored(remote.url, uploaded, GoBack(25, "epoch_1"), landing).train()
    assert seen == [(["epoch_1"], 2)]
    assert {f"superseded/1/{name}" for name in files_of("epoch_2")} <= set(remote.names())
    names = files_of("epoch_1", "epoch_2", "epoch_3")
    assert {name: remote.get(name) for name in names} == {name: Path("run", name).read_bytes() for name in names}
    assert_same(contents("run"), contents(unbroken.work_dir))


@pytest.mark.long
def test_an_upload_that_is_under_way_at_a_rollback_is_abandoned_too(remote, gate):
    is_uploading, has_gone_back, seen = threading.Event(), threading.Event(), []

    def holds_up(method, path):
        if method == "PUT" and path.endswith("/epoch_2.pth") and not is_uploading.is_set():
            is_uploading.set()
            wait_for(lambda: Path("run/superseded/1").exists())
            has_gone_back.set()
        return False

    gate.refuses = holds_up
    hooks = At({24: lambda: wait_for(is_uploading.is_set)}), Landing(lambda: seen.append(remote.saved()))
    mirrored(remote.url, GoBack(25, "epoch_1"), *hooks).train()
    assert (has_gone_back.is_set(), seen) == (True, [["epoch_1"]])
    assert remote.get("epoch_2.manifest.json") == Path("run/epoch_2.manifest.json").read_bytes()


@pytest.mark.long
def test_a_run_goes_back_to_a_checkpoint_that_only_the_mirror_has(remote, unbroken):
    mirrored(remote.url, max_epochs=2).train()
    shutil.rmtree("run")
    trainer = mirrored(remote.url, GoBack(25, f"{remote.url}/epoch_1"), probe := Probe())
    trainer.train()
    assert probe.iterations == [*range(20, 25), *range(10, 30)]
    assert_same(contents("run"), contents(unbroken.work_dir))
    assert remote.get("epoch_2.manifest.json") == Path("run/epoch_2.manifest.json").read_bytes()


def test_a_rollback_leaves_the_mirror_something_to_resume_from(remote):
    seen = []
    hooks = GoBack(25, "epoch_1"), Landing(lambda: seen.append(remote.saved()))
    mirrored(remote.url, *hooks, mirror={"interval": 2}).train()
    assert seen == [["epoch_1"]]


@pytest.mark.long
def test_an_outage_does_not_hold_up_a_rollback(remote, gate, caplog):
    def cut_off():
        wait_for(lambda: "epoch_2" in remote.saved())
        gate.refuses = lambda method, path: True

    def reconnect():
        gate.refuses = lambda method, path: False

    outage = At({24: lambda: "may still" in caplog.text or cut_off()})
    mirrored(remote.url, outage, GoBack(25, "epoch_1"), Landing(reconnect)).train()
    assert "may still have the abandoned checkpoints" in caplog.text
    assert remote.saved() == ["epoch_1", "epoch_2", "epoch_3"]
    assert remote.get("epoch_2.manifest.json") == Path("run/epoch_2.manifest.json").read_bytes()


def test_the_shards_of_a_damaged_manifest_are_set_aside_with_it():
    mirrored("copy", max_epochs=2).train()
    shutil.rmtree("run")
    Path("copy/epoch_2_rank1.pth").write_bytes(b"a shard")
    Path("copy/epoch_2.manifest.json").write_text("{")
    mirrored("copy", max_epochs=2).train()
    assert [str(path) for path in Path("copy").rglob("*_rank1.pth")] == ["copy/superseded/1/epoch_2_rank1.pth"]
