"""Other trainers' checkpoints. tests/data/foreign/README.md describes the samples."""

import argparse
import collections
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from jobs import TESTS, assert_same, flip_byte, make
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from engine import CheckpointManager, EpochBasedTrainer, Hook
from engine.checkpoint.foreign import read_foreign
from engine.checkpoint.foreign.keys import align_keys
from engine.checkpoint.tools.convert import convert
from engine.errors import CheckpointError
from engine.hooks import EarlyStopHook

DATA = TESTS / "data" / "foreign"
EXPECTED = json.loads((DATA / "expected.json").read_text())
RESUMABLE = [name for name, values in EXPECTED.items() if values["lr"]]
SAMPLE = {name.partition("/")[0]: DATA / name for name in EXPECTED}
X = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # The samples' dropout has no state. Without it, a hand-written update needs no shared RNG.
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Identity(), nn.Linear(16, 3))

    def forward(self, x, y):
        return {"loss": nn.functional.cross_entropy(self.net(x), y)}


def trainer_for(*hooks, model=None, work_dir="run", **train):
    """The samples' job, with another rate, so that the file's shows."""
    settings = {
        "work_dir": work_dir,
        "max_epochs": 3,
        "dataloader": {"batch_size_per_gpu": 8, "shuffle": False},
        "optimizer": {"type": "AdamW", "lr": 0.3},
        "lr_scheduler": {"type": "StepLR", "step_size": 5, "gamma": 0.5, "options": {"lr_strategy": "by_step"}},
        "checkpoint": {"period": False},
        **train,
    }
    data = TensorDataset(X, Y)
    return EpochBasedTrainer(
        model or Net(), cfg={"train": settings}, train_dataset=data, eval_dataset=data, callbacks=hooks, device="cpu"
    )


def loop_objects():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.3)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)


def update(model, optimizer, batch=0):
    optimizer.zero_grad()
    model(X[8 * batch : 8 * batch + 8], Y[8 * batch : 8 * batch + 8])["loss"].backward()
    optimizer.step()


class Anything(dict):
    min = max = mean = current = None

    def __setstate__(self, state):
        pass


class Trusting:
    """A `pickle_module` for our own samples, so that the answers don't come from the reader under test."""

    __name__ = "trusting"

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Anything if module.startswith(("mmengine", "yacs")) else super().find_class(module, name)


def by_hand(path):
    """A sample's content. Of ModelScope's pair, both files."""
    if path.suffix == ".safetensors":
        return {"state_dict": load_file(path)}
    content = torch.load(path, pickle_module=Trusting, weights_only=False)
    if path == SAMPLE["modelscope"]:
        return {**by_hand(path.with_name("epoch_1_trainer_state.pth")), "state_dict": content}
    return content


def weights_of(content):
    return content.get("state_dict") or content["model"]


def updated_by_hand(path, batch=0):
    content, (model, optimizer, _) = by_hand(path), loop_objects()
    model.load_state_dict(weights_of(content))
    optimizer.load_state_dict(content.get("optimizer") or content["optimizer_states"][0])
    update(model, optimizer, batch)
    return model.state_dict()


class Start(Hook):
    """Notes where training goes on, each iteration's rate, and the state before the first."""

    def __init__(self):
        self.positions, self.rates = [], []

    def before_train_iter(self, trainer):
        if not self.positions:
            self.weights = {key: value.clone() for key, value in trainer.model.state_dict().items()}
            self.batch = trainer.data_batch[0]
            self.updates = trainer.updates
        self.positions.append((trainer.epoch, trainer.iter, trainer.inner_iter))
        self.rates.append(trainer.optimizer.param_groups[0]["lr"])


def resumed(path, *hooks, until, **train):
    trainer_for(start := Start(), *hooks, max_iters=until, **train).train(path)
    return start


def written(content, name="file.pth", **options):
    Path(name).parent.mkdir(exist_ok=True)
    torch.save(content, name, **options)
    return name


