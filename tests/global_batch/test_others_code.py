"""Models, hooks and loaders of the kinds that people bring, on one process and on several ranks."""

from dataclasses import dataclass

import pytest
import torch
from global_jobs import Count, assert_same_run, life, make
from jobs import Points
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from engine import ConfigError, EpochBasedTrainer, Hook
from engine.wrappers import is_sharded

pytestmark = pytest.mark.long

FSDP = {"train.parallel.type": "fsdp"}


class Plain(nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 13), nn.Linear(13, 3)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(13, 13), nn.Tanh()) for _ in range(2))

    def hidden(self, x):
        return self.layers[1](self.layers[0](self.stem(x)))

    def forward(self, x, y):
        logits = self.head(self.hidden(x))
        return {"loss": nn.functional.cross_entropy(logits, y), "logits": logits}


def quantized(**_):
    """Its observers resize their buffers in the first call, and go on observing in eval mode."""
    quantization = pytest.importorskip("torch.ao.quantization")
    (model := Plain()).qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class Rotary(Plain):
    """Dynamic RoPE replaces a buffer for a long text, notes the length in a tensor, and goes back for a short one."""

    def __init__(self, **_):
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        super().__init__()
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        config = LlamaConfig(hidden_size=8, num_attention_heads=2, max_position_embeddings=8, rope_parameters=rope)
        self.rotary = LlamaRotaryEmbedding(config)

    def hidden(self, x):
        places = torch.arange(3 + int(100 * x[0, 0].abs()) % 24, device=x.device)
        return super().hidden(x + self.rotary(x, places[None])[1][0, -1])


@dataclass
class Features:
    first: torch.Tensor
    last: torch.Tensor


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(13, 13), nn.Linear(13, 13)

    def forward(self, listed, named, record):
        first, last = listed[0], named["last"][0]
        return self.a(first).tanh() * self.b(first).sigmoid() + last * record.first * record.last * last


class DenseNet(Plain):
    def __init__(self, **_):
        super().__init__()
        self.layers = nn.ModuleList(Dense() for _ in range(3))

    def hidden(self, x):
        found = [self.stem(x)]
        for layer in self.layers:
            found.append(layer(found, {"last": (found[-1],)}, Features(found[0], found[-1])))
        return sum(found)


class TwoHeads(Plain):
    def __init__(self, **_):
        super().__init__()
        self.others = nn.ModuleList(nn.Linear(13, 4) for _ in range(2))

    def forward(self, x, y):
        hidden = self.hidden(x)
        return {**super().forward(x, y), "rebuilt": self.others[0](hidden), "unused": self.others[1](hidden)}


class Rebuild(Hook):
    def after_micro_batch(self, trainer):
        outputs = trainer.train_outputs
        outputs["loss"] = outputs["loss"] + nn.functional.mse_loss(outputs["rebuilt"], trainer.data_batch[0])


class Confidence(Hook):
    def after_val_iter(self, trainer):
        trainer.log_buffer.update({"confidence": trainer.eval_outputs["logits"].softmax(-1).amax(-1).mean()})


@pytest.mark.parametrize(
    ("model", "hooks"),
    [("quantized", []), ("Rotary", []), ("DenseNet", []), ("TwoHeads", ["Rebuild"]), ("Plain", ["Confidence"])],
)
def test_it_ends_with_one_processs_bits(ranks, model, hooks):
    options = {"model.type": f"{__name__}.{model}", "train.hooks": [f"{__name__}.{hook}" for hook in hooks]}
    ranks(1, life, "alone", options := {**options, "train.max_epochs": 2})
    for count, way, stop in ((3, {}, 6), (3, {} if model == "quantized" else FSDP, 8), (2, {}, None)):
        ranks(count, life, "run", options | way, stop)
    assert_same_run("run", "alone", extra=["iter_6", "iter_8"])


class Collecting(nn.Linear):
    def forward(self, found):
        found.append(super().forward(found[-1]))


