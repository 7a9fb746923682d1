"""Tracing a PyTorch module and converting the trace to ONNX."""
