"""Models beside the one that is trained: a teacher, a reference."""

import copy
import importlib
import json
from pathlib import Path

import pytest
import torch
from chat_jobs import chats, example, pairs, run, save_model, trainer_of, write
from global_jobs import assert_same_run
from jobs import DEVICE, Net, Probe, assert_same, config, contents, make, manifest, saved
from torch import nn

from engine import CheckpointError, ConfigError, EpochBasedTrainer, Hook
from engine.trees import leaves
from engine.wrappers import is_sharded

for name in ("peft", "datasets", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)


class Teacher(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Linear(width, 2))


class Student(EpochBasedTrainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.kept = self.frozen_models["teacher"]

    def train_step(self, model, inputs):
        return nn.functional.mse_loss(model(inputs[0]), self.kept(inputs[0]))


def student(folder, *hooks, teacher=None, spec=None, **train):
    data = torch.utils.data.TensorDataset(torch.randn(16, 4, generator=torch.Generator().manual_seed(0)))
    usual = {"work_dir": folder, "max_epochs": 2, "dataloader": {"batch_size_per_gpu": 4}, "optimizer": "Adam"}
    cfg = {"model": {"type": Teacher}, "train": usual | train}
    cfg["frozen_models"] = {"teacher": {"type": Teacher, "width": 1000, **(spec or {})}}
    frozen = None if teacher is None else {"teacher": teacher}
    return Student(cfg=cfg, train_dataset=data, frozen_models=frozen, callbacks=hooks, device=DEVICE)


@pytest.mark.parametrize("is_passed", [False, True])
def test_it_is_in_eval_mode_on_the_device_and_is_not_trained_or_saved(is_passed):
    trainer = student("run", teacher=Teacher(1000) if is_passed else None)
    teacher = trainer.frozen_models["teacher"]
    before = copy.deepcopy(teacher.state_dict())
    trainer.train()
    assert_same(teacher.state_dict(), before)
    assert not any(each.training for each in teacher.modules())
    assert all(not each.requires_grad and each.device == trainer.device for each in teacher.parameters())
    for file in Path("run").glob("*.pth"):
        assert not any(1000 in each.shape for _, each in leaves(torch.load(file)) if torch.is_tensor(each))


def test_building_it_draws_nothing_from_the_runs_streams():
    make("plain").train()
    make("run", options={"frozen_models.teacher": {"type": Teacher}}).train()
    assert_same(contents("run"), contents("plain"))


def test_a_resume_is_exact_and_refuses_another():
    student("whole").train()
    student("run", Probe(3, "stop")).train()
    with pytest.raises(CheckpointError, match=r"another frozen model under the name teacher.*strict=False"):
        student("run", teacher=Teacher(1000)).train(resume=True)
    student("run").train(resume=True)
    assert_same(torch.load("run/epoch_2.pth"), torch.load("whole/epoch_2.pth"))


def test_unless_it_is_told_to_take_that(caplog):
    student("run", Probe(3, "stop")).train()
    student("run", teacher=Teacher(1000)).train(resume=True, strict=False)
    assert "The resume is not exact: the frozen model teacher has other weights" in caplog.text


def test_load_from_gives_it_the_weights_of_an_earlier_run():
    student("first").train()
    teacher = student("run", spec={"width": 4, "load_from": "first/latest"}).frozen_models["teacher"]
    assert_same({key: value.cpu() for key, value in teacher.state_dict().items()}, torch.load("first/epoch_2.pth"))
    with pytest.raises(
        ConfigError, match=r"frozen_models\.teacher\.load_from: first/latest does not fit(.|\n)*reshaped"
    ):
        student("run", spec={"load_from": "first/latest"})
    with pytest.raises(ConfigError, match=r"frozen_models\.teacher\.load_from: .*nowhere"):
        student("run", spec={"load_from": "nowhere"})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda teacher: teacher[0].weight.mul_(0.9), r"frozen_models\.teacher\.0\.weight"),
        (lambda teacher: teacher[0].weight.data.mul_(0.9), r"frozen_models\.teacher\.0\.weight"),
        (lambda teacher: teacher[1].running_mean.add_(1), r"frozen_models\.teacher\.1\.running_mean"),
        (lambda teacher: teacher[2].train(), r"the mode of frozen_models\.teacher"),
    ],
)
def test_a_run_that_changes_it_is_refused_at_once(change, named):
    class Changing(Hook):
        def after_optimizer_step(self, trainer):
            change(trainer.frozen_models["teacher"])

    trainer = student("run", Changing())
    with pytest.raises(ConfigError, match=f"The run has changed {named}"):
        trainer.train()
    assert trainer.iter <= 1 and not saved("run")


