"""The shipped nginx configuration, on loopback with a certificate of its own."""

import signal
import subprocess
from pathlib import Path

from tests.support.servers import Server
from tests.support.tools import IS_ROOT, need

SHIPPED = Path(__file__).parents[2] / "deploy/nginx.conf"
_SCRATCH = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))


def make_certificate(folder, name="IP:127.0.0.1"):
    """A self-signed certificate and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = [need("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subject = ["-subj", "/CN=test", "-addext", f"subjectAltName={name}"]
    subprocess.run([*command, *subject, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key


class Nginx(Server):
    """Only the addresses and the certificate's folder are changed."""

    stop_signal = signal.SIGTERM

    def __init__(self, gateway_url):
        super().__init__()
        self.gateway_url = gateway_url
        self.url = f"https://127.0.0.1:{self.port}/engines"
        self.certificate, _ = make_certificate(self.folder)

    def start(self):
        server = SHIPPED.read_text().replace("listen 443", f"listen 127.0.0.1:{self.port}")
        server = server.replace("http://127.0.0.1:8000", self.gateway_url)
        server = server.replace("/etc/enginesmith/tls", str(self.folder))
        user = "user root;" if IS_ROOT else ""  # the default's group does not exist on Debian
        main = f"{user} daemon off; master_process off; pid pid; error_log stderr; events {{}}"
        (self.folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {_SCRATCH}\n{server} }}")
        self._launch([need("nginx"), "-p", self.folder, "-e", "stderr", "-c", self.folder / "nginx.conf"])
