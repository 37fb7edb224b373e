"""What only a process of its own can show: signals, pipes, terminals and imports."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

CONROD = [sys.executable, "-m", "conrod"]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "conrod", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return set(re.findall(r"\| +([\w.]+)$", log, re.MULTILINE))


def test_help_and_a_cached_run_import_no_compiler(conrod):
    compiler = {"onnx", "llvmlite", "conrod.passes", "conrod.planning", "conrod.frontends"}
    assert conrod("run", "relu.onnx").status == 0
    for_run = imported_by("run", "relu.onnx")
    assert "conrod.inspect.job" in for_run
    assert not for_run & compiler
    assert not imported_by("--help") & {*compiler, "conrod.inspect"}


def test_a_broken_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ending = subprocess.run([*CONROD, "cache", "info"], stdout=pipe, stderr=subprocess.PIPE)
    assert (ending.returncode, ending.stderr) == (1, b"")


def test_a_full_stdout_is_reported_once():
    with open("/dev/full", "wb") as full:
        ending = subprocess.run([*CONROD, "cache", "info"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ending.returncode, ending.stderr) == (1, "conrod: error: [Errno 28] No space left on device\n")


@contextmanager
def waiting_for_a_model(stderr):
    """Yields a run, and the pipe that it reads its model from. So it is slow for exactly as long as a test likes."""
    os.mkfifo("slow.onnx")
    with subprocess.Popen(
        [*CONROD, "run", "slow.onnx", "-o", "out.npz"],
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
    ) as child:
        try:
            with open(writing_end("slow.onnx", child), "wb") as pipe:
                yield child, pipe
        finally:
            child.kill()


def writing_end(fifo, reader):
    """A blocking open would wait for ever for a reader that has died."""
    while reader.poll() is None:
        with suppress(OSError):
            return os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
        time.sleep(0.01)
    pytest.fail(f"the command ended early: {reader.communicate()}")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_it_quietly(number, status):
    with waiting_for_a_model(subprocess.PIPE) as (child, pipe):
        child.send_signal(number)
        pipe.close()  # A signal that comes just before the read does not end it.
        assert child.communicate(timeout=60) == (b"", b"")
    assert child.returncode == status
    assert not Path("out.npz").exists()


def test_slow_work_shows_progress_on_a_terminal_and_none_on_stdout():
    screen, terminal = pty.openpty()
    with waiting_for_a_model(terminal) as (child, pipe):
        shown = b""
        while b"Opening the model" not in shown:
            assert select.select([screen], [], [], 60)[0], shown
            shown += os.read(screen, 1 << 16)
        pipe.write(Path("relu.onnx").read_bytes())
        pipe.close()
        out, _ = child.communicate(timeout=60)
    os.close(screen)
    os.close(terminal)
    assert child.returncode == 0
    assert out.startswith(b"Inputs are seeded random values")
    assert b"\x1b" not in out
