"""How the client reads the refusals of a proxy, and of a gateway that is up."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from enginesmith import InputError, ServiceError
from enginesmith_shared.protocol.blobs import Blob, is_stored, upload
from enginesmith_shared.protocol.connection import Connection

TICKET = (200, {}, b'{"url": null}')


def problem(status, code, detail, **headers):
    body = json.dumps({"title": "", "status": status, "code": code, "detail": detail, "hint": "its own hint"})
    return status, {"Content-Type": "application/problem+json", **headers}, body.encode()


@pytest.fixture
def answering():
    """A connection to a server that gives these answers in turn, over and over. None closes the connection."""
    script, asked = [], []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked.append(time.monotonic())
            if answer := script[(len(asked) - 1) % len(script)]:
                status, headers, body = answer
                self.send_response_only(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = do_PUT = answer

    def connect(*answers, patience=0.3):
        script.extend(answers)
        url = f"http://127.0.0.1:{server.server_port}"
        connections.append(Connection(url, None, patience=patience, first_patience=patience))
        connections[-1].asked = asked
        return connections[-1]

    connections = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield connect
        server.shutdown()
    for connection in connections:
        connection.close()


@pytest.fixture
def blob(tmp_path):
    (tmp_path / "model.onnx").write_bytes(bytes(2048))
    return Blob.of(tmp_path / "model.onnx")


def test_a_proxys_413_names_the_size_and_the_setting_at_once(answering, blob):
    connection = answering(TICKET, (413, {}, b"<html>Request Entity Too Large</html>"))
    with pytest.raises(InputError, match=r"(?s)a proxy .* refuses a request of 2.0 KiB.*client_max_body_size"):
        upload(connection, blob)
    assert len(connection.asked) == 2


def test_a_proxy_that_hangs_up_on_an_upload_is_not_taken_for_an_outage(answering, blob):
    with pytest.raises(ServiceError, match=r"(?s)upload of model.onnx .* is cut off.*client_max_body_size"):
        upload(answering(TICKET, None), blob)


def test_a_live_gateways_503_gives_its_own_cause(answering, blob):
    connection = answering(problem(503, "unavailable", "the gateway cannot use its database"))
    with pytest.raises(ServiceError, match="is up but cannot serve: the gateway cannot use its database") as raised:
        connection.request("GET", "/v1/jobs")
    assert raised.value.hint == "its own hint"
    with pytest.raises(ServiceError, match="is up but cannot serve"):
        is_stored(connection, blob)


def test_a_proxys_503_is_an_outage(answering):
    with pytest.raises(ServiceError, match="cannot reach the service"):
        answering((503, {}, b"<html>no upstream</html>")).request("GET", "/v1/jobs")


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_waited_for(answering, status):
    connection = answering(problem(status, "queue_full", "full", **{"Retry-After": "1"}), (200, {}, b""), patience=60)
    assert connection.request("GET", "/v1/jobs").is_success
    assert connection.asked[1] - connection.asked[0] >= 1


@pytest.mark.parametrize("when", ["3600", formatdate(time.time() + 86400, usegmt=True)], ids=["seconds", "date"])
def test_a_retry_after_beyond_the_patience_is_the_refusal_at_once(answering, when):
    connection = answering(problem(429, "queue_full", "the queue is full", **{"Retry-After": when}), patience=60)
    with pytest.raises(ServiceError, match="the queue is full") as raised:
        connection.request("GET", "/v1/jobs")
    assert (raised.value.code, len(connection.asked)) == ("queue_full", 1)
