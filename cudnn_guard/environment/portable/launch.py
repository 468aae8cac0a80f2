"""Starts `child` in a Python that lacks cudnn_guard, and adds nothing else to what that Python can import."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 6):  # noqa: UP036
        sys.exit("this Python is older than 3.6")

    import importlib
    import types

    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    package = types.ModuleType("cudnn_guard_portable")
    package.__path__ = [folder]
    sys.modules[package.__name__] = package
    importlib.import_module(package.__name__ + ".child").main(sys.argv[1], float(sys.argv[2]), sys.argv[3:])
