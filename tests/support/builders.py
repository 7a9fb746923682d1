"""A worker plug-in: the real `cpu` builder, which first acts out a script found in the model's metadata.

`tests.support.fleet.scripted_model` writes such models.
"""

import json
import os
import time
from pathlib import Path

from enginesmith_shared.errors import BuildError, InputError
from enginesmith_shared.formats.onnx_outline import read_outline
from enginesmith_worker.builders import register_builder
from enginesmith_worker.builders.cpu import CpuBuilder


class ScriptedBuilder(CpuBuilder):
    def build(self, task):
        metadata = {entry.key: entry.value for entry in read_outline(task.graph).metadata_props}
        if "test.script" in metadata:
            act(task, **json.loads(metadata["test.script"]))
        return super().build(task)


def act(task, folder, say="", hold=False, sleep=0, allocate=0, signal=0, crashes=None, refuse="", reject=""):
    """Each start is recorded in `folder/starts`. With `hold`, the build waits until `folder/go` exists.

    The build sends itself `signal` on its first `crashes` attempts, or on all of them.
    """
    starts = Path(folder, "starts")
    cached = task.timing_cache.read_text() if task.timing_cache and task.timing_cache.exists() else None
    with starts.open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "environment": dict(os.environ), "timing_cache": cached}) + "\n")
    if say:
        print(say)
    ballast = b"x" * allocate
    while hold and not Path(folder, "go").exists():
        time.sleep(0.02)
    time.sleep(sleep)
    del ballast
    if signal and (crashes is None or len(starts.read_text().splitlines()) <= crashes):
        os.kill(os.getpid(), signal)
    if refuse:
        raise BuildError(refuse, "change the model")
    if reject:
        raise InputError(reject, "change the input")


register_builder("cpu", ScriptedBuilder())
