"""`param_groups`, and several optimizers on one loss, against loops written by hand."""

import pytest
import torch
from by_hand import assert_bits_and_resume, backward, clip, fresh, job, windows
from jobs import Net, Probe, assert_same, rows
from torch import nn

from engine import ConfigError, EpochBasedTrainer

RULES = [{"max_ndim": 1, "weight_decay": 0}, {"match": "body.*", "lr_scale": 0.1, "name": "body"}]
ADAMW = {"type": "AdamW", "lr": 0.01, "weight_decay": 0.1}
MUON = {"muon": {"min_ndim": 2, "optimizer": {"type": "Muon", "lr": 0.02}}, "adamw": {"optimizer": ADAMW}}


def grouped(model):
    flat = [each for each in model.parameters() if each.ndim == 1]
    groups = [{"params": flat, "weight_decay": 0}, {"params": [model.body[0].weight], "lr": 0.01 * 0.1}]
    return torch.optim.AdamW([*groups, {"params": [model.head.weight]}], lr=0.01, weight_decay=0.1)


def muon_and_adamw(model):
    muon = torch.optim.Muon([each for each in model.parameters() if each.ndim == 2], lr=0.02)
    return muon, torch.optim.AdamW([each for each in model.parameters() if each.ndim < 2], lr=0.01, weight_decay=0.1)


def by_hand(make_optimizers, factor=1, max_norm=None):
    optimizers = make_optimizers(model := fresh())
    for window in windows(3, factor):
        backward(model, window)
        if max_norm:
            clip(model, max_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("factor", "max_norm"), [(1, None), (2, 0.3)])
def test_groups_give_the_bits_of_a_hand_written_loop(tmp_path, factor, max_norm):
    options = {"cumulative_iters": factor, "grad_clip": max_norm and {"max_norm": max_norm}}
    settings = {"optimizer": {**ADAMW, "options": options}, "param_groups": RULES}
    model = by_hand(lambda model: [grouped(model)], factor, max_norm)
    assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, **settings))


def test_the_log_has_a_table_of_the_groups_and_the_rows_have_each_rate(caplog):
    job("run", optimizer=ADAMW, param_groups=RULES, lr_scheduler={"type": "StepLR", "step_size": 1}).train()
    table = [line.split() for line in caplog.text.partition("Parameter groups:\n")[2].splitlines()[1:4]]
    assert [line[:6] for line in table[:2]] == [
        ["AdamW", "max_ndim_1", "4", "27", "lr=0.01", "weight_decay=0"],
        ["AdamW", "body", "1", "32", "lr=0.001", "weight_decay=0.1"],
    ]
    assert table[2][-1] == "head.weight"
    second = [row for row in rows("run") if row["mode"] == "train"][1]
    assert [second[key] for key in ("lr", "lr/max_ndim_1", "lr/body")] == pytest.approx([1e-3, 1e-3, 1e-4])


def test_a_scheduler_with_a_peak_of_its_own_keeps_the_groups_apart():
    cycle = {"type": "OneCycleLR", "max_lr": 0.5, "total_steps": 30, "options": {"lr_strategy": "by_step"}}
    job("run", param_groups=RULES, lr_scheduler=cycle, logging={"interval": 1}).train()
    trained = [row for row in rows("run") if row["mode"] == "train"]
    assert [max(row[key] for row in trained) for key in ("lr", "lr/body")] == pytest.approx([0.5, 0.05])


def test_rules_that_change_at_a_resume_keep_each_parameters_moments():
    (first := job("run", max_epochs=1, optimizer=ADAMW, param_groups=RULES)).train()
    (second := job("run", max_epochs=1, optimizer=ADAMW, param_groups=[{"match": "head.*", "lr": 0.5}])).train(
        resume=True
    )
    before, after = (
        {name: each.optimizer.state[p] for name, p in each.model.named_parameters()} for each in (first, second)
    )
    assert_same(after, before)
    assert [(group["lr"], group["weight_decay"]) for group in second.optimizer.param_groups] == [
        (0.5, 0.1),
        (0.01, 0.1),
    ]


