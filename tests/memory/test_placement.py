"""Weights, optimizer state and collected outputs make way, on a simulated GPU."""

import contextlib
import copy
import gc
import socket
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from cudnn_guard import Rescue, safe_cudnn
from cudnn_guard.allocator import fallback
from cudnn_guard.memory import movable, optimizer_step, reserve
from cudnn_guard.testing import inject

MIB = 2**20


def mlp(depth=8):
    """Each weight has a megabyte."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(depth)))


def on_host(tensors):
    return [fallback.holds(each.untyped_storage()) for each in tensors]


def test_the_optimizers_state_goes_before_weights_and_then_nothing_overflows():
    def train(guard):
        model, fired = mlp(), []
        optimizer, x = torch.optim.AdamW(model.parameters(), foreach=True), torch.ones(2, 512)
        with guard:
            for _ in range(6):
                model(x).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                fired.append(fault.fired)
        state = [each[key] for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        return [*model.parameters(), *state], fired

    with inject("out_of_memory", max_bytes=2**40) as fault:
        clean = torch.stack(train(contextlib.nullcontext())[0])
    with inject("out_of_memory", max_bytes=26 * MIB) as fault:
        found, fired = train(safe_cudnn())
        assert not any(on_host(found[:8])) and sum(on_host(found[8:])) >= 6
    torch.testing.assert_close(torch.stack(found), clean, rtol=0, atol=0)
    assert fired[0] and fired[-1] == fired[2]


def test_weights_make_way_with_their_views_and_come_back_when_there_is_room():
    with inject("out_of_memory", max_bytes=20 * MIB) as fault, safe_cudnn(), torch.no_grad():
        ballast, model = torch.ones(3 * MIB), mlp(12)
        held, x = {"state": model.state_dict(), "ballast": ballast}, torch.ones(1, 1024, 512)
        del ballast
        outputs = [model(x).sum() for _ in range(4)]
        before = fault.fired
        assert all(torch.equal(each, model(x).sum()) for each in outputs) and fault.fired == before
        assert 4 < sum(on_host(model.parameters())) < 12
        assert on_host(held["state"].values()) == on_host(model.parameters())
        del held["ballast"]
        assert all(torch.equal(outputs[0], model(x).sum()) for _ in range(8))
        assert not any(on_host(model.parameters())) and fault.fired == before


def test_outputs_that_pile_up_and_a_model_that_is_not_called_go_first():
    with inject("out_of_memory", max_bytes=10 * MIB), safe_cudnn(), torch.no_grad():
        busy, rare, x, outputs = mlp(4), mlp(4), torch.ones(1, 512, 512), []
        for _ in range(8):
            outputs.append(busy(busy(busy(busy(x)))))
        assert any(on_host([*rare.parameters()])) and any(on_host(outputs)) and not any(on_host(busy.parameters()))
    assert all(torch.equal(each, outputs[0]) for each in outputs)


def test_looking_for_tensors_keeps_none_alive():
    gc.disable()
    try:
        ballast = torch.ones(8)
        ref = weakref.ref(ballast)
        for _ in range(2):
            movable.find(torch.device("cpu"), saved=True, lasting=True)
        del ballast
        assert ref() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("is_a_librarys", [True, False])
def test_only_a_thread_that_may_use_tensors_keeps_them_in_place(is_a_librarys):
    near, far = socket.socketpair()
    with near, far, far.makefile("rb") as file:
        thread = threading.Thread(target=file.readline if is_a_librarys else lambda: far.recv(1))
        thread.start()
        with inject("out_of_memory", max_bytes=8 * MIB), safe_cudnn(), torch.no_grad():
            model = mlp()
            for _ in range(3):
                model(torch.ones(1, 512, 512))
            moved = any(on_host(model.parameters()))
        near.send(b"\n")
        thread.join()
    assert moved == is_a_librarys


OPTIMIZERS = {
    **{name: {} for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "Adafactor")},
    "Adam": {"amsgrad": True},
    "AdamW": {"fused": True},
    "RMSprop": {"centered": True, "momentum": 0.9},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if hasattr(torch.optim, name)])
def test_a_step_in_chunks_on_copies_is_the_same_step(name):
    def train(model):
        options = {"foreach": "fused" not in OPTIMIZERS[name], **OPTIMIZERS[name]}
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2, 8)).square().sum().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"], [each.grad for each in model.parameters()]

    def is_on_host(tensor):
        """Any that is no copy."""
        staged.append(tensor)
        return len(staged) % 2 == 1

    model, staged = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))), []
    clean = train(copy.deepcopy(model))
    with (
        inject("out_of_memory", max_bytes=2**40),
        mock.patch.multiple(reserve, is_on_host=is_on_host, chunk_bytes=lambda _: 3000),
        mock.patch.object(optimizer_step.chunking, "has_overflowed", True),
    ):
        optimizer_step.chunking.begin()
        try:
            found = train(model)
        finally:
            optimizer_step.chunking.end()
    torch.testing.assert_close(found, clean, rtol=0, atol=0)
    assert bool(staged) == (name != "Adafactor")  # which sorts its groups anew


def test_a_rescue_keeps_nothing_in_place_and_saves_what_has_moved(tmp_path):
    def train(steps):
        for _ in range(steps):
            model(torch.ones(2, 512)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    def start():
        return (model := mlp()), torch.optim.AdamW(model.parameters(), foreach=True)

    model, optimizer = start()
    train(4)
    clean = optimizer.state_dict()["state"]
    with inject("out_of_memory", max_bytes=26 * MIB), mock.patch.object(fallback, "move", wraps=fallback.move) as move:
        model, optimizer = start()
        rescue = Rescue(tmp_path, {"model": model, "optimizer": optimizer}, every=1)
        rescue.restore()
        with pytest.raises(KeyError), safe_cudnn(rescue=rescue):
            train(5)  # a step is copied when the next one begins
            raise KeyError
    model, optimizer = start()
    assert move.called and Rescue(tmp_path, {"model": model, "optimizer": optimizer}).restore() == 4
    torch.testing.assert_close(optimizer.state_dict()["state"], clean, rtol=0, atol=0)
    del rescue
    gc.collect()  # or it would write at exit


@pytest.mark.parametrize("long_steps", [[2], [2, 4]])
def test_one_long_batch_moves_no_state_but_a_second_overflow_does(long_steps):
    with inject("out_of_memory", max_bytes=20 * MIB) as fault, safe_cudnn(remedies=["host_memory"]):
        model = mlp(4)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for step in range(7):
            model(torch.ones(1, 2048 * (1 + step // 4) if step in long_steps else 8, 512)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        moved = any(on_host(each["exp_avg"] for each in optimizer.state.values()))
    assert fault.fired and moved == (len(long_steps) > 1)
