"""Going back to a checkpoint in the middle of a run. test_resume_property.py draws many more jobs."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from jobs import (
    Crash,
    GoBack,
    Net,
    Points,
    Probe,
    SeekingStream,
    Stream,
    assert_same,
    config,
    contents,
    flip_byte,
    make,
    manifest,
    rows,
    saved,
    state_of,
    write_config,
)
from processes import engine
from torch.utils.data import DataLoader, IterableDataset, Sampler

from engine import CheckpointError, CheckpointManager, ConfigError, EngineError, Hook
from engine.hooks import LoadCheckpointHook

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def gone_back(build, at, target, lands_at, *hooks):
    """Checks that a run that goes back ends as one that never went wrong, and returns its trainer."""
    (unbroken := build("a")).train()
    (trainer := build("b", GoBack(at, target), probe := Probe(), *hooks)).train()
    assert probe.iterations == [*range(at), *range(lands_at, unbroken.iter)]
    assert_same(state_of(trainer), state_of(unbroken))
    assert_same(contents("b"), contents("a"))
    return trainer


class On(Hook):
    """Calls each of `actions`, by stage and iteration, once."""

    _should_save = False

    def __init__(self, actions):
        self.actions = dict(actions)

    def act(self, trainer, stage):
        self.actions.pop((stage, trainer.iter), lambda trainer: None)(trainer)

    def before_run(self, trainer):
        self.act(trainer, "before_run")

    def after_train_iter(self, trainer):
        self.act(trainer, "after_train_iter")

    def after_run(self, trainer):
        self.act(trainer, "after_run")


@pytest.mark.long
def test_it_ends_as_a_resume_in_a_new_process_does(tmp_path):
    settings = {"checkpoint": {"period": {"by_epoch": False, "interval": 4}, "best": True}, "hooks": ["EMAHook"]}
    with pytest.raises(Crash):
        make("a", Probe(25), **settings).train()
    done = engine("train", write_config("job.json", config("a", **settings)), "--checkpoint", "a/iter_12")
    assert done.returncode == 0, done.stderr
    make("b", GoBack(25, "b/iter_12"), **settings).train()
    assert_same(contents("b"), contents("a"))
    assert saved("b/superseded/1") == saved("a/superseded/1") != []
    assert rows("b/superseded/1") == rows("a/superseded/1")
    log = Path("b/train.log").read_text()
    assert [log.count(line) for line in ("iter 20/30  lr", "Going back to b/iter_12 after iteration 25.")] == [2, 1]


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    ("target", "lands_at"),
    [("latest", 20), ("b", 20), ("b/latest.pth", 20), ("epoch_1", 10), (Path("b/epoch_1.pth"), 10), ("best", 10)],
)
def test_a_checkpoint_is_named_as_everywhere_or_by_its_bare_name(target, lands_at):
    checkpoint = {"best": {"rule": "max", "save_dir": "ranked"}}
    gone_back(lambda *arguments: make(*arguments, checkpoint=checkpoint), 25, target, lands_at)


def test_it_waits_for_the_save_in_flight_and_then_for_the_window():
    options = {"train.optimizer.options.cumulative_iters": 5, "train.checkpoint.async_save": "overlap"}
    (unbroken := make("a", options=options)).train()
    asks = On({("after_train_iter", 10): lambda trainer: trainer.request_rollback("epoch_1")})
    (trainer := make("b", asks, probe := Probe(), options=options)).train()
    assert probe.iterations == [*range(15), *range(10, 30)]
    assert_same(state_of(trainer), state_of(unbroken))


def test_it_is_durable_at_once():
    (unbroken := make("a")).train()

    class DieOnLanding(Probe):
        def before_train_iter(self, trainer):
            if trainer.iter in self.iterations:
                raise Crash

    Path("b").mkdir()
    Path("b/incidents.jsonl").write_text('{"iter": 25}\n')
    with pytest.raises(Crash):
        make("b", GoBack(25, "epoch_1"), DieOnLanding()).train()
    assert (saved("b"), saved("b/superseded/1"), rows("b")) == (["epoch_1"], ["epoch_2"], rows("a")[:2])
    assert Path("b/incidents.jsonl").read_text() == '{"iter": 25}\n'
    (resumed := make("b", probe := Probe())).train(resume=True)
    assert probe.started_at == 10
    assert_same(state_of(resumed), state_of(unbroken))


def test_the_saves_that_are_due_do_not_prune_its_checkpoint():
    checkpoint = {"period": {"max_checkpoint_num": 1}}
    gone_back(lambda *arguments: make(*arguments, checkpoint=checkpoint), 20, "latest", 10)


def test_the_last_iteration_can_go_back():
    gone_back(make, 30, "epoch_2", 20)


def test_a_checkpoint_that_is_due_at_the_same_boundary_is_saved_first():
    asks = On({("after_train_iter", 19): lambda trainer: trainer.request_rollback("epoch_2")})
    make("b", asks, probe := Probe()).train()
    assert (probe.iterations, "Going back to b/epoch_2" in Path("b/train.log").read_text()) == (list(range(30)), True)


def test_a_named_save_keeps_the_state_that_is_abandoned():
    spoiled = {}

    def keep(trainer):
        trainer.request_checkpoint("spike")
        spoiled.update(copy.deepcopy(trainer.model.state_dict()))

    gone_back(make, 25, "latest", 20, On({("after_train_iter", 24): keep}))
    assert_same(torch.load("b/superseded/1/spike.pth"), spoiled)


@pytest.mark.parametrize("at", [15, 20])
def test_a_hook_can_answer_a_loss_that_is_not_finite(at, caplog):
    class Guard(Hook):
        has_struck = False

        def before_train_iter(self, trainer):
            if trainer.iter + 1 == at and not self.has_struck:
                self.has_struck, trainer.data_batch = True, [trainer.data_batch[0] / 0, trainer.data_batch[1]]

        def after_train_iter(self, trainer):
            if not trainer.train_outputs["loss"].isfinite():
                trainer.request_checkpoint("spike")
                trainer.request_rollback("latest")

    make("a").train()
    make("b", Guard(), probe := Probe()).train()
    assert probe.iterations == [*range(at), *range(10, 30)]
    assert "b/spike was not saved" in caplog.text
    assert_same(contents("b"), contents("a"))


def test_a_stop_and_a_signal_act_after_it():
    stop = On({("after_train_iter", 24): lambda trainer: trainer.request_stop("enough")})
    assert (trainer := make("a", GoBack(25, "epoch_1"), stop)).train().stop_reason == "enough"
    with pytest.raises(SystemExit):
        make("b", GoBack(25, "epoch_1"), Probe(25, "SIGTERM")).train()
    assert (trainer.iter, saved("a"), saved("b")) == (10, ["epoch_1"], ["epoch_1"])


def test_hooks_get_the_stages_of_a_resume_but_no_second_before_run():
    calls = []

    class Spy(LoadCheckpointHook):
        def before_run(self, trainer):
            calls.append("before_run")
            super().before_run(trainer)

        @classmethod
        def load_checkpoint(cls, filename, trainer, load_all_state=True, strict=None):
            calls.append(filename)
            return super().load_checkpoint(filename, trainer, load_all_state, strict)

        def before_train_epoch(self, trainer):
            calls.append((trainer.iter, trainer.replaying))

    make("b", Spy(), GoBack(25, "iter_13"), checkpoint={"period": {"by_epoch": False}}).train()
    assert calls == ["before_run", (0, False), (10, False), (20, False), "b/iter_13", (13, True), (20, False)]


def test_load_checkpoint_in_mid_run_is_a_request():
    class Load(GoBack):
        def ask(self, trainer):
            with pytest.raises(CheckpointError, match="There is no checkpoint b/epoch_9"):
                LoadCheckpointHook.load_checkpoint("b/epoch_9", trainer)
            assert LoadCheckpointHook.load_checkpoint(self.target, trainer)["iter"] == 10
            assert trainer.iter == 24

    make("a").train()
    make("b", Load(25, "b/epoch_1"), probe := Probe()).train()
    assert probe.iterations == [*range(25), *range(10, 30)]
    assert_same(contents("b"), contents("a"))


def test_a_request_in_before_run_is_served_before_the_first_batch():
    make("b", max_epochs=2).train()
    asks = On({("before_run", 20): lambda trainer: trainer.request_rollback("epoch_1")})
    make("b", asks, probe := Probe()).train(resume=True)
    assert probe.iterations == list(range(10, 30))


# What a new process would not have


def test_a_group_that_a_hook_has_added_since_is_dropped():
    class Unfreeze(Hook):
        def before_train_epoch(self, trainer):
            if trainer.epoch == 1:
                trainer.optimizer.add_param_group({"params": trainer.model.body.requires_grad_().parameters()})

    def build(folder, *hooks):
        torch.manual_seed(0)
        (model := Net()).body.requires_grad_(False)
        arguments = {"model": model, "optimizers": torch.optim.Adam(model.head.parameters())}
        return make(folder, Unfreeze(), *hooks, arguments=arguments, checkpoint={"period": {"by_epoch": False}})

    gone_back(build, 25, "iter_7", 7)


class CountsInItsGroups(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] = 0.1 / group["count"]
        super().step()


def test_a_count_that_the_optimizer_has_added_to_its_groups_since_is_dropped():
    def build(folder, *hooks):
        first = On({("before_run", 0): lambda trainer: trainer.request_checkpoint("start")})
        return make(folder, first, *hooks, optimizer={"type": CountsInItsGroups})

    gone_back(build, 15, "start", 0)


def test_a_save_at_the_end_that_the_abandoned_part_asked_for_is_not_made():
    gone_back(
        make,
        25,
        "epoch_1",
        10,
        On({("after_train_iter", 22): lambda trainer: trainer.request_checkpoint("late", at_end=True)}),
    )


@pytest.mark.parametrize("async_save", [True, False])
def test_the_last_after_save_is_still_part_of_the_run(async_save):
    class Late(Hook):
        has_asked = False

        def after_save(self, trainer, path):
            with pytest.raises(CheckpointError, match="would replace the weights that are being trained"):
                trainer.evaluate(path)
            if path.endswith("epoch_3.pth") and not self.has_asked:
                self.has_asked = True
                trainer.request_rollback("epoch_2")

    make("b", Late(), probe := Probe(), checkpoint={"async_save": async_save}).train()
    assert probe.iterations == [*range(30), *range(20, 30)]


def test_a_hook_that_the_checkpoint_lacks_starts_anew():
    class Count(Hook):
        count = 0

        def after_train_iter(self, trainer):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    make("b", max_epochs=1).train()
    make("b", counter := Count(), GoBack(25, "epoch_1")).train(resume=True)
    assert counter.count == 20


class Rotating(Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 40

    def __iter__(self):
        self.passes += 1
        return ((index + 7 * self.passes) % 40 for index in range(40))


class Drifting(Points):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return self.x[index] + self.count / 100, self.y[index]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class CountsItsPasses(Stream):
    def __init__(self):
        super().__init__()
        self.passes = 0

    def __iter__(self):
        for x, y in super().__iter__():
            yield x + self.passes, y
        self.passes += 1


class KeepsItsPlace(IterableDataset):
    def __init__(self):
        self.points, self.position = Points(), 0

    def __iter__(self):
        while self.position < 40:
            self.position += 1
            yield self.points[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


DATA = {
    "sampler": lambda: {"samplers": Rotating()},
    "dataset with state": lambda: {"train_dataset": Drifting()},
    "counting stream": lambda: {"train_dataset": CountsItsPasses()},
    "stream with state": lambda: {"train_dataset": KeepsItsPlace()},
    "seeking stream": lambda: {"train_dataset": SeekingStream()},
}


@pytest.mark.long
@pytest.mark.parametrize(("target", "lands_at"), [("start", 0), ("iter_3", 3), ("iter_10", 10)])
@pytest.mark.parametrize("kind", DATA)
def test_what_reading_has_done_to_the_data_is_undone(kind, target, lands_at):
    def build(folder, *hooks):
        first = On({("before_run", 0): lambda trainer: trainer.request_checkpoint("start")})
        return make(folder, first, *hooks, arguments=DATA[kind](), checkpoint={"period": {"by_epoch": False}})

    gone_back(build, 25, target, lands_at)


class Thaw(Hook):
    def before_train_epoch(self, trainer):
        trainer.model.body.requires_grad_(trainer.epoch >= 1)


def thawing(folder, *hooks, **train):
    torch.manual_seed(0)
    (model := Net(norm=False)).body.requires_grad_(False)
    checkpoint = {"period": {"trainable_only": True}}
    return make(folder, Thaw(), *hooks, arguments={"model": model}, checkpoint=checkpoint, **train)


def test_a_frozen_base_that_has_been_trained_since_is_loaded_again():
    torch.save(Net(norm=False).state_dict(), "base.pth")
    gone_back(lambda *arguments: thawing(*arguments, load_from="base.pth"), 25, "epoch_1", 10)
    with pytest.raises(CheckpointError, match=r"Can't go back to c/epoch_1: .*trainable_only.*train\.load_from"):
        thawing("c", GoBack(25, "epoch_1")).train()


# Checkpoints from elsewhere


def test_a_run_goes_back_to_the_checkpoint_that_it_was_started_from():
    settings = {"checkpoint": {"best": {"max_checkpoint_num": 2}}}
    make("source", max_epochs=1, **settings).train()
    source = contents("source")
    make("a", **settings).train("source/epoch_1")
    (trainer := make("b", GoBack(25, "source/epoch_1"), probe := Probe(), **settings)).train("source/epoch_1")
    assert probe.iterations == [*range(10, 25), *range(10, 30)]
    assert_same([contents("b"), contents("source")], [contents("a"), source])
    assert manifest("b/superseded/1/epoch_2")["run_id"] == manifest("b/epoch_2")["run_id"] == trainer.run_id


def test_a_kill_after_going_back_to_another_folder_resumes_from_there():
    make("other", options={"seed": 5}, max_epochs=1).train()
    with pytest.raises(SystemExit):
        make("b", GoBack(25, "other/epoch_1"), Probe(25, "SIGTERM")).train()
    assert (saved("b"), rows("b")) == (["recovery_10"], rows("other"))
    assert_same(torch.load("b/recovery_10.pth"), torch.load("other/epoch_1.pth"))


def test_it_goes_back_to_a_managers_checkpoint_as_a_start_from_there_would():
    optimizer = torch.optim.AdamW((model := Net()).parameters(), lr=0.01)
    with CheckpointManager("loop", model=model, optimizer=optimizer) as manager:
        manager.step(13)
    settings = {"hooks": ["EMAHook", "EarlyStopHook"], "lr_scheduler": {"type": "StepLR", "step_size": 1}}
    make("a", **settings).train("loop/checkpoint_13")
    make("b", GoBack(25, "loop/checkpoint_13"), **settings).train()
    assert_same(contents("b"), contents("a"))


def test_the_command_that_stepped_back_still_resumes_once_its_checkpoint_is_abandoned():
    make("a").train()
    shutil.copytree("a", "b", symlinks=True)
    with pytest.raises(SystemExit):
        make("b", GoBack(25, "epoch_1"), Probe(25, "SIGTERM")).train("b/epoch_2", resume=True)
    make("b", probe := Probe()).train("b/epoch_2", resume=True)
    assert probe.started_at == 10
    assert_same(contents("b"), contents("a"))


# Refusals


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("epoch_9", "There is no checkpoint b/epoch_9. b has "),
        ("nowhere/latest", "There is no checkpoint nowhere/latest"),
        ("", "name is empty"),
        ("epoch_1", r"b/epoch_1_trainer_state.pth is damaged \(checksum mismatch\)"),
        ("a/epoch_3", "Can't go back to a/epoch_3: it is ahead of the run, at iteration 30 and not 25"),
        ("best", "Can't go back to b/best_epoch.*: it has weights alone, and no trainer state"),
        ("./bare.pth", "Can't go back to bare.pth: it has weights alone"),
        ("bare.pth", "There is no checkpoint b/bare.pth"),
        ("./sgd.pth", "The checkpoint's optimizer is no AdamW"),
        ("narrow/epoch_1", "does not fit this model"),
    ],
)
def test_a_checkpoint_that_it_cannot_go_back_to_is_named_and_nothing_changes(target, message):
    settings = {"checkpoint": {"best": {"save_trainer_state": False}}}
    (unbroken := make("a", **settings)).train()
    make("narrow", options={"model.width": 3}, max_epochs=1).train()
    torch.save((model := Net()).state_dict(), "bare.pth")
    torch.save(
        {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters()).state_dict(), "step": 3},
        "sgd.pth",
    )

    def ask(trainer):
        trainer._engine_core.checkpointer.wait()
        flip_byte("b/epoch_1_trainer_state.pth")
        before.update({path: path.read_bytes() for path in Path("b").glob("*.*") if path.is_file()})
        del before[Path("b/train.log")]
        trainer.request_rollback(target)

    before = {}
    trainer = make("b", On({("after_train_iter", 24): ask}), probe := Probe(), **settings)
    with pytest.raises(CheckpointError, match=message):
        trainer.train()
    assert {path: path.read_bytes() for path in before} == before
    assert not Path("b/superseded").exists()
    trainer.train()
    assert probe.iterations == list(range(30))
    assert_same([state_of(trainer), rows("b")], [state_of(unbroken), rows("a")])


@pytest.mark.parametrize(("at", "target", "kept"), [(10, "latest", []), (20, "epoch1", ["epoch_1"])])
def test_the_saves_that_are_due_do_not_stand_in_for_a_missing_checkpoint(at, target, kept):
    with pytest.raises(CheckpointError, match=f"There is no checkpoint b/{target}"):
        make("b", GoBack(at, target), checkpoint={"period": {"max_checkpoint_num": 1}}).train()
    assert saved("b") == kept


def test_what_is_superseded_is_no_longer_the_runs():
    make("b", GoBack(25, "epoch_1"), max_iters=26).train()
    with pytest.raises(CheckpointError, match="b/superseded/1/epoch_2: it is left over"):
        make("b", GoBack(28, "b/superseded/1/epoch_2")).train(resume=True)


def test_what_a_step_back_has_abandoned_is_no_longer_the_runs():
    make("b").train()
    settings = {"checkpoint": {"period": {"interval": 9}}}
    with pytest.raises(CheckpointError, match="b/epoch_2: it is left over from another run, or from a part"):
        make("b", GoBack(25, "epoch_2"), **settings).train("b/epoch_1")
    make("b", GoBack(25, "b/latest"), probe := Probe(), **settings).train("b/epoch_1")
    assert probe.iterations == [*range(10, 25), *range(10, 30)]


@pytest.mark.parametrize("kind", [list, lambda loader: loader], ids=["list", "loader"])
def test_data_that_cannot_be_read_again_is_refused(kind):
    batches = iter(kind(DataLoader(Points(), 4)))
    checkpoint = {"period": {"by_epoch": False}}
    with pytest.raises(CheckpointError, match="the training data is an iterator"):
        make("b", GoBack(5, "iter_2"), arguments={"train_dataset": batches}, checkpoint=checkpoint).train()


def test_a_run_that_goes_round_in_circles_stops():
    class Again(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 12:
                trainer.request_rollback("epoch_1")

    with pytest.raises(EngineError, match="gone back to iteration 10 10 times without getting past iteration 13"):
        make("b", Again(), probe := Probe()).train()
    assert probe.iterations.count(12) == 11


def test_one_that_gets_further_each_time_does_not():
    asks = On({("after_train_iter", at): lambda trainer: trainer.request_rollback("epoch_1") for at in range(11, 26)})
    make("b", asks, probe := Probe()).train()
    assert probe.iterations.count(10) == 16


def test_it_is_for_a_run_that_trains():
    trainer = make("b", On({("after_run", 30): lambda trainer: trainer.request_rollback("latest")}))
    for call in (lambda: trainer.request_rollback("latest"), trainer.train):
        with pytest.raises(EngineError, match="only while the run trains"):
            call()
    with pytest.raises(ConfigError, match="takes a checkpoint's name or path, found 10"):
        trainer.request_rollback(10)
