"""What prepare does for every PyTorch model beyond tracing it."""

from __future__ import annotations

from enginesmith.export.sources.extension import Extension


class TorchExtension(Extension):
    pass
