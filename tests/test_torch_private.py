"""Each private torch API that the guard uses still does what the guard expects of it."""

import importlib.util
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from cudnn_guard import torch_private as private
from cudnn_guard.intercept import installation
from cudnn_guard.ops import registry
from cudnn_guard.testing import inject
from cudnn_guard.torch_private import interception, lookup, module_calls, patches
from tests.training import needs_held_saves


def leaf():
    return torch.ones(2, requires_grad=True)


def test_nothing_is_lost():
    assert lookup.LOST == {}


def test_a_missing_api_loses_one_feature_and_is_said(monkeypatch, logs):
    monkeypatch.setattr(lookup, "LOST", {})
    assert lookup.find("no.such.thing", "flying", "stand-in") == "stand-in"
    installation.say_what_is_lost()
    assert "does without flying" in logs[0] and "torch.no.such.thing" in logs[0]


def test_no_other_module_uses_a_private_api():
    package = Path(private.__file__).parents[1]
    pattern = re.compile(
        r"\btorch\.(?:\w+\.)*_(?!_)|(?:from|import) torch\S*\._|\._(?:version|base|modules|parameters)\b"
    )
    files = (path for path in package.rglob("*.py") if pattern.search(path.read_text().replace("guard._version", "")))
    assert {path.parent.name for path in files} == {"torch_private"}


def test_tensors():
    tensor = torch.ones(4)
    before = private.version(tensor)
    private.add_all([tensor], [torch.ones(4)])
    assert private.version(tensor) > before and private.view_base(tensor[:2]) is tensor
    private.copy_all([tensor], [-torch.ones(4)])
    assert [float(norm) for norm in private.norms([tensor], 1, torch.float32)] == [4]


def test_gradient_hooks():
    x = leaf()
    assert not private.has_gradient_hooks(x) and not private.acts_on_accumulation(x)
    x.register_hook(lambda grad: grad * 2)
    x.register_post_accumulate_grad_hook(lambda _: None)
    assert private.has_gradient_hooks(x) and private.acts_on_accumulation(x)
    with private.gradient_hooks_muted([x]):
        assert torch.autograd.grad(x.sum(), x)[0][0] == 1
    assert torch.autograd.grad(x.sum(), x)[0][0] == 2


def test_modules():
    norm = nn.BatchNorm1d(2)
    norm.register_forward_hook(print)
    assert isinstance(norm, private.BatchNorm) and isinstance(nn.InstanceNorm1d(2), private.Norm)
    assert list(private.own_parameters(norm)) == list(private.parameters_in(vars(norm))) == ["weight", "bias"]
    assert list(private.own_buffers(norm)) == ["running_mean", "running_var", "num_batches_tracked"]
    assert private.hooks(norm) == [print]
    assert private.is_bare(nn.ReLU()) and not private.is_bare(norm)
    assert private.is_replica(norm._replicate_for_data_parallel()) and not private.is_replica(norm)
    assert {"_flat_weights", "_flat_weight_refs"} <= vars(nn.LSTM(1, 1)).keys()
    compiled = torch.compile(relu := nn.ReLU(), backend=lambda *_: pytest.fail("compiled"))
    assert private.is_compiled(compiled) and private.uncompiled(compiled) is relu
    assert private.call_eagerly(compiled, -torch.ones(1)) == 0


def test_module_calls_can_be_intercepted():
    class ThreadState:
        @staticmethod
        def on_module(module, call, args, kwargs):
            return call(*args, **kwargs) + 1

    module_calls.intercept_module_calls(ThreadState)
    try:
        assert nn.Identity()(1) == 2
        ThreadState.on_module = None
        assert nn.Identity()(1) == 1
    finally:
        module_calls.intercept_module_calls(None)
    assert nn.Module.__call__.__code__ is not module_calls.MODULE_CALL_CODE


def test_hooks_are_counted_and_removed():
    layer, first, count = nn.Identity(), private.next_hook_id(), private.users_hook_count()
    layer.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    layer.register_forward_hook(lambda _, args, output: output * 2)
    private.add_node_prehook(leaf().sin().grad_fn, print)
    assert private.users_hook_count() == count + 2 and sum(map(len, private.hook_tables(layer))) == 3
    assert private.has_hooks(layer) and not private.has_hooks(nn.Identity())
    with nn.modules.module.register_module_forward_hook(lambda *_: 0):
        assert len(private.hooks(None)) == 1
    private.remove_hooks(layer, lambda key, _: key > first)
    assert layer(1) == 2
    layer.register_forward_hook(print, always_call=True)
    assert private.hooks_called_after_errors(layer) == [print]


