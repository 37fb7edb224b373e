"""``python -m benchmarks.opencl``: races Conrod's float32 products and convolutions against CLBlast's.

The shapes are those of the first benchmark set's layers with weights, but for grouped convolutions, which CLBlast
lacks. Each library has a process of its own, and its tensors stay on the device in the layout that it likes.
A run is queued and then awaited. CLBlast is timed in the fastest of the ways in which it can compute the shape.
"""

import argparse
import ctypes
import ctypes.util
import json
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import models, tables
from conrod import frontends, ops
from conrod.inspect.bench import MIN_PAIRS, Ratio, relative_error
from conrod.inspect.inputs import read_inputs
from conrod.ir import DType, sizes

WANTED_RATIO = 2
_TOLERANCE = 1e-4
_TURN_SECONDS = 0.005
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED, _CROSS_CORRELATION = 101, 111, 112, 151  # From clblast_c.h.

Run = Callable[[], None]


class Shape(NamedTuple):
    """A convolution's are NCHW, and a matrix product has no window."""

    x: tuple[int, ...]
    w: tuple[int, ...]
    y: tuple[int, ...]
    window: ops.Window | None = None

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y) * (math.prod(self.w[1:]) if self.window else self.w[0])

    def __str__(self) -> str:
        if not self.window:
            return "product {} × {} × {}".format(*self.x, self.w[1])
        (filters, channels, height, width), stride = self.w, self.window.strides[0]
        return f"conv {height}×{width}/{stride}, {channels} to {filters} at {self.x[2]}×{self.x[3]}"

    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        return rng.standard_normal(self.x, np.float32), rng.standard_normal(self.w, np.float32)


def shapes_of(name: str) -> Iterator[Shape]:
    model = models.BenchmarkModel(name)
    source = frontends.read_model(model.path.read_bytes(), folder=model.path.parent, label=name)
    for node in source.to_graph({key: array.shape for key, array in read_inputs(model.inputs_path).items()}).nodes:
        if isinstance(node.op, ops.MatMul | ops.Conv):
            x, w, y = (sizes.static(each.shape) for each in (*node.inputs, node.output))
            if isinstance(node.op, ops.Conv) and node.op.groups == 1:
                yield Shape(x, w, y, node.op.window)
            elif len(w) == 2:
                yield Shape((math.prod(x[:-1]), w[0]), w, (math.prod(x[:-1]), w[1]))


class _Conrod:
    """Every step of the plan is timed: those that pad and transform too."""

    def __init__(self, device: str) -> None:
        from conrod.devices.registry import open_device

        self._device = open_device(device)

    def prepare(self, shape: Shape) -> tuple[str, Run, np.ndarray]:
        from conrod.devices.program import DeviceProgram
        from conrod.devices.residence import Residence
        from conrod.hardware import host_cpu
        from conrod.planning.gpu import plan_for_gpu
        from conrod.solvers.interface import Target

        (x, w), build, device = shape.operands(), ops.Builder(), self._device
        inward, outward = ((0, 2, 3, 1), (0, 3, 1, 2)) if shape.window else ((0, 1), (0, 1))
        x = np.ascontiguousarray(x.transpose(inward))
        given = build.transpose(build.input("x", DType.float32, x.shape), outward)
        y = build.apply(ops.Conv(shape.window) if shape.window else ops.MatMul(), given, build.constant(w))
        build.graph.outputs["y"] = build.transpose(y, inward)
        made = plan_for_gpu(build.graph, Target(host_cpu(), gpu=device.description))
        self._program = DeviceProgram(made.plan, made.constants, Residence(device))
        (result,) = self._program.execute([x], [x.shape])
        replay = device.record(self._program.stage([x])[0])

        def run() -> None:
            replay()
            device.finish()

        return made.plan.steps[-1].solver, run, result.transpose(outward)


