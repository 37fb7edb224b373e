from dataclasses import astuple

import ml_dtypes
import numpy as np
import pytest

from conrod.errors import InputError
from conrod.inspect.outputs import summarise, write_outputs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("array", "figures"),
    [
        (np.array([1, np.nan, 4, -np.inf], np.float16), (2, 1, 2.5, 4)),
        (np.array([1, 2], ml_dtypes.bfloat16), (0, 1, 1.5, 2)),
        (np.array([1.5e308, 1.5e308]), (0, 1.5e308, 1.5e308, 1.5e308)),
        (np.array(2**62 + 1), (0, 2**62 + 1, 2.0**62, 2**62 + 1)),
        (np.array([True, False]), (0, 0, 0.5, 1)),
        (np.array([np.nan]), (1, None, None, None)),
        (np.zeros((0, 3)), (0, None, None, None)),
        (np.array(["word"], object), (0, None, None, None)),
    ],
)
def test_summaries(array, figures):
    assert astuple(summarise("y", array)) == ("y", str(array.dtype), array.shape, *figures)


def test_numpy_reads_back_any_name_and_type(tmp_path):
    outputs = {name: np.array([number]) for number, name in enumerate(["file", "allow_pickle", "/a/b:0", "é"])}
    write_outputs(tmp_path / "out.npz", outputs | {"narrow": np.array([1.5], ml_dtypes.bfloat16)})
    assert dict(np.load(tmp_path / "out.npz")) == outputs | {"narrow": np.array([1.5], np.float32)}


@pytest.mark.parametrize("name", ["a\0b", "x" * 70_000], ids=["nul", "long"])
def test_a_name_that_the_format_cannot_hold_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot hold the name"):
        write_outputs(tmp_path / "out.npz", {name: np.zeros(1)})
    assert not list(tmp_path.iterdir())
