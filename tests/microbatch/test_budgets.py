"""Where micro-batches are the right answer, under a budget of bytes."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.training import seed


def peak(run):
    with inject("out_of_memory", max_bytes=2**40) as unlimited:
        result = run()
    return result, unlimited.peak_bytes


def assert_exact_within(max_bytes, run, expected):
    with (
        inject("out_of_memory", max_bytes=int(max_bytes)) as fault,
        safe_cudnn(exact_only=True, host_memory=0) as guard,
    ):
        result = run()
    assert fault.fired and {each.remedy for each in guard.incidents} == {"split_batch"}
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)


class FixedSize(nn.Module):
    """Attention as vision transformers write it. It takes no other length."""

    def __init__(self):
        super().__init__()
        self.positions, self.qkv = nn.Parameter(torch.randn(256, 4)), nn.Linear(4, 12)

    def forward(self, x):
        query, key, value = self.qkv(x + self.positions).reshape(len(x), 256, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return ((query @ key.transpose(-2, -1)).softmax(-1) @ value).mean(2)


class Masked(nn.Module):
    """It reads its mask in Python, so shapes alone say nothing."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 512)

    def forward(self, ids):
        hidden = self.embed(ids).tanh()
        return (hidden if (ids > 0).all() else hidden * (ids > 0)[..., None]).sum(1)


ONE_ROW = {
    "decoder": (
        lambda: nn.Sequential(nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 1, 1)),
        lambda: torch.randn(3, 3, 32, 32),
    ),
    "fixed size": (FixedSize, lambda: torch.randn(3, 256, 4)),
    "text": (Masked, lambda: torch.randint(1, 9, (3, 64))),
}


@pytest.mark.parametrize("case", ONE_ROW)
@torch.no_grad()
def test_one_row_fits_and_two_do_not(case):
    model, batch = (make() for make in ONE_ROW[case])
    assert_exact_within(1.6 * peak(lambda: model(batch[:1]))[1], lambda: model(batch), model(batch))


@pytest.mark.parametrize("mix", [lambda y: y - y.mean(0), lambda y: y + y.flip(0), lambda y: y[1:]])
@torch.no_grad()
def test_rows_that_mix_are_not_split_although_only_one_fits(mix):
    class Mixing(FixedSize):
        def forward(self, x):
            return mix(super().forward(x))

    model, batch = Mixing(), torch.randn(3, 256, 4)
    budget = int(1.6 * peak(lambda: model(batch[:1]))[1])
    with (
        inject("out_of_memory", max_bytes=budget),
        pytest.raises(torch.cuda.OutOfMemoryError),
        safe_cudnn(host_memory=0),
    ):
        model(batch)


class Remembering(FixedSize):
    """Attention that keeps something in its argument, as a layer does in a key-value cache."""

    def forward(self, x, keep):
        output = super().forward(x)
        keep(output) if callable(keep) else KEEPING[keep["how"]](keep, output)
        return output


KEEPING = {
    "replaced": lambda cache, output: cache.update(keys=torch.cat([cache["keys"], output[:, :1]], 1)),
    "added": lambda cache, output: cache["more"].append(output),
    "in place": lambda cache, output: cache["keys"].add_(1),
}


@pytest.mark.parametrize("how", [*KEEPING, "callback"])
@torch.no_grad()
def test_shapes_alone_do_not_split_a_module_that_changes_its_arguments(how):
    model, batch, seen = Remembering(), torch.randn(3, 256, 4), []
    cache = {"how": how, "keys": torch.zeros(3, 1, 2), "more": []}
    budget = int(1.6 * peak(lambda: model(batch[:1], len))[1])
    with (
        inject("out_of_memory", max_bytes=budget),
        pytest.raises(torch.cuda.OutOfMemoryError),
        safe_cudnn(host_memory=0),
    ):
        model(batch, (lambda output: seen.append(output)) if how == "callback" else cache)
    assert not seen and not cache["more"] and torch.equal(cache["keys"], torch.zeros(3, 1, 2))


@torch.no_grad()
def test_shapes_alone_do_not_split_a_module_whose_next_draw_may_mix_rows():
    class Mixup(FixedSize):
        def forward(self, x):
            return super().forward(x + x.flip(0) if random.random() < 1e-9 else x)

    model, batch = Mixup(), torch.randn(3, 256, 4)
    budget = int(1.6 * peak(lambda: model(batch[:1]))[1])
    with (
        inject("out_of_memory", max_bytes=budget),
        pytest.raises(torch.cuda.OutOfMemoryError),
        safe_cudnn(host_memory=0),
    ):
        model(batch)


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


