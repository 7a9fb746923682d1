"""Low precision, written into the graph: TensorRT builds exactly the types that it is given.

    spans -> hazards and patterns -> plan -> quantisation and floats

`explain` runs the graph with a GPU's rounding, to find what to keep in fp32.
"""
