"""The stand-in is worth only what it catches. Each test breaks the runtime in one way, and the stand-in must object."""

import numpy as np
import pytest

from enginesmith_runtime.trt import tensors
from enginesmith_runtime.trt.execution import Execution
from enginesmith_runtime.trt.graph import Replay
from enginesmith_runtime.trt.stream import Buffer, Stream
from enginesmith_shared.errors import ExecutionError
from tests.gpu.models import doubling_from_empty, three_bands
from tests.gpu.sites import StandInSite
from tests.support.models import point_inputs

FRAME = point_inputs(8)
SCALED = FRAME["points"] * FRAME["gains"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    with StandInSite(tmp_path, "trt10.3", monkeypatch) as site:
        yield site


def nothing(*args):
    pass


def test_a_read_before_the_synchronise_is_stale(site, monkeypatch):
    monkeypatch.setattr(Stream, "synchronize", nothing)
    assert not np.allclose(site.engine(three_bands()).run(FRAME)["scaled"], SCALED)


def test_an_input_read_before_its_writer_has_finished_is_stale(site, monkeypatch):
    monkeypatch.setattr(Stream, "wait_for", nothing)
    outputs = site.engine(three_bands()).run(site.on_device(FRAME["points"]), FRAME["gains"])
    assert not np.allclose(outputs["scaled"], SCALED)


def test_an_unbound_tensor_is_refused(site, monkeypatch):
    monkeypatch.setattr(Execution, "_bind_outputs", lambda self, place: {})
    with pytest.raises(ExecutionError, match=r"no shape, address or allocator is set for \['scaled', 'total'\]"):
        site.engine(three_bands()).run(FRAME)


def test_a_shape_outside_the_active_profile_is_refused(site, monkeypatch):
    bind = Execution.bind
    monkeypatch.setattr(Execution, "bind", lambda self, feeds, profile, place: bind(self, feeds, 0))
    with pytest.raises(ExecutionError, match="does not satisfy profile 0"):
        site.engine(three_bands()).run(point_inputs(9))


def test_a_misaligned_address_is_refused(site, monkeypatch):
    monkeypatch.setattr(tensors, "_ALIGNMENT", 1)
    with pytest.raises(ExecutionError, match="not aligned"):
        site.engine(three_bands()).run(site.on_device(FRAME["points"], lambda whole: whole[1:]), FRAME["gains"][1:])


def test_a_buffer_that_does_not_grow_is_a_violation(site, monkeypatch):
    engine = site.engine(doubling_from_empty())
    engine.run(np.ones((1, 2), np.float32))
    reserve = Buffer.reserve
    monkeypatch.setattr(
        Buffer, "reserve", lambda self, size: self.address if self.address >> 56 else reserve(self, size)
    )
    engine.run(np.ones((99, 2), np.float32))
    assert "bad access to 792 bytes of device memory" in site.machine.violations


def test_a_graph_replayed_after_a_new_shape_is_a_violation_and_a_leak(site, monkeypatch):
    monkeypatch.setattr(Replay, "forget", nothing)
    with site.engine(three_bands()) as engine:
        for rows in (8, 8, 8, 7):
            engine.run(point_inputs(rows))
    assert site.machine.violations == ["work ran after its execution context was changed or destroyed"]
    assert site.machine.leaks() == {"graphs": 1}
