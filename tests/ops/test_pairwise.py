"""Attention on the math backend and distance matrices run in chunks where they do not fit."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.training import needs_held_saves

ROOM = 400_000
both_limits = pytest.mark.parametrize("host_memory", [0, None], ids=["no host", "host"])


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def attend(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def small_gpu(size=ROOM):
    return inject("out_of_memory", max_bytes=size)


def with_gradients(function, *args, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        output = function(*args)
    leaves = [each for each in args if each.requires_grad]
    return output.detach(), *torch.autograd.grad(output, leaves, output.detach().cos())


def heads(query=4, others=4, batch=1, rows=150):
    return leaf(batch, query, rows, 4), leaf(batch, others, 170, 4), leaf(batch, others, 170, 6)


CALLS = {
    "plain": lambda: (attend, *heads()),
    "one head": lambda: (attend, *heads(1, 1, rows=601)),
    "causal": lambda: (partial(attend, is_causal=True, scale=0.3), *heads(batch=2)),
    "a mask": lambda: (attend, *heads(batch=2), torch.rand(2, 1, 150, 170) > 0.3),
    "a mask for all rows": lambda: (attend, *heads(), torch.rand(1, 170) > 0.3),
    "a learnt bias": lambda: (attend, *heads(batch=3), leaf(4, 1, 170)),
    "shared keys": lambda: (attend, leaf(3, 2, 150, 4), leaf(1, 1, 170, 4), torch.randn(1, 1, 170, 4)),
    "no heads": lambda: (attend, leaf(3, 200, 4), leaf(3, 170, 4), leaf(3, 170, 4)),
    "one tensor": lambda: (lambda x: attend(x, x, x), leaf(1, 2, 250, 4)),
    "transposed": lambda: (lambda *qkv: attend(*(t.transpose(1, 2) for t in qkv)), *(leaf(1, 170, 4, 4),) * 3),
}
if torch.__version__ >= "2.5":
    CALLS["grouped"] = lambda: (partial(attend, enable_gqa=True), *heads(6, 2), torch.rand(150, 170) > 0.3)


@pytest.mark.parametrize(("name", "host_memory"), [*((name, None) for name in CALLS), ("a mask", 0)])
def test_attention(name, host_memory):
    torch.manual_seed(0)
    call = CALLS[name]()
    with small_gpu() as gpu, safe_cudnn(host_memory=host_memory) as guard:
        found = with_gradients(*call)
    assert gpu.fired
    assert [(each.remedy, each.exact) for each in guard.incidents] == [("split_batch", True)]
    expected = with_gradients(*call)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert found[0].stride() == expected[0].stride()


def test_attention_under_autocast():
    torch.manual_seed(0)
    call = (attend, *heads(), torch.randn(150, 170))
    with small_gpu() as gpu, safe_cudnn(host_memory=0):
        found = with_gradients(*call, autocast=True)
    assert gpu.fired
    torch.testing.assert_close(found, with_gradients(*call, autocast=True), rtol=0.02, atol=0.03)


def test_a_second_derivative():
    def curvature(x):
        (grad,) = torch.autograd.grad(attend(x, x, x).square().sum(), x, create_graph=True)
        gpu.active = False
        return torch.autograd.grad(grad.square().sum(), x)

    x = leaf(1, 2, 200, 4).double()
    with small_gpu() as gpu, safe_cudnn() as guard:
        found = curvature(x)
    assert guard.incidents[0].remedy == "split_batch"
    torch.testing.assert_close(found, curvature(x))


class Layers(nn.Module):
    """Attention among all rows, after attention among the first few."""

    def __init__(self, wrap):
        super().__init__()
        self.project, self.wrap = nn.Linear(4, 4), wrap

    def forward(self, x):
        for rows in (110, 250, 250):
            x = x + self.wrap(self.layer, x[:, :, :rows]).mean(2, keepdim=True)
        return x

    def layer(self, x):
        return attend(self.project(x), x, x)


@both_limits
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer, x: layer(x),
        partial(checkpoint, use_reentrant=True),
        pytest.param(partial(checkpoint, use_reentrant=False), marks=needs_held_saves),
    ],
    ids=["plain", "reentrant", "checkpointed"],
)
def test_a_model_fails_once_and_never_again(wrap, host_memory):
    def step():
        model.zero_grad()
        model(x).square().mean().backward()
        return model.project.weight.grad

    torch.manual_seed(0)
    model, x = Layers(wrap), leaf(1, 2, 250, 4)
    expected = step()
    with small_gpu(600_000) as gpu, safe_cudnn(host_memory=host_memory) as guard:
        for _ in range(4):
            torch.testing.assert_close(step(), expected)
    assert gpu.fired == len(guard.incidents) == 1


@pytest.mark.parametrize("options", [{}, {"p": 1}, {"compute_mode": "donot_use_mm_for_euclid_dist"}], ids=str)
@pytest.mark.parametrize("shapes", [((300, 3), (200, 3)), ((3, 100, 3), (200, 3)), ((2, 1, 90, 3), (3, 110, 3))])
def test_distances(shapes, options):
    def total(x1, x2):
        distances = torch.cdist(x1, x2, **options)
        return distances.detach()[..., ::9, ::9].clone(), *torch.autograd.grad(distances.sum(), (x1, x2))

    torch.manual_seed(0)
    points = [leaf(*shape) for shape in shapes]
    with small_gpu(440_000) as gpu, safe_cudnn(host_memory=0) as guard:
        found = total(*points)
    assert gpu.fired
    assert [each.remedy for each in guard.incidents] == ["split_batch"]
    torch.testing.assert_close(found, total(*points), rtol=1e-4, atol=1e-3)


def test_only_the_result_of_a_large_distance_matrix_goes_to_the_host():
    x = torch.randn(500, 3)
    with small_gpu(), safe_cudnn() as guard:
        found = torch.cdist(x, x + 9)
    assert {each.remedy for each in guard.incidents} == {"split_batch", "host_memory"}
    torch.testing.assert_close(found, torch.cdist(x, x + 9))


def test_what_fits_runs_whole():
    query, key, value = heads()
    with small_gpu(2**30), safe_cudnn() as guard:
        assert attend(query, key, value).grad_fn.name() == "UnsafeViewBackward0"
    assert not guard.incidents


@pytest.mark.parametrize(("options", "dropout_p"), [({}, 0.5), ({"remedies": ["host_memory"]}, 0.0)])
def test_host_memory_serves_where_chunks_may_not(options, dropout_p):
    def run():
        torch.manual_seed(0)
        return attend(*heads(), dropout_p=dropout_p)

    with small_gpu(), safe_cudnn(**options) as guard:
        found = run()
    assert {each.remedy for each in guard.incidents} == {"host_memory"}
    assert torch.equal(found, run())


def test_wrong_arguments_get_torchs_error():
    with small_gpu(), safe_cudnn(), pytest.raises(RuntimeError, match="must match the size"):
        attend(*heads(4, 2))
