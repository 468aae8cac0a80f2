"""A full GPU raises nothing. `inject` stands for the GPU, and obeys the fallback's limits."""

import contextlib
import gc
import os
import sys
import threading
import types

import pytest
import torch
from torch import nn

from cudnn_guard import cudnn_guard, install, safe_cudnn, torch_private, uninstall
from cudnn_guard.allocator import fallback
from cudnn_guard.environment import host_memory
from cudnn_guard.memory import fragmentation, movable
from cudnn_guard.testing import inject
from tests.memory.jobs import FORMS, stack, survive

pytestmark = pytest.mark.usefixtures("nothing_pinned")
SIZE = 10_000


def small_gpu():
    return inject("out_of_memory", max_bytes=SIZE)


def too_large():
    return torch.ones(SIZE)


def is_served():
    try:
        with small_gpu():
            too_large()
    except torch.cuda.OutOfMemoryError:
        return False
    return True


@contextlib.contextmanager
def installed(**options):
    try:
        yield install(**options)
    finally:
        uninstall()


@pytest.mark.parametrize("guard", [safe_cudnn, installed])
def test_plain_code_goes_on_and_is_reported_once_with_its_place(guard):
    with small_gpu() as fault, guard() as entered:
        kept = [too_large() for _ in range(5)]
        (incident,) = entered.incidents
    assert fault.fired == 5 and sum(kept).sum() == 5 * SIZE and fault.peak_bytes <= SIZE
    assert (incident.remedy, incident.recovered, incident.exact) == ("host_memory", True, True)
    assert f"{__file__}:{too_large.__code__.co_firstlineno + 1}" in incident.action


def test_each_block_hears_of_its_own_overflow_and_a_function_once():
    seen = []
    step = cudnn_guard(too_large, on_incident=seen.append)
    with small_gpu():
        for _ in range(3):
            with safe_cudnn() as guard:
                too_large()
            assert len(guard.incidents) == 1
            step()
    assert len(seen) == 1


def test_a_step_that_works_on_an_earlier_overflow_has_an_incident():
    seen = []
    with small_gpu():
        with safe_cudnn():
            weights = too_large()
        cudnn_guard(weights.sum, on_incident=seen.append)()
    assert [each.remedy for each in seen] == ["host_memory"]


@pytest.mark.parametrize("form", FORMS)
def test_the_call_that_overflows_runs_once(form):
    calls = []

    def build():
        model = stack()()
        model.register_forward_pre_hook(lambda *_: calls.append(0.5))
        return model

    assert survive(build, form, 0.1, steps=1)[0] == ["host_memory"] and len(calls) == 2  # with the clean run's