class _ClBlast:
    def __init__(self, device: str) -> None:
        import pyopencl as cl

        from conrod.devices.opencl import all_devices

        self._cl, self._library = cl, ctypes.CDLL(ctypes.util.find_library("clblast"))
        self._context = cl.Context([all_devices()[int(device.partition(":")[2] or 0)]])
        self._queue = cl.CommandQueue(self._context)
        self._handle = ctypes.pointer(ctypes.c_void_p(self._queue.int_ptr))

    def prepare(self, shape: Shape) -> tuple[str, Run, np.ndarray]:
        result = np.zeros(shape.y, np.float32)
        y = self._upload(result)
        ways = dict((self._convolutions if shape.window else self._products)(shape, y))

        def awaited(name: str) -> Run:
            return lambda: (ways[name](), self._queue.finish())

        def seconds(name: str) -> float:
            awaited(name)()  # It may compile.
            return _median_seconds(awaited(name), least_runs=2)

        best = min(ways, key=seconds)
        self._cl.enqueue_copy(self._queue, y, result)
        awaited(best)()
        self._cl.enqueue_copy(self._queue, result, y)
        return best, awaited(best), result

    def _products(self, shape: Shape, y: Any) -> Iterator[tuple[str, Run]]:
        (x, w), (m, k), n = shape.operands(), shape.x, shape.w[1]
        a, b, turned = map(self._upload, (x, w, w.T))
        yield "gemm", self._gemm(m, n, k, a, b, y)
        yield "gemm, B transposed", self._gemm(m, n, k, a, turned, y, _TRANSPOSED)
        if m == 1:
            layout = map(ctypes.c_int, (_ROW_MAJOR, _AS_IT_IS))
            yield "gemv", self._call("Sgemv", *layout, n, k, 1.0, turned, 0, k, a, 0, 1, 0.0, y, 0, 1)

    def _convolutions(self, shape: Shape, y: Any) -> Iterator[tuple[str, Run]]:
        (x, w), window = map(self._upload, shape.operands()), shape.window
        assert window and shape.x[0] == 1
        m, n, k, image = shape.w[0], math.prod(shape.y[2:]), math.prod(shape.w[1:]), shape.x[1:]
        if window.before != window.after:  # It pads both sides alike, so it gets an image that is padded already.
            margins = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
            x, image = self._upload(padded := np.pad(shape.operands()[0], margins)), padded.shape[1:]
        padding = window.before if window.before == window.after else (0, 0)
        geometry = ctypes.c_int(_CROSS_CORRELATION), *image, *window.size, *padding, *window.strides, *window.dilations
        yield "convgemm", self._call("Sconvgemm", *geometry, m, 1, x, 0, w, 0, y, 0)
        if (k, n) == (image[0], math.prod(image[1:])):
            yield "gemm", self._gemm(m, n, k, w, x, y)
            return
        columns = self._upload(np.zeros(k * n, np.float32))
        unfold, multiply = self._call("Sim2col", *geometry, x, 0, columns, 0), self._gemm(m, n, k, w, columns, y)
        yield "im2col and gemm", lambda: (unfold(), multiply())

    def _gemm(self, m: int, n: int, k: int, a: Any, b: Any, c: Any, order: int = _AS_IT_IS) -> Run:
        """Its scratch memory is made beforehand."""
        problem = *map(ctypes.c_int, (_ROW_MAJOR, _AS_IT_IS, order)), m, n, k
        pitch, nbytes = k if order == _TRANSPOSED else n, ctypes.c_size_t()
        self._call("SGemmTempBufferSize", *problem, 0, k, 0, pitch, 0, n, last=[ctypes.pointer(nbytes)])()
        scratch = self._upload(np.zeros(nbytes.value + 4, np.uint8))
        return self._call(
            "SgemmWithTempBuffer", *problem, 1.0, a, 0, k, b, 0, pitch, 0.0, c, 0, n, last=[None, scratch]
        )

    def _call(self, routine: str, *arguments: Any, last: Sequence[Any] = (None,)) -> Run:
        """The queue goes between the `arguments` and the `last` ones."""

        def converted(value: Any) -> Any:
            if isinstance(value, self._cl.Buffer):
                return ctypes.c_void_p(value.int_ptr)
            return {int: ctypes.c_size_t, float: ctypes.c_float}.get(type(value), lambda same: same)(value)

        given = *arguments, self._handle, *last
        function, values = getattr(self._library, f"CLBlast{routine}"), list(map(converted, given))

        def call(alive: object = given) -> None:
            if status := function(*values):
                raise RuntimeError(f"CLBlast{routine} failed with status {status}")

        return call

    def _upload(self, array: np.ndarray) -> Any:
        flags = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        return self._cl.Buffer(self._context, flags, hostbuf=np.ascontiguousarray(array))


