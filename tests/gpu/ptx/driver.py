"""NVIDIA's driver as its reference describes it, for the calls that Conrod makes, over the emulator.

It has a small GPU of each generation. Where the reference leaves a choice, it takes the one that is hardest on the
caller. A call that breaks a rule fails, and is noted in `faults` too, since the caller need not look at the status.
"""

import ctypes
import itertools
import os
import re
import shutil
import subprocess
import threading
import time
import traceback
from ctypes import c_char_p, c_float, c_int, c_uint, c_uint64
from types import SimpleNamespace

from tests.gpu.ptx.machine import Module, Shape
from tests.gpu.ptx.memory import GlobalMemory
from tests.gpu.ptx.streams import Stream

OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_PTX, UNKNOWN = 2, 3, 100, 218, 999
_GPUS = ((90, 227 << 10), (86, 99 << 10), (75, 64 << 10))  # Compute capability, and local memory.
_MEMORY_BYTES = 4 << 30
_ERROR_LOG, _ERROR_LOG_BYTES, _MOST_LOCAL_BYTES = 5, 6, 8
_CLUSTER, _OVERLAP = 4, 6

faults = []
_memory, _handles, _numbers = GlobalMemory(), {}, itertools.count(16)
_calls, _thread, _process = {}, threading.local(), os.getpid()
_lock = threading.RLock()


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("local_bytes", c_uint), ("stream", c_uint64)),
        *(("attributes", ctypes.POINTER(_Attribute)), ("count", c_uint)),
    )


class _Context:
    def __init__(self, capability, local_bytes):
        self.capability, self.local_bytes = capability, local_bytes
        self.streams = []
        self.legacy = Stream(self, blocks=False)


def address_of(name):
    return ctypes.cast(_calls.get(name), ctypes.c_void_p).value or 0


def holdings():
    """The numbers of allocations, and of other things that need freeing."""
    return len(_memory.allocations), len(_handles)


def _call(*types):
    """The function returns a status, or None for success. Pointers and handles are integers."""

    def define(function):
        def guarded(*arguments):
            if os.getpid() != _process:
                return NOT_INITIALIZED
            try:
                with _lock:
                    return function(*arguments) or 0
            except Exception:
                faults.append(traceback.format_exc())
                traceback.print_exc()
                return UNKNOWN

        rest = [c_uint64] * (function.__code__.co_argcount - len(types))
        _calls[function.__name__] = ctypes.CFUNCTYPE(c_int, *types, *rest)(guarded)

    return define


def _give(pointer, value, kind=c_uint64):
    kind.from_address(pointer).value = value


def _handle(thing):
    _handles[number := next(_numbers)] = thing
    return number


def _new(pointer, **fields):
    _give(pointer, _handle(SimpleNamespace(context=_current(), **fields)))


def _stack():
    return vars(_thread).setdefault("contexts", [])


def _current():
    assert _stack(), "no context is current"
    return _stack()[-1]


def _own(handle):
    assert _handles[handle].context is _current(), "it belongs to another context"
    return _handles[handle]


def _stream(handle):
    return _current().legacy if handle in (0, 1) else _own(handle)


def _destroy(handle):
    _own(handle)
    return _handles.pop(handle)


_contexts = [_handle(_Context(*each)) for each in _GPUS]

# Devices and contexts


@_call(c_uint)
def cuInit(flags):
    return NO_DEVICE if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else None


@_call()
def cuDriverGetVersion(version):
    _give(version, 13000, c_int)


@_call()
def cuDeviceGetCount(count):
    _give(count, len(_GPUS), c_int)


@_call(c_uint64, c_int)
def cuDeviceGet(device, number):
    _give(device, range(len(_GPUS))[number], c_int)


@_call(c_uint64, c_int, c_int)
def cuDeviceGetName(name, length, device):
    ctypes.memmove(name, b"Simulated sm_%d\0" % _GPUS[device][0], 16)


