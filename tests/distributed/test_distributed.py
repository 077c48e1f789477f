"""Training under DDP and FSDP: exact resumes, agreement with one process, evaluation, requests and data.

What the ranks run is the function above each test. They run it in the test's folder.
"""

import os
import signal
from collections import Counter
from unittest import mock

import pytest
import rank_jobs
import torch
import torch.distributed as dist
import torchmetrics  # noqa: F401  The fork server imports this module, so no rank has to load it.
from jobs import (
    Crash,
    GoBack,
    Points,
    Probe,
    assert_same,
    config,
    contents,
    flip_byte,
    make,
    manifest,
    rows,
    saved,
    signal_now,
)
from rank_jobs import FEATURES, SAMPLES, Counting, Seen, Stack, assert_close, finish, gathered, stack
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from engine import CheckpointManager, EngineError, EpochBasedTrainer, Hook
from engine.trees import leaves
from engine.wrappers import is_sharded

pytestmark = pytest.mark.long

on_both = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])


def noisy(folder, parallel, *hooks):
    return rank_jobs.noisy(folder, parallel, int(os.environ["WORLD_SIZE"]), *hooks)


def assert_same_end(actual, expected):
    assert_same([actual["state"], actual["metrics"]], [expected["state"], expected["metrics"]])


# Exact resume


def unbroken_and_crashed(parallel):
    unbroken = finish(noisy("unbroken", parallel))
    with pytest.raises(Crash):
        noisy("run", parallel, Probe(at=11)).train()
    return unbroken


def resumed(parallel):
    return finish(noisy("run", parallel))


@pytest.mark.parametrize("count", [2, 3])
@on_both
def test_a_resume_inside_an_epoch_by_new_processes_is_bit_exact(launched, parallel, count):
    unbroken = launched(count, unbroken_and_crashed, parallel)
    for actual, expected in zip(launched(count, resumed, parallel), unbroken, strict=True):
        assert actual["start"] == 8
        assert_same_end(actual, expected)
    assert saved("run") == saved("unbroken") == ["iter_12", "iter_4", "iter_8"]
    assert_same(contents("run"), contents("unbroken"))


def test_each_rank_has_its_own_rng_in_the_checkpoint(launched):
    launched(3, resumed, "ddp")
    state = torch.load("run/iter_8_trainer_state.pth", weights_only=True)
    streams = [[leaf.tolist() for _, leaf in leaves(own["rng"]) if torch.is_tensor(leaf)] for own in state["ranks"]]
    assert len(set(map(str, streams))) == 3


# Who asks and after which iteration, and the iteration after which it acts: a window later, unless a save is due.
ROLLBACKS = [("all", 9, 10), ("all", 6, 6), ("last", 7, 8), ("last", 9, 12), ("last", 12, 12), ("last", 5, 6)]


def rolled_back(parallel, cases):
    """An unbroken run, and for each case one that goes back to iteration 4."""
    unbroken, others = finish(noisy("unbroken", parallel)), []
    for who, at, _ in cases:
        asking = {"all_ranks": True} if who == "all" else {"rank": dist.get_world_size() - 1}
        trainer = noisy(f"{who}-{at}", parallel, GoBack(at, "iter_4", **asking), probe := Probe())
        others.append({**finish(trainer), "iterations": probe.iterations})
    return unbroken, others


@pytest.mark.parametrize(("count", "cases"), [(2, ROLLBACKS), (3, [("last", 9, 12)])], ids=["2", "3"])
@on_both
def test_a_rollback_takes_all_ranks_back_and_ends_as_the_unbroken_run(launched, parallel, count, cases):
    for unbroken, others in launched(count, rolled_back, parallel, cases):
        for (who, at, acts_at), actual in zip(cases, others, strict=True):
            assert actual["iterations"] == [*range(acts_at), *range(4, 12)], (who, at)
            assert_same_end(actual, unbroken)
    for who, at, _ in cases:
        assert_same(contents(f"{who}-{at}"), contents("unbroken"))


