"""A run's folder as people and file systems really treat it."""

import errno
import fcntl
import os
import resource
import shutil
import socket
import threading
from pathlib import Path

import pytest
from jobs import (
    Crash,
    GoBack,
    Net,
    Probe,
    assert_same,
    config,
    contents,
    make,
    manifest,
    rows,
    saved,
    write_config,
)
from processes import new_python

from engine import CheckpointManager, ConfigError, EngineError, EpochBasedTrainer, Hook
from engine.checkpoint.tools.export import export
from engine.checkpoint.tools.inspection import inspect

KEEP_ONE = {"resume": True, "checkpoint": {"period": {"max_checkpoint_num": 1}, "best": {}}}
SUFFIXES = (".pth", "_trainer_state.pth", ".manifest.json")


@pytest.mark.parametrize("how", [shutil.copy, os.rename])
@pytest.mark.parametrize("which", ["epoch", "best"])
def test_a_checkpoint_that_the_user_gave_another_name_is_never_pruned(tmp_path, how, which):
    scores = make(tmp_path / "a", max_epochs=1, **KEEP_ONE).train().metrics
    [name] = [name for name in saved(tmp_path / "a") if name.startswith(which)]
    for suffix in SUFFIXES:
        how(tmp_path / "a" / (name + suffix), tmp_path / "a" / f"keepme{suffix}")
    for epochs in (2, 3):
        make(tmp_path / "a", max_epochs=epochs, **KEEP_ONE).train()
    make(tmp_path / "b", **KEEP_ONE).train()
    assert saved(tmp_path / "a") == [*saved(tmp_path / "b"), "keepme"]
    assert make(tmp_path / "c").evaluate(tmp_path / "a/keepme") == scores


def copy_checkpoint(source, target):
    for suffix in SUFFIXES:
        shutil.copy(f"{source}{suffix}", f"{target}{suffix}")


def test_nor_is_a_copy_in_another_of_the_runs_folders(tmp_path):
    job = {"resume": True, "checkpoint": {"period": {"max_checkpoint_num": 1}, "best": {"save_dir": "kept"}}}
    make(tmp_path, max_epochs=1, **job).train()
    copy_checkpoint(tmp_path / "epoch_1", tmp_path / "kept/epoch_1")
    for epochs in (2, 3):
        make(tmp_path, max_epochs=epochs, **job).train()
    assert saved(tmp_path) == ["epoch_3"]
    assert "epoch_1" in saved(tmp_path / "kept")


def test_a_copy_from_another_run_is_left_alone_and_is_never_the_latest(tmp_path):
    scores = make(tmp_path / "other", options={"train.optimizer.lr": 0.1}, **KEEP_ONE).train().metrics
    own = make(tmp_path / "a", max_epochs=1, **KEEP_ONE).train().metrics
    copy_checkpoint(tmp_path / "other/epoch_3", tmp_path / "a/baseline")
    assert make(tmp_path / "c").evaluate(tmp_path / "a/latest") == own
    make(tmp_path / "a", probe := Probe(), **KEEP_ONE).train()
    assert probe.started_at == 10
    assert make(tmp_path / "c").evaluate(tmp_path / "a/baseline") == scores


def test_nor_is_it_the_latest_among_checkpoints_that_are_weights_alone(tmp_path):
    make(tmp_path / "other", options={"train.optimizer.lr": 0.1}).train()
    own = make(tmp_path / "a", max_epochs=1, checkpoint={"period": {"save_trainer_state": False}}).train().metrics
    copy_checkpoint(tmp_path / "other/epoch_3", tmp_path / "a/baseline")
    assert make(tmp_path / "c").evaluate(tmp_path / "a/latest") == own


