import gc
import re

import pytest
from loguru import logger


@pytest.fixture(autouse=True, scope="module")
def _no_last_writes():
    """A Rescue that lived until the interpreter exits would write then, and log to a closed stream."""
    yield
    gc.collect()


@pytest.fixture
def warned():
    """What Rescue logs as a warning or worse, apart from the guard's own reports."""
    lines = []
    sink = logger.add(
        lambda message: lines.append(message.record["message"]),
        level="WARNING",
        filter=lambda record: re.match(r"(\[rank \d+\] )?Rescue", record["message"]),
    )
    yield lines
    logger.remove(sink)
