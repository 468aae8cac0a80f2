"""Random models, steps and fault points: none ends silently wrong."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from cudnn_guard.testing import inject
from tests.endings import Net, Trial, ending, plain_step
from tests.microbatch import test_steps
from tests.microbatch.test_dependence import ACROSS_ROWS, mixed
from tests.state.test_hooks import HARMLESS, HOOKS
from tests.state.test_model_state import RESTORED
from tests.training import assert_close, assert_identical, images, train


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


LAYERS = [
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.ConvTranspose2d(4, 4, 1),
    lambda: Residual(nn.Conv2d(4, 4, 1), nn.Tanh()),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.Dropout(0.2),
    nn.Softplus,
    Centred,
]
STEPS = [*test_steps.SIMPLE, test_steps.contrastive, test_steps.gradient_penalty]


def attempt(number):
    rng = random.Random(number)
    chosen = rng.choices(LAYERS, k=rng.randint(1, 4))
    step, rows, form = rng.choice(STEPS), rng.randint(6, 13), rng.choice(["decorator", "block"])
    kind, phase = rng.choice(["out_of_memory", "out_of_memory", "no_engine"]), rng.choice(["forward", "backward"])
    at = None if step in (test_steps.hand_written_sgd, test_steps.two_optimizers) else rng.choice([None, 0, 2])
    limit, place = rng.randint(3, 5), rng.choice([0, -3, -1])

    def build():
        middle = (layer() for layer in chosen)
        return nn.Sequential(nn.Conv2d(3, 4, 1), *middle, nn.Conv2d(4, 1, 1), nn.Flatten(), nn.Linear(36, 5))

    def fault(model):
        return inject(kind, layer=model[place], phase=phase, step=at, max_batch=limit)

    setting = {"build": build, "step": step, "data": lambda: images(rows), "steps": 3}
    try:
        run = train(form, fault, **setting)
    except RuntimeError as error:
        assert "injected" in str(error) and "gave up" in error.__notes__[0]
        assert form == "block"
        return "refused"
    assert run.fired and all(incident.recovered for incident in run.incidents)
    if not all(incident.exact for incident in run.incidents):
        assert kind == "out_of_memory"
        assert any(isinstance(layer, (nn.BatchNorm2d, nn.Dropout)) for layer in build())
        return "flagged"
    (assert_identical if kind == "no_engine" else assert_close)(run, train(**setting))
    return "equal"


@pytest.mark.parametrize("first", range(0, 60, 30))
def test_each_run_is_equal_or_flagged_or_refused(first):
    torch.manual_seed(first)
    endings = [attempt(number) for number in range(first, first + 30)]
    assert endings.count("equal") >= 15
    assert endings.count("refused") <= 4


def stateful_job(number):
    """A model with random state, dependence on the batch, hooks and a plain argument."""
    rng = random.Random(number)
    kinds = rng.sample(sorted(RESTORED), rng.randint(1, 2))
    across = rng.choice([*ACROSS_ROWS.values(), *[torch.sin] * len(ACROSS_ROWS)])
    hooks, mixes_at = rng.sample(sorted(HARMLESS), rng.randint(0, 2)), rng.randrange(10)

    def middle(net, hidden, share):
        for part in net.parts:
            hidden = part(hidden).tanh().repeat(1, 2)
        return mixed(across(hidden), share)

    net, rows, shares = Net(middle, parts=nn.ModuleList(RESTORED[kind]() for kind in kinds)), [], {}
    for hook in hooks:
        HOOKS[hook](net, rows)

    def step(x):
        share = shares.setdefault(x.sum().item(), 0.5 * (len(shares) == mixes_at))
        return plain_step(net, x, share), list(rows)

    return net, step


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("first", range(0, 40, 20))
def test_so_is_each_run_with_state_hooks_generators_and_plain_arguments(first):
    found = []
    for number in range(first, first + 20):
        rng = random.Random(-number)
        form, phase = rng.choice(["decorator", "block"]), rng.choice(["forward", "forward", "backward"])
        found.append(ending(partial(stateful_job, number), Trial(form, phase, rng.random() < 0.6, rng.randrange(6))))
    assert found.count("equal") >= 10
