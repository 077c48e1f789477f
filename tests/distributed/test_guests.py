"""Other people's optimizers, models, metrics and hooks on two ranks, and on two GPUs.

What the ranks run is the function above each test. They run it in the test's folder.
"""

import pytest
import rank_jobs
import torch
import torch.distributed as dist
from jobs import TESTS, Net, Points, Probe, assert_same, config, make, manifest
from processes import Launched
from rank_jobs import Stack, stack, stopped_and_unbroken, weights
from torch import nn

from engine import EngineError, EpochBasedTrainer, Hook, set_seed

pytestmark = pytest.mark.long

on_both = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])


@pytest.fixture
def on_gpus():
    """As `launched`, with a GPU for each rank's jobs."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return Launched(TEST_DEVICE="cuda")


def assert_exact(results):
    for resumed, unbroken in results:
        assert_same(resumed, unbroken)


# Optimizers


def with_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(folder, *hooks):
        set_seed(0)
        model = Net()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        arguments = {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}
        return make(folder, *hooks, arguments=arguments)

    return stopped_and_unbroken(build)


def test_a_zero_optimizer_resumes_exactly_and_its_shares_go_on_in_a_plain_one(ranks):
    class Look(Probe):
        def before_train_iter(self, trainer):
            self.steps = [state["step"].item() for state in trainer.optimizer.state.values()]
            trainer.request_stop()

    assert_exact(ranks(2, with_zero))
    make("alone", look := Look()).train("unbroken/epoch_1")
    assert (look.steps, manifest("unbroken/epoch_1")["format"]) == ([5] * 6, 2)


def sharded_by_hand(folder, optimizer_for, *hooks):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    set_seed(0)
    model = fully_shard(Stack(), mesh=init_device_mesh("cpu", (2,)))
    return stack(folder, "fsdp", 8, *hooks, model=model, optimizers=(optimizer_for(model), None))


def with_lookahead():
    from test_optimizers import Lookahead

    return stopped_and_unbroken(lambda folder, *hooks: sharded_by_hand(folder, Lookahead, *hooks))


def test_a_wrapper_of_a_sharded_optimizer_resumes_exactly(ranks):
    assert_exact(ranks(2, with_lookahead))


def steps_after_a_fresh_start():
    trainer = sharded_by_hand("run", lambda model: torch.optim.Adagrad(model.parameters()))
    trainer.train()
    trainer.train(fresh=True)
    return {state["step"].item() for state in trainer.optimizer.state.values()}


def test_fresh_starts_a_used_sharded_optimizer_anew(ranks):
    assert ranks(2, steps_after_a_fresh_start)[0] == {12}


def sparse_with_both_steps():
    from test_optimizers import Bag

    class Own(EpochBasedTrainer):
        def train_step(self, model, inputs):
            return model(*inputs)

    options = {"train.optimizer": {"type": "SparseAdam", "options": {"grad_clip": {"max_norm": 0.1}}}}
    results = []
    for kind in (EpochBasedTrainer, Own):
        set_seed(0)
        trainer = kind(Bag(sparse=True), cfg=config(kind.__name__), cfg_options=options, device="cpu")
        trainer.train()
        results.append(weights(trainer))
    return results


def test_sparse_gradients_are_averaged_alike_with_a_step_of_the_users_own(launched):
    torch.testing.assert_close(*launched(2, sparse_with_both_steps)[0])


# Models and losses


class Balanced(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("mean", torch.ones(()), persistent=persistent)

    def forward(self, logits, labels):
        loss = nn.functional.cross_entropy(logits, labels)
        return loss / self.mean.lerp_(loss.detach(), 0.5 * self.training).clone()


def with_a_buffer_in_the_loss(persistent):
    options = {"model": {"type": "torch.nn.Linear", "in_features": 4, "out_features": 3}}
    options["loss"] = {"type": Balanced, "persistent": persistent}
    return stopped_and_unbroken(lambda folder, *hooks: make(folder, *hooks, options=options))


@pytest.mark.parametrize("persistent", [True, False])
def test_a_loss_with_a_buffer_resumes_exactly(launched, persistent):
    assert_exact(launched(2, with_a_buffer_in_the_loss, persistent))


def on_unequal_texts(folder, batch, window):
    from test_weighting import MODELS, texts, trained

    return trained(folder, MODELS["causal"], texts((8, 2, 0, 7)), batch, window)


def test_tokens_are_weighted_across_ranks(launched, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "training")
    expected = on_unequal_texts("alone", 4, 1)
    for result in launched(2, on_unequal_texts, "run", 1, 2):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


def refusal_of_tensor_parallelism():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = parallelize_module(Net(), init_device_mesh("cpu", (2,)), {"body.0": ColwiseParallel()})
    with pytest.raises(EngineError) as caught:
        make("run", arguments={"model": model})
    return str(caught.value)


def test_a_tensor_parallel_model_is_refused(ranks):
    for message in ranks(2, refusal_of_tensor_parallelism):
        assert "body.0.weight" in message and "tensor parallelism" in message


# Hooks, metrics and data


class Bank(Hook):
    """A megabyte of state, whose order is each rank's own, or else the same on all."""

    def __init__(self, name, differs):
        self.name, self.differs, self.rows = name, differs, torch.zeros(1)

    def after_train_iter(self, trainer):
        self.rows = torch.arange(2**18, device=trainer.device).roll(trainer.world.rank * self.differs).float()

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def restored_banks():
    for _ in range(2):
        hooks = [Bank("own", True), Bank("same", False)]
        make("run", *hooks, max_epochs=1, resume=True).train()
    return [(hook.rows[0].item(), hook.rows.device.type) for hook in hooks]


