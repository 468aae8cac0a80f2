"""Every use of a private torch API. tests/test_torch_private.py pins what each one does.

This file reads torch and calls it. The others change it: `module_calls`, `interception` and `patches`.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from cudnn_guard.torch_private.lookup import find, nothing

AtenOp: TypeAlias = Any
Hook: TypeAlias = Callable[[Any], Any]

_own_hooks = 0
# Tensors and modules

version: Callable[[Tensor], int] = attrgetter("_version")
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
own_parameters: Callable[[Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[Module], dict[str, Any]] = attrgetter("_modules")
MODULE_INTERNALS = frozenset(vars(Module())) | {"_flat_weights", "_flat_weight_refs", "_compiled_call_impl"}
HOMES_OF_MODULES = ("torch.nn.modules.", "torch.nn.parallel.", "torch._dynamo.")
BatchNorm: type[Module] = find("nn.modules.batchnorm._BatchNorm", "telling batch norm apart", torch.nn.BatchNorm2d)
Norm: type[Module] = find("nn.modules.batchnorm._NormBase", "telling batch norm apart", BatchNorm)
ScriptModule: type = find("jit.ScriptModule", None, slice)  # torch is dropping TorchScript
SCRIPTED = (ScriptModule, find("ScriptMethod", None, slice), find("jit.ScriptFunction", None, slice))
TENSOR_MODULE = Tensor.register_hook.__module__
HOMES_OF_REDUCERS = ("torch.distributed", "torch.nn.parallel")  # they write to gradients and their buckets
DISPATCH_MODULES = ("torch._ops", "torch._compile", "torch._dynamo.eval_frame", "torch.utils._python_dispatch")
MODULE_MUTATORS = (  # the methods of `Module` that change it; an assignment is judged where it stands
    *("train", "_apply", "add_module", "_load_from_state_dict", "register_buffer", "register_parameter"),
    *("register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"),
    "register_full_backward_pre_hook",
)
_foreach_norm = find("_foreach_norm", None, lambda tensors, p, dtype: [t.norm(p, dtype=dtype) for t in tensors])


copy_all: Callable[[list[Tensor], list[Tensor]], object] = find(
    "_foreach_copy_", None, lambda targets, values: list(map(Tensor.copy_, targets, values))
)
add_all: Callable[[list[Tensor], list[Tensor]], object] = find(
    "_foreach_add_", None, lambda targets, values: list(map(Tensor.add_, targets, values))
)


def norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None) -> Sequence[Tensor]:
    result: Sequence[Tensor] = _foreach_norm(tensors, order, dtype=dtype)
    return result


def parameters_in(attributes: Any) -> Any:
    """A module's own parameters by name, from its `__dict__`."""
    return attributes.get("_parameters", ()) if isinstance(attributes, dict) else ()


_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_hook_tables = attrgetter(*_HOOK_TABLES)
_modules = sys.modules[Module.__module__]


def hooks(module: Module | None, forward: bool = True, backward: bool = True) -> list[Callable[..., Any]]:
    """A module's hooks; for None, the global ones."""
    names = _HOOK_TABLES[0 if forward else 2 : 4 if backward else 2]
    found = (getattr(_modules, f"_global{name}") if module is None else getattr(module, name) for name in names)
    return [hook for table in found for hook in table.values()]


def member_tables(module: Module) -> list[dict[str, Any]]:
    """Where a module keeps its parameters, its buffers and its children."""
    found = map(vars(module).get, ("_parameters", "_buffers", "_modules"))
    return [table for table in found if isinstance(table, dict)]


def unsaved_buffer_names(module: Module) -> object:
    """The set that `register_buffer` keeps up, to the same end however often it is called."""
    return vars(module).get("_non_persistent_buffers_set")


def has_hooks(module: Module) -> bool:
    return any(_hook_tables(module))


