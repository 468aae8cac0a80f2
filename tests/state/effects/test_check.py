"""The check stops code ahead of each kind of side effect, and lets pure code through."""

# ruff: noqa: F401 (the sources in the tables use the imports)

import asyncio
import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import functools
import gc
import heapq
import inspect
import io
import itertools
import logging
import math
import operator
import os
import queue
import random
import re
import sqlite3
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from cudnn_guard.state.effects.check import Restored, SideEffectCheck, follow
from cudnn_guard.state.effects.failure_point import FailurePoint
from cudnn_guard.state.errors import NewPath, SideEffect
from tests.training import note

COUNT = 0


class Slotted:
    __slots__ = ("count",)


class World:
    """Objects that are older than the run."""

    total = 0

    def __init__(self):
        self.count, self.items, self.table, self.members = 0, [3, 1], {"n": 0}, set()
        self.deep = {"a": [SimpleNamespace(b={"n": 0})]}
        self.slotted, self.array, self.arrays = Slotted(), np.zeros(2), {"a": np.zeros(2)}
        self.slotted.count = 0
        self.tensor, self.norm = torch.zeros(2), nn.BatchNorm1d(2)
        self.layers = nn.ModuleList([nn.Linear(2, 2)])
        self.iterator, self.generator, self.steps = iter(range(9)), (n for n in range(9)), itertools.count()
        self.queue, self.simple_queue, self.deque = queue.Queue(), queue.SimpleQueue(), collections.deque()
        self.stream, self.database = io.StringIO(), sqlite3.connect(":memory:")
        self.torch_random, self.numpy_random = torch.Generator(), np.random.default_rng(0)
        self.python_random, self.variable = random.Random(0), contextvars.ContextVar("variable", default=0)
        self.add, self.lock = functools.partial(list.append, self.items), threading.Lock()
        calls = 0

        def tick(by=1):
            nonlocal calls
            calls += by
            return calls

        self.tick = tick

    @property
    def hidden(self):
        return self.table

    def source(self):
        return self.iterator

    def state(self):
        python = (self.count, self.items, self.table, self.members, self.deep, self.slotted.count, self.deque, COUNT)
        iterators = operator.length_hint(self.iterator), inspect.getgeneratorstate(self.generator), self.steps
        tensors = self.tensor, self.array, self.arrays, self.norm.state_dict(), self.layers.state_dict()
        outside = self.queue.qsize(), self.simple_queue.qsize(), self.stream.getvalue(), self.variable.get()
        generators = self.torch_random.get_state().sum(), self.numpy_random.bit_generator.state, torch.get_rng_state()
        randoms = hash(self.python_random.getstate()), hash(random.getstate()), np.random.get_state()[2]
        tables = self.database.execute("select count(*) from sqlite_master").fetchone()
        more = self.tick(0), World.total, sorted(vars(self)), sorted(vars(self.layers[0])), self.norm.training
        return repr((python, iterators, tensors, outside, generators, randoms, tables, more))


def statements(source):
    """A function of a `World`, with this module's globals."""
    body = source.replace("\n", "\n    ")
    found = {}
    exec(compile(f"def run(w):\n    {body}", __file__ + ".source", "exec"), globals(), found)
    return found["run"]


