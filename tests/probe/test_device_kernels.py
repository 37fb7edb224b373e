"""The probe's kernels do all the work that they are credited with, and NVIDIA's assembler leaves it in."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from conrod.hardware import named_gpu
from conrod.ir import DType
from conrod.probe.device import MEASUREMENTS, kernels, warps
from conrod.probe.device.kernels import Arithmetic, Chase, Empty, Matrices, Race, Stream, Ticks
from conrod.probe.device.rig import Rig, kernel_code
from conrod.probe.measurement import Setting
from tests.codegen.harness import FULL
from tests.gpu import devices
from tests.gpu.test_ptxas import faults

F16 = DType.float16


class EmulatedRig(Rig):
    def upload_image(self, words, width_bits):
        return self.upload(words)


@pytest.fixture(params=["sm_75", "sm_90a", "opencl", "cuda"])
def rig(request):
    device = devices.device(request.param)
    with device.turn():
        yield (EmulatedRig if request.param in devices.EMULATED else Rig)(device, Setting(request.param))


def source_of(rig, path, words):
    if path == "image" and not (rig.gpu.is_cuda or rig.claims.image_side):
        pytest.skip("the device has no images")
    return rig.upload_image(words, 3) if path == "image" else rig.upload(words)


@pytest.mark.parametrize("path", ["buffer", "image"])
def test_a_chase_follows_every_link_and_goes_on_from_there(rig, path):
    links, expected = rig.random.permutation(512).astype(np.uint32), np.arange(32, dtype=np.uint32)
    source, places = source_of(rig, path, links), rig.upload(expected)
    rig.seconds([rig.launch(Chase(path=path, threads=32), 1, (source, places), steps, 3) for steps in (5, 8)])
    for _ in range(13):
        expected = links[expected]
    np.testing.assert_array_equal(rig.download(places, 32), expected)


@pytest.mark.parametrize("path", ["buffer", "image", "constant", "local"])
def test_a_stream_reads_what_it_is_said_to(rig, path):
    words = np.arange(kernels.ON_CHIP_BYTES // 4, dtype=np.uint32)
    source = source_of(rig, path, words if path in ("buffer", "image") else np.zeros(4, np.uint32))
    for thread_spacing in (0, 1):
        rig.seconds(
            [rig.launch(Stream(path=path, threads=32), 2, (source, rig.results), 3, 1023, 700, thread_spacing, 3)]
        )
        group, thread, load = np.ogrid[:2, :32, : 3 * kernels.LOADS_A_STEP]
        expected = words.reshape(-1, 4)[(700 * group + thread_spacing * thread + 32 * load) % 1024].sum((2, 3))
        np.testing.assert_array_equal(rig.download(rig.results, 64), expected.ravel())


@pytest.mark.parametrize(
    "kernel",
    [
        Arithmetic(threads=32, lanes=4, values=3, repeats=2),
        Arithmetic(values=5, waits=True),
        Arithmetic(threads=32, dtype=F16, values=3),
        Arithmetic(threads=32, dtype=F16, lanes=4, values=3),
    ],
)
def test_arithmetic_does_the_operations_that_it_counts(rig, kernel):
    if kernel.dtype == F16 and not (rig.gpu.is_cuda or rig.claims.has_float16):
        pytest.skip("the device has no float16 arithmetic")
    seeds = np.concatenate([np.zeros(16), [0.5], rig.random.uniform(1, 2, 64)]).astype(np.float32)
    rig.seconds([rig.launch(kernel, 1, (rig.upload(seeds), rig.results), 3)])
    thread, value, lane = np.ogrid[: kernel.threads, : kernel.values, : kernel.lanes]
    live = seeds[17 + thread + value * kernel.lanes + lane].astype(np.float64)
    for n in range(3 * kernel.flops_a_step // 2 // kernel.lanes):
        live[:, n % kernel.values] += 0.5 * live[:, (n + 1) % kernel.values]
    results = rig.download(rig.results, kernel.threads).view(np.float32)
    np.testing.assert_allclose(results, live.sum((1, 2)), rtol=8 * np.finfo(kernel.dtype.numpy).eps)


def test_tensor_cores_do_the_operations_that_are_counted(rig):
    if not rig.gpu.is_cuda:
        pytest.skip("it has no tensor cores")
    rig.seconds([rig.launch(Matrices(threads=32), 1, (rig.upload(np.ones(128, np.float32)), rig.results), 3)])
    sums = rig.download(rig.results, 32).view(np.float32)
    assert 2 * (sums.sum() - 32 * 32) == 3 * kernels.MATRIX_FLOPS_A_STEP  # Each thread's 32 sums start at one.


def test_a_race_gives_out_each_ticket_once(rig):
    delays = rig.upload(rig.random.integers(9, size=256, dtype=np.uint32))
    rig.seconds([rig.launch(Race(threads=128), 2, (delays, rig.results))])
    tickets = rig.download(rig.results, 256)
    np.testing.assert_array_equal(np.sort(tickets.reshape(2, -1)), [range(128)] * 2)
    if rig.gpu.is_cuda:
        assert warps.unbroken_share(tickets, 32) == 1


def test_ticks_run_their_whole_chain(rig):
    rig.seconds([rig.launch(Empty(), 1, [rig.results]), rig.launch(Ticks(), 1, [rig.results], 3, 5, 7)])
    x = 3
    for _ in range(48):
        x = (x ^ 5) + 7
    cycles, proof = rig.download(rig.results, 2)
    assert proof == x
    assert cycles > 0 if rig.gpu.is_cuda else cycles == 96


def test_a_measurement_opens_its_own_device():
    devices.device("opencl")
    (measurement,) = (each for each in MEASUREMENTS if each.name == "host")
    figures = {each.name: each for each in measurement.measure(Setting("opencl", deadline=0))}
    assert figures["launch_us"].value > 0 and len(figures["host_to_device_gb_per_s"].curve.xs) > 4


@pytest.mark.skipif(not shutil.which("clang") and not shutil.which("clang-15"), reason="clang is not installed")
@pytest.mark.parametrize("lanes", [1, 2, 16])
def test_half_arithmetic_is_valid_opencl(lanes):
    """PoCL has none to run it with."""
    text = kernel_code(Arithmetic(dtype=F16, lanes=lanes, values=2), named_gpu("opencl")).text
    command = [shutil.which("clang") or "clang-15", "-xcl", "-cl-std=CL1.2", "--target=spir64", "-S", "-emit-llvm"]
    done = subprocess.run([*command, "-o-", "-"], input=text, capture_output=True, text=True)
    assert re.search(r"call .*half.* @_Z3fma", done.stdout), done.stderr


# The instruction that each is timed for, in PTX and as assembled, and how many of the first a step has.
WORK = [
    (Chase(path="buffer"), r"ld\.global\.[bu]32", "LDG.E ", 1),
    (Chase(path="image", threads=256), r"ld\.global\.nc\.v4", "LDG.E.128.CONSTANT", 1),
    (Stream(path="buffer", threads=256), r"ld\.global\.v4", "LDG.E.128 ", 8),
    (Stream(path="image", threads=256), r"ld\.global\.nc\.v4", "LDG.E.128.CONSTANT", 8),
    (Stream(path="constant", threads=256), r"ld\.const\.v4", "LDC", 8),
    (Stream(path="local", threads=256), r"ld\.shared\.v4", "LDS.128", 8),
    (Arithmetic(threads=256, values=16, repeats=8), r"fma\.rn\.ftz\.f32", "FFMA", 128),
    (Arithmetic(threads=256, dtype=F16, lanes=4, values=8, repeats=8), r"fma\.rn\.f16x2", "HFMA2", 128),
    (Arithmetic(threads=64, values=240), r"fma\.rn\.ftz\.f32", "FFMA", 240),
    (Arithmetic(values=99, waits=True), r"ld\.global\.[bu]32", "LDG.E ", 64),
    (Matrices(threads=256), r"mma\.sync", "HMMA", 8),
    (Ticks(), r"xor\.b32", "LOP3", 16),
    (Race(threads=256), r"mad\.lo", "IMAD ", 1),
]
needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")


def count_in_loops(text, pattern):
    """In the loop that has the most. A loop lies between a label and a later jump to it."""
    loops = re.finditer(r"^([$.]L\w+):(?=(.*?)\1\b)", text, re.MULTILINE | re.DOTALL)
    return max((len(re.findall(pattern, each[2])) for each in loops), default=0)


@needs_ptxas
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_90a"] if FULL else ["sm_75", "sm_90a"])
@pytest.mark.parametrize(("kernel", "written", "assembled", "count"), WORK)
def test_the_work_stays_in_its_loop(architecture, kernel, written, assembled, count, tmp_path):
    (path := tmp_path / "k.ptx").write_text(kernel_code(kernel, named_gpu(f"cuda:{architecture}")).text)
    assert count_in_loops(path.read_text(), written) >= count
    assert not faults(path, architecture)
    if shutil.which("nvdisasm"):
        listing = subprocess.check_output(["nvdisasm", "-c", f"{path}.cubin"], text=True)
        assert count_in_loops(re.sub(r"\.(SYS|U)\b", "", listing), re.escape(assembled)) >= count


@needs_ptxas
def test_more_values_than_registers_do_spill(tmp_path):
    (path := tmp_path / "k.ptx").write_text(
        kernel_code(Arithmetic(threads=64, values=256), named_gpu("cuda:sm_90")).text
    )
    assert "spills" in faults(path, "sm_90")
