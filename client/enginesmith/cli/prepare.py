"""`enginesmith prepare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from enginesmith import terminal


def command(
    model: Annotated[Path, Argument(help="A model file (.py), or an existing .onnx.", metavar="MODEL")],
    onnx_out: Annotated[Path, Option(help="Where to write the ONNX, with the ranges stamped in.")],
    npz_out: Annotated[Path, Option(help="Where to write the sample inputs.")],
    reference_out: Annotated[Path, Option(help="Where to write the reference outputs and timing.")],
    dynamic_dim: Annotated[
        list[str] | None,
        Option(metavar="AXIS=RANGE", help="Free an axis: <input>:<dim>=<min>[..<opt>]..<max>[@<symbol>]. Repeatable."),
    ] = None,
    bands: Annotated[
        list[str] | None,
        Option(
            metavar="AXIS=RANGES",
            help="Split a free axis into bands, each tuned on its own: N=1..64..128,129..512..1024. Repeatable.",
        ),
    ] = None,
    input_values: Annotated[
        list[str] | None,
        Option(metavar="INPUT=RANGE", help="The values that an input takes, such as timestep=0..999. Repeatable."),
    ] = None,
    npz: Annotated[Path | None, Option(help="The inputs for an existing ONNX, by name or in order.")] = None,
    nnz_headroom: Annotated[
        float | None, Option(help="Static sparse models: each layer's capacity over its measured count.")
    ] = None,
    worst_case_capacity: Annotated[
        bool, Option("--worst-case-capacity", help="Sparse models: size each layer so that it cannot overflow.")
    ] = False,
    probe_bytes: Annotated[
        str, Option(metavar="SIZE", help="Skip a probe whose inputs or largest tensor would be larger.")
    ] = "1GiB",
    probe_seconds: Annotated[
        float, Option(help="The processor time that the model may spend on all probes together.")
    ] = 300,
) -> None:
    """Export a model to ONNX and check it across its input ranges.

    \b
    Example:
      enginesmith prepare model.py --onnx-out m.onnx --npz-out m.npz --reference-out ref.npz \\
        --dynamic-dim '0:0=1..4000..20000@N' --dynamic-dim '1:0=1..20000@N'
    """
    from enginesmith.export.api import prepare
    from enginesmith.export.summary import summary

    result = prepare(
        model,
        onnx_out,
        npz_out,
        reference_out,
        dynamic_dim=dynamic_dim or (),
        bands=bands or (),
        input_values=input_values or (),
        npz=npz,
        nnz_headroom=nnz_headroom,
        worst_case_capacity=worst_case_capacity,
        probe_bytes=probe_bytes,
        probe_seconds=probe_seconds,
        on_progress=terminal.status,
    )
    for text in (*result.notices, *result.skipped):
        terminal.notice(text)
    terminal.result(summary(result))
