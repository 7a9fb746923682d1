"""The stamp: a model's signature and ranges, carried in its ONNX metadata."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.records import parse_record
from enginesmith_shared.formats.signature import StoredSignature
from enginesmith_shared.system.sizes import format_bytes

STAMP_KEY = "enginesmith.stamp"
MAX_STAMP_BYTES = 4 << 20
MAX_AXES, MAX_SYMBOLS, MAX_PROFILES = 16_384, 256, 256
_REMEDY = "prepare the source model again"


class Stamp(StoredSignature):
    model_id: str
    """A SHA-256 of the graph and weights as prepared. The reference and the bundle repeat it, which pairs them."""


def write_stamp(metadata: MutableMapping[str, str], stamp: Stamp) -> None:
    """`metadata` is a model's `metadata_props`."""
    metadata[STAMP_KEY] = stamp.model_dump_json(exclude_none=True)


def read_stamp(metadata: Mapping[str, str], source: str = "the ONNX") -> Stamp | None:
    if STAMP_KEY not in metadata:
        return None
    text, source = metadata[STAMP_KEY], f"the stamp in {source}"
    if len(text) > MAX_STAMP_BYTES:
        raise InputError(f"{source} is larger than the limit of {format_bytes(MAX_STAMP_BYTES)}", _REMEDY)
    stamp = parse_record(Stamp, text, source, _REMEDY)
    require_within_limits(stamp, source, _REMEDY)
    return stamp


def require_within_limits(signature: StoredSignature, source: str, remedy: str) -> None:
    """Answering for a range takes time that grows with the product of these counts."""
    for counted, count, limit in [
        ("axes in its inputs", sum(len(spec.shape) for spec in signature.inputs), MAX_AXES),
        ("symbols", len(signature.profiles[0]), MAX_SYMBOLS),
        ("profiles", len(signature.profiles), MAX_PROFILES),
    ]:
        if count > limit:
            raise InputError(f"{source} has {count:,} {counted}, and the limit is {limit:,}", f"{remedy}, with fewer")
