import gc

import pytest
import torch

from cudnn_guard.memory import movable
from cudnn_guard.state import heap


def fill_a_tuple_during(look):
    """As if another thread went on with it while the look's result lives."""
    held = []
    try:
        assert tuple(number or held.extend(look()) for number in range(3)) == (None, 1, 2) and held
    finally:
        held.clear()


def test_the_collectors_own_list_breaks_a_tuple_and_ours_does_not():
    with pytest.raises(SystemError):
        fill_a_tuple_during(gc.get_objects)
    fill_a_tuple_during(lambda: heap.objects(gc.get_objects))


def test_ours_has_the_items_of_tuples_and_all_else():
    item, other = object(), []
    pair, found = (item, other), heap.objects(gc.get_objects)
    items, ids = set(map(id, found[-1])), set(map(id, found))
    assert id(item) in items and id(other) in ids and not ids & {id(pair), id(found)}
    found.clear()
    assert id(pair) in heap.ids(gc.get_referrers, other)


def test_a_search_for_movable_tensors_breaks_none(monkeypatch):
    monkeypatch.setattr(movable, "_find", lambda objects, *_: list(objects))
    fill_a_tuple_during(lambda: movable.find(torch.device("cpu"), saved=True, lasting=True))
