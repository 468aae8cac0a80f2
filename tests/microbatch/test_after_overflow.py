"""Once host memory has carried a call, later ones run in micro-batches, but only where that is exact and harmless."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.engine import retry
from cudnn_guard.remedies import host_memory
from cudnn_guard.testing import inject
from tests.microbatch.test_budgets import peak
from tests.training import note, seed


@pytest.fixture(autouse=True)
def _with_host_memory(_only_slices, monkeypatch):
    monkeypatch.setitem(retry.remedies, "host_memory", host_memory)


class Wide(nn.Module):
    def __init__(self, middle=lambda hidden: hidden):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(4, 2048), nn.Linear(2048, 4), middle
        self.rows = array("i")  # a list would be state of the model, and be restored

    def forward(self, x):
        note(self.rows, len(x))
        return self.last(self.middle(self.first(x).tanh()))


def serve(model, batch, share, calls=6):
    """The remedies that were reported, and whether the last call has overflowed."""
    with torch.no_grad():
        seed()
        expected, needed = peak(lambda: [model(batch) for _ in range(calls)])
        seed()
        with inject("out_of_memory", max_bytes=int(share * needed)) as fault, safe_cudnn() as guard:
            found = [model(batch) for _ in range(calls - 1)]
            fired = fault.fired
            found.append(model(batch))
    assert fired and all(incident.recovered and incident.exact for incident in guard.incidents)
    torch.testing.assert_close(found, expected)
    return {incident.remedy for incident in guard.incidents}, fault.fired > fired


@pytest.mark.parametrize(("share", "rows"), [(0.7, 128), (0.3, 64)])
@pytest.mark.parametrize("earlier_graph", ["alive", "ended"])
def test_inference_settles_on_micro_batches(share, rows, earlier_graph):
    model = Wide()
    with safe_cudnn():
        output = model(torch.ones(1, 4))  # for which no backward pass comes
        output = output if earlier_graph == "alive" else None
        assert serve(model, torch.randn(256, 4), share) == ({"host_memory", "split_batch"}, False)
    assert model.rows[-1] == rows


def test_a_batch_of_one_is_not_probed():
    model = Wide()
    assert serve(model, torch.randn(1, 256, 4), 0.7) == ({"host_memory"}, True)
    assert len(model.rows) == 12


def test_a_model_with_a_side_effect_runs_whole_and_once_and_is_probed_once():
    stats = SimpleNamespace(rows=[])
    model = Wide(lambda hidden: stats.rows.append(len(hidden)) or hidden)
    assert serve(model, torch.randn(256, 4), 0.7) == ({"host_memory"}, True)
    assert stats.rows == [256] * 12 and len(model.rows) == 13


@pytest.mark.parametrize("middle", [lambda h: h - h.mean(0), lambda h: F.dropout(h)], ids=["mixes", "dropout"])
def test_inexact_micro_batches_are_never_adopted(middle):
    assert serve(Wide(middle), torch.randn(256, 4), 0.7) == ({"host_memory"}, True)


def test_it_does_not_go_back_to_whole_batches_that_only_host_memory_would_hold():
    model, batch = Wide().requires_grad_(False), torch.randn(256, 4)
    with torch.no_grad(), inject("out_of_memory", max_bytes=3 * 2**20), safe_cudnn() as guard:
        for _ in range(40):
            model(batch)
    assert [incident.remedy for incident in guard.incidents] == ["host_memory", "split_batch"]
    assert set(model.rows[-6:]) == {128}


@pytest.mark.parametrize("has_a_meter", [False, True])
def test_a_step_accumulates_unless_it_has_a_side_effect(has_a_meter):
    model, x, y, meter, incidents = Wide(), torch.randn(256, 4), torch.randint(4, (256,)), [], []

    def step(x, y):
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if has_a_meter:
            meter.append(len(x))
        return loss.detach()

    def run(step):
        return step(x, y), model.first.weight.grad

    expected, needed = peak(lambda: run(step))
    guarded = cudnn_guard(step, accumulate="mean", on_incident=incidents.append)
    with inject("out_of_memory", max_bytes=int(0.7 * needed)) as fault:
        for _ in range(4):
            torch.testing.assert_close(run(guarded), expected)
    assert fault.fired and meter == [256] * 5 * has_a_meter
    assert ("split_batch" in {incident.remedy for incident in incidents}) != has_a_meter
    assert model.rows[-1] == (256 if has_a_meter else 128)


def test_a_servers_small_call_is_not_blamed_for_what_its_large_ones_hold():
    model, batch = Wide(), torch.randn(256, 4)
    infer = torch.no_grad()(model.__call__)
    expected = infer(batch)
    with inject("out_of_memory", max_bytes=6 * 2**20) as fault, safe_cudnn() as guard:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(infer, batch).result()
        held = torch.ones(6 * 2**20 - 100_000, dtype=torch.uint8)  # as by that call, were it still running
        infer(batch[:8])
        del held
        torch.testing.assert_close(infer(batch), expected)
    assert fault.fired and {each.remedy for each in guard.incidents} == {"host_memory"} and model.rows[-1] == 256
