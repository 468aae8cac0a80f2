"""Every kind of operation is recovered in place, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from cudnn_guard import safe_cudnn
from cudnn_guard.state import trees
from cudnn_guard.testing import inject
from tests.training import Guarding, both_forms, needs_held_saves, seed


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def packed():
    return pack_padded_sequence(leaf(5, 3, 2), [5, 3, 2])


def ctc(scores):
    return F.ctc_loss(scores.log_softmax(-1), torch.tensor([[1, 2], [2, 1]]), [6, 6], [2, 2])


CALLS = {
    "conv1d": lambda: (nn.Conv1d(2, 3, 3, padding="same"), leaf(4, 2, 8)),
    "conv2d": lambda: (nn.Conv2d(2, 4, 3, groups=2, padding=1, padding_mode="reflect"), leaf(4, 2, 5, 5)),
    "conv3d": lambda: (nn.Conv3d(2, 3, 2), leaf(4, 2, 3, 3, 3)),
    "unbatched": lambda: (nn.Conv2d(2, 3, 2), leaf(2, 3, 3)),
    "transposed1d": lambda: (nn.ConvTranspose1d(2, 3, 3), leaf(4, 2, 8)),
    "transposed2d": lambda: (nn.ConvTranspose2d(2, 3, 3, stride=2), leaf(4, 2, 5, 5)),
    "transposed3d": lambda: (nn.ConvTranspose3d(2, 3, 2), leaf(4, 2, 3, 3, 3)),
    "by keyword": lambda: (lambda x, w: F.conv2d(input=x, weight=w, stride=2), leaf(4, 2, 5, 5), leaf(3, 2, 3, 3)),
    "torch.conv2d": lambda: (lambda x, w: torch.conv2d(x, w), leaf(4, 2, 5, 5), leaf(3, 2, 3, 3)),
    "batch norm": lambda: (nn.BatchNorm1d(2), leaf(4, 2, 8)),
    "instance norm": lambda: (nn.InstanceNorm2d(2, affine=True, track_running_stats=True), leaf(4, 2, 3, 3)),
    "lstm": lambda: (nn.LSTM(2, 3, 2, bidirectional=True), leaf(5, 3, 2)),
    "grid sample": lambda: (lambda x, g: F.grid_sample(x, g, align_corners=True), leaf(4, 2, 5, 5), leaf(4, 3, 3, 2)),
    "ctc": lambda: (ctc, leaf(6, 2, 4)),
    "attention": lambda: (lambda *qkv: F.scaled_dot_product_attention(*qkv), *(leaf(4, 2, 5, 8) for _ in range(3))),
}


def forward_and_backward(function, *inputs):
    outputs = [output for output in trees.tensors(function(*inputs)) if output.requires_grad]
    sum(output.sin().sum() for output in outputs).backward()
    own = [*function.parameters(), *function.buffers()] if isinstance(function, nn.Module) else []
    return outputs, [t.grad if t.requires_grad else t for t in (*trees.tensors(inputs), *own) if t.is_leaf]


def clean(make):
    seed()
    result = forward_and_backward(*make())
    seed()
    return result


@both_forms
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", CALLS)
def test_without_cudnn(form, phase, name):
    expected, guarding = clean(CALLS[name]), Guarding(form)
    call = CALLS[name]()
    with inject("execution_failed", phase=phase) as fault:
        result = guarding(forward_and_backward, *call)
    assert fault.fired == 2  # once more, in case it has passed
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    (incident,) = guarding.incidents
    assert (incident.remedy, incident.replayed) == ("disable_cudnn", False)
    assert incident.to_dict()["facts"]["operation"]["phase"] == phase
    assert torch.backends.cudnn.enabled and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", ["conv2d", "transposed2d", "by keyword", "grid sample", "attention"])
def test_in_chunks(phase, name):
    expected = clean(CALLS[name])
    call = CALLS[name]()
    guard = Guarding("decorator")
    step = guard.wrap(forward_and_backward)
    with inject("size_limit", phase=phase, max_batch=1) as fault:
        torch.testing.assert_close(step(*call), expected, rtol=1e-4, atol=1e-5)
        searched = fault.fired
        step(*call)
    assert fault.fired == searched == 2
    assert [(each.remedy, each.exact) for each in guard.incidents] == [("split_batch", True)]


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("make", [packed, lambda: leaf(5, 3, 2)])
def test_rnns_and_packed_sequences(kind, make):
    def build():
        return kind(2, 3), make()

    expected = clean(build)
    rnn, sequence = build()
    with inject("not_supported", layer=rnn) as fault, safe_cudnn() as guard:
        torch.testing.assert_close(forward_and_backward(rnn, sequence), expected, rtol=0, atol=0)
    assert fault.fired == 1
    assert guard.incidents[0].to_dict()["facts"]["operation"]["sequence_length"] == 5


def test_only_the_failing_layer_loses_cudnn():
    model = nn.Sequential(*(nn.Conv1d(2, 2, 1) for _ in range(3)))
    with inject("no_engine", layer=model[1]) as fault, safe_cudnn():
        model(leaf(2, 2, 4))
        for others in (model[0], model[2]):
            with inject("no_engine", layer=others, times=1) as witness:
                model(leaf(2, 2, 4))
            assert witness.fired
    assert fault.fired == 2


@needs_held_saves
@both_forms
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("layer", [0, 1, 3])
def test_inside_activation_checkpointing(form, reentrant, phase, layer):
    def build():
        net = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Dropout(), nn.Conv1d(2, 2, 1), nn.Tanh())
        wrapper = nn.Module()
        wrapper.net, wrapper.forward = net, lambda x: checkpoint(net, x, use_reentrant=reentrant)
        return wrapper, leaf(4, 2, 4)

    expected = clean(build)
    model, x = build()
    with inject("no_engine", layer=model.net[layer], phase=phase) as fault:
        result = Guarding(form)(forward_and_backward, model, x)
    assert fault.fired == 2
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@both_forms
@pytest.mark.parametrize("layer", [0, 2])
def test_checkpointing_in_a_model_that_turns_gradients_on_itself(form, layer):
    class Forces(nn.Sequential):
        def forward(self, x):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return torch.autograd.grad(checkpoint(super().forward, x, use_reentrant=False).sum(), x)[0]

    model, x = Forces(nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Conv1d(2, 2, 1), nn.Tanh()), torch.randn(4, 2, 4)
    guarding = Guarding(form)
    with torch.no_grad():
        expected = model(x)
        with inject("no_engine", layer=model[layer]) as fault:
            result = guarding(model.__call__, x)
    assert fault.fired and [incident.recovered for incident in guarding.incidents] == [True]
    assert torch.equal(result, expected)


def test_an_operation_is_guarded_where_backward_runs_outside_the_guard():
    conv, x = CALLS["conv1d"]()
    expected = torch.autograd.grad(conv(x).sum(), conv.weight)[0]
    with inject("no_engine", phase="backward") as fault:
        with safe_cudnn() as guard:
            loss = conv(x).sum()
        loss.backward()
    assert (fault.fired, len(guard.incidents)) == (2, 1)
    assert torch.equal(conv.weight.grad, expected)


@pytest.mark.parametrize("norm", [nn.InstanceNorm1d, nn.BatchNorm1d])
@pytest.mark.parametrize("after", [nn.Identity, nn.Tanh])
def test_a_recomputation_that_ends_early_moves_the_statistics_as_it_would_alone(norm, after):
    def run():
        seed()
        block = nn.Sequential(nn.Conv1d(2, 2, 3), norm(2, track_running_stats=True), after())
        checkpoint(block, torch.randn(4, 2, 8), use_reentrant=False).sin().sum().backward()
        return block.state_dict()

    expected = run()
    with safe_cudnn():
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
