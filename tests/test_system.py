import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from conrod import system
from conrod.errors import ConrodError, DeviceError, InputError

MB = 1 << 20
RETURN_42 = {"x86_64": bytes.fromhex("b82a000000c3"), "aarch64": bytes.fromhex("40058052c0035fd6")}


class Machine:
    """A made-up /proc and /sys with sixteen processors."""

    def __init__(self, root):
        self.root = root

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def join_cgroup2(self, group):
        self.write("proc/self/cgroup", f"0::{group}")
        self.write("proc/self/mountinfo", f"30 20 0:26 / {self.root}/cgroup rw shared:4 - cgroup2 cgroup2 rw")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("CONROD_THREADS", raising=False)
    monkeypatch.setattr(system, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(system, "_CPUS", tmp_path / "cpus")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    return Machine(tmp_path)


def permissions_at(address):
    with open("/proc/self/maps") as lines:
        for line in lines:
            span, permissions = line.split()[:2]
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                return permissions
    return None


def is_mapped(path):
    with open("/proc/self/maps") as maps:
        return str(path) in maps.read()


def test_threads_follow_the_environment(monkeypatch):
    monkeypatch.setenv("CONROD_THREADS", " 37 ")
    assert system.default_threads() == 37


@pytest.mark.parametrize("setting", ["0", "-2", "two", "1.5", "²"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("CONROD_THREADS", setting)
    with pytest.raises(InputError, match=f"CONROD_THREADS.*{setting}"):
        system.default_threads()


def test_threads_are_the_affinity_where_nothing_else_is_known(machine):
    assert system.default_threads() == 16


def test_sibling_threads_count_once(machine, monkeypatch):
    for cpu in range(16):
        machine.write(f"cpus/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}")
    assert system.default_threads() == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 8, 1})
    assert system.default_threads() == 2


@pytest.mark.parametrize(("quota", "threads"), [("350000", 3), ("50000", 1), ("max", 16), ("6400000", 16)])
def test_an_ancestors_quota_applies(machine, quota, threads):
    machine.join_cgroup2("/pod/job")
    machine.write("cgroup/pod/job/cpu.max", "max 100000")
    machine.write("cgroup/pod/cpu.max", f"{quota} 100000")
    assert system.default_threads() == threads


@pytest.mark.parametrize(("quota", "threads"), [("400000", 4), ("-1", 16)])
def test_version_1_quota_in_a_container(machine, quota, threads):
    machine.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc/job")
    machine.write("proc/self/mountinfo", f"1 2 0:3 /docker/abc {machine.root}/cpu rw - cgroup cgroup rw,cpu,cpuacct")
    machine.write("cpu/job/cpu.cfs_quota_us", quota)
    machine.write("cpu/job/cpu.cfs_period_us", "100000")
    assert system.default_threads() == threads


def test_the_memory_limit_is_checked_before_allocating(machine):
    assert system.available_memory_bytes() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine.join_cgroup2("/pod/job")
    machine.write("cgroup/pod/job/memory.max", "max")
    machine.write("cgroup/pod/memory.max", 100 * MB)
    assert system.available_memory_bytes() == 100 * MB
    with pytest.raises(DeviceError, match="may use 104,857,600"):
        system.allocate_pages(101 * MB)


def test_processor_facts(machine):
    assert system.processor() == ("", "", 0, frozenset())
    assert (system.data_cache_bytes(), system.cache_line_bytes()) == ({}, None)

    machine.write("proc/cpuinfo", "vendor_id\t: V\ncpu family\t: 25\nmodel name\t: A: B\nflags\t: a b\n\nflags\t: c")
    for index, (level, kind, size) in enumerate(
        [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "2048K")]
    ):
        for name, value in {"level": level, "type": kind, "size": size, "coherency_line_size": 128}.items():
            machine.write(f"cpus/cpu0/cache/index{index}/{name}", value)
    assert system.processor() == ("A: B", "V", 25, {"a", "b"})
    assert (system.data_cache_bytes(), system.cache_line_bytes()) == ({1: 48 << 10, 2: 2 * MB}, 128)


@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize("size", [0, 1, 3 * MB + 5])
def test_pages_are_aligned_zero_and_writable(size, huge):
    pages = system.allocate_pages(size, huge=huge)
    assert pages.address % (2 * MB if huge else system.PAGE_BYTES) == 0
    assert pages.size == size
    assert pages.view == bytes(size)
    ctypes.memset(pages.address, 7, size)
    assert pages.view == b"\7" * size


@pytest.mark.parametrize("size", [1 << 60, 1 << 70])
def test_impossible_sizes_are_device_errors(size, monkeypatch):
    monkeypatch.setattr(system, "available_memory_bytes", lambda: 1 << 80)
    with pytest.raises(DeviceError, match="bytes of memory"):
        system.allocate_pages(size)


