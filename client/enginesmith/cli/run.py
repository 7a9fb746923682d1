"""`enginesmith run`."""

from pathlib import Path
from typing import Annotated

import typer

from enginesmith import terminal


def command(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE.tgz", help="From compile's --output.")],
    npz: Annotated[Path, typer.Option(metavar="IN.npz", help="One array for each input. Of prepare's, the example.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Where to save the outputs.")],
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Run the builder's graph on the CPU; needs compile's --keep-onnx.")
    ] = False,
    gpu: Annotated[int, typer.Option(min=0, metavar="INDEX", help="The GPU to run on.")] = 0,
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="LIB.so", help="A plugin library that it was built with. Repeatable.")
    ] = None,
) -> None:
    """Run a bundle once on this machine, and save its outputs.

    \b
    Example:
      enginesmith run model.tgz --npz frame.npz --output result.npz
    """
    from enginesmith.bundles.running import run
    from enginesmith_shared.formats.signature import describe_shapes

    outputs = run(bundle, npz, output=output, simulate=simulate, gpu=gpu, plugins=plugin or ())
    shapes = describe_shapes({name: array.shape for name, array in outputs.items()})
    terminal.result(f"wrote {output} ({shapes}{'; simulated' * simulate})")
