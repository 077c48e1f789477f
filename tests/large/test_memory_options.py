"""`param_dtype`, activation checkpointing, `replicas` and `tf32`."""

import collections
import copy
import random
from pathlib import Path

import pytest
import torch
from global_jobs import assert_same_run, bits_of, job_with, life, make
from jobs import DEVICE, Points, Probe, assert_same, manifest, rows, state_of
from torch import nn

from engine import EpochBasedTrainer, Hook
from engine.errors import ConfigError

SHORT = {"train.max_iters": 4}
OWN_BATCH = {"train.dataloader.global_batch_size": None}
RECOMPUTED = {"train.activation_checkpointing": True}
BF16 = {"train.parallel.param_dtype": "bf16"}
FSDP = {"train.parallel.type": "fsdp"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def trainer_of(model, folder="run", *hooks, device=DEVICE, **train):
    usual = {"max_iters": 3, "optimizer": {"type": "SGD", "lr": 0.1}, "checkpoint": False}
    train = usual | {"dataloader": {"batch_size_per_gpu": 4, "shuffle": False}} | train
    cfg = {"loss": "CrossEntropyLoss", "train": train}
    return EpochBasedTrainer(model, cfg=cfg, train_dataset=Points(), work_dir=folder, callbacks=hooks, device=device)


def stack(layer, count=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(*(layer() for _ in range(count))), nn.Linear(8, 3))


# param_dtype


@pytest.mark.parametrize("device", DEVICES)
def test_param_dtype_computes_with_narrow_copies_and_updates_the_wide_weights(device):
    model = stack(lambda: nn.LayerNorm(8)).to(device)
    expected, points = copy.deepcopy(model), Points()
    trainer_of(model, parallel={"param_dtype": "bf16"}, device=device).train()
    for x, y in zip(points.x[:12].to(device).split(4), points.y[:12].to(device).split(4), strict=True):
        narrow = copy.deepcopy(expected).bfloat16()
        with torch.autocast(device, torch.bfloat16):
            for layer in (narrow[0], *narrow[1], narrow[2]):
                x = layer(x.bfloat16())
            loss = nn.functional.cross_entropy(x, y)
        loss.backward()
        for wide, used in zip(expected.parameters(), narrow.parameters(), strict=True):
            wide.data.add_(used.grad.float(), alpha=-0.1)
    assert_same(model.state_dict(), expected.state_dict())
    assert all(type(each) is nn.Parameter and each.dtype is torch.float32 for each in model.parameters())
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


@pytest.mark.long
@pytest.mark.parametrize(
    ("narrow", "names"),
    [
        ("bf16", ["ema", "norm"]),
        ("bf16", ["repeated_layer", "loss_weight", "own_step"]),
        ("bf16", ["own_step"]),
        ("fp16", ["checkpointing"]),
    ],
)
def test_param_dtype_gives_the_same_bits_on_any_ranks(ranks, narrow, names):
    options, kind = job_with(names)
    options |= SHORT | {"train.parallel.param_dtype": narrow}
    ranks(1, life, "alone", options, None, "stop", kind)
    ranks(3, life, "run", options | FSDP, 2, "stop", kind)
    ranks(2, life, "run", options, None, "stop", kind)
    assert_same_run("run", "alone")
    kept = {value[0] for value in bits_of("run/iter_4").values() if isinstance(value, tuple)}
    assert torch.float32 in kept and not kept & {torch.bfloat16, torch.float16}


@pytest.mark.long
def test_without_a_global_batch_ddp_and_fsdp_agree_in_param_dtype_and_autocast_alone_differs(ranks):
    options = SHORT | OWN_BATCH | {"model": f"{__name__}.Normed"}
    for name, more in {"ddp": BF16, "fsdp": BF16 | FSDP, "autocast": FSDP | {"train.precision": "bf16"}}.items():
        ranks(2, life, name, options | more)
    assert rows("ddp") == rows("fsdp") != rows("autocast")
    assert "WARNING" not in Path("fsdp/train.log").read_text()
    assert "autocast keeps a copy of the weights" in Path("autocast/train.log").read_text()


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = stack(lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)))

    def forward(self, x, y):
        return {"loss": nn.functional.cross_entropy(logits := self.net(x).float(), y), "logits": logits}


def weights_held(options):
    """The bytes that autograd and FSDP hold after the forward pass, in layers of bf16."""
    found = {}

    def note(tensor):
        found[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    class Held(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 256), *(nn.Linear(256, 256) for _ in range(12)))

        def forward(self, x, y):
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                return {"loss": self.layers(x).float().square().mean()}

    model, sizes = Held(), []
    settings = {"train.max_iters": 1, "dataset.val": None, "train.checkpoint": False, "model": None}
    trainer = make("run", options=options | settings | OWN_BATCH | FSDP, model=model)
    model.register_forward_hook(lambda *_: sizes.append(sum(storage.nbytes() for storage in found.values())))
    trainer.train()
    return sizes[0] / (2 * 256 * 256)


