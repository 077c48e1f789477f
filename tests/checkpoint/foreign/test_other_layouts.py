"""Files, folders and settings of other trainers that could be taken for something else."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from jobs import Probe, assert_same, make
from safetensors.torch import save_file
from test_foreign import SAMPLE, Net, Start, resumed, trainer_for, update

from engine import CheckpointError, CheckpointManager, ConfigError, EpochBasedTrainer, Hook
from engine.checkpoint.tools.convert import convert


def trained(groups=lambda model: model.parameters(), kind=torch.optim.AdamW, steps=8):
    optimizer = kind(groups(model := Net()), lr=0.01)
    for _ in range(steps):
        update(model, optimizer)
    return model, optimizer


def write(path, model, optimizer, **more):
    torch.save({"state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), **more}, path)
    return path


def two_groups(model, prefix=None):
    named = list(model.named_parameters(prefix=prefix or ""))
    halves = [[pair for pair in named if (pair[1].ndim > 1) == wide] for wide in (True, False)]
    return [{"params": half if prefix is not None else [each for _, each in half]} for half in halves]


class Moments(Hook):
    def before_train_iter(self, trainer):
        state = trainer.optimizer.state
        self.found = {name: state[each]["exp_avg"].clone() for name, each in trainer.model.named_parameters()}


def test_state_by_position_reaches_other_groups_where_the_shapes_leave_no_doubt():
    model, optimizer = trained(two_groups)
    trainer_for(moments := Moments(), max_iters=9).train(write("theirs.pt", model, optimizer))
    assert_same(moments.found, {name: optimizer.state[each]["exp_avg"] for name, each in model.named_parameters()})


@pytest.mark.parametrize("prefix", ["", "module"])
def test_names_in_the_groups_prove_the_match(prefix):
    model, optimizer = trained(lambda model: two_groups(model, prefix))
    trainer_for(moments := Moments(), max_iters=9).train(write("theirs.pt", model, optimizer))
    assert_same(moments.found, {name: optimizer.state[each]["exp_avg"] for name, each in model.named_parameters()})


def test_state_by_position_is_refused_where_a_shape_shows_another_order():
    with pytest.raises(CheckpointError, match="parameters in another order"):
        trainer_for().train(write("theirs.pt", *trained(lambda model: list(model.parameters())[::-1])))


def with_average(kind):
    if kind == "timm":
        model, optimizer = trained()
        raw, average = model.state_dict(), Net().state_dict()
        write("theirs.pt", model, optimizer, state_dict_ema={f"module.{key}": average[key] for key in raw}, arch="net")
    else:
        content = torch.load(SAMPLE["lightning"], weights_only=False)
        raw, average = content["state_dict"], Net().state_dict()
        content |= {"state_dict": average, "current_model_state": raw, "averaging_state": {"n_averaged": 3}}
        torch.save({**content, "arch": "net"}, "theirs.pt")
    return raw, average


@pytest.mark.parametrize("kind", ["timm", "lightning"])
def test_the_raw_weights_train_on_and_the_average_goes_to_the_ema_hook(caplog, kind):
    class Look(Start):
        def before_train_iter(self, trainer):
            super().before_train_iter(trainer)
            self.average = {key: value.clone() for key, value in trainer._engine_core.state.scored.averages.items()}
            trainer.request_stop()

    raw, average = with_average(kind)
    trainer_for(look := Look(), hooks=["EMAHook"]).train("theirs.pt")
    assert_same(look.weights, dict(raw))
    assert_same(look.average, {name: average[name] for name, _ in Net().named_parameters()})
    assert "does not use: arch." in caplog.text
    assert_same(resumed("theirs.pt", until=13, work_dir="other").weights, dict(raw))
    assert "does not use: arch, the moving average, for want of an EMAHook." in caplog.text


@pytest.mark.parametrize("kind", ["timm", "lightning"])
@pytest.mark.parametrize("is_converted", [False, True])
def test_an_evaluation_scores_the_average(kind, is_converted):
    _, average = with_average(kind)
    (trainer := trainer_for()).evaluate(convert("theirs.pt", "ours/a")["checkpoint"] if is_converted else "theirs.pt")
    assert_same(dict(trainer.model.state_dict()), dict(average))


def test_a_manager_gets_the_trained_weights_and_the_average_each_under_its_name():
    saved = {name: Net().state_dict() for name in ("model", "model_ema", "teacher")}
    torch.save(saved, "theirs.pt")
    for first in ("model", "teacher"):
        modules = {first: Net()} | {name: Net() for name in saved if name != first}
        CheckpointManager(first, **modules).load("theirs.pt")
        assert_same({name: modules[name].state_dict() for name in saved}, saved)


@pytest.mark.parametrize(
    ("kind", "counter", "window", "expected"),
    [
        (torch.optim.AdamW, {"global_step": 8}, 2, (16, 8)),
        (torch.optim.AdamW, {"global_step": 16}, 2, (16, 8)),
        (torch.optim.AdamW, {"iteration": 8}, 2, (16, 8)),
        (torch.optim.SGD, {"global_step": 8}, 2, (16, 8)),
        (torch.optim.SGD, {"iteration": 8}, 2, (8, 4)),
        (torch.optim.SGD, {"iter_num": 17}, 1, (17, 17)),
    ],
)
def test_a_counter_is_read_as_batches_or_updates_by_what_the_file_shows(kind, counter, window, expected):
    optimizer = {"type": kind.__name__, "lr": 0.1, "options": {"cumulative_iters": window}}
    start = resumed(write("theirs.pt", *trained(kind=kind), **counter), until=18, optimizer=optimizer)
    assert (start.positions[0][1], start.updates) == expected


def hugging_face_run(folder):
    for step in (4, 10):
        model, optimizer = trained(steps=step)
        (here := folder / f"checkpoint-{step}").mkdir(parents=True)
        save_file(model.state_dict(), here / "model.safetensors")
        torch.save(optimizer.state_dict(), here / "optimizer.pt")
        (here / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return here, 10


def lightning_run(folder):
    (here := folder / "lightning_logs/version_0/checkpoints").mkdir(parents=True)
    return shutil.copy(SAMPLE["lightning"], here / "mine.ckpt"), 12


@pytest.mark.parametrize("lay_out", [hugging_face_run, lightning_run])
def test_a_resume_in_another_trainers_folder_is_refused_with_the_checkpoint_to_pass(tmp_path, lay_out):
    last, done = lay_out(folder := tmp_path / "run")
    with pytest.raises(CheckpointError, match=f"pass {last} as the checkpoint"):
        trainer_for(work_dir=folder, resume=True).train()
    with CheckpointManager(folder, model=Net()) as manager, pytest.raises(CheckpointError, match=f"pass {last}"):
        manager.resume()
    assert resumed(last, until=13, work_dir=folder, resume=True).positions[0][1] == done


@pytest.mark.parametrize(("step", "done"), [(9, 15), (10, 17)])
def test_hugging_faces_last_update_of_an_epoch_may_have_had_fewer_batches(tmp_path, step, done):
    last, _ = hugging_face_run(tmp_path / "theirs")
    (last / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    optimizer = {"type": "AdamW", "options": {"cumulative_iters": 2}}
    trainer_for(probe := Probe(), optimizer=optimizer, train_iters_per_epoch=5, max_epochs=4).train(last)
    assert probe.started_at == probe.iterations[0] == done


@pytest.mark.parametrize("name", ["checkpoint_100.pt", "ckpt.pth", "checkpoint-3.pth.tar"])
def test_a_resume_beside_the_file_of_a_hand_written_loop_is_refused_with_its_name(tmp_path, name):
    file = write(tmp_path / name, *trained())
    with pytest.raises(CheckpointError, match=f"pass {file} as the checkpoint"):
        resumed(None, until=1, work_dir=tmp_path, resume=True)
    trainer_for(start := Start(), work_dir=tmp_path, resume=True, max_iters=1).train(fresh=True)
    assert start.positions == [(0, 0, 0)]


def test_pretrained_weights_in_the_folder_do_not_stop_a_first_start(tmp_path):
    last, _ = lightning_run(tmp_path / "a")
    (tmp_path / "b").mkdir()
    torch.save(Net().state_dict(), tmp_path / "b/base.ckpt")
    assert resumed(None, until=1, work_dir="a", resume=True, load_from=last).positions == [(0, 0, 0)]
    assert resumed(None, until=1, work_dir="b", resume=True).positions == [(0, 0, 0)]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_gets_advice_that_works():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp.save({"model": (weights := Net().state_dict())}, checkpoint_id="theirs")
    with pytest.raises(CheckpointError, match="dcp_to_torch_save"):
        trainer_for().evaluate("theirs")
    dcp_to_torch_save("theirs", "theirs.pt")
    (trainer := trainer_for()).evaluate("theirs.pt")
    assert_same(dict(trainer.model.state_dict()), dict(weights))


@pytest.mark.parametrize(
    ("train", "key"),
    [
        ({"checkpoint": {"best": {"save_best": True}}}, "train.checkpoint.best to keep"),
        ({"lr_scheduler_hook": {"type": "PlateauLrSchedulerHook"}}, "train.lr_scheduler.options"),
        ({"optimizer_hook": {}}, "train.optimizer.options"),
        ({"use_fp16": True}, "train.precision"),
        ({"hooks": ["TorchAMPOptimizerHook"]}, "train.precision"),
        ({"checkpoint": {"best": {"save_file_name": "a"}}}, "'filename'"),
    ],
)
def test_modelscopes_settings_are_answered_with_our_key(train, key):
    with pytest.raises(ConfigError, match=key):
        make("run", **train)


@pytest.mark.parametrize(
    ("name", "key"), [("train_iters_per_epoch", "train.train_iters_per_epoch"), ("use_fp16", "train.precision")]
)
def test_so_are_its_trainers_arguments(name, key):
    with pytest.raises(TypeError, match=key):
        EpochBasedTrainer(Net(), **{name: 1})


def test_a_best_hook_whose_interval_never_came_ranks_the_last_evaluation():
    assert "best_epoch3" in make("run", checkpoint={"best": {"interval": 100}}).train().best_checkpoint
