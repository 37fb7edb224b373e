"""`compile`, and the `Model` that it returns."""

from __future__ import annotations

import functools
import itertools
import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from conrod.api.catalogue import Catalogue
from conrod.api.options import Hooks, Options
from conrod.api.signature import TensorSpec, listed, ranked
from conrod.api.source import Source
from conrod.api.values import as_value, deliver
from conrod.api.variants import Variants
from conrod.errors import InputError
from conrod.plan.plan import Plan
from conrod.preprocess import Preprocess
from conrod.runtime import Program, StepTime, forks
from conrod.runtime.arguments import Shapes, as_input
from conrod.runtime.program import Request, refuse_closed
from conrod.runtime.shortcut import Repeat
from conrod.store import Cache

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram
    from torch.nn import Module

    from conrod.devices import Device
    from conrod.devices.program import DeviceProgram

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"

RUNS_BEFORE_SHORTCUT = 4  # Making one costs about as much as a few tiny runs.
_MOST_RUNS_BETWEEN_SHORTCUTS = 1024
_MOST_OVERRIDING = 8  # Sets of overridden constants whose code is kept in memory.


def compile(
    model: ModelSource | Module | ExportedProgram,
    /,
    *,
    device: str = "cpu",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    bounds: Mapping[str, Iterable[Any]] | None = None,
    outputs: Sequence[str] | None = None,
    seed: int | None = None,
    tuning: str | os.PathLike[str] | bool = True,
    tune_seconds: float = 0,
    precision: str = "float32",
    cpu_fallback: bool = True,
    preprocess: Preprocess | None = None,
    target: str | Sequence[str] | None = None,
    example_inputs: Any = None,
) -> Model:
    """Reads a model, and makes code for it and for this machine.

    A model whose inputs have free sizes gets its code when a size class is first used, unless `bounds` is given.

    Args:
        model: A path, `"hf://owner/repo/file[@revision]"`, the bytes of a file, an `onnx.ModelProto`,
            or PyTorch's module or `ExportedProgram`.
        device: `"cpu"`, `"cuda"`, `"opencl"` or one that a package adds. `"cuda:1"` is the second of its kind.
        threads: The most that one call uses. The default is `CONROD_THREADS`, else the cores that may be used.
        shapes: Fixes or frees the sizes of inputs, as in `{"x": (1, 3, "height", "width")}`.
        bounds: The least and greatest value of free sizes, as in `{"height": (32, 1024)}`. All the code is then
            made at once, and other sizes are refused. An input that decides a rank or an attribute must have its
            values listed, as in `{"axes": [[0], [1]]}`.
        outputs: The tensors to compute, by their names in the model. The default is the model's own outputs.
        seed: Makes the random operators give the same stream of results in each model that has it.
        tuning: The path of a tuning database, in place of the default one. `False` reads none and writes none.
        tune_seconds: First searches this long for faster schedules, and adds them to the database.
        precision: On the CPU, `"float16"`, `"bfloat16"`, `"int8"` or `"int4"` stores weights so, and `"w8a8"` and
            `"w4a8"` also round the activations of matrix products to int8. On a GPU, `"float16"` or `"bfloat16"`
            stores weights and activations so, and `"tf32"` rounds the operands of products. Sums are float32 in any
            case, and inputs and outputs keep their types.
        cpu_fallback: Whether what the device cannot do may run on the CPU. If not, such a model is refused.
        preprocess: Makes an input take uint8 images of any size. `shapes` and `bounds` then speak of those images.
        target: Other machines for which `save` adds code, as in `["avx512", "aarch64-linux-gnu", "cuda:sm_90"]`.
        example_inputs: What a PyTorch module is traced with: a tensor, a tuple of arguments, or a dict of them by name.

    Raises:
        ModelError: The model cannot be read, or is not valid.
        UnsupportedError: The model needs something that Conrod lacks.
        InputError: An option is wrong, or does not fit the model, or the named database cannot be used.
        DeviceError: The device is not available, or has too little memory.
    """
    return compile_with(
        Hooks(),
        model,
        device=device,
        threads=threads,
        shapes=shapes,
        bounds=bounds,
        outputs=outputs,
        seed=seed,
        tuning=tuning,
        tune_seconds=tune_seconds,
        precision=precision,
        cpu_fallback=cpu_fallback,
        preprocess=preprocess,
        target=target,
        example_inputs=example_inputs,
    )


