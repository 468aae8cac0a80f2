"""The allocator's fallback on a real GPU, in code that has no model call to run again."""

import copy
import ctypes
import gc
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard, install, safe_cudnn, torch_private
from cudnn_guard.allocator import fallback, trial
from cudnn_guard.memory import placement
from tests.benchmark.memory import capped
from tests.gpu.faults import occupy

pytestmark = pytest.mark.gpu
MIB = 2**20


def block(size):
    return torch.ones(size * MIB // 4, device="cuda")


def is_on_host(tensor):
    return fallback.holds(tensor.untyped_storage())


def fill_the_card(leaving):
    """As another process would, past torch's allocator."""
    torch.cuda.empty_cache()
    with open("/proc/self/maps") as maps:
        runtime = ctypes.CDLL(next(line.split()[-1] for line in maps if "libcudart.so" in line))
    size = torch.cuda.mem_get_info()[0] - leaving
    assert not runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size))


def plain_tensors():
    with capped(100 * MIB), safe_cudnn() as guard:
        fits = block(64)
        assert not guard.incidents and not fallback.pinned()
        beyond = block(256).mul_(2)
        assert is_on_host(beyond) and not is_on_host(fits) and bool((beyond[::1000] == 2).all())
        assert guard.incidents[0].remedy == "host_memory" and "test_fallback.py" in guard.incidents[0].action
        assert 0 < torch.cuda.get_per_process_memory_fraction(0) < 0.1
        del beyond
    assert not fallback.pinned()


def no_guard_no_fallback():
    with safe_cudnn():
        block(1)
    with capped(100 * MIB), pytest.raises(torch.cuda.OutOfMemoryError, match="allowed"):
        block(256)


def installed_before_cuda_starts():
    guard = install()
    assert not torch.cuda.is_initialized()
    with capped(100 * MIB):
        assert is_on_host(block(256)) and guard.incidents


def other_threads_and_streams():
    guard, found = install(), {}

    def work(name, options):
        with torch.cuda.stream(torch.cuda.Stream()), safe_cudnn(**options) if options else torch.no_grad():
            together.wait()
            try:
                found[name] = float(torch.arange(2**26, device="cuda").flip(0)[0])
            except torch.cuda.OutOfMemoryError:
                found[name] = "refused"
            together.wait()

    together = threading.Barrier(2, timeout=60)
    threads = [threading.Thread(target=work, args=each) for each in (("free", {}), ("strict", {"host_memory": 0}))]
    with capped(100 * MIB):
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert found == {"free": 2**26 - 1, "strict": "refused"}
    assert "test_fallback.py" in guard.incidents[0].action


def backward_has_its_callers_limit():
    install()
    weight = block(64).requires_grad_()
    with capped(100 * MIB):
        with safe_cudnn(remedies=["disable_cudnn"]), pytest.raises(torch.cuda.OutOfMemoryError):
            weight[0].backward()
        weight[0].backward()
    assert is_on_host(weight.grad)


def beyond_the_limit():
    with capped(100 * MIB), safe_cudnn(host_memory="512MiB") as guard:
        kept = block(300)
        with pytest.raises(torch.cuda.OutOfMemoryError) as caught, safe_cudnn():
            block(400)
        assert fallback.pinned() <= 512 * MIB and is_on_host(kept)
    assert "0.5 GiB of host memory" in caught.value.__notes__[0] and not guard.incidents[-1].recovered
    start = time.monotonic()
    with capped(100 * MIB), pytest.raises(torch.cuda.OutOfMemoryError), safe_cudnn():
        torch.empty(fallback.room(None) * 5 // 4, dtype=torch.uint8, device="cuda")
    print("refused in", time.monotonic() - start)
    assert fallback.pinned() <= 512 * MIB


def a_search_gets_its_error():
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=512)
    def search(size):
        return is_on_host(block(size)), size

    with capped(100 * MIB), safe_cudnn():
        overflowed, size = search()
    assert not overflowed and size <= 100


def a_fork_copies_nothing():
    def anonymous():
        with open("/proc/self/smaps_rollup") as file:
            return next(int(line.split()[1]) * 1024 for line in file if line.startswith("Anonymous:"))

    with capped(100 * MIB), safe_cudnn():
        block(1)
        before, kept = anonymous(), block(1024)
        if not (child := os.fork()):
            os._exit(anonymous() > before + 256 * MIB)
        assert os.waitpid(child, 0)[1] == 0 and is_on_host(kept)


def a_decorated_step_hears_of_weights_on_the_host():
    with capped(100 * MIB):
        with safe_cudnn():
            weight = block(256)
        seen = []
        cudnn_guard(lambda: weight.sum(), on_incident=seen.append)()
    assert [each.remedy for each in seen] == ["host_memory"]


