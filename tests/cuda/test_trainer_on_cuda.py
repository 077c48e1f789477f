"""A trainer's loading and logging on a GPU. Their other tests are in files that need more than the core's packages."""

import json
from pathlib import Path

import pytest
import torch
from jobs import Points, Stream, make

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("kind", [Points, Stream])
def test_an_expanded_tensor_in_a_workers_batch_is_pinned(tmp_path, kind):
    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x, y[:1].expand(len(y))

    arguments = {"train_dataset": kind(), "data_collator": {"train": collate}, "device": "cuda"}
    trainer = make(tmp_path, arguments=arguments, dataloader={"batch_size_per_gpu": 4, "workers_per_gpu": 1})
    assert trainer.train().stop_reason == "max_epochs"


def test_the_peak_of_a_gpus_memory_is_logged():
    make("run", arguments={"device": "cuda"}).train()
    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert 0 < first["time"]["peak_gpu_bytes"] <= torch.cuda.max_memory_allocated()