def test_with_param_dtype_no_rank_holds_the_weights_between_forward_and_backward(ranks):
    assert min(ranks(2, weights_held, {"train.precision": "bf16"})) > 12
    assert max(ranks(2, weights_held, BF16)) < 2


# Activation checkpointing


class Restless(nn.Module):
    """Changes all that a second run could trip over."""

    def __init__(self, wrap):
        super().__init__()
        self.mix, self.norm = wrap(nn.Linear(8, 8)), nn.BatchNorm1d(8)
        self.calls, self.history, self.dice = 0, [], random.Random(0)
        self.register_buffer("level", torch.ones(8))
        self.total, self.recent = torch.zeros(()), collections.deque([0.0], maxlen=2)

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        x = nn.functional.dropout(self.norm(self.mix(x * self.level.clone())), 0.3)
        self.level.add_(0.1)
        self.total += 0.1
        self.recent.append(self.recent[-1] + self.total.item())
        x = x + sum(self.recent)
        return (x * (random.random() + self.dice.random() + sum(self.history))).sin()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("train", [{}, {"precision": "bf16"}, {"parallel": {"param_dtype": "bf16"}}])
def test_activation_checkpointing_changes_neither_bits_nor_keys(train, device):
    wrap = nn.utils.parametrizations.weight_norm if "parallel" in train else nn.utils.parametrizations.spectral_norm
    plain, recomputed = (
        trainer_of(stack(lambda: Restless(wrap)), str(wanted), activation_checkpointing=wanted, device=device, **train)
        for wanted in (False, True)
    )
    plain.train(), recomputed.train()
    assert_same(state_of(recomputed), state_of(plain))
    assert [(layer.calls, layer.history) for layer in recomputed.model[1]] == [(3, [1, 2, 3])] * 3
    assert not any("forward" in vars(module) for module in recomputed.model.modules())


@pytest.mark.long
@pytest.mark.parametrize(
    ("count", "more"),
    [(2, OWN_BATCH), (2, OWN_BATCH | FSDP), (2, OWN_BATCH | FSDP | BF16), (2, {}), (3, FSDP), (3, FSDP | BF16)],
)
def test_nor_does_it_on_several_ranks(ranks, count, more):
    # Before torch 2.12, FSDP itself may fail on a layer that runs twice under checkpointing.
    options = SHORT | {"model.noisy": True, "model.repeats": count < 3 or torch.__version__ >= "2.12"} | more
    if "train.dataloader.global_batch_size" in more:  # FSDP needs the same parameters in use on all ranks.
        options["model"] = f"{__name__}.Shaky"
        del options["model.noisy"], options["model.repeats"]
    ranks(count, life, "plain", options)
    ranks(count, life, "run", options | RECOMPUTED)
    assert_same_run("run", "plain")
    assert "layers twice" in Path("run/train.log").read_text()


class Shaky(Normed):
    def __init__(self):
        super().__init__()
        self.net = stack(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)))


class Counted(nn.Linear):
    runs = 0

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        Counted.runs += 1
        return super().forward(x).sin().cos()


@pytest.mark.parametrize(("wanted", "runs"), [(False, 9), (True, 18), (["Counted"], 18), (["Sequential"], 18)])
def test_the_chosen_layers_run_twice(wanted, runs):
    Counted.runs = 0
    trainer_of(stack(Counted), activation_checkpointing=wanted).train()
    assert Counted.runs == runs


@pytest.mark.long
@pytest.mark.parametrize("train", [{}, {"parallel": {"param_dtype": "bf16"}}])
def test_both_work_in_a_compiled_model(train):
    def layer():
        return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.3))

    plain = trainer_of(stack(layer), "plain", **train)
    plain.train()
    for backend, rounding in (("eager", 0), ("aot_eager", 1e-3)):  # The second has other formulas for gradients.
        options = {"compile": {"backend": backend}, **train}
        for wanted in (False, True):
            compiled = trainer_of(stack(layer), f"{backend}{wanted}", activation_checkpointing=wanted, **options)
            compiled.train()
            torch.testing.assert_close(state_of(compiled)["model"], state_of(plain)["model"], rtol=0, atol=rounding)


def test_a_layer_that_overwrites_its_input_is_refused():
    model = stack(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)))
    with pytest.raises(ConfigError, match="Sequential changes one of its inputs"):
        trainer_of(model, activation_checkpointing=True).train()


class Codebook(nn.Linear):
    """Moves its codes in the forward pass, where torch does not count the write."""

    def __init__(self, holder):
        super().__init__(8, 8)
        self.codes = holder(torch.zeros(2**16, 8))

    def forward(self, x):
        self.codes.data[0] += 0.1
        return super().forward(x).sin() + self.codes[0]


