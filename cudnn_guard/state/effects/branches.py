"""What a function's control flow says about a failed run, which nobody has watched."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.state.effects import known
from cudnn_guard.state.effects.bytecode import Expr, Listing, Site


def self_disabling_writes(listing: Listing, test: int) -> Iterator[tuple[int, Site]]:
    """The writes in a branch that change what its condition reads, as in `if state.first: state.first = False`.

    The failed run may have taken the branch, and so have kept the second run from doing so.
    """
    read, sides = paths_in(listing.sites[test].subject, listing), listing.successors[test]
    first, second = (listing.reachable([side], loops=False) for side in (sides[0], sides[-1]))
    for offset in sorted(first ^ second):
        site = listing.sites.get(offset)
        if site is not None and subject_of(site).text in read and _writes(site) and not only_raises(listing, offset):
            yield offset, site


def subject_of(site: Site) -> Expr:
    """What a site may change: the target of an assignment, the object of a method, or a function's first argument."""
    if site.kind != "call":
        return site.subject
    return site.subject.parts[0] if site.subject.kind == "attr" else next(iter(site.arguments), site.subject)


def only_raises(listing: Listing, offset: int) -> bool:
    ends = (each for each in listing.reachable([offset]) if not listing.successors[each])
    return all(end in listing.raises for end in ends)


def _writes(site: Site) -> bool:
    if site.kind == "call":
        name = site.subject.name
        return site.subject.kind == "attr" and (name in known.CONSUMERS or (name == "get" and not site.arguments))
    return site.kind in ("store", "delete")


def paths_in(condition: Expr, listing: Listing, depth: int = 2) -> set[str]:
    """The variables and attributes that a condition reads, also through local variables."""
    if condition.kind == "call":
        callee, *arguments = condition.parts
        if callee.name in ("getattr", "hasattr") and arguments[1:]:
            return {f"{arguments[0].text}.{arguments[1].name}"}
        found = set[str]().union(*(paths_in(each, listing, depth) for each in (*callee.parts[:1], *arguments)))
        if callee.name == "get" and callee.parts and arguments:
            found.add(f"{callee.parts[0].text}[{arguments[0].text}]")
        return found
    if condition.kind == "const" or not condition.text:
        return set[str]().union(*(paths_in(each, listing, depth) for each in condition.parts))
    given = listing.assigned.get(condition.name, ()) if condition.kind == "local" and depth else ()
    return {condition.text}.union(*(paths_in(each, listing, depth - 1) for each in given))
