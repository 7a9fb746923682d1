"""`enginesmith verify`."""

from pathlib import Path
from typing import Annotated

import typer

from enginesmith import terminal


def _percent(text: str) -> float:
    return float(str(text).strip().removesuffix("%"))


def command(
    reference: Annotated[Path, typer.Argument(metavar="REFERENCE.npz", help="From prepare's --reference-out.")],
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE.tgz", help="From compile's --output.")],
    rel_l2: Annotated[float | None, typer.Option(help="Largest relative L2 error. Default: by precision.")] = None,
    cosine: Annotated[float | None, typer.Option(help="Smallest cosine similarity. Default: by precision.")] = None,
    max_rel_error: Annotated[
        float | None, typer.Option(help="Largest error of one value, over the largest value. Default: by precision.")
    ] = None,
    max_error: Annotated[float | None, typer.Option(help="Largest absolute error of one value.")] = None,
    tolerance: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OUTPUT:KEY=VALUE", help="A limit for one output or metric: boxes:rel_l2=0.05. Repeatable."
        ),
    ] = None,
    unordered: Annotated[
        list[str] | None, typer.Option(metavar="OUTPUT", help="Its rows may come in any order. Repeatable.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="Your own function of (expected, actual), run here. Repeatable."),
    ] = None,
    max_latency_ms: Annotated[float | None, typer.Option(help="Fail if the p50 at any sample is above this.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="OLD.tgz", help="Fail if slower than this bundle, on the same device.")
    ] = None,
    max_regression: Annotated[
        float, typer.Option(parser=_percent, metavar="PERCENT", help="How much slower than the baseline is allowed.")
    ] = 10,
    gate_at: Annotated[
        list[str] | None, typer.Option(metavar="SAMPLE", help="Apply the latency gates only here, such as opt.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a Markdown summary.")] = None,
) -> None:
    """Score a bundle against the reference across its range, and show its speed and its slowest layers.

    Exits 0 if it passes, 1 if it fails, and 3 if the engine could not be measured or an output was always empty.

    \b
    Example:
      enginesmith verify build/model.reference.npz build/model.tgz --html report.html --max-latency-ms 20
    """
    from enginesmith.verification.api import verify
    from enginesmith.verification.render.text import render_text

    report = verify(
        reference,
        bundle,
        rel_l2=rel_l2,
        cosine=cosine,
        max_rel_error=max_rel_error,
        max_error=max_error,
        tolerance=tolerance or (),
        unordered=unordered or (),
        metric=metric or (),
        max_latency_ms=max_latency_ms,
        baseline=baseline,
        max_regression=max_regression,
        gate_at=gate_at or (),
        junit=junit,
        html=html,
        markdown=markdown,
    )
    terminal.result(report.model_dump_json(indent=2) if json else render_text(report))
    if json and not report.passed:
        terminal.status(f"error: {terminal.one_line(report.summary)}")
    raise typer.Exit(report.exit_code)
