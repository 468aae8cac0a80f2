import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cudnn_guard import safe_cudnn
from cudnn_guard.memory import chunks, saved
from cudnn_guard.testing import inject

CROSS_ENTROPY = torch.ops.aten.cross_entropy_loss.default


def in_chunks(logits, target, weight=None, reduction=1, ignore_index=-100, label_smoothing=0.0, declined=None):
    """The kernel, which must call torch's only if a list is given to note that in."""

    def plain(*args):
        declined.append(True)
        return CROSS_ENTROPY(*args)

    arguments = (logits, target, weight, reduction, ignore_index, label_smoothing)
    return chunks.KERNELS[CROSS_ENTROPY](plain, arguments, {})


def batch(shape=(203, 501), dtype=torch.float32, ignore_index=-100, device="cpu"):
    torch.manual_seed(0)
    logits = (3 * torch.randn(shape, device=device)).to(dtype).requires_grad_()
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    target.view(-1)[::7] = ignore_index
    return logits, target


def with_gradient(loss_of, logits, *args, autocast=False):
    with torch.autocast(logits.device.type, torch.bfloat16, enabled=autocast):
        loss = loss_of(logits, *args)
    scale = torch.linspace(0.3, 2, loss.numel(), device=loss.device).view_as(loss).to(loss.dtype)
    return loss.detach(), *torch.autograd.grad(loss, logits, scale)


def assert_same_bits(*args, autocast=False):
    found, expected = (with_gradient(each, *args, autocast=autocast) for each in (in_chunks, CROSS_ENTROPY))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_loss_and_its_gradient_have_the_same_bits(dtype, autocast, reduction):
    assert_same_bits(*batch(dtype=dtype), None, reduction, autocast=autocast)


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, False), (torch.bfloat16, True)])
def test_class_weights_and_an_ignored_class(dtype, autocast, reduction):
    assert_same_bits(*batch(dtype=dtype, ignore_index=3), torch.rand(501), reduction, 3, autocast=autocast)


@pytest.mark.parametrize("weight", [None, torch.ones(501)])
def test_every_target_ignored(weight):
    logits, target = batch()
    assert_same_bits(logits, target.fill_(-100), weight)


@pytest.mark.parametrize("shape", [(20, 9, 16, 16), (1, 9, 70, 64), (2, 300, 90), (1, 5, 20, 20, 20)])
@pytest.mark.parametrize("classes_last", [False, True])
def test_images_and_sequences(shape, classes_last):
    logits, target = batch(shape)
    logits = logits.movedim(1, -1).contiguous().movedim(-1, 1) if classes_last else logits
    found, expected = (with_gradient(each, logits, target) for each in (in_chunks, CROSS_ENTROPY))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-9, check_stride=True)


def test_a_second_derivative():
    logits, target = batch()

    def curvature(loss_of):
        (grad,) = torch.autograd.grad(loss_of(logits, target).square(), logits, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), logits)

    torch.testing.assert_close(curvature(in_chunks), curvature(CROSS_ENTROPY), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_a_graph(mode):
    logits, target = batch()
    with mode():
        assert torch.equal(in_chunks(logits * 1, target + 0), F.cross_entropy(logits, target))


def test_it_needs_little_more_than_one_gradient():
    logits, target = batch((512, 1000))
    with inject("out_of_memory", max_bytes=2**40) as gpu:
        in_chunks(logits, target).backward()
    assert logits.nbytes < gpu.peak_bytes < 1.2 * logits.nbytes


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the hooks cannot be told from the user's")
def test_the_guards_own_hooks_get_only_the_logits_and_what_is_small():
    logits, target = batch()
    large = []

    def pack(tensor):
        large.extend([tensor.data_ptr()] * (tensor.numel() > len(target)))
        return saved.KeptTensor(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, saved.unpack):
        found = with_gradient(in_chunks, logits, target)
    assert large == [logits.data_ptr()]
    torch.testing.assert_close(found, with_gradient(CROSS_ENTROPY, logits, target), rtol=0, atol=0)


def test_logits_in_host_memory():
    source, target = batch()
    with inject("out_of_memory", max_bytes=source.nbytes // 2) as gpu, safe_cudnn():
        found = with_gradient(in_chunks, source * 1, target)
    assert gpu.fired
    torch.testing.assert_close(found, with_gradient(CROSS_ENTROPY, source, target), rtol=0, atol=0)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the hooks cannot be told from the user's")
@pytest.mark.parametrize("change", [lambda x: x.div_(2), lambda x: x.data[:, 0].zero_()], ids=["in place", "unseen"])
def test_a_program_may_change_the_logits_after_its_loss(change):
    def step():
        logits = model(x)
        loss = F.cross_entropy(logits, target)
        change(logits)
        nodes.add(loss.grad_fn.next_functions[0][0].next_functions[0][0].name())
        return torch.autograd.grad(loss + logits.mean(), model.weight)

    model, x, target, nodes = torch.nn.Linear(4, 501), torch.randn(203, 4), batch()[1], set()
    expected = step()
    with inject("out_of_memory", max_bytes=1_400_000), safe_cudnn():
        for _ in range(5):
            torch.testing.assert_close(step(), expected)
    assert "_LogProbabilitiesBackward" in nodes


def test_a_target_out_of_range_gets_torchs_error():
    logits, target = batch()
    target[-1] = 501
    with pytest.raises(IndexError, match="Target 501 is out of bounds"):
        in_chunks(logits, target)


@pytest.mark.parametrize(
    "call",
    [
        lambda run, logits, target: run(logits[:8], target[:8]),
        lambda run, logits, target: run(logits, target, label_smoothing=0.1),
        lambda run, logits, target: run(logits, logits.softmax(1)),
        lambda run, logits, target: run(logits.bfloat16(), target, torch.ones(501).bfloat16()),
        lambda run, logits, target: run(logits, target, torch.ones(500)),
        lambda run, logits, target: run(logits, target[1:]),
        lambda run, logits, target: checkpoint(run, logits, target, use_reentrant=False),
    ],
    ids=["small", "smoothing", "soft", "half weights", "wrong weights", "wrong targets", "checkpointed"],
)
def test_what_is_left_to_torch(call):
    declined = []
    with contextlib.suppress(RuntimeError, ValueError):
        call(lambda *args, **kwargs: in_chunks(*args, **kwargs, declined=declined), *batch())
    assert declined
