"""The process from which `processes.py` forks the others. It imports torch and the engine, and runs nothing.

It answers one request at a time, each a line of JSON:

    {"folder", "cwd", "variables", "preload"}   import the modules in `preload`, fork, and answer with the child's id
    {"poll": id}                                answer with the child's exit status, or null while it runs

The folder has the child's standard streams and its task: a Python command line, or a function to call.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

import speed

# What a trainer or the command line imports on first use.
WARM = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "jobs", "engine.cli"]


def end_fork(status):
    """Ends a forked process at once. Taking down an interpreter that has imported torch is slow."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        speed.save_coverage()
    finally:
        os._exit(status)


def preload(names):
    names = [name for name in names if name not in sys.modules]
    if names:
        with speed.long_lived_objects():
            for name in names:
                with contextlib.suppress(Exception):  # The child meets the error again, and reports it.
                    importlib.import_module(name)
        speed.save_coverage()  # Else each child would write the imports' lines again.


def serve():
    """Returns only in a child, with the request that it is to serve."""
    with open(os.dup(0)) as requests, open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What an import prints is no answer.
        preload(WARM)
        for line in requests:
            request = json.loads(line)
            if "poll" in request:
                has_ended, status = os.waitpid(request["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if has_ended else None
            else:
                preload(request["preload"])
                gc.freeze()
                answer = os.fork()
                if not answer:
                    return request
            print(json.dumps(answer), file=answers, flush=True)
    sys.exit()


def become_new_process(folder, cwd, variables):
    """Takes on the streams, folder and variables that were asked for, and random states of its own."""
    import numpy as np
    import torch

    os.setsid()
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        with open(folder / name, "a" if number else "r") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[1:1] = [each for each in variables["PYTHONPATH"].split(os.pathsep) if each not in sys.path]
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()


def run_program(first, *rest):
    """Does what `python first *rest` would. The interpreter then exits as usual, with its threads and `atexit`."""
    if first == "-m":
        sys.argv = list(rest)
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.path.insert(0, "")
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
        runpy.run_path(first, run_name="__main__")


def run_function(function, arguments, rendezvous):
    """Calls it, in a process group if `rendezvous` says where that meets. Returns its result or its error."""
    import torch
    import torch.distributed as dist

    try:
        if rendezvous:
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
            dist.init_process_group(backend, init_method=rendezvous, **place)
        return {"result": function(*arguments)}
    except BaseException as error:
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def run_task(folder):
    """Runs the function or the command line in the folder's `task.pt`. A function leaves `outcome.pt` there."""
    import torch

    task = torch.load(Path(folder, "task.pt"), weights_only=False)
    if callable(task[0]):
        torch.save(run_function(*task), Path(folder, "outcome.pt"))
        end_fork(0)
    if "triton" in sys.modules:  # It would report its frozen objects as leaks.
        atexit.register(gc.unfreeze)
    run_program(*task)


if __name__ == "__main__":
    request = serve()
    become_new_process(Path(request["folder"]), request["cwd"], request["variables"])
    run_task(request["folder"])
