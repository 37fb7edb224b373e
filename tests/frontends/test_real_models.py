"""Graphs that other engines got wrong, published models, and what PyTorch's two exporters write."""

import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.frontends.support import FULL, assert_agree, floats, load, peer, read, run, run_graph

SHARED = Path(__file__).parents[3] / "shared"


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"{path} is not beside the checkout")
    return SHARED / path


def test_known_pitfalls():
    for name, case in tomllib.loads(shared("cases/onnx.toml").read_text()).items():
        model = onnx.parser.parse_model(case["model"])
        source = read(model)
        feeds, expected = (
            {each.name: np.array(case[side][each.name], each.dtype.numpy).reshape(each.shape) for each in declared}
            for side, declared in (("inputs", source.inputs), ("outputs", source.outputs))
        )
        try:
            assert_agree(run(model, feeds), expected.values())
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")


def example(value):
    shape = [size if isinstance(size, int) else 64 if axis else 1 for axis, size in enumerate(value.shape)]
    return (
        floats(*shape) if value.dtype.is_float else np.random.default_rng(0).integers(0, 256, shape, value.dtype.numpy)
    )


@pytest.mark.parametrize("name", ["mnist", "ultraface", "yunet", *(["magika", "basic_pitch"] if FULL else [])])
def test_published_models(name):
    path = shared(f"models/onnx/{name}.onnx")
    graph = load(path.read_bytes(), folder=path.parent)
    feeds = {value.name: example(value) for value in graph.inputs}
    assert_agree(run_graph(graph, feeds), peer(onnx.load(path))(feeds))


def small_network(torch):
    """The idioms of transformers and of image models, in one module that exports quickly."""
    nn, functional = torch.nn, torch.nn.functional

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(20, 8), nn.Parameter(torch.randn(1, 32, 8))
            self.norm, self.qkv = nn.LayerNorm(8), nn.Linear(8, 24)
            self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2))
            self.head = nn.Linear(4, 3)

        def forward(self, ids, mask, image):
            batch, length = ids.shape
            x = self.norm(self.words(ids) + self.places[:, :length])
            q, k, v = (each.view(batch, length, -1, 4).transpose(1, 2) for each in self.qkv(x).split(8, -1))
            allowed = torch.ones(length, length).tril().bool() & mask.bool()[:, None, None, :]
            text = functional.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2)
            features = functional.interpolate(self.stem(image), scale_factor=2.0, mode="bilinear")
            return functional.gelu(text)[:, -1], self.head(features.mean((2, 3))), features

    torch.manual_seed(0)
    return Network().eval()


def network_inputs(batch, length, side):
    ids = np.random.default_rng(0).integers(0, 20, (batch, length))
    mask = np.broadcast_to(np.arange(length) < length - 1, ids.shape).astype(np.int64)
    return {"ids": ids, "mask": mask, "image": floats(batch, 3, side, side + 2)}


@pytest.mark.parametrize(
    ("dynamo", "opset"),
    [(False, 14), (True, 23), *([(False, 17), (False, 20), (True, 18), (True, 20)] if FULL else [])],
)
def test_pytorch_exports(dynamo, opset, tmp_path):
    torch = pytest.importorskip("torch")
    network, traced = small_network(torch), network_inputs(2, 5, 12)
    text, image = {0: "batch", 1: "length"}, {0: "batch", 2: "height", 3: "width"}
    free = {"dynamic_shapes" if dynamo else "dynamic_axes": {"ids": text, "mask": text, "image": image}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, traced.values())),
            tmp_path / "network.onnx",
            input_names=list(traced),
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **free,
        )
    graph = load((tmp_path / "network.onnx").read_bytes(), folder=tmp_path)
    for feeds in (traced, network_inputs(1, 9, 17), network_inputs(3, 2, 8)):
        expected = network(*map(torch.from_numpy, feeds.values()))
        assert_agree(run_graph(graph, feeds), [each.detach().numpy() for each in expected])
