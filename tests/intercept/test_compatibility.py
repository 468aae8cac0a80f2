"""What works outside a guard works inside it, and nothing is left behind."""

import asyncio
import contextlib
import contextvars
import copy
import gc
import inspect
import io
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.testing import inject
from tests.training import ENGINE, Guarding, Tripwire, both_forms, convnet, images, note, plainnet, seed


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    @cudnn_guard
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x).relu()


@cudnn_guard(min_batch=2)
def documented(x: int, *, y: str = "a") -> str:
    """A docstring."""
    return y * x


def torch_state():
    optimizers = sys.modules[torch.optim.Optimizer.__module__]
    return (
        [getattr(F, name) for name in ("conv2d", "conv_transpose1d", "scaled_dot_product_attention")],
        [torch.batch_norm, torch._VF.lstm, dict(vars(torch._VF)), torch.autograd._engine_run_backward],
        [nn.Module.__call__, nn.Module.__call__.__code__],
        [dict(optimizers._global_optimizer_pre_hooks), dict(optimizers._global_optimizer_post_hooks)],
        [torch.backends.cudnn.enabled, torch.backends.cudnn.deterministic, torch.backends.cuda.cudnn_sdp_enabled()],
    )


@both_forms
@pytest.mark.parametrize("fault", ["no_engine", "out_of_memory"])
def test_torch_is_as_it_was_afterwards(form, fault):
    before, model = torch_state(), plainnet()
    with inject(fault, layer=model[4]), pytest.raises(RuntimeError) if fault == "out_of_memory" else torch.no_grad():
        Guarding(form)(lambda: model(images()[0]))
    assert torch_state() == before


@pytest.mark.parametrize("change", ["begins", "ends"])
def test_a_guard_may_begin_or_end_while_an_optimizer_loops_over_its_hooks(change):
    """As another thread's may."""
    before, seen, guards = torch_state(), [], contextlib.ExitStack()
    first = guards.close if change == "ends" else lambda: guards.enter_context(safe_cudnn())
    with guards:
        guards.enter_context(safe_cudnn() if change == "ends" else contextlib.nullcontext())
        with (
            register_optimizer_step_pre_hook(lambda *_: first() and None),
            register_optimizer_step_pre_hook(lambda *_: seen.append(1)),
        ):
            torch.optim.SGD([torch.zeros(1)]).step()
    assert seen == [1] and torch_state() == before


def test_a_compiled_optimizer_step_is_compiled_once():
    graphs, weight = [], nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=1.0, foreach=True)
    step = cudnn_guard(torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph))
    for _ in range(3):
        weight.grad = torch.ones(2)
        step()
    assert len(graphs) == 1 and weight.tolist() == [-3, -3]


def test_a_dispatch_key_that_another_library_has_taken_costs_one_feature():
    code = """
import torch
theirs = torch.library.Library("_", "IMPL", "TESTING_ONLY_GenericMode")
theirs.m.fallback_fallthrough()
from cudnn_guard import safe_cudnn
with safe_cudnn():
    assert torch.nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 1)).shape == (1, 1, 1)
later = torch.library.Library("_", "IMPL", "TESTING_ONLY_GenericWrapper")
later.m.fallback_fallthrough()
"""
    ended = subprocess.run([sys.executable, "-c", code], check=True, timeout=200, capture_output=True, text=True)
    assert "does without recovering an operation in place" in ended.stderr


def test_importing_the_package_does_not_import_torch():
    code = "import sys, cudnn_guard; from cudnn_guard import Incident; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_the_off_switch(monkeypatch):
    monkeypatch.setenv("CUDNN_GUARD", "0")
    before = torch_state()
    with inject("no_engine"), pytest.raises(RuntimeError) as caught, safe_cudnn() as guard:
        inside = torch_state()[:3]
        Decorated()(images()[0])
    assert inside == before[:3] and not guard.incidents and not hasattr(caught.value, "__notes__")


def test_the_signature_is_kept_and_the_function_pickles():
    assert str(inspect.signature(documented)) == "(x: int, *, y: str = 'a') -> str"
    assert (documented.__name__, documented.__doc__, documented(2, y="b")) == ("documented", "A docstring.", "bb")
    assert pickle.loads(pickle.dumps(documented)) is copy.deepcopy(documented) is documented


@pytest.mark.parametrize("on_instance", [False, True])
def test_a_guarded_model_copies_and_pickles_with_its_own_weights(on_instance):
    model = nn.Conv2d(3, 2, 1) if on_instance else Decorated()
    if on_instance:
        model.forward = cudnn_guard(model.forward)
    x, file = images()[0], io.BytesIO()
    with inject("no_engine"):
        expected = model(x)
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with inject("no_engine") as fault:
            assert torch.equal(twin(x), expected) and fault.fired
        nn.init.zeros_(next(twin.parameters()))
        assert not torch.equal(twin(x), expected)


