"""Checkpoints whose tensors have other types than the live ones. `narrow_job.py` has written the stored ones."""

import pytest
import torch
from jobs import TESTS, GoBack, Probe, assert_same
from narrow_job import JOBS, trainer_for

from engine import Hook


class First(Hook):
    """Notes the trained weights, their moments and their averages, as training goes on with them."""

    found = None

    def before_train_iter(self, trainer):
        if self.found is None:
            state, averages = trainer.optimizer.state, trainer._engine_core.state.scored.averages
            self.found = {
                name: [each.detach().clone(), state[each]["exp_avg"].clone(), averages[name].clone()]
                for name, each in trainer.model.named_parameters()
                if state.get(each)
            }


def stored(prefix):
    """The same of a checkpoint."""
    averages, state = torch.load(f"{prefix}.pth"), torch.load(f"{prefix}_trainer_state.pth")
    moments = state["optimizers"]["default"]["state"]
    return {name: [state["raw_weights"][name], moments[name]["exp_avg"], averages[name]] for name in sorted(moments)}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_released_files_16_bits_go_on_in_32(job, precision, caplog):
    prefix = TESTS / "data/narrow" / job / "epoch_1"
    trainer_for(job, torch.bfloat16, first := First(), epochs=2, precision=precision).train(prefix)
    expected = stored(prefix)
    assert {each.dtype for tensors in expected.values() for each in tensors} == {torch.bfloat16}
    assert_same(dict(sorted(first.found.items())), {key: [each.float() for each in expected[key]] for key in expected})
    assert not [record for record in caplog.records if record.levelname != "INFO" and "not exact" not in record.message]


def test_averages_are_read_into_32_bits_beside_weights_that_train_in_16():
    trainer = trainer_for("adamw", torch.bfloat16, first := First(), epochs=2, precision="bf16-true")
    trainer.train(prefix := TESTS / "data/narrow/adamw/epoch_1")
    expected = {name: [weight, moment, average.float()] for name, (weight, moment, average) in stored(prefix).items()}
    assert_same(dict(sorted(first.found.items())), expected)


class Thaw(Hook):
    def before_train_epoch(self, trainer):
        trainer.model.body.requires_grad_(trainer.epoch >= 1)


@pytest.mark.parametrize("job", ["adamw", "other_optimizer"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resume_and_a_rollback_round_nothing_that_was_unfrozen_later(job, precision):
    def trainer(folder, *hooks):
        settings = {"work_dir": folder, "precision": precision, "resume": True}
        return trainer_for(job, torch.bfloat16, Thaw(), *hooks, epochs=3, is_frozen=True, **settings)

    (unbroken := trainer("unbroken")).train()
    with pytest.raises(SystemExit):
        trainer("resumed", Probe(6, "SIGTERM")).train()
    for each in (trainer("resumed"), trainer("before", GoBack(7, "epoch_1")), trainer("after", GoBack(10, "epoch_2"))):
        each.train()
        assert_same(each.model.state_dict(), unbroken.model.state_dict())
        assert_same(stored(f"{each.work_dir}/epoch_3"), stored("unbroken/epoch_3"))
