import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from enginesmith import InputError
from enginesmith.matrix.config import read_config
from enginesmith_shared.formats.onnx_files import save_onnx
from tests.support.models import parse_model

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIG = """\
targets = ["CPU", "sm86"]
precisions = "FP16"
max-regression = "5%"

[[models]]
name = "détecteur"
file = 'my models\\net.py'
precisions = ["fp32"]

[[models]]
file = "my models/net.py"
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models/net.py").touch()
    return tmp_path / "enginesmith.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_file_as_people_save_it(config, encoding, newline):
    config.write_text(CONFIG, encoding=encoding, newline=newline)
    matrix = read_config(config)
    assert matrix.output == config.with_name("build")

    def builds(model):
        return [(each.target, each.precision) for each in model.builds]

    assert [(model.name, model.file, builds(model), model.options.max_regression) for model in matrix.models] == [
        ("détecteur", config.parent / "my models/net.py", [("cpu", "fp32"), ("sm_86", "fp32")], 5),
        ("net", config.parent / "my models/net.py", [("cpu", "fp16"), ("sm_86", "fp16")], 5),
    ]


def test_a_metric_lies_beside_the_file(config):
    config.write_text(CONFIG + "metric = 'my models\\net.py:iou'\ntolerance = 'iou:min=0.9'", encoding="utf-8")
    options = read_config(config).models[1].options
    assert (options.metric, options.tolerance) == ([f"{config.parent}/my models/net.py:iou"], ["iou:min=0.9"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "tolerance = 'y=1'", "model 2: --tolerance 'y=1' is malformed"),
        (CONFIG + "input_values = 't=9..0'", "model 2: --input-values"),
        (CONFIG.replace("targets", "tragets"), "unknown key 'tragets'\nhint: did you mean 'targets'"),
        (CONFIG + "dynamic_dim = []", "model 2: unknown key 'dynamic_dim'\nhint: did you mean 'dynamic_dims'"),
        (CONFIG.replace("[[models]]", "[[model]]"), "did you mean 'models'"),
        (CONFIG + "output = 'x'", "belongs at the top"),
        (CONFIG + "priority = 'high'", "model 2: priority = 'high'"),
        (CONFIG + "targets = ['tpu']", "model 2: unknown target 'tpu'"),
        (CONFIG + "dynamic_dims = '0:0=9..1'", "not ordered"),
        (CONFIG + "name = 'Détecteur'", "two models would write to"),
        (CONFIG + "[[models]]\nname = 'x'", "model 3: the key 'file' is missing"),
        (CONFIG.replace("net.py", "gone.py"), "gone.py does not exist"),
        (CONFIG + "name = “x”", "not valid TOML.*line 12"),
        ("", "lists no models"),
    ],
)
def test_a_mistake_is_named_before_any_work(config, text, message):
    config.write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(config)


def test_the_example_file_is_valid():
    assert [model.name for model in read_config(EXAMPLES / "enginesmith.toml").models] == ["point_model", "image_model"]


def test_a_matrix_runs_to_one_table_past_its_failures(cli, tmp_path, monkeypatch):
    weight = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    save_onnx(parse_model("g (float[B, 16] x) => (float[B, 16] y) { y = MatMul(x, w) }", w=weight), tmp_path / "m.onnx")
    np.savez(tmp_path / "m.npz", x=weight[:3])
    model = '[[models]]\nfile = "m.onnx"\nnpz = "m.npz"\n'
    good = f'targets = ["cpu"]\n{model}name = "<b>good</b>"\ndynamic_dims = "0:0=1..8"\nprecisions = ["fp32", "fp16"]\n'
    config = tmp_path / "enginesmith.toml"
    config.write_text(
        f'{good}{model}name = "slow"\ndynamic_dims = "0:0=1..8"\nmax_latency_ms = 0\n'
        f'{model}name = "narrow"\ndynamic_dims = "0:0=5..8"\n'
    )
    shown = cli("build", config, "--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "summary.md")
    assert shown.returncode == 2
    results = [line.rsplit("  ", 1)[1] for line in shown.stdout.splitlines()[-4:]]
    assert results == ["passed", "passed", "failed", "prepare failed"]
    assert "outside the range 5..8" in shown.stdout
    suites = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get("failures") + suite.get("errors") for suite in suites] == ["00", "00", "10", "01"]
    assert "| &lt;b&gt;good&lt;/b&gt; | cpu | fp16 |" in (tmp_path / "summary.md").read_text()

    monkeypatch.chdir(tmp_path)
    config.write_text(good)
    gitlab_command = yaml.safe_load((EXAMPLES / "ci/gitlab-ci.yml").read_text())["engines"]["script"][-1]
    again = cli(*shlex.split(gitlab_command)[1:], "--json")
    assert again.returncode == 0
    builds = json.loads(again.stdout)["builds"]
    assert [(each["job"]["cached"], each["verify"]["passed"]) for each in builds] == [(True, True)] * 2
    assert all(Path(each["bundle"]).with_suffix(".html").exists() for each in builds)


def test_a_refused_export_keeps_its_code_and_no_local_file_shadows_a_library(cli, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "statistics.py").write_text("raise SystemExit('the wrong statistics')")
    (tmp_path / "noisy.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return torch.rand_like(x)\n"
        "def get_fwd_args(): return (torch.ones(3),)\n"
    )
    (tmp_path / "enginesmith.toml").write_text('targets = "cpu"\n[[models]]\nfile = "noisy.py"')
    monkeypatch.chdir(tmp_path / "work")
    done = cli("build", tmp_path / "enginesmith.toml", "--json")
    assert (done.returncode, json.loads(done.stdout)["builds"][0]["error"]["code"]) == (2, "export_refused")
