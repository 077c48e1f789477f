"""Machines that share nothing but the mirror. Each is a folder, in which its ranks run."""

import contextlib
import shutil
import threading
from pathlib import Path

import pytest
from faults import HEAL, flip
from global_jobs import assert_same_run, bits_of, config, life, make
from jobs import GoBack, Probe, cli, flip_byte, manifest, rows, saved, write_config
from processes import ENGINE, LIMIT, free_port, started, wait_for

from engine.checkpoint.tools.inspection import verify
from engine.errors import CheckpointError

WAYS = ["ddp", "fsdp"]
PERIOD = {"save_strategy": "by_step", "interval": 2, "max_checkpoint_num": 2}
KEPT = {"period": PERIOD, "best": {"metric_key": "val_loss"}}
TWO_EPOCHS = {"train.max_epochs": 2, "train.checkpoint": KEPT}


def job(parallel, url=None, **more):
    url = url or str(Path("mirror").absolute())
    return {**TWO_EPOCHS, "train.parallel.type": parallel, "train.checkpoint.mirror": {"url": url}, **more}


def starts(reports):
    return {report["started_at"] for report in reports}


def wipe(homes):
    for home in homes:
        shutil.rmtree(home)


def shards_on(home):
    return sorted(path.name for path in Path(home, "run").rglob("*_rank*.pth"))


@pytest.fixture
def alone(ranks):
    ranks(1, life, "alone", TWO_EPOCHS)
    return "alone"


@pytest.mark.long
@pytest.mark.parametrize("parallel", WAYS)
def test_a_run_moves_over_the_same_other_and_swapped_machines_and_ends_as_one_process(machines, alone, parallel):
    lives = [("aabb", 2), ("aabb", 3), ("bba", 4), ("cd", 6), ("ced", 8), ("f", 9), ("gh", None)]
    for (homes, stop_at), start in zip(lives, [0, 2, 3, 4, 6, 8, 9], strict=True):
        assert starts(machines(homes, life, "run", job(parallel), stop_at)) == {start}
    assert saved("mirror") == [name.replace("iter_8", "iter_9") for name in saved(alone)]
    assert repr(rows("mirror")) == repr(rows(alone))
    for name in set(saved(alone)) & set(saved("mirror")):
        assert bits_of(f"mirror/{name}") == bits_of(f"{alone}/{name}")


@pytest.mark.long
def test_each_machine_keeps_and_uploads_its_own_shards_of_what_retention_keeps(machines, alone):
    machines("aabb", life, "run", job("fsdp"))
    assert_same_run("mirror", alone)
    assert saved("a/run") == saved(alone) and not saved("b/run")
    everything = sorted(path.name for path in Path("mirror").glob("*.pth"))
    assert shards_on("a") == [name for name in everything if "_rank0" in name or "_rank1" in name]
    saves = {manifest(f"mirror/{name}")["time"] for name in saved("mirror")}
    assert len(shards_on("b")) == 4 * len(saves)
    assert all("_rank2" in name or "_rank3" in name for name in shards_on("b"))
    assert not list(Path().glob("?/tmp/engine-*"))


@pytest.mark.long
def test_with_replicas_too_each_shard_goes_up_once(machines, alone):
    options = job("fsdp", **{"train.parallel.replicas": 2})
    machines("aabb", life, "run", options, 4)
    assert {name.partition("_rank")[2][0] for name in shards_on("a")} == {"0"}
    assert {name.partition("_rank")[2][0] for name in shards_on("b")} == {"1"}
    assert starts(machines("aabb", life, "run", options)) == {4}
    assert_same_run("mirror", alone)


def weights_at_the_end(options, *hooks):
    trainer = make("run", *hooks, options=options)
    trainer.train(resume=True)
    scores = trainer.evaluate()
    return scores, trainer.evaluate("run/best")


@pytest.mark.long
@pytest.mark.parametrize(("parallel", "has_mirror"), [("ddp", False), ("ddp", True), ("fsdp", True)])
def test_the_best_is_restored_also_after_a_move(machines, ranks, parallel, has_mirror):
    best = {"train.checkpoint.best": {"metric_key": "val_loss", "rule": "max", "restore_best": True}}
    [(expected, _)] = ranks(1, weights_at_the_end, TWO_EPOCHS | best)
    options = job(parallel, **best) | ({} if has_mirror else {"train.checkpoint.mirror": None})
    machines("ab", life, "run", options, 8)
    assert machines("cd" if has_mirror else "ab", weights_at_the_end, options) == [(expected, expected)] * 2
    assert saved("run")[0].startswith("best_epoch1")


