import itertools

import pytest

from enginesmith import Engine
from tests.runtime.bundles import pack


@pytest.fixture
def engine_of(tmp_path):
    numbers = itertools.count()
    return lambda model: Engine(pack(tmp_path / f"{next(numbers)}.tgz", model), threads=1)
