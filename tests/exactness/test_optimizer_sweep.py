"""The rule for optimizers: whatever `state_dict` and `load_state_dict` resume exactly, the trainer does.

By default this tries a sample with a member of each kind of state. `--all-optimizers` tries them all.
"""

import io
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from jobs import Net, Points, Probe, assert_same, make
from optimizer_zoo import all_optimizers

from engine import set_seed

pytestmark = pytest.mark.long

STOPS, STEPS = (1, 7, 13), 24
SAMPLE = [
    "torch.AdamW",
    "torch.NAdam",
    "torch.ASGD",
    "torch.Adafactor",
    "torch.Muon",
    "transformers.Adafactor",
    "prodigyopt.Prodigy",
    "pytorch_optimizer.AdaShift",
    "pytorch_optimizer.GaLore-low-rank",
    "pytorch_optimizer.Lookahead",
    "pytorch_optimizer.MADGRAD",
    "pytorch_optimizer.ScalableShampoo",
    "pytorch_optimizer.SCION",
    "pytorch_optimizer.SOAP",
]


def parts(factory, dtype):
    set_seed(0)
    model = Net(dropout=0).to(dtype)
    optimizer = factory(model)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return model, optimizer


def batches(dtype):
    points = Points(STEPS * 4)
    return list(zip(points.x.to(dtype), points.y, strict=True))


def by_hand(factory, dtype, stop=None):
    """The weights after a plain loop, which at `stop` goes through a file into new objects."""
    model, optimizer = parts(factory, dtype)
    for step, (x, y) in enumerate(torch.utils.data.DataLoader(batches(dtype), 4)):
        if step == stop:
            streams = torch.get_rng_state(), random.getstate(), np.random.get_state()
            torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
            model, optimizer = parts(factory, dtype)
            states = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
            torch.set_rng_state(streams[0]), random.setstate(streams[1]), np.random.set_state(streams[2])
        model(x, y)["loss"].backward()
        optimizer.step()
        model.zero_grad()
    return model.state_dict()


def by_trainer(factory, dtype, folder, stops=()):
    for stop in [*stops, None]:
        model, optimizer = parts(factory, dtype)
        arguments = {"model": model, "optimizers": (optimizer, None), "train_dataset": batches(dtype)}
        options = {"dataset.val": None, "train.dataloader.shuffle": False, "evaluation.metrics": []}
        options["train.precision"] = "fp32" if dtype is torch.float32 else "bf16-true"
        trainer = make(folder, Probe(stop, "SIGTERM"), arguments=arguments, options=options, max_epochs=1, resume=True)
        if stop is None:
            trainer.train()
        else:
            with pytest.raises(SystemExit):
                trainer.train()
    return model.state_dict()


def verdict(factory, dtype, folder):
    try:
        expected = by_hand(factory, dtype)
        assert all(value.isfinite().all() for value in expected.values())
    except Exception:
        return "does not train in a plain loop"
    try:
        for stop in STOPS:
            assert_same(by_hand(factory, dtype, stop), expected)
    except Exception:
        return "plain PyTorch does not resume it"
    try:
        assert_same(by_trainer(factory, dtype, folder / "b", STOPS), by_trainer(factory, dtype, folder / "a"))
    except Exception as error:
        return f"FAILED: {error!r:.200}"
    return "exact"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_optimizer_that_plain_pytorch_resumes_is_exact(tmp_path, request, dtype):
    factories, names = all_optimizers(), defaultdict(list)
    is_all = request.config.getoption("--all-optimizers")
    for name in factories if is_all else SAMPLE:
        names[verdict(factories[name], dtype, tmp_path / name)].append(name)
    exact = names.pop("exact", [])
    failed = {fault: which for fault, which in names.items() if fault.startswith("FAILED")}
    resumable = len(exact) + sum(map(len, failed.values()))
    print(f"\n{dtype}: {len(exact)} of the {resumable} optimizers that plain PyTorch resumes are exact")
    for outcome, which in names.items():
        print(f"  {outcome} ({len(which)}): {', '.join(which)}")
    assert not failed
    assert exact
    if dtype is torch.float32:
        assert set(SAMPLE) <= set(exact)
