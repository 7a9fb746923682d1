"""JSON answers with an ETag, which can be held back until they differ from what the caller has."""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Query, Response

from enginesmith_server.changes import Interest
from enginesmith_server.web.routing import Call
from enginesmith_shared.protocol.rest import MAX_WAIT_SECONDS

Wait = Annotated[
    float,
    Query(
        ge=0,
        allow_inf_nan=False,
        description=f"Hold the answer up to this many seconds ({MAX_WAIT_SECONDS} at most) for news.",
    ),
]
NOT_MODIFIED: dict[int | str, dict[str, Any]] = {304: {"description": "It still has the ETag in If-None-Match."}}


async def tagged(
    call: Call, read: Callable[[], Awaitable[str]], wait: float = 0, interest: Interest | None = None
) -> Response:
    known = call.headers.get("if-none-match", "")

    def is_news(text: str) -> bool:
        return _etag(text) not in known  # which may be a list of tags, or one that a proxy has made weak

    text = await call.gateway.changes.poll(read, is_news, wait, interest or Interest(), call.hang_up)
    headers = {"ETag": _etag(text), "Cache-Control": "private, no-cache"}
    if headers["ETag"] in known or known == "*":
        return Response(status_code=304, headers=headers)
    return Response(text, headers=headers, media_type="application/json")


def _etag(text: str) -> str:
    return f'"{hashlib.sha256(text.encode()).hexdigest()[:24]}"'
