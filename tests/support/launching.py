"""Starts processes for the tests on several ranks, on loopback alone, and leaves none behind."""

import contextlib
import os
import subprocess

import psutil
from filelock import FileLock
from jobs import environment

LIMIT = 900


@contextlib.contextmanager
def started(command, log, **variables):
    variables = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PET_LOCAL_ADDR="127.0.0.1", **variables)
    if variables.get("TEST_DEVICE") != "cuda":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    with open(log, "w") as output:
        process = subprocess.Popen(list(map(str, command)), env=variables, stdout=output, stderr=output, cwd=log.parent)
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def run(command, log, status=0, **variables):
    with started(command, log, **variables) as process:
        assert process.wait(LIMIT) == status, log.read_text()[-4000:]


def once(tmp_path_factory, name, fill):
    """A folder that `fill` has filled once, however many of pytest-xdist's workers ask for it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            fill(folder)
            (folder / "filled").touch()
    assert (folder / "filled").exists(), f"The launch failed in another test. Its logs are in {folder}."
    return folder