@pytest.mark.parametrize(("factor", "max_norm"), [(1, None), (2, 0.3)])
def test_muon_with_adamw_gives_the_bits_of_a_hand_written_loop(tmp_path, factor, max_norm):
    hooks = [{"type": "OptimizerHook", "cumulative_iters": factor, "grad_clip": max_norm and {"max_norm": max_norm}}]
    model = by_hand(muon_and_adamw, factor, max_norm)
    trainer = assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, optimizers=MUON, hooks=hooks))
    assert trainer.updates == 30 // factor


def test_one_backward_pass_serves_all_optimizers():
    passes, trainer = [], job("run", optimizers=MUON, max_epochs=1)
    trainer.model.head.weight.register_hook(passes.append)
    trainer.train()
    assert len(passes) == 10


class Twice(EpochBasedTrainer):
    def train_step(self, model, inputs):
        outputs = model(*inputs)
        self.update(outputs["loss"], "muon")
        self.update(outputs["loss"], "adamw")
        return outputs


@pytest.mark.parametrize("factor", [1, 2])
def test_update_may_be_called_twice_with_one_loss(tmp_path, factor):
    settings = {"optimizers": MUON, "hooks": [{"type": "OptimizerHook", "cumulative_iters": factor}]}
    assert_bits_and_resume(
        tmp_path, by_hand(muon_and_adamw, factor), lambda *given: job(*given, kind=Twice, **settings)
    )


def test_with_fp16_all_optimizers_skip_an_update_or_none_does():
    class Overflow(Probe):
        def before_train_iter(self, trainer):
            self.before = [each.clone() for each in trainer.model.parameters()]

    trainer = job("run", probe := Overflow(), optimizers=MUON, precision="fp16", max_iters=1)
    trainer.model.head.bias.register_hook(lambda gradient: gradient * torch.inf)
    trainer.train()
    assert_same(list(trainer.model.parameters()), probe.before)
    assert trainer.updates == 0


def entry(**choice):
    return {"optimizer": ADAMW, **choice}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"param_groups": [{"match": "body"}]}, r"param_groups\[0\]: 'body' matches no parameter.*'body\.\*'"),
        (
            {"param_groups": [{"match": ["head.*", "bdy.*"]}]},
            r"'bdy\.\*' matches no parameter. Did you mean 'body\.\*'",
        ),
        ({"param_groups": [{"min_ndim": 3}]}, "min_ndim_3 matches no parameter"),
        ({"param_groups": [{"max_ndim": 1}, {"match": "*.bias"}]}, r"\[1\].*match earlier rules"),
        (
            {"param_groups": [{"max_ndim": 1, "weight_decy": 0}]},
            "no setting 'weight_decy'. Did you mean 'weight_decay'",
        ),
        ({"param_groups": [{"max_ndim": 1, "lr": -1}]}, "0 or more"),
        ({"param_groups": [{"max_ndim": 1, "betas": [0.9, 1.5]}]}, r"param_groups\[0\].*Invalid beta"),
        (
            {
                "param_groups": [{"lr_scale": 0.01}],
                "lr_scheduler": {"type": "CosineAnnealingLR", "T_max": 3, "eta_min": 1e-3},
            },
            "would rise to it",
        ),
        ({"optimizers": {"a": entry(min_ndim=2), "b": entry(match="head.*")}}, "'a' and 'b' both have head.weight"),
        ({"optimizers": {"a": entry(min_ndim=2), "head": entry()}}, "'a' and 'head' both have head.weight"),
        ({"optimizers": {"a": entry(match="tail.*"), "b": entry()}}, "optimizers.a: 'tail.*' matches no parameter"),
        ({"optimizers": {"a": entry(), "b": entry()}}, "no submodule 'b', and 'a' gets the rest"),
        ({"optimizers": {"a": entry(match="*"), "b": entry()}}, "leave no parameter"),
    ],
)
def test_a_choice_that_cannot_be_meant_is_refused_before_the_first_batch(settings, message):
    with pytest.raises(ConfigError, match=message):
        job("run", probe := Probe(), **settings).train()
    assert not probe.iterations


class Paired(Net):
    def forward(self, x, y):
        return tuple(super().forward(x, y).values())