@pytest.fixture
def data_file(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(np.random.default_rng(0).bytes(3 * MB + 11))
    return path


def test_a_mapped_file_is_aligned_and_read_only(data_file):
    with data_file.open("rb") as file:
        pages = system.map_file(file.fileno(), MB, 2 * MB + 11)
    assert pages.address % (2 * MB) == 0
    assert pages.view.readonly
    assert bytes(pages.view) == ctypes.string_at(pages.address, pages.size) == data_file.read_bytes()[MB:]


@pytest.mark.parametrize(("offset", "size"), [(0, 4 * MB), (1, 10)])
def test_a_range_that_cannot_be_mapped_is_refused(data_file, offset, size):
    with data_file.open("rb") as file, pytest.raises(DeviceError, match="cannot map"):
        system.map_file(file.fileno(), offset, size)


def test_pages_go_when_closed_or_collected_but_not_from_under_an_array(data_file):
    with data_file.open("rb") as file:
        pages = system.map_file(file.fileno(), 0, MB)
        assert is_mapped(data_file)
        pages.close()
        pages.close()
        assert not is_mapped(data_file)

        pages = system.map_file(file.fileno(), 0, MB)
        del pages
        gc.collect()
        assert not is_mapped(data_file)

        pages = system.map_file(file.fileno(), 0, MB)
        array = np.frombuffer(pages.view, np.uint8)
        pages.close()
        assert array.tobytes() == file.read(MB)
        del array
        assert not is_mapped(data_file)


def test_executable_pages_run_and_are_not_writable():
    pages = system.executable_pages(RETURN_42[system.architecture()])
    assert ctypes.CFUNCTYPE(ctypes.c_int)(pages.address)() == 42
    assert permissions_at(pages.address) == "r-xp"
    assert pages.view.readonly


def test_c_functions():
    assert ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(system.c_function_address("cbrtf"))(8) == 2
    assert "x" in permissions_at(system.c_function_address("pthread_create"))
    with pytest.raises(ConrodError, match="no_such_function"):
        system.c_function_address("no_such_function")


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True, timeout=60).stdout


def test_a_forked_child_is_told_and_has_its_own_pages():
    source = """
import os
from conrod import system
pages = system.allocate_pages(1)
system.after_fork_in_child(lambda: pages.view.__setitem__(0, 9))
if os.fork() == 0:
    os._exit(pages.view[0])
print(os.waitstatus_to_exitcode(os.wait()[1]), pages.view[0])
"""
    assert run_python(source).split() == ["9", "0"]


def test_the_peak_outlasts_memory_that_was_released():
    source = """
import os
from conrod import system
blocks = [bytearray(b"x") * 50_000 for _ in range(1000)]
del blocks[:-1]  # The last block pins the top of the heap, so free() alone returns nothing.
system.release_free_memory()
print(system.peak_memory_bytes(os.getpid()) - system.resident_memory_bytes(os.getpid()))
"""
    assert 40 * MB < int(run_python(source)) < 60 * MB


def test_pause_and_resume():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        system.pause_process(child.pid)
        paused = os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        system.resume_process(child.pid)
        resumed = os.waitid(os.P_PID, child.pid, os.WCONTINUED)
    assert (paused.si_status, resumed.si_status) == (signal.SIGSTOP, signal.SIGCONT)
    with pytest.raises(ProcessLookupError):
        system.peak_memory_bytes(child.pid)


def test_a_child_dies_with_its_parent():
    # The child shares the pipe that is read here, so were it to live, its word would arrive.
    source = """
import subprocess, sys
from conrod import system
command = [sys.executable, "-c", "import time; time.sleep(20); print('survived')"]
subprocess.Popen(command, preexec_fn=system.die_with_parent)
"""
    assert run_python(source) == ""


def test_a_files_signature_follows_its_changes(data_file):
    with data_file.open("ab", buffering=0) as file:
        before = system.file_signature(file.fileno())
        assert system.file_signature(file.fileno()) == before
        file.write(b"!")
        after = system.file_signature(file.fileno())
    assert (after.inode, after.size) == (data_file.stat().st_ino, before.size + 1)


def test_processes_take_turns_until_one_ends_or_patience_does():
    name = f"test {os.getpid()}"
    script = f"from conrod import system\nwith system.taking_turns({name!r}, 60):\n print(flush=True); input()"
    has_entered = threading.Event()

    def enter(patience_seconds):
        with system.taking_turns(name, patience_seconds):
            has_entered.set()

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        enter(0.01)
        has_entered.clear()
        threading.Thread(target=enter, args=(600,), daemon=True).start()
        assert not has_entered.wait(0.2)
        holder.kill()
    assert has_entered.wait(60)
