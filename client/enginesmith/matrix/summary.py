"""What a matrix ends with: one table, and the same as JSON, JUnit and Markdown."""

from __future__ import annotations

import json
from collections.abc import Sequence

from enginesmith import terminal
from enginesmith.matrix.run import Cell
from enginesmith.verification.render import junit, markdown
from enginesmith.verification.render.tables import Table, error_figure, milliseconds, worst_rel_l2

_MOST_SERIOUS_FIRST = (4, 2, 1, 3)


def exit_code(cells: Sequence[Cell]) -> int:
    codes = {cell.exit_code for cell in cells}
    return next((code for code in _MOST_SERIOUS_FIRST if code in codes), 0)


def render_text(cells: Sequence[Cell]) -> str:
    table = _table(cells)
    problems = [f"{terminal.one_line(cell.title)}: {_problem(cell)}\n" for cell in cells if _problem(cell)]
    return "\n".join([*problems, terminal.table(table.header, table.rows, right=table.numbers)])


def render_markdown(cells: Sequence[Cell]) -> str:
    problems = [
        f"- {markdown.escape(cell.title)}: {markdown.escape(_problem(cell))}" for cell in cells if _problem(cell)
    ]
    return "\n".join([markdown.render_table(_table(cells)), "", *problems, ""])


def render_junit(cells: Sequence[Cell]) -> str:
    def cases(cell: Cell) -> list[junit.Case]:
        if cell.report:
            return junit.cases(cell.report)
        return [junit.Case("steps", str(cell.failed_step), "error", str(cell.error))]

    return junit.render_suites((cell.title, cases(cell)) for cell in cells)


def render_json(cells: Sequence[Cell]) -> str:
    builds = [
        {
            "model": cell.model.name,
            "target": cell.target,
            "precision": cell.precision,
            "exit_code": cell.exit_code,
            "bundle": str(cell.bundle) if cell.report else None,
            "job": cell.job.model_dump(mode="json") if cell.job else None,
            "verify": cell.report.model_dump(mode="json") if cell.report else None,
            "error": cell.error
            and {
                "step": cell.failed_step,
                "code": cell.error.code,
                "message": cell.error.message,
                "hint": cell.error.hint,
            },
        }
        for cell in cells
    ]
    return json.dumps({"passed": exit_code(cells) == 0, "builds": builds}, indent=2)


def _problem(cell: Cell) -> str | None:
    if cell.report:
        return None if cell.report.passed else cell.report.summary
    return str(cell.error)


def _table(cells: Sequence[Cell]) -> Table:
    def row(cell: Cell) -> list[str]:
        samples = cell.report.samples if cell.report else ()
        latency = samples[0].latency_ms if samples else None
        built = cell.job and cell.job.artifact
        return [
            cell.model.name,
            cell.target,
            cell.precision,
            "-" if not built else "cached" if cell.job and cell.job.cached else "built",
            error_figure(worst_rel_l2(samples)),
            milliseconds(latency.p50 if latency else None),
            cell.report.outcome.replace("_", " ") if cell.report else f"{cell.failed_step} failed",
        ]

    header = ["Model", "Target", "Precision", "Engine", "Worst relative L2", "Example p50 ms", "Result"]
    return Table("Engines", header, [row(cell) for cell in cells], (4, 5))
