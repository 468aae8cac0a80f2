"""`Incident.repro_script()` and `cudnn-guard repro`."""

import ast
import contextlib
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.cli import main
from cudnn_guard.engine import cache
from cudnn_guard.ops import operation
from cudnn_guard.testing import inject
from tests.checks.layers import LAYERS, Function, one_pass
from tests.checks.test_references import INJECTABLE
from tests.ops.faults import Limit, elements
from tests.ops.test_huge import Overflowing
from tests.training import ENGINE, Tripwire


@pytest.fixture
def run(capsys):
    """Runs a script in this process, where a fault can be injected, and gives what it printed."""

    def run(script, fault=None):
        capsys.readouterr()
        with torch.backends.cudnn.flags(enabled=True), fault or contextlib.nullcontext():
            exec(script, {"__name__": "__main__"})
        return capsys.readouterr().out

    return run


def incident_of(function, fault, **options):
    cache.owners.clear()  # all cases share this `with` statement, and so its plans
    with safe_cudnn(**options) as guard, fault:
        function()
    return guard.incidents[0]


def convolution(x=None):
    return nn.Conv2d(3, 4, 3)(torch.randn(2, 3, 6, 6) if x is None else x)


@pytest.mark.parametrize(("name", "phase"), INJECTABLE)
def test_it_repeats_wrong_values_and_says_where_it_does_not(run, name, phase):
    script = incident_of(lambda: one_pass(name), inject("wrong_values", phase=phase)).repro_script()
    assert "The fault repeats." in run(script, inject("wrong_values", phase=phase))
    healthy = run(script)
    assert "does not repeat" in healthy and "0.00% of" in healthy and torch.__version__ in healthy


def test_it_repeats_an_error_on_tensors_of_the_same_layout_and_flags(run):
    x, seen = torch.full((2, 6, 12, 4), 1234.5).permute(0, 3, 1, 2)[:, 1:, :, ::2], []

    def fails(tensors):
        seen.append((tensors[0].shape, tensors[0].stride(), tensors[0].dtype, torch.backends.cudnn.benchmark))
        return torch.backends.cudnn.enabled

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        script = incident_of(lambda: convolution(x), Limit("conv", fails, RuntimeError(ENGINE))).repro_script()
    first, seen[:] = seen[0], []
    printed = run(script, Limit("conv", fails, RuntimeError(ENGINE)))
    assert f"With cuDNN: RuntimeError: {ENGINE}\nWithout cuDNN: no error\nThe fault repeats." in printed
    assert seen[0] == first and "1234" not in script


@pytest.mark.parametrize("name", ["packed lstm", "gru", "projected lstm"])
def test_an_rnn_keeps_its_sizes(run, name):
    make, shape = LAYERS[name]
    layer = make()
    script = incident_of(lambda: layer(torch.randn(shape)), inject("no_engine", layer=layer)).repro_script()
    assert "Difference in output 1: 0.00%" in run(script)


@pytest.mark.parametrize("word", ["upsample_bilinear2d", "upsample_bilinear2d_backward", "avg_pool2d_backward"])
def test_a_size_limit_is_compared_with_the_last_rows(run, word):
    def step():
        x = torch.randn(6, 2, 4, 4, requires_grad=True)
        F.avg_pool2d(F.interpolate(x, scale_factor=2.0, mode="bilinear"), 2).sum().backward()

    script = incident_of(step, elements(word, 400)).repro_script()
    assert "Its last rows alone: no error\nThe fault repeats." in run(script, elements(word, 400))
    assert "0.00% of" in run(script)


def test_it_repeats_an_overflow_that_raises_nothing(run, monkeypatch):
    monkeypatch.setattr(operation, "MAX_INDEX", 100)
    script = incident_of(lambda: torch.randn(20, 3, 4).softmax(1), contextlib.nullcontext()).repro_script()
    assert "The fault repeats." in run(script, Overflowing("softmax"))


def test_a_fault_outside_any_operation_has_no_script(tmp_path, capsys):
    model, wire = Function(torch.relu), Tripwire()
    incident = incident_of(lambda: model(torch.ones(2)), wire.on(model), report_dir=tmp_path)
    assert incident.repro_script() is None
    assert main(["repro", str(next(tmp_path.iterdir()))]) == 1 and "names no operation" in capsys.readouterr().err


def test_the_command_writes_a_script_that_needs_only_torch(tmp_path, capsys):
    incident = incident_of(lambda: one_pass("masked attention"), inject("no_engine"), report_dir=tmp_path)
    assert main(["repro", str(min(tmp_path.iterdir()))]) == 0
    script = capsys.readouterr().out
    assert script == incident.repro_script() and "import cudnn_guard" not in script
    printed = subprocess.run([sys.executable, "-I", "-"], input=script, capture_output=True, text=True, check=True)
    assert "Difference in output 0: 0.00%" in printed.stdout


TEXT = "\"\"\"'''\n\r\x1b[2J\u2028\\ $function {0} \ud800 print(1)#"


def with_text(value):
    """Each copy of a JSON value that has TEXT in the place of one key or one value."""
    yield TEXT
    for key, item in value.items() if isinstance(value, dict) else ():
        yield {TEXT if name == key else name: each for name, each in value.items()}
        yield from ({**value, key: changed} for changed in with_text(item))
    if isinstance(value, list) and value:
        yield from ([changed, *value[1:]] for changed in with_text(value[0]))


def test_text_in_a_report_stays_text(tmp_path, capsys, monkeypatch):
    def names(script):
        nodes = ast.walk(ast.parse(script))
        return {getattr(node, "id", None) or node.attr for node in nodes if isinstance(node, ast.Name | ast.Attribute)}

    monkeypatch.setenv("CUDNN_LIB_CONFIG", "GRAPH_JIT_ONLY")
    incident, path = incident_of(lambda: one_pass("ctc"), inject("no_engine")), tmp_path / "report.json"
    report, statuses = {**incident.to_dict(), "error": f"RuntimeError: {TEXT[:6]}{TEXT[8:]}"}, set()
    for call in with_text(json.loads(report["facts"]["operation"]["call"])):
        report["facts"]["operation"]["call"] = json.dumps(call)
        path.write_text(json.dumps(report))
        capsys.readouterr()
        statuses.add(main(["repro", str(path)]))
        script, complaint = capsys.readouterr()
        assert (script + complaint).isascii() and "\x1b" not in script + complaint
        assert names(script) <= names(incident.repro_script()) and bool(script) != bool(complaint)
    assert statuses == {0, 2}


@pytest.mark.parametrize("text", ["", "a log", '{"format": "cudnn_guard.incident", "format_version": 1', None])
def test_a_file_that_is_no_report_gets_a_message(tmp_path, capsys, text):
    if text is not None:
        (tmp_path / "report.json").write_text(text)
    assert main(["repro", str(tmp_path / "report.json")]) == 2 and "report.json: " in capsys.readouterr().err