@_call(c_uint64, c_int, c_int)
def cuDeviceGetAttribute(value, attribute, device):
    capability, local_bytes = _GPUS[device]
    shape = {1: 1024, 10: 32, 16: 8, 75: capability // 10, 76: capability % 10, 97: local_bytes}
    rates_and_cache = {13: 1_500_000, 36: 1_000_000, 37: 256, 38: 1 << 20}
    _give(value, (shape | rates_and_cache)[attribute], c_int)


@_call(c_uint64, c_int)
def cuDeviceTotalMem(nbytes, device):
    _give(nbytes, _MEMORY_BYTES)


@_call(c_uint64, c_int)
def cuDevicePrimaryCtxRetain(context, device):
    _give(context, _contexts[device])


@_call()
def cuCtxPushCurrent(context):
    _stack().append(_handles[context])


@_call()
def cuCtxPopCurrent(context):
    _give(context, _contexts[_GPUS.index((_current().capability, _stack().pop().local_bytes))])


# Memory. Freeing need not wait for the work that uses it, and a copy need not be made before a wait.


@_call()
def cuMemAlloc(address, nbytes):
    assert _current() and nbytes
    if nbytes + sum(_memory.allocations.values()) > _MEMORY_BYTES:
        return OUT_OF_MEMORY
    _give(address, _memory.allocate(nbytes))


@_call(c_uint64, c_uint64, c_uint)
def cuMemHostAlloc(address, nbytes, flags):
    assert _current() and nbytes
    _give(address, _memory.allocate(nbytes))


@_call()
def cuMemFree(address):
    assert _current()
    _memory.free(address)


_calls["cuMemFreeHost"] = _calls["cuMemFree"]


def _copy(stream, to, source, nbytes, *on_the_device):
    def copy():
        for address in on_the_device:
            _memory.view(address, nbytes)
        ctypes.memmove(to, source, nbytes)

    _stream(stream).add(copy)


@_call()
def cuMemcpyHtoDAsync(to, source, nbytes, stream):
    _copy(stream, to, source, nbytes, to)


@_call()
def cuMemcpyDtoHAsync(to, source, nbytes, stream):
    _copy(stream, to, source, nbytes, source)


@_call()
def cuMemcpyDtoDAsync(to, source, nbytes, stream):
    _copy(stream, to, source, nbytes, to, source)


# Kernels


def _assemble(text, capability):
    """The registers of a thread, where NVIDIA's assembler is there to tell."""
    if not shutil.which("ptxas"):
        return 0
    target = "sm_90a" if capability == 90 else f"sm_{capability}"
    command = ["ptxas", "--verbose", f"--gpu-name={target}", f"--output-file={os.devnull}", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise SyntaxError(done.stderr)
    return int(re.search(r"Used (\d+) registers", done.stderr)[1])


@_call(c_uint64, c_char_p, c_uint)
def cuModuleLoadDataEx(module, text, count, options, values):
    settings = dict(zip((c_int * count).from_address(options), (c_uint64 * count).from_address(values), strict=True))
    try:
        registers = _assemble(text.decode(), _current().capability)
    except SyntaxError as error:
        log = str(error).encode()[: settings[_ERROR_LOG_BYTES] - 1] + b"\0"
        ctypes.memmove(settings[_ERROR_LOG], log, len(log))
        return INVALID_PTX
    _new(module, code=Module(text.decode(), _memory), registers=registers, most_local_bytes=48 << 10)


@_call(c_uint64, c_uint64, c_char_p)
def cuModuleGetFunction(function, module, name):
    assert _own(module).code.kernel.name == name.decode()
    _give(function, module)


@_call()
def cuModuleUnload(module):
    _destroy(module).code.unload()


@_call(c_uint64, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    if attribute == _MOST_LOCAL_BYTES:
        assert value <= _current().local_bytes
        _own(function).most_local_bytes = value


@_call()
def cuLaunchKernelEx(configuration, function, parameters, extra):
    given, module = _Configuration.from_address(configuration), _own(function)
    attributes = {each.id: list(each.value) for each in given.attributes[: given.count]}
    assert attributes.keys() <= ({_CLUSTER, _OVERLAP} if _current().capability >= 90 else set())
    cluster = attributes.get(_CLUSTER, [1, 1, 1])
    assert given.grid[1:] == given.block[1:] == cluster[1:3] == [1, 1]
    shape = Shape(given.grid[0], given.block[0], given.local_bytes, cluster[0])
    assert shape.groups and shape.cluster <= 8 and shape.groups % shape.cluster == 0
    assert shape.threads <= module.code.kernel.most_threads and shape.local_bytes <= module.most_local_bytes
    assert -(-module.registers // 8) * 8 * shape.threads <= 65536, "a group needs too many registers"
    pointers = (c_uint64 * len(module.code.kernel.parameters)).from_address(parameters)
    arguments = [c_uint64.from_address(each).value for each in pointers]

    def run():
        assert function in _handles, "the kernel has been unloaded"
        module.code.run(shape, arguments)

    _stream(given.stream).add(run)


# Streams, events and graphs


@_call(c_uint64, c_uint)
def cuStreamCreate(stream, flags):
    _give(stream, _handle(Stream(_current(), blocks=not flags)))


@_call()
def cuStreamSynchronize(stream):
    _stream(stream).synchronise()


@_call()
def cuCtxSynchronize():
    for stream in _current().streams:
        stream.synchronise()


@_call(c_uint64, c_uint)
def cuEventCreate(event, flags):
    _new(event, seconds=None, work=None)


@_call(c_uint64, c_uint64, c_uint)
def cuEventRecordWithFlags(event, stream, is_external):
    marked, queue = _own(event), _stream(stream)
    assert bool(is_external) == (queue.captured is not None), "only an external event is timed in a graph"
    queue.add(lambda: setattr(marked, "seconds", time.perf_counter()))
    marked.work = queue.last


@_call(c_uint64, c_uint64, c_uint)
def cuStreamWaitEvent(stream, event, flags):
    _stream(stream).add(None, _own(event).work)


@_call()
def cuEventElapsedTime(milliseconds, start, end):
    _give(milliseconds, 1e3 * (_own(end).seconds - _own(start).seconds), c_float)


@_call(c_uint64, c_int)
def cuStreamBeginCapture(stream, mode):
    assert _own(stream).captured is None
    _own(stream).captured = []


@_call()
def cuStreamEndCapture(stream, graph):
    _new(graph, actions=list(_own(stream).captured))
    _own(stream).captured = None


@_call()
def cuGraphInstantiateWithFlags(executable, graph, flags):
    _new(executable, actions=_own(graph).actions)


@_call()
def cuGraphLaunch(executable, stream):
    for action in _own(executable).actions:
        _stream(stream).add(action)


@_call()
def cuGraphDestroy(graph):
    _destroy(graph)


_calls["cuGraphExecDestroy"] = _calls["cuEventDestroy"] = _calls["cuGraphDestroy"]
