"""Checking the user's options, at once and not at the fault."""

from __future__ import annotations

import importlib
import inspect
import numbers
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cudnn_guard.engine import retry
from cudnn_guard.engine.settings import DEFAULTS, Settings, SplitOptions
from cudnn_guard.environment.host_memory import parse_size
from cudnn_guard.remedies import NAMES as REMEDIES
from cudnn_guard.rescue import Rescue, hooks_of
from cudnn_guard.state.user_state import Stateful

retry.remedies.update((name, importlib.import_module(f"cudnn_guard.remedies.{name}")) for name in REMEDIES)


def is_off() -> bool:
    return os.environ.get("CUDNN_GUARD", "").strip().lower() in ("0", "false", "no", "off")


def settings_from(
    on_incident: object = None,
    remedies: object = REMEDIES,
    exact_only: object = False,
    min_batch: object = 1,
    report_dir: object = None,
    rescue: object = None,
    host_memory: object = None,
    check_results: object = True,
    check_finite: object = False,
    check_indices: object = False,
) -> Settings:
    if isinstance(min_batch, bool) or not isinstance(min_batch, numbers.Integral):
        raise TypeError(f"min_batch must be a whole number, not {min_batch!r}")
    if int(min_batch) < 1:
        raise ValueError(f"min_batch must be at least 1, not {min_batch}")
    if rescue is not None and not isinstance(rescue, Rescue):
        raise TypeError(f"rescue must be a Rescue(directory, objects), not a {type(rescue).__name__}")
    callback = _function("on_incident", on_incident)
    settings = Settings(
        remedies=DEFAULTS.remedies if remedies is REMEDIES else remedies_from(remedies),
        exact_only=_flag("exact_only", exact_only),
        min_batch=int(min_batch),
        host_memory=None if host_memory is None else parse_size(host_memory),
        check_results=_flag("check_results", check_results),
        check_finite=_flag("check_finite", check_finite),
        check_indices=_flag("check_indices", check_indices),
        on_incident=() if callback is None else (callback,),
        report_dirs=() if report_dir is None else (_directory(report_dir),),
        rescuers=() if rescue is None else (hooks_of(rescue),),
    )
    return DEFAULTS if settings == DEFAULTS else settings


def split_options_from(accumulate: Any, split: object, merge: object) -> SplitOptions | None:
    if accumulate is not None and accumulate not in ("mean", "sum"):
        raise ValueError(f'accumulate must be "mean", "sum" or None, not {accumulate!r}')
    given = SplitOptions(accumulate, _function("split", split), _function("merge", merge))
    return None if given == SplitOptions() else given


def state_from(state: object) -> tuple[Stateful, ...]:
    if hasattr(state, "state_dict") or isinstance(state, (str, dict)) or not isinstance(state, Iterable):
        raise TypeError(f"state must be a tuple of objects, such as state=(scheduler,), not a {type(state).__name__}")
    objects = tuple(state)
    for each in objects:
        if not all(callable(getattr(each, name, None)) for name in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"each object in state needs state_dict() and load_state_dict(); a {type(each).__name__} does not"
            )
    return objects


def remedies_from(remedies: object) -> frozenset[str]:
    if isinstance(remedies, str) or not isinstance(remedies, Iterable):
        raise TypeError(f'remedies must be a tuple of names, such as ("disable_cudnn",), not {remedies!r}')
    names = list(remedies)
    for name in names:
        if name not in REMEDIES:
            raise ValueError(f"unknown remedy {name!r}: the remedies are {', '.join(REMEDIES)}")
    return frozenset(names)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _function(name: str, value: object) -> Callable[..., Any] | None:
    if value is None:
        return None
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise TypeError(f"{name} must be a plain function or another callable, not {value!r}")
    return value


def _directory(report_dir: object) -> Path:
    if not isinstance(report_dir, (str, os.PathLike)):
        raise TypeError(f"report_dir must be a path, not {report_dir!r}")
    if not os.fspath(report_dir):
        raise ValueError("report_dir is empty; give a path, or None for no files")
    return Path(report_dir).expanduser().absolute()  # the script may change its directory
