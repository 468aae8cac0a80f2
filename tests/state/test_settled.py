"""A settled call saves nothing. A fault in it is still cured, unless the model is no longer as it was known."""

import contextlib
import copy
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.engine.scope import thread_state
from cudnn_guard.state import history
from cudnn_guard.state.snapshot import SettledSnapshot
from cudnn_guard.testing import inject
from tests.endings import ROWS, Net
from tests.training import ENGINE, SLICES, Guarding, Tripwire, both_forms, convnet, images, note, seed

WARM_UP = history.QUIET_CALLS + 4
BATCH = torch.linspace(-1, 1, ROWS * 8).view(ROWS, 8)


@pytest.fixture(autouse=True)
def _no_graph():
    with torch.no_grad():
        yield


def watched(model):
    """Gives a list of whether each of the model's runs belongs to a settled call."""

    def hook(*_):
        note(seen, lambda: thread_state.call and type(thread_state.call.rollback.snapshot) is SettledSnapshot)

    seen = []
    model.register_forward_pre_hook(hook)
    return seen


def warm_up(call, *args):
    for _ in range(WARM_UP):
        call(*args)


@both_forms
@pytest.mark.parametrize("kind", ["layer", "extension", "memory", "overflow"])
def test_a_fault_is_cured(form, kind):
    model, x, wire = convnet().eval(), images()[0], Tripwire(skip=WARM_UP)
    expected, guarding = model(x), Guarding(form, host_memory=None if kind == "overflow" else 0)
    faults = {
        "layer": lambda: inject("no_engine", layer=model[4]),
        "extension": lambda: wire.on(model[4]),
        "memory": lambda: inject("out_of_memory", layer=model[4], max_batch=5),
        "overflow": lambda: inject("out_of_memory", max_bytes=10_000),
    }
    seen, step = watched(model), guarding.wrap(lambda: model(x))
    with faults[kind]() as fault, guarding.block():
        fault.active = False
        warm_up(step)
        fault.active = True
        output = step()
    assert fault.fired and seen[WARM_UP] and guarding.incidents
    assert all(incident.recovered and incident.exact for incident in guarding.incidents)
    torch.testing.assert_close(output, expected)


def caches(net, hidden):
    if net.key is None:
        net.key = len(hidden)


LATE_EFFECTS = {
    "counter": lambda net, _: net.set("count", net.count + 1),
    "cache": caches,
    "list": lambda net, _: net.rows.append(1),
    "buffer": lambda net, _: net.total.add_(1),
    "buffer through .data": lambda net, _: net.total.data.add_(1),
    "noise": lambda net, _: torch.rand(1),
    "Python's noise": lambda net, _: random.random(),
}


@both_forms
@pytest.mark.parametrize("limit", [{"times": 1}, {"max_batch": 5}], ids=["again", "micro-batches"])
@pytest.mark.parametrize("effect", LATE_EFFECTS)
def test_an_effect_that_begins_late_happens_once(form, effect, limit):
    def run(guarding):
        seed()
        switch = SimpleNamespace(on=False)
        net = Net(lambda n, h: (switch.on and LATE_EFFECTS[effect](n, h), h)[1], count=0, key=None, rows=[]).eval()
        net.register_buffer("total", torch.zeros(()))
        seen, step = watched(net), guarding.wrap(lambda: net(BATCH))
        with inject("out_of_memory", layer=net.last, **limit) as fault, guarding.block():
            fault.active = False
            warm_up(step)
            fault.active = switch.on = True
            with pytest.raises(torch.cuda.OutOfMemoryError):
                step()
        assert seen[WARM_UP] or guarding.form is None
        return net.count, net.key, net.rows, net.total.item(), torch.rand(1).item(), random.random()

    assert run(Guarding(form, remedies=SLICES)) == run(Guarding(None))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(lambda net, hidden: hidden * net.set("count", net.count + 1), count=0).eval(),
        lambda: Net(lambda net, hidden: net.drop(hidden), drop=nn.Dropout()),
        lambda: Net(lambda net, hidden: net.norm(hidden), norm=nn.BatchNorm1d(8)),
    ],
    ids=["counter", "dropout", "batch norm"],
)
def test_a_model_that_changes_something_never_settles(build):
    def run(guard, times):
        seed()
        net = build()
        seen = watched(net)
        with inject("out_of_memory", layer=net.last, times=1) as fault, guard:
            fault.active = False
            warm_up(net, BATCH)
            fault.active = bool(times)
            output = net(BATCH)
        assert fault.fired == times and not any(seen)
        return output, net.state_dict(), torch.rand(1)

    torch.testing.assert_close(run(safe_cudnn(remedies=SLICES), 1), run(contextlib.nullcontext(), 0), rtol=0, atol=0)


def test_a_setting_that_the_program_changes_is_named_until_the_next_look():
    net, wire = Net(lambda net, hidden: hidden * net.scale, scale=1).eval(), Tripwire(skip=WARM_UP, times=1)
    with wire.on(net.last), safe_cudnn() as guard:
        warm_up(net, BATCH)
        net.scale = 2
        with pytest.raises(RuntimeError, match=ENGINE):
            net(BATCH)
        wire.skip, wire.times = 2 * history.LOOK_EVERY - WARM_UP - 10, 2
        outputs = [net(BATCH) for _ in range(2 * history.LOOK_EVERY)]
    assert [incident.recovered for incident in guard.incidents] == [False, True]
    assert "`scale`" in guard.incidents[0].action and all(torch.equal(each, net(BATCH)) for each in outputs)


CHANGES = {
    "shape": lambda model, x: model(x[:4]),
    "strides": lambda model, x: model(x.contiguous(memory_format=torch.channels_last)),
    "weights": lambda model, x: model.to(memory_format=torch.channels_last)(x),
    "flags": lambda model, x: torch.backends.cudnn.flags(enabled=True, benchmark=True)(model)(x),
    "autocast": lambda model, x: torch.autocast("cpu")(model.__call__)(x),
    "graph": lambda model, x: torch.enable_grad()(model.__call__)(x),
    "hook": lambda model, x: model[0].register_forward_hook(lambda *_: None) and model(x),
    "option": lambda model, x: Guarding("block", check_finite=True)(model, x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_kind_of_call_is_not_settled(change):
    model, x = convnet().eval(), images()[0]
    seen = watched(model)
    with safe_cudnn():
        warm_up(model, x)
        CHANGES[change](model, x)
    assert seen[-2:] == [True, False]


@both_forms
def test_a_key_value_cache_is_cropped_for_the_second_run(form):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).eval()
    prompt = torch.randint(32, (2, 300))
    cache, token = model(prompt).past_key_values, prompt[:, :1]
    expected, seen, guarding = model(token, past_key_values=copy.deepcopy(cache)), watched(model), Guarding(form)
    step = guarding.wrap(lambda own: model(token, past_key_values=own))
    with Tripwire(skip=WARM_UP, times=1).on(model.model.layers[1].mlp) as wire, guarding.block():
        warm_up(lambda: step(copy.deepcopy(cache)))
        output = step(cache)
    assert wire.fired and seen[WARM_UP] and torch.equal(output.logits, expected.logits)
    for ours, theirs in zip(cache.layers, expected.past_key_values.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)
