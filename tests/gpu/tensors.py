"""The least of a CUDA array library: tensors that are filled on a stream, and lent through DLPack."""

import contextlib
import ctypes

import numpy as np
from cuda.bindings import driver as cu

_CUDA, _DEVICE_FIELD = 2, 8  # DLPack's number for it, and where a DLTensor names its device.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call(function, *arguments):
    status, *results = function(*arguments)
    assert not status, status
    return results[0] if results else None


class Library:
    """Without a stream of its own it uses the legacy default stream, as most do."""

    def __init__(self, number=0, *, has_own_stream=False):
        call(cu.cuInit, 0)
        self.number, self._allocations, self._sources = number, [], []
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, number))
        with self.current():
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = call(cu.cuStreamCreate, flags) if has_own_stream else cu.CU_STREAM_LEGACY

    @contextlib.contextmanager
    def current(self):
        call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(cu.cuCtxPopCurrent)

    def tensor(self, array, *, offset=0):
        """It starts `offset` bytes into its allocation."""
        with self.current():
            self._allocations.append(int(call(cu.cuMemAlloc, array.nbytes + offset + 1)))
        tensor = Tensor(self, self._allocations[-1] + offset, array)
        self.fill(tensor, array)
        return tensor

    def fill(self, tensor, array):
        """It does not wait."""
        self._sources.append(source := np.array(array, order="C"))
        with self.current():
            call(cu.cuMemcpyHtoDAsync, tensor.address, source.ctypes.data, source.nbytes, self.stream)

    def fetch(self, tensor):
        array = np.empty(tensor.shape, tensor.dtype)
        with self.current():
            call(cu.cuMemcpyDtoHAsync, array.ctypes.data, tensor.address, array.nbytes, self.stream)
            call(cu.cuStreamSynchronize, self.stream)
        return array

    def close(self):
        with self.current():
            call(cu.cuStreamSynchronize, self.stream)
            while self._allocations:
                call(cu.cuMemFree, self._allocations.pop())


class Tensor:
    def __init__(self, library, address, like):
        self.library, self.address = library, address
        self.shape, self.dtype, self._strides = like.shape, like.dtype, like.strides

    @property
    def __array_interface__(self):
        """A lie, so that NumPy writes the capsule. It reads no element for that."""
        return {"data": (self.address, False), "shape": self.shape, "strides": self._strides, "typestr": self.dtype.str}

    def __dlpack_device__(self):
        return _CUDA, self.library.number

    def __dlpack__(self, *, stream=None, **wishes):
        if (consumer := stream or cu.CU_STREAM_LEGACY) != int(self.library.stream) and consumer != -1:
            with self.library.current():
                event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
                call(cu.cuEventRecordWithFlags, event, self.library.stream, 0)
                call(cu.cuStreamWaitEvent, consumer, event, 0)
                call(cu.cuEventDestroy, event)
        capsule = np.asarray(self).__dlpack__()
        device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_FIELD)
        device[:] = self.__dlpack_device__()
        return capsule
