"""A call's idle tensors make way for its busy ones, on a simulated GPU."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

from cudnn_guard import safe_cudnn
from cudnn_guard.memory import eviction, idle, placement, rates, reclaim
from cudnn_guard.memory.reserve import is_on_host
from cudnn_guard.testing import inject

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="a build for the CPU does not count users before")

CPU = torch.device("cpu")
SIZE = 4 * 64 * 64  # bytes


class Skips(nn.Module):
    """Keeps a tensor from each layer until the end, as a U-Net or a key-value cache does."""

    def __init__(self, touch=lambda skip: None):
        super().__init__()
        self.layers, self.touch = nn.ModuleList(nn.Linear(64, 64) for _ in range(12)), touch

    def forward(self, x):
        skips, held = [], []
        for layer in self.layers:
            skips.append(x := layer(x).sin())
            held.append(self.touch(x) if len(skips) == 1 else None)
        places = [is_on_host(each) for each in skips]
        return sum(skips), places


def run(model, calls=4, mode=torch.no_grad):
    """Where the last call's tensors were, and how often each call has overflowed."""
    x, fired = torch.randn(1, 64, 64), []
    with mode():
        expected, _ = model(x)
        with inject("out_of_memory", max_bytes=8 * SIZE) as fault, safe_cudnn() as guard:
            for _ in range(calls):
                before, (found, places) = fault.fired, model(x)
                assert torch.equal(found, expected)
                fired.append(fault.fired - before)
                del found
    assert fired[0] and {each.remedy for each in guard.incidents} == {"host_memory"}
    return places, fired


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_oldest_tensors_go_and_nothing_overflows(mode):
    places, fired = run(Skips(), 12, mode)
    assert places == sorted(places, reverse=True) and 4 <= sum(places) <= 7 and not any(fired[1:])


def test_a_tensor_that_is_used_again_and_again_stays():
    class Conditioned(Skips):
        def forward(self, x):
            condition, skips = x.cos(), []
            for layer in self.layers:
                skips.append(x := layer(x + condition))
            places = [is_on_host(condition), is_on_host(skips[0])]
            return sum(skips), places

    assert run(Conditioned())[0] == [False, True]


@torch.library.custom_op("test_eviction::look", mutates_args=())
def look(x: torch.Tensor) -> None:
    pass


def as_a_gradient(tensor):
    holder = torch.empty((), device=tensor.device).expand_as(tensor)
    holder.grad = tensor
    return holder


HOLDERS = {
    "its address": lambda x: x.data_ptr(),
    "a view's address": lambda x: x[0, 1].data_ptr(),
    "its storage's address": lambda x: x.untyped_storage().data_ptr(),
    "a DLPack capsule": to_dlpack,
    "a capsule of a view": lambda x: to_dlpack(x[0]),
    "NumPy": lambda x: x.numpy(),
    "an owner in C++": as_a_gradient,
    "an extension's operation": look,
}


@pytest.mark.parametrize("touch", HOLDERS.values(), ids=HOLDERS)
def test_what_may_be_known_by_its_address_stays(touch):
    assert run(Skips(touch))[0][:2] == [False, True]


def test_views_in_python_go_along():
    assert run(Skips(lambda x: (x[0], x.mT, x.detach())))[0][0]


def test_a_buffer_that_is_only_allocated_stays():
    class Buffered(Skips):
        def forward(self, x):
            buffers = torch.zeros(64, 64), torch.empty_like(x), x.new_ones(64, 64)
            found, places = super().forward(x)
            return found, [any(map(is_on_host, buffers)), places[0]]

    assert run(Buffered())[0] == [False, True]


def test_nothing_moves_while_another_thread_is_at_work():
    ends = threading.Lock()
    with ends:
        (thread := threading.Thread(target=lambda: ends.acquire())).start()
        places, fired = run(Skips())
    thread.join()
    assert all(fired) and not places[0] and places[-1]


def test_it_ends_once_there_is_room_and_leaves_torch_as_it_was():
    def note_modes(*_):
        modes.append(bool(idle._modes))

    model, x, modes = Skips(), torch.randn(1, 64, 64), []
    model.layers[0].register_forward_hook(note_modes)
    with torch.no_grad(), inject("out_of_memory", max_bytes=8 * SIZE) as fault, safe_cudnn():
        for number in range(12):
            fault.active = number < 4
            model(x)
    assert all(modes[1:4]) and not any(modes[-3:]) and "data_ptr" not in vars(torch.Tensor)


def test_it_ends_where_python_costs_more_than_the_bus(monkeypatch):
    monkeypatch.setattr(rates, "_SIMULATED", rates._TYPICAL)
    places, fired = run(Skips(), 8)
    assert not any(fired[1:4]) and all(fired[4:]) and places[-1]


def test_a_larger_input_does_not_have_to_overflow_first():
    model, fired = Skips(), []
    with torch.no_grad(), inject("out_of_memory", max_bytes=10 * SIZE) as fault, safe_cudnn():
        for rows in (64, 64, 140):
            model(torch.ones(1, rows, 64))
            fired.append(fault.fired)
    assert 0 < fired[0] == fired[-1]


def test_other_sizes_run_plainly_if_nothing_has_ever_been_evicted():
    model, modes = nn.Linear(64, 64), []
    model.register_forward_hook(lambda *_: modes.append(bool(idle._modes)))
    with torch.no_grad(), inject("out_of_memory", max_bytes=SIZE // 2) as fault, safe_cudnn():
        for rows in (64, 64, 256, 1024):
            model(torch.ones(1, rows, 64))
    assert fault.fired >= 4 and modes == [False, True, False, False]


def test_its_own_failure_changes_nothing(monkeypatch, logs):
    monkeypatch.setattr(placement, "move_out_now", lambda _: 1 / 0)
    assert all(run(Skips())[1]) and any("moving idle tensors" in line for line in logs)


def test_inductors_buffers_go_in_the_order_in_which_they_are_needed_last(monkeypatch):
    """The first product is needed last, the second is read again at once, and the input is not the call's own."""

    def products(x):
        first, second = x @ x, x.T @ x
        wide = second @ columns
        return first, wide @ columns.T, second @ second

    def move(storages):
        moved.append([each.data_ptr() for each in storages])
        return False

    x, columns, moved = torch.randn(64, 64), torch.randn(64, 256), []
    expected = (compiled := torch.compile(products))(x)
    monkeypatch.setattr(reclaim, "held_in_a_call", lambda *_: SIZE // 2)
    monkeypatch.setattr(reclaim, "limit_of", lambda _: 4 * SIZE)
    monkeypatch.setattr(placement, "move_out_now", move)
    with idle.GeneratedCode(eviction.Eviction(eviction.EvictionHistory(), CPU)).evicting():
        found = [compiled(x) for _ in range(2)]
    assert moved == [[each[0].data_ptr()] for each in found]
    torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0)


def test_a_batch_is_not_split_where_its_results_alone_do_not_fit():
    class Cache(Skips):
        def forward(self, x):
            return [x := layer(x).sin() for layer in self.layers]

    model, x, fired = Cache(), torch.randn(8, 8, 64), []
    with torch.no_grad():
        expected = model(x)
        with inject("out_of_memory", max_bytes=8 * SIZE) as fault, safe_cudnn() as guard:
            for _ in range(4):
                assert all(map(torch.equal, model(x), expected))
                fired.append(fault.fired)
    assert 0 < fired[0] == fired[-1] and {each.remedy for each in guard.incidents} == {"host_memory"}