def test_a_hooks_large_state_is_each_ranks_own_and_stored_once_if_equal(launched):
    assert launched(2, restored_banks) == [[(0, "cpu"), (0, "cpu")], [(2**18 - 1, "cpu"), (0, "cpu")]]
    state = torch.load("run/epoch_1_trainer_state.pth")
    assert list(state["ranks"][1]["hooks"]) == ["own"]


@pytest.mark.cuda
def test_so_it_is_on_gpus(on_gpus):
    assert on_gpus(2, restored_banks) == [[(0, "cuda"), (0, "cuda")], [(2**18 - 1, "cuda"), (0, "cuda")]]


def auroc_at_two_batch_sizes():
    auroc = {"type": "torchmetrics.classification.MulticlassAUROC", "num_classes": 3}
    options = {"dataset.val.size": 43, "evaluation.metrics": [auroc]}
    return [make("run", options={**options, "evaluation.dataloader.batch_size_per_gpu": n}).evaluate() for n in (64, 8)]


def test_a_torchmetrics_score_is_one_processs_also_if_a_rank_has_no_batch(launched):
    assert launched(2, auroc_at_two_batch_sizes) == [auroc_at_two_batch_sizes()] * 2


def with_a_misspelt_metric_mended(parallel):
    def build(folder, key, *hooks):
        return stack(folder, parallel, 8, *hooks, options={"train.checkpoint.best.metric_key": key})

    unbroken = build("unbroken", "accuracy")
    unbroken.train()
    with pytest.raises(EngineError, match="val_accuracy"):
        build("run", "val_accuracy").train()
    resumed = build("run", "accuracy", probe := Probe())
    resumed.train(resume=True)
    assert probe.started_at == 6
    return weights(resumed), weights(unbroken)


@on_both
def test_a_run_that_fails_on_a_misspelt_metric_resumes_exactly(launched, parallel):
    assert_exact(launched(2, with_a_misspelt_metric_mended, parallel))


def iterations_before_the_refusal(split):
    with pytest.raises(EngineError, match="40 samples on rank 0, and 31 on rank 1"):
        make("run", probe := Probe(), arguments={f"{split}_dataset": Points(40 - 9 * dist.get_rank())}).train()
    return probe.iterations


@pytest.mark.parametrize("split", ["train", "eval"])
def test_datasets_of_different_lengths_are_refused_before_the_first_batch(ranks, split):
    assert ranks(2, iterations_before_the_refusal, split) == [[], []]


# GPUs


def with_feature(parallel, name):
    if name == "noisy":
        return stopped_and_unbroken(lambda folder, *hooks: rank_jobs.noisy(folder, parallel, 2, *hooks))
    return stopped_and_unbroken(lambda folder, *hooks: rank_jobs.with_feature(folder, parallel, 8, name, *hooks))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name", ["noisy", "ema", "loss_weight", "fp16", "passed_optimizer", "accumulation_and_clipping"]
)
@on_both
def test_the_resume_on_two_gpus_is_exact(on_gpus, parallel, name):
    assert_exact(on_gpus(2, with_feature, parallel, name))
