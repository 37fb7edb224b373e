"""A builtin function for CPython that repeats a run with new arrays. It is an image of its own, apart from the runner.

It takes the inputs and returns the dict of outputs. At anything unusual it returns None and raises nothing: the caller
then starts again in Python, where all errors are worded. It calls only functions of the stable ABI.
"""

from __future__ import annotations

from conrod.codegen import lang
from conrod.codegen.lang import Expr, Index, Pointer
from conrod.codegen.syntax import Function
from conrod.hardware import Cpu
from conrod.plan.records import Frame, Status
from conrod.plan.shortcut import ENTRY, NumpyArray, Object, PortRecord, Shortcut
from conrod.runner.machine import C_INT, WORD, address_in, c_int

_ATTEMPT = "conrod_attempt"
_PY_EQ = 2


def write(cpu: Cpu) -> list[Function]:
    return [_write_attempt(cpu), _write_entry(cpu)]


def _write_entry(cpu: Cpu) -> Function:
    """A `METH_O` function, whose `self` is a tuple that starts with the bytes of a `Shortcut`.

    A tuple owns the arrays and a dict the results, so that the attempt can give up anywhere.
    """
    with lang.function(ENTRY, cpu, lang.INDEX) as function:
        self, inputs = lang.parameter(WORD), lang.parameter(WORD)
        shortcut = _word("PyBytes_AsString", _word("PyTuple_GetItem", self, 0)).as_pointer(WORD)
        arrays, results = _word("PyTuple_New", (shortcut + Shortcut.PORTS).load()), _word("PyDict_New")
        has_run = _word(_ATTEMPT, shortcut, inputs, arrays, results).ne(0)
        lang.call("Py_DecRef", None, arrays)  # It accepts null.
        with lang.when(has_run):
            lang.finish(results)
        lang.call("Py_DecRef", None, results)
        lang.call("PyErr_Clear", None)
        lang.finish(_new_reference((shortcut + Shortcut.NONE).load()))
    return function


def _write_attempt(cpu: Cpu) -> Function:
    with lang.function(_ATTEMPT, cpu, lang.INDEX) as function:
        shortcut = lang.pointer_parameter(WORD)
        inputs, arrays, results = (lang.parameter(WORD) for _ in range(3))
        _require(arrays.ne(0) & results.ne(0))
        attempt = _Attempt(shortcut, arrays)
        # The first two can run any Python code, through a key or the collector, and so come before the checks.
        attempt.gather_inputs(inputs)
        attempt.make_outputs(results)
        attempt.check_inputs()
        lang.finish(attempt.run().cast(WORD))
    return function


