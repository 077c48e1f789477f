"""Jobs that keep state in plain attributes: any type of value, in any place, and with an effect on the weights."""

import collections
import dataclasses
import random
import types

import numpy as np
import torch
from jobs import DEVICE, Net, Points, config
from torch import nn
from torch.utils.data import default_collate

from engine import EpochBasedTrainer, Hook


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0


@dataclasses.dataclass(slots=True)
class Slotted:
    total: float = 0.0


Pair = collections.namedtuple("Pair", "total count")


def _append(items, x):
    items.append(x)
    return items


def _add(table, x):
    table[len(table) % 3] = table.get(len(table) % 3, 0) + x + sum(table.values()) / 7
    return table


def _meter(meter, x):
    meter = meter or Meter()
    meter.total, meter.count = meter.total + x, meter.count + 1
    return meter


def _slotted(value, x):
    value.total += x
    return value


def _drawn(draw):
    def advance(value, x):
        value[1] = draw(value[0])
        return value

    return advance


def _through_data(module, x):
    module.weight.data.mul_(0.9).add_(x)
    return module


def _layer():
    return nn.Linear(1, 1, bias=False).requires_grad_(False).apply(lambda layer: nn.init.zeros_(layer.weight))


# By type: what makes the first value, what makes the next of it and a number, and what reads a number from it.
TYPES = {
    "int": (int, lambda value, x: value + 1, float),
    "float": (float, lambda value, x: 0.9 * value + x, float),
    "bool": (bool, lambda value, x: True, float),
    "text": (str, lambda value, x: value + "a", len),
    "starts as None": (lambda: None, lambda value, x: x if value is None else value + x, lambda value: value or 0),
    "tuple": (tuple, lambda value, x: (*value, x), sum),
    "named tuple": (lambda: Pair(0, 0), lambda value, x: Pair(value.total + x, value.count + 1), sum),
    "list": (list, _append, sum),
    "deque": (lambda: collections.deque(maxlen=3), _append, sum),
    "set": (set, lambda value, x: value | {len(value)}, len),
    "dict": (dict, _add, lambda value: sum(value.values())),
    "defaultdict": (lambda: collections.defaultdict(lambda: 0.0), _add, lambda value: sum(value.values())),
    "tensor": (lambda: torch.zeros(2), lambda value, x: value.mul_(0.9).add_(x), lambda value: value.sum().item()),
    "new tensor": (lambda: torch.zeros(0), lambda value, x: torch.cat([value, torch.tensor([x])]), torch.numel),
    "array": (lambda: np.zeros(2), lambda value, x: np.add(value, x, out=value), lambda value: value.sum()),
    "NumPy scalar": (np.float32, lambda value, x: value + np.float32(x), float),
    "Random": (lambda: [random.Random(1), 0], _drawn(lambda own: own.random()), lambda value: value[1]),
    "Generator": (lambda: [np.random.default_rng(1), 0], _drawn(lambda own: own.random()), lambda value: value[1]),
    "torch.Generator": (
        lambda: [torch.Generator().manual_seed(1), 0],
        _drawn(lambda own: torch.rand((), generator=own).item()),
        lambda value: value[1],
    ),
    "object": (Meter, _meter, lambda value: value.total),
    "object made late": (lambda: None, _meter, lambda value: value.total if value else 0),
    "slots": (Slotted, _slotted, lambda value: value.total),
    "module": (lambda: [_layer()], lambda value, x: [_through_data(value[0], x)], lambda value: value[0].weight.item()),
}
PLACES = ["module", "loss", "hook", "subclass", "dataset", "sampler", "collator"]
GENERATORS = ("Random", "Generator", "torch.Generator")


class Keeps:
    """Has its value in the attribute `kept`, or `nested` in an object in a dict in a list."""

    kind = None

    def keep(self, kind, nested):
        self.kind, self.nested = kind, [{"inner": types.SimpleNamespace()}] if nested else None
        self._holder().kept = TYPES[kind][0]()
        return self

    def _holder(self):
        return self if self.nested is None else self.nested[0]["inner"]

    def advance(self, x=0.3):
        if self.kind:
            self._holder().kept = TYPES[self.kind][1](self._holder().kept, x)

    def read(self):
        return float(TYPES[self.kind][2](self._holder().kept)) if self.kind else 0.0

    def factor(self):
        return 1 + 0.1 * float(np.sin(self.read()))


