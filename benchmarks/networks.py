"""The benchmark set's networks in PyTorch, and their export to ONNX."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from benchmarks import samples
from benchmarks.samples import Extent


@dataclass(frozen=True)
class Network:
    module: torch.nn.Module
    inputs: samples.Inputs
    output: str = "logits"

    def export(self, path: Path, *, legacy: bool) -> None:
        torch.onnx.export(
            _PlainTensors(self).eval(),
            tuple(torch.from_numpy(array) for array in self.inputs.values()),
            path,
            input_names=list(self.inputs),
            output_names=[self.output],
            dynamo=not legacy,
            external_data=False,
            verbose=False,
        )


class _PlainTensors(torch.nn.Module):
    """Gives a `transformers` model positional inputs and a single result."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model = network.module
        self.input_names = tuple(network.inputs)
        self.output_name = network.output

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.model(**dict(zip(self.input_names, tensors, strict=True)))[self.output_name]
        return result


def _on_images(module: torch.nn.Module, extent: Extent, size: int = 224) -> Network:
    return Network(module, {"pixel_values": samples.images(extent.batch, size=size)})


# timm's parameter names, and those of the same network in `transformers`. Using timm itself would need torchvision.
_TIMM_TO_TRANSFORMERS = (
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^fc", "classifier.1"),
    *((rf"^layer{stage + 1}", f"resnet.encoder.stages.{stage}.layers") for stage in range(4)),
    *((rf"conv{index + 1}", f"layer.{index}.convolution") for index in range(2)),
    *((rf"bn{index + 1}", f"layer.{index}.normalization") for index in range(2)),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


def _transformers_name(name: str) -> str:
    for pattern, replacement in _TIMM_TO_TRANSFORMERS:
        name = re.sub(pattern, replacement, name)
    return name


def resnet18(extent: Extent) -> Network:
    config = transformers.ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])
    config.num_labels = 1000
    module = transformers.ResNetForImageClassification(config)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    module.load_state_dict({_transformers_name(name): tensor for name, tensor in weights.items()})
    return _on_images(module, extent)


def resnet50(extent: Extent) -> Network:
    return _on_images(transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), extent)


def mobilenetv2(extent: Extent) -> Network:
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config()
    config.num_labels = 1000
    module = transformers.MobileNetV2ForImageClassification(config)
    _settle_batch_norms(module)
    return _on_images(module, extent)


def _settle_batch_norms(module: torch.nn.Module) -> None:
    """Fit the running statistics to the random weights; as initialised, activations fade to nothing."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None  # A plain average over the batches seen.
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            torch.nn.init.normal_(layer.bias, mean=0.5, std=0.3)
    module.train()
    with torch.no_grad():
        for seed in range(1, 4):
            module(torch.from_numpy(samples.images(8, seed=seed)))


def distilbert(extent: Extent) -> Network:
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    module = transformers.DistilBertForSequenceClassification.from_pretrained(repository)
    return Network(module, samples.text(repository, extent))


def vit(extent: Extent) -> Network:
    return _on_images(transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), extent)


def distilgpt2(extent: Extent) -> Network:
    repository = "distilbert/distilgpt2"
    module = transformers.GPT2Model.from_pretrained(repository, use_cache=False)
    return Network(module, samples.text(repository, extent, usual_tokens=64), output="last_hidden_state")


_EAGER = {"attn_implementation": "eager"}  # Swin and T5 export with no other.


def _random(make: Callable[[Any], torch.nn.Module], config: transformers.PretrainedConfig) -> torch.nn.Module:
    """A seeded network. Biases and norms start as zeros and ones, which an engine could drop, so they are moved."""
    torch.manual_seed(0)
    module = make(config)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def swin(extent: Extent) -> Network:
    config = transformers.SwinConfig.from_dict({"num_labels": 1000, **_EAGER})  # The defaults are Swin-T.
    return _on_images(_random(transformers.SwinForImageClassification, config), extent)


def segformer(extent: Extent) -> Network:
    config = transformers.SegformerConfig.from_dict({"num_labels": 150})  # The defaults are B0.
    module = _random(transformers.SegformerForSemanticSegmentation, config)
    _settle_batch_norms(module)
    return _on_images(module, extent, size=256)


def whisper(extent: Extent) -> Network:
    config = transformers.WhisperConfig()  # The defaults are Whisper-tiny.
    features = samples.signal(extent.batch, config.num_mel_bins, 3000)
    return Network(_random(WhisperEncoder, config), {"input_features": features}, output="last_hidden_state")


def t5(extent: Extent) -> Network:
    config = transformers.T5Config.from_dict({"use_cache": False, **_EAGER})  # The defaults are T5-small.
    inputs = samples.token_ids(extent.batch, extent.tokens or 128)
    return Network(_random(transformers.T5EncoderModel, config), inputs, output="last_hidden_state")


class _Recurrent(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = torch.nn.GRU(width, width, num_layers=2)

    def forward(self, sequence: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"states": self.layers(sequence)[0]}


def gru(extent: Extent) -> Network:
    torch.manual_seed(0)
    return Network(_Recurrent(256), {"sequence": samples.signal(100, extent.batch, 256)}, output="states")


BY_NAME: dict[str, Callable[[Extent], Network]] = {
    make.__name__: make
    for make in (resnet18, resnet50, mobilenetv2, distilbert, vit, distilgpt2, swin, segformer, whisper, t5, gru)
}
