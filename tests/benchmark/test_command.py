import json
import subprocess
import sys
from pathlib import Path


def test_the_long_run_meets_its_faults(tmp_path):
    figures = tmp_path / "figures.json"
    command = [sys.executable, "-m", "tests.benchmark", "endurance", "--seconds", "0.04", "--json", figures]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    (row,) = json.loads(figures.read_text())["endurance"].values()
    assert row["faults"] == 10
