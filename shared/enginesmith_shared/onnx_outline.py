"""A released import path that builder plug-ins use. The definitions are in `formats.onnx_outline`."""

from enginesmith_shared.formats.onnx_outline import read_outline

__all__ = ["read_outline"]
