"""An exported graph, as the checks see it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.export.in_memory_session import InMemorySession, shared_weights
from enginesmith.export.plugin_nodes import Implementations
from enginesmith.export.source_lines import Line
from enginesmith_runtime.ort.simulation import open_graph, prepared_session
from enginesmith_runtime.session import Session
from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.formats.signature import Signature


@dataclass(frozen=True)
class ExportedGraph:
    model: ir.Model
    path: Path
    signature: Signature
    stacks: Mapping[str, Sequence[Line]]
    """The source lines of each node, by its name."""
    notices: list[str]
    was_narrowed: bool
    """Whether the model has float64 inputs, outputs or weights."""
    implementations: Implementations

    def open(self, signature: Signature) -> Session | InMemorySession:
        """Raises `ExecutionError`."""
        if self.implementations or shared_weights(self.model):
            return InMemorySession(self.model, signature, self.implementations)
        return prepared_session(self.model, signature, self.path)

    def in_its_types(self, inputs: Arrays) -> Arrays:
        return {spec.name: np.asarray(inputs[spec.name], spec.dtype) for spec in self.signature.inputs}

    def intermediates(self, inputs: Arrays, names: Collection[str]) -> Arrays:
        """The tensors of these names that the graph has, in one run. Raises `ExecutionError`."""
        model = self.model.clone()
        found = [value for node in model.graph for value in node.outputs if value.name in names]
        found = [value for value in found if isinstance(value.type, ir.TensorType)]
        constants = {
            name: value.const_value.numpy()
            for name, value in model.graph.initializers.items()
            if name in names and value.const_value is not None
        }
        if not found:
            return constants
        model.graph.outputs.clear()
        model.graph.outputs.extend(found)
        return constants | open_graph(model).run(self.in_its_types(inputs), 0)