def rolled_back_to_a_damaged_file(parallel):
    class Ask(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 8:
                trainer._engine_core.checkpointer.wait()
                if trainer.world.is_main:
                    flip_byte("run/iter_4_rank1.pth" if parallel == "fsdp" else "run/iter_4.pth")
                    trainer.request_rollback("iter_4")

    trainer = noisy("run", parallel, Ask())
    with pytest.raises(EngineError, match=r"\.pth is damaged"):
        trainer.train()
    return finish(trainer), finish(noisy("unbroken", parallel))


@on_both
def test_a_rollback_that_is_refused_is_refused_on_all_ranks_and_changes_nothing(launched, parallel):
    for from_memory, unbroken in launched(2, rolled_back_to_a_damaged_file, parallel):
        assert_same(from_memory["state"], unbroken["state"])


def resumed_with_a_request_on_its_way():
    class Ask(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 3 and trainer.world.rank == 1:
                trainer.request_checkpoint("asked")

    stack("run", "ddp", 8, Ask()).train()
    return finish(stack("resumed", "ddp", 8), "run/iter_4")["start"]


def test_a_request_that_is_on_its_way_at_a_save_is_served_after_the_resume(launched):
    assert launched(2, resumed_with_a_request_on_its_way) == [4, 4]
    assert manifest("resumed/asked")["iter"] == 5


def managed(parallel):
    def loop(folder, last):
        model = rank_jobs.prepared_model(parallel)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        torch.manual_seed(dist.get_rank())
        with CheckpointManager(folder, keep_recent=1, interval=2, model=model, optimizer=optimizer) as saves:
            start = saves.resume()
            for iteration in range(start + 1, last + 1):
                loss = model(torch.randn(4, 4), torch.randint(3, (4,)))["loss"]
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                saves.step(iteration, metric=-abs(iteration - 3 - dist.get_rank()))
        plain = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        return {"start": start, "state": gathered([plain.state_dict(), optimizer.state_dict()["state"]])}

    loop("run", 5)
    return loop("run", 8), loop("unbroken", 8)


@on_both
def test_a_manager_resumes_exactly_on_several_ranks(ranks, parallel):
    for actual, unbroken in ranks(2, managed, parallel):
        assert actual["start"] == 4
        assert_same(actual["state"], unbroken["state"])
    assert sorted(manifest(f"run/{name}")["iter"] for name in saved("run")) == [3, 8]  # Rank 0's metric ranks.


# The same as one process


def with_feature(parallel, feature):
    trainer = rank_jobs.with_feature("run", parallel, 8, feature)
    sharded = {is_sharded(parameter) for parameter in trainer.model.parameters()}
    again = rank_jobs.with_feature("resumed", parallel, 8, feature)
    return {"sharded": sharded, "unbroken": finish(trainer), "resumed": finish(again, "run/iter_4")}


def assert_resumed_and_equal_on_all_ranks(results, parallel):
    for result in results:
        assert result["sharded"] == {parallel == "fsdp"}
        assert result["resumed"]["start"] == 4
        assert_same(result["resumed"]["state"], results[0]["unbroken"]["state"])
        assert_same(result["unbroken"]["state"], results[0]["unbroken"]["state"])


@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in ("bf16", "fp16")])
@on_both
def test_two_ranks_at_batch_8_resume_exactly_and_match_one_process_at_batch_16(ranks, parallel, feature):
    results = ranks(2, with_feature, parallel, feature)
    assert_resumed_and_equal_on_all_ranks(results, parallel)
    actual = results[0]["unbroken"]
    expected = finish(rank_jobs.with_feature("alone", parallel, 16, feature))
    assert_close(actual["state"], expected["state"])
    if feature != "loss_weight":  # The logged loss is a plain mean over batches.
        assert_close(actual["metrics"], expected["metrics"])


def trained(parallel, feature):
    return finish(rank_jobs.with_feature(feature, parallel, 8, feature))["state"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_both
def test_mixed_precision_resumes_exactly_and_matches_one_process_to_its_own_rounding(launched, parallel, precision):
    """Under fp16 one rank alone overflows, and all must leave out that update."""
    results = launched(2, with_feature, parallel, precision)
    assert_resumed_and_equal_on_all_ranks(results, parallel)
    actual = results[0]["unbroken"]["state"]
    expected = finish(rank_jobs.with_feature("alone", parallel, 16, precision))["state"]
    assert actual["counters"] == expected["counters"] == (2, 12, 12 if precision == "bf16" else 11)
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0.01)
    in_fp32 = launched(2, trained, parallel, "plain")[0]["model"]
    assert not torch.equal(actual["model"]["stem.weight"], in_fp32["stem.weight"])


@on_both
def test_logged_losses_are_means_over_ranks_and_logged_once(launched, capsys, parallel):
    feature = "accumulation_and_clipping"
    launched(2, trained, parallel, feature)
    assert "".join(capsys.readouterr()).count("Finished after 12 iterations") == 1
    rank_jobs.with_feature("alone", parallel, 16, feature).train()
    expected, actual = rows("alone"), rows(feature)
    assert any("grad_norm" in row for row in expected)
    assert [row.pop("mode") for row in actual] == [row.pop("mode") for row in expected]
    assert actual == [pytest.approx(row, rel=1e-5) for row in expected]