def test_storages_and_tangents_are_known():
    tensor = torch.ones(4)
    assert private.storage_id(tensor) == private.storage_id(tensor[2:]) != private.storage_id(tensor.clone())
    with torch.autograd.forward_ad.dual_level():
        assert private.forward_ad_is_active()
    assert not private.forward_ad_is_active()


def test_compilations_are_counted():
    before = private.compiled_frames()
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert private.compiled_frames() > before


def test_modes_that_threads_leave_out_of_order_restore_torchs_flags(monkeypatch):
    monkeypatch.setattr("torch.utils._python_dispatch._is_in_torch_dispatch_mode", False)  # torch 2.4's tracers leak it
    first, second = inject("no_engine"), inject("no_engine")
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        assert is_in_torch_dispatch_mode() and nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 1)).shape == (1, 1, 1)
        other.submit(second.__exit__, None, None, None).result()
    assert not is_in_torch_dispatch_mode()


def test_tracers_are_told_apart():
    seen = []

    def function(x):
        seen.append(private.is_tracing())
        return x + 1

    x = torch.ones(1)
    if has_torchscript := hasattr(torch.jit, "trace"):
        torch.jit.trace(function, x, check_trace=False)
    torch.fx.symbolic_trace(function), make_fx(function)(x), torch.func.vmap(function)(x), function(x)
    assert seen == [True] * (3 + has_torchscript) + [False]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_text_that_torchscript_drops_is_restored():
    class Failing(private.DispatchMode):
        def dispatch(self, op, args, kwargs):
            raise RuntimeError("the lost text")

    scripted, x = torch.jit.script(nn.Tanh()), torch.ones(1)
    with pytest.raises(RuntimeError) as caught, Failing().pushed():
        scripted(x)
    private.restore_text(caught.value)
    assert str(caught.value).count("RuntimeError: the lost text") == 1
    assert isinstance(scripted.forward, private.SCRIPTED) and isinstance(scripted, private.SCRIPTED)


def test_dynamo_keeps_out_of_hidden_code():
    def hidden(x):
        return x + torch.compiler.is_dynamo_compiling()

    private.hide_from_dynamo(hidden.__code__, callees_too=True)
    assert torch.compile(hidden, backend="eager")(torch.zeros(1)) == 0


def test_optimizer_hooks_and_the_engine_are_reached(monkeypatch):
    seen, engine = [], getattr(torch.autograd, private.RUN_BACKWARD)
    add, remove = patches.step_hook_switch(lambda *_: seen.append("before"), lambda *_: seen.append("after"))

    def watching(*args, **options):
        seen.append((len(args) >= 5, options["accumulate_grad"]))
        return engine(*args, **options)

    monkeypatch.setattr(torch.autograd, private.RUN_BACKWARD, watching)
    x = leaf()
    x.sum().backward(), torch.autograd.grad(x.sum(), x), add(), torch.optim.SGD([x]).step(), remove()
    torch.optim.SGD([x]).step()
    assert seen == [(True, True), (True, False), "before", "after"]


def test_nodes():
    first, seen = private.next_node_number(), []
    product = leaf().sin() * torch.tensor(8.0)
    node = product.grad_fn
    assert private.node_number(node) == first + 1 and private.multiplier(node) == 8
    node.register_prehook(lambda _: seen.append((private.in_backward(), private.current_node() is node)))
    private.release_saved_tensors(node.next_functions[0][0])
    with pytest.raises(RuntimeError, match="was freed"):
        product.sum().backward()
    assert seen == [(True, True)] and not private.in_backward()
    reentrant = checkpoint(torch.sin, leaf(), use_reentrant=True).grad_fn
    assert private.is_reentrant_checkpoint(reentrant) and private.python_backward(reentrant).co_name == "backward"


def test_saved_tensor_hooks_are_noticed():
    with torch.autograd.graph.saved_tensors_hooks(abs, abs):
        assert private.saves_are_hooked()
    assert not private.saves_are_hooked()


@needs_held_saves
def test_saved_tensor_hooks_are_read():
    with torch.autograd.graph.saved_tensors_hooks(abs, round):
        assert private.saved_tensor_hooks() == (abs, round)


def test_a_mode_that_a_node_enters_is_gone_after_its_error():
    class Failing(private.DispatchMode):
        def dispatch(self, op, args, kwargs):
            with private.autograd_inside_kernel():
                assert (leaf() * 2).requires_grad
            raise KeyError(private.op_name(op), private.argument_names(op))

    y, mode = leaf().sin(), Failing()
    y.grad_fn.register_prehook(lambda _: mode.push())
    with pytest.raises(KeyError, match=r"aten::cos.*self"):
        y.sum().backward()
    assert torch.ones(1).cos() < 1
    with mode, private.unobserved():
        torch.ones(1).cos()


