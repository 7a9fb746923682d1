"""Running a page of the manual as it is printed: `sh` and `python` blocks in order. A block with a title is a file."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r'^```(sh|python)(?: title="(.+)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def follow(page, folder, python=Path(sys.executable)):
    """Returns what the commands printed."""
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    printed = ""
    for language, title, code in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if title:
            (folder / title).write_text(code)
            continue
        command = ["bash", "-ec", code] if language == "sh" else [python, "-c", code]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        printed += done.stdout
    return printed
