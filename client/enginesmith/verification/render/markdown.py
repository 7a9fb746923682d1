"""A report as Markdown, for a CI job's summary or a merge request."""

from __future__ import annotations

import re

from enginesmith.terminal import one_line
from enginesmith.verification.render.tables import VERDICTS, Table, facts, tables
from enginesmith.verification.report import VerifyReport

# Markup, HTML, table cells, mentions, references, maths, and the starts of bare links.
_MARKUP = re.compile(r"[\\`*_\[\]|~#!@$]|:(?=\S)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def escape(text: object) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], one_line(text)).translate(_ENTITIES)


def render_table(table: Table) -> str:
    rule = ["--:" if column in table.numbers else "---" for column in range(len(table.header))]
    lines = [list(map(escape, table.header)), rule, *(list(map(escape, row)) for row in table.rows)]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"### {escape(table.title)}\n\n{body}" + (f"\n\n{escape(table.note)}" if table.note else "")


def render_markdown(report: VerifyReport) -> str:
    points = [f"- **{name}:** {escape(value)}" for name, value in facts(report)]
    points += [f"- **Fails** {escape(failure)}" for failure in report.failures]
    points += [f"- **Note:** {escape(notice)}" for notice in report.notices]
    blocks = [
        f"## {escape(report.bundle)}",
        f"**{VERDICTS[report.outcome]}:** {escape(report.summary)}",
        "\n".join(points),
        *map(render_table, tables(report)),
    ]
    return "\n\n".join(blocks) + "\n"
