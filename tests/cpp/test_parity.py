"""The same outputs and the same refusals as Python."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from enginesmith import Engine
from enginesmith_shared.formats.ranges import Step, ValueRange
from enginesmith_shared.formats.signature import Check
from tests.cpp.bundles import gives, packed, profile, takes
from tests.cpp.native import NativeEngine
from tests.cpp.parity import same_refusal, same_result
from tests.support.models import point_inputs

NUMBERS = [
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


def both(native, bundle):
    return native.open(bundle), Engine(bundle, threads=1)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_a_built_bundle_runs_at_every_size_up_and_down(native, points):
    native.open(points.bundle)
    for rows in [*range(1, 65), 3, 64, 1]:
        inputs = point_inputs(rows)
        np.testing.assert_allclose(native.run(*inputs.values())["scores"], points.expected(**inputs), atol=1e-5)


def test_the_library_in_the_python_package_gives_the_very_same_bits(build, points, tmp_path):
    (library,) = (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so*")
    inputs = point_inputs(33)
    with NativeEngine(build.driver, tmp_path) as native:
        found = native.open(points.bundle, 0, library).run(*inputs.values())
    np.testing.assert_array_equal(found["scores"], Engine(points.bundle, threads=1).run(inputs)["scores"])


@pytest.mark.parametrize(
    "arrays",
    [
        (floats(0, 4), floats(0, 1)),
        (floats(65, 4), floats(65, 1)),
        (floats(8, 5), floats(8, 1)),
        (floats(8, 4), floats(9, 1)),
        (floats(8, 4), floats(8)),
        (floats(), floats(8, 1)),
        (floats(8, 4).astype("float64"), floats(8, 1)),
        (floats(8, 4), floats(8, 1).astype("int32")),
    ],
    ids=["below", "above", "fixed axis", "tied axes", "rank", "scalar", "wider type", "type of equal width"],
)
def test_a_built_bundle_refuses_alike(native, points, arrays):
    assert same_result(*both(native, points.bundle), *arrays) == "ERROR_INVALID_SHAPE"


def test_ranges_overall_and_for_each_profile(native, tmp_path):
    bundle = packed(
        tmp_path,
        "g (float[1, 3, H, W] image) => (float[1, 3, H, W] y) { y = Relu(image) }",
        [takes("image", "float32", 1, 3, "H", "W")],
        [gives("y")],
        profiles=[profile(H=(10, 64), W=(10, 300)), profile(H=(65, 224), W=(10, 100))],
    )
    native, engine = both(native, bundle)
    assert native.input_dims_range(0) == [(1, 1), (3, 3), (10, 224), (10, 300)]
    for query in [("image",), (0, 0), ("image", 1)]:
        assert native.input_dims_range(*query) == engine.input_dims_range(*query)
    for query in [(1,), (-1,), ("imag",), (0, 2)]:
        same_refusal(lambda q=query: native.input_dims_range(*q), lambda q=query: engine.input_dims_range(*q))


def test_every_pair_of_sizes_under_steps_and_profiles_with_a_gap(native, tmp_path):
    bundle = packed(
        tmp_path,
        "g (float[A, B] x) => (float[A, B] y) { y = Neg(x) }",
        [takes("x", "float32", "A", "B")],
        [gives("y")],
        profiles=[profile(A=(2, 6), B=(1, 5)), profile(A=(10, 12), B=(4, 9))],
        steps={"A": Step(step=2), "B": Step(step=4, remainders=(0, 1))},
    )
    native, engine = both(native, bundle)
    codes = Counter(same_result(native, engine, floats(*shape)) for shape in itertools.product(range(14), range(11)))
    assert codes == {"OK": 3 * 3 + 2 * 4, "ERROR_INVALID_SHAPE": 14 * 11 - 17}
    off_step = same_refusal(lambda: native.run(floats(2, 7)), lambda: engine.run(floats(2, 7)))
    assert off_step.hint == "pad or crop to a valid size, such as 8"


def test_outputs_whose_size_follows_the_data_down_to_nothing(native, tmp_path):
    bundle = packed(
        tmp_path,
        """g (float[N] x) => (float[M] kept, float total) {
            zero = Constant<value = float {0}>()
            positive = Greater(x, zero)
            kept = Compress(x, positive)
            total = ReduceSum<keepdims = 0>(kept)
        }""",
        [takes("x", "float32", "N")],
        [gives("total"), gives("kept")],
        profiles=[profile(N=(0, 100))],
    )
    native, engine = both(native, bundle)
    for x in [floats(100), floats(0), -np.ones(5, "float32"), floats(7)]:
        assert same_result(native, engine, x) == "OK"
        assert len(native.output("kept")) == (x > 0).sum()


def test_every_type_passes_through(native, tmp_path):
    spelled = [{"float32": "float", "float64": "double"}.get(name, name) for name in NUMBERS]
    inputs, outputs = (", ".join(f"{kind}[3] {side}{n}" for n, kind in enumerate(spelled)) for side in "xy")
    body = "\n".join(f"y{n} = Identity(x{n})" for n in range(len(NUMBERS)))
    bundle = packed(
        tmp_path,
        f"g ({inputs}) => ({outputs}) {{ {body} }}",
        [takes(f"x{n}", dtype, 3) for n, dtype in enumerate(NUMBERS)],
        [gives(f"y{n}", dtype) for n, dtype in enumerate(NUMBERS)],
    )
    assert same_result(*both(native, bundle), *(np.array([0, 1, 100], dtype) for dtype in NUMBERS)) == "OK"


@pytest.mark.parametrize(
    ("weights", "ids", "code"),
    [
        (np.array([0.1, np.inf]), np.array([-(2**31), 2**31 - 1]), "OK"),
        (np.array([0.1, 2], "float32"), np.array([1, 2], "int32"), "OK"),
        (np.array([0.1, 1e300]), np.array([1, 2]), "ERROR_INVALID_VALUE"),
        (np.array([0.1, 2]), np.array([1, 2**31]), "ERROR_INVALID_VALUE"),
        (np.array([0.1, 2], "float16"), np.array([1, 2]), "ERROR_INVALID_SHAPE"),
    ],
)
def test_narrowed_inputs_take_the_source_models_type_too(native, tmp_path, weights, ids, code):
    bundle = packed(
        tmp_path,
        "g (float[2] w, int32[2] ids) => (float[2] y, int32[2] z) { y = Neg(w) z = Identity(ids) }",
        [takes("w", "float32", 2, cast_from="float64"), takes("ids", "int32", 2, cast_from="int64")],
        [gives("y"), gives("z", "int32")],
    )
    assert same_result(*both(native, bundle), weights, ids) == code


def test_an_input_whose_values_set_a_shape(native, tmp_path):
    bundle = packed(
        tmp_path,
        "g (int64[2] size) => (float[H, W] y) { y = ConstantOfShape(size) }",
        [takes("size", "int64", 2, values=ValueRange(min=(1, 2), opt=(2, 2), max=(4, 6)))],
        [gives("y")],
    )
    codes = [same_result(*both(native, bundle), np.array(size)) for size in ([1, 2], [4, 6], [0, 2], [4, 7], [2])]
    assert codes == ["OK", "OK", *["ERROR_INVALID_SHAPE"] * 3]


@pytest.mark.parametrize(
    ("rows", "first", "second", "code"),
    [
        (0, [5, 5], [0, 0], "OK"),
        (3, [0, 5], [0, 0], "OK"),
        (6, [0, 5], [0, 0], "OK"),
        (7, [0, 5], [0, 0], "ERROR_CAPACITY_EXCEEDED"),
        (-1, [0, 5], [0, 0], "ERROR_CAPACITY_EXCEEDED"),
        (3, [6, 5], [1, 0], "ERROR_CAPACITY_EXCEEDED"),
        (3, [5, 5], [1, 0], "ERROR_INVALID_VALUE"),
    ],
)
def test_checks_in_order_and_padding_rows(native, tmp_path, rows, first, second, code):
    bundle = packed(
        tmp_path,
        """g (float[6, 2] x, int64[1] n, int64[2] a, int32[2] b)
        => (float[6, 2] y, int64[1] m, int64[2] c, int32[2] d) {
            y = Neg(x) m = Identity(n) c = Identity(a) d = Identity(b)
        }""",
        [takes("x", "float32", 6, 2), takes("n", "int64", 1), takes("a", "int64", 2), takes("b", "int32", 2)],
        [gives("y", rows_from="m")],
        checks=[
            Check(output="c", kind="capacity", message="{layer} made {count} of {limit}", hint="raise {limit}"),
            Check(output="d", kind="value", message="{count} repeats, {count} too many", hint="remove them"),
        ],
    )
    arrays = floats(6, 2), np.array([rows]), np.array(first), np.array(second, "int32")
    assert same_result(*both(native, bundle), *arrays) == code