def _median_seconds(run: Run, least_runs: int = 1) -> float:
    times, end = [], time.perf_counter() + _TURN_SECONDS
    while len(times) < least_runs or time.perf_counter() < end:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _serve(pipe: Connection, kind: type[_Conrod | _ClBlast], device: str) -> None:
    """A shape gets the way in which it is computed and its result. Each `None` after it gets a time."""
    engine = kind(device)
    while True:
        if shape := pipe.recv():
            way, run, result = engine.prepare(shape)
            pipe.send((way, result))
        else:
            pipe.send(_median_seconds(run))


def _race(shape: Shape, pipes: Sequence[Connection], pairs: int) -> dict[str, Any]:
    def ask(pipe: Connection, request: Shape | None) -> Any:
        pipe.send(request)
        return pipe.recv()

    (solver, ours), (routine, theirs) = (ask(pipe, shape) for pipe in pipes)
    times: dict[Connection, list[float]] = {pipe: [] for pipe in pipes}
    for pair in range(pairs):
        for pipe in pipes[:: -1 if pair % 2 else 1]:
            times[pipe].append(ask(pipe, None))
    our_times, their_times = times.values()
    return {
        "shape": str(shape),
        "ways": [solver, routine],
        "gflop_per_second": [shape.flops / statistics.median(each) / 1e9 for each in times.values()],
        "ratio": Ratio.of(their_times, our_times),
        "error": relative_error(ours, theirs),
    }


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a result disagrees."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.opencl", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.FIRST_SET, default=models.FIRST_SET)
    parser.add_argument("--device", default="opencl", help="such as opencl:1")
    parser.add_argument("--pairs", type=int, default=MIN_PAIRS, help=f"behind each ratio (at least {MIN_PAIRS})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    options = parser.parse_args(arguments)
    if options.pairs < MIN_PAIRS:
        parser.error(f"--pairs must be at least {MIN_PAIRS}")
    if not ctypes.util.find_library("clblast"):
        parser.error("CLBlast is not installed: on Debian, it is libclblast-dev")
    models.build_missing(options.models, "default")
    results = measure(
        list(dict.fromkeys(x for name in options.models for x in shapes_of(name))), options.device, options.pairs
    )

    for kind in ("product", "conv"):
        if ratios := [each["ratio"].median for each in results if each["shape"].startswith(kind)]:
            mean, short = statistics.geometric_mean(ratios), sum(ratio < WANTED_RATIO for ratio in ratios)
            figures = f"geometric mean {mean:.2f}, least {min(ratios):.2f}, {short} under {WANTED_RATIO}"
            print(f"{len(ratios)} {kind} shapes: {figures}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1, default=asdict))
    if wrong := [each["shape"] for each in results if each["error"] > _TOLERANCE]:
        print(f"FAILED: the results disagree for {'; '.join(wrong)}")
    return bool(wrong)


def measure(shapes: Sequence[Shape], device: str, pairs: int) -> list[dict[str, Any]]:
    context, results = multiprocessing.get_context("spawn"), []
    pipes, workers = [], []
    try:
        for kind in (_Conrod, _ClBlast):
            ours, theirs = context.Pipe()
            workers.append(context.Process(target=_serve, args=(theirs, kind, device), daemon=True))
            workers[-1].start()
            theirs.close()
            pipes.append(ours)
        print(f"{'':38} {'GFLOP/s of Conrod':>17} {'and of CLBlast':>26}  its time over ours (95% interval)")
        for shape in shapes:
            results.append(result := _race(shape, pipes, pairs))
            cells = [f"{way} {rate:6.1f}" for way, rate in zip(result["ways"], result["gflop_per_second"], strict=True)]
            print(f"{shape!s:38} {cells[0]:>17} {cells[1]:>26}  {tables.ratio(result['ratio'])}", flush=True)
    finally:
        for worker in workers:
            worker.kill()
    return results


if __name__ == "__main__":
    sys.exit(main())
