"""`enginesmith compare`."""

from pathlib import Path
from typing import Annotated

import typer

from enginesmith import terminal


def command(
    a: Annotated[Path, typer.Argument(metavar="A.tgz", help="The older bundle.")],
    b: Annotated[Path, typer.Argument(metavar="B.tgz", help="The newer one.")],
    reference: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Also score both against prepare's reference.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one page with plots.")] = None,
) -> None:
    """Show how two bundles differ: options, size, memory, accuracy, latency and layers.

    \b
    Example:
      enginesmith compare last-week.tgz today.tgz --html changes.html
    """
    from enginesmith.bundles.comparing import compare
    from enginesmith.bundles.comparison_views import render_text

    comparison = compare(a, b, reference=reference, html=html)
    terminal.result(comparison.model_dump_json(indent=2) if json else render_text(comparison))
