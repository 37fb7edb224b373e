import sys

import numpy as np
import onnx
import pytest

from conrod import __version__
from conrod.inspect.job import Job

X = np.array([[-1, 2, 7], [np.inf, 0, 1]], np.float32)


def test_given_inputs_are_run_written_and_summarised(conrod):
    np.savez("in.npz", x=X)
    status, out, err = conrod("run", "relu.onnx", "--inputs", "in.npz", "-o", "out", "--threads", "1")
    assert (status, err) == (0, "")
    assert [line.split() for line in out.splitlines()[1:]] == [["y", "float32", "[2,", "3]", "0", "2", "7", "1"]]
    assert np.array_equal(np.load("out")["y"], np.maximum(X, 0))

    document = conrod("run", "relu.onnx", "--inputs", "in.npz", "--json").json
    assert document["random_inputs"] is False
    assert document["outputs"] == [
        {"name": "y", "dtype": "float32", "shape": [2, 3], "not_finite": 1, "minimum": 0, "mean": 2, "maximum": 7}
    ]


def test_random_inputs_are_announced_and_repeat(conrod):
    first, second = (conrod("run", "relu.onnx", "--shape", "x=50,3") for _ in range(2))
    assert first == second
    assert first.out.startswith("Inputs are seeded random values: x float32[50, 3].")


def test_random_inputs_that_do_not_fit_are_called_random(conrod):
    status, _, err = conrod("run", "bounded.onnx")
    assert status != 0
    assert "The inputs were random" in err
    assert "--shape" in err


def test_other_inputs_follow_a_given_shape(conrod):
    document = conrod("run", "masked.onnx", "--shape", "ids=2,5", "--json").json
    assert [each["shape"] for each in document["inputs"] + document["outputs"]] == [[2, 5]] * 3


def test_a_model_that_declares_no_rank_takes_it_from_the_command(conrod):
    np.savez("in.npz", x=X)
    assert conrod("run", "rankless.onnx", "--inputs", "in.npz", "--json").json["outputs"][0]["shape"] == [2, 3]
    assert conrod("run", "rankless.onnx", "--shape", "x=", "--json").json["outputs"][0]["shape"] == []


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("absent.onnx", 1, "absent.onnx: No such file"),
        (".", 1, "Is a directory"),
        ("wide.npz", 1, "wide.npz"),
        ("unknown.onnx", 1, "Mystery"),
        ("unknown.onnx --shape x=2", 1, "Mystery"),
        ("rankless.onnx", 1, "rank of input 'x'"),
        ("hf://nonsense", 1, "owner/repo/file"),
        ("relu.onnx --inputs absent.npz", 1, "absent.npz"),
        ("relu.onnx --inputs relu.onnx", 1, "not a whole .npz file"),
        ("relu.onnx --inputs wide.npz", 1, "must have type float32, but has type float64"),
        ("masked.onnx --inputs wide.npz", 1, "input 'ids' is missing"),
        ("relu.onnx --shape z=1,3", 1, "no input 'z'"),
        ("relu.onnx --shape x=1,4", 1, "(1, 4) does not fit"),
        ("relu.onnx --shape x=999999999999999999,3", 1, "make input 'x'"),
        ("relu.onnx --shape 1,3", 2, "'1,3' is not"),
        ("relu.onnx --shape x=1x3", 2, "'x=1x3' is not"),
        ("relu.onnx --shape x=-1,3", 2, "'x=-1,3' is not"),
        ("relu.onnx --shape x=1,,3", 2, "'x=1,,3' is not"),
        ("relu.onnx --shape x=1,3 --shape x=2,3", 2, "given twice"),
        ("relu.onnx --shape x=1,3 --inputs wide.npz", 2, "cannot go with --inputs"),
        ("relu.onnx --threads 0", 2, "--threads"),
        # The model is absent too, so these are found before any work is done.
        ("absent.onnx -o nowhere/out.npz", 1, "cannot write nowhere/out.npz: No such file"),
        ("absent.onnx -o .", 1, "cannot write .: Is a directory"),
    ],
)
def test_a_failure_is_a_short_message_that_names_its_cause(conrod, arguments, status, cause):
    np.savez("wide.npz", x=np.zeros((1, 3)))
    ending = conrod("run", *arguments.split())
    assert (ending.status, ending.out) == (status, "")
    assert cause in ending.err
    assert "fault in Conrod" not in ending.err
    assert len(ending.err.splitlines()) <= 5


def test_a_failed_run_leaves_the_old_output(conrod, folder):
    (folder / "out.npz").write_text("old")
    before = sorted(folder.iterdir())
    assert conrod("run", "unknown.onnx", "-o", "out.npz").status == 1
    assert (folder / "out.npz").read_text() == "old"
    assert sorted(folder.iterdir()) == before


@pytest.mark.skipif(sys.flags.dev_mode, reason="development mode shows the traceback")
def test_even_a_fault_of_our_own_has_no_traceback(conrod, monkeypatch):
    monkeypatch.setattr(Job, "run", lambda *arguments: {}["lost"])
    status, _, err = conrod("run", "relu.onnx")
    assert status == 1
    assert err.startswith("conrod: error: a fault in Conrod: KeyError('lost')\n")


@pytest.mark.parametrize("command", ["run", "profile"])
def test_names_are_shown_as_text(conrod, command):
    name = "[bold]a[/x]:smile:\x1b[2J\x9b\n\u202eé"
    model = onnx.load("relu.onnx")
    node = model.graph.node[0]
    node.name = node.output[0] = model.graph.output[0].name = name
    node.input[0] = model.graph.input[0].name = f"{name}="
    onnx.save(model, "named.onnx")
    out = conrod(command, "named.onnx", "--shape", f"{name}==2,3").out
    assert out.count(r"[bold]a[/x]:smile:\x1b[2J\x9b\n\u202eé") == 2
    assert all(line.isprintable() for line in out.split("\n"))
    assert conrod(command, "named.onnx", "--json").json["inputs"][0]["name"] == f"{name}="


def test_messages_show_paths_as_text(conrod):
    assert r"\x1b[2J.onnx" in conrod("run", "\x1b[2J.onnx").err


def test_version(conrod):
    assert conrod("--version") == (0, f"conrod {__version__}\n", "")


@pytest.mark.parametrize("command", ["", "run", "bench", "profile", "cache", "cache info", "cache clear"])
def test_help(conrod, command):
    status, out, _ = conrod(*command.split(), "--help")
    assert status == 0
    assert out.startswith(f"Usage: conrod {command}")
