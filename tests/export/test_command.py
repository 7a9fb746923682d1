"""The command: its files, its flags and its answers to bad input."""

import onnx
import pytest

from enginesmith import prepare
from enginesmith_shared.formats.onnx_files import load_onnx
from enginesmith_shared.formats.reference import read_reference
from enginesmith_shared.formats.samples import read_samples
from enginesmith_shared.formats.stamp import read_stamp
from tests.export.kit import Case, flags_in, outputs_in

MODEL = """\
import torch
from parts import make_block

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.Sequential(make_block(width))

    def forward(self, points, gains):
        print("chatter")
        return self.layers(points) * gains

def get_init_args():
    return (8,)

def get_fwd_args():
    return [(torch.randn(n, 4), torch.rand(n, 1)) for n in (10, 64)]
"""
PARTS = "from torch import nn\n\ndef make_block(width):\n    return nn.Sequential(nn.Linear(4, width), nn.Tanh())\n"
DIMS = ["points:0=1..20..64@N", "1:-2=1..64@N"]


def write_model(folder):
    folder.mkdir()
    (folder / "parts.py").write_text(PARTS)
    (folder / "model.py").write_text(MODEL)
    return folder / "model.py"


def test_it_writes_the_three_files_the_same_wherever_the_model_lies(cli, tmp_path):
    first, second = tmp_path / "new" / "out", tmp_path / "again"
    flags = [f"--dynamic-dim={dim}" for dim in DIMS]
    done = cli("prepare", write_model(tmp_path / "mon modèle"), *flags_in(first), *flags)
    assert done.returncode == 0, done.stderr
    assert "N: 1..64, tuned for 20" in done.stdout
    assert "chatter" not in done.stdout
    prepare(write_model(tmp_path / "elsewhere"), *outputs_in(second), dynamic_dim=DIMS)
    for name in ("m.onnx", "m.npz"):
        assert (first / name).read_bytes() == (second / name).read_bytes()

    onnx.checker.check_model(first / "m.onnx", full_check=True)
    assert b"model.py" not in (first / "m.onnx").read_bytes()
    model = load_onnx(first / "m.onnx").model
    tanh = next(node for node in model.graph if node.op_type == "Tanh")
    assert (tanh.name, dict(tanh.metadata_props)) == ("layers.0.1/Tanh", {"enginesmith.module": "layers.0.1"})
    stamp, reference = read_stamp(model.metadata_props), read_reference(first / "ref.npz")
    assert str(stamp.profiles[0]["N"]) == "1..20..64"
    assert reference.model_id == stamp.model_id
    assert all(each.latency.p50 > 0 for each in reference.samples)
    samples = read_samples(first / "m.npz", ["points", "gains"])
    assert [(each.label, each.also, len(each.inputs["gains"])) for each in samples] == [
        ("example", (), 10),
        ("frame 1", ("max",), 64),
        ("min", (), 1),
        ("opt", (), 20),
        ("odd", (), 9),
    ]


def test_a_probe_beyond_the_budget_is_skipped_reported_and_stored(cli, tmp_path):
    model = Case("return (x @ x.T).sum(0)").write(tmp_path)
    done = cli("prepare", model, *flags_in(tmp_path), "--dynamic-dim=0:0=1..1000000", "--probe-bytes=4MiB")
    reference = read_reference(tmp_path / "ref.npz")
    assert "the max probe (x_0=1000000) was skipped: it needs 3.6 TiB" in done.stderr
    assert all(sentence in done.stderr for sentence in reference.skipped)
    assert {each.sample.label: len(each.sample.inputs["x"]) for each in reference.samples}["large"] == 976


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        (Case("return x +"), [], ["SyntaxError", "model.py:14"]),
        (Case("return x", top="import no_such_module"), [], ["no_such_module", "model.py:6"]),
        (Case("return x", top="raise SystemExit(0)"), [], ["SystemExit", "model.py:6"]),
        (Case("return x @ x"), [], ["fails on its example", "model.py:14: return x @ x"]),
        (Case("return None"), [], ["returns no tensor"]),
        (Case("return x", args="torch.ones(2), torch.ones(2)"), [], ["2 arguments", "takes 1"]),
        (Case("return x", args="(np.ones(2),)"), [], ["torch.from_numpy"]),
        (Case("return x", args="(torch.ones(2).cfloat(),)"), [], ["complex64", "view_as_real"]),
        (Case("return x", args="[(torch.ones(2),), (torch.ones(2).int(),)]"), [], ["int32 in frame 1"]),
        (Case("return x", args="[(torch.ones(2),), (torch.ones(9),)]"), ["--dynamic-dim=0:0=1..8"], ["frame 1", "0:0"]),
        (Case("return x", parameters="x, k", args="torch.ones(2), 3"), ["--dynamic-dim=1:0=1..8"], ["not a tensor"]),
        (Case("return x"), ["--dynamic-dim=0:0=8..1"], ["not ordered"]),
        (Case("return x"), ["--dynamic-dim=y:0=1..8"], ["no input 'y'"]),
        (Case("return x.view(-1, 4, 3)"), ["--dynamic-dim=0:0=4..10..32"], ["tuned size 10", "multiples of 4"]),
        (Case("return x"), ["--dynamic-dim=0:0=1..9", "--bands=0:0=1..4,6..9"], ["leave a gap"]),
        (Case("return x"), ["--dynamic-dim=0:0=1..9", "--bands=0:0=1..6,4..9"], ["overlap"]),
        (Case("return x"), ["--dynamic-dim=0:0=1..9", "--bands=0:0=1..4,5..8"], ["range is 1..9"]),
        (Case("return x"), ["--bands=N=1..4,5..8"], ["not a free axis"]),
        (Case("return x"), ["--probe-bytes=lots"], ["not a size"]),
        (Case("return x"), ["--npz=inputs.npz"], ["goes with an .onnx"]),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(cli, tmp_path, case, flags, words):
    done = cli("prepare", case.write(tmp_path), *flags_in(tmp_path / "out"), *flags)
    assert done.returncode == 2
    assert all(word in done.stderr for word in words), done.stderr
    assert not (tmp_path / "out").exists()


def test_an_output_never_replaces_the_model_file(cli, tmp_path):
    model = Case("return x").write(tmp_path)
    done = cli("prepare", model, *flags_in(tmp_path), "--onnx-out", model)
    assert (done.returncode, "would overwrite" in done.stderr) == (2, True)
    assert "class Net" in model.read_text()
