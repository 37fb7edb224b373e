"""Every call to the operating system that is not portable Python. This is the Linux port."""

import ctypes
import errno
import functools
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conrod.errors import DeviceError, InputError

PAGE_BYTES = mmap.PAGESIZE
HUGE_PAGE_BYTES = 2 << 20
REQUEST_FOR_MATRIX_UNIT = 158, 0x1023, 18  # x86-64's arch_prctl, with ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.

_PROC = Path("/proc")
_CPUS = Path("/sys/devices/system/cpu")
_MAP_FIXED = 0x10
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.005
_LARGE_ALLOCATION_BYTES = 64 << 20  # Below this, reading the limits costs more than the mapping does.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.madvise.argtypes = _libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.prctl.argtypes = [ctypes.c_int, ctypes.c_ulong]


def _read(path: Path) -> str:
    """The text of a kernel file, or nothing: sandboxes hide many of them."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _last_error() -> str:
    return os.strerror(ctypes.get_errno())


# The processor


def architecture() -> str:
    """The instruction set's family, such as "x86_64" or "aarch64"."""
    return os.uname().machine


class Processor(NamedTuple):
    """What the kernel says of the first processor. A fact that it withholds is empty or zero."""

    model_name: str
    vendor: str
    family: int
    flags: frozenset[str]


def _processor_fields() -> dict[str, str]:
    fields = {}
    with suppress(OSError), open(_PROC / "cpuinfo", errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break  # The other processors repeat this, and the kernel is slow to describe each.
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def processor() -> Processor:
    fields = _processor_fields()
    family = fields.get("cpu family", "")
    return Processor(
        model_name=fields.get("model name", ""),
        vendor=fields.get("vendor_id", ""),
        family=int(family) if family.isdecimal() else 0,
        flags=frozenset(fields.get("flags", fields.get("Features", "")).split()),
    )


@functools.cache
def may_use_matrix_unit() -> bool:
    """Asks the kernel to keep AMX's registers for this process and its forks. Until then, their use is fatal."""
    return bool(_libc.syscall(*map(ctypes.c_long, REQUEST_FOR_MATRIX_UNIT)) == 0)


def data_cache_bytes(core: int = 0) -> dict[int, int]:
    """The size of a core's data cache at each level that the kernel knows."""
    sizes = {}
    for index in (_CPUS / f"cpu{core}/cache").glob("index*"):
        level, kibibytes = _read(index / "level"), _read(index / "size").removesuffix("K")
        if _read(index / "type") != "Instruction" and level.isdecimal() and kibibytes.isdecimal() and int(kibibytes):
            sizes[int(level)] = int(kibibytes) << 10
    return sizes


def cache_line_bytes() -> int | None:
    size = _read(_CPUS / "cpu0/cache/index0/coherency_line_size")
    return (int(size) or None) if size.isdecimal() else None


def clock_ghz(core: int = 0) -> float | None:
    """A core's highest clock. A virtual machine knows only the nominal one."""
    if kilohertz := _core_number(core, "cpufreq/cpuinfo_max_freq"):
        return kilohertz / 1e6
    megahertz = _processor_fields().get("cpu MHz", "").partition(".")[0]
    return int(megahertz) / 1e3 if megahertz.isdecimal() else None


def tlb_pages() -> int | None:
    """How many small pages the TLB holds. The kernel tells this only of AMD's processors."""
    count = _processor_fields().get("TLB size", "").partition(" ")[0]
    return int(count) if count.isdecimal() else None


def _core_number(core: int, file: str) -> int:
    text = _read(_CPUS / f"cpu{core}" / file)
    return int(text) if text.isdecimal() else 0


# This process's share of the machine


def allowed_cores() -> list[int]:
    """One logical processor of each physical core that this thread may use. Where they differ, the fastest lead."""
    cores: dict[str | int, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_siblings(cpu), cpu)
    speeds = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
    return sorted(cores.values(), key=lambda core: [-_core_number(core, file) for file in speeds])


def pin_thread(core: int) -> None:
    """Keeps this thread on one core, where the system allows it."""
    with suppress(OSError):
        os.sched_setaffinity(0, {core})


def yield_core() -> None:
    """Lets another thread have this core, if one is waiting for it."""
    os.sched_yield()


def usable_cores() -> int:
    """The least of the affinity, the cgroup's quota and the physical cores."""
    return min([_allowed_physical_cores(), *_cpu_quotas()])


def default_threads() -> int:
    """CONROD_THREADS, else the usable cores."""
    setting = os.environ.get("CONROD_THREADS", "").strip()
    if not setting:
        return usable_cores()
    with suppress(ValueError):
        if int(setting) > 0:
            return int(setting)
    raise InputError(f"CONROD_THREADS must be a positive whole number, but it is {setting!r}")


def available_memory_bytes() -> int:
    """The most memory that this process could hold: the least of physical memory and the cgroup's limit."""
    limits = [
        _read(folder / name) for folder in _cgroup_folders("memory") for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES, *(int(limit) for limit in limits if limit.isdecimal())])


