"""An update of a small transformer on two CPU ranks and on one, with and without a global batch."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler

from engine import EpochBasedTrainer

from .setting import Row, Setting
from .timing import HandOver, Rounds, Turns, now, paired, ratios
from .workloads import BATCH, LanguageModel, Samples

T = TypeVar("T")
Loop = Callable[[nn.Module, Samples, int, Path], None]  # The number is of the micro-batches in an update.


def on_ranks(setting: Setting, count: int, action: Callable[..., T], *arguments: Any) -> T:
    """What `action` gives on rank 0, with one thread on each of `count` new processes."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=setting.folder) as folder, ProcessPoolExecutor(count, context) as pool:
        ranks = [pool.submit(_as_rank, rank, count, Path(folder), action, arguments) for rank in range(count)]
        results = [each.result() for each in ranks]
    return results[0]


def _as_rank(rank: int, count: int, folder: Path, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    if count > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder.absolute()}/store", rank=rank, world_size=count)
    with (folder / "console.log").open("a") as console:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(console.fileno(), stream.fileno())
    return action(folder, *arguments)


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _clock(hand_over: HandOver) -> Iterator[None]:
    """Advanced after each step of the optimizer, so that each trainer's whole loop is timed alike.

    No exchange is under way there, and a global batch, which refuses one inside a micro-batch, allows the barrier.
    """
    while True:
        if dist.is_initialized():  # The last contender has left one rank ahead.
            dist.barrier()
        started = now()
        yield
        hand_over(now() - started)


class _WithLoss(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = LanguageModel(width, vocabulary=256)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.net(x).transpose(1, 2).flatten(0, 1), y.flatten())


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def _loader(data: Samples) -> DataLoader[Any]:
    sampler: Any = DistributedSampler(data) if dist.is_initialized() else None
    return DataLoader(data, BATCH, shuffle=sampler is None, sampler=sampler)


def _by_hand(model: nn.Module, data: Samples, micro: int, folder: Path, way: str = "plain") -> None:
    if way == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (_ranks(),))
        for unit in [*(each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer)), model]:
            fully_shard(unit, mesh=mesh)
    wrapped: Any = nn.parallel.DistributedDataParallel(model) if way == "ddp" else model
    optimizer, own = _adamw(model), micro // _ranks()
    for index, batch in enumerate(_loader(data), 1):
        with wrapped.no_sync() if way == "ddp" and index % own else contextlib.nullcontext():
            (wrapped(*batch) / own).backward()
        if not index % own:
            optimizer.step()
            optimizer.zero_grad()


def _ours(model: nn.Module, data: Samples, micro: int, folder: Path, way: str = "ddp", is_global: bool = True) -> None:
    loader = {"batch_size_per_gpu": BATCH, "global_batch_size": BATCH * micro if is_global else None}
    optimizer = {"type": "AdamW", "lr": 1e-4, "options": {"cumulative_iters": 1 if is_global else micro // _ranks()}}
    train = {"max_epochs": 1, "dataloader": loader, "optimizer": optimizer, "parallel": way}
    EpochBasedTrainer(model, cfg={"train": train}, train_dataset=data, work_dir=folder, device="cpu").train()


def _lightning(model: nn.Module, data: Samples, micro: int, folder: Path) -> None:
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor], batch_idx: int) -> Any:
            return self.model(*batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _adamw(self)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    options: dict[str, Any] = {"strategy": "ddp", "devices": _ranks(), "plugins": [TorchElasticEnvironment()]}
    own = micro // _ranks()
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True, accumulate_grad_batches=own, **options)
    trainer.fit(Module(), _loader(data))


def _rounds(folder: Path, loops: dict[str, Loop], micro: int, width: int, count: int) -> Rounds:
    tokens = torch.randint(256, (1024, LanguageModel.LENGTH), generator=torch.Generator().manual_seed(0))
    data = Samples(BATCH * micro * (count + 3), tokens, tokens.roll(-1, 1))
    clocks: dict[greenlet, Iterator[None]] = {}
    register_optimizer_step_post_hook(lambda *_: next(clocks[getcurrent()]))

    def run(index: int, loop: Loop, hand_over: HandOver) -> None:
        clocks[getcurrent()] = _clock(hand_over)
        loop(_WithLoss(width), data, micro, folder / str(index))

    turns = {name: Turns(partial(run, index, loop)) for index, (name, loop) in enumerate(loops.items())}
    return paired(turns, count, collects=False)


def measure(setting: Setting) -> Iterator[Row]:
    for micro in (2, 8):
        ours, plain = "engine, global batch", "engine, no global batch"
        ddp: dict[str, Loop] = {
            "DDP": partial(_by_hand, way="ddp"),
            ours: _ours,
            plain: partial(_ours, is_global=False),
        }
        ddp |= {"Lightning, barebones": _lightning} if setting.others else {}
        fsdp: dict[str, Loop] = {"FSDP2": partial(_by_hand, way="fsdp"), ours: partial(_ours, way="fsdp")}
        alone: dict[str, Loop] = {"accumulation": _by_hand, ours: _ours}
        cases = [(2, ddp, {ours: 1.10, plain: 1.03}), (2, fsdp, {ours: 1.10}), (1, alone, {ours: 1.02})]
        for count, loops, targets in cases:
            first, *others = loops
            baseline = f"{micro} micro-batches on {count} rank(s): hand-written {first}"
            named = {baseline: loops[first], **{name: loops[name] for name in others}}
            rounds = setting.sizes.rounds * (2 if micro == 2 else 1)
            found = on_ranks(setting, count, _rounds, named, micro, setting.sizes.model_width, rounds)
            yield from ratios([found], baseline, targets)
