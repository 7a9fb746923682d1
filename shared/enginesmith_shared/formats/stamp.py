"""The stamp: a model's signature and ranges, carried in its ONNX metadata."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping

from enginesmith_shared.formats.records import parse_record
from enginesmith_shared.formats.signature import StoredSignature

STAMP_KEY = "enginesmith.stamp"


class Stamp(StoredSignature):
    model_id: str
    """A SHA-256 of the graph and weights as prepared. The reference and the bundle repeat it, which pairs them."""


def write_stamp(metadata: MutableMapping[str, str], stamp: Stamp) -> None:
    """`metadata` is a model's `metadata_props`."""
    metadata[STAMP_KEY] = stamp.model_dump_json(exclude_none=True)


def read_stamp(metadata: Mapping[str, str], source: str = "the ONNX") -> Stamp | None:
    if STAMP_KEY not in metadata:
        return None
    return parse_record(Stamp, metadata[STAMP_KEY], f"the stamp in {source}", "prepare the source model again")
