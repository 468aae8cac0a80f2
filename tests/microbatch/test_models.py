"""Each model ends equal to the unsliced one, or flagged, or refused."""

import collections
import dataclasses
from types import MappingProxyType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from cudnn_guard import safe_cudnn
from cudnn_guard.state import trees
from cudnn_guard.testing import inject
from tests.training import Guarding, both_forms, convnet, images, note, seed

ROWS = 11  # so that the slices are uneven
Pair = collections.namedtuple("Pair", "x scale")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    scale: torch.Tensor


class Batch:
    def __init__(self, x, scale):
        self.x, self.scale, self.name = x, scale, "train"


class Model(nn.Module):
    """`body` is where the memory runs out."""

    def __init__(self, forward):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.gate = nn.Parameter(torch.zeros(()))
        self.rnn = nn.LSTM(4, 4)
        self.embed = nn.Embedding(7, 4)
        self.register_buffer("average", torch.zeros(4))
        self.aux, self.function = None, forward

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def x(*shape):
    return torch.randn(*(shape or (ROWS, 4)))


def kept_on_the_module(m, a):
    hidden = m.body(a)
    m.aux = hidden.square().mean()
    return hidden


def data_dependent_buffer(m, a):
    hidden = m.body(a)
    m.average.lerp_(hidden.detach().mean(0), 0.1)
    return hidden


def sequence_first(m, a, state):
    output, state = m.rnn(a, state)
    return m.body(output.transpose(0, 1)).transpose(0, 1), state


def fills_the_batch(m, batch):
    batch["features"] = m.body(batch["x"])
    return batch["features"]


def padded_samples(m, samples):
    return m.body(nn.utils.rnn.pad_sequence(samples, batch_first=True)).mean(1)


def mixes_tokens_behind_a_gate(m, ids):
    hidden = m.body(m.embed(ids))
    return hidden + m.gate * hidden.mean(0)


def normalises_its_gradient(m, a):
    hidden = m.body(a)
    hidden.register_hook(lambda grad: grad / grad.norm())
    return hidden * 2


def fills_a_memory_bank(m, a):
    hidden = m.body(a)
    BANK[: len(a)] = hidden.detach()
    return hidden + BANK[-1]


