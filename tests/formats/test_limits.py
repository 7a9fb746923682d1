"""Files that claim more than they hold, or more than the stated limits, are refused before memory is spent."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats import onnx_outline
from enginesmith_shared.formats.bundle import read_manifest, unpack_bundle
from enginesmith_shared.formats.graph_signature import resolve_model
from enginesmith_shared.formats.onnx_files import load_onnx
from enginesmith_shared.formats.reference import read_reference
from enginesmith_shared.formats.stamp import STAMP_KEY, read_stamp
from tests.support.bundles import bundle_for
from tests.support.fleet import ROOT
from tests.support.models import prepare_points


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return prepare_points(tmp_path_factory.mktemp("points"))


@pytest.fixture(scope="module")
def manifest(files):
    return read_manifest(bundle_for(files)).model_dump(mode="json")


@contextmanager
def refused_in_little_memory(message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def header(name, size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(name)
    entry.size, entry.type = size, kind
    return entry.tobuf(tarfile.GNU_FORMAT)


def manifest_entry(manifest):
    text = json.dumps(manifest).encode()
    return header("manifest.json", len(text)) + text + bytes(-len(text) % 512)


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.XGLTYPE])
@pytest.mark.parametrize("first", [True, False])
def test_a_tar_header_that_claims_an_exbibyte(tmp_path, manifest, kind, first):
    tar = (b"" if first else manifest_entry(manifest)) + header("x", 2**60, kind)
    (tmp_path / "b.tgz").write_bytes(gzip.compress(tar))
    with refused_in_little_memory("limit of 64.0 KiB"):
        unpack_bundle(tmp_path / "b.tgz", None)


def test_a_bundle_past_its_other_limits(tmp_path, manifest):
    huge = manifest | {"members": {"model.onnx": {"sha256": "", "size": 2**60}}}
    for tar, message in [
        (header("manifest.json", 2**60), "limit is 16.0 MiB"),
        (manifest_entry(huge), "limit is 256.0 GiB"),
        (manifest_entry(manifest) + header("x", 0, tarfile.DIRTYPE) * 2000, "limit of 64.0 KiB"),
        (header("x", 0, tarfile.GNUTYPE_LONGNAME) * 2000, "limit of 64.0 KiB"),
    ]:
        (tmp_path / "b.tgz").write_bytes(gzip.compress(tar))
        with refused_in_little_memory(message):
            unpack_bundle(tmp_path / "b.tgz", None)


@pytest.mark.parametrize(
    ("key", "dtype", "message"),
    [("point", "f4", "it holds point, gains"), ("points", "f4", "outside the range"), ("points", "i4", "does not fit")],
)
def test_a_large_npz_that_does_not_fit_is_not_loaded(files, tmp_path, key, dtype, message):
    np.savez(tmp_path / "m.npz", **{key: np.zeros((1 << 19, 4), dtype)}, gains=np.zeros((1 << 19, 1), "f4"))
    model = load_onnx(files.onnx)
    with refused_in_little_memory(message):
        resolve_model(model, tmp_path / "m.npz")
    with refused_in_little_memory("not a reference"):
        read_reference(tmp_path / "m.npz")


def test_an_array_header_that_claims_more_than_its_member_holds(files, tmp_path):
    claim = io.BytesIO()
    np.lib.format.write_array_header_1_0(claim, {"descr": "<f4", "fortran_order": False, "shape": (1 << 26, 4)})
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.writestr("points.npy", claim.getvalue())
    model = load_onnx(files.onnx)
    with refused_in_little_memory("shorter than its header says"):
        resolve_model(model, tmp_path / "m.npz")


def test_a_stamp_past_its_limits(manifest):
    with pytest.raises(InputError, match="300 profiles, and the limit is 256"):
        read_stamp({STAMP_KEY: json.dumps(manifest | {"profiles": manifest["profiles"] * 300})})
    with pytest.raises(InputError, match=r"limit of 4\.0 MiB"):
        read_stamp({STAMP_KEY: json.dumps(manifest | {"model_id": "0" * (4 << 20)})})


def test_an_onnx_file_of_endless_small_fields(files, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_outline, "MAX_FIELDS", 1000, raising=False)
    (tmp_path / "m.onnx").write_bytes(files.onnx.read_bytes() + b"\x08\x0a" * 1000)
    with pytest.raises(InputError, match="limit of 1,000 nodes"):
        load_onnx(tmp_path / "m.onnx", weights=False)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_fuzzed_input_is_accepted_or_refused_under_a_cap_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", "tests.formats.fuzz", tmp_path, "300"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    readers = ("ranges", "stamp", "outline", "bundle", "npz")
    expected = {f"{reader} {outcome}" for reader in readers for outcome in ("accepted", "refused")}
    assert set(json.loads(done.stdout)) == expected, done.stderr
