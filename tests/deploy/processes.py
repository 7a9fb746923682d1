"""The services of docker-compose.yml, as processes on loopback."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.deploy.files import health_check_of
from tests.support.servers import free_port, wait_until
from tests.support.tools import PREFIX

_HOSTS = re.compile(r"0\.0\.0\.0|\b(gateway|redis|postgres|minio)(?=:[0-9])")
_PORTS = re.compile(r"\b(8000|6379|5432|9000)\b")


class Processes(ExitStack):
    """Only hosts, ports and folders are changed. A process gets its service's environment and none of the test's."""

    def __init__(self, folder, postgres):
        super().__init__()
        self.folder = folder
        self._postgres = postgres
        self._ports = {"8000": free_port(), "6379": free_port(), "9000": free_port(), "5432": postgres.port}

    def local(self, text):
        text = _PORTS.sub(lambda port: str(self._ports[port[0]]), _HOSTS.sub("127.0.0.1", text))
        return text.replace("/data", str(self.folder / "data"))

    def make_database(self, service):
        """What PostgreSQL's image does with its environment on its first start."""
        user, password, name = (service["environment"][f"POSTGRES_{key}"] for key in ("USER", "PASSWORD", "DB"))
        with psycopg.connect(self._postgres.new_database(), autocommit=True) as connection:
            connection.execute(f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
            connection.execute(f"CREATE DATABASE {name} OWNER {user}")

    def run(self, service, command):
        """As `docker compose run` does."""
        command = [self.local(word) for word in command]
        return subprocess.run(command, env=self._environment("run", service), capture_output=True, text=True)

    def up(self, name, service):
        """Start a service, and wait for its health check."""
        process = self.start(name, service)
        wait_until(
            lambda: process.poll() is not None or not self.run(service, health_check_of(service)).returncode, name
        )
        assert process.poll() is None, self.log(name)

    def start(self, name, service):
        program, *arguments = service["command"]
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [program, *map(self.local, arguments)],
                env=self._environment(name, service),
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _environment(self, name, service):
        folders = [Path(sys.executable).parent, PREFIX / "bin", *Path("/usr/lib/postgresql").glob("*/bin")]
        machine = {
            "PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]]),
            "HOME": str(self.folder / name),
            "ENGINESMITH_LOCK_DIR": str(self.folder),
            "AWS_EC2_METADATA_DISABLED": "true",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        given = {key: self.local(value) for key, value in service["environment"].items()}
        assert {urlsplit(value).hostname for value in given.values() if not value.startswith("s3:")} <= {
            None,
            "127.0.0.1",
        }
        return machine | given
