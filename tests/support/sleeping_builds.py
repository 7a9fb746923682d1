"""A worker plug-in for load: a build acts out the model's script, and its bundle holds the model as it came."""

import json
import shutil

from enginesmith_shared.formats.bundle import with_members
from enginesmith_shared.formats.manifest import BuiltBy, Manifest
from enginesmith_shared.formats.onnx_outline import read_outline
from enginesmith_shared.formats.stamp import read_stamp
from enginesmith_shared.protocol.reports import JobReport
from enginesmith_worker.jobs.handlers import HANDLERS
from tests.support.builders import act


def run_build(task, on_stage):
    model, folder = task.inputs / task.spec.onnx_path, task.output
    metadata = {entry.key: entry.value for entry in read_outline(model).metadata_props}
    act(task, **json.loads(metadata["test.script"]))
    folder.mkdir()
    shutil.copyfile(model, folder / "model.onnx")
    built_by = BuiltBy(backend="cpu", version="0", platform="test")
    manifest = Manifest(
        **dict(read_stamp(metadata)), target="cpu", precision="fp32", engine="model.onnx", built_by=built_by
    )
    return JobReport(manifest=with_members(manifest, folder))


HANDLERS["build"] = run_build