@pytest.mark.parametrize(("parallel", "file"), [("ddp", "iter_4.pth"), ("fsdp", "iter_4_rank0.pth")])
def test_trainable_only_leaves_out_the_frozen_block(launched, parallel, file):
    launched(2, trained, parallel, "trainable_only")
    keys = torch.load(f"trainable_only/{file}", weights_only=True).keys()
    assert Stack().state_dict().keys() - keys == {"blocks.0.linear.weight", "blocks.0.linear.bias"}


def iterations_that_reduce():
    return rank_jobs.reducing_iterations({"train.optimizer": rank_jobs.sgd(cumulative_iters=4)})


def test_gradients_are_reduced_once_in_each_window(launched):
    assert launched(2, iterations_that_reduce) == [[4, 6, 10, 12]] * 2


def in_own_folder(folders, resume):
    stack(folders[int(os.environ["RANK"])], "ddp", 8).train(resume=resume)


def test_one_rank_writes_and_needs_no_shared_folder_under_ddp(launched):
    launched(2, in_own_folder, "ab", False)
    assert os.listdir() == ["a"]
    assert saved("a") == ["iter_12", "iter_4", "iter_8"]


def test_a_run_does_not_start_from_zero_when_only_another_rank_has_its_checkpoints(launched):
    launched(2, in_own_folder, "ab", False)
    assert all("Rank 1 sees checkpoints in" in error for error in launched.errors(2, in_own_folder, "ba", True))


def with_a_compiled_block():
    torch.manual_seed(0)
    model = Stack()
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    stack("run", "ddp", 8, options={"train.compile": {"backend": "eager"}, "train.max_iters": 2}, model=model).train()
    return [parameter.detach() for parameter in model.parameters()]


def test_a_compiled_submodule_under_ddp_saves_the_keys_of_the_plain_model(launched):
    parameters = launched(2, with_a_compiled_block)[0]
    model = Stack()
    model.load_state_dict(torch.load("run/iter_2.pth", weights_only=True), strict=True)
    assert_same(list(model.parameters()), parameters)


class OnGpu(torch.Tensor):
    """Stands in for a CUDA tensor."""

    is_cuda = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def gathered_from_gpus():
    world = stack("run", "ddp", 8).world
    sent = {"sum": torch.tensor(float(world.rank)).as_subclass(OnGpu), "plain": torch.tensor(1.0)}
    with mock.patch.object(torch.Tensor, "cuda", lambda tensor: (world.rank, tensor.item())):
        return world.gather(sent)


def test_a_gathered_gpu_tensor_arrives_on_the_gpu_of_its_receiver(launched):
    for rank, parts in enumerate(launched(2, gathered_from_gpus)):
        assert parts == [{"sum": (rank, float(sender)), "plain": torch.tensor(1.0)} for sender in (0, 1)]


# Evaluation


def scores_of_five_samples(parallel):
    """At batch 5, only rank 0 has anything to score."""
    metrics = ["accuracy", {"type": "torchmetrics.classification.MulticlassRecall", "num_classes": 3, "name": "recall"}]
    sets = {"indexed": Points(5), "stream": Counting(5)}
    options = {"evaluation.metrics": metrics}
    return [stack("run", parallel, batch, options=options, eval_dataset=sets).evaluate() for batch in (2, 5)]


@pytest.mark.parametrize("count", [2, 3])
@on_both
def test_five_validation_samples_score_the_same_on_any_number_of_ranks(launched, parallel, count):
    expected = scores_of_five_samples(parallel)
    assert list(map(len, expected)) == [6, 6]
    assert launched(count, scores_of_five_samples, parallel) == [expected] * count


def predicted(parallel):
    logits = []
    stack("run", parallel, 2).predict(Points(5), lambda batch, outputs: logits.extend(outputs["logits"]))
    return logits


@on_both
def test_ranks_predict_each_sample_once(launched, parallel):
    first, second = launched(2, predicted, parallel)
    points = Points(5)
    expected = stack("alone", parallel, 2).model(points.x, points.y)["logits"]
    torch.testing.assert_close(torch.stack([*first[:2], *second, *first[2:]]), expected)


def with_and_without_own_evaluation_step():
    """Batch norm, and one validation batch, so rank 1 has none."""

    class CallsWrapper(EpochBasedTrainer):
        def evaluation_step(self, data):
            return self.model(*data)

    options = {"dataset.val.size": 3, "train.max_epochs": 2}
    own = CallsWrapper(cfg=config("own"), cfg_options=options, device="cpu")
    return finish(own), finish(make("usual", options=options))