class Model(Keeps, Net):
    def forward(self, x):
        if self.training:
            self.advance()
        return super().forward(x * self.factor(), torch.zeros(len(x), dtype=torch.long, device=x.device))["logits"]


class Loss(Keeps, nn.Module):
    def forward(self, logits, labels):
        if self.training:
            self.advance()
        return nn.functional.cross_entropy(logits * self.factor(), labels)


class Trainer(Keeps, EpochBasedTrainer):
    def train_step(self, model, inputs):
        self.advance()
        return super().train_step(model, [inputs[0] * self.factor(), inputs[1]])


class Data(Keeps, Points):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.factor(), y


class Sampler(Keeps):
    def __len__(self):
        return 22

    def __iter__(self):
        self.advance()
        return iter(random.Random(self.read()).sample(range(22), 22))


class Collator(Keeps):
    counts = False

    def __call__(self, samples):
        if self.counts:
            self.advance()
        x, y = default_collate(samples)
        return [x * self.factor(), y]


class Driver(Keeps, Hook):
    """Advances its own value by the loss, and those of `others`, which is how a curriculum reaches the data."""

    def __init__(self, others, stage):
        self.others, self.stage = others, stage

    def after_train_iter(self, trainer):
        self.advance(trainer.train_outputs["loss"].item())
        trainer.optimizer.param_groups[0]["lr"] = 0.01 * self.factor()
        self._drive("iteration")

    def before_train_epoch(self, trainer):
        self._drive("epoch")

    def _drive(self, stage):
        for other in self.others if stage == self.stage else ():
            other.advance()


def draw_job(seed, *, is_global=False):
    """What `build` takes. The state is in one to three places."""
    dice = random.Random(f"plain state {seed}")
    places = dice.sample(PLACES, dice.randint(1, 3))
    # The engine seeds the generators of the data for each batch, so they are no state there.
    types = {place: [each for each in TYPES if place in PLACES[:4] or each not in GENERATORS] for place in places}
    for place in {"module", "loss", "subclass"} & types.keys() if is_global else ():
        types[place].remove("module")  # Several ranks refuse a micro-batch that writes to weights.
    workers = dice.choice([0, 0, 0, 0, 1, 2])
    kept = {place: (dice.choice(types[place]), dice.random() < 0.3) for place in places}
    # Each micro-batch draws another number from a generator, and these jobs keep it.
    keeps_draws = is_global and any(kind in GENERATORS for kind, _ in kept.values())
    return {
        "kept": kept,
        "stage": dice.choice(["iteration", "epoch"]),
        "collator_counts": not workers and not is_global and dice.random() < 0.5,
        "dataloader": {
            "batch_size_per_gpu": 2 if is_global else 4,
            "global_batch_size": 6 if is_global else None,
            "buffers": "first" if keeps_draws else "alike",
            "workers_per_gpu": workers,
            "persistent_workers": bool(workers) and dice.random() < 0.5,
        },
    }


def build(job, folder, *hooks, **train):
    """The trainer, and the objects that keep something. It has three epochs, and saves after each second iteration."""
    torch.manual_seed(0)
    made = {
        "module": Model(norm=False),
        "loss": Loss(),
        "dataset": Data(22),
        "sampler": Sampler(),
        "collator": Collator(),
    }
    made["collator"].counts = job["collator_counts"]
    driven = [
        made[place] for place in job["kept"] if place == "dataset" or (place == "collator" and not made[place].counts)
    ]
    made["hook"] = Driver(driven, job["stage"])
    for place in job["kept"].keys() - {"subclass"}:
        made[place].keep(*job["kept"][place])
    checkpoint = {"period": {"by_epoch": False, "interval": 2}}
    cfg = config(folder, dataloader=job["dataloader"], checkpoint=checkpoint, resume=True, **train)
    trainer = made["subclass"] = Trainer(
        made["module"],
        cfg=cfg | {"loss": {"type": lambda: made["loss"]}},
        train_dataset=made["dataset"],
        samplers=made["sampler"] if "sampler" in job["kept"] else None,
        data_collator={"train": made["collator"]},
        callbacks=[made["hook"], *hooks],
        device=DEVICE,
    )
    if "subclass" in job["kept"]:
        trainer.keep(*job["kept"]["subclass"])
    return trainer, [made[place] for place in job["kept"]]