def test_the_operations_are_there_and_name_their_arguments_as_expected():
    for name, op in registry.OPS.items():
        if name in (private.CUDNN_VARLEN, private.CUDNN_VARLEN_BACKWARD) and private.aten(name) is None:
            continue
        assert {op.input, op.gradient or op.input} <= set(registry.argument_names(name, private.aten(name))), name
    assert private.written_arguments(private.aten("relu_")) == ("self",)


def test_every_kind_of_pad_pool_and_upsampling_is_there():
    for pattern in (pattern for patterns in private.PER_PLANE.values() for pattern in patterns):
        assert any(pattern.format(rank) in registry.OPS for rank in (1, 2, 3)), pattern
    assert private.argument_names(private.aten(private.FLASH_VARLEN))[3:5] == ("cum_seq_q", "cum_seq_k")


def test_torch_says_whether_a_ctc_loss_goes_to_cudnn():
    assert private.argument_names(private.ctc_uses_cudnn)[2:] == ("input_lengths", "target_lengths", "blank")


def test_the_packed_log_sum_exp():
    """tests/gpu/test_substitutes.py gives it to cuDNN."""
    assert private.as_cudnn_packs_it(torch.zeros(2, 5)).shape in ((2, 5), (5, 2, 1))


def test_decomposing_and_plain_attention():
    x = torch.randn(1, 2, 3, 3)
    assert torch.equal(private.decompose(private.aten("conv2d"), (x, x), {}), torch.conv2d(x, x))
    assert private.decompose(private.aten("cos"), (x,), {}) is NotImplemented
    torch.testing.assert_close(private.plain_attention(x, x, x, scale=1.0), (x @ x.mT).softmax(-1) @ x)


def test_a_kernel_is_reached_only_while_interception_is_on_and_in_backward_too():
    interception.add_kernel(private.aten("digamma"), lambda call, args, kwargs: call(*args) * 0)
    x = leaf()
    with interception.intercepting_ops(True):
        assert interception.ops_are_intercepted() and not x.digamma().any()
        assert not torch.autograd.grad(x.lgamma().sum(), x)[0].any()
    assert x.digamma().all()


def test_of_two_kernels_the_last_is_nearer_to_torchs():
    op = private.aten("sinc")
    interception.add_kernel(op, lambda call, args, kwargs: call(*args) + 1, is_last=True)
    interception.add_kernel(op, lambda call, args, kwargs: call(*args) * 3)
    with interception.intercepting_ops(True):
        assert torch.zeros(1).sinc() == (1 + 1) * 3


def test_the_operations_that_are_named_exist():
    names = (private.CUDNN_ATTENTION, private.CPU_ATTENTION, *private.OTHER_ATTENTION, private.CUDNN_RNN)
    names += (private.FLATTEN_RNN_WEIGHTS, private.CONVOLUTION, *private.ASSERTIONS, private.PACK_SEQUENCE)
    assert [name for name in names if private.aten(name) is None] == []


def test_the_flag_can_be_set_when_it_is_frozen(monkeypatch):
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    private.set_cudnn_enabled(False)
    assert not torch.backends.cudnn.enabled
    private.set_cudnn_enabled(True)


def test_collectives_and_the_reducer(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        before = private.count_collectives()
        dist.all_reduce(torch.ones(1))
        assert private.count_collectives() == before + 1
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), static_graph=True)
        assert private.has_plain_reducer(ddp) and private.in_first_static_step(ddp)
        ddp(torch.ones(1, 1)).sum().backward()
        assert not private.in_first_static_step(ddp) and private.has_finished_reduction(ddp)
        ddp(torch.ones(1, 1)).sum().backward(inputs=[ddp.module.bias])
        assert not private.has_finished_reduction(ddp)
    finally:
        dist.destroy_process_group()


def test_the_flags_that_choose_a_kernel_are_read():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        before = private.cudnn_flags()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert private.cudnn_flags() != before
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True, benchmark=True):
        assert private.cudnn_flags() != before and len(before) == 5


def test_indexing_has_a_key_of_its_own():
    assert interception.claim_index_key()
    interception.intercept_indices(True)
    try:
        assert interception.indices_are_intercepted() and not interception.ops_are_intercepted()
        assert torch.ones(2).sum() == 2
    finally:
        interception.intercept_indices(False)


def test_only_dispatched_overloads_are_listed():
    assert torch.ops.aten.index.Tensor in private.overloads("index")
    assert torch.ops.aten.index.str not in private.overloads("index")
    assert private.overloads("no_such_operation") == []


