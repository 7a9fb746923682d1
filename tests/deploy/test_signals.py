"""The command, stopped by a signal at a chosen moment."""

import signal
import subprocess
import sys

import pytest

from tests.support.fleet import restore_ctrl_c

AS_MAIN = "import runpy; runpy.run_module('enginesmith', run_name='__main__')"
WHILE_IMPORTING = """
import signal, sys
class Finder:
    def find_spec(self, name, *others):
        if name == "typer":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                {reaction}
sys.meta_path.insert(0, Finder())
"""
WHILE_WRITING = """
import shutil, signal
from enginesmith.cli import cmake_dir
from enginesmith_shared.system.files import whole_file
def command():
    with whole_file("new/model.tgz") as staged:
        staged.write_text("half")
        signal.raise_signal({number})
remove = shutil.rmtree
shutil.rmtree = lambda *given, **more: (signal.raise_signal({number}), remove(*given, **more))
cmake_dir.command = command
"""


def run(setup, folder):
    command = [sys.executable, "-c", setup + AS_MAIN, "cmake-dir"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=restore_ctrl_c)


@pytest.mark.parametrize("reaction", ["raise", "raise ImportError('initialization failed')"])
def test_a_ctrl_c_during_the_first_imports_shows_no_traceback(tmp_path, reaction):
    done = run(WHILE_IMPORTING.format(reaction=reaction), tmp_path)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_staging_folder_even_if_it_comes_twice(tmp_path, number):
    done = run(WHILE_WRITING.format(number=int(number)), tmp_path)
    assert (list(tmp_path.iterdir()), done.returncode) == ([], 128 + number)
    assert "Traceback" not in done.stderr
