"""Holding the C++ runtime against the Python one."""

import numpy as np
import pytest

from enginesmith_shared.errors import EnginesmithError
from tests.cpp.native import Refusal


def same_refusal(ours, theirs):
    """Both calls fail with one code and one message. Returns the C++ refusal."""
    with pytest.raises(EnginesmithError) as expected:
        theirs()
    with pytest.raises(Refusal) as found:
        ours()
    assert found.value.code == f"ERROR_{expected.value.code.upper()}"
    assert found.value.message == expected.value.message
    assert found.value.hint
    return found.value


def same_result(native, engine, *arrays):
    """Both give the same outputs or the same refusal. Returns the C++ status code."""
    try:
        expected = engine.run(*arrays)
    except EnginesmithError:
        return same_refusal(lambda: native.run(*arrays), lambda: engine.run(*arrays)).code
    found = native.run(*arrays)
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)
    return "OK"
