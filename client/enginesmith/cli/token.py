"""`enginesmith token`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from enginesmith import terminal

app = typer.Typer(rich_markup_mode=None)


@app.callback()
def _group() -> None:
    """Create, list and revoke access tokens.

    Run it where the gateway runs, with the same ENGINESMITH_HOME or ENGINESMITH_DATABASE_URL. A change applies at once.

    \b
    Example:
      enginesmith token create ci --role submit
    """


@app.command()
def create(
    name: Annotated[str | None, typer.Argument(help="Whose it is; by default, its role.")] = None,
    role: Annotated[str, typer.Option(help="read, submit, worker or admin.")] = "submit",
    name_option: Annotated[str | None, typer.Option("--name", help="The same as NAME.")] = None,
) -> None:
    """Create a token and print it, once. From the first token on, the gateway asks every caller for one.

    \b
    Example:
      export ENGINESMITH_TOKEN=$(enginesmith token create rack-1 --role worker)
    """
    from enginesmith.local import tokens

    token, secret, database = tokens.create(name or name_option, role)
    terminal.status(f"created the {token.role.value} token {token.id} in {database}; it is shown only this once")
    terminal.result(secret)


@app.command("list")
def list_tokens(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the tokens, without their secrets.

    \b
    Example:
      enginesmith token list --json
    """
    from enginesmith.local import tokens

    listed = tokens.listed()
    if as_json:
        terminal.result(json.dumps([token.model_dump(mode="json") for token in listed], indent=2))
    elif not listed:
        terminal.status("there are no tokens, so the gateway serves only its own machine")
    else:
        rows = [
            (
                token.id,
                token.name,
                token.role.value,
                f"{token.created_at:%Y-%m-%d %H:%M}",
                f"{token.revoked_at:%Y-%m-%d %H:%M}" if token.revoked_at else "",
            )
            for token in listed
        ]
        terminal.result(terminal.table(("id", "name", "role", "created (UTC)", "revoked"), rows))


@app.command()
def revoke(token: Annotated[str, typer.Argument(help="Its id, its name, or the token itself.")]) -> None:
    """Revoke a token. With all of them revoked, the gateway serves no one until another is created.

    \b
    Example:
      enginesmith token revoke ci
    """
    from enginesmith.local import tokens

    revoked = tokens.revoke(token)
    terminal.result(f"revoked {revoked.id} ({revoked.name})")
