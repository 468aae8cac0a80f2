"""What is known of other people's code. Python code that is not named here is traced, and native code is refused."""

from __future__ import annotations

import enum
import functools
import site
import sys
import sysconfig
from collections import deque
from types import FrameType, FunctionType

from cudnn_guard import torch_private


class Role(enum.Enum):
    """How the frames of a function are treated."""

    OWN = enum.auto()  # traced; the program's own code
    INSTALLED = enum.auto()  # traced; a package's
    STANDARD = enum.auto()  # traced where its caller is; Python's own library
    TRUSTED = enum.auto()  # it changes tensors at most, which a dispatch mode sees; what it calls is judged anew
    IGNORED = enum.auto()  # neither it nor anything that it calls is an effect of the program's
    EFFECT = enum.auto()  # calling it is one, but for a method of a new tensor


# By a module, or by a module and one of its functions. The longest match decides.
_ROLES = {
    **dict.fromkeys(("torch", "cudnn_guard", "wrapt", "tenacity", "contextlib", "functools", "numpy"), Role.TRUSTED),
    **dict.fromkeys(("accelerate.hooks", "accelerate.utils", "triton"), Role.TRUSTED),
    "transformers.modeling_utils:train": Role.TRUSTED,  # it reads the old mode only to act once on a change
    # GuardCallback sees to what a step logs. Lightning's other state only says which hook is running.
    **dict.fromkeys(("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"), Role.TRUSTED),
    **dict.fromkeys(("lightning.pytorch.loggers", "pytorch_lightning.loggers"), Role.INSTALLED),
    **dict.fromkeys(("lightning.pytorch.core.module:log", "pytorch_lightning.core.module:log"), Role.EFFECT),
    **dict.fromkeys(("lightning.fabric.fabric:log_dict", "lightning_fabric.fabric:log_dict"), Role.EFFECT),
    # The parts of torch that keep state in Python.
    **dict.fromkeys(
        (
            *("torch.optim", "torch.amp.grad_scaler", "torch.quasirandom", "torch.utils.data"),
            *("torch.utils.hooks:remove", "torch.nn.modules.container", "torch.nn.utils.prune"),
            *(f"torch.nn.modules.module:{name}" for name in torch_private.MODULE_MUTATORS),
        ),
        Role.INSTALLED,
    ),
    f"{torch_private.TENSOR_MODULE}:register_hook": Role.EFFECT,
    f"{torch_private.TENSOR_MODULE}:register_post_accumulate_grad_hook": Role.EFFECT,
    "torch.nn.modules.container:forward": Role.TRUSTED,
    **dict.fromkeys(("torch.serialization", "torch.utils.tensorboard", "torch.profiler.profiler"), Role.EFFECT),
    **dict.fromkeys(("logging:_log", "loguru", "threading:start", "subprocess", "multiprocessing"), Role.EFFECT),
    # Caches, imports, warnings that are given once, and the guard's own reports.
    **dict.fromkeys(
        (
            *("importlib", "_frozen_importlib", "_frozen_importlib_external", "warnings", "_py_warnings", "re", "abc"),
            *("typing", "typing_extensions", "enum", "inspect", "linecache", "traceback", "copyreg"),
            *("packaging", "sympy", "einops"),
            *("logging:isEnabledFor", "logging:getLogger", "asyncio.tasks:sleep", "weakref:remove", "weakref:__call__"),
            *("_weakrefset:_remove", "transformers.utils.logging", "transformers.utils.import_utils"),
            *("torch.optim.optimizer:zero_grad", "torch.nn.modules.module:zero_grad", *torch_private.COMPILER_MODULES),
            *(f"cudnn_guard.{name}" for name in ("engine.report", "reporting", "environment", "rescue", "allocator")),
            *("cudnn_guard.state.effects", "cudnn_guard.torch_private:__torch_dispatch__"),
            *(f"cudnn_guard.checks.operation:{name}" for name in ("due", "_reference", "_judge")),
        ),
        Role.IGNORED,
    ),
    "cudnn_guard.state.effects.check": Role.TRUSTED,  # it makes the call that is traced
}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen ")

