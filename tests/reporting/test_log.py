"""Where the log's records point, and how they share a terminal."""

import inspect
import sys
import threading

import pytest
import torch
from loguru import logger
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.reporting.log import log
from cudnn_guard.testing import inject

NAME = f"cudnn_guard.{__name__}"


@pytest.fixture
def records():
    found = []
    sink = logger.add(lambda message: found.append(message.record), filter=lambda r: "cudnn_guard" in r["extra"])
    yield found
    logger.remove(sink)


def place(record):
    return record["name"], record["file"].path, record["function"], record["line"]


def train():
    """The places of its forward and its backward pass."""
    with safe_cudnn():
        line = inspect.currentframe().f_lineno
        loss = nn.Sequential(nn.Conv2d(1, 1, 1))(torch.ones(1, 1, 2, 2)).sum()
        loss.backward()
    return {"forward": (NAME, __file__, "train", line + 1), "backward": (NAME, __file__, "train", line + 2)}


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_record_points_at_the_users_line(records, phase):
    with inject("no_engine", phase=phase):
        places = train()
    assert list(map(place, records)) == [places[phase]]


def test_it_passes_over_an_installed_library(records):
    library = compile("def call(function): function('WARNING', 'news')", "/env/site-packages/library.py", "exec")
    exec(library, names := {"__name__": "library"})
    names["call"](log)
    thread = threading.Thread(target=names["call"], args=(log,))
    thread.start()
    thread.join()
    assert [record["name"] for record in records] == [NAME, "cudnn_guard.library"]


def test_loguru_can_still_turn_the_package_off(records):
    logger.disable("cudnn_guard")
    try:
        with inject("no_engine") as fault:
            train()
    finally:
        logger.enable("cudnn_guard")
    assert fault.fired and records == []


@pytest.mark.parametrize(("choice", "count"), [("cudnn_guard", 1), ({"cudnn_guard": False}, 0), ({"tests": False}, 1)])
def test_logurus_filters_know_the_package(choice, count):
    found = []
    sink = logger.add(found.append, filter=choice)
    log("WARNING", "news")
    logger.remove(sink)
    assert len(found) == count


def test_a_progress_bar_leaves_its_line_and_comes_back(capsys):
    tqdm = pytest.importorskip("tqdm").tqdm
    sink = logger.add(sys.stderr, format="{message}")
    with tqdm(total=2, bar_format="bar {n}", mininterval=0) as bar:
        bar.update()
        log("WARNING", "first\nsecond")
    logger.remove(sink)
    screen = []
    for line in capsys.readouterr().err.split("\n"):
        screen.append("")
        for part in line.split("\r"):
            screen[-1] = (part + screen[-1][len(part) :]).rstrip()
    assert screen == ["first", "second", "bar 1", ""]