BANK = torch.zeros(ROWS, 4)
WHOLE, PARTS = "the model in", "those parts"
CASES = {
    "tensor": (lambda m, a: m.body(a), lambda: (x(),), WHOLE),
    "dict": (lambda m, b: m.body(b["x"]) * b["s"], lambda: ({"x": x(), "s": x(ROWS, 1), "n": "a"},), WHOLE),
    "mapping": (lambda m, b: m.body(b["x"]), lambda: (collections.UserDict(x=x()),), WHOLE),
    "read-only mapping": (lambda m, b: m.body(b["x"]), lambda: (MappingProxyType({"x": x()}),), WHOLE),
    "named tuple": (lambda m, b: Pair(m.body(b.x), b.scale), lambda: (Pair(x(), x(ROWS, 1)),), WHOLE),
    "dataclass": (lambda m, b: Record(m.body(b.x) * b.scale, b.scale), lambda: (Record(x(), x(ROWS, 1)),), WHOLE),
    "own class": (lambda m, b: m.body(b.x) * b.scale, lambda: (Batch(x(), x(ROWS, 1)),), WHOLE),
    "samples": (lambda m, s: list(m.body(torch.stack(s))), lambda: (list(x()),), WHOLE),
    "fields": (lambda m, f: m.body(f[0]) + f[1], lambda: ([x(), x()],), WHOLE),
    "python lengths": (
        lambda m, a, n: m.body(a) / torch.tensor(n)[:, None],
        lambda: (x(), list(range(1, ROWS + 1))),
        WHOLE,
    ),
    "sequence first": (sequence_first, lambda: (x(6, ROWS, 4), (x(1, ROWS, 4), x(1, ROWS, 4))), WHOLE),
    "square sequence": (sequence_first, lambda: (x(ROWS, ROWS, 4), (x(1, ROWS, 4), x(1, ROWS, 4))), WHOLE),
    "matrix of the same length": (lambda m, a, w: m.body(a) @ w.T, lambda: (x(), x()), WHOLE),
    "table of the same length": (
        lambda m, a, ids, table: m.body(a) + table[ids],
        lambda: (x(), torch.arange(ROWS).flip(0), x()),
        WHOLE,
    ),
    "flat output": (lambda m, a: m.body(a).flatten(0, 1), lambda: (x(ROWS, 3, 4),), WHOLE),
    "squeezed": (lambda m, a: m.body(a).sum(1, keepdim=True).squeeze(), lambda: (x(),), WHOLE),
    "constant output": (lambda m, a: (m.body(a), m.body[0].weight.square().sum(), None), lambda: (x(),), WHOLE),
    "input with a graph": (lambda m, a: m.body(a), lambda: (x().requires_grad_() * 2,), WHOLE),
    "checkpointed": (lambda m, a: checkpoint(m.body, a, use_reentrant=False), lambda: (x(),), WHOLE),
    "loss inside": (lambda m, a, y: F.mse_loss(m.body(a), y), lambda: (x(), x()), PARTS),
    "mixed rows": (lambda m, a: (h := m.body(a)) - h.mean(0), lambda: (x(),), PARTS),
    "weakly mixed rows": (lambda m, a: (h := m.body(a)) + 3e-4 * h.roll(1, 0), lambda: (x(),), PARTS),
    "closed gate": (lambda m, a: (h := m.body(a)) + m.gate * h.mean(0), lambda: (x(),), PARTS),
    "closed gate on tokens": (mixes_tokens_behind_a_gate, lambda: (torch.randint(7, (ROWS,)),), PARTS),
    "closed gate in Python": (lambda m, a: (h := m.body(a)) + 0.0 * h.mean(0), lambda: (x(),), PARTS),
    "divided by the size": (lambda m, a: m.body(a) / len(a), lambda: (x(),), PARTS),
    "position in the batch": (lambda m, a: m.body(a) + torch.arange(len(a))[:, None], lambda: (x(),), PARTS),
    "similarities": (lambda m, a: (h := m.body(a)) @ h.T, lambda: (x(),), PARTS),
    "graph edges": (lambda m, a, e: m.body(a)[e[0]].sum(0), lambda: (x(), torch.randint(ROWS, (2, 30))), PARTS),
    "auxiliary loss": (kept_on_the_module, lambda: (x(),), PARTS),
    "gradient hook": (normalises_its_gradient, lambda: (x(),), PARTS),
    "memory bank": (fills_a_memory_bank, lambda: (x(),), PARTS),
    "trimmed to the longest": (
        lambda m, ids: m.body(m.embed(ids[:, : (ids > 0).sum(1).max()]).mean(1)),
        lambda: (torch.tensor([[6, 6, 0]] * 3 + [[1, 1, 1]] + [[5, 5, 0]] * 7),),
        PARTS,
    ),
    "buffer": (data_dependent_buffer, lambda: (x(),), PARTS),
    "fills the batch": (fills_the_batch, lambda: ({"x": x()},), PARTS),
    "padded samples": (padded_samples, lambda: ([x(1 + (row == 7), 4) for row in range(ROWS)],), PARTS),
}


def outcome(model, arguments, extra=()):
    output = trees.tensors(model(*arguments))
    terms = [tensor for tensor in (*output, getattr(model, "aux", None), *extra) if tensor is not None]
    sum((term * torch.linspace(1, 2, term.numel()).view(term.shape)).sum() for term in terms).backward()
    return output, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}, dict(model.named_buffers())


def compare(form, build, make, layer, run=outcome, **options):
    seed()
    clean = run(build(), make())
    seed()
    model, guarding = build(), Guarding(form)
    with inject("out_of_memory", layer=layer(model), max_batch=4, **options) as fault:
        result = guarding(run, model, make())
    assert fault.fired
    torch.testing.assert_close(result, clean, rtol=1e-4, atol=1e-4)
    (incident,) = guarding.incidents
    assert incident.exact and incident.remedy == "split_batch"
    return incident


@both_forms
@pytest.mark.parametrize("case", CASES)
def test_slices_equal_the_whole(form, case):
    forward, make, how = CASES[case]
    assert how in compare(form, lambda: Model(forward), make, lambda model: model.body[2]).action


def keeps(features, output):
    features["first"] = output


def test_features_that_a_hook_keeps_in_inference_are_whole():
    def run(model, arguments):
        features = {}
        model.body[0].register_forward_hook(lambda module, args, output: keeps(features, output))
        with torch.inference_mode():
            return model(*arguments), features

    compare("block", lambda: Model(lambda m, a: m.body(a)), lambda: (x(),), lambda model: model.body[2], run)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_advances_once(norm):
    def build():
        return nn.Sequential(norm(nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 2))

    assert WHOLE in compare("block", build, lambda: (x(),), lambda model: model[2]).action


