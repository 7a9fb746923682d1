import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

from enginesmith import InputError, verify
from enginesmith_shared.formats.manifest import GRAPH_CHECK, PrecisionReport
from enginesmith_shared.options import BuildOptions
from enginesmith_worker.jobs.build.request import BuildRequest
from tests.support.bundles import bundle_for
from tests.support.models import point_inputs, prepare_points
from tests.support.packing import build_bundle

HOSTILE = '<img src=x onerror=alert(1)> | **b** [l](http://x) "&" \x1b[31m\x00\n# ]]>'


@pytest.fixture
def files(tmp_path):
    return prepare_points(tmp_path)


def build(files, npz):
    output = files.onnx.with_name("built.tgz")
    options = BuildOptions(target="cpu", benchmark=False, profile_layers=False)
    build_bundle(BuildRequest(onnx=files.onnx, npz=npz, options=options, output=output), lambda stage: None)
    return output


def test_the_report_covers_the_range_and_names_each_device(cli, files):
    bundle = bundle_for(files, device="Fast GPU")
    report = json.loads(cli("verify", files.reference, bundle, "--json").stdout)
    assert report["passed"] is True
    assert [(s["label"], s["input_shapes"]["points"], s["gain_over_padding"]) for s in report["samples"]] == [
        ("example", [8, 4], 8),
        ("min", [1, 4], 64),
        ("odd", [33, 4], pytest.approx(64 / 33)),
        ("max", [64, 4], 1),
    ]
    assert report["samples"][0]["latency_ms"]["p95"] == pytest.approx(0.8)
    shown = cli("embedded", "verify", files.reference, bundle)
    assert shown.returncode == 0
    assert all(
        text in shown.stdout for text in ["Fast GPU", "NumPy on test CPU", "example (opt)", "MatMul_0", "PASSED"]
    )


@pytest.mark.parametrize(("rows", "label"), [(1, "min"), (33, "odd"), (64, "max")])
def test_an_engine_damaged_at_one_size_fails_and_names_it(cli, files, rows, label):
    model = onnx.load(files.onnx)
    model.graph.node[-1].output[0] = "sound"
    damage = f"""g (float[N, 8] sound) => (float[N, 8] scores) {{
        rows = Shape<end = 1>(sound)
        unlucky = Constant<value_ints = [{rows}]>()
        hit = Equal(rows, unlucky)
        offset = Cast<to = 1>(hit)
        scores = Add(sound, offset)
    }}"""
    model.graph.node.extend(onnx.parser.parse_graph(damage).node)
    onnx.save(model, files.onnx)
    bundle = build(files, files.npz)
    shown = cli("verify", files.reference, bundle)
    assert shown.returncode == 1
    assert f"FAILED: at {label} (N={rows}): scores: relative L2" in shown.stdout
    assert [sample.label for sample in verify(files.reference, bundle).samples if not sample.passed] == [label]


def test_tolerances_follow_the_precision_and_the_flags(cli, files):
    assert not verify(files.reference, bundle_for(files, scale=1.004)).passed
    assert verify(files.reference, bundle_for(files, scale=1.004), rel_l2=0.01).passed
    half = bundle_for(files, scale=1.004, precision="fp16", precision_report=PrecisionReport(arithmetic_widened=True))
    assert "arithmetic was widened" in cli("verify", files.reference, half).stdout
    assert verify(files.reference, half).passed
    assert not verify(files.reference, half, max_error=1e-4).passed
    assert cli("verify", files.reference, half, "--rel-l2", "nan").returncode == 2


def test_a_reference_from_another_model_is_refused(files, tmp_path):
    other = prepare_points(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="from another model"):
        verify(other.reference, bundle_for(files))


def test_a_reference_for_other_inputs_is_refused(files, tmp_path):
    np.savez(tmp_path / "other.npz", **point_inputs(8, seed=1))
    with pytest.raises(InputError, match="for other inputs"):
        verify(files.reference, build(files, tmp_path / "other.npz"))


