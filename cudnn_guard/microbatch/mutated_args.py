"""An argument that a module gets empty, fills and returns, as it does a key-value cache at the start of `generate`.

Each micro-batch fills its own copy. The copies are joined as a part of the output, and that goes into the original.
"""

from __future__ import annotations

from typing import Any

from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.state import trees
from cudnn_guard.state.arguments import ArgumentState, holder_of
from cudnn_guard.state.snapshot import Snapshot
from cudnn_guard.state.trees import Arguments

MutatedArgs = dict[int | str, Any]  # by an argument's position or name, its key in the output


class MutationWatch:
    """A record of the arguments ahead of a run, which finds those that it fills. It refuses any other change."""

    def __init__(self, arguments: Arguments) -> None:
        self._given = given = _by_key(arguments)
        self._states = {key: ArgumentState(((value,), {})) for key, value in given.items()}
        self._empty = {key for key in given if not any(t.dim() and t.numel() for t in trees.tensors(given[key]))}

    def containers(self) -> set[int]:
        return {key for state in self._states.values() for key in state.ids_of([*state.plain, *state.caches])}

    def find(self, output: Any) -> MutatedArgs:
        given, states = self._given, self._states
        returned = {id(child): key for key, child in (trees.branches(output) or {}).items()}
        changed = [key for key, state in states.items() if state.have_changed()]
        if any(k not in self._empty or id(given[k]) not in returned or states[k].versions.changed() for k in changed):
            raise Unsplittable("it changes its inputs in place")
        return {key: returned[id(given[key])] for key in changed}


def check_apart(arguments: Arguments, mutated: MutatedArgs, snapshot: Snapshot) -> None:
    """A module that reaches the original in another way would not find there what it has put into the copy."""
    given = _by_key(arguments)
    own = MutationWatch((tuple(given[key] for key in mutated), {})).containers()
    values = (value for _, container in snapshot.containers() for value in container.saved.values()) if own else ()
    if not own.isdisjoint(map(id, values)):
        raise Unsplittable("it fills an argument that is also a part of its state")


def with_copies(arguments: Arguments, mutated: MutatedArgs) -> Arguments:
    def copied(key: int | str, value: Any) -> Any:
        return trees.copy_tree(value, lambda tensor: tensor) if key in mutated else value

    args, kwargs = arguments
    return tuple(copied(*each) for each in enumerate(args)), {key: copied(key, value) for key, value in kwargs.items()}


def write_back(arguments: Arguments, mutated: MutatedArgs, output: Any) -> Any:
    """The output, with the original arguments in it."""
    if not mutated:
        return output
    given, children = _by_key(arguments), trees.branches(output) or {}
    originals = {place: _updated(given[key], children[place]) for key, place in mutated.items()}
    return trees.rebuild(output, {**children, **originals})


def _updated(old: Any, new: Any) -> Any:
    """The old value with the new one's contents. Containers stay the same objects, since the caller may hold any."""
    before, after = trees.branches(old), trees.branches(new)
    if old is new or type(old) is not type(new) or before is None or after is None or holder_of(old) is None:
        return new
    holder, merged = holder_of(old), {key: _updated(before.get(key), child) for key, child in after.items()}
    if isinstance(holder, list):
        holder[:] = merged.values()
        return old
    for key in holder.keys() - merged.keys():
        del holder[key]
    for key, child in merged.items():
        holder[key] = child
    return old


def _by_key(arguments: Arguments) -> dict[int | str, Any]:
    return dict((*enumerate(arguments[0]), *arguments[1].items()))
