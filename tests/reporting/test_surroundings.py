"""Terminals, log files, notebooks and threads."""

import contextlib
import fcntl
import logging
import os
import pty
import re
import signal
import struct
import sys
import termios
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import Crash, Probe, assert_same, make, state_of

from engine import Hook
from engine.hooks.tracking import progress

BAR = re.compile(r"epoch \d  \d+/30")


@pytest.fixture(autouse=True)
def _a_frame_for_each_iteration(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_FRAMES", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("COLUMNS", raising=False)


@contextlib.contextmanager
def without_log_handlers():
    """As in a script. pytest has handlers of its own."""
    found, logging.root.handlers = logging.root.handlers, []
    try:
        yield
    finally:
        logging.root.handlers = found


@contextlib.contextmanager
def terminal(columns):
    """Standard output and error on a real pty. Afterwards `text` is what the terminal was sent."""
    master, slave = pty.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    chunks, result = [], types.SimpleNamespace()

    def drain():
        with contextlib.suppress(OSError):
            while chunk := os.read(master, 65536):
                chunks.append(chunk)

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        with (
            open(slave, "w", buffering=1) as stream,
            contextlib.redirect_stderr(stream),
            contextlib.redirect_stdout(stream),
            without_log_handlers(),
        ):
            yield result
    finally:
        reader.join()
        os.close(master)
        result.text = b"".join(chunks).decode()


def screen(text):
    """The lines that stay on a terminal."""
    lines, column = [""], 0
    for token in re.findall(r"\x1b\[[\d?]*\w|.", text, re.S):
        if token == "\n":
            lines.append("")
        elif token == "\r":
            column = 0
        elif token in ("\x1b[K", "\x1b[2K"):
            lines[-1] = lines[-1][:column] if token == "\x1b[K" else ""
        elif token[0] != "\x1b":
            lines[-1] = lines[-1][:column].ljust(column) + token + lines[-1][column + 1 :]
            column += 1
    return [line for line in lines if line]


def frames(text):
    parts = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d?]*\w", "\r", text))
    return [part for part in parts if re.match(r"([#-]+  )?(epoch \d  )?\d+/30", part)]


class Chatter(Hook):
    def after_train_iter(self, trainer):
        if trainer.iter == 3:
            print("[/bold] :smile: half", end="", flush=True)
        if trainer.iter == 5:
            print(" a line")


@pytest.mark.parametrize("columns", [100, 24, 10])
def test_the_bar_fits_the_terminal_and_leaves_only_the_log(columns):
    with terminal(columns) as seen:
        make("run").train()
    assert len(frames(seen.text)) >= 30
    assert max(map(len, frames(seen.text))) < columns
    assert "30/30" in frames(seen.text)[-1]
    lines = screen(seen.text)
    assert not [line for line in lines if frames(line)]
    assert sum(line.startswith("train epoch") for line in lines) == 3
    assert lines[-1] == "Finished after 30 iterations (max_epochs)."


def test_between_frames_the_hook_calls_no_other_module_and_the_last_iteration_is_still_drawn(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_FRAMES", 3600)
    files_by_step = []

    class Watched(progress.ProgressHook):
        def after_train_iter(self, trainer):
            files = set()
            found = sys.getprofile()
            sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
            super().after_train_iter(trainer)
            sys.setprofile(found)
            files_by_step.append(files)

    with terminal(80) as seen:
        make("run", Watched(), progress=False).train()
    assert [re.search(r"\d+/30", frame)[0] for frame in frames(seen.text)] == ["1/30", "30/30"]
    assert files_by_step[1:-1] == [{progress.__file__}] * 28


def test_what_the_user_prints_under_the_bar_stays_as_it_is():
    with terminal(80) as seen:
        make("run", Chatter()).train()
    assert "[/bold] :smile: half a line" in screen(seen.text)


def test_the_users_own_log_handler_does_not_write_into_the_bar():
    with terminal(80) as seen:
        logging.root.handlers = [logging.StreamHandler(sys.stderr)]
        make("run").train()
    assert frames(seen.text)
    assert sum(line.startswith("train epoch") for line in screen(seen.text)) == 3


def test_a_crash_takes_the_bar_down_and_gives_the_streams_back():
    with terminal(80) as seen:
        streams = sys.stdout, sys.stderr
        with pytest.raises(Crash):
            make("run", Probe(15)).train()
        assert (sys.stdout, sys.stderr) == streams
    assert frames(seen.text)
    assert not [line for line in screen(seen.text) if frames(line)]


def test_a_terminal_that_hangs_up_does_not_end_the_run():
    master, slave = pty.openpty()

    class HangUp(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 2:
                os.close(master)

    trainer = make("run", HangUp())
    with contextlib.suppress(OSError), open(slave, "w") as stream, contextlib.redirect_stderr(stream):
        trainer.train()
    assert trainer.iter == 30


def test_a_dumb_terminal_gets_no_bar(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    with terminal(80) as seen:
        make("run").train()
    assert "\x1b" not in seen.text
    assert not frames(seen.text)


def test_a_log_file_gets_plain_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with open("out.log", "w") as file, contextlib.redirect_stderr(file), without_log_handlers():
        make("run").train()
    text = (tmp_path / "out.log").read_bytes().decode()
    assert text.count("\ntrain epoch") == 3
    assert not re.search(r"[\x1b\r]", text)
    assert not BAR.search(text)


@pytest.mark.parametrize(("end", "epoch"), [(12, 2), (20, 2), (30, 3)])
def test_a_notebook_gets_one_display_that_ends_where_the_run_did(monkeypatch, end, epoch):
    displays = []

    def display(content, raw, display_id):
        displays.append(shown := [content])
        return types.SimpleNamespace(update=lambda content, raw: shown.append(content))

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    make("run", Probe(end, "stop")).train()
    [shown] = displays
    assert len(shown) >= end
    assert shown[-1]["text/plain"] == f"epoch {epoch}  {end}/30"
    assert f'<progress value="{end}" max="30">' in shown[-1]["text/html"]


def test_a_run_off_the_main_thread_crashes_and_resumes_to_the_same_bits():
    (unbroken := make("unbroken")).train()
    probe = Probe()
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(Crash):
            pool.submit(make("run", Probe(15)).train).result()
        resumed = make("run", probe, resume=True)
        pool.submit(resumed.train).result()
    assert probe.started_at == 10
    assert_same(state_of(resumed), state_of(unbroken))


def process_settings():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return (
        {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)},
        {
            name: (list(each.handlers), each.level, each.propagate)
            for name, each in loggers.items()
            if name in ("", "engine")
        },
        (sys.stdout, sys.stderr, sys.excepthook, logging.getLoggerClass(), logging.root.manager.disable),
    )


@pytest.mark.parametrize(("how", "raised"), [("stop", None), ("crash", Crash), ("SIGTERM", SystemExit)])
def test_signal_handlers_and_logging_are_left_as_they_were_found(how, raised):
    received = []
    original = signal.signal(signal.SIGTERM, lambda *_: received.append("ours"))
    logging.getLogger("engine")
    try:
        found = process_settings()
        with pytest.raises(raised) if raised else contextlib.nullcontext():
            make("run", Probe(5, how)).train()
        assert process_settings() == found
        assert not received
    finally:
        signal.signal(signal.SIGTERM, original)
