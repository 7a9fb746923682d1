"""The gateway as an ASGI application."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from enginesmith_server import dashboard
from enginesmith_server.gateway import Gateway
from enginesmith_server.settings import Settings
from enginesmith_server.web import (
    artifact_routes,
    blob_routes,
    comparison_routes,
    fleet_routes,
    job_routes,
    worker_routes,
)
from enginesmith_server.web.loopback import LoopbackOnlyMiddleware
from enginesmith_server.web.openapi import DescribedApp
from enginesmith_server.web.problems import answer_errors_as_problems
from enginesmith_server.web.threads import Threads
from enginesmith_shared import __version__

_ROUTERS = (
    job_routes.reading,  # first, since routes are tried in order and polls are most of the traffic
    job_routes.submitting,
    job_routes.administering,
    worker_routes.working,
    artifact_routes.reading,
    comparison_routes.reading,
    artifact_routes.public,
    blob_routes.uploading,
    blob_routes.downloading,
    fleet_routes.reading,
    fleet_routes.administering,
    fleet_routes.public,
)


def create_app(settings: Settings) -> FastAPI:
    """Make the app, opening and if need be migrating the database. Background tasks run for its lifespan."""
    gateway = Gateway(settings)
    app = DescribedApp(
        title="Enginesmith",
        summary="Compile ONNX models into engines that take a range of input sizes.",
        version=__version__,
        lifespan=_lifespan,
        generate_unique_id_function=lambda route: route.name,
        # FastAPI's own pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
    )
    app.state.gateway = gateway
    app.state.threads = Threads()
    app.state.answers = Counter()
    app.add_middleware(LoopbackOnlyMiddleware, tokens=gateway.tokens, answers=app.state.answers)
    answer_errors_as_problems(app)
    for router in _ROUTERS:
        app.include_router(router)
    dashboard.mount(app)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.gateway.start()
    try:
        yield
    finally:
        app.state.gateway.stop()