class _Attempt:
    def __init__(self, shortcut: Pointer, arrays: Expr) -> None:
        self._shortcut, self._arrays = shortcut, arrays
        self._inputs, self._ports = self._field(Shortcut.INPUTS), self._field(Shortcut.PORTS)

    def gather_inputs(self, inputs: Expr) -> None:
        with lang.when(_type_of(inputs).eq(self._field(Shortcut.DICT_TYPE))):
            _require(_word("PyDict_Size", inputs).eq(self._inputs))
            for number in lang.loop(self._inputs):
                value = _word("PyDict_GetItemWithError", inputs, self._port(number, PortRecord.NAME))
                self._hold(number, _new_reference(value))
        with lang.otherwise():
            _require(self._inputs.eq(1))
            self._hold(0, _new_reference(inputs))

    def make_outputs(self, results: Expr) -> None:
        for number in lang.loop(self._inputs, self._ports):
            arguments = self._port(number, PortRecord.SHAPE_AND_DTYPE)
            output = _word("PyObject_CallObject", self._field(Shortcut.EMPTY), arguments)
            self._hold(number, output)
            _require(lang.call("PyDict_SetItem", C_INT, results, self._port(number, PortRecord.NAME), output).eq(0))

    def check_inputs(self) -> None:
        dense = NumpyArray.C_CONTIGUOUS | NumpyArray.ALIGNED
        for number in lang.loop(self._inputs):
            array, rank = self._array(number), self._port(number, PortRecord.RANK)
            dtypes = (array + NumpyArray.DTYPE).load(), self._port(number, PortRecord.DTYPE)
            _require(lang.call("PyObject_RichCompareBool", C_INT, *dtypes, c_int(_PY_EQ)).eq(1))
            _require(
                _c_int_in(array + NumpyArray.RANK).eq(rank) & (_c_int_in(array + NumpyArray.FLAGS) & dense).eq(dense)
            )
            actual, wanted = address_in(array + NumpyArray.SHAPE), self._port(number, PortRecord.SHAPE).as_pointer(WORD)
            for axis in lang.loop(rank):
                _require((actual + axis).load().eq((wanted + axis).load()))

    def run(self) -> Expr:
        """Returns whether the run reached its end."""
        frame = address_in(self._shortcut + Shortcut.FRAME)
        idle, workspace = self._field(Shortcut.IDLE), self._field(Shortcut.WORKSPACE)
        last = _word("PyList_Size", idle) - 1
        _require(_word("PyList_GetItem", idle, last).eq(workspace))
        _require((frame + Frame.PLACEMENT).load().eq(self._field(Shortcut.PLACEMENT)))
        self._fill(frame)

        status = lang.Variable(Status.DONE)
        runner = address_in(self._shortcut + Shortcut.RUN)
        with lang.when(self._field(Shortcut.KEEPS_GIL).ne(0)):  # Then nobody else can take the workspace.
            status.set(_word(runner, frame))
        with lang.otherwise():
            _require(lang.call("PySequence_DelItem", C_INT, idle, last).eq(0))
            thread = _word("PyEval_SaveThread")
            status.set(_word(runner, frame))
            lang.call("PyEval_RestoreThread", None, thread)
            _require(lang.call("PyList_Append", C_INT, idle, workspace).eq(0))
        with lang.when(status.value.eq(Status.PAUSED)):  # So long a run is not worth starting twice: retire.
            (frame + Frame.PLACEMENT).store((frame + Frame.PLACEMENT).load() + 1)
        return status.value.eq(Status.DONE)

    def _fill(self, frame: Pointer) -> None:
        for number in lang.loop(self._ports):
            (frame + self._field(Shortcut.FIRST_PORT) + number).store((self._array(number) + NumpyArray.DATA).address)
        for field in (Frame.STEP, Frame.PARKED, Frame.IS_TIMED):
            (frame + field).store(0)
        (frame + Frame.END).store(self._field(Shortcut.STEPS))
        (frame + Frame.SLICE_NS).store(self._field(Shortcut.SLICE_NS))

    def _hold(self, number: Index, value: Expr) -> None:
        """Takes over a reference, which must be to a plain array."""
        _require(value.ne(0))
        lang.call("PyTuple_SetItem", C_INT, self._arrays, number, value)
        _require(_type_of(value).eq(self._field(Shortcut.ARRAY_TYPE)))

    def _array(self, number: Index) -> Pointer:
        return _word("PyTuple_GetItem", self._arrays, number).as_pointer(WORD)

    def _field(self, field: Index) -> Expr:
        return (self._shortcut + field).load()

    def _port(self, number: Index, field: int) -> Expr:
        return self._field(Shortcut.WORDS + number * PortRecord.WORDS + field)


def _require(condition: Expr) -> None:
    with lang.when(~condition):
        lang.finish(0)


def _word(callee: str | Pointer, *args: Pointer | Index) -> Expr:
    """Calls a function that returns a pointer or a size."""
    return lang.call(callee, lang.INDEX, *args)


def _new_reference(value: Expr) -> Expr:
    lang.call("Py_IncRef", None, value)  # It accepts null.
    return value


def _type_of(value: Expr) -> Expr:
    return (value.as_pointer(WORD) + Object.TYPE).load()


def _c_int_in(field: Pointer) -> Expr:
    return field.cast(C_INT.dtype).load().cast(WORD)
