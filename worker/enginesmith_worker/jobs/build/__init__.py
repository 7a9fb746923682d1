"""The build job: from an ONNX file and its samples to a bundle."""