EFFECTS = [
    "w.count += 1",
    "w.fresh = 1",
    "del w.count",
    "w.slotted.count += 1",
    "World.total += 1",
    "type(w).total += 1",
    "global COUNT; COUNT += 1",
    "globals()['COUNT'] = 5",
    "w.tick()",
    "setattr(w, 'count', 1)",
    "object.__setattr__(w, 'count', 1)",
    "vars(w)['count'] = 1",
    "w.__dict__.update(count=1)",
    "d = w.__dict__; d['count'] = 1",
    "w.items.append(1)",
    "items = w.items; items += [1]",
    "w.items[0:1] = []",
    "w.items.sort()",
    "list.append(w.items, 1)",
    "w.add(1)",
    "heapq.heappush(w.items, 0)",
    "operator.setitem(w.items, 0, 9)",
    "list(map(w.items.append, range(2)))",
    "[w.items.append(n) for n in range(2)]",
    "(w.items if w.count else w.deque).append(1)",
    "w.table['n'] += 1",
    "table = w.table; table['m'] = 1",
    "w.table.pop('n')",
    "w.hidden['n'] = 1",
    "w.deep['a'][-1].b['n'] += 1",
    "w.deep.get('a')[0].b.clear()",
    "w.deep['a'][w.count * 1].b['n'] = 1",
    "w.members.add(1)",
    "w.members |= {1}",
    "w.layers[0].scale = 2",
    "object.__setattr__(w.layers[0], 'scale', 2)",
    "w.norm.train(not w.norm.training)",
    "w.norm.register_buffer('more', torch.ones(1))",
    "next(w.iterator)",
    "next(w.generator)",
    "w.generator.send(None)",
    "w.steps.__next__()",
    "next(w.source())",
    "for _ in w.iterator: break",
    "first, *_ = w.iterator",
    "list(zip(*[w.iterator] * 2))",
    "w.queue.put(1)",
    "w.simple_queue.put(1)",
    "print(file=w.stream)",
    "w.stream.write('a')",
    "w.database.execute('create table t(v)', ())",
    "open(os.devnull, 'w').close()",
    "os.environ['CUDNN_GUARD_TEST'] = '1'",
    "logging.getLogger().error('once')",
    "threading.Thread(target=w.tick).start()",
    "w.variable.set(1)",
    "w.array[0] = 1",
    "w.array += 1",
    "view = w.array[:1]; view[0] = 1",
    "array = w.arrays['a']; array += 1",
    "w.array.fill(1)",
    "np.add(w.array, 1, out=w.array)",
    "np.add(w.array, 1, w.array)",
    "np.copyto(w.array, 1)",
    "w.tensor.add_(1)",
    "w.tensor.data[0] = 1",
    "w.tensor.data = torch.ones(2)",
    "w.tensor.numpy()[0] = 1",
    "array = w.tensor.numpy(); array += 1",
    "torch.add(w.tensor, 1, out=w.tensor)",
    "w.norm(torch.ones(3, 2))",
    "torch.nn.functional.batch_norm(torch.ones(3, 2), w.norm.running_mean, w.norm.running_var, training=True)",
    "w.layers[0].weight.register_hook(lambda grad: grad)",
    "torch.save(w.tensor, io.BytesIO())",
    "torch.rand(1)",
    "torch.rand(1, generator=w.torch_random)",
    "random.random()",
    "random.uniform(0, 1)",
    "w.python_random.gauss(0, 1)",
    "np.random.rand()",
    "w.numpy_random.normal()",
    "try:\n    w.count += 1\nexcept BaseException:\n    pass",
    "if w.count > 0:\n    w.count = 0",
    "if w.deque:\n    w.deque.pop()",
    "first = w.count\nif first:\n    w.count = 0",
]


@pytest.mark.parametrize("source", EFFECTS)
def test_an_effect_is_stopped_before_it_happens(source):
    world, run = World(), statements(source)
    with contextlib.closing(world.database):
        before = world.state()
        with pytest.raises(SideEffect, match=r"would repeat .*test_check\.py"):
            SideEffectCheck(Restored()).run(lambda: run(world))
        assert world.state() == before


@dataclasses.dataclass
class Record:
    values: list


@functools.lru_cache
def cached(number):
    return number + 1


@contextlib.contextmanager
def borrowed(items):
    items.append(1)
    yield items


def keywords(**given):
    given.pop("a")
    given["b"] = 2
    return given


