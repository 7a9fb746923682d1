"""`prepare`: export a model to ONNX, and check the result across its input ranges."""
