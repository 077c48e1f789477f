"""What each rank runs under torchrun: `rank_scenarios.py FOLDER name:argument:... ...`.

A launch takes seconds, so it plays many scenarios, each with new trainers. Their results go to FOLDER.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import rank_jobs
import torch
import torch.distributed as dist
from jobs import Crash, GoBack, Points, Probe, config, flip_byte, make
from rank_jobs import SAMPLES, Counting, Seen, Stack, finish, gathered, stack
from scenarios import play
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from engine import CheckpointManager, CheckpointProcessor, EngineError, Hook
from engine.wrappers import is_sharded

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(sys.argv[1])


def unbroken(here, parallel):
    return finish(rank_jobs.noisy(here, parallel, RANKS))


def crash(here, parallel):
    with pytest.raises(Crash):
        rank_jobs.noisy(here, parallel, RANKS, Probe(at=11)).train()


def resume(here, parallel):
    return finish(rank_jobs.noisy(here.with_name(f"crash-{parallel}"), parallel, RANKS))


def rollback(here, parallel, who, at):
    """All ranks ask to go back to iteration 4, or the last alone does."""
    options = {"all_ranks": True} if who == "all" else {"rank": RANKS - 1}
    trainer = rank_jobs.noisy(here, parallel, RANKS, GoBack(int(at), "iter_4", **options), probe := Probe())
    return {**finish(trainer), "iterations": probe.iterations}


def refused_rollback(here, parallel):
    """One rank's file is damaged. The run then goes on from memory."""

    class Ask(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 8:
                trainer._engine_core.checkpointer.wait()
                if not RANK:
                    flip_byte(here / ("iter_4_rank1.pth" if parallel == "fsdp" else "iter_4.pth"))
                    trainer.request_rollback("iter_4")

    trainer = rank_jobs.noisy(here, parallel, RANKS, Ask())
    with pytest.raises(EngineError) as caught:
        trainer.train()
    return {"message": str(caught.value), **finish(trainer)}


def feature(here, parallel, name):
    whole = rank_jobs.with_feature(here, parallel, 8, name)
    sharded = [is_sharded(parameter) for parameter in whole.model.parameters()]
    again = rank_jobs.with_feature(here / "again", parallel, 8, name)
    return {"sharded": sharded, "unbroken": finish(whole), "resumed": finish(again, here / "iter_4")}


def again(here, parallel):
    trainer = stack(here, parallel, 8, options={"train.max_iters": 4})
    trainer.train()
    trainer.save_checkpoint("by_hand")
    trainer.max_iters = None
    return finish(trainer)


def pending(here):
    class Ask(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 3 and RANK == 1:
                trainer.request_checkpoint("asked")

    stack(here, "ddp", 8, Ask()).train()
    return finish(stack(here / "again", "ddp", 8), here / "iter_4")


def leave(here, parallel):
    trainer = rank_jobs.movable(here, parallel, RANKS, **{"train.max_iters": 4})
    return finish(trainer)


def move(here, parallel, source, source_ranks):
    return finish(rank_jobs.movable(here, parallel, RANKS), FOLDER / source_ranks / f"leave-{source}")


def unseen(here, source_ranks=None):
    """Batches of 5 on each rank. Without a source, it stops after the fourth."""
    options = {"train.max_epochs": 1, "train.max_iters": None if source_ranks else 4}
    trainer = stack(here, "ddp", 5, seen := Seen(), options=options)
    return {**finish(trainer, source_ranks and FOLDER / source_ranks / "unseen"), "batches": seen.batches}


def evaluation(here, parallel, batch):
    return rank_jobs.five_samples(here, parallel, int(batch)).evaluate()


def prediction(here, parallel):
    rows = []
    stack(here, parallel, 2).predict(Points(5), lambda batch, outputs: rows.extend(outputs["logits"]))
    return rows


def reductions(here):
    class Count(Hook):
        def after_train_iter(self, trainer):
            if not trainer.iter:
                trainer.model.register_comm_hook(None, reduce)

    def reduce(state, bucket):
        iterations.append(trainer.iter + 1)
        return allreduce_hook(state, bucket)

    iterations = []
    trainer = stack(here, "ddp", 8, Count(), options={"train.optimizer": rank_jobs.sgd(cumulative_iters=4)})
    trainer.train()
    return iterations


def writers(here):
    """Each rank has a folder of its own, as on machines that share none."""
    stack(here / str(RANK), "ddp", 8).train()


def apart(here, parallel):
    with pytest.raises(EngineError) as caught:
        os.makedirs(here / str(RANK))
        with contextlib.ExitStack() as undo:
            undo.callback(os.chdir, os.getcwd())
            os.chdir(here / str(RANK))
            stack("run", parallel, 8).train()
            stack("run", parallel, 8).train(resume=True)
    return str(caught.value)


def swapped(here):
    """Rank 1 has the run's folder, and rank 0 an empty one."""
    folder = here.with_name("writers") / "0" if RANK else here
    with pytest.raises(EngineError) as caught:
        stack(folder, "ddp", 8).train(resume=True)
    return str(caught.value)


def damaged(here):
    stack(here, "fsdp", 8).train()
    if not RANK:
        flip_byte(here / "iter_12_rank1_trainer_state.pth")
    dist.barrier()
    return finish(stack(here, "fsdp", 8, options={"train.resume": True}))


def request(here, parallel, what):
    """Rank 1 alone acts: in the second iteration, or in the evaluation after the last."""

    class Ask(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 1 and RANK == 1:
                actions.get(what, tuple)()

        def before_val(self, trainer):
            if what == "signal_in_evaluation" and RANK == 1 and not evaluated:
                actions["signal"]()
            evaluated.append(trainer.iter)

        def after_val(self, trainer):
            if what == "save_at_the_end" and RANK == 1:
                actions["save"]()

    evaluated, status = [], None
    options = {"train.checkpoint.period.interval": 100, "train.max_iters": 6, "train.resume": True}
    options["dataset.train.size"] = 2 * SAMPLES
    if what in ("signal_in_evaluation", "save_at_the_end"):
        options["evaluation.period"] = {"interval": 6, "eval_strategy": "by_step"}
    trainer = stack(here, parallel, 8, Ask(), options=options, eval_dataset=Counting())
    actions = {
        "stop": trainer.request_stop,
        "save": lambda: trainer.request_checkpoint("asked"),
        "evaluate": trainer.request_evaluation,
        "signal": lambda: os.kill(os.getpid(), signal.SIGUSR1),
    }
    try:
        trainer.train()
    except SystemExit as stop:
        status = stop.code
    return {"iter": trainer.iter, "evaluated": evaluated, "status": status}


def compiled(here):
    torch.manual_seed(0)
    model = Stack()
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    trainer = stack(here, "ddp", 8, options={"train.compile": {"backend": "eager"}, "train.max_iters": 2}, model=model)
    trainer.train()
    return [parameter.detach() for parameter in model.parameters()]


def data(here, kind):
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

    (whole, batches), (again, later) = build(here), build(here / "again")
    return {"unbroken": finish(whole), "resumed": finish(again, here / "iter_4"), "batches": batches, "later": later}


def manager(here, parallel):
    def loop(folder, last):
        model = rank_jobs.prepared_model(parallel)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        torch.manual_seed(RANK)
        with CheckpointManager(folder, keep_recent=1, interval=2, model=model, optimizer=optimizer) as saves:
            start = saves.resume()
            for iteration in range(start + 1, last + 1):
                loss = model(torch.randn(4, 4), torch.randint(3, (4,)))["loss"]
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                saves.step(iteration, metric=-abs(iteration - 3 - RANK))
        plain = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        return {"start": start, "state": gathered([plain.state_dict(), optimizer.state_dict()["state"]])}

    loop(here, 5)
    return {"resumed": loop(here, 8), "unbroken": loop(here / "whole", 8)}


def short_of_memory(here):
    """Rank 1 has no room for a copy of its state, and so saves in the foreground."""
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            patch.setattr("engine.checkpoint.saving.host_copy.HostBuffers.stage", lambda *_: None)
        return finish(stack(here, "fsdp", 8, options={"train.checkpoint.async_save": "overlap"}))


def full_disk(here):
    class Full(CheckpointProcessor):
        def save_checkpoints(self, snapshot, prefix):
            if RANK == 1 and snapshot.meta["iter"] == 8:
                raise OSError(28, "No space left on device")
            return super().save_checkpoints(snapshot, prefix)

    trainer = stack(here, "fsdp", 8, options={"train.checkpoint.async_save": False})
    trainer.set_processor(Full())
    with pytest.raises(EngineError) as caught:
        trainer.train()
    return str(caught.value)


def refused(here, what):
    model = Stack()
    if what == "scalar":
        model.scale = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(EngineError) as caught:
        stack(here, "fsdp", 8, options={"train.parallel.wrap": ["Blok"]} if what == "wrap" else None, model=model)
    return str(caught.value)


def blocks(here):
    from torch.distributed.fsdp import FSDPModule

    model = stack(here, "fsdp", 8).model
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


def torn(here, parallel):
    class Meddle(Hook):
        def before_train_iter(self, trainer):
            if trainer.iter == 4:
                with torch.no_grad():
                    trainer.unwrap_module(trainer.model).stem.weight.mul_(2)

    # The run ends there, so all ranks learn of the failure at one exchange and can play on.
    options = {"train.checkpoint.async_save": "overlap", "train.max_iters": 5}
    with pytest.raises(EngineError) as caught:
        stack(here, parallel, 8, Meddle(), options=options).train()
    return str(caught.value)


def holders(here):
    from torch.distributed.fsdp import FSDPModule

    trainer = stack(here, "fsdp", 8, options={"model.type": "rank_jobs.Levels", "train.max_iters": 2})
    trainer.train()
    return [name for name, module in trainer.model.named_modules() if isinstance(module, FSDPModule)]


def own_evaluation_step(here):
    """Batch norm, and one validation batch, so rank 1 has none."""
    options = {"dataset.val.size": 3, "train.max_epochs": 2}
    trainer = rank_jobs.WrapperEvaluator(cfg=config(here / "own"), cfg_options=options, device="cpu")
    return finish(trainer), finish(make(here / "usual", options=options))


def gpu_tensors(here):
    world = stack(here, "ddp", 8).world
    sent = {"sum": torch.tensor(float(RANK)).as_subclass(rank_jobs.OnGpu), "plain": torch.tensor(1.0)}
    with mock.patch.object(torch.Tensor, "cuda", lambda tensor: (RANK, tensor.item())):
        return world.gather(sent)


if __name__ == "__main__":
    play(globals())
