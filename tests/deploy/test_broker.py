"""Redis over TLS and through Sentinel, for real."""

import kombu
import pytest
import redis as redis_py
from kombu.exceptions import OperationalError

from enginesmith_shared.errors import InputError
from enginesmith_shared.protocol.broker import celery_settings
from tests.support.fleet import Fleet
from tests.support.nginx import make_certificate
from tests.support.servers import Redis, Server, wait_until
from tests.support.tools import need


class TlsRedis(Server):
    def start(self):
        self.certificate, key = make_certificate(self.folder, "DNS:localhost")
        tls = ["--tls-port", str(self.port), "--tls-cert-file", self.certificate, "--tls-key-file", key]
        self._launch([need("redis-server"), "--bind", "127.0.0.1", "--port", "0", "--tls-auth-clients", "no", *tls])


class Sentinel(Server):
    def __init__(self, master):
        super().__init__()
        (self.folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\nrequirepass s3cret\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
        )

    def start(self):
        self._launch([need("redis-server"), self.folder / "sentinel.conf", "--sentinel"])


def ping(url):
    settings = celery_settings(url)
    with kombu.Connection(settings["broker_url"], transport_options=settings["broker_transport_options"]) as connection:
        return connection.default_channel.client.ping()


def test_a_certificate_and_its_name_are_checked_unless_the_url_says_not_to():
    with TlsRedis() as server:
        named, unnamed = (f"rediss://{host}:{server.port}/0" for host in ("localhost", "127.0.0.1"))
        trusting = f"?ssl_ca_certs={server.certificate}"
        for url in (named, unnamed + trusting):
            with pytest.raises(OperationalError, match="certificate verify failed"):
                ping(url)
        assert ping(named + trusting) and ping(f"{unnamed}?ssl_cert_reqs=CERT_NONE")


def test_a_worker_listens_through_sentinel_when_the_first_is_down(tmp_path):
    with Redis() as master, Sentinel(master) as sentinel, Sentinel(master) as stopped:
        stopped.stop()
        addresses = ";".join(f"sentinel://127.0.0.1:{each.port}/0" for each in (stopped, sentinel))
        url = f"{addresses}?master_name=main&sentinel_password=s3cret"
        assert ping(url)
        with Fleet(tmp_path, broker_url=url) as fleet, redis_py.Redis("127.0.0.1", master.port) as broker:
            fleet.gateway(), fleet.worker("--target", "cpu")
            wait_until(lambda: broker.info("clients")["blocked_clients"] == 1, "the worker to listen on the master")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sentinel://:s3cret@127.0.0.1:26379/0", "needs master_name"),
        ("rediss://:s3cret@127.0.0.1/0?ssl_cert_reqs=yes", "ssl_cert_reqs=yes"),
        ("redis://:s3cret/x@127.0.0.1/0", "percent-encoded"),
    ],
)
def test_a_url_that_cannot_work_is_refused_without_showing_its_password(url, message):
    with pytest.raises(InputError, match=message) as refusal:
        celery_settings(url)
    assert "s3cret" not in str(refusal.value)
