import os
import subprocess
import sys
from pathlib import Path

import pytest

import enginesmith
from tests.compatibility.surface import commands


@pytest.mark.parametrize("command", commands())
def test_every_command_shows_an_example(cli, command):
    shown = cli(*command.split(), "--help")
    assert shown.returncode == 0
    assert f"enginesmith {command}" in shown.stdout.partition("Example")[2]


def test_the_version(cli):
    assert cli("--version").stdout == f"enginesmith {enginesmith.__version__}\n"


def test_a_mistyped_command_offers_the_nearest(cli):
    shown = cli("verfy")
    assert (shown.returncode, "'verify'" in shown.stderr) == (2, True)


@pytest.mark.parametrize(
    ("typed", "offered"), [("ver", "verify"), ("verify --ju", "--junit"), ("jobs dow", "download")]
)
def test_shell_completion(typed, offered):
    shell = {
        "_ENGINESMITH_COMPLETE": "complete_bash",
        "COMP_WORDS": f"enginesmith {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    command = Path(sys.executable).with_name("enginesmith")
    assert subprocess.run([command], env=os.environ | shell, capture_output=True, text=True).stdout.split() == [offered]


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "enginesmith", "-h"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "onnx", "httpx", "torch", "fastapi"}
