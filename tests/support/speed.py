"""Spares the tests work that none of them is about. pytest's process and the fork server use it."""

import contextlib
import gc
import os
import shutil
import sys

MEMORY_DISK = "/dev/shm"
ROOM = 8 * 2**30  # Twice what the whole suite writes.
# Variables under which coverage.py leaves a new interpreter alone. Tracing nearly doubles the time of its imports.
UNTRACED = {"COVERAGE_PROCESS_CONFIG": "", "COVERAGE_PROCESS_START": ""}


@contextlib.contextmanager
def long_lived_objects():
    """Hides all that exists at the block's end from the garbage collector, which would walk torch again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def save_coverage(*, and_stop=False):
    """Writes what coverage.py has measured since the last call. It does so itself only at an orderly exit."""
    module = sys.modules.get("coverage")
    measuring = module and module.Coverage.current()
    if measuring:
        if and_stop:
            measuring.stop()
        measuring.save()


def has_memory_disk():
    """Whether the tests' folders fit in memory, where `fsync` costs nothing. Some hold programs, which must run."""
    if sys.platform != "linux" or not os.access(MEMORY_DISK, os.W_OK):
        return False
    return shutil.disk_usage(MEMORY_DISK).free > ROOM and not os.statvfs(MEMORY_DISK).f_flag & os.ST_NOEXEC
