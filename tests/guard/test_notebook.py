"""`%load_ext cudnn_guard`, in a real Jupyter kernel."""

import os
import re
from pathlib import Path

import pytest

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

SETUP = """
import sys, weakref, torch, cudnn_guard
from cudnn_guard.testing import inject

class Net(torch.nn.Conv2d):
    def forward(self, x):
        activation = x + 1
        held.append(weakref.ref(activation))
        return super().forward(activation)

def loss(error):
    activation = torch.ones(8)
    held.append(weakref.ref(activation))
    raise error

held, x = [], torch.randn(4, 1, 3, 3)
"""
CONVOLVE = "net = Net(1, 1, 1)\nwith inject({!r}) as fault:\n    y = net(x)\n"
SURVIVE = CONVOLVE.format("no_engine") + "print(fault.fired > 0 and torch.equal(y, net(x)))"
HELD = "print(len(held) > 0, sum(ref() is not None for ref in held))"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "IPYTHONDIR": str(folder)}
    with manager.run_kernel(env=variables, cwd=folder, startup_timeout=120) as client:

        def run(code):
            """All that the notebook shows below the cell."""
            outputs = []
            client.execute_interactive(code, output_hook=lambda message: outputs.append(message["content"]), timeout=60)
            text = "".join(output.get("text", "\n".join(output.get("traceback", ()))) for output in outputs)
            text += "".join(output.get("data", {}).get("text/html", "") for output in outputs)
            return re.sub(r"\x1b\[[\d;]*m", "", text)

        run(SETUP)
        yield run


@pytest.fixture(params=["%load_ext cudnn_guard", "cudnn_guard.install()"])
def cell(kernel, request):
    assert kernel(f"held.clear()\n{request.param}") == ""
    yield kernel
    kernel("%unload_ext cudnn_guard\ncudnn_guard.uninstall()")


def test_later_cells_are_guarded(cell):
    for code in (SURVIVE, f"import asyncio\nawait asyncio.sleep(0)\n{SURVIVE}"):
        output = cell(code)
        assert "True\n" in output and "cudnn_guard recovered from" in output


def test_unloading_and_reloading(kernel):
    kernel("%load_ext cudnn_guard\n%reload_ext cudnn_guard")
    assert "True\n" in kernel(SURVIVE)
    kernel("%unload_ext cudnn_guard")
    output = kernel(SURVIVE)
    assert "RuntimeError: GET was unable" in output and "cudnn_guard recovered" not in output


@pytest.mark.parametrize(
    "code",
    [
        CONVOLVE.format("out_of_memory"),
        "loss(torch.cuda.OutOfMemoryError('CUDA out of memory.'))",
        "try:\n    loss(torch.cuda.OutOfMemoryError('CUDA out of memory.'))\nexcept Exception:\n    raise ValueError()",
    ],
    ids=["in a model", "outside", "wrapped"],
)
def test_the_kept_traceback_holds_no_memory(cell, code):
    output = cell(code)
    assert "OutOfMemoryError: CUDA out of memory" in output and "cudnn_guard gave up on" in output
    assert "Restart the kernel" not in output and "Unexpected exception" not in output
    assert cell(HELD) == "True 0\n"
    again = cell("%tb")
    assert "OutOfMemoryError: CUDA out of memory" in again and "Unexpected exception" not in again


def test_what_holds_the_memory_is_drawn_as_a_chart(kernel):
    code = "with inject('out_of_memory', max_bytes=50_000), cudnn_guard.safe_cudnn():\n    big = [torch.ones(9999)]"
    output = kernel(f"{code}\n    big.append(torch.ones(9999))")
    assert "<table>" in output and "`big`" in output.partition("<table>")[2]


def test_an_unrelated_error_keeps_its_variables_for_the_debugger(cell):
    assert "cudnn_guard" not in cell("loss(KeyError())")
    assert cell("print('activation' in sys.last_traceback.tb_next.tb_next.tb_frame.f_locals)") == "True\n"


def test_a_dead_context_says_to_restart_the_kernel(cell):
    output = cell("dead = inject('dead_context')\ndead.__enter__()\nNet(1, 1, 1)(x)")
    cell("dead.__exit__(None, None, None)")
    assert "Restart the kernel" in output and "CUDNN_STATUS_EXECUTION_FAILED" in output
