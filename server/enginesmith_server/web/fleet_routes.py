"""The state of the fleet and of the gateway, for people, monitors and load balancers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fastapi import Response
from pydantic_core import to_json
from sqlalchemy import Connection, select

from enginesmith_server.db.tables import service
from enginesmith_server.errors import ApiError
from enginesmith_server.jobs import views
from enginesmith_server.tokens import Role
from enginesmith_server.web.conditional import NOT_MODIFIED, tagged
from enginesmith_server.web.routing import Call, open_router, router_for
from enginesmith_shared import __version__
from enginesmith_shared.protocol.rest import Health, Overview, TargetInfo, WorkerInfo

reading = router_for(Role.READ, Role.SUBMIT, prefix="", tags=["fleet"])
public = open_router(tags=["fleet"])


@reading.get("/v1/workers", response_model=list[WorkerInfo], responses=NOT_MODIFIED)
async def list_workers(call: Call) -> Response:
    """Live workers, then those that were seen in the last week."""
    return await _show(call, views.worker_list)


@reading.get("/v1/targets", response_model=list[TargetInfo], responses=NOT_MODIFIED)
async def list_targets(call: Call) -> Response:
    """The targets that a live worker builds for, or that a job is waiting for."""
    return await _show(call, views.target_list)


@reading.get("/v1/overview", response_model=Overview, responses=NOT_MODIFIED)
async def get_overview(call: Call) -> Response:
    """The queues, and the last day's counts."""
    return await _show(call, views.overview)


@reading.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(call: Call) -> Response:
    """For Prometheus."""
    from enginesmith_server import metrics

    return Response(metrics.render(call.gateway, call.app.state.answers), media_type=metrics.MEDIA_TYPE)


@public.get("/healthz", openapi_extra={"security": []})
async def get_health() -> Health:
    """200 while the process answers."""
    return Health(version=__version__)


@public.get("/readyz", openapi_extra={"security": []})
def get_readiness(call: Call) -> Health:
    """200 while the database and the blob store answer. Jobs are safe without the broker, so it is not asked."""
    with call.gateway.database.read() as sql:
        sql.execute(select(service.c.id))
    try:
        call.gateway.blobs.store.ping()
    except ApiError as error:  # its text names the bucket and the endpoint, and this route needs no token
        raise ApiError("unavailable", "the gateway cannot use its blob store", "its log has the cause") from error
    return Health(version=__version__)


async def _show(call: Call, view: Callable[[Connection, str, float], object]) -> Response:
    def read(sql: Connection) -> str:
        return to_json(view(sql, call.gateway.scope.id, call.gateway.database.now())).decode()

    return await tagged(call, partial(call.query, read))