def test_a_new_guard_hears_that_saved_tensors_wait_on_the_host():
    model, x = stack()(), torch.randn(1, 8, 48, 48)
    with inject("out_of_memory", max_bytes=2**21) as fault:
        for _ in range(8):
            model.zero_grad()
            with safe_cudnn(remedies=["host_memory"]) as guard:
                before = fault.fired
                model(x).sum().backward()
    assert fault.fired == before and [each.remedy for each in guard.incidents] == ["host_memory"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_is_in_no_pass():
    model, x = stack()(), torch.randn(1, 8, 48, 48)
    with inject("out_of_memory", max_bytes=2**21), safe_cudnn():
        output = [model(x) for _ in range(2)]
        if not (child := os.fork()):
            os._exit(len(torch_private.active_modes()) != 1 or torch_private.saves_are_hooked())
        assert os.waitpid(child, 0)[1] == 0 and output


def test_without_a_guard_torch_behaves_as_ever(nothing_pinned):
    with safe_cudnn():
        assert is_served()
    assert not is_served() and not fallback.pinned()


@pytest.mark.parametrize("options", [{"host_memory": 0}, {"host_memory": SIZE}, {"remedies": ["disable_cudnn"]}])
def test_the_stricter_guard_wins_in_its_own_thread(options):
    found = []
    with installed():
        with safe_cudnn(**options), safe_cudnn(host_memory="1GiB"):
            (thread := threading.Thread(target=lambda: found.append(is_served()))).start()
            thread.join()
            found.append(is_served())
        found.append(is_served())
    assert found == [True, False, True]


def test_backward_has_the_limit_of_its_caller():
    weight = too_large().requires_grad_()
    with installed(), small_gpu():
        with safe_cudnn(host_memory=0), pytest.raises(torch.cuda.OutOfMemoryError):
            weight[0].backward()
        weight[0].backward()
    assert weight.grad.sum() == 1


def test_beyond_the_limit_the_error_is_raised_with_a_report(monkeypatch, nothing_pinned):
    monkeypatch.setattr(host_memory, "available", lambda: 20 * SIZE - fallback.pinned())
    kept = []
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught, small_gpu(), safe_cudnn() as guard:
        while True:
            kept.append(too_large())
    assert len(kept) == 2 and [each.recovered for each in guard.incidents] == [True, False]
    assert "of host memory that the guard may take" in caught.value.__notes__[0]


@pytest.mark.parametrize(("limit", "room"), [(None, 1000), (500, 500), (10**9, 1750)])
def test_a_rank_has_its_share_of_what_is_free(monkeypatch, limit, room):
    monkeypatch.setattr(host_memory, "available", lambda: 8000)
    monkeypatch.setattr(fallback._limits, "buffers", 0)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert fallback.room(limit) == room


@pytest.mark.parametrize("options", [{}, {"host_memory": "1GiB"}])
@pytest.mark.parametrize("name", ["lightning.pytorch.tuner.batch_size_scaling", "ultralytics.utils.autobatch"])
def test_a_search_for_the_largest_batch_sees_the_error(name, options):
    search, model = types.FunctionType((lambda work: work()).__code__, {"__name__": name}), stack()()
    with inject("out_of_memory", max_bytes=2**21), safe_cudnn(**options) as guard:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            search(lambda: model(torch.randn(1, 8, 48, 48)))
        assert not guard.incidents[0].recovered and "largest batch" in guard.incidents[0].action
        with pytest.raises(torch.cuda.OutOfMemoryError):
            search(lambda: torch.ones(2**20))
        assert torch.ones(2**20).sum() == 2**20


def test_accelerate_finds_a_batch_that_really_fits():
    utils = pytest.importorskip("accelerate.utils")
    search = utils.find_executable_batch_size(lambda size: len(torch.ones(size)), starting_batch_size=SIZE)
    with small_gpu(), safe_cudnn():
        assert SIZE / 8 <= search() <= SIZE / 4


def test_only_cold_tensors_that_nothing_else_can_reach_may_move():
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
        return types.SimpleNamespace(model=model, optimizer=optimizer, loss=model[:2](torch.ones(3, 8)).sum())

    def may_move(in_use):
        return [torch_private.storage_address(each.storage) for each in movable.find(torch.device("cpu"), True, True)]

    job = build()
    job.view = job.model[2].weight.detach()
    job.capsule = torch.utils.dlpack.to_dlpack(job.model[2].bias.detach())
    job.table = torch.tensor([job.model[3].bias.data_ptr()])
    job.pointers = {"bias": (job.model[4].bias.data_ptr() + 4,)}
    job.batch = torch.ones(3, 8)
    job.second_loss = job.model[0](job.batch).sum()
    gc.collect()
    found, address = may_move(job.model[3].weight), torch_private.storage_id
    state, weight = job.optimizer.state[job.model[4].weight]["momentum_buffer"].untyped_storage(), job.model[4].weight
    assert found.index(torch_private.storage_address(state)) < found.index(address(weight))
    held = (job.model[2].bias, job.model[3].weight, job.model[3].bias, job.model[4].bias, job.batch)
    assert address(job.view) in found and not set(map(address, held)) & set(found)
    if torch_private.CAN_READ_SAVED_TENSOR_HOOKS:
        assert found.index(address(job.loss.grad_fn.next_functions[0][0]._saved_result)) < found.index(address(weight))


@pytest.mark.skipif(sys.platform != "linux", reason="expandable segments need Linux")
def test_the_users_later_allocator_settings_are_kept(monkeypatch):
    settings, holder = ["max_split_size_mb:64"], nn.Identity()
    monkeypatch.setattr(torch_private, "allocator_settings", lambda: settings[-1])
    monkeypatch.setattr(torch_private, "set_allocator_settings", settings.append)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    fragmentation.avoid(holder, torch.device("cuda", 0))
    assert settings[-1].replace(" ", "") == "max_split_size_mb:64,expandable_segments:True"
    settings.append("max_split_size_mb:128")
    del holder
    fragmentation.allow_if_unneeded()
    assert settings[-1].replace(" ", "") == "max_split_size_mb:128,expandable_segments:False"
    settings.append("expandable_segments:False")
    fragmentation.avoid(nn.Identity, torch.device("cuda", 0))
    fragmentation.allow()
    assert settings[-1] == "expandable_segments:False"
