"""Real Redis, PostgreSQL and MinIO on loopback, each as a context manager."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.tools import IS_ROOT, need


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=90):
    """The first true value of `condition()`. The limit is generous because it only ends a failing test."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)
    return value


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """`process` is the running program; `stop` then `start` brings it back on the same port."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="enginesmith-test-"))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def ready(self):
        return accepts_connections(self.port)

    def _launch(self, command, **options):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output, **options)
        wait_until(lambda: self.process.poll() is not None or self.ready(), command[0])
        assert self.process.poll() is None, log.read_text()


class Redis(Server):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        self._launch([need("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""])


class Postgres(Server):
    stop_signal = signal.SIGQUIT

    def start(self):
        initdb, data = need("initdb"), self.folder / "data"
        user = {"user": "nobody"} if IS_ROOT else {}
        if not data.exists():
            if IS_ROOT:
                shutil.chown(self.folder, "nobody")
            command = [initdb, "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
            subprocess.run(command, check=True, capture_output=True, cwd=self.folder, **user)
        postgres = initdb.resolve().with_name("postgres")
        self._launch([postgres, "-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"], **user)

    def ready(self):
        import psycopg

        try:
            self._connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"test_{secrets.token_hex(6)}"
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def _connect(self):
        import psycopg

        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", autocommit=True)


class Minio(Server):
    def __init__(self):
        super().__init__()
        self.environment = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        """What boto3 needs in its environment to reach this server and nothing else."""

    def start(self):
        settings = {
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self.folder),
        }
        command = [need("minio"), "server", "--address", f"127.0.0.1:{self.port}", self.folder / "data"]
        self._launch(command, env=os.environ | settings)

    def client(self):
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            region_name=self.environment["AWS_DEFAULT_REGION"],
        )

    def new_bucket(self):
        """The URL of a new, empty bucket."""
        name = f"test-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"
