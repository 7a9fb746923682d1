import numpy as np
import pytest

from enginesmith_shared.scoring import TOLERANCES, score_outputs

NAN, INF = float("nan"), float("inf")


def fp32_score(expected, actual):
    return score_outputs({"y": np.asarray(expected)}, {"y": np.asarray(actual)}, TOLERANCES["fp32"])[0]


def test_the_figures():
    result = fp32_score([3.0, 4.0], [4.0, 3.0])
    assert (result.max_error, result.rel_l2, result.cosine) == pytest.approx((1, 2**0.5 / 5, 24 / 25))


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        ([1.0, 2.0], [1.0, 2.0001], None),
        ([], [], None),
        (1.5, 1.5, None),
        ([NAN, -INF, 1.0], [NAN, -INF, 1.0], None),
        ([0.0, 0.0], [1e-9, 0.0], None),
        ([0.0, 0.0], [0.1, 0.0], "where the reference is zero"),
        ([1e-4, 2e-4], [0.0, 0.0], "relative L2"),
        ([1.0, 2.0], [[1.0, 2.0]], "shape [1, 2], expected [2]"),
        ([1.0, 2.0], [1.0, NAN], "1 new NaN"),
        ([1.0, INF], [1.0, -INF], "1 new infinite"),
        ([1.0, NAN], [1.0, 0.0], "finite where the reference"),
        ([2**60, 7], [2**60 + 1, 7], "1 of 2 values differ"),
        ([True, False], [True, True], "1 of 2 values differ"),
        ([1, 2], [1.0, 2.0], "type float64"),
    ],
)
def test_verdicts(expected, actual, problem):
    result = fp32_score(expected, actual)
    assert result.passed == (problem is None)
    assert (problem or "") in (result.problem or "")


def test_one_wild_value_cannot_hide_in_a_large_output():
    actual = np.ones(1_000_000)
    actual[7] = 1.5
    assert "max error" in fp32_score(np.ones(1_000_000), actual).problem
