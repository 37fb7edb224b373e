"""Any device of OpenCL 1.2 or later, through pyopencl."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from conrod import system
from conrod.devices.claims import Claims, Examinable
from conrod.devices.interface import Address, Launch
from conrod.errors import DeviceError
from conrod.hardware import Gpu
from conrod.ir import Array
from conrod.plan.bundle import KernelCode
from conrod.store import Cache

try:
    import pyopencl as cl
except ImportError as error:
    raise DeviceError("OpenCL needs the pyopencl package: install Conrod with its 'opencl' extra") from error

_CACHE_KIND = "kernel"
_MOST_GROUP_THREADS = 256  # Devices claim more than they can give a kernel with many registers.
_LONGEST_BUILD_SECONDS = 30
_LEAST_MHZ = 50  # Some drivers claim a token clock.
_WARP_QUERIES = {"cl_nv_device_attribute_query": "warp_size_nv", "cl_amd_device_attribute_query": "wavefront_width_amd"}
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class _Kernel(NamedTuple):
    program: Any
    handle: Any
    threads: int


def all_devices() -> list[Any]:
    """GPUs first, so that plain "opencl" is one if there is any."""
    found = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


class OpenCl(Examinable):
    def __init__(self, number: int) -> None:
        if not (devices := all_devices()):
            raise DeviceError("there is no OpenCL device: install your GPU's OpenCL driver, or PoCL to use the CPU")
        if number >= len(devices):
            names = ", ".join(f"opencl:{n} ({device.name.strip()})" for n, device in enumerate(devices))
            raise DeviceError(f"there is no device opencl:{number}: choose from {names}")
        device = self._device = devices[number]
        with _reporting("be opened"):
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self._options = ["-cl-denorms-are-zero", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        is_cpu = device.type & (cl.device_type.CPU | cl.device_type.GPU) == cl.device_type.CPU
        description = Gpu(
            name=device.name.strip(),
            compute_units=device.max_compute_units,
            group_threads=min(device.max_work_group_size, device.max_work_item_sizes[0], _MOST_GROUP_THREADS),
            local_bytes=device.local_mem_size,
            has_float64="cl_khr_fp64" in device.extensions.split(),
            cpu_vector_bytes=4 * max(device.native_vector_width_float, 4) if is_cpu else 0,
        )
        super().__init__(description)

    def build(self, code: KernelCode) -> _Kernel:
        """PoCL removes a file of its own cache to rewrite it, which breaks a build of the same kernel elsewhere."""
        digest = hashlib.sha256(code.text.encode()).hexdigest()
        with system.taking_turns(digest, _LONGEST_BUILD_SECONDS):
            return self._build(code, digest)

    def _build(self, code: KernelCode, digest: str) -> _Kernel:
        device, cache = self._device, Cache()
        key = f"{device.platform.version} {device.name} {device.driver_version} {self._options} {digest}"
        if (binary := cache.get(_CACHE_KIND, key)) and _is_whole(binary):
            with suppress(cl.Error):  # The source is still there to fall back on.
                return self._kernel(cl.Program(self._context, [device], [binary]).build(self._options), code)
        with _reporting(f"build the kernel {code.name}"):
            program = cl.Program(self._context, code.text).build(self._options, cache_dir=False)
            cache.put(_CACHE_KIND, key, bytes(program.binaries[0]))
            return self._kernel(program, code)

    def allocate(self, nbytes: int) -> Any:
        if nbytes > (most := self._device.max_mem_alloc_size):
            raise DeviceError(f"the device gives at most {most:,} bytes at once, not {nbytes:,}: use smaller inputs")
        with _reporting(f"give {nbytes:,} bytes"):
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def write(self, to: Address, data: Array) -> None:
        with _reporting("take a copy"):
            cl.enqueue_copy(self._queue, to.memory, data.reshape(-1).view(np.uint8), dst_offset=to.offset)

    def read(self, into: Array, source: Address) -> None:
        with _reporting("give a copy"):
            cl.enqueue_copy(self._queue, into.reshape(-1).view(np.uint8), source.memory, src_offset=source.offset)

    def copy(self, to: Address, source: Address, nbytes: int) -> None:
        with _reporting("make a copy"):
            offsets = {"src_offset": source.offset, "dst_offset": to.offset}
            cl.enqueue_copy(self._queue, to.memory, source.memory, byte_count=nbytes, **offsets)

    def launch(self, launch: Launch) -> None:
        self._enqueue(self._queue, launch)

    def finish(self) -> None:
        with _reporting("finish its work"):
            self._queue.finish()

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Each launch gets a kernel object of its own, since setting arguments costs more than queueing does."""
        distinct = {id(each): each for each in launches}
        with _reporting("prepare its kernels"):
            prepared = {key: _prepared(each.kernel.program.all_kernels()[0], each) for key, each in distinct.items()}

        def replay() -> None:
            with _reporting("run a kernel"):
                for launch in launches:  # Holding them keeps their memory alive.
                    cl.enqueue_nd_range_kernel(self._queue, *prepared[id(launch)])

        return replay

    def nanoseconds(self, launches: Sequence[Launch]) -> list[int]:
        self.finish()
        with _reporting("time its kernels"):
            queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events = [self._enqueue(queue, launch) for launch in launches]
            queue.finish()
            return [event.profile.end - event.profile.start for event in events]

    def claims(self) -> Claims:
        device = self._device
        extensions = device.extensions.split()
        warps = (getattr(device, name) for extension, name in _WARP_QUERIES.items() if extension in extensions)
        return Claims(
            line_bytes=device.global_mem_cacheline_size or None,
            cache_bytes=device.global_mem_cache_size or None,
            allocation_bytes=device.max_mem_alloc_size,
            ghz=device.max_clock_frequency / 1000 if device.max_clock_frequency >= _LEAST_MHZ else None,
            warp_threads=next(warps, None),
            image_side=min(device.image2d_max_width, device.image2d_max_height) if device.image_support else 0,
            has_float16="cl_khr_fp16" in extensions,
        )

    def image(self, texels: Array) -> Any:
        height, width, _ = texels.shape
        kind = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        create = getattr(cl, "create_image", cl.Image)  # It came with pyopencl 2024.3.
        with _reporting(f"give an image of {width} by {height}"):
            return create(self._context, flags, kind, shape=(width, height), hostbuf=texels)

    def _kernel(self, program: Any, code: KernelCode) -> _Kernel:
        (kernel,) = program.all_kernels()
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if code.threads > most:
            raise DeviceError(f"the kernel {code.name} needs {code.threads} threads, and the device gives it {most}")
        return _Kernel(program, kernel, code.threads)

    def _enqueue(self, queue: Any, launch: Launch) -> Any:
        with _reporting("run a kernel"):
            return cl.enqueue_nd_range_kernel(queue, *_prepared(launch.kernel.handle, launch))


def _is_whole(binary: bytes) -> bool:
    """PoCL gives one without its bitcode if that file is missing, and ends the process that loads it."""
    return not binary.startswith(b"poclbin") or b"/program.bc" in binary


def _prepared(kernel: Any, launch: Launch) -> tuple[Any, tuple[int], tuple[int]]:
    """The kernel with its arguments set, and the threads in all and in a group."""
    pointers = (part for memory, offset in launch.addresses for part in (memory, np.int64(offset)))
    for position, argument in enumerate((*pointers, *map(np.int64, launch.sizes))):
        kernel.set_arg(position, argument)
    return kernel, (launch.groups * launch.kernel.threads,), (launch.kernel.threads,)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        is_full = getattr(error, "code", None) in _OUT_OF_MEMORY
        advice = "free some of its memory, or use smaller inputs" if is_full else "update its driver, or use the CPU"
        raise DeviceError(f"the OpenCL device could not {action}: {advice}. The driver says: {error}") from error
