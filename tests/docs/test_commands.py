"""Each shell example runs, in a folder that has the files which it names."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.docs import pages

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")

ERROR = "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"
TRAIN = """
import torch
from cudnn_guard.testing import inject
with inject("not_supported"):
    torch.nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 2, 2))
print("trained")
"""
# What cannot run here has its syntax checked.
ELSEWHERE = {
    "python3 -m venv": ".ci/run runs the tests in this way, and tests/test_examples.py runs the demo from a wheel",
    "pip install": "it would change this environment",
    "srun": "it needs Slurm",
    "examples/resume_training.py": "tests/rescue/test_example.py runs it",
    "pytest": "it is what runs this",
}
MEASUREMENTS = re.compile(r"^python -m tests\.")  # these take minutes, so they only parse their arguments


def commands():
    for page in pages.PAGES:
        for example in pages.examples(page, "sh", "console"):
            lines = [line.removeprefix("$ ") for line in example.splitlines() if line]
            yield from [example] if "#SBATCH" in example or "\\\n" in example else lines


@pytest.fixture
def shell(tmp_path):
    python = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {{}} "$@"\n'
    files = {
        "train.py": TRAIN,
        "package/train.py": TRAIN,
        "job.sh": "python train.py",
        "train.log": ERROR,
        "logs/rank0.log": ERROR,
        "bin/cudnn-guard": python.format("-m cudnn_guard"),
        "bin/torchrun": python.format("-m torch.distributed.run --standalone"),
        **dict.fromkeys(("bin/python", "envs/other/bin/python", "envs/old/bin/python"), python.format("")),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    variables = {
        **os.environ,
        "HOME": str(tmp_path),
        "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(filter(None, (str(pages.ROOT), os.environ.get("PYTHONPATH")))),
        "CUDA_VISIBLE_DEVICES": "",
    }
    options = {"cwd": tmp_path, "env": variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return lambda *arguments: subprocess.run(["bash", *arguments], **options, timeout=250, start_new_session=True)


@pytest.mark.parametrize("command", list(dict.fromkeys(commands())), ids=lambda command: command[:70])
def test_it_runs(command, shell, has_known_bug):
    if any(word in command for word in ELSEWHERE):
        assert shell("-n", "-c", command).returncode == 0
        return
    if MEASUREMENTS.match(command):
        result = shell("-c", f"{command.partition('#')[0]} --help")
        assert result.returncode == 0 and set(re.findall(r"--[\w-]+", command)) <= set(
            re.findall(r"--[\w-]+", result.stdout)
        )
        return
    result = shell("-c", command.replace("--nproc-per-node 8", "--nproc-per-node 2"))
    if "cudnn-guard run" in command:
        assert result.returncode == 0 and "trained" in result.stdout and " recovered." in result.stdout, result.stdout
    elif "cudnn-guard explain" in command:
        assert result.returncode == 0 and "Fix:" in result.stdout, result.stdout
    else:  # there is no GPU for it to find
        fails = "--require-gpu" in command or has_known_bug
        assert (result.returncode != 0) == fails and "torch" in result.stdout, result.stdout


def test_explains_example_gives_the_output_that_is_shown(shell):
    given, shown = pages.examples("docs/explain.md", "text")[:2]
    result = shell("-c", f"echo {shlex.quote(given)} | cudnn-guard explain -")
    assert " ".join(shown.split()) in " ".join(result.stdout.split())
