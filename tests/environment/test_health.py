import threading

import pytest
import torch

from cudnn_guard.environment import health
from cudnn_guard.environment.health import Health, check_device, device_is_healthy


def fail_with(monkeypatch, text):
    def launch(device):
        raise RuntimeError(text)

    monkeypatch.setattr(health, "_launch", launch)


def test_a_working_device_is_healthy_and_the_check_leaves_no_trace():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        assert check_device() == Health(True)
    assert device_is_healthy("cpu") is True
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("text", ["device-side assert triggered", "no kernel image is available"])
def test_a_device_that_launches_nothing_is_not(monkeypatch, text):
    fail_with(monkeypatch, f"CUDA error: {text}")
    assert check_device() == Health(False, f"RuntimeError: CUDA error: {text}")


@pytest.mark.parametrize("text", ["CUDA out of memory. Tried to allocate 2.00 MiB", "CUDA error: out of memory"])
def test_a_full_device_is_alive(monkeypatch, text):
    fail_with(monkeypatch, text)
    assert device_is_healthy()


def test_a_hung_device_misses_the_deadline_and_costs_one_thread(monkeypatch):
    released, launches = threading.Event(), []
    monkeypatch.setattr(health, "_launch", lambda device: (launches.append(device), released.wait()))
    try:
        answers = [check_device("cpu", timeout=0.02) for _ in range(3)]
    finally:
        released.set()
    assert all(not answer.healthy and "timed out" in answer.error for answer in answers)
    assert device_is_healthy("cpu")
    assert len(launches) == 2


def test_nothing_is_launched_during_graph_capture(monkeypatch):
    fail_with(monkeypatch, "launched")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert health.is_capturing()
    assert device_is_healthy()


def test_a_gpu_that_does_not_exist_is_not_healthy():
    assert not device_is_healthy(100)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"device": "gpu"}, ValueError),
        ({"device": -1}, ValueError),
        ({"device": True}, TypeError),
        ({"timeout": 0}, ValueError),
        ({"timeout": float("nan")}, ValueError),
        ({"timeout": "1"}, TypeError),
    ],
)
def test_bad_arguments_are_named(arguments, error):
    with pytest.raises(error, match=f"{next(iter(arguments))} must be"):
        device_is_healthy(**arguments)
