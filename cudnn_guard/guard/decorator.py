"""The guard on a function: `@cudnn_guard`."""

from __future__ import annotations

import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

import wrapt
from torch.nn import Module

from cudnn_guard.engine.settings import Accumulate, Merge, Split
from cudnn_guard.guard import options
from cudnn_guard.guard.calling import Guard, is_async
from cudnn_guard.remedies import NAMES as REMEDIES
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.rescue import Rescue
from cudnn_guard.state.user_state import Stateful

F = TypeVar("F", bound=Callable[..., Any])

if TYPE_CHECKING:
    from typing_extensions import Unpack

    FunctionWrapper: Any = object  # wrapt has types from version 2 only
else:
    FunctionWrapper = wrapt.FunctionWrapper


class _Guarded(FunctionWrapper):  # type: ignore[misc]
    """A decorated function. It adds copying and pickling to wrapt's wrapper, which keeps binding and signature."""

    def __init__(self, function: Callable[..., Any], given: dict[str, Any]) -> None:
        guard = Guard(function, **given)
        super().__init__(function, guard.call_async if is_async(function) else guard.call)
        self._self_given = given

    def __copy__(self) -> _Guarded:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> _Guarded:
        function = copy.deepcopy(self.__wrapped__, memo)  # a bound method follows its object
        if function is self.__wrapped__:
            return self
        return _Guarded(function, {**self._self_given, "state": copy.deepcopy(self._self_given["state"], memo)})

    def __reduce_ex__(self, protocol: object) -> Any:
        name = getattr(self.__wrapped__, "__qualname__", "")
        module = sys.modules.get(getattr(self.__wrapped__, "__module__", ""))
        if reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name
        return _Guarded, (self.__wrapped__, self._self_given)


class _Options(TypedDict, total=False):
    """The decorator's keywords, for type checkers."""

    on_incident: Callable[[Incident], object] | None
    remedies: Iterable[str]
    exact_only: bool
    min_batch: int
    report_dir: str | os.PathLike[str] | None
    rescue: Rescue | None
    state: Iterable[Stateful]
    accumulate: Accumulate | None
    split: Split | None
    merge: Merge | None
    host_memory: int | str | None
    check_results: bool
    check_finite: bool
    check_indices: bool


@overload
def cudnn_guard(function: F, /, **options: Unpack[_Options]) -> F: ...
@overload
def cudnn_guard(**options: Unpack[_Options]) -> Callable[[F], F]: ...
def cudnn_guard(
    function: Any = None,
    /,
    *,
    on_incident: Callable[[Incident], object] | None = None,
    remedies: Iterable[str] = REMEDIES,
    exact_only: bool = False,
    min_batch: int = 1,
    report_dir: str | os.PathLike[str] | None = None,
    rescue: Rescue | None = None,
    state: Iterable[Stateful] = (),
    accumulate: Accumulate | None = None,
    split: Split | None = None,
    merge: Merge | None = None,
    host_memory: int | str | None = None,
    check_results: bool = True,
    check_finite: bool = False,
    check_indices: bool = False,
) -> Any:
    """Recover from cuDNN errors and lack of memory in a function, a method or a coroutine.

    It does all that `safe_cudnn` does. What is left, it cures by rolling back and calling the function again, but
    only if it has had no side effect ahead of the fault. It takes the options of `safe_cudnn`, and these.

    Args:
        state: More objects with `state_dict()` to roll back before a second call.
        accumulate: States that the function runs forward and backward, makes no update, and that its loss is the
            "mean" or the "sum" over the batch. Short of memory, it is then called once for each micro-batch.
        split: `split(args, kwargs, count)` returns about `count` micro-batches, each as `(args, kwargs, weight)`.
        merge: `merge(results, weights)` joins what the function returned for them.
    """
    given: dict[str, Any] = {
        "on_incident": on_incident,
        "remedies": remedies if remedies is REMEDIES else tuple(options.remedies_from(remedies)),
        "exact_only": exact_only,
        "min_batch": min_batch,
        "report_dir": report_dir,
        "rescue": rescue,
        "host_memory": host_memory,
        "check_results": check_results,
        "check_finite": check_finite,
        "check_indices": check_indices,
    }
    options.settings_from(**given)
    given.update(state=options.state_from(state), split_options=options.split_options_from(accumulate, split, merge))
    return partial(_decorate, given) if function is None else _decorate(given, function)


def _decorate(given: dict[str, Any], function: Any) -> Any:
    plain = getattr(function, "__func__", function)
    if isinstance(function, (Module, type)):
        raise TypeError(
            "@cudnn_guard goes on a function or a method, not on a module or a class. Decorate its `forward` or the "
            "step that calls it, or call it inside `with safe_cudnn():`."
        )
    if not callable(plain):
        raise TypeError(f"@cudnn_guard needs a function, and takes its options by keyword; it got {function!r}")
    unwrapped = inspect.unwrap(plain)
    if any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in (plain, unwrapped)):
        raise TypeError(
            "@cudnn_guard cannot guard a generator, whose body runs after the call has returned. Decorate the "
            "function that it calls for each item, or put `with safe_cudnn():` inside it."
        )
    if given["split_options"] is not None and is_async(function):
        raise TypeError("accumulate=, split= and merge= need a plain function, not a coroutine")
    return _Guarded(function, given)
