"""`enginesmith jobs`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from enginesmith import terminal
from enginesmith.cli._service import Json, Server, connect, print_json

app = typer.Typer(
    rich_markup_mode=None,
    help="""List, follow, download and cancel jobs.

    \b
    Example:
      enginesmith jobs list
      enginesmith jobs wait ID --output model.tgz
    """,
)

JobId = Annotated[str, typer.Argument(metavar="ID", help="As compile and jobs list print it.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.tgz", help="Where to save the bundle.")]


@app.command("list")
def list_jobs(
    state: Annotated[str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    target: Annotated[str | None, typer.Option(help="Only jobs for this target.")] = None,
    search: Annotated[str | None, typer.Option(help="Only jobs with this in their name.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many at most.")] = 50,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List jobs, newest first.

    \b
    Example:
      enginesmith jobs list --state failed --target orin
    """
    with connect(server) as client:
        jobs = client.jobs(state=state, target=target, search=search, limit=limit)
    from enginesmith.service.descriptions import job_table

    if as_json:
        print_json(jobs)
    elif jobs:
        terminal.result(job_table(jobs))
    else:
        terminal.status("no jobs")


@app.command()
def show(job_id: JobId, server: Server = None, as_json: Json = False) -> None:
    """Show a job's state, inputs and history.

    \b
    Example:
      enginesmith jobs show ID --json
    """
    with connect(server) as client:
        job = client.job(job_id)
    from enginesmith.service.descriptions import job_details

    if as_json:
        print_json(job)
    else:
        terminal.result(job_details(job))


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Print a job's log.

    \b
    Example:
      enginesmith jobs logs ID --follow
    """
    with connect(server) as client:
        lines = client.logs(job_id, follow=follow)
        if as_json:
            terminal.result(json.dumps({"lines": list(lines)}, indent=2))
        else:
            for line in lines:
                terminal.result(line)


@app.command()
def wait(
    job_id: JobId,
    output: Output = None,
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Wait for a job to end, and exit as compile would.

    \b
    Example:
      enginesmith jobs wait ID --output model.tgz
    """
    with connect(server, output=output, print_failed=as_json) as client:
        job = client.wait(job_id, output=output, timeout=timeout)
    from enginesmith.service.descriptions import bundle_line, show_notices

    show_notices(job, output)
    if as_json:
        print_json(job)
    else:
        terminal.result(bundle_line(job, output) if output else f"{job.id} {job.state.value}")


@app.command()
def download(job_id: JobId, output: Output = None, server: Server = None, as_json: Json = False) -> None:
    """Save a finished job's bundle, by default as ID.tgz. An interrupted download carries on where it stopped.

    \b
    Example:
      enginesmith jobs download ID --output model.tgz
    """
    with connect(server) as client:
        job = client.job(job_id)
        path = client.download(job.id, output or f"{job_id}.tgz")
    from enginesmith.service.descriptions import bundle_line

    if as_json:
        print_json(job)
    else:
        terminal.result(bundle_line(job, path))


@app.command()
def cancel(job_id: JobId, server: Server = None, as_json: Json = False) -> None:
    """Cancel a job. A build that other jobs share goes on for them.

    \b
    Example:
      enginesmith jobs cancel ID
    """
    with connect(server) as client:
        job = client.cancel(job_id)
    if as_json:
        print_json(job)
    else:
        terminal.result(f"{job.id} {job.state.value}")
