"""Files that format version 2 wrote still work. They are never made again.

`decoder` has state, a relation, stated values, two profiles and a held-out frame. `sparse` is an `rtx` bundle with
capacities and row counts, whose plan was cut to 64 bytes to keep it small. `detector` is unchecked, has NMS, and
is in int4.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from enginesmith import Engine, InvalidShapeError, InvalidValueError, compare, export_triton, run, verify
from enginesmith.analysis import inspect
from enginesmith_server.settings import Settings
from enginesmith_shared.formats.bundle import read_manifest
from enginesmith_shared.formats.reference import read_reference
from enginesmith_shared.formats.samples import read_samples, samples_version
from enginesmith_shared.options import BuildOptions
from enginesmith_worker.jobs.build.request import BuildRequest
from tests.gateway.harness import ok, refused, serve
from tests.support.packing import build_bundle

V2 = Path(__file__).with_name("v2")
RANGES = {"decoder": [(1, 4)], "sparse": [(1, 32), (2, 2)], "detector": [(1, 16), (2, 2)]}

each_model = pytest.mark.parametrize("model", RANGES)


@each_model
def test_ranges_are_read(model):
    assert read_manifest(V2 / f"{model}.tgz").format_version == 2
    for suffix in ("onnx", "tgz"):
        assert [(dim.min, dim.max) for dim in inspect(V2 / f"{model}.{suffix}").inputs[0].dims] == RANGES[model]


@each_model
def test_the_bundle_verifies_compares_runs_and_exports(model, tmp_path):
    bundle, reference = V2 / f"{model}.tgz", V2 / f"{model}.reference.npz"
    report = verify(reference, bundle)
    assert report.scored and not report.failures
    assert (report.passed, report.unchecked) == (model != "sparse", model == "detector")
    assert {each.rel_l2 for each in compare(bundle, bundle).accuracy} == {0}
    outputs = run(bundle, V2 / f"{model}.npz", simulate=model == "sparse")
    for name, expected in read_reference(reference).samples[0].outputs.items():
        np.testing.assert_allclose(outputs[name], expected, atol=0.02 if report.precision == "int4" else 1e-5)
    assert export_triton(bundle, tmp_path).folder.joinpath("config.pbtxt").exists()


@each_model
def test_the_prepared_files_build_again(model, tmp_path):
    options = BuildOptions(target="cpu", benchmark=False, profile_layers=False)
    files = {"onnx": V2 / f"{model}.onnx", "npz": V2 / f"{model}.npz", "output": tmp_path / "new.tgz"}
    build_bundle(BuildRequest(**files, options=options), lambda stage: None)
    assert verify(V2 / f"{model}.reference.npz", files["output"]).passed


def test_state_relations_and_held_out_frames_still_hold():
    tokens, mask = np.array([3, 1, 4]), np.ones(3, np.float32)
    with Engine(V2 / "decoder.tgz") as engine:
        at_once, state = engine.start().run(tokens, mask), engine.start()
        state.run(tokens[:2], mask[:2])
        with pytest.raises(InvalidShapeError, match=r"must be P\+S"):
            state.run(tokens[2:], mask[:2])
        np.testing.assert_allclose(state.run(tokens[2:], mask)["logits"], at_once["logits"], atol=1e-6)
        assert (engine.profile_count, engine.manifest.inputs[0].value_bounds) == (2, (0, 9))
        assert sum(each.held_out for each in read_samples(V2 / "decoder.npz", engine.input_names)) == 1
    assert samples_version(V2 / "decoder.npz") == 2


def test_capacities_and_hidden_checks_still_hold():
    with Engine(V2 / "sparse.tgz", simulate=True) as engine:
        assert engine.manifest.capacities and engine.manifest.outputs[1].rows_from
        for each in read_reference(V2 / "sparse.reference.npz").samples:
            for name, output in engine.run(each.sample.inputs).items():
                np.testing.assert_allclose(output, each.outputs[name], atol=1e-5)
        with pytest.raises(InvalidValueError, match="repeat"):
            engine.run(np.zeros((2, 2), np.float32), np.zeros((2, 3), np.int32))


def test_the_database_still_serves(tmp_path):
    with closing(sqlite3.connect(tmp_path / "enginesmith.db")) as database:
        database.executescript((V2 / "database.sql").read_text())
    with serve(Settings(home=tmp_path, retention_days=1e6, max_queued_seconds=1e12), None) as service:
        refused(service.get("/v1/jobs"), 401, "unauthorized")
        service.headers["Authorization"] = "Bearer not-a-secret"
        queued, built = ok(service.get("/v1/jobs"))["jobs"]
        assert (built["owner"], queued["kind"], queued["state"]) == ("ci", "measure", "queued") and built["pinned_by"]
        assert ok(service.get(f"/v1/jobs/{built['id']}/logs"))["lines"] == ["built"]
        assert ok(service.get(f"/v1/jobs/{built['id']}/report"))["manifest"]["state"]
        bundle, npz = (service.upload((V2 / name).read_bytes()) for name in ("decoder.tgz", "decoder.npz"))
        worker = service.worker("beta", features=["kind:measure", "format:2"])
        assert worker.claim()["job_id"] == queued["id"]
        again = {"kind": "measure", "target": "cpu", "bundle": bundle, "npz": npz, "cache": False}
        ok(service.post("/v1/jobs", json=again))  # the bundle is still the service's own
