"""TensorRT execution, for `tensorrt` 10 and 11 and for `tensorrt_rtx`, on the CUDA driver API."""
