"""What a stand-in plan computes, and what TensorRT's builder would have worked out about its tensors."""

import numpy as np
import onnx_ir as ir
import onnxruntime

_SIZED_BY_DATA = {"NonZero", "Compress", "Unique"}
_SHAPE_OPERAND = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Tile": 1}


class Network:
    """`aliases` maps an output to the input that it updates in place."""

    def __init__(self, model, signature, *, aliases=None):
        self.signature = signature
        self.aliases = aliases or {}
        graph = model.graph
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(ir.serde.serialize_model(model).SerializeToString(), options)
        self.layers = {node.name: node.op_type for node in graph}
        self.outputs = [value.name for value in graph.outputs]
        self.inputs = {f"__{v.name}" if v.name in self.outputs else v.name: v.name for v in graph.inputs}
        """The ONNX name of each input, by the name that the parser gives it."""
        values = dict(zip([*self.inputs, *self.outputs], [*graph.inputs, *graph.outputs], strict=True))
        self._onnx_dtypes = {name: value.dtype.numpy() for name, value in values.items()}
        self.dtypes = {name: np.dtype("float32") if t == "float64" else t for name, t in self._onnx_dtypes.items()}
        self.shapes = {name: tuple(d if isinstance(d, int) else -1 for d in v.shape) for name, v in values.items()}
        self.shape_tensors = {name for name, value in values.items() if _is_shape_tensor(value)}
        self.sized_by_data = _following_data(graph) & set(self.outputs)
        self.capturable = not any(node.op_type in {*_SIZED_BY_DATA, "Loop", "If"} for node in graph)

    def compute(self, inputs):
        feeds = {self.inputs[name]: array.astype(self._onnx_dtypes[name]) for name, array in inputs.items()}
        outputs = zip(self.outputs, self._session.run(self.outputs, feeds), strict=True)
        return {name: array.astype(self.dtypes[name]) for name, array in outputs}

    def takes(self, name, shape, profile):
        low, high = (self.signature.graph_shapes(point, profile)[self.inputs[name]] for point in ("min", "max"))
        return len(shape) == len(low) and all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))


def _is_shape_tensor(value):
    if producer := value.producer():
        return producer.op_type == "Shape"
    return any(_SHAPE_OPERAND.get(use.node.op_type) == use.idx for use in value.uses())


def _following_data(graph):
    names = set()
    for node in graph:
        if node.op_type in _SIZED_BY_DATA or any(value.name in names for value in filter(None, node.inputs)):
            names.update(value.name for value in node.outputs)
    return names