# Native functions and types, by their modules. None has state, but for those of its functions that are named.
PURE_MODULES: dict[str, tuple[str, ...]] = {
    "builtins": ("print", "open", "input", "breakpoint"),
    "_operator": ("setitem", "delitem", "iadd", "iconcat", "ior", "iand", "isub", "imul", "call", "methodcaller"),
    "_bisect": ("insort_left", "insort_right"),
    "sys": ("settrace", "setprofile", "exit"),
    "_thread": ("start_new_thread", "start_joinable_thread", "interrupt_main"),
    "torch": (),
    **dict.fromkeys(("math", "cmath", "time", "datetime", "decimal", "itertools", "operator", "types", "gc"), ()),
    **dict.fromkeys(("functools", "_functools", "collections", "_collections", "_contextvars", "_abc"), ()),
    **dict.fromkeys(("weakref", "_weakref", "_warnings", "_struct", "_json", "_sre", "re", "_string"), ()),
    **dict.fromkeys(("_hashlib", "zlib", "binascii", "unicodedata", "_stat", "_random", "_asyncio", "numpy"), ()),
}
PURE_SYSTEM_CALLS = ("getpid", "fspath", "stat", "lstat", "getcwd", "cpu_count", "_path_normpath", "urandom")
# Those that change their first argument, as functions or as the slots of a type.
WRITERS = frozenset(
    (
        *("setattr", "delattr", "heappush", "heappop", "heapify", "heapreplace", "heappushpop", "_count_elements"),
        *("__setattr__", "__delattr__", "__setitem__", "__delitem__", "__iadd__", "__ior__", "__next__", "__init__"),
        *("copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal", "at", "shuffle"),
    )
)
ARRAY_WRITERS = frozenset(("fill", "sort", "put", "resize", "partition", "itemset", "setfield", "byteswap"))
ARRAY_SAVERS = frozenset(("save", "savez", "savez_compressed", "savetxt", "tofile", "dump"))
MODES = ("training", "grad")  # of a module and of a weight, which each micro-batch may set anew
CONTAINERS = (list, dict, set, deque, bytearray)
# The methods that change nothing, of containers and of any other object.
READERS = frozenset(
    (
        *("get", "keys", "values", "items", "copy", "index", "count", "union", "intersection", "difference"),
        *("symmetric_difference", "issubset", "issuperset", "isdisjoint", "decode", "__contains__", "__getitem__"),
        *("__len__", "__iter__", "__reversed__", "__eq__", "__ne__", "__hash__", "__repr__", "__getattribute__"),
        *("__reduce__", "__reduce_ex__", "__getstate__", "__get__", "__format__", "__dir__", "__copy__"),
    )
)
# The methods by which code commonly uses up what it has just tested.
CONSUMERS = frozenset(
    (
        *("pop", "popleft", "popitem", "clear", "remove", "discard", "add", "append", "extend", "setdefault"),
        *("update", "get_nowait", "set", "reset"),
    )
)


def role_of(frame: FrameType) -> Role:
    code = frame.f_code
    return role(str(frame.f_globals.get("__name__")), code.co_name, code.co_filename)


def role_of_function(function: FunctionType) -> Role:
    code = function.__code__
    return role(str(function.__globals__.get("__name__")), code.co_name, code.co_filename)


@functools.lru_cache(maxsize=2**14)
def role(module: str, function: str, path: str) -> Role:
    if function == "__del__":  # it runs whenever an object goes, and once
        return Role.IGNORED
    if module.startswith("namedtuple_"):  # the code that makes one, which may be the guard's
        return Role.TRUSTED
    installed, package = path.startswith(_INSTALLED), module.partition(".")[0]
    standard = not installed and path.startswith(_STANDARD)
    name = f"{module}:{function}"
    while name and (standard or package not in sys.stdlib_module_names):
        if name in _ROLES:
            return _ROLES[name]
        name = name.rpartition(":" if ":" in name else ".")[0]
    return Role.STANDARD if standard else Role.INSTALLED if installed else Role.OWN
