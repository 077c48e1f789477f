"""Research code that declares none of its state resumes exactly."""

import signal

import paper_jobs
import pytest
from jobs import assert_same, contents
from processes import new_python, python


@pytest.mark.long_but_first
@pytest.mark.parametrize("name", paper_jobs.JOBS)
def test_a_papers_method_is_exact_after_sigterm_and_after_sigkill(name):
    script = paper_jobs.__file__
    assert python(script, name, "unbroken").returncode == 0
    assert python(script, name, "stopped", "SIGTERM", 13).returncode == 128 + signal.SIGTERM
    assert python(script, name, "stopped", "SIGKILL", 26).returncode == -signal.SIGKILL
    assert "began at 24" in python(script, name, "stopped").stdout
    assert_same(contents("stopped"), contents("unbroken"))


@pytest.mark.long
def test_so_it_is_in_interpreters_that_share_nothing():
    script = paper_jobs.__file__
    assert python(script, "dino", "unbroken").returncode == 0
    assert new_python(script, "dino", "stopped", "SIGKILL", 14, PYTHONHASHSEED="1").returncode == -signal.SIGKILL
    assert "began at 12" in new_python(script, "dino", "stopped", PYTHONHASHSEED="2").stdout
    assert_same(contents("stopped"), contents("unbroken"))
