"""A healthy program cannot tell that the guard is there, and a failed attempt leaves nothing behind."""

import gc
import subprocess
import sys
import weakref
from array import array
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.testing import inject
from tests.training import SLICES, Guarding, Tripwire, both_forms, convnet, images, note, seed, usual_step


def as_without_the_guard(form, run, logs):
    seed()
    expected = run()
    seed()
    guarding = Guarding(form)
    result = guarding(run)
    assert not guarding.incidents and not logs
    return result, expected


@both_forms
def test_a_table_keyed_by_a_function_works_wherever_it_was_built(form):
    def build():
        return {F.conv2d: "convolution", torch.batch_norm: "norm", F.scaled_dot_product_attention: "attention"}

    assert Guarding(form)(build) == build()


@both_forms
def test_a_function_mode_sees_the_same_calls(form, logs):
    class Log(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.seen.append(function)
            return function(*args, **(kwargs or {}))

    def run():
        model, batch, log = convnet(), images(), Log()
        optimizer, log.seen = torch.optim.SGD(model.parameters(), lr=0.1), []
        with log:
            for _ in range(3):
                usual_step(model, optimizer, *batch)
        return log.seen

    result, expected = as_without_the_guard(form, run, logs)
    assert result == expected and F.conv2d in result


@both_forms
def test_a_subclass_sees_the_same_calls(form, logs):
    def run():
        class Logged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                seen.append(function)
                return super().__torch_function__(function, types, args, kwargs)

        seen = []
        convnet()(images()[0].as_subclass(Logged)).sum().backward()
        return seen

    result, expected = as_without_the_guard(form, run, logs)
    assert result == expected and F.conv2d in result


@both_forms
def test_per_sample_gradients(form, logs):
    def run():
        model = nn.Sequential(nn.Conv2d(3, 4, 3))
        call_for_per_sample_grads(model)(images()[0]).sum().backward()
        return model[0].weight.grad_sample

    torch.testing.assert_close(*as_without_the_guard(form, run, logs), rtol=0, atol=0)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(2, 3, 1, 1)), nn.Parameter(torch.randn(2))

    def forward(self, x):
        return F.conv2d(x, self.weight, self.bias, (1, 1), (0, 0), (1, 1), 1)


@pytest.mark.filterwarnings("ignore")
def test_convert_fx(logs):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    def run():
        prepared = quantize_fx.prepare_fx(Functional().eval(), get_default_qconfig_mapping(), images()[:1])
        prepared(images()[0])
        return quantize_fx.convert_fx(prepared).code

    result, expected = as_without_the_guard("block", run, logs)
    assert result == expected and "quantized.conv2d" in result


class Head(nn.Linear):
    def forward(self, features, how):
        if how == "kept":
            self.latest = super().forward(features)
            return self.latest
        return super().forward(features.mul_(2) if how == "edited" else features), features


@pytest.mark.parametrize("how", ["returned", "edited", "kept"])
def test_no_graph_is_held_that_the_program_has_dropped(how):
    body, head, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Head(4, 2), []
    with safe_cudnn():
        for _ in range(10):
            features = body(torch.randn(3, 4))
            head(features, how)
            seen.append(weakref.ref(features.untyped_storage()))
            del features
        gc.collect()
        assert sum(ref() is not None for ref in seen) == (how == "kept")


class Watched(nn.Module):
    """Notes whether the whole batch's activations are alive while a part of it runs."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4)
        self.whole, self.alive = weakref.WeakSet(), array("i")

    def features(self, x):
        hidden = self.body(x)
        if len(x) == 8 and not x.is_meta:
            note([], lambda: self.whole.add(hidden.untyped_storage()))
        else:
            note(self.alive, lambda: len(self.whole))
        return hidden


class InClosure(Watched):
    def forward(self, x):
        hidden = self.features(x)
        return sum(head(hidden) for head in [self.head])


class InCheckpoint(Watched):
    def forward(self, x):
        return checkpoint(lambda x: self.head(self.fail_in_recomputation(self.features(x))), x, use_reentrant=False)

    def fail_in_recomputation(self, hidden):
        if len(hidden) == 8 and torch._C._current_graph_task_id() != -1:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return hidden


@both_forms
@pytest.mark.parametrize(("kind", "max_batch"), [(InClosure, 4), (InCheckpoint, 8)])
def test_no_failed_attempt_survives_in_a_frame(form, kind, max_batch):
    model, guarding = kind(), Guarding(form, remedies=SLICES)
    with inject("out_of_memory", layer=model.head, max_batch=max_batch):
        guarding(lambda x: model(x).sum().backward(), torch.randn(8, 4))
    assert guarding.incidents[0].recovered and set(model.alive) == {0}


INTERRUPTED = """
import random, signal, torch
from cudnn_guard import cudnn_guard, device_is_healthy, safe_cudnn, torch_private
from cudnn_guard.torch_private import interception

def hooks():
    return torch.nn.Module.__call__.__code__, torch.autograd._engine_run_backward, interception.ops_are_intercepted()

def block():
    with safe_cudnn():
        work()

model, before = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1)), hooks()
work = lambda: model(torch.ones(2, 1, 2)).sum().backward()
steps = [cudnn_guard(work), block, device_is_healthy]
[step() for step in steps]
signal.signal(signal.SIGALRM, signal.default_int_handler)
for step in steps * 150:
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0002, 0.002))
        for _ in range(1000):  # Python drops an interrupt that strikes a finaliser
            step()
    except KeyboardInterrupt:
        pass
    torch.set_grad_enabled(True)
    assert hooks() == before, (step, hooks())
assert device_is_healthy(timeout=30)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_ctrl_c_at_any_moment_leaves_torch_as_it_was():
    command, root = [sys.executable, "-c", INTERRUPTED], Path(__file__).parents[2]
    ended = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=200, start_new_session=True)
    assert ended.returncode == 0, ended.stderr


def test_logits_that_are_masked_with_the_smallest_float_are_finite(logs):
    masked = cudnn_guard(lambda: torch.full((4, 9), torch.finfo(torch.float32).min), check_finite=True)
    assert masked().isfinite().all() and not logs


def test_an_output_with_thousands_of_tensors():
    class Many(nn.Linear):
        def forward(self, x):
            wire(len(x))
            return list(super().forward(x).unbind(1))

    def run():
        model.zero_grad()
        outputs = model(batch)
        torch.stack(outputs).sin().sum().backward()
        return outputs[-1], len(outputs), model.weight.grad

    model, batch, wire = Many(2, 4100), torch.randn(4, 2), Tripwire(max_batch=3, skip=1)
    expected = run()
    torch.testing.assert_close(Guarding("block", remedies=SLICES)(run), expected)
    assert wire.fired


def test_a_blocks_incidents_keep_their_bound():
    layer, batch = nn.Conv1d(1, 1, 1), torch.ones(1, 1, 1)
    with safe_cudnn(remedies=()) as guard, inject("no_engine") as fault:
        for _ in range(1010):
            with pytest.raises(RuntimeError), safe_cudnn():
                layer(batch)
    assert (fault.fired, len(guard.incidents)) == (1010, 1000)
