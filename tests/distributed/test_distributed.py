"""DDP and FSDP on real torchrun processes. Four launches play all of rank_scenarios.py; the tests read the results."""

from collections import Counter

import launching
import pytest
import rank_jobs
import torch
from jobs import Points, assert_same, contents, manifest, rows, saved
from rank_jobs import FEATURES, SAMPLES, Seen, Stack, finish
from safetensors.torch import load_model
from scenarios import Played, launch
from typer.testing import CliRunner

from engine.cli import app
from engine.trees import leaves

pytestmark = pytest.mark.long

BOTH = ["ddp", "fsdp"]
EXACT = [("ddp", 2), ("ddp", 3), ("ddp", 4), ("fsdp", 2), ("fsdp", 3), ("fsdp", 4)]
# From a way and its ranks, to another.
MOVES = [
    ("ddp", 1, "ddp", 3),
    ("ddp", 1, "fsdp", 3),
    ("fsdp", 3, "fsdp", 4),
    ("fsdp", 4, "fsdp", 2),
    ("ddp", 3, "fsdp", 2),
    ("fsdp", 3, "ddp", 2),
    ("fsdp", 2, "fsdp", 3),
    ("ddp", 2, "ddp", 3),
]
REQUESTS = ["stop", "save", "evaluate", "signal", "signal_in_evaluation", "save_at_the_end"]
DATA = ["stream", "split_stream", "uneven_stream", "sampler", "split_sampler"]
# Who asks and after which iteration, and the iteration after which it acts: a window later, unless a save is due.
ROLLBACKS = {"all:9": 10, "all:6": 6, "one:7": 8, "one:9": 12, "one:12": 12, "one:5": 6}


def on_both(*patterns):
    return [pattern.format(parallel) for pattern in patterns for parallel in BOTH]


def moves(*source_ranks, to):
    return [f"move:{way}:{old}:{count}" for old, count, way, ranks in MOVES if ranks == to and count in source_ranks]


LAUNCHES = [
    (3, [*on_both("unbroken:{}", "crash:{}"), "leave:ddp", "leave:fsdp", *moves(1, to=3)]),
    (4, [*on_both("unbroken:{}", "crash:{}", "resume:{}"), "leave:fsdp", *moves(3, to=4)]),
    (
        2,
        [
            *on_both("unbroken:{}", "crash:{}", "resume:{}", "leave:{}", "manager:{}", "prediction:{}"),
            "apart:fsdp",
            *on_both(*(f"feature:{{}}:{name}" for name in FEATURES), *(f"request:{{}}:{what}" for what in REQUESTS)),
            *on_both("evaluation:{}:2", "evaluation:{}:5"),
            *on_both(*(f"rollback:{{}}:{case}" for case in ROLLBACKS), "refused_rollback:{}"),
            *moves(3, 4, to=2),
            *(f"data:{kind}" for kind in DATA),
            *["again:fsdp", "pending", "unseen", "reductions", "writers", "swapped", "damaged"],
            *["compiled", "full_disk", "blocks", "holders", "own_evaluation_step", "gpu_tensors"],
            *["refused:wrap", "refused:scalar", "short_of_memory", *on_both("torn:{}")],
        ],
    ),
    (
        3,
        [*on_both("resume:{}", "evaluation:{}:2", "evaluation:{}:5", "rollback:{}:one:9"), *moves(2, to=3), "unseen:2"],
    ),
]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    def fill(folder):
        alone = finish(rank_jobs.movable(folder / "1" / "leave-ddp", "ddp", 1, **{"train.max_iters": 4}))
        torch.save({"result": alone}, folder / "1" / "leave-ddp.0.pt")
        for number, (ranks, scenarios) in enumerate(LAUNCHES):
            launch("rank_scenarios.py", folder, ranks, scenarios, f"{number}.log")

    return Played(launching.once(tmp_path_factory, "ranks", fill))


def assert_close(actual, expected):
    torch.testing.assert_close(dict(leaves(actual)), dict(leaves(expected)), rtol=1e-4, atol=2e-6)


# Exact resume


