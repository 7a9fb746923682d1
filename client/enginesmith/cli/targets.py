"""`enginesmith targets`."""

from enginesmith import terminal
from enginesmith.cli._service import Json, Server, connect, print_json


def command(server: Server = None, as_json: Json = False) -> None:
    """List the targets that live workers build for, and the jobs that wait for each.

    \b
    Example:
      enginesmith targets --server http://127.0.0.1:8000
    """
    with connect(server) as client:
        targets = client.targets()
    if as_json:
        print_json(targets)
    elif targets:
        header = ["TARGET", "WORKERS", "QUEUED", "RUNNING", "DEVICE", "BUILDER"]
        rows = [
            [each.target, each.workers, each.queued, each.running, ", ".join(each.devices), ", ".join(each.builders)]
            for each in targets
        ]
        terminal.result(terminal.table(header, rows, right=(1, 2, 3)))
    else:
        terminal.status("no worker is live; start one with enginesmith worker")
