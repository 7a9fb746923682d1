"""A report as one self-contained HTML page."""

from __future__ import annotations

from enginesmith.terminal import plain
from enginesmith.verification.render import plot
from enginesmith.verification.render.tables import SHOWN_ROWS, VERDICTS, facts, tables, worst_rel_l2
from enginesmith.verification.report import VerifyReport


def render_html(report: VerifyReport) -> str:
    import jinja2

    errors = [(each, error) for each in report.scored if (error := worst_rel_l2([each])) is not None]
    latencies = [(each, each.latency_ms.p50) for each in report.samples if each.latency_ms]
    whose = " of the graph" if report.graph_check else ""
    plots = [
        plot.plot("Latency, p50 in ms", latencies),
        plot.plot(f"Relative L2 error{whose}", errors, limit=report.tolerance.rel_l2, log=True),
    ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("report.html.jinja").render(
        report=report,
        verdict=VERDICTS[report.outcome],
        facts=facts(report),
        tables=tables(report, shown_rows=None),
        plots=[each for each in plots if each],
        frame=plot,
        shown_rows=SHOWN_ROWS,
    )
    return plain(page)
