"""One shortage of memory, in plain values: its holders, the step's demand, the fixes, and what grows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from cudnn_guard.diagnosis.facts import Growth, Holder, Memory
from cudnn_guard.environment import redact
from cudnn_guard.holders import fixes
from cudnn_guard.holders.census import Census
from cudnn_guard.holders.demand import Demand, Usage, usage_of
from cudnn_guard.holders.situation import Moment, Situation

Sizes = Counter[tuple[str, str]]  # by a holder's kind and name

_MOST_HOLDERS = 7
_UNNAMED = ("other", "tensors with no name, such as a new result")
_UNFINISHED = ("weights", "weights of the model that is being built")
_STEADY = 3  # a leak's largest step is at most so many times its smallest
_LEAST_GROWTH = 1e-5  # of all that is held


@dataclass(frozen=True)
class Shortage:
    """It holds none of the program's objects."""

    holders: tuple[Holder, ...]
    usage: Usage
    demand: Demand
    changes: tuple[fixes.Change, ...]
    setup: tuple[object, ...]
    batch: int
    trains: bool
    is_whole: bool  # the demand covers a whole step, and is no lower bound
    per_node: dict[str, float]  # the bytes in each variable's old graphs
    growth: Growth | None = None

    @classmethod
    def of(cls, census: Census, moment: Moment, stale_peak: int) -> Shortage:
        """`stale_peak` is the allocator's peak if an earlier shortage has set it."""
        usage = usage_of(census.device, census.sizes.total())
        if usage.peak == stale_peak:
            usage = replace(usage, peak=max(usage.allocated, 0 if moment.requested else usage.limit or 0))
        if census.device.type == "cuda" and not moment.requested:  # torch may have emptied its cache since
            usage = replace(usage, holes=max(usage.holes, (usage.limit or 0) - usage.peak))
        if moment.is_after_forward and moment.has_ended and census.share_out(usage.peak - usage.allocated):
            usage = replace(usage, allocated=usage.peak)
        now = Situation(census, moment)
        sizes, demand = _held(census, usage), now.demand(usage)
        freed = "activations, freed by backward" if moment.is_after_forward else "temporaries, freed since the peak"
        sizes["temporaries", freed] = usage.peak - usage.allocated - moment.requested
        sizes["request", "the request that was refused"] = moment.requested
        sizes["holes", "holes in torch's cache"] = usage.holes
        sizes["other_processes", "other processes and the CUDA context"] = usage.outside
        largest = [_holder(census, *key, size) for key, size in (+sizes).most_common(_MOST_HOLDERS)]
        largest = [each for each in largest if each.size > (+sizes).total() / 100]
        rest = Holder("other", "all else", (+sizes).total() - sum(each.size for each in largest))
        is_whole = not (demand.parts["unseen"] or any(each.is_collected for each in now.lasting))
        changes = tuple(fixes.changes_for(now, demand, usage))
        keepers = (name for name, each in census.variables.items() if each.keeps_graphs and census.old_nodes[name])
        return cls(
            holders=(*largest, rest) if rest.size else tuple(largest),
            usage=usage,
            demand=demand,
            changes=changes,
            setup=now.setup,
            batch=now.batch if now.program.calls else 0,
            trains=now.trains,
            is_whole=is_whole,
            per_node={name: census.variables[name].size / census.old_nodes[name] for name in keepers},
        )

    def sample(self, census: Census, usage: Usage) -> Sizes:
        """Once a remedy looks after the saved tensors they cannot be seen, so old graphs count by their nodes."""
        graphs = {("variable", name): int(size * census.old_nodes[name]) for name, size in self.per_node.items()}
        return _held(census, usage) | Counter(graphs)

    def memory(self) -> Memory:
        limit, chosen = self.usage.limit, fixes.choose(self.changes, self.demand, self.usage.limit)
        return Memory(
            holders=self.holders,
            capacity=limit and limit + self.usage.outside,
            need=self.demand.peak() + self.usage.outside,
            is_whole=self.is_whole,
            fixes=tuple(replace(fix, text=redact(fix.text)) for fix in chosen),
            growth=self.growth,
        )

    def is_news_after(self, earlier: Shortage) -> bool:
        """Remedies hide a part of the demand, so a smaller one says nothing unless the program has changed."""
        is_changed = self.setup != earlier.setup or (self.batch != earlier.batch and bool(self.batch and earlier.batch))
        mistakes = [sum(change.is_overdue for change in each.changes) for each in (self, earlier)]
        is_changed |= mistakes[0] < mistakes[1] and not (self.trains or earlier.trains)
        return is_changed or mistakes[0] > mistakes[1] or self.demand.peak() > 1.05 * earlier.demand.peak()

    def with_peak(self, peak: int) -> Shortage:
        return replace(self, demand=self.demand.with_peak(peak), is_whole=True)

    def with_growth(self, samples: Sequence[Sizes], census: Census, unit: str, host_room: int) -> Shortage:
        """With the holder that has grown most, if any has grown steadily from each sample to the next."""
        steps = {key: [after[key] - before[key] for before, after in pairwise(samples)] for key in samples[-1]}
        steady = {key: sum(each) // len(each) for key, each in steps.items() if 0 < max(each) <= _STEADY * min(each)}
        least = max(2**10, _LEAST_GROWTH * samples[0].total())
        steady = {key: size for key, size in steady.items() if size >= least and _may_last(key, census)}
        if not steady or samples[-1].total() - samples[0].total() < least:
            return self
        key = max(steady, key=steady.__getitem__)
        growth = Growth(_holder(census, *key, 0).name, steady[key], unit, max(0, host_room) // sum(steady.values()))
        changes = self.changes
        if (variable := census.variables.get(key[1])) is not None and variable.origin.is_users:
            was_held = next((each.size for each in self.holders if each.name == growth.holder), 0)
            change = fixes.release(replace(variable, size=was_held), self.demand, is_growing=True)
            changes = (change, *(each for each in changes if f"`{variable.name}`" not in each.text))
        return replace(self, growth=growth, changes=changes)


def _held(census: Census, usage: Usage) -> Sizes:
    rest = _UNFINISHED if census.program.is_building else _UNNAMED
    return census.sizes + Counter({rest: usage.allocated - census.sizes.total()})


def _may_last(key: tuple[str, str], census: Census) -> bool:
    """What `generate` gathers from token to token ends with its answer."""
    is_users = key[0] == "variable" and key[1] in census.variables and census.variables[key[1]].origin.is_users
    return is_users or (key[0] != "key_value_cache" and ("transformers", "generate") not in census.program.functions)


def _holder(census: Census, kind: str, name: str, size: int) -> Holder:
    if kind == "variable" and (variable := census.variables.get(name)):
        name = f"{'old graphs in ' * variable.keeps_graphs}`{name}` ({variable.place})"
    return Holder(kind, redact(name), size)
