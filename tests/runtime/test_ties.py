"""A decision is judged by its margin. An engine's error is played by moving the scores that a graph is given."""

import numpy as np
import pytest

from enginesmith_runtime.ort.simulation import open_graph
from enginesmith_runtime.ort.ties import TieFinder
from enginesmith_shared.formats.graph_signature import output_spec
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.scoring import Scorer
from tests.support.models import parse_model

COUNT = 300
GRAPHS = {
    "argmax": "(int64[?] y) { s = Mul(x, one) m = Reshape(s, pairs) y = ArgMax<axis=1, keepdims=0>(m) }",
    "top-k": "(float[?] v, float[?, 4] y) { s = Mul(x, one) v, i = TopK(s, k) y = Gather(boxes, i) }",
    "sort": "(int64[?] y) { s = Mul(x, one) n = Shape(s) v, y = TopK(s, n) }",
    "threshold": "(bool[?] y) { s = Mul(x, one) y = Greater(s, half) }",
    "mask": "(float[?, 4] y) { s = Mul(x, one) m = Greater(s, half) y = Compress<axis=0>(boxes, m) }",
    "nms": """(float[?, 4] y) { s = Mul(x, one) t = Unsqueeze(s, two_axes) b = Unsqueeze(boxes, first)
        kept = NonMaxSuppression(b, t, all, half, half) i = Gather<axis=1>(kept, last) y = Gather(boxes, i) }""",
}


def scores():
    """Far apart, but for two that tie with each other and with the threshold, at the cut of the top-k."""
    high, low = 0.6 * 1.05 ** np.arange(19), -0.1 * 1.05 ** np.arange(COUNT - 21) % -3
    return np.float32([0.5002, 0.4998, *high, *low])


def judge(kind, precision, change):
    corners = np.random.default_rng(0).random((COUNT, 2)) * 2000
    constants = {
        "boxes": np.float32(np.hstack([corners, corners + 5])),
        "one": np.float32(1),
        "half": np.float32(0.5),
        "pairs": np.array([-1, 2]),
        "k": np.array([20]),
        "two_axes": np.array([0, 1]),
        "first": np.array([0]),
        "last": np.array(2),
        "all": np.array(COUNT),
    }
    model = parse_model(f"g (float[{COUNT}] x) => {GRAPHS[kind]}", **constants)
    signature = Signature(inputs=(), outputs=tuple(map(output_spec, model.graph.outputs)), profiles=({},))
    runner, moved = open_graph(model.clone()), scores()
    for place, value in change.items():
        moved[place] = value
    expected, actual = runner.run({"x": scores()}, 0), runner.run({"x": moved}, 0)
    assert not np.array_equal(expected["y"], actual["y"])
    find_ties = TieFinder(model, signature).for_inputs({"x": scores()}, expected)
    return Scorer(precision, [expected]).score(expected, actual, find_ties)[-1]


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_flip_within_the_precisions_error_is_right(kind):
    result = judge(kind, "fp16", {0: 0.4997, 1: 0.5001})
    assert result.passed, result.problem
    assert result.ties > 0


@pytest.mark.parametrize("kind", GRAPHS)
def test_the_same_flip_is_wrong_in_a_finer_precision(kind):
    assert not judge(kind, "fp32", {0: 0.4997, 1: 0.5001}).passed


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_flip_with_a_clear_margin_is_wrong(kind):
    assert not judge(kind, "fp16", {15: -5}).passed


@pytest.mark.parametrize("kind", ["top-k", "sort", "nms"])
def test_rows_that_do_not_tie_keep_their_order(kind):
    assert not judge(kind, "fp16", {5: scores()[15], 15: scores()[5]}).passed
