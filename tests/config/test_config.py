import copy
import enum
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import yaml
from jobs import assert_same, config, make, state_of

from engine import ConfigError, EpochBasedTrainer
from engine.config.loading import load_config, parse_overrides
from engine.config.schema import TrainSettings

CLEAN = """\
model: {type: jobs.Net}
dataset:
  train: {type: jobs.Points}
train:
  max_epochs: 1
  dataloader: {batch_size_per_gpu: 010}
  optimizer: {type: SGD, lr: 1e-3}
  checkpoint:
    period: {save_strategy: no}
"""


def load(text, name="run.yaml", **arguments):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return load_config(name, **arguments)


def test_scalars_mean_what_people_mean():
    cfg = load("a: 1e-3\nb: no\nc: 010\nd: 1:30\ne: 2024-01-02\nf: 1_000\ng: -.inf\nh: True").cfg
    assert cfg == {
        "a": 0.001,
        "b": "no",
        "c": 10,
        "d": "1:30",
        "e": "2024-01-02",
        "f": 1000,
        "g": -float("inf"),
        "h": True,
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.yaml", CLEAN.encode("utf-8-sig")),
        ("crlf.yml", CLEAN.replace("\n", "\r\n").encode()),
        ("wide.yaml", CLEAN.encode("utf-16")),
        ("big-endian.YAML", CLEAN.encode("utf-16-be")),
        ("run.JSON", None),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_run(name, content):
    as_json = json.dumps(load(CLEAN).stored, indent="\t").encode("utf-16")
    Path(name).write_bytes(content or as_json)
    clean, other = (EpochBasedTrainer(cfg_file=file, work_dir=f"out-{file}") for file in ("run.yaml", name))
    clean.train()
    other.train()
    assert clean.iter == 4
    assert_same(state_of(other), state_of(clean))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\ntrain:\n  resume: true\n  resume: false\n", "a.yaml: line 4: duplicate key 'resume'"),
        ("a.yaml", "train:\n\tresume: true\n", "a.yaml: line 2: a tab is used to indent"),
        ("a.json", '{"a": {"b": 1},\n "b": "}",\n "a": 2}', 'a.json: line 3: duplicate key "a"'),
        ("a.json", '{"a": 1,\n}', "a.json: line 1: JSON allows no comma"),
        ("a.json", '// mine\n{"a": 1}', "line 1: JSON has no comments"),
        ("a.yaml", "```yaml\na: 1\n```", "line 1: remove the Markdown fence"),
        ("a.yaml", "a: 1\nb:\u00a02\nc: 3", "line 2: a non-breaking space"),
        ("a.yaml", "train: {max_epochs: '5'}", "without quotes"),
        ("a.yaml", "", "found nothing"),
        ("a.yaml", "- 1", "found a list"),
        ("a.yaml", b"a: 1\nb: caf\xe9", "line 2: this is not UTF-8"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "line 1"),
        ("a.yaml", "a: &a [*a]", "contains itself"),
        ("a.yaml", "a: " + "[" * 70 + "]" * 70, "64 levels"),
        ("a.json", "[" * 100_000, "64 levels"),
        ("a.yaml", "#" * (8 * 2**20 + 1), "8 MiB"),
        ("a.yaml", "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "million"),
        ("a.yaml", "_base_: a.yaml", "inherits from itself"),
        ("a.yaml", "_base_: b.yaml", "there is no file b.yaml"),
        ("a.yaml", "train: {max_epoch: 5}", r"a.yaml: train.max_epoch: unknown key .* Did you mean 'max_epochs'\?"),
        ("a.yaml", "train: {dataloader: {batch_size: 5}}", "Did you mean 'batch_size_per_gpu'"),
        ("a.yaml", "train: {max_epochs: five}", "train.max_epochs: expected a valid integer, found 'five'"),
        ("a.yaml", "train: {max_epochs: 0}", "train.max_epochs: expected greater than or equal to 1"),
        ("a.yaml", "train: {resume: yes}", "train.resume: .* Write true or false"),
        ("a.yaml", "train: {precision: half}", "'fp32', 'bf16', 'fp16' or 'bf16-true'"),
        ("a.yaml", "train: {checkpoint: {mirror: {interval: 2}}}", "train.checkpoint.mirror: the key 'url' is missing"),
        ("a.yaml", "token: ${env:NO_SUCH_VARIABLE}", "token: the environment variable NO_SUCH_VARIABLE is not set"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_file_is_refused_with_its_place(name, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text, name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.type": "Nett"}, "model.type: 'Nett' is not in MODELS"),
        ({"model.type": "jobs.Nett"}, "Did you mean 'Net'"),
        ({"model.type": "nowhere.Net"}, "there is no module 'nowhere'"),
        ({"model.widht": 3}, "Net has no argument 'widht'. Did you mean 'width'"),
        ({"dataset.val.sise": 3}, "dataset.val: Points has no argument 'sise'"),
        ({"dataset.vall": {"type": "jobs.Points"}}, "Did you mean 'val'"),
        ({"train.optimizer.type": "Adamw"}, "Did you mean 'AdamW'"),
        ({"train.optimizer.lr": "fast"}, "train.optimizer.lr: expected a valid number, found 'fast'"),
        ({"train.optimizer.lr": -1}, "train.optimizer: AdamW: Invalid learning rate"),
        ({"train.optimizer.options.cumulative_iter": 2}, "Did you mean 'cumulative_iters'"),
        ({"train.optimizer.options.grad_clip.maxnorm": 2}, "Did you mean 'max_norm'"),
        ({"train.lr_scheduler.type": "StepLR"}, "StepLR needs the argument 'step_size'"),
        (
            {"train.hooks": [{"type": "EarlyStopHook", "patince": 3}]},
            r"train.hooks\[0\]: EarlyStopHook has no argument",
        ),
        ({"train.hooks": [{"type": "EarlyStopHook", "patience": True}]}, "patience: expected a valid integer"),
        ({"train.hooks": [{"type": "EMAHook", "priority": "LOWW"}]}, "Did you mean 'LOW'"),
        ({"train.hooks": [{"typ": "EMAHook"}]}, "Is 'typ' meant"),
        ({"train.hooks": [{"type": "jobs.Net"}]}, "not a subclass of Hook"),
        ({"train.hooks": ["CheckpointHook", "CheckpointHook"]}, "listed twice"),
        ({"train.checkpoint.period.max_checkpoint_num": 0}, "-1 to keep all .* false"),
        ({"train.checkpoint.best.metric_key": "sparkle"}, "does not know whether 'sparkle'"),
        ({"train.hooks": [{"type": "GradientAccumulationHook", "scheduling": {}}]}, "scheduling is empty"),
        ({"train.hooks": [{"type": "GradientAccumulationHook", "scheduling": {0: 2}}]}, "whole number of 1 or more"),
        ({"train.hooks": [{"type": "GradientAccumulationHook", "scheduling": {1: 2.5}}]}, "valid integer"),
        ({"evaluation.metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"train.work_dir": "s3://bucket/run"}, "work_dir must be a local folder.*mirror"),
        ({"train.checkpoint.period.save_dir": "s3://bucket/run"}, "save_dir must be a local folder"),
        ({"custom_imports": ["absent.py"]}, "there is no file"),
    ],
)
def test_a_wrong_component_is_refused_when_the_trainer_is_built(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        make(tmp_path / "run", options=options)
    assert not (tmp_path / "run").exists()


def test_bases_merge_and_errors_name_the_file_that_has_the_key():
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text(
        "custom_imports: [a.py]\ntrain: {max_epochs: 2, optimizer: {type: SGD, momentum: 0.9}}"
    )
    cfg = load("_base_: sub/base.yaml\ntrain: {resume: true, optimizer: {type: Adam}}").cfg
    assert cfg.train == {"max_epochs": 2, "resume": True, "optimizer": {"type": "Adam"}}
    assert cfg.custom_imports == [str(Path("sub/a.py").absolute())]
    Path("sub/base.yaml").write_text("train: {max_epoch: 2}")
    with pytest.raises(ConfigError, match=r"^sub/base\.yaml: train\.max_epoch"):
        load_config("run.yaml")


def test_later_sources_win():
    def modify(cfg):
        cfg.train.max_iters = cfg.train.max_epochs + 1

    options = parse_overrides(
        ["train.max_epochs=7", "a.list[1]=1e-2", "a.path=runs/a #1: b", "a.more=[1, no]", "seed=1"]
    )
    cfg = load("a: {list: [0, 0]}\ntrain: {max_epochs: 1}", options=options, modify=modify, arguments={"seed": 2}).cfg
    assert cfg.train == {"max_epochs": 7, "max_iters": 8}
    assert cfg.a == {"list": [0, 0.01], "path": "runs/a #1: b", "more": [1, "no"]}
    assert cfg.seed == 2


def test_the_environment_is_read_but_never_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("EPOCHS", "1")
    trainer = make(tmp_path / "run", max_epochs="${env:EPOCHS}", options={"token": "Bearer ${env:TOKEN}"})
    trainer.train()
    assert (trainer.cfg.token, trainer.epoch) == ("Bearer hunter2-hunter2", 1)
    assert "${env:TOKEN}" in (tmp_path / "run/config.yaml").read_text()
    assert not [file for file in (tmp_path / "run").iterdir() if b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize(
    "text",
    [
        "task: digits\nframework: pytorch",
        "model_g: {type: A}\nmodel_d: {type: B}\nref_model: {type: C}\nloss_fn: {type: D}\nmodels: {a: {type: A}}",
        "seeds: [1, 2]\nspeed: 3\nmode: fast\ntraining: {note: mine}\ndatasets: [a, b]",
        "processor: {type: AutoProcessor}\ntimeout: 30\nmirror: true\nbatch_size: 4\nlr: 0.1",
        "max_epochs: &epochs 3\ntrain: {max_epochs: *epochs}",
    ],
)
def test_own_top_level_keys_are_kept(text, recwarn):
    assert load(text).cfg == yaml.safe_load(text)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("load_from: a.pth", "run.yaml: load_from: .* Move it to train.load_from."),
        ("lr_scheduler: {type: StepLR}", "Move it to train.lr_scheduler."),
        ("max_epochs: 5\ntrain: {max_epochs: 2}", "Move it to train.max_epochs."),
        ("metrics: [accuracy]", "Move it to evaluation.metrics."),
        ("batch_size_per_gpu: 8", "Move it to train.dataloader.batch_size_per_gpu."),
        ("mirror: {url: copy}", "Move it to train.checkpoint.mirror."),
        ("trian: {max_epochs: 2}", "Did you mean 'train'"),
        ("training: {resume: true}\ntrain: {max_epochs: 2}", "Did you mean 'train'"),
        ("evalution: {metrics: [accuracy]}", "Did you mean 'evaluation'"),
        ("datasets: {train: {type: A}}", "Did you mean 'dataset'"),
        ("los: {type: MSELoss}", "Did you mean 'loss'"),
        ("Seed: 1", "Did you mean 'seed'"),
        ("custom_import: [a.py]", "Did you mean 'custom_imports'"),
    ],
)
def test_a_top_level_key_that_was_meant_for_the_trainer_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("section", "key"),
    [*(("train", key) for key in TrainSettings.model_fields), *(("evaluation", key) for key in ("metrics", "period"))],
)
def test_no_key_of_a_section_is_ignored_at_the_top_level(section, key):
    with pytest.raises(ConfigError, match=rf"override: {key}: .* Move it to {section}\.{key}\."):
        load_config(options={key: 1})


def test_a_top_level_key_that_repeats_a_setting_follows_it_and_cannot_be_changed_alone():
    text = "max_epochs: &epochs 3\ntrain: {max_epochs: *epochs}"
    stored = load(text, options={"train.max_epochs": 5}).stored
    assert load_config(mapping=stored).cfg == {"max_epochs": 5, "train": {"max_epochs": 5}}
    with pytest.raises(ConfigError, match=r"Move it to train\.max_epochs"):
        load(text, options={"max_epochs": 5})
    moved = load("max_epochs: 4\ntrain: {}", modify=lambda cfg: cfg.train.update(max_epochs=cfg.max_epochs))
    assert moved.settings.train.max_epochs == 4


def test_cfg_raises_for_a_missing_key_and_copies_deeply(tmp_path):
    cfg = load_config(mapping=config(tmp_path)).cfg
    with pytest.raises(AttributeError, match="max_epochs"):
        _ = cfg.train.max_epoch
    assert not hasattr(cfg, "absent")
    for clone in (cfg.copy(), copy.deepcopy(cfg), pickle.loads(pickle.dumps(cfg))):
        clone.train.max_epochs = 99
        assert cfg.train.max_epochs == 3


def test_the_stored_config_runs_again(tmp_path):
    first = make(tmp_path / "a", options={"note": "1e-3"})
    first.train()
    second = EpochBasedTrainer(cfg_file=tmp_path / "a/config.yaml", work_dir=tmp_path / "b")
    second.train()
    assert second.cfg.note == "1e-3"
    assert_same(state_of(second), state_of(first))


def nested(levels, wrap):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        ({"options": parse_overrides([".".join(["own"] * 3000) + "=1"])}, r"override own\.own\..{49}\.\.\."),
        ({"options": {".".join(["own"] * 40): nested(40, lambda value: [value])}}, r"override own\.own.*"),
        ({"options": {"own": nested(3000, lambda value: {"key": value})}}, "override own"),
        ({"mapping": {"own": nested(3000, lambda value: (value,))}}, "cfg"),
        ({"modify": lambda cfg: {"own": nested(3000, lambda value: {"key": value})}}, "cfg_modify_fn"),
    ],
)
def test_a_config_that_is_too_deep_is_refused_whatever_makes_it_so(arguments, source):
    with pytest.raises(ConfigError, match=f"^{source}: a config may be nested 64 levels deep at most"):
        load_config(**arguments)


def test_an_override_may_be_as_deep_as_a_file():
    loaded = load(CLEAN, options={".".join(["own"] * 64): 1})
    assert loaded.stored["own"] == nested(63, lambda value: {"own": value})


def test_an_index_of_thousands_of_digits_is_beyond_the_list():
    with pytest.raises(ConfigError, match="own is a list of 1"):
        load(CLEAN + "own: [1]\n", options={f"own[{'9' * 5000}]": 2})


def test_a_script_in_place_of_a_config_is_called_that():
    Path("train.py").write_text("import torch\nfor x in y:\n    pass: 1")
    with pytest.raises(ConfigError, match=r"train\.py is a Python file"):
        load_config("train.py")


def test_keys_of_any_kind_of_text_or_number_are_stored_plainly_and_text_reads_back_as_it_was():
    text, number = enum.Enum("Text", {"DOG": "dog"}, type=str), enum.IntEnum("Number", {"TWO": 2})
    names = {np.str_("cat"): "a\x85b", text.DOG: "c\u2028d", number.TWO: "e\u2029 f", True: "é"}
    make("run", options={"class_names": names}, max_epochs=1).train()
    stored = yaml.safe_load(Path("run/config.yaml").read_bytes())["class_names"]
    assert stored == {"cat": "a\x85b", "dog": "c\u2028d", 2: "e\u2029 f", True: "é"}


class Mode(enum.Enum):
    NEAREST = object()


def test_values_of_any_kind_of_text_or_number_are_stored_plainly_and_another_enum_by_its_name():
    text, number = enum.Enum("Text", {"SUM": "sum"}, type=str), enum.IntEnum("Number", {"TWO": 2})
    values = [text.SUM, number.TWO, np.longdouble(0.5), np.True_, np.complex64(1j), Mode.NEAREST, {np.int64(3): "c"}]
    make("run", options={"mine": values}, max_epochs=1).train()
    stored = yaml.safe_load(Path("run/config.yaml").read_bytes())["mine"]
    assert repr(stored) == repr(["sum", 2, 0.5, True, "builtins.complex", f"{__name__}.Mode.NEAREST", {3: "c"}])
