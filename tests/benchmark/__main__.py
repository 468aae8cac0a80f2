"""Measure what the guard costs. A figure with no unit is a ratio to the first; "noise" is the first against itself."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tests.benchmark import chart
from tests.benchmark.memory_workloads import LIBRARIES
from tests.benchmark.sections import SECTIONS, WITHOUT_A_GPU, jobs, measure


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmark", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--seconds", type=float, default=4.0, help="to spend on each comparison")
    parser.add_argument("--json", type=Path, help="also write the figures there")
    parser.add_argument("--chart", type=Path, help="draw the cost while nothing fails there; needs matplotlib")
    options = parser.parse_args()
    possible = list(SECTIONS) if torch.cuda.is_available() else WITHOUT_A_GPU
    if unknown := set(options.sections) - set(possible):
        parser.error(f"{', '.join(sorted(unknown))}: this machine can run {', '.join(possible)}")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", "with torch", torch.__version__)
    # Each job gets a process, since faults and remembered remedies must not reach the next.
    context, results, failed = multiprocessing.get_context("forkserver"), {}, False
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a library that asks for a GPU must not start CUDA before a fork
    context.set_forkserver_preload(["tests.benchmark.sections", "torch._dynamo", *LIBRARIES])
    for section in options.sections or possible:
        for arguments in jobs(section, options.seconds):
            try:
                with ProcessPoolExecutor(1, context) as pool:
                    for name, figures in pool.submit(measure, section, *arguments).result():
                        results.setdefault(section, {}).setdefault(name, {}).update(figures)
            except Exception as error:
                print(f"{section} failed: {error.__cause__ or error}", file=sys.stderr)
                failed = True
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    if options.chart:
        chart.draw(results, options.chart)
    return failed


if __name__ == "__main__":
    sys.exit(main())