@pytest.mark.parametrize("field", ["iter", "serial", "score", "keep", "resumable", "format"])
@pytest.mark.parametrize("is_key", [False, True])
def test_a_manifest_with_a_flipped_bit_neither_ranks_nor_prunes(tmp_path, caplog, field, is_key):
    job = {"resume": True, "checkpoint": {"best": {"max_checkpoint_num": 3}}}
    best = make(tmp_path, **job).train().best_checkpoint
    file = next(tmp_path.glob("best_epoch1*.manifest.json"))
    raw = bytearray(file.read_bytes())
    raw[raw.index(f'"{field}": '.encode()) + (1 if is_key else len(field) + 4)] ^= 2
    file.write_bytes(raw)
    result = make(tmp_path, probe := Probe(), **job).train()
    assert (probe.started_at, result.best_checkpoint) == (30, best)
    assert f"{file} is damaged" in caplog.text


class Wander(Hook):
    PRIORITY = 0

    def before_run(self, trainer):
        self.after_train_epoch(trainer)

    def after_train_epoch(self, trainer):
        os.mkdir("deeper")
        os.chdir("deeper")


def test_a_relative_folder_stays_where_it_was_when_a_hook_changes_directory(tmp_path):
    trainer = make("run", Wander(), hooks=["TensorboardHook"], **KEEP_ONE)
    result = trainer.train()
    trainer.save_checkpoint("last")
    assert (Path(result.last_checkpoint), len(saved(tmp_path / "run"))) == (tmp_path / "run/epoch_3.pth", 3)
    assert [path for path in (tmp_path / "deeper").rglob("*") if path.name != "deeper"] == []
    with CheckpointManager("own", model=Net()) as manager:
        home = Path.cwd()
        os.chdir(tmp_path)
        manager.step(1)
    assert saved(home / "own") == ["checkpoint_1"]


def test_results_name_a_relative_folder_as_it_was_given():
    assert make("run").train().last_checkpoint == "run/epoch_3.pth"


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def without_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("host", [socket.gethostname(), "elsewhere"])
def test_without_locks_a_killed_run_resumes_on_any_host(tmp_path, monkeypatch, caplog, without_locks, host):
    job = {"resume": True, "checkpoint": {"async_save": False}}
    make(tmp_path / "a", **job).train()
    if not (child := os.fork()):
        make(tmp_path / "b", Probe(13, "SIGKILL"), **job).train()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    make(tmp_path / "b", **job).train()
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert "has no locks" in (tmp_path / "b/train.log").read_text()


