"""The memory that the generated entry point for Python reads. A field is a position among 64-bit words."""

ENTRY = "conrod_enter"


class Object:
    """CPython's `PyObject`."""

    TYPE = 1


class NumpyArray:
    """NumPy's `PyArrayObject_fields`. The rank and the flags are C `int`s."""

    DATA, RANK, SHAPE, _STRIDES, _BASE, DTYPE, FLAGS = range(2, 9)
    C_CONTIGUOUS, ALIGNED = 0x1, 0x100


class Shortcut:
    """One frame, placed for one set of shapes. A record for each input, and then for each output, follows it."""

    NONE, DICT_TYPE, ARRAY_TYPE, EMPTY = range(4)  # Python objects. The last is `numpy.empty`.
    IDLE, WORKSPACE = range(4, 6)  # The list of idle workspaces, and the one that holds the frame.
    FRAME, PLACEMENT, FIRST_PORT = range(6, 9)
    RUN, STEPS, SLICE_NS, KEEPS_GIL = range(9, 13)  # RUN is the address of `conrod_run`.
    INPUTS, PORTS = range(13, 15)  # Counts.
    WORDS = 15


class PortRecord:
    NAME, DTYPE = range(2)
    SHAPE_AND_DTYPE = 2  # The tuple of arguments for `numpy.empty`.
    RANK, SHAPE = range(3, 5)  # SHAPE is the address of the sizes.
    WORDS = 5
