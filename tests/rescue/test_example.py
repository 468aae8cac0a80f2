import re

import pytest

from tests.rescue.launch import ROOT, torchrun

EXAMPLE = ROOT / "examples/resume_training.py"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_two_ranks_restart_under_torchrun_and_end_as_if_nothing_had_happened(tmp_path):
    status, clean = torchrun(2, EXAMPLE, tmp_path / "clean")
    assert status == 0
    status, restarted = torchrun(2, EXAMPLE, tmp_path / "restarted", "--fail-at", 25)
    assert status == 0
    assert "device-side assert" in restarted
    assert re.findall(r"starts at step (\d+)", restarted) == ["0", "0", "20", "20"]
    expected = re.findall(r"ends with weights (\w{16})", clean)
    assert len(expected) == 2
    assert re.findall(r"ends with weights (\w{16})", restarted) == expected
