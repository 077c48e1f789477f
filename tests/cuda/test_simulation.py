"""Runs tests again in a Python that has the simulated GPU."""

import os
import re
import subprocess
import sys
import warnings

import gpus
import pytest
from filelock import FileLock
from jobs import ROOT, TESTS

pytestmark = pytest.mark.long

# Collecting the other files would import every library that the suite uses.
FILES = [file for file in sorted(TESTS.rglob("test_*.py")) if re.search(r"mark\.cuda", file.read_text())]
SELECTIONS = {
    "the CUDA tests": ["-m", "cuda", *FILES],
    "the property test": ["tests/exactness/test_resume_property.py", "--draws", "16"],
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if reason := gpus.why_not_simulated():
        warnings.warn(f"The tests on the simulated GPU were skipped: {reason}.", stacklevel=1)
        pytest.skip(reason)
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # Workers share one build.
    with FileLock(folder / "device.lock"):
        if not (folder / "device.so").exists():
            gpus.build(folder)
    return folder


@pytest.mark.parametrize("name", SELECTIONS)
def test_they_pass_on_the_simulated_gpu(built, tmp_path, name):
    variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    variables |= gpus.variables(built) | ({"TEST_DEVICE": "cuda"} if name == "the property test" else {})
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    done = subprocess.run(
        [*command, *SELECTIONS[name]], cwd=ROOT, env=variables, capture_output=True, text=True, check=False
    )
    print(summary := done.stdout.splitlines()[-1])
    assert done.returncode == 0, done.stdout[-8000:]
    assert re.match(r"\d+ passed", summary)
    assert "skipped" not in summary
