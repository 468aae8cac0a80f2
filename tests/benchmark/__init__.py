"""The benchmarks: `python -m tests.benchmark --help`. No test depends on their times."""
