"""A hand-written loop on a GPU."""

import pytest
import torch
from jobs import Net, Points, assert_same

from engine import CheckpointManager, set_seed

pytestmark = pytest.mark.cuda


class Memory:
    """A plain object with a tensor on the GPU, which the loop adds to."""

    def __init__(self, device):
        self.total = torch.zeros(3, device=device)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def loop(folder, limit, async_save, device="cuda"):
    set_seed(0)
    model, memory, scaler = Net().to(device), Memory(device), torch.amp.GradScaler(device)
    optimizer, (x, y) = torch.optim.AdamW(model.parameters()), (each.to(device) for each in Points()[:40])
    objects = {"model": model, "optimizer": optimizer, "scaler": scaler, "memory": memory}
    with CheckpointManager(folder, interval=3, async_save=async_save, **objects) as manager:
        for iteration in range((start := manager.resume()) + 1, limit + 1):
            chosen = torch.randint(40, (8,), device=device)
            outputs = model(x[chosen], y[chosen])
            memory.total += outputs["logits"].detach().mean(0)
            optimizer.zero_grad()
            scaler.scale(outputs["loss"] * memory.total.cos().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            manager.step(iteration)
    return start, {name: each.state_dict() for name, each in objects.items()}


@pytest.mark.parametrize("async_save", [False, True])
def test_a_loop_on_a_gpu_resumes_exactly_and_also_on_the_cpu(tmp_path, async_save):
    _, expected = loop(tmp_path / "a", 12, async_save)
    loop(tmp_path / "b", 7, async_save)
    start, actual = loop(tmp_path / "b", 12, async_save)
    assert start == 6
    assert_same(actual, expected)
    assert loop(tmp_path / "b", 13, async_save, "cpu")[0] == 12