PURE = [
    "return [n * 2 for n in w.items if n], {k: v for k, v in w.table.items()}, sum(n for n in w.items)",
    "out = []; out.append(1); out += [2]; out[0] = 3; out.sort(); return out",
    "out = {}; out['a'] = 1; out.update(b=2); del out['a']; return out",
    "out = dict(w.table); out['n'] += 1; return out",
    "out = {'a': []}; out['a'].append(1); out.setdefault('b', {})['c'] = 1; return out",
    "out = collections.defaultdict(list); out[1].append(2); return dict(out)",
    "out = copy.deepcopy(w.deep); out['a'][0].b['n'] += 1; return out",
    "record = Record([]); record.values.append(1); record.values = 2; return record",
    "return keywords(a=1), cached(2), w.hidden['n'], w.table.get('n'), len(w.items), w.items.index(1)",
    "with borrowed([]) as items, w.lock: return items",
    "n = 0\ndef add():\n    nonlocal n\n    n += 1\nadd()\nreturn n",
    "it = iter(w.items); return next(it), list(it), next(iter(w.table.values())), list(zip(w.items, range(9)))",
    "return math.sqrt(4), re.sub('a+', 'b', 'caa'), f'{w.count:3}', '-'.join('ab'), time.time() > 0",
    "import json; return json.dumps(w.table), os.environ.get('NO_SUCH_NAME'), w.variable.get()",
    "logging.getLogger().debug('off'); warnings.warn('once', ResourceWarning); return sorted(w.items, key=abs)",
    "array = np.zeros(2); array[0] = 1; array += w.array; return array.tolist(), np.prod([2, 3]), w.array.sum()",
    "out = w.tensor + 1; out[0] = 2; out.view(2)[1:].mul_(3); out += 1; return out.relu_().tolist()",
    "return w.layers[0](torch.tensor([1.0, 2.0])).tolist(), next(w.layers.parameters()).shape",
    "with torch.no_grad(), torch.autocast('cpu'): return nn.functional.dropout(w.tensor, 0.5, False).tolist()",
    "q = torch.ones(1, 1, 2, 2); return nn.functional.scaled_dot_product_attention(q, q, q).tolist()",
    "x = torch.ones(2, requires_grad=True); (x * x + x).sum().backward(); return x.grad.tolist()",
    "if w.count:\n    w.items.append(1)\nreturn 1",
    "x = 0\n" + "x += w.count + 1\n" * 300 + "out = {}\nout[x] = w.items\nreturn out",
]


@pytest.mark.filterwarnings("ignore:once")
@pytest.mark.parametrize("source", PURE, ids=lambda source: source[:60])
def test_pure_code_runs(source):
    world, run = World(), statements(source)
    with contextlib.closing(world.database):
        assert SideEffectCheck(Restored()).run(lambda: run(world)) == run(world)


def test_what_has_been_restored_may_change():
    state, tensor = SimpleNamespace(count=0), torch.zeros(1)

    def run():
        state.count += 1
        tensor.add_(1)

    SideEffectCheck(Restored({id(state)}, [tensor])).run(run)
    assert (state.count, tensor.item()) == (1, 1)


class Timer:
    def __init__(self, world):
        self.world = world

    def __enter__(self):
        pass

    def __exit__(self, *_):
        self.world.count += 1


def fail():
    if FAILING:
        raise RuntimeError


FAILING = False


