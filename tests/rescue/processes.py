"""Real processes, forked from one server that has imported torch."""

import contextlib
import multiprocessing
import time

DEADLINE = 90

context = multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def started(target, *argument_lists):
    """One process for each list of arguments. None outlives the block."""
    context.set_forkserver_preload(["torch._dynamo", "tests.rescue.training"])
    processes = [context.Process(target=target, args=arguments) for arguments in argument_lists]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def status(process):
    process.join(DEADLINE)
    assert process.exitcode is not None, "the process hangs"
    return process.exitcode


def run(target, *arguments):
    with started(target, arguments) as (process,):
        return status(process)


def wait_for(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.005)
