"""The flags that say how a job of any kind is queued."""

from typing import Annotated

import typer

Cache = Annotated[bool, typer.Option(help="Take the result of an identical earlier job.")]
Wait = Annotated[bool, typer.Option(help="Wait and download; without it, print the job's id and return.")]
Priority = Annotated[int, typer.Option(min=0, max=9, help="9 goes first.")]
WaitForWorker = Annotated[
    bool, typer.Option("--wait-for-worker", help="Queue the job even if no live worker can take it.")
]
IgnoreMemory = Annotated[
    bool, typer.Option("--ignore-memory", help="Queue the job even if its memory estimate fits no worker.")
]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Fail the job if it has not ended this long after submission.")
]