def cuda_graphs_and_ipc():
    with capped(100 * MIB), safe_cudnn():
        values, graph = block(256), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            values.add_(1)
        graph.replay()
        graph.replay()
        assert is_on_host(values) and float(values[-1]) == 3
        with pytest.raises(RuntimeError):
            torch.multiprocessing.reductions.reduce_tensor(values)


def nccl():
    import torch.distributed as dist

    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with capped(100 * MIB), safe_cudnn():
        values, gathered = block(128).mul_(3), block(128)
        dist.all_reduce(values)
        dist.all_gather_into_tensor(gathered, values)
        assert is_on_host(gathered) and float(gathered[-1]) == 3
    dist.destroy_process_group()


def workspaces_stay_on_the_gpu():
    torch.backends.cudnn.benchmark = True
    x, weight = torch.randn(32, 64, 128, 128, device="cuda", requires_grad=True), torch.randn(64, 64, 3, 3).cuda()
    with capped(560 * MIB), safe_cudnn(check_results=False) as guard:
        output = F.conv2d(x, weight, padding=1)
        output.backward(output.detach())
        assert not fallback.pinned() and not guard.incidents


def host_memory_goes_back():
    model, x = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 8)).cuda(), torch.ones(1, 16384, 8, device="cuda")
    clean = model(x).detach()
    with torch.no_grad(), safe_cudnn(remedies=["host_memory"]):
        with capped(200 * MIB):
            torch.testing.assert_close(model(x), clean)
            assert fallback.pinned()
        for _ in range(16):
            model(x)
        assert not fallback.pinned() and not is_on_host(block(256))


def a_lasting_tensor_does_not_lead_others_to_the_host():
    model = nn.Linear(8, 8).cuda()
    with torch.no_grad(), safe_cudnn():
        with capped(100 * MIB):
            full, freed = block(90), block(512)
            del freed
            lasting = block(32)
        del full
        model(torch.ones(1, 8, device="cuda"))
        assert is_on_host(lasting) and not is_on_host(block(256))


def weights_make_way_for_the_work():
    model, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(32))), torch.randn(2048, 2048, device="cuda")
    clean, landed = copy.deepcopy(model).cuda()(x).detach().cpu(), []
    model[20].register_forward_hook(lambda _, __, output: landed.append(is_on_host(output)))
    with capped(400 * MIB), torch.no_grad(), safe_cudnn():
        model.cuda()
        assert all(torch.equal(model(x).cpu(), clean) for _ in range(4))
    weights = [int(is_on_host(layer.weight)) for layer in model]
    assert not landed[-1] and any(weights) and not all(weights), (landed, weights)


def idle_tensors_make_way_but_for_one_whose_address_is_known():
    class Skips(nn.Linear):
        def forward(self, x):
            skips = [x := x.sin()]
            address = x.data_ptr()
            skips += [x := nn.Linear.forward(self, x).sin() for _ in range(12)]
            assert skips[0].data_ptr() == address
            places = list(map(is_on_host, skips))
            return sum(each.sum(2) for each in skips), places

    model, x = Skips(512, 512).cuda(), torch.randn(1, 2**15, 512, device="cuda")
    with torch.no_grad():
        clean, _ = model(x)
        with capped(700 * MIB), safe_cudnn():
            for _ in range(5):
                found, places = model(x)
                torch.testing.assert_close(found, clean, rtol=1e-3, atol=1e-3)
    assert torch.equal(found, clean) and places[:3] == [False, True, True] and not any(places[-3:]), places


