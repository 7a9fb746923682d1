"""Ties, empty outputs, and the user's own limits and metrics, from prepare to the reports."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from enginesmith import InputError, prepare, verify
from enginesmith_shared.formats.reference import read_reference
from tests.building.helpers import Files, build, matrix, normal, save
from tests.support.bundles import bundle_for
from tests.support.models import parse_model, prepare_points

METRICS = """\
import numpy as np

def gain(expected, actual):
    print("chatter")
    return actual["scores"].sum() / expected["scores"].sum()

def same_sign(expected, actual, inputs):
    return {"rows": len(actual["scores"]) == len(inputs["points"]), "signs": np.all(actual["scores"] >= 0)}

def broken(expected, actual):
    return actual["boxes"]

def wordy(expected, actual):
    return "good"
"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "my metrics.py").write_text(METRICS)
    return prepare_points(tmp_path)


def metric(files, name):
    return f"{files.onnx.with_name('my metrics.py')}:{name}"


def prepared(folder, model, *frames, dims=()):
    source = save(folder, model, *frames)
    result = prepare(
        source.onnx, folder / "m.onnx", folder / "m.npz", folder / "r.npz", npz=source.npz, dynamic_dim=dims
    )
    return result.reference, Files(result.onnx, result.npz)


def test_a_label_map_passes_in_fp16_though_some_labels_tie(tmp_path):
    text = "g (float[N, 16] x) => (int64[N] y) { h = MatMul(x, w) y = ArgMax<axis=1, keepdims=0>(h) }"
    reference, files = prepared(tmp_path, parse_model(text, w=matrix(16, 19)), {"x": normal(20000, 16)})
    assert "fp16" in read_reference(reference).samples[0].ties
    (score,) = verify(reference, (bundle := build(files, precision="fp16").path)).samples[0].outputs
    assert score.passed and score.ties > 0 and 0.99 < score.top1 < 1
    assert "more than the tolerance allows" in verify(reference, bundle, tolerance="y:top1=1").summary


@pytest.mark.parametrize(("second_frame", "code"), [(-1, 3), (1, 0)])
def test_an_output_that_is_always_empty_is_not_a_pass(cli, tmp_path, second_frame, code):
    text = """g (float[N] x) => (float[?] found, float[N] same) {
        keep = Greater(x, zero) found = Compress(x, keep) same = Identity(x) }"""
    frames = ({"x": sign * (1 + np.abs(normal(8)))} for sign in (-1, second_frame))
    reference, files = prepared(tmp_path, parse_model(text, zero=np.float32(0)), *frames)
    done = cli("verify", reference, build(files).path, "--junit", tmp_path / "junit.xml")
    assert done.returncode == code
    assert ("NOT MEASURED: found: empty on every sample" in done.stdout) == bool(code)
    assert ("found: empty" in (tmp_path / "junit.xml").read_text()) == bool(code)


def test_one_output_has_a_tolerance_of_its_own(files):
    bundle = bundle_for(files, scale=1.004)
    report = verify(files.reference, bundle, tolerance=[" sc* : rel-l2 = 1e-2 "])
    assert report.passed
    assert (report.tolerance.rel_l2, report.output_tolerances["scores"].rel_l2) == (1e-3, 1e-2)
    assert not verify(files.reference, bundle, rel_l2=0.01, tolerance="scores:max_error=1e-5").passed


def test_metrics_are_judged_and_are_in_every_report(cli, files, tmp_path):
    reports = {kind: tmp_path / kind for kind in ("junit", "html", "markdown")}
    flags = ["--metric", metric(files, "gain"), "--metric", metric(files, "same_sign"), "--unordered", "scores"]
    command = ["verify", files.reference, bundle_for(files, scale=1.0005), *flags]
    report = json.loads(cli(*command, "--json").stdout)
    assert report["passed"] and report["unordered"] == ["scores"]
    assert [(each["name"], each["passed"], each["mean"]) for each in report["metrics"]] == [
        ("gain", None, pytest.approx(1.0005)),
        ("same_sign.rows", True, 1),
        ("same_sign.signs", True, 1),
    ]
    done = cli(
        *command, "--tolerance", "gain:max=1", *(word for kind in reports for word in (f"--{kind}", reports[kind]))
    )
    assert done.returncode == 1
    for text in (done.stdout, *(path.read_text() for path in reports.values())):
        assert "1.0005 over 1 frame, and the max is 1" in text
        assert "Any order" in text
    assert ElementTree.parse(reports["junit"]).find(".//testcase[@name='gain']/failure") is not None


def test_a_false_metric_fails(files):
    report = verify(files.reference, bundle_for(files, scale=-1), metric=metric(files, "same_sign"))
    assert "same_sign.signs: false on example" in report.failures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": "scores=0.1"}, "is malformed"),
        ({"tolerance": "scores:rel_l1=0.1"}, "did you mean 'rel_l2'"),
        ({"tolerance": "scores:rel_l2=0,1"}, "'0,1' is not a number"),
        ({"tolerance": "scores:top1=95"}, "from 0 to 1"),
        ({"tolerance": "scores:rel_l2=nan"}, "0 or more"),
        ({"tolerance": "score:rel_l2=0.1"}, "did you mean 'scores'"),
        ({"tolerance": "gain:min=1"}, "there is no metric 'gain'"),
        ({"unordered": "boxes"}, "the outputs are scores"),
        ({"metric": "gian"}, "did you mean 'gain'"),
        ({"metric": "broken"}, "KeyError: 'boxes'\n  at .*metrics.py:11"),
        ({"metric": "wordy"}, "gave a str"),
        ({"metric": ""}, "is malformed"),
    ],
)
def test_bad_flags_name_their_cause(files, options, message):
    options = {key: metric(files, text) if key == "metric" else text for key, text in options.items()}
    with pytest.raises(InputError, match=message):
        verify(files.reference, bundle_for(files), **options)