def test_an_evaluation_step_may_call_the_ddp_wrapper_while_a_rank_has_no_batch(launched):
    for own, usual in launched(2, with_and_without_own_evaluation_step):
        assert_same(own, usual)


# Requests from rank 1 alone


def asked_by_rank_1(parallel, what, stage="after_train_iter"):
    """Six iterations. Rank 1 acts in the second, or in a `stage` of the evaluation after the last."""

    def act(trainer, now):
        if now == stage and trainer.world.rank == 1 and not acted:
            acted.append(now)
            actions[what]()

    class Ask(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 1:
                act(trainer, "after_train_iter")

        def before_val(self, trainer):
            act(trainer, "before_val")
            evaluated.append(trainer.iter)

        def after_val(self, trainer):
            act(trainer, "after_val")

    acted, evaluated = [], []
    options = {"train.checkpoint.period.interval": 100, "train.max_iters": 6, "train.resume": True}
    options["dataset.train.size"] = 2 * SAMPLES
    if stage != "after_train_iter":
        options["evaluation.period"] = {"interval": 6, "eval_strategy": "by_step"}
    trainer = stack("run", parallel, 8, Ask(), options=options, eval_dataset=Counting())
    actions = {
        "stop": trainer.request_stop,
        "save": lambda: trainer.request_checkpoint("asked"),
        "evaluate": trainer.request_evaluation,
        "signal": lambda: signal_now(signal.SIGUSR1),
    }
    status = None
    try:
        trainer.train()
    except SystemExit as stop:
        status = stop.code
    return {"iter": trainer.iter, "evaluated": evaluated, "status": status}


@on_both
def test_a_stop_from_one_rank_ends_all_one_window_later(launched, parallel):
    assert [result["iter"] for result in launched(2, asked_by_rank_1, parallel, "stop")] == [3, 3]
    assert saved("run") == ["iter_3"]


@pytest.mark.parametrize(("stage", "iteration"), [("after_train_iter", 3), ("after_val", 6)])
@on_both
def test_a_save_that_one_rank_asks_for_is_made(launched, parallel, stage, iteration):
    assert [result["iter"] for result in launched(2, asked_by_rank_1, parallel, "save", stage)] == [6, 6]
    assert manifest("run/asked")["iter"] == iteration


@on_both
def test_an_evaluation_that_one_rank_asks_for_runs_on_all(launched, parallel):
    first, second = launched(2, asked_by_rank_1, parallel, "evaluate")
    assert first["evaluated"] == second["evaluated"]
    assert first["evaluated"][0] == 3


@pytest.mark.parametrize(("stage", "iteration"), [("after_train_iter", 3), ("before_val", 6)])
@on_both
def test_a_signal_to_one_rank_saves_and_stops_all_at_one_iteration(launched, parallel, stage, iteration):
    results = launched(2, asked_by_rank_1, parallel, "signal", stage)
    assert [(result["iter"], result["status"]) for result in results] == [(iteration, 138)] * 2
    assert saved("run") == [f"recovery_{iteration}"]


# Data


def with_data(kind):
    def build(work_dir):
        points = Points(SAMPLES)
        arguments = {
            "stream": lambda: {"train_dataset": Counting(38)},
            "split_stream": lambda: {"train_dataset": Counting(sizes=[20, 20])},
            "uneven_stream": lambda: {"train_dataset": Counting(sizes=[36, 20])},
            "sampler": lambda: {"train_dataset": points, "samplers": SubsetRandomSampler(range(0, 80, 2))},
            "split_sampler": lambda: {"train_dataset": DataLoader(points, 8, sampler=DistributedSampler(points))},
        }[kind]()
        return stack(work_dir, "ddp", 4, seen := Seen(), **arguments), seen.batches

    whole, batches = build("run")
    again, later = build("resumed")
    return {"unbroken": finish(whole), "resumed": finish(again, "run/iter_4"), "batches": batches, "later": later}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("stream", range(38)),
        ("split_stream", [*range(20), *range(40, 60)]),
        ("uneven_stream", [*range(36), *range(40, 60)]),
        ("sampler", range(0, 80, 2)),
        ("split_sampler", range(SAMPLES)),
    ],
)
def test_the_ranks_together_train_each_sample_once_in_each_epoch_and_resume_exactly(ranks, kind, expected):
    results = ranks(2, with_data, kind)
    assert len(results[0]["batches"]) == len(results[1]["batches"])
    samples = Counter(index for result in results for batch in result["batches"] for index in batch)
    assert samples == Counter([*expected, *expected])
    for result in results:
        assert result["resumed"]["start"] == 4
        assert result["later"] == result["batches"][4:]
        assert_same(result["resumed"]["state"], result["unbroken"]["state"])
