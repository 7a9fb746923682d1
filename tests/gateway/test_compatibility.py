"""What callers and stored databases rely on."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

from enginesmith_server.errors import STATUS
from tests.gateway.harness import ok, refused

DATABASE_OF_VERSION_1 = Path(__file__).parents[1] / "compatibility/v1/database.sql"
TOKEN_IN_VERSION_1 = "not-a-secret"


def test_the_manual_has_every_route_and_error_code(service, request):
    manual = (request.config.rootpath / "docs" / "rest.md").read_text()
    paths = {re.sub(r"(?<=downloads/).*", "", path) for path in ok(service.get("/openapi.json"))["paths"]}
    public_codes = set(STATUS) - {"lease_lost", "unknown_worker"}
    assert [word for word in (*paths, *public_codes) if f"{word}`" not in manual] == []


def test_a_database_of_version_1_still_serves(start, settings):
    settings.home.mkdir()
    with closing(sqlite3.connect(settings.home / "enginesmith.db")) as connection:
        connection.executescript(DATABASE_OF_VERSION_1.read_text())
    service = start(retention_days=1e6)
    refused(service.get("/v1/jobs"), 401, "unauthorized")
    service.headers["Authorization"] = f"Bearer {TOKEN_IN_VERSION_1}"
    queued, built = ok(service.get("/v1/jobs"))["jobs"]
    assert ok(service.get(f"/v1/jobs/{built['id']}/logs"))["lines"] == ["built"]
    assert ok(service.get(f"/v1/jobs/{built['id']}/report"))["manifest"]["target"] == "cpu"
    worker = service.worker("beta")
    ok(worker.succeed(worker.claim()))
    assert service.job(queued)["state"] == "succeeded"
