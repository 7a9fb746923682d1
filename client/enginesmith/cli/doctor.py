"""`enginesmith doctor`."""

from typing import Annotated

import typer

from enginesmith import terminal


def command(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also build, run and check a small model on each local target.")
    ] = False,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="The gateway to try. Default: ENGINESMITH_SERVER.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Report this machine's driver, GPUs and TensorRT, and the Redis and gateway that its settings name.

    Exits 1 if something here is broken, 4 if Redis or the gateway cannot be used, and otherwise 0: what is merely
    absent is not a fault.

    \b
    Example:
      enginesmith doctor --self-test
    """
    from enginesmith.doctor.findings import DoctorReport, Finding, any_failed
    from enginesmith.doctor.survey import survey_machine, survey_services
    from enginesmith_shared.errors import ServiceError

    machine, services = survey_machine(), survey_services(server)
    tests: tuple[Finding, ...] = ()
    if self_test:
        from enginesmith.doctor.self_test import self_test as run_self_test

        tests = run_self_test(lambda target: terminal.status(f"self-test: building for {target}"))
    findings = machine + services + tests
    report = DoctorReport(passed=not any_failed(findings), machine=machine, services=services, self_test=tests)
    if as_json:
        terminal.result(report.model_dump_json(indent=2))
    else:
        rows = [[each.name, each.state, each.detail] for each in machine + services]
        rows += [[f"Self-test: {each.name}", each.state, each.detail] for each in tests]
        terminal.result(terminal.table(["CHECK", "STATE", "DETAIL"], rows))
        for each in findings:
            if each.hint:
                terminal.status(f"hint ({each.name}): {each.hint}")
    if not report.passed:
        raise typer.Exit(1 if any_failed(machine + tests) else ServiceError.exit_code)