def goes_back(options, at, target):
    make("run", GoBack(at, target), probe := Probe(), options=options).train(resume=True)
    return probe.iterations


@pytest.mark.long
@pytest.mark.parametrize("parallel", WAYS)
def test_a_rollback_reaches_a_checkpoint_of_these_machines_or_of_earlier_ones(machines, alone, parallel):
    assert machines("ab", goes_back, job(parallel), 7, "iter_4") == [[*range(7), *range(4, 10)]] * 2
    assert_same_run("mirror", alone)
    wipe(["a", "b", "mirror"])
    machines("ab", life, "run", job(parallel), 6)
    target = str(Path("mirror/iter_4").absolute())
    assert machines("cde", goes_back, job(parallel), 7, target) == [[6, *range(4, 10)]] * 3
    assert_same_run("mirror", alone)


@pytest.mark.long
def test_a_run_on_such_machines_heals_itself(machines, alone):
    hooks = [HEAL | {"back": 2}, flip(5, factor="nan")]
    machines("ab", life, "run", job("fsdp", **{"train.hooks": hooks}))
    assert "retry" in Path("mirror/incidents.jsonl").read_text()
    ours, theirs = bits_of("mirror/iter_10"), bits_of("alone/iter_10")
    assert all(ours[key] == theirs[key] for key in theirs if key.startswith(("model.", "optimizers.")))


def from_url(options, url, stop_at):
    make("run", probe := Probe(stop_at, "stop"), options=options).train(url, resume=True)
    return probe.started_at


@pytest.mark.long
def test_ddp_is_requeued_twice_by_one_command_that_names_the_mirrors_latest(machines, alone, remote):
    options = job("ddp", remote.url)
    machines("ab", life, "run", options, 2)
    lives = [machines("cd", from_url, options, f"{remote.url}/latest", stop_at) for stop_at in (4, 6, None)]
    assert lives == [[2, 2], [4, 4], [6, 6]]
    assert_same_run("c/run", alone)


@pytest.mark.long
def test_ddp_resumes_without_a_mirror_while_rank_0_keeps_its_machine(machines, alone):
    machines("ab", life, "run", TWO_EPOCHS, 4)
    assert starts(machines("acd", life, "run", TWO_EPOCHS)) == {4}
    assert_same_run("a/run", alone)


def test_fsdp_without_a_mirror_is_refused(machines):
    errors = machines.errors("ab", life, "run", TWO_EPOCHS | {"train.parallel.type": "fsdp"})
    assert all("Rank 1 does not see the folder" in error and "train.checkpoint.mirror" in error for error in errors)
    assert not rows("a/run")


def forget(name):
    for file in Path("mirror").glob(f"{name}[._]*"):
        file.unlink()


@pytest.mark.long
@pytest.mark.parametrize(("homes", "start"), [("ac", 5), ("ab", 6)])
def test_shards_that_are_not_uploaded_cost_their_checkpoint_if_their_machine_is_lost(machines, alone, homes, start):
    machines("ab", life, "run", job("fsdp"), 6)
    forget("iter_6")
    assert starts(machines(homes, life, "run", job("fsdp"))) == {start}
    assert ("1 iterations will be repeated" in Path("a/run/train.log").read_text()) == (start == 5)
    assert_same_run("mirror", alone)


@pytest.mark.long
def test_if_that_was_the_first_the_run_starts_from_zero_but_not_with_a_mirror_that_it_never_had(machines, alone):
    machines("ab", life, "run", job("fsdp"), 2)
    errors = machines.errors("ac", life, "run", job("fsdp", str(Path("mistyped").absolute())))
    assert all("no whole checkpoint" in error for error in errors)
    forget("iter_2")
    Path("mirror/.staging/owner").write_text("{}")  # As a run that is killed leaves it.
    assert starts(machines("ac", life, "run", job("fsdp"))) == {0}
    assert "The machine with those shards is gone" in Path("a/run/train.log").read_text()
    assert_same_run("mirror", alone)


@pytest.mark.long
def test_a_last_upload_that_fails_does_so_on_every_machine(machines, remote, gate):
    gate.refuses = lambda method, path: method == "PUT" and "iter_10_rank1" in path
    errors = machines.errors("ab", life, "run", job("fsdp", remote.url, **{"train.checkpoint.mirror.timeout": 0.2}))
    assert all("The last upload" in error and "the folders of all machines" in error for error in errors)