@pytest.mark.parametrize(
    ("holder", "train", "message"),
    [
        (nn.Buffer, {"activation_checkpointing": ["Codebook"]}, "Codebook changes .* a buffer .* more than 1 MB"),
        (nn.Parameter, {"activation_checkpointing": ["Codebook"]}, "Codebook changes .* a parameter"),
        (nn.Parameter, {"parallel": {"param_dtype": "bf16"}}, "the forward pass changes 1.0.codes"),
    ],
)
def test_so_is_a_write_that_would_be_made_twice_or_be_lost(holder, train, message):
    with pytest.raises(ConfigError, match=message):
        trainer_of(stack(lambda: Codebook(holder)), **train).train()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_takes_param_dtype_and_is_not_computed_again():
    def scripted():
        return stack(lambda: torch.jit.script(nn.Linear(8, 8)))

    both = [scripted(), stack(lambda: nn.Linear(8, 8))]
    for index, model in enumerate(both):
        trainer_of(model, str(index), parallel={"param_dtype": "bf16"}).train()
    assert_same(*(model.state_dict() for model in both))
    with pytest.raises(ConfigError, match="TorchScript"):
        trainer_of(scripted(), activation_checkpointing=True)


# replicas


@pytest.mark.long
@pytest.mark.parametrize(("count", "replicas"), [pytest.param(4, 2, marks=pytest.mark.long), (2, 2)])
def test_replicas_give_the_bits_of_one_process_and_each_shard_is_written_once(ranks, count, replicas):
    options = SHORT | job_with(["norm", "ema"])[0] | BF16 | RECOMPUTED
    ranks(1, life, "alone", options)
    for stop_at in (2, None):
        ranks(count, life, "run", options | FSDP | {"train.parallel.replicas": replicas}, stop_at)
    assert_same_run("run", "alone")
    shards = count // replicas
    assert manifest("run/iter_4")["shards"] == shards and len(list(Path("run").glob("iter_4_rank*"))) == 2 * shards


@pytest.mark.long
def test_without_a_global_batch_replicas_resume_exactly_and_train_as_plain_fsdp_does(ranks):
    options = SHORT | OWN_BATCH | FSDP | {"model": f"{__name__}.Normed"} | job_with(["norm"])[0]
    ranks(4, life, "plain", options)
    options["train.parallel.replicas"] = 2
    ranks(4, life, "unbroken", options)
    assert [ranks(4, life, "run", options, stop_at)[0]["started_at"] for stop_at in (1, None)] == [0, 2]
    assert_same_run("run", "unbroken")
    assert [row["loss"] for row in rows("run") if "loss" in row] == pytest.approx(
        [row["loss"] for row in rows("plain") if "loss" in row], rel=1e-5
    )


def on_gpu(folder, options, stop_at=None):
    options = SHORT | options | {"train.deterministic": True}
    make(folder, Probe(stop_at, "stop"), options=options, device="cuda").train(resume=True)


@pytest.mark.cuda
@pytest.mark.parametrize("more", [{"train.parallel.build": "deferred"}, {"train.parallel.replicas": 2}])
def test_all_of_it_works_on_two_gpus(ranks, more):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ranks(1, on_gpu, "alone", BF16)
    for stop_at in (2, None):
        ranks(2, on_gpu, "run", BF16 | FSDP | RECOMPUTED | more, stop_at)
    assert_same_run("run", "alone")


# Bad input, and tf32


def test_replicas_that_do_not_divide_the_ranks_are_refused(ranks):
    errors = ranks.errors(3, life, "run", FSDP | {"train.parallel.replicas": 2})
    assert all("replicas: 2 does not divide the 3 ranks. These do: 1, 3." in error for error in errors)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"parallel": {"replicas": 2}}, "under DDP every rank is a replica"),
        ({"parallel": {"param_dtype": "bf16"}, "precision": "fp16"}, "it is bf16, and train.precision is fp16"),
        ({"activation_checkpointing": ["Lineal"]}, "no layer of class 'Lineal'.*Linear"),
        ({"activation_checkpointing": True}, "the model has no repeated layers"),
    ],
)
def test_settings_that_cannot_hold_are_refused(train, message):
    with pytest.raises(ConfigError, match=message):
        trainer_of(nn.Sequential(nn.Linear(4, 3)), **train)


def flags():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


class Look(Hook):
    def before_train_iter(self, trainer):
        self.flags = flags()


@pytest.mark.parametrize(("wanted", "seen"), [(True, (True, True)), (False, (False, False)), (None, (False, True))])
def test_tf32_holds_while_the_trainer_runs(wanted, seen):
    before = flags()
    trainer_of(nn.Linear(4, 3), "run", look := Look(), tf32=wanted).train()
    assert (look.flags, flags()) == (seen, before)


def with_the_new_switch():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    trainer_of(nn.Linear(4, 3), "run", look := Look(), tf32=False).train()
    return look.flags, torch.backends.cuda.matmul.fp32_precision


def test_also_if_the_script_has_set_it_by_torchs_new_switch(ranks):
    assert ranks(1, with_the_new_switch) == [((False, False), "tf32")]
