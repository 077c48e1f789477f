"""Going on from another trainer's file with other batches or other groups."""

import copy
import json
from pathlib import Path

import pytest
import torch
from foreign_jobs import Pair, Rows, Watch, hugging_face_run, moments_of, our_trainer
from jobs import assert_same
from test_foreign import SAMPLE, Start, by_hand, lightning_file, trainer_for, written

from engine import CheckpointError, CheckpointManager


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """The Trainer's checkpoints of 4 epochs of 16 samples at batch 2, by their updates."""
    folder = tmp_path_factory.mktemp("theirs")
    hugging_face_run(Pair(), Rows(16), folder, batch=2, window=1, epochs=4)
    return lambda updates: folder / f"checkpoint-{updates}"


@pytest.mark.parametrize("batch", [1, 2, 3, 4])
@pytest.mark.parametrize(("updates", "done"), [(16, 32), (19, 38), (3, 6)])
def test_the_trainers_folder_leaves_the_same_samples_at_any_batch_size(theirs, batch, updates, done):
    our_trainer(model := Pair(), Rows(16), batch=batch, epochs=4).train(theirs(updates))
    assert model.seen == ([*range(16)] * 4)[done:]


def test_also_without_its_pickled_arguments(theirs):
    folder = Path("copy")
    folder.mkdir()
    for file in theirs(19).iterdir():
        if file.name != "training_args.bin":
            (folder / file.name).write_bytes(file.read_bytes())
    our_trainer(model := Pair(), Rows(16), batch=4, epochs=4).train(folder)
    assert model.seen == ([*range(16)] * 4)[38:]


def test_each_of_its_ranks_has_had_samples_of_its_own(theirs):
    folder = Path("copy")
    folder.mkdir()
    for file in theirs(3).iterdir():
        (folder / file.name.replace("rng_state", "rng_state_0")).write_bytes(file.read_bytes())
    (folder / "rng_state_1.pth").touch()
    state = json.loads((folder / "trainer_state.json").read_text())
    (folder / "trainer_state.json").write_text(json.dumps(state | {"epoch": 0.75}))
    our_trainer(model := Pair(), Rows(16), batch=2, epochs=1).train(folder)
    assert model.seen == [12, 13, 14, 15]


def test_on_a_stream_its_epoch_is_a_share_of_the_steps(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Rows(40).__getitem__, range(40))

    hugging_face_run(Pair(), Stream(), tmp_path / "theirs", batch=2, window=3, epochs=1, max_steps=4)
    for updates in (3, 4):
        trainer = our_trainer(model := Pair(), Stream(), batch=4, epochs=1, work_dir=f"run{updates}")
        trainer.train(tmp_path / f"theirs/checkpoint-{updates}")
        assert model.seen == [*range(6 * updates, 40)]


def batches_left(path, batch, **train):
    """Of the samples' job: 3 epochs of 96 samples, which the files have trained at batch 8."""
    trainer_for(start := Start(), dataloader={"batch_size_per_gpu": batch, "shuffle": False}, **train).train(path)
    return len(start.positions)


@pytest.mark.parametrize("name", ["lightning", "mmengine", "modelscope", "ignite", "packnet", "pytorchocr"])
@pytest.mark.parametrize("batch", [12, 32])
def test_a_file_from_an_epochs_end_leaves_the_other_epochs(name, batch):
    assert batches_left(SAMPLE[name], batch) == 2 * 96 // batch


def test_one_from_inside_an_epoch_leaves_the_rest_of_its_samples():
    assert batches_left(lightning_file(1, 16, 4), 16) == (64 + 96) // 16


