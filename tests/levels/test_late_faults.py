"""A cuDNN error after the warm-up is cured at its operation, and none of the user's code runs twice."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from cudnn_guard.torch_private import interception
from tests.training import Guarding, assert_identical, both_forms, convnet, images, train

LATE = 5


class Logging(nn.Module):
    """Its side effect rules out any second run of it."""

    def __init__(self, body):
        super().__init__()
        self.body, self.stats = body, {"sizes": []}

    def forward(self, x):
        self.stats["sizes"].append(len(x))
        return self.body(x) * len(self.stats["sizes"])


class Functional(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight * 2, self.bias, padding=1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(6, 6, batch_first=True)

    def forward(self, x):
        return self.rnn(x.flatten(1, 2))[0].reshape(x.shape)


LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 4, 1), lambda layer: layer),
    "batch norm": (lambda: nn.BatchNorm2d(4, momentum=None), lambda layer: layer),
    "RNN": (Recurrent, lambda layer: layer.rnn),
    "function": (lambda: Functional(4, 4, 3), lambda layer: layer),
}


def penalised_step(model, optimizer, x, y):
    optimizer.zero_grad()
    (F.cross_entropy(model(x), y) + sum(p.square().sum() for p in model.parameters()) / 1000).backward()
    optimizer.step()
    return len(model.stats["sizes"])


@both_forms
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("kind", LAYERS)
def test_it_is_cured_in_place(form, phase, kind):
    make, failing = LAYERS[kind]

    def build():
        body = convnet()
        body[4] = make()
        return Logging(body)

    def fault(model):
        return inject("not_supported", layer=failing(model.body[4]), phase=phase, step=LATE)

    setting = {"build": build, "step": penalised_step, "steps": LATE + 2}
    if (kind, phase) == ("RNN", "backward") and not torch.backends.mkldnn.is_available():
        pytest.skip("only oneDNN gives the CPU a fused RNN")
    run = train(form, fault, **setting)
    assert run.fired and run.calls == LATE + 2
    assert_identical(run, train(**setting))
    (incident,) = run.incidents
    assert (incident.remedy, incident.replayed) == ("disable_cudnn", False)
    assert incident.to_dict()["facts"]["operation"]["phase"] == phase


class Pure(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.blocks = nn.ModuleList([body])

    def forward(self, x):
        outputs = []
        for block in self.blocks:
            outputs.append(self.shift(block(x)).relu_())
        return torch.cat([F.gelu(output) for output in outputs]).view(len(x), -1)

    def shift(self, y):
        return y + math.sqrt(y.size(1))


def hooked(hook):
    def wrap(body):
        body[2].register_forward_hook(hook)
        return body

    return wrap


SIZES = []
STEERED, WATCHED = hooked(lambda _, __, y: y * 2), hooked(lambda _, __, y: SIZES.append(len(y)))


@pytest.mark.parametrize(
    ("wrapper", "expected"), [(nn.Sequential, False), (Pure, False), (STEERED, False), (Logging, True), (WATCHED, True)]
)
def test_backward_stays_intercepted_only_where_the_model_could_not_run_again(wrapper, expected):
    model, seen = wrapper(convnet()), []
    with safe_cudnn(check_results=False):
        for _ in range(3):
            output = model(images()[0])
            output.register_hook(lambda _: seen.append(interception.ops_are_intercepted()))
            output.sum().backward()
    assert seen == [True, expected, expected]


@both_forms
def test_a_model_without_side_effects_has_its_backward_finished_instead(form):
    def build():
        return Pure(convnet())

    def fault(model):
        return inject("not_supported", layer=model.blocks[0][4], phase="backward", step=LATE)

    run = train(form, fault, build, steps=LATE + 2)
    assert run.fired and [(each.remedy, each.layer) for each in run.incidents] == [("disable_cudnn", "blocks.0.4")]
    assert_identical(run, train(build=build, steps=LATE + 2))


@both_forms
@pytest.mark.parametrize("ahead", [False, True])
def test_the_layers_own_hook_runs_once(form, ahead):
    model, guarding, seen, x = Logging(convnet()).eval(), Guarding(form), [], images()[0]
    layer = model.body[4]
    (layer.register_forward_pre_hook if ahead else layer.register_forward_hook)(lambda *_: seen.append(1))
    with torch.no_grad():
        for _ in range(LATE):
            guarding(model.__call__, x)
        with inject("no_engine", layer=layer) as fault:
            if ahead:
                with pytest.raises(RuntimeError, match="engine"):
                    guarding(model.__call__, x)
            else:
                output = guarding(model.__call__, x)
    assert fault.fired and len(seen) == len(model.stats["sizes"]) == LATE + 1
    assert ahead or torch.equal(output, model.body(x) * (LATE + 1))
