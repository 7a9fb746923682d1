"""Running engines on ONNX Runtime."""
