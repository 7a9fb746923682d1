"""Notices about the samples on which an engine, or the graph that it was built from, raised an error."""

from __future__ import annotations

from enginesmith_shared.formats.captures import CaptureReport
from enginesmith_shared.formats.signature import describe_shapes

_NAMED_SAMPLES = 8


def failure_notices(engine: CaptureReport | None, graph_check: CaptureReport | None) -> tuple[str, ...]:
    """One for each report that has failed runs, with their sizes and the first error."""
    reports = {"the engine": engine, "the graph check, which runs the builder's graph on a CPU,": graph_check}
    notices = []
    for subject, report in reports.items():
        if report and (failed := [run for run in report.samples if run.error]):
            sizes = [f"{run.label} ({describe_shapes(run.input_shapes)})" for run in failed[:_NAMED_SAMPLES]]
            more = f" and {len(failed) - len(sizes)} more" if len(failed) > len(sizes) else ""
            notices.append(
                f"{subject} failed on {len(failed)} of {len(report.samples)} samples: {', '.join(sizes)}{more}. "
                f"Do not rely on the whole range. The first error: {failed[0].error}"
            )
    return tuple(notices)
