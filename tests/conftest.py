import pytest
import torch
from loguru import logger

from cudnn_guard import torch_private
from cudnn_guard.ops import catalogue, kernels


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
def _no_kernels_from_other_tests():
    """They would stay for good, and cure faults that a later test means for another mechanism."""
    yield
    if kernels.guard_convolutions.cache_info().currsize:
        kernels.guard_convolutions.cache_clear()
        for _ in catalogue.CONVOLUTION_KERNELS:
            torch_private._libraries.pop()._destroy()


@pytest.fixture
def logs():
    """The text of each log record."""
    records = []
    sink = logger.add(lambda message: records.append(message.record["message"]), level="INFO")
    yield records
    logger.remove(sink)