def test_samples_that_the_bundle_lacks_are_named(files, tmp_path):
    np.savez(tmp_path / "example.npz", **point_inputs(8))
    report = verify(files.reference, build(files, tmp_path / "example.npz"))
    assert "was not run on them: min, odd, max" in report.notices[-1]


@pytest.mark.parametrize(("into", "scale", "code"), [(None, 1, 3), (GRAPH_CHECK, 1, 3), (GRAPH_CHECK, 2, 1)])
def test_an_engine_that_was_not_run_never_passes(cli, files, into, scale, code):
    bundle = bundle_for(files, into=into, scale=scale, ms_per_row=None, not_measured="the worker has no GPU")
    shown = cli("verify", files.reference, bundle)
    assert shown.returncode == code
    assert ("It is not the engine's" in shown.stdout) == bool(into)
    report = verify(files.reference, bundle)
    assert (report.passed, report.samples, report.not_measured) == (False, (), "the worker has no GPU")


@pytest.mark.parametrize(
    ("ms_per_row", "flags", "code"),
    [
        (0.1, ["--max-latency-ms", 7], 0),
        (0.1, ["--max-latency-ms", 6], 1),
        (0.1, ["--max-latency-ms", 1, "--gate-at", "opt"], 0),
        (0.1, ["--max-latency-ms", 1, "--gate-at", "typo"], 2),
        (None, ["--max-latency-ms", 7], 3),
    ],
)
def test_the_latency_gate(cli, files, ms_per_row, flags, code):
    assert cli("verify", files.reference, bundle_for(files, ms_per_row=ms_per_row), *flags).returncode == code


@pytest.mark.parametrize(
    ("old", "flags", "code", "text"),
    [
        ({"ms_per_row": 0.095}, [], 0, "+5.3%"),
        ({"ms_per_row": 0.08}, [], 1, "+25.0%"),
        ({"ms_per_row": 0.08}, ["--max-regression", "30%"], 0, "30% is allowed"),
        ({"device": "another GPU"}, [], 2, "another device"),
        ({"ms_per_row": None}, [], 2, "holds no latency"),
    ],
)
def test_the_regression_gate(cli, files, old, flags, code, text):
    shown = cli("verify", files.reference, bundle_for(files), "--baseline", bundle_for(files, "old.tgz", **old), *flags)
    assert shown.returncode == code
    assert text in shown.stdout + shown.stderr


def test_users_text_stays_text_in_every_report(cli, files, tmp_path):
    bundle = bundle_for(files, layer=HOSTILE, device=HOSTILE, into=GRAPH_CHECK, not_measured=HOSTILE, notices=[HOSTILE])
    out = tmp_path / "new folder"
    reports = ["--junit", out / "r.xml", "--html", out / "r.html", "--markdown", out / "r.md"]
    for each in (bundle, bundle_for(files, "run.tgz", layer=HOSTILE, device=HOSTILE, notices=[HOSTILE])):
        shown = cli("verify", files.reference, each, *reports)
        assert "\x1b" not in shown.stdout + shown.stderr
        assert ElementTree.parse(out / "r.xml").find("testsuite/testcase") is not None
        rendered = MarkdownIt().enable("table").render((out / "r.md").read_text())
        for page in (rendered, (out / "r.html").read_text()):
            assert "&lt;img src=x onerror=alert(1)&gt; | **b** [l](http://x)" in page
            assert "<img" not in page and "<a " not in page


def test_junit_has_a_case_for_each_sample_and_gate(files, tmp_path):
    verify(files.reference, bundle_for(files), max_latency_ms=1, junit=tmp_path / "r.xml")
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("5", "1")
    assert "6.4 ms at max (N=64)" in suite.find("testcase[@name='latency']/failure").text


def test_the_html_page_plots_the_range_and_loads_nothing(files, tmp_path):
    verify(files.reference, bundle_for(files), html=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<svg"), page.count("<circle")) == (2, 8)
    assert not any(loader in page for loader in ("src=", "href=", "url(", "@import"))


def test_a_report_never_overwrites_the_bundle(files):
    bundle = bundle_for(files)
    with pytest.raises(InputError, match="would overwrite"):
        verify(files.reference, bundle, html=bundle)
