import json
import re

import pytest

from conrod.passes import PIPELINE


def test_steps_name_their_nodes_and_count_their_work(conrod):
    document = conrod("profile", "product.onnx", "--json", "--threads", "1").json
    (product,) = (step for step in document["steps"] if step["flops"] == 2 * 8 * 16 * 32)
    assert product["nodes"] == ["multiply"]
    assert product["bytes_moved"] >= 4 * (8 * 16 + 16 * 32 + 8 * 32)
    assert document["steps"][-1]["nodes"] == ["normalise"]
    assert sum(solver["steps"] for solver in document["solvers"]) == len(document["steps"])
    assert document["threads"] == 1


def test_the_text_has_steps_and_totals(conrod):
    status, out, err = conrod("profile", "product.onnx")
    assert (status, err) == (0, "")
    assert re.search(r"^ +\d+ +\S+ +[\d.]+ ms +[\d.]+% +[\d.]+ +[\d.]+ +normalise$", out, re.MULTILINE)
    assert re.search(r"^total +\d+ +[\d.]+ ms +100.0% ", out, re.MULTILINE)


def test_trace_and_dump_describe_the_plan_that_ran_even_if_it_was_cached(conrod, folder):
    assert conrod("run", "product.onnx").status == 0
    steps = conrod("profile", "product.onnx", "--json", "--trace", "trace.json", "--dump", "a/b").json["steps"]

    events = [each for each in json.loads((folder / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert [each["args"]["kernel"] for each in events] == [step["kernel"] for step in steps]

    dump = folder / "a/b"
    graphs = sorted((dump / "graphs").iterdir())
    assert [path.stem.partition("-")[2] for path in graphs] == ["import", *(each.name for each in PIPELINE)]
    assert all("'multiply'" in path.read_text() for path in graphs)
    for kernel in (step["kernel"] for step in steps):
        assert f"call: {kernel}(" in (dump / "plan.txt").read_text()
        assert re.search(rf"^define .*{kernel}", (dump / f"kernels/{kernel}.ll").read_text(), re.MULTILINE)
        assert f"{kernel}:" in (dump / f"kernels/{kernel}.s").read_text()


@pytest.mark.parametrize("flag", ["--trace", "--dump"])
def test_destinations_are_checked_first(conrod, flag):
    status, _, err = conrod("profile", "absent.onnx", flag, "relu.onnx/inside")
    assert status == 1
    assert "cannot write relu.onnx/inside" in err
