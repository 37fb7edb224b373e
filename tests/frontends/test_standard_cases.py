"""The operator cases that ship with the `onnx` package, through the reference interpreter."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from conrod.errors import UnsupportedError
from conrod.frontends.onnx.operators import LOWERINGS
from tests.frontends.support import run

# Why a case may be refused. Any other refusal is a failure.
KNOWN_GAPS = (
    "that is not supported:",
    "that are not supported:",
    "tensors of type",
    "values of sequence type",
    "values of optional type",
    "training mode",
    "indices of the maxima",
    "scattering with a reduction",
    "is not supported; convert the model",
)
# Cases whose stored results are not the ones that Conrod gives.
DIFFERENT = {
    r"cast(like)?_FLOAT(16)?_to_U?INT4": "the standard leaves a cast out of range undefined",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "it counts the overhang as padding",
    r"attention_4d_causal_fp16_expanded": "it rounds every partial sum to float16",
    r"logsoftmax_small_log_probability_.*_expanded": "the graph as written cannot give the result",
    r"(logsoftmax_small_log_probability|sce_small_loss)_float64": "the reference LogSoftmax gives 0 for -1e-17",
}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if not re.search("|".join(DIFFERENT), case.name)]


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def run_case(case):
    """Inputs become initialisers, from the last on, until the model no longer asks to know them."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {info.name: as_array(data) for info, data in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    while True:
        try:
            return run(model.SerializeToString(), feeds)
        except UnsupportedError as error:
            if "known before a run" not in str(error) or not feeds:
                raise
        name, data = feeds.popitem()
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(data), name))


def check(case):
    for actual, stored in zip(run_case(case).values(), case.data_sets[0][1], strict=True):
        expected = np.asarray(as_array(stored))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # As in onnx's runner.
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def test_every_case_passes_or_is_refused_for_a_known_reason(cases):
    failures, passed = {}, set()
    for case in cases:
        try:
            check(case)
            passed |= {node.op_type for node in case.model.graph.node}
        except Exception as error:
            if not (isinstance(error, UnsupportedError) and any(gap in str(error) for gap in KNOWN_GAPS)):
                failures[case.name] = " ".join(repr(error).split())[:300]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    assert set(LOWERINGS) - passed == set()