def hook_tables(module: Module) -> list[dict[Any, Any]]:
    found = (vars(module).get(name) for name in (*_HOOK_TABLES[:2], *_HOOK_OPTIONS))
    return [table for table in found if isinstance(table, dict)]


def inner_schedulers(scheduler: object) -> list[object]:
    """Those that a `SequentialLR` or a `ChainedScheduler` consists of."""
    return list(getattr(scheduler, "_schedulers", ()))


def hooks_called_after_errors(module: Module) -> list[Callable[..., Any]]:
    return [module._forward_hooks[key] for key in module._forward_hooks_always_called]


def script_keeps_state(scripted: Any) -> bool:
    """Whether TorchScript sets an attribute, or changes a list or a dictionary that is one."""
    graph = getattr(scripted, "inlined_graph", None) if hasattr(scripted, "code") else None
    if graph is None:
        return False
    held = (node.output() for node in graph.findAllNodes("prim::GetAttr"))
    users = {use.user.kind() for each in held if each.type().kind() in ("ListType", "DictType") for use in each.uses()}
    writers = ("append", "extend", "insert", "pop", "clear", "remove", "update", "_set_item", "Delete", "add_")
    changes_one = any(f"aten::{name}" in users for name in writers)
    return changes_one or any(graph.findAllNodes(kind) for kind in ("prim::SetAttr", "prim::Print"))


def remove_hooks(module: Module, condition: Callable[[int, Any], bool]) -> None:
    """Those for whose id and function the condition holds."""
    for table in (getattr(module, name) for name in _HOOK_TABLES):
        for key in [key for key, hook in table.items() if condition(key, hook)]:
            del table[key]


def next_hook_id() -> int:
    return RemovableHandle.next_id


def users_hook_count() -> int:
    """Counts up whenever a hook of any kind is registered, but not in `add_node_prehook`."""
    return RemovableHandle.next_id - _own_hooks


def add_node_prehook(node: Node, hook: Callable[..., Any]) -> None:
    global _own_hooks
    _own_hooks += 1
    node.register_prehook(hook)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


_without_subclasses = find("_C.DisableTorchFunctionSubclass", "saving memory on tensor subclasses")


def as_kernels_see(tensor: Tensor) -> Tensor:
    """The plain tensor beneath a subclass that acts only in Python, such as MONAI's or torchvision's."""
    kind: Any = type(tensor)
    if kind is Tensor or isinstance(tensor, torch.nn.Parameter) or _without_subclasses is None:
        return tensor
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        return tensor
    with _without_subclasses(), unobserved():
        return Tensor.detach(tensor)


