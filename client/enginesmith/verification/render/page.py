"""One self-contained HTML page of facts, plots and tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from enginesmith.terminal import plain
from enginesmith.verification.render import plot
from enginesmith.verification.render.tables import SHOWN_ROWS, VERDICTS, Table
from enginesmith.verification.report import Outcome


@dataclass(frozen=True)
class Page:
    title: str
    summary: str
    plots: Sequence[plot.Plot | None]
    tables: Sequence[Table]
    outcome: Outcome | None = None
    facts: Sequence[tuple[str, str]] = ()
    failures: Sequence[str] = ()
    notices: Sequence[str] = ()


def render_page(page: Page) -> str:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    text = environment.get_template("page.html.jinja").render(
        page=page,
        verdict=page.outcome and VERDICTS[page.outcome],
        plots=[each for each in page.plots if each],
        frame=plot,
        shown_rows=SHOWN_ROWS,
    )
    return plain(text)