def _allowed_physical_cores() -> int:
    return len(set(map(_siblings, os.sched_getaffinity(0))))


def _siblings(cpu: int) -> str | int:
    return _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu


def _cpu_quotas() -> Iterator[int]:
    """Each quota in whole processors, rounded down, since a throttled thread holds up the others."""
    for folder in _cgroup_folders("cpu"):
        text = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        quota, _, period = text.partition(" ")
        if quota.isdecimal() and period.isdecimal():  # No quota is spelt "max" or "-1".
            yield max(1, int(quota) // int(period))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its visible ancestors, in both versions of the hierarchy."""
    groups = {}
    for line in _read(_PROC / "self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            groups["cgroup2"] = Path(group)
        elif controller in controllers.split(","):
            groups["cgroup"] = Path(group)

    for line in _read(_PROC / "self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        version, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if version not in groups or (version == "cgroup" and controller not in options):
            continue
        # A container mounts only a subtree, yet the process's group may be named from the top.
        root, mount_point = mount.split(" ")[3:5]
        inner = groups[version].relative_to(root) if groups[version].is_relative_to(root) else Path()
        for level in (inner, *inner.parents):
            yield mount_point / level


# Memory


class Pages:
    """A run of mapped memory.

    It is unmapped once it is closed or collected, and no array or memoryview made from `view` is left.
    A bare `address` keeps nothing alive.
    """

    def __init__(self, size: int, alignment: int, protection: int) -> None:
        """Reserve `size` zero bytes, and the rest of their last unit of alignment."""
        if size < 0:
            raise ValueError(f"cannot map {size} bytes")
        self.size = size
        self._span = -(-max(size, 1) // alignment) * alignment
        try:
            mapping = mmap.mmap(-1, self._span + alignment - PAGE_BYTES, flags=mmap.MAP_PRIVATE, prot=protection)
        except (OSError, OverflowError) as error:
            raise DeviceError(f"cannot get {size:,} bytes of memory: {error}") from error
        base: int = np.frombuffer(mapping, np.uint8).__array_interface__["data"][0]
        skipped = -base % alignment
        self.address = base + skipped
        self.view = memoryview(mapping)[skipped : skipped + size]  # The mapping's only owner.

    def close(self) -> None:
        with suppress(BufferError):  # Someone holds the view's buffer, and keeps the pages until they let go.
            self.view.release()
        self.view = memoryview(b"")
        self.address = self.size = self._span = 0

    def _ask_for_huge_pages(self) -> None:
        _libc.madvise(self.address, self._span, mmap.MADV_HUGEPAGE)  # A refusal only costs speed.


def check_memory(size: int) -> None:
    """The kernel grants more than it has, and kills the process that uses it. This refuses in time."""
    if size >= _LARGE_ALLOCATION_BYTES and size > (limit := available_memory_bytes()):
        raise DeviceError(f"cannot get {size:,} bytes of memory: this process may use {limit:,}")


def allocate_pages(size: int, *, huge: bool = False) -> Pages:
    """Private zero pages, which take memory only when touched."""
    check_memory(size)
    pages = Pages(size, HUGE_PAGE_BYTES if huge else PAGE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE)
    if huge:
        pages._ask_for_huge_pages()
    return pages


def allocate_small_pages(size: int) -> Pages:
    """The same, but never merged into huge pages."""
    pages = allocate_pages(size)
    _libc.madvise(pages.address, size, mmap.MADV_NOHUGEPAGE)
    return pages


def map_file(fd: int, offset: int, size: int) -> Pages:
    """Map part of a file read-only, at a multiple of 2 MB. The descriptor may be closed afterwards.

    The offset must be a multiple of the page size, and of 2 MB if huge pages are to be possible.
    """
    file_size = os.fstat(fd).st_size
    if offset + size > file_size:  # Touching such pages would raise SIGBUS.
        raise DeviceError(f"cannot map {size:,} bytes at offset {offset:,} of a file of {file_size:,} bytes")
    pages = Pages(size, HUGE_PAGE_BYTES, mmap.PROT_READ)
    if (
        size
        and _libc.mmap(pages.address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, offset) != pages.address
    ):
        raise DeviceError(f"cannot map {size:,} bytes at offset {offset:,} of a file: {_last_error()}")
    pages._ask_for_huge_pages()
    return pages


def executable_pages(code: bytes) -> Pages:
    """A copy of `code` that can be run."""
    pages = allocate_pages(len(code))
    pages.view[:] = code
    make_executable(pages)
    return pages


def make_executable(pages: Pages) -> None:
    """Trade the right to write these pages for the right to run them."""
    pages.view = pages.view.toreadonly()
    if _libc.mprotect(pages.address, pages.size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise DeviceError(f"this system does not let Conrod run the code that it generates: {_last_error()}")
    if architecture() == "aarch64":
        # Without libgcc there is still the kernel's own flush of a page that first becomes executable.
        with suppress(OSError):
            clear_cache = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]
            clear_cache(ctypes.c_void_p(pages.address), ctypes.c_void_p(pages.address + pages.size))


def release_free_memory() -> None:
    """Hand the C heap's free pages back to the system, where the C library can."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


# The C library


class MissingFunction(DeviceError, LookupError):
    """Generated code calls a function that the C library does not have."""


@functools.cache
def c_function_address(name: str) -> int:
    """The address of a function in libc, libm or pthreads."""
    for library in (None, "libm.so.6", "libpthread.so.0"):  # None is whatever the interpreter was linked with.
        with suppress(OSError, AttributeError):
            if address := ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value:
                return address
    raise MissingFunction(f"the C library has no function named {name!r}")


# Processes


def after_fork_in_child(callback: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=callback)


def around_fork(before: Callable[[], object], in_parent: Callable[[], object], in_child: Callable[[], object]) -> None:
    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers of Ctrl-C and of termination wait until the end. They only ever run in the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: dict[int, None] = {}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.setdefault(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def die_with_parent() -> None:
    """Have this process killed when the thread that started it ends. Fit for `preexec_fn`."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def pause_process(pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)


def resume_process(pid: int) -> None:
    os.kill(pid, signal.SIGCONT)


def peak_memory_bytes(pid: int) -> int:
    """The most that a live process has had resident, mapped files included."""
    return _status_bytes(pid, "VmHWM:")


def resident_memory_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmRSS:")


def _status_bytes(pid: int, field: str) -> int:
    for line in _read(_PROC / f"{pid}/status").splitlines():
        if line.startswith(field):
            return int(line.split()[1]) << 10
    raise ProcessLookupError(f"process {pid} is not running")


@contextmanager
def taking_turns(name: str, patience_seconds: float) -> Iterator[None]:
    """With this user's other threads and processes that give the same name. After too long a wait, it goes ahead.

    The lock is an abstract address, on which nothing listens. It leaves no file, and ends with its process.
    """
    import socket  # Late, as few programs need it.

    deadline = time.monotonic() + patience_seconds
    with ExitStack() as held:
        while time.monotonic() < deadline:
            try:
                lock = held.enter_context(socket.socket(socket.AF_UNIX))
                lock.bind(f"\0conrod {os.geteuid()} {name}")
                break
            except OSError as error:
                held.close()
                if error.errno != errno.EADDRINUSE:
                    break
                time.sleep(_POLL_SECONDS)
        yield


# Files


class FileSignature(NamedTuple):
    """Changes when a file does. A program can set `mtime_ns` back, but not `ctime_ns`."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def file_signature(fd: int) -> FileSignature:
    status = os.fstat(fd)
    return FileSignature(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def names_in(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Those of the files that end so, in any case, and are not hidden. A folder that cannot be listed has none."""
    with suppress(OSError):
        return sorted(name for name in os.listdir(folder) if name.lower().endswith(suffixes) and name[0] != ".")
    return []


def read_at(fd: int, offset: int, size: int) -> bytes:
    """Up to `size` bytes of a file, leaving its position where it is."""
    return os.pread(fd, size, offset)


def read_file(fd: int) -> memoryview:
    """A private copy of a file, which unlike a mapping survives the file's truncation."""
    size = os.fstat(fd).st_size
    view, filled = allocate_pages(size, huge=size >= HUGE_PAGE_BYTES).view, 0
    while filled < size and (count := os.preadv(fd, [view[filled:]], filled)):
        filled += count
    return view[:filled]


def path_of_descriptor(fd: int) -> Path:
    """A path that opens the same file, even after it has been deleted."""
    return _PROC / f"self/fd/{fd}"


def open_nameless(folder: Path) -> int | None:
    """A new file to write, which vanishes unless it is given a name. Not every file system has these."""
    if path_of_descriptor(0).parent.is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY | os.O_CLOEXEC, 0o666)
    return None


def give_name(fd: int, path: Path) -> None:
    """Only with a folder's descriptor does Python use `linkat`, which follows the link to the file."""
    os.link(path_of_descriptor(fd), path, src_dir_fd=fd, follow_symlinks=True)


def is_trusted_file(fd: int) -> bool:
    """Whether a file belongs to this user or to the administrator."""
    return os.fstat(fd).st_uid in (0, os.geteuid())
