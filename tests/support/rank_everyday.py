"""Runs by updates, groups, closures, Hugging Face models, loggers and trials on two ranks."""

import json
from pathlib import Path

import rank_jobs
import torch
from jobs import DEVICE, EpochBasedTrainer, config, write_config
from rank_guests import RANK, stopped_and_unbroken
from rank_jobs import sgd
from scenarios import play

from engine import EngineError, Hook

WINDOW = {"cumulative_iters": 2, "grad_clip": {"max_norm": 0.2}}
SPLIT = {"matrices": {"min_ndim": 2, "optimizer": sgd()}, "rest": {"optimizer": {**sgd(), "lr": 0.03}}}
JOINT = {"train.optimizer": None, "train.hooks": [{"type": "OptimizerHook", **WINDOW}]}
SAM = {**sgd(closure=True, cumulative_iters=2), "type": "pytorch_optimizer.SAM", "base_optimizer": "SGD"}
SOURCES = {str(at): {"weight": at, "dataset": {"type": "jobs.Points", "seed": at}} for at in (1, 2)}
FEATURES = {
    "updates": {
        "train.max_epochs": None,
        "train.max_updates": 7,
        "train.optimizer": sgd(**WINDOW),
        "train.lr_scheduler": {"type": "WarmupStableDecay", "warmup": 2, "decay": 0.5},
        "train.param_groups": [{"max_ndim": 1, "momentum": 0.5}, {"match": "blocks.*", "lr_scale": 3}],
        "train.hooks": [{"type": "EMAHook", "decay_warmup": True}],
    },
    "joint": {**JOINT, "train.optimizers": SPLIT},
    "twice": {**JOINT, "train.optimizers": SPLIT},
    "muon": {**JOINT, "train.optimizers": {**SPLIT, "matrices": {"min_ndim": 2, "optimizer": {"type": "Muon"}}}},
    "schedule_free": {"train.optimizer": {"type": "schedulefree.SGDScheduleFree", "lr": 0.1}},
    "lbfgs": {"train.optimizer": {"type": "LBFGS", "lr": 0.02, "max_iter": 2, "history_size": 1}},
    "mixture": {"dataset.train": {"type": "Mixture", "size": 96, "sources": SOURCES}},
    "sam": {"train.optimizer": SAM},
}


class Twice(EpochBasedTrainer):
    def train_step(self, model, inputs):
        outputs = model(*inputs)
        for name in SPLIT:
            self.update(outputs["loss"], name)
        return outputs


def with_feature(folder, parallel, batch, name, *hooks):
    kind, options = Twice if name == "twice" else EpochBasedTrainer, rank_jobs.stack_options(parallel, batch)
    return kind(cfg=config(folder), cfg_options=options | FEATURES[name], callbacks=hooks, device=DEVICE)


def feature(here, parallel, name):
    return stopped_and_unbroken(here, lambda folder, *hooks: with_feature(folder, parallel, 8, name, *hooks))


def refused(here, parallel, name):
    try:
        with_feature(here, parallel, 8, name).train()
    except EngineError as error:
        return str(error)


class Sampling(Hook):
    """Under DDP, rank 0 alone may run the scored model. A sharded one needs every rank."""

    def after_train_iter(self, trainer):
        if self.every_n_iters(trainer, 3) and (RANK == 0 or trainer.cfg.train.parallel.type == "fsdp"):
            with trainer.scored_weights() as model:
                trainer.log_text(f"loss of rank {RANK}", str(model(*trainer.data_batch)["loss"].item()))


def watched(here, parallel, name):
    (trainer := with_feature(here, parallel, 8, name, Sampling())).register_hook_from_cfg(
        {"type": "ProfilerHook", "iters": [2, 3]}
    )
    trainer.train()
    return rank_jobs.gathered(dict(trainer.unwrap_module(trainer.model).state_dict()))


def pretrained(here, kind):
    import hugging_face_jobs as theirs

    model = theirs.causal("gpt2") if kind == "whole" else theirs.adapted(here.parent.parent / "base")
    checkpoint = {"period": {"trainable_only": kind == "adapter"}}
    theirs.trainer_for(model, here, parallel={"type": "fsdp"}, checkpoint=checkpoint).train()
    return theirs.logits_of(model)


def from_their_trainer(here):
    import test_hugging_face as theirs

    settings = {**theirs.SETTINGS, "param_groups": theirs.GROUPS["the other order"], "parallel": {"type": "fsdp"}}
    settings["dataloader"] = {"batch_size_per_gpu": 1, "shuffle": False}
    trainer = theirs.trainer_for(theirs.causal("mixtral", seed=1), here, **settings)
    trainer.train(here.parent.parent / "theirs/checkpoint-10")
    return rank_jobs.gathered(dict(trainer.model.state_dict()))


def trials(here, parallel):
    from engine.diagnosis.dry_run import dry_run
    from engine.diagnosis.overfit import overfit

    Path(here).mkdir(exist_ok=True)
    content = config(here / "run", parallel={"type": parallel}, max_epochs=4)
    arguments = {"cfg_file": write_config(f"{here}.{RANK}.json", content), "cfg_options": {}, "device": DEVICE}
    found = dry_run(arguments, None, True)
    outcome = overfit(arguments, 2, None)
    torch.distributed.barrier()
    return found and json.loads(json.dumps(vars(found))), outcome, [path.name for path in here.iterdir()]


if __name__ == "__main__":
    play(globals())