def test_without_locks_a_second_run_is_refused_here_and_takes_over_from_elsewhere(tmp_path, monkeypatch, without_locks):
    class Second(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 13:
                trainer._engine_core.checkpointer.wait()
                with pytest.raises(EngineError, match=rf"in use: process {os.getpid()} on this machine"):
                    make(tmp_path / "b", resume=True).train()
                monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
                make(tmp_path / "b", resume=True).train()
                self.left = contents(tmp_path / "b")

    with pytest.raises(EngineError, match="has taken over"):
        make(tmp_path / "b", second := Second(), logging={"interval": 100}).train()
    assert_same({**contents(tmp_path / "b"), "rows": None}, {**second.left, "rows": None})


@pytest.mark.long
def test_latest_can_be_read_while_a_run_prunes(tmp_path):
    done, started = threading.Event(), threading.Event()

    def run():
        with CheckpointManager(tmp_path / "run", keep_recent=1, async_save=False, model=Net()) as manager:
            for iteration in range(1, 10**6):
                manager.step(iteration)
                started.set()
                if done.is_set():
                    return

    (thread := threading.Thread(target=run)).start()
    try:
        assert started.wait(60)
        names = set()
        for _ in range(50):
            names.add(inspect(str(tmp_path / "run/latest"))["checkpoint"])
            names.update(
                export([str(tmp_path / "run/latest")], str(tmp_path / "out.safetensors"), force=True)["sources"]
            )
            assert make(tmp_path / "other").evaluate(tmp_path / "run/latest")
    finally:
        done.set()
        thread.join()
    assert len(names) > 5


def test_a_metric_that_has_the_name_of_a_rows_counter_survives_with_it(tmp_path):
    class Odd(Hook):
        def after_train_iter(self, trainer):
            trainer.log_buffer.update({"iter": 500, "epoch": 7})

    for limit in (23, None):
        make(tmp_path, Odd(), max_iters=limit, resume=True).train()
    found = [(row["epoch"], row["iter"], row["train/iter"]) for row in rows(tmp_path) if row["mode"] == "train"]
    assert found == [(1, 10, 500), (2, 20, 500), (3, 30, 500)]


CRAMPED = """
import resource, sys, torch
from engine import CheckpointManager
model = torch.nn.Linear(4096, 4096)
with CheckpointManager("warm", model=torch.nn.Linear(1, 1)) as manager:
    manager.step(1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in (1, 9, 17):
    resource.setrlimit(resource.RLIMIT_AS, (used + model.weight.nbytes + spare * 2**20, resource.RLIM_INFINITY))
    with CheckpointManager(f"run{spare}", model=model) as manager:
        manager.step(1)
"""


@pytest.mark.long
def test_with_room_for_the_copy_but_not_the_writer_the_save_is_in_the_foreground(tmp_path):
    done = new_python("-c", CRAMPED)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("saving pauses training") == 3
    assert [saved(tmp_path / f"run{spare}") for spare in (1, 9, 17)] == [["checkpoint_1"]] * 3


@pytest.mark.parametrize("async_save", [True, "overlap"])
def test_a_process_that_may_start_no_thread_still_saves(tmp_path, monkeypatch, async_save):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    make(tmp_path / "a").train()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    make(tmp_path / "b", checkpoint={"async_save": async_save}).train()
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


@pytest.mark.parametrize("start", [{"resume": True}, {"checkpoint_path": "run/epoch_1"}, {"fresh": True}])
def test_a_start_on_a_full_disk_is_one_message_and_loses_nothing(tmp_path, start):
    make("run", max_epochs=2).train()
    before, trainer, found = contents("run"), make("run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, found[1]))
    try:
        with pytest.raises(EngineError, match=r"Can't write .*run.*: File too large"):
            trainer.train(**start)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, found)
    make("run", max_epochs=2).train(resume=True)
    assert_same(contents("run"), before)


EDITS = [
    ("run.json", lambda _: b""),
    ("run.json", lambda _: b'{"save_dirs": [null, 3, "\\u0000"], "resumes": ["ten", null]}'),
    ("run.json", lambda _: b'{"save_dirs": "/", "resumes": {}}'),
    ("metrics.jsonl", lambda text: text.rstrip()),
    ("metrics.jsonl", lambda text: text.replace(b"\n", b"\r\n")),
    ("metrics.jsonl", lambda text: b"\xef\xbb\xbf" + text + b"\n\n"),
    ("metrics.jsonl", lambda text: text + b'# a note\n{"iter": null}\n\xff'),
]


@pytest.mark.long_but_first
@pytest.mark.parametrize(("name", "edit"), EDITS)
def test_records_that_were_edited_do_not_stop_a_resume(tmp_path, name, edit):
    make(tmp_path / "a").train()
    make(tmp_path / "b", max_epochs=2).train()
    file = tmp_path / "b" / name
    file.write_bytes(edit(file.read_bytes() if file.exists() else b""))
    make(tmp_path / "b").train(resume=True)
    file.write_bytes(file.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def test_an_empty_plan_is_one_message_whose_advice_works(tmp_path):
    make(tmp_path, max_epochs=1).train()
    (plan := tmp_path / "superseded/.pending/.plan.json").parent.mkdir(parents=True)
    plan.touch()
    with pytest.raises(EngineError, match=r"\.plan\.json is damaged.*Delete it"):
        make(tmp_path).train(resume=True)
    plan.unlink()
    make(tmp_path, probe := Probe()).train(resume=True)
    assert probe.started_at == 10


@pytest.mark.long
@pytest.mark.parametrize(("name", "locale"), [(b"caf\xe9", "C.UTF-8"), ("café".encode(), "C")])
def test_a_folder_whose_name_the_locale_cannot_spell_works(tmp_path, name, locale):
    folder = os.fsdecode(name)
    content = {**config("unused", resume=True, checkpoint={"best": {}}, hooks=["TensorboardHook"]), "note": "déjà"}
    variables = {"LC_ALL": locale, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    script = tmp_path / "commands.py"
    commands = [["train", "job.json", "--work-dir", folder, f"--set=train.max_epochs={epochs}"] for epochs in (1, 2)]
    commands += [["train", "job.json", "--work-dir", f"{folder}2", "--checkpoint", f"{folder}/epoch_1"]]
    commands += [[command, folder] for command in ("ls", "inspect", "verify")] + [["export", folder, f"{folder}/out/"]]
    write_config("job.json", content)
    script.write_text(
        "import os, sys\nfrom engine.cli import main\n"
        f"for arguments in {[list(map(os.fsencode, each)) for each in commands]}:\n"
        "    sys.argv = ['engine', *map(os.fsdecode, arguments)]\n"
        "    try:\n        main()\n    except SystemExit as end:\n        assert not end.code, arguments\n"
    )
    done = new_python(script, **variables)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (manifest(f"{folder}/epoch_2")["iter"], manifest(f"{folder}2/epoch_3")["iter"]) == (20, 30)


def test_many_aliases_of_one_long_string_are_refused(tmp_path):
    (file := tmp_path / "job.yaml").write_text(f"a: &a {'x' * 900_000}\nb: [{', '.join(['*a'] * 20_000)}]\n")
    with pytest.raises(ConfigError, match="8 MiB at most, with aliases expanded"):
        EpochBasedTrainer(cfg_file=file)


def test_a_rollback_to_an_inherited_best_holds_for_the_requeued_command(tmp_path):
    job = {"resume": True, "checkpoint": {"best": {"rule": "max"}, "async_save": False}}  # The first epoch's.
    make(tmp_path / "source", **job).train()
    with pytest.raises(Crash):
        make(tmp_path / "run", GoBack(35, "best"), Probe(11), max_epochs=4, **job).train(tmp_path / "source/epoch_2")
    make(tmp_path / "run", probe := Probe(), **job).train(tmp_path / "source/epoch_2")
    assert probe.started_at == 10


class Plots(Hook):
    """Saves no checkpoints. At its first epoch's end it calls `action`."""

    def __init__(self, save_dir, action=lambda: None):
        self.save_dir, self.action = str(save_dir), action

    def after_train_epoch(self, trainer):
        self.action()


def test_the_save_dir_of_a_hook_that_saves_no_checkpoints_is_not_the_runs(tmp_path):
    (plots := tmp_path / "plots").mkdir()
    make("a", Plots(plots, make("b", Plots(plots), max_epochs=1).train), max_epochs=1).train()
    assert (saved("a"), saved("b"), list(plots.iterdir())) == (["epoch_1"], ["epoch_1"], [])


def test_nor_if_it_is_another_runs_folder_or_a_url(tmp_path):
    make("other", max_epochs=2).train()
    make("run", Plots(tmp_path / "other"), Plots("s3://bucket/plots"), max_epochs=1).train(fresh=True)
    assert (saved("other"), list(Path("run").glob("s3*"))) == (["epoch_1", "epoch_2"], [])


def test_a_new_work_dir_finds_what_a_save_hook_of_the_users_has_left_in_its_save_dir(tmp_path):
    class Saves(Hook):
        save_dir = str(tmp_path / "lasting")

        def after_train_epoch(self, trainer):
            trainer.request_checkpoint(series="own", save_dir=self.save_dir)

    make("first", Saves(), max_epochs=1, checkpoint=False).train()
    make("second", Saves(), probe := Probe(), checkpoint=False, resume=True).train()
    assert probe.started_at == 10