class Collector(Plain):
    def hidden(self, x):
        found = [first := self.stem(x)]
        for layer in self.layers:
            layer(found)
        assert (len(found), found[0] is first) == (3, True)
        return found[-1]


def test_a_layer_may_add_to_its_callers_list():
    (model := Collector()).layers = nn.ModuleList(Collecting(13, 13) for _ in range(2))
    before = model.layers[0].weight.detach().clone()
    make("run", options={"train.max_iters": 2}, model=model, device="cpu").train()
    assert not torch.equal(model.layers[0].weight, before)


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:Please use quant_min")
def test_buffers_that_validation_changes_are_named(caplog):
    make("run", options={"model.type": f"{__name__}.quantized", "train.max_epochs": 2}).train()
    assert caplog.text.count("A validation batch has changed") == 1
    assert "activation_post_process.m" in caplog.text


class Penalised(EpochBasedTrainer):
    def train_step(self, model, inputs):
        outputs, penalty = model(*inputs), sum(each.square().sum() for each in model.parameters())
        return {"loss": outputs["loss"] + (penalty.full_tensor() if is_sharded(penalty) else penalty)}


def test_a_loss_on_the_shards_themselves_is_refused(ranks):
    errors = ranks.errors(2, life, "run", FSDP, None, "stop", Penalised)
    assert ["outside the forward pass of its layer" in error for error in errors] == [True, True]


class OwnShare(IterableDataset):
    def __iter__(self):
        return (Points()[index] for index in range(torch.distributed.get_rank(), 11, 2))


def test_a_validation_stream_that_splits_itself_is_named(ranks, tmp_path):
    ranks(2, life, "run", {"dataset.val": {"type": f"{__name__}.OwnShare"}, "train.max_epochs": 2})
    assert (tmp_path / "run/train.log").read_text().count("validation stream OwnShare gives each rank") == 1


class Own(DataLoader):
    def __iter__(self):
        return super().__iter__()


def sizes_with(options=None, **arguments):
    sizes, count = [], Count()
    count.after_train_iter = lambda _: sizes.append(len(count.samples) - sum(sizes))
    (trainer := make("run", count, options={"train.max_epochs": 1, **(options or {})}, **arguments)).train()
    assert trainer.iters_per_epoch == len(sizes)
    return sizes


def test_a_loaders_batch_sampler_says_how_large_a_micro_batch_is():
    batches = BatchSampler(RandomSampler(Points(28)), 4, drop_last=False)
    assert sizes_with(train_dataset=Own(Points(28), batch_sampler=batches)) == [12, 12, 4]


def test_micro_batches_of_another_size_than_was_said_are_refused():
    batches = [list(range(first, first + 4)) for first in range(0, 32, 4)]
    with pytest.raises(ConfigError, match="have 4 samples each, and batch_size_per_gpu is 3"):
        sizes_with(train_dataset=Points(32), samplers={"train": batches})


@pytest.mark.parametrize("by_sampler", [False, True])
def test_drop_last_leaves_out_a_short_global_batch_of_ready_batches(by_sampler):
    sampled = {"train_dataset": Points(30), "samplers": {"train": BatchSampler(range(30), 3, drop_last=False)}}
    arguments = sampled if by_sampler else {"train_dataset": Batches()}
    assert sizes_with({"train.dataloader.drop_last": True}, **arguments) == [12, 12]


class Batches:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(DataLoader(Points(30), 3))


def test_a_negative_loss_weight_is_refused():
    (hook := Hook()).after_micro_batch = lambda trainer: trainer.train_outputs.update(loss_weight=-1)
    with pytest.raises(ConfigError, match="loss_weight must be 0 or more, found -1"):
        make("run", hook).train()


def test_a_refusal_names_its_own_key_and_not_the_schedules():
    options = {"train.dataloader.global_batch_size": 10, "train.lr_scheduler": {"type": "WarmupStableDecay"}}
    with pytest.raises(ConfigError, match=r"^override: train\.dataloader\.global_batch_size: 10 is no multiple"):
        make("run", options=options).train()
