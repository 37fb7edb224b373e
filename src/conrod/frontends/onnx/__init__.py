"""The ONNX importer."""

from conrod.frontends.onnx.model import read_onnx

__all__ = ["read_onnx"]