@pytest.mark.parametrize(("parallel", "ranks"), EXACT)
def test_a_resume_inside_an_epoch_is_bit_exact(played, parallel, ranks):
    """On three ranks the resume is a launch of its own."""
    unbroken, resumed = played(ranks, f"unbroken:{parallel}"), played(ranks, f"resume:{parallel}")
    for expected, actual in zip(unbroken, resumed, strict=True):
        assert actual["start"] == 8
        assert_same([actual["state"], actual["metrics"]], [expected["state"], expected["metrics"]])
    folders = [played.folder(ranks, f"{name}:{parallel}") for name in ("crash", "unbroken")]
    assert saved(folders[0]) == saved(folders[1]) == ["iter_12", "iter_4", "iter_8"]
    assert_same(*map(contents, folders))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("parallel", BOTH)
def test_each_feature_resumes_exactly_and_keeps_the_ranks_equal(played, parallel, feature):
    results = played(2, f"feature:{parallel}:{feature}")
    for result in results:
        assert set(result["sharded"]) == {parallel == "fsdp"}
        assert result["resumed"]["start"] == 4
        assert_same(result["resumed"]["state"], results[0]["unbroken"]["state"])
        assert_same(result["unbroken"]["state"], results[0]["unbroken"]["state"])


@pytest.mark.parametrize(("ranks", "case"), [*((2, case) for case in ROLLBACKS), (3, "one:9")])
@pytest.mark.parametrize("parallel", BOTH)
def test_a_rollback_takes_all_ranks_back_and_ends_as_the_unbroken_run(played, parallel, ranks, case):
    scenario, unbroken = f"rollback:{parallel}:{case}", f"unbroken:{parallel}"
    for actual, expected in zip(played(ranks, scenario), played(ranks, unbroken), strict=True):
        assert actual["iterations"] == [*range(ROLLBACKS[case]), *range(4, 12)]
        assert_same([actual["state"], actual["metrics"]], [expected["state"], expected["metrics"]])
    assert_same(contents(played.folder(ranks, scenario)), contents(played.folder(ranks, unbroken)))


@pytest.mark.parametrize("parallel", BOTH)
def test_a_rollback_that_is_refused_is_refused_on_all_ranks_and_changes_nothing(played, parallel):
    for actual, expected in zip(
        played(2, f"refused_rollback:{parallel}"), played(2, f"unbroken:{parallel}"), strict=True
    ):
        assert ".pth is damaged" in actual["message"]
        assert_same(actual["state"], expected["state"])


def test_a_sharded_trainer_saves_outside_the_loop_and_goes_on_from_memory(played):
    for result in played(2, "again:fsdp"):
        assert result["start"] == 4
        assert_same(result["state"], played(2, "feature:fsdp:plain")[0]["unbroken"]["state"])
    assert manifest(played.folder(2, "again:fsdp") / "by_hand")["shards"] == 2


def test_a_request_that_is_on_its_way_at_a_save_is_served_after_the_resume(played):
    assert [result["start"] for result in played(2, "pending")] == [4, 4]
    assert manifest(played.folder(2, "pending") / "again" / "asked")["iter"] == 5


def test_each_rank_has_its_own_rng_in_the_checkpoint(played):
    state = torch.load(played.folder(3, "unbroken:ddp") / "iter_8_trainer_state.pth", weights_only=True)
    streams = [[leaf.tolist() for _, leaf in leaves(own["rng"]) if torch.is_tensor(leaf)] for own in state["ranks"]]
    assert len(set(map(str, streams))) == 3


def test_a_damaged_shard_makes_all_ranks_fall_back_to_one_checkpoint(played):
    for result in played(2, "damaged"):
        assert result["start"] == 8
        assert_same(result["state"], played(2, "feature:fsdp:plain")[0]["unbroken"]["state"])
    assert "iter_12_rank1_trainer_state.pth is damaged" in (played.folder(2, "damaged") / "train.log").read_text()


# The same as one process