def test_an_output_with_a_graph_may_be_changed_in_place():
    def run(model, arguments):
        model(*arguments).relu_().sum().backward()
        return model.body[0].weight.grad

    compare("block", lambda: Model(lambda m, a: m.body(a)), lambda: (x(),), lambda model: model.body[2], run)


def test_autocast_holds_in_the_recomputation():
    model, sizes = Model(lambda m, a: m.body(a)), []
    model.body[2].register_forward_hook(lambda module, args, result: note(sizes, result.itemsize))
    with inject("out_of_memory", layer=model.body[2], max_batch=4), safe_cudnn():
        with torch.autocast("cpu"):
            output = model(x())
        del sizes[:]
        output.float().sum().backward()
    assert (output.dtype, set(sizes)) == (torch.bfloat16, {2})


@both_forms
def test_batch_norm_and_dropout_are_flagged_and_the_statistics_advance_once(form):
    seed()
    model, clean, guarding = convnet(), convnet(), Guarding(form)
    clean.load_state_dict(model.state_dict())
    batch = images()[0]
    clean(batch)
    with inject("out_of_memory", layer=model[7], max_batch=5):
        guarding(lambda: model(batch).sum().backward())
    (incident,) = guarding.incidents
    assert not incident.exact
    assert ["Batch norm" in incident.caveats[0], "Dropout" in incident.caveats[1]] == [True, True]
    assert model[1].num_batches_tracked == model[5].num_batches_tracked == 1
    torch.testing.assert_close(model[1].running_mean, clean[1].running_mean)


def test_backward_uses_the_masks_that_forward_did():
    model = nn.Sequential(nn.Linear(4, 50, bias=False), nn.Dropout(0.5))
    with inject("out_of_memory", layer=model[0], max_batch=4), safe_cudnn():
        output = model(torch.ones(ROWS, 4))
        output.sum().backward()
    torch.testing.assert_close(model[0].weight.grad[:, 0], 2.0 * (output != 0).sum(0))


def test_a_later_block_hears_that_its_slices_are_inexact():
    model = convnet()
    with inject("out_of_memory", layer=model[7], max_batch=5):
        with safe_cudnn():
            model(images()[0])
        with safe_cudnn() as later:
            model(images()[0])
        assert [incident.exact for incident in later.incidents] == [False]
        with pytest.raises(torch.cuda.OutOfMemoryError), safe_cudnn(exact_only=True):
            model(images()[0])


def test_evaluation_with_batch_norm_is_exact():
    def run(model, arguments):
        with torch.no_grad():
            return model.eval()(*arguments)

    compare("block", convnet, lambda: images()[:1], lambda model: model[4], run)


def changes_its_input(m, a):
    return m.body(a.mul_(2))


def changes_weights(m, a):
    m.embed.weight.data.mul_(0.9)
    return m.body(a)


@both_forms
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("forward", "reason"), [(changes_its_input, "in place"), (changes_weights, "weight.data.mul_")]
)
def test_what_cannot_run_again_is_refused(form, inference, forward, reason):
    model, guarding = Model(forward), Guarding(form)
    with (
        torch.inference_mode(inference),
        inject("out_of_memory", layer=model.body[2], max_batch=4),
        pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"),
    ):
        guarding(lambda *args: model(*args), x())
    (incident,) = guarding.incidents
    assert incident.remedy is None and not incident.recovered
    assert reason in incident.action


@both_forms
def test_a_counter_and_a_cache_advance_once(form):
    def warms_up(m, a, cache):
        m.calls += 1
        cache.append(a)
        return m.body(a) * m.calls * len(cache)

    def run(model, arguments):
        model.calls, cache = 0, []
        return model(*arguments, cache), model.calls, cache

    compare(form, lambda: Model(warms_up), lambda: (x(),), lambda model: model.body[2], run)


def test_a_lazy_modules_first_call_is_not_run_again():
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(), nn.Linear(4, 4))
    with inject("out_of_memory", layer=model[2], max_batch=4), pytest.raises(RuntimeError), safe_cudnn() as guard:
        model(x())
    assert "lazy" in guard.incidents[0].action


def test_inexact_slices_after_a_fault_in_backward_need_a_second_call():
    model, guarding = convnet(), Guarding("decorator")
    with inject("out_of_memory", layer=model[5], phase="backward", max_batch=5):
        with pytest.raises(torch.cuda.OutOfMemoryError), safe_cudnn():  # its loss has seen the whole batch's statistics
            model(images()[0]).sum().backward()
        guarding(lambda x: model(x).sum().backward(), images()[0])
    (incident,) = guarding.incidents
    assert incident.replayed and not incident.exact and model[1].num_batches_tracked == 2
