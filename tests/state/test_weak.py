import gc
import sys
import weakref

from cudnn_guard import safe_cudnn
from cudnn_guard.state.weak import WeakIdDict, when_gone
from tests.training import convnet, images


class Key:
    pass


def test_an_entry_ends_with_its_key():
    table, key = WeakIdDict(), Key()
    assert table.put(key, 1) == table.get(key) == 1
    del key
    assert not table.entries


def test_a_dropped_table_leaves_nothing_to_the_garbage_collector():
    table, key = WeakIdDict(), Key()
    table.put(key, 1)
    gc.disable()
    try:
        del table
        assert not weakref.getweakrefs(key)
    finally:
        gc.enable()


def python_calls(function):
    """The Python functions that it runs, in any of which a Ctrl-C could strike."""
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return called


def test_no_python_runs_when_an_owner_goes():
    table, keys, closed = WeakIdDict(), [Key()], [1]
    table.put(keys[0], 1)
    when_gone(keys[0], closed.clear)
    assert python_calls(keys.clear) == []
    assert not table.entries and not closed


def test_no_python_runs_when_a_guarded_model_its_graph_or_its_block_goes():
    held = [convnet()]
    with safe_cudnn():
        held.append(held[0](images()[0]))
        # Once anything has been compiled, Dynamo has a callback of its own on each module.
        assert [code for code in python_calls(held.clear) if "_dynamo" not in code.co_filename] == []

    def block():
        with safe_cudnn():
            pass

    assert "_end" not in {code.co_name for code in python_calls(block)}
