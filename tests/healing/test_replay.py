"""`engine replay`."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from faults import HEAL, Spoil, calm, heal, spoil
from jobs import Net, Points, Probe, assert_same, cli, config, flip_byte, make, rows, write_config
from processes import engine
from torch import nn

from engine import ConfigError, EngineError, Hook
from engine.diagnosis.replay.non_finite import Tracer

EACH = {"train.logging.interval": 1}


def replayed(iteration, *more, folder="run"):
    return json.loads(
        cli("replay", f"{folder}/config.yaml", "--iter", iteration, "--work-dir", folder, "--json", *more)
    )


def contents(folder):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def test_the_step_is_that_of_plain_torch_on_the_batch_and_the_weights_that_it_writes():
    options = {**EACH, "model.dropout": 0.0, "dataset.train.augment": False}
    calm("run", [], options | {"train.optimizer.options.grad_clip": {"max_norm": 0.01}})
    found, kept = replayed(14, "--out", "step.pt"), torch.load("step.pt")
    assert (found["iter"], found["start"], found["verified"], found["first_non_finite"]) == (14, 10, True, None)
    assert_same(kept["batch"], [Points().x[found["samples"]], Points().y[found["samples"]]])
    (model := Net(dropout=0.0)).load_state_dict(kept["model"])
    (loss := model(*kept["batch"])["loss"]).backward()
    assert found["loss"] == pytest.approx(loss.item())
    assert [row["loss"] for row in rows("run") if row["iter"] == 14] == [found["loss"]]
    assert found["grad_norms"] == pytest.approx(
        {key: each.grad.norm().item() for key, each in model.named_parameters()}, abs=1e-6
    )
    text = cli("replay", "run/config.yaml", "--iter", 14)
    assert "Iteration 14, replayed from iteration 10. It has logged the same 4 row(s) as the run" in text
    assert f"samples {', '.join(map(str, found['samples']))}" in text


@pytest.mark.long_but_first
@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_one_process_replays_a_step_of_three_ranks_and_leaves_the_folder_alone(ranks, tmp_path, way):
    options = {**EACH, "train.dataloader": {"batch_size_per_gpu": 2, "global_batch_size": 8}, "train.parallel": way}
    ranks(3, calm, "run", [], options)
    before, beside = contents("run"), set(tmp_path.iterdir())
    found = replayed(8)
    assert (contents("run"), set(tmp_path.iterdir())) == (before, beside)
    assert (found["start"], found["verified"], found["rows"]) == (5, True, 3)
    assert [len(each["samples"]) for each in found["micro_batches"]] == [2] * 4
    assert found["loss"] == pytest.approx(sum(each["loss"] for each in found["micro_batches"]) / 4)


def test_a_run_from_its_seed_is_replayed_from_the_start_also_past_a_damaged_checkpoint():
    calm("run", [[3, 4]], {"train.checkpoint.period.max_checkpoint_num": 2})
    assert [replayed(at)[key] for at in (1, 15) for key in ("start", "verified")] == [0, None, 0, True]
    flip_byte("run/epoch_2.pth")
    assert (replayed(30)["start"], replayed(30)["verified"]) == (0, True)


def test_an_iteration_that_a_range_has_widened_to_is_trained_without_a_false_alarm():
    calm("run", [[13, 13]], {**EACH, "train.optimizer.options.cumulative_iters": 3})
    assert [replayed(at)["verified"] for at in (11, 14)] == [None, True]


class Root(nn.Module):
    """Its output is finite at 0, and its gradient is not."""

    def forward(self, x):
        return ((x**2 + 1) * (1 - self.shift)).sqrt()

    shift = 0


class Singular(Net):
    def __init__(self):
        super().__init__(norm=False)
        self.body.append(Root())


class Zero(Hook):
    def before_train_iter(self, trainer):
        trainer.model.body[-1].shift = int(trainer.iter + 1 == 13)


def test_the_command_of_a_divergence_names_the_module():
    with pytest.raises(EngineError, match="diverged") as caught:
        make("my run", hooks=[spoil(17)]).train()
    command = shlex.split(str(caught.value).partition("To see that step: ")[2])
    assert "The first computed value that is not finite is the output of the module 'body.0' (Linear)." in cli(
        *command[1:]
    )


def test_weights_that_an_earlier_step_has_spoiled_are_blamed_on_that_step():
    with pytest.raises(EngineError, match="nan at iteration 14"):
        make("run", hooks=[f"{__name__}.Zero"], options={"model.type": f"{__name__}.Singular"}).train()
    found = replayed(14)
    assert (found["first_non_finite"], found["spoiled_at"]) == (None, 13)
    assert "Replay that one: --iter 13" in cli("replay", "run/config.yaml", "--iter", 14)
    assert "the gradient of the module 'body.3' (Root), in SqrtBackward0." in (
        text := cli("replay", "run/config.yaml", "--iter", 13)
    )
    assert "The batch" not in text


class OneBadPoint(Points):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x / (index != 22), y


@pytest.mark.parametrize("loader", [{}, {"global_batch_size": 12}])
def test_the_row_with_the_first_value_that_is_not_finite_is_named(loader):
    options = {"dataset.train.type": f"{__name__}.OneBadPoint", "model.norm": False}
    trainer = make("run", options=options, dataloader={"batch_size_per_gpu": 4, "shuffle": False, **loader})
    with pytest.raises(EngineError, match="diverged"):
        trainer.train()
    found = replayed(2 if loader else 6)
    samples = found["micro_batches"][found["non_finite_micro_batch"] - 1]["samples"]
    assert [samples[row] for row in found["non_finite_rows"]] == [22]
    assert (found["non_finite_inputs"], found["non_finite_samples"]) == ({"batch[0]": "inf"}, [22])


def test_a_label_that_is_not_finite_is_named_although_the_loss_has_no_rows():
    Path("labels.py").write_text(
        "import torch\ndef data():\n"
        "    return [{'input': torch.ones(2), 'labels': torch.ones(1) / (index != 6)} for index in range(8)]"
    )
    train = {"max_epochs": 1, "optimizer": {"type": "SGD"}, "dataloader": {"batch_size_per_gpu": 4}, "work_dir": "run"}
    model = {"type": "torch.nn.Linear", "in_features": 2, "out_features": 1}
    job = {"model": model, "loss": "MSELoss", "dataset": {"train": {"type": "labels.data"}}, "train": train}
    Path("job.json").write_text(json.dumps(job))
    command = shlex.split(engine("train", "job.json").stderr.rpartition("To see that step: ")[2].partition("\n")[0])
    text = engine(*command[1:]).stdout
    assert "not finite: batch['labels'] has inf.\nThe dataset has such a value in sample 6." in text


def diverge_on_the_last_rank(options):
    with pytest.raises(EngineError, match="diverged") as caught:
        make("run", hooks=[spoil(3, rank=1)], options=options).train()
    return str(caught.value)


@pytest.mark.parametrize("options", [{}, {"train.logging": False}])
def test_all_ranks_name_the_first_iteration_and_a_command_with_their_number(ranks, options):
    for message in ranks(2, diverge_on_the_last_rank, options):
        assert "was nan at iteration 3." in message
        assert f"engine launch --nproc 2 -m engine replay {Path.cwd()}/run/config.yaml --iter 3" in message


def test_a_row_that_is_only_masked_is_not():
    with (tracer := Tracer({"layer": (layer := nn.Identity())})).tracing():
        layer(torch.tensor([-torch.inf, 0, torch.nan]))
    assert tracer.culprit.rows == (2,)


def test_and_so_does_a_gradient_that_arises_in_the_backward_pass():
    heal("run", [f"{__name__}.Zero"], {**EACH, "model.type": f"{__name__}.Singular"})
    found = replayed(13)
    assert (found["first_non_finite"], found["non_finite_in"], found["verified"]) == ("body.3", "gradient", True)
    assert (found["grad_norms"]["body.0.weight"], found["grad_norms"]["head.bias"] > 0, found["loss"] > 0) == (
        None,
        True,
        True,
    )


class Note(Hook):
    def after_micro_batch(self, trainer):
        with open("losses.jsonl", "a") as file:
            print(json.dumps([trainer.iter + 1, trainer.train_outputs["loss"].item()]), file=file)
        trainer.log_buffer.update({"top": trainer.train_outputs["logits"].max()})


@pytest.mark.parametrize(("window", "spoilt"), [(1, range(21, 24)), (3, range(21, 30))])
def test_a_spike_that_was_skipped_is_replayed_as_it_came(window, spoilt):
    options = {**EACH, "train.optimizer.options.cumulative_iters": window, "train.max_epochs": 4}
    heal("run", [spoil(*spoilt, factor=1e5), f"{__name__}.Note"], options)
    seen = dict(map(json.loads, Path("losses.jsonl").read_text().splitlines()))
    for at in (18, 21, 22, 23, 35):
        found = replayed(at)
        assert (found["loss"], found["verified"] is not False) == (seen[at], True), at


def test_a_hook_that_is_added_logs_more_and_the_rows_are_still_met():
    calm("run", [], EACH)
    assert replayed(13, "--set", f"train.hooks=[{__name__}.Note]")["verified"]
    assert [json.loads(line)[0] for line in Path("losses.jsonl").read_text().splitlines()] == [11, 12, 13]


def test_a_replay_that_is_not_the_run_says_where_it_first_differs():
    calm("run", [], EACH)
    with pytest.raises(EngineError, match=r"not the run. At iteration 11, loss was 0.\d+ in the run and is"):
        replayed(14, "--set", "model.dropout=0.5")


def test_without_a_row_on_the_way_the_next_one_is_the_check():
    calm("run", [])
    assert (replayed(12)["verified"], replayed(12)["next_row"]) == (None, 20)
    with pytest.raises(EngineError, match=r"not the run. At iteration 20, loss was"):
        replayed(12, "--set", "model.dropout=0.5")


def test_a_spike_that_does_not_come_again_is_said_to(caplog):
    make("run", Spoil([13], factor=1e5), hooks=[HEAL]).train()
    assert "To see that step: engine replay JOB --iter 13" in caplog.text
    assert "which has not come again" in cli("replay", "run/config.yaml", "--iter", 13)
    heal("other", [spoil(13, factor=1e5)])
    assert "and it has come again" in cli("replay", "other/config.yaml", "--iter", 13)


def test_each_iteration_of_a_dropped_window_shows_where_the_spike_is():
    heal("run", [spoil(15)], {"train.optimizer.options.cumulative_iters": 3})
    for at in (14, 16):
        assert [(each["iter"], each["loss"] is None) for each in replayed(at)["window"]] == [
            (14, False),
            (15, True),
            (16, False),
        ]


def test_what_a_hook_logs_in_the_step_is_shown_and_the_replays_own_changes_are_not(caplog):
    heal("run", [])
    caplog.clear()
    assert list(replayed(13)["logged"]) == ["loss"]
    assert "Changed since" not in caplog.text
    assert replayed(13, "--set", f"train.hooks=[{__name__}.Note]")["logged"]["top"] > 0


def test_a_runs_own_config_means_the_folder_that_it_lies_in():
    calm("run", [], EACH)
    Path("run").rename("moved")
    assert json.loads(cli("replay", "moved/config.yaml", "--iter", 12, "--json"))["verified"]


def test_what_cant_be_replayed_is_refused_with_what_can():
    calm("run", [])
    make("stopped", Probe(12, "stop"), max_epochs=100, logging={"interval": 2}).train()
    make("branch").train("run/epoch_1")
    make("orphan").train("stopped/epoch_1")
    for file in Path("stopped").glob("epoch_1*"):
        file.unlink()
    for folder, at, message in [
        ("run", 0, "counts from 1"),
        ("run", 31, "Choose --iter from 1 to 30"),
        ("stopped", 900, "Choose --iter from 1 to 14"),
        ("branch", 5, "before the checkpoint that the run began from. Choose --iter 11 or later"),
        ("orphan", 15, "needs the checkpoint that the run began from.*allows --iter 21 or later"),
    ]:
        with pytest.raises(ConfigError, match=message):
            replayed(at, folder=folder)
    with pytest.raises(ConfigError, match="nowhere holds no run"):
        cli("replay", write_config("job.json", config("nowhere")), "--iter", 1)


@pytest.mark.parametrize(("load_all_state", "at"), [(False, 1), (0, 1), (True, 31)])
def test_a_run_that_diverges_before_its_first_save_is_replayed_from_where_it_began(load_all_state, at):
    calm("base", [], EACH)
    with pytest.raises(EngineError, match="diverged"):
        make("run", hooks=[spoil(at + 6)], max_epochs=5).train("base/latest", load_all_state=load_all_state)
    replayed(at, "--out", "step.pt")
    assert_same(torch.load("step.pt")["model"], dict(torch.load("base/epoch_3.pth")))
    assert replayed(at + 6)["spike_returned"]


def test_a_divergence_that_does_not_come_again_is_said_to():
    with pytest.raises(EngineError, match="diverged"):
        make("run", Spoil([3])).train()
    assert "(a loss is not finite), which has not come again" in cli("replay", "run/config.yaml", "--iter", 3)


def test_pdb_stops_before_the_step():
    calm("run", [])
    typed = "p 'at', trainer.iter, len(batch[0]), type(model).__name__\ncontinue\n"
    done = engine("replay", "run/config.yaml", "--iter", 12, "--pdb", input=typed)
    assert done.returncode == 0
    assert "('at', 11, 4, 'Net')" in done.stdout
    assert "Iteration 12, replayed" in done.stdout


SPANS_THE_RUN = {"lr_scheduler": {"type": "WarmupStableDecay"}, "logging": {"interval": 2}}


def extend(limit, first=(), **train):
    """Train `job.json`, and then resume it with `limit` set."""
    write_config("job.json", config("run", **SPANS_THE_RUN, **train))
    make("run", *first, **SPANS_THE_RUN, **train).train()
    cli("train", "job.json", "--resume", "--set", limit)


def verified(iterations, file="job.json"):
    return [json.loads(cli("replay", file, "--iter", at, "--json"))["verified"] for at in iterations]


@pytest.mark.parametrize("file", ["job.json", "run/config.yaml"])
def test_a_run_that_was_extended_is_replayed_under_the_limits_of_each_time(file, caplog):
    extend("train.max_epochs=4", max_epochs=2)
    caplog.clear()
    assert verified([14, 20, 22, 40], file) == [True] * 4
    assert "Changed since" not in caplog.text
    with pytest.raises(ConfigError, match="Choose --iter from 1 to 40"):
        verified([41], file)


@pytest.mark.parametrize("stopped_at", [None, 13])
def test_also_on_a_way_that_leads_through_the_extension(stopped_at):
    keep_one = {"period": {"max_checkpoint_num": 1}, "best": {"restore_best": True, "save_trainer_state": False}}
    extend("train.max_iters=35", [Probe(stopped_at, "stop")], max_epochs=None, max_iters=15, checkpoint=keep_one)
    assert verified([8, 15, 16, 33]) == [True] * 4
    assert replayed(33)["start"] == 0


def test_and_if_it_has_failed_before_it_could_save_under_the_new_limit():
    with pytest.raises(EngineError, match="diverged"):
        extend("train.max_epochs=4", max_epochs=2, hooks=[spoil(25)])
    assert verified([14, 24]) == [True] * 2


def test_and_if_its_checkpoints_do_not_list_their_limits(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("engine.checkpoint.history.run_history.followed_by", lambda earlier, later: ())
        extend("train.max_epochs=4", max_epochs=2)
    assert verified([14, 22, 40]) == [True] * 3


@pytest.mark.parametrize(
    "rest",
    [b"model: [", b"- ab", b"train:", b"\xff"]
    + [b"# The run began from: %b\ntrain: {}" % origin for origin in (b"{", b"3", b'{"names": ["a"]}')],
)
def test_a_damaged_stored_config_is_refused_by_each_command_that_reads_it(rest):
    calm("run", [], EACH)
    stored = Path("run/config.yaml")
    Path("own.yaml").write_bytes(stored.read_bytes())
    stored.write_bytes(stored.read_bytes().partition(b"\n")[0] + b"\n" + rest)
    for command in (["replay", "own.yaml", "--iter", 3, "--work-dir", "run"], ["compare", "run", "run"]):
        with pytest.raises(EngineError, match=r"config\.yaml is damaged"):
            cli(*command)
