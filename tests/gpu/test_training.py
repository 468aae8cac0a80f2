"""Real models, under a real memory cap and real faults."""

import copy

import pytest
import torch
import torch.nn.functional as F
from loguru import logger
from torch import nn

from cudnn_guard import safe_cudnn
from tests.gpu.faults import SLICES, cap_memory, errata
from tests.gpu.test_faults import near
from tests.training import Guarding, both_forms, note

pytestmark = pytest.mark.gpu


def pictures(rows, size=224):
    return lambda: (torch.randn(rows, 3, size, size, device="cuda"), torch.randint(10, (rows,), device="cuda"))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def convnext():
    import torchvision

    model = torchvision.models.convnext_tiny(num_classes=10, stochastic_depth_prob=0.0)
    return model, pictures(48), classify, model.features[1][0].block[3], 0


def resnet(size=224):
    import torchvision

    model = torchvision.models.resnet50(num_classes=10, zero_init_residual=True)
    return model, pictures(64, size), classify, model.conv1, 0


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(10, 256), nn.LSTM(256, 512, 3), nn.Linear(512, 10)

    def forward(self, tokens, state):
        output, state = self.rnn(self.embed(tokens), state)
        return self.head(output), state


def lstm():
    def loss(model, tokens, state):
        return F.cross_entropy(model(tokens, state)[0].flatten(0, 1), tokens.flatten())

    def data():
        return torch.randint(10, (100, 768), device="cuda"), tuple(torch.randn(2, 3, 768, 512, device="cuda"))

    model = Tagger()
    return model, data, loss, model.rnn, 1


def gpt2():
    import transformers

    config = transformers.GPT2Config(n_layer=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = transformers.GPT2LMHeadModel(config)

    def loss(model, tokens):
        return model(tokens, labels=tokens).loss

    return model, lambda: (torch.randint(100, (32, 256), device="cuda"),), loss, model.lm_head, 0


def trainer(name, guarding, **options):
    """A function that makes steps and returns their losses, and the rows that one layer has seen."""
    torch.manual_seed(0)
    model, data, loss_of, layer, dim = globals()[name](**options)
    optimizer, rows = torch.optim.SGD(model.cuda().parameters(), lr=0.002, momentum=0.5), []
    layer.register_forward_pre_hook(lambda module, args: note(rows, args[0].shape[dim]))

    @guarding.wrap
    def step(*batch):
        loss = loss_of(model, *batch)
        loss.backward()
        return loss.detach()

    def train(steps):
        losses = []
        with guarding.block():
            for _ in range(steps):
                optimizer.zero_grad()
                losses.append(step(*data()).item())
                optimizer.step()
        return torch.tensor(losses)

    return train, rows


def capped(name, form):
    steps = 10
    train, rows = trainer(name, Guarding(None))
    expected, whole, need = train(steps + 8), rows[-1], torch.cuda.max_memory_allocated()
    cap_memory(need // 3)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        train(1)
    del train
    guarding = Guarding(form, remedies=SLICES, **({"accumulate": "mean"} if name == "gpt2" else {}))
    train, rows = trainer(name, guarding)
    losses, sliced = train(steps), rows[-1]
    cap_memory()
    losses = torch.cat([losses, train(8)])
    error = ((losses - expected).abs() / expected).max()
    print(f"{need >> 20} MiB; {sliced} of {whole} rows; losses off by {error:.1e}; {len(guarding.incidents)} incidents")
    assert sliced < whole == rows[-1]
    assert guarding.incidents and all(each.recovered and each.cause == "out_of_memory" for each in guarding.incidents)
    assert all(each.exact for each in guarding.incidents) == (name != "resnet")
    assert error < (0.2 if name == "resnet" else 5e-3)


@pytest.mark.parametrize(
    ("name", "form"),
    [("convnext", "block"), ("lstm", "decorator"), ("gpt2", "decorator"), ("resnet", "block"), ("resnet", "decorator")],
)
def test_training_under_a_third_of_the_memory(in_a_process, name, form):
    in_a_process(capped, name, form)


def inference():
    model, x = resnet()[0].cuda().eval(), pictures(256)()[0]
    with torch.inference_mode():
        model(x[:1])  # or cuBLAS puts its workspace into a large block, which can then never be released
        expected, rows = model(x), []
        model.conv1.register_forward_pre_hook(lambda module, args: note(rows, len(args[0])))
        cap_memory(torch.cuda.max_memory_allocated() // 3)
        with safe_cudnn(remedies=SLICES) as guard:
            near(model(x), expected, 5e-3)
            assert rows[-1] < 256
            cap_memory()
            for _ in range(8):
                model(x)
    assert rows[-1] == 256 and [each.exact for each in guard.incidents] == [True]


def test_inference_under_a_third_of_the_memory(in_a_process):
    in_a_process(inference)


def without_engines(form):
    torch.backends.cudnn.allow_tf32 = False
    with pytest.raises(RuntimeError, match="engine"):
        trainer("resnet", Guarding(None), size=64)[0](1)
    guarding = Guarding(form)
    losses = trainer("resnet", guarding, size=64)[0](4)
    torch.backends.cudnn.enabled = False
    near(losses, trainer("resnet", Guarding(None), size=64)[0](4), 5e-3)
    assert len(guarding.incidents) == 2 * 53 and not any(each.replayed for each in guarding.incidents)


@both_forms
def test_resnet_trains_with_no_engine_in_forward_or_backward(in_a_process, tmp_path, form):
    in_a_process(without_engines, form, variables=errata(tmp_path, "ConvFwd", "ConvBwdFilter"))


def memory_in_backward():
    """The forward pass fits, and then the room goes. The old activations must be freed for the slices to fit."""
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()))).cuda()
    x, twin = torch.randn(64, 16, 128, 128, device="cuda"), copy.deepcopy(model)
    twin(x).mean().backward()
    with safe_cudnn(remedies=SLICES) as guard:
        loss = model(x).mean()
        cap_memory(torch.cuda.memory_allocated() + 100 * 2**20)
        loss.backward()
    near(*([parameter.grad for parameter in each.parameters()] for each in (model, twin)), 5e-3)
    assert "backward" in guard.incidents[-1].action


