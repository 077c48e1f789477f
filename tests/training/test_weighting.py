"""Windows whose batches count unequally, against one batch of all their samples."""

import pytest
import torch
from jobs import Net, Points, assert_same, make, rows
from torch import nn

from engine import EngineError, EpochBasedTrainer, Hook, set_seed

transformers = pytest.importorskip("transformers")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BART = {"vocab_size": 11, "d_model": 8, "dropout": 0, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
BERT = {**SIZES, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


class WithTeacher(nn.Module):
    def __init__(self, teacher=None):
        super().__init__()
        self.teacher = (teacher or MODELS["causal without a shift"])().requires_grad_(False)
        self.student = MODELS["causal"]()

    def forward(self, **batch):
        return self.student(**batch)


class Repacking(WithTeacher):
    def forward(self, **batch):
        self.teacher(**batch)  # It computes a loss too.
        return {"loss": self.student(**batch).loss}


def prompted():
    import peft

    return peft.get_peft_model(MODELS["causal"](), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def with_two_heads():
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2DoubleHeadsModel(transformers.GPT2Config(**SIZES, **dropouts, summary_first_dropout=0.0))


MODELS = {
    "with a teacher": WithTeacher,
    "in a module with outputs of its own": lambda: Repacking(MODELS["causal"]),
    "with a learned prompt": prompted,
    "with two heads": with_two_heads,
    "causal": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "masked": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**BERT)),
    "sequence to sequence": lambda: transformers.BartForConditionalGeneration(transformers.BartConfig(**BART)),
    "causal without a shift": lambda: transformers.BartForCausalLM(transformers.BartConfig(**BART)),
}


def texts(lengths):
    tokens = torch.randint(3, 11, (len(lengths), 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) >= length, -100)}
        for row, length in zip(tokens, lengths, strict=True)
    ]


def trained(folder, model, data, batch, window, *hooks, device="cpu", **train):
    set_seed(0)
    options = {"train.dataloader": {"batch_size_per_gpu": batch, "shuffle": False}, "evaluation.metrics": []}
    options["train.optimizer"] = {"type": "SGD", "lr": 0.5, "options": {"cumulative_iters": window}}
    arguments = {"model": model(), "train_dataset": data, "eval_dataset": data, "device": device}
    trainer = make(folder, *hooks, options=options, arguments=arguments, max_epochs=1, logging={"interval": 2}, **train)
    return trainer.train().metrics["val_loss"], trainer.unwrap_module(trainer.model).state_dict()


@pytest.mark.long_but_first
@pytest.mark.parametrize("lengths", [(8, 2, 3, 7), (0, 5, 6, 0)])
@pytest.mark.parametrize("kind", MODELS)
def test_a_transformers_model_is_weighted_by_its_scored_tokens(tmp_path, kind, lengths):
    whole = trained(tmp_path / "a", MODELS[kind], texts(lengths), 2, 1)
    torch.testing.assert_close(trained(tmp_path / "b", MODELS[kind], texts(lengths), 1, 2), whole, atol=1e-5, rtol=0)


def test_so_it_is_where_the_step_updates_and_returns_its_outputs(tmp_path):
    class Updating(EpochBasedTrainer):
        def train_step(self, model, inputs):
            outputs = model(**inputs)
            self.update(outputs.loss)
            return outputs

    set_seed(0)
    train = {"max_epochs": 1, "optimizer": {"type": "SGD", "lr": 0.5, "options": {"cumulative_iters": 4}}}
    Updating(model := MODELS["causal"](), cfg={"train": train}, train_dataset=texts((8, 2, 3, 7)), device="cpu").train()
    whole = trained(tmp_path, MODELS["causal"], texts((8, 2, 3, 7)), 4, 1)[1]
    torch.testing.assert_close(model.state_dict(), whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["sequence to sequence", "with a router's loss"])
