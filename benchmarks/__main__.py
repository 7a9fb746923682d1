"""Run every `bench_<name>.py`, or the ones named. Each defines `rows(folder)`, which yields `Row`s."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Row

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def line(row: Row) -> str:
    bounds = {"at least": row.at_least, "at most": row.at_most}
    target = ", ".join(f"{words} {bound:g}{row.unit}" for words, bound in bounds.items() if bound is not None)
    measured = f"{row.value:.2f}{row.unit}" + ("" if row.holds else " (missed)")
    return f"| {row.work} | {row.against} | {target} | {measured} | {row.detail} |"


def main(names: list[str]) -> int:
    known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(names) - set(known):
        sys.exit(f"unknown benchmark {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    print("| Work | Against | Target | Measured | Figures |\n|---|---|---|---|---|")
    missed, table = 0, sys.stdout  # while a model file is open, what is printed goes to stderr
    for name in names or known:
        with tempfile.TemporaryDirectory(prefix="enginesmith-bench-") as folder:
            os.environ["ENGINESMITH_HOME"] = f"{folder}/home"
            for row in importlib.import_module(f"benchmarks.bench_{name}").rows(Path(folder)):
                print(line(row), file=table, flush=True)
                missed += not row.holds
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
