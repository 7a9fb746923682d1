"""The log of a build, which all of its jobs and attempts share."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import Connection, select

from enginesmith_server.db.database import Transaction, storable
from enginesmith_server.db.tables import builds, log_lines, service
from enginesmith_server.jobs.records import read_job
from enginesmith_shared.protocol.rest import LogPage

KEPT_LINES = 50_000
"""The newest lines are kept, since those explain a failure. The bundle has the whole log."""
LINE_LENGTH = 4000
PAGE_LINES = 2000
_THIS_CHANGE = select(service.c.log_changes + 1).scalar_subquery()


def append_log(transaction: Transaction, build_id: str, lines: Sequence[str]) -> None:
    if not lines:
        return
    sql, this_build = transaction.sql, builds.c.id == build_id
    lines = lines[-KEPT_LINES:]
    first = sql.execute(select(builds.c.log_lines).where(this_build)).scalar_one()
    total = first + len(lines)
    rows = [
        {"build_id": build_id, "number": number, "text": storable(line[:LINE_LENGTH])}
        for number, line in enumerate(lines, first)
    ]
    sql.execute(log_lines.insert(), rows)
    sql.execute(builds.update().where(this_build).values(log_lines=total, last_log_change=_THIS_CHANGE))
    if total > KEPT_LINES:
        sql.execute(log_lines.delete().where(log_lines.c.build_id == build_id, log_lines.c.number < total - KEPT_LINES))
    transaction.logs_changed = True


def last_lines(sql: Connection, build_id: str, count: int) -> list[str]:
    query = select(log_lines.c.text).where(log_lines.c.build_id == build_id).order_by(log_lines.c.number.desc())
    return list(sql.scalars(query.limit(count)))[::-1]


def read_log(sql: Connection, job_id: str, after: int) -> LogPage:
    # The state is read before the lines, so a log that is called finished has them all.
    job, build_id = read_job(sql, job_id)
    query = select(log_lines).where(log_lines.c.build_id == build_id, log_lines.c.number >= after)
    rows = sql.execute(query.order_by(log_lines.c.number).limit(PAGE_LINES + 1)).all()
    page = rows[:PAGE_LINES]
    return LogPage(
        lines=tuple(row.text for row in page),
        next=page[-1].number + 1 if page else after,
        finished=job.state.finished and len(rows) <= PAGE_LINES,
    )
