"""Calls a function on several ranks, each a new process. They are forked from one that has imported torch already."""

import contextlib
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import environment


class Ranks:
    def __init__(self, server):
        self._server = server

    def outcomes(self, count, function, *arguments):
        """Each rank's `result`, or `error` and `traceback`. One that was killed has neither."""
        with tempfile.TemporaryDirectory() as folder:
            torch.save((function.__module__, function.__name__, arguments), Path(folder, "call.pt"))
            print(json.dumps([count, folder, os.getcwd()]), file=self._server.stdin, flush=True)
            assert self._server.stdout.readline(), "the process that forks the ranks has died"
            files = [Path(folder, f"{rank}.pt") for rank in range(count)]
            return [torch.load(file, weights_only=False) if file.exists() else {} for file in files]

    def __call__(self, count, function, *arguments):
        """Each rank's result."""
        outcomes = self.outcomes(count, function, *arguments)
        print(*dict.fromkeys(each["traceback"] for each in outcomes if "error" in each), sep="\n", end="")
        assert all("result" in each for each in outcomes)
        return [each["result"] for each in outcomes]

    def errors(self, count, function, *arguments):
        return [each.get("error", "") for each in self.outcomes(count, function, *arguments)]


class Machines(Ranks):
    """In place of a count it takes a letter for each rank: the folder that is its machine."""

    def outcomes(self, homes, function, *arguments):
        variables = {name: value for name, value in os.environ.items() if name.upper().startswith(("AWS_", "NO_PROXY"))}
        return super().outcomes(len(homes), _at_home, homes, variables, function, *arguments)


def _at_home(homes, variables, function, *arguments):
    home = Path(homes[int(os.environ["RANK"])]).absolute()
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    os.environ.update(variables, GROUP_RANK=home.name, TMPDIR=str(home / "tmp"))
    tempfile.tempdir = None
    os.chdir(home)
    return function(*arguments)


@contextlib.contextmanager
def serving(*modules):
    """The ranks inherit `modules` too."""
    variables = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__, *modules], env=variables, text=True, **pipes) as server:
        yield Ranks(server)


def _be_rank(rank, count, folder):
    os.dup2(2, 1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    try:
        module, name, arguments = torch.load(folder / "call.pt", weights_only=False)
        if count > 1:
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=count)
        outcome = {"result": getattr(importlib.import_module(module), name)(*arguments)}
    except BaseException as error:
        outcome = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    torch.save(outcome, folder / f"{rank}.pt")


def _serve():
    import torch._dynamo
    import torch.distributed.fsdp  # noqa: F401

    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        count, folder, place = json.loads(line)
        children = []
        for rank in range(count):
            if not (child := os.fork()):
                try:
                    os.chdir(place)
                    _be_rank(rank, count, Path(folder))
                finally:
                    os._exit(0)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
        print("done", flush=True)


if __name__ == "__main__":
    _serve()