def after_a_failure(source, monkeypatch):
    world, run = SimpleNamespace(count=0, items=[], table={"n": 0}, on=True), statements(source)
    monkeypatch.setitem(globals(), "FAILING", True)
    call = functools.partial(run, world)
    with pytest.raises(RuntimeError) as caught:
        call()
    caught.value.__traceback__ = caught.tb.tb_next
    monkeypatch.setitem(globals(), "FAILING", False)
    with contextlib.suppress(SideEffect):
        SideEffectCheck(Restored(), [FailurePoint(caught.value)]).run(call)
        return "ran", world.count
    return "stopped", world.count


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("fail(); w.count += 1; print(end='')", ("ran", 1)),
        ("with torch.no_grad():\n    fail()\n    w.count += 1", ("ran", 1)),
        ("for _ in range(2): fail()\nw.count += 1", ("ran", 1)),
        ("try:\n    fail()\n    w.count += 1\nexcept RuntimeError:\n    raise", ("ran", 1)),
        ("w.count = 5; w.table['n'] = 1; fail()", ("ran", 5)),
        ("w.count += 1; fail()", ("stopped", 1)),
        ("old = w.count; w.count = 5; fail(); w.count = old", ("stopped", 5)),
        ("w.table[len(w.table)] = 1; fail()", ("stopped", 0)),
        ("for n in range(3):\n    n == 2 and fail()\n    w.count += 1", ("stopped", 2)),
        ("try:\n    fail()\nfinally:\n    w.count += 1", ("stopped", 1)),
        ("with Timer(w):\n    fail()\n    w.items.append(1)", ("stopped", 1)),
        ("try:\n    w.items.append(1)\n    fail()\nfinally:\n    w.count += 1", ("stopped", 1)),
        ("try:\n    (w.items if w.on else []).append(1)\n    fail()\nfinally:\n    w.count += 1", ("stopped", 1)),
        ("with Timer(w):\n    w.table['n'] += 1\n    fail()", ("stopped", 1)),
        ("with Timer(w):\n    logging.getLogger().error('a')\n    fail()", ("stopped", 1)),
        ("w.count = 5\ntry:\n    w.items.append(w.count)\n    fail()\nfinally:\n    w.count = 0", ("stopped", 0)),
        ("if w.on:\n    w.on = False\n    w.count += 1\nfail()", ("stopped", 1)),
    ],
)
def test_only_what_the_failed_run_may_have_done_counts(source, expected, monkeypatch):
    assert after_a_failure(source, monkeypatch) == expected


def test_another_task_is_not_traced():
    log = []

    async def pure():
        await asyncio.sleep(0.01)
        return len(log)

    async def other():
        log.append(1)

    async def main():
        return await asyncio.gather(SideEffectCheck(Restored()).run_async(pure()), other())

    assert asyncio.run(main()) == [1, None]
    with pytest.raises(SideEffect):
        asyncio.run(SideEffectCheck(Restored()).run_async(other()))
    assert log == [1]


def test_a_backward_hook_is_traced():
    log, x = [], torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: log.append(grad))
    with pytest.raises(SideEffect):
        SideEffectCheck(Restored()).run(y.sum().backward)
    assert not log


@pytest.mark.parametrize("effect", [False, True])
def test_a_debugger_a_profiler_and_the_collector_are_as_before(effect):
    def tracer(*_):
        return None

    log, before = [], sys.gettrace()
    with cProfile.Profile():
        sys.settrace(tracer)
        profiler = sys.getprofile()
        with pytest.raises(SideEffect) if effect else contextlib.nullcontext():
            SideEffectCheck(Restored()).run(lambda: effect and log.append(1))
        found = sys.gettrace(), sys.getprofile()
        sys.settrace(before)
    assert found == (tracer, profiler) and gc.isenabled()


def test_a_later_run_is_stopped_where_it_leaves_the_checked_path():
    log, options = [], SimpleNamespace(on=False)

    def run():
        options.on and log.append(1)
        return 2

    check = SideEffectCheck(Restored())
    assert check.run(run) == follow(check.path, run) == 2
    options.on = True
    with pytest.raises(NewPath):
        follow(check.path, run)
    assert not log


def check_side_by_side():
    """With `f_trace_opcodes`, this crashes Python 3.12."""

    def double(number):
        return 2 * number if number else -1

    def work():
        for _ in range(50):
            check = SideEffectCheck(Restored())
            assert check.run(functools.partial(double, 1)) == follow(check.path, functools.partial(double, 1)) == 2
            with pytest.raises(NewPath):
                follow(check.path, functools.partial(double, 0))

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        for each in [pool.submit(work) for _ in range(4)]:
            each.result()


def test_threads_are_checked_side_by_side():
    code = f"from {__name__} import check_side_by_side; check_side_by_side()"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0


def test_another_thread_in_the_same_code_hides_no_effect():
    """With `f_trace_opcodes`, it does in Python 3.13."""

    def count(counter, wait):
        wait()
        counter.calls += 1

    def other_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(count, SimpleNamespace(calls=0), int).result()

    counter = SimpleNamespace(calls=0)
    with pytest.raises(SideEffect, match=r"counter\.calls"):
        SideEffectCheck(Restored()).run(lambda: count(counter, lambda: note([], other_thread)))
    assert counter.calls == 0