def loaded_weights(path, model=None):
    model = model or Net()
    CheckpointManager("loop", model=model).load(path, strict=True)
    return model.state_dict()


@pytest.mark.parametrize("name", RESUMABLE)
@pytest.mark.parametrize("converted", [False, True])
def test_train_goes_on_with_the_update_of_a_hand_written_loop(name, converted):
    path = convert(str(DATA / name), "out/start")["checkpoint"] if converted else DATA / name
    trainer = trainer_for(start := Start(), max_iters=13)
    trainer.train(path)
    assert start.weights["net.4.bias"].tolist() == EXPECTED[name]["net.4.bias"]
    assert (start.positions, start.updates) == ([(1, EXPECTED[name]["iterations_done"], 0)], 12)
    assert start.rates == [EXPECTED[name]["lr"]]
    assert_same(trainer.model.state_dict(), updated_by_hand(DATA / name))


@pytest.mark.parametrize("name", RESUMABLE)
def test_the_schedule_goes_on_from_its_position_and_the_log_says_what_the_file_lacks(name, caplog):
    assert resumed(DATA / name, until=17).rates == [0.0025] * 3 + [0.00125] * 2
    log = Path("run/train.log").read_text()
    assert "the file lacks the order of the data" in log
    assert ("the RNG state" in log) == ("modelscope" not in name)
    assert ("engine convert" in log) == ("modelscope_single" in name)


@pytest.mark.parametrize("name", EXPECTED)
def test_evaluate_and_load_from_take_the_weights(name):
    model = Net().eval()
    model.load_state_dict(weights_of(by_hand(DATA / name)))
    assert trainer_for().evaluate(DATA / name)["val_loss"] == pytest.approx(model(X, Y)["loss"].item(), rel=1e-5)
    trainer_for(start := Start(), max_iters=1, load_from=str(DATA / name)).train()
    assert start.weights["net.4.bias"].tolist() == EXPECTED[name]["net.4.bias"]
    assert (start.positions, start.rates) == ([(0, 0, 0)], [0.3])


@pytest.mark.parametrize("name", EXPECTED)
def test_a_manager_loads_it_and_the_next_update_is_that_of_a_hand_written_loop(name):
    model, optimizer, scheduler = loop_objects()
    iteration = CheckpointManager("loop", model=model, opt=optimizer, scheduler=scheduler).load(DATA / name)
    assert iteration == (EXPECTED[name]["iterations_done"] or 0)
    assert model.net[4].bias.tolist() == EXPECTED[name]["net.4.bias"]
    if name in RESUMABLE:
        assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (EXPECTED[name]["lr"], 12)
        update(model, optimizer)
        assert_same(model.state_dict(), updated_by_hand(DATA / name))


def test_no_other_trainer_is_imported():
    before = set(sys.modules)
    for path in SAMPLE.values():
        read_foreign(path, True, str(path))
    assert not {name.partition(".")[0] for name in set(sys.modules) - before} & {"yacs", *SAMPLE}


# Other runs of the same trainers


def lightning_file(epoch, done, inner, *, last=False, batch_completed=False, epochs=None, updates=None, **changes):
    """The counters are those that Lightning 2.6 wrote in such runs. `epochs` is (ready, processed, completed)."""
    content = by_hand(SAMPLE["lightning"])
    loop = content["loops"]["fit_loop"]
    loop["epoch_loop.batch_progress"] = {
        "total": {"processed": done, "completed": done - (not batch_completed)},
        "current": {"processed": inner, "completed": inner - (not batch_completed)},
        "is_last_batch": last,
    }
    counts = epochs or (epoch + 1, epoch, epoch)
    loop["epoch_progress"]["current"] = dict(zip(("ready", "processed", "completed"), counts, strict=True))
    return written({**content, "epoch": epoch, "global_step": updates or done, **changes}, "a.ckpt")


