import pytest
import torch
from jobs import config

from engine import HOOKS, LOSSES, LR_SCHEDULERS, OPTIMIZERS, TRAINERS, ConfigError, EpochBasedTrainer, build_trainer
from engine.builder import Registry, build_dataset, build_from_cfg, build_hook, build_loss, build_metric, build_model


def test_each_way_to_register_and_to_replace():
    registry = Registry("things")

    @registry.register_module()
    class Plain:
        def __init__(self, size: int = 1, sizes: tuple[int, ...] = ()):
            self.size, self.sizes = size, sizes

    registry.register_module("Named")(Plain)
    with pytest.raises(ConfigError, match="force=True"):
        registry.register_module("Named")(dict)
    registry.register_module(module_name="Named", force=True)(dict)
    assert list(registry) == ["Named", "Plain"]
    assert registry.get("Named") is dict
    built = build_from_cfg({"type": "Plain", "size": 1e3, "sizes": [1, 2]}, registry, {"size": 5})
    assert (built.size, type(built.size), built.sizes) == (1000, int, (1, 2))
    assert build_from_cfg("Plain", registry, {"size": 5}).size == 5


def test_torchs_classes_are_there_by_name():
    assert OPTIMIZERS.get("AdamW") is torch.optim.AdamW
    assert LR_SCHEDULERS.get("ReduceLROnPlateau") is torch.optim.lr_scheduler.ReduceLROnPlateau
    assert LOSSES.get("MSELoss") is torch.nn.MSELoss
    assert build_loss({"type": "CrossEntropyLoss", "label_smoothing": 0.1}).label_smoothing == 0.1
    assert build_model({"type": "torch.nn.Linear", "in_features": 2, "out_features": 3}).weight.shape == (3, 2)
    assert len(build_dataset({"type": "jobs.Points", "size": 7})) == 7
    assert type(build_metric("accuracy")).__name__ == "Accuracy"


def test_another_package_adds_a_hook_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plug.py").write_text("from engine import Hook\nclass PluggedHook(Hook): pass\n")
    (info := tmp_path / "plug-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[engine.hooks]\nPlugged = plug:PluggedHook\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(HOOKS, "_entries", dict(HOOKS._entries))
    assert "Plugged" in list(HOOKS)
    assert build_hook({"type": "Plugged", "priority": "low"}).priority == 70


def test_build_trainer_goes_through_the_registry(tmp_path, monkeypatch):
    monkeypatch.setattr(TRAINERS, "_entries", dict(TRAINERS._entries))

    @TRAINERS.register_module()
    class Mine(EpochBasedTrainer):
        pass

    assert type(build_trainer("trainer", default_args={"cfg": config(tmp_path)})) is EpochBasedTrainer
    assert type(build_trainer(default_args={"cfg": {**config(tmp_path), "trainer": "Mine"}})) is Mine


def test_an_error_in_the_users_constructor_or_import_stays_their_error(tmp_path, monkeypatch):
    def broken():
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine") as caught:
        build_model({"type": broken})
    assert not isinstance(caught.value, ConfigError)
    (tmp_path / "needs_more.py").write_text("import not_installed_anywhere\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        build_model("needs_more.Net")
