"""Where a recovery's time goes. A tracing profiler would slow the layers far more than it does the guard."""

import collections
import contextlib
import time
from unittest import mock

from cudnn_guard.engine import report
from cudnn_guard.microbatch import specs
from cudnn_guard.state import device_memory

AFTER_A_FAULT = {
    "report_s": [(report, "environment_for"), (report, "report")],
    "releasing_s": [(device_memory, "release")],
    "probe_s": [(specs, "probe")],
}


@contextlib.contextmanager
def clocked(parts, wait=lambda: None):
    """Sums the seconds spent in each part, less those in the parts that it calls."""
    totals, inner = collections.Counter(dict.fromkeys(parts, 0.0)), [0.0]

    def timed(part, function):
        def run(*args, **kwargs):
            wait()
            inner.append(0.0)
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                wait()
                spent = time.perf_counter() - start
                totals[part] += spent - inner.pop()
                inner[-1] += spent

        return run

    with contextlib.ExitStack() as stack:
        for part, places in parts.items():
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        yield totals
