import pytest
import torch
from jobs import Net, Points, Probe, assert_same, flip_byte, make, noise, saved
from processes import python
from torch import nn

from engine import CheckpointError, CheckpointManager, ConfigError, set_seed


class Loop:
    def __init__(self, folder, **settings):
        set_seed(0)
        self.model, self.critic, self.points = Net(), nn.Linear(4, 4), Points()
        self.optimizer = torch.optim.Adam([*self.model.parameters(), *self.critic.parameters()])
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3)
        self.objects = {
            "model": self.model,
            "interval": self.critic,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
        }
        self.manager = CheckpointManager(folder, objects=self.objects, **settings)

    def run(self, start, end, scores=None):
        for iteration in range(start + 1, end + 1):
            self.optimizer.zero_grad()
            self.model(self.critic(self.points.x + noise()), self.points.y)["loss"].backward()
            self.optimizer.step()
            self.scheduler.step()
            self.manager.step(iteration, metric=(scores or {}).get(iteration))
        return self

    def state(self):
        return {name: value.state_dict() for name, value in self.objects.items()}


def test_a_loop_resumes_exactly_and_keeps_the_recent_and_the_best(tmp_path):
    settings, scores = {"keep_recent": 2, "interval": 2}, {1: 0.1, 3: torch.tensor(0.75), 7: 0.2}
    unbroken = Loop(tmp_path / "a", **settings).run(0, 10, scores)
    Loop(tmp_path / "b", **settings).run(0, 7, scores)
    resumed = Loop(tmp_path / "b", **settings)
    with resumed.manager as manager:
        assert manager.resume() == 6
        resumed.run(6, 10, scores)
    assert_same(resumed.state(), unbroken.state())
    assert saved(tmp_path / "b") == ["best_iter3_metric0.75", "checkpoint_10", "checkpoint_8"]
    Net().load_state_dict(torch.load(tmp_path / "b/checkpoint_10.pth"))
    assert manager.load(tmp_path / "b/best") == 3
    manager.save("chosen")
    manager.close()
    assert saved(tmp_path / "b") == ["best_iter3_metric0.75", "checkpoint_10", "checkpoint_8", "chosen"]


def test_nothing_is_overwritten(tmp_path):
    Loop(tmp_path).run(0, 3).manager.close()
    with pytest.raises(CheckpointError, match=r"resume\(\).*fresh=True"):
        Loop(tmp_path).run(0, 1)
    back = Loop(tmp_path)
    back.run(back.manager.load(tmp_path / "checkpoint_1"), 2).manager.close()
    assert (saved(tmp_path), saved(tmp_path / "superseded/1")) == (
        ["checkpoint_1", "checkpoint_2"],
        ["checkpoint_2", "checkpoint_3"],
    )
    anew = Loop(tmp_path, fresh=True)
    anew.run(anew.manager.resume(), 1).manager.close()
    assert (saved(tmp_path), len(saved(tmp_path / "superseded/2"))) == (["checkpoint_1"], 2)


def test_resume_falls_back_from_damage(tmp_path):
    Loop(tmp_path).run(0, 3).manager.close()
    flip_byte(tmp_path / "checkpoint_3.pth")
    assert Loop(tmp_path).manager.resume() == 2


def test_load_reports_what_only_one_side_has(tmp_path, caplog):
    Loop(tmp_path / "a").run(0, 1).manager.wait()
    manager = CheckpointManager(tmp_path / "b", model=Net(), scaler=torch.amp.GradScaler("cpu"))
    assert manager.load(tmp_path / "a") == 1
    assert "Only the checkpoint has: optimizer, scheduler, interval." in caplog.text
    assert "Only the manager has, and leaves as they are: scaler." in caplog.text
    torch.save(Net().state_dict(), "bare.pth")
    assert manager.load("bare.pth") == 0
    assert not (tmp_path / "b").exists()


def test_wrappers_are_removed_but_a_child_named_module_stays(tmp_path):
    def build():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "other": nn.Linear(2, 2)})

    model = build()
    model["other"] = torch.compile(model["other"], backend="eager")
    with CheckpointManager(tmp_path, model=nn.DataParallel(model)) as manager:
        manager.step(1)
    build().load_state_dict(torch.load(tmp_path / "checkpoint_1.pth"), strict=True)


def test_the_trainer_and_the_manager_read_each_others_checkpoints(tmp_path):
    trainer = make(tmp_path / "a", max_iters=13)
    trainer.train()
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    with CheckpointManager(tmp_path / "b", model=model, adam=optimizer) as manager:
        manager.step(manager.load(tmp_path / "a") + 1)
    assert_same(optimizer.state_dict(), trainer.optimizer.state_dict())
    other = make(tmp_path / "c", probe := Probe())
    other.train(tmp_path / "b")
    assert probe.iterations == list(range(14, 30))


def test_a_save_in_flight_commits_when_the_process_ends(tmp_path):
    script = "import engine, torch; m = engine.CheckpointManager('run', model=torch.nn.Linear(2000, 2000)); m.step(1)"
    assert python("-c", script).returncode == 0
    assert saved("run") == ["checkpoint_1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep_recnt": 3}, "keep_recnt=3.*needs state_dict"),
        ({"keep_recent": 0}, "-1"),
        ({"interval": 0}, "whole number"),
        ({"rule": "auto"}, "min or max"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        CheckpointManager(tmp_path, model=Net(), **arguments)
