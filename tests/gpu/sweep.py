"""Seeded calls of every guarded operation, each compared under the guard with float64, forward and backward.

`python -m tests.gpu.sweep FIRST END` runs those seeds, and prints what it found.
"""

import collections
import contextlib
import copy
import functools
import math
import random
import sys
import warnings
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from loguru import logger
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

from cudnn_guard import safe_cudnn
from cudnn_guard.state import trees
from tests.checks.layers import Function
from tests.ops import test_varlen

HALVES = (torch.float16, torch.bfloat16)
TOLERANCES = {torch.float64: 1e-6, torch.float32: 0.01, torch.float16: 0.02, torch.bfloat16: 0.08}
LENGTHS = (1, 2, 7, 48, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 320)
LAYOUTS = ("dense",) * 4 + ("channels last",) * 2 + ("swapped",) * 2 + ("permuted", "gaps", "steps", "odd", "expanded")


@dataclass
class Case:
    """A module and its inputs on the CPU. Those that are not `fixed` get the case's type, and gradients."""

    title: str
    module: nn.Module
    inputs: list
    fixed: list = field(default_factory=list)
    dtype: torch.dtype = torch.float32
    weights: torch.dtype | None = None  # where they have another type
    autocast: bool = False  # then the inputs and the weights stay in float32
    backends: tuple = ()  # of attention; none leaves the choice to torch
    learns: bool = True


def typed(
    draw, title, module, inputs, types=(torch.float32, torch.float32, torch.float64, *HALVES, *HALVES), **options
):
    dtype = draw.choice(types)
    module = module if isinstance(module, nn.Module) else Function(module)
    return Case(title, module, inputs, dtype=dtype, autocast=dtype in HALVES and draw.random() < 0.25, **options)


def batch(draw, most=5):
    return draw.choices([0, 1, draw.randint(2, most), 17, 66000], [2, 15, 70, 12, 0.5])[0]


