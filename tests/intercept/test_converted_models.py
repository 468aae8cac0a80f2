"""A model that was scripted, traced or exported can roll back and run again, as any other can."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.memory.jobs import flat, survive
from tests.training import Guarding, both_forms

pytestmark = pytest.mark.filterwarnings("ignore")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
needs_training_ir = pytest.mark.skipif(torch.__version__ < "2.6", reason="an exported batch norm cannot train there")


def loaded(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TORCHSCRIPT = [
    pytest.param(lambda model, x: torch.jit.script(model), id="script", marks=needs_torchscript),
    pytest.param(lambda model, x: torch.jit.trace(model, x), id="trace", marks=needs_torchscript),
    pytest.param(loaded, id="load", marks=needs_torchscript),
]
FX = pytest.param(lambda model, x: torch.fx.symbolic_trace(model), id="fx")
EXPORT = pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), id="export", marks=needs_training_ir)


def under_half_the_memory(form, build, training, **options):
    """The remedies, and the results of the guarded run and of a clean one."""

    def run(form, max_bytes):
        torch.manual_seed(0)
        x, guarding = torch.randn(16, 8, 16, 16), Guarding(form, host_memory=0)
        model = build(x)

        def step():
            output = model(x)
            if training:
                output.square().sum().backward()
            return output.detach()

        with torch.set_grad_enabled(training), inject("out_of_memory", max_bytes=max_bytes, **options) as fault:
            output = guarding(step)
        results = output, model.state_dict(), [weight.grad for weight in model.parameters()], torch.get_rng_state()
        return results, fault, guarding.incidents

    clean, needs, _ = run(None, 2**40)
    result, fault, incidents = run(form, needs.peak_bytes // 2)
    assert fault.fired and all(each.recovered and each.exact for each in incidents)
    return [each.remedy for each in incidents], result, clean


@both_forms
@pytest.mark.parametrize("convert", TORCHSCRIPT)
def test_a_second_run_advances_batch_norm_and_dropout_once(form, convert):
    remedies, result, clean = under_half_the_memory(form, lambda x: convert(flat(3), x), True, times=1)
    assert remedies == ["release_memory"]
    torch.testing.assert_close(result, clean, rtol=0, atol=0)


@both_forms
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("convert", TORCHSCRIPT)
def test_micro_batches(form, convert, training):
    def build(x):
        return convert(nn.Sequential(nn.Conv2d(8, 32, 3), nn.Tanh(), nn.Conv2d(32, 2, 3), nn.AdaptiveAvgPool2d(1)), x)

    remedies, result, clean = under_half_the_memory(form, build, training)
    assert remedies == ["split_batch"]
    torch.testing.assert_close(result, clean)


@both_forms
@pytest.mark.parametrize("convert", [FX, EXPORT])
def test_a_graph_module_keeps_less_for_backward(form, convert):
    assert survive(lambda: convert(flat(), torch.randn(1, 8, 48, 48)), form)[0] in (["recompute"], ["host_memory"])


@needs_torchscript
def test_an_unrelated_error_in_a_scripted_function_keeps_its_text():
    def convolve(x: torch.Tensor) -> torch.Tensor:
        return F.conv2d(x, torch.ones(1, 3, 1, 1))

    scripted = torch.jit.script(convolve)
    with pytest.raises(RuntimeError, match="to have 3 channels"), safe_cudnn():
        scripted(torch.ones(1, 2, 4, 4))
