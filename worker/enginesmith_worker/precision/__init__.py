"""Low precision, written into the graph: TensorRT builds exactly the types that it is given.

    spans -> hazards and patterns -> plan -> floats or int8

`rounding` lets a CPU compute as a GPU would, and `explain` uses it to find what to keep in fp32.
"""