def compile_with(
    hooks: Hooks,
    model: ModelSource | Source,
    *,
    device: object = "cpu",
    threads: object = None,
    shapes: object = None,
    bounds: object = None,
    outputs: object = None,
    seed: object = None,
    tuning: object = True,
    tune_seconds: object = 0,
    precision: object = "float32",
    cpu_fallback: object = True,
    preprocess: object = None,
    target: object = None,
    example_inputs: object = None,
) -> Model:
    """`compile`, for Conrod's own tools."""
    options = Options.checked(
        device,
        threads,
        shapes,
        bounds,
        outputs,
        seed,
        tuning,
        tune_seconds,
        precision,
        cpu_fallback,
        preprocess,
        target,
    )
    source = captured(model, example_inputs, options)
    with forks.postponed():
        return Model(Catalogue(source, options, hooks))


def captured(model: Any, example_inputs: object, options: Options) -> Any:
    """PyTorch's objects become the bytes of a file, which are cached and saved as any others are."""
    torch = sys.modules.get("torch")  # No one has such an object without it.
    if example_inputs is not None and not (torch and isinstance(model, torch.nn.Module)):
        raise InputError(f"example_inputs are for a PyTorch module, but this is a {type(model).__name__}")
    if not (torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)):
        return model
    from conrod.frontends.pytorch.capture import archive_of

    images = options.preprocess is not None  # Then `shapes` speaks of them, and not of the module's input.
    source = Source(archive_of(model, example_inputs, {} if images else options.shapes), Cache())
    source.set_aside()  # The module has the weights in memory already.
    return source


def profile(model: Model, inputs: Mapping[str, Any] | Any) -> list[StepTime]:
    """Runs the model once, and times each step. For Conrod's own tools."""
    model = model._overriding(inputs) or model
    program, arrays, shapes = model._prepare(inputs)
    times: list[StepTime] = []
    if isinstance(program, Variants):
        model._run_staged(program, arrays, None, Request(model._entropy(), times=times))
    else:
        program.execute(arrays, shapes, times=times)
    return times


def run_with_pauses(
    model: Model,
    inputs: Mapping[str, Any],
    into: Mapping[str, Any],
    pauses: Callable[[Plan], Mapping[int, Callable[[], object]]],
) -> dict[str, Any]:
    """As `Model.run`. Only a model that is one plan for the CPU makes the pauses. For Conrod's own tools."""
    program, arrays, shapes = model._prepare(inputs)
    if not isinstance(program, Program):
        return model.run(inputs, into=into)
    outputs = program.execute(arrays, shapes, model._buffers(into), pauses=pauses(program.plan))
    return dict(zip(model._output_names, outputs, strict=True))


def is_one_plan(model: Model) -> bool:
    """Of a model whose sizes are fixed. For Conrod's own tools."""
    catalogue = model._catalogue or refuse_closed()
    return not any(isinstance(catalogue.program(each), Variants) for each in catalogue.classes.reachable())


@dataclass(frozen=True, kw_only=True)
class Info:
    device: str
    instruction_set: str
    precision: str
    threads: int
    memory_bytes: int  # Of the weights and working memory of the size classes and shapes that have been used.
    host_ops: tuple[str, ...]  # The operators that run in NumPy and not in generated code.
    cache_hit: bool  # Whether the cache or a saved file has served everything so far, with no model parsed.


