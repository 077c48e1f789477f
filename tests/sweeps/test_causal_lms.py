"""`CausalLM` around each of transformers' causal architectures, on padded and on packed rows."""

import model_zoo
import pytest
import torch
from sweeping import CannotBuild, sweep
from torch.nn import functional

from engine import ConfigError, EpochBasedTrainer
from engine.data.tokens import TokenRows

pytestmark = pytest.mark.long

LENGTHS = [(5, 7, 4), (9, 3), (6, 6)]  # Of the documents in each packed row.


def document(length, seed):
    ids = torch.randint(
        model_zoo.WORDS.start, model_zoo.WORDS.stop, (length,), generator=torch.Generator().manual_seed(seed)
    )
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(torch.arange(length) < 2, -100),
        "position_ids": torch.arange(length),
    }


ROWS = [[document(length, 10 * row + place) for place, length in enumerate(each)] for row, each in enumerate(LENGTHS)]
DOCUMENTS = [each for row in ROWS for each in row]


class Documents(TokenRows):
    needs_padding = True

    def __init__(self, is_packed):
        self.has_documents = is_packed
        self.rows = [{key: torch.cat([each[key] for each in row]) for key in row[0]} for row in ROWS]
        if not is_packed:
            self.rows = [{key: each[key] for key in ("input_ids", "labels")} for each in DOCUMENTS]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    checksums = largest_ids = dict


def plain_gradients(folder):
    """Of the mean loss over the documents, each of which goes through the model by itself."""
    try:
        model = model_zoo.AUTO_CLASSES["causal"].from_pretrained(folder).train()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        logits = [model(input_ids=each["input_ids"][None], use_cache=False).logits[0, :-1] for each in DOCUMENTS]
        functional.cross_entropy(torch.cat(logits), torch.cat([each["labels"][1:] for each in DOCUMENTS])).backward()
    except Exception as error:
        raise CannotBuild(f"it fails in a plain loop: {error!r}") from error
    return torch.cat(
        [(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in model.parameters()]
    )


@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
def test_an_update_is_that_of_the_documents_one_by_one_or_is_refused(request, is_packed):
    def check(model_type, folder):
        model = model_zoo.build("causal", model_type)
        try:
            model.save_pretrained(folder)
        except Exception as error:
            raise CannotBuild(f"the library can't save it: {error!r}") from error
        expected = plain_gradients(folder)
        train = {
            "work_dir": f"{folder}/run",
            "max_updates": 1,
            "optimizer": {"type": "SGD", "lr": 1},
            "checkpoint": False,
        }
        cfg = {
            "model": {"type": "CausalLM", "name": folder},
            "train": train | {"dataloader": {"batch_size_per_gpu": 7}},
        }
        trainer = EpochBasedTrainer(cfg=cfg, train_dataset=Documents(is_packed), device="cpu")
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        try:
            trainer.train()
        except ConfigError as error:
            if "packed row" in str(error):
                return "can't be packed"
            if "Choose a causal model" in str(error):
                return "not causal"
            raise
        found = before - torch.nn.utils.parameters_to_vector(trainer.model.parameters())
        assert (found - expected).norm() < 2e-3 * expected.norm(), (
            f"off by {(found - expected).norm() / expected.norm():.1e}"
        )
        return None

    sweep(request, "CausalLM", sorted(model_zoo.MODEL_TYPES["causal"]), check, sample=6)
