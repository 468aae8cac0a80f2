import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _share_the_card(request, tmp_path_factory):
    """Tests run side by side, but one that fills the card must have it alone."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with (folder / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("whole_gpu") else fcntl.LOCK_SH)
        yield


@pytest.fixture
def in_a_process():
    """A fault may kill the context, and cuDNN reads its variables once. So each case gets a process."""

    def run(function, *args, variables=None):
        code = f"from {function.__module__} import {function.__name__} as case; case(*{args!r})"
        result = subprocess.run(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "OMP_NUM_THREADS": "2", **(variables or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        print(result.stdout)
        assert result.returncode == 0

    return run
