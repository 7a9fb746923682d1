import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from enginesmith_server import changes
from enginesmith_server.jobs import views
from enginesmith_server.web import artifact_routes
from tests.gateway.harness import ok, on_both_databases, on_both_stores, refused
from tests.support.servers import Postgres, wait_until


@pytest.fixture
def hold():
    """Begin a long poll, and return its future once the gateway holds it."""

    def hold(service, path, **query):
        headers = {"If-None-Match": service.get(path, params=query).headers.get("etag", "")}
        poll = pool.submit(service.get, path, params={"wait": 3600, **query}, headers=headers)
        wait_until(lambda: service.gateway.changes._waiting, "the poll to be held")
        return poll

    with ThreadPoolExecutor(1) as pool:
        yield hold


def names(service, **query):
    return [job["name"] for job in ok(service.get("/v1/jobs", params=query))["jobs"]]


@on_both_databases
def test_pages_hold_still_while_jobs_arrive(service, worker):
    for name in "abcd":
        service.submit(name=name)
    first = ok(service.get("/v1/jobs?limit=2"))
    service.submit(name="e")
    last = ok(service.get("/v1/jobs", params={"limit": 2, "cursor": first["next_cursor"]}))
    assert [job["name"] for job in first["jobs"] + last["jobs"]] == list("dcba")
    assert last["next_cursor"] is None and first["previous_cursor"] is None
    newer = ok(service.get("/v1/jobs", params={"limit": 2, "cursor": last["previous_cursor"]}))
    assert (newer["jobs"], newer["previous_cursor"]) == (first["jobs"], "")
    refused(service.get("/v1/jobs?cursor=abc"), 422, "invalid_request")


@on_both_databases
def test_filters_and_search_take_text_as_text(service, worker):
    odd = ["100%", "a_b", "axb", "back\\slash", "o'neil; --", "nul\0here", "Größe Éclair", "<b>/"]
    jobs = [service.submit(name=name) for name in odd]
    service.cancel(service.submit(name="jetson", target="sm_87", wait_for_worker=True))
    words = {"%": 0, "_": 1, "k\\": 3, "'": 4, "\0": 5, "éclair GRÖSSE": 6, "/": 7, jobs[2]["id"][:10]: 2}
    for text, index in words.items():
        assert names(service, q=text) == [odd[index]]
    assert names(service, target="Orin") == names(service, state="cancelled") == ["jetson"]
    assert names(service, state=["queued", "cancelled"], limit=2) == ["jetson", "<b>/"]
    assert names(service, state="queued", target="sm_87") == []
    for job_id in ("nothing", "%00", "%25"):
        for part in ("", "/logs", "/artifact"):
            refused(service.get(f"/v1/jobs/{job_id}{part}"), 404, "not_found")


def test_an_etag_changes_exactly_when_the_answer_does(service, worker):
    job = service.submit()
    paths = [f"/v1/jobs/{job['id']}", "/v1/jobs"]
    tags = {path: service.get(path).headers["etag"] for path in paths}

    def statuses():
        return [service.get(path, headers={"If-None-Match": f'"x", W/{tags[path]}'}).status_code for path in paths]

    assert statuses() == [304, 304]
    assert service.get(paths[0], params={"wait": 0.05}, headers={"If-None-Match": tags[paths[0]]}).status_code == 304
    service.submit()
    assert statuses() == [304, 200]
    worker.claim()
    assert statuses() == [200, 200]


@on_both_databases
def test_long_polls_see_what_another_gateway_does(start, hold):
    watching, working = start(), start()
    worker = working.worker()
    poll = hold(watching, "/v1/jobs")
    job = working.submit()
    assert ok(poll.result(30))["jobs"] == [job]
    poll = hold(watching, f"/v1/jobs/{job['id']}")
    lease = worker.claim()
    assert ok(poll.result(30))["state"] == "running"
    poll = hold(watching, f"/v1/jobs/{job['id']}/logs")
    ok(worker.beat(lease, log=["parsing"]))
    assert ok(poll.result(30))["lines"] == ["parsing"]
    poll = hold(watching, f"/v1/jobs/{job['id']}/logs", after=1)
    ok(worker.succeed(lease))
    assert ok(poll.result(30)) == {"lines": [], "next": 1, "finished": True}


def test_a_change_wakes_only_the_polls_that_it_concerns(service, worker, monkeypatch):
    idle = service.submit(target="h100", wait_for_worker=True)
    paths = [
        f"/v1/jobs/{idle['id']}?",
        f"/v1/jobs/{idle['id']}/logs?",
        "/v1/jobs?state=failed&",
        "/v1/jobs?target=h100&",
    ]
    reads, poll = [], service.gateway.changes.poll

    def counted(read, *arguments, **options):
        return poll(lambda: reads.append(read) or read(), *arguments, **options)

    with ExitStack() as connections:
        tags = [service.get(path).headers.get("etag", "") for path in paths]
        monkeypatch.setattr(service.gateway.changes, "poll", counted)
        for path, tag in zip(paths, tags, strict=True):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", service.port)))
            connection.sendall(
                f"GET {path}wait=60 HTTP/1.1\r\nHost: localhost\r\nIf-None-Match: {tag}\r\n\r\n".encode()
            )
        wait_until(lambda: len(reads) >= 2 * len(paths), "the polls to be held")
        for _ in range(8):
            service.submit(cache=False)
            ok(worker.succeed(worker.claim(), log=["a line"]))
        assert len(reads) <= 3 * len(paths)  # each reads as it comes, once it is held, and at the watcher's first look
    wait_until(lambda: not service.gateway.changes._waiting, "the abandoned polls to end", seconds=20)


