"""State that an engine keeps between calls."""

import numpy as np
import pytest

from enginesmith import Engine, InputError, InvalidShapeError, InvalidValueError
from enginesmith_runtime.ort.runner import CpuRunner
from tests.runtime.bundles import decoding, pack, scaling


@pytest.fixture
def engine(tmp_path):
    return Engine(pack(tmp_path / "decoder.tgz", decoding()))


def ones(*shape):
    return np.ones(shape, np.float32)


def test_the_engine_itself_is_stateless_and_takes_either_name(engine):
    for name in ("cache_in", "cache"):
        outputs = engine.run(ones(1, 1), ones(1, 3), **{name: ones(1, 2)})
        assert (outputs["total"], outputs["cache"].shape) == (3, (1, 3))
    with pytest.raises(InputError, match=r"input 2 \(cache_in\) is given twice"):
        engine.run(ones(1, 1), ones(1, 3), cache=ones(1, 2), cache_in=ones(1, 2))
    with pytest.raises(InvalidShapeError, match=r"must be P\+S, which is 3 at P=2, S=1"):
        engine.run(ones(1, 1), ones(1, 4), ones(1, 2))


def test_states_start_empty_share_an_engine_and_reset(engine):
    first, second = engine.start(), engine.start()
    assert first.arrays() == {}
    assert list(first.run(ones(2, 3), ones(2, 3))) == ["total"]
    second.run(tokens=[[7]], mask=[[1]])
    assert first.run([[5], [6]], ones(2, 4))["total"].tolist() == [8, 9]
    assert second.run([[1]], ones(1, 2))["total"] == 8
    first.reset()
    assert first.run([[2]], [[1]])["total"] == 2


def test_state_is_read_and_given_as_copies(engine):
    state = engine.start()
    state.run([[1, 2], [3, 4]], ones(2, 2))
    state.arrays()["cache"][:] = 0
    reordered = {name: array[[1, 1, 0]] for name, array in state.arrays().items()}
    beams = engine.start(**reordered)
    reordered["cache"][:] = 0
    for _ in range(2):
        assert beams.run(ones(3, 1), ones(3, 3))["total"].tolist() == [8, 8, 4]
        beams.reset()


def test_a_failed_call_leaves_the_state_as_it_was(engine):
    state = engine.start({"cache_in": [[1, 2]]})
    with pytest.raises(InvalidValueError, match="token 101"):
        state.run([[101]], ones(1, 3))
    with pytest.raises(InvalidShapeError, match="must be P"):
        state.run([[1]], ones(1, 4))
    assert state.run([[4]], ones(1, 3))["total"] == 7


def test_a_call_gets_the_memory_that_the_last_one_wrote(engine, monkeypatch):
    addresses, call = [], CpuRunner._call

    def recording(self, session, feeds):
        outputs = call(self, session, feeds)
        addresses.extend([feeds["cache_in"].ctypes.data, outputs[1].ctypes.data])
        return outputs

    monkeypatch.setattr(CpuRunner, "_call", recording)
    state = engine.start()
    for length in (1, 2):
        state.run([[1]], ones(1, length))
    assert addresses[1] == addresses[2]


def test_mistakes_are_named(engine, tmp_path):
    with pytest.raises(InputError, match=r"there is no input 'total'\n.*cache_in"):
        engine.start(total=ones(1))
    with pytest.raises(InputError, match="there is no input 'cache'"):
        engine.start().run(ones(1, 1), ones(1, 1), cache=ones(1, 0))
    with pytest.raises(InvalidShapeError, match="has rank 1"):
        engine.start().run(ones(1), ones(1))
    with pytest.raises(InvalidShapeError, match=r"axis 2:1: state with no initial value starts at size 0.* 1\.\.63"):
        Engine(pack(tmp_path / "late.tgz", decoding(past=(1, 63)))).start().run(ones(1, 1), ones(1, 1))
    with pytest.raises(InputError, match="keeps no state"):
        Engine(pack(tmp_path / "plain.tgz", scaling())).start()
