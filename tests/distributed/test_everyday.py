"""Runs by updates, groups, closures, Hugging Face models, loggers and trials on two ranks, against one process.

What the ranks run is the function above each test. They run it in the test's folder.
"""

import json
import os
from pathlib import Path

import hugging_face_jobs
import pytest
import torch
from jobs import DEVICE, TESTS, assert_same, config, manifest, write_config
from rank_jobs import sgd, stack_options, stopped_and_unbroken, weights

from engine import EngineError, EpochBasedTrainer, Hook
from engine.checkpoint.tools.export import export
from engine.diagnosis.dry_run import dry_run
from engine.diagnosis.overfit import overfit

pytestmark = pytest.mark.long

on_both = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])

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
    kind = Twice if name == "twice" else EpochBasedTrainer
    options = stack_options(parallel, batch) | FEATURES[name]
    return kind(cfg=config(folder), cfg_options=options, callbacks=hooks, device=DEVICE)


def resumed_and_unbroken(parallel, name):
    return stopped_and_unbroken(lambda folder, *hooks: with_feature(folder, parallel, 8, name, *hooks))


@pytest.mark.parametrize(
    ("parallel", "name"),
    [*(("ddp", name) for name in FEATURES), *(("fsdp", name) for name in FEATURES if name not in ("lbfgs", "sam"))],
)
def test_two_ranks_resume_exactly_and_agree_with_one_process(launched, parallel, name):
    alone = with_feature("alone", "ddp", 16, name)
    alone.train()
    tolerance = 5e-4 if name == "muon" else 2e-5  # Muon computes in bfloat16.
    results = launched(2, resumed_and_unbroken, parallel, name)
    for resumed, unbroken in results:
        assert_same(resumed, unbroken)
        torch.testing.assert_close(unbroken, dict(alone.model.state_dict()), atol=tolerance, rtol=0)
    assert_same(*(unbroken for _, unbroken in results))


def trained(folder, parallel, name, *hooks):
    trainer = with_feature(folder, parallel, 8, name, *hooks)
    trainer.train()
    return weights(trainer)


def refuse_a_closure():
    with pytest.raises(EngineError, match=r"under FSDP\. Use DDP"):
        trained("run", "fsdp", "lbfgs")


def test_a_closure_is_refused_under_fsdp(launched):
    launched(2, refuse_a_closure)


def test_the_speed_counts_the_samples_of_all_ranks(launched):
    launched(2, trained, "run", "ddp", "joint")
    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert first["time"]["samples_per_second"] * first["iter_time"] == pytest.approx(16)


class Sampling(Hook):
    """Under DDP, rank 0 alone may run the scored model. A sharded one needs every rank."""

    def after_train_iter(self, trainer):
        if self.every_n_iters(trainer, 3) and (trainer.world.is_main or trainer.cfg.train.parallel.type == "fsdp"):
            with trainer.scored_weights() as model:
                trainer.log_text(f"loss of rank {trainer.world.rank}", str(model(*trainer.data_batch)["loss"].item()))


def watched_and_plain(parallel, name):
    trainer = with_feature("watched", parallel, 8, name, Sampling())
    trainer.register_hook_from_cfg({"type": "ProfilerHook", "iters": [2, 3]})
    trainer.train()
    return weights(trainer), trained("plain", parallel, name)


@pytest.mark.parametrize("name", ["updates", "schedule_free"])
@on_both
def test_samples_of_the_scored_weights_and_a_profile_change_nothing(launched, parallel, name):
    assert_same(*launched(2, watched_and_plain, parallel, name)[0])
    log = Path("watched/train.log").read_text()
    assert (log.count("loss of rank 0 at iter"), log.count("loss of rank 1")) == (4, 0)
    assert sorted(os.listdir("watched/profile")) == [f"iters_2-3_rank{rank}.pt.trace.json" for rank in (0, 1)]


def fine_tuned(kind):
    model = hugging_face_jobs.causal("gpt2") if kind == "whole" else hugging_face_jobs.adapted(Path("base").absolute())
    checkpoint = {"period": {"trainable_only": kind == "adapter"}}
    hugging_face_jobs.trainer_for(model, "run", parallel={"type": "fsdp"}, checkpoint=checkpoint).train()
    return hugging_face_jobs.logits_of(model)


@pytest.mark.parametrize("kind", ["whole", "adapter"])
def test_a_sharded_checkpoint_is_exported_for_from_pretrained(launched, kind):
    from transformers import AutoModelForCausalLM

    hugging_face_jobs.causal().save_pretrained("base")
    expected = launched(2, fine_tuned, kind)[0]
    assert manifest("run/update_3")["shards"] == 2
    export(["run"], "out/")
    torch.testing.assert_close(hugging_face_jobs.logits_of(AutoModelForCausalLM.from_pretrained("out")), expected)


def resumed_from_their_trainer(settings):
    trainer = hugging_face_jobs.trainer_for(hugging_face_jobs.causal("mixtral", seed=1), "run", **settings)
    trainer.train("theirs/checkpoint-10")
    return weights(trainer)


def test_sharded_ranks_go_on_from_the_hugging_face_trainer(launched, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "checkpoint/foreign")
    from test_hugging_face import GROUPS, SETTINGS, train_theirs

    expected = train_theirs(hugging_face_jobs.causal("mixtral"), tmp_path / "theirs").state_dict()
    settings = {**SETTINGS, "param_groups": GROUPS["the other order"], "parallel": {"type": "fsdp"}}
    settings["dataloader"] = {"batch_size_per_gpu": 1, "shuffle": False}
    actual = launched(2, resumed_from_their_trainer, settings)[0]
    torch.testing.assert_close(actual, dict(expected), atol=5e-6, rtol=0)


def dry_run_and_overfit():
    arguments = {"cfg_file": Path("job.json"), "cfg_options": {}, "device": DEVICE}
    found = dry_run(arguments, None, True)
    return found and json.loads(json.dumps(vars(found))), overfit(arguments, 2, None)


@on_both
def test_a_dry_run_and_an_overfit_report_once_and_leave_nothing(launched, parallel):
    write_config("job.json", config("run", parallel={"type": parallel}, max_epochs=4))
    (found, outcome), other = launched(2, dry_run_and_overfit)
    assert (found["parameters"], found["iterations"], found["resumed"]) == (83, 20, 1)
    assert "20 iterations on 2 batches" in outcome
    assert other == (None, None)
    assert os.listdir() == ["job.json"]
