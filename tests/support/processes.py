"""Runs functions, ranks, Python programs and shell scripts in other processes, and leaves none of them behind.

Importing torch and the engine takes seconds, so most processes are forked from one that has done so (`fork_server.py`):

    call(function, *arguments)              a function's result in another process
    ranks(2, function, *arguments)          its result on each of two ranks; `ranks` is a fixture, see `Ranks`
    engine("train", "job.json")             the command line, as `subprocess.run` would report it
    python("-c", code)                      any program, likewise
    with forked_python("job.py") as job:    the same, while the test goes on

Forks share their hash seed and their imports, which hides some faults. These really start a program:

    new_python("-c", code)                  a new interpreter
    call_in_new_python(function, ...)       a function's result in one
    in_new_pythons(2, function, ...)        its result on each of two such ranks
    run_script(command, log)                a launcher or a shell script
    with started(command, log) as job:      the same, while the test goes on

Every process gets the test's folder and `jobs.environment()`. Keyword arguments in capitals add variables to it.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import SUPPORT, environment
from speed import UNTRACED

LIMIT = 900  # Seconds after which a process counts as hung.
ENGINE = [sys.executable, "-m", "engine"]
_RUN_TASK = "import fork_server, sys; fork_server.run_task(sys.argv[1])"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Nothing came of {seconds} s of waiting."
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


# Forks


class _Server:
    """The test's end of `fork_server.py`: each request is a line of JSON, and so is its answer."""

    def __init__(self, device):
        # The usual check for a GPU starts its driver, which a fork could then not use.
        variables = environment(TEST_DEVICE=device, PYTORCH_NVML_BASED_CUDA_CHECK="1")
        command = [sys.executable, SUPPORT / "fork_server.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=variables, cwd=SUPPORT, text=True, **pipes)
        atexit.register(self._stop)

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "The fork server has died."
        return json.loads(answer)

    def _stop(self):
        with self._process:
            self._process.kill()


_server = functools.cache(_Server)  # One for each TEST_DEVICE, which `jobs.py` reads when it is imported.


class Fork:
    """A child of the fork server, with the methods of `subprocess.Popen`. It leads a process group of its own.

    `stdout` and `stderr` are what it has written so far. Leaving its `with` block kills what is left of the group.
    """

    def __init__(self, task, *, cwd=".", input="", **variables):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        for name, content in {"stdin": input, "stdout": "", "stderr": ""}.items():
            (self._folder / name).write_text(content)
        preload = []
        if callable(task[0]):
            preload = [getattr(task[0], "func", task[0]).__module__]  # It may be a `partial`.
        torch.save(task, self._folder / "task.pt")
        variables = environment(**variables)
        self._server = _server(variables.get("TEST_DEVICE", "cpu"))
        self.returncode = None
        self.pid = self._server.ask(
            folder=str(self._folder), cwd=os.path.abspath(cwd), variables=variables, preload=preload
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies.
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        print(self.stdout, end="")  # pytest shows it if the test fails.
        print(self.stderr, end="", file=sys.stderr)
        self._scratch.cleanup()

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask(poll=self.pid)
        return self.returncode

    def wait(self, seconds=LIMIT):
        wait_for(lambda: self.poll() is not None, seconds)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def outcome(self, seconds=LIMIT):
        """Waits for a function: its `result`, or its `error` and `traceback`. One that was killed has neither."""
        self.wait(seconds)
        file = self._folder / "outcome.pt"
        return torch.load(file, weights_only=False) if file.exists() else {}


def _results(outcomes):
    tracebacks = dict.fromkeys(each["traceback"] for each in outcomes if "error" in each)
    assert all("result" in each for each in outcomes), "\n".join(tracebacks) or "A process was killed."
    return [each["result"] for each in outcomes]


def call(function, *arguments, seconds=LIMIT):
    """The result of `function(*arguments)` in a fork. The function must be at the top of its module."""
    with Fork((function, arguments, None)) as fork:
        return _results([fork.outcome(seconds)])[0]


def forked_python(*arguments, **options):
    """Starts `python *arguments` in a fork: `-m module ...`, `-c code ...` or `script ...`. Returns the `Fork`."""
    return Fork(list(map(str, arguments)), **options)


def python(*arguments, **options):
    """Runs `python *arguments` in a fork, to its end. Returns its `returncode`, `stdout` and `stderr`."""
    with forked_python(*arguments, **options) as fork:
        return subprocess.CompletedProcess(arguments, fork.wait(), fork.stdout, fork.stderr)


def engine(*arguments, **options):
    """Runs the command line in a fork, as `python` does."""
    return python("-m", "engine", *arguments, **options)


class Ranks:
    """Calls a function on several ranks, each a new fork. The function must be at the top of its module.

    The ranks are in a process group when it begins, as in a program that calls `init_process_group` itself.
    """

    def __init__(self, **variables):
        self._variables = variables

    def __call__(self, count, function, *arguments):
        """Each rank's result."""
        return _results(self.outcomes(count, function, *arguments))

    def errors(self, count, function, *arguments):
        """Each rank's error as `Type: message`, or an empty string."""
        return [each.get("error", "") for each in self.outcomes(count, function, *arguments)]

    def outcomes(self, count, function, *arguments):
        """Each rank's `Fork.outcome`."""
        with contextlib.ExitStack() as stack:
            places = self._places(count)
            rendezvous, meeting = stack.enter_context(self._meeting(len(places)))
            forks = []
            for rank, place in enumerate(places):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(places))}
                fork = Fork((function, arguments, rendezvous), **own, **place, **meeting, **self._variables)
                forks.append(stack.enter_context(fork))
            return [fork.outcome() for fork in forks]

    def _places(self, count):
        """For each rank, the arguments of `Fork` that say where it runs."""
        return [{}] * count

    @contextlib.contextmanager
    def _meeting(self, count):
        """The `init_method` of the process group, if the fork is to start one, and more variables."""
        with tempfile.TemporaryDirectory() as folder:
            yield f"file://{folder}/store" if count > 1 else None, {}


