"""Other people's optimizers, models, metrics and hooks on two ranks. `rank_guests.py` has what the ranks run."""

import launching
import pytest
import rank_guests
import torch
from jobs import Probe, assert_same, make, manifest
from scenarios import Played, launch

pytestmark = pytest.mark.long

EXACT = ["zero", "wrapper", "own_loss:persistent", "own_loss:hidden", "misspelt:ddp", "misspelt:fsdp"]
OTHERS = ["fresh_again", "tokens", "sparse", "tensor_parallel", "banks", "auroc", "lengths:train", "lengths:eval"]
FEATURES = ["ema", "loss_weight", "fp16", "passed_optimizer", "accumulation_and_clipping"]
ON_GPUS = [
    scenario
    for parallel in ("ddp", "fsdp")
    for scenario in (f"noisy:{parallel}", *(f"feature:{parallel}:{name}" for name in FEATURES))
]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    def fill(folder):
        launch("rank_guests.py", folder, 2, EXACT + OTHERS, "log")

    return Played(launching.once(tmp_path_factory, "guests", fill))


@pytest.fixture(scope="module")
def on_gpus(tmp_path_factory):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def fill(folder):
        launch("rank_guests.py", folder, 2, [*ON_GPUS, "banks"], "log", TEST_DEVICE="cuda")

    return Played(launching.once(tmp_path_factory, "gpus", fill))


@pytest.mark.parametrize("scenario", EXACT)
def test_the_resume_is_exact(played, scenario):
    for resumed, unbroken in played(2, scenario):
        assert_same(resumed, unbroken)


@pytest.mark.cuda
@pytest.mark.parametrize("scenario", ON_GPUS)
def test_the_resume_on_two_gpus_is_exact(on_gpus, scenario):
    for resumed, unbroken in on_gpus(2, scenario):
        assert_same(resumed, unbroken)


def test_the_shares_of_a_zero_optimizer_go_on_in_a_plain_one(played, tmp_path):
    class Look(Probe):
        def before_train_iter(self, trainer):
            self.steps = [state["step"].item() for state in trainer.optimizer.state.values()]
            trainer.request_stop()

    played(2, "zero")
    make(tmp_path, look := Look()).train(checkpoint := played.folder(2, "zero") / "a/epoch_1")
    assert (look.steps, manifest(checkpoint)["format"]) == ([5] * 6, 2)


def test_fresh_starts_a_used_sharded_optimizer_anew(played):
    assert set(played(2, "fresh_again")[0]) == {12}


def test_tokens_are_weighted_across_ranks(played, tmp_path):
    import test_weighting as alone

    expected = alone.trained(tmp_path, alone.MODELS["causal"], alone.texts((8, 2, 0, 7)), 4, 1)
    for result in played(2, "tokens"):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


def test_sparse_gradients_are_averaged_alike_with_a_step_of_the_users_own(played):
    torch.testing.assert_close(*played(2, "sparse")[0])


def test_a_tensor_parallel_model_is_refused(played):
    assert all(
        "body.0.weight" in message and "tensor parallelism" in message for message in played(2, "tensor_parallel")
    )


def test_a_hooks_large_state_is_each_ranks_own_and_stored_once_if_equal(played):
    assert played(2, "banks") == [[(0, "cpu"), (0, "cpu")], [(2**18 - 1, "cpu"), (0, "cpu")]]
    state = torch.load(played.folder(2, "banks") / "epoch_1_trainer_state.pth")
    assert list(state["ranks"][1]["hooks"]) == ["own"]


@pytest.mark.cuda
def test_so_it_is_on_gpus(on_gpus):
    assert on_gpus(2, "banks") == [[(0, "cuda"), (0, "cuda")], [(2**18 - 1, "cuda"), (0, "cuda")]]


def test_a_torchmetrics_score_is_one_processs_also_if_a_rank_has_no_batch(played, tmp_path):
    assert played(2, "auroc") == [rank_guests.auroc(tmp_path)] * 2


@pytest.mark.parametrize(("split", "trained"), [("train", 0), ("eval", 0)])
def test_datasets_of_different_lengths_are_refused_before_the_first_batch(played, split, trained):
    for message, iterations in played(2, f"lengths:{split}"):
        assert ("40 samples on rank 0, and 31 on rank 1" in message, iterations) == (True, trained)
