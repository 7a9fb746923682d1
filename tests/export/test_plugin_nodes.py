"""Custom nodes in prepare, for which PyTorch stands in."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from enginesmith import prepare
from enginesmith.analysis import register_shape_fn
from enginesmith_shared.errors import ExportError, InputError
from enginesmith_shared.formats.reference import read_reference
from tests.building.helpers import matrix, normal, save
from tests.export.kit import Case, outputs_in
from tests.support.models import parse_model

FUNCTION = """
class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, k):
        return {forward}

    @staticmethod
    def symbolic(g, x, k):
        rows, best = g.op("tests::{name}", x, k_i=k, outputs=2)
        return rows.setType(x.type().with_sizes([None, 3])), best

halves = Halves.apply
"""
IN_NUMPY = "torch.from_numpy(x.numpy()[::2] * k), torch.from_numpy(x.numpy().argmax(1))"


@torch.library.custom_op("tests::Scale", mutates_args=())
def scale(x: torch.Tensor, gain: float = 2.0) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * np.float32(gain))


scale.register_fake(lambda x, gain=2.0: torch.empty_like(x))


@register_shape_fn("tests", "Halves")
def halves_shapes(ctx, node):
    rows, columns = node.inputs[0].shape
    ctx.set_shape_and_dtype(node.outputs[0], ir.Shape([(rows + 1) // 2, columns]), ir.DataType.FLOAT)
    ctx.set_shape_and_dtype(node.outputs[1], ir.Shape([rows]), ir.DataType.INT64)


def custom_nodes(result):
    nodes = [node for node in onnx.load(result.onnx).graph.node if node.domain]
    return [
        (node.op_type, {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}) for node in nodes
    ]


def test_a_custom_op_and_a_function_become_nodes_and_the_rest_is_checked(tmp_path):
    forward = "h = self.l(x)\nrows, best = halves(torch.ops.tests.Scale(h, 3.0) + h, 4)\nreturn self.l(rows), best, h"
    top = FUNCTION.format(name="Halves", forward=IN_NUMPY)
    result = Case(forward, init="self.l = nn.Linear(3, 3)", top=top).prepare(tmp_path)
    assert custom_nodes(result) == [("Scale", {"gain": 3}), ("Halves", {"k": 4})]
    assert (result.sizes_checked, result.backend.split()[0]) == (32, "PyTorch")
    assert "can compute Halves, Scale, so compile it with --plugin" in result.notices[0]


def test_a_branch_after_a_plugin_node_is_still_found(tmp_path):
    with pytest.raises(ExportError, match="the exported graph is wrong"):
        Case("y = torch.ops.tests.Scale(x)\nreturn y + 1 if y.shape[0] == 19 else y").prepare(tmp_path)


def test_with_no_shape_function_forward_is_traced_where_it_can_be(tmp_path):
    case = Case("return halves(x, 4)", top=FUNCTION.format(name="Unshaped", forward="x[::2] * k, x.argmax(1)"))
    result = case.prepare(tmp_path)
    case.assert_right(result)
    assert "Halves.forward is traced, and needs no plugin" in result.notices[0]
    with pytest.raises(ExportError, match=r"(?s)has no shape function.*register_shape_fn\('tests', 'Unshaped'\)"):
        Case("return halves(x, 4)", top=FUNCTION.format(name="Unshaped", forward=IN_NUMPY)).prepare(tmp_path)


def prepare_onnx(folder, nodes):
    model = parse_model(f"g (float[N, 3] x) => (float[?, 3] y) {{ {nodes} y = MatMul(p, w) }}", w=matrix(3, 3))
    model.opset_imports["tests"] = 1
    files = save(folder, model, {"x": normal(4, 3)})
    return prepare(files.onnx, *outputs_in(folder), npz=files.npz, dynamic_dim="0:0=1..9")


def test_an_onnx_has_pytorchs_operator_of_that_name_as_its_reference(tmp_path):
    example = read_reference(prepare_onnx(tmp_path, "p = tests.Scale<gain=5.0>(x)").reference).samples[0]
    np.testing.assert_allclose(example.outputs["y"], normal(4, 3) * 5 @ matrix(3, 3), rtol=1e-5)


def test_an_onnx_with_only_a_shape_function_stores_no_reference(tmp_path):
    result = prepare_onnx(tmp_path, "p, best = tests.Halves(x)")
    assert result.sizes_checked == 9 and any("only shapes are checked" in each for each in result.notices)
    assert {each.name: each.type.tensor_type.elem_type for each in onnx.load(result.onnx).graph.value_info}["p"] == 1
    assert not any(each.outputs for each in read_reference(result.reference).samples)
    with pytest.raises(InputError, match=r"(?s)has no reference.*register_shape_fn"):
        prepare_onnx(tmp_path, "p = tests.Unknown(x)")
