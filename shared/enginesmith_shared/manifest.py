"""A released import path that builder plug-ins use. The definitions are in `formats.manifest`."""

from enginesmith_shared.formats.manifest import BuiltBy, MemoryFigures

__all__ = ["BuiltBy", "MemoryFigures"]