@pytest.mark.parametrize(
    ("counters", "options", "position"),
    [
        ((1, 16, 4), {}, (1, 16, 4)),
        ((0, 12, 12), {"last": True}, (1, 12, 0)),
        ((1, 18, 6), {"batch_completed": True}, (1, 18, 6)),
        ((1, 17, 5), {"batch_completed": True, "epochs": (2, 2, 1)}, (1, 17, 5)),
        ((2, 17, 5), {"batch_completed": True, "epochs": (2, 2, 2)}, (1, 17, 5)),
        ((2, 24, 12), {"last": True, "batch_completed": True, "epochs": (2, 2, 2)}, (2, 24, 0)),
        ((1, 24, 12), {"last": True, "batch_completed": True, "epochs": (1, 2, 1)}, (2, 24, 0)),
        ((1, 18, 6), {"batch_completed": True, "epochs": (1, 1, 1)}, (1, 18, 6)),
    ],
    ids=["step", "last step", "validation", "max_steps", "after max_steps", "after fit", "resumed", "resumed val"],
)
def test_a_lightning_file_goes_on_where_it_was_saved(counters, options, position):
    start = resumed(lightning_file(*counters, **options), until=position[1] + 1)
    assert start.positions == [position]
    assert torch.equal(start.batch, X[8 * position[2] :][:8])


def test_lightning_with_accumulation_no_scheduler_a_model_prefix_and_early_stopping():
    weights = by_hand(SAMPLE["lightning"])["state_dict"]
    stopping = {"wait_count": 2, "best_score": torch.tensor(0.25), "patience": 3}
    path = lightning_file(
        *(1, 16, 4),
        updates=4,
        lr_schedulers=[],
        state_dict={f"model.{key}": value for key, value in weights.items()},
        callbacks={"EarlyStopping{'monitor': 'val_loss', 'mode': 'min'}": stopping},
        hyper_parameters={"args": argparse.Namespace(data=Path("data"))},
    )
    optimizer = {"type": "AdamW", "lr": 0.3, "options": {"cumulative_iters": 4}}
    start = resumed(path, hook := EarlyStopHook(), until=20, optimizer=optimizer, lr_scheduler=None)
    assert (start.positions[0], start.updates, start.rates) == ((1, 16, 4), 4, [0.0025] * 4)
    assert (hook.best, hook.misses) == (0.25, 2)  # The closing evaluation was not due, and is no third miss.
    assert_same(start.weights, weights)


def modelscope_pair(name, **meta):
    content = by_hand(SAMPLE["modelscope"])
    content["meta"].update(meta)
    written(content.pop("state_dict"), f"{name}.pth")
    return written(content, f"{name}_trainer_state.pth")


@pytest.mark.parametrize(
    ("name", "saved", "position"),
    [
        ("iter_17", (1, 17, 5), (1, 17, 5)),
        ("iter_23", (1, 23, 11), (1, 23, 11)),
        ("epoch_2", (1, 25, 12), (2, 24, 0)),
        ("renamed", (1, 25, 12), (2, 24, 0)),
        ("renamed", (1, 17, 5), (1, 17, 5)),
    ],
)
def test_modelscopes_iter_is_one_too_high_only_after_an_epoch(name, saved, position):
    path = modelscope_pair(name, **dict(zip(("epoch", "iter", "inner_iter"), saved, strict=True)))
    assert resumed(path, until=position[1] + 1).positions == [position]


def test_an_epochs_end_that_the_file_had_not_reached_still_steps_the_schedule():
    content = by_hand(SAMPLE["modelscope_single"])
    content["meta"]["iter"] = 12
    content["lr_scheduler"].update(last_epoch=0, step_size=1)
    start = resumed(
        written(content, "iter_12.pth"), until=13, lr_scheduler={"type": "StepLR", "step_size": 1, "gamma": 0.5}
    )
    assert (start.positions, start.rates) == ([(1, 12, 0)], [0.00125])


