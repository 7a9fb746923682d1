"""Bundles for the C++ tests."""

from enginesmith_shared.formats.manifest import BuiltBy, Manifest
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.ranges import Range
from enginesmith_shared.formats.signature import InputSpec, OutputSpec
from enginesmith_shared.options import BuildOptions
from enginesmith_worker.jobs.build.request import BuildRequest
from tests.support.models import parse_model
from tests.support.packing import build_bundle, write_bundle


def built(onnx, npz, output, target="cpu"):
    """As a worker builds it."""
    options = BuildOptions(target=target, benchmark=False, profile_layers=False)
    build_bundle(BuildRequest(onnx=onnx, npz=npz, options=options, output=output), lambda stage: None)
    return output


def packed(folder, engine, inputs, outputs, *, built_by=None, **fields):
    """With exactly the signature given. `engine` is a model in ONNX's text form, or the bytes of a plan."""
    members = folder / "members"
    members.mkdir(parents=True)
    if isinstance(engine, bytes):
        name = "model.engine"
        (members / name).write_bytes(engine)
    else:
        name = "model.onnx"
        save_onnx(parse_model(engine), members / name)
    manifest = Manifest(
        inputs=inputs,
        outputs=outputs,
        model_id="0" * 64,
        target="sm_87" if built_by else "cpu",
        precision="fp32",
        built_by=built_by or BuiltBy(backend="cpu", version="1.0.0", platform="linux-x86_64"),
        engine=name,
        **fields,
    )
    write_bundle(folder / "model.tgz", members, manifest)
    return folder / "model.tgz"


def takes(name, dtype, *shape, **fields):
    example = [1 if isinstance(axis, str) else axis for axis in shape]
    return InputSpec(name=name, dtype=dtype, shape=shape, example_shape=example, **fields)


def gives(name, dtype="float32", **fields):
    return OutputSpec(name=name, dtype=dtype, **fields)


def profile(**bounds):
    return {symbol: Range(min=low, max=high) for symbol, (low, high) in bounds.items()}
