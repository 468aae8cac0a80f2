"""Which processes get a guard, and what is said of those that do not."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cudnn_guard import Incident
from cudnn_guard.cli.launch import startup
from cudnn_guard.cli.launch.run_log import RunLog
from cudnn_guard.cli.launch.summary import summarise
from cudnn_guard.cli.launch.supervision import ProcessResult
from tests.cli.run.conftest import DEADLINE

LOADER = "Could not load library libcudnn_ops_infer.so.8. Error: cannot open shared object file"


def test_an_abort_inside_cudnn_is_explained(project):
    project.write("crash.py", f"import os\nos.write(2, b'step\\n' * 10**6 + b'{LOADER}')\nos.abort()")
    result = project.run("crash.py")
    assert result.returncode == -6
    assert "library_missing" in result.stderr.partition("cudnn-guard: ")[2]


def test_a_torch_that_is_too_old_is_named_and_its_error_explained(project):
    project.write("torch.py", "__version__ = '1.13.1+cu117'")
    project.write("old.py", "import torch\nraise RuntimeError('CUDA error: device-side assert triggered')")
    result = project.run("old.py")
    assert result.returncode == 1
    assert result.stderr.startswith("cudnn-guard: this process is not guarded: it has torch 1.13.1+cu117")
    assert "bad_index" in result.stderr


def test_a_guard_that_cannot_start_does_not_stop_the_program(project):
    project.write("torch.py", "__version__ = '2.9.0'")
    project.write("main.py", "import torch; print('done')")
    result = project.run("main.py")
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "the guard did not start" in result.stderr


def test_a_missing_torch_fails_as_it_would_have(project):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", project.folder / "env"], check=True, timeout=DEADLINE
    )
    project.write("main.py", "import importlib.util\nprint(importlib.util.find_spec('torch'))\nimport torch")
    plain = project.run("env/bin/python", "main.py", launcher=[])
    guarded = project.run("env/bin/python", "main.py")
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (1, "None\n", plain.stderr)


def test_a_python_that_is_out_of_reach_is_not_passed_over_in_silence(project):
    result = project.run(sys.executable, "-I", "-c", "pass")
    assert result.returncode == 0
    assert "not guarded" in result.stderr


@pytest.mark.parametrize("path", sorted(Path(startup.__file__).parent.glob("*.py")), ids=lambda path: path.name)
def test_what_every_python_loads_is_old_grammar_and_imports_nothing_new(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 6))
    imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    assert {ast.unparse(node) for node in imports} <= {"import os", "import sys"}


@pytest.fixture
def run_log(tmp_path):
    (tmp_path / "reached").touch()
    return RunLog(os.fspath(tmp_path))


def entry(layer="conv", recovered=True, caveats=()):
    remedy = "disable_cudnn" if recovered else None
    error = "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
    outcome = {"remedy": remedy, "recovered": recovered, "exact": not caveats, "caveats": caveats, "replayed": False}
    return Incident(cause="cudnn_bug", layer=layer, error=error, fix="Upgrade.", action="", rank=1, time="", **outcome)


def test_the_summary_is_short_and_puts_the_worst_first(run_log):
    for number in range(100):
        run_log.add(entry(f"block.{number % 50}"))
    run_log.add(entry("norm", caveats=("Batch norm saw slices.",)))
    run_log.add(entry("head", recovered=False))
    lines = summarise(ProcessResult(1), run_log).splitlines()
    assert lines == [
        "cudnn-guard: 102 incidents, 101 recovered, 1 not.",
        "  1 x cudnn_bug in head on rank 1: not recovered",
        "  1 x cudnn_bug in norm on rank 1: recovered by disable_cudnn, not exactly",
        "  100 x cudnn_bug in 50 layers on rank 1: recovered by disable_cudnn",
        "  Exact:   No, the result changed. Batch norm saw slices.",
        "  Fix:     Upgrade.",
    ]


@pytest.mark.parametrize("status", [0, -2, -15])
def test_a_run_that_did_not_fail_is_not_explained(run_log, status):
    assert summarise(ProcessResult(status, LOADER.encode()), run_log) == ""
