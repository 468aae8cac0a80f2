"""Scripts under torchrun, on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, deadline=200):
    """The exit status, and all that was printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], env=variables, stdout=log, stderr=log)
        try:
            process.wait(deadline)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun passes it on to its workers
            try:
                process.wait(40)
            finally:
                process.kill()
            pytest.fail(f"still running after {deadline} s")
        finally:
            log.seek(0)
            output = log.read()
            print(output)
    return process.returncode, output


def torchrun(ranks, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--max-restarts=1", "--monitor-interval=0.2"]
    return python(
        "-m", "torch.distributed.run", *options, "--master-addr=127.0.0.1", f"--master-port={port}", *arguments
    )
