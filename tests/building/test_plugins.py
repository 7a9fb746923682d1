"""A compiled plugin library, in the real registry and builder of TensorRT for RTX. No kernel ever runs."""

import shutil
import uuid
from pathlib import Path

import pytest

from enginesmith import Engine
from enginesmith_runtime.trt.plugins import load_library
from enginesmith_shared.errors import BuildError, IncompatibleEngineError, InputError
from enginesmith_shared.formats.bundle import read_manifest
from enginesmith_worker.builders.trt.plugins import permitted_files
from tests.building.helpers import matrix, normal, save
from tests.gpu.sites import StandInSite
from tests.runtime.bundles import scaling
from tests.support.fleet import Fleet
from tests.support.models import parse_model
from tests.support.plugins import compile_plugin

trt = pytest.importorskip("tensorrt_rtx")
_REGISTER_CREATOR = 8
"""Its place among the virtual methods of the registry."""


def new_name():
    return f"Plugin{uuid.uuid4().hex}"


def with_node(folder, op_type):
    text = f"g (float[2, 8] x) => (float[2, 8] y) {{ h = MatMul(x, w) p = acme.{op_type}(h) y = MatMul(p, w) }}"
    model = parse_model(text, w=matrix(8, 8))
    model.opset_imports["acme"] = 1
    model.graph.node(1).outputs[0].dtype = model.graph.inputs[0].dtype  # as prepare declares it
    return save(folder, model, {"x": normal(2, 8)})


def test_a_job_goes_only_to_a_worker_whose_operator_permits_its_library(tmp_path):
    (tmp_path / "installed").mkdir()
    installed = compile_plugin(tmp_path / "installed/libtwice.so", "Twice")
    allowed, stranger = (compile_plugin(tmp_path / f"{name}.so", "Twice") for name in ("allowed", "stranger"))
    files, output = with_node(tmp_path, "Twice"), tmp_path / "model.tgz"
    with Fleet(tmp_path / "fleet", plugins=None, tensorrt_plugins=f"{installed.path.parent},{allowed.sha256}") as fleet:
        fleet.gateway()  # with a worker of its own
        client = fleet.client()

        def compile_with(*plugins, **options):
            return client.compile(files.onnx, files.npz, arch_spec="rtx", plugin=plugins, output=output, **options)

        with pytest.raises(BuildError, match=r"(?s)TensorRT has no Twice.*--plugin"):
            compile_with()
        with pytest.raises(BuildError, match=f"knows the plugin {stranger.sha256}") as refusal:
            compile_with(stranger.path)
        assert "ENGINESMITH_TENSORRT_PLUGINS" in refusal.value.hint
        assert not any(each.was_loaded for each in (installed, allowed, stranger))

        for library, precision in ((installed, "fp32"), (allowed, "fp32"), (allowed, "fp16")):
            assert not compile_with(library.path, precision=precision).cached
            manifest = read_manifest(output)
            assert (manifest.built_by.plugin_libraries, manifest.format_version) == ((library.record,), 2)
            assert manifest.options["plugin"] == [library.sha256]
            assert not any(name.endswith(".so") for name in manifest.members)
        assert manifest.precision_report.low_precision_weight_share == 1
        assert [each.partition(",")[0] for each in manifest.notices] == ["a CPU cannot compute Twice"] * 2
        with pytest.raises(InputError, match="int8 is calibrated on a CPU, which cannot compute Twice"):
            compile_with(allowed.path, precision="int8")
        assert compile_with(shutil.copy(installed.path, tmp_path / "copy.so")).cached
    assert not stranger.was_loaded


def test_the_worker_checks_again_what_it_is_about_to_load(tmp_path, monkeypatch):
    library, other = (compile_plugin(tmp_path / f"{name}.so", "Twice") for name in ("library", "other"))
    monkeypatch.setenv("ENGINESMITH_TENSORRT_PLUGINS", library.sha256.upper())
    assert permitted_files({library.sha256: library.path}) == (library.path,)
    for uploads in ({other.sha256: other.path}, {library.sha256: other.path}, {library.sha256: None}):
        with pytest.raises(BuildError, match="may not load"):
            permitted_files(uploads)
    monkeypatch.setenv("ENGINESMITH_TENSORRT_PLUGINS", "library.so")
    with pytest.raises(InputError, match="neither a SHA-256 nor an absolute path"):
        permitted_files({library.sha256: library.path})


def test_a_library_may_register_itself_and_none_may_hide_behind_another(tmp_path):
    import tensorrt_rtx_libs

    real = next(Path(tensorrt_rtx_libs.__file__).parent.glob("libtensorrt_rtx.so*"))
    name = new_name()
    first = compile_plugin(tmp_path / "first.so", name, f"-DREGISTERS_ITSELF={_REGISTER_CREATOR}", real)
    assert load_library(trt, first.path) == load_library(trt, first.path, [name]) == first.record
    second = compile_plugin(tmp_path / "second.so", name)
    for _ in range(2):
        with pytest.raises(IncompatibleEngineError, match=f"registered no {name}"):
            load_library(trt, second.path, [name])
    (text := tmp_path / "text.so").write_text("no library")
    with pytest.raises(IncompatibleEngineError, match="cannot be loaded"):
        load_library(trt, text)


def test_an_engine_loads_only_the_callers_file_and_only_the_right_one(tmp_path, monkeypatch):
    right, other = (compile_plugin(tmp_path / f"{name}.so", new_name()) for name in ("right", "other"))
    with StandInSite(tmp_path, "rtx", monkeypatch) as site:
        site.trt.get_plugin_registry = trt.get_plugin_registry
        bundle = site.bundle(scaling(), plugin_libraries=[right.record])
        for given in ((), other.path):
            with pytest.raises(IncompatibleEngineError, match=f"with {right.name}, whose SHA-256 is {right.sha256}"):
                Engine(bundle, plugins=given).load()
        assert not right.was_loaded
        Engine(bundle, plugins=[other.path, str(right.path)]).load().close()
    assert right.name in [each.name for each in trt.get_plugin_registry().all_creators]
    assert not other.was_loaded
