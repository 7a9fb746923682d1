"""`enginesmith inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from enginesmith import terminal


def command(
    file: Annotated[Path, typer.Argument(metavar="MODEL.onnx|BUNDLE.tgz", help="A model, or a compiled bundle.")],
    arch_spec: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="Plan memory as this target's builder does, and list what it cannot take."),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="fp32 (the default), fp16, bf16 or int8.")
    ] = None,
    memory_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Find the largest sizes whose peak fits, such as in 2GiB.")
    ] = None,
    npz: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Sample inputs, which set the sizes as they do for compile.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a model's ranges, output shapes, memory and unsupported operators, without reading its weights.

    \b
    Examples:
      enginesmith inspect model.onnx
      enginesmith inspect model.onnx --arch-spec orin --precision fp16 --memory-budget 2GiB
      enginesmith inspect model.tgz --json
    """
    from enginesmith.inspection.api import inspect
    from enginesmith.inspection.text import render

    report = inspect(file, arch_spec=arch_spec, precision=precision, memory_budget=memory_budget, npz=npz)
    for notice in report.notices:
        terminal.notice(notice)
    if as_json:
        print(report.to_json())
    else:
        terminal.result(render(report))
