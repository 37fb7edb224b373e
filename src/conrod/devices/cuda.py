"""NVIDIA's GPUs, through the driver alone. It compiles the PTX, and keeps the result in a cache of its own."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, Literal

from conrod.devices.claims import Claims, Examinable
from conrod.devices.interface import Address, Launch
from conrod.errors import DeviceError
from conrod.hardware import Gpu
from conrod.ir import Array
from conrod.plan.bundle import KernelCode

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise DeviceError("CUDA needs the cuda-bindings package: install Conrod with its 'cuda' extra") from error

_LOG_BYTES = 4096
_MOST_GROUPS = 2**31 - 1
_FIRST_DRIVER_FOR_HOPPER = 12030  # Earlier ones cannot put overlapping kernels into a graph.
_LINE_BYTES, _THREAD_REGISTERS = 128, 255  # The driver has no query for these, but the programming guide gives them.
_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "free some of the GPU's memory, or use smaller inputs or precision='float16'",
    "CUDA_ERROR_NO_DEVICE": "no NVIDIA GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork: start worker processes by spawning them",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "update the NVIDIA driver",
}


def _check(returned: tuple[Any, ...]) -> Any:
    """Every call returns its status, and then its results."""
    if status := returned[0]:
        raise DeviceError(
            f"CUDA failed with {status.name}: {_ADVICE.get(status.name, 'the process may need a restart')}"
        )
    return returned[1] if len(returned) == 2 else returned[1:]


class Memory:
    """Anything with an `address` on the device will do, such as a borrowed tensor."""

    def __init__(self, address: int) -> None:
        self.address = address


class _HostMemory(Memory):
    pass


class _Kernel:
    def __init__(self, function: Any, code: KernelCode) -> None:
        self.function, self.threads = function, code.threads
        self.local_bytes, self.cluster = code.local_bytes, code.cluster
        self.calls: dict[tuple[int, bool], _Call] = {}  # By stream, and by whether it overlaps the last kernel.


class _Call:
    """What one launch of a kernel can leave for the next, since the driver copies all that it is given."""

    def __init__(self, launch: Launch, stream: Any, *, overlaps: bool) -> None:
        kernel, config, attributes = launch.kernel, cu.CUlaunchConfig(), []
        config.gridDimY = config.gridDimZ = 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.local_bytes, stream
        if kernel.cluster > 1:
            attributes.append(cluster := cu.CUlaunchAttribute())
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = kernel.cluster, 1, 1
        if overlaps:
            attributes.append(early := cu.CUlaunchAttribute())
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        self._config, self._function = config, kernel.function
        count = len(launch.addresses) + len(launch.sizes)
        self._values, self._pack = (ctypes.c_int64 * count)(), struct.Struct(f"{count}q").pack_into
        first, step = ctypes.addressof(self._values), ctypes.sizeof(ctypes.c_int64)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + count * step, step))
        self._parameters = ctypes.addressof(self._pointers)

    def make(self, launch: Launch) -> None:
        self._config.gridDimX = launch.groups
        self._pack(self._values, 0, *[memory.address + offset for memory, offset in launch.addresses], *launch.sizes)
        _check(cu.cuLaunchKernelEx(self._config, self._function, self._parameters, 0))


class _Turn:
    """Holds the lock, with the device's context current. It is on the path of every run, so it is no generator."""

    def __init__(self, lock: AbstractContextManager[Any], context: Any) -> None:
        self._lock, self._context = lock, context

    def __enter__(self) -> None:
        _check(cu.cuCtxPushCurrent(self._context))
        try:
            self._lock.__enter__()
        except BaseException:
            cu.cuCtxPopCurrent()
            raise

    def __exit__(self, *exception: object) -> None:
        self._lock.__exit__(None, None, None)
        cu.cuCtxPopCurrent()


