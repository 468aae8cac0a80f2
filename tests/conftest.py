import os
import threading

import pytest
import torch
from loguru import logger

from cudnn_guard import torch_private
from cudnn_guard.engine import summary
from cudnn_guard.holders import program
from cudnn_guard.memory import overflow
from cudnn_guard.state import device_memory, threads


def pytest_configure():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each subprocess compiles the package anew
    device_memory._SHARE_FOR_COLLECTING = 0.02  # faults never stop here, so collecting would take a fifth of the time


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _one_thread():
    """The models are tiny, and the tests run side by side."""
    torch.set_num_threads(1)
    torch.backends.cuda.enable_cudnn_sdp(True)  # the default, but for torch 2.4


@pytest.fixture(autouse=True)
def _nothing_compiled():
    """The guard watches less in a process that has compiled anything."""
    yield
    if torch_private.compiled_frames():
        torch.compiler.reset()


@pytest.fixture(autouse=True)
def _no_threads_of_earlier_tests():
    """Any thread of the program's keeps the guard from restoring its generators."""
    left, is_ours = set(threading.enumerate()) - {threading.current_thread()}, threads._is_ours
    with pytest.MonkeyPatch.context() as patch:
        if threads.are_others_running():
            patch.setattr(threads, "_is_ours", lambda thread: thread in left or is_ours(thread))
        yield


@pytest.fixture(autouse=True)
def _no_history():
    """Each test is a process of its own to `summary()` and to `Incident.step`."""
    yield
    summary.start_over()
    overflow.pending.clear()


@pytest.fixture(autouse=True)
def _no_variables_of_other_tests():
    """A report names what the program holds. Here that is one test, without pytest and the other modules."""
    stacks = program._stacks

    def from_the_test(frames):
        names = [each.f_code.co_name for each in frames]
        return frames[names.index("pytest_pyfunc_call") + 1 :] if "pytest_pyfunc_call" in names else frames

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "_globals", list)
        patch.setattr(program, "_stacks", lambda failed: map(from_the_test, stacks(failed)))
        yield


@pytest.fixture
def has_known_bug():
    """Whether the doctor must warn of the installed cuDNN or torch, even with no GPU."""
    return 90800 <= (torch.backends.cudnn.version() or 0) < 91500 or torch.__version__.startswith("2.5.0")


@pytest.fixture
def logs():
    """The text of each log record."""
    records = []
    sink = logger.add(lambda message: records.append(message.record["message"]), level="INFO")
    yield records
    logger.remove(sink)
