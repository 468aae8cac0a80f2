"""The health check on a GPU that is busy, full, dead or unsupported."""

import contextlib
import time

import pytest
import torch

from cudnn_guard import device_is_healthy
from cudnn_guard.environment import deadline, health
from cudnn_guard.environment.health import Health, check_device
from tests.gpu.faults import BUSY_SECONDS, assert_on_the_device, fill_the_cache, occupy

pytestmark = pytest.mark.gpu


def busy(where, warm):
    if warm:
        assert device_is_healthy()
    stream = health._streams[torch.device("cuda", 0)] if where == "ours" else None
    if stream is None:
        stream = occupy(where)
    else:  # torch's pool has given the program the stream that the check used last
        with torch.cuda.stream(stream):
            occupy("default")
    began = time.monotonic()
    assert check_device(timeout=1) == check_device(timeout=1) == Health(True)
    if warm:  # with nothing left to load, the kernel itself has run
        assert not stream.query() and not deadline.is_stuck("cuda:0")
    else:  # a launch that waits may hold the driver's lock, and a query would then wait too
        assert time.monotonic() - began < BUSY_SECONDS
    # The process now exits with the stream busy, and perhaps with a launch still waiting for it.


WAITS = pytest.mark.xfail(
    reason="if no second stream exists yet, the right answer may come only when the work has ended"
)


@pytest.mark.parametrize(
    ("where", "warm"),
    [pytest.param("default", False, marks=WAITS), ("side", False), ("default", True), ("urgent", True), ("ours", True)],
)
def test_a_busy_stream_is_not_a_dead_gpu(in_a_process, where, warm):
    in_a_process(busy, where, warm, fresh=True)


def one_queue():
    assert device_is_healthy()
    stream = occupy("default")
    occupy("default", 0.1)  # waits at the head of the only hardware queue
    assert check_device(timeout=1) == Health(True)
    assert not stream.query()


def test_streams_that_share_one_hardware_queue(in_a_process):
    in_a_process(one_queue, variables={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


def queued_work():
    source = torch.full((2,), 5.0, device="cuda")
    result = (source + 1).clone()
    torch.cuda.synchronize()
    freed = source + 1
    occupy("default", 3)
    result.copy_(freed)
    del freed  # the allocator may hand its block out again, although the copy has yet to read it
    assert device_is_healthy(timeout=2)
    assert result.tolist() == [6.0, 6.0]


def test_the_check_does_not_write_to_memory_that_queued_work_reads(in_a_process):
    in_a_process(queued_work)


def overdue_at_exit():
    occupy("side", 2)
    with pytest.raises(deadline.Overdue):
        deadline.call("synchronise", torch.cuda.synchronize, 0.5)


def test_a_missed_deadline_does_not_abort_the_process_at_exit(in_a_process):
    in_a_process(overdue_at_exit, fresh=True)


def dead(full, on_side_stream):
    ids, table = torch.tensor([0], device="cuda"), torch.ones(4, 4, device="cuda")
    bad_ids, stream = ids + 99, torch.cuda.Stream() if on_side_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        spare = torch.nn.functional.embedding(ids, table)
    torch.cuda.synchronize()
    held = []
    for size in (2**30, 2**25, 2**21, 2**19, 2**14, 2**9) if full else ():
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    assert device_is_healthy()
    with torch.cuda.stream(stream):
        torch.index_select(table, 0, bad_ids, out=spare)
    time.sleep(1)
    assert "device-side assert" in check_device().error


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.whole_gpu)])
def test_a_device_side_assert_is_found(in_a_process, full, on_side_stream):
    in_a_process(dead, full, on_side_stream)


def dead_before_any_check():
    assert_on_the_device()
    assert "device-side assert" in check_device().error


def test_the_first_check_of_a_process_finds_a_dead_context(in_a_process):
    in_a_process(dead_before_any_check)


def cached():
    kept = torch.ones(2, device="cuda")
    fill_the_cache()
    reserved = torch.cuda.memory_reserved()
    assert device_is_healthy()
    assert (torch.cuda.memory_reserved(), kept.tolist()) == (reserved, [1.0, 1.0])


@pytest.mark.whole_gpu
def test_the_check_leaves_the_allocators_cache_alone(in_a_process):
    in_a_process(cached)


def no_kernel_image():
    assert "no kernel image" in check_device(timeout=120).error  # before CUDA has started
    assert "no kernel image" in check_device(timeout=120).error


def test_a_build_without_code_for_the_gpu_is_not_healthy(in_a_process):
    in_a_process(no_kernel_image, variables={"CUDA_FORCE_PTX_JIT": "1"})