def test_a_decorated_forward_is_sliced():
    model, x = Decorated(), images()[0]
    with Tripwire(max_batch=4).on(model.conv) as wire:
        result = model(x)
    assert wire.fired
    torch.testing.assert_close(result, model(x))


def test_static_and_class_methods():
    class Holder:
        @cudnn_guard
        @staticmethod
        def static(x):
            return x

        @cudnn_guard
        @classmethod
        def named(cls):
            return cls.__name__

    assert (Holder.static(1), Holder().static(2), Holder.named()) == (1, 2, "Holder")


def test_coroutines_keep_their_incidents_apart():
    model, incidents = plainnet(), [[], []]

    def make(wire, sink):
        @cudnn_guard(on_incident=sink.append)
        async def predict(x):
            await asyncio.sleep(0)
            wire()
            await asyncio.sleep(0)
            return model(x)

        assert inspect.iscoroutinefunction(predict)
        return predict

    async def main(x):
        return await asyncio.gather(make(Tripwire(), incidents[0])(x), make(lambda: None, incidents[1])(x))

    first, second = asyncio.run(main(images()[0]))
    assert torch.equal(first, second)
    assert [[each.replayed for each in sink] for sink in incidents] == [[True], []]


def test_what_cannot_be_decorated_is_refused():
    def generator():
        yield

    async def stream():
        yield

    for bad, word in ((generator, "generator"), (stream, "generator"), (nn.Linear(1, 1), "module"), (3, "keyword")):
        with pytest.raises(TypeError, match=word):
            cudnn_guard(bad)


def test_nested_guards_report_once_to_each():
    model, inner = plainnet(), Guarding("decorator")
    with inject("no_engine", layer=model[0]), safe_cudnn() as outer, safe_cudnn() as middle:
        inner(cudnn_guard(lambda: model(images()[0])))
    assert len(inner.incidents) == 1 and inner.incidents == outer.incidents == middle.incidents


def test_nested_guards_give_up_once():
    calls = []

    @cudnn_guard
    @cudnn_guard
    def step():
        note(calls)
        raise RuntimeError(ENGINE)

    with pytest.raises(RuntimeError) as caught, safe_cudnn() as guard:
        step()
    assert len(caught.value.__notes__) == len(guard.incidents) == 1
    assert len(calls) == 3


def test_threads_recover_side_by_side():
    before, results = torch_state(), {}
    barrier = threading.Barrier(4)

    def work(number):
        model, x = plainnet(), images()[0]
        barrier.wait(30)
        with inject("no_engine", layer=model[0], times=1) as fault, safe_cudnn() as guard:
            fault.active = number == 0
            outputs = [model(x) for _ in range(20)]
        results[number] = len(guard.incidents), all(torch.equal(output, model(x)) for output in outputs)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert results == {0: (1, True), 1: (0, True), 2: (0, True), 3: (0, True)}
    assert torch_state() == before


def test_a_context_copied_inside_a_model_does_not_stay_inside():
    outer, model, contexts, x = plainnet(), plainnet(), [], images()[0]
    outer[0].register_forward_hook(lambda *_: contexts.append(contextvars.copy_context()))
    expected = model(x)
    with safe_cudnn() as guard, torch.no_grad():
        outer(x)
        with Tripwire(max_batch=6).on(model[-1]):
            result = contexts[0].run(model, x)
    torch.testing.assert_close(result, expected)
    assert [incident.remedy for incident in guard.incidents] == ["split_batch"]


def test_a_thread_without_a_guard_is_covered():
    model, results = plainnet(), []

    def work():
        with inject("no_engine", layer=model[0]):
            results.append(model(images()[0]))

    with safe_cudnn() as guard:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join(60)
    assert len(results) == len(guard.incidents) == 1


@both_forms
def test_autocast(form):
    def run(model):
        with torch.autocast("cpu"):
            loss = model(x).float().sum()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    x, model = images()[0], plainnet()
    expected = run(copy.deepcopy(model))
    with inject("no_engine", layer=model[0]) as first, inject("no_engine", layer=model[4], phase="backward") as second:
        torch.testing.assert_close(Guarding(form)(run, model), expected, rtol=0, atol=0)
    assert first.fired and second.fired


HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
TRANSFORMS = {
    **({"script": lambda model, x: torch.jit.script(model), "trace": torch.jit.trace} if HAS_TORCHSCRIPT else {}),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "vmap": lambda model, x: lambda x: torch.func.vmap(model)(x[:, None])[:, 0],
}


