"""Models that a plain export gets wrong or refuses, and that prepare makes right at every size."""

import pytest

from enginesmith.analysis import inspect
from tests.export.kit import Case, assert_tensorrt_parses

SEQUENCE = {
    "dims": "0:0=1..4 0:1=1..40",
    "args": "(torch.randn(m or 2, n, 8),)",
    "example": (6,),
    "sizes": [(1, 1), (1, 4), (40, 1), (7, 3)],
}
IMAGE = {
    "dims": "0:2=8..64 0:3=8..64",
    "args": "(torch.randn(1, 4, n, m or n),)",
    "example": (16, 24),
    "sizes": [(8, 8), (9, 63), (33, 17), (64, 64)],
}
LAYER = "nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)"

CASES = {
    "recurrent layers with a free length": Case(
        "steps, state = self.lstm(x)\nreturn steps.reshape(-1, 12), state, self.gru(x), self.rnn(x[0])",
        init="self.lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)\n"
        "self.gru, self.rnn = nn.GRU(8, 6, bias=False), nn.RNN(8, 6, nonlinearity='relu')",
        **SEQUENCE,
    ),
    "attention on an example of size 1": Case(
        "return self.attention(x, x, x), F.scaled_dot_product_attention(x, x, x, is_causal=True)",
        init="self.attention = nn.MultiheadAttention(8, 2, batch_first=True)",
        **SEQUENCE | {"example": (1, 1)},
    ),
    "an encoder with padding and with a causal mask": Case(
        "causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])\n"
        "return self.encoder(x, src_key_padding_mask=padding), self.encoder(x, mask=causal)",
        parameters="x, padding",
        init=f"self.encoder = nn.TransformerEncoder({LAYER}, 1, nn.LayerNorm(8))",
        dims="0:1=1..40@T 1:1=1..40@T",
        args="torch.randn(2, n, 8), torch.arange(n) >= torch.tensor([[n], [max(1, n // 2)]])",
    ),
    "sizes as Python numbers": Case(
        "n = int(x.shape[0])\n"
        "return x.sum(0) / len(x), x.reshape(n * 3) / math.sqrt(n) + float(n), x * np.log(n), x[: max(1, n // 2)]"
    ),
    "tensors made from sizes": Case(
        "n = x.shape[0]\nreturn torch.cdist(x, x + 9) + torch.eye(n), torch.linspace(-1, 1, n), x.chunk(2), x[:10]",
        dims="0:0=2..32",
        sizes=[2, 3, 13, 32],
    ),
    "pooling that follows the input's size": Case(
        "return F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_max_pool2d(x, (2, 1)), F.avg_pool2d(x, x.shape[2:])",
        **IMAGE,
    ),
    "padding that the example does not need": Case(
        "if missing := -x.shape[0] % 4:\n    x = F.pad(x, (0, 0, 0, missing))\nreturn x.reshape(-1, 4, 3).sum(1)"
    ),
    "squeezing axes that are not of size 1": Case(
        "return x.squeeze(0), x.squeeze(1), torch.squeeze(x[:, None], (1, 2))", dims="0:0=2..32", sizes=[2, 3, 32]
    ),
    "a negative size that is divided": Case("return x[: -(-len(x) // 4)], x * ((5 - len(x)) // 4)"),
    "sizes rounded from floats that float32 holds": Case(
        "return x[: int(len(x) * 0.75)], x[: math.ceil(len(x) / 3)], x * round(len(x) / 4)"
    ),
    "resizing to the nearest pixel, and by area": Case(
        "return [F.interpolate(x, (21, 33), mode=mode) for mode in ('nearest', 'nearest-exact', 'area')]"
        " + [F.interpolate(x[..., ::3, ::3], x.shape[2:])]",
        **IMAGE | {"sizes": [(side, side) for side in range(8, 65)]},
    ),
    "pooling along one axis, and an affine grid": Case(
        "theta = x[:, :2, 0, :3]\n"
        "return F.max_pool1d(x[0], 3, 2, 1), F.max_pool1d(x[0, 0], 2), F.avg_pool2d(x, (x.shape[2], 1)),"
        " F.affine_grid(theta, x.shape, True), F.affine_grid(theta, x.shape, False)",
        **IMAGE,
    ),
    "sizes as arguments": Case(
        "n = len(x)\nat = torch.arange(n)\n"
        "return (at * (1 / n), n / 2 - at, (at * 2).clamp(1, n), at * 3 % n, at * 3 // n, x.abs() ** (1 / n),"
        " x.roll(n // 2, 0), x.repeat_interleave(n, 1), F.one_hot(at, n), x.new_tensor([n, 2]), torch.arange(0.5, n),"
        " x.take_along_dim(x.argmax(1, keepdim=True), 1))"
    ),
    "rarer spellings of arguments": Case(
        "return x.chunk(3, axis=1), x[:, :1].squeeze(axis=1), torch.clamp(x, 0, out=torch.empty_like(x))"
    ),
    "a mean by scatter": Case(
        "at = (x > 0).long() * 2\n"
        "return torch.ones(4, 3).scatter_reduce_(0, at, x, 'mean', include_self=False),"
        " torch.ones(4, 3).scatter_reduce(0, at, x, reduce='mean')"
    ),
    "attention with two batch axes": Case(
        "x = x.unflatten(2, (2, 2, 2)).permute(0, 2, 3, 1, 4)\n"
        "return F.scaled_dot_product_attention(x, x, x, x[:, :1, :1, None, :, 0])",
        **SEQUENCE,
    ),
    "a branch whose sides agree": Case("return x + x if x.shape[0] > 8 else x * 2"),
    "training mode, an edited input and a counter": Case(
        "self.calls += 1\nx -= 0.5\nx[:, 0] = 1\nreturn self.body(x)",
        init="self.body = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())\n"
        "self.register_buffer('calls', torch.zeros(1))",
    ),
    "an empty example, and outputs sized by data": Case(
        "return x[x[:, 0] > 0], x.masked_select(x > 0), x.sum(0)", dims="0:0=0..32", example=(0,), sizes=[0, 1, 32]
    ),
    "bool, int64, uint8, scalar and unused inputs": Case(
        "return flags & (ids > 1), ids // 2, pixels.float() * gain",
        parameters="flags, ids, unused, pixels, gain",
        dims="0:0=1..32@N 1:0=1..32@N 2:0=1..32 3:0=1..32@N",
        args="(torch.rand(n) > 0.5, torch.randint(-9, 9, (n,)), torch.ones(n),"
        " torch.randint(0, 255, (n,), dtype=torch.uint8), torch.tensor(1.5))",
    ),
    "indices and lengths that follow a free axis": Case(
        "return x[edges[0]] - x[edges[1]], x[length - 1]",
        parameters="x, edges, length",
        dims="0:0=1..32 1:1=1..64",
        args="torch.randn(n, 3), torch.randint(0, n, (2, 2 * n)), torch.tensor([n])",
        example=(8,),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_is_right_across_the_range(name, tmp_path):
    result = CASES[name].prepare(tmp_path)
    CASES[name].assert_right(result)
    assert all("masked probe was skipped: the model" in each for each in result.skipped)
    assert result.signature.steps == {}
    if not name.endswith(("sized by data", "by scatter")):  # tensorrt_rtx has neither
        assert_tensorrt_parses(result.onnx)


def test_outputs_are_named_by_their_keys_and_fields(tmp_path):
    case = Case(
        "y = x * 2\nreturn x, None, Found(y, [y, None, {'deep': x + 1}]), Pair(x - 1, len(x)), [{'k': y}, {'k': -y}]",
        top="Pair = collections.namedtuple('Pair', 'left count')\n"
        "Found = dataclasses.make_dataclass('Found', ['one', 'many'])",
    )
    result = case.prepare(tmp_path)
    names = ["output_0", "one", "many.0", "many.2.deep", "left", "count", "output_4.0.k", "output_4.1.k"]
    assert [spec.name for spec in result.signature.outputs] == names
    case.assert_right(result)


def test_other_arguments_are_constants_and_keep_their_positions(tmp_path):
    case = Case(
        "return {'x': x * gain + extra['bias'][0] if mode == 'scaled' else x}",
        parameters="gain, mode, nothing, x, extra",
        dims="3:0=1..32",
        args="2.5, 'scaled', None, torch.randn(n, 3), {'bias': [torch.randn(3)]}",
    )
    result = case.prepare(tmp_path)
    assert [spec.name for spec in result.signature.inputs] == ["x_in", "extra.bias.0"]
    assert [spec.name for spec in result.signature.outputs] == ["x"]
    assert any("fixed at export" in notice and "gain, mode" in notice for notice in result.notices)
    case.assert_right(result)


def test_float64_is_narrowed_with_a_notice(tmp_path):
    case = Case("return self.fc(x)", init="self.fc = nn.Linear(3, 2).double()", args="(torch.randn(n, 3).double(),)")
    result = case.prepare(tmp_path)
    assert [(spec.dtype, spec.cast_from) for spec in result.signature.inputs] == [("float32", "float64")]
    assert "narrowed to float32: input x, output output_0, weights" in result.notices[0]
    case.assert_right(result)


def test_each_symbol_gets_its_own_step(tmp_path):
    case = Case(
        "assert x.shape[3] % 3 == 1\nreturn x + F.interpolate(F.max_pool2d(x, (8, 1)), scale_factor=(8, 1))",
        **IMAGE | {"dims": "0:2=8..64@H 0:3=1..64@W", "example": (16, 7), "sizes": [(8, 1), (24, 58), (64, 64)]},
    )
    result = case.prepare(tmp_path, bands="H=8..20,21..64")
    steps = {symbol: (step.step, step.remainders) for symbol, step in result.signature.steps.items()}
    assert steps == {"H": (8, (0,)), "W": (3, (1,))}
    assert [str(profile["H"]) for profile in result.signature.profiles] == ["8..16", "24..64"]
    assert any("axis 0:2: the model takes only multiples of 8" in notice for notice in result.notices)
    case.assert_right(result)


def test_a_small_epsilon_survives(tmp_path):
    case = Case(
        "return x / (x.square().sum(1, keepdim=True) + 1e-12).sqrt(), (x + 0) * 1",
        args="(torch.randn(n, 3) * (n == 4),)",
    )
    case.assert_right(case.prepare(tmp_path))


def test_sums_into_repeated_indices_lose_no_term(tmp_path):
    case = Case(
        "grid = torch.zeros(2, 2, 3).index_put((at, at - 2), x, accumulate=True)\n"
        "return torch.zeros(2, 3).index_add(0, at, x), grid",
        parameters="x, at",
        dims="0:0=0..100000@N 1:0=0..100000@N",
        args="torch.ones(n, 3), torch.arange(n) % 2",
        sizes=[0, 1, 100_000],
    )
    result = case.prepare(tmp_path)
    case.assert_right(result)
    assert not inspect(result.onnx, arch_spec="orin-trt10.3").unsupported
