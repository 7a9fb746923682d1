"""Routers whose routes check the caller's role, and only then read a bounded body."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from sqlalchemy import Connection

from enginesmith_server.errors import ApiError, require_at_most
from enginesmith_server.gateway import Gateway
from enginesmith_server.tokens import Role
from enginesmith_shared.protocol.workers import PREFIX

T = TypeVar("T")
_WORKER_REQUEST_BYTES = 64 << 20


RAW_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}
"""Describes a route that reads its own body."""


class Call(Request):
    """A request, as a route gets it."""

    _parsed: Any = None
    _raw: bytes = b""

    @property
    def gateway(self) -> Gateway:
        gateway: Gateway = self.app.state.gateway
        return gateway

    @property
    def declared_size(self) -> int:
        length = self.headers.get("content-length", "")
        return int(length) if length.isdecimal() else 0

    async def query(self, read: Callable[[Connection], T]) -> T:
        """Read from the database, off the event loop."""

        def run() -> T:
            with self.gateway.database.read() as sql:
                return read(sql)

        return await to_thread.run_sync(run)

    async def read_body(self) -> bytes:
        """Read a body of bounded size."""
        limit = self.gateway.settings.max_request_bytes
        # A limit meant for callers must not make a finished build unreportable.
        if self.scope["route"].path.startswith(PREFIX):
            limit = max(limit, _WORKER_REQUEST_BYTES)
        body = bytearray()
        require_at_most(self.declared_size, limit, "the request", "MAX_REQUEST_BYTES")
        async for chunk in self.stream():
            body += chunk
            require_at_most(len(body), limit, "the request", "MAX_REQUEST_BYTES")
        return bytes(body)

    async def load_json(self) -> None:
        """Read a JSON body of bounded size.

        Stricter than FastAPI's own reading, which takes any size, NaN, and text that cannot be encoded again.
        """
        self._raw = await self.read_body()
        try:
            self._parsed = from_json(self._raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError("invalid_request", f"the body is not JSON: {error}", "send JSON, in UTF-8") from error

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._parsed


def router_for(*roles: Role, prefix: str = "/v1", **options: Any) -> APIRouter:
    """A router that is open to `roles` and to admins."""
    return APIRouter(prefix=prefix, route_class=_route_class((*roles, Role.ADMIN)), **options)


def open_router(**options: Any) -> APIRouter:
    """A router that needs no token."""
    return APIRouter(route_class=_route_class(None), **options)


def _route_class(allowed: tuple[Role, ...] | None) -> type[APIRoute]:
    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                call = Call(request.scope, request.receive)
                if allowed:
                    await _authorise(call, allowed)
                if self.body_field:
                    await call.load_json()
                return await handle(call)

            return guarded

    return GuardedRoute


async def _authorise(call: Call, allowed: tuple[Role, ...]) -> None:
    tokens = call.gateway.tokens
    if not await tokens.required_now():
        return  # the loopback middleware has let in no one but this machine
    scheme, _, secret = call.headers.get("authorization", "").partition(" ")
    given = scheme.lower() == "bearer"
    role = await tokens.role_of(secret.strip()) if given else None
    if not role:
        raise ApiError(
            "unauthorized",
            "the token is unknown or was revoked" if given else "this gateway needs a token",
            "set ENGINESMITH_TOKEN, or send Authorization: Bearer TOKEN; enginesmith token create makes one",
        )
    if role not in allowed:
        raise ApiError(
            "forbidden",
            f"a token with the role {role.value} may not do this",
            f"use one with the role {' or '.join(each.value for each in allowed)}",
        )
