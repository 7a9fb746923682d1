"""A released import path that builder plug-ins use. The definitions are in `formats.samples`."""

from enginesmith_shared.formats.samples import Sample

__all__ = ["Sample"]
