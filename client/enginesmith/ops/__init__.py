"""PyTorch functions that stand in for CUDA extensions. They run eagerly on any device, and compile with no plugin."""

from enginesmith_shared.system.extras import require

require("torch", "torch")

from enginesmith.ops.suppression import nms, nms_rotated  # noqa: E402
from enginesmith.ops.voxels import voxelize  # noqa: E402

__all__ = ["nms", "nms_rotated", "voxelize"]
