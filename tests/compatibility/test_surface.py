import json

import pytest

from tests.compatibility.surface import PARTS, RELEASES, breaks


@pytest.mark.parametrize("release", sorted(RELEASES.glob("*.json")), ids=lambda file: file.stem)
@pytest.mark.parametrize("part", PARTS)
def test_a_released_surface_is_a_subset_of_todays(release, part):
    assert breaks(json.loads(release.read_text())[part], PARTS[part]()) == []


def test_an_addition_is_no_break_but_a_removal_or_a_new_demand_is():
    released = {"f": ["takes a", "demands a"], "g": []}
    assert breaks(released, {"f": ["takes a", "takes b"], "g": [], "h": ["demands c"]}) == []
    assert breaks(released, {"f": ["takes b", "demands b"]}) == ["f no longer: takes a", "f now demands b", "g is gone"]