def compiled_code_makes_room_for_its_largest_buffer():
    def step():
        model.zero_grad()
        compiled(x).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()

    class Wide(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    layers = (layer for _ in range(8) for layer in (nn.Linear(512, 512, bias=False), nn.ReLU()))
    model, x = Wide(*layers, nn.Linear(512, 4096, bias=False)).cuda(), torch.randn(2**15, 512, device="cuda")
    compiled = torch.compile(model)
    clean, frames = step(), torch_private.compiled_frames()
    with (
        capped(1000 * MIB),
        safe_cudnn(),
        mock.patch.object(placement, "move_out_now", wraps=placement.move_out_now) as move,
    ):
        for _ in range(5):
            torch.testing.assert_close(step(), clean, rtol=0, atol=1e-3 * float(clean.abs().max()))
    assert move.called and torch_private.compiled_frames() == frames


def a_refusal_does_not_unmap_what_is_being_moved():
    with capped(100 * MIB), safe_cudnn():
        full, tensors = block(90), [block(60).mul_(number) for number in range(3)]
        del full
        torch.cuda.empty_cache()
        resize, stream = torch.UntypedStorage.resize_, torch.cuda.Stream()
        with mock.patch.object(torch.UntypedStorage, "resize_", lambda *a: (occupy("default", 0.2), resize(*a))):
            fallback.move([each.untyped_storage() for each in tensors], True, stream)  # the second does not fit
        assert [is_on_host(each) for each in tensors] == [False, True, True]
        assert [float(each.mean()) for each in tensors] == [0, 1, 2]


def doctors_trial():
    assert trial.run(torch.device("cuda", 0))["status"] == "passed"


CASES = [
    plain_tensors,
    no_guard_no_fallback,
    installed_before_cuda_starts,
    other_threads_and_streams,
    backward_has_its_callers_limit,
    beyond_the_limit,
    a_search_gets_its_error,
    a_fork_copies_nothing,
    a_decorated_step_hears_of_weights_on_the_host,
    cuda_graphs_and_ipc,
    nccl,
    workspaces_stay_on_the_gpu,
    host_memory_goes_back,
    a_lasting_tensor_does_not_lead_others_to_the_host,
    weights_make_way_for_the_work,
    idle_tensors_make_way_but_for_one_whose_address_is_known,
    compiled_code_makes_room_for_its_largest_buffer,
    a_refusal_does_not_unmap_what_is_being_moved,
    doctors_trial,
]


def with_settings(case, settings):
    if settings:  # a forked process has read the variable already
        torch_private.set_allocator_settings(settings)
    case()


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_under_a_cap(in_a_process, case, settings):
    in_a_process(with_settings, case, settings)


def test_with_a_largest_split_size(in_a_process):
    in_a_process(with_settings, plain_tensors, "max_split_size_mb:64")


def one_long_recording():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    torch.backends.cudnn.allow_tf32 = False
    model, sound = Wav2Vec2ForCTC(Wav2Vec2Config()).eval(), torch.randn(1, 16_000 * 240)
    with torch.inference_mode():
        clean, peak = copy.deepcopy(model).cuda()(sound.cuda()).logits.cpu(), torch.cuda.max_memory_allocated()
    gc.collect()
    guard, start = install(), time.monotonic()
    with capped(peak // 4), torch.inference_mode():
        result = model.cuda()(sound.cuda()).logits.cpu()
    print(f"{peak / 2**30:.1f} GiB, {time.monotonic() - start:.1f} s", [each.action for each in guard.incidents])
    torch.testing.assert_close(result, clean, rtol=1e-3, atol=1e-3)
    assert guard.incidents and all(each.recovered and each.exact for each in guard.incidents)


def fragmented_second_step():
    """A lasting tensor is cut from a large freed block, which then serves no request of its size."""

    def step(kept):
        total = torch.ones(10 * 2**28, device="cuda").sum()
        kept.append(block(40))
        return float(total)

    with capped(16 * 2**30):
        kept = []
        clean = step(kept)
        with pytest.raises(torch.cuda.OutOfMemoryError):
            step(kept)
        guard, start = install(), time.monotonic()
        assert step(kept) == clean
    print(f"{time.monotonic() - start:.1f} s")
    assert [each.remedy for each in guard.incidents] == ["host_memory"]


@pytest.mark.parametrize("case", [one_long_recording, fragmented_second_step], ids=lambda case: case.__name__)
def test_what_no_smaller_batch_would_cure(in_a_process, case):
    in_a_process(case)


def weights_fill_the_card():
    """No kernel has been loaded by then, and neither cuBLAS nor cuDNN has its handle."""
    layers = [nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(16), nn.Flatten(), *(nn.Linear(2048, 2048) for _ in range(96))]
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 32, 32)
    clean, guard = model(x).detach(), install()
    fill_the_card(leaving=1024 * MIB)
    output = model.cuda()(x.cuda())
    output.sum().backward()
    torch.testing.assert_close(output.cpu(), clean, rtol=1e-2, atol=1e-3)
    assert guard.incidents and all(each.recovered for each in guard.incidents)


def a_program_that_fits_keeps_the_whole_card():
    block(1)
    fill_the_card(leaving=1024 * MIB)
    with safe_cudnn() as guard:
        kept = [block(20) for _ in range(49)]
        assert not guard.incidents and not fallback.pinned() and not any(map(is_on_host, kept))


@pytest.mark.whole_gpu
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
@pytest.mark.parametrize(
    "case", [weights_fill_the_card, a_program_that_fits_keeps_the_whole_card], ids=lambda case: case.__name__
)
def test_on_a_full_card(in_a_process, case, settings):
    in_a_process(with_settings, case, settings)
