"""What must hold on any GPU. Each runs on the stand-in, and with `pytest -m gpu` on real hardware."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from enginesmith import CapacityExceededError, InvalidShapeError
from enginesmith_runtime.measure import capture_bundle
from enginesmith_shared.formats.samples import Sample
from tests.gpu.models import doubling_from_empty, echoing, finding, mixed_types, three_bands
from tests.runtime.bundles import counting, reshaping, scaling
from tests.support.models import point_inputs


def assert_scaled(outputs, points, gains):
    np.testing.assert_allclose(outputs["scaled"], points * gains, rtol=1e-5, strict=True)
    np.testing.assert_allclose(outputs["total"], (points * gains).sum(), atol=1e-4, strict=True)


def test_sizes_grow_and_shrink_and_earlier_results_stay(site):
    engine = site.engine(scaling())
    frames = [point_inputs(rows, seed) for seed, rows in enumerate([3, 64, 1, 33, 33, 64])]
    results = [engine.run(frame) for frame in frames]
    engine.close()
    for frame, outputs in zip(frames, results, strict=True):
        assert_scaled(outputs, **frame)


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_repeated_sizes_give_each_frame_its_own_answer(site, cuda_graphs):
    engine = site.engine(scaling(), cuda_graphs=cuda_graphs)
    for seed, rows in enumerate([8] * 5 + [64] * 5 + [8] * 5):
        frame = point_inputs(rows, seed)
        assert_scaled(engine.run(frame), **frame)


def test_the_band_is_picked_by_shape(site):
    engine = site.engine(three_bands())
    for rows in (33, 8, 9, 64, 1, 32):
        frame = point_inputs(rows)
        assert_scaled(engine.run(frame), **frame)


def test_a_refused_shape_leaves_the_engine_usable(site):
    engine, frame = site.engine(scaling()), point_inputs(5)
    for wrong in (point_inputs(65), frame | {"gains": frame["gains"][:4]}):
        with pytest.raises(InvalidShapeError):
            engine.run(wrong)
        assert_scaled(engine.run(frame), **frame)


def test_empty_tensors(site):
    engine = site.engine(doubling_from_empty())
    for rows in (0, 4096, 0):
        x = np.ones((rows, 2), np.float32)
        np.testing.assert_array_equal(engine.run(x)["y"], 2 * x, strict=True)
        np.testing.assert_array_equal(engine.run(site.on_device(x))["y"], 2 * x, strict=True)


def test_outputs_sized_by_data(site):
    engine = site.engine(finding())
    for found in (3, 0, 4000, 4000, 4000, 7):
        x = (np.arange(4096) < found).astype(np.float32)
        np.testing.assert_array_equal(engine.run(x)["where"], [np.arange(found)], strict=True)


def test_inputs_whose_values_set_a_shape(site):
    engine, x = site.engine(reshaping()), np.arange(12, dtype=np.float32)
    for shape in [(3, 4)] * 4 + [(6, 2), (3, 4)]:
        outputs = engine.run(x, shape)
        np.testing.assert_array_equal(outputs["y"], x.reshape(shape), strict=True)
        assert tuple(outputs["seen"]) == shape
    assert engine.run(x, site.on_device(np.array([2, 6])))["y"].shape == (2, 6)


def test_types_scalars_and_an_unused_input(site):
    outputs = site.engine(mixed_types()).run(np.uint8([1, 200]), [True, False], [2**40, -1], 0.5, [0, 0])
    expected = [np.float16([0.5, 100]), np.array([False, True]), np.array([-(2**40), 1])]
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_an_input_that_is_also_an_output(site):
    outputs = site.engine(echoing()).run([1, 2])
    assert {name: array.tolist() for name, array in outputs.items()} == {"x": [1, 2], "y": [-1, -2]}


def test_rows_are_trimmed_and_overflow_is_raised(site):
    engine = site.engine(counting())
    with pytest.raises(CapacityExceededError, match="4 of 3"):
        engine.run([1, 2, 3, 4])
    assert engine.run([1, 2, 0, 0])["kept"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:8, :],
        lambda a: a[1:9],
        lambda a: a[::2],
        lambda a: a[:7:-1, ::-1],
        lambda a: a.reshape(4, 16).T[:8],
    ],
    ids=["aligned", "misaligned", "strided", "reversed", "transposed"],
)
def test_inputs_on_the_device(site, view):
    engine = site.engine(scaling())
    for seed in range(2):
        whole, gains = point_inputs(16, seed)["points"], point_inputs(8)["gains"]
        assert_scaled(engine.run(site.on_device(whole, view), gains), view(whole), gains)


def test_threads_may_share_an_engine(site):
    engine = site.engine(three_bands())
    frames = [point_inputs(1 + number * 7 % 64, number) for number in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for frame, outputs in zip(frames, pool.map(engine.run, frames), strict=True):
            assert_scaled(outputs, **frame)


def test_captures(site):
    samples = [Sample("example", point_inputs(8)), Sample("max", point_inputs(64))]
    captures = capture_bundle(site.bundle(three_bands()), samples)
    report = captures.report
    assert report.backend.startswith("TensorRT") and "CUDA events" in report.method
    for sample, run, outputs in zip(samples, report.samples, captures.outputs, strict=True):
        assert_scaled(outputs, **sample.inputs)
        assert run.latency_ms.runs == 10 and run.latency_ms.min > 0
    assert sum(layer.percent for layer in report.layers) == pytest.approx(100)
