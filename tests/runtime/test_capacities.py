"""Capacities that are chosen at run time."""

import numpy as np
import pytest

from enginesmith import CapacityExceededError, Engine
from enginesmith_runtime.measure import capture_bundle
from enginesmith_runtime.ort.runner import CpuRunner
from enginesmith_shared.formats.samples import Sample
from tests.runtime.bundles import counting, filtering, frame, pack


@pytest.fixture
def bundle(tmp_path):
    return pack(tmp_path / "filter.tgz", filtering())


@pytest.fixture
def rooms(monkeypatch):
    """The capacities of each run of the graph."""
    seen, call = [], CpuRunner._call

    def recording(self, session, feeds):
        seen.append((len(feeds["room0"]), len(feeds["room1"])))
        return call(self, session, feeds)

    monkeypatch.setattr(CpuRunner, "_call", recording)
    return seen


def test_the_first_frame_starts_from_the_lines_or_the_tuned_size(bundle, rooms):
    for size in (200, 4000):
        assert Engine(bundle).run(frame(size, 10))["kept"].tolist() == list(range(2, 12))
    assert rooms == [(112, 64), (800, 64)]


def test_a_frame_that_overflows_runs_again_and_the_next_is_tight(bundle, rooms):
    engine = Engine(bundle)
    np.testing.assert_array_equal(engine.run(frame(4000, 3000))["kept"], np.arange(2, 3002))
    assert len(rooms) == 2  # the second layer's count was too low, and was allowed for
    for kept in (3000, 2950, 3040, 2900):
        assert len(engine.run(frame(4000, kept))["kept"]) == kept
    assert set(rooms[2:]) == {(3200, 3200)}
    for _ in range(2):
        engine.run(frame(4000, 500))
    assert rooms[-1] == (544, 544)


def test_any_sequence_of_frames_is_answered_whole(bundle):
    engine, random = Engine(bundle), np.random.default_rng(0)
    for size in random.integers(1, 4097, 60):
        x = random.normal(random.uniform(-6, 4), 1, size).astype(np.float32)
        np.testing.assert_array_equal(engine.run(x)["kept"], x[x > 1])


def test_only_the_ceiling_is_an_error_and_the_partial_result_says_so(bundle):
    engine = Engine(bundle)
    outputs, truncated = engine.run_partial(frame(5000, 4096))
    assert (len(outputs["kept"]), truncated) == (4096, False)
    with pytest.raises(CapacityExceededError, match="layer 0: 4097 of 4096"):
        engine.run(frame(5000, 4097))
    outputs, truncated = engine.run_partial(frame(5000, 4097))
    assert truncated is True
    np.testing.assert_array_equal(outputs["kept"], np.arange(2, 4098))


def test_a_fixed_capacity_has_no_partial_result(tmp_path):
    with pytest.raises(CapacityExceededError, match="made 4 of 3"):
        Engine(pack(tmp_path / "fixed.tgz", counting())).run_partial(np.ones(4, np.float32))


def test_timing_and_profiles_use_the_settled_capacities(bundle, rooms):
    samples = [Sample("example", {"x": frame(4000, 3000)}), Sample("small", {"x": frame(4000, 100)})]
    report = capture_bundle(bundle, samples).report
    assert report.layers
    assert all(run.latency_ms for run in report.samples)
    assert rooms[2] == rooms[-1] == (3200, 3200)
    assert rooms.count((112, 112)) > 3
