"""What CUDA's libraries do otherwise than the CPU's. Where the simulated GPU lacks one, the test brings its habit."""

from types import SimpleNamespace

import gpus
import pytest
import torch
from jobs import Net, Probe, assert_same, config, make, state_of, write_config
from processes import Launched, engine, forked_python, free_port
from rank_jobs import weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine import Hook, set_seed
from engine.checkpoint.saving import host_copy

pytestmark = pytest.mark.cuda
CUDA = {"device": "cuda"}


@pytest.fixture
def on_gpus():
    """Launches ranks that each have a GPU."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return Launched(TEST_DEVICE="cuda")


# Deterministic kernels


def switches():
    return {
        "mode": torch.get_deterministic_debug_mode(),
        "fills": torch.utils.deterministic.fill_uninitialized_memory,
        "cuDNN's attention": torch.backends.cuda.cudnn_sdp_enabled(),
    }


class Look(Hook):
    def before_train_iter(self, trainer):
        self.switches = switches()


@pytest.mark.parametrize(
    ("device", "train", "expected"),
    [
        ("cuda", {}, (1, False, False)),
        ("cuda", {"deterministic": True}, (2, False, True)),
        ("cuda", {"deterministic": False}, (0, True, True)),
        ("cpu", {}, (0, True, True)),
    ],
)
def test_a_gpu_takes_deterministic_kernels_by_default_and_fills_no_memory(device, train, expected):
    before = switches()
    make("run", look := Look(), arguments={"device": device}, max_iters=1, **train).train()
    assert (tuple(look.switches.values()), switches()) == (expected, before)


def test_the_default_does_not_loosen_what_the_script_has_set():
    torch.use_deterministic_algorithms(True)
    try:
        make("run", look := Look(), arguments=CUDA, max_iters=1).train()
    finally:
        torch.use_deterministic_algorithms(False)
    assert look.switches["mode"] == 2


def test_a_resume_with_the_default_is_exact_and_calm(caplog):
    (unbroken := make("unbroken", arguments=CUDA)).train()
    make("run", Probe(13, "stop"), arguments=CUDA).train()
    (resumed := make("run", probe := Probe(), arguments=CUDA)).train(resume=True)
    assert probe.started_at == 13
    assert_same(state_of(resumed), state_of(unbroken))
    assert "not exact" not in caplog.text and "WARNING" not in caplog.text


class Attending(Net):
    def forward(self, x, y):
        outputs = super().forward(x, y)
        rows = outputs["logits"][None, None]
        attended = torch.ops.aten._scaled_dot_product_efficient_attention(rows, rows, rows, None, True)[0]
        return {**outputs, "loss": outputs["loss"] + attended.mean()}


@pytest.mark.skipif(not gpus.IS_SIMULATED, reason="it replaces a GPU's kernels; test_hardware.py has the real ones")
def test_under_warn_attentions_backward_pass_alone_is_strict():
    """torch's kernel takes its deterministic form only in the strict mode."""
    modes = {"attention": set(), "others": set()}

    def forward(query, *_, **__):
        return query.clone(), query[..., 0].clone(), torch.zeros((), dtype=int), torch.zeros((), dtype=int)

    def backward(gradient, query, key, value, bias, *_, **__):
        assert bias is None
        modes["attention"].add(torch.get_deterministic_debug_mode())
        return gradient.clone(), gradient.clone(), gradient.clone(), None

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CUDA")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CUDA")
        model = Attending()
        trainer = make("run", arguments={"model": model, **CUDA}, max_iters=2, options={"dataset.val": None})
        model.head.weight.register_hook(lambda _: modes["others"].add(torch.get_deterministic_debug_mode()))
        trainer.train()
        assert modes == {"attention": {2}, "others": {1}}
        model(torch.ones(2, 4, **CUDA), torch.ones(2, dtype=int, **CUDA))["loss"].backward()
        assert modes["attention"] == {2, 0}


# cuDNN's dropout


class CudnnDropout(nn.RNNBase):
    """Draws as cuDNN's layers do: from one generator for all, which is seeded anew after the GPU's stream was set."""

    generator = None

    def __init__(self):
        super().__init__("RNN_TANH", 4, 4, num_layers=2, dropout=0.5)

    def forward(self, x):
        if CudnnDropout.generator is None:
            CudnnDropout.generator = torch.Generator().manual_seed(int(torch.rand((), **CUDA) * 2**30))
        kept = torch.rand(x.shape, generator=CudnnDropout.generator) > self.dropout
        return (x @ self.weight_ih_l0 * kept.to(x.device)).tanh()


class Recurrent(Net):
    def __init__(self, checkpoints=False):
        super().__init__(dropout=0.0, norm=False)
        self.layers = nn.ModuleList([nn.Sequential(CudnnDropout()) for _ in range(3)])
        self.checkpoints = checkpoints

    def forward(self, x, y):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return super().forward(x, y)


