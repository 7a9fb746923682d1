"""The models that prepare takes: a PyTorch model file, or an ONNX file."""
