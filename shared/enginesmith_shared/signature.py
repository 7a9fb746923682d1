"""A released import path that builder plug-ins use. The definitions are in `formats.signature`."""

from enginesmith_shared.formats.signature import Signature

__all__ = ["Signature"]
