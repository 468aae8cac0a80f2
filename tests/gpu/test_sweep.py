"""The sweep of `sweep.py`, and calls of over 2^32 elements, which are compared at their two ends."""

import pytest
import torch
import torch.nn.functional as F

from cudnn_guard import safe_cudnn
from tests.checks.layers import Function
from tests.gpu import sweep
from tests.gpu.silent_faults import JIT_ONLY

pytestmark = pytest.mark.gpu

SEEDS, BLOCKS = 100, 8
IMAGES = (1030, 64, 256, 256)
# The shape, whether the channels come last, and a call that treats each row by itself.
HUGE = {
    "layer_norm": ((4_200_000, 1024), False, lambda x: F.layer_norm(x, [1024])),
    "rms_norm": ((4_200_000, 1024), False, lambda x: F.rms_norm(x, [1024])),
    "cumsum": ((131_100, 2, 16384), False, lambda x: x.cumsum(1)),
    "cumsum of rows": ((33_600_000, 128), False, lambda x: x.cumsum(1)),
    "upsampling": ((17, 256, 512, 512), True, lambda x: F.interpolate(x, scale_factor=2.0)),
    "group_norm": (IMAGES, False, lambda x: F.group_norm(x, 32)),
    "softmax": (IMAGES, False, lambda x: x.softmax(1)),
    "log_softmax": (IMAGES, False, lambda x: x.log_softmax(1)),
    "adaptive pool": (IMAGES, False, lambda x: F.adaptive_avg_pool2d(x, 64)),
    "adaptive max pool": (IMAGES, False, lambda x: F.adaptive_max_pool2d(x, 64)),
    "convolution": (IMAGES, True, lambda x: F.conv2d(x, x.new_ones(64, 64, 1, 1).tril() / 8)),
    "pool": (IMAGES, False, lambda x: F.avg_pool2d(x, 2)),
}


def one_block(block):
    tally = sweep.sweep(range(block * SEEDS, (block + 1) * SEEDS))
    print(tally)
    assert not tally.problems and sum(tally.calls.values()) * BLOCKS >= 5000


@pytest.mark.parametrize("variables", [None, JIT_ONLY], ids=["usual", "jit only"])
@pytest.mark.parametrize("block", range(BLOCKS))
def test_no_result_is_wrong_and_no_healthy_call_is_blamed(in_a_process, block, variables):
    in_a_process(one_block, block, variables=variables)


def ends(function, x):
    """The first and the last row of the result, and of the gradient."""
    x = x.detach().requires_grad_()
    output = function(x)
    found = [output.detach()[[0, -1]]]
    grad = (x if x.shape == output.shape else output).detach()  # which takes no more memory
    return [*found, torch.autograd.grad(output, x, grad)[0][[0, -1]]]


def huge(name):
    shape, channels_last, function = HUGE[name]
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(shape, dtype=torch.half, device="cuda", memory_format=memory_format).normal_()
    with safe_cudnn() as guard:
        found = ends(Function(function), x)
    print(name, [(each.error, each.action) for each in guard.incidents], torch.cuda.max_memory_allocated() >> 30)
    assert sweep.distance(found, ends(function, x[[0, -1]].double())) < 0.02
    assert all((each.cause, each.remedy) == ("size_limit", "split_batch") for each in guard.incidents)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("name", HUGE)
def test_sizes_beyond_32_bits(in_a_process, name):
    in_a_process(huge, name)
