"""A strict stand-in for an NVIDIA GPU: the CUDA driver and TensorRT's runtime, so that the real execution code runs.

It computes with ONNX Runtime and its clock is made up, so no figure from it means anything.
"""
