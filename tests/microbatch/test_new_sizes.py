"""What has been learnt at one size serves the next, as far as it holds there."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.engine import retry
from cudnn_guard.microbatch import specs
from cudnn_guard.remedies import host_memory
from cudnn_guard.testing import inject
from tests.microbatch.test_after_overflow import Wide
from tests.training import note

ROW = 2 * 2048 * 4  # the bytes that `Wide` needs for each position


@pytest.fixture
def probes(monkeypatch):
    """The shape of the input at each."""
    found, probe = [], specs.probe

    def noted(module, arguments, scope):
        note(found, tuple(arguments[0][0][0].shape if isinstance(arguments[0][0], list) else arguments[0][0].shape))
        return probe(module, arguments, scope)

    monkeypatch.setattr(specs, "probe", noted)
    return found


@pytest.fixture
def with_host_memory(_only_slices, monkeypatch):
    monkeypatch.setitem(retry.remedies, "host_memory", host_memory)


def small_gpu(positions):
    return inject("out_of_memory", max_bytes=positions * ROW)


@torch.no_grad()
def serve(model, shapes, positions=100, **options):
    """How often the fault has struck after each call."""
    batches, fired = [torch.randn(*shape, 4) for shape in shapes], []
    expected = list(map(model, batches))
    with small_gpu(positions) as gpu, safe_cudnn(**options) as guard:
        for batch, wanted in zip(batches, expected, strict=True):
            torch.testing.assert_close(model(batch), wanted)
            fired.append(gpu.fired)
    assert fired[0] and all(each.exact for each in guard.incidents)
    return fired


def test_new_lengths_and_batches_neither_fail_nor_are_probed(probes):
    model = Wide()
    fired = serve(model, [(16, 10), *((16, n) for n in (11, 9, 14, 19, 7)), (24, 10), (13, 12), (4, 10)], host_memory=0)
    assert fired[0] == fired[-1] and probes == [(16, 10, 4)]
    assert model.rows[-1] == 4


def test_the_same_after_an_overflow(probes, with_host_memory):
    fired = serve(Wide(), [(16, length) for length in range(10, 20)])
    assert fired[0] == fired[-1] and probes == [(16, 11, 4)]


def test_gradients_at_a_new_length(probes):
    model, batches = Wide(), [torch.randn(16, length, 4) for length in (10, 12, 9)]

    def gradient(batch):
        return torch.autograd.grad(model(batch).square().mean(), model.first.weight)

    expected = list(map(gradient, batches))
    with small_gpu(100), safe_cudnn(host_memory=0) as guard:
        torch.testing.assert_close(list(map(gradient, batches)), expected)
    assert len(guard.incidents) == len(probes) == 1


def test_a_step_accumulates_at_a_new_length():
    def step(x):
        model.zero_grad()
        model(x).square().mean().backward()

    def run(step):
        return [(step(batch), model.first.weight.grad)[1] for batch in batches]

    model, batches, incidents = Wide(), [torch.randn(16, length, 4) for length in (10, 12, 9, 20)], []
    expected = run(step)
    with small_gpu(150):
        found = run(cudnn_guard(step, accumulate="mean", host_memory=0, on_incident=incidents.append))
    torch.testing.assert_close(found, expected)
    assert [each.remedy for each in incidents] == ["split_batch"]


def in_groups(hidden, size=20, pad=True):
    """Across the rows, unless a row is a whole number of groups."""
    flat = hidden.flatten(0, 1)
    groups = F.pad(flat, (0, 0, 0, -len(flat) % size * pad)).view(-1, size, flat.shape[1])
    return groups.flip(1).flatten(0, 1)[: len(flat)].view_as(hidden)


@pytest.mark.parametrize(
    ("middle", "shape"),
    [
        (lambda h: h - h.mean(0) if h.shape[1] > 10 else h, (16, 11)),
        (lambda h: 2 * h if h.shape[0] * h.shape[1] > 170 else h, (16, 11)),
        (lambda h: 2 * h if len(h) == 17 else h, (17, 10)),
        (lambda h: in_groups(h, 10), (16, 11)),
        (lambda h: in_groups(h, 5, pad=False), (15, 11)),
    ],
    ids=["mixes longer rows", "an amount of work", "one size of batch", "padded groups", "fails on a part"],
)
def test_a_size_that_behaves_otherwise_runs_whole(middle, shape, with_host_memory):
    model = Wide(middle)
    serve(model, [(16, 10)] * 3 + [shape])
    assert model.rows[-1] == shape[0]


def test_a_side_effect_at_a_new_length_happens_once(with_host_memory):
    seen = SimpleNamespace(rows=[])
    model = Wide(lambda hidden: (hidden.shape[1] > 10 and seen.rows.append(len(hidden))) or hidden)
    serve(model, [(16, 10)] * 3 + [(16, 11)])
    assert seen.rows == [16, 16]  # the first is the clean call's


def test_a_model_that_must_run_whole_is_not_probed_at_each_larger_size(probes, with_host_memory):
    serve(Wide(lambda hidden: hidden - hidden.mean(0)), [(16, length) for length in range(10, 15)])
    assert len(probes) == 1


def test_an_inexact_plan_is_not_taken_to_a_size_that_fits():
    model = Wide(nn.BatchNorm1d(10))
    with torch.no_grad(), small_gpu(150), safe_cudnn(host_memory=0) as guard:
        model(torch.randn(16, 10, 4))
        model(torch.randn(9, 10, 4))
    assert not guard.incidents[0].exact and model.rows[-1] == 9


def test_it_grows_back_although_no_size_comes_twice():
    model = Wide()
    with torch.no_grad(), small_gpu(500) as gpu, safe_cudnn(host_memory=0):
        for length in range(200, 236):
            model(torch.randn(4, length, 4))
            gpu.active = False
    assert gpu.fired and model.rows[-1] == 4


@pytest.mark.parametrize("as_a_list", [False, True])
def test_a_batch_of_one_fails_without_a_probe(as_a_list, probes):
    class Detector(Wide):
        def forward(self, images):
            return super().forward(images[0])

    model, image = Detector(), torch.randn(3, 50, 4)
    with (
        torch.no_grad(),
        small_gpu(100),
        pytest.raises(torch.cuda.OutOfMemoryError),
        safe_cudnn(host_memory=0) as guard,
    ):
        model([image] if as_a_list else image[None])
    assert not probes and specs.ONE_ROW in guard.incidents[0].action


def test_counts_that_cannot_fit_are_left_out():
    (fired,) = serve(Wide(), [(256, 2)], positions=9, host_memory=0)
    assert fired <= 6  # twice whole, and not in 2, 3, 4, 6, 8, 12, 16 or 24 micro-batches


def test_a_call_that_fits_nowhere_gives_up_after_a_few_runs():
    model = Wide()
    with small_gpu(10), pytest.raises(torch.cuda.OutOfMemoryError), safe_cudnn(host_memory=0):
        model(torch.randn(256, 64, 4))
    assert len(model.rows) <= 14
