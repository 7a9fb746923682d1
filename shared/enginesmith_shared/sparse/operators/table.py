"""The sparse operators by op type."""

from enginesmith_shared.sparse.operators import conv, dense, invert, max_pool, neighbours, resample, voxels
from enginesmith_shared.sparse.operators.base import SparseOperator

_CLASSES: tuple[type[SparseOperator], ...] = (
    voxels.Voxels,
    neighbours.Neighbours,
    resample.Resample,
    invert.Invert,
    conv.Conv,
    max_pool.MaxPool,
    dense.Dense,
)
OPERATORS = {each.__name__: each() for each in _CLASSES}
