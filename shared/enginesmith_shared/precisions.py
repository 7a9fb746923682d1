"""The precisions, one row each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from enginesmith_shared.errors import InputError
from enginesmith_shared.targets import Target

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]


@dataclass(frozen=True)
class Quantised:
    """How a precision stores the operands of products."""

    type: str
    """The ONNX type."""
    bits: int
    largest: float
    operators: tuple[str, ...]
    activations: bool = True
    """False where only the weights are quantised."""
    block: int | None = None
    """How many weights along the summed axis share a scale."""

    @property
    def is_float(self) -> bool:
        return self.type.startswith("FLOAT")


@dataclass(frozen=True)
class PrecisionInfo:
    aliases: tuple[str, ...]
    limits: dict[str, float]
    """The default tolerance of `verify`."""
    tie_margin: float
    """Two candidates of a decision tie if they differ by less than this share of their size."""
    float_type: str | None = None
    """The 16-bit ONNX type that nodes compute in, if they do. Where products are quantised, the other nodes do."""
    quantised: Quantised | None = None
    oldest_opset: int = 7  # the oldest that ONNX Runtime and TensorRT read
    first_sm: int | None = None
    """The first GPU that has the type, for one that a CPU lacks."""
    unbuildable: tuple[str, ...] = ()
    """Operators that TensorRT for RTX cannot build in it, and that therefore stay in fp32."""

    @property
    def is_low(self) -> bool:
        return self.float_type is not None

    @property
    def is_quantised(self) -> bool:
        return self.quantised is not None


FP16_SCALES_OPSET = 19
"""The first in which Q/DQ pairs take and give fp16."""
PRECISIONS: dict[Precision, PrecisionInfo] = {
    "fp32": PrecisionInfo(
        ("float32",), {"rel_l2": 1e-3, "cosine": 0.99999, "max_rel_error": 5e-3, "top1": 0.999}, tie_margin=1e-4
    ),
    "fp16": PrecisionInfo(
        ("float16", "half"),
        {"rel_l2": 2e-2, "cosine": 0.999, "max_rel_error": 1e-1, "top1": 0.98},
        tie_margin=1e-2,
        float_type="FLOAT16",
    ),
    "bf16": PrecisionInfo(
        ("bfloat16",),
        {"rel_l2": 8e-2, "cosine": 0.995, "max_rel_error": 3e-1, "top1": 0.95},
        tie_margin=5e-2,
        float_type="BFLOAT16",
        oldest_opset=22,  # convolution and pooling in bfloat16
        first_sm=80,
        unbuildable=("ConvTranspose", "GRU"),
    ),
    "int8": PrecisionInfo(
        (),
        {"rel_l2": 8e-2, "cosine": 0.995, "max_rel_error": 3e-1, "top1": 0.9},
        tie_margin=1.5e-1,
        float_type="FLOAT16",
        quantised=Quantised("INT8", 8, 127, ("Conv", "ConvTranspose", "Gemm", "MatMul")),
        oldest_opset=FP16_SCALES_OPSET,
    ),
    "fp8": PrecisionInfo(
        ("float8", "e4m3"),
        {"rel_l2": 1.5e-1, "cosine": 0.988, "max_rel_error": 4e-1, "top1": 0.9},
        tie_margin=1.5e-1,
        float_type="FLOAT16",
        quantised=Quantised("FLOAT8E4M3FN", 8, 448, ("Conv", "Gemm", "MatMul")),
        oldest_opset=FP16_SCALES_OPSET,
        first_sm=89,
    ),
    "int4": PrecisionInfo(
        (),
        {"rel_l2": 2e-1, "cosine": 0.98, "max_rel_error": 5e-1, "top1": 0.9},
        tie_margin=1.5e-1,
        float_type="FLOAT16",
        quantised=Quantised("INT4", 4, 7, ("Gemm", "MatMul"), activations=False, block=64),
        oldest_opset=21,  # scales for each block
    ),
}
TIES_OF: dict[Precision, Precision] = {
    name: next(first for first, other in PRECISIONS.items() if other.tie_margin == info.tie_margin)
    for name, info in PRECISIONS.items()
}
"""The precision under whose name each one's ties are found and stored: the first with its margin."""


def parse_precision(text: str) -> Precision:
    name = text.strip().lower()
    for precision, info in PRECISIONS.items():
        if name == precision or name in info.aliases:
            return precision
    raise InputError(f"unknown precision {text!r}", f"the known precisions are {', '.join(PRECISIONS)}")


def precisions_of(target: Target) -> list[Precision]:
    """The precisions that a target can build."""
    return [
        name
        for name, info in PRECISIONS.items()
        if info.first_sm is None or (target.info.on_gpu and (target.sm or info.first_sm) >= info.first_sm)
    ]
