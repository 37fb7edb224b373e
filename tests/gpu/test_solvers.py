"""Every GPU solver against the float64 reference: on real devices, and on emulated NVIDIA ones."""

import random
import re

import pytest

from tests.codegen.harness import FULL
from tests.gpu import devices
from tests.gpu.harness import check
from tests.gpu.table import ALIGNED, CASES, F32
from tests.solvers.case import sample

# How many cases each takes in a quick run. OpenCL on a CPU takes a second to build a kernel.
_SAMPLED = {
    "opencl": 8,
    "opencl-gpu": 4,
    "sm_75": 12,
    "sm_80": 12,
    "sm_90a": 24,
    "cuda-sm_75": 200,
    "cuda-sm_80": 200,
}
_MOST_EMULATED = 1000  # In a full run, where all would take hours.


def affordable(cases, name):
    """The emulator takes many seconds over a deep sum, and over every tiling of a product without tensor cores."""
    if name not in devices.EMULATED:
        return cases
    slow = "wide-depthwise|depthwise-gaps" if FULL else "deep|cores-(even|wide|conv|attention).*float32"
    quick = [case for case in cases if not re.search(f"large|long|{slow}", case.name)]
    return random.Random(name).sample(quick, _MOST_EMULATED) if FULL and len(quick) > _MOST_EMULATED else quick


def over(cases, share=1):
    pairs = [
        (case, name)
        for name in devices.CHOSEN
        if name in devices.EMULATED or not devices.is_emulated(name)  # The simulated driver would only repeat those.
        for case in sample(affordable(cases, name), max(_SAMPLED.get(name, len(CASES)) // share, 1), name)
    ]
    return pytest.mark.parametrize(
        ("case", "name"), [pytest.param(*pair, id=f"{pair[0].name}-{pair[1]}") for pair in pairs]
    )


@over(CASES)
def test_a_plan_agrees_with_the_reference(case, name):
    check(
        case,
        devices.device(name),
        others=int(FULL or name == "cuda"),
        most_bindings=3 if name in devices.EMULATED else None,
    )


@over(ALIGNED, share=8)
def test_other_tilings_agree_too(case, name):
    check(case, devices.device(name), others=4 if FULL or name == "cuda" else 1, most_bindings=2)


@over([case for case in ALIGNED if case.inputs[0].dtype == F32 and "attention" not in case.name], share=12)
def test_tf32_is_as_close_as_its_bits_allow(case, name):
    device = devices.device(name)
    if device.description.capability < 80:
        pytest.skip("the device has no TF32")
    assert check(case, device, others=1, allows_tf32=True, most_bindings=2) >= {"tiled"}