class Model:
    """A compiled model, as `conrod.compile` and `conrod.load` return it. Any number of threads may run it at once."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue: Catalogue | None = catalogue
        self._signature = catalogue.signature
        self._output_names = [spec.name for spec in self.outputs]
        self._input_types = {spec.name: spec.dtype for spec in self.inputs}
        self._ranked = {spec.name for spec in ranked(self.inputs)}
        self._numeric = {spec.name for spec in self.inputs if spec.name in self._ranked and spec.dtype != object}
        self._takes_numbers = len(self._numeric) == len(self.inputs)
        self._defaults = frozenset(self._signature.defaults).difference(self._input_types)
        self._device: Device | None = catalogue.device
        self._as_input: Callable[[str, Any, Any], Any] = as_input
        if self._device:
            from conrod.devices import dlpack

            self._as_input = functools.partial(dlpack.as_input, self._device)
        self._others: dict[tuple[str, ...], Model] = {}  # By the defaults that they override.
        seed = catalogue.options.seed
        self._seed, self._runs = int.from_bytes(os.urandom(16)) if seed is None else seed, itertools.count()
        self._latest: tuple[Shapes, Program | DeviceProgram | Variants] | None = None
        self._shortcut: Repeat | None = None  # For the latest shapes.
        self._slow_runs = 0  # With those shapes.

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Model holds machine code, so it cannot be pickled or copied: compile or load it in each process"
        )

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype` and a `shape`, in which a free size is a string."""
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The source model's own key-value pairs."""
        return dict(self._signature.metadata)

    @property
    def info(self) -> Info:
        catalogue = self._catalogue or refuse_closed()
        return Info(
            device=catalogue.options.device,
            instruction_set=catalogue.instruction_set,
            precision=catalogue.options.precision,
            threads=catalogue.options.threads,
            memory_bytes=catalogue.memory_bytes() + sum(other.info.memory_bytes for other in self._others.values()),
            host_ops=catalogue.host_ops,
            cache_hit=catalogue.cache_hit,
        )

    def run(
        self,
        inputs: Mapping[str, Any] | Any,
        /,
        *,
        into: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> dict[str, Any]:
        """Returns the outputs by name, in the model's order. They belong to the caller.

        Args:
            inputs: Arrays by name, or the bare array for a model with one input. An array may be strided or
                read-only, or any DLPack object in main memory or on the model's CUDA device. Its type must be the
                model's. A sequence is a list of arrays, and an optional input may be `None`. An input that has a
                stored value may be left out.
            into: Dense, writable buffers for any of the outputs. They may overlap no input, nor each other.
            timeout: The most seconds that the run may take, once its code has been made.
            cancel: Setting this event stops the run.

        Raises:
            InputError: A name, type, rank, size or index is wrong.
            Cancelled: The run was stopped. What the buffers of `into` then hold is undefined.
            DeviceError: There is too little memory.
        """
        is_plain = into is None and timeout is None and cancel is None
        if is_plain and (shortcut := self._shortcut) and (results := shortcut(inputs)):
            return results
        if timeout is not None or cancel is not None:
            _check_limits(timeout, cancel)
        if self._defaults and (other := self._overriding(inputs)):
            return other.run(inputs, into=into, timeout=timeout, cancel=cancel)
        buffers = None if into is None else self._buffers(into)
        program, arrays, shapes = self._prepare(inputs)
        if isinstance(program, Variants):
            outputs = self._run_staged(program, arrays, buffers, Request(self._entropy(), timeout, cancel))
        else:
            outputs = program.execute(arrays, shapes, buffers, timeout, cancel)
            if is_plain and isinstance(program, Program):
                self._count_slow_run(program, shapes)
        return dict(zip(self._output_names, outputs))  # noqa: B905

    def save(self, path: str | os.PathLike[str], /) -> None:
        """Writes one file for `conrod.load`, with the code of every size class, for this machine and each `target`.

        It compiles what has not been compiled yet. A file at that path stays whole until the new one replaces it.

        Raises:
            InputError: The file cannot be written.
            ModelError: The model's own file has been written over since it was compiled.
        """
        catalogue = self._catalogue or refuse_closed()
        if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
            raise InputError(f"a model is saved under a path, but this is {path!r}")
        with forks.postponed():
            catalogue.save(Path(name))

    def close(self) -> None:
        """Frees the model's memory, as soon as the runs that are under way have ended."""
        self._catalogue = self._latest = self._shortcut = None
        self._others = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<conrod.Model from {listed(self._input_types)} to {listed(self._output_names)}>"

    def _prepare(self, inputs: Any) -> tuple[Program | DeviceProgram | Variants, list[Any], Shapes]:
        catalogue, types = self._catalogue or refuse_closed(), self._input_types
        if type(inputs) is not dict or inputs.keys() != types.keys():
            inputs = self._by_name(inputs)
        if self._takes_numbers:
            arrays = [self._as_input(name, dtype, inputs[name]) for name, dtype in types.items()]
            shapes = [array.shape for array in arrays]
        else:
            arrays = [self._as_value(spec, inputs.get(spec.name)) for spec in self.inputs]
            shapes = [array.shape for name, array in zip(types, arrays, strict=True) if name in self._ranked]
        latest = self._latest
        if latest is None or latest[0] != shapes:
            self._shortcut, self._slow_runs = None, 0
            latest = self._latest = shapes, catalogue.program(catalogue.classes.classify(shapes))
            if self._catalogue is None:  # Closed meanwhile.
                self._latest = None
        return latest[1], arrays, shapes

    def _as_value(self, spec: TensorSpec, value: Any) -> Any:
        if spec.name in self._numeric:
            return self._as_input(spec.name, spec.dtype, value)
        if self._device:
            from conrod.devices import dlpack

            value = dlpack.in_main_memory(self._device, spec.name, spec.dtype, value)
        return as_value(spec, value)

    def _run_staged(
        self, variants: Variants, inputs: list[Any], buffers: list[object | None] | None, request: Request
    ) -> list[Any]:
        lent = None
        if self._device and buffers:
            from conrod.api.device_buffers import DeviceBuffers

            lent = DeviceBuffers(self._device, self.outputs, buffers, list(zip(self.inputs, inputs, strict=True)))
            request.left_on_device, buffers = lent.positions, lent.others
        outputs = variants.execute(inputs, request, (self._catalogue or refuse_closed()).variant)
        if lent:
            lent.fill(outputs)
        if buffers:
            deliver(self.outputs, outputs, buffers, list(zip(self.inputs, inputs, strict=True)))
        return outputs

    def _entropy(self) -> tuple[int, int]:
        return self._seed, next(self._runs)

    def _overriding(self, inputs: Any) -> Model | None:
        """The model that has as inputs those of the defaults that are given, if any are."""
        if not isinstance(inputs, Mapping) or not (names := tuple(sorted(self._defaults.intersection(inputs)))):
            return None
        if not (other := self._others.get(names)):
            other = Model((self._catalogue or refuse_closed()).overriding(names))
            other._seed, other._runs = self._seed, self._runs
            self._others = dict([*list(self._others.items())[1 - _MOST_OVERRIDING :], (names, other)])
        return other

    def _count_slow_run(self, program: Program, shapes: Shapes) -> None:
        """Makes a shortcut once the shapes repeat, and then more seldom if the calls do not take it."""
        runs = self._slow_runs = self._slow_runs + 1
        is_due = runs >= RUNS_BEFORE_SHORTCUT and (runs.bit_count() == 1 or runs % _MOST_RUNS_BETWEEN_SHORTCUTS == 0)
        if is_due and (catalogue := self._catalogue):
            self._shortcut = program.shortcut(catalogue.python_entry, shapes)
            if self._catalogue is None:  # Closed meanwhile.
                self._shortcut = None

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        names = self._input_types
        if not isinstance(inputs, Mapping):
            if len(names) == 1:
                return dict.fromkeys(names, inputs)
            raise InputError(f"the model's inputs are {listed(names)}: pass a dict, not a {type(inputs).__name__}")
        required = [spec.name for spec in self.inputs if not spec.is_optional]
        problems = [f"there is no input {name!r}" for name in inputs if name not in names]
        problems += [f"input {name!r} is missing" for name in required if name not in inputs]
        if problems:
            raise InputError(f"{', and '.join(problems)}: the model's inputs are {listed(names)}")
        return inputs

    def _buffers(self, into: Any) -> list[object | None]:
        if not isinstance(into, Mapping):
            raise InputError(f"into must be a dict of arrays by output name, but it is a {type(into).__name__}")
        if unknown := [name for name in into if name not in self._output_names]:
            raise InputError(f"there is no output {unknown[0]!r}: the model's outputs are {listed(self._output_names)}")
        return [into.get(name) for name in self._output_names]


def _check_limits(timeout: Any, cancel: Any) -> None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise InputError(f"timeout must be a number of seconds that is not negative, but it is {timeout!r}")
    if cancel is not None and not callable(getattr(cancel, "is_set", None)):
        raise InputError(f"cancel must be a threading.Event, but it is a {type(cancel).__name__}")