def test_packnets_schedule_by_epoch_takes_the_step_that_follows_its_save():
    content = by_hand(SAMPLE["packnet"])
    content["config"] = {}
    content["scheduler"].update(last_epoch=0, step_size=1)
    start = resumed(written(content), until=13, lr_scheduler={"type": "StepLR", "step_size": 1, "gamma": 0.5})
    assert (start.positions, start.rates) == ([(1, 12, 0)], [0.00125])


def test_modelscopes_rng_and_like_named_hooks_are_restored():
    class Counter(Hook):
        count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state_dict):
            self.count = state_dict["count"]

    path = modelscope_pair("epoch_1", **{"<class 'their.hooks.Counter'>-5": {"count": np.int64(7)}})
    assert resumed(path, hook := Counter(), until=13).positions == [(1, 12, 0)]
    assert hook.count == 7
    CheckpointManager("loop", model=Net()).load(path)
    saved = by_hand(SAMPLE["modelscope"])["meta"]["rng_state"]
    assert random.getstate() == saved["random"]
    assert np.array_equal(np.random.get_state()[1], saved["numpy"][1])
    assert torch.equal(torch.get_rng_state(), saved["cpu"])


@pytest.mark.parametrize(("epoch", "max_epochs"), [(1, 2), (0, 1)], ids=["by epoch", "by iteration"])
def test_an_mmengine_file_saved_by_iteration_goes_on_inside_the_epoch_with_its_raw_weights(epoch, max_epochs):
    content = by_hand(SAMPLE["mmengine"])
    raw = Net().state_dict()
    content["meta"].update(epoch=epoch, iter=17)
    content["message_hub"] = {"runtime_info": {"max_epochs": max_epochs}}
    content["optimizer"]["base_param_settings"] = {"params": torch.zeros(1)}
    content["ema_state_dict"] = {"steps": torch.tensor(17), **{f"module.{key}": raw[key] for key in raw}}
    del content["param_schedulers"]
    start = resumed(written(content), until=18)
    assert start.positions == [(1, 17, 5)]
    assert_same(start.weights, raw)
    evaluating = trainer_for()
    evaluating.evaluate("file.pth")
    assert_same(evaluating.model.state_dict(), content["state_dict"])


def test_ignite_with_other_names_and_its_own_scheduler_goes_on_with_the_next_rate():
    content = by_hand(SAMPLE["ignite"])
    renamed = {
        "criterion": {"weight": torch.ones(1000)},
        "classifier": content["model"],
        "adam": content["optimizer"],
        "decay": {"event_index": 15, "lr_scheduler": {**content["lr_scheduler"], "last_epoch": 15}},
        "evaluator": {"epoch_length": 3, "iteration": 3},
        "loop": {"epoch_length": 12, "iteration": 15},
    }
    start = resumed(written(renamed), until=16, optimizer={"type": "AdamW", "lr": 0.01})
    assert (start.positions, start.rates) == ([(1, 15, 3)], [0.00125])
    assert_same(start.weights, content["model"])


def test_several_modules_go_to_a_managers_objects_or_to_a_models_children():
    saved = {"teacher": Net().state_dict(), "student": Net().state_dict()}
    path = written({**saved, "iteration": 7})
    student, teacher = Net(), Net()
    assert CheckpointManager("two", student=student, teacher=teacher).load(path) == 7
    assert_same({"teacher": teacher.state_dict(), "student": student.state_dict()}, saved)
    both = nn.ModuleDict({"student": Net(), "teacher": Net()})
    assert_same(
        loaded_weights(path, both), {f"{name}.{key}": saved[name][key] for name in saved for key in saved[name]}
    )


def test_pytorchocrs_best_has_no_optimizer_and_lies_inside_its_epoch():
    content = {**by_hand(SAMPLE["pytorchocr"]), "optimizer": None, "scheduler": None, "epoch": 2, "global_step": 17}
    start = resumed(written(content, "theirs/best.pth"), until=18)
    assert (start.positions, start.rates) == ([(1, 17, 5)], [0.3 / 8])
    assert "the optimizer's state" in Path("run/train.log").read_text()