class Deep(nn.Linear):
    """The graph of one row fits where three rows do without one."""

    def forward(self, x, end):
        x = super().forward(x)
        for _ in range(24):
            x = x.sin()
        return end(x.mean(1, keepdim=True))


def train_with_no_room_for_the_probes_graph(end):
    model, batch = Deep(4, 4096), torch.randn(3, 4)
    budget = int(1.7 * peak(lambda: model(batch[:1], end).sum().backward())[1])
    with inject("out_of_memory", max_bytes=budget), safe_cudnn(host_memory=0) as guard:
        model(batch, end).sum().backward()
    return guard.incidents


def test_a_backward_function_that_the_probe_has_not_seen_is_not_split():
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        train_with_no_room_for_the_probes_graph(NormalisedGradient.apply)
    assert "backward function" in caught.value.__notes__[0]


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_that_the_probe_has_not_seen_is_not_split():
    with pytest.raises(torch.cuda.OutOfMemoryError):
        train_with_no_room_for_the_probes_graph(lambda x: checkpoint(torch.sin, x, use_reentrant=True))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(*(m for size in (3, 16, 16, 16) for m in (nn.Conv2d(size, 16, 1), nn.Tanh())))

    def forward(self, images):
        height, width = (max(image.shape[dim] for image in images) for dim in (1, 2))
        padded = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images]
        return {"loss": self.backbone(torch.stack(padded)).mean()}


def gradients(model, loss):
    model.zero_grad()
    loss().backward()
    return [weight.grad for weight in model.parameters()]


def test_a_detection_batch_of_mixed_sizes():
    model, images = Detector(), [torch.randn(3, *size) for size in [(24, 32), (32, 24), (20, 32), (32, 32)] * 2]

    def run():
        return gradients(model, lambda: model(images)["loss"])

    expected, needed = peak(run)
    assert_exact_within(0.7 * needed, run, expected)


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    seed()
    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, pad_token_id=0, **sizes))


def test_a_model_that_builds_a_cache(llama):
    ids = torch.randint(3, 32, (8, 48))

    def run():
        return gradients(llama, lambda: llama(input_ids=ids, labels=ids, use_cache=True).loss)

    expected, needed = peak(run)
    assert_exact_within(needed / 2, run, expected)


def test_generate_in_a_block(llama):
    ids = torch.randint(3, 32, (8, 48))

    def run():
        return llama.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, min_new_tokens=3)

    expected, needed = peak(run)
    assert_exact_within(0.6 * needed, run, expected)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_fabric_under_mixed_precision(phase):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", precision="bf16-mixed")
    net, batch = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(8, 4)
    model = fabric.setup(net)
    fabric.backward(model(batch).sum())
    expected = [weight.grad for weight in net.parameters()]
    net.zero_grad()
    with (
        inject("out_of_memory", layer=net[2], phase=phase, max_batch=4) as fault,
        safe_cudnn(exact_only=True, host_memory=0),
    ):
        fabric.backward(model(batch).sum())
    assert fault.fired
    torch.testing.assert_close([weight.grad for weight in net.parameters()], expected, rtol=0.03, atol=0.03)


class Slopes(nn.Linear):
    """A number to the power of a tensor, as in ALiBi and in sinusoidal positions."""

    def forward(self, x):
        return super().forward(x * 2 ** -torch.arange(4.0)).tanh().sum(1)


def test_a_power_of_a_number_is_the_same_code_for_any_batch():
    model, x = Slopes(4, 512).requires_grad_(False), torch.randn(12, 4)
    expected, needs = peak(lambda: model(x))
    assert_exact_within(0.7 * needs, lambda: model(x), expected)


def test_a_probe_that_has_no_room_says_so():
    model, x = Slopes(4, 512).requires_grad_(False), torch.randn(12, 4)
    model.register_buffer("table", torch.zeros(2**16))
    with (
        inject("out_of_memory", max_bytes=2**15),
        pytest.raises(torch.cuda.OutOfMemoryError),
        safe_cudnn(host_memory=0) as guard,
    ):
        model(x)
    assert "no room to test" in guard.incidents[-1].action


@torch.no_grad()
def test_hidden_states_that_a_models_first_call_asks_for(llama):
    ids, twin = torch.randint(3, 32, (8, 48)), copy.deepcopy(llama)
    expected, needed = peak(lambda: twin(ids, output_hidden_states=True).hidden_states)
    assert_exact_within(0.7 * needed, lambda: llama(ids, output_hidden_states=True).hidden_states, expected)
