"""The script of a real fault repeats it in a new process, or says that it does not."""

import contextlib
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.gpu import silent_faults, test_faults
from tests.gpu.faults import errata
from tests.gpu.silent_faults import JIT_ONLY
from tests.training import Guarding

pytestmark = pytest.mark.gpu


def raising(name):
    return lambda guarding: guarding(getattr(test_faults, name)().run)


def layer(make, *shape, dtype=torch.float32):
    def provoke(guarding):
        module, x = make().to("cuda", dtype), torch.empty(shape, dtype=dtype, device="cuda").normal_()
        guarding(lambda: module(x))

    return provoke


def long_sequence(guarding):
    rnn = nn.LSTM(4, 8).cuda()
    guarding(lambda: rnn(torch.randn(66000, 2, 4, device="cuda")))


def without_kernels(guarding):
    x = torch.empty(2, 3, 8, 8, device="cuda")
    with contextlib.suppress(RuntimeError):
        guarding(lambda: F.conv2d(x, x))


# What provokes the fault, the variables or the errata that it needs, and whether a script can repeat it.
FAULTS = {
    "long sequence": (long_sequence, None, True),
    "rnn in eval mode": (raising("rnn_in_eval_mode"), None, True),
    "packed rnn in eval mode": (raising("packed_rnn_in_eval_mode"), None, True),
    "second derivative": (raising("rnn_double_backward"), None, True),
    "large grid": (raising("large_grid_sample"), None, True),
    "no forward engine": (raising("convolution"), "ConvFwd", True),
    "no backward engine": (raising("convolution"), "ConvBwdFilter", True),
    "batch norm": (raising("batch_norm"), JIT_ONLY, True),
    "moving an rnn": (raising("moving_an_rnn"), JIT_ONLY, True),
    "wide attention": (raising("wide_attention"), None, True),
    "no code for the gpu": (without_kernels, {"CUDA_FORCE_PTX_JIT": "1"}, True),
    "garbage": (layer(lambda: nn.Conv2d(3, 64, 7, padding=3), 8, 3, 64, 64, dtype=torch.half), JIT_ONLY, True),
    "float32 mask": (silent_faults.attention_with_a_float32_mask, None, True),
    "two layouts": (silent_faults.gradients_in_two_layouts, None, True),
    "layer norm": (
        layer(lambda: nn.LayerNorm(1024).requires_grad_(False), 4_200_000, 1024, dtype=torch.half),
        None,
        True,
    ),
    "low scores": (silent_faults.attention_with_low_scores, None, False),
    "impossible item": (silent_faults.ctc_with_an_impossible_item, None, False),
}


def write(name, path):
    torch.manual_seed(0)
    guarding = Guarding("decorator")
    FAULTS[name][0](guarding)
    Path(path).write_text(guarding.incidents[0].repro_script())


def repeat(name, path):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(Path(path).read_text(), {"__name__": "__main__"})
    print(printed.getvalue())
    assert ("The fault repeats." if FAULTS[name][2] else "It may depend on the values") in printed.getvalue()


@pytest.mark.parametrize("name", FAULTS)
def test_the_script_repeats_the_fault(in_a_process, tmp_path, name):
    needs, path = FAULTS[name][1], str(tmp_path / "repro.py")
    blocked = errata(tmp_path, needs) if isinstance(needs, str) else None  # the script sets the other variables itself
    in_a_process(write, name, path, variables=blocked or needs)
    in_a_process(repeat, name, path, variables=blocked)
