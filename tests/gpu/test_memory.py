"""Real jobs under a real cap."""

import gc
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.allocator import fallback
from tests.benchmark import memory
from tests.benchmark.memory import capped
from tests.gpu.faults import occupy

pytestmark = pytest.mark.gpu
MIB = 2**20


def job_under_a_cap(name, form, share):
    torch.backends.cudnn.allow_tf32 = False  # engines round differently in TF32, and batch norm amplifies that
    figures = memory.survive(memory.Run(name), form, share, timed=False)
    print(figures)
    assert figures["remedy"] and figures["exact"] and figures.get("calls_a_step", 1) == 1
    assert max(figures["first_step"], figures["difference"]) < max(1e-3, 3 * figures["engines"])


@pytest.mark.parametrize("form", ["block", "decorator"])
@pytest.mark.parametrize("name", memory.JOBS)
def test_a_quarter_of_the_memory(in_a_process, name, form):
    in_a_process(job_under_a_cap, name, form, 0.25)


def test_generate_with_merge_calls_the_function_on_micro_batches(in_a_process):
    in_a_process(job_under_a_cap, "Llama generate, batch 96", "merge=", 0.5)


def mlp(width=4096, depth=8):
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())))


def same_under_a_cap(run, room, form="block", **options):
    """`run` builds all that it needs, and gets a decorator for its step."""
    clean, incidents = run(lambda step: step), []
    options["on_incident"] = incidents.append
    gc.collect()
    with capped(torch.cuda.memory_allocated() + room * MIB):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            run(lambda step: step)
        gc.collect()
        result = run(cudnn_guard(**options) if form == "decorator" else lambda step: safe(step, options))
    torch.testing.assert_close(result, clean, rtol=1e-4, atol=1e-6)
    assert incidents and all(each.recovered and each.exact for each in incidents)
    return incidents


def safe(step, options):
    def guarded():
        with safe_cudnn(**options):
            return step()

    return guarded


def fall_behind(*_):
    """Have the host run ahead of the GPU, as it does in a large model or on a shared card."""
    occupy("default", 0.5)


def first_step_of_adam(form):
    def run(guard):
        model, x = mlp().cuda(), torch.ones(8, 4096, device="cuda")
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.register_step_pre_hook(fall_behind)

        @guard
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step()
        return model[0].weight.detach().cpu()

    assert same_under_a_cap(run, 1500, form)[0].remedy == "host_memory"


def loss_outside_the_model(form):
    def run(guard):
        model = nn.Sequential(mlp(256, 2), nn.BatchNorm1d(256), nn.Linear(256, 32768)).cuda()
        x, y = torch.randn(4096, 256, device="cuda"), torch.arange(4096, device="cuda")

        @guard
        def step():
            logits = model(x)
            fall_behind()
            F.cross_entropy(logits, y).backward()

        for _ in range(5):
            model.zero_grad()
            step()
        return model[-1].weight.grad.cpu()

    same_under_a_cap(run, 1000, form)


def two_calls_and_a_backward_that_does_not_fit(form):
    def run(guard):
        model, x = nn.Sequential(mlp(1024, 2), nn.BatchNorm1d(1024)).cuda(), torch.randn(32768, 1024, device="cuda")
        guard(lambda: (model(x).mean(1) * model(-x).mean(1)).sum().backward())()
        return model[-1].weight.grad.cpu()

    same_under_a_cap(run, 1400, form)


def compiled_model(form):
    def run(guard):
        model = torch.compile(nn.Sequential(mlp(1024, 6), nn.BatchNorm1d(1024)).cuda(), backend="aot_eager")
        x = torch.randn(32768, 1024, device="cuda")
        step = guard(lambda: model(x)[0].sum().backward())
        for _ in range(3):
            step()
        grads = torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])
        return grads / grads.norm()  # products in chunks round otherwise, and batch norm makes these sums cancel

    same_under_a_cap(run, 1200, form)


def weights_of_twice_the_room(form):
    def run(guard):
        def step():
            with torch.no_grad():
                return mlp().cuda().eval()(torch.ones(8, 4096, device="cuda")).cpu()

        return guard(step)()

    assert {each.remedy for each in same_under_a_cap(run, 256, form)} == {"host_memory"}


CASES = [
    first_step_of_adam,
    loss_outside_the_model,
    two_calls_and_a_backward_that_does_not_fit,
    compiled_model,
    weights_of_twice_the_room,
]


@pytest.mark.parametrize("form", ["block", "decorator"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_what_no_second_run_could_serve(in_a_process, case, form):
    in_a_process(case, form)


class Wide(nn.Module):
    def __init__(self, copies):
        super().__init__()
        self.scale, self.copies = nn.Parameter(torch.ones(()), requires_grad=False), copies

    def forward(self, x):
        return (x * self.scale).repeat(self.copies).sin().sum()


def given_back():
    model, x = Wide(64).cuda(), torch.ones(1 * MIB, device="cuda")
    clean = model(x)
    with torch.no_grad(), safe_cudnn(remedies=["host_memory"]) as guard:
        with capped(400 * MIB):
            assert all(torch.equal(model(x), clean) for _ in range(5)) and fallback.pinned()
        assert all(torch.equal(model(x), clean) for _ in range(20))
        is_given_back = not fallback.pinned()
    assert [each.remedy for each in guard.incidents] == ["host_memory"] and is_given_back
    assert torch.cuda.get_per_process_memory_fraction(0) == 1


def hopeless():
    model, start = Wide(2**20).cuda(), time.monotonic()
    with torch.no_grad(), safe_cudnn() as guard, pytest.raises(torch.cuda.OutOfMemoryError):
        model(torch.ones(1, MIB, device="cuda")[0])
    print(time.monotonic() - start)
    assert not guard.incidents[-1].recovered and not fallback.pinned()


def healthy():
    model = mlp(1024, 2).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    with safe_cudnn() as guard:
        model(torch.ones(8192, 1024, device="cuda")).sum().backward()
        optimizer.step()
    assert not guard.incidents and not fallback.pinned()


@pytest.mark.parametrize("case", [given_back, hopeless, healthy], ids=lambda case: case.__name__)
def test_no_more_is_taken_than_is_needed(in_a_process, case):
    in_a_process(case)