def test_a_subclass_can_be_taken_off_and_is_off_in_its_own_backward():
    class Tagged(torch.Tensor):
        pass

    def note(_):
        kinds.append(type(tagged + 1))
        with torch._C._EnableTorchFunction():
            kinds.append(type(tagged + 1))

    tagged, kinds, x = torch.ones(2).as_subclass(Tagged), [], leaf()
    plain = private.as_kernels_see(tagged)
    tagged.add_(1)
    assert type(plain) is torch.Tensor and plain.tolist() == [2, 2]
    assert private.version(plain) == private.version(tagged)
    x.register_hook(note)
    x.as_subclass(Tagged).sum().backward()
    assert kinds == [torch.Tensor, Tagged]


def test_a_modules_members_and_the_methods_that_change_it():
    layer = nn.Linear(1, 1)
    layer.register_buffer("scale", torch.ones(1), persistent=False)
    layer.child = nn.Identity()
    assert [list(table) for table in private.member_tables(layer)] == [["weight", "bias"], ["scale"], ["child"]]
    assert private.unsaved_buffer_names(layer) == {"scale"}
    assert all(getattr(nn.Module, name).__code__.co_name == name for name in private.MODULE_MUTATORS)
    assert torch.Tensor.register_post_accumulate_grad_hook.__module__ == private.TENSOR_MODULE


def test_the_modules_that_are_named_exist():
    for name in (*private.DISPATCH_MODULES, *private.COMPILER_MODULES, *private.HOMES_OF_REDUCERS):
        assert importlib.util.find_spec(name), name


def test_a_chain_of_schedulers_shows_its_parts():
    step = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([leaf()], lr=1.0), 1)
    assert private.inner_schedulers(torch.optim.lr_scheduler.ChainedScheduler([step])) == [step]


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = [0]

    def forward(self, x):
        self.sizes.append(len(x))
        return x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize(("kind", "expected"), [(Listing, True), (Counting, True), (nn.Tanh, False)])
def test_torchscript_shows_whether_it_keeps_state(kind, expected):
    assert private.script_keeps_state(torch.jit.script(nn.Sequential(kind()))) == expected


@pytest.mark.parametrize("compiled", [False, True])
def test_a_compiled_call_is_told_from_a_disabled_one(compiled):
    found = []
    wrapper = (partial(torch.compile, backend="eager") if compiled else torch.compiler.disable)(lambda x: x + 1)
    wrapper(leaf())
    sys.setprofile(lambda frame, event, _: found.append(event == "call" and private.calls_compiled_code(frame)))
    try:
        with patches.eager_stance():
            wrapper(leaf())
    finally:
        sys.setprofile(None)
    assert any(found) == compiled


def test_a_losss_nodes_show_what_it_divides_by():
    labels, weights = torch.tensor([0, 1, -100]), torch.tensor([1.0, 3.0])
    loss = nn.functional.cross_entropy(torch.ones(3, 2, requires_grad=True), labels, weights)
    assert (private.reduction_of(loss.grad_fn), private.target_weight(loss.grad_fn)) == (1, 4)
    assert private.input_shape(loss.mean().grad_fn) == ()
    x = torch.ones(3, 2, requires_grad=True)
    assert {private.input_shape(each.grad_fn) for each in (x.sum(), nn.functional.mse_loss(x, x * 2))} == {(3, 2)}
    two = torch.tensor(2.0)
    assert [private.constant_of(each.grad_fn) for each in (loss / 2, two * loss, loss * loss)] == [2, 2, None]


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_cross_entropys_node_shows_its_reduction(reduction):
    loss = nn.functional.cross_entropy(leaf()[None], torch.tensor([0]), reduction=reduction)
    assert private.sums_over_targets(loss.grad_fn) == (reduction == "sum")


def test_overrides_can_be_passed_by():
    class Refuses(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    with private.without_overrides():
        assert torch.ones(2).as_subclass(Refuses).numel() == 2


def test_the_largest_magnitude_is_a_norm():
    difference = torch.tensor([-3.0, 1.0])
    assert float(private.norms([difference], float("inf"), None)[0]) == 3


@pytest.mark.gpu
def test_the_allocators_settings_are_read_and_written():
    torch.zeros(1, device="cuda")
    before = private.allocator_settings()
    private.set_allocator_settings("max_split_size_mb:512")
    assert private.allocator_settings() == "max_split_size_mb:512"
    private.set_allocator_settings(before)
    assert private.custom_allocator is not None


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its nodes do not show their shapes")
def test_a_graph_keeps_the_shapes_of_its_results_after_backward():
    result = torch.ones(2, 3, requires_grad=True).exp()
    view = result.view(6)
    view.sum().backward()
    assert (private.result_shapes(result.grad_fn), private.result_shapes(view.grad_fn)) == ([(2, 3)], [])
    assert list(private.own_modules(torch.nn.Sequential(torch.nn.ReLU()))) == ["0"]
