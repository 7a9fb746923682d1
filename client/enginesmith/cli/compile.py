"""`enginesmith compile`."""

from pathlib import Path
from typing import Annotated

import typer

from enginesmith import terminal
from enginesmith.cli._service import Server, connect, print_json, wait_command
from enginesmith.service.digests import hashing_ahead


def command(
    arch_spec: Annotated[
        str, typer.Option(metavar="TARGET", help="cpu, rtx, rtx-sm_89, sm_87, orin, h100, sm_87-trt10.3, ...")
    ],
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The model, as prepare wrote it or from any exporter.")],
    npz: Annotated[Path | None, typer.Option(metavar="FILE", help="Sample inputs to tune for and run.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.tgz", help="Where to save the bundle.")
    ] = None,
    precision: Annotated[str, typer.Option(metavar="P", help="fp32, fp16, bf16 or int8.")] = "fp32",
    keep_fp32: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep the nodes that match this in fp32. Repeatable."),
    ] = None,
    benchmark: Annotated[bool, typer.Option(help="Time the engine on every sample.")] = True,
    profile_layers: Annotated[bool, typer.Option(help="Time each layer.")] = True,
    keep_onnx: Annotated[bool, typer.Option("--keep-onnx", help="Add the graph that the builder was given.")] = False,
    cache: Annotated[bool, typer.Option(help="Take the result of an identical earlier build.")] = True,
    wait: Annotated[bool, typer.Option(help="Wait and download; without it, print the job's id and return.")] = True,
    name: Annotated[str | None, typer.Option(help="The job's name.  [default: the ONNX file's]")] = None,
    priority: Annotated[int, typer.Option(min=0, max=9, help="9 goes first.")] = 5,
    wait_for_worker: Annotated[
        bool, typer.Option("--wait-for-worker", help="Queue the job even if no live worker takes its target.")
    ] = False,
    ignore_memory: Annotated[
        bool, typer.Option("--ignore-memory", help="Queue the job even if its memory estimate fits no worker.")
    ] = False,
    server: Server = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the job as JSON.")] = False,
) -> None:
    """Build an engine and download its bundle.

    \b
    Example:
      enginesmith compile --arch-spec cpu --onnx model.onnx --npz model.npz --output model.tgz
      enginesmith compile --arch-spec orin --precision fp16 --onnx model.onnx --npz model.npz --output orin.tgz
    """
    if wait and output is None:
        raise typer.BadParameter("it is needed, unless --no-wait is given.", param_hint="'--output'")
    with hashing_ahead(onnx, npz), connect(server, output=output, print_failed=as_json) as client:
        job = client.compile(
            onnx,
            npz,
            arch_spec=arch_spec,
            output=output,
            precision=precision,
            keep_fp32=keep_fp32 or (),
            benchmark=benchmark,
            profile_layers=profile_layers,
            keep_onnx=keep_onnx,
            cache=cache,
            wait=wait,
            name=name,
            priority=priority,
            wait_for_worker=wait_for_worker,
            ignore_memory=ignore_memory,
        )
    from enginesmith.service.descriptions import bundle_line, show_notices

    show_notices(job, output if wait else None)
    if not wait:
        terminal.status(f"to get the bundle: {wait_command(job.id, output or Path(f'{onnx.stem}.tgz'), server)}")
    if as_json:
        print_json(job)
    else:
        terminal.result(bundle_line(job, output) if wait and output else job.id)
