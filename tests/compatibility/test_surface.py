import json

import pytest

from tests.compatibility.surface import PARTS, RECORD


@pytest.mark.parametrize("part", PARTS)
def test_the_public_surface_is_as_recorded(part):
    """Record an addition with `python -m tests.compatibility.surface`. Anything else here breaks users' programs."""
    assert PARTS[part]() == json.loads(RECORD.read_text())[part]