def test_one_that_is_no_model_of_its_own_is_refused():
    model = Net()
    with torch.device("meta"):
        empty = Teacher()
    for frozen, message in [
        ({"twin": nn.Sequential(model)}, "shares parameters with the model that is trained"),
        ({"empty": empty}, "on the meta device"),
        ([model], "a mapping of names to modules"),
    ]:
        with pytest.raises(ConfigError, match=message):
            EpochBasedTrainer(model, cfg=config("run"), frozen_models=frozen)
    assert all(each.requires_grad for each in model.parameters())
    with pytest.raises(ConfigError, match=r"frozen_models\.teacher: Teacher has no argument 'widht'"):
        student("run", spec={"widht": 3})


@pytest.fixture
def language_models():
    save_model(dtype=torch.bfloat16)
    save_model("teacher", seed=1, hidden_size=24, num_hidden_layers=3, dtype=torch.bfloat16)
    write(chats()), write(pairs(), "pairs.jsonl")


def placing(cfg):
    [frozen] = trainer_of(cfg).frozen_models.values()
    return {(is_sharded(each), each.dtype) for each in frozen.parameters()}


@pytest.mark.long
@pytest.mark.parametrize("name", ["dpo", "distill"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_examples_are_exact_through_a_change_of_ranks(ranks, language_models, name, parallel):
    ranks(1, run, example(name, "alone"))
    ranks(3, run, example(name, "run", parallel=parallel), 1)
    assert ranks(2, run, example(name, "run", parallel=parallel), 3) == [1, 1]
    assert ranks(1, run, example(name, "run")) == [3]
    assert_same_run("run", "alone")
    assert ranks(2, placing, example(name, "run", parallel=parallel)) == [{(parallel == "fsdp", torch.float32)}] * 2


@pytest.mark.long
def test_so_they_are_with_all_that_saves_memory(ranks, language_models):
    frugal = {"type": "fsdp", "param_dtype": "bf16", "build": "deferred", "wrap": ["LlamaDecoderLayer"]}
    ranks(1, run, example("distill", "alone", parallel={"param_dtype": "bf16"}))
    ranks(2, run, example("distill", "run", parallel=frugal, activation_checkpointing=True))
    assert_same_run("run", "alone")


def test_a_teacher_that_means_other_words_by_the_same_ids_is_refused(language_models):
    file = Path("teacher/tokenizer.json")
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["lake"], ids["mill"] = ids["mill"], ids["lake"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=r"frozen_models\.teacher: its tokenizer gives other ids"):
        trainer_of(example("distill", "run"))


def test_a_checkpoint_of_the_distillation_job_holds_nothing_of_the_teacher(language_models):
    trainer = trainer_of(example("distill", "run", lora=False))
    trainer.train()
    teacher = trainer.frozen_models["teacher"]
    stored = b"".join(file.read_bytes() for file in Path("run").glob("update_4*"))
    assert not any(each.cpu().numpy().tobytes()[-64:] in stored for each in teacher.parameters() if each.ndim == 2)
    assert all(each.detach().cpu().numpy().tobytes()[-64:] in stored for each in trainer.model.parameters())
    for record in manifest("run/update_4")["files"]:
        assert not any(
            24 in each.shape for _, each in leaves(torch.load(f"run/{record['name']}")) if torch.is_tensor(each)
        )
