"""Sparse convolution in standard ONNX.

A prepared model calls the functions of `DOMAIN`, whose bodies hold only standard operators, so any runtime can open
it. `lower` replaces each call with the body that suits one builder.
"""

from enginesmith_shared.sparse.operators import DOMAIN, lower

__all__ = ["DOMAIN", "lower"]
