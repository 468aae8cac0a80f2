import os
import subprocess
import sys

import pytest

from tests.gpu.faults import errata

pytestmark = pytest.mark.gpu

# The convolution fails in forward and in backward, and the LSTM's sequence is longer than cuDNN takes.
SCRIPT = """
import sys
import torch
from torch import nn

torch.manual_seed(0)
device = sys.argv[1]
conv, lstm = nn.Conv2d(3, 8, 3).to(device), nn.LSTM(4, 8).to(device)
optimizer = torch.optim.SGD(conv.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    loss = conv(torch.randn(4, 3, 16, 16).to(device)).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
with torch.no_grad():
    print(lstm(torch.randn(66000, 2, 4).to(device))[0][-1].abs().sum().item())
"""


def test_an_unedited_script_finishes_despite_real_faults(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    # One thread: on a busy machine several wait for each other at each of the 66,000 steps.
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **errata(tmp_path, "ConvFwd", "ConvBwdFilter")}

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=120
        )
        print(result.stdout, result.stderr)
        return result

    assert "unable to find an engine" in run(script, "cuda").stderr
    guarded = run("-m", "cudnn_guard", "run", script, "cuda")
    assert guarded.returncode == 0
    summary = guarded.stderr.rpartition("cudnn-guard: ")[2]
    assert "Conv2d: recovered" in summary
    assert "LSTM: recovered" in summary
    expected = [float(value) for value in run(script, "cpu").stdout.split()]
    assert len(expected) == 4
    assert [float(value) for value in guarded.stdout.split()] == pytest.approx(expected, rel=1e-2)