@pytest.mark.long
@pytest.mark.parametrize(("places", "start"), [(["b"], 6), (["mirror"], 6), (["b", "mirror"], 5)])
def test_a_damaged_shard_is_found_wherever_it_is_read(machines, alone, places, start):
    machines("ab", life, "run", job("fsdp"), 6)
    for place in places:
        [file] = Path(place).rglob("iter_6_rank1_trainer_state.pth")
        flip_byte(file)
    assert starts(machines("ab", life, "run", job("fsdp"))) == {start}
    assert_same_run("mirror", alone)


def test_a_command_on_one_machines_folder_says_where_the_other_shards_are(machines):
    machines("ab", life, "run", job("fsdp"), 2)
    with pytest.raises(CheckpointError, match=r"iter_2_rank1.pth is missing.* name the checkpoint in .*mirror"):
        cli("export", "a/run/iter_2", "out.safetensors")
    assert "only its mirror has all the shards" in verify("a/run")["checkpoints"][0]["problems"][-1]
    assert verify("mirror")["ok"]
    cli("export", "mirror/iter_2", "out.safetensors")


@pytest.mark.long
def test_a_resume_on_empty_machines_fetches_each_file_about_once(machines, remote, gate):
    options = job("fsdp", remote.url, **{"model": {"type": "jobs.Net", "width": 20_000}, "train.checkpoint.best": None})
    machines("abcd", life, "run", options, 2)
    size = sum(len(content) for name, content in remote.files().items() if name.startswith("iter_2"))
    gate.fetched.clear()
    assert starts(machines("efgh", life, "run", options, 3)) == {2}
    assert size <= sum(count for _, count in gate.fetched) < 1.1 * size


# Launchers


@contextlib.contextmanager
def agents(homes, job):
    flags = [f"--nnodes={len(homes)}", f"--endpoint=127.0.0.1:{free_port()}", "--max-restarts=0"]
    with contextlib.ExitStack() as stack:
        for home in map(Path, homes):
            (home / "tmp").mkdir(parents=True)
        command = [*ENGINE, "train", job, *flags]
        yield [
            stack.enter_context(started(command, home / "log", TMPDIR=str(home / "tmp")))
            for home in (Path(home).absolute() for home in homes)
        ]


@pytest.mark.long
@pytest.mark.parametrize(("is_global", "count"), [(False, 2), (True, 3)])
def test_two_agents_are_killed_in_mid_upload_and_new_ones_end_with_the_same_bits(ranks, remote, gate, is_global, count):
    settings = config("run")
    settings["train"] |= {"max_epochs": 2, "parallel": {"type": "fsdp"}, "checkpoint": KEPT | {"async_save": False}}
    if not is_global:
        settings["model"] = {"type": "jobs.Net"}
        settings["train"]["dataloader"] = {"batch_size_per_gpu": 6, "global_batch_size": None}
    ranks(2, life, "unbroken", settings | {"train.work_dir": "unbroken"})
    settings["train"]["hooks"] = ["mirrors.KeepsStep"]
    settings["train"]["checkpoint"]["mirror"] = {"url": remote.url}
    job, is_half_up = write_config(Path("job.json").absolute(), settings), threading.Event()

    def refuses(method, path):
        if method == "PUT" and path.endswith("iter_6_rank1_trainer_state.pth"):
            is_half_up.set()
        return is_half_up.is_set()

    gate.refuses = refuses
    with agents("ab", job) as first:
        wait_for(lambda: is_half_up.is_set() or first[0].poll() is not None, LIMIT)
    assert "iter_4" in remote.saved() and "iter_6" not in remote.saved(), Path("a/log").read_text()
    assert any(name.startswith("iter_6_rank") for name in remote.names())
    wipe("ab")
    gate.refuses = lambda method, path: False

    with agents("cde"[:count], job) as second:
        assert [each.wait(LIMIT) for each in second] == [0] * count, Path("c/log").read_text()
    for name in (name for name in remote.names() if "/" not in name):
        Path("fetched").mkdir(exist_ok=True)
        Path("fetched", name).write_bytes(remote.get(name))
    assert "after iteration 5." in Path("fetched/train.log").read_text()
    assert_same_run("fetched", "unbroken")
