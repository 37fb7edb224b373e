"""The child process that holds one engine, and how each engine is set up.

This file runs as a script and imports only NumPy and the chosen engine, so that a peer's start-up time and memory
owe nothing to Conrod. Each line of stdin is a JSON request that names a method of `_Session`; each reply is a line
of stdout.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]
Shapes = Mapping[str, tuple[int, ...]]


class _Loaded(NamedTuple):
    version: str
    output_names: list[str]
    run: Callable[[Arrays], list[Any]]
    host_ops: Callable[[], list[str]] = list


def _load_conrod(model: str, threads: int, shapes: Shapes, fix_shapes: bool) -> _Loaded:
    import conrod

    compiled = conrod.compile(model, threads=threads, shapes=shapes if fix_shapes else None)
    return _Loaded(
        getattr(conrod, "__version__", ""),
        [output.name for output in compiled.outputs],
        lambda inputs: list(compiled.run(inputs).values()),
        lambda: [str(operator) for operator in compiled.info.host_ops],
    )


def _load_onnxruntime(model: str, threads: int, shapes: Shapes, fix_shapes: bool) -> _Loaded:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # As Conrod does.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return _Loaded(onnxruntime.__version__, names, lambda inputs: session.run(names, inputs))


def _load_openvino(model: str, threads: int, shapes: Shapes, fix_shapes: bool) -> _Loaded:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Makes importing it fail, if installed.
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    if graph.is_dynamic():
        graph.reshape({name: openvino.PartialShape(list(shape)) for name, shape in shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 where the processor has it.
        "INFERENCE_NUM_THREADS": threads,
        "CPU_DENORMALS_OPTIMIZATION": True,
    }
    compiled = core.compile_model(graph, "CPU", settings)
    if compiled.get_property("INFERENCE_NUM_THREADS") < threads:  # The hint stops at one thread a core.
        compiled = core.compile_model(graph, "CPU", {**settings, "ENABLE_HYPER_THREADING": True})
    request = compiled.create_infer_request()
    return _Loaded(
        openvino.__version__.partition("-")[0],
        [output.any_name for output in compiled.outputs],
        lambda inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).values()),
    )


class Engine(NamedTuple):
    module: str
    install: str
    load: Callable[[str, int, Shapes, bool], _Loaded]


ENGINES = {
    "conrod": Engine("conrod", "pip install conrod", _load_conrod),
    "onnxruntime": Engine("onnxruntime", "pip install onnxruntime", _load_onnxruntime),
    "openvino": Engine("openvino", "pip install --no-deps openvino", _load_openvino),
}


class _Session:
    """What the parent may ask for. Arrays travel as `.npy` files, and everything else as JSON."""

    def start(self, engine: str, model: str, threads: int, fix_shapes: bool, files: dict[str, str]) -> str:
        self.feed(files)
        shapes = {name: array.shape for name, array in self._inputs.items()}
        self._engine = ENGINES[engine].load(model, threads, shapes, fix_shapes)
        self._engine.run(self._inputs)
        return self._engine.version

    def feed(self, files: dict[str, str]) -> None:
        self._inputs = {name: np.load(file) for name, file in files.items()}

    def time_runs(self, runs: int, seconds: float) -> list[float]:
        run, inputs = self._engine.run, self._inputs
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < runs or time.perf_counter() < deadline:
            began = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - began)
        return times

    def sample(self, warmup_runs: int, warmup_seconds: float, burst_runs: int, burst_seconds: float) -> list[float]:
        self.time_runs(warmup_runs, warmup_seconds)
        return self.time_runs(burst_runs, burst_seconds)

    def save_outputs(self, folder: str) -> dict[str, str]:
        files = {name: os.path.join(folder, f"output{i}.npy") for i, name in enumerate(self._engine.output_names)}
        for file, output in zip(files.values(), self._engine.run(self._inputs), strict=True):
            np.save(file, storable(output), allow_pickle=False)
        return files

    def host_ops(self) -> list[str]:
        return self._engine.host_ops()


def storable(value: Any) -> NDArray[Any]:
    """The value in a type that an `.npy` file holds without pickling."""
    array = np.asarray(value)
    if array.dtype.kind in "OT":
        return np.array(array.tolist(), dtype=str)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # 2 marks types such as bfloat16.


def _serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever an engine prints must not be taken for a reply.
    session = _Session()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(session, method)(**arguments)}
        except Exception as error:
            reply = {"error": type(error).__name__, "message": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
