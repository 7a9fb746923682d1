"""The rewrites by file name, in the order in which they run. Importing this loads none of them."""

REWRITES = (
    "declare_inputs",
    "inline_functions",
    "accumulating_scatter_nd",  # before the sparse operators, whose own indices never repeat
    "sparse_operators",
    "attention_nan_guards",
    "raise_opset",
    "default_scatter_reductions",
    "squeeze_axes",
    "narrow_float64",
)
