import shutil
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from enginesmith import CapacityExceededError, Engine, InputError, input_dims_range
from enginesmith_shared.errors import ExecutionError, IncompatibleEngineError, InvalidValueError, MissingExtraError
from enginesmith_shared.formats.manifest import BuiltBy
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.signature import Check, OutputSpec
from enginesmith_shared.formats.stamp import Stamp, write_stamp
from tests.runtime.bundles import counting, make_model, pack, scaling
from tests.support.models import point_inputs

ELSEWHERE = BuiltBy(backend="tensorrt", version="10.3.0", platform="plan9-mips", compute_capabilities=(87,))
IMAGE = "g (float[1, 3, H, W] image) => (float[1, 3, H, W] y) { y = Relu(image) }"


def test_hidden_outputs_are_removed_and_padding_is_trimmed(engine_of):
    engine = engine_of(counting())
    assert engine.output_names == ["kept"]
    assert {name: array.tolist() for name, array in engine.run([1, 2, 0, 0]).items()} == {"kept": [-1, -2]}
    assert engine.run([0, 0])["kept"].shape == (0,)


def test_overflow_is_raised_with_its_counts(engine_of):
    with pytest.raises(CapacityExceededError) as raised:
        engine_of(counting()).run([1, 2, 3, 4, 5])
    assert (raised.value.message, raised.value.hint) == ("{conv} made 5 of 3", "add room")


def test_the_first_failing_check_is_the_one_raised(engine_of):
    model = counting()
    first = Check(output="room", kind="value", message="{count} repeats", hint="remove them")
    model.signature = model.signature.model_copy(update={"checks": (first, *model.signature.checks)})
    with pytest.raises(InvalidValueError, match="4 repeats"):
        engine_of(model).run([1, 2, 3, 4])


def test_a_row_count_beyond_the_rows_is_never_cut_in_silence(engine_of):
    text = "g (float[N] x, int64 n) => (float[N] y, int64 rows) { y = Neg(x)\n rows = Identity(n) }"
    engine = engine_of(make_model(text, outputs=(OutputSpec(name="y", dtype="float32", rows_from="rows"),)))
    with pytest.raises(CapacityExceededError, match="3 rows, and room for 2"):
        engine.run([1, 2], 3)


def test_results_share_memory_with_nothing(engine_of):
    text = """g (float[N] x) => (float[N] x, float[N] same, float[2] constant) {
        same = Identity(x)
        constant = Identity(weight)
    }"""
    engine = engine_of(make_model(text, weights={"weight": np.float32([1, 2])}))
    x = np.float32([3, 4])
    first, second = engine.run(x), engine.run(x)
    for array in (x, *second.values()):
        array[:] = 0
    assert engine.run(x)["constant"].tolist() == [1, 2]
    engine.close()
    assert [array.tolist() for array in first.values()] == [[3, 4], [3, 4], [1, 2]]


def test_threads_may_share_an_engine(engine_of):
    engine = engine_of(scaling())
    frames = [point_inputs(1 + number % 64, number) for number in range(300)]
    with ThreadPoolExecutor(6) as pool:
        for frame, outputs in zip(frames, pool.map(engine.run, frames), strict=True):
            np.testing.assert_array_equal(outputs["scaled"], frame["points"] * frame["gains"])


def test_a_closed_engine_says_so(engine_of):
    with engine_of(scaling()) as engine:
        engine.run(point_inputs(2))
    engine.close()
    with pytest.raises(ExecutionError, match="closed"):
        engine.run(point_inputs(2))
    assert engine.input_dims_range(0) == [(1, 64), (4, 4)]


def test_a_fault_inside_the_model_is_raised_and_not_printed(engine_of, capfd):
    text = "g (int64[N] ids) => (float[N] y) { y = Gather(table, ids) }"
    engine = engine_of(make_model(text, weights={"table": np.float32([5, 6])}))
    with pytest.raises(ExecutionError, match="Gather_0"):
        engine.run([2])
    assert engine.run([1])["y"] == 6
    assert capfd.readouterr() == ("", "")


