import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith import Engine, InputError, InvalidShapeError
from enginesmith_shared.errors import InvalidValueError
from enginesmith_shared.formats.ranges import Step
from tests.runtime.bundles import make_model, pack, reshaping, scaling
from tests.support.models import point_inputs

POINTS, GAINS = point_inputs(5).values()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine(pack(tmp_path_factory.mktemp("bundle") / "m.tgz", scaling()), threads=1)


def passing_through(onnx_type, shape="", **spec):
    return make_model(
        f"g ({onnx_type}{shape} x) => ({onnx_type}{shape} y) {{ y = Identity(x) }}", {}, inputs={"x": spec}
    )


def test_inputs_go_by_position_by_name_or_in_a_dict(engine):
    for outputs in (
        engine.run(POINTS, GAINS),
        engine.run(gains=GAINS, points=POINTS),
        engine.run(POINTS, gains=GAINS),
        engine.run({"gains": GAINS, "points": POINTS}),
    ):
        assert list(outputs) == ["scaled", "total"]
        np.testing.assert_array_equal(outputs["scaled"], POINTS * GAINS)


def test_an_input_may_be_called_self(engine_of):
    engine = engine_of(make_model("g (float[N] self) => (float[N] y) { y = Neg(self) }"))
    assert engine.run(self=[1.0])["y"] == engine.run({"self": [1.0]})["y"] == -1


@pytest.mark.parametrize(
    ("args", "named", "text"),
    [
        ((POINTS,), {}, "input 1 (gains) is missing"),
        ((POINTS, GAINS, GAINS), {}, "takes 2 inputs, and got 3"),
        ((POINTS, GAINS), {"points": POINTS}, "input 0 (points) is given twice"),
        ((POINTS,), {"gain": GAINS}, "did you mean 'gains'?"),
    ],
)
def test_wrong_arguments_are_named(engine, args, named, text):
    with pytest.raises(InputError, match=re.escape(text)):
        engine.run(*args, **named)


@pytest.mark.parametrize(
    ("points", "text"),
    [
        (POINTS[0], "input 0 (points) has rank 1"),
        (POINTS[:, :3], "axis 0:1: size 3, but the axis is fixed at 4"),
        (POINTS[:0], "axis 0:0: size 0 is outside the range 1..64"),
        (POINTS[:4], "input 1 (gains), axis 1:0: size 5 differs from size 4"),
        (POINTS.astype(np.float64), "input 0 (points) has type float64; expected float32"),
        (None, "has type object"),
        ("text", "has type str"),
        ([[1.0], [1.0, 2.0]], "cannot be read as an array"),
    ],
)
def test_a_wrong_array_is_refused_and_the_engine_still_runs(engine, points, text):
    with pytest.raises(InvalidShapeError, match=re.escape(text)):
        engine.run(points, GAINS)
    assert engine.run(POINTS, GAINS)["scaled"].shape == (5, 4)


@given(st.integers(0, 70), st.integers(0, 70) | st.none())
def test_exactly_the_equal_sizes_in_range_run(engine, rows, gain_rows):
    points, gains = point_inputs(rows)["points"], point_inputs(rows if gain_rows is None else gain_rows)["gains"]
    if 1 <= len(points) == len(gains) <= 64:
        np.testing.assert_array_equal(engine.run(points, gains)["scaled"], points * gains)
    else:
        with pytest.raises(InvalidShapeError):
            engine.run(points, gains)


def test_a_size_between_steps_is_refused(engine_of):
    engine = engine_of(scaling({"N": (8, 64)}, steps={"N": Step(step=8)}))
    assert engine.run(point_inputs(16))["scaled"].shape == (16, 4)
    with pytest.raises(InvalidShapeError, match="multiples of 8"):
        engine.run(point_inputs(17))


def test_values_that_set_a_shape_are_held_to_their_range(engine_of):
    engine, x = engine_of(reshaping()), np.arange(12, dtype=np.float32)
    assert engine.run(x, (2, 6))["y"].shape == (2, 6)
    with pytest.raises(InvalidShapeError, match=r"input 1 \(shape\), element 0: value 1 is outside the range 2\.\.6"):
        engine.run(x, (1, 12))
    with pytest.raises(InvalidShapeError, match="fixed at 2"):
        engine.run(x, (2, 3, 2))


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda array: array[::-1],
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: np.broadcast_to(array[0], array.shape),
        lambda array: array.astype(">f4"),
        read_only,
        misaligned,
        np.ndarray.tolist,
    ],
)
def test_any_memory_layout_gives_the_same_result(engine, layout):
    points = layout(POINTS)
    np.testing.assert_array_equal(engine.run(points, GAINS)["scaled"], np.array(points, np.float32) * GAINS)


def test_torch_tensors_are_taken_as_they_are(engine):
    torch = pytest.importorskip("torch")
    points = torch.tensor(POINTS.T.copy(), requires_grad=True).T
    np.testing.assert_array_equal(engine.run(points, torch.tensor(GAINS))["scaled"], POINTS * GAINS)
    with pytest.raises(InvalidShapeError, match="has type bfloat16"):
        engine.run(points.bfloat16(), GAINS)


@pytest.mark.parametrize(
    ("onnx_type", "value"),
    [("float", 1.5), ("float", 2), ("float", np.float32(3)), ("int32", -7), ("uint8", 255), ("bool", True)],
)
def test_a_python_scalar_takes_the_inputs_type(engine_of, onnx_type, value):
    y = engine_of(passing_through(onnx_type)).run(value)["y"]
    assert (y.shape, y.item()) == ((), value)


@pytest.mark.parametrize(
    ("onnx_type", "value", "error"),
    [
        ("int32", 1.5, InvalidShapeError),
        ("bool", 2, InvalidShapeError),
        ("float", np.float64(1), InvalidShapeError),
        ("int64", 2**70, InvalidShapeError),
        ("int64", 2**63, InvalidValueError),
        ("uint8", -1, InvalidValueError),
        ("float", 1e300, InvalidValueError),
    ],
)
def test_a_scalar_is_never_cut_to_fit(engine_of, onnx_type, value, error):
    with pytest.raises(error, match=r"input 0 \(x\)"):
        engine_of(passing_through(onnx_type)).run(value)


def test_the_type_that_prepare_narrowed_is_cast(engine_of):
    engine = engine_of(passing_through("float", "[2]", cast_from="float64"))
    np.testing.assert_array_equal(engine.run(np.array([0.1, np.inf]))["y"], np.float32([0.1, np.inf]), strict=True)
    with pytest.raises(InvalidValueError, match="does not fit in float32"):
        engine.run(np.array([0, 1e39]))
    with pytest.raises(InvalidShapeError, match="expected float32 or float64"):
        engine.run(np.array([1, 2]))