@both_forms
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [convnet, Decorated])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(form, build, name):
    torch.compiler.reset()
    model, x = build().eval(), images()[0]
    made = []

    def run():
        made.append(TRANSFORMS[name](model, x))
        return made[0](x)

    torch.testing.assert_close(Guarding(form)(run), model(x))
    torch.testing.assert_close(made[0](x), model(x))


@pytest.mark.filterwarnings("ignore")
def test_an_rnn_scripts_and_an_fx_graph_names_torchs_own_functions():
    def function(x, w):
        return F.conv1d(x, w)

    with safe_cudnn():
        if HAS_TORCHSCRIPT:
            assert torch.jit.script(nn.Sequential(nn.LSTM(2, 2)))(torch.ones(1, 1, 2))[0].shape == (1, 1, 2)
        graph = torch.fx.symbolic_trace(function).graph
        assert pickle.loads(pickle.dumps(F.conv1d)) is F.conv1d
    assert [node.target for node in graph.nodes][2] is torch.conv1d


def test_a_first_compile_inside_a_guard_spoils_no_later_one():
    code = """
import torch, torch.nn.functional as F
from cudnn_guard import safe_cudnn
x, w = torch.ones(1, 1, 3), torch.ones(1, 1, 1)
with safe_cudnn():
    torch.compile(lambda: F.conv1d(x, w), backend="eager", fullgraph=True)()
torch.compile(lambda: torch.conv1d(x, w) + 1, backend="eager", fullgraph=True)()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


def test_guarded_calls_do_not_recompile():
    torch.compiler.reset()
    graphs, model = [], convnet()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    step = cudnn_guard(lambda: compiled(images()[0]).sum().backward())
    for _ in range(4):
        step()
    assert len(graphs) == 1


@both_forms
@pytest.mark.parametrize("fault", ["cudnn", "memory"])
def test_a_compiled_model_recovers(form, fault):
    torch.compiler.reset()
    seed()
    model, x, wire = plainnet(), images()[0], Tripwire(max_batch=4 if fault == "memory" else None)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]

    def backend(graph, _):
        return lambda *args: (
            wire(next(len(a) for a in args if getattr(a, "shape", ())[1:] == x.shape[1:])) or graph(*args)
        )

    compiled, guarding = torch.compile(model, backend=backend), Guarding(form)
    guarding(lambda: compiled(x).sum().backward())
    assert wire.fired and guarding.incidents[0].recovered
    torch.testing.assert_close(model[0].weight.grad, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_a_scripted_model_recovers_at_the_operation():
    model, x = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Tanh()), images()[0]
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    scripted = torch.jit.script(model)
    with inject("no_engine", phase="backward") as fault, safe_cudnn() as guard:
        scripted(x).sum().backward()
    assert fault.fired and "this convolution" in guard.incidents[0].action
    torch.testing.assert_close(model[0].weight.grad, expected)


@pytest.mark.filterwarnings("ignore")
def test_attention_biases_keep_their_meaning():
    q, k = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 5, 8)
    expected = F.scaled_dot_product_attention(q, k, k, causal_lower_right(2, 5))
    with safe_cudnn():
        assert torch.equal(F.scaled_dot_product_attention(q, k, k, causal_lower_right(2, 5)), expected)


def test_a_tensor_subclass_recognises_the_function():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result * 2 if func is F.conv1d else result

    with safe_cudnn():
        assert F.conv1d(torch.ones(1, 1, 1).as_subclass(Doubling), torch.ones(1, 1, 1)).item() == 2


@both_forms
@pytest.mark.parametrize(
    ("phase", "max_batch"), [("forward", None), ("backward", None), ("forward", 4), ("backward", 4), ("forward", 0)]
)
def test_no_attempt_holds_memory_and_the_model_can_go(form, phase, max_batch):
    model, seen = plainnet(), []
    model[2].register_forward_hook(lambda module, args, output: note(seen, [weakref.ref(output)]))
    guarding = Guarding(form)
    step = guarding.wrap(lambda model: model(images()[0]).sum().backward())
    gc.collect()
    gc.disable()
    try:
        with guarding.block(), Tripwire(max_batch=max_batch).on(model[4], phase) as wire:
            try:
                step(model)
            except torch.cuda.OutOfMemoryError:
                assert max_batch == 0
            assert wire.fired and not any(ref() is not None for (ref,) in seen)
    finally:
        gc.enable()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_second_call_does_not_keep_the_batch():
    model, wire, batch = plainnet(), Tripwire(), images()[0]
    step, alive = cudnn_guard(lambda x: (model(x).sum().item(), wire())), weakref.ref(batch)
    gc.disable()
    try:
        step(batch)
        del batch
        assert wire.fired and alive() is None
    finally:
        gc.enable()