def convolution(draw):
    dims, rows, transposed = draw.choice([1, 2, 2, 2, 3]), batch(draw), draw.random() < 0.25
    groups = draw.choice([1, 1, 1, 2, 4, 16]) if rows < 99 else 1
    channels = [groups * draw.choice([1, 2, 3, 4, 8] + [16, 33, 64] * (groups == 1 and rows < 99)) for _ in range(2)]
    kernel = [draw.choice([1, 2, 3, 3, 5, 7][: 6 if dims < 3 and rows < 99 else 3]) for _ in range(dims)]
    stride, dilation = ([draw.choice([1, 1, 2, 3][: 3 if rows < 99 else 1]) for _ in range(dims)] for _ in range(2))
    options = {"stride": stride, "dilation": dilation, "padding": [draw.randint(0, size // 2) for size in kernel]}
    if transposed:
        options["output_padding"] = [draw.randrange(each) for each in stride]
    elif draw.random() < 0.15:
        options.update(stride=1, padding="same")
    extra = (0, 1) if rows > 99 else (0, 3, 8) if dims == 3 else (0, 5, 16, 31, 62, 63, 64)
    sizes = [(size - 1) * gap + 2 + draw.choice(extra) for size, gap in zip(kernel, dilation, strict=True)]
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    layer = kind(*channels, kernel, groups=groups, bias=draw.random() < 0.5, **options)
    if dims > 1 and draw.random() < 0.3:
        layer.to(memory_format=torch.channels_last if dims == 2 else torch.channels_last_3d)
    return typed(draw, "convolution", layer, [torch.randn(rows, channels[0], *sizes)])


def norm(draw):
    dims, rows, channels = draw.randint(1, 3), batch(draw), draw.choice([1, 3, 4, 8, 33, 64])
    sizes = [draw.choice([3, 4, 8] if dims == 3 else [9, 16, 63, 64, 65]) if rows < 99 else 2 for _ in range(dims)]
    kind = "InstanceNorm" if draw.random() < 0.3 and 0 < rows < 99 else "BatchNorm"
    options = {"affine": draw.random() < 0.85, "track_running_stats": draw.random() < 0.7}
    layer = getattr(nn, f"{kind}{dims}d")(channels, **options).train(draw.random() < 0.7)
    for weight in layer.parameters():
        nn.init.normal_(weight, mean=1.0, std=0.3)
    case = typed(draw, kind, layer, [torch.randn(rows, channels, *sizes) + draw.choice([0, 2])])
    case.weights = torch.float32 if case.dtype in HALVES and draw.random() < 0.7 else None
    return case


class Recurrent(nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x, *state):
        x = pack_padded_sequence(x, self.lengths, self.layer.batch_first) if self.lengths else x
        state = [each.contiguous() for each in state]  # cuDNN takes no others
        output, final = self.layer(x, (tuple(state) if len(state) > 1 else state[0]) if state else None)
        return output.data if self.lengths else output, final


def rnn(draw):
    kind, width, hidden = draw.choice([nn.LSTM, nn.LSTM, nn.GRU, nn.RNN]), draw.choice([1, 5, 32]), draw.choice([8, 33])
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options.update({"proj_size": 4} if kind is nn.LSTM and draw.random() < 0.2 else {})
    layer = kind(width, hidden, draw.randint(1, 2), **options).train(draw.random() < 0.9)
    rows, steps = max(1, batch(draw)), draw.choice([1, 2, 3, 5, 7, 7, 12, 12, 64, 65])
    steps = min(steps, 2) if rows > 99 else steps
    lengths = sorted((draw.randint(1, steps) for _ in range(rows)), reverse=True) if draw.random() < 0.25 else None
    sizes = [options.get("proj_size", hidden), hidden][: draw.choice([0, 2 if kind is nn.LSTM else 1])]
    state = [torch.randn(layer.num_layers * (1 + layer.bidirectional), rows, size) for size in sizes]
    x = torch.randn((rows, steps, width) if layer.batch_first else (steps, rows, width))
    return typed(draw, "rnn", Recurrent(layer, lengths), [x, *state])


def attention(draw):
    rows, heads, width = batch(draw, 3), draw.choice([1, 2, 4]), draw.choice([8, 32, 64, 64, 72, 128, 256])
    queries = draw.choice(LENGTHS[:3] if rows > 99 else LENGTHS)
    keys, width = queries if draw.random() < 0.6 or rows > 99 else draw.choice(LENGTHS), 8 if rows > 99 else width
    options = {"scale": draw.choice([None, None, 0.05])}
    shared = heads // 2 if heads > 1 and torch.__version__ >= "2.5" and draw.random() < 0.25 else heads
    options.update({"enable_gqa": True} if shared != heads else {})
    shapes = ((heads, queries, width), (shared, keys, width), (shared, keys, draw.choice([width] * 5 + [64])))
    inputs, masks = [torch.randn(rows, *shape) for shape in shapes], []
    case = typed(draw, "attention", nn.Identity(), inputs, (*HALVES * 5, torch.float32))
    masking = draw.choice(["none", "causal", "bool", "bool", "own type", "float32"])
    if masking not in ("none", "causal"):
        leading = draw.choice([(), (1, 1), (rows, 1), (1, heads), (rows, heads)])
        allowed = torch.rand(*leading, draw.choice([queries, queries, 1]), keys) < 0.7
        allowed[..., 0] = True
        bias = (torch.randn(allowed.shape) * draw.randint(0, 1)).to(case.dtype).masked_fill(~allowed, -math.inf)
        masks = [allowed if masking == "bool" else bias.float() if masking == "float32" else bias]
    if draw.random() < 0.1:  # scores near -100
        inputs[0][..., 0], inputs[1][..., 0] = 4, -25 / (options["scale"] or width**-0.5)
        masking += ", low scores"

    def attend(query, key, value, mask=None):
        mask = mask.double() if mask is not None and mask.is_floating_point() and query.itemsize == 8 else mask
        if "low" in masking:  # the gradient of that column is a sum that cancels
            query, key = (torch.cat([each[..., :1].detach(), each[..., 1:]], -1) for each in (query, key))
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal="causal" in masking, **options)

    case.title, case.module, case.fixed = f"attention ({masking})", Function(attend), masks
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * 3]
    case.backends = draw.choice([(), (), (), *((each, SDPBackend.MATH) for each in others)])
    return case


def packed_attention(draw):
    lengths = [draw.choice(LENGTHS[3:]) for _ in range(draw.randint(1, 3))] + [200]
    offsets, is_causal = torch.tensor([0, *lengths]).cumsum(0).int(), draw.random() < 0.5

    def attend(query, key, value, offsets):
        if query.itemsize > 2 or not query.is_cuda or test_varlen.BACKWARD is None:
            return test_varlen.by_sequence(query, key, value, offsets, is_causal)
        inputs, offsets = (
            (each.clone(memory_format=torch.contiguous_format) for each in (query, key, value)),
            offsets + 0,
        )
        return test_varlen.FORWARD(*inputs, None, offsets, offsets, max(lengths), max(lengths), True, 0.0, is_causal)[0]

    inputs = list(torch.randn(3, sum(lengths), 2, draw.choice([64, 128])))
    return Case("packed attention", Function(attend), inputs, [offsets], draw.choice(HALVES))


def grid_sample(draw):
    dims, rows = draw.choice([2, 2, 2, 3]), batch(draw)
    usual = draw.random() < 0.7  # cuDNN serves only these options
    options = ("bilinear", "zeros", True) if usual else ("bilinear", draw.choice(["zeros", "border"]), True)
    size, places = draw.choice([3, 5, 9]) if rows < 99 else 3, [draw.choice([1, 2, 7] if rows < 99 else [2])] * dims
    # The gradient jumps at the centres of pixels, so the points keep away from them.
    grid = (torch.randint(-1, size, (rows, *places, dims)) + 0.25 + torch.rand(rows, *places, dims) / 2) / (size - 1)
    image = torch.randn(rows, draw.choice([1, 3, 64] if rows < 99 else [1]), *[size] * dims)
    return typed(draw, "grid_sample", lambda *both: F.grid_sample(*both, *options), [image, grid * 2 - 1])


def ctc(draw):
    rows, steps, classes = draw.randint(1, 5), draw.choice([9, 63, 64, 65, 129]), draw.choice([3, 28])
    lengths = [draw.randint(draw.choice([0, 1, 1, 1]), steps // 2) for _ in range(rows)]
    frames = [steps if draw.random() < 0.8 else steps - 1 for _ in range(rows)]
    dtype, on_host = draw.choice([torch.int32] * 4 + [torch.int64]), draw.random() < 0.5
    options = {"reduction": draw.choice(["mean", "sum", "none"]), "zero_infinity": draw.random() < 0.5}
    targets = torch.randint(1, classes, (sum(lengths),), dtype=dtype)

    def loss(scores):
        given = [torch.as_tensor(each, dtype=dtype) for each in (targets, frames, lengths)]
        given = given if on_host else [each.to(scores.device) for each in given]
        return F.ctc_loss(scores.log_softmax(2), *given, **options)

    return Case(
        f"ctc ({options}, {lengths}, {frames}, {dtype}, on the host: {on_host})",
        Function(loss),
        [torch.randn(steps, rows, classes)],
    )


def planes(draw):
    dims, rows = draw.randint(1, 3), batch(draw)
    linear = ("linear", "bilinear", "trilinear")[dims - 1]
    title, function = draw.choice(
        [
            ("pad", lambda x: F.pad(x, (1, 2) * dims, "reflect")),
            ("pad", lambda x: F.pad(x, (1, 0) * dims, "replicate")),
            ("pool", lambda x: getattr(F, f"avg_pool{dims}d")(x, 2)),
            ("pool", lambda x: getattr(F, f"max_pool{dims}d")(x, 2)),
            ("pool", lambda x: getattr(F, f"adaptive_avg_pool{dims}d")(x, 2)),
            ("pool", lambda x: getattr(F, f"adaptive_max_pool{dims}d")(x, 2)),
            ("upsample", lambda x: F.interpolate(x, scale_factor=2, mode="nearest")),
            ("upsample", lambda x: F.interpolate(x, scale_factor=2, mode=linear)),
            ("layer_norm", lambda x: F.layer_norm(x, x.shape[1:])),
            ("softmax", lambda x: x.log_softmax(1)),
            ("scan", lambda x: x.cumsum(1)),
        ]
    )
    sizes = [draw.choice([4, 5] if rows > 99 or dims == 3 else [4, 63, 64, 65]) for _ in range(dims)]
    return typed(draw, title, function, [torch.randn(rows, draw.choice([1, 3, 8][: 3 if rows < 99 else 1]), *sizes)])


KINDS = {convolution: 20, norm: 18, rnn: 10, attention: 12, packed_attention: 1, grid_sample: 10, ctc: 7, planes: 12}


def laid_out(tensor, layout, draw):
    """With the same values, unless it is expanded."""
    ndim = tensor.dim()
    if ndim < 2 or not tensor.numel() or layout == "dense":
        return tensor.clone()
    if layout == "expanded":
        return tensor[:1].clone().expand_as(tensor)
    if layout in ("gaps", "steps", "odd"):
        size = tensor.shape[-1]
        cuts = {"gaps": slice(size), "steps": slice(0, 2 * size, 2), "odd": slice(1, size + 1)}
        return tensor.new_zeros(*tensor.shape[:-1], 2 * size + 8)[..., cuts[layout]].copy_(tensor)
    orders = {"channels last": [0, *range(2, ndim), 1], "swapped": [0, 2, 1, *range(3, ndim)] if ndim > 3 else None}
    order = orders.get(layout) or draw.sample(range(ndim), ndim)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def one_pass(case, module, inputs, fixed, grads):
    """The outputs, the gradients and the running statistics. `grads(outputs)` gives the incoming gradients."""
    leaves, is_exact = [each.detach().requires_grad_(case.learns) for each in inputs], inputs[0].itemsize == 8
    autocast = torch.autocast(inputs[0].device.type, case.dtype) if case.autocast and not is_exact else None
    freed = [torch.full_like(inputs[0], 100) for _ in range(8)]  # what unwritten memory then holds
    del freed
    with autocast or contextlib.nullcontext(), torch.set_grad_enabled(case.learns):
        outputs = trees.tensors(module(*leaves, *fixed))
    leaves += module.parameters()
    found = torch.autograd.grad(outputs, leaves, grads(outputs), materialize_grads=True) if case.learns else ()
    return [each.detach().clone() for each in (*outputs, *found, *module.buffers()) if each.is_floating_point()]


def distance(found, expected):
    """The largest difference, as a share of a tensor's largest value, or of 1 where a sum cancels."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return math.inf
    pairs = [(a, b, b.abs() < torch.finfo(a.dtype).max / 2) for a, b in zip(found, expected, strict=True) if a.numel()]
    shares = [(a - b).abs().where(fits, 0).max() / b.abs().where(fits, 0).max().clamp(1) for a, b, fits in pairs]
    return float(torch.stack(shares).nan_to_num(math.inf, math.inf).max()) if shares else 0.0


@dataclass
class Tally:
    calls: collections.Counter = field(default_factory=collections.Counter)  # forward and backward, by kind
    found: collections.Counter = field(default_factory=collections.Counter)  # the faults that the guard has cured
    refused: collections.Counter = field(default_factory=collections.Counter)  # calls that torch does not take
    problems: list = field(default_factory=list)


def try_seed(seed, device, tally):
    """One layer, which gets the same shapes several times, in other layouts."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    case = draw.choices(list(KINDS), list(KINDS.values()))[0](draw)
    case.learns, dtype = draw.random() < 0.9, torch.float32 if case.autocast else case.dtype
    for weight in case.module.parameters():
        weight.data = weight.data.to(case.dtype).float()
    moved = functools.partial(nn.Module.to, device=device, dtype=case.weights or dtype)
    module, layouts, incidents, lines = None, None, [], []
    for _ in range(draw.randint(3, 6) if max(case.inputs[0].shape) < 9999 else 1):
        if layouts is None or draw.random() < 0.4:  # otherwise only the gradient's layout changes
            shared = draw.choice(LAYOUTS) if draw.random() < 0.7 else None
            layouts = [shared or draw.choice(LAYOUTS) for _ in case.inputs] + [draw.choice(LAYOUTS) for _ in case.fixed]
            if "attention" in case.title and case.backends[:1] != (SDPBackend.CUDNN_ATTENTION,):
                layouts = [each.replace("odd", "gaps") for each in layouts]  # on which torch's own kernels crash
            given = [each.to(case.dtype).to(device, dtype) for each in case.inputs] + [t.to(device) for t in case.fixed]
            given = [laid_out(*pair, draw) for pair in zip(given, layouts, strict=True)]
        inputs, fixed, layout = given[: len(case.inputs)], given[len(case.inputs) :], draw.choice(LAYOUTS)

        def grads(outputs, layout=layout):
            generator = torch.Generator(device).manual_seed(seed)
            drawn = (torch.randn(each.shape, generator=generator, device=device).bfloat16() for each in outputs)
            return [laid_out(t.to(o.dtype), layout, random.Random(seed)) for t, o in zip(drawn, outputs, strict=True)]

        title = f"{case.title}, {case.dtype}{' autocast' * case.autocast}"
        call = f"seed {seed}: {title}, {[tuple(each.shape) for each in given]}, {layouts}, gradient {layout}"
        before = copy.deepcopy(case.module)
        before.load_state_dict((module or case.module).state_dict())
        backends = functools.partial(sdpa_kernel, list(case.backends)) if case.backends else contextlib.nullcontext
        try:
            with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
                exact = copy.deepcopy(before).to(device, torch.float64)
                expected = one_pass(case, exact, [each.double() for each in inputs], fixed, grads)
        except (RuntimeError, ValueError) as error:
            expected = error
        sink = logger.add(lines.append, level="WARNING", filter=lambda record: "failed in" in record["message"])
        try:
            with backends(), safe_cudnn(on_incident=incidents.append):
                module = module or moved(copy.deepcopy(case.module))
                found = one_pass(case, module, inputs, fixed, grads)
        except (RuntimeError, ValueError) as error:
            found = error
        finally:
            logger.remove(sink)
        bare = functools.partial(unguarded, case, moved, before, backends, inputs, fixed, grads)
        if isinstance(error := expected if isinstance(expected, Exception) else found, Exception):
            is_ours = error is found and (hasattr(error, "__notes__") or str(bare()) != str(error))
            tally.problems += [f"{call}: raised {error!r}"] if is_ours else []
            tally.refused[f"{case.title.partition(' (')[0]}: {str(error)[:70]}"] += not is_ours
            return
        tally.calls[case.title.partition(" (")[0]] += 1 + case.learns
        tolerance, off = TOLERANCES[case.dtype], distance(found, expected)
        if tolerance < off < 4 * tolerance and case.title == "grid_sample":  # torch's own rounds the coordinates
            with torch.backends.cudnn.flags(enabled=False):
                off = distance(found, bare())
        tally.problems += [f"{call}: off by {off:.3g}"] if off > tolerance else []
        tally.problems += [f"{call}: {line}" for line in lines]
        for incident in incidents:
            kind = incident.error.partition(": they differ")[0][14:110]
            tally.found[
                f"{case.title.partition(' (')[0]}, {incident.to_dict()['facts']['operation']['phase']}: {kind}"
            ] += 1
        # A call that was not run reads unwritten memory or a misaligned tensor, and the latter may kill the context.
        is_misaligned = "attention" in case.title and "odd" in (*layouts, layout)
        is_blamed = any("values" in each.error and "like this one" not in each.error for each in incidents)
        if is_blamed and not is_misaligned:
            off = math.inf if isinstance(result := bare(), Exception) else distance(result, expected)
            tally.problems += [f"{call}: blamed, but off by {off:.3g}"] if off < tolerance / 4 else []
            print(f"{call}, {' '.join(str(case.module).split())}: cuDNN is off by {off:.3g}")
        del incidents[:], lines[:]


def unguarded(case, moved, module, backends, *arguments):
    """The result, or the error."""
    try:
        with backends():
            return one_pass(case, moved(module), *arguments)
    except (RuntimeError, ValueError) as error:
        return error


def warm_up(device):
    """With GRAPH_JIT_ONLY, torch aborts if `grid_sample` is its first use of cuDNN."""
    with contextlib.suppress(RuntimeError):
        F.conv2d(torch.ones(1, 64, 8, 8, device=device), torch.ones(64, 64, 1, 1, device=device))


def sweep(seeds, device="cuda"):
    tally = Tally()
    warm_up(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in seeds:
            try_seed(seed, device, tally)
    return tally


if __name__ == "__main__":
    logger.remove()
    result = sweep(range(int(sys.argv[1]), int(sys.argv[2])), "cuda" if torch.cuda.is_available() else "cpu")
    for name, counts in vars(result).items():
        print(name, *(sorted(counts.items()) if isinstance(counts, dict) else counts), sep="\n  ")
    sys.exit(bool(result.problems))