def test_no_file_is_left_or_needed_once_it_is_open(tmp_path, monkeypatch):
    weight = np.arange(4096, dtype=np.float32)
    model = make_model("g (float[N, 1] x) => (float[N, 4096] y) { y = Mul(x, w) }", weights={"w": weight})
    bundle = pack(tmp_path / "my modèle.tgz", model, external=True)
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    engine = Engine(bundle)
    assert "model.onnx.data" in engine.manifest.members
    bundle.unlink()
    assert not list((tmp_path / "temp").iterdir())
    np.testing.assert_array_equal(engine.run([[2]])["y"], [2 * weight])


@pytest.mark.parametrize("built_by", [None, ELSEWHERE])
def test_a_changed_member_is_refused_at_opening(tmp_path, built_by):
    bundle = pack(tmp_path / "m.tgz", scaling(), built_by, plan=b"plan")
    shutil.unpack_archive(bundle, tmp_path / "open", "gztar")
    (member,) = (tmp_path / "open").glob("model.*")
    member.write_bytes(member.read_bytes()[::-1])
    with tarfile.open(bundle, "w:gz") as archive:
        for name in ("manifest.json", member.name):
            archive.add(tmp_path / "open" / name, name)
    with pytest.raises(InputError, match=f"{member.name} does not match its SHA-256"):
        Engine(bundle)


def test_without_onnx_runtime_ranges_answer_and_running_names_the_extra(tmp_path, monkeypatch):
    bundle = pack(tmp_path / "m.tgz", scaling())
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    engine = Engine(bundle)
    assert engine.input_dims_range("gains") == [(1, 64), (1, 1)]
    with pytest.raises(MissingExtraError, match=r"enginesmith\[cpu\]"):
        engine.run(point_inputs(2))


def test_ranges_need_no_gpu_and_come_from_a_bundle_or_an_onnx(tmp_path):
    model = make_model(IMAGE, {"H": (10, 99), "W": (10, 300)}, {"H": (100, 224), "W": (10, 300)})
    bundle = pack(tmp_path / "m.tgz", model, ELSEWHERE, plan=b"plan")
    write_stamp(model.graph.metadata_props, Stamp(**dict(model.signature), model_id="0" * 64))
    save_onnx(model.graph, tmp_path / "m.onnx")
    engine = Engine(bundle)
    assert engine.profile_count == 2
    for query in (
        engine.input_dims_range,
        lambda *args: input_dims_range(bundle, *args),
        lambda *args: input_dims_range(str(tmp_path / "m.onnx"), *args),
    ):
        assert query(0) == query("image") == [(1, 1), (3, 3), (10, 224), (10, 300)]
        assert query(0, 1)[2] == (100, 224)
        with pytest.raises(InputError, match="no input 1"):
            query(1)
        with pytest.raises(InputError, match="no profile 2"):
            query(0, 2)
    with pytest.raises(IncompatibleEngineError, match="built for plan9-mips; found "):
        engine.load()


def test_a_static_model_has_equal_bounds_and_only_profile_0(tmp_path):
    save_onnx(make_model("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }", {}).graph, tmp_path / "m.onnx")
    assert input_dims_range(tmp_path / "m.onnx", 0) == input_dims_range(tmp_path / "m.onnx", 0, 0) == [(2, 2), (3, 3)]
    with pytest.raises(InputError, match="no profile 1"):
        input_dims_range(tmp_path / "m.onnx", 0, 1)


def test_an_onnx_with_free_axes_and_no_stamp_has_no_range(tmp_path):
    save_onnx(scaling().graph, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"axis 0:0 is symbolic \(N\)") as raised:
        input_dims_range(tmp_path / "m.onnx", 0)
    assert "--npz" not in raised.value.hint
