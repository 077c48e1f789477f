import logging
import os
import tempfile

import pytest
import speed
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
    """`ranks(count, function, *arguments)` gives the function's result on each of `count` ranks."""
    import processes

    return processes.Ranks()


@pytest.fixture(scope="session")
def launched():
    """The same as `ranks`, but as under torchrun it is the first trainer that starts the process group."""
    import processes

    return processes.Launched()


@pytest.fixture(scope="session")
def machines():
    """`machines("aab", function, *arguments)` runs two ranks in the folder `a` and one in `b`."""
    import processes

    return processes.Machines()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    import s3

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = s3.Server(tmp_path_factory.mktemp("s3"))
        try:
            for name, value in s3.variables(f"http://{s3.HOST}:{server.port}").items():
                patch.setenv(name, value)
            server.wait_until_ready()
            yield server
        finally:
            server.stop()


@pytest.fixture
def gate(server, monkeypatch):
    """The test's S3 clients come here, and nowhere else."""
    import s3

    with s3.gate_to(server.port) as gate:
        for name, value in s3.variables(gate.url).items():
            monkeypatch.setenv(name, value)
        yield gate


@pytest.fixture
def remote(server, gate):
    from mirrors import Remote

    return Remote(server)


def pytest_addoption(parser):
    parser.addoption("--rank-draws", type=int, default=6, help="How many jobs the property test of ranks draws.")
    parser.addoption("--draws", type=int, default=40, help="How many jobs the property test of exact resume draws.")
    parser.addoption("--all-optimizers", action="store_true", help="Sweep every optimizer, and not a sample.")
    parser.addoption("--whole-sweeps", action="store_true", help="The sweeps try every member, and not a sample.")
    parser.addoption("--stride", type=int, default=5, help="Long runs are killed before every n-th operation.")
    parser.addoption("--before-fsync", action="store_true", help="Runs are killed before each fsync too.")
    parser.addoption("--kills", type=int, default=12, help="How many SIGKILLs each kill test sends.")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="datasets-")  # Where `Chat` keeps its tokens.
    config.add_cleanup(cache.cleanup)
    os.environ["HF_DATASETS_CACHE"] = cache.name
    if "TMPDIR" not in os.environ and speed.has_memory_disk():
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", speed.MEMORY_DISK)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with speed.long_lived_objects():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("long_but_first") and not item.get_closest_marker("long"):
            if item.function in seen:
                item.add_marker("long")
            seen.add(item.function)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA; test_simulation.py runs it on the simulated GPU")
    if item.get_closest_marker("hardware") and (not torch.cuda.is_available() or "SIMULATED_GPU" in os.environ):
        pytest.skip("needs a real GPU: make test-gpu")
