import ast
import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from cudnn_guard.environment import portable
from tests.cli.formats import fields_of

TWO_OLD_GPUS = """
    from types import SimpleNamespace as Space

    __version__, version = "2.11.0", Space(cuda="13.0")
    backends = Space(cudnn=Space(version=lambda: 91900))
    cuda = Space(
        is_available=lambda: True,
        is_initialized=lambda: True,
        init=lambda: None,
        set_device=lambda index: None,
        device_count=lambda: 2,
        get_arch_list=lambda: ["sm_75", "sm_90"],
        get_device_properties=lambda index: Space(name="Tesla P100", major=6, minor=0, total_memory=2**34),
    )
    device = lambda name: Space(index=int(name[5:]))

    def ones(size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
"""

FAULTY_CUDNN = """
    import os, torch
    from torch.nn import functional

    conv2d, batch_norm = functional.conv2d, functional.batch_norm

    def fail(gradient):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    def convolution(images, *args, **kwargs):
        output = conv2d(images, *args, **kwargs)
        if torch.backends.cudnn.enabled and images.dtype == torch.float32:
            output.register_hook(fail)
        return output * float("nan") if images.dtype == torch.float16 else output

    def norm(*args, **kwargs):
        if torch.backends.cudnn.enabled:
            os.write(2, b"Could not load library libcudnn_ops_infer.so.8. Error: No such file or directory\\n")
            os.abort()
        return batch_norm(*args, **kwargs)

    functional.conv2d, functional.batch_norm = convolution, norm
"""


def report_of(doctor, *arguments):
    status, output = doctor("--json", *arguments)
    report = json.loads(output)
    assert status == (1 if report["causes"] else 0)
    return report


def test_a_machine_without_a_gpu_is_clean_and_says_what_was_not_tested(doctor, has_known_bug):
    if has_known_bug:
        pytest.skip("the installed cuDNN or torch has a known bug")
    report = report_of(doctor)
    assert (report["format_version"], report["causes"]) == (1, [])
    assert "cuDNN was not tested" in report["summary"]
    passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
    assert passed >= {"convolution float32", "batch norm", "LSTM", "attention"}
    assert {bug["present"] for bug in report["known_bugs"]} == {None}


def test_errors_wrong_results_and_aborts_are_found_and_the_other_checks_still_run(doctor, plant):
    plant("sitecustomize", FAULTY_CUDNN)
    report = report_of(doctor)
    outcomes = {check["name"]: (check["status"], check["phase"]) for check in report["checks"]}
    assert outcomes["convolution float32"] == ("failed", "backward")
    assert outcomes["convolution float16"] == ("wrong", "forward")
    assert outcomes["batch norm"] == ("aborted", "forward")
    assert outcomes["LSTM"] == ("passed", None)
    assert {cause["cause"] for cause in report["causes"]} == {"library_missing", "cudnn_bug"}
    assert all(cause["evidence"] and cause["fix"] for cause in report["causes"])


def test_each_gpu_is_checked(doctor, plant):
    plant("torch", TWO_OLD_GPUS)
    report = report_of(doctor)
    assert [check["device"] for check in report["checks"] if check["status"] == "failed"] == ["cuda:0", "cuda:1"]
    assert [(cause["cause"], cause["confidence"]) for cause in report["causes"]] == [("arch_mismatch", "certain")]


@pytest.mark.parametrize(
    ("source", "status", "cause"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open shared object file')", "failed", "library_missing"),
        ("raise ImportError('libcudnn_cnn.so.9: undefined symbol: _ZN5cudnn3ops')", "failed", "library_conflict"),
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "failed", "library_missing"),
        ("def broken(:", "failed", "unknown"),
        ("import os; os.kill(os.getpid(), 11)", "aborted", "unknown"),
        ("raise SystemExit(0)", "aborted", "unknown"),
    ],
)
def test_a_broken_torch_is_a_finding(doctor, plant, source, status, cause):
    plant("torch", source)
    report = report_of(doctor)
    assert [check["status"] for check in report["checks"]] == [status] + ["skipped"] * 10
    assert report["causes"][0]["cause"] == cause


def test_a_hang_is_a_finding(doctor, plant):
    plant("torch", "import time; time.sleep(600)")
    status, output = doctor("--timeout", 0.5)
    assert status == 1
    assert "HUNG" in output
    assert "--timeout" in output


def test_a_missing_gpu_can_be_made_a_problem(doctor):
    status, output = doctor("--require-gpu")
    assert status == 1
    assert "could not start CUDA" in output


@pytest.mark.parametrize("form", [(), ("--json",), ("--markdown",)])
def test_no_output_names_a_user_a_host_or_a_secret(doctor, plant, monkeypatch, form):
    token = "hf_" + "Zx9" * 8
    monkeypatch.setattr(platform, "node", lambda: "node7")
    monkeypatch.setenv("USER", "lovelace")
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/home/lovelace/cuda:/scratch/lovelace/lib")
    plant("torch", f"raise OSError('lovelace@node7 cannot use {token} \\x1b[2J ``` | \\udcff')")
    status, output = doctor(*form)
    assert status == 1
    assert "~/cuda" in output
    assert not [word for word in ("lovelace", "node7", token) if word in output]
    assert "\x1b" not in output


def test_markdown_keeps_an_error_inside_its_block(doctor, plant):
    plant("torch", "raise OSError('a | b ``` c')")
    _, output = doctor("--markdown")
    assert "| import torch | FAILED | see below |" in output
    assert "````text\nOSError: a | b ``` c\n````" in output


def test_another_environment_needs_nothing_installed(doctor, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True, timeout=60)
    assert report_of(doctor, "--python", tmp_path / "env")["causes"][0]["evidence"] == "This Python has no torch."


@pytest.mark.parametrize("path", sorted(Path(portable.__file__).parent.glob("*.py")), ids=lambda path: path.name)
def test_what_runs_in_another_environment_has_the_grammar_of_python_3_6(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 6))
    imported = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert not [name for name in imported if name.startswith(("cudnn_guard", "__future__"))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--python", "no-such-python"), "cannot run"),
        (("--python", Path(__file__).parent), "no bin/python"),
        (("--python", "true"), "cannot run"),
        (("--timeout", "0"), "above 0"),
        (("--json", "--markdown"), "not allowed with"),
    ],
)
def test_wrong_usage(doctor, arguments, message):
    status, output = doctor(*arguments)
    assert status == 2
    assert message in output


def test_the_json_keeps_every_field_of_version_1(doctor, plant):
    plant("torch", TWO_OLD_GPUS)
    released, report = json.loads(Path(__file__).with_name("doctor-v1.json").read_text()), report_of(doctor)
    assert report["format_version"] == released["format_version"]
    assert fields_of(released) <= fields_of(report)
