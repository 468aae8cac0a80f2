"""A rollback never undoes what another thread has done."""

import contextlib
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import reduction, resource_sharer

import pytest
import torch
from torch import nn
from tqdm import tqdm

from cudnn_guard import safe_cudnn
from cudnn_guard.state import threads
from cudnn_guard.testing import inject
from tests.endings import ROWS, Net
from tests.training import SLICES, note


@contextlib.contextmanager
def worker(job):
    """Gives a function that has another thread do the job once, and waits for that."""
    requests = queue.Queue()

    def serve():
        while requests.get():
            job()
            requests.task_done()

    thread = threading.Thread(target=serve, name="helper")
    thread.start()
    try:
        yield lambda: (requests.put(True), requests.join())
    finally:
        requests.put(False)
        thread.join()


def short_of_memory(net):
    return inject("out_of_memory", layer=net.last, max_batch=5)


@pytest.mark.parametrize("draws", [False, True])
def test_its_random_numbers_are_not_drawn_again(draws):
    drawn, batch = [], torch.randn(ROWS, 8)
    with worker(lambda: drawn.append((torch.rand(1).item(), random.random()))) as meanwhile:
        net = Net(lambda net, hidden: note([], meanwhile) or net.drop(hidden), drop=nn.Dropout(0.5 * draws))
        with short_of_memory(net) as fault, safe_cudnn(remedies=SLICES) as guard, torch.no_grad():
            with pytest.raises(torch.cuda.OutOfMemoryError) if draws else contextlib.nullcontext():
                output = net(batch)
            meanwhile()
        assert fault.fired and all(len(set(column)) == len(drawn) for column in zip(*drawn, strict=True))
        assert "another thread (helper)" in guard.incidents[0].action if draws else torch.allclose(output, net(batch))


def test_its_entries_in_a_shared_model_stay():
    def serves(net, hidden):
        net.served.append(len(hidden))
        if len(hidden) == ROWS:
            note([], meanwhile)
        return hidden

    net = Net(serves, served=[])
    with (
        worker(lambda: net(torch.ones(1, 8))) as meanwhile,
        pytest.raises(torch.cuda.OutOfMemoryError),
        safe_cudnn(remedies=SLICES),
        net.last.register_forward_pre_hook(raises_for_the_whole_batch),
    ):
        net(torch.ones(ROWS, 8))
    assert net.served == [ROWS, 1]


def raises_for_the_whole_batch(module, args):
    if len(args[0]) == ROWS:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


def test_a_progress_bars_thread_is_no_obstacle():
    net = Net(lambda net, hidden: net.drop(hidden), drop=nn.Dropout())
    with tqdm(total=1), inject("out_of_memory", layer=net.last, times=1) as fault, safe_cudnn(remedies=SLICES):
        assert threading.active_count() > 1
        torch.manual_seed(0)
        output = net(torch.ones(ROWS, 8))
    torch.manual_seed(0)
    assert fault.fired and torch.equal(output, net(torch.ones(ROWS, 8)))


@pytest.mark.skipif(not threads._HAS_EXACT_CLOCKS, reason="needs the threads' CPU clocks")
@pytest.mark.parametrize("has_a_job", [False, True])
def test_nor_is_a_pool_unless_it_works_meanwhile(has_a_job):
    def rest(job):
        pool.submit(job).result()
        while threads.are_others_running():
            time.sleep(0.01)
        time.sleep(0.05)

    def drops(net, hidden):
        note([], lambda: has_a_job and rest(partial(torch.rand, 1)))
        return net.drop(hidden)

    net = Net(drops, drop=nn.Dropout())
    with ThreadPoolExecutor(1, "pool") as pool:
        rest(int)
        torch.manual_seed(0)
        ending = pytest.raises(torch.cuda.OutOfMemoryError) if has_a_job else contextlib.nullcontext()
        with inject("out_of_memory", layer=net.last, times=1) as fault, safe_cudnn(remedies=SLICES) as guard, ending:
            output = net(torch.ones(ROWS, 8))
    torch.manual_seed(0)
    assert fault.fired
    assert "(pool_0)" in guard.incidents[0].action if has_a_job else torch.equal(output, net(torch.ones(ROWS, 8)))


def test_nor_is_the_one_that_hands_tensors_to_other_processes():
    reduction.ForkingPickler.dumps(torch.ones(4))
    try:
        assert any("_serve" in thread.name for thread in threading.enumerate())
        assert not threads.are_others_running()
    finally:
        resource_sharer.stop()