def test_a_block_survives_lack_of_memory_in_backward(in_a_process):
    in_a_process(memory_in_backward)


def last_slice(greedy):
    """A greedy loss needs the room that a slice's graph takes, and in a block nothing could save it."""
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    layers = (layer for _ in range(16) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()))
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).cuda()
    x, rows = torch.randn(256, 16, 128, 128, device="cuda"), []
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    cap_memory(15 * x.nbytes)  # each of the 16 layers keeps as much as the input
    model[-1].register_forward_pre_hook(lambda module, args: note(rows, len(args[0])))
    with safe_cudnn(remedies=SLICES) as guard:
        for _ in range(6):
            del rows[:]
            model.zero_grad()
            output = model(x)
            if greedy:
                torch.empty(8 * x.nbytes, dtype=torch.uint8, device="cuda")
                torch.cuda.empty_cache()
            output.square().sum().backward()
    near([parameter.grad for parameter in model.parameters()], list(expected), 5e-3)
    assert [incident.remedy for incident in guard.incidents] == ["split_batch"]
    assert sum(rows) == 2 * len(x) - (0 if greedy else rows[0])


@pytest.mark.parametrize("greedy", [False, True])
def test_the_last_slice_runs_forward_once_if_the_loss_leaves_room(in_a_process, greedy):
    in_a_process(last_slice, greedy)


def replicas():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh()), torch.randn(8, 4, 8, 8)
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
    with safe_cudnn() as guard:
        nn.DataParallel(model.cuda(), device_ids=[0, 0])(x.cuda()).sum().backward()
    near(model[0].weight.grad, twin[0].weight.grad, 5e-3)
    # While one thread has cuDNN off, a plain second run passes in the other.
    assert all(each.recovered and not each.replayed for each in guard.incidents)
    assert any("this convolution" in each.action for each in guard.incidents)


def test_faults_in_data_parallels_threads(in_a_process, tmp_path):
    in_a_process(replicas, variables=errata(tmp_path, "ConvFwd", "ConvBwdFilter"))


def healthy():
    torch.backends.cudnn.deterministic = True
    expected = trainer("resnet", Guarding(None), size=64)[0](5)
    for form in ("decorator", "block"):
        assert torch.equal(trainer("resnet", Guarding(form), size=64)[0](5), expected)
        model, x, guarding = resnet()[0].cuda(), pictures(8, 64)()[0], Guarding(form, check_results=False)
        said = []
        sink = logger.add(said.append)  # a failure of the guard's own would only be logged
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(3):
            guarding(lambda model=model, x=x: model(x).sum().backward())
        torch.cuda.set_sync_debug_mode("default")
        logger.remove(sink)
        assert not said


def test_a_healthy_run_has_the_same_bits_and_synchronises_only_to_check_results(in_a_process):
    in_a_process(healthy)
