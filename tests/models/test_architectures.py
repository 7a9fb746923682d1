"""Each model of docs/models.md through prepare, `cpu`, `rtx` in fp16 and verify, with its published result."""

from pathlib import Path

import pytest

import enginesmith
from tests.building.helpers import Files, build, needs_rtx
from tests.models.catalogue import CATALOGUE

ROOT = Path(__file__).parents[2]
PRETRAINED = {
    "ResNet-50": "examples/resnet50.py",
    "MiniLM": "examples/minilm.py",
    "distilgpt2": "examples/decoder.py",
    "DINOv2": "tests/models/dinov2.py",
    "wav2vec2": "tests/models/wav2vec2.py",
    "DETR": "tests/models/detr.py",
}
MODEL_FILE = """\
from tests.models.catalogue import CATALOGUE
entry = CATALOGUE[{name!r}]
get_model, get_fwd_args, DYNAMIC_DIMS = entry.get_model, entry.get_fwd_args, entry.dims
"""


def published():
    rows = [
        line.strip("|").split("|") for line in (ROOT / "docs/models.md").read_text().splitlines() if line[:2] == "| "
    ]
    return {name.strip(): [cpu.strip(), rtx.strip()] for name, *_, cpu, rtx in rows if name.strip() != "Model"}


def outcome(prepared, target, precision):
    try:
        bundle = build(Files(prepared.onnx, prepared.npz), target, precision, keep_onnx=False)
    except enginesmith.EnginesmithError as error:
        print(target, error)
        return "refused"
    report = enginesmith.verify(prepared.reference, bundle.path)
    print(target, report.summary)
    return "right" if report.scored and not report.failures and not report.empty_outputs else "fails"


def test_the_manual_lists_each_model_once():
    assert sorted(published()) == sorted([*PRETRAINED, *CATALOGUE])


@needs_rtx
@pytest.mark.models
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", [*CATALOGUE, *PRETRAINED])
def test_the_result_is_the_published_one(name, tmp_path):
    path, options = ROOT / PRETRAINED.get(name, ""), {}
    if name in CATALOGUE:
        pytest.importorskip(CATALOGUE[name].library)
        path, options = tmp_path / "model.py", CATALOGUE[name].options
        path.write_text(MODEL_FILE.format(name=name))
    try:
        prepared = enginesmith.prepare(path, out_dir=tmp_path, **options)
    except enginesmith.InputError as error:
        print(error)
        results = ["refused", "refused"]
    else:
        print(*prepared.notices, *prepared.skipped, sep="\n")
        results = [outcome(prepared, "cpu", "fp32"), outcome(prepared, "rtx", "fp16")]
    assert results == published()[name]
