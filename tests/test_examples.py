"""The examples and the package, as a user gets them."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, path=ROOT, cwd=ROOT):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join((str(path), os.environ.get("PYTHONPATH", "")))}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=variables, capture_output=True, text=True, timeout=250
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def check_the_demo(result):
    alone = re.findall(r"Without the guard, (it dies with \w+|nothing is raised)", result.stdout)
    assert alone == ["it dies with RuntimeError", "nothing is raised", *["it dies with OutOfMemoryError"] * 2]
    assert result.stdout.count("With the guard, the result is right") == 4
    assert result.stderr.startswith("cudnn_guard recovered from") and "Warning" not in result.stderr


def test_the_demo_runs_from_a_built_wheel_outside_the_checkout(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    with zipfile.ZipFile(next(builder.build(directory=str(tmp_path)))) as wheel:
        assert "cudnn_guard/py.typed" in wheel.namelist()
        assert ("cudnn_guard/allocator/libfallback.so" in wheel.namelist()) == (sys.platform == "linux")
        wheel.extractall(tmp_path / "site")
    (tmp_path / "site/numpy.py").write_text("raise ModuleNotFoundError('a plain install has no NumPy', name='numpy')")
    check_the_demo(python(ROOT / "examples/demo.py", path=tmp_path / "site", cwd=tmp_path))


@pytest.mark.parametrize("platform", ["win32", "darwin", "linux"])
def test_the_wheel_builds_without_the_c_file_where_that_cannot_be_had(tmp_path, monkeypatch, platform):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(sys, "executable", "no-such-python")
    if sys.platform == platform == "linux":
        assert any(each.startswith("ziglang") for each in builder.config.dependencies)
    monkeypatch.setattr(sys, "platform", platform)
    path = next(builder.build(directory=str(tmp_path), versions=["standard"]))
    with zipfile.ZipFile(path) as wheel:
        assert path.endswith("py3-none-any.whl") and not [name for name in wheel.namelist() if name.endswith(".so")]


@pytest.mark.gpu
def test_the_demos_faults_are_real_on_a_gpu():
    result = python("examples/demo.py")
    check_the_demo(result)
    assert "injected" not in result.stdout + result.stderr


def test_the_inline_loop():
    output = python("examples/inline_loop.py").stdout
    assert "3 micro-batches" in output and "Same weights: True" in output


def test_serving():
    output = python("examples/serving.py").stdout
    assert "2 predictions, health 200" in output and "an error, health 503" in output


def test_the_decorator_keeps_the_signature_for_type_checkers(tmp_path):
    pytest.importorskip("mypy")
    sample = tmp_path / "sample.py"
    sample.write_text(
        "from cudnn_guard import cudnn_guard\n"
        "@cudnn_guard\ndef bare(x: int) -> str: ...\n"
        "@cudnn_guard(min_batch=2)\nasync def given(x: int) -> str: ...\n"
        "reveal_type(bare)\nreveal_type(given)\n"
    )
    options = ["--no-site-packages", "--follow-imports=silent", "--ignore-missing-imports", "--allow-empty-bodies"]
    output = python("-m", "mypy", "--config-file=", f"--cache-dir={tmp_path}", *options, sample).stdout
    assert re.search(r"def \(x: (builtins.)?int\) -> (builtins.)?str", output)
    assert re.search(r"def \(x: (builtins.)?int\) -> typing.Coroutine", output)
