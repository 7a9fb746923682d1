"""Model files written from a few lines, and a check of the prepared graph that does not rely on prepare's own."""

import importlib.util
import runpy
import textwrap
from dataclasses import dataclass, field

import numpy as np
import torch

from enginesmith import prepare
from enginesmith_runtime.session import Session

TEMPLATE = """\
import collections, dataclasses, math
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
{top}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
{init}

    def forward(self, {parameters}):
{forward}

def make_args(n, m=None):
    return {args}

def get_model():
    torch.manual_seed(0)
    return Net()

def get_fwd_args():
    return make_args(*{example})
"""


@dataclass
class Case:
    forward: str
    dims: str = "0:0=1..32"
    args: str = "(torch.randn(n, 3),)"
    example: tuple = (4,)
    parameters: str = "x"
    init: str = ""
    top: str = ""
    sizes: list = field(default_factory=lambda: [1, 2, 5, 13, 32])
    says: tuple = ()
    """What a refusal, or the notices, must contain."""

    def write(self, folder):
        body = {name: textwrap.indent(getattr(self, name), " " * 8) for name in ("init", "forward")}
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "model.py"
        path.write_text(TEMPLATE.format(**vars(self) | body))
        return path

    def prepare(self, folder, **options):
        return prepare(self.write(folder), *outputs_in(folder), dynamic_dim=self.dims.split(), **options)

    def assert_right(self, result):
        names = runpy.run_path(str(result.onnx.with_name("model.py")))
        model = names["get_model"]().eval()
        with Session(result.signature, "cpu", result.onnx) as session, torch.no_grad():
            for size in self.sizes:
                args = names["make_args"](*np.atleast_1d(size).tolist())
                actual = session.run(*(each.copy() for each in leaves(args) if isinstance(each, np.ndarray)))
                expected = leaves(model(*args))
                assert [each.shape for each in actual.values()] == [np.shape(each) for each in expected], size
                for got, want in zip(actual.values(), expected, strict=True):
                    np.testing.assert_allclose(got, want, rtol=1e-4, atol=5e-5, err_msg=f"size {size}")


def assert_tensorrt_parses(path):
    """Where tensorrt_rtx installs. Its parser needs no GPU."""
    if importlib.util.find_spec("tensorrt_rtx"):
        import tensorrt_rtx as trt

        logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
        builder = trt.Builder(logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        assert parser.parse_from_file(str(path)), [str(parser.get_error(n)) for n in range(parser.num_errors)]


def outputs_in(folder):
    return [folder / name for name in ("m.onnx", "m.npz", "ref.npz")]


def flags_in(folder):
    onnx, npz, reference = outputs_in(folder)
    return ["--onnx-out", onnx, "--npz-out", npz, "--reference-out", reference]


def leaves(value):
    if isinstance(value, torch.Tensor):
        return [value.numpy()]
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [] if value is None else [value]
