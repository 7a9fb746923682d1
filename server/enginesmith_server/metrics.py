"""Metrics for Prometheus. All but the last two come from the database, so every gateway reports the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from enginesmith_server.db.tables import blobs
from enginesmith_server.gateway import Gateway
from enginesmith_server.jobs import views
from enginesmith_shared.protocol.rest import JobState

MEDIA_TYPE = "text/plain; version=0.0.4"
_BY_TARGET = {
    "jobs_queued": ("queued", "Jobs that are waiting for a worker."),
    "jobs_running": ("running", "Jobs that are being built."),
    "longest_wait_seconds": ("longest_wait_seconds", "The age of the oldest queued job."),
    "workers": ("workers", "Live workers that take new builds."),
}
_COUNTERS = {
    "jobs_submitted": ("submitted", "Jobs accepted."),
    "cache_hits": ("cache_hits", "Jobs that took the result of another job's build."),
    "builds_requeued": ("requeued", "Attempts that ended with their build back in the queue."),
}


def render(gateway: Gateway, answers: Mapping[int, int]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Metrics(gateway, dict(answers)))
    return generate_latest(registry)


@dataclass(eq=False)
class _Metrics(Collector):
    gateway: Gateway
    answers: dict[int, int]

    def collect(self) -> Iterator[Metric]:
        with self.gateway.database.read() as sql:
            targets = views.target_list(sql, self.gateway.scope.id, self.gateway.database.now())
            totals = views.totals(sql)
            stored = int(sql.scalar(select(func.sum(blobs.c.size))) or 0)
        for name, (field, meaning) in _BY_TARGET.items():
            gauge = GaugeMetricFamily(f"enginesmith_{name}", meaning, labels=["target"])
            for target in targets:
                gauge.add_metric([target.target], getattr(target, field) or 0)
            yield gauge
        for name, (tally, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(f"enginesmith_{name}", meaning, totals[tally])
        ends = {state.value: totals[state.value] for state in JobState if state.finished}
        yield _labelled("jobs_finished", "Jobs that have ended.", "state", ends)
        yield SummaryMetricFamily(
            "enginesmith_build_seconds", "Builds that succeeded.", int(totals["builds"]), totals["build_seconds"]
        )
        yield GaugeMetricFamily("enginesmith_stored_bytes", "The size of all blobs.", stored)
        yield GaugeMetricFamily(
            "enginesmith_broker_up", "0 if this gateway's last message failed.", self.gateway.notifier.working
        )
        statuses = {str(status): float(count) for status, count in sorted(self.answers.items())}
        yield _labelled("http_responses", "Answers of this gateway since it started.", "status", statuses)


def _labelled(name: str, meaning: str, label: str, counts: Mapping[str, float]) -> Metric:
    counter = CounterMetricFamily(f"enginesmith_{name}", meaning, labels=[label])
    for value, count in counts.items():
        counter.add_metric([value], count)
    return counter