def test_a_poll_of_a_filtered_list_hears_of_a_job_that_leaves_it(service, worker, hold):
    service.submit()
    poll = hold(service, "/v1/jobs", state="queued")
    worker.claim()
    assert ok(poll.result(30))["jobs"] == []


def test_a_change_on_the_same_gateway_and_a_stop_end_a_poll_without_waiting(service, worker, hold, monkeypatch):
    monkeypatch.setattr(changes, "LOOK_SECONDS", 3600)
    job = service.submit()
    poll = hold(service, f"/v1/jobs/{job['id']}")
    worker.claim()
    assert ok(poll.result(30))["state"] == "running"
    poll = hold(service, f"/v1/jobs/{job['id']}")
    service.server.should_exit = True
    assert poll.result(30).status_code == 304


@on_both_stores
def test_a_bundle_downloads_under_its_jobs_name(service, worker):
    job = service.submit(name='détecteur "v2"\r\n')
    ok(worker.succeed(worker.claim(), b"bundle"))
    response = service.get(f"/v1/jobs/{job['id']}/artifact", follow_redirects=True)
    assert response.content == b"bundle"
    assert 'filename="d_tecteur_v2-cpu-fp32.tgz"' in response.headers["content-disposition"]
    assert ok(service.get(f"/v1/jobs/{job['id']}/report"))["manifest"]["engine"] == "model.onnx"


def test_a_link_downloads_one_bundle_for_a_while_on_any_gateway(start, monkeypatch):
    service, other = start(embedded=True, own_token="secret"), start(embedded=True)
    worker = service.worker()
    job, secret_job = service.built(worker), service.built(worker, cache=False)
    link = ok(service.get(f"/v1/jobs/{job['id']}/artifact-link"))["url"]
    assert len(other.get(link).content) == job["artifact"]["size"]
    for forged in (link.replace(job["id"], secret_job["id"]), link.replace("expires=", "expires=1"), link + "é"):
        refused(other.get(forged), 403, "forbidden")
    monkeypatch.setattr(artifact_routes, "LINK_SECONDS", -1)
    refused(other.get(ok(service.get(f"/v1/jobs/{job['id']}/artifact-link"))["url"]), 403, "forbidden")


@on_both_databases
def test_the_overview_and_the_metrics_count_what_happened(service, worker):
    service.built(worker)
    service.submit()
    service.cancel(service.submit(cache=False))
    service.submit(cache=False)
    ok(worker.fail(worker.claim()))
    running = service.submit(cache=False)
    worker.claim()
    service.submit(target="h100", wait_for_worker=True)

    overview = ok(service.get("/v1/overview"))
    counts = [overview[name] for name in ("submitted", "succeeded", "failed", "cancelled", "cache_hits")]
    assert counts == [6, 2, 1, 1, 1]
    for targets in (overview["targets"], ok(service.get("/v1/targets"))):
        load = [(each["target"], each["workers"], each["queued"], each["running"]) for each in targets]
        assert load == [("cpu", 1, 0, 1), ("sm_90", 0, 1, 0)]
    assert [(each["name"], each["job"]) for each in ok(service.get("/v1/workers"))] == [("alpha", running["id"])]

    metrics = service.metrics()
    assert metrics["enginesmith_worker_failures_total", "build_failed", "alpha"] == 1
    assert metrics["enginesmith_disk_free_bytes", "blobs"] > 0
    assert metrics["enginesmith_jobs_finished_total", "succeeded"] == 2
    assert metrics["enginesmith_jobs_queued", "sm_90"] == metrics[("enginesmith_cache_hits_total",)] == 1
    assert metrics["enginesmith_http_responses_total", "201"] == 6

    with service.gateway.database.read() as sql:
        assert views.overview(sql, "fleet", service.gateway.database.now() + 25 * 3600).submitted == 0


def test_a_database_outage_is_a_503_that_passes(start):
    with Postgres() as postgres:
        service = start(database_url=postgres.new_database())
        job = service.submit(wait_for_worker=True)
        postgres.stop()
        ok(service.get("/healthz"))
        for path in ("/readyz", f"/v1/jobs/{job['id']}"):
            refused(service.get(path), 503, "unavailable")
        postgres.start()
        assert service.job(job) == job


def test_every_error_is_a_problem(service, monkeypatch):
    refused(service.get("/v1/nothing"), 404, "not_found")
    refused(service.get("/docs"), 404, "not_found")
    refused(service.delete("/v1/jobs"), 405, "method_not_allowed")
    monkeypatch.setattr(views, "overview", lambda *arguments: 1 / 0)
    assert "division" not in refused(service.get("/v1/overview"), 500, "internal_error")["detail"]


def test_a_page_that_is_being_read_is_read_again_only_for_a_job_that_left_it():
    pages, changes_meanwhile = iter(["a b", "b"]), iter(["a", "z"])

    async def query():
        assert not page.may_change_with(SimpleNamespace(id=next(changes_meanwhile)))
        return next(pages)

    page = changes.WatchedPage(query, lambda job: False)
    assert asyncio.run(page.read()) == "b"
