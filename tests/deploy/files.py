"""Reading the deployment's files as their own tools do."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from tests.support.tools import need

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "deploy/jetson/enginesmith-worker.service"


class Checkout:
    """A copy of the deployment's files, which may get a .env of its own."""

    def __init__(self, folder):
        self.folder, self.env_file = folder, folder / ".env"
        shutil.copytree(ROOT / "deploy", folder / "deploy")
        shutil.copy(ROOT / "docker-compose.yml", folder)

    def make_secrets(self):
        return subprocess.run([self.folder / "deploy/secrets.sh"], capture_output=True, text=True)

    def add_setting(self, name, value):
        with self.env_file.open("a") as file:
            print(f"{name}={value}", file=file)

    def config(self, *flags):
        command = [need("docker-compose"), *flags, "config", "--format", "json"]
        return subprocess.run(command, cwd=self.folder, env={"HOME": self.folder}, capture_output=True, text=True)

    def services(self, *flags):
        done = self.config(*flags)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)["services"]


def settings_in(path):
    """The NAME=value lines of an environment file or a unit."""
    return dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE))


def dockerfile_of(service):
    """The arguments of the last instruction of each kind."""
    text = Path(service["build"]["context"], service["build"]["dockerfile"]).read_text()
    return dict(re.findall(r"^([A-Z]+) (.*)$", text.replace("\\\n", ""), re.MULTILINE))


def health_check_of(service):
    if "healthcheck" in service:
        return service["healthcheck"]["test"][1:]
    return json.loads(dockerfile_of(service)["HEALTHCHECK"].partition(" CMD ")[2])
