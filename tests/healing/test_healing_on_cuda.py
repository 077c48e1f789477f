"""RollbackHook on CUDA."""

import pytest
import torch
from faults import HEAL, assert_same_end, flip, spoil
from jobs import make

from engine import Hook

pytestmark = pytest.mark.cuda


def trained(folder, options):
    options = {"train.deterministic": True, **options}
    return make(folder, options=options, arguments={"device": "cuda"}).train().skipped_iters


def test_a_healed_run_has_the_bits_of_one_that_skips():
    options = {"train.optimizer.options.cumulative_iters": 2}
    assert trained("run", {**options, "train.hooks": [spoil(4), flip(14, factor="nan"), HEAL]}) == [[3, 4]]
    trained("calm", {**options, "train.skip_iters": [[3, 4]]})
    assert_same_end("run", "calm")


class Waits(Hook):
    """The simulation counts the reads of one number. It copies for its own kernels, so copies are counted here."""

    def __init__(self):
        self.counts, self.copies = [], 0
        for name in ("tolist", "cpu"):
            setattr(torch.Tensor, name, self._counting(getattr(torch.Tensor, name)))

    def _counting(self, method):
        def counted(tensor):
            self.copies += tensor.is_cuda
            return method(tensor)

        return counted

    def before_train_iter(self, trainer):
        from simulated_cuda import native

        self.counts.append(native.waits() + self.copies)


def waits(parallel, options):
    options = {"train.parallel.type": parallel, "train.logging": False, "train.max_iters": 5, **options}
    make("run", counter := Waits(), options=options, arguments={"device": "cuda"}, hooks=["RollbackHook"]).train()
    return counter.counts[4] - counter.counts[2]


@pytest.mark.parametrize(("count", "parallel"), [(1, "ddp"), (2, "fsdp")])
@pytest.mark.parametrize("options", [{}, {"train.dataloader.global_batch_size": 8}])
def test_it_waits_for_the_device_once_an_update(ranks, count, parallel, options):
    if torch.cuda.get_device_name() != "Simulated GPU":
        pytest.skip("only the simulation counts its waits")
    assert ranks(count, waits, parallel, options) == [2] * count
