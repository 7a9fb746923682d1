import os
from dataclasses import replace

from sqlalchemy import func, select

from enginesmith_server.db.tables import blobs, builds, jobs, log_lines
from enginesmith_server.retention import apply_retention
from tests.gateway.harness import ok, on_both_databases, on_both_stores, refused, sha256
from tests.support.servers import wait_until

DAY = 86400


def age(service, seconds):
    for column in (jobs.c.finished_at, blobs.c.used_at):
        service.execute(column.table.update().values({column: column - seconds}))


def clean(service, **limits):
    gateway = service.gateway
    apply_retention(gateway.database, gateway.blobs.store, replace(gateway.settings, **limits))


def stored(service, name):
    return service.gateway.blobs.store.stat(name) is not None


@on_both_databases
@on_both_stores
def test_old_jobs_and_files_go_but_what_a_live_job_needs_stays(service, worker):
    old = service.submit()
    ok(worker.succeed(worker.claim(), b"old bundle", log=["a line"]))
    request = service.request_for(precision="fp16")
    waiting = ok(service.post("/v1/jobs", json=request))
    age(service, 31 * DAY)
    clean(service, retention_bytes=0)
    refused(service.get(f"/v1/jobs/{old['id']}"), 404, "not_found")
    assert not stored(service, sha256(b"old bundle"))
    assert stored(service, request["onnx"]) and stored(service, request["npz"])
    with service.gateway.database.read() as sql:
        assert [sql.scalar(select(func.count()).select_from(table)) for table in (builds, log_lines)] == [1, 0]
    service.cancel(waiting)
    clean(service)
    assert not stored(service, request["onnx"])
    assert service.job(waiting)["state"] == "cancelled"


def test_a_cache_hit_keeps_an_old_build_alive(service, worker):
    service.built(worker)
    age(service, 20 * DAY)
    hit = service.submit()
    age(service, 20 * DAY)
    clean(service)
    assert [job["id"] for job in ok(service.get("/v1/jobs"))["jobs"]] == [hit["id"]]
    assert service.get(f"/v1/jobs/{hit['id']}/artifact").status_code == 200
    assert service.submit()["cached"]


@on_both_databases
def test_over_the_size_limit_the_least_recently_used_go_first(service):
    names = []
    for letter in b"abc":
        names.append(service.upload(bytes([letter]) * 100))
        age(service, DAY)
    service.has(names[0])
    age(service, DAY)
    just_uploaded = service.upload(b"d" * 100)
    clean(service, retention_bytes=300)
    assert [stored(service, name) for name in names] == [True, False, True]
    clean(service, retention_bytes=0)
    assert [stored(service, name) for name in (*names, just_uploaded)] == [False, False, False, True]


def test_a_blob_on_its_way_out_is_not_offered_and_its_removal_resumes(service):
    name = service.upload(b"doomed")
    service.execute(blobs.update().values(used_at=None))
    assert not service.has(name)
    clean(service)
    assert not stored(service, name)
    assert service.has(service.upload(b"doomed"))


def test_the_gateway_cleans_up_by_itself(start, settings):
    service = start(retention_bytes=0, retention_grace_seconds=0.1)
    abandoned, active = (settings.home / "blobs" / "incoming" / name for name in ("abandoned", "active"))
    abandoned.touch()
    active.touch()
    os.utime(abandoned, (0, 0))
    name = service.upload(b"unwanted")
    wait_until(lambda: not stored(service, name) and not abandoned.exists(), "retention")
    assert active.exists()
