"""`prepare`: export a model to ONNX, and prove the result across its input ranges."""
