"""What a user's own code does with the rows after a strided layer is right, whatever their padding."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from enginesmith_shared.errors import InvalidValueError
from tests.sparse.harness import Forms, Net, build, frame, spconv

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")


def scattered(rows, indices):
    canvas = torch.zeros(2, 5, 7, 6, 4)
    canvas[indices[:, 0].long(), indices[:, 1].long(), indices[:, 2].long(), indices[:, 3].long()] = rows
    return canvas


def first_channel_cleared(rows, indices):
    rows = rows.clone()
    rows[:, 0] = 0
    return rows


USES = {
    "mean": lambda rows, indices: rows.mean(0),
    "mean_of_all": lambda rows, indices: rows.mean(),
    "sum": lambda rows, indices: rows.sum(0, keepdim=True),
    "max": lambda rows, indices: (-rows).max(0).values,
    "min": lambda rows, indices: rows.amin(0),
    "argmin": lambda rows, indices: rows.argmin(0),
    "variance": lambda rows, indices: rows.var(0, unbiased=False),
    "norm": lambda rows, indices: rows.norm(dim=0),
    "logsumexp": lambda rows, indices: rows.logsumexp(0),
    "any": lambda rows, indices: (indices < 0).any(),
    "softmax": lambda rows, indices: rows.softmax(0),
    "centred": lambda rows, indices: rows - rows.mean(0),
    "cumsum": lambda rows, indices: rows.cumsum(0),
    "count": lambda rows, indices: rows.sum(0) / rows.shape[0],
    "gram": lambda rows, indices: rows.T @ rows,
    "einsum": lambda rows, indices: torch.einsum("nc,nd->cd", rows, rows),
    "attention": lambda rows, indices: (rows @ rows.T).softmax(1) @ rows,
    "heads": lambda rows, indices: rows.view(rows.shape[0], 2, 2).sum(1),
    "repeated": lambda rows, indices: torch.cat([rows, rows.amax(0, keepdim=True).repeat(rows.shape[0], 1)], 1),
    "expanded": lambda rows, indices: rows.mean(0).expand(rows.shape[0], -1),
    "ones": lambda rows, indices: rows.new_ones(rows.shape[0]).sum(),
    "numbered": lambda rows, indices: torch.arange(rows.shape[0]),
    "ends": lambda rows, indices: rows[0] + rows[-1],
    "top": lambda rows, indices: (-rows[:, 0]).topk(3).values,
    "looked_up": lambda rows, indices: torch.arange(12.0)[indices[:, 0].long() * 11],
    "quotient": lambda rows, indices: indices[:, 1] // (indices[:, 0] + 1),
    "one_hot": lambda rows, indices: functional.one_hot(indices[:, 0].long(), 2).float().T @ rows,
    "group_norm": lambda rows, indices: functional.group_norm(rows * 9, 1),
    "unbiased_std": lambda rows, indices: rows.std(0),
    "scattered": scattered,
    "cleared": first_channel_cleared,
    "flipped": lambda rows, indices: rows.flip(0),
    "joined": lambda rows, indices: torch.cat([rows, rows[:3], rows[1::2]]),
    "sorted": lambda rows, indices: rows.sort(0).values,
    "columns": lambda rows, indices: torch.unique(indices[:, [0, 2, 3]], dim=0),
    "best": lambda rows, indices: rows.T.topk(min(9, rows.shape[0])).values.reshape(-1),
    "flat": lambda rows, indices: rows.flatten(),
    "three": lambda rows, indices: rows[indices[:, 0] > -1][:3].view(12),
    "turned": lambda rows, indices: rows.T,
    "masked": lambda rows, indices: rows[indices[:, 1] == 0],
    "added": lambda rows, indices: torch.zeros(2, 4).index_add_(0, indices[:, 0].long(), rows),
}


def down():
    """Its padding rows hold its bias, so a leak shows in a sum too."""
    torch.manual_seed(0)
    conv = spconv.SparseConv3d(4, 4, 3, 2, 1)
    nn.init.constant_(conv.bias, 0.5)
    return conv


def after_down(use):
    def body(net, voxels):
        low = net.down(voxels)
        return use(low.features, low.indices)

    return Net(body, batch=2, down=down())


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    net = after_down(lambda rows, indices: {name: use(rows, indices) for name, use in USES.items()})
    return Forms(tmp_path_factory.mktemp("uses"), net, [frame(60, batch=2)], ["0:0=4..200@N", "1:0=4..200@N"])


@pytest.mark.parametrize("voxels", [4, 21, 200])
def test_padding_shows_in_no_result(uses, voxels):
    uses.assert_match_spconv(*frame(voxels, batch=2, seed=2))


def test_tensorrt_builds_every_protected_use(uses, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert build(uses.result, tmp_path, "rtx").exists()


def test_reading_past_the_real_rows_is_the_same_error_on_every_target(tmp_path):
    net = after_down(lambda rows, indices: (rows[4], rows[torch.tensor([0, -6])], rows[:, 0].topk(7).values))
    forms = Forms(tmp_path, net, [frame(30)], ["0:0=7..40@N", "1:0=7..40@N"])
    forms.assert_match_spconv(*frame(30))
    for voxels, reads, has in ((7, 5, 4), (9, 6, 5), (11, 7, 6)):
        line = np.int32([(0, 0, 0, x) for x in range(voxels)])
        message = forms.errors(InvalidValueError, np.ones((voxels, 4), np.float32), line)
        assert f"reads {reads} of the rows after layer down, and this frame has {has}" in message


def test_statistics_of_an_empty_frame_are_zero(tmp_path):
    def body(net, voxels):
        rows = net.down(voxels).features
        return rows.mean(0), rows.amax(0), rows.sum(0), voxels.features.mean(0), voxels.features.amin(0)

    forms = Forms(tmp_path, Net(body, down=down()), [frame(30)])
    for outputs in forms.run(*frame(0)):
        assert [array.tolist() for array in outputs.values()] == [[0] * 4] * 5


def test_a_sparse_tensor_can_be_rebuilt_from_padded_rows(tmp_path):
    def body(net, voxels):
        low = net.down(voxels)
        turned = spconv.SparseConvTensor(low.features, low.indices[:, [0, 3, 1, 2]], [6, 5, 7], 2)
        return net.again(turned)

    net = Net(body, batch=2, down=down(), again=spconv.SparseConv3d(4, 2, 2, 2))
    Forms(tmp_path, net, [frame(60, batch=2)]).assert_match_spconv(*frame(45, batch=2))


def test_what_cannot_take_padding_is_left_to_tensorrt_with_a_notice(tmp_path):
    net = after_down(lambda rows, indices: (rows.reshape(4, -1).sum(1), functional.avg_pool1d(rows.T, 3, 1, 1)))
    forms = Forms(tmp_path, net, [frame(30)], (), is_padded=False)
    assert "Reshape" in forms.lowered["tensorrt"].notices[0]
    forms.assert_match_spconv(*frame(30, seed=1))
