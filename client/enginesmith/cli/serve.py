"""`enginesmith serve`."""

from typing import Annotated

import typer


def command(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Until a token exists, it serves all who come by loopback.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
) -> None:
    """Run the gateway: the REST API and the dashboard.

    It runs a worker of its own unless ENGINESMITH_BROKER_URL is set. ENGINESMITH_DATABASE_URL and
    ENGINESMITH_STORE_URL choose PostgreSQL and S3 in place of the files in ENGINESMITH_HOME.

    \b
    Example:
      enginesmith serve --port 8000
    """
    from enginesmith.local.serve import serve

    serve(host, port)
