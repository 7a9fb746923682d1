"""A report as JUnit XML: one test case for each sample, each metric and each gate."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal
from xml.etree import ElementTree

from enginesmith.terminal import plain
from enginesmith.verification.render.tables import facts
from enginesmith.verification.report import VerifyReport


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    status: Literal["failure", "error", "skipped"] | None = None
    message: str = ""
    """Why it has its status. Without one, it is the case's output."""


def cases(report: VerifyReport) -> list[Case]:
    group = "graph accuracy" if report.graph_check else "accuracy"
    found = [
        Case(group, each.where, None if each.passed else "failure", "\n".join(each.problems)) for each in report.scored
    ]
    if report.output_tolerances or report.unordered:
        own = [f"{name}: {value}" for name, value in facts(report) if name in ("Tolerance", "Any order")]
        found[:1] = [replace(each, message="\n".join([each.message, *own]).strip()) for each in found[:1]]
    if report.nothing_compared:
        found.append(Case(group, "empty outputs", "skipped", report.nothing_compared))
    found += [Case("metrics", m.name, "failure" if m.passed is False else None, m.detail) for m in report.metrics]
    if report.not_measured:
        found.append(Case("accuracy", "engine", "skipped", f"not measured: {report.not_measured}"))
    for gate in report.gates:
        status: Literal["failure", "skipped"] = "skipped" if gate.passed is None else "failure"
        found.append(Case("gates", gate.name, None if gate.passed else status, gate.detail))
    return found


def render_junit(report: VerifyReport) -> str:
    return render_suites([(report.bundle, cases(report))])


def render_suites(suites: Iterable[tuple[str, Sequence[Case]]]) -> str:
    root = ElementTree.Element("testsuites", name="enginesmith")
    for name, members in suites:
        statuses = [case.status for case in members]
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=plain(name),
            tests=str(len(members)),
            failures=str(statuses.count("failure")),
            errors=str(statuses.count("error")),
            skipped=str(statuses.count("skipped")),
        )
        for case in members:
            test = ElementTree.SubElement(suite, "testcase", classname=plain(f"{name}.{case.group}"))
            test.set("name", plain(case.name))
            if case.status:
                ElementTree.SubElement(test, case.status, message=plain(case.message)).text = plain(case.message)
            elif case.message:
                ElementTree.SubElement(test, "system-out").text = plain(case.message)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