# Weights alone


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.", "model._orig_mod."])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_bare_state_dict_loads_without_its_wrappers(prefix, is_zip):
    weights = Net().state_dict()
    content = {prefix + key: value for key, value in weights.items()}
    assert_same(loaded_weights(written(content, "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)), weights)


def test_the_format_from_before_torch_1_6_keeps_types_views_and_ties():
    whole = torch.arange(12.0).view(3, 4)
    content = {f"as_{dtype}": whole.to(dtype) for dtype in (torch.float64, torch.bfloat16, torch.int16, torch.bool)}
    content |= {"whole": whole, "tied": whole, "part": whole.t()[1:, 1:], "empty": torch.zeros(0, 2)}
    content |= {f"many.{index}": torch.tensor(index) for index in range(300)}  # The pickle's memo outgrows a byte.
    found = read_foreign(Path(written(content, _use_new_zipfile_serialization=False)), False, "old").model
    assert_same(found, content)
    assert found["whole"].data_ptr() == found["tied"].data_ptr()


def test_a_real_child_named_module_keeps_its_name():
    live = ["weight", "module.weight", "block.inner.weight"]
    assert align_keys(dict(zip(live, "abc", strict=True)), live) == dict(zip(live, "abc", strict=True))
    wrapped = {"module.weight": "a", "module.module.weight": "b", "module.block._orig_mod.inner.weight": "c"}
    assert align_keys(wrapped, live) == dict(zip(live, "abc", strict=True))
    assert align_keys({"model.weight": "a", "weight": "b"}, ["weight"]) == {"model.weight": "a", "weight": "b"}
    weights = nn.ModuleDict({"module": Net()}).state_dict()
    for path in (written(weights), convert("file.pth", "out/a")["checkpoint"]):
        assert_same(loaded_weights(path, nn.ModuleDict({"module": Net()})), weights)


def sharded(folder, ending, save):
    weights, places = Net().state_dict(), {}
    Path(folder).mkdir()
    for part in range(2):
        keys = list(weights)[part::2]
        save({key: weights[key] for key in keys}, f"{folder}/part-{part}.{ending}")
        places |= dict.fromkeys(keys, f"part-{part}.{ending}")
    index = Path(folder) / ("model.safetensors.index.json" if ending != "bin" else "pytorch_model.bin.index.json")
    index.write_text(json.dumps({"weight_map": places}))
    return weights, index


@pytest.mark.parametrize(("ending", "save"), [("safetensors", save_file), ("bin", torch.save)])
def test_shards_open_by_their_index_their_folder_or_a_url(ending, save, tmp_path):
    weights, index = sharded("model", ending, save)
    fsspec.filesystem("memory").put("model", f"/{tmp_path.name}", recursive=True)
    for name in (index, "model", f"memory://{tmp_path.name}"):
        assert_same(loaded_weights(name), weights)
    os.remove(f"model/part-1.{ending}")
    with pytest.raises(CheckpointError, match=f"model/part-1.{ending} is missing"):
        loaded_weights("model")
    index.write_text(json.dumps({"weight_map": {"a": "../other.bin"}}))
    with pytest.raises(CheckpointError, match="points outside its folder"):
        loaded_weights("model")


def test_a_full_resume_from_weights_alone_names_load_all_state():
    make("ours", max_epochs=1).train()
    os.remove("ours/epoch_1.manifest.json")
    for path in ("ours/epoch_1.pth", "ours/epoch_1_trainer_state.pth", SAMPLE["hf"]):
        with pytest.raises(CheckpointError, match="load_all_state=False"):
            make("next").train(path)


# Bad files


class Runs:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_from_a_file_runs(is_zip, tmp_path, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "planted", fake := type(sys)("planted"))
    fake.Thing = type("Thing", (), {"__module__": "planted"})
    weights = Net().state_dict()
    calls = [Runs(exec, "open('ran', 'w').close()"), Runs(subprocess.call, ["touch", "ran"]), fake.Thing()]
    written({"model": weights, "extra": calls}, "a.pth", _use_new_zipfile_serialization=is_zip)
    written({"model": weights, "extra": Runs(os.mkdir, "ran")}, "b.pth", _use_new_zipfile_serialization=is_zip)
    monkeypatch.delitem(sys.modules, "planted")
    allowed = set(torch.serialization.get_safe_globals())
    assert_same(loaded_weights("a.pth"), weights)
    with pytest.raises(CheckpointError, match=r"b\.pth .* would run \w+\.mkdir"):
        loaded_weights("b.pth")
    assert not Path("ran").exists() and not Path("imported").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_data_in_containers_that_torch_refuses_comes_through():
    class Keeper:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.state = state

    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    state = {
        "window": collections.deque([1, 2]),
        "counts": collections.defaultdict(int, a=1),
        "nothing": collections.defaultdict(list),
        "array": array,
        "empty": np.zeros((0, 2)),
        "score": np.float32(0.5),
        "path": Path("a/b"),
        "pointers": np.array([{}], dtype=object),
    }
    CheckpointManager("loop", model=Net(), keeper=(keeper := Keeper())).load(
        written({"model": Net().state_dict(), "keeper": state})
    )
    assert np.array_equal(keeper.state.pop("array"), array)
    assert keeper.state.pop("empty").shape == (0, 2)
    assert keeper.state == {"window": [1, 2], "counts": {"a": 1}, "nothing": {}, "score": 0.5, "path": Path("a/b")}


def cut(path):
    Path("bad").write_bytes(path.read_bytes()[:-200])


def flipped():
    written({"weight": torch.zeros(10_000)}, "bad")
    flip_byte("bad")


def other_zip():
    with zipfile.ZipFile("bad", "w") as archive:
        archive.writestr("notes.txt", "text")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: Path("bad").touch(), "it is empty"),
        (lambda: Path("bad").write_text("epoch,loss\n1,0.5\n"), "torch.save did not write it"),
        (lambda: Path("bad").write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda: Path("bad").write_bytes(pickle.dumps({"a": 1})), "a pickle that torch.save did not write"),
        (other_zip, "a zip archive that torch did not write"),
        (lambda: cut(SAMPLE["virtex"]), "cut short"),
        (lambda: cut(SAMPLE["hf"]), "is damaged"),
        (lambda: cut(Path(written(Net().state_dict(), _use_new_zipfile_serialization=False))), "cut short"),
        (lambda: written(nn.Linear(2, 2), "bad", _use_new_zipfile_serialization=False), "a whole pickled module"),
        (flipped, "checksum mismatch"),
        (lambda: written(torch.zeros(3), "bad"), "a value of type Tensor"),
        (lambda: written({"losses": [0.5]}, "bad"), "no state dict of a model. Its keys are 'losses'"),
        (lambda: written(nn.Linear(2, 2), "bad"), "a whole pickled torch.nn.modules.linear.Linear"),
        (lambda: written(Net().state_dict(), "bad", pickle_protocol=4), "default pickle protocol"),
        (lambda: written(Net().to("meta").state_dict(), "bad"), "saved from the meta device"),
        (lambda: written({"pytorch-lightning_version": "2"}, "bad"), "it lacks 'state_dict'"),
        (lambda: shutil.copytree(DATA / "virtex", "bad"), "name it: checkpoint_12.pth"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_refused_with_the_cause(write, cause):
    write()
    with pytest.raises(CheckpointError, match=f"^bad .*{cause}"):
        loaded_weights("bad")


@pytest.mark.parametrize(("step", "position"), [(torch.tensor(7), 7), (np.int64(7), 7), (True, None), (0.5, None)])
def test_a_hand_written_counter_is_any_whole_number(step, position):
    torch.save({"model": Net().state_dict(), "step": step}, "a.pt")
    assert read_foreign(Path("a.pt"), True, "a.pt").meta.get("iter") == position
