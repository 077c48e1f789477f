import logging
import os

import pytest
import torch

# As in the child processes that tests start: results depend on the number of threads.
torch.set_num_threads(1)
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, before any test asks for it.


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.handler.setLevel(logging.INFO)
    logging.getLogger("engine").setLevel(logging.NOTSET)  # The manual's code sets it.


@pytest.fixture(scope="session")
def ranks():
    import forked

    with forked.serving() as found:
        yield found


def pytest_addoption(parser):
    parser.addoption("--rank-draws", type=int, default=6, help="How many jobs the property test of ranks draws.")
    parser.addoption("--draws", type=int, default=40, help="How many jobs the property test of exact resume draws.")
    parser.addoption("--all-optimizers", action="store_true", help="Sweep every optimizer, and not a sample.")
    parser.addoption("--stride", type=int, default=7, help="Long runs are killed before every n-th operation.")
    parser.addoption("--kills", type=int, default=12, help="How many SIGKILLs each kill test sends.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA; test_simulation.py runs it on the simulated GPU")
    if item.get_closest_marker("hardware") and (not torch.cuda.is_available() or "SIMULATED_GPU" in os.environ):
        pytest.skip("needs a real GPU: make test-gpu")
