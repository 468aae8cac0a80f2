"""The private torch APIs beneath the fallback and the replay still do what the guard expects of them."""

import pytest
import torch
import torch.multiprocessing.reductions

from cudnn_guard import torch_private as private
from cudnn_guard.engine.fault import requested_bytes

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
    with private.modes_may_end_anywhere(), torch.inference_mode():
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
    with private.before_hooks_are_forbidden(lambda: private.remove_saved_tensor_hooks(torch.negative)):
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


@pytest.mark.gpu
def test_the_allocator():
    called = []
    private.when_cuda_starts(lambda: called.append(1))
    stream = torch.cuda.current_stream(0)
    assert called and private.raw_stream(0) == stream.cuda_stream and not private.is_in_bad_fork()
    assert private.memory_fractions()[0] == 1 and private.allocator_settings() is not None