@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in ("bf16", "fp16")])
@pytest.mark.parametrize("parallel", BOTH)
def test_two_ranks_at_batch_8_match_one_process_at_batch_16(played, tmp_path, parallel, feature):
    expected = finish(rank_jobs.with_feature(tmp_path, parallel, 16, feature))
    actual = played(2, f"feature:{parallel}:{feature}")[0]["unbroken"]
    assert_close(actual["state"], expected["state"])
    if feature != "loss_weight":  # The logged loss is a plain mean over batches.
        assert_close(actual["metrics"], expected["metrics"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("parallel", BOTH)
def test_mixed_precision_matches_one_process_to_its_own_rounding(played, tmp_path, parallel, precision):
    """Under fp16 one rank alone overflows, and all must leave out that update."""
    expected = finish(rank_jobs.with_feature(tmp_path, parallel, 16, precision))["state"]
    actual = played(2, f"feature:{parallel}:{precision}")[0]["unbroken"]["state"]
    assert actual["counters"] == expected["counters"] == (2, 12, 12 if precision == "bf16" else 11)
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0.01)
    in_fp32 = played(2, f"feature:{parallel}:plain")[0]["unbroken"]["state"]["model"]
    assert not torch.equal(actual["model"]["stem.weight"], in_fp32["stem.weight"])


@pytest.mark.parametrize("parallel", BOTH)
def test_logged_losses_are_means_over_ranks_and_logged_once(played, tmp_path, parallel):
    rank_jobs.with_feature(tmp_path, parallel, 16, "accumulation_and_clipping").train()
    expected, actual = rows(tmp_path), rows(played.folder(2, f"feature:{parallel}:accumulation_and_clipping"))
    assert any("grad_norm" in row for row in expected)
    assert [row.pop("mode") for row in actual] == [row.pop("mode") for row in expected]
    assert actual == [pytest.approx(row, rel=1e-5) for row in expected]


def test_gradients_are_reduced_once_in_each_window(played):
    assert played(2, "reductions") == [[4, 6, 10, 12]] * 2


def test_one_rank_writes_and_needs_no_shared_folder_under_ddp(played):
    played(2, "writers")
    assert [path.name for path in played.folder(2, "writers").iterdir()] == ["0"]
    assert saved(played.folder(2, "writers") / "0") == ["iter_12", "iter_4", "iter_8"]


def test_one_rank_logs_to_the_console(played):
    assert (played.root / "0.log").read_text().count("Finished after 12 iterations") == 2  # DDP's run and FSDP's.


def test_a_compiled_submodule_under_ddp_saves_the_keys_of_the_plain_model(played):
    model = Stack()
    parameters = played(2, "compiled")[0]
    model.load_state_dict(torch.load(played.folder(2, "compiled") / "iter_2.pth", weights_only=True), strict=True)
    assert_same(list(model.parameters()), parameters)


# Shards


def test_the_manifest_lists_every_shard_and_each_holds_only_its_own_rows(played):
    played(3, "leave:fsdp")
    prefix = played.folder(3, "leave:fsdp") / "iter_4"
    names = {f"iter_4_rank{rank}{end}" for rank in range(3) for end in (".pth", "_trainer_state.pth")}
    assert {record["name"] for record in manifest(prefix)["files"]} == names
    files = {name: torch.load(prefix.with_name(name), weights_only=True) for name in names}
    assert [len(files[f"iter_4_rank{rank}.pth"]["stem.weight"]["data"]) for rank in range(3)] == [2, 2, 1]


def test_fsdp_shards_the_repeated_blocks_by_default(played):
    assert played(2, "blocks")[0] == ["", "blocks.0", "blocks.1"]


def test_fsdp_looks_for_blocks_inside_modules_that_are_never_called(played):
    assert played(2, "holders")[0] == ["", *(f"levels.{level}.blocks.{block}" for level in (0, 1) for block in (0, 1))]


def test_an_evaluation_step_may_call_the_ddp_wrapper_while_a_rank_has_no_batch(played):
    for own, usual in played(2, "own_evaluation_step"):
        assert_same(own, usual)


@pytest.mark.parametrize("parallel", BOTH)
def test_a_write_during_an_overlapped_copy_stops_all_ranks_before_the_commit(played, parallel):
    for message in played(2, f"torn:{parallel}"):
        assert "stem.weight was changed outside the optimizer's step" in message
    assert saved(played.folder(2, f"torn:{parallel}")) == []


def test_a_gathered_gpu_tensor_arrives_on_the_gpu_of_its_receiver(played):
    for rank, parts in enumerate(played(2, "gpu_tensors")):
        assert parts == [{"sum": (rank, float(sender)), "plain": torch.tensor(1.0)} for sender in (0, 1)]


@pytest.mark.parametrize(("what", "message"), [("wrap", "Did you mean 'Block'?"), ("scalar", "without axes: scale")])
def test_what_fsdp_cannot_shard_is_refused_by_name(played, what, message):
    assert all(message in error for error in played(2, f"refused:{what}"))


@pytest.mark.parametrize(("parallel", "file"), [("ddp", "iter_4.pth"), ("fsdp", "iter_4_rank0.pth")])
def test_trainable_only_leaves_out_the_frozen_block(played, parallel, file):
    keys = torch.load(played.folder(2, f"feature:{parallel}:trainable_only") / file, weights_only=True).keys()
    assert Stack().state_dict().keys() - keys == {"blocks.0.linear.weight", "blocks.0.linear.bias"}


def test_one_process_evaluates_a_sharded_checkpoint(played, tmp_path):
    expected = played(3, "leave:fsdp")[0]["state"]["average"]
    trainer = rank_jobs.movable(tmp_path, "fsdp", 1)
    metrics = trainer.evaluate(played.folder(3, "leave:fsdp"))
    assert_same(trainer.model.state_dict(), expected)
    points = Points(10, seed=1)
    assert metrics["val_loss"] == pytest.approx(trainer.model(points.x, points.y)["loss"].item())


def test_one_process_inspects_verifies_and_exports_a_sharded_checkpoint(played, tmp_path):
    expected = played(3, "leave:fsdp")[0]["state"]["average"]
    prefix = str(played.folder(3, "leave:fsdp") / "iter_4")
    for command in (["inspect", prefix], ["verify", prefix], ["export", prefix, str(tmp_path / "w.safetensors")]):
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    load_model(model := Stack(tied=True), tmp_path / "w.safetensors")
    assert_same(model.state_dict(), expected)


def test_a_rank_that_is_short_of_memory_does_not_block_an_overlapped_save(played):
    assert_same(played(2, "short_of_memory")[1]["state"], played(2, "feature:fsdp:plain")[1]["unbroken"]["state"])
    assert saved(played.folder(2, "short_of_memory")) == ["iter_12", "iter_4", "iter_8"]


def test_a_shard_that_fails_stops_every_rank_with_its_cause_and_commits_nothing(played):
    assert all("No space left on device" in error for error in played(2, "full_disk"))
    assert saved(played.folder(2, "full_disk")) == ["iter_4"]
    assert not list(played.folder(2, "full_disk").rglob("iter_8*"))


def test_ranks_that_see_different_folders_all_refuse_fsdp(played):
    assert all("Rank 1 does not see the folder" in error for error in played(2, "apart:fsdp"))


def test_a_run_does_not_start_from_zero_when_only_another_rank_has_its_checkpoints(played):
    assert all("Rank 1 sees checkpoints in" in error for error in played(2, "swapped"))


# Resharding


def assert_moved(result, left, tmp_path):
    assert result["start"] == 4
    assert_same(result["loaded"], left["state"])
    assert_close(result["state"], finish(rank_jobs.movable(tmp_path / "whole", "ddp", 1))["state"])


@pytest.mark.parametrize(("source", "source_ranks", "parallel", "ranks"), MOVES)
def test_a_checkpoint_resumes_on_other_ranks(played, tmp_path, source, source_ranks, parallel, ranks):
    result = played(ranks, f"move:{parallel}:{source}:{source_ranks}")[-1]
    assert_moved(result, played(source_ranks, f"leave:{source}")[0], tmp_path)


@pytest.mark.parametrize(("source", "ranks"), [("ddp", 2), ("fsdp", 2), ("fsdp", 3), ("fsdp", 4)])
def test_a_checkpoint_of_several_ranks_resumes_on_one_process(played, tmp_path, source, ranks):
    left = played(ranks, f"leave:{source}")[0]
    result = finish(rank_jobs.movable(tmp_path / "run", source, 1), played.folder(ranks, f"leave:{source}"))
    assert_moved(result, left, tmp_path)


def samples(results):
    return Counter(index for result in results for batch in result["batches"] for index in batch)


def test_three_ranks_train_every_sample_that_two_had_not_seen(played):
    before, results = samples(played(2, "unseen")), played(3, "unseen:2")
    assert [result["start"] for result in results] == [4] * 3
    assert samples(results).keys() == set(range(SAMPLES)) - before.keys()
    assert (before.total(), samples(results).total()) == (40, 57)  # One repeat fills the last batch.


def test_one_process_trains_every_sample_that_two_ranks_had_not_seen(played, tmp_path):
    before = samples(played(2, "unseen"))
    trainer = rank_jobs.stack(tmp_path, "ddp", 5, seen := Seen(), options={"train.max_epochs": 1})
    assert finish(trainer, played.folder(2, "unseen"))["start"] == 4
    assert before + samples([{"batches": seen.batches}]) == Counter(range(SAMPLES))


@pytest.mark.parametrize("parallel", BOTH)
def test_a_manager_resumes_exactly_on_several_ranks(played, parallel):
    for result in played(2, f"manager:{parallel}"):
        assert result["resumed"]["start"] == 4
        assert_same(result["resumed"]["state"], result["unbroken"]["state"])
    folder = played.folder(2, f"manager:{parallel}")
    assert sorted(manifest(folder / name)["iter"] for name in saved(folder)) == [3, 8]  # Rank 0's metric ranks.


# Evaluation


@pytest.mark.parametrize("batch", [2, 5])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("parallel", BOTH)
def test_five_validation_samples_score_the_same_on_any_number_of_ranks(played, tmp_path, parallel, ranks, batch):
    """At batch 5, only rank 0 has anything to score."""
    expected = rank_jobs.five_samples(tmp_path, parallel, batch).evaluate()
    assert len(expected) == 6
    assert played(ranks, f"evaluation:{parallel}:{batch}") == [expected] * ranks


@pytest.mark.parametrize("parallel", BOTH)
def test_ranks_predict_each_sample_once(played, tmp_path, parallel):
    first, second = played(2, f"prediction:{parallel}")
    points = Points(5)
    expected = rank_jobs.stack(tmp_path, parallel, 2).model(points.x, points.y)["logits"]
    torch.testing.assert_close(torch.stack([*first[:2], *second, *first[2:]]), expected)


# Requests from rank 1 alone, in the second iteration


@pytest.mark.parametrize("parallel", BOTH)
def test_a_stop_from_one_rank_ends_all_one_window_later(played, parallel):
    assert [result["iter"] for result in played(2, f"request:{parallel}:stop")] == [3, 3]
    assert saved(played.folder(2, f"request:{parallel}:stop")) == ["iter_3"]


@pytest.mark.parametrize(("what", "iteration"), [("save", 3), ("save_at_the_end", 6)])
@pytest.mark.parametrize("parallel", BOTH)
def test_a_save_that_one_rank_asks_for_is_made(played, parallel, what, iteration):
    assert [result["iter"] for result in played(2, f"request:{parallel}:{what}")] == [6, 6]
    assert manifest(played.folder(2, f"request:{parallel}:{what}") / "asked")["iter"] == iteration


@pytest.mark.parametrize("parallel", BOTH)
def test_an_evaluation_that_one_rank_asks_for_runs_on_all(played, parallel):
    first, second = played(2, f"request:{parallel}:evaluate")
    assert first["evaluated"] == second["evaluated"]
    assert first["evaluated"][0] == 3


@pytest.mark.parametrize(("what", "iteration"), [("signal", 3), ("signal_in_evaluation", 6)])
@pytest.mark.parametrize("parallel", BOTH)
def test_a_signal_to_one_rank_saves_and_stops_all_at_one_iteration(played, parallel, what, iteration):
    results = played(2, f"request:{parallel}:{what}")
    assert [(result["iter"], result["status"]) for result in results] == [(iteration, 138)] * 2
    assert saved(played.folder(2, f"request:{parallel}:{what}")) == [f"recovery_{iteration}"]


# Data


@pytest.mark.parametrize("kind", DATA)
def test_streams_and_samplers_resume_exactly_on_several_ranks(played, kind):
    for result in played(2, f"data:{kind}"):
        assert result["resumed"]["start"] == 4
        assert result["later"] == result["batches"][4:]
        assert_same(result["resumed"]["state"], result["unbroken"]["state"])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("stream", range(38)),
        ("split_stream", [*range(20), *range(40, 60)]),
        ("uneven_stream", [*range(20), *range(40, 60)]),  # The longer share ends with the shorter.
        ("sampler", range(0, 80, 2)),
        ("split_sampler", range(SAMPLES)),
    ],
)
def test_the_ranks_together_train_each_sample_once_in_each_epoch(played, kind, expected):
    results = played(2, f"data:{kind}")
    assert len(results[0]["batches"]) == len(results[1]["batches"])
    assert samples(results) == Counter([*expected, *expected])
