"""Public models, loaded as a new user would load them, through prepare, compile and verify."""

import runpy
from pathlib import Path

import pytest

from tests.export.kit import flags_in, outputs_in

HERE = Path(__file__).parent
FILES = [
    *sorted((HERE / "public").glob("*.py")),
    *(HERE.parents[1] / "examples" / f"{n}.py" for n in ("minilm", "resnet50")),
]


@pytest.mark.models
@pytest.mark.parametrize("model", FILES, ids=lambda path: path.stem)
def test_it_is_right_across_its_range(cli, tmp_path, model):
    onnx, npz, reference = outputs_in(tmp_path)
    flags = [f"--dynamic-dim={dim}" for dim in runpy.run_path(str(model))["DYNAMIC_DIMS"]]
    for command in (
        ["prepare", model, *flags_in(tmp_path), *flags],
        ["compile", "--arch-spec=cpu", "--onnx", onnx, "--npz", npz, "--output", tmp_path / "m.tgz", "--no-benchmark"],
        ["verify", reference, tmp_path / "m.tgz"],
    ):
        done = cli(*command)
        assert done.returncode == 0, done.stderr
        assert "skipped" not in done.stderr
