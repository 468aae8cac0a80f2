"""The user's options, once they have been checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard.reporting.incident import Incident

Form = Literal["decorator", "block", "run"]
Accumulate = Literal["mean", "sum"]
MicroBatch = tuple[tuple[Any, ...], dict[str, Any], float]  # a step's arguments, and their weight
Split = Callable[[tuple[Any, ...], dict[str, Any], int], Iterable[MicroBatch]]
Merge = Callable[[list[Any], list[float]], Any]


class Rescuer(Protocol):
    """What a guard tells a `Rescue`."""

    def enter(self, decorated: bool) -> None: ...
    def leave(self, decorated: bool, completed: bool) -> None: ...
    def before_forward(self, module: Module) -> None: ...
    def after_optimizer_step(self, optimizer: Optimizer) -> None: ...
    def give_up(self, fault: str, dead: bool) -> list[str]: ...
    def suspects_indices(self) -> bool: ...


@dataclass(frozen=True)
class Settings:
    """The options that all forms of the guard have."""

    remedies: frozenset[str] | None = None  # None allows all
    exact_only: bool = False
    min_batch: int = 1
    host_memory: int | None = None  # the most bytes; None allows half of what is free
    check_results: bool = True
    check_finite: bool = False
    check_indices: bool = False
    on_incident: tuple[Callable[[Incident], object], ...] = ()
    report_dirs: tuple[Path, ...] = ()
    rescuers: tuple[Rescuer, ...] = ()

    def allows(self, remedy: str) -> bool:
        return self.remedies is None or remedy in self.remedies

    @cached_property
    def sees_every_call(self) -> bool:
        """Whether an option has work to do at each call of a model."""
        return self.check_finite or self.check_indices or bool(self.rescuers)

    @cached_property
    def host_limit(self) -> int | None:
        return self.host_memory if self.allows("host_memory") else 0

    def within(self, outer: Settings) -> Settings:
        """These settings inside an outer guard's: the stricter limits hold, and all guards get the reports."""
        if outer is DEFAULTS or outer is self:
            return self
        return replace(
            self,
            remedies=outer.remedies if self.remedies is None else frozenset(filter(outer.allows, self.remedies)),
            exact_only=self.exact_only or outer.exact_only,
            min_batch=max(self.min_batch, outer.min_batch),
            host_memory=min({self.host_memory, outer.host_memory} - {None}, key=lambda size: size or 0, default=None),
            check_results=self.check_results and outer.check_results,
            check_finite=self.check_finite or outer.check_finite,
            check_indices=self.check_indices or outer.check_indices,
            on_incident=(*self.on_incident, *(call for call in outer.on_incident if call not in self.on_incident)),
            report_dirs=tuple(dict.fromkeys((*self.report_dirs, *outer.report_dirs))),
            rescuers=tuple(dict.fromkeys((*self.rescuers, *outer.rescuers))),
        )


DEFAULTS = Settings()


@dataclass(frozen=True)
class SplitOptions:
    """The decorator's `accumulate=`, `split=` and `merge=`."""

    accumulate: Accumulate | None = None
    split: Split | None = None
    merge: Merge | None = None


@dataclass(frozen=True, slots=True)
class ReportContext:
    """Who hears of a fault: the innermost guard around it, and through its settings the outer ones."""

    settings: Settings
    site: object  # the function or the code that the guard is on; it owns what no model does
    form: Form
    incident_lists: tuple[list[Incident], ...]  # those of the `with` blocks
