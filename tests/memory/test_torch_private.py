"""The private torch APIs beneath the fallback and the replay still do what the guard expects of them."""

import contextlib
import importlib
import weakref

import pytest
import torch
import torch.multiprocessing.reductions
from torch.nn.attention import SDPBackend, sdpa_kernel

from cudnn_guard import torch_private as private
from cudnn_guard.engine.fault import requested_bytes
from cudnn_guard.torch_private import patches

needs_hooks = pytest.mark.skipif(not private.CAN_READ_SAVED_TENSOR_HOOKS, reason="needs torch 2.8")


class Passing(private.DispatchMode):
    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs)


@pytest.mark.skipif(torch.__version__ < "2.5" and not torch.version.cuda, reason="only a build for CUDA has the count")
def test_counting_the_tensors_on_a_storage():
    tensor = torch.ones(4)
    storage, view = tensor.untyped_storage(), tensor.detach()
    assert private.tensors_on(storage) == 2 and private.storage_address(storage) == private.storage_id(view)
    del tensor, view
    assert private.tensors_on(storage) == 0


def test_a_storage_keeps_its_attributes_for_as_long_as_a_tensor_uses_it():
    tensor = torch.ones(4)
    vars(tensor.untyped_storage())["tag"] = 1
    assert vars(tensor[1:].untyped_storage()) == {"tag": 1}


def test_shared_storages():
    tensor = torch.ones(4)
    torch.multiprocessing.reductions.reduce_storage(tensor.untyped_storage())
    assert private.storage_id(tensor) in private.shared_storages()


def test_a_stream_check_remembers_its_devices_stream(monkeypatch):
    current = {0: 7, 1: 8}
    monkeypatch.setattr(private, "raw_stream", current.get)
    checks = [private.stream_check(torch.device(name)) for name in ("cpu", "cuda:0", "cuda:1")]
    assert [each() for each in checks] == [True, True, True]
    current[1] = 7
    assert [each() for each in checks] == [True, True, False]


def test_kernel_flags():
    before = private.kernel_flags()
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=not torch.backends.cudnn.allow_tf32):
        changed = private.kernel_flags()
    private.set_kernel_flags(changed)
    is_off = not torch.backends.cudnn.enabled and private.kernel_flags() == changed
    private.set_kernel_flags(before)
    assert is_off and sum(a != b for a, b in zip(before, changed, strict=True)) >= 2
    assert private.kernel_flags() == before


def test_a_mode_goes_beneath_the_users_and_outlasts_it():
    ours, theirs = Passing(), Passing()
    with theirs.entered():
        ours.insert()
        assert private.active_modes() == [ours, theirs]
    assert private.active_modes() == [ours]
    with patches.modes_may_end_anywhere, torch.inference_mode():
        ours.remove()
    assert not private.active_modes() and torch.ones(1) + 1 == 2


def test_without_autocast():
    with torch.autocast("cpu"), private.without_autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@needs_hooks
def test_hooks_can_be_removed_from_beneath_others_and_before_a_transform():
    torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.negative).__enter__()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        private.remove_saved_tensor_hooks(torch.negative)
        assert private.saved_tensor_hooks() == (torch.clone, torch.clone)
    torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.negative).__enter__()
    with patches.before_hooks_are_forbidden(lambda: private.remove_saved_tensor_hooks(torch.negative)):
        assert torch.func.grad(torch.square)(torch.tensor(3.0)) == 6
    assert not private.saves_are_hooked()


@needs_hooks
def test_what_a_node_has_saved():
    result = torch.ones(2, requires_grad=True).exp()
    assert [each.data_ptr() for each in private.saved_tensors(result.grad_fn)] == [result.data_ptr()]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert not list(private.saved_tensors(result.exp().grad_fn))


def test_a_callback_ends_backward_with_its_error():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: private.after_backward(lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()


@pytest.mark.parametrize("words", ["Tried to allocate", "Allocation was preemptively rejected. Requested size:"])
def test_the_size_in_torchs_message(words):
    assert 2**31 <= requested_bytes(f"CUDA out of memory. {words} 2.00 GiB. GPU 0 has 80.00 GiB") < 1.1 * 2**31


def test_a_tensor_that_only_cpp_holds_does_not_pass_for_pythons():
    holder = torch.ones(2, requires_grad=True)
    holder.grad = torch.ones(2)
    ref = weakref.ref(holder.grad)
    assert private.owners(private.revive(ref)) == 2


def test_a_tensor_counts_its_owners_in_cpp():
    tensor = torch.ones(2)
    before, holder = private.owners(tensor), torch.ones(2, requires_grad=True)
    holder.grad = tensor
    assert (before, private.owners(tensor)) == (1, 2)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_backward_pass_says_which_it_is_and_whether_it_keeps_the_graph(retain_graph):
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append((private.backward_id(), private.keeps_graph())))
    for _ in range(2):
        x.sum().backward(retain_graph=retain_graph)
    assert seen[0][0] != seen[1][0] and seen[0][1] is (retain_graph or torch.__version__ < "2.5")


def test_an_optimizer_loops_over_the_groups_that_it_is_given():
    weight, seen = torch.ones(2, requires_grad=True), []
    weight.grad = torch.ones(2)
    with patches.regrouping_optimizer_tensors(lambda groups: seen.extend(groups.values()) or {}):
        torch.optim.SGD([weight], lr=1.0, foreach=True).step()
    (((weights, grads, *_), _),) = seen
    assert weights[0] is weight and grads[0] is weight.grad and weight.all()


def test_inductor_calls_its_libraries_through_a_table():
    importlib.import_module("torch._inductor.lowering")
    table, entered = importlib.import_module("torch._inductor.select_algorithm").extern_kernels, []
    with patches.around_extern_kernels(lambda: contextlib.nullcontext(entered.append(True))):
        assert table.mm(torch.ones(1, 2), torch.ones(2, 1)) == 2
    table.mm(torch.ones(1, 2), torch.ones(2, 1))
    assert entered == [True] and importlib.import_module(private.COMPILE_WORKERS)


def test_a_shared_patch_ends_with_its_last_user():
    events = []

    @patches.SharedPatch
    @contextlib.contextmanager
    def patch():
        events.append("made")
        yield
        events.append("undone")

    with patch:
        with patch:
            pass
        assert events == ["made"]
    assert events == ["made", "undone"]


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_torch_says_whether_attention_would_take_the_formula(backend):
    with sdpa_kernel(backend):
        assert private.attends_by_formula(*torch.ones(3, 1, 1, 4, 8)) is (backend == SDPBackend.MATH)


@pytest.mark.parametrize("out", [torch.empty(2, 3), torch.empty(3, 2).T])
def test_the_derivative_of_log_softmax(out):
    x, grad = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    private.log_softmax_backward(grad, x.detach().log_softmax(1), out)
    assert torch.equal(out, torch.autograd.grad(x.log_softmax(1), x, grad)[0])


@pytest.mark.gpu
def test_the_workspaces_of_cublas_can_be_freed():
    square = torch.ones(64, 64, device="cuda")
    square.mm(square)
    before = torch.cuda.memory_allocated()
    private.free_blas_workspaces()
    assert torch.cuda.memory_allocated() < before


@pytest.mark.gpu
def test_the_allocator():
    called = []
    private.when_cuda_starts(lambda: called.append(1))
    stream = torch.cuda.current_stream(0)
    assert called and private.raw_stream(0) == stream.cuda_stream and not private.is_in_bad_fork()
    assert private.memory_fractions()[0] == 1 and private.allocator_settings() is not None
