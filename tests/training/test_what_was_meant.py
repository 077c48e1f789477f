"""A job trains and scores what it says, or is refused. Nothing that it asks for is ignored."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
from jobs import GoBack, Net, Points, Probe, assert_same, flip_byte, make, manifest, rows, saved, state_of
from torch import nn

from engine import CheckpointError, ConfigError, EpochBasedTrainer, Hook, set_seed
from engine.data.tokens import TokenDataset
from engine.hooks import EvaluationHook


def regression(folder, model, *hooks, data=None, loss="MSELoss", arguments=None, **train):
    generator = torch.Generator().manual_seed(0)
    data = data or [(x, x.sum(0, keepdim=True)) for x in torch.randn(16, 4, generator=generator)]
    train = {"max_epochs": 3, "optimizer": {"type": "AdamW", "lr": 2e-5}, **train}
    train["dataloader"] = {"batch_size_per_gpu": 4, "shuffle": False, **train.get("dataloader", {})}
    arguments = {"train_dataset": data, "eval_dataset": data, "device": "cpu", **(arguments or {})}
    return EpochBasedTrainer(model, cfg={"loss": loss, "train": train}, callbacks=hooks, work_dir=folder, **arguments)


# Weights of 16 bits


def narrow_net():
    set_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
    ).bfloat16()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("is_passed", [False, True])
def test_a_16_bit_model_trains_as_its_fp32_copy(tmp_path, precision, is_passed):
    def weights(name, model):
        optimizers = {"optimizers": (torch.optim.Adagrad(model.parameters(), lr=2e-5), None)} if is_passed else {}
        regression(tmp_path / name, model, precision=precision, arguments=optimizers).train()
        return model.state_dict()

    torch.testing.assert_close(weights("narrow", narrow_net()), weights("wide", narrow_net().float()), rtol=0, atol=0)


def test_so_it_does_on_16_bit_data(tmp_path):
    data = [(x, x[:1]) for x in torch.randn(16, 4).bfloat16()]
    wide = regression(tmp_path / "a", narrow_net().float(), data=[(x.float(), y.float()) for x, y in data])
    assert regression(tmp_path / "b", narrow_net(), data=data).train().metrics == wide.train().metrics


def test_a_new_16_bit_model_scores_the_checkpoint_as_it_was_trained(tmp_path):
    result = regression(tmp_path, narrow_net()).train()
    assert regression(tmp_path, narrow_net(), optimizer=None).evaluate(result.last_checkpoint) == result.metrics


def test_bf16_true_trains_the_weights_as_they_are_and_needs_some(tmp_path):
    data = [(x, x[:1]) for x in torch.randn(16, 4).bfloat16()]
    regression(tmp_path, model := narrow_net(), data=data, precision="bf16-true").train()
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    with pytest.raises(ConfigError, match="the model has none"):
        regression(tmp_path, narrow_net().float(), precision="bf16-true")


class Unfreeze(Hook):
    def before_train_iter(self, trainer):
        trainer.unwrap_module(trainer.model)[2].requires_grad_(trainer.iter >= 6)


def half_frozen():
    model = narrow_net().requires_grad_(False)
    model[4].requires_grad_(True)
    return model


def test_under_autocast_frozen_weights_stay_narrow_until_they_are_trained(tmp_path):
    trainer = regression(tmp_path, model := half_frozen(), Unfreeze(), precision="bf16", max_epochs=1)
    trainer.train()
    assert [model[index].weight.dtype for index in (0, 2, 4)] == [torch.bfloat16, torch.bfloat16, torch.float32]
    before, trainer.max_epochs = model[2].weight.float(), 3
    trainer.train()
    assert [model[index].weight.dtype for index in (0, 2, 4)] == [torch.bfloat16, torch.float32, torch.float32]
    assert (model[2].weight != before).all()


@pytest.mark.parametrize("stop", [5, 9])
def test_a_run_that_widens_later_resumes_and_goes_back_exactly(tmp_path, stop):
    def run(name, *hooks):
        settings = {"precision": "bf16", "resume": True, "hooks": ["EMAHook"]}
        trainer = regression(tmp_path / name, half_frozen(), Unfreeze(), *hooks, **settings)
        trainer.train()
        return state_of(trainer)

    class Back(GoBack):
        def after_train_iter(self, trainer):
            if trainer.iter + 1 == self.at:
                self.at = None
                self.ask(trainer)

    expected = run("calm")
    run("stopped", Probe(stop, "stop"))
    assert_same(run("stopped"), expected)
    assert_same(run("back", Back(stop + 1, "epoch_1")), expected)


def sharded(unfreezes):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 1)).bfloat16()
    model[2].requires_grad_(not unfreezes)
    try:
        regression(
            "run" + str(unfreezes), model, *[Unfreeze()] * unfreezes, precision="bf16", parallel="fsdp", max_epochs=4
        ).train()
    except ConfigError as error:
        return str(error)
    return {each.dtype for each in model.parameters()}


@pytest.mark.long
def test_under_fsdp_weights_are_widened_before_they_are_sharded_or_refused(ranks):
    assert ranks(2, sharded, False) == [{torch.float32}] * 2
    assert "2.weight, 2.bias is trained in 16 bits" in ranks(2, sharded, True)[0]


@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_the_average_of_a_16_bit_weight_follows_it(tmp_path, precision):
    class Jump(Hook):
        PRIORITY = 10

        def after_optimizer_step(self, trainer):
            trainer.model.weight.data.fill_(2)

    model = nn.Linear(4, 1).bfloat16()
    nn.init.ones_(model.weight)
    data = [(x, x[:1]) for x in torch.randn(16, 4).bfloat16()]
    hooks = [{"type": "EMAHook", "decay_warmup": False}]
    result = regression(tmp_path, model, Jump(), data=data, precision=precision, hooks=hooks).train()
    average = torch.load(result.last_checkpoint)["weight"]
    torch.testing.assert_close(average, torch.full((1, 4), 2 - 0.999**12), rtol=0, atol=1e-6)


def test_by_default_the_average_of_a_short_run_is_near_its_weights(tmp_path):
    set_seed(0)
    settings = {"optimizer": {"type": "SGD", "lr": 0.1}, "max_epochs": 50, "checkpoint": False}
    assert regression(tmp_path, nn.Linear(4, 1), hooks=["EMAHook"], **settings).train().metrics["val_loss"] < 1e-5


# Modes and caches


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 11,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    folder = tmp_path_factory.mktemp("llama")
    set_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.5)).save_pretrained(folder)
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder)


TEXTS = [{"input_ids": row, "labels": row} for row in torch.arange(64).reshape(8, 8) * 7 % 11]


class Modes(Hook):
    def __init__(self, *parts):
        self.parts, self.seen = parts, []

    def after_train_iter(self, trainer):
        self.seen.append([{each.training for each in part.modules()} for part in self.parts])


class Distilling(nn.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.student, self.teacher = pretrained(), pretrained().requires_grad_(False)
        self.norm = nn.LayerNorm(11).eval()

    def forward(self, **batch):
        return {"loss": self.norm(self.student(**batch).logits - self.teacher(**batch).logits).sum()}


def test_a_pretrained_model_is_in_train_mode_once_it_is_trained_however_deep_it_lies(tmp_path, pretrained):
    class Thaw(Hook):
        def before_train_epoch(self, trainer):
            model.teacher.requires_grad_(trainer.epoch > 0)

    model = Distilling(pretrained)
    modes = Modes(model.student, model.teacher, model.norm)
    regression(tmp_path, model, modes, Thaw(), data=TEXTS, loss=None, max_epochs=2).train()
    assert modes.seen == [[{True}, {False}, {False}]] * 2 + [[{True}, {True}, {False}]] * 2


def test_that_goes_through_the_users_own_train_and_covers_frozen_parts(tmp_path, pretrained):
    class Careful(Distilling):
        def train(self, mode=True):
            super().train(mode)
            self.student.lm_head.eval()
            return self

    model = Careful(pretrained)
    model.student.model.requires_grad_(False)
    modes = Modes(model.student.model, model.student.lm_head, model.teacher, model.norm)
    regression(tmp_path, model, modes, data=TEXTS, loss=None, max_epochs=1).train()
    assert modes.seen == [[{True}, {False}, {False}, {False}]] * 2


@pytest.mark.parametrize("kind", ["LoraConfig", "PromptTuningConfig"])
def test_so_is_one_with_adapters(tmp_path, pretrained, kind):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        pretrained(),
        getattr(peft, kind)(task_type="CAUSAL_LM", **({"num_virtual_tokens": 2} if "Prompt" in kind else {})),
    )
    regression(tmp_path, model, modes := Modes(model), data=TEXTS, loss=None, max_epochs=1).train()
    assert modes.seen == [[{True}]] * 2


def test_a_model_that_was_put_in_eval_mode_between_two_runs_trains_in_its_earlier_modes(tmp_path):
    model = narrow_net().float()
    model[3].eval()
    trainer = regression(tmp_path, model, modes := Modes(model[2], model[3]), max_epochs=1)
    for trainer.max_epochs in (1, 2):
        trainer.train()
        model.eval()
    assert modes.seen == [[{True}, {False}]] * 8


def test_packed_documents_have_the_loss_that_they_have_apart(tmp_path, pretrained):
    import transformers

    data = [{"input_ids": text["input_ids"].tolist()} for text in TEXTS[:4]]
    collator = {"data_collator": transformers.DataCollatorWithFlattening()}
    trainer = regression(
        tmp_path, model := pretrained(), data=data, loss=None, arguments=collator, logging={"interval": 1}
    )
    apart = model(**torch.utils.data.default_collate(TEXTS[:4])).loss.item()
    assert trainer.evaluate()["val_loss"] == pytest.approx(apart, rel=1e-5)
    trainer.train()
    assert rows(tmp_path)[0]["loss"] == pytest.approx(apart, rel=1e-5)
    assert model.config.use_cache


def test_token_rows_are_refused_by_a_loss_that_would_not_shift_them(tmp_path):
    class Model(nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids).transpose(1, 2)

    np.save(tmp_path / "noise.npy", np.random.default_rng(0).integers(11, size=200, dtype=np.uint16))
    trainer = regression(tmp_path, Model(11, 11), data=TokenDataset(tmp_path / "noise.npy", 8), loss="CrossEntropyLoss")
    with pytest.raises(ConfigError, match="would learn to copy its input"):
        trainer.train()


# Nothing is ignored


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, output, target):
        return nn.functional.mse_loss(output * self.scale, target)


def with_learned_loss(folder, batch, parallel="ddp", stop=None):
    for hooks in [[Probe(stop, "stop")], []] if stop else [[]]:
        set_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = {"type": "AdamW", "lr": 0.05, "foreach": True, "options": {"grad_clip": {"max_norm": 0.5}}}
        settings = {"dataloader": {"batch_size_per_gpu": batch}, "parallel": parallel, "optimizer": optimizer}
        trainer = regression(folder, model, *hooks, loss=Tempered, resume=True, **settings)
        trainer.train()
    return trainer.optimizer.param_groups[-1]["params"][-1].item()


@pytest.mark.long
def test_the_parameters_of_the_loss_are_trained_as_in_a_plain_loop(tmp_path, ranks):
    set_seed(0)
    model, loss = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), Tempered()
    optimizer = torch.optim.AdamW(parameters := [*model.parameters(), *loss.parameters()], lr=0.05)
    for x in torch.randn(16, 4, generator=torch.Generator().manual_seed(0)).repeat(3, 1).split(4):
        loss(model(x), x.sum(1, keepdim=True)).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert with_learned_loss("a", 4) == with_learned_loss("b", 4, stop=5) == pytest.approx(loss.scale.item())
    for parallel in ("ddp", "fsdp"):
        assert ranks(2, with_learned_loss, parallel, 2, parallel, 5) == pytest.approx([loss.scale.item()] * 2, rel=1e-5)


def test_they_follow_the_rules_for_groups_and_go_with_the_weights_that_are_scored(tmp_path):
    def trainer():
        settings = {"optimizer": {"type": "AdamW", "lr": 0.05}, "param_groups": [{"max_ndim": 1, "weight_decay": 0}]}
        return regression(tmp_path, nn.Linear(4, 1), loss=Tempered, **settings)

    result = trainer().train()
    assert trainer().evaluate(result.last_checkpoint) == result.metrics
    assert [group["weight_decay"] for group in trainer().optimizer.param_groups] == [0, 0.01, 0]


def test_rules_for_groups_are_refused_beside_an_optimizer_that_was_passed(tmp_path):
    passed = {"optimizers": (torch.optim.SGD((model := nn.Linear(4, 1)).parameters()), None)}
    with pytest.raises(ConfigError, match=r"train.param_groups: the optimizer was passed"):
        regression(tmp_path, model, arguments=passed, param_groups=[{"max_ndim": 1, "weight_decay": 0}])


def test_ready_batches_of_another_size_than_a_global_batch_was_divided_by_are_refused(tmp_path):
    batches = torch.utils.data.DataLoader([(x, x[:, :1]) for x in torch.randn(4, 3, 4)], batch_size=None)
    trainer = regression(tmp_path, nn.Linear(4, 1), data=batches, dataloader={"global_batch_size": 8, "shuffle": None})
    with pytest.raises(ConfigError, match=r"an update would have 6, .*Set batch_size_per_gpu to 3"):
        trainer.train()
    assert trainer.updates == 0


def test_a_best_is_refused_where_nothing_would_evaluate(tmp_path):
    with pytest.raises(ConfigError, match="evaluation is off"):
        make(tmp_path, options={"evaluation.period": False}, checkpoint={"best": {}}).train()


def test_a_best_that_cannot_be_restored_is_an_error(tmp_path):
    class Damage(Hook):
        def after_save(self, trainer, path):
            if "best_epoch" in path:
                flip_byte(path)

    with pytest.raises(CheckpointError, match=r"restore_best: .*The model has the last weights"):
        make(tmp_path, Damage(), checkpoint={"best": {"restore_best": True}}, max_epochs=1).train()


def test_what_is_set_on_a_built_trainer_acts_or_is_refused(tmp_path):
    class Keeping(EpochBasedTrainer):
        def __init__(self, model, eval_dataset):
            super().__init__(model, eval_dataset=eval_dataset)
            self.eval_dataset = eval_dataset

    data = Points()
    assert Keeping(nn.Linear(4, 1), data).eval_dataset is data
    trainer = make(tmp_path)
    with pytest.raises(AttributeError, match=r"Build a trainer with eval_dataset="):
        trainer.eval_dataset = data
    trainer.cfg.notes = "Keys of the user's own may change."
    trainer.cfg.train.optimizer.lr = 0.5
    with pytest.raises(ConfigError, match=r"no effect: train.optimizer.lr\. "):
        trainer.train()


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def refusal_under_fsdp(what):
    class Late(Hook):
        def before_run(self, trainer):
            model[0].bias.register_hook(torch.zeros_like)

    model = nn.Sequential(*((Clamping if what == "a write" else nn.Linear)(4, 4) for _ in range(2)), nn.Linear(4, 1))
    if what == "a hook":
        model[0].bias.register_hook(torch.zeros_like)
    with pytest.raises(ConfigError) as caught:
        regression(what, model, *[Late()] * (what == "a late hook"), parallel="fsdp").train()
    return str(caught.value)


@pytest.mark.parametrize(
    ("what", "said"),
    [("a write", "Clamping changes weight"), ("a hook", "0.bias has a gradient hook"), ("a late hook", "0.bias has a")],
)
def test_what_fsdp_would_lose_is_refused(ranks, what, said):
    assert all(said in each for each in ranks(2, refusal_under_fsdp, what))


def test_a_change_through_data_to_a_weight_that_has_no_values_yet_is_refused(tmp_path):
    trainer = make(tmp_path, parallel={"build": "deferred"})
    trainer.model.head.weight.data.mul_(0.1)
    with pytest.raises(ConfigError, match=r"head.weight was changed before it had values"):
        trainer.train()


# Several runs in one program


def test_trials_that_draw_their_settings_differ_and_the_callers_streams_stay_theirs(tmp_path):
    def trials(trains):
        set_seed(0)
        drawn = []
        for trial in range(4):
            model = nn.Linear(4, 1)
            drawn.append((random.random(), np.random.rand(), model.bias.item()))
            if trains:
                trainer = regression(tmp_path / str(trial), copy.deepcopy(model), max_epochs=1)
                trainer.evaluate(trainer.train().last_checkpoint)
        return drawn

    assert trials(True) == trials(False)


def test_a_finished_run_says_that_it_has_trained_nothing(tmp_path, caplog):
    said = []
    for _ in range(2):
        make(tmp_path, resume=True, max_epochs=1).train()
        said.append([each.message for each in caplog.records if each.levelno == logging.WARNING])
    assert not said[0]
    assert said[1][0].startswith("Nothing was trained")


# Scores and logged values belong to their moment


def test_a_run_ends_with_an_evaluation_and_a_manifest_has_its_own_scores_or_none(tmp_path):
    trainer = make(tmp_path, options={"evaluation.period.interval": 2}, max_epochs=5)
    metrics = trainer.train().metrics
    assert metrics == trainer.evaluate(tmp_path / "epoch_5")
    for name in saved(tmp_path):
        own = trainer.evaluate(tmp_path / name)["val_loss"] if name[-1] in "245" else None
        assert manifest(tmp_path / name)["metrics"].get("val_loss") == own


def test_the_closing_evaluation_does_not_change_a_run_that_is_made_longer(tmp_path):
    def rate_after(name, *limits):
        plateau = {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.99}
        for epochs in limits:
            settings = {"lr_scheduler": plateau, "max_epochs": epochs, "resume": True}
            (trainer := make(tmp_path / name, options={"evaluation.period.interval": 2}, **settings)).train()
        return trainer.optimizer.param_groups[0]["lr"]

    assert rate_after("longer", 3, 4) == rate_after("straight", 4) == pytest.approx(0.001)


def test_weights_that_a_hook_changes_after_the_evaluation_do_not_get_its_scores(tmp_path):
    class Shrink(Hook):
        def after_train_epoch(self, trainer):
            trainer.model.head.weight.detach().mul_(0.5)

    trainer = make(tmp_path, Shrink(), max_epochs=1)
    assert trainer.train().metrics == trainer.evaluate(tmp_path / "epoch_1")
    assert manifest(tmp_path / "epoch_1")["metrics"] == {}


def test_a_run_that_is_stopped_between_evaluations_returns_the_scores_of_its_last_weights(tmp_path):
    trainer = make(tmp_path, Probe(15, "stop"))
    assert trainer.train().metrics == trainer.evaluate()
    assert [row["iter"] for row in rows(tmp_path) if row["mode"] == "val"] == [10]


@pytest.mark.parametrize("stage", ["before_train_epoch", "after_train_epoch", "after_val"])
def test_a_value_that_is_logged_once_an_epoch_stands_under_each_epoch(tmp_path, stage):
    def run(*hooks):
        hook = type("Once", (Hook,), {stage: lambda _, trainer: trainer.log_buffer.update({"n": trainer.epoch + 1})})
        make(tmp_path, hook(), *hooks, max_epochs=5, logging={"interval": 25}, resume=True).train()

    run(Probe(23, "stop"))
    run()
    assert [(row["epoch"], row["n"]) for row in rows(tmp_path) if "n" in row] == [(n, n) for n in range(1, 6)]


# Outputs


class NothingToLog(Net):
    def forward(self, x, y):
        return super().forward(x, y) | {"log_vars": None}


@pytest.mark.parametrize("loader", [{}, {"global_batch_size": 8}])
def test_log_vars_may_be_none(loader):
    settings = {"dataloader": {"batch_size_per_gpu": 4, **loader}, "max_epochs": 1}
    for folder, kind in (("none", NothingToLog), ("plain", Net)):
        make(folder, options={"model": {"type": kind, "norm": False}}, **settings).train()
    assert rows("none") == rows("plain")


def test_a_function_makes_its_data_with_the_threads_of_the_run():
    seen, wanted = [], torch.get_num_threads() + 1
    arguments = {"train_dataset": lambda: seen.append(torch.get_num_threads()) or Points()}
    assert make("run", threads=wanted, arguments=arguments).iters_per_epoch == 10
    assert seen == [wanted]


def test_a_hooks_attribute_is_state_although_its_base_sets_one_of_that_name_elsewhere():
    class Counting(EvaluationHook):
        def after_train_epoch(self, trainer):
            self.closing = [*getattr(self, "closing", []), trainer.epoch]

    make("run", Counting(), max_epochs=2).train()
    make("run", hook := Counting()).train(resume=True)
    assert hook.closing == [0, 1, 2]
