"""Capacities, overflow, and the probes that calibrate them."""

import itertools

import numpy as np
import pytest

from enginesmith_shared.errors import CapacityExceededError, ExportError, InputError
from enginesmith_shared.formats.samples import read_samples
from enginesmith_shared.sparse.geometry import Grid, Window
from examples.lidar.sweeps import GRID, generate_sweep, voxelize
from tests.sparse.harness import Forms, Net, frame, prepare_module, spconv

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")

CUBE = (36, 36, 36)
RANGE = ("0:0=1..700@N", "1:0=1..700@N")


def lattice(step):
    """512 voxels: a solid block at step 1, and at step 4 lone voxels that a halving turns into 8 each."""
    coords = np.int32([(0, *cell) for cell in itertools.product(range(1, 8 * step + 1, step), repeat=3)])
    return frame(len(coords))[0], coords


def halving():
    return Net(lambda net, voxels: net.down(voxels).dense(), CUBE, down=spconv.SparseConv3d(4, 2, 3, 2, 1))


def test_a_static_capacity_is_the_measured_count_times_the_headroom(tmp_path):
    forms = Forms(tmp_path, halving(), [lattice(1)], (), nnz_headroom=2)
    assert forms.result.report[-1].split() == ["down", "125", "250"]
    forms.assert_match_spconv(*lattice(1))
    message = forms.errors(CapacityExceededError, *lattice(4))
    assert "layer down produced 4096 voxels, and has capacity for 250" in message
    assert "--nnz-headroom" in message


def test_a_dynamic_capacity_follows_the_input_and_overflows_loudly(tmp_path):
    forms = Forms(tmp_path, halving(), [lattice(1)], RANGE, nnz_headroom=9)
    assert "--nnz-headroom does not apply" in forms.result.notices[-1]
    features, coords = lattice(4)
    forms.assert_match_spconv(features[:3], coords[:3])
    messages = [forms.errors(CapacityExceededError, features[:size], coords[:size]) for size in (100, 512)]
    assert "layer down produced 800 voxels" in messages[0] and "--worst-case-capacity" in messages[0]
    small, large = (int(message.split("capacity for ")[1].split()[0]) for message in messages)
    assert small < large


def test_the_worst_case_cannot_overflow(tmp_path):
    Forms(tmp_path, halving(), [lattice(1)], RANGE, worst_case_capacity=True).assert_match_spconv(*lattice(4))


@pytest.mark.parametrize("headroom", [0.5, float("nan"), float("inf")])
def test_a_headroom_below_one_is_refused(tmp_path, headroom):
    with pytest.raises(InputError, match="--nnz-headroom"):
        prepare_module(tmp_path, halving(), [lattice(1)], (), nnz_headroom=headroom)


def test_calibration_on_two_sweeps_holds_for_unseen_ones_of_any_size():
    from enginesmith.export.spconv.capacity import Calibration, reached_cells, worst_case

    window = Window((3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1))
    chain = tuple((window, Grid(1, tuple(-(-size // 2**level) for size in GRID))) for level in (1, 2, 3))
    frames = [voxelize(generate_sweep(seed), voxels)[1] for seed, voxels in [(0, 4000), (1, 18000)]]
    calibration = Calibration(frames, thin=True)
    capacities = [calibration.concave(chain[:depth]) for depth in (1, 2, 3)]
    for sweep, voxels in itertools.product(map(generate_sweep, (7, 8)), (1, 10, 100, 1000, 4217, 13000)):
        coords = voxelize(sweep, voxels)[1]
        for step, capacity in zip(chain, capacities, strict=True):
            coords = reached_cells(coords, *step)
            assert len(coords) <= capacity.at(voxels) <= 2.5 * len(coords) + 100
    assert worst_case(chain).at(1000) == 8001


def test_probes_are_valid_frames_made_from_the_users(tmp_path):
    shape, (features, coords) = (2, 5, 6), frame(20, (2, 5, 6), batch=2)
    net = Net(lambda net, voxels: voxels.dense(), shape, batch=2)
    result = prepare_module(tmp_path, net, [(features, coords)], ["0:0=1..7..120@N", "1:0=1..7..120@N"])
    probes = {sample.label: sample.inputs for sample in read_samples(result.npz, ["features", "coords"])}
    for probe in probes.values():
        assert len(np.unique(probe["coords"], axis=0)) == len(probe["coords"])
        assert ((probe["coords"] >= 0) & (probe["coords"] < (2, *shape))).all()
        assert np.isin(probe["features"], features).all()
    assert len(probes["max"]["coords"]) == 120
    assert set(map(tuple, probes["opt"]["coords"])) < set(map(tuple, coords))


def test_a_maximum_beyond_the_grid_is_refused(tmp_path):
    net = Net(lambda net, voxels: voxels.dense(), (2, 5, 6))
    with pytest.raises(ExportError, match=r"(?s)axis 0:0: \d+ voxels do not fit.*lower the maximum to 60"):
        prepare_module(tmp_path, net, [frame(20, (2, 5, 6))], ["0:0=1..61@N", "1:0=1..61@N"])