class Cuda(Examinable):
    """It shares the primary context with other libraries. Its stream waits for the legacy default stream."""

    def __init__(self, number: int) -> None:
        try:
            _check(cu.cuInit(0))
        except (OSError, RuntimeError) as error:
            raise DeviceError("NVIDIA's driver (libcuda) was not found: install it, or use another device") from error
        if number >= (count := _check(cu.cuDeviceGetCount())):
            raise DeviceError(f"there is no device cuda:{number}: the last is cuda:{count - 1}")
        self.number, device = number, _check(cu.cuDeviceGet(number))
        super().__init__(_describe(device))
        self._context = _check(cu.cuDevicePrimaryCtxRetain(device))
        with self._current():
            self._stream = _check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_DEFAULT))
            # Capturing the other one would break whatever uses the default stream meanwhile.
            self._recorder = _check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def turn(self) -> AbstractContextManager[Any]:
        return _Turn(super().turn(), self._context)

    def build(self, code: KernelCode) -> _Kernel:
        log, option, attribute = bytearray(_LOG_BYTES), cu.CUjit_option, cu.CUfunction_attribute
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        with self._current():
            loaded = cu.cuModuleLoadDataEx(code.text.encode() + b"\0", len(options), options, [log, _LOG_BYTES])
            if loaded[0] == cu.CUresult.CUDA_ERROR_INVALID_PTX:
                said = log.partition(b"\0")[0].decode(errors="replace")
                raise DeviceError(f"the driver could not build the kernel {code.name}: update it. It says: {said}")
            module = _check(loaded)
            kernel = _Kernel(_check(cu.cuModuleGetFunction(module, code.name.encode())), code)
            self._release_with(kernel, cu.cuModuleUnload, module)
            most_local = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _check(cu.cuFuncSetAttribute(kernel.function, most_local, code.local_bytes))
            if self.description.has_clusters:  # Kernels overlap only if they split the first cache alike.
                split = attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                _check(cu.cuFuncSetAttribute(kernel.function, split, 100))
        return kernel

    def allocate(self, nbytes: int) -> Memory:
        memory = Memory(int(_check(cu.cuMemAlloc(nbytes))))
        self._release_with(memory, cu.cuMemFree, memory.address)
        return memory

    def allocate_flags(self, nbytes: int) -> Memory:
        """In main memory, which has the same addresses on the device. Reading it then takes no transfer."""
        memory = _HostMemory(int(_check(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP))))
        self._release_with(memory, cu.cuMemFreeHost, memory.address)
        return memory

    def write(self, to: Address, data: Array) -> None:
        if isinstance(to.memory, _HostMemory):
            self.finish()
            ctypes.memmove(_pointer(to), data.ctypes.data, data.nbytes)
        else:
            _check(cu.cuMemcpyHtoDAsync(_pointer(to), data.ctypes.data, data.nbytes, self._stream))

    def read(self, into: Array, source: Address) -> None:
        if isinstance(source.memory, _HostMemory):
            self.finish()
            ctypes.memmove(into.ctypes.data, _pointer(source), into.nbytes)
        else:
            _check(cu.cuMemcpyDtoHAsync(into.ctypes.data, _pointer(source), into.nbytes, self._stream))

    def copy(self, to: Address, source: Address, nbytes: int) -> None:
        _check(cu.cuMemcpyDtoDAsync(_pointer(to), _pointer(source), nbytes, self._stream))

    def launch(self, launch: Launch) -> None:
        self._launch(launch, self._stream)

    def finish(self) -> None:
        _check(cu.cuStreamSynchronize(self._stream))

    def finish_everyones(self) -> None:
        """Waits for the streams of other libraries too."""
        _check(cu.cuCtxSynchronize())

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """As one graph."""

        def enqueue() -> None:
            for launch in launches:
                self._launch(launch, self._recorder)

        return self._captured(enqueue)

    def nanoseconds(self, launches: Sequence[Launch]) -> list[int]:
        """Events keep the kernels from overlapping, so their sum is more than a run takes."""
        events = [_check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DEFAULT)) for _ in range(len(launches) + 1)]
        in_graph = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL

        def interleave() -> None:
            _check(cu.cuEventRecordWithFlags(events[0], self._recorder, in_graph))
            for launch, event in zip(launches, events[1:], strict=True):
                self._launch(launch, self._recorder, overlaps=False)
                _check(cu.cuEventRecordWithFlags(event, self._recorder, in_graph))

        try:
            replay = self._captured(interleave)
            replay()
            self.finish()
            return [round(1e6 * _check(cu.cuEventElapsedTime(*pair))) for pair in pairwise(events)]
        finally:
            for event in events:
                cu.cuEventDestroy(event)

    def claims(self) -> Claims:
        device = _check(cu.cuDeviceGet(self.number))
        claim = functools.partial(_claim, device)
        transfers_a_second = 2e3 * claim("MEMORY_CLOCK_RATE")  # Clocks are in kHz, and both edges carry data.
        return Claims(
            line_bytes=_LINE_BYTES,
            cache_bytes=claim("L2_CACHE_SIZE"),
            allocation_bytes=int(_check(cu.cuDeviceTotalMem(device))) // 4,
            memory_gb_per_s=transfers_a_second * claim("GLOBAL_MEMORY_BUS_WIDTH") / 8e9 or None,
            ghz=claim("CLOCK_RATE") / 1e6 or None,
            warp_threads=claim("WARP_SIZE"),
            thread_registers=_THREAD_REGISTERS,
            image_side=1 << 15,  # Images are ordinary memory, so any would do.
            has_float16=True,
        )

    def image(self, texels: Array) -> Memory:
        memory = self.allocate(texels.nbytes)
        self.write(Address(memory), texels)
        self.finish()
        return memory

    def _captured(self, enqueue: Callable[[], object]) -> Callable[[], None]:
        _check(cu.cuStreamBeginCapture(self._recorder, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(self._recorder)
        graph = _check(ended)
        try:
            executable = _check(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

        def replay() -> None:
            _check(cu.cuGraphLaunch(executable, self._stream))

        self._release_with(replay, cu.cuGraphExecDestroy, executable)
        return replay

    def _launch(self, launch: Launch, stream: Any, *, overlaps: bool = True) -> None:
        if launch.groups > _MOST_GROUPS:
            raise DeviceError(f"a step has {launch.groups:,} work groups, more than CUDA allows: use smaller inputs")
        calls, key = launch.kernel.calls, (id(stream), overlaps)
        if key not in calls:
            calls[key] = _Call(launch, stream, overlaps=overlaps and self.description.has_clusters)
        calls[key].make(launch)

    def _current(self) -> _Turn:
        return _Turn(nullcontext(), self._context)

    def _release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        def in_context(context: Any) -> None:
            if not cu.cuCtxPushCurrent(context)[0]:  # It fails after a fork, where there is nothing to free.
                release(handle)
                cu.cuCtxPopCurrent()

        weakref.finalize(owner, in_context, self._context).atexit = False


def _pointer(address: Address) -> int:
    start: int = address.memory.address
    return start + address.offset


def _claim(device: Any, name: str) -> int:
    return int(_check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)))


def _describe(device: Any) -> Gpu:
    claim = functools.partial(_claim, device)
    name = _check(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(errors="replace").strip()
    capability = 10 * claim("COMPUTE_CAPABILITY_MAJOR") + claim("COMPUTE_CAPABILITY_MINOR")
    if capability < 75:
        raise DeviceError(f"{name} has compute capability {capability / 10}, and 7.5 is needed: try device='opencl'")
    architecture: Literal["sm_75", "sm_80", "sm_90", "sm_90a"] = "sm_75" if capability < 80 else "sm_80"
    if capability >= 90 and _check(cu.cuDriverGetVersion()) >= _FIRST_DRIVER_FOR_HOPPER:
        architecture = "sm_90a" if capability == 90 else "sm_90"  # What ends in "a" runs on nothing later.
    return Gpu(
        name=name,
        compute_units=claim("MULTIPROCESSOR_COUNT"),
        group_threads=claim("MAX_THREADS_PER_BLOCK"),
        local_bytes=claim("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        architecture=architecture,
    )
