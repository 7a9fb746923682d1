"""ONNX files from other exporters: their axis names, their state, their noise, and no npz."""

import numpy as np
import onnx
import pytest

import enginesmith
from enginesmith_shared.errors import InputError, InvalidShapeError
from tests.building.helpers import Files, build

DECODER = """g (float[batch, new, 2] x, float[batch, past, 2] past_0, int64[batch, "past + new"] attention_mask)
    => (float[?, ?, 2] y, float[?, ?, 2] present_0) {
    present_0 = Concat<axis = 1>(past_0, x)
    axes = Constant<value = int64[1] {2}>()
    column = Unsqueeze(attention_mask, axes)
    weights = Cast<to = 1>(column)
    y = Mul(present_0, weights)
}"""


def prepare(folder, graph, *dims, **options):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "own": 1]> {graph}'), folder / "source.onnx"
    )
    return enginesmith.prepare(folder / "source.onnx", out_dir=folder, dynamic_dim=dims, **options)


def test_axis_names_are_kept_and_spell_out_relations(tmp_path):
    result = prepare(tmp_path, DECODER, "x:0=1..2", "x:1=1..8", "past_0:1=0..20", state="past_*=present_*")
    assert [spec.shape for spec in result.signature.inputs] == [
        ("batch", "new", 2),
        ("batch", "past", 2),
        ("batch", "past+new"),
    ]
    assert "the inputs are generated" in result.notices[0]
    with enginesmith.Engine(build(Files(result.onnx, result.npz)).path) as engine:
        state, x = engine.start(), np.ones((1, 3, 2), np.float32)
        state.run(x, np.ones((1, 3), np.int64))
        assert state.run(2 * x, np.ones((1, 6), np.int64))["y"][0, :, 0].tolist() == [1, 1, 1, 2, 2, 2]
        with pytest.raises(InvalidShapeError, match=r"must be past\+new, which is 9"):
            state.run(x, np.ones((1, 8), np.int64))
    again = enginesmith.prepare(result.onnx, out_dir=tmp_path / "again", dynamic_dim=["x:1=1..4", "past_0:1=0..9"])
    assert (list(again.signature.relations), again.signature.state) == (["past+new"], result.signature.state)


def test_a_name_with_a_fixed_axis_in_it_gives_a_constant(tmp_path):
    assert prepare(tmp_path, DECODER, "past_0:1=0..20@P", "2:1=1..16").signature.inputs[2].shape == (1, "P+1")


@pytest.mark.parametrize(
    ("flag", "words"),
    [("past_0", "malformed"), ("h=y", "no input matches"), ("x=z", "no output"), ("attention_mask=y", "same type")],
)
def test_a_wrong_link_is_named_and_writes_nothing(flag, words, tmp_path):
    with pytest.raises(InputError, match=words):
        prepare(tmp_path, DECODER, state=flag)
    assert [path.name for path in tmp_path.iterdir()] == ["source.onnx"]


def test_noise_becomes_an_input(tmp_path):
    graph = "g (float[N] x) => (float[N] y) { n = RandomUniformLike<low = 1.0, high = 3.0>(x) y = Add(x, n) }"
    result = prepare(tmp_path, graph, "x:0=1..9", noise_inputs=True)
    with enginesmith.Engine(build(Files(result.onnx, result.npz)).path) as engine:
        assert engine.run(x=[10, 20], noise_0=[0, 0.5])["y"].tolist() == [11, 22]


def test_an_unchecked_graph_needs_no_reference(tmp_path):
    graph = "g (float[N] x) => (float[N] y) { y = own.Thing(x) }"
    with pytest.raises(InputError, match="--unchecked"):
        prepare(tmp_path, graph, "x:0=1..9")
    result = prepare(tmp_path, graph, "x:0=1..9", unchecked=True)
    assert result.signature.unchecked and enginesmith.input_dims_range(result.onnx, 0) == [(1, 9)]


def test_an_fp16_transpose_before_a_product_loads_on_the_cpu(tmp_path):
    graph = """g (float[T, 1, B, 2] x) => (float[B, T, 2] y) <float[2, 2] w = {1, 2, 3, 4}, int64 zero = {0}> {
        steps = Gather<axis = 1>(x, zero)
        first = Transpose<perm = [1, 0, 2]>(steps)
        y = MatMul(first, w)
    }"""
    result = prepare(tmp_path, graph, "x:0=1..9", "x:2=1..4")
    bundle = build(Files(result.onnx, result.npz), "cpu", "fp16")
    nodes = {node.output[0]: node for node in onnx.load(bundle.folder / "model.onnx").graph.node}
    (product,) = (node for node in nodes.values() if node.op_type == "MatMul")
    assert nodes[product.input[0]].op_type == "Transpose"
    assert enginesmith.verify(result.reference, bundle.path).passed
