import json
import os
import subprocess
import sys

import pytest

from tests.gpu.faults import errata

pytestmark = pytest.mark.gpu


def doctor(variables):
    command = [sys.executable, "-m", "cudnn_guard", "doctor", "--json", "--timeout", "30"]
    result = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=120)
    print(result.stdout, result.stderr)
    report = json.loads(result.stdout)
    assert result.returncode == (1 if report["causes"] else 0)
    return report


def test_a_healthy_gpu_is_clean():
    report = doctor({})
    assert report["causes"] == []
    passed = {check["name"] for check in report["checks"] if (check["status"], check["device"]) == ("passed", "cuda:0")}
    assert passed >= {"convolution float32", "convolution float16", "batch norm", "LSTM"}
    bugs, environment = {bug["name"]: bug["present"] for bug in report["known_bugs"]}, report["environment"]
    if environment["framework_version"].startswith("2.11") and environment["gpus"][0]["capability"] == [9, 0]:
        assert bugs["attention with a float32 mask"] and bugs["attention with low scores"]
        assert bugs["decoding with grouped heads"] is False and "known bugs" in report["summary"]
    assert environment["driver"]
    assert environment["cudnn_loaded"]
    assert environment["gpus"][0]["memory_free"]
    assert any("libcudnn" in path for path in environment["libraries"])


def assert_found(variables, failing, cause):
    report = doctor(variables)
    assert failing in {check["name"] for check in report["checks"] if check["status"] == "failed"}
    assert report["causes"][0]["cause"] == cause
    assert next(iter(variables)) in report["causes"][0]["fix"]


def test_blocked_engines_are_found(tmp_path):
    assert_found(errata(tmp_path, "ConvFwd"), "convolution float32", "cudnn_bug")


def test_a_missing_part_of_cudnn_is_found():
    assert_found({"CUDNN_LIB_CONFIG": "GRAPH_JIT_ONLY"}, "batch norm", "library_missing")


def test_a_build_without_code_for_the_gpu_is_found():
    assert_found({"CUDA_FORCE_PTX_JIT": "1"}, "launch a kernel", "arch_mismatch")
