"""The workers' protocol, which `enginesmith_shared.protocol.workers` describes."""

from __future__ import annotations

from fastapi import Response

from enginesmith_server.tokens import Role
from enginesmith_server.web.blob_routes import BlobName, stored_size
from enginesmith_server.web.downloads import Redirect, disposition, send_blob
from enginesmith_server.web.routing import Call, router_for
from enginesmith_shared.protocol.workers import PREFIX, Announcement, Claim, Finish, Heartbeat, Lease, Terms

working = router_for(Role.WORKER, prefix=PREFIX, include_in_schema=False)


@working.post("/workers/announce")
async def announce(call: Call, announcement: Announcement) -> Terms:
    return await call.threads.for_leases(call.gateway.dispatch.announce, announcement)


@working.post("/workers/leave", status_code=204)
async def leave(call: Call, announcement: Announcement) -> None:
    await call.threads.for_leases(call.gateway.dispatch.leave, announcement)


@working.post("/claims", response_model=Lease)
async def claim_build(call: Call, claim: Claim) -> Lease | Response:
    if await call.is_disconnected():  # it lay unread while the gateway hung, and nobody would hear of its lease
        return Response(status_code=204)
    return await call.threads.for_leases(call.gateway.dispatch.claim, claim) or Response(status_code=204)


@working.post("/builds/{id}/heartbeat", status_code=204)
async def renew_lease(call: Call, id: str, beat: Heartbeat) -> None:
    await call.threads.for_leases(call.gateway.dispatch.heartbeat, id, beat)


@working.post("/builds/{id}/finish", status_code=204)
def finish_build(call: Call, id: str, finish: Finish) -> None:
    call.gateway.dispatch.finish(id, finish)


@working.get("/blobs/{sha256}")
def get_blob(call: Call, sha256: BlobName, redirect: Redirect = True) -> Response:
    return send_blob(call, sha256, stored_size(call, sha256), disposition(sha256, ""), redirect=redirect)