def test_a_models_perplexity_is_that_of_its_logits(kind):
    experts = {
        "num_key_value_heads": 2,
        "num_local_experts": 2,
        "output_router_logits": True,
        "router_aux_loss_coef": 1.0,
    }
    is_causal = kind not in MODELS
    model = (
        transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **experts)) if is_causal else MODELS[kind]()
    )
    batch = torch.utils.data.default_collate(data := texts((8, 2, 3, 7)))
    logits, labels = model.eval()(**batch).logits, batch["labels"]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if is_causal else (logits, labels)
    expected = nn.functional.cross_entropy(logits.transpose(1, 2), labels).exp().item()
    scorer = EpochBasedTrainer(model, cfg={"evaluation": {"metrics": ["perplexity"]}}, eval_dataset=data, device="cpu")
    assert scorer.evaluate()["perplexity"] == pytest.approx(expected, rel=1e-5)


def test_equal_counts_of_tokens_give_the_bits_of_a_plain_loop(tmp_path):
    data = texts([6] * 6)
    set_seed(0)
    model = MODELS["causal"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for index, text in enumerate(data):
        (model(**{key: value[None] for key, value in text.items()}).loss / 3).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(trained(tmp_path, MODELS["causal"], data, 1, 3)[1], model.state_dict())


class Masked(Net):
    """A batch without labels has the loss 0/0. `by_hand`, so has its gradient."""

    def __init__(self, by_hand):
        super().__init__(dropout=0, norm=False)
        self.by_hand = by_hand

    def forward(self, x, y):
        logits, counts = self.head(self.body(x)), y != -100
        loss = nn.functional.cross_entropy(logits, y, reduction="none" if self.by_hand else "mean")
        loss = (loss * counts).sum() / counts.sum() if self.by_hand else loss
        return {"loss": 2 * loss, "loss_weight": counts.sum()}


def half_labelled():
    points = Points(16)
    return [(x, torch.tensor(-100) if index // 2 in (0, 3) else y) for index, (x, y) in enumerate(points)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("action", ["raise", "skip"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_batch_without_labels_leaves_the_window_to_the_others(tmp_path, by_hand, action, device):
    settings = {"hooks": [{"type": "NonFiniteHook", "action": action}], "device": device}
    whole = trained(tmp_path / "a", lambda: Masked(by_hand), half_labelled(), 4, 1, **settings)
    split = trained(tmp_path / "b", lambda: Masked(by_hand), half_labelled(), 2, 2, **settings)
    torch.testing.assert_close(split, whole, atol=1e-5, rtol=0)
    assert all(row["loss"] > 0 for row in rows(tmp_path / "b") if row["mode"] == "train")


def test_a_window_without_labels_has_no_gradient(tmp_path):
    data = half_labelled()
    labelled = [pair for pair in data if pair[1] != -100]
    expected = trained(tmp_path / "a", lambda: Masked(True), labelled, 2, 1)
    assert_same(trained(tmp_path / "b", lambda: Masked(True), data, 2, 1), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_without_labels_is_no_divergence_under_the_configs_loss(tmp_path, device):
    def run(name, data):
        set_seed(0)
        arguments = {"model": nn.Linear(4, 3), "train_dataset": data, "eval_dataset": data, "device": device}
        options = {"loss": "CrossEntropyLoss", "train.dataloader": {"batch_size_per_gpu": 2, "shuffle": False}}
        trainer = make(tmp_path / name, options=options, arguments=arguments, optimizer={"type": "SGD", "lr": 0.5})
        return trainer.train().metrics, trainer.model.state_dict()

    assert_same(run("a", half_labelled()), run("b", [pair for pair in half_labelled() if pair[1] != -100]))


def test_a_loss_that_is_nan_with_labels_still_stops_the_run(tmp_path):
    class Spoil(Hook):
        def before_train_iter(self, trainer):
            trainer.data_batch[0].fill_(torch.nan if trainer.iter == 1 else 0)

    with pytest.raises(EngineError, match="diverged: loss was nan at iteration 2"):
        trained(tmp_path, lambda: Masked(False), half_labelled(), 2, 2, Spoil())


@pytest.mark.cuda
def test_weights_do_not_make_a_step_wait_for_the_gpu(tmp_path):
    class Forbid(Hook):
        def before_train_iter(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if trainer.iter in (2, 6) else "default")

    try:
        assert trained(tmp_path, lambda: Masked(True), half_labelled(), 2, 2, Forbid(), device="cuda")[0] > 0
    finally:
        torch.cuda.set_sync_debug_mode("default")