def test_a_model_that_returns_a_tuple_is_told_how_to_name_its_loss():
    with pytest.raises(ConfigError, match=r"returned a tuple of 2 values.*return \{'loss': loss"):
        job("run", model={"type": Paired}).train()


def test_so_is_one_whose_tuple_is_for_the_configs_loss_or_is_evaluated():
    with pytest.raises(ConfigError, match="a tuple of 2 values, and nothing says which is for CrossEntropyLoss"):
        job(
            "run", model={"type": nn.GRU, "input_size": 4, "hidden_size": 3}, options={"loss": "CrossEntropyLoss"}
        ).train()
    with pytest.raises(ConfigError, match=r"Return \{'loss': loss\}"):
        job("run", model={"type": Paired}, options={"evaluation.metrics": []}).evaluate()


def test_a_tied_parameter_is_matched_by_either_name_and_is_in_one_group():
    def tied():
        model = Net(width=4)
        model.extra = nn.Linear(4, 4)
        model.extra.weight = model.body[0].weight
        return model

    trainer = job("run", model={"type": tied}, param_groups=[{"match": "extra.weight", "lr": 0.5}])
    first, rest = trainer.optimizer.param_groups
    assert [id(each) for each in first["params"]] == [id(trainer.model.body[0].weight)]
    assert len(rest["params"]) == 6


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"type": "prodigyopt.Prodigy"}, "lr_scheduler": {"type": "CosineAnnealingLR", "T_max": 3}},
        {"optimizer": {"type": "schedulefree.AdamWScheduleFree"}},
        {"optimizer": {"type": "schedulefree.AdamWScheduleFree"}, "lr_scheduler": {"type": "WarmupStableDecay"}},
        {"lr_scheduler": {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.9}},
        {
            "lr_scheduler": {
                "type": "StepLR",
                "step_size": 1,
                "options": {"warmup": {"type": "LinearWarmup", "warmup_iters": 3}},
            }
        },
    ],
    ids=["prodigy", "schedule-free", "with a schedule", "plateau", "warm-up"],
)
@pytest.mark.parametrize("turn", [1, -1], ids=["added", "removed"])
def test_a_rule_that_changes_nothing_may_come_or_go_at_a_resume(settings, turn):
    before, after = [[], [{"max_ndim": 1}]][::turn]
    (unbroken := job("unbroken", **settings)).train()
    with pytest.raises(SystemExit):
        job("run", Probe(24, "SIGTERM"), param_groups=before, **settings).train()
    (resumed := job("run", param_groups=after, **settings)).train(resume=True)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-4, rtol=1e-4)


class Damped(torch.optim.Optimizer):
    """Its groups may have a `damping`, which only its step knows of. `s` is a key of its state."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                self.state[each]["s"] = each.grad * (1 - group.get("damping", 0))
                each.sub_(self.state[each]["s"], alpha=group["lr"])


def test_a_setting_that_only_groups_have_is_taken_if_the_optimizer_reads_it():
    def damped(model):
        return [Damped([{"params": model.head.parameters(), "damping": 0.5}, {"params": model.body.parameters()}])]

    trainer = job("run", optimizer={"type": Damped}, param_groups=[{"match": "head.*", "damping": 0.5}])
    trainer.train()
    assert_same(trainer.model.state_dict(), by_hand(damped).state_dict())


def test_so_is_one_that_another_packages_optimizer_asks_for_when_it_is_built():
    rules = [{"min_ndim": 2, "use_muon": True}, {"max_ndim": 1, "use_muon": False}]
    trainer = job("run", optimizer={"type": "pytorch_optimizer.Muon"}, param_groups=rules)
    assert [group["use_muon"] for group in trainer.optimizer.param_groups] == [True, False]


@pytest.mark.parametrize("kind", [Damped, "prodigyopt.Prodigy"])
def test_a_key_of_the_optimizers_state_is_no_setting(kind):
    with pytest.raises(ConfigError, match=r"param_groups\[0\]: (Damped|Prodigy) has no setting 's'"):
        job("run", optimizer={"type": kind}, param_groups=[{"match": "head.*", "s": 1}])
