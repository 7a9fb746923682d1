"""What builds need of workers, who owns jobs, limits on tokens, a row for each worker process, and a stored policy."""

import json
import time
from datetime import datetime
from itertools import pairwise
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_COLUMNS: dict[str, dict[str, Any]] = {
    "service": {"policy": sa.Text},
    "jobs": {
        "owner": sa.Text,
        "token_id": sa.Text,
        "queued_at": sa.Double,
        "deadline": sa.Double,
        "pinned_bundle": sa.Text,
        "last_change": sa.BigInteger,
    },
    "builds": {
        "pinned_device": sa.Text,
        "preferred_device": sa.Text,
        "device": sa.Text,
        "instance": sa.Text,
        "last_log_change": sa.BigInteger,
    },
    "blobs": {"removing_until": sa.Double},
    "tokens": {"expires_at": sa.Double, "used_at": sa.Double, "max_queued": sa.Integer, "max_priority": sa.Integer},
}
_BATCH = 1000


def upgrade() -> None:
    for table, columns in _COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    for name in ("needs", "failed_on"):
        op.add_column("builds", sa.Column(name, sa.Text, nullable=False, server_default=""))
    op.execute("UPDATE builds SET instance = worker")
    # Jobs that are queued now have the whole of their time ahead of them.
    op.execute(sa.text("UPDATE jobs SET queued_at = :now WHERE state = 'queued'").bindparams(now=time.time()))
    _add_times()
    _key_workers_by_process()
    _list_own_bundles()
    # What a gateway was told to keep was not stored, so it stays unknown unless only the embedded service has run here.
    op.execute(
        "UPDATE service SET policy = '{}' WHERE NOT EXISTS (SELECT 1 FROM tokens) "
        "AND NOT EXISTS (SELECT 1 FROM workers WHERE circle = 'fleet') "
        "AND NOT EXISTS (SELECT 1 FROM builds WHERE circle = 'fleet' OR circle IS NULL)"
    )
    op.create_index("jobs_by_owner", "jobs", ["owner", "number"])
    op.create_index("jobs_by_wait", "jobs", ["queued_at"])
    op.create_index("jobs_by_deadline", "jobs", ["deadline"])
    op.create_index("jobs_by_pinned_bundle", "jobs", ["pinned_bundle"])
    op.create_index("jobs_by_change", "jobs", ["last_change"])
    op.create_index("builds_by_log_change", "builds", ["last_log_change"])


def _add_times() -> None:
    """Work out from each job's events how long it waited and was built."""
    sql, after = op.get_bind(), -1
    batch = sa.text(f"SELECT number, document FROM jobs WHERE number > :after ORDER BY number LIMIT {_BATCH}")
    while rows := sql.execute(batch, {"after": after}).all():
        timed = [{"number": row.number, "document": _with_times(row.document)} for row in rows]
        sql.execute(sa.text("UPDATE jobs SET document = :document WHERE number = :number"), timed)
        after = rows[-1].number


def _with_times(document: str) -> str:
    job = json.loads(document)
    events = job["events"]
    spans = [(event["kind"], _seconds(then["at"]) - _seconds(event["at"])) for event, then in pairwise(events)]
    job["state_since"] = events[-1]["at"]
    job["waited_seconds"] = round(sum(seconds for kind, seconds in spans if kind != "started"), 3)
    if job["finished_at"] and spans and spans[-1][0] == "started":
        job["build_seconds"] = round(spans[-1][1], 3)
    return json.dumps(job, separators=(",", ":"), ensure_ascii=False)


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment.replace("Z", "+00:00")).timestamp()


def _key_workers_by_process() -> None:
    rows = op.get_bind().execute(sa.text("SELECT * FROM workers")).mappings().all()
    op.drop_table("workers")
    workers = op.create_table(
        "workers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("instance", sa.Text, primary_key=True),
        sa.Column("circle", sa.Text, nullable=False),
        sa.Column("seen_at", sa.Double, nullable=False),
        sa.Column("live_until", sa.Double, nullable=False),
        sa.Column("announcement", sa.Text, nullable=False),
        sa.Column("stopped", sa.Boolean, nullable=False),
        sa.Column("drained_by", sa.Text),
        sa.Column("served", sa.Text),
    )
    op.bulk_insert(workers, [{**row, "instance": row["name"], "stopped": not row["live_until"]} for row in rows])


def _list_own_bundles() -> None:
    op.create_table(
        "own_bundles", sa.Column("sha256", sa.Text, primary_key=True), sa.Column("made_at", sa.Double, nullable=False)
    )
    op.execute(
        "INSERT INTO own_bundles (sha256, made_at) "
        "SELECT artifact, MAX(created_at) FROM builds WHERE artifact IS NOT NULL GROUP BY artifact"
    )