class Launched(Ranks):
    """Ranks as torchrun leaves them: they have its variables and its store, and the first trainer starts the group."""

    @contextlib.contextmanager
    def _meeting(self, count):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "LOCAL_WORLD_SIZE": str(count)}
        yield None, variables | {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}


class Machines(Ranks):
    """Ranks that share no folder. In place of a count it takes a letter for each: the folder that is its machine."""

    def _places(self, homes):
        homes = [Path(home).absolute() for home in homes]
        for home in homes:
            (home / "tmp").mkdir(parents=True, exist_ok=True)
        return [{"cwd": home, "GROUP_RANK": home.name, "TMPDIR": str(home / "tmp")} for home in homes]


# Real starts


def new_python(*arguments, **variables):
    """Runs `python *arguments` in a new interpreter, to its end. Returns its `returncode`, `stdout` and `stderr`."""
    command = [sys.executable, *map(str, arguments)]
    text = {"text": True, "errors": "replace", "capture_output": True}
    return subprocess.run(command, env=environment(**variables), timeout=LIMIT, check=False, **text)


def call_in_new_python(function, *arguments):
    """As `call`, but the process shares nothing with another: no imports, hash seed or state of CUDA's libraries."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save((function, arguments, None), Path(folder, "task.pt"))
        done = new_python("-c", _RUN_TASK, folder)
        assert done.returncode == 0, done.stderr
        return _results([torch.load(Path(folder, "outcome.pt"), weights_only=False)])[0]


@contextlib.contextmanager
def started(command, log, **variables):
    """Starts `command` in the folder of `log`, on the CPU and on loopback. Leaving the block kills its processes.

    They don't count for coverage. These tests are about the launchers, and forked ranks run the same engine code.
    """
    log = Path(log).absolute()
    defaults = {"PYTHON": sys.executable, "PET_LOCAL_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    variables = environment(**defaults | variables) | UNTRACED
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), env=variables, stdout=output, stderr=output, cwd=log.parent)
    try:
        yield process
    finally:
        kill_family(process)


def in_new_pythons(count, function, *arguments):
    """The function's result on each of `count` ranks: new interpreters, with two threads and their own hash seeds."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    folders = [Path(f"task{rank}") for rank in range(count)]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, folder in enumerate(folders):
            folder.mkdir()
            torch.save((function, arguments, None), folder / "task.pt")
            own = {"RANK": str(rank), "PYTHONHASHSEED": str(101 + rank)}
            job = started([sys.executable, "-c", _RUN_TASK, folder], f"{folder}.log", **shared, **own)
            processes.append(stack.enter_context(job))
        for folder, process in zip(folders, processes, strict=True):
            assert process.wait(LIMIT) == 0, Path(f"{folder}.log").read_text()
    return _results([torch.load(folder / "outcome.pt", weights_only=False) for folder in folders])


def kill_family(process):
    """Kills a process of `started` and its descendants, as the loss of their machine would."""
    import psutil  # Not above: `make test-gpu` does without it.

    if process.poll() is None:
        for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def run_script(command, log, status=0, **variables):
    """Runs `command` as `started` does, and asserts the status with which it ends."""
    with started(command, log, **variables) as process:
        assert process.wait(LIMIT) == status, Path(log).read_text()[-4000:]
