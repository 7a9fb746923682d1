import subprocess
from pathlib import Path

from enginesmith import verify
from tests.support.fleet import Fleet
from tests.support.models import prepare_points
from tests.support.tools import need

RECIPES = Path(__file__).parents[2] / "examples/ci"


def test_the_github_workflow_passes_actionlint():
    linted = subprocess.run([need("actionlint"), RECIPES / "github-actions.yml"], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


def test_the_curl_recipe_gives_a_bundle_that_verifies(tmp_path):
    files, bundle = prepare_points(tmp_path / 'a "model" [1]'), tmp_path / "new folder/model.tgz"
    with Fleet(tmp_path) as fleet:
        fleet.gateway()
        token = fleet.run("token", "create", "ci", "--role", "submit", home=fleet.home).stdout.strip()

        def run(precision, token=token):
            environment = fleet.environment(server=fleet.url, token=token)
            environment["PATH"] += f":{need('curl').parent}:{need('jq').parent}"
            command = [RECIPES / "compile.sh", files.onnx, files.npz, "cpu", precision, bundle]
            return subprocess.run(command, env=environment, capture_output=True, text=True)

        refused, failed = run("fp32", token="wrong"), run("bf16")
        assert refused.returncode and "401" in refused.stderr
        assert failed.returncode and "bf16" in failed.stderr
        assert not bundle.exists()
        done = run("fp32")
        assert done.returncode == 0, done.stderr
    assert verify(files.reference, bundle).passed
