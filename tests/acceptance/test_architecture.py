"""The recipes of docs/architecture.md, applied to a copy of the source and then used."""

import re
import subprocess
import sys

import httpx
import numpy as np
import pytest

from enginesmith import BuildError, Client
from enginesmith_shared.formats.bundle import read_manifest, unpack_bundle
from enginesmith_shared.formats.captures import read_captures
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.system.files import sha256_file
from tests.support.fleet import ROOT, Fleet, compile_arguments
from tests.support.models import parse_model, prepare_points
from tests.support.source_trees import copied_tree, python_path

pytest.importorskip("tensorrt_rtx")

POOLED = """
import spconv.pytorch as spconv
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = spconv.SparseSequential(spconv.SparseConv3d(4, 8, 3, 2), spconv.SparseGlobalMaxPool())

    def forward(self, features, coords):
        return self.layers(spconv.SparseConvTensor(features, coords, [8, 8, 8], 1))

def get_fwd_args():
    cells = torch.randperm(512)[:40]
    return torch.randn(40, 4), torch.stack([cells * 0, cells // 64, cells // 8 % 8, cells % 8], 1).int()
"""


def apply(diff, tree):
    """Each hunk starts with its file's path. One with no lines of context is added to the end of the file."""
    for path, hunk in re.findall(r"^@@ (\S+)\n((?:(?!@@).*\n)*)", diff, re.MULTILINE):
        file, lines = tree / path, hunk.splitlines()
        old, new = ("".join(f"{line[1:]}\n" for line in lines if not line.startswith(sign)) for sign in "+-")
        text = file.read_text() if file.exists() else ""
        assert not old or text.count(old) == 1, f"{path} does not have, once:\n{old}"
        file.write_text(text.replace(old, new) if old else text + new)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A gateway and a worker that have every recipe. `fleet.run(..., **fleet.extended)` is a client that has them."""
    tree = copied_tree(tmp_path_factory.mktemp("tree"))
    recipes = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    assert len(recipes) == 5
    for recipe in recipes:
        apply(recipe, tree)
    with Fleet(tmp_path_factory.mktemp("fleet"), PYTHONPATH=python_path(tree), plugins=None) as fleet:
        fleet.extended = {"PYTHONPATH": python_path(tree)}
        fleet.gateway()
        yield fleet


def succeeds(fleet, *arguments):
    done = fleet.run(*arguments, **fleet.extended)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_option(fleet, tmp_path):
    arguments = compile_arguments(prepare_points(tmp_path), tmp_path / "m.tgz", "--timing-runs", "2")
    assert "has no option --timing-runs" in fleet.run(*arguments, **fleet.extended).stderr
    succeeds(fleet, *arguments, "--arch-spec", "rtx")
    assert read_manifest(tmp_path / "m.tgz").options["timing_runs"] == 2
    (tmp_path / "enginesmith.toml").write_text('targets = "rtx"\ntiming-runs = -1\n[[models]]\nfile = "model.onnx"')
    assert "timing_runs = -1" in fleet.run("build", tmp_path / "enginesmith.toml", **fleet.extended).stderr


def test_a_rewrite_serves_even_a_client_that_lacks_it(fleet, tmp_path):
    model = tmp_path / "det.onnx"
    save_onnx(parse_model("g (float[1, 2, 2] x) => (float[1] y) { y = Det(x) }"), model)
    np.savez(tmp_path / "det.npz", x=np.float32([[[1, 2], [3, 4]]]))
    with Client() as embedded, pytest.raises(BuildError, match="TensorRT has no Det"):
        embedded.compile(model, arch_spec="rtx")
    fleet.client().compile(model, tmp_path / "det.npz", arch_spec="rtx", output=tmp_path / "m.tgz")
    assert "small_det" in unpack_bundle(tmp_path / "m.tgz", tmp_path).rewrites
    assert read_captures(tmp_path / "graph-check").outputs[0]["y"].tolist() == [-2]
    assert "Rewrites: small_det" in succeeds(fleet, "inspect", model, "--arch-spec", "rtx")


def test_a_job_kind(fleet, tmp_path):
    model, client = prepare_points(tmp_path), fleet.client()
    built = client.compile(model.onnx, model.npz, arch_spec="cpu")
    request = {"kind": "recheck", "target": "cpu", "bundle": built.artifact.sha256}
    first, again = (client.wait(httpx.post(f"{fleet.url}/v1/jobs", json=request).json()["id"]) for _ in range(2))
    assert (first.cached, again.cached) == (False, True)
    assert sha256_file(client.download(first.id, tmp_path / "m.tgz")) == built.artifact.sha256


def test_a_sparse_operator(fleet, tmp_path):
    pytest.importorskip("spconv")
    (tmp_path / "pooled.py").write_text(POOLED)
    onnx, npz, reference = (tmp_path / name for name in ("m.onnx", "m.npz", "ref.npz"))
    files = ["--onnx-out", onnx, "--npz-out", npz, "--reference-out", reference]
    succeeds(fleet, "prepare", tmp_path / "pooled.py", *files, "--dynamic-dim=0:0=1..60@N", "--dynamic-dim=1:0=1..60@N")
    for target, verdict in (("cpu", 0), ("rtx", 3)):
        succeeds(fleet, "compile", "--arch-spec", target, "--onnx", onnx, "--npz", npz, "-o", tmp_path / "m.tgz")
        assert fleet.run("verify", reference, tmp_path / "m.tgz", **fleet.extended).returncode == verdict


def test_a_backend(fleet, tmp_path):
    succeeds(fleet, *compile_arguments(prepare_points(tmp_path), tmp_path / "m.tgz", "--arch-spec", "plain"))
    program = f"import enginesmith as e; print(e.Engine({str(tmp_path / 'm.tgz')!r}).run([[1.0] * 4], [[1.0]]))"
    done = subprocess.run([sys.executable, "-c", program], env=fleet.environment(), capture_output=True, text=True)
    assert "scores" in done.stdout, done.stderr