@pytest.mark.parametrize(
    ("file", "batch", "window", "finding"),
    [
        (lambda: lightning_file(0, 8, 8), 16, 1, "at batch 8 of an epoch, and this run's epochs have 6"),
        (lambda: lightning_file(0, 8, 8), 4, 2, "has made 8 updates in 8 batches, and here an update has 2"),
        (lambda: lightning_file(1, 5, 2), 8, 1, "each of which had 25 to 47 samples"),
        (lambda: written(by_hand(SAMPLE["virtex"]) | {"epoch": 0}), 32, 1, "in this run are 4 epochs and 0 batches"),
        (lambda: SAMPLE["virtex"], 32, 1, "12 updates, which in this run are all of its 3 epochs"),
    ],
)
def test_a_file_that_shows_other_batches_and_not_their_size_is_refused(file, batch, window, finding):
    with pytest.raises(CheckpointError, match=f"{finding}.*Go on with the batch size"):
        batches_left(file(), batch, optimizer={"type": "AdamW", "options": {"cumulative_iters": window}})


# Groups


def halves(model, rates=(0.01, 0.001)):
    return [
        {"params": [*part.parameters()], "lr": lr}
        for part, lr in zip((model.encoder, model.decoder), rates, strict=True)
    ]


def by_decay(model):
    wide, thin = ([each for each in model.parameters() if (each.ndim > 1) == kind] for kind in (True, False))
    return [{"params": wide}, {"params": thin, "weight_decay": 0}]


def loop(groups, updates):
    """A hand-written loop at batch 4. It writes `theirs.pt` after 3 updates."""
    torch.manual_seed(0)
    model = Pair()
    optimizer = torch.optim.AdamW(groups(model), lr=0.01)
    for update in range(updates):
        optimizer.zero_grad()
        model(torch.arange(4 * update, 4 * update + 4))["loss"].backward()
        optimizer.step()
        if update == 2:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter": 3}, "theirs.pt")
    return model, optimizer


@pytest.mark.parametrize(
    ("groups", "rules"),
    [
        (halves, [{"match": "decoder.*", "lr_scale": 0.1}]),
        (halves, [{"match": "encoder.*", "lr_scale": 10}]),
        (by_decay, [{"max_ndim": 1, "weight_decay": 0}]),
    ],
)
@pytest.mark.parametrize("is_reordered", [False, True])
def test_the_next_update_is_the_loops_whatever_the_order_of_groups_and_layers(groups, rules, is_reordered):
    expected, _ = loop(groups, 4)
    model = Pair(is_reordered=is_reordered)
    our_trainer(model, Rows(16), batch=4, epochs=1, param_groups=rules).train("theirs.pt")
    torch.testing.assert_close(dict(model.state_dict()), dict(expected.state_dict()), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "rules", [[], [{"match": "decoder.*", "lr_scale": 1}], [{"match": "decoder.*", "lr_scale": 2}]]
)
def test_groups_that_nothing_tells_apart_are_refused_until_the_optimizer_is_passed(rules):
    alike = lambda model: halves(model, (0.01, 0.01))  # noqa: E731
    saved = copy.deepcopy(moments_of(*loop(alike, 3)))
    with pytest.raises(CheckpointError, match=r"could land on the wrong ones.*optimizers="):
        our_trainer(Pair(), Rows(16), batch=4, epochs=1, param_groups=rules).train("theirs.pt")
    optimizer = torch.optim.AdamW(alike(model := Pair()))
    our_trainer(model, Rows(16), watch := Watch(), batch=4, epochs=1, passed=optimizer).train("theirs.pt")
    assert_same(watch.moments, saved)


def test_a_manager_notices_swapped_groups_by_their_rates():
    saved = moments_of(*loop(halves, 3))
    optimizer = torch.optim.AdamW(halves(model := Pair())[::-1])
    CheckpointManager("loop", model=model, optimizer=optimizer).load("theirs.pt")
    assert_same(moments_of(model, optimizer), saved)
    assert [group["lr"] for group in optimizer.param_groups] == [0.001, 0.01]


def test_optimizers_that_cannot_be_paired_are_refused():
    model = Pair()
    parts = {name: torch.optim.AdamW(part.parameters()).state_dict() for name, part in model.named_children()}
    torch.save({"model": model.state_dict(), "iter": 1, **parts}, "theirs.pt")
    with pytest.raises(CheckpointError, match="has the optimizers encoder, decoder, and this run has default"):
        our_trainer(Pair(), Rows(16), batch=4, epochs=1).train("theirs.pt")