@pytest.mark.parametrize(
    "options", [{"train.activation_checkpointing": True}, {"model.checkpoints": True}], ids=["ours", "the model's"]
)
def test_a_recurrent_layer_that_is_computed_again_has_the_same_dropout(monkeypatch, options):
    def set_state(*arguments):
        CudnnDropout.generator = None
        usual(*arguments)

    def trained(folder, options):
        trainer = make(folder, options={"model.type": Recurrent, **options}, arguments=CUDA, max_iters=3)
        trainer.train()
        return weights(trainer)

    usual = torch.cuda.set_rng_state
    monkeypatch.setattr(torch.cuda, "set_rng_state", set_state)
    assert_same(trained("again", options), trained("once", {}))


# CUDA graphs


class Replayed(torch.autograd.Function):
    """Writes its gradient to the same memory each time, as a CUDA graph does."""

    @staticmethod
    def forward(context, weight, memory, x):
        context.memory, context.x = memory, x
        return weight * x

    @staticmethod
    def backward(context, gradient):
        return context.memory.copy_((gradient * context.x).sum(0)).detach(), None, None


class Graphed(Net):
    def __init__(self, memory=None):
        super().__init__(dropout=0.0, norm=False)
        self.gain = nn.Parameter(torch.ones(4))
        self.scale = lambda x: self.gain * x if memory is None else Replayed.apply(self.gain, memory, x)

    def forward(self, x, y):
        return super().forward(self.scale(x), y)


def test_gradients_accumulate_in_a_model_that_the_user_has_compiled_with_cuda_graphs(monkeypatch):
    from torch._inductor import cudagraph_trees

    def trained(folder, memory):
        set_seed(0)
        optimizer = {"type": "SGD", "lr": 0.5, "options": {"cumulative_iters": 2}}
        trainer = make(folder, arguments={"model": Graphed(memory), **CUDA}, optimizer=optimizer, max_iters=4)
        trainer.train()
        return weights(trainer)

    expected = trained("plain", None)
    monkeypatch.setattr(cudagraph_trees.get_container(0), "tree_manager", SimpleNamespace())
    assert_same(trained("graphed", torch.zeros(4, **CUDA)), expected)


# Pinned memory


def test_a_save_that_does_not_fit_pins_nothing(monkeypatch, caplog):
    def empty(*arguments, pin_memory=False, **keywords):
        tensor = usual(*arguments, pin_memory=pin_memory, **keywords)
        pinned.append(tensor.nbytes * pin_memory)
        return tensor

    model, pinned, usual = Net(), [], torch.empty
    for index in range(4):
        model.register_buffer(f"large{index}", torch.ones(2**20))
    monkeypatch.setattr(host_copy, "available_memory", lambda: 10 * 2**20)
    monkeypatch.setattr(torch, "empty", empty)
    make("run", arguments={"model": model, **CUDA}, max_epochs=1).train()
    assert ("Memory is too short" in caplog.text, sum(pinned)) == (True, 0)
    assert_same(torch.load("run/epoch_1.pth"), {key: value.cpu() for key, value in model.state_dict().items()})


# NCCL


class Table(Net):
    """The simulated GPU has no sparse tensors, so the embedding only declares them."""

    def __init__(self, sparse):
        super().__init__(norm=False)
        self.table = nn.Embedding(3, 4, sparse=sparse)

    def forward(self, x, y):
        return super().forward(x + (self.table.weight[:1] if gpus.IS_SIMULATED else self.table(y)), y)


def with_sparse_and_dense_gradients():
    results = []
    for sparse in (True, False):
        options = {"model": {"type": Table, "sparse": sparse}, "train.optimizer": {"type": "SGD", "lr": 0.1}}
        trainer = make(str(sparse), options=options, max_epochs=1)
        trainer.train()
        results.append(weights(trainer))
    return results


def test_sparse_gradients_are_sent_dense_between_gpus(on_gpus):
    torch.testing.assert_close(*on_gpus(2, with_sparse_and_dense_gradients)[0])


def test_more_ranks_than_gpus_are_refused(on_gpus):
    count = torch.cuda.device_count()
    for error in on_gpus.errors(count + 1, make, "run"):
        assert f"Ranks 0 and {count} are on the same GPU" in error


def test_and_by_check_resume_before_its_first_trial():
    count = torch.cuda.device_count()
    done = engine("check-resume", write_config("job.json", config("run")), "--ranks", count + 1)
    assert (
        f"{count + 1} ranks need a GPU each, and torch sees {count}. Start fewer, or use --device cpu." in done.stderr
    )
    assert (done.returncode, "Training" in done.stdout + done.stderr) == (1, False)


ENDING = """
import os, torch.distributed as dist, jobs
dist.destroy_process_group = lambda *_: os._exit(99)  # Under NCCL it would wait for the other rank.
trainer = jobs.make("run", max_iters=1)
trainer.train()
{ending}
"""


@pytest.mark.usefixtures("on_gpus")
@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("raise SystemExit(3)", 3), ("", 0)])
def test_a_rank_that_ends_after_train_waits_for_no_other(ending, status):
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TEST_DEVICE": "cuda"}
    with (
        forked_python("-c", ENDING.format(ending=""), RANK="0", LOCAL_RANK="0", **variables) as first,
        forked_python("-c", ENDING.format(ending=ending), RANK="1", LOCAL_RANK="1", **variables) as second,
    ):
        assert (first.wait(), second.wait()) == (0, status)
