import importlib.util
import json

import numpy as np
import onnx
import onnx.parser
import pytest

from benchmarks import __main__ as command
from benchmarks import demo, models, shapes

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs onnxruntime")

ECHO = '<ir_version: 8, opset_import: ["": 17]> model (int64[b, n] ids) => (int64[b, n] y) { y = Neg(ids) }'


@pytest.fixture(autouse=True)
def small_models(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "FOLDER", tmp_path)
    for name in models.NAMES:
        onnx.save(onnx.parser.parse_model(ECHO), tmp_path / f"{name}.onnx")
        np.savez(tmp_path / f"{name}.npz", ids=np.arange(128)[None])


def test_a_broken_model_fails_the_run_but_not_the_other_models(tmp_path, capsys):
    (tmp_path / "vit.onnx").write_text("not a model")
    arguments = "--models vit,minilm --sections speed --subject onnxruntime --against onnxruntime --json"
    assert command.main(arguments.split()) == 1
    speed = json.loads(capsys.readouterr().out)["speed"]
    assert list(speed["failures"]) == ["vit"]
    assert speed["geometric_mean"] == pytest.approx(speed["races"]["minilm"]["comparisons"][0]["ratio"]["median"])


def test_the_shapes_section_reports_on_shapes_that_are_new(capsys):
    assert command.main(["--sections", "shapes", "--subject", "onnxruntime"]) == 0
    assert "over 200 new shapes" in capsys.readouterr().out
    assert len(set(shapes._new_shapes()) - set(shapes.WARM_UP_SHAPES)) == 200


def test_an_unknown_model_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["--models", "alexnet"])
    assert "'alexnet' is not one of" in capsys.readouterr().err


def test_the_demo_says_when_it_builds_its_own_model(tmp_path, monkeypatch, capsys):
    def unreachable():
        raise ConnectionError

    monkeypatch.setattr(demo, "fetch_minilm", unreachable)
    path, inputs = demo.choose_model(tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert list(inputs) == ["image"]
    assert "out of reach" in capsys.readouterr().out
