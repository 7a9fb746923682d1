"""A report as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from enginesmith.verification.render.page import Page, render_page
from enginesmith.verification.render.plot import Mark, Plot, plot
from enginesmith.verification.render.tables import facts, tables, worst_rel_l2
from enginesmith.verification.report import SampleResult, VerifyReport


def render_html(report: VerifyReport) -> str:
    errors = [(each, error) for each in report.scored if (error := worst_rel_l2([each])) is not None]
    latencies = [(each, each.latency_ms.p50) for each in report.samples if each.latency_ms]
    whose = " of the graph" if report.graph_check else ""
    plots = [
        _against_size("Latency, p50 in ms", latencies),
        _against_size(f"Relative L2 error{whose}", errors, limit=report.tolerance.rel_l2, log=True),
    ]
    return render_page(
        Page(
            report.bundle,
            report.summary,
            plots,
            tables(report, shown_rows=None),
            report.outcome,
            facts(report),
            report.failures,
            report.notices,
        )
    )


def _against_size(title: str, values: Sequence[tuple[SampleResult, float]], **style: Any) -> Plot | None:
    """With one free axis, size is that axis; with several, the count of input values."""
    symbols = list(values[0][0].sizes) if values else []
    axis = symbols[0] if len(symbols) == 1 else "input values"
    marks = [
        Mark(each.sizes.get(axis, each.elements), value, each.label, f"{each.where}: {value:.3g}", each.passed)
        for each, value in values
    ]
    return plot(title, axis, {"": marks}, **style)