def forward_ad_is_active() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def acts_on_accumulation(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


@contextlib.contextmanager
def gradient_hooks_muted(leaves: Iterable[Tensor]) -> Iterator[None]:
    """`autograd.grad` runs a leaf's hooks, and the outer backward will run them on the sum."""
    muted = [(hooks, dict(hooks)) for leaf in leaves if (hooks := leaf._backward_hooks)]
    for hooks, _ in muted:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, saved in muted:
            hooks.update(saved)


def is_bare(module: Module) -> bool:
    return not (module._modules or module._parameters or module._buffers)


def is_replica(module: Module) -> bool:
    """Whether DataParallel made this copy for one call."""
    return "_is_replica" in module.__dict__


def uncompiled(module: Module) -> Module:
    children: Any = module._modules  # a scripted module's has no `get`
    return children["_orig_mod"] if "_orig_mod" in children else module  # noqa: SIM401


def is_compiled(module: Module) -> bool:
    return uncompiled(module) is not module or module._compiled_call_impl is not None


def call_eagerly(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module with its hooks, past our interception and past torch.compile."""
    return uncompiled(module)._call_impl(*args, **kwargs)


# Flags

set_cudnn_enabled: Callable[[bool], None] = find(
    "_C._set_cudnn_enabled", None, partial(setattr, torch.backends.cudnn, "enabled")
)  # unlike the public attribute, it also works after torch.backends.disable_global_flags()

_precision = find("_C._get_fp32_precision_getter", None)  # from torch 2.9, where `allow_tf32` may raise


_FLAGS = ("enabled", "benchmark", "deterministic", "sdp_enabled")
_FLAG_READERS = tuple(
    filter(None, (find(f"_C._get_cudnn_{name}", "checking results after a flag changes") for name in _FLAGS))
)  # the public attributes take three times as long, at every model call


def cudnn_flags() -> tuple[object, ...]:
    """Those that choose a kernel."""
    tf32 = (_precision("cuda", "conv"), _precision("cuda", "rnn")) if _precision else torch.backends.cudnn.allow_tf32
    return tf32, *[read() for read in _FLAG_READERS]


def _accessors(getter: str, setter: str, *keys: str) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    read, write = find(f"_C.{getter}", None), find(f"_C.{setter}", None)
    if read is None or write is None:
        return None
    return partial(read, *keys), lambda value: write(*keys, *(value if isinstance(value, tuple) else (value,)))


_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv"))
_SWITCHES = (
    *(f"cudnn_{name}" for name in ("enabled", "benchmark", "deterministic")),
    *(f"cublas_allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    *("cublas_allow_fp16_accumulation", "mkldnn_enabled"),
    *(() if _precision else ("cudnn_allow_tf32", "float32_matmul_precision")),
)
_KERNEL_FLAGS = [
    accessors
    for accessors in (
        *(_accessors(f"_get_{name}", f"_set_{name}") for name in _SWITCHES),
        *(_accessors("_get_fp32_precision_getter", "_set_fp32_precision_setter", *keys) for keys in _PRECISIONS),
    )
    if accessors is not None
]


def kernel_flags() -> list[Any]:
    """All that choose the kernel of a product or a convolution."""
    return [read() for read, _ in _KERNEL_FLAGS]


def set_kernel_flags(wanted: list[Any]) -> None:
    for (read, write), value in zip(_KERNEL_FLAGS, wanted, strict=True):
        if read() != value:
            write(value)


RNN_NAMESPACE: Any = find("_VF", "recovering an RNN's backward pass in place")
RUN_BACKWARD = "_engine_run_backward"
find(f"autograd.{RUN_BACKWARD}", "recovering a backward pass")

# The CUDA allocator. A build without CUDA lacks most of these.

_FALLBACK = "overflowing into host memory"
when_cuda_starts: Callable[[Callable[[], None]], None] = find("cuda._lazy_call", _FALLBACK, nothing)  # or at once
is_in_bad_fork: Callable[[], bool] = find("cuda._is_in_bad_fork", _FALLBACK, bool)
raw_stream: Callable[[int], int] = find("_C._cuda_getCurrentRawStream", None) or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)
set_allocator_settings: Callable[[str], None] = find("_C._accelerator_setAllocatorSettings", None) or find(
    "_C._cuda_cudaCachingAllocator_set_allocator_settings", None, nothing
)
_memory_snapshot = find("cuda.memory._snapshot", "working against fragmentation", dict)
get_fraction = find("_C._cuda_getMemoryFraction", None)  # from torch 2.6
_has_context = find("_C._cuda_hasPrimaryContext", None, bool)
_use_count = find(  # in torch 2.4, only a build for CUDA has it
    "_C._storage_Use_Count", torch.version.cuda and "freeing saved tensors and moving weights", lambda _: sys.maxsize
)


free_blas_workspaces: Callable[[], None] = find("_C._cuda_clearCublasWorkspaces", None, nothing)


def stream_check(device: torch.device) -> Callable[[], bool]:
    """A function that says whether a device's current stream is still the one that it is now."""
    if device.type != "cuda":
        return lambda: True
    index, stream = device.index, raw_stream(device.index)
    return lambda: raw_stream(index) == stream


def allocator_settings() -> str | None:
    """As in PYTORCH_CUDA_ALLOC_CONF. Setting one option resets the others."""
    settings: str | None = _memory_snapshot().get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF")
    return settings


def uses_expandable_segments() -> bool:
    return bool(_memory_snapshot().get("allocator_settings", {}).get("expandable_segments"))


def memory_fractions() -> dict[int, float]:
    """The cap of each GPU. Before torch 2.11, asking for one may start a context there, and setting one has."""
    devices = range(torch.cuda.device_count() if get_fraction else 0)
    if torch.__version__ >= "2.11":
        return {device: get_fraction(device) for device in devices}
    found = {}
    for device in filter(_has_context, devices):
        with torch.cuda.device(device):
            found[device] = get_fraction(device)
    return found


def storage_address(storage: UntypedStorage) -> int:
    """Of the C++ object, which stays the same when its data moves."""
    return int(storage._cdata)


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors use a storage, those in C++ included."""
    return int(_use_count(storage._cdata)) - 1


owners: Callable[[Tensor], int] = find("Tensor._use_count", "moving weights", lambda _: sys.maxsize)  # Python is one


_fix_weakref = find("Tensor._fix_weakref", None, nothing)


def revive(ref: Callable[[], Tensor | None]) -> Tensor | None:
    """From a weak reference. If only C++ has held it, Python becomes one of its `owners` again."""
    if (tensor := ref()) is not None:
        _fix_weakref(tensor)
    return tensor


def shared_storages() -> set[int]:
    """The `storage_address` of each that was sent to another process."""
    cache = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", {})
    return {ref.cdata for ref in list(cache.values())}


# Tracing and compiling

_eval_frame = find("_C._dynamo.eval_frame", "staying out of compiled code")
set_eval_frame: Callable[[object], object] = getattr(_eval_frame, "set_eval_frame", nothing)
_functorch_is_active = find("_C._are_functorch_transforms_active", "telling torch.func apart", nothing)
_dispatch_mode = find("_C._get_dispatch_mode", "telling export apart", nothing)
_FAKE = find("_C._TorchDispatchModeKey.FAKE", "telling export apart")
_PROXY = find("_C._TorchDispatchModeKey.PROXY", "telling export apart")
_tracing_state = find("_C._get_tracing_state", "telling jit.trace apart", nothing)
_fx = find("fx._symbolic_trace", "telling fx apart")


def is_tracing() -> bool:
    """Whether tensors stand for something else: in jit.trace, fx, export or a torch.func transform."""
    return bool(
        _tracing_state()
        or _functorch_is_active()
        or _dispatch_mode(_FAKE)
        or _dispatch_mode(_PROXY)
        or (_fx and _fx._orig_module_call is not Module.__call__ and _fx.is_fx_tracing())
    )


def hide_from_dynamo(code: CodeType, callees_too: bool) -> None:
    """Keep Dynamo from compiling a frame of ours when it meets one after a graph break."""
    if hasattr(_eval_frame, "_FrameExecStrategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
        _eval_frame.set_code_exec_strategy(code, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)


def compiled_frames() -> int:
    """Counts up whenever Dynamo compiles."""
    return int(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


COMPILE_WORKERS = "torch._inductor.compile_worker"
COMPILED_CODE_PATHS = ("torch/_dynamo/", "torch/_functorch/_aot_autograd/", "torch/_inductor/")
COMPILED_CALL_PATH = os.path.join("torch", "_dynamo", "eval_frame.py")
COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor", "torch._logging", "torch._meta_registrations")


def calls_compiled_code(frame: FrameType) -> bool:
    """Whether it is the wrapper that `torch.compile` returns. That of `torch.compiler.disable` has no callback."""
    code = frame.f_code
    is_wrapper = "callback" in code.co_freevars and code.co_filename.endswith(COMPILED_CALL_PATH)
    return is_wrapper and bool(frame.f_locals.get("callback"))


# Autograd

_graph_task = find("_C._current_graph_task_id", "telling a recomputation from a forward pass", lambda: -1)
current_node: Callable[[], Node | None] = find("_C._current_autograd_node", "injecting in backward", nothing)
_top_hooks = find("_C._autograd._top_saved_tensors_default_hooks", None)  # from torch 2.8
CAN_READ_SAVED_TENSOR_HOOKS = _top_hooks is not None
saved_tensor_hooks: Callable[[], tuple[Hook, Hook] | None] = partial(_top_hooks or nothing, False)


next_node_number: Callable[[], int] = find("autograd._get_sequence_nr", "finding older graphs in a model", int)


def node_number(node: Node) -> int:
    """Counts up as a thread makes nodes."""
    return int(getattr(node, "_sequence_nr", int)())


def release_saved_tensors(node: Node) -> None:
    """Free what a node keeps for a backward pass that will not reach it any more."""

    def gone(_: object) -> Tensor:
        raise RuntimeError("this tensor was freed after a failed backward pass")

    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError):  # freed already, or in the care of other hooks
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else (saved,):
                with contextlib.suppress(RuntimeError, AttributeError):
                    each.register_hooks(nothing, gone)


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """Those that a node holds itself, and that no hook has taken. Before torch 2.8 they cannot be told apart."""
    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError, AttributeError):
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else (saved,):
                if each.unpack_hook is None and isinstance(tensor := each.data, Tensor):
                    yield tensor


def result_shapes(node: Node) -> list[tuple[int, ...]]:
    """Those of an operation that saves tensors. They stay readable after backward has freed these."""
    with contextlib.suppress(RuntimeError, AttributeError):
        return [tuple(each.shape) for each in node._input_metadata] if _saved_names(type(node)) else []
    return []


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass has ended. That pass raises what it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def remove_saved_tensor_hooks(unpack: Hook) -> None:
    """Those with this function, from wherever they are in this thread's stack. Needs `CAN_READ_SAVED_TENSOR_HOOKS`."""
    above = []
    while (top := saved_tensor_hooks()) is not None:
        (hooks := torch.autograd.graph.saved_tensors_hooks(*top)).__exit__()
        if top[1] is unpack:
            break
        above.append(hooks)
    for hooks in reversed(above):
        hooks.__enter__()


def release_recomputation(frame: FrameType) -> None:
    """Free what activation checkpointing has kept of a recomputation that failed in this frame."""
    if frame.f_code.co_name == "unpack_hook" and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
        for name in ("recomputed", "recomp_counter"):
            getattr(frame.f_locals.get("frame"), name, {}).clear()


@cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


backward_id: Callable[[], int] = _graph_task


keeps_graph: Callable[[], bool] = find("_C._autograd._get_current_graph_task_keep_graph", None, lambda: True)


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def saves_are_hooked() -> bool:
    """Whether activation checkpointing or offloading gets the tensors that autograd saves."""
    if CAN_READ_SAVED_TENSOR_HOOKS:
        return saved_tensor_hooks() is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
            return False
    except RuntimeError:
        return True


def in_compiled_backward() -> bool:
    return type(current_node()).__name__ == "CompiledFunctionBackward"


def is_reentrant_checkpoint(node: Node) -> bool:
    return type(node).__name__ == "CheckpointFunctionBackward"


def python_backward(node: Node) -> CodeType | None:
    """The code of a node that an `autograd.Function` made."""
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    return getattr(getattr(backward, "__wrapped__", backward), "__code__", None)


def sums_over_targets(node: Node) -> bool:
    """Whether it is the node of a cross entropy with `reduction="sum"`."""
    return node.name() == "NllLossBackward0" and getattr(node, "_saved_reduction", None) == 2


def input_shape(node: Node) -> tuple[int, ...] | None:
    """That of what a sum, a mean or a loss function has reduced."""
    sizes = getattr(node, "_saved_self_sym_sizes", None)
    sizes = getattr(getattr(node, "_saved_self", None), "shape", None) if sizes is None else sizes
    return None if sizes is None else tuple(sizes)


def reduction_of(node: Node) -> int | None:
    """Of a loss function's node: 0 for none, 1 for the mean and 2 for the sum."""
    reduction: int | None = getattr(node, "_saved_reduction", None)
    return reduction


def target_weight(node: Node) -> Tensor:
    """What a cross entropy's mean divides by: the weights of the labels that are not ignored."""
    weight: Tensor = node._saved_total_weight  # type: ignore[attr-defined]
    return weight


def constant_of(node: Node) -> Tensor | float | None:
    """The operand of a product or a quotient that needs no gradient, before the node has run."""
    needed = [child is not None for child, _ in node.next_functions]
    name = "_saved_other" if needed in ([True], [True, False]) else "_saved_self" if needed == [False, True] else ""
    constant: Tensor | float | None = getattr(node, name, None)
    return None if name == "_saved_self" and node.name().startswith("Div") else constant


def multiplier(node: Node | None) -> Tensor | None:
    """The constant of `loss * constant`, before the node has run."""
    if node is None or node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    other: Tensor | None = getattr(node, "_saved_other", None)
    return other


# The dispatcher

_Key = find("_C.DispatchKey", "recovering an RNN or attention in backward")
_include_key = find("_C._SetExcludeDispatchKeyGuard", "recovering an RNN or attention in backward")
_push_mode = find("_C._push_on_torch_dispatch_stack", "watching a second run")
_pop_mode = find("_C._pop_torch_dispatch_stack", "watching a second run")
_BaseMode: Any = find("utils._python_dispatch.TorchDispatchMode", "slicing a model", object)
unobserved: Callable[[], contextlib.AbstractContextManager[object]] = find(
    "_C._DisableTorchDispatch", None, contextlib.nullcontext
)  # hides our own copies from the user's dispatch modes
without_overrides: Callable[[], contextlib.AbstractContextManager[object]] = find(
    "_C.DisableTorchFunction", None, contextlib.nullcontext
)  # hides our looks at tensors from function modes and from subclasses
_mode_count = find("_C._len_torch_dispatch_stack", "recomputing")
_mode_at = find("_C._get_dispatch_stack_at", "recomputing")
without_autocast: Callable[[], contextlib.AbstractContextManager[object]] = find("_C._DisableAutocast", "recomputing")
CAN_PUSH_MODES = (
    None not in (_push_mode, _pop_mode, _mode_count, _mode_at, without_autocast) and _BaseMode is not object
)
_entered_lock = threading.Lock()
_entered_modes: list[DispatchMode] = []
_kept_text = ""  # of the latest error that has left one of our modes or kernels


def keep_text(error: Exception) -> None:
    global _kept_text
    _kept_text = str(error)


def restore_text(error: BaseException) -> None:
    """TorchScript's interpreter drops the text of an error that reaches it from Python, as from our modes."""
    global _kept_text
    kept, _kept_text = _kept_text, ""
    text = str(error).rstrip() if kept and type(error) is RuntimeError else ""
    if "TorchScript interpreter" in text and text.endswith("\nRuntimeError:"):
        error.args = (f"{text} {kept}",)


class DispatchMode(_BaseMode):  # type: ignore[misc]
    """Sees every ATen operation of this thread, and of the backward passes that it starts."""

    supports_higher_order_operators = True
    is_a_device = False  # it stands for the hardware, so `insert` leaves it beneath

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import Dynamo, which takes seconds

    def __torch_dispatch__(self, op: AtenOp, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        try:
            return self.dispatch(op, args, kwargs or {})
        except Exception as error:
            keep_text(error)
            raise

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def push(self) -> None:
        """Unlike `with`, this touches no state that other threads share."""
        _push_mode(self)

    def pop(self) -> None:
        _pop_mode(None)

    def insert(self) -> None:
        """Put it beneath the user's modes, so that it can outlast the `with` blocks that it began in."""
        modes = active_modes()
        devices = [place + 1 for place, mode in enumerate(modes) if getattr(mode, "is_a_device", False)]
        modes.insert(max(devices, default=0), self)
        restack(modes)

    def remove(self) -> None:
        """From wherever it is in this thread's stack."""
        restack([mode for mode in active_modes() if mode is not self])

    @contextlib.contextmanager
    def inserted(self) -> Iterator[None]:
        try:
            self.insert()
            yield
        finally:
            self.remove()

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        self.push()
        try:
            yield
        finally:
            self.pop()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """As `with`, which also sets the flags that keep compiled code eager, but safe in threads.

        Each mode restores the flags that it found. So the latest to enter does the leaving, or they would stay set.
        """
        with _entered_lock:
            _entered_modes.append(self.__enter__())
        try:
            yield
        finally:
            restack([*(mode for mode in active_modes() if mode is not self), self])
            with _entered_lock:
                _entered_modes.pop().__exit__(None, None, None)


hide_from_dynamo(DispatchMode.__torch_dispatch__.__code__, callees_too=True)


def active_modes() -> list[Any]:
    """This thread's dispatch modes, the one nearest to the kernels first."""
    return list(map(_mode_at, range(_mode_count())))


def restack(modes: list[Any]) -> None:
    for _ in range(_mode_count()):
        _pop_mode(None)
    for mode in modes:
        _push_mode(mode)


def op_name(op: AtenOp) -> str:
    """Such as "aten::convolution"."""
    schema = getattr(op, "_schema", None)
    return str(op) if schema is None else str(schema.name)


@cache
def argument_names(op: AtenOp) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def written_arguments(op: AtenOp) -> tuple[str, ...]:
    arguments = getattr(getattr(op, "_schema", None), "arguments", ())
    return tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write)


def by_name(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(argument_names(op), args, strict=False)), **kwargs}


def written_tensors(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not (names := written_arguments(op)):
        return []
    values = map(by_name(op, args, kwargs).get, names)
    return [t for v in values for t in (v if isinstance(v, (list, tuple)) else (v,)) if isinstance(t, Tensor)]


def aten(name: str) -> AtenOp | None:
    """From a name such as "conv2d" or "conv2d.padding"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


_is_dispatched = find("_C._dispatch_has_kernel", "check_indices", nothing)


def overloads(name: str) -> list[AtenOp]:
    """Those of an ATen operation that go through the dispatcher; the others are TorchScript's."""
    found = (
        aten(f"{name}.{overload}") for overload in getattr(getattr(torch.ops.aten, name, None), "overloads", list)()
    )
    return [op for op in found if op is not None and _is_dispatched(op.name())]


def decompose(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation as those that it is made of; `NotImplemented` if it is made of no others."""
    return op.decompose(*args, **kwargs)


_FILLS_ZEROS = {
    ("IndexSelectBackward0", aten("index_add")): aten("index_add_"),
    ("GatherBackward0", aten("scatter_add")): aten("scatter_add_"),
    ("IndexBackward0", aten("index_put")): aten("index_put_"),
}


def in_place_without_a_mode(op: AtenOp) -> AtenOp | None:
    """These derivatives fill a new tensor of zeros. Under a dispatch mode they fill a copy of it, and so need two."""
    node = None if torch.is_grad_enabled() else current_node()
    if node is None or (in_place := _FILLS_ZEROS.get((node.name(), op))) is None:
        return None
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_back.f_code.co_name != RUN_BACKWARD:
        frame = frame.f_back
    return in_place if frame.f_code is DispatchMode.__torch_dispatch__.__code__ else None  # or a hook has called it


def as_cudnn_packs_it(log_sum_exp: Tensor) -> Tensor:
    """Flash attention has it by head and token. So has cuDNN's kernel, since `varlen_attn` uses that."""
    return log_sum_exp if torch.__version__ >= "2.14.0.dev0" else log_sum_exp.T.contiguous().unsqueeze(-1)


def plain_attention(*args: Any, **kwargs: Any) -> Tensor:
    """`F.scaled_dot_product_attention` by its formula, whatever the flags say. A mask must be additive."""
    output: Tensor = torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]
    return output


def attends_by_formula(*args: Any, **kwargs: Any) -> bool:
    """Whether `F.scaled_dot_product_attention` would choose the math backend."""
    return bool(_attention_backend(*args, **kwargs) == 0)


_attention_backend = find("_fused_sdp_choice", "attention in chunks on the math backend", nothing)


def log_softmax_backward(grad: Tensor, output: Tensor, out: Tensor) -> None:
    """Along dimension 1. The kernel itself writes only to a contiguous tensor of its own type."""
    backward = torch.ops.aten._log_softmax_backward_data
    if out.is_contiguous() and out.dtype == output.dtype:
        backward.out(grad, output, 1, output.dtype, out=out)
    else:
        out.copy_(backward(grad, output, 1, output.dtype))


CUDNN_ATTENTION = "_scaled_dot_product_cudnn_attention"
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
OTHER_ATTENTION = ("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention")
CUDNN_VARLEN, CUDNN_VARLEN_BACKWARD = "_cudnn_attention_forward", "_cudnn_attention_backward"  # not in every torch
FLASH_VARLEN = "_flash_attention_forward"
PER_PLANE = {  # with the rank of a plane left open
    "pad": ("reflection_pad{}d", "replication_pad{}d"),
    "pool": (
        "avg_pool{}d",
        "max_pool{}d_with_indices",
        "_adaptive_avg_pool{}d",
        "adaptive_max_pool{}d",
        "fractional_max_pool{}d",
    ),
    "upsample": (
        *(f"upsample_{mode}{{}}d" for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic")),
        *("_upsample_nearest_exact{}d", "_upsample_bilinear{}d_aa", "_upsample_bicubic{}d_aa"),
    ),
}
CUDNN_RNN = "_cudnn_rnn"
FLATTEN_RNN_WEIGHTS = "_cudnn_rnn_flatten_weight"
CTC = "_ctc_loss"
ctc_uses_cudnn: Callable[..., bool] = aten("_use_cudnn_ctc_loss.Tensor") or (lambda *_: True)
CONVOLUTION = "_convolution"  # what traced and scripted models call
ASSERTIONS = ("_assert_async",)
ITEM = "_local_scalar_dense"
PACK_SEQUENCE = "_pack_padded_sequence"


@contextlib.contextmanager
def autograd_inside_kernel() -> Iterator[None]:
    """Record a graph although the dispatcher has already passed autograd."""
    keys = (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView)
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for key in keys:
            stack.enter_context(_include_key(key, False))
        yield


# Several ranks


def count_collectives() -> int | None:
    """How many collectives this rank has issued, over all groups; None where that cannot be read."""
    try:
        groups: Any = torch.distributed.distributed_c10d._world.pg_map
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return None


def in_first_static_step(ddp: Any) -> bool:
    return bool(ddp.static_graph and not getattr(ddp, "_static_graph_delay_allreduce_enqueued", False))


def has_plain_reducer(ddp: Any) -> bool:
    """Whether gradients reach the other ranks only through the reducer's hooks, one parameter at a time."""
    others = ("_use_python_reducer", "_delay_all_reduce_params", "mixed_precision")
    return not any(getattr(ddp, name, None) for name in others) and hasattr(ddp.reducer, "_check_reducer_finalized")


def has_finished_reduction(ddp: Any) -> bool:
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True
